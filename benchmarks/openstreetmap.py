"""OpenStreetMap extracts as labels.

python benchmarks/openstreetmap.py extract [SUFFIX...]: `check` on a scene with a million features (default: .osm.pbf).
python benchmarks/openstreetmap.py accuracy: fine-tuning on an unfiltered extract, and on roads filtered beforehand.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import shapely
from measure import measure

import roadseg
from roadseg.data.synthetic import generate_scene

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import UTM, save_image
from vector_files import write_features

SCENE_SIDE_PX = 1280
SCENE_SIDE_M = SCENE_SIDE_PX * UTM["transform"].a
FEATURE_COUNT = 1_000_000
EXTRACT_SIDE_M = 40_000
OTHER_TAGS = [
    {"highway": "footway"},
    {"highway": "primary", "tunnel": "yes"},
    {"railway": "rail"},
    {"waterway": "ditch"},
    {"power": "line"},
    {"building": "yes"},
]


def generate_scene_with_roads() -> tuple[np.ndarray, list]:
    """Return a synthetic image, and its centerlines with OpenStreetMap tags."""
    image, mask = generate_scene(0, SCENE_SIDE_PX, SCENE_SIDE_PX)
    pixel_size_m = UTM["transform"].a
    roads = []
    for feature in roadseg.vectorize(mask, pixel_size_m=pixel_size_m)["features"]:
        line = shapely.LineString(np.array(feature["geometry"]["coordinates"]) * pixel_size_m)
        roads.append((line, {"highway": "residential", "width": f"{feature['properties']['width_m']:.1f}"}))
    return image, roads


def generate_other_features(count: int, side_m: float, length_m: float, tag_choices: list[dict]) -> list:
    """Return random lines of five nodes, and square buildings, in a square around the scene."""
    rng = np.random.default_rng(0)
    starts = SCENE_SIDE_M / 2 + rng.uniform(-side_m / 2, side_m / 2, (count, 1, 2))
    tags = [tag_choices[index % len(tag_choices)] for index in range(count)]
    is_building = np.array(["building" in item for item in tags])
    points = starts + rng.normal(0, length_m / 4, (count, 5, 2)).cumsum(axis=1)
    points[is_building] = starts[is_building] + 15 * np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
    return list(zip(shapely.linestrings(points), tags, strict=True))


def measure_extracts(directory: Path, suffixes: list[str]) -> None:
    image, roads = generate_scene_with_roads()
    tag_choices = [*OTHER_TAGS, {"highway": "service"}, {"highway": "residential", "lanes": "2", "name": "Main Street"}]
    features = roads + generate_other_features(FEATURE_COUNT - len(roads), EXTRACT_SIDE_M, 100, tag_choices)
    save_image(directory / "data/scene.tif", image, **UTM)
    print("| Extract | File MB | Seconds | Peak MB |\n|---|---|---|---|")
    for suffix in suffixes:
        path = write_features(directory / f"data/extract{suffix}", features)
        result = measure("check", "data", cwd=directory)
        print(
            f"| {suffix} | {path.stat().st_size / 1e6:.0f} | {result.seconds:.1f} | {result.peak_mb:.0f} |", flush=True
        )
        path.unlink()


def measure_accuracy(directory: Path) -> None:
    image, roads = generate_scene_with_roads()
    labels = {
        "extract.osm.pbf": roads + generate_other_features(60, SCENE_SIDE_M, 400, OTHER_TAGS),
        "roads.gpkg": roads,
    }
    print("| Labels | F1 |\n|---|---|")
    for name, features in labels.items():
        root = directory / name.partition(".")[0]
        save_image(root / "scene.tif", image, **UTM)
        write_features(root / name, features)
        measure(
            "train",
            "init=ready",
            "data.root=.",
            "trainer.max_epochs=2",
            "trainer.epoch_samples=64",
            "run_dir=run",
            cwd=root,
        )
        print(f"| {name} | {json.loads((root / 'run/metrics.json').read_text())['f1']:.3f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        if sys.argv[1:2] == ["extract"]:
            measure_extracts(Path(directory), sys.argv[2:] or [".osm.pbf"])
        elif sys.argv[1:] == ["accuracy"]:
            measure_accuracy(Path(directory))
        else:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
