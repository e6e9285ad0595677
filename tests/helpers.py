"""Synthetic fixtures, and functions that run the commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import rasterio
from onnx import numpy_helper
from PIL import Image
from rasterio.transform import from_origin

import roadseg
from roadseg.data.index import ReadOptions, Region
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.prediction.model import ModelMetadata

REPO = Path(__file__).parent.parent
UTM = {"crs": "EPSG:32632", "transform": from_origin(500_000, 5_200_000, 0.5, 0.5)}
FAST_TRAIN_OVERRIDES = [
    "trainer.max_epochs=2",
    "trainer.epoch_samples=16",
    "augment.crop_px=64",
    "trainer.accelerator=cpu",
]


def save_image(path, array, **options):
    """Write a TIFF with rasterio, or another format with Pillow, which is independent of the product's reader."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() not in (".tif", ".tiff"):
        image = array if isinstance(array, Image.Image) else Image.fromarray(array)
        image.save(path, **options)
        return path
    bands = np.atleast_3d(array).transpose(2, 0, 1)
    mask = options.pop("mask", None)
    band_count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, band_count, dtype=array.dtype, **options) as raster:
        raster.write(bands)
        if mask is not None:
            raster.write_mask(mask)
    return path


def load_image(path):
    with rasterio.open(path) as raster:
        return raster.read(1) if raster.count == 1 else raster.read().transpose(1, 2, 0)


def write_dataset(root, count=5, image="images/{}.png", label="masks/{}.png", shape=(96, 128), first=0):
    for i in range(first, first + count):
        pixels, mask = generate_scene(i, *shape)
        save_image(root / image.format(i), pixels)
        save_image(root / label.format(i), mask)
    return root


def read_dataset(root, **settings):
    """Return each image's (pixels, road, valid), as training reads them."""
    index = scan_dataset(root, ReadOptions(**settings))
    index.raise_for_errors(root)
    return [index.read(Region(record, record.window)) for record in index.records]


def write_model(path, reach=0, metadata=None, **fields):
    """Write a model whose probability is the mean of the red band within `reach` working pixels."""
    side = 2 * reach + 1
    weights = np.zeros((1, 3, side, side), np.float32)
    weights[0, 0] = 1 / 255 / side**2
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        red (uint8[N, H, W, 3] image) => (float[N, H, W] probability) {{
            floats = Cast<to = 1>(image)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            mean = Conv<pads = [{reach}, {reach}, {reach}, {reach}]>(planes, weights)
            probability = ReduceMax<axes = [1], keepdims = 0>(mean)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    onnx.helper.set_model_props(
        model, ModelMetadata(**{"scale": 1, "stride": 8} | fields).to_properties() if metadata is None else metadata
    )
    onnx.save(model, path)
    return path


def start_process(script, *arguments, **options):
    """Start a Python process with one thread, so that tests can run in parallel."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    command = [sys.executable, script if script.startswith("-") else str(REPO / script), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for_process(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert "Traceback" not in output, output
    return process.returncode, output


def read_json(path):
    return json.loads(Path(path).read_text())


def score_stored_model(directory):
    """Return the validation F1 of the model file in a directory of tests/stored."""
    (name,) = read_json(directory / "stopped/split.json")["val"]
    probability = roadseg.load_model(directory / "model.onnx").predict(load_image(directory / "data" / name))
    return roadseg.evaluate(probability > 0.5, directory / f"data/masks/{Path(name).stem}.png")["f1"]
