"""Synthetic aerial scenes, for a first run and for tests. Roofs have the roads' gray, and trees occlude roads.

Stored runs hold checksums of these scenes, so the order of the random draws must not change.
"""

from pathlib import Path

import cv2
import numpy as np

SCENE_COUNT = 60
SIDE_PX = 384
ROOF_COUNT = 30  # in a scene of SIDE_PX by SIDE_PX
TREE_COUNT = 70
GRAY_ROOF_FRACTION = 0.7
SHADOW_OFFSET_PX = 3
NOISE_STD = 5
GRASS_COLOR = (75, 110, 60)
SOIL_COLOR = (150, 130, 95)
RED_ROOF_COLOR = (165, 90, 70)
SHADOW_COLOR = (40, 45, 45)
TREE_COLOR = (40, 75, 40)


def generate_scene(seed: int, height: int = SIDE_PX, width: int = SIDE_PX) -> tuple[np.ndarray, np.ndarray]:
    """Generate one scene.

    Args:
        seed: The seed, which determines every pixel.
        height: The height in pixels.
        width: The width in pixels.

    Returns:
        The (H, W, 3) uint8 image and its (H, W) uint8 mask, in which road is 255.
    """
    rng = np.random.default_rng(seed)
    size = np.array([width, height])
    relative_area = width * height / SIDE_PX**2
    image = _generate_terrain(rng, height, width)
    mask = np.zeros((height, width), np.uint8)
    gray_level = rng.uniform(95, 150)

    road_count = max(1, round(rng.integers(2, 5) * np.sqrt(relative_area)))
    for _ in range(road_count):
        centerline = _generate_centerline(rng, size)
        width_px = int(rng.integers(7, 24))
        cv2.polylines(image, [centerline], False, _sample_gray_color(rng, gray_level), width_px, cv2.LINE_AA)
        cv2.polylines(mask, [centerline], False, 255, width_px)

    for _ in range(round(ROOF_COUNT * relative_area)):
        _draw_roof(rng, image, mask, gray_level)

    for _ in range(round(TREE_COUNT * relative_area)):
        center = (rng.random(2) * size).astype(int).tolist()
        radius_px = int(rng.integers(4, 14))
        cv2.circle(image, center, radius_px, rng.normal(TREE_COLOR, 7).tolist(), cv2.FILLED, cv2.LINE_AA)

    noisy_image = image + NOISE_STD * rng.standard_normal(image.shape, np.float32)
    return noisy_image.clip(0, 255).astype(np.uint8), mask


def _generate_terrain(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    def generate_smooth_noise(cell_px: int) -> np.ndarray:
        coarse = rng.random((height // cell_px + 2, width // cell_px + 2), np.float32)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]

    grass = rng.normal(GRASS_COLOR, 8)
    soil = rng.normal(SOIL_COLOR, 8)
    terrain = grass + (soil - grass) * generate_smooth_noise(90)
    terrain += 30 * (generate_smooth_noise(10) - 0.5)
    return np.asarray(terrain.clip(0, 255).astype(np.uint8))


def _generate_centerline(rng: np.random.Generator, size: np.ndarray) -> np.ndarray:
    """Return the (N, 2) points of a straight or sinusoidal line that crosses a scene of `size` (width, height)."""
    distances = np.linspace(-1, 1, 96)[:, None] * size.max() * 1.5
    angle = rng.uniform(0, np.pi)
    tangent = np.array([np.cos(angle), np.sin(angle)])
    normal = np.array([-np.sin(angle), np.cos(angle)])
    amplitude = rng.choice([0, 1]) * rng.uniform(15, 50)
    offsets = amplitude * np.sin(distances / rng.uniform(70, 160))
    center = rng.uniform(0.1, 0.9, 2) * size
    return np.asarray((center + distances * tangent + offsets * normal).round().astype(np.int32))


def _sample_gray_color(rng: np.random.Generator, gray_level: float) -> list[float]:
    return list((gray_level + rng.normal(0, 6) + rng.normal(0, 2, 3)).tolist())


def _draw_roof(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray, gray_level: float) -> None:
    """Draw a roof and its shadow at a random position, unless the roof would cover a road."""
    center = (rng.random(2) * mask.shape[::-1]).tolist()
    sides_px = rng.uniform(14, 44, 2).tolist()
    angle = float(rng.uniform(0, 180))
    corners = cv2.boxPoints((center, sides_px, angle)).round().astype(np.int32)
    left, top, width, height = cv2.boundingRect(corners)
    if mask[max(0, top) : top + height, max(0, left) : left + width].any():
        return
    is_gray = rng.random() < GRAY_ROOF_FRACTION
    color = _sample_gray_color(rng, gray_level) if is_gray else rng.normal(RED_ROOF_COLOR, 12).tolist()
    cv2.fillConvexPoly(image, corners + SHADOW_OFFSET_PX, SHADOW_COLOR, cv2.LINE_AA)
    cv2.fillConvexPoly(image, corners, color, cv2.LINE_AA)


def write_scenes(directory: Path) -> None:
    """Write `SCENE_COUNT` scenes to `directory/images` and their masks to `directory/masks`."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    (directory / "masks").mkdir(exist_ok=True)
    for seed in range(SCENE_COUNT):
        image, mask = generate_scene(seed)
        (directory / f"images/scene_{seed:02}.jpg").write_bytes(cv2.imencode(".jpg", image[..., ::-1])[1].tobytes())
        (directory / f"masks/scene_{seed:02}.png").write_bytes(cv2.imencode(".png", mask)[1].tobytes())
