"""Pairing for the layouts whose names do not say which file is a label, or which image it belongs to."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from math import ceil
from pathlib import PurePosixPath

import numpy as np
import shapely
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from roadseg.data.labels.annotations import Annotation, read_annotations
from roadseg.data.pairing.by_name import KeyedFiles, group_by_key, is_geojson, match_by_key
from roadseg.data.pairing.naming import (
    ROLE_WORDS,
    TEST_WORDS,
    VAL_WORDS,
    get_directory,
    get_stem,
    normalize_text,
    split_words,
)
from roadseg.data.pairs import Pair, Pairing
from roadseg.errors import DataError, format_truncated_list
from roadseg.files import FileInfo
from roadseg.geo.class_names import split_name
from roadseg.geo.gdal import GDAL_ERRORS
from roadseg.geo.grid import RasterGrid
from roadseg.geo.rasters import RASTER_SUFFIXES, open_raster
from roadseg.parallel import thread_map

INSPECTED_FILE_COUNT = 5  # of each series of like-named files
INSPECTED_SIDE_PX = 512
MIN_FLAT_FRACTION = 0.8  # of a mask's pixels, which equal the pixel on their left
MAX_MASK_VALUE_COUNT = 32  # these cover MIN_FLAT_FRACTION of a mask
FOOTPRINT_INSET_FRACTION = 0.001  # so that adjacent tiles do not intersect
MAX_OVERLAP_RATIO = 1.5  # of the summed area of label tiles to their union; more means that they are alternatives
# Where several files match, these words decide. `split_name` removes a final "s".
IMAGE_WORD_SCORES = {"rgb": 2, "image": 1, "img": 1, "visualization": -2, "preview": -2, "overlay": -2, "extra": -2}
LABEL_WORD_SCORES = {
    **dict.fromkeys(("road", "class", "segmentation", "semantic", "label"), 1),
    **dict.fromkeys(("object", "instance", "visualization", "color", "edge", "centerline"), -2),
}


def classify_by_content(files: Sequence[FileInfo]) -> tuple[list[FileInfo], list[FileInfo]]:
    """Return the images and the labels among `files`. A raster is a label if it has few values, in flat areas."""
    word_counts = Counter(word for file in files for word in set(_get_letter_words(get_stem(file))))
    series = defaultdict(list)
    for file in files:
        if file.suffix in RASTER_SUFFIXES:
            common_words = [word for word in _get_letter_words(get_stem(file)) if word_counts[word] > 1]
            series[re.sub(r"\d+", "0", get_directory(file)), file.suffix, *common_words].append(file)
    images = []
    labels = [
        file for file in files if file.suffix not in RASTER_SUFFIXES and (file.suffix != ".json" or is_geojson(file))
    ]
    for members, are_masks in zip(series.values(), thread_map(_are_masks, series.values()), strict=True):
        if are_masks:
            labels += members
        else:
            images += members
    return sorted(images), sorted(labels)


def _get_letter_words(text: str) -> list[str]:
    return [word for word in split_words(text) if not word.isdigit()]


def _are_masks(files: list[FileInfo]) -> bool:
    inspected = files[:: ceil(len(files) / INSPECTED_FILE_COUNT)]
    return sum(map(_is_mask, inspected)) > len(inspected) / 2


def _is_mask(file: FileInfo) -> bool:
    try:
        with open_raster(file.path) as raster:
            width, height = min(raster.width, INSPECTED_SIDE_PX), min(raster.height, INSPECTED_SIDE_PX)
            values = raster.read(
                1, window=Window((raster.width - width) // 2, (raster.height - height) // 2, width, height)
            )
    except DataError:
        return False  # as an image, it is reported once it has a label
    values = np.nan_to_num(values)
    _, counts = np.unique(values, return_counts=True)
    common_fraction = np.sort(counts)[-MAX_MASK_VALUE_COUNT:].sum() / values.size
    flat_fraction = 1 - np.count_nonzero(values[:, 1:] != values[:, :-1]) / values.size
    return bool(min(common_fraction, flat_fraction) >= MIN_FLAT_FRACTION)


def pair_by_shared_words(images: Sequence[FileInfo], labels: Sequence[FileInfo]) -> Pairing:
    """Pair files whose paths are equal without the words that only the images, or only the labels, have in common.

    If that fails, only their stems are compared, then only their directories, and then their stems
    without the ending that all images, or all labels, have.
    """
    role_words = ROLE_WORDS | _find_role_words(images, labels) | _find_role_words(labels, images)

    def compute_key(text: str) -> tuple[str, ...]:
        return tuple(word.lstrip("0") or "0" for word in split_words(text) if word not in role_words)

    identifiers = _remove_common_ending(images) | _remove_common_ending(labels)
    key_functions: list[Callable[[FileInfo], tuple]] = [
        lambda file: (compute_key(get_directory(file)), compute_key(get_stem(file))),
        lambda file: ((), compute_key(get_stem(file))),
        lambda file: (compute_key(get_directory(file)), ()),
        lambda file: ((), compute_key(identifiers[file])),
    ]
    results = []
    for get_key in key_functions:
        keyed_images = _keep_preferred({file: get_key(file) for file in images}, IMAGE_WORD_SCORES)
        keyed_labels = _keep_preferred({file: get_key(file) for file in labels}, LABEL_WORD_SCORES)
        if len(images) > 1:  # an empty key identifies no image
            keyed_images = {file: key for file, key in keyed_images.items() if any(key)}
        results.append(match_by_key(keyed_images, keyed_labels))
    return next((result for result in results if result.pairs and not result.errors), results[0])


def _remove_common_ending(files: Sequence[FileInfo]) -> dict[FileInfo, str]:
    """Return the stem of each file without the words that end all of them, such as `leftImg8bit`."""
    reversed_words = {file: split_words(get_stem(file))[::-1] for file in files}
    distinct_counts = (len(set(words)) for words in zip(*reversed_words.values(), strict=False))
    common_count = sum(takewhile(lambda count: count == 1, distinct_counts))
    return {file: " ".join(reversed(words[common_count:])) for file, words in reversed_words.items()}


def _find_role_words(files: Sequence[FileInfo], others: Sequence[FileInfo]) -> set[str]:
    """Return the words that no path of `others` has, and that a directory or several stems of `files` have."""
    stem_counts = Counter(word for file in files for word in set(_get_letter_words(get_stem(file))))
    words = {word for word, count in stem_counts.items() if count >= min(2, len(files))}
    words |= {word for file in files for word in _get_letter_words(get_directory(file))}
    other_words = {word for file in others for word in split_words(file.name.removesuffix(file.suffix))}
    return words - other_words - VAL_WORDS - {"train"}


def _keep_preferred(files: KeyedFiles, word_scores: dict[str, int]) -> KeyedFiles:
    """Of the files that share a key, keep those whose path has the highest score."""
    preferred: KeyedFiles = {}
    for key, group in group_by_key(files).items():
        scores = [sum(word_scores.get(word, 0) for word in split_name(file.name)) for file in group]
        max_score = max(scores)
        preferred |= {file: key for file, score in zip(group, scores, strict=True) if score == max_score}
    return preferred


def pair_by_location(images: Sequence[FileInfo], labels: Sequence[FileInfo]) -> Pairing:
    """Pair each georeferenced image with the georeferenced label rasters that overlap it."""
    rasters = [file for file in labels if file.suffix in RASTER_SUFFIXES]
    if len({(get_directory(file), *_get_letter_words(get_stem(file))[-1:]) for file in rasters}) > 1:
        rasters = list(_keep_preferred(dict.fromkeys(rasters, ((), ())), LABEL_WORD_SCORES))
    label_footprints = np.array(list(thread_map(_read_footprint, rasters)), object)
    pairing = Pairing()
    if shapely.is_missing(label_footprints).all():
        return pairing
    tree = shapely.STRtree(label_footprints)
    for image, footprint in zip(images, thread_map(_read_footprint, images), strict=True):
        indices = sorted(tree.query(footprint))
        if not indices:
            continue
        first, *others = (rasters[index] for index in indices)
        overlaps = shapely.intersection(label_footprints[indices], footprint)
        if shapely.area(overlaps).sum() > MAX_OVERLAP_RATIO * shapely.union_all(overlaps).area:
            names = format_truncated_list([file.name for file in (first, *others)])
            pairing.errors.append(f"{names} all cover {image.name}; select one with data.images and data.labels")
        pairing.pairs.append(Pair(image, first, extra_labels=tuple(others), is_area_label=True))
    return pairing


def _read_footprint(file: FileInfo) -> shapely.Polygon | None:
    """Return a raster's bounding box in longitude and latitude, or None if it has none."""
    try:
        with open_raster(file.path) as raster:
            grid = RasterGrid.from_raster(raster)
        if not grid:
            return None
        fractions = np.array([FOOTPRINT_INSET_FRACTION, 1 - FOOTPRINT_INSET_FRACTION])
        x, y = grid.transform @ np.array(np.meshgrid(fractions * grid.width, fractions * grid.height))
        return shapely.box(*transform_bounds(grid.crs, "EPSG:4326", x.min(), y.min(), x.max(), y.max()))
    except (DataError, *GDAL_ERRORS):
        return None


