import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import UTM, load_image, save_image, write_model

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.errors import ModelError
from roadseg.prediction import ensemble

IMAGE = generate_scene(3, 237, 353)[0]


def write_job(directory, is_finished=True, **fields):
    directory.mkdir(parents=True)
    (directory / "run.json").write_text("{}")
    if is_finished:
        (directory / "metrics.json").write_text("{}")
    return write_model(directory / "model.onnx", **fields)


def compute_mean_probability(paths):
    return np.mean([roadseg.load_model(path).predict(IMAGE) for path in paths], axis=0)


@pytest.mark.parametrize("scales", [(0.5, 0.5, 0.5), (1, 0.25, 0.25)])
def test_command_averages_the_probabilities_of_its_models(cli, monkeypatch, scales):
    monkeypatch.setattr(ensemble, "WINDOW_PX", 200)
    paths = [write_model(f"{reach}.onnx", 3 * reach, scale=scale) for reach, scale in enumerate(scales)]
    save_image(Path("scene.png"), IMAGE)
    cli("predict", "scene.png", "-o", "out", "--probability", *(f"--model={path}" for path in paths))
    np.testing.assert_allclose(load_image("out/scene_probability.png"), 255 * compute_mean_probability(paths), atol=1)


def test_nodata_is_masked_when_scales_differ(cli):
    mask = np.full(IMAGE.shape[:2], 255, np.uint8)
    mask[:, :100] = 0
    save_image(Path("scene.tif"), IMAGE | np.uint8([160, 0, 0]), mask=mask, **UTM)
    models = ["--model", write_model("a.onnx"), "--model", write_model("b.onnx", scale=0.5)]
    assert "100% road" in cli("predict", "scene.tif", "-o", "out", *models)
    np.testing.assert_array_equal(load_image("out/scene_mask.tif"), mask)


def test_sweep_directory_stands_for_its_finished_jobs():
    paths = [write_job(Path("sweep/0")), write_job(Path("sweep/1"), reach=4, scale=0.5)]
    write_job(Path("sweep/2"), is_finished=False, reach=9)
    Path("sweep/multirun.yaml").touch()
    model = pickle.loads(pickle.dumps(roadseg.load_model("sweep")))
    np.testing.assert_allclose(model.predict(IMAGE), compute_mean_probability(paths), atol=1e-5)


def test_sweep_without_a_finished_job_is_an_error():
    write_job(Path("sweep/0"), is_finished=False)
    Path("sweep/multirun.yaml").touch()
    with pytest.raises(ModelError, match="no finished job"):
        roadseg.load_model("sweep")


def test_models_of_different_bands_cannot_be_combined():
    with pytest.raises(ModelError, match="bands"):
        roadseg.load_model([write_model("a.onnx"), write_model("b.onnx", bands=[4, 1, 2], band_count=4)])


def test_threshold_sets_the_mask(cli):
    save_image(Path("scene.png"), IMAGE)
    cli("predict", "scene.png", "-o", "out", "--model", write_model("a.onnx"), "--threshold", "0.3")
    np.testing.assert_array_equal(load_image("out/scene_mask.png") > 0, IMAGE[..., 0] / 255 > 0.3)


@pytest.mark.parametrize("arguments", [["--threshold", "0.3"], ["--model", "b.onnx"]])
def test_output_of_another_threshold_or_ensemble_is_not_taken_as_current(cli, arguments):
    save_image(Path("scene.png"), IMAGE)
    write_model("b.onnx", reach=2)
    command = ["predict", "scene.png", "-o", "out", "--model", write_model("a.onnx")]
    cli(*command)
    cli(*command, *arguments, fails="--overwrite")


@pytest.mark.parametrize("threshold", ["0", "1", "50", "nan", "half"])
def test_threshold_must_be_a_probability(cli, threshold):
    cli("predict", "scene.png", "-o", "out", "--threshold", threshold, fails="between 0 and 1")
