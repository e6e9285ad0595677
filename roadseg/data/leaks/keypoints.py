"""Local features that survive rotation, reflection, scaling and recoloring, and the registration of two images by them.

The keypoints are extrema of a difference of Gaussians, as in SIFT. Their codes are the signs of circular harmonics,
which are several times faster to compute than SIFT's descriptors, and are equal for an image and its reflection.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from affine import Affine

from roadseg.data.leaks.hamming import CODE_BITS, compute_distances, find_similar_codes, pack_codes

WORKING_SIDE_PX = 128  # the square root of the area of the image in which keypoints are detected
MAX_EXTREMUM_COUNT = 160
# The fraction of a patch's energy that reflection changes. Edges and disks have none, and all look alike.
MIN_ASYMMETRY = 0.04
SIGMAS_PX = 2 ** (np.arange(8) / 3)
KERNEL_RADIUS_SIGMAS = 3
MIN_RESPONSE = 0.4  # in gray levels
MAX_CURVATURE_RATIO = 10  # a more elongated extremum lies on an edge, along which its position is unstable
RING_RADII = np.array([1.3, 2.6, 3.9, 5.2, 6.5])  # in units of the keypoint's sigma
ANGLE_COUNT = 24
HARMONICS = np.arange(1, 9)
IS_HARMONIC_CODED = np.array([4, 6, 7, 7, 8])[:, None] >= HARMONICS  # by ring; 32 complex numbers make 64 bits
MIN_BORDER_RADII = 5.5

MAX_CANDIDATE_DISTANCE = 12
MAX_CORRESPONDENCE_DISTANCE = 15
MIN_BASELINE_PX = 4
MAX_BASELINE_ERROR = 0.3  # relative to the distance between two keypoints
MAX_REPROJECTION_ERROR_PX = 1.5
MIN_INLIER_COUNT = 2
MAX_SCALE_RATIO = 3
RANSAC_ITERATIONS = 200

# `position` is x + iy in working pixels. The length of `axis` is the sigma, and its angle is the orientation.
KEYPOINT_DTYPE = np.dtype([("code", "<u8"), ("position", "<c8"), ("axis", "<c8"), ("is_reflected", "?")])


@dataclass(frozen=True)
class Registration:
    """The similarity transform between two images.

    Attributes:
        transform: From the working pixels of the second image to those of the first.
        inlier_count: The number of keypoint pairs that agree with it.
        center: The centroid of those keypoints in the second image, where the transform is most precise.
    """

    transform: Affine
    inlier_count: int
    center: tuple[float, float]


def detect_keypoints(image: np.ndarray) -> np.ndarray:
    """Return the strongest keypoints of a float32 gray `image` of about `WORKING_SIDE_PX` squared pixels."""
    levels = np.empty((len(SIGMAS_PX), *image.shape), np.float32)
    for level, increment in zip(levels, np.sqrt(np.diff(SIGMAS_PX**2, prepend=0)), strict=True):
        kernel_side = 2 * round(KERNEL_RADIUS_SIGMAS * increment) + 1
        image = cv2.GaussianBlur(image, (kernel_side, kernel_side), increment, dst=level)
    level_indices, positions, sigmas = _find_extrema(levels[1:] - levels[:-1])
    keypoints = np.zeros(len(positions), KEYPOINT_DTYPE)
    if not len(positions):
        return keypoints

    _, height, width = levels.shape
    ring_offsets = RING_RADII[:, None] * np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT)
    samples = positions[:, None] + sigmas[:, None] * ring_offsets.ravel()
    columns = samples.real.clip(0, width - 1)
    level_offsets = height * (level_indices[:, None] - 1)  # of the next less blurred level, in the stacked levels
    rows = samples.imag.clip(0, height - 1) + level_offsets
    patches = cv2.remap(
        levels.reshape(-1, width), columns.astype(np.float32), rows.astype(np.float32), cv2.INTER_LINEAR
    )
    spectra = np.fft.rfft(patches.reshape(-1, len(RING_RADII), ANGLE_COUNT))[..., HARMONICS]

    # The first harmonic fixes the rotation, and then the second fixes the reflection.
    orientations = -np.angle(spectra[..., 0].sum(axis=1))
    spectra *= np.exp(1j * orientations[:, None, None] * HARMONICS)
    is_reflected = spectra[..., 1].sum(axis=1).imag < 0
    spectra[is_reflected] = spectra[is_reflected].conj()
    coefficients = spectra[:, IS_HARMONIC_CODED]
    keypoints["code"] = pack_codes(np.hstack([coefficients.real, coefficients.imag]) > 0)
    keypoints["position"] = positions + (0.5 + 0.5j)  # from pixel centers to the image's corner
    keypoints["axis"] = sigmas * np.exp(1j * orientations)
    keypoints["is_reflected"] = is_reflected
    energies = np.abs(coefficients) ** 2
    is_asymmetric = (coefficients.imag**2).sum(axis=1) > MIN_ASYMMETRY * energies.sum(axis=1)
    return keypoints[is_asymmetric]


def _find_extrema(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the level index, subpixel position and sigma of the strongest extrema in a stack of shape (L, H, W)."""
    _, height, width = differences.shape
    responses = np.abs(differences)
    maxima = cv2.dilate(responses.reshape(-1, width), np.ones((3, 3), np.uint8)).reshape(responses.shape)
    maxima = np.maximum(np.maximum(maxima[:-2], maxima[2:]), np.maximum(maxima[1:-1], MIN_RESPONSE))
    indices = np.flatnonzero(responses[1:-1] >= maxima) + height * width
    level_indices, rows, columns = np.unravel_index(indices, responses.shape)
    border_distances = np.min([rows, columns, height - 1 - rows, width - 1 - columns], axis=0)
    indices = indices[border_distances >= MIN_BORDER_RADII * SIGMAS_PX[level_indices]]

    values = responses.ravel()
    strides = np.array([[height * width], [width], [1]])
    before, after = values[indices - strides], values[indices + strides]
    curvatures = before + after - 2 * values[indices]
    _, row_curvatures, column_curvatures = curvatures
    rising = values[indices + width + 1] + values[indices - width - 1]
    falling = values[indices + width - 1] + values[indices - width + 1]
    determinants = row_curvatures * column_curvatures - ((rising - falling) / 4) ** 2
    max_trace_ratio = (MAX_CURVATURE_RATIO + 1) ** 2 / MAX_CURVATURE_RATIO
    is_blob = (row_curvatures + column_curvatures) ** 2 < max_trace_ratio * determinants
    blobs = np.flatnonzero(is_blob & (curvatures < 0).all(axis=0))
    strongest = blobs[np.argsort(-values[indices[blobs]], kind="stable")[:MAX_EXTREMUM_COUNT]]

    grid_coordinates = np.array(np.unravel_index(indices[strongest], responses.shape))
    levels, rows, columns = grid_coordinates + (before - after)[:, strongest] / (2 * curvatures[:, strongest])
    return grid_coordinates[0], columns + 1j * rows, SIGMAS_PX[0] * (SIGMAS_PX[1] / SIGMAS_PX[0]) ** levels


