"""Rendering masks over imagery."""

import cv2
import numpy as np

ROAD_COLOR = (255, 30, 30)
NODATA_COLOR = (60, 90, 255)
TINT_OPACITY = 0.45
JPEG_QUALITY = 88


def tint_pixels(pixels: np.ndarray, mask: np.ndarray, color: tuple[int, int, int]) -> np.ndarray:
    """Return a copy of (H, W, 3) uint8 `pixels` that is blended with `color` where the boolean `mask` is True."""
    blend_matrix = np.column_stack([np.eye(3) * (1 - TINT_OPACITY), np.array(color) * TINT_OPACITY])
    tinted = cv2.transform(pixels, blend_matrix)
    return cv2.copyTo(tinted, mask.view(np.uint8), pixels.copy())


def resize_to_fit(image: np.ndarray, side_px: int) -> np.ndarray:
    """Resize `image`, keeping its aspect ratio, so that its longer side is `side_px`."""
    factor = side_px / max(image.shape[:2])
    size = [max(1, round(length * factor)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image as a JPEG file."""
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return encoded.tobytes()
