"""Prediction's time, memory and seams: python benchmarks/prediction.py MODEL REAL_IMAGE... [--huge | --seams-only]"""

import argparse
import shutil
import tempfile
from math import ceil
from pathlib import Path

import numpy as np
import rasterio
from measure import measure
from rasterio.transform import from_origin
from rasterio.windows import Window

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.geo.gdal import create_gdal_env
from roadseg.geo.rasters import subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.geo.source import RasterSource
from roadseg.prediction.predictors import FunctionPredictor
from roadseg.prediction.tiling import assemble_window

TILED = {"tiled": True}
TOWN = (12_800, 12_800)
PATTERN_HEIGHT_PX, PATTERN_WIDTH_PX = 1024, 1500
CASES = {
    "one small image": ((608, 608), TILED),
    "16 MP": ((4000, 4000), TILED),
    "164 MP": (TOWN, TILED),
    "164 MP, striped": (TOWN, {}),
    "164 MP, striped, deflate": (TOWN, {"compress": "deflate", "zlevel": 1}),
    "164 MP, JPEG": (TOWN, TILED | {"compress": "JPEG", "photometric": "YCBCR"}),
    "164 MP, nodata collar": (TOWN, TILED | {"nodata": 0}),
}
HUGE_CASES = {
    "1,024 MP": ((32_000, 32_000), TILED),
    "100,000 x 4,000": ((100_000, 4000), TILED),
    "100,000 x 4,000, striped": ((100_000, 4000), {}),
}
GRAPH_CASES = ("one small image", "164 MP")
# Replaces inference with a threshold, which still gives the mask edges to compress.
WITHOUT_NETWORK = """
import numpy
from roadseg.prediction.predictors import OnnxPredictor
OnnxPredictor._run_session = lambda self, batch: (batch[..., 2] > 110).astype(numpy.float32)
"""


def write_scene(path: Path, size: tuple[int, int], options: dict, pixel_size_m: float = 0.35) -> None:
    """Write a GeoTIFF of `size`, as width and height, that repeats one synthetic scene."""
    width, _ = size
    pattern = generate_scene(0, PATTERN_HEIGHT_PX, PATTERN_WIDTH_PX)[0].clip(1, 254).transpose(2, 0, 1)
    strip = np.ascontiguousarray(np.tile(pattern, (1, 1, ceil(width / PATTERN_WIDTH_PX)))[..., :width])
    profile = {"crs": "EPSG:32632", "transform": from_origin(400_000, 5_200_000, pixel_size_m, pixel_size_m), **options}
    with (
        create_gdal_env(),
        rasterio.open(path, "w", "GTiff", *size, 3, dtype="uint8", bigtiff="IF_SAFER", **profile) as raster,
    ):
        for window in subdivide_window(Window(0, 0, *size), width, PATTERN_HEIGHT_PX):
            pixels = strip[:, : window.height]
            if "nodata" in options:
                rows = np.arange(window.row_off, window.row_off + window.height)
                pixels = pixels * (np.add.outer(rows, np.arange(width)) > width / 3)
            raster.write(pixels, window=window)


def report_seam_agreement(model_path: Path, image_paths: list[Path]) -> None:
    """Compare the tiled and untiled masks of a mosaic of real images.

    The mosaic is just too large for one tile, so its tiles are the smallest, and its seams the densest, possible.
    """
    model = roadseg.load_model(model_path)
    images = []
    for path in image_paths:
        with RasterSource(str(path)).open() as scene:
            images.append(scene.read(scene.window)[0])
    side_px = min(min(image.shape[:2]) for image in images)
    count = ceil(1.1 * model.get_predictor().max_tile_px / model.metadata.scale / side_px)
    count += 1 - count % 2  # an odd count puts the seams inside images
    cells = [images[index % len(images)][:side_px, :side_px] for index in range(count**2)]
    mosaic = np.vstack([np.hstack(cells[row::count]) for row in range(count)])
    untiled_predictor = FunctionPredictor(model.predict_tile, model.metadata.stride, max_tile_px=10**5)
    with RasterReader.from_array(mosaic) as scene:
        untiled = assemble_window(scene, scene.window, model.create_resampler(scene, None), untiled_predictor)
    agreement = ((model.predict(mosaic) > 0.5) == (untiled > 0.5)).mean()
    print(f"Tiled and untiled masks agree on {agreement:.4%} of {len(mosaic)}x{len(mosaic)} pixels")


def report_speed(model_path: Path, cases: dict[str, tuple[tuple[int, int], dict]]) -> None:
    print("| Scene | Seconds | Peak MB | ms per megapixel | The same without the network |\n|---|---|---|---|---|")
    command = ("predict", "scene.tif", "-o", "out", "--model", model_path.absolute(), "--overwrite")
    with tempfile.TemporaryDirectory() as directory:
        for name, (size, options) in cases.items():
            write_scene(Path(directory, "scene.tif"), size, options)
            results = [measure(*command, cwd=directory, prepare=probe) for probe in ("", WITHOUT_NETWORK)]
            rates = " | ".join(f"{1e9 * result.seconds / size[0] / size[1]:.1f}" for result in results)
            print(f"| {name} | {results[0].seconds:.1f} | {results[0].peak_mb:.0f} | {rates} |", flush=True)
            if name in GRAPH_CASES:
                result = measure(*command, "--graph", cwd=directory)
                print(f"| {name}, `--graph` | {result.seconds:.1f} | {result.peak_mb:.0f} | | |", flush=True)
            shutil.rmtree(Path(directory, "out"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", nargs="*", type=Path, help="real imagery, for the seams")
    parser.add_argument("--huge", action="store_true", help="add a gigapixel scene and wide ones; needs 4 GB of disk")
    parser.add_argument("--seams-only", action="store_true", help="skip the timings")
    args = parser.parse_args()
    if not args.seams_only:
        report_speed(args.model, CASES | HUGE_CASES if args.huge else CASES)
    if args.images:
        report_seam_agreement(args.model, args.images)


if __name__ == "__main__":
    main()
