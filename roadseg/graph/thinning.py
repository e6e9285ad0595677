"""Thinning of a binary array, with the result of `skimage.morphology.skeletonize`.

That function scans the whole array twice for each layer of pixels that it removes, so its time grows with the cube of a
filled region's side. This one visits only the boundary pixels.
"""

import cv2
import numpy as np

# A pixel's neighborhood code has one bit for each of these (row, column) offsets, which is set if that pixel is road.
NEIGHBOR_OFFSETS = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
INTERIOR_CODE = 255
# The codes of the pixels that are removed, in scikit-image's variant of Zhang-Suen thinning. Its two passes alternate.
FIRST_PASS_CODES = (3, 6, 11, 12, 14, 131, 134, 143, 159, 161, 194, 198, 207, 227, 231, 243)
SECOND_PASS_CODES = (24, 26, 56, 62, 63, 96, 104, 108, 126, 176, 192, 224, 248, 249, 252)
BOTH_PASS_CODES = (7, 10, 15, 28, 30, 31, 40, 60, 112, 120, 124, 130, 135, 160, 193, 195, 199, 225, 240, 241)
REMOVAL_TABLES = [np.isin(np.arange(256), codes + BOTH_PASS_CODES) for codes in (FIRST_PASS_CODES, SECOND_PASS_CODES)]


def thin_mask(mask: np.ndarray) -> np.ndarray:
    """Return the skeleton of the 2-D boolean array `mask`, as a boolean array of the same shape."""
    skeleton = np.ascontiguousarray(np.pad(mask, 1), bool)
    is_road = skeleton.reshape(-1)
    codes = _compute_neighborhood_codes(skeleton).reshape(-1)
    offsets = (np.array(NEIGHBOR_OFFSETS) @ [skeleton.shape[1], 1]).tolist()
    boundary = np.flatnonzero(is_road & (codes != INTERIOR_CODE))
    pass_index = idle_pass_count = 0
    while idle_pass_count < len(REMOVAL_TABLES):
        is_removed = REMOVAL_TABLES[pass_index % len(REMOVAL_TABLES)].take(codes.take(boundary))
        removed = boundary[is_removed]
        is_road[removed] = False
        exposed_parts = []
        for bit, offset in enumerate(offsets):
            neighbors = removed - offset
            neighbor_codes = codes.take(neighbors)
            exposed_parts.append(neighbors[neighbor_codes == INTERIOR_CODE])
            codes[neighbors] = neighbor_codes - (1 << bit)
        exposed = np.concatenate(exposed_parts)
        boundary = np.concatenate([boundary[~is_removed], exposed[is_road.take(exposed)]])
        idle_pass_count = 0 if len(removed) else idle_pass_count + 1
        pass_index += 1
    return skeleton[1:-1, 1:-1]


def _compute_neighborhood_codes(mask: np.ndarray) -> np.ndarray:
    kernel = np.zeros((3, 3), np.float32)
    for bit, (row, column) in enumerate(NEIGHBOR_OFFSETS):
        kernel[row + 1, column + 1] = 1 << bit
    return cv2.filter2D(mask.view(np.uint8), -1, kernel, borderType=cv2.BORDER_CONSTANT)
