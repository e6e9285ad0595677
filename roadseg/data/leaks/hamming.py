"""Approximate search for similar 64-bit codes, by locality-sensitive hashing."""

import numpy as np

CODE_BITS = 64
TABLE_COUNT_RANGE = (10, 48)
HASH_BUDGET = 10**6  # fewer codes get more tables, up to this many hashes in total
MIN_KEY_BITS = 4
SPARE_KEY_BITS = 1  # above log2 of the number of codes, so that most buckets hold at most one code
BUCKET_WINDOW = 4  # a code is compared with this many successors in its bucket, which keeps the cost linear


def pack_codes(bits: np.ndarray) -> np.ndarray:
    """Convert a boolean array of shape (..., 64) to uint64 codes of shape (...)."""
    return np.ascontiguousarray(np.packbits(bits, axis=-1)).view("<u8")[..., 0]


def compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Hamming distances between two broadcastable arrays of codes."""
    return np.asarray(np.bitwise_count(first ^ second))


def find_similar_codes(codes: np.ndarray, owners: np.ndarray, max_distance: int) -> np.ndarray:
    """Find pairs of similar codes. The result is deterministic, and more complete the closer the codes are.

    Args:
        codes: The uint64 codes.
        owners: An integer for each code. Codes of one owner are never paired.
        max_distance: The largest Hamming distance of a pair.

    Returns:
        Distinct pairs of indices into `codes`, of shape (N, 2), each in ascending order. The closest come first.
    """
    index_bits = max(1, len(codes).bit_length())
    key_bits = max(MIN_KEY_BITS, index_bits + SPARE_KEY_BITS)
    generator = np.random.default_rng(0)
    pair_ids = []
    for _ in range(np.clip(HASH_BUDGET // max(1, len(codes)), *TABLE_COUNT_RANGE)):
        key_mask = pack_codes(generator.permutation(CODE_BITS) < key_bits)
        shuffled = generator.permutation(len(codes))  # a large bucket has different neighbors in each table
        keys = codes[shuffled] & key_mask
        by_key = np.argsort(keys)
        order = shuffled[by_key]
        keys = keys[by_key]
        sorted_codes = codes[order]
        for step in range(1, BUCKET_WINDOW + 1):
            is_similar = compute_distances(sorted_codes[step:], sorted_codes[:-step]) <= max_distance
            positions = np.flatnonzero(is_similar & (keys[step:] == keys[:-step]))
            low, high = np.sort([order[positions], order[positions + step]], axis=0)
            pair_ids.append((low * len(codes) + high)[owners[low] != owners[high]])
    pairs = np.column_stack(np.divmod(np.unique(np.concatenate(pair_ids)), max(1, len(codes))))
    return pairs[np.argsort(compute_distances(*codes[pairs.T]), kind="stable")]
