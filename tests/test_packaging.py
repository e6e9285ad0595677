"""The prediction-only installation. `.ci/check-predict-install` installs and runs it."""

import sys
import tomllib

import pytest
from helpers import REPO, write_model


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def test_requirements_are_those_of_the_complete_installation():
    complete, small = read_project(REPO), read_project(REPO / "packaging/predict")
    assert {*small["dependencies"], *small["optional-dependencies"]["cluster"]} < set(complete["dependencies"])
    assert (small["requires-python"], small["scripts"]) == (complete["requires-python"], complete["scripts"])


@pytest.mark.parametrize(
    ("library", "importer", "arguments", "command"),
    [
        ("hydra", "roadseg.cli.hydra_app", ["train"], "pip install ."),
        (
            "dask",
            "roadseg.prediction.cluster",
            ["predict", "a.tif", "-o", "out", "--model", "m.onnx", "--workers", "2"],
            "pip install './packaging/predict[cluster]'",
        ),
    ],
)
def test_missing_library_names_the_install_command(cli, monkeypatch, library, importer, arguments, command):
    write_model("m.onnx")
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, importer, raising=False)
    cli(*arguments, fails=command)
