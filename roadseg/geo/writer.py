"""Writing a raster window by window, from several threads, as a Cloud-Optimized GeoTIFF or a PNG."""

import io
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import rasterio.shutil
from rasterio.windows import Window

from roadseg.geo.cog import TILE_PX, Compression, Level, TileExtent, assemble_cog, encode_geotiff_fields
from roadseg.geo.gdal import create_gdal_env, open_dataset
from roadseg.geo.rasters import Raster, get_relative_slices

ORIGIN_TAG = "ROADSEG_ORIGIN"  # every output of `predict` has it
THRESHOLD_TAG = "ROADSEG_THRESHOLD"  # of a probability raster; a probability above it is road
JPEG_QUALITY = 90
PNG_TRAILER = b"IEND\xaeB`\x82"

# A part is a square of whole tiles at its first PART_LEVEL_COUNT levels, so separate processes can encode parts.
PART_LEVEL_COUNT = 4
PART_PX = TILE_PX * 2 ** (PART_LEVEL_COUNT - 1)

TileKey = tuple[int, int, int]  # level, tile row and tile column


def get_georeferencing_profile(raster: Raster) -> dict[str, Any]:
    """Return the options of `rasterio.open` that georeference a new raster like `raster`. Empty if it has none."""
    profile = {"rpcs": raster.rpcs} if raster.rpcs else {}
    control_points, control_point_crs = raster.gcps
    if control_points and raster.dataset.transform.is_identity:
        return profile | {"gcps": control_points, "crs": control_point_crs or rasterio.CRS()}
    if not raster.transform.is_identity:
        return profile | {"crs": raster.crs, "transform": raster.transform}
    return profile


