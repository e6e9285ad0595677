"""Opening raster files, and window arithmetic."""

import os
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from typing import Any, Self

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import Interleaving
from rasterio.io import DatasetReader
from rasterio.warp import transform as transform_coordinates
from rasterio.windows import Window, subdivide

from roadseg.errors import DataError
from roadseg.geo.gdal import GDAL_ERRORS, open_dataset, wrap_gdal_errors
from roadseg.geo.georeferencing import Georeferencing, read_georeferencing
from roadseg.geo.orientation import Orientation
from roadseg.geo.references import open_local_dataset
from roadseg.geo.remote import call_with_retries, is_remote, redact_path

RASTER_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".gtif", ".gtiff", ".geotiff", ".vrt"),
    *(".jp2", ".j2k", ".img", ".bmp", ".gif", ".webp", ".ppm", ".pgm"),
}
MAX_SIDE_PX = 500_000
MAX_PIXELS = 20 * 10**9
MAX_BLOCK_BYTES = 2**30  # GDAL decodes a whole block to read any part of it
MAX_CORNER_OFFSET_PX = 0.51


@dataclass(eq=False)
class Raster:
    """An open raster in its displayed orientation, with its complete georeferencing.

    It has the attributes of a rasterio dataset, and delegates those that it does not define. Like a dataset, it must
    not be read by two threads at once.

    Attributes:
        dataset: The rasterio dataset, which has the stored orientation and ignores sidecar files.
        name: The path that was opened, or a URL without its credentials.
        georeferencing: The source of `crs` and `transform`.
        orientation: The EXIF orientation that `shape`, `read` and the mask methods apply.
        source_paths: The files that a VRT reads.
        is_remote: Whether reading makes requests, which are retried.
        overview_factor: Above 1, a window is read from the overview with this reduction, and its pixels are repeated.
    """

    dataset: DatasetReader
    name: str
    georeferencing: Georeferencing
    orientation: Orientation
    source_paths: list[str]
    is_remote: bool = False
    overview_factor: int = 1

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dataset"), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.dataset.close()

    @property
    def crs(self) -> CRS | None:
        """The CRS of `transform`."""
        return self.georeferencing.crs

    @property
    def transform(self) -> Affine:
        """The mapping from columns and rows to coordinates, or the identity without georeferencing."""
        return self.georeferencing.transform

    @property
    def width(self) -> int:
        """The number of displayed columns."""
        return int(self.dataset.height if self.orientation.transposes else self.dataset.width)

    @property
    def height(self) -> int:
        """The number of displayed rows."""
        return int(self.dataset.width if self.orientation.transposes else self.dataset.height)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width."""
        return self.height, self.width

    def read(self, indexes: int | list[int] | None = None, **options: Any) -> np.ndarray:
        """Read bands like rasterio's `read`, but raise `DataError` on failure."""
        return self._read_oriented("read", indexes, **options)

    def read_masks(self, indexes: int | list[int] | None = None, **options: Any) -> np.ndarray:
        """Read band masks like rasterio's `read_masks`, but raise `DataError` on failure."""
        return self._read_oriented("read_masks", indexes, **options)

    def dataset_mask(self, **options: Any) -> np.ndarray:
        """Read the mask like rasterio's `dataset_mask`, but raise `DataError` on failure."""
        return self._read_oriented("dataset_mask", **options)

    def reopen(self, **options: str) -> Self:
        """Return an independent handle for another thread, opened with the GDAL `options`."""
        return replace(self, dataset=open_dataset(self.dataset.name, [self.dataset.driver], self.is_remote, **options))

    def _read_oriented(self, method: str, *args: Any, window: Window | None = None, **options: Any) -> np.ndarray:
        if window is not None and not self.orientation.is_upright:
            window = self.orientation.get_stored_window(window, *self.dataset.shape)
        if self.orientation.transposes and options.get("out_shape"):
            *band_count, height, width = options["out_shape"]
            options["out_shape"] = (*band_count, width, height)
        if window is not None and self.overview_factor > 1:
            stored = self._read_overview(method, *args, window=window)
        else:
            stored = self._read_stored(method, *args, window=window, **options)
        return stored if self.orientation.is_upright else self.orientation.orient_array(stored)

    def _read_overview(self, method: str, *args: Any, window: Window) -> np.ndarray:
        factor = self.overview_factor
        aligned = align_window(window, factor, factor).intersection(Window(0, 0, self.width, self.height))
        shape = (ceil(aligned.height / factor), ceil(aligned.width / factor))
        reduced = self._read_stored(method, *args, window=aligned, out_shape=shape)
        return reduced.repeat(factor, axis=-1).repeat(factor, axis=-2)[..., *get_relative_slices(window, aligned)]

    def _read_stored(self, method: str, *args: Any, **options: Any) -> np.ndarray:
        def read_once() -> np.ndarray:
            with wrap_gdal_errors(self.name, self.is_remote):
                return getattr(self.dataset, method)(*args, **options)

        def reopen_dataset() -> None:
            self.dataset.close()
            self.dataset = self.reopen().dataset

        return call_with_retries(read_once, reopen_dataset)


