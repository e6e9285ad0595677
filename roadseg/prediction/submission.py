"""The AIcrowd and Kaggle submission file."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from roadseg import atomic
from roadseg.data.patches import PATCH_PX, classify_patches
from roadseg.errors import DataError, OutputError
from roadseg.geo.rasters import open_raster, subdivide_window

logger = logging.getLogger(__name__)

STRIP_HEIGHT_PX = 16 * PATCH_PX


def parse_image_numbers(image_paths: Sequence[Path]) -> dict[int, Path]:
    """Return each image by the number in its file name.

    Raises:
        DataError: A name does not contain exactly one number, or two names contain the same number.
    """
    paths_by_number: dict[int, Path] = {}
    for path in image_paths:
        numbers = re.findall(r"[0-9]+", path.stem)
        if len(numbers) != 1:
            raise DataError(f"{path}: a submission needs one number in each file name, as in test_7.png; rename it")
        number = int(numbers[0])
        if number in paths_by_number:
            raise DataError(f"{paths_by_number[number]} and {path} would both be image {number}; keep one of them")
        paths_by_number[number] = path
    return paths_by_number


def write_submission(path: Path, mask_paths: Mapping[Path, Path], overwrite: bool) -> None:
    """Write one row for each patch, ordered by image number, then by column and then by row.

    Args:
        path: The CSV file.
        mask_paths: The path of each mask, by the path of its image.
        overwrite: Whether to replace a file that has other rows.

    Raises:
        DataError: An image has no unique number.
        OutputError: `path` has other rows, and `overwrite` is False.
    """
    rows = []
    for number, image_path in sorted(parse_image_numbers(list(mask_paths)).items()):
        labels = _classify_mask_patches(mask_paths[image_path]).astype(int)
        for (column, row), label in np.ndenumerate(labels.T):
            rows.append(f"{number:03}_{column * PATCH_PX}_{row * PATCH_PX},{label}\n")
    content = "".join(["id,prediction\n", *rows]).encode()
    if path.exists() and not overwrite and path.read_bytes() != content:
        raise OutputError(f"{path} exists already, with other rows; choose another name, or add --overwrite")
    atomic.write_file(path, content)
    logger.info("Wrote %s rows to %s", f"{len(rows):,}", path)


def _classify_mask_patches(mask_path: Path) -> np.ndarray:
    strips = []
    with open_raster(str(mask_path.absolute())) as mask:
        for window in subdivide_window(Window(0, 0, mask.width, mask.height), mask.width, STRIP_HEIGHT_PX):
            road = mask.read(1, window=window) > 0
            valid = mask.read_masks(1, window=window) > 0
            strips.append(classify_patches(road, valid))
    return np.vstack(strips)
