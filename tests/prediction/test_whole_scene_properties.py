"""Predictions that are made in parts, compared with one pass over the uncut scene."""

from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import UTM, save_image, write_model
from hypothesis import given, settings
from hypothesis import strategies as st
from prediction_scenes import generate_noise, save_crop
from rasterio.windows import Window

from roadseg.geo.resampling import CELL_PX, Resampler
from roadseg.geo.source import RasterSource
from roadseg.prediction.batch import predict_files
from roadseg.prediction.executors import ThreadExecutor
from roadseg.prediction.jobs import OutputKind, PredictionOptions
from roadseg.prediction.model import Model
from roadseg.prediction.predictors import FunctionPredictor
from roadseg.prediction.tiling import assemble_window

STRIDE = 32
GRIDS = [
    (UTM["crs"], UTM["transform"]),
    ("EPSG:2056", Affine(0.3, 0, 2_600_000.1, 0, -0.3, 1_200_000.7)),
    ("EPSG:4326", Affine(2.7e-6, 0, -115.2317, 0, -2.7e-6, 36.1419)),
    (UTM["crs"], UTM["transform"] @ Affine.rotation(20)),
]
MOSAIC_SHAPE = (90, 130)


def predict_strided(tile):
    """Mix each pixel's red with the mean green of nearby blocks. As in a network, a shift changes the result."""
    height, width, _ = tile.shape
    padded = np.pad(tile[..., 1], [(0, -height % STRIDE), (0, -width % STRIDE)], "symmetric")
    block_means = padded.reshape(-1, STRIDE, padded.shape[1] // STRIDE, STRIDE).mean(axis=(1, 3))
    context = cv2.blur(block_means, (3, 3)).repeat(STRIDE, 0).repeat(STRIDE, 1)[:height, :width]
    return ((tile[..., 0] + context) / 510).astype(np.float32)


@settings(max_examples=12)
@given(
    st.tuples(st.integers(520, 800), st.integers(520, 800)),
    st.tuples(st.integers(0, 200), st.integers(0, 200)),
    st.booleans(),
    st.sampled_from([320, 384]),
    st.integers(1, 3),
)
def test_tiles_equal_one_pass_of_a_strided_network(shape, corner, crs_aligned, max_tile_px, batch_size):
    pixels = generate_noise(*shape)
    left, top = corner
    origin_column, origin_row = ~UTM["transform"] @ (0, 0)
    row_offset = round(top - origin_row) % CELL_PX if crs_aligned else 0
    column_offset = round(left - origin_column) % CELL_PX if crs_aligned else 0
    aligned_pixels = np.pad(pixels, [(row_offset, 0), (column_offset, 0), (0, 0)], "symmetric")
    expected = predict_strided(aligned_pixels)[row_offset:, column_offset:]

    predictor = FunctionPredictor(predict_strided, STRIDE, max_tile_px, batch_size, crs_aligned)
    with TemporaryDirectory() as directory:
        path = save_crop(Path(directory, "scene.tif"), pixels, left, top)
        with RasterSource(str(path)).open() as scene:
            actual = assemble_window(scene, scene.window, Resampler(CELL_PX, CELL_PX), predictor)

    assert np.abs(actual - expected).max() < 1e-5


@st.composite
def generate_cuts(draw):
    """Return windows that cover `MOSAIC_SHAPE` in any order, and that may overlap."""
    overlap_px = draw(st.sampled_from([0, 1, 17]))
    axes = []
    for length in MOSAIC_SHAPE:
        edges = [0, *sorted(draw(st.sets(st.integers(1, length - 1), min_size=1, max_size=2))), length]
        axes.append([(start, min(length, stop + overlap_px)) for start, stop in pairwise(edges)])
    return draw(st.permutations([Window.from_slices(rows, columns) for rows, columns in product(*axes)]))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [
        Model(write_model(directory / f"{scale}.onnx", reach=2, scale=scale, crs_aligned=True), device="cpu")
        for scale in (1, 0.6)
    ]


def predict_probability(model, input_path, output_directory, mosaic_name=None):
    """Return the quantized probability, the validity and the transform of the output for the scene `town`."""
    options = PredictionOptions((OutputKind.PROBABILITY,), mosaic_name=mosaic_name)
    predict_files(ThreadExecutor(model), [input_path], output_directory, options)
    with rasterio.open(output_directory / "town_probability.tif") as raster:
        return raster.read(1), raster.read_masks(1) > 0, raster.transform


def assert_mosaic_equals_uncut_scene(model, pixels, windows, crs, transform, mask=None, **options):
    with TemporaryDirectory() as name:
        directory = Path(name)
        save_image(directory / "town.tif", pixels, crs=crs, transform=transform, mask=mask, **options)
        for index, window in enumerate(windows):
            slices = window.toslices()
            save_image(
                directory / f"tiles/{index}.tif",
                pixels[slices],
                crs=crs,
                transform=transform @ Affine.translation(window.col_off, window.row_off),
                mask=None if mask is None else mask[slices],
                **options,
            )
        expected, expected_valid, _ = predict_probability(model, directory / "town.tif", directory / "uncut")
        actual, valid, actual_transform = predict_probability(model, directory / "tiles", directory / "joined", "town")

    assert (~transform @ actual_transform).almost_equals(Affine.identity(), 1e-3)
    np.testing.assert_equal(valid, expected_valid)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", "mask"), ("uint8", 0), ("uint8", 200), ("uint16", 65535), ("float32", np.nan)]
)
@settings(max_examples=4)
@given(windows=generate_cuts(), grid=st.sampled_from(GRIDS), model_index=st.integers(0, 1))
def test_mosaic_equals_the_uncut_scene(models, dtype, nodata, windows, grid, model_index):
    pixels = generate_noise(*MOSAIC_SHAPE).astype(dtype)
    valid = np.add(*np.indices(MOSAIC_SHAPE)) >= 40
    options = {}
    if nodata == "mask":
        options["mask"] = valid
    else:
        pixels[~valid] = options["nodata"] = nodata

    assert_mosaic_equals_uncut_scene(models[model_index], pixels, windows, *grid, **options)


@pytest.mark.parametrize(("blank_values", "nodata"), [((255, 255), None), ((255, 0), None), ((255, 0), 0)])
def test_mosaic_keeps_valid_pixels_that_have_the_color_of_a_blank_area(models, blank_values, nodata):
    pixels = generate_noise(*MOSAIC_SHAPE)
    pixels[:40, :40], pixels[-40:, :40] = blank_values
    pixels[50:55, 60:70] = 255  # a saturated roof
    windows = [Window(0, 0, 80, 90), Window(80, 0, 50, 90)]

    assert_mosaic_equals_uncut_scene(models[0], pixels, windows, *GRIDS[0], nodata=nodata)