def open_raster(path: str) -> Raster:
    """Open a local raster or a remote GeoTIFF, given its path as GDAL accepts it.

    The EXIF orientation applies only without georeferencing, because georeferencing refers to the stored pixels.

    Raises:
        DataError: The file is unreadable, exceeds a size limit, or refers to a remote resource.
    """
    with wrap_gdal_errors(path, is_remote(path)):
        if is_remote(path):
            dataset, source_paths = open_dataset(path, ["GTiff"], is_remote=True), list[str]()
        else:
            dataset, source_paths = open_local_dataset(path)
        try:
            _validate_dataset(dataset)
            georeferencing = read_georeferencing(dataset)
            is_georeferenced = not georeferencing.transform.is_identity or dataset.gcps[0] or dataset.rpcs
            orientation = Orientation() if is_georeferenced or is_remote(path) else Orientation.from_dataset(dataset)
        except BaseException:
            dataset.close()
            raise
    name = redact_path(path) if is_remote(path) else dataset.name
    return Raster(dataset, name, georeferencing, orientation, source_paths, is_remote(path))


def open_mosaic(path: str, name: str, has_remote_images: bool) -> Raster:
    """Open a VRT that `write_mosaic` wrote. Its sources are verified already, and may be URLs that the user gave."""
    dataset = open_dataset(path, ["VRT"])
    return Raster(dataset, name, Georeferencing(dataset.crs, dataset.transform), Orientation(), [], has_remote_images)


def _validate_dataset(dataset: DatasetReader) -> None:
    name = redact_path(dataset.name)
    if not dataset.count:
        raise DataError(f"{name} has no bands; export the image as a GeoTIFF")
    if max(dataset.shape) > MAX_SIDE_PX or dataset.width * dataset.height > MAX_PIXELS:
        raise DataError(
            f"{name} claims {dataset.width}x{dataset.height} pixels; the limits are {MAX_SIDE_PX:,} per side "
            f"and {MAX_PIXELS // 10**9} gigapixels, so split it"
        )
    if dataset.dtypes[0].startswith("complex"):
        raise DataError(f"{name} has the data type {dataset.dtypes[0]}; export it as integers or floats")
    block_bytes = np.prod(dataset.block_shapes[0]) * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    if block_bytes > MAX_BLOCK_BYTES:
        raise DataError(f"{name} has blocks of over 1 GB; convert it with gdal_translate -co TILED=YES")


def is_tiff_complete(dataset: DatasetReader) -> bool:
    """Return whether every block of every band of a TIFF file lies within the file."""
    file_size = os.path.getsize(dataset.name)
    bands = dataset.indexes if dataset.interleaving == Interleaving.band else [1]
    block_height, block_width = dataset.block_shapes[0]
    block_rows = range(ceil(dataset.height / block_height))
    block_columns = range(ceil(dataset.width / block_width))
    for band, row, column in product(bands, block_rows, block_columns):
        offset = dataset.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band)
        size = dataset.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", band)
        if offset is None or size is None or int(offset) + int(size) > file_size:
            return False
    return True


def read_palette(raster: Raster) -> np.ndarray:
    """Return the color table of the first band as uint8 RGBA, with a row for every value of its data type."""
    color_table = raster.colormap(1)
    colors = np.zeros((np.iinfo(raster.dtypes[0]).max + 1, 4), np.uint8)
    colors[list(color_table)] = list(color_table.values())
    return colors


def subdivide_window(window: Window, width: int, height: int) -> list[Window]:
    """Partition `window` into windows of at most `width` by `height` pixels, in row-major order."""
    return list(subdivide(window, height, width))


def get_relative_slices(inner: Window, outer: Window) -> tuple[slice, slice]:
    """Return the row and column slices that select `inner` from an array of the pixels of `outer`."""
    top = inner.row_off - outer.row_off
    left = inner.col_off - outer.col_off
    return slice(top, top + inner.height), slice(left, left + inner.width)


def expand_window(window: Window, margin: int, bounds: Window) -> Window:
    """Return `window` with `margin` pixels added on each side, clipped to `bounds`."""
    column, row, width, height = window.flatten()
    return Window(column - margin, row - margin, width + 2 * margin, height + 2 * margin).intersection(bounds)


def align_window(window: Window, width_multiple: int, height_multiple: int) -> Window:
    """Return the smallest window that contains `window`, and whose edges lie on the given multiples."""
    rows, columns = (
        (start // multiple * multiple, ceil(stop / multiple) * multiple)
        for (start, stop), multiple in zip(window.toranges(), (height_multiple, width_multiple), strict=True)
    )
    return Window.from_slices(rows, columns)


def is_same_grid(first: Raster, second: Raster) -> bool:
    """Return whether two rasters have one shape and, if both are georeferenced, corners within half a pixel."""
    if first.shape != second.shape:
        return False
    if first.transform.is_identity or second.transform.is_identity:
        return True
    corners = np.array([[0, first.width, 0], [0, 0, first.height]])
    coordinates = second.transform @ corners
    if first.crs and second.crs and first.crs != second.crs:
        try:
            coordinates = transform_coordinates(second.crs, first.crs, *coordinates)
        except GDAL_ERRORS:
            return False
    offsets_px = ~first.transform @ np.array(coordinates) - corners
    return bool(np.abs(offsets_px).max() <= MAX_CORNER_OFFSET_PX)
