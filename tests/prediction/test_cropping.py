from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from helpers import UTM, load_image, save_image, write_model

from roadseg.data.synthetic import generate_scene


@pytest.mark.parametrize("crop_px", [1, 2, 37])
def test_cropping_a_georeferenced_scene_changes_only_its_border(cli, crop_px):
    image, _ = generate_scene(0, 200, 260)
    save_image(Path("whole.tif"), image, **UTM)
    transform = UTM["transform"] @ Affine.translation(crop_px, crop_px)
    save_image(Path("cropped.tif"), image[crop_px:, crop_px:], crs=UTM["crs"], transform=transform)
    cli(
        "predict",
        "whole.tif",
        "cropped.tif",
        "-o",
        "out",
        "--probability",
        "--model",
        write_model("m.onnx", scale=0.4, crs_aligned=True),
    )
    expected = load_image("out/whole_probability.tif")[crop_px:, crop_px:].astype(int)
    assert np.abs(load_image("out/cropped_probability.tif") - expected)[8:, 8:].max() <= 1