def pair_annotations(images: Collection[FileInfo], json_files: Sequence[FileInfo]) -> Pairing:
    """Pair `images` with the labelme or COCO annotations that name them."""
    images_by_stem = defaultdict(list)
    for image in images:
        images_by_stem[get_stem(image)].append(image)
    pairing = Pairing()
    pairs: dict[FileInfo, Pair] = {}
    missing_names = []
    for file in json_files:
        try:
            annotations = read_annotations(file)
        except DataError as error:
            pairing.errors.append(str(error))
            continue
        # A COCO file is named after its split, and a labelme file after its image.
        is_named_after_image = any(file.name.endswith(annotation.image_names[0]) for annotation in annotations)
        split_names = set() if is_named_after_image else set(split_words(get_stem(file)))
        if split_names & TEST_WORDS:
            pairing.notes.append(f"skipped test data: {file.name}")
            continue
        for annotation in annotations:
            candidates = _find_annotated_images(annotation, images_by_stem)
            if not candidates:
                missing_names.append(annotation.image_names[-1])
            elif len(candidates) > 1:
                names = format_truncated_list([image.name for image in candidates])
                pairing.errors.append(f"{file.name} could annotate any of {names}; keep one")
            elif candidates[0] in pairs:
                other = pairs[candidates[0]].label
                pairing.errors.append(f"{candidates[0].name} is annotated in {other.name} and in {file.name}; keep one")
            else:
                pairs[candidates[0]] = Pair(candidates[0], file, bool(split_names & VAL_WORDS), annotation=annotation)
    pairing.pairs = list(pairs.values())
    if missing_names:
        messages = pairing.notes if pairs else pairing.errors
        messages.append(
            f"the images of {len(missing_names)} annotations are missing: {format_truncated_list(missing_names)}"
        )
    return pairing


def _find_annotated_images(annotation: Annotation, images_by_stem: dict[str, list[FileInfo]]) -> list[FileInfo]:
    """Return the images that match the annotation's path best: by stem, then by path, then by directory words."""
    file = annotation.file
    for name in annotation.image_names:
        path = normalize_text(str(name).replace("\\", "/"))
        candidates = images_by_stem.get(PurePosixPath(path).stem, [])
        if not candidates:
            continue
        adjacent_path = posixpath.normpath(posixpath.join(normalize_text(get_directory(file)), path))
        words = set(split_words(f"{file.name} {posixpath.dirname(path)}"))
        scores = [
            (
                posixpath.dirname(normalize_text(image.name)) == posixpath.dirname(adjacent_path),
                f"/{normalize_text(image.name)}".endswith(f"/{path}"),
                len(words.intersection(split_words(get_directory(image)))),
            )
            for image in candidates
        ]
        max_score = max(scores)
        return [image for image, score in zip(candidates, scores, strict=True) if score == max_score]
    return []
