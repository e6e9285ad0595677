"""Inferring from its shape whether an area of a label raster is road, where the values alone are ambiguous."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from roadseg.data.labels.encoding import LabelEncoding, LabelHistogram
from roadseg.data.labels.values import format_value
from roadseg.errors import DataError, format_truncated_list
from roadseg.geo.rasters import open_raster

MAX_ROAD_FRACTION = 0.6  # above it, the mask may be inverted
MIN_INSPECTED_PIXELS = 64 * 64  # a smaller chip may lie on one road
MAX_INSPECTED_WINDOWS = 32
MIN_ROAD_ELONGATION = 4.5  # a square has 2, a corner triangle 4, and a line its length divided by its width
MAX_BORDER_COVERAGE = 0.5  # of one side of the window; an area that covers more is a margin


def measure_elongation(mask: np.ndarray) -> float:
    """Return the squared diagonal of a component's bounding box over its area, averaged over the pixels of `mask`."""
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    _, _, widths, heights, areas = statistics[1:].astype(float).T
    return float((widths**2 + heights**2).sum() / max(areas.sum(), 1))


def is_road_shaped(mask: np.ndarray) -> bool:
    """Return whether `mask` is thin, and is not a margin of its window."""
    border_coverage = max(side.mean() for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
    return bool(border_coverage <= MAX_BORDER_COVERAGE) and measure_elongation(mask) >= MIN_ROAD_ELONGATION


def _read_windows(histograms: Sequence[LabelHistogram], encoding: LabelEncoding) -> list[np.ndarray]:
    arrays = []
    for histogram in histograms:
        with open_raster(histogram.name) as raster:
            arrays.append(encoding.read_values(raster, histogram.window))
    return arrays


def _select_largest(
    histograms: Sequence[LabelHistogram], key: Callable[[LabelHistogram], float]
) -> list[LabelHistogram]:
    return sorted(histograms, key=key, reverse=True)[:MAX_INSPECTED_WINDOWS]


def find_most_elongated_value(histograms: Sequence[LabelHistogram], values: Sequence[float], uses_alpha: bool) -> float:
    """Return the one of `values` whose areas look most like roads. Specks are not elongated, nor is the background."""
    selected = _select_largest(histograms, lambda histogram: len(histogram.counts))
    arrays = _read_windows(selected, LabelEncoding("binary", uses_alpha=uses_alpha))

    def compute_score(value: float) -> float:
        return sum(np.log1p(measure_elongation(array == value)) for array in arrays)

    return max(values, key=compute_score)


def require_road_shaped_nodata(histograms: Sequence[LabelHistogram], encoding: LabelEncoding) -> None:
    """Raise DataError if the road value of a binary `encoding` is tagged as nodata, and is not shaped like roads."""
    (value,) = encoding.road_values
    tagged = [histogram for histogram in histograms if histogram.nodata == value and value in histogram.counts]
    selected = _select_largest(tagged, lambda histogram: histogram.counts[value])
    masks = [array == value for array in _read_windows(selected, encoding)]
    other_names = [item.name for item, mask in zip(selected, masks, strict=True) if not is_road_shaped(mask)]
    if len(other_names) > len(selected) / 2:
        text = format_value(value)
        raise DataError(
            f"{other_names[0]} declares {text} as nodata, and has no other value for road; if those pixels are "
            f"unlabeled, set data.ignore_value={text}; if they are road, set {format_road_value_hint(value)}"
        )


def require_background_majority(histograms: Sequence[LabelHistogram], encoding: LabelEncoding) -> None:
    """Raise DataError if all or some of the masks appear to be inverted, with dark roads on a bright background."""
    histograms_by_name = defaultdict(list)
    for histogram in histograms:
        if not histogram.has_known_polarity:
            histograms_by_name[histogram.name].append(histogram)
    counts = {
        name: np.sum(list(map(encoding.count_pixels, items)), axis=0) for name, items in histograms_by_name.items()
    }
    mixed = {name: (road, total) for name, (road, total) in counts.items() if 0 < road < total}
    mostly_road = [name for name, (road, total) in mixed.items() if road > MAX_ROAD_FRACTION * total]
    road_count, pixel_count = np.sum([(0, 0), *counts.values()], axis=0)
    if not mostly_road or pixel_count < MIN_INSPECTED_PIXELS:
        return
    confirmation = format_road_value_hint(encoding.road_values[0] if encoding.road_values else encoding.peak)
    if len(mostly_road) == len(mixed) and road_count > MAX_ROAD_FRACTION * pixel_count:
        raise DataError(
            f"{road_count / pixel_count:.0%} of the pixels would be road (see {mostly_road[0]}); if roads are black on "
            f"white, set {format_road_value_hint(0)}, or else confirm it with {confirmation}"
        )

    inspected = [name for name in mostly_road if counts[name][1] >= MIN_INSPECTED_PIXELS][:MAX_INSPECTED_WINDOWS]
    windows = [max(histograms_by_name[name], key=lambda item: item.counts.get(0, 0)) for name in inspected]
    backgrounds = [~encoding.is_road(array) for array in _read_windows(windows, encoding)]
    inverted = [name for name, background in zip(inspected, backgrounds, strict=True) if is_road_shaped(background)]
    if len(inverted) > len(inspected) / 2:  # where wide roads are common, a few medians look like inverted roads
        raise DataError(
            f"some masks appear to be inverted, with black roads on white: {format_truncated_list(sorted(inverted))}; "
            f"invert them to match the others, or confirm that they are mostly road with {confirmation}"
        )


def format_road_value_hint(value: float | str) -> str:
    """Return how to set `road_value` to `value` in each command."""
    text = value if isinstance(value, str) else format_value(value)
    if text.startswith("#") or " " in text:
        text = f"'{text}'"
    return f"data.road_value={text} (--road-value {text} in evaluate and vectorize)"
