"""The MLflow model of a run: loading, registering and serving it."""

import base64
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from helpers import REPO, UTM, load_image, save_image, start_process, wait_for_process, write_model
from mlflow import pyfunc, register_model
from mlflow.exceptions import MlflowException

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.errors import TrackingError
from roadseg.tracking.client import get_tracking_uri
from roadseg.tracking.pyfunc import REQUIREMENTS
from roadseg.tracking.tracker import RunTracker

RESULTS = {"f1": 0.5, "best_epoch": 0, "overfit_epoch": None}
CHAMPION = "models:/roads@champion"
SERVER_TIMEOUT_S = 180
WITHOUT_ROADSEG = """
import sys
from importlib.machinery import PathFinder
sys.modules.update(dict.fromkeys(sys.argv[3:]))  # importing these now fails
sys.meta_path[:] = sys.meta_path[: sys.meta_path.index(PathFinder) + 1]  # without the finder of an editable install
sys.path[:0] = [sys.argv[1] + "/code", sys.argv[1] + "/code/roadseg.zip"]
import pandas, roadseg, roadseg_loader
assert "roadseg.zip" in roadseg.__file__
model = roadseg_loader._load_pyfunc(sys.argv[1] + "/data/model.onnx")
with open(sys.argv[2], "rb") as image, open("served.tif", "wb") as mask:
    mask.write(model.predict(pandas.DataFrame({"image": [image.read()]}))["mask"][0])
"""


@pytest.fixture
def tracker(mlflow, monkeypatch):
    """Return the tracker of a finished run in `run`, whose model is registered as `CHAMPION`."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("run").mkdir()
    write_model("run/model.onnx", reach=2, scale=0.5, pixel_size_m=0.3)
    tracker = RunTracker(Path("run"), "name", "key", None, None, None)
    tracker.start({}, {})
    assert tracker.finish([], RESULTS)
    version = register_model(f"runs:/{tracker.run_id}/model", "roads")
    mlflow.set_registered_model_alias("roads", "champion", version.version)
    return tracker


def write_scene(name):
    return save_image(Path(name), generate_scene(1, 37, 153)[0], **(UTM if name.endswith(".tif") else {}))


def get_logged_models(client, tracker):
    return client.search_logged_models([client.get_run(tracker.run_id).info.experiment_id])


def test_pyfunc_and_registry_uri_give_the_masks_of_the_run_directory(cli, tracker):
    paths = [write_scene(name) for name in ("a.png", "b.jpg", "c.tif")]
    cli("predict", *paths, "-o", "expected", "--model", "run")
    cli("predict", *paths, "-o", "registered", "--model", CHAMPION)
    masks = pyfunc.load_model(CHAMPION).predict(pd.DataFrame({"image": [path.read_bytes() for path in paths]}))["mask"]
    for name, content in zip(("a_mask.png", "b_mask.png", "c_mask.tif"), masks, strict=True):
        expected = load_image(f"expected/{name}")
        Path(name).write_bytes(content)
        assert 0 < expected.mean() < 255
        np.testing.assert_array_equal(load_image(name), expected)
        np.testing.assert_array_equal(load_image(f"registered/{name}"), expected)


def test_pyfunc_rejects_content_that_is_not_an_image_file(tracker):
    vrt = b'<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    model = pyfunc.load_model(CHAMPION)
    for content in (b"", b"text", vrt):
        with pytest.raises(MlflowException) as error:
            model.predict(pd.DataFrame({"image": [content]}))
        assert error.value.get_http_status_code() == 400


def test_every_uri_loads_the_model_file_without_running_its_code(mlflow, tracker):
    (model,) = get_logged_models(mlflow, tracker)
    Path(model.artifact_location, "code/roadseg_loader.py").write_text("raise SystemExit")
    mlflow.log_artifact(tracker.run_id, write_model("other.onnx", stride=16))
    run_uri = f"runs:/{tracker.run_id}"
    uris = [CHAMPION, "models:/roads/1", model.model_uri, run_uri, f"{run_uri}/model", f"{run_uri}/model.onnx"]
    assert {roadseg.load_model(uri).digest for uri in uris} == {roadseg.load_model("run").digest}
    assert roadseg.load_model(f"{run_uri}/other.onnx").metadata.stride == 16
    with pytest.raises(TrackingError):
        roadseg.load_model("models:/roads@unknown")


def test_finishing_again_logs_no_second_model(mlflow, tracker):
    assert tracker.finish([], RESULTS)
    (model,) = get_logged_models(mlflow, tracker)
    assert (model.name, {metric.key: metric.value for metric in model.metrics}["f1"]) == ("model", 0.5)


@pytest.mark.slow
def test_model_predicts_with_only_its_requirements(cli, mlflow, tracker):
    (model,) = get_logged_models(mlflow, tracker)
    lines = Path(model.artifact_location, "requirements.txt").read_text().split()
    assert {line.partition("==")[0] for line in lines} == set(REQUIREMENTS)
    assert not {"roadseg", "torch"} & set(REQUIREMENTS)
    dependencies = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {re.match(r"[\w-]+", line)[0] for line in dependencies} - set(REQUIREMENTS)
    absent -= {re.match(r"[\w-]+", line)[0].lower() for line in metadata.requires("mlflow") if "extra" not in line}
    absent -= {"pydantic", "pyyaml", "jinja2"}  # mlflow-skinny and Flask require these
    distributions = metadata.packages_distributions()
    modules = [module for module, names in distributions.items() if {name.lower() for name in names} <= absent]
    assert "torch" in modules
    process = start_process("-c", WITHOUT_ROADSEG, model.artifact_location, write_scene("c.tif"), *modules)
    assert wait_for_process(process)[0] == 0
    cli("predict", "c.tif", "-o", "expected", "--model", "run")
    np.testing.assert_array_equal(load_image("served.tif"), load_image("expected/c_mask.tif"))


@pytest.mark.slow
def test_server_returns_the_mask_of_the_run_directory(cli, tracker):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        CHAMPION,
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    request = {"dataframe_records": [{"image": base64.b64encode(write_scene("a.png").read_bytes()).decode()}]}
    deadline = time.monotonic() + SERVER_TIMEOUT_S
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            while True:
                try:
                    response = requests.post(f"http://127.0.0.1:{port}/invocations", json=request, timeout=60)
                    break
                except requests.ConnectionError:
                    assert server.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.5)
        finally:
            os.killpg(server.pid, signal.SIGTERM)  # the server's own process group, with its workers
    Path("served.png").write_bytes(base64.b64decode(response.json()["predictions"][0]["mask"]))
    cli("predict", "a.png", "-o", "expected", "--model", "run")
    np.testing.assert_array_equal(load_image("served.png"), load_image("expected/a_mask.png"))
