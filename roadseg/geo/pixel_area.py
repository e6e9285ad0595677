"""An area of interest in the pixel coordinates of one scene."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import TYPE_CHECKING, Self

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize
from rasterio.windows import Window

from roadseg.geo.gdal import allow_missing_georeferencing
from roadseg.geo.grid import RasterGrid
from roadseg.geo.rasters import subdivide_window
from roadseg.hashing import compute_digest

if TYPE_CHECKING:
    from roadseg.geo.vector import Area


@dataclass(frozen=True)
class PixelArea:
    """Polygons whose coordinates are columns and rows. It is picklable, and several threads may use it at once."""

    polygons: shapely.Geometry

    @classmethod
    def from_area(cls, area: "Area", grid: RasterGrid) -> Self | None:
        """Return the part of `area` inside `grid`, or None if that is smaller than a pixel."""
        clipped = area.clip(grid, Window(0, 0, grid.width, grid.height))
        polygons = shapely.make_valid(shapely.transform(clipped, lambda points: points / grid.pixel_size_m))
        return cls(polygons).intersect_windows([Window(0, 0, grid.width, grid.height)])

    @classmethod
    def from_windows(cls, windows: Sequence[Window]) -> Self:
        """Return the union of `windows`."""
        return cls(shapely.union_all([convert_window_to_box(window) for window in windows]))

    def intersect_windows(self, windows: Sequence[Window]) -> Self | None:
        """Return the part of the area inside `windows`, or None if that is smaller than a pixel."""
        polygons = _select_polygons(self.polygons.intersection(self.from_windows(windows).polygons))
        return type(self)(polygons) if polygons.area >= 1 else None

    @property
    def pixel_count(self) -> int:
        """The approximate number of pixels inside the polygons."""
        return round(self.polygons.area)

    def compute_digest(self) -> str:
        """Return a digest of the polygons that ignores rounding errors."""
        return compute_digest(np.round(shapely.get_coordinates(self.polygons.normalize()), 2).tolist())

    def get_bounding_window(self, window: Window) -> Window | None:
        """Return the smallest window that contains the part of the area inside `window`, or None if there is none."""
        polygons = self._clip(window)
        return None if polygons.is_empty else _get_bounding_window(polygons)

    def sample_pixels(self, count_per_side: int, min_spacing_px: int) -> list[Window]:
        """Return one pixel of the area, as a window, from each cell of a grid over its bounds that it intersects."""
        bounds = _get_bounding_window(self.polygons)
        cell_size = (max(min_spacing_px, ceil(length / count_per_side)) for length in (bounds.width, bounds.height))
        points = shapely.point_on_surface([self._clip(cell) for cell in subdivide_window(bounds, *cell_size)])
        return [Window(int(x), int(y), 1, 1) for x, y in shapely.get_coordinates(points)]

    def rasterize(self, window: Window) -> np.ndarray:
        """Return an (H, W) bool array that is True for the pixels of `window` whose centers lie in the area."""
        shape = (window.height, window.width)
        polygons = self._clip(window)
        if polygons.is_empty or polygons.area == window.width * window.height:
            return np.full(shape, not polygons.is_empty)
        transform = Affine.translation(window.col_off, window.row_off)
        with allow_missing_georeferencing():
            return np.asarray(rasterize([polygons], shape, transform=transform, dtype="uint8")).view(bool)

    def _clip(self, window: Window) -> shapely.Geometry:
        return _select_polygons(self.polygons.intersection(convert_window_to_box(window)))


def convert_window_to_box(window: Window) -> shapely.Polygon:
    """Return the outline of `window`, in columns and rows."""
    (top, bottom), (left, right) = window.toranges()
    return shapely.box(left, top, right, bottom)


def _get_bounding_window(polygons: shapely.Geometry) -> Window:
    left, top, right, bottom = polygons.bounds
    return Window.from_slices((floor(top), ceil(bottom)), (floor(left), ceil(right)))


def _select_polygons(geometry: shapely.Geometry) -> shapely.MultiPolygon:
    """Omit the lines and points that an intersection has where its operands only touch."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon([part for part in parts if part.area])
