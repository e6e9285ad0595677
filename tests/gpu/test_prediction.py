"""Prediction on a real GPU. It needs onnxruntime-gpu."""

from pathlib import Path

import numpy as np
import pytest
from helpers import REPO, UTM, load_image, save_image, start_process, wait_for_process

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.prediction.model import READY_FLOAT_MODEL, Model

pytestmark = pytest.mark.gpu

TILED_IMAGE = np.tile(generate_scene(0, 700, 900)[0].clip(1, 254), (5, 4, 1))  # several tiles on each axis


def compute_agreement(first_probability, second_probability):
    assert (second_probability > 0.5).any()
    return ((first_probability > 0.5) == (second_probability > 0.5)).mean()


@pytest.mark.parametrize("path", [READY_FLOAT_MODEL, REPO / "tests/stored/1/model.onnx"], ids=["ready", "stored"])
@pytest.mark.parametrize(
    ("image", "tta"), [(TILED_IMAGE, False), (TILED_IMAGE[:333, :517], True)], ids=["tiled", "tta"]
)
def test_cuda_mask_agrees_with_the_cpu(path, image, tta):
    model = Model(path)
    assert model.uses_cuda
    assert compute_agreement(model.predict(image, tta=tta), Model(path, device="cpu").predict(image, tta=tta)) > 0.999


def test_command_on_cuda_agrees_with_the_int8_model_on_the_cpu(cli):
    image = TILED_IMAGE[:1500, :1700]
    assert "on CUDA" in cli("predict", save_image(Path("a.tif"), image, **UTM), "-o", "out")
    cpu_probability = Model(roadseg.READY_MODEL, device="cpu").predict(image, pixel_size_m=0.5)
    assert compute_agreement(load_image("out/a_mask.tif") / 255, cpu_probability) > 0.99


def test_hidden_gpu_falls_back_to_the_cpu_with_one_line():
    save_image(Path("a.png"), TILED_IMAGE[:420, :610])
    process = start_process("predict.py", "a.png", "-o", "out", env={"CUDA_VISIBLE_DEVICES": "-1"})
    exit_code, text = wait_for_process(process)
    assert exit_code == 0, text
    assert sum("CUDA" in line or "GPU" in line for line in text.splitlines()) == 1, text
    assert load_image("out/a_mask.png").any()
