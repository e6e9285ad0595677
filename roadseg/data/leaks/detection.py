"""The leak check, which finds the images of a data set that show the same location.

Hashing proposes a number of candidate pairs that is linear in the number of images, and their pixels confirm each one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import atan2, degrees, sqrt
from typing import Any

import numpy as np
from affine import Affine
from scipy.cluster.hierarchy import DisjointSet

from roadseg.data.index import MAX_REGION_SIDE_PX, DatasetIndex, SampleRecord
from roadseg.data.leaks import polar
from roadseg.data.leaks.anchors import find_shifted_copies
from roadseg.data.leaks.descriptors import ImageDescriptor, describe_images
from roadseg.data.leaks.hamming import find_similar_codes
from roadseg.data.leaks.keypoints import find_candidate_pairs, register_keypoints
from roadseg.data.leaks.layout import ImageMatch, Layout
from roadseg.data.leaks.seams import find_row_overlaps
from roadseg.data.leaks.thumbnails import do_images_match, do_labels_match, find_similar_thumbnails
from roadseg.errors import format_truncated_list

SUFFICIENT_MATCH_COUNT = 4  # for each image; the layout derives the remaining overlaps from these
MIN_FAILURE_LIMIT = 3  # an image whose best candidates fail this often gets no more, which keeps the cost linear
FAILURE_BUDGET = 1500  # smaller data sets divide this many failures among their images
MIN_RELIABLE_INLIER_COUNT = 5
MAX_ROTATION_DISTANCE = 14
MAX_SNAP_ANGLE_DEGREES = 2
MAX_SNAP_SCALE_ERROR = 0.03
MAX_DATE_COUNT = 12  # more images with one geotransform or mask have a default value, and not a location
MAX_LISTED_COUNT = 3

IndexMatch = tuple[int, int, Affine]  # two indices, and the transform from the second image's pixels to the first's


def build_layout(index: DatasetIndex) -> Layout:
    """Position the images of `index` relative to each other, by their georeferencing, imagery and labels."""
    originals: dict[str, SampleRecord] = {}
    matches = []
    for record in index.records:
        original = originals.setdefault(record.content, record)
        if original is not record:
            matches.append(ImageMatch(original, record, Affine.identity()))
    are_georeferenced_scenes = all(
        record.grid and record.window.width * record.window.height > MAX_REGION_SIDE_PX**2 for record in index.records
    )
    if len(originals) < 2 or are_georeferenced_scenes:
        return Layout(index.records, matches)

    descriptors = describe_images(index, list(originals.values()))
    records = list(descriptors)
    matcher = _Matcher(list(descriptors.values()))
    if descriptors:
        matcher.match_all()
    for first, second, transform in matcher.matches:
        matches.append(ImageMatch(records[first], records[second], transform))
    return Layout(index.records, matches, _select_world_transforms(descriptors))


def describe_groups(records: Sequence[SampleRecord], layout: Layout) -> str:
    """Summarize the groups of related `records` for the user, naming the members of the largest ones."""
    groups = layout.build_overlap_graph([record.whole_region for record in records]).find_groups()
    groups = sorted((group for group in groups if len(group) > 1), key=len, reverse=True)
    if not groups:
        return "no image repeats or overlaps another"
    examples = [
        format_truncated_list([records[index].name for index in group], MAX_LISTED_COUNT)
        for group in groups[:MAX_LISTED_COUNT]
    ]
    group_count = f"{len(groups)} groups" if len(groups) > 1 else "1 group"
    return f"{sum(map(len, groups))} images repeat or overlap others, in {group_count}, such as {'; '.join(examples)}"


def _select_world_transforms(descriptors: dict[SampleRecord, ImageDescriptor]) -> dict[SampleRecord, Affine]:
    """Return the geotransforms that lack a CRS, except for the defaults that some programs write into every file."""
    counts = Counter(descriptor.world_transform for descriptor in descriptors.values())
    transforms = {}
    for record, descriptor in descriptors.items():
        transform = descriptor.world_transform
        if record.grid or transform.is_identity or transform.is_degenerate:
            continue
        is_at_origin = (
            abs(transform.c) <= abs(transform.a) and abs(transform.f) <= abs(transform.e) * record.window.height
        )
        if counts[transform] <= (1 if is_at_origin else MAX_DATE_COUNT):
            transforms[record] = transform
    return transforms


class _Matcher:
    """Runs each kind of comparison, and skips the pairs that earlier matches already relate."""

    def __init__(self, descriptors: list[ImageDescriptor]) -> None:
        self._descriptors = descriptors
        self._groups = DisjointSet(range(len(descriptors)))
        self._neighbors: list[set[int]] = [set() for _ in descriptors]
        self.matches: list[IndexMatch] = []

    def match_all(self) -> None:
        """Fill `matches`, starting with the comparisons that give the most precise transforms."""
        descriptors = self._descriptors
        for first, second, column, row in find_shifted_copies([each.anchors for each in descriptors]):
            self._add_shift(first, second, column, row)
        for upper, lower, row in find_row_overlaps([each.row_codes for each in descriptors]):
            self._add_shift(upper, lower, 0, row)
        for left, right, column in find_row_overlaps([each.column_codes for each in descriptors]):
            self._add_shift(left, right, column, 0)

        self._verify_candidates(find_similar_thumbnails([each.thumbnail for each in descriptors]), _verify_thumbnails)
        codes = np.array([polar.compute_invariant_code(polar.compute_spectrum(each.texture)) for each in descriptors])
        self._verify_candidates(
            find_similar_codes(codes, np.arange(len(codes)), MAX_ROTATION_DISTANCE).tolist(), _verify_rotation
        )
        self._verify_candidates(find_candidate_pairs([each.keypoints for each in descriptors]), _verify_keypoints)

        mask_counts = Counter(hash(each.mask.tobytes()) for each in descriptors)
        labeled = [
            index
            for index, each in enumerate(descriptors)
            if each.mask.any() and mask_counts[hash(each.mask.tobytes())] <= MAX_DATE_COUNT
        ]
        similar_masks = find_similar_thumbnails([descriptors[index].mask for index in labeled])
        candidates = [(labeled[first], labeled[second], symmetry) for first, second, symmetry in similar_masks]
        self._verify_candidates(candidates, _verify_labels)

    def _verify_candidates(self, candidates: Iterable[Sequence[Any]], verify: Callable[..., Affine | None]) -> None:
        """Verify `candidates`, best first. Each is two indices, followed by the further arguments of `verify`."""
        max_failure_count = max(MIN_FAILURE_LIMIT, FAILURE_BUDGET // len(self._descriptors))
        failure_counts: Counter[int] = Counter()
        for first, second, *arguments in candidates:
            is_exhausted = max(failure_counts[first], failure_counts[second]) >= max_failure_count
            if is_exhausted or self._is_redundant(first, second):
                continue
            transform = verify(self._descriptors[first], self._descriptors[second], *arguments)
            if transform is None:
                failure_counts.update((first, second))
            else:
                self._add_match(first, second, transform)

    def _is_redundant(self, first: int, second: int) -> bool:
        match_count = min(len(self._neighbors[first]), len(self._neighbors[second]))
        is_determined = match_count >= SUFFICIENT_MATCH_COUNT and self._groups.connected(first, second)
        return is_determined or second in self._neighbors[first]

    def _add_shift(self, first: int, second: int, column: int, row: int) -> None:
        reduction = self._descriptors[first].reduction
        if not self._is_redundant(first, second):
            self._add_match(first, second, Affine.translation(column * reduction, row * reduction))

    def _add_match(self, first: int, second: int, transform: Affine) -> None:
        self._groups.merge(first, second)
        self._neighbors[first].add(second)
        self._neighbors[second].add(first)
        self.matches.append((first, second, transform))


def _verify_thumbnails(first: ImageDescriptor, second: ImageDescriptor, transform: Affine) -> Affine | None:
    if not do_images_match(first, second, transform):
        return None
    return ~first.to_thumbnail @ transform @ second.to_thumbnail


def _verify_labels(first: ImageDescriptor, second: ImageDescriptor, transform: Affine) -> Affine | None:
    if not do_labels_match(first, second, transform):
        return None
    return ~first.to_thumbnail @ transform @ second.to_thumbnail


def _verify_rotation(first: ImageDescriptor, second: ImageDescriptor) -> Affine | None:
    first_spectrum, second_spectrum = polar.compute_spectrum(first.texture), polar.compute_spectrum(second.texture)
    _, _, rotation = polar.find_best_rotation(first_spectrum, second_spectrum[None])
    return _verify_thumbnails(first, second, rotation)


def _verify_keypoints(first: ImageDescriptor, second: ImageDescriptor, is_mirrored: bool) -> Affine | None:
    registration = register_keypoints(first.keypoints, second.keypoints, is_mirrored)
    if not registration:
        return None
    thumbnail_transform = first.working_to_thumbnail @ registration.transform @ ~second.working_to_thumbnail
    is_strict = registration.inlier_count < MIN_RELIABLE_INLIER_COUNT
    if not do_images_match(first, second, thumbnail_transform, is_strict):
        return None
    transform = ~first.to_working @ registration.transform @ second.to_working
    return _snap_to_grid(transform, ~second.to_working @ registration.center)


def _snap_to_grid(transform: Affine, fixed_point: tuple[float, float]) -> Affine:
    """Round a transform that is nearly a shift, flip or quarter turn, so that errors do not accumulate."""
    angle_error = abs((degrees(atan2(transform.d, transform.a)) + 45) % 90 - 45)
    if angle_error > MAX_SNAP_ANGLE_DEGREES or abs(sqrt(abs(transform.determinant)) - 1) > MAX_SNAP_SCALE_ERROR:
        return transform
    linear = Affine(round(transform.a), round(transform.b), 0, round(transform.d), round(transform.e), 0)
    return Affine.translation(*np.subtract(transform @ fixed_point, linear @ fixed_point)) @ linear
