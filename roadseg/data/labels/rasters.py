"""Reading a label raster on its image's grid. A georeferenced raster on another grid is read by location."""

from typing import Protocol

import numpy as np
import shapely
from affine import Affine
from rasterio.enums import MaskFlags
from rasterio.warp import reproject
from rasterio.warp import transform as transform_coordinates
from rasterio.windows import Window

from roadseg.data.labels.encoding import LabelHistogram
from roadseg.data.pairs import Sample
from roadseg.errors import DataError
from roadseg.geo.gdal import GDAL_ERRORS
from roadseg.geo.grid import RasterGrid
from roadseg.geo.rasters import MAX_CORNER_OFFSET_PX, Raster, get_relative_slices, subdivide_window

MAX_SOURCE_PIXELS = 4096**2  # of a finer label, per read
OUTLINE_FRACTIONS = np.linspace(0, 1, 9)
UNLABELED, BACKGROUND, ROAD = range(3)


class Encoding(Protocol):
    """The conversion of a raster's values to road and validity."""

    def read(self, raster: Raster, window: Window, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the road in `window`, and `valid` without the unlabeled pixels."""


def read_mask_band(raster: Raster, window: Window) -> np.ndarray:
    """Return an (H, W) bool array that is False where the raster's mask band, if it has one, marks nodata."""
    if raster.mask_flag_enums[0] != [MaskFlags.per_dataset]:
        return np.ones((window.height, window.width), bool)
    return np.asarray(raster.read_masks(1, window=window) > 0)


class RasterLabel:
    """An open label raster, addressed by the windows of its image.

    Raises:
        DataError: The raster differs from the image in size, and one of them has no georeferencing.
    """

    def __init__(self, raster: Raster, sample: Sample) -> None:
        self._raster = raster
        self._grids: tuple[RasterGrid, RasterGrid] | None = None  # the image's and the label's, if they differ
        image_window = sample.window
        has_same_shape = raster.shape == (image_window.height, image_window.width)
        label_grid = RasterGrid.from_raster(raster) if sample.grid else None
        if sample.grid and label_grid:
            self._grids = (sample.grid, label_grid)
            outline = _get_outline(image_window)
            if (
                has_same_shape
                and np.abs(_convert_pixels(outline, *self._grids) - outline).max() <= MAX_CORNER_OFFSET_PX
            ):
                self._grids = None
        elif not has_same_shape:
            raise DataError(
                f"{raster.name} is {raster.width}x{raster.height} but its image {sample.pair.image.name} is "
                f"{image_window.width}x{image_window.height}; export both at one size, or both with georeferencing"
            )

    @property
    def is_aligned(self) -> bool:
        """Whether the label has the image's grid."""
        return self._grids is None

    def compute_footprint(self) -> shapely.Geometry:
        """Return the part of the image that the label covers, in the image's pixel coordinates."""
        label_window = Window(0, 0, self._raster.width, self._raster.height)
        if not self._grids:
            return shapely.box(0, 0, label_window.width, label_window.height)
        image_grid, label_grid = self._grids
        source_window = self.locate(Window(0, 0, image_grid.width, image_grid.height))
        if source_window is None:
            return shapely.Polygon()
        outline = _convert_pixels(_get_outline(source_window), label_grid, image_grid)
        return shapely.MultiPoint(outline.T).convex_hull.intersection(
            shapely.box(0, 0, image_grid.width, image_grid.height)
        )

    def locate(self, window: Window) -> Window | None:
        """Return the window of the label that covers a `window` of the image, or None if they are disjoint."""
        if not self._grids:
            return window
        outline = _convert_pixels(_get_outline(window), *self._grids).round(3)
        if not np.isfinite(outline).all():
            return None
        left, top = np.maximum(np.floor(outline.min(axis=1)), 0).astype(int).tolist()
        right, bottom = np.minimum(np.ceil(outline.max(axis=1)), self._raster.shape[::-1]).astype(int).tolist()
        return Window(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def _subdivide(self, window: Window) -> list[tuple[Window, Window]]:
        """Return pairs of an image window and a label window, each small enough to read."""
        source_window = self.locate(window)
        if source_window is None:
            return []
        if source_window.width * source_window.height <= MAX_SOURCE_PIXELS or window.width * window.height == 1:
            return [(window, source_window)]
        quarters = subdivide_window(window, (window.width + 1) // 2, (window.height + 1) // 2)
        return [pair for quarter in quarters for pair in self._subdivide(quarter)]

    def compute_histograms(self, window: Window, valid: np.ndarray) -> list[LabelHistogram]:
        """Count the label's values in a `window` of the image. On the image's grid, only `valid` pixels count."""
        if self.is_aligned:
            return [LabelHistogram.from_raster(self._raster, window, valid & read_mask_band(self._raster, window))]
        return [
            LabelHistogram.from_raster(self._raster, source_window, read_mask_band(self._raster, source_window))
            for _, source_window in self._subdivide(window)
        ]

    def read(self, window: Window, valid: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
        """Return the road in a `window` of the image, and `valid` without the unlabeled pixels."""
        if not self._grids:
            return encoding.read(self._raster, window, valid & read_mask_band(self._raster, window))
        image_grid, label_grid = self._grids
        states = np.full(valid.shape, UNLABELED, np.uint8)
        for part, source_window in self._subdivide(window):
            road, is_labeled = encoding.read(self._raster, source_window, read_mask_band(self._raster, source_window))
            part_states = np.full((part.height, part.width), UNLABELED, np.uint8)
            reproject(
                np.select([road, is_labeled], [ROAD, BACKGROUND], UNLABELED).astype(np.uint8),
                part_states,
                src_transform=_get_window_transform(label_grid, source_window),
                src_crs=label_grid.crs,
                dst_transform=_get_window_transform(image_grid, part),
                dst_crs=image_grid.crs,
            )
            states[get_relative_slices(part, window)] = part_states
        return valid & (states == ROAD), valid & (states != UNLABELED)


def _convert_pixels(pixels: np.ndarray, source: RasterGrid, target: RasterGrid) -> np.ndarray:
    """Convert (2, N) columns and rows from one grid to another. They are NaN where that is undefined."""
    coordinates = source.transform @ pixels
    if source.crs != target.crs:
        try:
            coordinates = transform_coordinates(source.crs, target.crs, *coordinates)
        except GDAL_ERRORS:
            return np.full(pixels.shape, np.nan)
    return np.array(~target.transform @ np.array(coordinates))


def locate_label(sample: Sample) -> shapely.Geometry | None:
    """Check that the rasters or the annotation of `sample` fit its image.

    Returns:
        The part of the image that they cover, in pixel coordinates, or None if they have the image's grid.

    Raises:
        DataError: A label is corrupt, has another size without georeferencing, or does not overlap the image.
    """
    pair, size = sample.pair, (sample.window.width, sample.window.height)
    if pair.annotation and pair.annotation.size not in (None, size):
        raise DataError(
            f"{pair.label.path} annotates an image of width and height {pair.annotation.size}, but {pair.image.name} "
            f"has {size}; use the images that were annotated"
        )
    footprints = []
    for file in pair.raster_labels:
        with pair.open_raster(file) as raster:
            read_last_block(raster)
            label = RasterLabel(raster, sample)
            if not label.is_aligned:
                footprints.append(label.compute_footprint())
    if not footprints or len(footprints) < len(pair.raster_labels):
        return None
    footprint = shapely.union_all(footprints)
    if not footprint.area and not pair.is_area_label:
        raise DataError(
            f"{pair.label.path} does not overlap its image {pair.image.name}; check the georeferencing of both"
        )
    return footprint


def read_last_block(raster: Raster) -> None:
    """Raise DataError if `raster` is a truncated TIFF. Other formats have no random access."""
    if raster.driver == "GTiff":
        raster.read(raster.count, window=Window(raster.width - 1, raster.height - 1, 1, 1))


def _get_window_transform(grid: RasterGrid, window: Window) -> Affine:
    return grid.transform @ Affine.translation(window.col_off, window.row_off)


def _get_outline(window: Window) -> np.ndarray:
    """Return (2, N) columns and rows on a lattice that includes the window's corners."""
    columns = window.col_off + OUTLINE_FRACTIONS * window.width
    rows = window.row_off + OUTLINE_FRACTIONS * window.height
    return np.array(np.meshgrid(columns, rows)).reshape(2, -1)
