"""Resampling between the pixels of a scene and the working pixels that a network receives.

A scale is rounded so that a whole number of scene pixels forms a cell of 64 working pixels. A window that starts on a
cell boundary then resamples to the same values as the whole scene, so the position of a tile cannot shift its pixels.
"""

from dataclasses import dataclass
from math import ceil

import cv2
import numpy as np
from rasterio.windows import Window

CELL_PX = 64
MIN_VALID_FRACTION = 0.25  # of its scene pixels, for a working pixel to be valid
PIXEL_SIZE_TOLERANCE = 0.05  # pixel sizes with a smaller relative difference count as equal
FILL_STRIP_HEIGHT_PX = 256  # bounds the memory of the index arrays in fill_nodata


@dataclass(frozen=True)
class Resampler:
    """Converts between scene and working pixels. Its attributes are the size of a cell in scene pixels."""

    cell_width: int
    cell_height: int

    @classmethod
    def from_scale(
        cls, scale: float, scene_pixel_size_m: tuple[float, float] | None = None, pixel_size_m: float | None = None
    ) -> "Resampler":
        """Create a resampler that converts a scene to the model's pixel size, and then multiplies its size by `scale`.

        Args:
            scale: Working pixels per pixel of the training imagery.
            scene_pixel_size_m: The width and height of a scene pixel.
            pixel_size_m: The pixel size of the training imagery. If either size is None, they are taken as equal.
        """
        ratios = [1.0, 1.0]
        if scene_pixel_size_m and pixel_size_m:
            ratios = [size_m / pixel_size_m for size_m in scene_pixel_size_m]
            ratios = [1.0 if abs(ratio - 1) < PIXEL_SIZE_TOLERANCE else ratio for ratio in ratios]
        cell_width, cell_height = (max(1, round(CELL_PX / scale / ratio)) for ratio in ratios)
        return cls(cell_width, cell_height)

    def get_working_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width in working pixels of an area of scene pixels."""
        return ceil(height * CELL_PX / self.cell_height), ceil(width * CELL_PX / self.cell_width)

    def resample_to_working(self, array: np.ndarray) -> np.ndarray:
        """Resample an (H, W) or (H, W, C) array of scene pixels that starts on a cell boundary."""
        if self.cell_width == self.cell_height == CELL_PX:
            return array
        padded = pad_to_multiple(array, self.cell_height, self.cell_width)
        cell_size = np.array([self.cell_width, self.cell_height])
        working_size = padded.shape[1::-1] // cell_size * CELL_PX
        # Area averaging is fast only for whole factors, so interpolation covers the remaining factor, which is below 2.
        whole_factors = np.maximum(1, cell_size // CELL_PX)
        resized = cv2.resize(padded, working_size * whole_factors, interpolation=cv2.INTER_LINEAR)
        if whole_factors.max() > 1:
            resized = cv2.resize(resized, working_size, interpolation=cv2.INTER_AREA)
        height, width = self.get_working_shape(*array.shape[:2])
        return resized[:height, :width]

    def resample_valid_to_working(self, array: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Resample a uint8 array by averaging only its valid pixels, so that nodata does not darken its neighbors.

        Returns:
            The working pixels, and their boolean validity.
        """
        if valid.all():
            return self.resample_to_working(array), np.ones(self.get_working_shape(*valid.shape), bool)
        # The sums have 16 bits, because the division by a small weight multiplies their rounding error.
        full_weight = 256
        weights = self.resample_to_working(valid * np.uint16(full_weight))
        masked = cv2.copyTo(array, valid.view(np.uint8), np.zeros_like(array))
        sums = self.resample_to_working(masked * np.uint16(full_weight))
        band_weights = cv2.merge([weights] * (array.size // valid.size))
        return cv2.divide(sums, band_weights, dtype=cv2.CV_8U), weights >= MIN_VALID_FRACTION * full_weight

    def resample_to_scene(self, working: np.ndarray, window: Window) -> np.ndarray:
        """Interpolate the scene pixels of `window`, whose offsets count from the top left corner of `working`."""
        x_scale, y_scale = CELL_PX / self.cell_width, CELL_PX / self.cell_height
        x_offset = (window.col_off + 0.5) * x_scale - 0.5
        y_offset = (window.row_off + 0.5) * y_scale - 0.5
        matrix = np.array([[x_scale, 0, x_offset], [0, y_scale, y_offset]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(working, matrix, (window.width, window.height), None, flags, cv2.BORDER_REPLICATE)


def pad_to_multiple(array: np.ndarray, row_multiple: int, column_multiple: int) -> np.ndarray:
    """Pad the bottom and right of `array` by reflection, until its height and width are the given multiples."""
    bottom = -array.shape[0] % row_multiple
    right = -array.shape[1] % column_multiple
    if not bottom and not right:
        return array
    return cv2.copyMakeBorder(array, 0, bottom, 0, right, cv2.BORDER_REFLECT)


def fill_nodata(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Replace each invalid pixel with its reflection in the nearest valid pixel.

    A constant fill would create a straight edge, which a network may classify as a road.
    """
    if valid.all() or not valid.any():
        return pixels
    invalid = ~valid
    # Each label is the 1-based rank, in row-major order, of the nearest valid pixel.
    labels = cv2.distanceTransformWithLabels(invalid.view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
    valid_indices = np.flatnonzero(valid)
    max_position = np.array(valid.shape)[:, None] - 1
    filled = pixels.copy()
    for top in range(0, len(valid), FILL_STRIP_HEIGHT_PX):
        positions = np.array(np.nonzero(invalid[top : top + FILL_STRIP_HEIGHT_PX]))  # (2, N)
        positions[0] += top
        nearest = np.array(np.divmod(valid_indices[labels[*positions] - 1], valid.shape[1]))
        reflected = (2 * nearest - positions).clip(0, max_position)
        filled[*positions] = pixels[*np.where(valid[*reflected], reflected, nearest)]
    return filled
