"""The linear contrast stretch that converts imagery of other data types to 8 bits."""

from collections.abc import Mapping

import numpy as np

STRETCH_PERCENTILES = (0.5, 99.5)
# A stretch fits a scene unless it clips more than these fractions, or leaves it darker than a fraction of white.
MAX_SATURATED_FRACTION = 1 / 3
MAX_BLACK_FRACTION = 1 / 2
MIN_PEAK_FRACTION = 1 / 5
# Two groups of images have different value ranges if a gap separates their peak values, and their medians are further
# apart than illumination explains.
MIN_RANGE_GAP_RATIO = 2.5
MIN_RANGE_MEDIAN_RATIO = 6
MIN_RELATIVE_CONTRAST = 0.25  # the peak value of a uniform image, such as water, says nothing about its range

Stretch = list[list[float]]  # for each of three bands, the values that map to 0 and 255


def compute_stretch(samples: np.ndarray) -> Stretch:
    """Return the stretch between `STRETCH_PERCENTILES` of (N, 3) valid pixels."""
    if not len(samples):
        return [[0.0, 1.0]] * 3
    lows, highs = np.percentile(samples, STRETCH_PERCENTILES, axis=0).tolist()
    return [[low, high if high > low else low + 1] for low, high in zip(lows, highs, strict=True)]


def apply_stretch(pixels: np.ndarray, valid: np.ndarray, stretch: Stretch) -> np.ndarray:
    """Convert (H, W, 3) `pixels` to uint8. Where the (H, W) mask `valid` is False, their value is taken as 0."""
    height, width = valid.shape
    if not valid.all():
        pixels = np.where(valid[..., None], pixels, 0)
    lows, highs = np.array(stretch, np.float32).T
    # NumPy broadcasts slowly along an axis of length 3, so each row is treated as one vector.
    rows = pixels.astype(np.float32).reshape(height, width * 3)
    rows -= np.tile(lows, width)
    rows *= np.tile(255 / (highs - lows), width)
    np.clip(rows, 0, 255, out=rows)
    return np.rint(rows, out=rows).astype(np.uint8).reshape(height, width, 3)


def is_stretch_suitable(stretch: Stretch, samples: np.ndarray) -> bool:
    """Return whether `stretch` preserves the contrast of a scene with these (N, 3) valid pixels."""
    if not len(samples):
        return True
    lows, highs = np.array(stretch).T
    stretched = (samples - lows) / (highs - lows)
    return bool(
        (stretched > 1).mean() <= MAX_SATURATED_FRACTION
        and (stretched < 0).mean() <= MAX_BLACK_FRACTION
        and np.percentile(stretched, STRETCH_PERCENTILES[1]) >= MIN_PEAK_FRACTION
    )


def split_by_value_range(samples_by_name: Mapping[str, np.ndarray]) -> list[dict[str, float]]:
    """Detect a set of images that no single stretch fits, such as 11-bit and 16-bit imagery stored as uint16.

    Args:
        samples_by_name: (N, 3) valid pixels of each image.

    Returns:
        The peak value of each image by name, for the lower and the higher range. Empty if the set has one range.
    """
    peaks = {}
    for name, samples in samples_by_name.items():
        if len(samples):
            low, high = np.percentile(samples, STRETCH_PERCENTILES, axis=0).mean(axis=1)
            if high > 0 and high - low > MIN_RELATIVE_CONTRAST * high:
                peaks[name] = float(high)
    names = sorted(peaks, key=peaks.__getitem__)
    values = np.array([peaks[name] for name in names])
    for index in np.flatnonzero(values[1:] >= MIN_RANGE_GAP_RATIO * values[:-1]) + 1:
        if np.median(values[index:]) >= MIN_RANGE_MEDIAN_RATIO * np.median(values[:index]):
            return [{name: peaks[name] for name in group} for group in (names[:index], names[index:])]
    return []
