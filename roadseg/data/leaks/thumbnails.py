"""Comparing whole thumbnails, to confirm a registration and to find one location on two dates."""

from collections.abc import Sequence

import cv2
import numpy as np
from affine import Affine

from roadseg.data.leaks.descriptors import THUMBNAIL_PX, ImageDescriptor
from roadseg.data.leaks.hamming import find_similar_codes, pack_codes

MAX_HASH_DISTANCE = 10
HASH_FREQUENCIES = np.arange(1, 9)
DCT_BASIS = np.cos(np.pi * HASH_FREQUENCIES[:, None] * (np.arange(THUMBNAIL_PX) + 0.5) / THUMBNAIL_PX).astype(
    np.float32
)
# The eight flips and quarter turns of a thumbnail.
SYMMETRIES = [
    Affine.translation(THUMBNAIL_PX / 2, THUMBNAIL_PX / 2)
    @ Affine.scale(x_sign, y_sign)
    @ transposition
    @ Affine.translation(-THUMBNAIL_PX / 2, -THUMBNAIL_PX / 2)
    for transposition in (Affine.identity(), Affine.permutation())
    for x_sign in (1, -1)
    for y_sign in (1, -1)
]

MIN_CORRELATION = 0.3
MIN_CORRELATION_EVIDENCE = 16  # the correlation times the square root of the number of compared pixels
STRICT_CORRELATION_EVIDENCE = 26
MIN_MASK_CORRELATION = 0.7
MIN_INTRICATE_MASK_CORRELATION = 0.95
MIN_IDENTICAL_MASK_CORRELATION = 0.9995
MIN_DISTINCT_ROW_COUNT = 12  # axis-aligned roads have fewer distinct rows and columns
MIN_OFF_ROAD_CORRELATION = 0.25
MIN_OFF_ROAD_EVIDENCE = 11
ROAD_MARGIN_KERNEL = np.ones((5, 5), np.uint8)
MIN_INTRICATE_CORNER_COUNT = 20
CORNER_TOLERANCE_PX = 1.0


def find_similar_thumbnails(thumbnails: Sequence[np.ndarray]) -> list[tuple[int, int, Affine]]:
    """Find thumbnails with similar low frequencies, allowing flips and quarter turns.

    Returns:
        Two indices in ascending order, and the transform from the pixels of the second to those of the first. The most
        similar pairs come first.
    """
    if not thumbnails:
        return []
    spectra = np.array([DCT_BASIS @ thumbnail @ DCT_BASIS.T for thumbnail in thumbnails])
    variants = []
    for symmetry in SYMMETRIES:
        x_signs = (symmetry.a + symmetry.b) ** HASH_FREQUENCIES
        y_signs = (symmetry.d + symmetry.e) ** HASH_FREQUENCIES
        variant = (spectra.mT if symmetry.b else spectra) * np.outer(y_signs, x_signs)
        variants.append(pack_codes(variant.reshape(len(spectra), -1) > 0))
    codes = np.column_stack(variants).ravel()
    pairs = find_similar_codes(codes, np.arange(len(codes)) // len(SYMMETRIES), MAX_HASH_DISTANCE)
    owners, symmetry_indices = np.divmod(pairs, len(SYMMETRIES))
    relative_symmetries = np.array(
        [[SYMMETRIES.index(~first @ second) for second in SYMMETRIES] for first in SYMMETRIES]
    )
    candidates = np.column_stack([owners, relative_symmetries[*symmetry_indices.T]])
    candidate_ids = np.ravel_multi_index(candidates.T, (len(spectra), len(spectra), len(SYMMETRIES)))
    _, first_occurrences = np.unique(candidate_ids, return_index=True)
    candidates = candidates[np.sort(first_occurrences)]
    return [(first, second, SYMMETRIES[symmetry_index]) for first, second, symmetry_index in candidates.tolist()]


def do_images_match(
    first: ImageDescriptor, second: ImageDescriptor, transform: Affine, is_strict: bool = False
) -> bool:
    """Return whether two textures agree where they overlap.

    Args:
        first: One image.
        second: The other.
        transform: Maps the second thumbnail onto the first.
        is_strict: Whether to require more evidence, because `transform` may only align one road with another.
    """
    min_evidence = STRICT_CORRELATION_EVIDENCE if is_strict else MIN_CORRELATION_EVIDENCE
    correlation, pixel_count = _correlate(first.texture, _warp(second.texture, transform))
    return correlation >= MIN_CORRELATION and correlation * pixel_count**0.5 >= min_evidence


def do_labels_match(first: ImageDescriptor, second: ImageDescriptor, transform: Affine) -> bool:
    """Return whether two labels show one location. `transform` maps the second thumbnail onto the first.

    Unrelated locations share a straight road or a street grid by chance. Similar masks therefore also need similar
    imagery away from the roads, unless they are identical, or nearly so and intricate.
    """
    second_mask = _warp(second.mask, transform)
    mask_correlation, _ = _correlate(first.mask, second_mask)
    if mask_correlation < MIN_MASK_CORRELATION:
        return False
    if mask_correlation >= MIN_IDENTICAL_MASK_CORRELATION and is_mask_distinctive(first.mask):
        return True
    if mask_correlation >= MIN_INTRICATE_MASK_CORRELATION and _count_corners(first.mask) >= MIN_INTRICATE_CORNER_COUNT:
        return is_mask_distinctive(first.mask)
    is_near_road = cv2.dilate(first.mask, ROAD_MARGIN_KERNEL) > 0
    correlation, pixel_count = _correlate(
        np.where(is_near_road, np.nan, first.texture), _warp(second.texture, transform)
    )
    return correlation >= MIN_OFF_ROAD_CORRELATION and correlation * pixel_count**0.5 >= MIN_OFF_ROAD_EVIDENCE


def is_mask_distinctive(mask: np.ndarray) -> bool:
    """Return whether a mask thumbnail has more than axis-aligned straight roads, which recur exactly by chance."""
    return any(len({row.tobytes() for row in rows}) >= MIN_DISTINCT_ROW_COUNT for rows in (mask, mask.T))


def _count_corners(mask: np.ndarray) -> int:
    contours, _ = cv2.findContours((mask > mask.max() / 2).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    corner_count = 0
    for contour in contours:
        corners = cv2.approxPolyDP(contour, CORNER_TOLERANCE_PX, closed=True).reshape(-1, 2)
        corner_count += int(((corners > 0) & (corners < THUMBNAIL_PX - 1)).all(axis=1).sum())
    return corner_count


def _warp(image: np.ndarray, transform: Affine) -> np.ndarray:
    matrix = np.array([[transform.a, transform.b, transform.c], [transform.d, transform.e, transform.f]], float)
    matrix[:, 2] += (matrix[:, 0] + matrix[:, 1] - 1) / 2  # OpenCV's coordinates refer to pixel centers
    return cv2.warpAffine(image.astype(np.float32), matrix, (THUMBNAIL_PX, THUMBNAIL_PX), borderValue=(np.nan,))


def _correlate(first: np.ndarray, second: np.ndarray) -> tuple[float, int]:
    """Return the correlation over the pixels that are NaN in neither image, and their number."""
    first = first.astype(np.float32)
    is_shared = ~np.isnan(first + second)
    pixel_count = int(np.count_nonzero(is_shared))
    if not pixel_count:
        return 0, 0
    x, y = first[is_shared], second[is_shared]
    x -= x.sum() / pixel_count
    y -= y.sum() / pixel_count
    norm = (float(x @ x) * float(y @ y)) ** 0.5
    return (float(x @ y) / norm if norm else 0), pixel_count