def find_candidate_pairs(keypoint_sets: Sequence[np.ndarray]) -> list[tuple[int, int, bool]]:
    """Find the images that have two pairs of similar keypoints in a consistent arrangement.

    Args:
        keypoint_sets: The keypoints of each image.

    Returns:
        Two image indices in ascending order, and whether the images are mirrored. The best-supported pairs come first.
    """
    keypoints = np.concatenate(keypoint_sets)
    owners = np.repeat(np.arange(len(keypoint_sets)), list(map(len, keypoint_sets)))
    pairs = find_similar_codes(keypoints["code"].copy(), owners, MAX_CANDIDATE_DISTANCE)
    is_mirrored = np.not_equal(*keypoints["is_reflected"][pairs.T])
    shape = len(keypoint_sets), len(keypoint_sets), 2
    candidate_ids = np.ravel_multi_index((*owners[pairs.T], is_mirrored), shape)
    order = np.argsort(candidate_ids, kind="stable")
    candidate_ids, is_mirrored = candidate_ids[order], is_mirrored[order]
    first, second = keypoints[pairs[order].T]

    second_positions = np.where(is_mirrored, second["position"].conj(), second["position"])
    similarities = first["axis"] / np.where(is_mirrored, second["axis"].conj(), second["axis"])
    baselines = np.diff(first["position"])
    errors = np.abs(baselines - similarities[1:] * np.diff(second_positions))
    is_consistent = (np.abs(baselines) > MIN_BASELINE_PX) & (errors < MAX_BASELINE_ERROR * np.abs(baselines))
    ids, votes = np.unique(candidate_ids[1:][is_consistent & (np.diff(candidate_ids) == 0)], return_counts=True)
    candidates = np.column_stack(np.unravel_index(ids[np.argsort(-votes, kind="stable")], shape))
    return [(low, high, bool(mirrored)) for low, high, mirrored in candidates.tolist()]


def register_keypoints(first: np.ndarray, second: np.ndarray, is_mirrored: bool) -> Registration | None:
    """Estimate the similarity transform between two images.

    Args:
        first: The keypoints of one image.
        second: The keypoints of the other.
        is_mirrored: Whether the transform includes a reflection.

    Returns:
        The registration, or None if too few keypoints agree.
    """
    distances = compute_distances(first["code"][:, None], second["code"])
    has_parity = (first["is_reflected"][:, None] != second["is_reflected"]) == is_mirrored
    distances[~has_parity] = CODE_BITS
    nearest = distances.argmin(axis=1)
    is_mutual = distances.argmin(axis=0)[nearest] == np.arange(len(first))
    first_indices = np.flatnonzero(is_mutual & (distances.min(axis=1) <= MAX_CORRESPONDENCE_DISTANCE))
    second_indices = nearest[first_indices]
    if len(first_indices) < MIN_INLIER_COUNT:
        return None
    targets = first["position"][first_indices]
    sources = second["position"][second_indices]
    if is_mirrored:
        sources = sources.conj()
    matrix, is_inlier = cv2.estimateAffinePartial2D(
        sources.view(np.float32).reshape(-1, 2),
        targets.view(np.float32).reshape(-1, 2),
        ransacReprojThreshold=MAX_REPROJECTION_ERROR_PX,
        maxIters=RANSAC_ITERATIONS,
    )
    if matrix is None or is_inlier.sum() < MIN_INLIER_COUNT:
        return None
    transform = Affine(*matrix.ravel()) @ Affine.scale(1, -1 if is_mirrored else 1)
    if not MAX_SCALE_RATIO**-2 < abs(transform.determinant) < MAX_SCALE_RATIO**2:
        return None
    inliers = second["position"][second_indices[is_inlier.ravel() > 0]]
    return Registration(transform, len(inliers), (float(inliers.real.mean()), float(inliers.imag.mean())))
