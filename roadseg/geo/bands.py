"""Selecting the three bands of a raster that a network receives as red, green and blue."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rasterio.enums import ColorInterp

from roadseg.errors import DataError
from roadseg.geo.rasters import Raster

RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_EXAMPLE_BANDS_BY_COUNT = {1: "1,1,1", 2: "1,1,2", 3: "1,2,3", 4: "1,2,3", 8: "5,3,2"}
_NON_VISIBLE_WORDS = {"edge", "infra", "infrared", "ir", "nir", "near", "coastal", "deep", "ultra"}


class BandSelectionError(DataError):
    """The bands of a raster must be selected explicitly, or the selection does not fit the raster."""


@contextmanager
def name_band_option(option_name: str) -> Iterator[None]:
    """Append the name of the caller's setting, such as `--bands`, to a `BandSelectionError` raised in the block."""
    try:
        yield
    except BandSelectionError as error:
        raise BandSelectionError(f"{error}, with {option_name}") from None


def create_band_error(raster: Raster, problem: str) -> BandSelectionError:
    """Return an error that states `problem` after the raster's name, and suggests a selection."""
    example = _EXAMPLE_BANDS_BY_COUNT.get(raster.count, "3,2,1")
    return BandSelectionError(f"{raster.name} {problem}; select three bands, for example {example}")


def select_bands(raster: Raster, requested_bands: Sequence[int] | None = None) -> list[int]:
    """Return three 1-based band indices: `requested_bands`, or else the red, green and blue bands.

    Descriptions take precedence over color interpretations, which GDAL assigns by position unless told otherwise.

    Raises:
        BandSelectionError: A requested band does not exist, or the red, green and blue bands cannot be identified.
    """
    if requested_bands:
        if max(requested_bands) > raster.count:
            raise create_band_error(raster, f"has {raster.count} bands, so it has no band {max(requested_bands)}")
        return list(requested_bands)
    interpretations = list(raster.colorinterp)
    if raster.count == 1 or interpretations[1:] == [ColorInterp.alpha]:
        return [1, 1, 1]
    described_colors = [_parse_color(description) for description in raster.descriptions]
    if any(described_colors) and all(raster.descriptions) and not set(RGB) <= set(described_colors):
        raise create_band_error(raster, f"has the bands {', '.join(raster.descriptions)}, expected red, green and blue")
    for colors in (described_colors, interpretations):
        if set(RGB) <= set(colors):
            return [colors.index(color) + 1 for color in RGB]
    if raster.count in (3, 4):
        return [1, 2, 3]
    raise create_band_error(raster, f"has {raster.count} bands, expected 1, 3 or 4")


def select_preview_bands(raster: Raster) -> list[int]:
    """Return the red, green and blue bands, or else the first band three times, for reading nodata and previews."""
    try:
        return select_bands(raster)
    except BandSelectionError:
        return [1, 1, 1]


def _parse_color(description: str | None) -> ColorInterp | None:
    """Return the visible color that a description such as "R", "Red" or "B04 (red)" names."""
    text = (description or "").strip().lower()
    words = set(re.findall("[a-z]+", text))
    colors = [color for color in RGB if color.name in words or text == color.name[0]]
    return colors[0] if len(colors) == 1 and words.isdisjoint(_NON_VISIBLE_WORDS) else None
