"""Missing roads, stability under cropping, and the cost of --graph.

python benchmarks/graph_targets.py DATA [PART...], where DATA holds spacenet/ and epfl/. The parts are `missing`, `crop`
and `cost`, which run by default, and `district`, which measures `diff` against a large OpenStreetMap extract.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import shapely
from measure import measure
from PIL import Image
from prediction import TILED, TOWN, write_scene
from pyproj import Transformer
from rasterio.transform import from_origin
from rasterio.windows import Window

import roadseg
from roadseg.diff.pipeline import find_missing_roads
from roadseg.evaluation.apls import compute_apls
from roadseg.files import FileInfo
from roadseg.geo.grid import RasterGrid
from roadseg.geo.rasters import open_raster
from roadseg.geo.vector import VectorLabels

CRS = "EPSG:32611"  # of Las Vegas, where the EPFL images are placed too
SPACENET_TILES = {
    "RGB tile": ("RGB-PanSharpen_AOI_2_Vegas_img0.tif", "AOI_2_Vegas_img0.geojson"),
    "panchromatic tile": ("vegas_pan16.tif", "vegas_pan16.geojson"),
}
DELETED_FRACTION = 0.1
SHIFT_M = 3
TOLERANCE_M = 5  # between a deleted street and a reported one, which ends on the shifted map
TRIAL_COUNT = 20
CROP_PX = 2
EPFL_PIXEL_SIZE_M = 0.35
EPFL_IMAGE_COUNT = 25
COST_REPEAT_COUNT = 2
DISTRICT_BLOCK_COUNT = 120
DISTRICT_BLOCK_M = 90
EXTRACT_FEATURE_COUNT = 1_000_000


def read_labels(path: Path) -> VectorLabels:
    return VectorLabels(FileInfo(path.name, str(path), path.stat().st_size))


def read_lines(path: Path) -> np.ndarray:
    roads = read_labels(path)
    if not len(roads.geometries):
        return roads.geometries
    return shapely.set_coordinates(roads.geometries.copy(), roads.project_coordinates(CRS))


def write_lines(path: Path, lines: np.ndarray) -> Path:
    project = Transformer.from_crs(CRS, "EPSG:4326", always_xy=True).transform
    path.write_text(shapely.to_geojson(shapely.transform(shapely.multilinestrings(lines), project, interleaved=False)))
    return path


def trace_true_mask(image_path: Path, label_path: Path, directory: Path) -> Path:
    """Rasterize the labels 4 m wide on the image's grid, and trace that mask."""
    with open_raster(str(image_path)) as raster:
        grid = RasterGrid.from_raster(raster)
    mask = read_labels(label_path).rasterize(grid, Window(0, 0, grid.width, grid.height))
    write_raster(directory / "true_mask.tif", mask[None] * np.uint8(255), grid.crs, grid.transform)
    roadseg.vectorize(directory / "true_mask.tif", directory / "true.geojson", overwrite=True)
    return directory / "true.geojson"


def write_raster(path: Path, bands: np.ndarray, crs: object, transform: object) -> None:
    path.parent.mkdir(exist_ok=True)
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, bands.dtype) as raster:
        raster.write(bands)


