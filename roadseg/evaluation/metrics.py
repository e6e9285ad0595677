"""The metrics of every command. Counts are summed over images, and ratios are computed from the sums."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import harmonic_mean

import cv2
import numpy as np

from roadseg.data.patches import classify_patches
from roadseg.graph.thinning import thin_mask

RELAXED_TOLERANCE_PX = 3
BOOTSTRAP_SAMPLE_COUNT = 1000
INTERVAL_PERCENTILES = (2.5, 97.5)


def count_overlap(predicted: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> Counter[str]:
    """Count pixels and patches.

    Args:
        predicted: The predicted road, as a 2-D boolean array.
        truth: The true road, of the same shape.
        valid: The pixels to count, of the same shape.

    Returns:
        The counts from which `compute_metrics` derives the pixel metrics and the patch F1.
    """
    predicted = predicted & valid
    truth = truth & valid
    predicted_patches = classify_patches(predicted, valid)
    true_patches = classify_patches(truth, valid)
    return _count_nonzero(
        pixels=valid,
        predicted=predicted,
        true=truth,
        both=predicted & truth,
        predicted_patches=predicted_patches,
        true_patches=true_patches,
        both_patches=predicted_patches & true_patches,
    )


def count_all(
    predicted: np.ndarray, truth: np.ndarray, valid: np.ndarray, core: tuple[slice, ...] = ()
) -> Counter[str]:
    """Return the counts of `count_overlap`, and the slower ones for the relaxed F1 and clDice.

    Args:
        predicted: The predicted road, as a 2-D boolean array.
        truth: The true road, of the same shape.
        valid: The pixels to count, of the same shape.
        core: The slices to count. The remaining pixels are only context for dilation and thinning.
    """
    predicted = predicted & valid
    truth = truth & valid
    kernel_side = 2 * RELAXED_TOLERANCE_PX + 1
    kernel = np.ones((kernel_side, kernel_side), np.uint8)
    predicted_skeleton = thin_mask(predicted)
    true_skeleton = thin_mask(truth)
    masks = {
        "predicted_near": predicted & cv2.dilate(truth.view(np.uint8), kernel),
        "true_near": truth & cv2.dilate(predicted.view(np.uint8), kernel),
        "predicted_line": predicted_skeleton,
        "true_line": true_skeleton,
        "predicted_line_inside": predicted_skeleton & truth,
        "true_line_inside": true_skeleton & predicted,
    }
    counts = count_overlap(predicted[core], truth[core], valid[core])
    counts.update(_count_nonzero(**{name: mask[core] for name, mask in masks.items()}))
    return counts


def _count_nonzero(**masks: np.ndarray) -> Counter[str]:
    return Counter({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})


def sum_counts(counts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Sum the per-image `counts`. A key that some image lacks is omitted, so that no metric covers only a subset."""
    common_keys = [key for key in counts[0] if all(key in image_counts for image_counts in counts)]
    return {key: sum(image_counts[key] for image_counts in counts) for key in common_keys}


def compute_intervals(counts: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Return each metric's 95% bootstrap interval over the per-image `counts`, or nothing for a single image."""
    image_count = len(counts)
    if image_count < 2:
        return {}
    keys = list(sum_counts(counts))
    table = np.array([[image_counts[key] for key in keys] for image_counts in counts], float)
    generator = np.random.default_rng(0)
    samples = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        weights = np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)
        totals = (weights @ table).tolist()
        samples.append(compute_metrics(dict(zip(keys, totals, strict=True))))
    return {
        key: np.percentile([sample[key] for sample in samples], INTERVAL_PERCENTILES).tolist() for key in samples[0]
    }


def compute_metrics(counts: Mapping[str, float]) -> dict[str, float]:
    """Return every metric for which `counts` has the keys. Where truth and prediction are both empty, it is 1."""
    metrics = _compute_pixel_metrics(counts) if "pixels" in counts else {}
    if "apls_images" in counts:
        metrics["apls"] = counts["apls_sum"] / counts["apls_images"]
    return metrics


def _compute_pixel_metrics(counts: Mapping[str, float]) -> dict[str, float]:
    pixel_count = counts["pixels"]
    predicted_count = counts["predicted"]
    true_count = counts["true"]
    true_positives = counts["both"]
    error_count = predicted_count + true_count - 2 * true_positives
    are_both_empty = not predicted_count and not true_count

    def divide(numerator: float, denominator: float) -> float:
        return numerator / denominator if denominator else float(are_both_empty)

    road_patch_count = counts["predicted_patches"] + counts["true_patches"]
    metrics = {
        "accuracy": divide(pixel_count - error_count, pixel_count),
        "background_accuracy": divide(pixel_count - true_count, pixel_count),
        "precision": divide(true_positives, predicted_count),
        "recall": divide(true_positives, true_count),
        "f1": divide(2 * true_positives, predicted_count + true_count),
        "iou": divide(true_positives, true_positives + error_count),
        "patch_f1": 2 * counts["both_patches"] / road_patch_count if road_patch_count else 1.0,
    }
    if "true_line" in counts:
        relaxed_precision = divide(counts["predicted_near"], predicted_count)
        relaxed_recall = divide(counts["true_near"], true_count)
        topology_precision = divide(counts["predicted_line_inside"], counts["predicted_line"])
        topology_recall = divide(counts["true_line_inside"], counts["true_line"])
        metrics["relaxed_f1"] = float(harmonic_mean([relaxed_precision, relaxed_recall]))
        metrics["cldice"] = float(harmonic_mean([topology_precision, topology_recall]))
    return metrics
