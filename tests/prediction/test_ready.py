from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, save_image

import roadseg
from roadseg.data.synthetic import generate_scene


@pytest.fixture(scope="module")
def model():
    return roadseg.load_model()


def test_ready_model_is_the_default_and_finds_roads(cli):
    pixels, mask = generate_scene(4, 420, 610)
    assert "research and evaluation" in cli("predict", save_image(Path("photo.png"), pixels), "-o", "out")
    expected, actual = mask > 0, load_image("out/photo_mask.png") > 0
    f1 = 2 * (expected & actual).sum() / (expected.sum() + actual.sum())
    assert f1 > 0.6


def test_bundled_weights_are_under_6_mb():
    assert sum(path.stat().st_size for path in roadseg.READY_MODEL.parent.glob("*.onnx")) < 6e6


@pytest.mark.parametrize("color", [0, 3, 64, 100, 128, 190, 254, 255, (70, 110, 60), (30, 60, 120), (190, 160, 120)])
@pytest.mark.parametrize("noise_level", [0, 2])  # a uniform tile never reaches the network
def test_featureless_image_has_no_road(model, color, noise_level):
    image = np.random.default_rng(0).normal(color, noise_level, (200, 310, 3)).clip(0, 255).round().astype(np.uint8)
    assert model.predict(image).max() < 0.5
