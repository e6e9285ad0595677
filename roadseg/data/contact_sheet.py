"""The contact sheet: a grid of thumbnails that shows the labels over their images."""

from math import ceil

import cv2
import numpy as np

from roadseg.data.index import DatasetIndex, Region
from roadseg.errors import RoadsegError
from roadseg.files import CONTACT_SHEET_COMMENT
from roadseg.visualization import NODATA_COLOR, ROAD_COLOR, encode_jpeg, resize_to_fit, tint_pixels

MAX_COLUMN_COUNT = 6
MAX_ROW_COUNT = 4
SHEET_WIDTH_PX = 1800
MAX_THUMBNAIL_PX = 900
GAP_PX = 4
CAPTION_HEIGHT_PX = 24
CAPTION_BASELINE_PX = 15
CHARACTER_WIDTH_PX = 8
FONT_SCALE = 0.42
JPEG_COMMENT_MARKER = b"\xff\xfe"


def render_contact_sheet(index: DatasetIndex) -> bytes | None:
    """Render regions from all over a data set, with road in red and nodata or unlabeled pixels in blue.

    Returns:
        A JPEG file's content, or None if no label can be decoded.
    """
    records = [record for record in index.records if index.encoding or not record.pair.raster_labels]
    if not records or not index.label_reader:
        return None
    regions = [region for record in records for region in record.labeled_region.subdivide()]
    thumbnail_count = min(len(regions), MAX_COLUMN_COUNT * MAX_ROW_COUNT)
    column_count = min(thumbnail_count, MAX_COLUMN_COUNT)
    row_count = ceil(thumbnail_count / column_count)
    side_px = min(MAX_THUMBNAIL_PX, SHEET_WIDTH_PX // column_count)
    cell_height, cell_width = side_px + CAPTION_HEIGHT_PX, side_px + GAP_PX
    sheet = np.full((row_count * cell_height, column_count * cell_width, 3), 255, np.uint8)
    for cell_index, region_index in enumerate(np.linspace(0, len(regions) - 1, thumbnail_count, dtype=int)):
        region = regions[region_index]
        try:
            thumbnail = _render_thumbnail(index, region, side_px)
        except RoadsegError:
            continue  # `index.errors` already lists it
        row, column = divmod(cell_index, column_count)
        top, left = row * cell_height, column * cell_width
        sheet[top : top + thumbnail.shape[0], left : left + thumbnail.shape[1]] = thumbnail
        caption = region.name[-side_px // CHARACTER_WIDTH_PX :]
        origin = (left, top + side_px + CAPTION_BASELINE_PX)
        cv2.putText(sheet, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, FONT_SCALE, (0, 0, 0), 1, cv2.LINE_AA)
    return _insert_comment(encode_jpeg(sheet))


def _render_thumbnail(index: DatasetIndex, region: Region, side_px: int) -> np.ndarray:
    pixels, road, valid = index.read(region)
    pixels = tint_pixels(pixels, road, ROAD_COLOR)
    pixels = tint_pixels(pixels, ~valid, NODATA_COLOR)
    return resize_to_fit(pixels, side_px)


def _insert_comment(jpeg: bytes) -> bytes:
    """Add, after the JFIF segment, the comment by which `walk_files` tells a contact sheet from an input image."""
    offset = 4 + int.from_bytes(jpeg[4:6])
    segment = JPEG_COMMENT_MARKER + (len(CONTACT_SHEET_COMMENT) + 2).to_bytes(2) + CONTACT_SHEET_COMMENT
    return jpeg[:offset] + segment + jpeg[offset:]
