"""Reading a label raster as one number for each pixel: a gray level, a class index or a packed color."""

import re
from collections.abc import Iterable
from numbers import Real

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from roadseg.errors import ConfigError, DataError
from roadseg.geo.rasters import Raster, read_palette

COLOR_OFFSET = 1 << 24  # a color other than gray has the value COLOR_OFFSET + 0xRRGGBB
NAN_VALUE = -1  # stands for NaN, and for the extreme floats that mark nodata
MAX_FLOAT_VALUE = 1e30
FLOAT_DECIMALS = 3
MIN_OPAQUE_ALPHA = 128

ValueChoice = float | str | Iterable[float | str] | None  # numbers and "#rrggbb" colors, as a user gives them


def read_values(raster: Raster, window: Window) -> np.ndarray:
    """Read a window of a label raster.

    Args:
        raster: The label raster.
        window: The pixels to read.

    Returns:
        An (H, W) array of gray levels, class indices or packed colors.

    Raises:
        DataError: The raster is corrupt, or has differing bands that are not 8-bit RGB.
    """
    bands = raster.read(window=window)
    if raster.colorinterp[0] == ColorInterp.palette:
        return _decode_palette(bands[0], read_palette(raster)[:, :3])
    if raster.colorinterp[-1] == ColorInterp.alpha:
        bands = bands[:-1] * (bands[-1] >= MIN_OPAQUE_ALPHA)
    if bands.dtype.kind == "f":
        bands = np.where(bands < MAX_FLOAT_VALUE, bands, NAN_VALUE).clip(NAN_VALUE, None)
        bands = bands.astype(np.float64).round(FLOAT_DECIMALS)
    is_rgb = len(bands) >= 3 and bands.dtype == np.uint8
    if len(bands) > 1 and not is_rgb and (bands != bands[0]).any():
        raise DataError(f"{raster.name} has {len(bands)} differing bands; save labels as one band or as 8-bit RGB")
    return _pack_colors(bands[:3])


def read_alpha(raster: Raster, window: Window) -> np.ndarray | None:
    """Read the (H, W) opacity from an alpha band or a palette, or return None if the raster has none."""
    if raster.colorinterp[-1] == ColorInterp.alpha:
        return raster.read(raster.count, window=window)
    if raster.colorinterp[0] == ColorInterp.palette and any(color[3] < 255 for color in raster.colormap(1).values()):
        return np.asarray(read_palette(raster)[raster.read(1, window=window), 3])
    return None


def read_palette_aliases(raster: Raster) -> dict[float, float]:
    """Map a palette's indices to the colors that `read_values` returns, or its colors to the returned indices."""
    if raster.colorinterp[0] != ColorInterp.palette:
        return {}
    colors = read_palette(raster)[:, :3]
    indices = np.arange(len(raster.colormap(1)))
    values = _decode_palette(indices, colors).tolist()
    aliases = _pack_colors(colors[indices].T) if values == indices.tolist() else indices
    # Unused entries are black, and must not stand for the background.
    background_alias = aliases[values.index(0)] if 0 in values else None
    pairs = zip(aliases.tolist(), values, strict=True)
    return {alias: value for alias, value in pairs if value or alias == background_alias}


def _decode_palette(indices: np.ndarray, colors: np.ndarray) -> np.ndarray:
    is_gray = (colors == colors[:, :1]).all()
    has_black_background = not colors[0].any() or not colors[1].any()
    if not is_gray and not has_black_background:
        return indices  # the colors only display class indices
    return np.asarray(_pack_colors(colors.T)[indices])


def _pack_colors(bands: np.ndarray) -> np.ndarray:
    """Convert (C, ...) bands to (...) values."""
    is_gray = (bands[1:] == bands[0]).all(axis=0)
    if is_gray.all():
        return np.asarray(bands[0])
    red, green, blue = bands.astype(np.int32)
    return np.where(is_gray, red, COLOR_OFFSET | red << 16 | green << 8 | blue)


def unpack_color(value: float) -> list[float]:
    """Return the red, green and blue channels of a label value."""
    if value < COLOR_OFFSET:
        return [value] * 3
    return [int(value) >> shift & 255 for shift in (16, 8, 0)]


def get_brightness(value: float) -> float:
    """Return the brightest channel of a label value."""
    return max(unpack_color(value))


def compute_brightness(values: np.ndarray) -> np.ndarray:
    """Return the brightest channel of each of `values`."""
    if values.dtype not in (np.int32, np.int64):
        return values
    brightest = np.maximum(np.maximum(values >> 16 & 255, values >> 8 & 255), values & 255)
    return np.where(values >= COLOR_OFFSET, brightest, values)


def format_value(value: float) -> str:
    """Return a label value as a user types it: a number or `#rrggbb`."""
    return f"#{int(value) - COLOR_OFFSET:06x}" if value >= COLOR_OFFSET else f"{value:g}"


def parse_value(value: float | str) -> float:
    """Convert a number or a `#rrggbb` color to a label value.

    Raises:
        ConfigError: `value` is neither.
    """
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        channels = np.array(list(bytes.fromhex(value[1:])))
        return float(_pack_colors(channels[:, None])[0])
    raise ConfigError(
        f"a label value must be a number, a color such as '#ff0000', or a name from a class table; got {value!r}"
    )


def is_class_name(value: float | str) -> bool:
    """Return whether a user's label value is a name, and not a number or a color."""
    return isinstance(value, str) and not value.startswith("#")


def parse_values(choice: ValueChoice) -> tuple[float, ...]:
    """Convert None, one number or color, or several of them, to label values.

    Raises:
        ConfigError: An item is neither a number nor a `#rrggbb` color.
    """
    return tuple(map(parse_value, list_choices(choice)))


def list_choices(choice: ValueChoice) -> list[float | str]:
    """Return None, one item or several items as a list."""
    if choice is None:
        return []
    if isinstance(choice, Iterable) and not isinstance(choice, str):
        return list(choice)
    return [choice]
