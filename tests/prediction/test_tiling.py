import itertools
from unittest import mock

import cv2
import numpy as np
import pytest
from helpers import save_image
from hypothesis import example, given
from hypothesis import strategies as st
from rasterio.windows import Window

from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import CELL_PX, Resampler, fill_nodata
from roadseg.geo.source import RasterSource
from roadseg.prediction import tiles, tiling
from roadseg.prediction.predictors import FunctionPredictor

SIDES_PX = st.one_of(st.integers(1, 70), st.integers(250, 900))
CELLS_PX = st.sampled_from([40, 64, 85, 128, 171])
UNTILED_PX = 10**5


def generate_noise(height, width):
    return np.random.default_rng(0).integers(1, 255, (height, width, 3), np.uint8)


def get_red(tile):
    return tile[..., 0] / np.float32(255)


def blur_red(tile):
    return cv2.blur(get_red(tile), (21, 21))


def predict_scene(scene, resampler, max_tile_px, window=None, predict_tile=blur_red, batch_size=1):
    predictor = FunctionPredictor(predict_tile, 32, max_tile_px, batch_size)
    with mock.patch.object(tiling, "CHUNK_PX", UNTILED_PX if max_tile_px == UNTILED_PX else 300):
        return tiling.assemble_window(scene, window or scene.window, resampler, predictor)


@given(SIDES_PX, SIDES_PX, CELLS_PX, CELLS_PX, st.sampled_from([384, 448]), st.integers(1, 3), st.data())
def test_tiled_prediction_equals_untiled(height, width, cell_width, cell_height, max_tile_px, batch_size, data):
    resampler = Resampler(cell_width, cell_height)
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    window = Window(left, top, data.draw(st.integers(1, width - left)), data.draw(st.integers(1, height - top)))
    with RasterReader.from_array(generate_noise(height, width)) as scene:
        expected = predict_scene(scene, resampler, UNTILED_PX)
        actual = predict_scene(scene, resampler, max_tile_px, batch_size=batch_size)
        np.testing.assert_allclose(actual, expected, atol=2e-3)
        np.testing.assert_allclose(
            predict_scene(scene, resampler, max_tile_px, window), expected[window.toslices()], atol=2e-3
        )


@given(
    st.integers(1, 500_000), st.integers(3, 900), st.sampled_from([1, 8, 24, 32, 128]), st.sampled_from([1024, 2560])
)
def test_spans_have_one_padded_length_and_partition_the_axis(length, cell_px, stride, max_tile_px):
    spans = tiles.plan_spans(length, cell_px, stride, max_tile_px)
    assert len({-(-span.length_px // stride) for span in spans}) == 1
    assert (spans[0].output_range[0], spans[-1].output_range[1]) == (0, length)
    for span, next_span in itertools.pairwise(spans):
        start, next_start = (item.input_range[0] * CELL_PX / cell_px for item in (span, next_span))
        assert next_start % stride == 0
        assert start + span.length_px - next_start >= tiles.OVERLAP_PX
        assert span.output_range[0] < span.output_range[1] == next_span.output_range[0]


@pytest.mark.parametrize("cell_px", [40, 64, 85, 171])
def test_resampling_does_not_shift_a_road(cell_px):
    shifts_px = []
    for start in range(100, 116):  # rounding moves an edge slightly to either side, depending on its position
        image = np.full((300, 260, 3), 20, np.uint8)
        image[start : start + 40] = image[:, start : start + 40] = 235
        with RasterReader.from_array(image) as scene:
            probability = predict_scene(scene, Resampler(cell_px, cell_px), 384, predict_tile=get_red)
        for profile in (probability[:, 0], probability[0]):
            center = np.average(np.arange(len(profile)), weights=profile - 20 / 255)
            shifts_px.append(center - (start + 19.5))
    assert np.abs(np.reshape(shifts_px, (-1, 2)).mean(axis=0)).max() < 0.05
    assert np.abs(shifts_px).max() < 0.3


def test_disagreeing_tiles_are_blended_smoothly():
    image = np.full((576, 576, 3), 1, np.uint8)
    image[0, 192] = image[192, 0] = 255  # the first pixels of two of the four tiles

    def repeat_first_pixel(tile):
        return np.full(tile.shape[:2], tile[0, 0, 0] > 1, np.float32)

    with RasterReader.from_array(image) as scene:
        probability = predict_scene(scene, Resampler(64, 64), 384, predict_tile=repeat_first_pixel)
    assert probability[::575, ::575].tolist() == [[0, 1], [1, 0]]
    assert max(np.abs(np.diff(probability, axis=axis)).max() for axis in (0, 1)) < 0.06


@given(st.integers(0, 1300), CELLS_PX)
@example(676, 85)  # 8-bit weights made partly valid working pixels up to 3 levels too dark
def test_nodata_is_zero_and_does_not_affect_its_neighbors(tmp_path_factory, edge, cell_px):
    valid = np.add(*np.indices((600, 700))) >= edge
    path = save_image(tmp_path_factory.mktemp("nodata") / "a.tif", valid * np.uint8(204), nodata=0)
    tile_minima = []

    def record_minimum(tile):
        tile_minima.append(tile.min())
        return get_red(tile)

    with RasterSource(str(path)).open() as scene:
        probability = predict_scene(scene, Resampler(cell_px, cell_px), 768, predict_tile=record_minimum)
    assert not probability[~valid].any()
    if edge < 1280:  # otherwise too few valid pixels remain to fill a working pixel
        assert np.abs(probability[valid] - 0.8).max() < 0.01
    assert all(minimum >= 202 for minimum in tile_minima)


def test_tiles_without_valid_pixels_are_not_predicted(tmp_path):
    image = np.zeros((300, 1000), np.uint8)
    image[:, :100] = 204
    predict_tile = mock.Mock(side_effect=get_red)
    with RasterSource(str(save_image(tmp_path / "a.tif", image, nodata=0))).open() as scene:
        predict_scene(scene, Resampler(64, 64), 384, predict_tile=predict_tile)
    assert predict_tile.call_count == 1


def test_single_nodata_pixel_is_kept_after_downsampling(tmp_path):
    image = np.full((700, 800), 204, np.uint8)
    image[333, 444] = 0
    with RasterSource(str(save_image(tmp_path / "a.tif", image, nodata=0))).open() as scene:
        assert np.argwhere(predict_scene(scene, Resampler(2048, 2048), 384) < 0.79).tolist() == [[333, 444]]


def test_nodata_is_filled_by_reflection():
    pixels, valid = generate_noise(300, 12), np.ones((300, 12), bool)
    valid[:, 8:] = False
    np.testing.assert_equal(fill_nodata(pixels, valid), np.pad(pixels[:, :8], ((0, 0), (0, 4), (0, 0)), "reflect"))
