"""Describing a run to its user: the lines at its start and end, and the validation image."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from roadseg.data.config import DataConfig
from roadseg.data.index import DatasetIndex
from roadseg.data.splits import Split
from roadseg.history import MIN_EPOCHS_FOR_OVERFIT_CHECK, SELECTION_NOTE, TOO_FEW_EPOCHS
from roadseg.visualization import ROAD_COLOR, resize_to_fit, tint_pixels

logger = logging.getLogger(__name__)

THUMBNAIL_PX = 256
THUMBNAIL_GAP_PX = 2
LABEL_COLOR = (40, 220, 90)
LEAK_WARNING = "This run leaks: it trained on rotated copies of its validation images, so its scores are too high."
# Stored as the MLflow tag roadseg.split, by which `compare` groups runs, so it must never change.
LEAKY_SPLIT_METHOD = "LEAKS: {fraction:.0%} of rotated copies, seed {seed}"


def get_split_method(config: DataConfig, split: Split) -> str:
    """Return the value of the MLflow tag `roadseg.split`."""
    if config.leaky_split:
        return LEAKY_SPLIT_METHOD.format(fraction=config.leaky_val_fraction, seed=config.split_seed)
    return split.method


def describe_split(config: DataConfig, split: Split) -> str:
    """Return the text on the split that `check` and `train` print."""
    return get_split_method(config, split) if config.leaky_split else str(split)


def log_data_summary(config: DataConfig, index: DatasetIndex, split: Split) -> dict[str, str]:
    """Log the data set and its split, and return the same text by heading, for the report."""
    split_text = describe_split(config, split)
    summary = index.summary
    statistics = [f"{key} {summary[key]}" for key in ("road", "nodata", "pixel size")]
    logger.info("Data    %d pairs; %s", len(index.records), "; ".join(statistics))
    logger.info("Labels  %s", summary["labels"])
    for note in index.notes:
        logger.info("Note    %s", note)
    logger.info("Split   %s", split_text)
    report_fields = {"data": config.root or "synthetic scenes", **summary, "split": split_text}
    return {heading.capitalize(): text for heading, text in report_fields.items()}


def describe_epochs(metrics: dict[str, Any], epoch_count: int) -> str:
    """Return a sentence on the exported epoch and on overfitting."""
    if "f1" not in metrics:
        return f"{epoch_count} trained, the last exported"
    overfit_epoch = metrics["overfit_epoch"]
    overfitting = (
        "no overfitting seen" if epoch_count >= MIN_EPOCHS_FOR_OVERFIT_CHECK else f"{TOO_FEW_EPOCHS} if it overfits"
    )
    if overfit_epoch is not None:
        overfitting = f"overfits after epoch {overfit_epoch}, where the validation loss is lowest"
    return f"{epoch_count} trained; the best is epoch {metrics['best_epoch']}; {overfitting}"


def describe_other_scores(metrics: dict[str, Any]) -> dict[str, str]:
    """Return sentences on the initial model and on the test set, by heading, for a run that has them."""
    sentences = {}
    if "initial/f1" in metrics:
        sentences["Before"] = f"{_format_scores(metrics, 'initial/')} for the init= model, before fine-tuning"
        if metrics["exported_initial_model"]:
            sentences["Before"] += ". Fine-tuning scored lower, so model.onnx is the init= model"
    if "test/f1" in metrics:
        sentences["Test"] = f"{_format_scores(metrics, 'test/')} on data.test_root"
    return sentences


def _format_scores(metrics: dict[str, Any], prefix: str) -> str:
    labels = {"f1": "F1", "iou": "IoU", "patch_f1": "patch F1"}
    return ", ".join(f"{label} {metrics[prefix + name]:.3f}" for name, label in labels.items())


def log_results(run_path: Path, metrics: dict[str, Any], epoch_count: int, config: DataConfig) -> None:
    """Log the scores, the files and the commands to run next."""
    scores = "none, since there are no validation images"
    if "f1" in metrics:
        accuracy = (
            f"accuracy {metrics['accuracy']:.3f} (predicting no road scores {metrics['background_accuracy']:.3f})"
        )
        scores = f"{_format_scores(metrics, '')}, {accuracy}"
    if "apls" in metrics:
        scores += f", APLS {metrics['apls']:.3f}"
    logger.info("\nScores  %s", scores)
    if "f1" in metrics:
        logger.info("        %s", SELECTION_NOTE)
    if metrics.get("recall") == 0:
        logger.info("        The model found no road; train for longer, and look at the labels with roadseg check")
    for heading, sentence in describe_other_scores(metrics).items():
        logger.info("%-7s %s", heading, sentence)
    logger.info("Epochs  %s", describe_epochs(metrics, epoch_count))
    logger.info("Files   %s: model.onnx, report.html, metrics.json", run_path)
    images = "IMAGES" if config.root else shlex.quote(str(run_path / "synthetic" / "images"))
    logger.info("Next    roadseg predict %s -o out --overlay --model %s", images, shlex.quote(str(run_path)))
    if config.leaky_split:
        logger.info(LEAK_WARNING)


def render_comparison_grid(samples: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return one RGB image of (pixels, label, prediction) samples: labels in green above predictions in red."""
    cell_px = THUMBNAIL_PX + THUMBNAIL_GAP_PX
    grid = np.zeros((2 * cell_px, len(samples) * cell_px, 3), np.uint8)
    for column, (pixels, label, predicted) in enumerate(samples):
        thumbnail = resize_to_fit(np.ascontiguousarray(pixels), THUMBNAIL_PX)
        height, width = thumbnail.shape[:2]
        for row, (mask, color) in enumerate([(label, LABEL_COLOR), (predicted, ROAD_COLOR)]):
            small_mask = cv2.resize(mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST) > 0
            top, left = row * cell_px, column * cell_px
            grid[top : top + height, left : left + width] = tint_pixels(thumbnail, small_mask, color)
    return grid
