"""The raster outputs of a prediction, and the conversion of probability to their values."""

from collections.abc import Mapping
from math import ceil, floor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from roadseg.geo.reader import RasterReader
from roadseg.geo.writer import RasterWriter
from roadseg.prediction.jobs import OutputKind
from roadseg.prediction.tiling import Block
from roadseg.visualization import ROAD_COLOR, tint_pixels


class PixelCounts(NamedTuple):
    """The progress that a block stands for, and its valid and road pixels."""

    pixel_count: int
    valid_count: int
    road_count: int


def create_writer(kind: OutputKind, path: Path, scene: RasterReader, is_part: bool = False) -> RasterWriter:
    """Return the writer of the output of `kind` at `path`. `is_part` is that of `RasterWriter`."""
    if kind == OutputKind.ROADS:
        path = path.with_suffix(".tif")  # the road graph is traced from a probability raster, by window
    shape = (scene.height, scene.width, 3) if kind == OutputKind.OVERLAY else (scene.height, scene.width)
    return RasterWriter(path, shape, is_categorical=kind == OutputKind.MASK, is_part=is_part)


def write_block(
    scene: RasterReader, threshold: float, writers: Mapping[OutputKind, RasterWriter], block: Block
) -> PixelCounts:
    """Write `block` to each of `writers`."""
    road = block.probability > threshold
    for kind, writer in writers.items():
        values: np.ndarray
        if kind == OutputKind.MASK:
            values = road.view(np.uint8) * np.uint8(255)
        elif kind == OutputKind.OVERLAY:
            pixels, _ = scene.read_area(block.window)
            values = tint_pixels(pixels, road, ROAD_COLOR)
        else:
            values = quantize_probability(block.probability, threshold)
        writer.write(block.window, values, block.valid)
    valid_count = road.size if block.valid is None else np.count_nonzero(block.valid)
    return PixelCounts(road.size, int(valid_count), int(np.count_nonzero(road)))


def quantize_probability(probability: np.ndarray, threshold: float) -> np.ndarray:
    """Round `probability` to 0..255, so that a value exceeds `255 * threshold` exactly where the probability does.

    No value equals `255 * threshold`, so it does not matter whether a reader's comparison is strict.
    """
    scaled_threshold = round(255 * threshold, 9)
    values = cv2.convertScaleAbs(probability, alpha=255)
    road_values = np.maximum(values, min(255, floor(scaled_threshold) + 1))
    np.minimum(values, max(0, ceil(scaled_threshold) - 1), out=values)
    return cv2.copyTo(road_values, (probability > threshold).view(np.uint8), values)
