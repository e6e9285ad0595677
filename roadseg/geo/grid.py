"""The location of a raster's pixels on the Earth, and their size in true meters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import transform as transform_coordinates

from roadseg.errors import ConfigError, DataError
from roadseg.geo.gdal import GDAL_ERRORS
from roadseg.geo.georeferencing import Georeferencing, approximate_rpcs
from roadseg.geo.rasters import Raster

PIXEL_CRS = 'LOCAL_CS["pixels",UNIT["pixel",1]]'  # x to the right and y downward from the top left corner
GEOCENTRIC_CRS = "EPSG:4978"
# An affine transform replaces ground control points unless its error at one of them exceeds both limits.
MAX_RESIDUAL_PX = 2
MAX_RESIDUAL_M = 2


@dataclass(frozen=True)
class RasterGrid:
    """The pixel grid of a georeferenced raster. `name` identifies the raster in error messages."""

    name: str
    crs: CRS
    transform: Affine
    width: int
    height: int

    @classmethod
    def from_raster(cls, raster: Raster) -> "RasterGrid | None":
        """Return the grid, or None unless `raster` has a transform and a CRS. A world file alone has no units.

        Raises:
            DataError: No affine transform fits the raster's ground control points.
        """
        grid = _create_grid(raster, raster.georeferencing)
        residual_px = raster.georeferencing.residual_px
        if grid and residual_px > MAX_RESIDUAL_PX and residual_px * max(grid.pixel_size_m) > MAX_RESIDUAL_M:
            raise DataError(
                f"{raster.name} has ground control points that are up to {residual_px:.0f} pixels from a regular "
                f"grid, expected at most {MAX_RESIDUAL_PX}; rectify it with gdalwarp"
            )
        return grid

    def project_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (N, 2) columns and rows to (2, N) coordinates in the CRS."""
        matrix = np.array(self.transform).reshape(3, 3)[:2]
        homogeneous_pixels = np.vstack([pixels.T, np.ones(len(pixels))])
        return np.asarray(matrix @ homogeneous_pixels)

    def convert_to_geocentric(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (N, 2) columns and rows to (N, 3) geocentric meters, which no projection distorts.

        Raises:
            DataError: A pixel lies outside the valid area of the CRS.
        """
        x, y = self.project_pixels(pixels)
        try:
            return np.array(transform_coordinates(self.crs, GEOCENTRIC_CRS, x, y, np.zeros(len(x)))).T
        except GDAL_ERRORS as error:
            raise DataError(f"{self.name} has coordinates outside its CRS; assign the correct CRS ({error})") from error

    @cached_property
    def pixel_size_m(self) -> tuple[float, float]:
        """The width and height of the central pixel. They differ for a raster in degrees."""
        pixels = np.array([[0, 0], [1, 0], [0, 1]]) + np.array([self.width, self.height]) / 2
        center, right, below = self.convert_to_geocentric(pixels)
        return float(np.linalg.norm(right - center)), float(np.linalg.norm(below - center))


@dataclass(frozen=True)
class PixelGrid(RasterGrid):
    """The grid of an image without georeferencing, whose coordinates are columns and rows."""

    pixel_side_m: float = 1

    @classmethod
    def from_size(cls, width: int, height: int, pixel_size_m: float | None) -> "PixelGrid":
        """Create a grid of square pixels, which measure 1 m if `pixel_size_m` is None."""
        return cls("pixels", CRS.from_wkt(PIXEL_CRS), Affine.identity(), width, height, pixel_size_m or 1)

    @cached_property
    def pixel_size_m(self) -> tuple[float, float]:
        """The width and height of a pixel."""
        return self.pixel_side_m, self.pixel_side_m


def estimate_pixel_size(raster: Raster) -> tuple[float, float] | None:
    """Return the width and height of a pixel in meters, or None if unknown.

    Unlike `RasterGrid`, it accepts georeferencing that is too imprecise to locate roads, such as RPCs.
    """
    grid = _create_grid(raster, raster.georeferencing) or _create_grid(raster, approximate_rpcs(raster.dataset))
    return grid.pixel_size_m if grid else None


def validate_pixel_size(pixel_size_m: float | None) -> None:
    """Raise `ConfigError` unless `pixel_size_m` is None, or positive and finite."""
    if pixel_size_m is not None and not 0 < pixel_size_m < np.inf:
        raise ConfigError(f"the pixel size is {pixel_size_m}; expected meters per pixel, above 0")


def _create_grid(raster: Raster, georeferencing: Georeferencing | None) -> RasterGrid | None:
    if not georeferencing or georeferencing.transform.is_identity:
        return None
    crs = georeferencing.crs
    if not crs or not (crs.is_geographic or crs.is_projected):
        return None
    return RasterGrid(raster.name, crs, georeferencing.transform, raster.width, raster.height)
