"""Dividing a data set into training and validation regions, so that no location is on both sides."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby

import numpy as np
import shapely
from rasterio.windows import Window, union

from roadseg.data import FOLD_COUNT
from roadseg.data.index import Region, SampleRecord
from roadseg.data.leaks.layout import Layout, OverlapGraph
from roadseg.data.patches import PATCH_PX
from roadseg.errors import DataError
from roadseg.geo.rasters import subdivide_window

# `Split.method` is stored as the MLflow tag roadseg.split, by which `compare` groups runs. Never reword these.
METHOD_NO_VALIDATION = "no validation"
METHOD_VAL_DIRECTORY = "the set's own validation folder"
METHOD_FOLDS = f"{FOLD_COUNT} folds"
METHOD_FRACTION = "{percent:.3g}% held out"
METHOD_BY_AREA = "{scheme}, by area"
METHOD_BY_IMAGE = "{scheme}, by image, seed {seed}"
METHOD_UNSEEN_ONLY = "{method}, unseen by the starting model"

MAX_DEFAULT_VAL_PIXELS = 256 * 10**6  # more would slow a short run without making its scores more precise
MIN_WHOLE_IMAGE_COUNT = 2 * FOLD_COUNT  # a split by area cuts fewer images into strips
MIN_STRIPPED_SIDE_PX = FOLD_COUNT * PATCH_PX
MIN_PART_COUNT = 2  # one to train on, and one to validate on
STRIP_COUNT = 4 * FOLD_COUNT


@dataclass(frozen=True)
class Split:
    """The training and validation regions.

    Attributes:
        train: The regions to train on.
        val: The regions to validate on.
        method: How they were chosen. It is equal for runs whose scores are comparable.
        dropped_count: The number of regions that are on neither side, because they overlap a validation region.
    """

    train: list[Region]
    val: list[Region]
    method: str
    dropped_count: int = 0

    def __str__(self) -> str:
        text = f"{len(self.train)} to train on and {len(self.val)} to validate on ({self.method})"
        if self.dropped_count:
            text += f"; {self.dropped_count} dropped, because they repeat or overlap validation images"
        return text


def split_dataset(
    records: list[SampleRecord],
    val_fraction: float | None,
    fold: int | None,
    seed: int,
    layout: Layout | None = None,
    training_only: Collection[SampleRecord | Region] = (),
) -> Split:
    """Split images into training and validation regions.

    Args:
        records: The images, in sorted order.
        val_fraction: The fraction to validate on. None means the data set's validation directory, or else one fifth.
        fold: The fold to validate on, if any.
        seed: The seed of the random order.
        layout: The images' relative positions. By default, only georeferencing and identical pixels relate images.
        training_only: Images or parts of images that must not be validated on, nor must anything that overlaps them.

    Returns:
        The split.

    Raises:
        DataError: One of the two sides would be empty.
    """
    regions = [record.labeled_region for record in records]
    if val_fraction == 0:
        return Split(regions, [], METHOD_NO_VALIDATION)
    layout = layout or Layout(records)
    excluded = [each if isinstance(each, Region) else each.whole_region for each in training_only]
    is_in_val_directory = np.array([record.pair.in_val_directory for record in records])
    if val_fraction is None and fold is None and is_in_val_directory.any() and not is_in_val_directory.all():
        is_val = is_in_val_directory & _find_eligible(regions, excluded, layout)
        split = _create_split(regions, is_val, layout.build_overlap_graph(regions), METHOD_VAL_DIRECTORY)
    else:
        pixel_count = sum(region.pixel_count for region in regions)
        fraction = val_fraction or min(1 / FOLD_COUNT, MAX_DEFAULT_VAL_PIXELS / pixel_count)
        split = _split_by_fraction(regions, fraction, fold, seed, layout, excluded)
    if excluded:  # the scores may not be comparable with those of a run from scratch
        return replace(split, method=METHOD_UNSEEN_ONLY.format(method=split.method))
    return split


def _split_by_fraction(
    regions: list[Region], fraction: float, fold: int | None, seed: int, layout: Layout, excluded: list[Region]
) -> Split:
    scheme = METHOD_FRACTION.format(percent=100 * fraction) if fold is None else METHOD_FOLDS
    graph = layout.build_overlap_graph(regions)
    groups = graph.find_groups()
    largest_group = max(groups, key=len)
    distinct_count = len({regions[index].record.content for index in largest_group})
    is_dominant = distinct_count >= FOLD_COUNT and len(largest_group) > len(regions) / 2
    if len(groups) == 1 or is_dominant:
        return _split_by_area(regions, fraction, fold, layout, excluded, METHOD_BY_AREA.format(scheme=scheme))
    if fold is not None and len(groups) < FOLD_COUNT:
        raise DataError(
            f"data.fold needs {FOLD_COUNT} unrelated images, and there are {len(groups)}; use data.val_fraction"
        )

    groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    is_region_eligible = _find_eligible(regions, excluded, layout)
    is_eligible = np.array([is_region_eligible[group].all() for group in groups])
    if not is_eligible.any() and is_region_eligible.any():
        return _split_by_area(regions, fraction, fold, layout, excluded, METHOD_BY_AREA.format(scheme=scheme))
    is_val = np.zeros(len(regions), bool)
    for index in _select_items(np.array([len(group) for group in groups]), is_eligible, fraction, fold):
        is_val[groups[index]] = True
    return _create_split(regions, is_val, graph, METHOD_BY_IMAGE.format(scheme=scheme, seed=seed))


def _find_eligible(regions: list[Region], excluded: list[Region], layout: Layout) -> np.ndarray:
    """Return which `regions` overlap none of the `excluded` ones."""
    if not excluded:
        return np.ones(len(regions), bool)
    is_excluded = np.arange(len(regions) + len(excluded)) >= len(regions)
    return ~layout.build_overlap_graph(regions + excluded).expand_selection(is_excluded)[: len(regions)]


def _select_items(weights: np.ndarray, is_eligible: np.ndarray, fraction: float, fold: int | None) -> np.ndarray:
    """Return the indices of consecutive eligible items that hold `fraction` of the weight, or are in `fold`.

    If all items are eligible, neither the selection nor the rest is empty.
    """
    item_count = len(weights)
    order = np.argsort(~is_eligible, kind="stable") if fold is None else np.arange(item_count)
    midpoints = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    if fold is None:
        selected = order[: np.clip(np.searchsorted(midpoints, fraction), 1, item_count - 1)]
    else:
        boundaries = [0]
        for next_fold in range(1, FOLD_COUNT):
            boundary = np.searchsorted(midpoints, next_fold / FOLD_COUNT)
            boundaries.append(int(np.clip(boundary, boundaries[-1] + 1, item_count - FOLD_COUNT + next_fold)))
        boundaries.append(item_count)
        selected = order[boundaries[fold] : boundaries[fold + 1]]
    return np.asarray(selected[is_eligible[selected]])


def _split_by_area(
    regions: list[Region], fraction: float, fold: int | None, layout: Layout, excluded: list[Region], method: str
) -> Split:
    """Split one scene, or images that overlap in a chain, by validating on a band across the longer side."""
    regions = list({region.record.content: region for region in regions}.values())  # one of each duplicate
    if len(regions) < MIN_WHOLE_IMAGE_COUNT:
        strips = [strip for region in regions for strip in _cut_into_strips(region) if strip.labeled_pixel_count]
        if len(strips) < (MIN_PART_COUNT if fold is None else FOLD_COUNT):
            raise DataError(
                f"{regions[0].name} has too few labeled pixels to validate on a part of them, which needs a length of "
                f"{MIN_STRIPPED_SIDE_PX} pixels; add unrelated images, or set data.val_fraction=0"
            )
        regions = strips
    frames, footprints = layout.compute_footprints(regions)
    centroids = shapely.get_coordinates(shapely.centroid(footprints))
    frame_ids, frame_sizes = np.unique(frames, return_counts=True)
    longer_axis = np.ptp(centroids[frames == frame_ids[frame_sizes.argmax()]], axis=0).argmax()
    order = np.lexsort((centroids[:, longer_axis], frames))

    weights = np.array([region.labeled_pixel_count for region in regions])
    is_eligible = _find_eligible(regions, excluded, layout)
    is_val = np.zeros(len(regions), bool)
    is_val[order[_select_items(weights[order], is_eligible[order], fraction, fold)]] = True
    split = _create_split(regions, is_val, layout.build_overlap_graph(regions), method)
    return replace(split, train=_merge_strips(split.train), val=_merge_strips(split.val))


def _cut_into_strips(region: Region) -> list[Region]:
    width, height = region.window.width, region.window.height
    if max(width, height) < MIN_STRIPPED_SIDE_PX:
        return [region]
    step_px = PATCH_PX * max(1, round(max(width, height) / STRIP_COUNT / PATCH_PX))
    strip_size = (step_px, height) if width >= height else (width, step_px)
    return [Region(region.record, window) for window in subdivide_window(region.window, *strip_size)]


def _merge_strips(strips: Sequence[Region]) -> list[Region]:
    regions = []
    for record, record_strips in groupby(strips, lambda strip: strip.record):
        windows: list[Window] = []
        for strip in record_strips:
            if windows and _is_adjacent(windows[-1], strip.window):
                windows[-1] = Window(*map(int, union(windows[-1], strip.window).flatten()))
            else:
                windows.append(strip.window)
        regions += [Region(record, window) for window in windows]
    return regions


def _is_adjacent(previous: Window, window: Window) -> bool:
    is_to_the_right = previous.col_off + previous.width == window.col_off
    return bool(is_to_the_right or previous.row_off + previous.height == window.row_off)


def _create_split(regions: list[Region], is_val: np.ndarray, graph: OverlapGraph, method: str) -> Split:
    """Train on every region that overlaps no validation region."""
    if not is_val.any():
        raise DataError(
            "the starting model was trained on every image that could be validated on, or on a related one; "
            "add new images, or set data.val_fraction=0"
        )
    is_train = ~graph.expand_selection(is_val)
    if not is_train.any():
        raise DataError(
            "every image repeats or overlaps a validation image; add unrelated images, or set data.val_fraction=0"
        )
    dropped_count = int(np.count_nonzero(~is_train & ~is_val))
    return Split(list(compress(regions, is_train)), list(compress(regions, is_val)), method, dropped_count)
