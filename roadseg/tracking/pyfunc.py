"""Logging a model file as an MLflow model, which can be registered and served.

roadseg is not on PyPI, where anyone could publish a package of that name. So the model's requirements never name it,
and the model carries a copy of roadseg's source for environments that lack it.
"""

import hashlib
import platform
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from roadseg import atomic
from roadseg.tracking.client import LOGGED_MODEL_FILE
from roadseg.tracking.lineage import get_source_tags

if TYPE_CHECKING:
    from mlflow import MlflowClient

MODEL_NAME = "model"
DIGEST_TAG = "roadseg.digest"
# The distributions that `roadseg.prediction.serving` imports.
REQUIREMENTS = (
    "affine",
    "cachetools",
    "filelock",
    "mlflow",
    "numpy",
    "onnxruntime",
    "opencv-python-headless",
    "pandas",
    "pillow",
    "pyproj",
    "rasterio",
)
BUNDLED_DIRECTORIES = (".", "geo", "prediction")
LOADER_MODULE = "roadseg_loader"
LOADER_SOURCE = """import os
import sys

sys.path.append(os.path.join(os.path.dirname(__file__), "roadseg.zip"))  # last, so that an installed roadseg is used

from roadseg.prediction.serving import load_served_model as _load_pyfunc
"""


def log_model(client: "MlflowClient", experiment_id: str, run_id: str, model_path: Path) -> str:
    """Log the model file at `model_path` as the MLflow model of a run, unless the run has that model already.

    Returns:
        The id of the logged model.
    """
    from mlflow.entities import LoggedModelOutput, LoggedModelStatus

    digest = hashlib.sha256(model_path.read_bytes()).hexdigest()
    run_models = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
    model = next((model for model in run_models if model.tags.get(DIGEST_TAG) == digest), None)
    if model and model.status == LoggedModelStatus.READY:
        return str(model.model_id)
    if not model:  # otherwise an outage interrupted its upload
        model = client.create_logged_model(experiment_id, MODEL_NAME, run_id, get_source_tags() | {DIGEST_TAG: digest})
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    with tempfile.TemporaryDirectory() as directory:
        save_model(model_path, Path(directory, MODEL_NAME), run_id, model.model_id)
        client.log_model_artifacts(model.model_id, str(Path(directory, MODEL_NAME)))
    client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_id)


def save_model(model_path: Path, directory: Path, run_id: str, model_id: str) -> None:
    """Write the MLflow model of the model file at `model_path` to the new `directory`.

    `mlflow.pyfunc.save_model` writes the same layout, but first spends over a second scanning the installed packages.
    """
    from mlflow.models import Model, ModelSignature
    from mlflow.pyfunc import add_to_model
    from mlflow.types import ColSpec, Schema

    atomic.write_file(directory / LOGGED_MODEL_FILE, model_path.read_bytes())
    atomic.write_file(directory / "code" / f"{LOADER_MODULE}.py", LOADER_SOURCE)
    _write_source_archive(directory / "code" / "roadseg.zip")
    _write_environment_files(directory)
    signature = ModelSignature(Schema([ColSpec("binary", "image")]), Schema([ColSpec("binary", "mask")]))
    model = Model(MODEL_NAME, run_id, signature=signature, model_id=model_id)
    add_to_model(model, LOADER_MODULE, LOGGED_MODEL_FILE, "code", conda_env="conda.yaml", python_env="python_env.yaml")
    model.save(str(directory / "MLmodel"))


def _write_environment_files(directory: Path) -> None:
    requirements = [_pin_requirement(name) for name in REQUIREMENTS]
    version = platform.python_version()
    python_env = {"python": version, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda_dependencies = [f"python={version}", "pip", {"pip": requirements}]
    conda_env = {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda_dependencies}
    atomic.write_file(directory / "requirements.txt", "\n".join(requirements) + "\n")
    atomic.write_file(directory / "python_env.yaml", yaml.safe_dump(python_env))
    atomic.write_file(directory / "conda.yaml", yaml.safe_dump(conda_env))


def _write_source_archive(path: Path) -> None:
    package_directory = Path(__file__).parents[1]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in BUNDLED_DIRECTORIES:
            for source_path in sorted((package_directory / name).glob("*.py")):
                archive.write(source_path, source_path.relative_to(package_directory.parent))


def _pin_requirement(name: str) -> str:
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"  # PyPI has no local versions
    except metadata.PackageNotFoundError:  # a variant is installed, such as onnxruntime-gpu
        return name
