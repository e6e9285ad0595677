"""Choosing the MLflow experiment, and linking to it."""

import json
import os
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from roadseg.errors import TrackingError
from roadseg.tracking.client import get_database_path, redact_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_EXPERIMENT_NAME = "roadseg"
LOCAL_UI_URL = "http://127.0.0.1:5000"
RUNS_VIEW_KEY = "roadseg"
RUNS_VIEW = {
    "orderByKey": "metrics.`f1`",
    "orderByAsc": False,
    "selectedColumns": ["metrics.`f1`", "metrics.`overfit_epoch`", "tags.`overfits`"],  # few, so that all are visible
}


def get_or_create_experiment(client: "MlflowClient", uri: str) -> str:
    """Return the id of the experiment that `MLFLOW_EXPERIMENT_ID` or `MLFLOW_EXPERIMENT_NAME` selects, or of roadseg's.

    Args:
        client: A client of the store.
        uri: The URI of the store.

    Raises:
        TrackingError: `MLFLOW_EXPERIMENT_ID` is unknown or deleted, or contradicts `MLFLOW_EXPERIMENT_NAME`.
    """
    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        _validate_experiment_id(client, experiment_id)
        return experiment_id
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT_NAME
    database_path = get_database_path(uri)
    with FileLock(f"{database_path}.lock") if database_path else nullcontext():
        return _get_or_create_named_experiment(client, name, is_private=database_path is not None)


def save_runs_view(client: "MlflowClient", experiment_id: str) -> None:
    """Store the order and the columns that the link of `format_ui_instructions` opens. A URL cannot select columns."""
    from mlflow.exceptions import MlflowException

    with suppress(MlflowException):  # a server may let a user add runs to an experiment, but not change it
        client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{RUNS_VIEW_KEY}", json.dumps(RUNS_VIEW))


def format_ui_instructions(uri: str, experiment_id: str) -> str:
    """Return a link to the experiment's runs in descending order of F1, after the command that starts the UI if needed.

    Args:
        uri: The URI of the store.
        experiment_id: The id of the experiment.
    """
    view = f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={RUNS_VIEW_KEY}"
    public_uri = redact_credentials(uri)
    if uri.startswith(("http://", "https://")):
        return f"open {public_uri.rstrip('/')}{view}"
    is_default_store = get_database_path(uri) == Path("mlflow.db").absolute()
    option = "" if is_default_store else f" --backend-store-uri {shlex.quote(public_uri)}"
    return f"run `mlflow ui{option}`, and open {LOCAL_UI_URL}{view}"


def _get_or_create_named_experiment(client: "MlflowClient", base_name: str, is_private: bool) -> str:
    """Return the id of the experiment. One that was deleted still holds its name.

    In the user's own database, the deleted experiment is renamed. On a server it may be someone else's, so it is left
    alone, and a numbered name is used.
    """
    from mlflow.exceptions import MlflowException

    name, number = base_name, 1
    while (experiment := client.get_experiment_by_name(name)) and experiment.lifecycle_stage == "deleted":
        if is_private:
            client.restore_experiment(experiment.experiment_id)  # only an active experiment can be renamed
            client.rename_experiment(experiment.experiment_id, f"{name} (deleted, {experiment.experiment_id})")
            client.delete_experiment(experiment.experiment_id)
        else:
            number += 1
            name = f"{base_name} {number}"
    if experiment:
        return str(experiment.experiment_id)
    try:
        return client.create_experiment(name)
    except MlflowException:
        experiment = client.get_experiment_by_name(name)  # a parallel job may have just created it
        if not experiment:
            raise
        return str(experiment.experiment_id)


def _validate_experiment_id(client: "MlflowClient", experiment_id: str) -> None:
    from mlflow.exceptions import MlflowException

    setting = f"MLFLOW_EXPERIMENT_ID={experiment_id}"
    try:
        experiment = client.get_experiment(experiment_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        raise TrackingError(f"{setting} is not an experiment of this store; correct or unset it") from error
    if experiment.lifecycle_stage == "deleted":
        raise TrackingError(f"{setting} names a deleted experiment; restore that, or unset the variable")
    expected_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment.name
    if experiment.name != expected_name:
        raise TrackingError(f"{setting} is {experiment.name}, but MLFLOW_EXPERIMENT_NAME={expected_name}; unset one")
