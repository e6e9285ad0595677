"""Raster labels: their histograms, and the encodings that convert their values to road and validity."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from rasterio.windows import Window

from roadseg.data.labels.values import (
    MIN_OPAQUE_ALPHA,
    compute_brightness,
    format_value,
    read_alpha,
    read_palette_aliases,
    read_values,
)
from roadseg.errors import DataError, format_truncated_list
from roadseg.geo.rasters import Raster
from roadseg.geo.writer import ORIGIN_TAG

LABEL_THRESHOLD = 191  # of 255
BOOLEAN_TAG = "ROADSEG_BOOLEAN"  # marks the in-memory raster of a bool array
THRESHOLD_DECIMALS = 6
MAX_LISTED_VALUES = 20


@dataclass(frozen=True)
class LabelHistogram:
    """The values in one window of a label raster.

    Attributes:
        name: The raster's path.
        window: The window.
        counts: The number of valid pixels of each value.
        interior_counts: The number of pixels of each non-zero value that equal their four neighbors.
        nodata: The raster's nodata value.
        is_lossy: Whether the raster is compressed as JPEG.
        has_known_polarity: Whether non-zero is known to be road, as in a prediction of roadseg or a bool array.
        aliases: For a palette, the value that each index or color stands for.
        alpha: The histogram of the opacity, if the raster has any.
        is_alpha_only: Whether the opacity has a shape that the values lack, as with black on transparent.
        has_several_colors: Whether the most opaque pixels differ in color, in a raster that has opacity.
    """

    name: str
    window: Window
    counts: dict[float, int]
    interior_counts: dict[float, int]
    nodata: float | None
    is_lossy: bool
    has_known_polarity: bool = False
    aliases: dict[float, float] = field(default_factory=dict)
    alpha: "LabelHistogram | None" = None
    is_alpha_only: bool = False
    has_several_colors: bool = False

    @classmethod
    def from_raster(cls, raster: Raster, window: Window, valid: np.ndarray) -> Self:
        """Count the values of `raster` in `window`, where the (H, W) array `valid` is True."""
        values = read_values(raster, window)
        histogram = replace(cls._from_values(raster, window, values, valid), aliases=read_palette_aliases(raster))
        alpha = read_alpha(raster, window)
        if alpha is None or not alpha.any():
            return histogram
        bands = raster.read(window=window)
        colors = bands[: max(1, len(bands) - 1), alpha == alpha.max()]
        is_visible = alpha > alpha.max() / 2
        is_translucent = alpha.max() < MIN_OPAQUE_ALPHA
        has_other_shape = not is_visible.all() and (not values[is_visible].any() or values[alpha == 0].any())
        return replace(
            histogram,
            alpha=replace(cls._from_values(raster, window, alpha, valid), nodata=None),
            is_alpha_only=bool(is_translucent or has_other_shape),
            has_several_colors=bool((colors != colors[:, :1]).any()),
        )

    @classmethod
    def _from_values(cls, raster: Raster, window: Window, values: np.ndarray, valid: np.ndarray) -> Self:
        is_nonzero = valid & (values != 0)
        counts = _count_values(values[is_nonzero])
        zero_count = int(np.count_nonzero(valid) - np.count_nonzero(is_nonzero))
        if zero_count:
            counts[0] = zero_count

        center = values[1:-1, 1:-1]
        is_interior = is_nonzero[1:-1, 1:-1].copy()
        for neighbor in (values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]):
            is_interior &= center == neighbor

        is_lossy = raster.driver == "JPEG" or "JPEG" in raster.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
        has_known_polarity = not raster.tags().keys().isdisjoint((ORIGIN_TAG, BOOLEAN_TAG))
        interior_counts = _count_values(center[is_interior])
        return cls(raster.name, window, counts, interior_counts, raster.nodata, is_lossy, has_known_polarity)


def _count_values(values: np.ndarray) -> dict[float, int]:
    unique_values, counts = np.unique(values, return_counts=True)
    return dict(zip(unique_values.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True)
class LabelEncoding:
    """The rule that converts label values to road and validity.

    Attributes:
        kind: `binary` for at most one non-zero value, `classes` for road values that the user chose, and `soft` or
            `jpeg` for values that are compared with a threshold.
        road_values: The values that are road, unless there is a threshold.
        ignored_values: The values that mean "unlabeled".
        observed_values: The values that the inference saw. In a binary encoding, any other value is an error.
        threshold: The lowest brightness that is road.
        peak: The brightness of a road's center, where there is a threshold.
        is_inverted: Whether road is dark on a background of `peak`, where there is a threshold.
        uses_alpha: Whether the values are the opacity.
    """

    kind: Literal["binary", "classes", "soft", "jpeg"]
    road_values: tuple[float, ...] = ()
    ignored_values: tuple[float, ...] = ()
    observed_values: tuple[float, ...] = ()
    threshold: float | None = None
    peak: float = 1
    is_inverted: bool = False
    uses_alpha: bool = False

    @property
    def description(self) -> str:
        """The rule, as users read it."""
        road = " and ".join(map(format_value, self.road_values))
        if self.threshold is not None:
            kind = "JPEG" if self.kind == "jpeg" else "soft"
            text = (
                f"{kind} values up to {self.peak:g}, road {'below' if self.is_inverted else 'from'} {self.threshold:g}"
            )
        elif self.kind == "classes":
            text = f"{road} is road, of {format_values(self.observed_values)}"
        else:
            text = f"two values, {road} is road" if road else "all background"
        if self.ignored_values:
            text += f"; {format_values(self.ignored_values)} is unlabeled"
        return f"opacity, {text}" if self.uses_alpha else text

    def is_road(self, values: np.ndarray) -> np.ndarray:
        """Return where the label `values` are road."""
        if self.threshold is None:
            return _is_member(values, self.road_values)
        is_bright = compute_brightness(values) >= round(self.threshold, THRESHOLD_DECIMALS)
        return ~is_bright if self.is_inverted else is_bright

    def read_values(self, raster: Raster, window: Window) -> np.ndarray:
        """Read the (H, W) values that this encoding applies to."""
        alpha = read_alpha(raster, window) if self.uses_alpha else None
        return read_values(raster, window) if alpha is None else alpha

    def count_pixels(self, histogram: LabelHistogram) -> tuple[int, int]:
        """Return the number of road pixels and the number of labeled pixels in `histogram`."""
        counts = histogram.alpha.counts if self.uses_alpha and histogram.alpha else histogram.counts
        values, pixel_counts = np.array(list(counts)), np.array(list(counts.values()), int)
        is_labeled = ~_is_member(values, self.ignored_values)
        return int(pixel_counts[is_labeled & self.is_road(values)].sum()), int(pixel_counts[is_labeled].sum())

    def read(self, raster: Raster, window: Window, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read and decode a window of a label raster.

        Args:
            raster: The label raster.
            window: The pixels to read.
            valid: An (H, W) bool array that is False where there is no imagery.

        Returns:
            Two (H, W) bool arrays: road, and `valid` without the unlabeled pixels.

        Raises:
            DataError: The raster is corrupt, or holds a value that a binary encoding does not have.
        """
        values = self.read_values(raster, window)
        if self.kind == "binary":
            is_unexpected = valid & ~_is_member(values, {0, *self.observed_values, *self.ignored_values})
            if is_unexpected.any():
                raise DataError(
                    f"{raster.name} holds the value {format_value(values[is_unexpected][0])}, but the other labels "
                    f"have {self.description}; list the road values in road_value"
                )
        valid = valid & ~_is_member(values, self.ignored_values)
        return self.is_road(values) & valid, valid


def _is_member(values: np.ndarray, choices: Iterable[float]) -> np.ndarray:
    is_member = np.zeros(values.shape, bool)
    for choice in choices:  # several times faster than np.isin for a few choices
        is_member |= values == choice
    return is_member


def format_values(values: Iterable[float]) -> str:
    """List label values for a message."""
    return format_truncated_list([format_value(value) for value in values], MAX_LISTED_VALUES)
