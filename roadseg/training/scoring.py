"""Scoring a model file on whole regions, through the predictor that `roadseg predict` uses."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from roadseg.data.index import DatasetIndex
from roadseg.evaluation.centerlines import clip_centerlines, count_apls, polygonize_nodata, trace_centerlines
from roadseg.evaluation.metrics import compute_metrics, count_all, count_overlap, sum_counts
from roadseg.evaluation.report import EXAMPLE_COUNT, Example, format_caption
from roadseg.graph.skeleton import MaskSource
from roadseg.parallel import thread_map
from roadseg.prediction.model import Model
from roadseg.training.regions import RegionView
from roadseg.training.transforms import rotate_sample


class ScoredRegion(NamedTuple):
    """A region's (H, W, 3) pixels and its three (H, W) bool masks."""

    pixels: np.ndarray
    predicted: np.ndarray
    road: np.ndarray
    valid: np.ndarray


def evaluate_model(
    model: Model, index: DatasetIndex, views: Sequence[RegionView]
) -> tuple[list[Counter[str]], list[Example]]:
    """Return the counts of each of `views`, and the worst and best of them as examples, in ascending order of F1."""
    counts = list(thread_map(lambda view: count_region(index, view, predict_region(model, index, view)), views))
    # A region without road that is rightly predicted empty scores 1, but shows nothing.
    metrics = {
        view: compute_metrics(view_counts)
        for view, view_counts in zip(views, counts, strict=True)
        if view_counts["true"] or view_counts["predicted"]
    }
    ranked_views = sorted(metrics, key=lambda view: metrics[view]["f1"])

    def create_example(view: RegionView) -> Example:
        name = view.region.name + (f", rotated by {view.angle_deg} degrees" if view.angle_deg else "")
        return Example(name, format_caption(metrics[view]), *predict_region(model, index, view))

    worst_views, other_views = ranked_views[:EXAMPLE_COUNT], ranked_views[EXAMPLE_COUNT:]
    return counts, list(thread_map(create_example, worst_views + other_views[-EXAMPLE_COUNT:]))


def compute_overlap_metrics(model: Model, index: DatasetIndex, views: Sequence[RegionView]) -> dict[str, float]:
    """Return the pixel and patch metrics of `model` on `views`, without the slower metrics of center lines."""
    counts = thread_map(lambda view: count_overlap(*predict_region(model, index, view)[1:]), views)
    return compute_metrics(sum_counts(list(counts)))


def count_region(index: DatasetIndex, view: RegionView, scored: ScoredRegion) -> Counter[str]:
    """Return the counts of every metric for one region. APLS needs a known pixel size."""
    _, predicted, road, valid = scored
    counts = count_all(predicted, road, valid)
    record = view.region.record
    if not record.pixel_size_m:
        return counts
    true_lines = None
    if record.pair.has_vector_label and record.grid and not view.angle_deg:
        nodata_polygons = polygonize_nodata(valid, Window(0, 0, *valid.shape[::-1]), record.pixel_size_m)
        true_lines = clip_centerlines(index.get_vector_labels(record), record.grid, view.region.window, nodata_polygons)
    if true_lines is None:
        true_lines = trace_centerlines(MaskSource.from_array(road), record.pixel_size_m)
    predicted_lines = trace_centerlines(MaskSource.from_array(predicted & valid), record.pixel_size_m)
    counts.update(count_apls(predicted_lines, true_lines))
    return counts


def predict_region(model: Model, index: DatasetIndex, view: RegionView) -> ScoredRegion:
    """Predict one region, with the rest of its scene as context."""
    region, pixel_size_m = view.region, index.read_options.pixel_size
    if view.angle_deg:
        pixels, road, valid = rotate_sample(*index.read(region), view.angle_deg)
        probability = model.predict(pixels, pixel_size_m)
    else:
        with index.open(region.record) as scene:
            pixels, valid = scene.read(region.window)
            probability = model.predict_window(scene, region.window, pixel_size_m)
        road, valid = index.read_label(region, valid)
    return ScoredRegion(pixels, probability > model.metadata.decision_threshold, road, valid)
