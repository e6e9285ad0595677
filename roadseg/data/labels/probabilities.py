"""Recognizing and thresholding rasters of road probabilities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from roadseg.errors import DataError
from roadseg.geo.gdal import wrap_gdal_errors
from roadseg.geo.rasters import Raster, open_raster, subdivide_window
from roadseg.geo.writer import THRESHOLD_TAG

DEFAULT_THRESHOLD = 0.5
MAX_CLASS_COUNT = 32  # an integer raster with more distinct values is continuous
SCAN_WINDOW_PX = (8192, 512)
# An antialiased label goes from exactly 0 to its peak within a few pixels. Probabilities change more gradually.
EDGE_KERNEL = np.ones((5, 5), np.uint8)
TRANSITION_RANGE = (0.1, 0.9)  # as fractions of the peak
MIN_SHARP_FRACTION = 0.9
PERCENT_PEAK_RANGE = (99, 100)
MAX_AMBIGUOUS_PEAK = 10_000  # 16-bit rasters are also scaled to 1,000 or 10,000


@dataclass(frozen=True)
class ProbabilityEncoding:
    """Road is where the first band exceeds `threshold * full_scale`. It reads like a `LabelEncoding`."""

    threshold: float
    full_scale: float

    @property
    def description(self) -> str:
        """A description for the user."""
        return f"probabilities from 0 to {self.full_scale:g}, road above {self.threshold * self.full_scale:g}"

    def read(self, raster: Raster, window: Window, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the road in `window`, and `valid` without the raster's nodata."""
        values, has_data = _read_first_band(raster, window)
        valid = valid & has_data
        return valid & (values > self.threshold * self.full_scale), valid


def read_tagged_encoding(raster: Raster) -> ProbabilityEncoding | None:
    """Return the encoding that the threshold tag of `raster` states, or None if it has no such tag.

    Raises:
        DataError: The tag is not a probability.
    """
    text = raster.tags().get(THRESHOLD_TAG)
    if text is None:
        return None
    try:
        threshold = float(text)
    except ValueError:
        threshold = np.nan
    if not 0 <= threshold <= 1:
        raise DataError(f"{raster.name} has the tag {THRESHOLD_TAG}={text}; expected a probability from 0 to 1")
    dtype = np.dtype(raster.dtypes[0])
    return ProbabilityEncoding(threshold, 1 if dtype.kind == "f" else np.iinfo(dtype).max)


def are_values_continuous(values: Iterable[float]) -> bool:
    """Return whether the distinct `values` of some rasters are too many for classes, or include fractions."""
    distinct_values = set(values)
    return len(distinct_values) > MAX_CLASS_COUNT or any(value % 1 for value in distinct_values)


def infer_probability_encoding(paths: Sequence[str]) -> ProbabilityEncoding | None:
    """Distinguish probabilities from antialiased labels, in rasters with continuous values.

    Args:
        paths: The rasters, which share one encoding.

    Returns:
        The encoding, or None if the rasters are labels.

    Raises:
        DataError: The value that stands for a probability of 1 is ambiguous.
    """
    levels: set[float] = set()  # includes the extremes, and is complete up to MAX_CLASS_COUNT values
    negative_levels: set[float] = set()
    transition_count = sharp_count = 0
    for path in paths:
        with open_raster(path) as raster:
            if raster.colorinterp[0] == ColorInterp.palette:
                return None
            for window in subdivide_window(Window(0, 0, raster.width, raster.height), *SCAN_WINDOW_PX):
                values, has_data = _read_first_band(raster, window)
                negative_levels.update(np.unique(values[has_data & (values < 0)])[:2].tolist())
                values = np.where(has_data, values, 0).astype(np.float32).clip(min=0)
                levels.add(float(values.max()))
                if len(levels) <= MAX_CLASS_COUNT:
                    levels.update(np.unique(values)[: MAX_CLASS_COUNT + 1].tolist())
                window_transition_count, window_sharp_count = _count_transition_pixels(values)
                transition_count += window_transition_count
                sharp_count += window_sharp_count

    is_antialiased = len(levels) > MAX_CLASS_COUNT and sharp_count > MIN_SHARP_FRACTION * transition_count
    if is_antialiased or not are_values_continuous(levels | negative_levels):
        return None
    has_negative_range = len(negative_levels) > 1  # a single negative value is undeclared nodata
    full_scale = None if has_negative_range else _infer_full_scale(levels)
    if full_scale is None:
        raise DataError(
            f"{paths[0]} has continuous values up to {max(levels):g}, which may be logits or on another scale; "
            "save probabilities from 0 to 1 or from 0 to 255, or a binary mask"
        )
    return ProbabilityEncoding(DEFAULT_THRESHOLD, full_scale)


def _infer_full_scale(levels: set[float]) -> int | None:
    peak = round(max(levels), 3)
    min_percent_peak, max_percent_peak = PERCENT_PEAK_RANGE
    has_fractions = any(level % 1 for level in levels)
    if peak <= 1:
        return 1
    if peak <= max_percent_peak and (has_fractions or peak >= min_percent_peak):
        return None
    if peak <= 255:
        return 255
    return 65535 if MAX_AMBIGUOUS_PEAK < peak <= 65535 else None


def _count_transition_pixels(values: np.ndarray) -> tuple[int, int]:
    """Count the pixels between background and peak, and those of them that are near both."""
    low, high = np.multiply(TRANSITION_RANGE, values.max())
    is_transition = (values > low) & (values < high)
    is_sharp = is_transition & (cv2.erode(values, EDGE_KERNEL) == 0) & (cv2.dilate(values, EDGE_KERNEL) >= high)
    return int(np.count_nonzero(is_transition)), int(np.count_nonzero(is_sharp))


def _read_first_band(raster: Raster, window: Window) -> tuple[np.ndarray, np.ndarray]:
    with wrap_gdal_errors(raster.name):
        values = raster.read(1, window=window)
    has_data = np.isfinite(values)
    # A nodata tag of 0 or of the full scale only makes that probability transparent in a GIS.
    full_scale = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if raster.nodata not in (None, 0, full_scale):
        has_data &= values != raster.nodata
    return values, has_data
