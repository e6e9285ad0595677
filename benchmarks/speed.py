"""Time every command and Python call, with start-up, on small and large inputs: python benchmarks/speed.py"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
from experiments import copy_latest_run
from measure import Measurement, measure
from prediction import TILED, write_scene

from roadseg.data.synthetic import generate_scene

PIXEL_SIZE_M = 0.5
IMAGE_SIDE_PX = 640
# The number of images in the data set and of runs to compare, and the side of the scene.
SIZES = {"Small": (10, 1000), "Large": (100, 3162)}
TRAIN_OVERRIDES = ("data.root=set", "trainer.max_epochs=1")
PREDICT_CALL = "roadseg.load_model().predict(cv2.imread('scene.tif', cv2.IMREAD_COLOR_RGB), tta={})"
CALL_PROGRAM = "import cv2, roadseg\n{}\nraise SystemExit"
# The arguments of each command, and the equivalent Python call. Later rows read the outputs of earlier ones.
FEATURES = {
    "`check`, a set": ("check set", None),
    "`train`, one epoch": (f"train {' '.join(TRAIN_OVERRIDES)}", f"roadseg.train{TRAIN_OVERRIDES}"),
    "`predict`, a set": ("predict set/images -o set_masks", None),
    "`predict`, a scene": ("predict scene.tif -o plain", PREDICT_CALL.format(False)),
    "`predict --overlay`": ("predict scene.tif -o overlay --overlay", None),
    "`predict --graph`": ("predict scene.tif -o graph --graph", None),
    "`predict --tta`": ("predict scene.tif -o tta --tta", PREDICT_CALL.format(True)),
    "`predict`, a nodata corner": ("predict corner.tif -o corner", None),
    "`vectorize`, a scene": (
        "vectorize corner/corner_mask.tif -o map.geojson",
        "roadseg.vectorize('corner/corner_mask.tif')",
    ),
    "`evaluate`, a set": (
        f"evaluate set_masks set -o scores --pixel-size {PIXEL_SIZE_M}",
        f"roadseg.evaluate('set_masks', 'set', pixel_size_m={PIXEL_SIZE_M})",
    ),
    "`diff`, a scene": ("diff graph/scene_roads.geojson map.geojson -o missing.geojson", None),
}


def write_inputs(directory: Path, image_count: int, scene_side_px: int) -> None:
    for name, options in (("scene.tif", TILED), ("corner.tif", TILED | {"nodata": 0})):
        write_scene(directory / name, (scene_side_px, scene_side_px), options, PIXEL_SIZE_M)
    for index in range(image_count):
        image, mask = generate_scene(index, IMAGE_SIDE_PX, IMAGE_SIDE_PX)
        for name, array in {f"images/{index}.jpg": image[..., ::-1], f"masks/{index}.png": mask}.items():
            path = directory / "set" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), array)


def measure_features(item_count: int, scene_side_px: int) -> Iterator[tuple[str, Measurement, Measurement | None]]:
    """Yield the name of each feature, and the measurements of its command and of its Python call."""
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), item_count, scene_side_px)
        for name, (command, call) in FEATURES.items():
            command_result = measure(*command.split(), cwd=directory)
            yield name, command_result, measure(cwd=directory, prepare=CALL_PROGRAM.format(call)) if call else None
        copy_latest_run(Path(directory), item_count)
        yield "`compare`", measure("compare", cwd=directory), None


def format_cell(result: Measurement | None) -> str:
    return f"{result.seconds:.1f} s, {result.peak_mb:,.0f} MB" if result else ""


def main() -> None:
    for size_name, (item_count, side_px) in SIZES.items():
        print(f"{size_name}: {item_count} images of {IMAGE_SIDE_PX}x{IMAGE_SIDE_PX}, a scene of {side_px}x{side_px}.")
    print("\n| | Command, small | Command, large | Python, small | Python, large |\n|---|---|---|---|---|")
    for small, large in zip(*(measure_features(*size) for size in SIZES.values()), strict=True):
        (name, small_command, small_call), (_, large_command, large_call) = small, large
        cells = map(format_cell, (small_command, large_command, small_call, large_call))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
