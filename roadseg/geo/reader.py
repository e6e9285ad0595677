"""The reader of imagery: any bands and data type in, 8-bit RGB and validity out."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from roadseg.geo.bands import select_bands
from roadseg.geo.gdal import allow_missing_georeferencing, open_dataset, wrap_gdal_errors
from roadseg.geo.georeferencing import Georeferencing
from roadseg.geo.grid import RasterGrid, estimate_pixel_size
from roadseg.geo.nodata import (
    BlankAreas,
    PixelMapper,
    find_blank_areas,
    find_blank_areas_within,
    find_fill_values,
    match_color,
    match_fill_values,
)
from roadseg.geo.orientation import Orientation
from roadseg.geo.rasters import (
    Raster,
    expand_window,
    get_relative_slices,
    is_tiff_complete,
    read_palette,
    subdivide_window,
)
from roadseg.geo.remote import call_with_retries
from roadseg.geo.stretch import Stretch, apply_stretch, compute_stretch
from roadseg.parallel import count_available_cpus

if TYPE_CHECKING:
    from roadseg.geo.pixel_area import PixelArea

MAX_SMALL_SCENE_PIXELS = 2048**2
AREA_READ_PX = 1024
SAMPLE_WINDOW_PX = 64
SAMPLE_WINDOWS_PER_SIDE = 16
MAX_FILL_SAMPLE_COUNT = 2**16
MIN_OPAQUE_FRACTION = 0.5
MIN_COPIED_AREA_FRACTION = 0.25  # a smaller area of interest does not repay a copy of the whole scene


@dataclass(frozen=True)
class NodataRules:
    """The nodata of a scene that its header does not declare, and that is detected from its pixels.

    Attributes:
        alpha_band: The 1-based index of a band that is true transparency.
        blank_areas: White or black areas along the border.
        fill_values: Values far outside the range of the imagery.
    """

    alpha_band: int | None
    blank_areas: BlankAreas | None
    fill_values: tuple[float, ...]


class RasterReader:
    """An open scene. Several threads may read at once; each borrows its own dataset handle.

    Args:
        raster: The open raster. The reader closes it when its context exits.
        bands: Three 1-based band indices. By default, the red, green and blue bands.
        area: If given, the stretch and the undeclared nodata are detected from this part of the scene alone.

    Raises:
        BandSelectionError: `bands` does not fit the raster, or is needed and missing.
    """

    def __init__(self, raster: Raster, bands: Sequence[int] | None = None, area: "PixelArea | None" = None) -> None:
        self.raster = raster
        self.area = area
        self.name = raster.name
        self.height, self.width = raster.shape
        self.window = Window(0, 0, self.width, self.height)
        self.bands = select_bands(raster, bands)
        self._palette = read_palette(raster) if raster.colorinterp[0] == ColorInterp.palette else None
        self.dtype = "uint8" if self._palette is not None else raster.dtypes[0]
        self._has_mask_band = raster.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._nodata_color = [raster.nodatavals[band - 1] for band in self.bands]
        self._cached_pixels: np.ndarray | None = None
        self._idle_handles = [raster]
        self._handle_options: dict[str, str] = {}
        self._lock = threading.RLock()

    @classmethod
    def from_array(cls, image: np.ndarray) -> Self:
        """Wrap an (H, W, 3) array, without georeferencing."""
        height, width = image.shape[:2]
        with allow_missing_georeferencing():  # the dataset supplies only the header, so it stays empty
            dataset = rasterio.open("image", "w+", "MEM", width, height, 3, dtype=image.dtype)
        reader = cls(Raster(dataset, "image", Georeferencing(None, Affine.identity()), Orientation(), []))
        reader._cached_pixels = np.ascontiguousarray(image)
        return reader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_handles()

    @property
    def is_small(self) -> bool:
        """Whether the scene is decoded once and kept in memory."""
        return self.area is None and self.width * self.height <= MAX_SMALL_SCENE_PIXELS

    @property
    def is_striped(self) -> bool:
        """Whether each block of the file spans all columns."""
        return bool(self.raster.block_shapes[0][1] >= self.raster.dataset.width)

    @cached_property
    def grid(self) -> RasterGrid | None:
        """The scene's grid, or None without georeferencing."""
        return RasterGrid.from_raster(self.raster)

    @cached_property
    def pixel_size_m(self) -> tuple[float, float] | None:
        """The width and height of a pixel, or None without georeferencing."""
        return estimate_pixel_size(self.raster)

    @cached_property
    def stretch(self) -> Stretch:
        """The conversion to 8 bits. It is computed from the whole scene, unless another stretch is assigned."""
        return compute_stretch(self.sample_valid_pixels())

    @cached_property
    def nodata_rules(self) -> NodataRules:
        """The undeclared nodata. Detection is slow for a large scene, so an earlier result may be assigned."""
        return self.detect_nodata_rules(lambda function, windows: map(function, map(self._read_pixels, windows)))

    def detect_nodata_rules(self, map_pixels: PixelMapper) -> NodataRules:
        """Detect the undeclared nodata. If the whole scene must be scanned, `map_pixels` does that."""
        blank_values = [0.0, float(np.iinfo(self.dtype).max)] if self.dtype.startswith("uint") else [0.0]
        blank_values = [value for value in blank_values if [value] * 3 != self._nodata_color]
        blank_areas = None
        if not self._has_mask_band and self.area:
            samples = map(self._read_pixels, self._sample_windows)
            blank_areas = find_blank_areas_within(self.area, samples, map_pixels, self.window, blank_values)
        elif not self._has_mask_band:
            blank_areas = find_blank_areas(self._read_pixels, map_pixels, self.window, blank_values)
        return NodataRules(self._find_alpha_band(), blank_areas, self._find_fill_values())

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the (H, W, 3) uint8 pixels of `window`, and an (H, W) boolean mask that is False for nodata.

        Raises:
            DataError: The file is truncated or corrupt.
        """
        pixels, valid = self.read_raw(window)
        if self.dtype != "uint8":
            with self._lock:
                stretch = self.stretch
            pixels = apply_stretch(pixels, valid, stretch)
        return pixels, valid

    def get_area_window(self, window: Window) -> Window | None:
        """Return the smallest part of `window` that contains all of `area` inside it, or None if there is none."""
        return self.area.get_bounding_window(window) if self.area else window

    def read_area(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Like `read`, but the pixels outside `area` are nodata, and those far from it are not read."""
        if not self.area:
            return self.read(window)
        pixels, valid = np.zeros((window.height, window.width, 3), np.uint8), self.area.rasterize(window)
        for part in filter(None, map(self.get_area_window, subdivide_window(window, AREA_READ_PX, AREA_READ_PX))):
            slices = get_relative_slices(part, window)
            pixels[slices], part_valid = self.read(part)
            valid[slices] &= part_valid
        return pixels, valid

    def read_raw(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Like `read`, but return the pixels in the file's data type."""
        with self._lock:
            rules = self.nodata_rules
        pixels = self._read_pixels(window)
        valid = self._read_declared_validity(window, pixels)
        if rules.alpha_band:
            with self._borrow_handle() as raster:
                valid &= raster.read(rules.alpha_band, window=window) > 0
        if rules.blank_areas:
            valid &= ~rules.blank_areas.match_pixels(pixels, window)
        if self.dtype != "uint8":
            valid &= ~match_fill_values(pixels, rules.fill_values)
        return pixels, valid

    def decode(self, window: Window) -> np.ndarray:
        """Return the (H, W, 3) pixels of `window` in the file's data type, without caching or nodata detection."""
        with self._borrow_handle() as raster:
            if self._palette is not None:
                return np.ascontiguousarray(self._palette[raster.read(1, window=window), :3])
            planes = list(raster.read(self.bands, window=window))
        # OpenCV interleaves bytes several times faster than GDAL or NumPy does.
        return cv2.merge(planes) if self.dtype == "uint8" else np.dstack(planes)

    def sample_valid_pixels(self) -> np.ndarray:
        """Return (N, 3) valid pixels from all parts of the scene, in the file's data type."""
        samples = (self.read_raw(window) for window in self._sample_windows)
        return np.concatenate([pixels[valid] for pixels, valid in samples])

    def ensure_random_access(self, scratch_path: Path) -> None:
        """Avoid decoding whole rows of a large striped scene for each window, if necessary by a tiled copy of it."""
        dataset = self.raster.dataset
        if self.is_small or not self.is_striped:
            return
        # Direct I/O reads only the requested part of each strip, but does not report a truncated file.
        is_uncompressed = dataset.driver == "GTiff" and not dataset.compression
        if is_uncompressed and not self.raster.is_remote and is_tiff_complete(dataset):
            self._handle_options = {"GTIFF_DIRECT_IO": "YES"}
            raster = self.raster.reopen(**self._handle_options)
        elif self.area and self.area.pixel_count < MIN_COPIED_AREA_FRACTION * self.width * self.height:
            return
        else:
            if not scratch_path.exists():  # a worker uses the copy of the process that plans its tasks
                call_with_retries(lambda: self._write_tiled_copy(scratch_path))
            copy = open_dataset(str(scratch_path), ["GTiff"])
            raster = replace(self.raster, dataset=copy, is_remote=False, overview_factor=1)
        self._close_handles()
        self.raster = raster
        self._idle_handles = [self.raster]

    def _write_tiled_copy(self, path: Path) -> None:
        environment = wrap_gdal_errors(self.name, self.raster.is_remote, GDAL_NUM_THREADS=str(count_available_cpus()))
        with environment, self.raster.reopen() as raster:
            # Short tiles keep a whole row of them in GDAL's cache while the copy is written.
            rasterio.shutil.copy(raster.dataset, path, driver="GTiff", tiled=True, blockysize=64, bigtiff="YES")

    @contextmanager
    def _borrow_handle(self) -> Iterator[Raster]:
        try:
            raster = self._idle_handles.pop()  # atomic, so it needs no lock
        except IndexError:
            raster = self.raster.reopen(**self._handle_options)
        try:
            yield raster
        finally:
            self._idle_handles.append(raster)

    def _close_handles(self) -> None:
        for raster in self._idle_handles:
            raster.close()

    def _read_pixels(self, window: Window) -> np.ndarray:
        if self.is_small:
            with self._lock:
                if self._cached_pixels is None:
                    self._cached_pixels = self.decode(self.window)
        return self.decode(window) if self._cached_pixels is None else self._cached_pixels[window.toslices()]

    def _read_declared_validity(self, window: Window, pixels: np.ndarray) -> np.ndarray:
        valid = np.ones(pixels.shape[:2], bool)
        if self._has_mask_band:
            with self._borrow_handle() as raster:
                valid &= raster.read_masks(1, window=window) > 0
        if self._palette is not None:
            with self._borrow_handle() as raster:
                valid &= self._palette[raster.read(1, window=window), 3] > 0
        elif None not in self._nodata_color:
            if pixels.dtype.kind == "u" or not any(self._nodata_color):  # imagery may have this value in one band
                valid &= ~match_color(pixels, self._nodata_color)
            else:  # GDAL's mask tolerates a nodata value that was written with too few digits
                with self._borrow_handle() as raster:
                    valid &= raster.read_masks(self.bands, window=window).all(axis=0)
        return valid

    def _find_alpha_band(self) -> int | None:
        """Identify true alpha, which is mostly transparent or opaque, unlike near-infrared that is tagged as alpha."""
        with self._borrow_handle() as raster:
            band = int(raster.count)
            if raster.colorinterp[-1] != ColorInterp.alpha or band in self.bands:
                return None
            values = np.concatenate([raster.read(band, window=window).ravel() for window in self._sample_windows])
        visible = values[values > 0]
        is_alpha = not len(visible) or (visible == visible.max()).mean() > MIN_OPAQUE_FRACTION
        return band if is_alpha else None

    def _find_fill_values(self) -> tuple[float, ...]:
        if self.dtype == "uint8":
            return ()
        pixels = np.concatenate([self._read_pixels(window).reshape(-1, 3) for window in self._sample_windows])
        step = len(pixels) // MAX_FILL_SAMPLE_COUNT | 1  # odd, so that it does not select the same columns in each row
        samples = pixels[None, ::step]
        return find_fill_values(samples[~match_fill_values(samples)])

    @cached_property
    def _sample_windows(self) -> list[Window]:
        if self.is_small:
            return [self.window]
        if self.area:
            pixels = self.area.sample_pixels(SAMPLE_WINDOWS_PER_SIDE, min_spacing_px=SAMPLE_WINDOW_PX)
            return [expand_window(pixel, SAMPLE_WINDOW_PX // 2, self.window) for pixel in pixels]
        width, height = min(SAMPLE_WINDOW_PX, self.width), min(SAMPLE_WINDOW_PX, self.height)
        rows = np.linspace(0, self.height - height, SAMPLE_WINDOWS_PER_SIDE, dtype=int).tolist()
        columns = np.linspace(0, self.width - width, SAMPLE_WINDOWS_PER_SIDE, dtype=int).tolist()
        return [Window(column, row, width, height) for row in rows for column in columns]
