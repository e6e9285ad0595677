"""What an ensemble of five folds gains on EPFL: python benchmarks/ensemble.py EPFL WORK_DIRECTORY [SETTING=VALUE ...]

The 20 images whose number divides by five are only scored. Runs that WORK_DIRECTORY holds already are reused.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

from measure import measure

import roadseg
from roadseg.data.index import ReadOptions, Region
from roadseg.data.validation import scan_dataset
from roadseg.evaluation.metrics import compute_metrics, count_overlap

RUN_ARGUMENTS = {
    "folds": ["-m", "data.fold=0,1,2,3,4"],
    "all_images": ["data.val_fraction=0"],
}


def copy_benchmark_split(root: Path, directory: Path) -> None:
    for path in [*root.glob("images/*.png"), *root.glob("groundtruth/*.png")]:
        side = "train" if int(path.stem[-3:]) % 5 else "test"
        destination = directory / side / path.relative_to(root)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)


def print_scores(model_path: Path, test_root: Path) -> None:
    index = scan_dataset(test_root, ReadOptions())
    model = roadseg.load_model(model_path)
    counts = Counter()
    for record in index.records:
        pixels, road, valid = index.read(Region(record, record.window))
        counts.update(count_overlap(model.predict(pixels) > 0.5, road, valid))
    metrics = compute_metrics(counts)
    print(model_path, *(f"{key} {metrics[key]:.4f}" for key in ("f1", "iou", "patch_f1")), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="EPFL's training directory")
    parser.add_argument("directory", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="SETTING=VALUE", help="for every run")
    args = parser.parse_args()
    copy_benchmark_split(args.root, args.directory)
    for name, arguments in RUN_ARGUMENTS.items():
        if not (args.directory / name).exists():
            measure("train", *arguments, *args.overrides, "data.root=train", f"run_dir={name}", cwd=args.directory)
    for name in [*(f"folds/{fold}" for fold in range(5)), *RUN_ARGUMENTS]:
        print_scores(args.directory / name, args.directory / "test")


if __name__ == "__main__":
    main()
