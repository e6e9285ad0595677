"""The patch rule, shared by the scores, the submission file and the logistic baseline."""

import cv2
import numpy as np

PATCH_PX = 16
PATCH_THRESHOLD = 0.25


def classify_patches(road: np.ndarray, valid: np.ndarray, patch_px: int = PATCH_PX) -> np.ndarray:
    """Classify square patches as road or background.

    Args:
        road: An (H, W) bool array.
        valid: An (H, W) bool array that is False for the pixels to ignore.
        patch_px: The side of a patch. Patches at the right and bottom edges may be smaller.

    Returns:
        A bool array that is True for each patch where strictly more than 25% of the valid pixels are road.
    """
    return _count_patch_pixels(road & valid, patch_px) > PATCH_THRESHOLD * _count_patch_pixels(valid, patch_px)


def _count_patch_pixels(mask: np.ndarray, patch_px: int) -> np.ndarray:
    rows, columns = (np.append(np.arange(0, length, patch_px), length) for length in mask.shape)
    corner_sums = cv2.integral(mask.view(np.uint8))[np.ix_(rows, columns)]
    return np.diff(np.diff(corner_sums, axis=0), axis=1)
