"""The plots and the remaining tables of docs/paper.md: python benchmarks/paper_figures.py EPFL

Run it in the directory where that page's runs were made. It writes the plots to docs/.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import roadseg
from roadseg.data.index import ReadOptions, Region
from roadseg.data.validation import scan_dataset
from roadseg.evaluation.metrics import compute_metrics, count_overlap
from roadseg.history import History, find_best_epoch, get_curve
from roadseg.networks.logistic import compute_features
from roadseg.training.checkpoints import read_checkpoint
from roadseg.training.export import convert_to_input

RUN_LABELS = {
    "gate_leaky": "gated, paper's split",
    "connected_leaky": "connected, paper's split",
    "gate_clean": "gated, clean split",
}
PUBLISHED_LOSSES = [0.8863, 0.7758, 0.7335, 0.7245, 0.7248, 0.7271, 0.7150, 0.7203, 0.7380]
FEATURE_NAMES = [f"{kind} {band}" for kind in ("mean", "variance") for band in "RGB"]
FEATURE_NAMES += [f"HOG {number}" for number in range(1, 9)]


def plot_feature_histograms(images: list[np.ndarray]) -> None:
    feature_maps = [compute_features(convert_to_input(torch.tensor(image)[None]))[0] for image in images]
    features = torch.cat([feature_map.flatten(1) for feature_map in feature_maps], 1).numpy()
    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = {"Features": features, "Their square roots": np.sqrt(features)}
    for subfigure, (title, table) in zip(figure.subfigures(2), panels.items(), strict=True):
        subfigure.suptitle(title, fontweight="bold")
        for axes, name, values in zip(subfigure.subplots(2, 7).flat, FEATURE_NAMES, table, strict=True):
            axes.hist(values, 40)
            axes.set_title(name, fontsize=9)
            axes.set_yticks([])
            axes.tick_params(labelsize=8)
    figure.savefig("docs/paper_features.png", dpi=80)


def plot_losses(histories: dict[str, History]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(PUBLISHED_LOSSES, "k.--", label="as published, from a smaller run")
    for label, history in histories.items():
        axes.plot(get_curve(history, "val/spatial_loss"), ".-", label=label)
    axes.set(xlabel="epoch", ylabel="validation spatial loss")
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig("docs/paper_loss.png", dpi=100)


def print_best_and_last_epoch(label: str, history: History) -> None:
    for kind, epoch in (("best", find_best_epoch(history)), ("last", len(history) - 1)):
        scores = [f"{name} {history[epoch][f'val/{name}']:.3f}" for name in ("accuracy", "f1", "iou")]
        print(f"{label}, {kind} epoch ({epoch}):", *scores)


def main() -> None:
    index = scan_dataset(Path(sys.argv[1]), ReadOptions())
    samples = {record.name: index.read(Region(record, record.window)) for record in index.records}
    plot_feature_histograms([pixels for pixels, _, _ in samples.values()])
    histories = {}
    for name, label in RUN_LABELS.items():
        histories[label] = read_checkpoint(Path("runs", name, "last.ckpt"))["roadseg"]["history"]
        print_best_and_last_epoch(label, histories[label])
    plot_losses(histories)
    # The same 20 images, which only the first model has trained on.
    val_names = json.loads(Path("runs/gate_clean/split.json").read_text())["val"]
    for name in ("gate_leaky", "gate_clean"):
        model, counts = roadseg.load_model(Path("runs", name)), Counter()
        for pixels, road, valid in map(samples.get, val_names):
            counts.update(count_overlap(model.predict(pixels) > 0.5, road, valid))
        scores = [f"{key} {value:.3f}" for key, value in compute_metrics(counts).items()]
        print(name, "on the clean validation images:", *scores)


if __name__ == "__main__":
    main()
