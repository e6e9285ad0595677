"""Connecting to the MLflow store: `$MLFLOW_TRACKING_URI`, or else the `./mlflow.db` that plain `mlflow ui` opens."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock
from sqlalchemy import URL, make_url

from roadseg import atomic
from roadseg.errors import RoadsegError, TrackingError
from roadseg.parallel import count_available_cpus
from roadseg.telemetry import disable_telemetry
from roadseg.tracking.relocation import has_run, relocate_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

MLFLOW_DEFAULTS = {
    # With MLflow's own retries and timeout, an unreachable server would stall training for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
MAX_REASON_LENGTH = 300
MAX_TAG_LENGTH = 5000  # the lowest limit among MLflow's stores
DESCRIPTION_TAG = "mlflow.note.content"
PARENT_TAG = "mlflow.parentRunId"
LOGGED_MODEL_FILE = "data/model.onnx"  # within an MLflow model
CREATE_DATABASE_PROGRAM = f"from {__name__} import *; create_client(get_tracking_uri(), create_database=True)"


def format_sqlite_uri(path: Path) -> str:
    """Return the absolute URI of the SQLite database at `path`."""
    return URL.create("sqlite", database=str(path.absolute())).render_as_string()


def get_database_path(uri: str) -> Path | None:
    """Return the file of a SQLite `uri`, or None for any other store."""
    return Path(make_url(uri).database or "") if uri.startswith("sqlite:") else None


def get_tracking_uri() -> str:
    """Return the URI of the store that the user has chosen, with an absolute path if it is SQLite."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or format_sqlite_uri(Path("mlflow.db"))
    path = get_database_path(uri)
    return format_sqlite_uri(path) if path else uri


def select_run_store(stored_uri: str | None, directory: Path, run_id: str | None) -> str:
    """Return the URI of a run's store. A run directory may name a local database, but only the user may name a server.

    Args:
        stored_uri: The store that `run.json` names, if the run has begun.
        directory: The run directory.
        run_id: The MLflow run that `run.json` names.

    Raises:
        TrackingError: `stored_uri` is a server that the user has not named.
    """
    uri = get_tracking_uri()
    if not stored_uri or stored_uri == redact_credentials(uri):
        return uri
    stored_path = get_database_path(stored_uri)
    if not stored_path:
        raise TrackingError(f"{directory} is tracked at {stored_uri}; set MLFLOW_TRACKING_URI to that")
    # The project directory may have been moved or copied, and its database with it.
    nearby_paths = [ancestor / stored_path.name for ancestor in directory.resolve().parents]
    candidates = [*(path for path in nearby_paths if has_run(path, run_id)), stored_path, *nearby_paths]
    return next((format_sqlite_uri(path) for path in candidates if path.exists()), uri)


def redact_credentials(uri: str) -> str:
    """Return `uri` without its user name, password and query."""
    parts = urlsplit(uri)
    if not parts.netloc:
        return uri
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


@contextmanager
def wrap_mlflow_errors(uri: str) -> Iterator[None]:
    """Raise any error of the store at `uri` as a `TrackingError` whose message holds no credentials."""
    try:
        yield
    except RoadsegError:
        raise
    except Exception as error:  # from MLflow, SQLAlchemy, requests or a cloud's client
        public_uri = redact_credentials(uri)
        reason = str(error).replace(uri, public_uri)
        if password := urlsplit(uri).password:
            reason = reason.replace(password, "***")
        reason = reason.partition("\n")[0][:MAX_REASON_LENGTH]
        raise TrackingError(f"MLflow at {public_uri} failed; check it and MLFLOW_TRACKING_URI ({reason})") from error


def create_client(uri: str, create_database: bool = False) -> "MlflowClient":
    """Return a client of the store at `uri`. Import other parts of MLflow only after this call, which configures it.

    Raises:
        TrackingError: `uri` names a SQLite file that does not exist, and `create_database` is false.
    """
    disable_telemetry()
    for name, value in MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    path = get_database_path(uri)
    if path and not path.exists():
        if not create_database:
            raise TrackingError(
                f"{path} does not exist; run this in the directory where you trained, or set MLFLOW_TRACKING_URI"
            )
        with FileLock(f"{path}.lock"):  # a second process must not see a partial database, nor a kill leave one
            if not path.exists():
                with atomic.open_atomic_path(path) as temporary_path:
                    MlflowClient(format_sqlite_uri(temporary_path))._tracking_client.store.engine.dispose()
    client = MlflowClient(uri)
    if path and relocate_artifacts(path):
        from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

        _artifact_repos_cache.clear()  # this process may have used the old locations
    return client


@contextmanager
def create_database_concurrently() -> Iterator[None]:
    """Create the user's SQLite database, if it is missing, in another process while the block runs.

    That takes seconds of Python code, which a thread could not overlap with imports. If the process fails,
    `create_client` tries again and reports the error.
    """
    path = get_database_path(get_tracking_uri())
    if not path or path.exists() or count_available_cpus() == 1 or "torch" in sys.modules:  # nothing slow to overlap
        yield
        return
    command = [sys.executable, "-P", "-c", CREATE_DATABASE_PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


@contextmanager
def use_store(uri: str) -> Iterator["MlflowClient"]:
    """Yield a client of the store at `uri`, and point MLflow's module-level functions at that store meanwhile.

    Raises:
        TrackingError: The store does not exist, or a call to it failed.
    """
    with wrap_mlflow_errors(uri):
        client = create_client(uri)
        previous_uri = os.environ.get("MLFLOW_TRACKING_URI")
        os.environ["MLFLOW_TRACKING_URI"] = uri  # `mlflow.set_tracking_uri` cannot be undone without losing the user's
        try:
            yield client
        finally:
            del os.environ["MLFLOW_TRACKING_URI"]
            if previous_uri is not None:
                os.environ["MLFLOW_TRACKING_URI"] = previous_uri


def download_model(model_uri: str, directory: str) -> Path:
    """Download one model file, and none of the code that an MLflow model holds.

    Args:
        model_uri: `runs:/ID`, `runs:/ID/model`, `runs:/ID/ARTIFACT.onnx`, `models:/NAME@ALIAS`, `models:/NAME/VERSION`
            or `models:/MODEL_ID`.
        directory: The directory to write to.

    Returns:
        The path of the file.

    Raises:
        TrackingError: The store, the run, the model or the artifact does not exist.
    """
    with use_store(get_tracking_uri()) as client:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if model_uri.startswith("models:/"):
            return Path(get_artifact_repository(model_uri).download_artifacts(LOGGED_MODEL_FILE, directory))
        run_id, _, name = model_uri.removeprefix("runs:/").strip("/").partition("/")
        is_own_model = name in ("", "model")  # the run's artifact is the same file, and runs of version 0.1.0 have it
        return Path(client.download_artifacts(run_id, "model.onnx" if is_own_model else name, directory))
