"""Masks without images, such as predictions. Unless they hold probabilities, they are read like training labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path

import numpy as np
from rasterio.io import MemoryFile
from rasterio.windows import Window

from roadseg.data.labels.encoding import BOOLEAN_TAG, LabelEncoding, LabelHistogram
from roadseg.data.labels.inference import ClassNames, infer_label_encoding
from roadseg.data.labels.probabilities import (
    SCAN_WINDOW_PX,
    ProbabilityEncoding,
    are_values_continuous,
    infer_probability_encoding,
    read_tagged_encoding,
)
from roadseg.data.labels.rasters import read_mask_band
from roadseg.data.labels.values import ValueChoice, is_class_name, list_choices, parse_values
from roadseg.errors import DataError
from roadseg.geo.gdal import allow_missing_georeferencing
from roadseg.geo.rasters import Raster, open_raster, subdivide_window

MaskInput = str | PathLike[str] | np.ndarray
MaskEncoding = LabelEncoding | ProbabilityEncoding
MAX_GRAY_LEVEL = 65535  # larger histogram values stand for colors


@contextmanager
def open_mask_path(source: MaskInput) -> Iterator[str]:
    """Yield an absolute path for `source`. An array becomes an in-memory file, so that there is only one reader.

    Raises:
        DataError: The path does not exist, or the array is not a 2-D array of numbers.
    """
    if isinstance(source, str | PathLike):
        if not Path(source).exists():
            raise DataError(f"{fspath(source)} does not exist; check the path")
        yield str(Path(source).absolute())
        return
    values = np.asarray(source)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise DataError(
            f"the mask is {values.dtype} with shape {values.shape}; expected numbers of shape (height, width)"
        )
    tags = {BOOLEAN_TAG: "1"} if values.dtype == bool else {}
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif values.dtype == np.float16:
        values = values.astype(np.float32)
    height, width = values.shape
    with MemoryFile(ext=".tif") as memory_file:
        with allow_missing_georeferencing(), memory_file.open("GTiff", width, height, 1, dtype=values.dtype) as raster:
            raster.write(values, 1)
            raster.update_tags(**tags)
        yield memory_file.name


def infer_mask_encodings(
    paths: Sequence[str],
    road_value: ValueChoice,
    *,
    is_truth: bool = False,
    allow_binary: bool = False,
    ignore_value: ValueChoice = None,
    class_names: ClassNames | None = None,
) -> dict[str, MaskEncoding]:
    """Decide which values of some masks are road.

    Args:
        paths: The masks. Those without a threshold tag share one encoding.
        road_value: The classes or colors of road, or None to infer them.
        is_truth: Whether untagged continuous values are soft labels, as in training, whatever their distribution.
        allow_binary: Whether `road_value` may describe only the other side of a comparison.
        ignore_value: The classes or colors of unlabeled pixels.
        class_names: The names of the classes, from the data set's class table.

    Returns:
        The encoding of each of `paths`.

    Raises:
        DataError: A mask cannot be read, or its encoding is ambiguous.
    """
    encodings: dict[str, MaskEncoding] = {}
    histograms = []
    for path in paths:
        with open_raster(path) as raster:
            if tagged_encoding := read_tagged_encoding(raster):
                encodings[path] = tagged_encoding
                continue
            for window in subdivide_window(Window(0, 0, raster.width, raster.height), *SCAN_WINDOW_PX):
                histograms.append(LabelHistogram.from_raster(raster, window, read_mask_band(raster, window)))
    untagged_paths = [path for path in paths if path not in encodings]
    if not untagged_paths:
        return encodings

    counts: Counter[float] = Counter()
    for histogram in histograms:
        counts.update(histogram.counts)
    choices = list_choices(road_value)
    if choices and allow_binary and not class_names:
        classes = set(parse_values([choice for choice in choices if not is_class_name(choice)]))
        classes |= {item.aliases[value] for item in histograms for value in classes & item.aliases.keys()}
        if not _has_road_class(counts, classes, untagged_paths[0]):
            choices = []
    encoding: MaskEncoding | None = None
    is_lossless_gray = max(counts, default=0) <= MAX_GRAY_LEVEL and not any(each.is_lossy for each in histograms)
    if not is_truth and not choices and is_lossless_gray and are_values_continuous(counts):
        encoding = infer_probability_encoding(untagged_paths)
    encoding = encoding or infer_label_encoding(histograms, choices, ignore_value=ignore_value, class_names=class_names)
    return encodings | dict.fromkeys(untagged_paths, encoding)


def _has_road_class(counts: Counter[float], classes: set[float], path: str) -> bool:
    """Return whether the road `classes` apply to masks with these value `counts`, or only to the other side."""
    if are_values_continuous(counts) and max(counts) <= MAX_GRAY_LEVEL:
        return False
    if 0 in classes and len(counts) <= 2:
        return counts[0] < counts.total() / 2  # otherwise 0 is the background of an ordinary binary mask
    if not classes.isdisjoint(counts):
        return True
    if set(counts) <= {0, 255}:
        return False
    if len(set(counts) - {0}) == 1:
        raise DataError(
            f"{path} lacks the class of --road-value, and its only nonzero value may or may not be road; "
            "save a binary mask as 0 and 255, or set --predicted-road-value"
        )
    return True


def read_mask(raster: Raster, encoding: MaskEncoding, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the road and the valid pixels in `window`, as boolean arrays. Invalid pixels are never road."""
    return encoding.read(raster, window, read_mask_band(raster, window))
