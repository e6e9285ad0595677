"""Decoding each image and label once, into the small summaries that the leak check compares."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2, sqrt
from weakref import WeakKeyDictionary

import cv2
import numpy as np
from affine import Affine
from rasterio.windows import Window

from roadseg.data.index import MAX_REGION_SIDE_PX, DatasetIndex, Region, SampleRecord
from roadseg.data.leaks.anchors import select_anchors
from roadseg.data.leaks.keypoints import WORKING_SIDE_PX, detect_keypoints
from roadseg.data.leaks.seams import compute_row_codes
from roadseg.errors import DataError
from roadseg.geo.rasters import subdivide_window
from roadseg.parallel import thread_map

MAX_DECODED_PIXELS = 10**8  # of one image; a larger one is related to others only by its georeferencing
MAX_REDUCED_SIDE_PX = 640
MAX_CACHED_IMAGE_COUNT = 256  # at most 105 MB of reduced images
MIN_SIDE_PX = 16
THUMBNAIL_PX = 64
TEXTURE_SIGMAS_PX = (0.6, 2.0)
CONTRAST_SIGMA_PX = 3
MIN_CONTRAST = 0.5  # in gray levels, so that normalization does not amplify quantization noise
FILL_LEVEL_RANGE = (3, 252)  # beyond it, a pixel is padding or nodata
FILL_KERNEL = np.ones((7, 7), np.uint8)


@dataclass(frozen=True)
class ImageDescriptor:
    """What the leak check knows about an image.

    Attributes:
        thumbnail: The uint8 gray image, stretched to a square of `THUMBNAIL_PX`.
        texture: The band-pass filtered thumbnail at uniform contrast, so that no road dominates. Padding is NaN.
        mask: The road fraction of each thumbnail pixel, from 0 to 255.
        keypoints: The result of `detect_keypoints`.
        to_working: The transform from the image's pixels to the keypoints' coordinates.
        to_thumbnail: The transform from the image's pixels to the thumbnail's.
        reduction: The power of two by which the image was reduced for `anchors` and the codes.
        anchors: The result of `select_anchors`.
        row_codes: The result of `compute_row_codes`.
        column_codes: The same for the transposed image.
        world_transform: The image's geotransform, which is the identity without one.
    """

    thumbnail: np.ndarray
    texture: np.ndarray
    mask: np.ndarray
    keypoints: np.ndarray
    to_working: Affine
    to_thumbnail: Affine
    reduction: int
    anchors: np.ndarray
    row_codes: np.ndarray
    column_codes: np.ndarray
    world_transform: Affine

    @cached_property
    def working_to_thumbnail(self) -> Affine:
        """The transform from the keypoints' coordinates to the thumbnail's."""
        return self.to_thumbnail @ ~self.to_working


# Splitting and fingerprinting both need the descriptors. They live as long as their records.
_cache: WeakKeyDictionary[SampleRecord, ImageDescriptor | None] = WeakKeyDictionary()
# The reduced gray image and the geotransform of images that the scan decoded, until their descriptors replace them.
_decoded_images: WeakKeyDictionary[SampleRecord, tuple[np.ndarray, Affine]] = WeakKeyDictionary()


def cache_decoded_image(record: SampleRecord, pixels: np.ndarray, world_transform: Affine) -> None:
    """Cache an image so that `describe_images` does not decode it again, unless the cache is full.

    Args:
        record: The image's record.
        pixels: All of its (H, W, 3) uint8 pixels.
        world_transform: Its geotransform, which is the identity without one.
    """
    if len(_decoded_images) < MAX_CACHED_IMAGE_COUNT:
        gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        _decoded_images[record] = _read_reduced(lambda part: gray[part.toslices()], record.window), world_transform


def describe_images(index: DatasetIndex, records: Sequence[SampleRecord]) -> dict[SampleRecord, ImageDescriptor]:
    """Compute the descriptors of some images.

    Args:
        index: The data set.
        records: Some of its records.

    Returns:
        The descriptors, except for images that are tiny, huge or corrupt. Training reports the corrupt ones.
    """

    def describe_if_readable(record: SampleRecord) -> ImageDescriptor | None:
        width, height = record.window.width, record.window.height
        if min(width, height) >= MIN_SIDE_PX and width * height <= MAX_DECODED_PIXELS:
            with suppress(DataError):
                return _describe_image(index, record)
        return None

    missing = [record for record in records if record not in _cache]
    _cache.update(zip(missing, thread_map(describe_if_readable, missing), strict=True))
    return {record: descriptor for record in records if (descriptor := _cache[record])}


def _decode_image(index: DatasetIndex, record: SampleRecord) -> tuple[np.ndarray, Affine]:
    """Return the reduced gray image and the geotransform, which are removed from the cache if they are in it."""
    if record in _decoded_images:
        return _decoded_images.pop(record)
    with index.open(record) as reader:

        def read_gray(window: Window) -> np.ndarray:
            pixels = reader.decode(window) if reader.dtype == "uint8" else reader.read(window)[0]
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)

        return _read_reduced(read_gray, record.window), reader.raster.transform


def _describe_image(index: DatasetIndex, record: SampleRecord) -> ImageDescriptor:
    width, height = record.window.width, record.window.height
    reduced_image, world_transform = _decode_image(index, record)

    def read_road(window: Window) -> np.ndarray:
        road, _ = index.read_label(Region(record, window), np.ones((window.height, window.width), bool))
        return road.view(np.uint8) * np.uint8(255)

    thumbnail_size = THUMBNAIL_PX, THUMBNAIL_PX
    mask: np.ndarray = np.zeros(thumbnail_size, np.uint8)
    with suppress(DataError):  # where the image is nodata, a label may hold any value
        mask = cv2.resize(_read_reduced(read_road, record.window), thumbnail_size, interpolation=cv2.INTER_AREA)

    gray = reduced_image.astype(np.float32)
    scale = WORKING_SIDE_PX / sqrt(width * height)
    working_width, working_height = ceil(width * scale), ceil(height * scale)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    working_image = cv2.resize(gray, (working_width, working_height), interpolation=interpolation)
    thumbnail = cv2.convertScaleAbs(cv2.resize(working_image, thumbnail_size, interpolation=cv2.INTER_AREA))
    return ImageDescriptor(
        thumbnail=thumbnail,
        texture=_compute_texture(thumbnail),
        mask=mask,
        keypoints=detect_keypoints(working_image),
        to_working=Affine.scale(working_width / width, working_height / height),
        to_thumbnail=Affine.scale(THUMBNAIL_PX / width, THUMBNAIL_PX / height),
        reduction=_compute_reduction(record.window),
        anchors=select_anchors(reduced_image),
        row_codes=compute_row_codes(gray),
        column_codes=compute_row_codes(cv2.transpose(gray)),
        world_transform=world_transform,
    )


def _compute_reduction(window: Window) -> int:
    """Return a power of two, which keeps the usual offsets between chips on whole pixels."""
    return 1 << max(0, ceil(log2(sqrt(window.width * window.height) / MAX_REDUCED_SIDE_PX)))


def _read_reduced(read: Callable[[Window], np.ndarray], window: Window) -> np.ndarray:
    """Read a uint8 band in parts, averaging square blocks whose side is the reduction of `window`."""
    reduction = _compute_reduction(window)
    if reduction == 1:
        return read(window)
    result = np.empty((ceil(window.height / reduction), ceil(window.width / reduction)), np.uint8)
    for part in subdivide_window(window, MAX_REGION_SIDE_PX, MAX_REGION_SIDE_PX):
        values = cv2.copyMakeBorder(
            read(part), 0, -part.height % reduction, 0, -part.width % reduction, cv2.BORDER_REPLICATE
        )
        values = cv2.resize(values, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
        top, left = part.row_off // reduction, part.col_off // reduction
        height, width = values.shape
        result[top : top + height, left : left + width] = values
    return result


def _compute_texture(thumbnail: np.ndarray) -> np.ndarray:
    gray = thumbnail.astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in TEXTURE_SIGMAS_PX)
    detail = fine - coarse
    texture = detail / (cv2.GaussianBlur(np.abs(detail), (0, 0), CONTRAST_SIGMA_PX) + MIN_CONTRAST)
    min_level, max_level = FILL_LEVEL_RANGE
    is_extreme = (thumbnail < min_level) | (thumbnail > max_level)
    is_fill = cv2.erode(is_extreme.view(np.uint8), np.ones((2, 2), np.uint8))
    texture[cv2.dilate(is_fill, FILL_KERNEL) > 0] = np.nan
    return texture.astype(np.float16)
