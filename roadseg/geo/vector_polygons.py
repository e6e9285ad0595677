"""Checking by their shape that polygons are road surfaces. All geometries are in meters."""

import numpy as np
import shapely

from roadseg.errors import DataError
from roadseg.geo.selection import WHERE_HINT

MAX_POLYGON_WIDTH_M = 80
MIN_COMPACTNESS = 0.5  # a circle has 1, a square 0.79, and a rectangle of 4 by 1 has 0.5
MAX_ISOLATED_ROAD_COMPACTNESS = 0.2  # a rectangle of 14 by 1, which few buildings reach
MIN_COMPACT_POLYGON_COUNT = 3
TOUCH_DISTANCE_M = 1.0
POLYGON_HINT = (
    f'select the roads with {WHERE_HINT}, such as "ogr_geometry LIKE \'%LINE%\'", or all features with "true"'
)


def _compute_compactness(polygons: np.ndarray) -> np.ndarray:
    return np.asarray(4 * np.pi * shapely.area(polygons) / shapely.length(polygons) ** 2)


def require_narrow_polygons(polygons: np.ndarray, path: str) -> None:
    """Raise DataError if any of `polygons`, from the file at `path`, is too wide for a road."""
    if not shapely.is_empty(shapely.buffer(polygons, -MAX_POLYGON_WIDTH_M / 2, quad_segs=2)).all():
        raise DataError(f"{path} has a polygon over {MAX_POLYGON_WIDTH_M} m wide, which is no road; {POLYGON_HINT}")


def require_road_shapes_among_lines(polygons: np.ndarray, lines: np.ndarray, path: str) -> None:
    """Require that each polygon in a file of road lines is very elongated, or is elongated and touches a line.

    Args:
        polygons: The polygons that no attribute identifies as roads.
        lines: The road lines near them.
        path: The file, for messages.

    Raises:
        DataError: A polygon may be something else, such as a building, a parking lot or the outline of the labels.
    """
    compactness = _compute_compactness(polygons)
    touching_indices, _ = shapely.STRtree(lines).query(polygons, "dwithin", TOUCH_DISTANCE_M)
    touches_line = np.isin(np.arange(len(polygons)), touching_indices)
    is_ambiguous = compactness > np.where(touches_line, MIN_COMPACTNESS, MAX_ISOLATED_ROAD_COMPACTNESS)
    if is_ambiguous.any():
        raise DataError(
            f"{path} has polygons among its lines that neither a class attribute nor their shape identifies as roads, "
            f"such as one of {shapely.area(polygons[is_ambiguous]).max():,.0f} square meters; {POLYGON_HINT}"
        )


def count_building_shapes(polygons: np.ndarray, geometries: np.ndarray, tolerance_m: float) -> int:
    """Count the compact `polygons` that lie within `tolerance_m` of no other of `geometries`, which includes them."""
    compact = polygons[_compute_compactness(polygons) > MIN_COMPACTNESS]
    indices, _ = shapely.STRtree(geometries).query(compact, "dwithin", tolerance_m)
    return int(np.count_nonzero(np.bincount(indices) == 1))


def require_few_building_shapes(building_count: int, polygon_count: int, path: str) -> None:
    """Raise DataError if `building_count`, from `count_building_shapes`, is at least half of `polygon_count`."""
    if building_count >= max(MIN_COMPACT_POLYGON_COUNT, polygon_count / 2):
        raise DataError(
            f"{building_count} polygons are compact and touch no road, like buildings (see {path}); {POLYGON_HINT}"
        )
