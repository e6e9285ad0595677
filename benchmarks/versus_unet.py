"""roadseg against the usual U-Net on a CPU, side by side. Needs pip install '.[bench]'.

train EPFL -o OUT        scores against wall time; images whose number divides by five are for scoring only
predict                  the ready model's whole process against the peer's network alone
"""

import argparse
import json
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from measure import measure
from peer import CPU_RECIPE, Peer, train_peer
from prediction import TILED, TOWN, write_scene

import roadseg
from roadseg.data.config import DataConfig
from roadseg.data.index import Region
from roadseg.evaluation.metrics import compute_metrics, count_overlap, sum_counts
from roadseg.training.data_loading import load_index
from roadseg.training.export import convert_to_input

DEFAULT_RUNS = [
    f"{start} seed={seed}"
    for start in ("minutes=1", "init=ready minutes=1", "init=ready minutes=5")
    for seed in range(3)
]
EPFL_PIXEL_SIZE_M = 0.35
PEER_OVERLAP_FACTOR = 1.25  # the extra work that overlapping tiles would give the peer
PEER_TILE_PX = 768


def hold_out_images(root: Path, output_directory: Path, training_interval: int = 1) -> None:
    """Copy the data set into `held_out/` and `trained_on/`, which gets one of every `training_interval` numbers."""
    for record in load_index(DataConfig(root=str(root))).records:
        number = int(re.findall(r"\d+", Path(record.name).stem)[-1])
        if number % 5 and (number - 1) % training_interval:
            continue
        for kind, file in (("images", record.pair.image), ("masks", record.pair.label)):
            directory = output_directory / ("trained_on" if number % 5 else "held_out") / kind
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.path, directory / Path(file.name).name)


def score_model(model_path: Path, output_directory: Path) -> dict[str, float]:
    """Return the scores on `held_out/`, without and with test-time augmentation."""
    model = roadseg.load_model(model_path)
    index = load_index(DataConfig(root=str(output_directory / "held_out")))
    samples = [index.read(Region(record, record.window)) for record in index.records]
    scores = {}
    for prefix, tta in (("", False), ("tta_", True)):
        counts = [count_overlap(model.predict(pixels, tta=tta) > 0.5, road, valid) for pixels, road, valid in samples]
        metrics = compute_metrics(sum_counts(counts))
        scores |= {prefix + name: round(metrics[name], 4) for name in ("f1", "patch_f1")}
    return scores


def compare_training(args: argparse.Namespace) -> None:
    results_path = args.out / "results.json"
    hold_out_images(args.root, args.out, args.training_interval)
    rows = json.loads(results_path.read_text()) if results_path.exists() else []

    def record_result(name: str, seconds: float, model_path: Path) -> None:
        rows.append({"name": name, "seconds": round(seconds, 1), **score_model(model_path, args.out)})
        print(rows[-1], flush=True)
        results_path.write_text(json.dumps(rows, indent=1))

    for overrides in args.ours:
        run_directory = f"runs/{len(rows)}"
        arguments = ["data.root=trained_on", "data.val_fraction=0", f"run_dir={run_directory}", *overrides.split()]
        arguments.append(f"data.pixel_size={EPFL_PIXEL_SIZE_M}")
        record_result(overrides, measure("train", *arguments, cwd=args.out).seconds, args.out / run_directory)
    for minutes in args.peer_minutes:
        network, _ = train_peer(args.out / "trained_on", 60 * minutes, replace(CPU_RECIPE, bfloat16=args.bfloat16))
        network.save_model(args.out / "peer.onnx", CPU_RECIPE.scale)
        name = "U-Net, ResNet-34, bfloat16" if args.bfloat16 else "U-Net, ResNet-34"
        record_result(name, 60 * minutes, args.out / "peer.onnx")
    plot_results(rows, args.out / "time_to_accuracy.png")


def plot_results(rows: list[dict], path: Path) -> None:
    points = defaultdict(lambda: defaultdict(list))  # by series, then by minutes
    for row in rows:
        series_name = re.sub(r" ?(minutes|seed)=\S+", "", row["name"]) or "random weights"
        points[series_name][round(row["seconds"] / 60)].append((row["seconds"] / 60, row["patch_f1"]))
    axes = Figure((7, 4), layout="constrained").subplots()
    for series_name, points_by_minutes in points.items():
        groups = [np.array(points_by_minutes[minutes]) for minutes in sorted(points_by_minutes)]
        (line,) = axes.plot(*np.transpose([group.mean(0) for group in groups]), label=series_name, marker="o")
        axes.plot(*np.vstack(groups).T, ".", color=line.get_color(), alpha=0.5)
    axes.set(
        xscale="log", xlabel="minutes: roadseg's whole process, the U-Net's loop alone", ylabel="held-out patch F1"
    )
    axes.set_xticks([1, 2, 5, 15, 30], ["1", "2", "5", "15", "30"])
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def measure_median_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])  # the first call warms up


@torch.inference_mode()
def measure_peer_rates(directory: Path) -> dict[str, float]:
    """Return the scene megapixels a second of each form of the peer's network."""
    network = Peer(encoder_weights=None).eval()
    tile = np.random.default_rng(0).integers(0, 255, (PEER_TILE_PX, PEER_TILE_PX, 3), np.uint8)
    image = convert_to_input(torch.tensor(tile)[None])
    network.save_model(directory / "peer.onnx", CPU_RECIPE.scale)
    exported = roadseg.load_model(directory / "peer.onnx")
    forms = {"PyTorch, float32": lambda: network(image), "ONNX Runtime": lambda: exported.predict_tile(tile)}
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        forms["PyTorch, bfloat16"] = torch.autocast("cpu")(lambda: network(image))
    scene_megapixels = (PEER_TILE_PX / CPU_RECIPE.scale) ** 2 / 1e6 / PEER_OVERLAP_FACTOR
    return {name: scene_megapixels / measure_median_seconds(function) for name, function in forms.items()}


def compare_prediction(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        peer_rates = measure_peer_rates(Path(directory))
        for name, rate in peer_rates.items():
            print(f"The peer's network alone, {name}: {rate:.1f} scene megapixels a second")
        arguments = ("predict", "scene.tif", "-o", "out", "--overwrite")
        for pixel_size_m in (0.5, 0.3):
            write_scene(Path(directory, "scene.tif"), TOWN, TILED, pixel_size_m)
            seconds = measure_median_seconds(lambda: measure(*arguments, cwd=directory))
            rate = TOWN[0] * TOWN[1] / 1e6 / seconds
            ratios = ", ".join(f"{rate / peer_rate:.1f}" for peer_rate in peer_rates.values())
            print(f"roadseg at {pixel_size_m} m: {seconds:.2f} s, {rate:.1f} megapixels a second; times {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    subparsers.add_parser("predict").set_defaults(run=compare_prediction)
    training_parser = subparsers.add_parser("train")
    training_parser.set_defaults(run=compare_training)
    training_parser.add_argument("root", type=Path)
    training_parser.add_argument("-o", "--out", type=Path, required=True, help="a second call adds to its results")
    training_parser.add_argument("--ours", nargs="*", default=DEFAULT_RUNS, metavar="'SETTING=VALUE ...'")
    training_parser.add_argument("--peer-minutes", nargs="*", type=float, default=[1, 30])
    training_parser.add_argument("--training-interval", type=int, default=1, help="11 trains on 8 of EPFL's images")
    training_parser.add_argument("--bfloat16", action="store_true", help="for the peer")
    parsed_args = parser.parse_args()
    parsed_args.run(parsed_args)
