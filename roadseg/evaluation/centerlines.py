"""Centerlines for APLS, as arrays of LineStrings in meters from a window's top left corner."""

from collections import Counter
from typing import TYPE_CHECKING

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio import features
from rasterio.windows import Window

from roadseg.evaluation.apls import SNAP_DISTANCE_M, compute_apls
from roadseg.geo.grid import RasterGrid
from roadseg.graph.skeleton import MaskSource
from roadseg.graph.tracing import trace_road_graph

if TYPE_CHECKING:
    from roadseg.geo.vector import VectorLabels

MIN_NODATA_SIDE_PX = 5  # tracing a mask fills smaller holes, so they must not cut vector lines either
CLIP_MARGIN_M = 0.01  # keeps lines that lie on the window's border


def trace_centerlines(source: MaskSource, pixel_size_m: tuple[float, float]) -> np.ndarray:
    """Trace the mask `source` without bridging, and scale the lines by the pixel's width and height."""
    lines = trace_road_graph(source).lines
    return np.asarray(shapely.transform(lines, lambda points: points * pixel_size_m))


def polygonize_nodata(valid: np.ndarray, window: Window, pixel_size_m: tuple[float, float]) -> list[shapely.Polygon]:
    """Convert invalid pixels to polygons in meters.

    Args:
        valid: The validity of the pixels in `window`.
        window: The position of `valid` relative to the origin of the polygons.
        pixel_size_m: The pixel's width and height.

    Returns:
        The nodata regions that are at least `MIN_NODATA_SIDE_PX` across.
    """
    if valid.all():
        return []
    kernel = np.ones((MIN_NODATA_SIDE_PX, MIN_NODATA_SIDE_PX), np.uint8)
    nodata = cv2.morphologyEx((~valid).view(np.uint8), cv2.MORPH_OPEN, kernel)
    to_meters = Affine.scale(*pixel_size_m) @ Affine.translation(window.col_off, window.row_off)
    outlines = features.shapes(nodata, nodata > 0, transform=to_meters)
    return [shapely.geometry.shape(outline) for outline, _ in outlines]


def clip_centerlines(
    roads: "VectorLabels", grid: RasterGrid, window: Window, nodata_polygons: list[shapely.Polygon]
) -> np.ndarray | None:
    """Clip a vector file's lines to the valid part of a window.

    Args:
        roads: The vector file.
        grid: The raster's georeferencing.
        window: The window of that raster.
        nodata_polygons: The regions to remove, from `polygonize_nodata`.

    Returns:
        The lines, or None if the window contains polygons, which the caller must rasterize and trace.
    """
    lines = roads.query(grid, window)
    if (shapely.get_dimensions(lines) == 2).any():
        return None
    width_m, height_m = np.multiply(grid.pixel_size_m, (window.width, window.height))
    lines = shapely.clip_by_rect(
        lines, -CLIP_MARGIN_M, -CLIP_MARGIN_M, width_m + CLIP_MARGIN_M, height_m + CLIP_MARGIN_M
    )
    if nodata_polygons:
        nodata = shapely.union_all(nodata_polygons)
        shapely.prepare(nodata)
        is_crossing = shapely.intersects(nodata, lines)
        lines[is_crossing] = shapely.difference(lines[is_crossing], nodata)
    return np.asarray(shapely.get_parts(lines))


def count_apls(predicted: np.ndarray, truth: np.ndarray, snap_distance_m: float = SNAP_DISTANCE_M) -> Counter[str]:
    """Return one image's APLS as counts, from whose sums `compute_metrics` derives the mean."""
    return Counter({"apls_sum": compute_apls(predicted, truth, snap_distance_m=snap_distance_m), "apls_images": 1})
