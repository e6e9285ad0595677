"""Score a model without labels of its own: python benchmarks/ready_scores.py DATA [--model MODEL] [--degraded]

DATA holds deepglobe/, cil/training and epfl/training. Of the last two, only the images whose number divides by five are
scored, because the ready model trained on CIL's others.
"""

import argparse
import re
from pathlib import Path

import cv2
import numpy as np

import roadseg
from roadseg.evaluation.metrics import compute_metrics, count_all, sum_counts
from roadseg.parallel import thread_map

# The pattern of the images, the change from an image's path to its label's, the pixel size and the label threshold.
SETS = {
    "DeepGlobe": ("deepglobe/*/*_sat.jpg", ("_sat.jpg", "_mask.png"), 0.5, 128),
    "DeepGlobe, all": ("deepglobe/*/*_sat.jpg", ("_sat.jpg", "_mask.png"), 0.5, 128),
    "CIL": ("cil/training/images/*", ("/images/", "/groundtruth/"), 0.5, 128),
    "EPFL": ("epfl/training/images/*", ("/images/", "/groundtruth/"), 0.35, 191),
}
# The leak check finds that these DeepGlobe images overlap images of the training corpus, which inflates their score.
OVERLAPPING_IMAGE_NUMBERS = {
    68596, 73183, 100081, 111140, 129120, 152193, 689078, 696599, 700971, 711372, 717213, 724431, 746431, 789055,
    794215, 815113, 825134, 833912, 858289, 865256, 890836, 901668, 906484, 919201, 929754, 949522, 976537,
}  # fmt: skip
DEGRADATIONS = {
    "dark": lambda image: 0.35 * image,
    "hazy": lambda image: 0.45 * image + 115,
    "overexposed": lambda image: 1.8 * image,
    "gray": lambda image: image.mean(2, keepdims=True).repeat(3, 2),
    "1.2 m": lambda image: cv2.resize(
        cv2.resize(image, None, None, 5 / 12, 5 / 12, cv2.INTER_AREA), image.shape[1::-1]
    ),
}


def score_set(model, data_directory: Path, name: str, degrade=lambda image: image) -> dict[str, float]:
    pattern, label_replacement, pixel_size_m, threshold = SETS[name]
    paths = sorted(data_directory.glob(pattern))
    numbers = {path: int(re.findall(r"\d+", path.stem)[-1]) for path in paths}
    if name.startswith("DeepGlobe"):
        paths = [path for path in paths if name.endswith("all") or numbers[path] not in OVERLAPPING_IMAGE_NUMBERS]
    else:
        paths = [path for path in paths if numbers[path] % 5 == 0]

    def count_image(path: Path):
        image = degrade(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)).clip(0, 255).astype(np.uint8)
        road = cv2.imread(str(path).replace(*label_replacement), cv2.IMREAD_GRAYSCALE) >= threshold
        return count_all(model.predict(image, pixel_size_m) > 0.5, road, np.ones_like(road))

    metrics = compute_metrics(sum_counts(list(thread_map(count_image, paths))))
    return {key: round(metrics[key], 3) for key in ("f1", "iou", "patch_f1", "relaxed_f1", "precision", "recall")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=roadseg.READY_MODEL)
    parser.add_argument("--degraded", action="store_true", help="also score degraded copies of the DeepGlobe images")
    args = parser.parse_args()
    loaded_model = roadseg.load_model(args.model)
    for set_name in SETS:
        print(set_name, score_set(loaded_model, args.data, set_name), flush=True)
    for degradation_name, function in DEGRADATIONS.items() if args.degraded else ():
        print("DeepGlobe,", degradation_name, score_set(loaded_model, args.data, "DeepGlobe", function), flush=True)