def score_deletions(graph_path: Path, streets: np.ndarray, directory: Path) -> tuple[float, float]:
    """Return the fraction of the deleted length that is found, and that of the reported length that is false."""
    totals = np.zeros(4)
    for seed in range(TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        deleted, kept = np.split(rng.permutation(streets), [max(1, round(DELETED_FRACTION * len(streets)))])
        angle = rng.uniform(0, 2 * np.pi)
        shift = SHIFT_M * np.array([np.cos(angle), np.sin(angle)])
        reference = write_lines(directory / "map.geojson", shapely.transform(kept, shift.__add__))
        find_missing_roads(graph_path, reference, directory / "missing.geojson", overwrite=True)
        expected = shapely.union_all(deleted)
        actual = shapely.union_all(read_lines(directory / "missing.geojson"))
        found = expected.intersection(actual.buffer(TOLERANCE_M))
        false = actual.difference(expected.buffer(TOLERANCE_M))
        totals += shapely.length([found, expected, false, actual])
    found_m, expected_m, false_m, actual_m = totals
    return found_m / expected_m, false_m / max(actual_m, 1)


def report_missing_roads(data_directory: Path, directory: Path) -> None:
    for name, file_names in SPACENET_TILES.items():
        image_path, label_path = (data_directory / "spacenet" / file_name for file_name in file_names)
        measure("predict", image_path, "-o", "out", "--graph", cwd=directory)
        graphs = {
            "true mask": trace_true_mask(image_path, label_path, directory),
            "ready model": directory / f"out/{image_path.stem}_roads.geojson",
        }
        for source, graph_path in graphs.items():
            found, false = score_deletions(graph_path, read_lines(label_path), directory)
            print(f"{name}, {source}: {found:.1%} of the deleted length found, {false:.1%} false length", flush=True)


def report_crop_stability(data_directory: Path, directory: Path) -> None:
    """Compare the graphs of GeoTIFFs with and without their first rows and columns."""
    scenes = {}
    paths = sorted((data_directory / "epfl").glob("test_set_images/*/*.png"))[:EPFL_IMAGE_COUNT]
    images = [np.array(Image.open(path).convert("RGB")).transpose(2, 0, 1) for path in paths]
    transform = from_origin(660_000, 4_000_000, EPFL_PIXEL_SIZE_M, EPFL_PIXEL_SIZE_M)
    scenes[f"{len(images)} EPFL test images, mean"] = [(image, CRS, transform) for image in images]
    for name, (image_name, _) in SPACENET_TILES.items():
        with rasterio.open(data_directory / "spacenet" / image_name) as raster:
            scenes[name] = [(raster.read(), raster.crs, raster.transform)]
    for group_index, group in enumerate(scenes.values()):
        for index, (bands, crs, transform) in enumerate(group):
            for crop_px in (0, CROP_PX):
                cropped_transform = transform @ transform.translation(crop_px, crop_px)
                path = directory / f"crops/{group_index}_{index}_{crop_px}.tif"
                write_raster(path, bands[:, crop_px:, crop_px:], crs, cropped_transform)
    measure("predict", "crops", "-o", "graphs", "--graph", cwd=directory)
    for group_index, (name, group) in enumerate(scenes.items()):
        scores = []
        for index in range(len(group)):
            paths = [directory / f"graphs/{group_index}_{index}_{crop_px}_roads.geojson" for crop_px in (0, CROP_PX)]
            scores.append(compute_apls(*map(read_lines, paths)))
        print(f"{name}: APLS {np.mean(scores):.3f} against a crop by {CROP_PX} pixels", flush=True)


def report_graph_cost(_: Path, directory: Path) -> None:
    for name, size in {"608x608": (608, 608), "164 MP": TOWN}.items():
        write_scene(directory / "scene.tif", size, TILED)
        command = ("predict", "scene.tif", "-o", "cost", "--overwrite")
        runs = [
            [measure(*command, *options, cwd=directory) for options in ([], ["--graph"])]
            for _ in range(COST_REPEAT_COUNT)
        ]
        mask, graph = (min(results, key=lambda result: result.seconds) for results in zip(*runs, strict=True))
        road_count = len(json.loads((directory / "cost/scene_roads.geojson").read_bytes())["features"])
        print(
            f"{name}: mask {mask.seconds:.2f} s; with --graph {graph.seconds:.2f} s and {graph.peak_mb:.0f} MB for "
            f"{road_count:,} roads; ratio {graph.seconds / mask.seconds:.2f}",
            flush=True,
        )


def report_district(_: Path, directory: Path) -> None:
    """Run `diff` on a street grid of the area of 400 tiles of 1024x1024 at 0.5 m, inside a larger extract."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from openstreetmap import EXTRACT_SIDE_M, OTHER_TAGS, generate_other_features
    from vector_files import write_features

    rng = np.random.default_rng(0)
    shape = (DISTRICT_BLOCK_COUNT, DISTRICT_BLOCK_COUNT)
    corners = DISTRICT_BLOCK_M * np.indices(shape).transpose(1, 2, 0) + rng.uniform(-9, 9, (*shape, 2))
    ends = [np.stack([grid[1:], grid[:-1]], 2).reshape(-1, 2, 2) for grid in (corners, corners.transpose(1, 0, 2))]
    streets = shapely.linestrings(np.vstack(ends))
    write_features(directory / "district.geojson", [(street, {"confidence": 0.9}) for street in streets])
    mapped = [(street, {"highway": "residential"}) for street in streets if rng.random() > DELETED_FRACTION]
    others = generate_other_features(EXTRACT_FEATURE_COUNT - len(mapped), EXTRACT_SIDE_M, 100, OTHER_TAGS)
    write_features(directory / "extract.osm.pbf", mapped + others)
    result = measure("diff", "district.geojson", "extract.osm.pbf", "-o", "missing.osm", cwd=directory)
    print(f"diff on {len(streets):,} roads: {result.seconds:.1f} s, {result.peak_mb:.0f} MB")
    print(*result.output.splitlines()[:2], sep="\n")


PARTS = {
    "missing": report_missing_roads,
    "crop": report_crop_stability,
    "cost": report_graph_cost,
    "district": report_district,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["missing", "crop", "cost"], help=", ".join(PARTS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for part in args.parts:
            PARTS[part](args.data.absolute(), Path(directory))


if __name__ == "__main__":
    main()
