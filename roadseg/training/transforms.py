"""Augmentation: choosing the position, rotation, zoom and color of each crop. Every device uses these choices."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from torch import Tensor

from roadseg.config import AugmentConfig
from roadseg.training.samplers import CropSpec

ROTATION_STEP_DEG = 5
PAPER_ANGLES_DEG = range(0, 355, ROTATION_STEP_DEG)  # 71 angles
FREE_ROTATION_PROBABILITY = 0.5  # the rest are quarter turns, because streets often follow the axes of an image
NEAR_ROAD_PROBABILITY = 0.7
CENTER_MARGIN = 0.3  # the distance of a crop's center from the edge of its region, as a fraction of the crop
CENTER_CELL_PX = 8  # the resolution at which crop centers are chosen
WHOLE_IMAGE_TOLERANCE = 1.1  # the paper's copies rotate an image whole if it is at most this many crops across


@dataclass(frozen=True)
class CropCenters:
    """Where in a region a crop may be centered, as flat indices of the top left pixels of cells."""

    height: int
    width: int
    valid_cells: np.ndarray  # empty if the region has no valid pixel
    near_road_cells: np.ndarray  # a subset of `valid_cells`

    @classmethod
    def from_labels(cls, road: np.ndarray, valid: np.ndarray, crop_px: int) -> Self:
        """Find the cells from the (H, W) road fraction and validity of a region."""
        height, width = valid.shape
        rows, columns = (_get_cell_starts(side, crop_px) for side in (height, width))
        cells = rows[:, None] * width + columns
        is_valid = valid[np.ix_(rows, columns)]
        if not is_valid.any():  # the valid pixels, if any, lie only in the margin or between the cells
            valid_pixels = np.flatnonzero(valid)[::CENTER_CELL_PX]
            return cls(height, width, valid_pixels, valid_pixels[:0])
        kernel_size_px = 2 * (crop_px // 3) + 1
        road_density = cv2.boxFilter(
            np.ascontiguousarray(road), cv2.CV_32S, (kernel_size_px, kernel_size_px), normalize=False
        )
        is_near_road = road_density[np.ix_(rows, columns)] > 0
        return cls(height, width, cells[is_valid], cells[is_valid & is_near_road])

    def sample_center(self, generator: random.Random) -> tuple[float, float]:
        """Return (x, y) on a corner between pixels, so that a crop at a quarter turn needs no interpolation."""
        is_near_road = generator.random() < NEAR_ROAD_PROBABILITY and len(self.near_road_cells) > 0
        cells = self.near_road_cells if is_near_road else self.valid_cells
        row, column = divmod(int(cells[generator.randrange(len(cells))]), self.width)
        return column + generator.randrange(CENTER_CELL_PX) + 0.5, row + generator.randrange(CENTER_CELL_PX) + 0.5


def _get_cell_starts(side_px: int, crop_px: int) -> np.ndarray:
    margin_px = int(min(CENTER_MARGIN * crop_px, max(0, side_px - CENTER_CELL_PX) / 2))
    return np.arange(margin_px, max(margin_px + 1, side_px - margin_px - CENTER_CELL_PX + 1), CENTER_CELL_PX)


class CropTransform(NamedTuple):
    """The outcome of a crop's random choices."""

    matrix: tuple[float, ...]  # the 2x3 affine map from a crop's (x, y) to its region's, row by row
    gain: tuple[float, ...]  # for red, green and blue
    bias: tuple[float, ...]  # added after the gain, to values in [0, 1]


def sample_transform(spec: CropSpec, centers: CropCenters, config: AugmentConfig, crop_px: int) -> CropTransform:
    """Make the random choices of the crop `spec`, whose region has `centers`."""
    generator = random.Random(spec.seed)
    is_rotated_copy = spec.angle_deg is not None
    if is_rotated_copy and max(centers.height, centers.width) < WHOLE_IMAGE_TOLERANCE * crop_px:
        center = (centers.width - 1) / 2, (centers.height - 1) / 2
    else:
        center = centers.sample_center(generator)
    angle_deg = _sample_angle(generator, config.rotation, spec.is_plain) if spec.angle_deg is None else spec.angle_deg
    is_flipped = config.flip and generator.random() < 0.5
    zoom = 1.0 if spec.is_plain else 1 + generator.uniform(-config.zoom, config.zoom)
    matrix = create_affine_matrix(center, (crop_px, crop_px), angle_deg, zoom, is_flipped)

    strength = 0.0 if spec.is_plain else config.colour
    contrast = 1 + generator.uniform(-strength, strength)
    brightness = generator.uniform(-strength, strength) / 3
    tint_strength = strength / 3 if generator.random() < 0.5 else 0.0
    tints = [1 + generator.uniform(-tint_strength, tint_strength) for _ in range(3)]
    return CropTransform(matrix, tuple(contrast * tint for tint in tints), tuple(brightness * tint for tint in tints))


def _sample_angle(generator: random.Random, rotation: str, is_plain: bool) -> int:
    if rotation == "none":
        return 0
    is_free = rotation == "steps" and not is_plain and generator.random() < FREE_ROTATION_PROBABILITY
    return generator.randrange(0, 360, ROTATION_STEP_DEG if is_free else 90)


def create_affine_matrix(
    center: tuple[float, float], size: tuple[int, int], angle_deg: float, zoom: float = 1, is_flipped: bool = False
) -> tuple[float, ...]:
    """Return the 2x3 map from an output of `size` (width, height) to its source, rotated about `center` (x, y)."""
    cosine, sine = math.cos(math.radians(angle_deg)) / zoom, math.sin(math.radians(angle_deg)) / zoom
    x_sign = -1 if is_flipped else 1
    xx, xy, yx, yy = x_sign * cosine, -sine, x_sign * sine, cosine
    middle_x, middle_y = (size[0] - 1) / 2, (size[1] - 1) / 2
    return xx, xy, center[0] - xx * middle_x - xy * middle_y, yx, yy, center[1] - yx * middle_x - yy * middle_y


def warp_image(
    array: np.ndarray, matrix: tuple[float, ...], size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Sample `array` through `matrix` into an output of `size` (width, height), reflecting its borders."""
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(array, np.reshape(matrix, (2, 3)), size, flags=flags, borderMode=cv2.BORDER_REFLECT)


def rotate_sample(pixels: np.ndarray, road: np.ndarray, valid: np.ndarray, angle_deg: int) -> tuple[np.ndarray, ...]:
    """Return one of the paper's rotated copies of an image and its two bool masks, at their own size."""
    if not angle_deg:
        return pixels, road, valid
    height, width = road.shape
    matrix = create_affine_matrix(((width - 1) / 2, (height - 1) / 2), (width, height), angle_deg)
    masks = [warp_image(mask * np.uint8(255), matrix, (width, height)) > 127 for mask in (road, valid)]
    return warp_image(pixels, matrix, (width, height)), *masks


def apply_color_transform(images: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """Map (N, 3, H, W) `images` in [0, 255] to float32 in [0, 1], with an (N, 3) `gain` and `bias`."""
    images = images.to(torch.float32, memory_format=torch.channels_last, copy=True)
    width = images.shape[3]
    rows = images.permute(0, 2, 3, 1).flatten(2)  # a view, (N, H, 3W); broadcasting over 3 values is not vectorized
    rows.mul_((gain / 255).repeat(1, width)[:, None]).add_(bias.repeat(1, width)[:, None]).clamp_(0, 1)
    return images