def is_png_complete(path: Path) -> bool:
    """Return whether a file ends with the chunk that ends a PNG."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - len(PNG_TRAILER)))
        return stream.read() == PNG_TRAILER


@dataclass
class _PendingTile:
    values: np.ndarray
    missing_pixel_count: int
    valid: np.ndarray | None = None  # None while every written pixel is valid


class RasterWriter:
    """Collects the windows of a uint8 raster. `write` is thread-safe, and must cover each pixel exactly once.

    The thread that completes a tile compresses it, and reduces it into the next overview. Memory is held only for
    incomplete tiles.

    Args:
        path: The file that `finish` creates: a PNG if it has that suffix, and otherwise a COG. Temporary files are
            created beside it.
        shape: The height, the width and, for an RGB raster, 3. An RGB COG has JPEG compression.
        is_categorical: Whether overviews must sample values, as for a mask, instead of averaging them.
        is_part: Whether the writer receives only one square of `PART_PX`, and ends with `export_part`.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], is_categorical: bool = False, is_part: bool = False) -> None:
        self.path = path
        self._is_png = path.suffix == ".png"
        self._is_categorical = is_categorical
        self._band_shape = shape[2:]
        self._compression = Compression.DEFLATE
        if self._band_shape:
            self._compression = Compression.NONE if self._is_png else Compression.JPEG
        self._level_shapes = [(shape[0], shape[1])]
        while not self._is_png and max(self._level_shapes[-1]) > TILE_PX:
            height, width = self._level_shapes[-1]
            self._level_shapes.append((ceil(height / 2), ceil(width / 2)))
        self._pending_tiles: dict[TileKey, _PendingTile] = {}
        self._tiles: dict[TileKey, TileExtent] = {}
        self._mask_tiles: dict[TileKey, TileExtent] = {}
        self._lock = threading.Lock()
        self._tile_file = io.BytesIO() if is_part else path.with_suffix(".tiles").open("w+b")
        self._is_part = is_part
        self._part_overview: dict[str, np.ndarray] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._tile_file.close()

    def write(self, window: Window, values: np.ndarray, valid: np.ndarray | None = None) -> None:
        """Store the `values` of `window`. Where `valid` is False, a COG marks nodata in its mask band.

        Raises:
            OSError: The temporary file cannot be written.
        """
        self._write_level(0, window, values, None if self._is_png else valid)

    def export_part(self) -> dict[str, np.ndarray]:
        """Return the compressed tiles of a part, and its pixels in the next overview, as arrays for `add_part`."""
        self._tile_file.seek(0)
        arrays = {"content": np.frombuffer(self._tile_file.read(), np.uint8)}
        for name, tiles in (("tiles", self._tiles), ("mask_tiles", self._mask_tiles)):
            arrays[name] = np.array([(*key, *extent) for key, extent in tiles.items()], np.int64)
        return arrays | self._part_overview

    def add_part(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Store the result of `export_part`, in place of a `write` of its window."""
        content_offset = self._append_tile(arrays["content"].tobytes()).offset
        for name, tiles in (("tiles", self._tiles), ("mask_tiles", self._mask_tiles)):
            for level, tile_row, tile_column, offset, size in arrays[name].tolist():
                tiles[level, tile_row, tile_column] = TileExtent(content_offset + offset, size)
        if "window" in arrays:
            window = Window(*arrays["window"].tolist())
            self._write_level(PART_LEVEL_COUNT, window, arrays["values"], arrays["valid"])

    def add_nodata_part(self, window: Window) -> None:
        """Store nodata in `window`, which is one square of `PART_PX`, without compressing each of its tiles."""
        for level in range(len(self._level_shapes)):
            if level == PART_LEVEL_COUNT:
                values = np.zeros((window.height, window.width, *self._band_shape), np.uint8)
                self._write_level(level, window, values, np.zeros(values.shape[:2], bool))
                return
            for key in _iterate_tile_keys(level, window):
                self._tiles[key], mask_tile = self._nodata_tiles
                if not self._is_png:
                    self._mask_tiles[key] = mask_tile
            window = Window(window.col_off // 2, window.row_off // 2, ceil(window.width / 2), ceil(window.height / 2))

    @cached_property
    def _nodata_tiles(self) -> tuple[TileExtent, TileExtent]:
        values = np.zeros((TILE_PX, TILE_PX, *self._band_shape), np.uint8)
        mask_content = _encode_mask_tile(np.zeros((TILE_PX, TILE_PX), bool))
        return self._append_tile(_encode_tile(values, self._compression)), self._append_tile(mask_content)

    def finish(self, georeferencing: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        """Create the file, with `tags` and the result of `get_georeferencing_profile`.

        Raises:
            OSError: The file cannot be written.
        """
        tiff_path = self.path.with_suffix(".staged.tif") if self._is_png else self.path
        band_count = self._band_shape[0] if self._band_shape else 1
        fields = encode_geotiff_fields(georeferencing, tags)
        assemble_cog(tiff_path, self._list_levels(), band_count, self._compression, fields, self._read_tile)
        if self._is_png:
            with create_gdal_env(), open_dataset(str(tiff_path), ["GTiff"]) as dataset:
                rasterio.shutil.copy(dataset, self.path, driver="PNG", write_metadata_as_text=True, zlevel=3)
            if not is_png_complete(self.path):  # GDAL does not report a failure to flush the file
                raise OSError("the file is truncated")

    def _write_level(self, level: int, window: Window, values: np.ndarray, valid: np.ndarray | None) -> None:
        if self._is_part and level == PART_LEVEL_COUNT:
            valid = np.ones(values.shape[:2], bool) if valid is None else valid
            self._part_overview = {"window": np.array(window.flatten()), "values": values, "valid": valid}
            return
        for key in _iterate_tile_keys(level, window):
            tile_window = self._get_tile_window(key)
            overlap = tile_window.intersection(window)
            source, target = get_relative_slices(overlap, window), get_relative_slices(overlap, tile_window)
            overlap_valid = None if valid is None or valid[source].all() else valid[source]
            with self._lock:
                if key not in self._pending_tiles:
                    tile_values = np.zeros((TILE_PX, TILE_PX, *self._band_shape), np.uint8)
                    self._pending_tiles[key] = _PendingTile(tile_values, tile_window.width * tile_window.height)
                tile = self._pending_tiles[key]
                if overlap_valid is not None and tile.valid is None:
                    tile.valid = np.ones((TILE_PX, TILE_PX), bool)
            # Threads write disjoint pixels, so they copy without the lock.
            tile.values[target] = values[source]
            if overlap_valid is not None and tile.valid is not None:
                tile.valid[target] = overlap_valid
            with self._lock:
                tile.missing_pixel_count -= overlap.width * overlap.height
                if tile.missing_pixel_count:
                    continue
                del self._pending_tiles[key]
            self._store_tile(key, tile_window, tile)

    def _store_tile(self, key: TileKey, window: Window, tile: _PendingTile) -> None:
        values = tile.values[: window.height, : window.width]
        valid = None if tile.valid is None else tile.valid[: window.height, : window.width]
        self._tiles[key] = self._append_tile(_encode_tile(values, self._compression))
        if tile.valid is not None:
            self._mask_tiles[key] = self._append_tile(_encode_mask_tile(tile.valid))
        next_level = key[0] + 1
        if next_level < len(self._level_shapes):
            reduced = values[::2, ::2]
            height, width = reduced.shape[:2]
            if not self._is_categorical:
                reduced = cv2.resize(values, (width, height), interpolation=cv2.INTER_AREA)
            reduced_window = Window(window.col_off // 2, window.row_off // 2, width, height)
            self._write_level(next_level, reduced_window, reduced, None if valid is None else valid[::2, ::2])

    def _get_tile_window(self, key: TileKey) -> Window:
        level, tile_row, tile_column = key
        height, width = self._level_shapes[level]
        top, left = tile_row * TILE_PX, tile_column * TILE_PX
        return Window(left, top, min(TILE_PX, width - left), min(TILE_PX, height - top))

    def _append_tile(self, content: bytes) -> TileExtent:
        with self._lock:
            offset = self._tile_file.seek(0, os.SEEK_END)
            self._tile_file.write(content)
        return TileExtent(offset, len(content))

    def _read_tile(self, extent: TileExtent) -> bytes:
        self._tile_file.seek(extent.offset)
        return self._tile_file.read(extent.size)

    def _list_levels(self) -> list[Level]:
        all_valid_tile = self._append_tile(_encode_mask_tile(np.ones((TILE_PX, TILE_PX), bool)))
        levels = []
        for level, (height, width) in enumerate(self._level_shapes):
            keys = list(_iterate_tile_keys(level, Window(0, 0, width, height)))
            mask_tiles = [self._mask_tiles.get(key, all_valid_tile) for key in keys] if self._mask_tiles else []
            levels.append(Level(width, height, [self._tiles[key] for key in keys], mask_tiles))
        return levels


def _iterate_tile_keys(level: int, window: Window) -> Iterator[TileKey]:
    rows, columns = (range(start // TILE_PX, ceil(stop / TILE_PX)) for start, stop in window.toranges())
    return product([level], rows, columns)


def _encode_tile(values: np.ndarray, compression: Compression) -> bytes:
    # A tile at the border is padded by replication, because a sharp edge would leave JPEG artifacts inside the image.
    padded = cv2.copyMakeBorder(
        values, 0, TILE_PX - values.shape[0], 0, TILE_PX - values.shape[1], cv2.BORDER_REPLICATE
    )
    if compression == Compression.JPEG:
        # OpenCV's default chroma subsampling of 2x2 is also TIFF's.
        bgr_tile = cv2.cvtColor(padded, cv2.COLOR_RGB2BGR)
        return cv2.imencode(".jpg", bgr_tile, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
    return _deflate(padded) if compression == Compression.DEFLATE else padded.tobytes()


def _encode_mask_tile(valid: np.ndarray) -> bytes:
    return _deflate(np.packbits(valid))


def _deflate(array: np.ndarray) -> bytes:
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)  # for masks, as fast as the default and half the size
    return compressor.compress(array.data) + compressor.flush()
