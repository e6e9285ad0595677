"""Detecting nodata that a file does not declare: fill values, and blank areas along the image border."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, sqrt
from typing import TYPE_CHECKING

import cv2
import numpy as np
from rasterio.windows import Window

from roadseg.geo.rasters import align_window, subdivide_window

if TYPE_CHECKING:
    from roadseg.geo.pixel_area import PixelArea

# Yields the result of a picklable function for the (H, W, 3) pixels of each window, in order.
PixelMapper = Callable[[Callable[[np.ndarray], np.ndarray], list[Window]], Iterable[np.ndarray]]

# A blank area is pure white or pure black, large, and touches the border. A saturated roof or a shadow is small or
# interior, and stays valid. A blank area nearly always includes a corner and a roof seldom does, so the limits differ.
MIN_CORNER_AREA_PX = 10_000
MIN_EDGE_AREA_PX = 250_000
MIN_AREA_FRACTION = 0.1  # replaces either limit in a small image
MIN_BORDER_RUN_PX = 32
COARSE_MAP_SIDE = 2048
MAX_CELL_PX = 32
SCAN_WIDTH_PX = 8192
SCAN_HEIGHT_PX = 256
AREA_SCAN_WIDTH_PX = 1024

COMMON_FILL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31))
MIN_FLOAT_FILL_MAGNITUDE = 1e19
POSITIVE_FILL_VALUES = (255, 999, 9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
# Another extreme value is a fill value if the gap to all other values is this many times their spread.
MIN_NEGATIVE_FILL_GAP = 0.5
MIN_FILL_GAP = 2
MAX_FILL_VALUE_COUNT = 3


@dataclass(frozen=True)
class BlankAreas:
    """The blank areas of a scene.

    Attributes:
        cells_by_value: For each blank value, a coarse boolean map of the cells in or next to a blank area.
        cell_px: The side of a cell.
    """

    cells_by_value: dict[float, np.ndarray]
    cell_px: int

    def touches_window(self, window: Window) -> bool:
        """Return whether `window` may contain a blank pixel."""
        slices = tuple(slice(start // self.cell_px, ceil(stop / self.cell_px)) for start, stop in window.toranges())
        return any(cells[slices].any() for cells in self.cells_by_value.values())

    def match_pixels(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """Return the (H, W) mask of the blank pixels among the (H, W, 3) `pixels` of `window`."""
        is_blank = np.zeros(pixels.shape[:2], bool)
        rows, columns = (np.arange(start, stop) // self.cell_px for start, stop in window.toranges())
        for value, cells in self.cells_by_value.items():
            if cells[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].any():
                is_blank |= cells[rows][:, columns] & match_color(pixels, value)
        return is_blank


def match_color(pixels: np.ndarray, color: float | Sequence[float]) -> np.ndarray:
    """Return the (H, W) mask of the (H, W, 3) `pixels` that equal `color`, given per band or as one value."""
    values = np.full(3, color, np.float64)
    if pixels.dtype in (np.uint8, np.uint16, np.int16):
        return cv2.inRange(pixels, values, values) > 0
    return np.asarray((pixels == values).all(axis=2))


def match_fill_values(pixels: np.ndarray, fill_values: Sequence[float] = ()) -> np.ndarray:
    """Return the (H, W) mask of the (H, W, 3) `pixels` that are not imagery.

    A pixel matches if any band is not finite or has one of `COMMON_FILL_VALUES` or `fill_values`. The fill value 0
    must be in all bands.
    """
    is_fill = match_color(pixels, 0) if 0 in fill_values else np.zeros(pixels.shape[:2], bool)
    minimum, maximum = float(pixels.min()), float(pixels.max())
    if not -MIN_FLOAT_FILL_MAGNITUDE < minimum <= maximum < MIN_FLOAT_FILL_MAGNITUDE:  # also true for NaN
        is_fill |= ~(np.abs(pixels) < MIN_FLOAT_FILL_MAGNITUDE).all(axis=2)
    for value in (*COMMON_FILL_VALUES, *fill_values):
        if value != 0 and not (value < minimum or value > maximum):
            is_fill |= (pixels == value).any(axis=2)
    return is_fill


def find_fill_values(samples: np.ndarray) -> tuple[float, ...]:
    """Return the extreme values of (N, 3) `samples` that are far from all others, such as -1 among reflectances."""
    values = np.unique(samples).astype(np.float64)
    fill_values: list[float] = []
    while len(fill_values) < MAX_FILL_VALUE_COUNT and len(values) > 3:
        spread = values[-2] - values[1]
        min_low_gap = MIN_NEGATIVE_FILL_GAP if values[0] < 0 else MIN_FILL_GAP
        if values[0] <= 0 and values[1] - values[0] > min_low_gap * spread:
            fill_values.append(float(values[0]))
            values = values[1:]
        elif values[-1] in POSITIVE_FILL_VALUES and values[-1] - values[-2] > MIN_FILL_GAP * spread:
            fill_values.append(float(values[-1]))
            values = values[:-1]
        else:
            break
    return tuple(fill_values)


def find_blank_areas(
    read_pixels: Callable[[Window], np.ndarray], map_pixels: PixelMapper, bounds: Window, values: Sequence[float]
) -> BlankAreas | None:
    """Find the blank areas of a scene. Only the border is read, unless it has a run of one of `values`.

    Args:
        read_pixels: Returns the (H, W, 3) pixels of a window.
        map_pixels: Scans the scene.
        bounds: The whole scene.
        values: The values that a blank area may have in all bands.

    Returns:
        None if there are no blank areas.
    """
    border = _read_border(read_pixels, bounds.width, bounds.height)
    run_px = min(MIN_BORDER_RUN_PX, bounds.width, bounds.height)
    values = [value for value in values if _has_run(match_color(border, value)[0], run_px)]
    return _scan_blank_areas(map_pixels, bounds, values, None) if values else None


def find_blank_areas_within(
    area: "PixelArea", samples: Iterable[np.ndarray], map_pixels: PixelMapper, bounds: Window, values: Sequence[float]
) -> BlankAreas | None:
    """Like `find_blank_areas`, but read only `area`, and only if one of the (H, W, 3) `samples` of it is blank."""
    values = sorted({value for pixels in samples for value in values if match_color(pixels, value).all()})
    return _scan_blank_areas(map_pixels, bounds, values, area) if values else None


def _scan_blank_areas(
    map_pixels: PixelMapper, bounds: Window, values: Sequence[float], area: "PixelArea | None"
) -> BlankAreas | None:
    cell_px = min(ceil(sqrt(bounds.width * bounds.height) / COARSE_MAP_SIDE), MAX_CELL_PX)
    scan_width_px = AREA_SCAN_WIDTH_PX if area else SCAN_WIDTH_PX
    windows = subdivide_window(bounds, scan_width_px // cell_px * cell_px, SCAN_HEIGHT_PX // cell_px * cell_px)
    if area:
        parts = filter(None, map(area.get_bounding_window, windows))
        windows = [align_window(part, cell_px, cell_px).intersection(bounds) for part in parts]
    shape = (ceil(bounds.height / cell_px), ceil(bounds.width / cell_px))
    uniform_cells, unread_cells = np.zeros((len(values), *shape), np.uint8), np.ones(shape, np.uint8)
    for window, cells in zip(windows, map_pixels(partial(_find_uniform_cells, values, cell_px), windows), strict=True):
        top, left = window.row_off // cell_px, window.col_off // cell_px
        target = np.s_[..., top : top + cells.shape[1], left : left + cells.shape[2]]
        uniform_cells[target], unread_cells[target] = cells, 0
    area_px = area.pixel_count if area else bounds.width * bounds.height
    cells_by_value = {}
    for value, cells in zip(values, uniform_cells, strict=True):
        blank_cells = _select_border_regions(cells, unread_cells, cell_px, area_px)
        if blank_cells.any():
            cells_by_value[value] = cv2.dilate(blank_cells, np.ones((5, 5), np.uint8)) > 0
    return BlankAreas(cells_by_value, cell_px) if cells_by_value else None


def _read_border(read_pixels: Callable[[Window], np.ndarray], width: int, height: int) -> np.ndarray:
    """Return the border pixels as one row. They are read from top to bottom, as sequential formats require."""
    windows = [Window(0, 0, width, 1)]
    for strip in subdivide_window(Window(0, 0, width, height), width, SCAN_HEIGHT_PX):
        windows += [Window(column, strip.row_off, 1, strip.height) for column in (0, width - 1)]
    windows.append(Window(0, height - 1, width, 1))
    return np.concatenate([read_pixels(window).reshape(1, -1, 3) for window in windows], axis=1)


def _has_run(mask: np.ndarray, length: int) -> bool:
    return bool(np.convolve(mask, np.ones(length), "valid").max() == length)


def _find_uniform_cells(values: Sequence[float], cell_px: int, pixels: np.ndarray) -> np.ndarray:
    """Return, for each value, a uint8 map that is 1 for the cells in which every pixel has that value."""
    kernel = np.ones((cell_px, cell_px), np.uint8)
    masks = (match_color(pixels, value).view(np.uint8) for value in values)
    return np.stack([cv2.erode(mask, kernel, anchor=(0, 0))[::cell_px, ::cell_px] for mask in masks])


def _select_border_regions(cells: np.ndarray, unread_cells: np.ndarray, cell_px: int, scene_area_px: int) -> np.ndarray:
    """Keep the connected regions of `cells` that touch the border or an unread cell, and are large enough."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(cells, connectivity=4)
    labels = np.asarray(labels, np.int32)
    outline_labels = labels[(cv2.dilate(unread_cells, np.ones((3, 3), np.uint8)) & cells) > 0]
    edge_labels = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1], outline_labels])
    corner_labels = labels[[0, 0, -1, -1], [0, -1, 0, -1]]
    min_areas_px = np.full(len(statistics), np.inf)
    min_areas_px[edge_labels] = min(MIN_EDGE_AREA_PX, MIN_AREA_FRACTION * scene_area_px)
    min_areas_px[corner_labels] = min(MIN_CORNER_AREA_PX, MIN_AREA_FRACTION * scene_area_px)
    min_areas_px[0] = np.inf  # label 0 is the background
    areas_px = statistics[:, cv2.CC_STAT_AREA].astype(np.int64) * cell_px**2
    return (areas_px >= min_areas_px).view(np.uint8)[labels]
