"""Detection of lossily compressed chips from one grid, whose overlap is too narrow to contain keypoints."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from roadseg.data.leaks.hamming import CODE_BITS, compute_distances, pack_codes

MIN_OVERLAP_CODE_COUNT = 6
MAX_OVERLAP_FRACTION = 0.6  # keypoints find wider overlaps
BIN_COUNT = CODE_BITS // 2
ROW_LAG = 3
QUERY_ROWS = range(MIN_OVERLAP_CODE_COUNT)
KEY_BITS_RANGE = (10, 20)
SPARE_KEY_BITS = 3
KEY_SHIFT_STEP = 6
MAX_CANDIDATE_DISTANCE = 14
MAX_ERROR_RATE = 0.3
MIN_Z_SCORE = 8  # of the error rate, against the 0.5 of unrelated rows
MIN_CONTEXT_ROW_COUNT = 32  # in this many rows, imagery sets every bit at least once
SET_BIT_RANGE = (20, 44)  # a row of uniform color sets almost no bits, and would match any other


def compute_row_codes(gray: np.ndarray) -> np.ndarray:
    """Return a code for all but the last rows of a float32 image: the signs of the mixed derivative below each."""
    height, width = gray.shape
    if min(width, height) < BIN_COUNT:
        return np.empty(0, np.uint64)
    profiles = cv2.resize(gray, (BIN_COUNT + 1, height), interpolation=cv2.INTER_AREA)
    profiles = profiles[1:] + profiles[:-1]
    signs = np.diff(profiles[ROW_LAG:] - profiles[:-ROW_LAG], axis=1) > 0
    return pack_codes(np.hstack([signs[:-ROW_LAG], signs[ROW_LAG:]]))


def find_row_overlaps(code_sets: Sequence[np.ndarray]) -> Iterator[tuple[int, int, int]]:
    """Find the images whose first rows repeat the last rows of another.

    Args:
        code_sets: The result of `compute_row_codes` for each image.

    Yields:
        The index of the upper image, the index of the lower one, and the row of the upper at which the lower starts.
    """
    usable = [index for index, codes in enumerate(code_sets) if len(codes) >= MIN_OVERLAP_CODE_COUNT]
    if not usable:
        return
    lengths = np.array(list(map(len, code_sets)))
    tail_lengths = (MAX_OVERLAP_FRACTION * lengths).astype(int)
    tail_ends = np.cumsum(tail_lengths)
    tails = np.concatenate(
        [codes[len(codes) - length :] for codes, length in zip(code_sets, tail_lengths, strict=True)]
    )
    queries = np.array([(index, row) for index in usable for row in QUERY_ROWS])
    query_codes = np.array([code_sets[index][row] for index, row in queries])

    candidates: set[tuple[int, int, int]] = set()
    generator = np.random.default_rng(0)
    key_bits = int(np.clip(len(queries).bit_length() + SPARE_KEY_BITS, *KEY_BITS_RANGE))
    for shift in range(0, CODE_BITS - key_bits + 1, KEY_SHIFT_STEP):
        # Of the queries that share a key, each table keeps a different one.
        query_indices = generator.permutation(np.flatnonzero(_is_textured(query_codes)))
        table = np.full(2**key_bits, -1, np.int32)
        table[_get_keys(query_codes[query_indices], shift, key_bits)] = query_indices
        hits = table[_get_keys(tails, shift, key_bits)]
        positions = np.flatnonzero(hits >= 0)
        positions = positions[
            compute_distances(tails[positions], query_codes[hits[positions]]) <= MAX_CANDIDATE_DISTANCE
        ]
        uppers = np.searchsorted(tail_ends, positions, "right")
        lowers, query_rows = queries[hits[positions]].T
        offsets = lengths[uppers] - (tail_ends[uppers] - positions) - query_rows
        candidates.update(zip(uppers.tolist(), lowers.tolist(), offsets.tolist(), strict=True))
    for upper, lower, offset in sorted(candidates):
        if upper != lower and offset > 0 and _are_rows_equal(code_sets[upper], code_sets[lower], offset):
            yield upper, lower, offset


def _get_keys(codes: np.ndarray, shift: int, key_bits: int) -> np.ndarray:
    return (codes.view(np.int64) >> shift) & (2**key_bits - 1)


def _is_textured(codes: np.ndarray) -> np.ndarray:
    min_count, max_count = SET_BIT_RANGE
    set_bit_counts = np.bitwise_count(codes)
    return np.asarray((set_bit_counts >= min_count) & (set_bit_counts <= max_count))


def _are_rows_equal(upper: np.ndarray, lower: np.ndarray, offset: int) -> bool:
    row_count = min(len(upper) - offset, len(lower))
    first, second = upper[offset : offset + row_count], lower[:row_count]
    distances = compute_distances(first, second)[_is_textured(first) | _is_textured(second)]
    if len(distances) < MIN_OVERLAP_CODE_COUNT:
        return False
    # Columns that are blank in both images set no bits, and their agreement is no evidence.
    context_count = max(row_count, MIN_CONTEXT_ROW_COUNT)
    context = np.concatenate([upper[-context_count:], lower[:context_count]])
    bit_count = int(np.bitwise_count(np.bitwise_or.reduce(context)))
    error_rate = distances.mean() / bit_count
    independent_bit_count = bit_count / 2 * (len(distances) / ROW_LAG + 1)
    return bool(error_rate <= MAX_ERROR_RATE and (1 - 2 * error_rate) * independent_bit_count**0.5 >= MIN_Z_SCORE)
