"""The EXIF orientation, which tells a viewer to flip or rotate the stored pixels."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from roadseg.files import resolve_gdal_path

ORIENTATION_TAG = 274


@dataclass(frozen=True)
class Orientation:
    """The flips of the stored pixels, and the transposition after them, that give the displayed image."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False

    @classmethod
    def from_dataset(cls, dataset: DatasetReader) -> Self:
        """Read the orientation of a JPEG, WebP, PNG or TIFF file. A missing or invalid tag means upright."""
        value = _read_exif_value(dataset)
        return cls(value in (3, 4, 6, 7), value in (2, 3, 7, 8), value in (5, 6, 7, 8))

    @property
    def is_upright(self) -> bool:
        """Whether the pixels are displayed as they are stored."""
        return self == Orientation()

    def get_stored_window(self, window: Window, stored_height: int, stored_width: int) -> Window:
        """Return the window of stored pixels that is displayed as `window`."""
        column, row, width, height = window.flatten()
        if self.transposes:
            column, row, width, height = row, column, height, width
        if self.flips_rows:
            row = stored_height - row - height
        if self.flips_columns:
            column = stored_width - column - width
        return Window(column, row, width, height)

    def orient_array(self, stored: np.ndarray) -> np.ndarray:
        """Return the displayed form of an array whose last two axes are stored rows and columns."""
        flipped = stored[..., :: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]
        return np.ascontiguousarray(flipped.swapaxes(-1, -2) if self.transposes else flipped)


def _read_exif_value(dataset: DatasetReader) -> int | None:
    if dataset.driver == "JPEG":
        text = dataset.tags().get("EXIF_Orientation", "")
        return int(text) if text.isdecimal() else None
    file = resolve_gdal_path(dataset.name)
    if dataset.driver not in ("PNG", "WEBP", "GTiff") or not file.is_file():
        return None
    # GDAL does not expose the tag for these formats. Pillow reads it without decoding pixels.
    from PIL import Image, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

    with file.open("rb") as stream:
        try:
            if dataset.driver == "GTiff":
                return TiffImagePlugin.TiffImageFile(stream).tag_v2.get(ORIENTATION_TAG)
            image_class = PngImagePlugin.PngImageFile if dataset.driver == "PNG" else WebPImagePlugin.WebPImageFile
            exif = Image.Exif()
            exif.load(image_class(stream).info.get("exif", b""))
            return exif.get(ORIENTATION_TAG)
        except (SyntaxError, OSError, ValueError, struct.error):  # Pillow does not support every variant
            return None
