"""Detection of chips that share identical pixels, at any offset and however small their overlap is.

An anchor is a block of pixels that is selected by its own hash, so every chip that contains the block selects it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from roadseg.data.leaks.hamming import BUCKET_WINDOW

BLOCK_PX = 4
MAX_ANCHOR_COUNT = 256
MIN_BLOCK_RANGE = 4  # in gray levels; flatter blocks recur by chance
HASH_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F], np.uint32)  # odd, and one for each row
MIN_SHARED_COUNT = 3
MIN_SHARED_FRACTION = 0.5  # of the anchors in the overlap; a watermark shares far fewer
ANCHOR_DTYPE = np.dtype([("hash", "u4"), ("code", "u4"), ("column", "i2"), ("row", "i2")])


def select_anchors(gray: np.ndarray) -> np.ndarray:
    """Return the blocks of a uint8 image that have the lowest hashes."""
    height, width = gray.shape
    if min(height, width) < BLOCK_PX:
        return np.empty(0, ANCHOR_DTYPE)
    # Each word holds four consecutive pixels of a row.
    words = np.ndarray((height, width - BLOCK_PX + 1), np.uint32, np.ascontiguousarray(gray), strides=(width, 1)).copy()
    row_count = height - BLOCK_PX + 1
    hashes = (words[:row_count] * HASH_MULTIPLIERS[0] + words[BLOCK_PX - 1 :]) * HASH_MULTIPLIERS[1]
    max_hash = np.iinfo(np.uint32).max * min(MAX_ANCHOR_COUNT, hashes.size) // hashes.size
    selected = np.flatnonzero((hashes < max_hash) & (hashes > 0))[: 2 * MAX_ANCHOR_COUNT]
    rows, columns = np.unravel_index(selected, hashes.shape)
    blocks = sliding_window_view(gray, (BLOCK_PX, BLOCK_PX))[rows, columns]
    anchors = np.empty(len(selected), ANCHOR_DTYPE)
    anchors["hash"] = hashes[rows, columns]
    anchors["code"] = words[rows[:, None] + np.arange(BLOCK_PX), columns[:, None]] @ HASH_MULTIPLIERS
    anchors["column"], anchors["row"] = columns, rows
    return anchors[np.ptp(blocks, axis=(1, 2)) >= MIN_BLOCK_RANGE]


def find_shifted_copies(anchor_sets: Sequence[np.ndarray]) -> Iterator[tuple[int, int, int, int]]:
    """Find the images that share identical pixels.

    Args:
        anchor_sets: The result of `select_anchors` for each image.

    Yields:
        Two image indices, and the column and row of the first image at which the second starts.
    """
    anchors = np.concatenate(anchor_sets)
    owners = np.repeat(np.arange(len(anchor_sets)), list(map(len, anchor_sets)))
    keys = anchors["hash"].astype(np.uint64) << 32 | anchors["code"]
    order = np.argsort(keys, kind="stable")
    anchors, owners, keys = anchors[order], owners[order], keys[order]
    votes = []
    for step in range(1, BUCKET_WINDOW + 1):
        first = np.flatnonzero((keys[step:] == keys[:-step]) & (owners[step:] != owners[:-step]))
        second = first + step
        shifts = [anchors[axis][first] - anchors[axis][second] for axis in ("column", "row")]
        votes.append(np.rec.fromarrays([owners[first], owners[second], *shifts]))
    candidates, vote_counts = np.unique(np.concatenate(votes), return_counts=True)
    for first, second, column, row in candidates[vote_counts >= MIN_SHARED_COUNT].tolist():
        if _measure_shared_fraction(anchor_sets[first], anchor_sets[second], column, row) >= MIN_SHARED_FRACTION:
            yield first, second, column, row


def _measure_shared_fraction(first: np.ndarray, second: np.ndarray, column: int, row: int) -> float:
    """Return the fraction of the anchors of `first` that `second` has too, of those that it could have selected."""
    is_expected = first["hash"] <= second["hash"].max()
    for axis, shift in (("column", column), ("row", row)):
        is_expected &= (first[axis] - shift >= second[axis].min()) & (first[axis] - shift <= second[axis].max())
    expected_codes = first["code"][is_expected].tolist()
    return len(set(expected_codes).intersection(second["code"].tolist())) / max(1, len(expected_codes))
