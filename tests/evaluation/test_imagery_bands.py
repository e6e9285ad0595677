"""Evaluating against a data set whose imagery is not red, green and blue."""

import rasterio
from helpers import UTM, save_image

import roadseg
from roadseg.data.synthetic import generate_scene


def test_evaluate_accepts_a_data_set_of_color_infrared_imagery(tmp_path):
    pixels, mask = generate_scene(0, 64, 96)
    with rasterio.open(save_image(tmp_path / "set/images/a.tif", pixels, **UTM), "r+") as raster:
        raster.descriptions = ("nir", "red", "green")
    save_image(tmp_path / "set/masks/a.tif", mask, **UTM)
    save_image(tmp_path / "out/a_mask.tif", mask, **UTM)

    assert roadseg.evaluate(tmp_path / "out", tmp_path / "set")["f1"] == 1
