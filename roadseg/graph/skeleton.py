"""Windowed thinning of a mask of any size.

Thinning depends only on the pixels within about one road width. A window with a wider halo therefore gives the same
skeleton as the whole mask, and the skeletons of adjacent windows join without stitching.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import Lock

import cv2
import numpy as np
from rasterio.windows import Window

from roadseg.errors import DataError
from roadseg.geo.rasters import expand_window, get_relative_slices, subdivide_window
from roadseg.graph.points import COLUMN_COUNT, XY
from roadseg.graph.thinning import thin_mask
from roadseg.parallel import thread_map

WINDOW_PX = 1024
MIN_HALO_PX = 64
MAX_HALO_PX = 1024
HALO_RADII = 2.5  # the halo that thinning needs, as a multiple of the largest road radius
MAX_ROAD_RADIUS_PX = MAX_HALO_PX / HALO_RADII
OUTLINE_WIDTH_PX = 32  # what remains of a filled region that is wider than any road
THICK_RADIUS_PX = 100
THICKNESS_SAMPLING_STEP_PX = 4
MIN_ROAD_WIDTH_PX = 3.0
SMOOTHING_SIGMA_PX = 1.0  # removes the noise that thinning would turn into spurs, holes and breaks
SMOOTHING_KERNEL_PX = (5, 5)
MIN_SMOOTHED_WIDTH_PX = 4.0  # smoothing would erase narrower roads
MAX_PINHOLE_SIDE_PX = 24
MIN_HOLE_AREA_PX = 16
MAX_SUBPIXEL_OFFSET_PX = 0.45  # keeps a point inside its pixel
RADIUS_BIAS_PX = 0.25  # the distance transform measures to the center of the first background pixel
MAX_SKELETON_PIXELS = 20 * 10**6
MIN_ROAD_LEVEL = 128


@dataclass(frozen=True)
class MaskSource:
    """A mask that can be read window by window.

    Attributes:
        name: The mask's name in error messages.
        window: The whole extent, with zero offsets.
        read: Returns a window's uint8 values. Values of 128 and above are road.
        has_probability: Whether the values are probabilities times 255, instead of only 0 and 255.
    """

    name: str
    window: Window
    read: Callable[[Window], np.ndarray]
    has_probability: bool = False

    @classmethod
    def from_array(cls, road: np.ndarray) -> "MaskSource":
        """Wrap the 2-D boolean array `road`."""
        height, width = road.shape
        return cls("the mask", Window(0, 0, width, height), lambda window: road[window.toslices()] * np.uint8(255))

    @property
    def size(self) -> np.ndarray:
        """The width and height in pixels."""
        return np.array([self.window.width, self.window.height])

    def sample_probability(self, points: np.ndarray) -> np.ndarray:
        """Return the road probability at each of `points`. It reads their whole bounding box."""
        pixels = np.minimum(points[:, XY].astype(int), self.size - 1)
        corner = pixels.min(axis=0)
        columns, rows = (pixels - corner).T
        window = Window(*corner.tolist(), int(columns.max()) + 1, int(rows.max()) + 1)
        return self.read(window)[rows, columns] / 255


def measure_area_and_perimeter(road: np.ndarray) -> np.ndarray:
    """Return the area and the perimeter of the boolean mask `road`. The mean road width is 2 * area / perimeter."""
    transition_count = np.count_nonzero(road[1:] != road[:-1]) + np.count_nonzero(road[:, 1:] != road[:, :-1])
    perimeter = transition_count * np.pi / 4  # corrects for the staircase of pixel edges, averaged over all angles
    return np.array([np.count_nonzero(road), perimeter])


def extract_skeleton_points(source: MaskSource) -> tuple[np.ndarray, float]:
    """Thin a mask.

    Args:
        source: The mask.

    Returns:
        One point for each skeleton pixel, in row-major order, and the mean road width in pixels.

    Raises:
        DataError: The skeleton has more than `MAX_SKELETON_PIXELS` pixels.
    """
    lock = Lock()

    def read_with_lock(window: Window) -> np.ndarray:
        with lock:
            return source.read(window)

    def measure_window(window: Window) -> tuple[float, ...]:
        road = cv2.medianBlur(read_with_lock(window), 3) >= MIN_ROAD_LEVEL
        return *measure_area_and_perimeter(road), _has_thick_region(road)

    windows = subdivide_window(source.window, WINDOW_PX, WINDOW_PX)
    area, perimeter, thick_window_count = np.sum(list(thread_map(measure_window, windows)), axis=0)
    road_width_px = max(MIN_ROAD_WIDTH_PX, 2 * area / max(perimeter, 1))
    if thick_window_count:  # the halos are wide, and larger windows repeat less of them
        windows = subdivide_window(source.window, 2 * WINDOW_PX, 2 * WINDOW_PX)

    locked_source = replace(source, read=read_with_lock)
    parts = []
    point_count = 0
    for part in thread_map(lambda window: _thin_window(locked_source, window, road_width_px), windows):
        parts.append(part)
        point_count += len(part)
        if point_count > MAX_SKELETON_PIXELS:
            raise DataError(f"{source.name} has over {MAX_SKELETON_PIXELS:,} centerline pixels; trace it in parts")
    points = np.concatenate(parts)
    return points[np.lexsort(points[:, XY].astype(np.int32).T)], road_width_px


def _has_thick_region(road: np.ndarray) -> bool:
    """Return whether `road` contains a filled square with a half-side of over `THICK_RADIUS_PX`."""
    samples = road[::THICKNESS_SAMPLING_STEP_PX, ::THICKNESS_SAMPLING_STEP_PX]
    distances = cv2.distanceTransform(np.pad(samples, 1).view(np.uint8), cv2.DIST_C, 3)
    return bool(distances.max() * THICKNESS_SAMPLING_STEP_PX > THICK_RADIUS_PX)


def _thin_window(source: MaskSource, window: Window, road_width_px: float) -> np.ndarray:
    """Return the skeleton points inside `window`, growing the halo until it is wide enough."""
    halo_px = MIN_HALO_PX
    while True:
        padded_window = expand_window(window, halo_px, source.window)
        core = get_relative_slices(window, padded_window)
        values = source.read(padded_window)
        is_smoothed = source.has_probability and road_width_px >= MIN_SMOOTHED_WIDTH_PX
        levels = cv2.GaussianBlur(values, SMOOTHING_KERNEL_PX, SMOOTHING_SIGMA_PX) if is_smoothed else values
        road = _fill_pinholes(levels >= MIN_ROAD_LEVEL, min(road_width_px, MAX_PINHOLE_SIDE_PX))
        if not road[core].any():
            return np.empty((0, COLUMN_COUNT), np.float32)
        distances = _compute_distances(road)
        required_halo_px = min(MAX_HALO_PX, HALO_RADII * distances.max())
        if padded_window == source.window or halo_px >= required_halo_px:
            break
        while halo_px < required_halo_px:
            halo_px *= 2
    if distances.max() > MAX_ROAD_RADIUS_PX:
        road &= ~_find_filled_interior(distances)
        distances = _compute_distances(road)

    rows, columns = np.divmod(np.flatnonzero(thin_mask(road)[core]), window.width)  # faster than np.nonzero
    row_slice, column_slice = core
    y = rows + row_slice.start + 1  # `distances` has a border of one pixel
    x = columns + column_slice.start + 1
    # The center of a road of even width lies between two pixels. The gradient of the distance gives the side.
    gradient = np.array([distances[y, x + 1] - distances[y, x - 1], distances[y + 1, x] - distances[y - 1, x]]) / 2
    pixel_centers = np.array([columns + window.col_off, rows + window.row_off]) + 0.5
    coordinates = pixel_centers + gradient.clip(-MAX_SUBPIXEL_OFFSET_PX, MAX_SUBPIXEL_OFFSET_PX)
    radii = distances[y, x] - RADIUS_BIAS_PX
    probabilities = values[core][rows, columns] / 255
    return np.column_stack([*coordinates, radii, probabilities, np.zeros(len(radii))]).astype(np.float32)


def _compute_distances(road: np.ndarray) -> np.ndarray:
    """Return the distance to the background, for `road` with a background border of one pixel."""
    return cv2.distanceTransform(np.pad(road, 1).view(np.uint8), cv2.DIST_L2, 5)


def _find_filled_interior(distances: np.ndarray) -> np.ndarray:
    """Return all but the outline of the regions that are wider than any road. The outline keeps roads connected."""
    is_outside_core = distances[1:-1, 1:-1] <= MAX_ROAD_RADIUS_PX
    distances_to_core = cv2.distanceTransform(is_outside_core.view(np.uint8), cv2.DIST_L2, 5)
    return distances_to_core < MAX_ROAD_RADIUS_PX - OUTLINE_WIDTH_PX


def _fill_pinholes(road: np.ndarray, road_width_px: float) -> np.ndarray:
    """Fill the holes of up to half a square road width. Traffic islands and medians are larger."""
    road = np.ascontiguousarray(road)
    contours, hierarchy = cv2.findContours(road.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return road
    max_area_px = max(MIN_HOLE_AREA_PX, road_width_px**2 / 2)
    *_, parent_indices = hierarchy[0].T
    for index in np.flatnonzero(parent_indices >= 0).tolist():
        _, _, width, height = cv2.boundingRect(contours[index])
        if max(width, height) <= 2 * road_width_px and cv2.contourArea(contours[index]) <= max_area_px:
            cv2.fillPoly(road.view(np.uint8), [contours[index]], 1)
    return road
