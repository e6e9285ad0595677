"""A store that has been moved, copied or cleaned up, and the choice of the experiment."""

import shutil
from pathlib import Path

import pytest
from helpers import write_model

import roadseg
from roadseg.errors import TrackingError
from roadseg.tracking.client import create_client, get_tracking_uri
from roadseg.tracking.tracker import RunTracker

RESULTS = {"f1": 0.5, "best_epoch": 0, "overfit_epoch": None}


def start_run(key, stored_uri=None, run_id=None):
    directory = Path("runs", key)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yaml").write_text("seed: 0")
    write_model(directory / "model.onnx", stride=16)
    tracker = RunTracker(directory, key, key, None, stored_uri, run_id)
    tracker.start({}, {})
    return tracker


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture
def project(empty_database, tmp_path, monkeypatch):
    path = tmp_path / "old project"
    path.mkdir()
    shutil.copy(empty_database, path)
    monkeypatch.chdir(path)
    return path


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_relocated_project_uses_only_its_new_location(project, monkeypatch, relocate):
    finished, stopped = start_run("finished"), start_run("stopped")
    assert finished.finish([], RESULTS)
    new_project = project.with_name("new project ü")
    relocate(project, new_project)
    monkeypatch.chdir(new_project)
    old_files = list_files(project)

    resumed, new = start_run("stopped", stopped.public_uri, stopped.run_id), start_run("new")
    assert resumed.finish([], RESULTS)
    assert new.finish([], RESULTS)
    assert resumed.run_id == stopped.run_id
    for tracker in (finished, resumed, new):
        assert roadseg.load_model(f"runs:/{tracker.run_id}").metadata.stride == 16
    assert len(list(new_project.glob("mlruns/*/*/artifacts/model.onnx"))) == 3
    assert list_files(project) == old_files


def test_project_moved_without_its_artifacts_does_not_recreate_the_old_directory(project, monkeypatch):
    start_run("first")
    shutil.rmtree("mlruns")
    monkeypatch.chdir(project.rename(project.with_name("new")))
    assert start_run("second").finish([], RESULTS)
    assert not project.exists()


def test_database_outside_the_project_keeps_its_artifact_locations(project, tmp_path, monkeypatch):
    (tmp_path / "shared/mlruns/1").mkdir(parents=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.move('mlflow.db', tmp_path / 'shared')}")
    tracker = start_run("first")
    assert tracker.finish([], RESULTS)
    assert Path(create_client(get_tracking_uri()).get_run(tracker.run_id).info.artifact_uri).is_relative_to(project)


def test_run_that_gc_removed_is_logged_again(mlflow):
    from mlflow.cli import gc

    stopped = start_run("stopped")
    mlflow.delete_run(stopped.run_id)
    uri = get_tracking_uri()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        gc.main(["--backend-store-uri", uri], standalone_mode=False)
    resumed = start_run("stopped", stopped.public_uri, stopped.run_id)
    assert resumed.finish([{"val/f1": 0.25}], RESULTS)
    assert mlflow.get_run(resumed.run_id).data.metrics["val/f1"] == 0.25
    with pytest.raises(TrackingError):
        roadseg.load_model(f"runs:/{stopped.run_id}")


def test_experiment_id_variable_selects_the_experiment(mlflow, monkeypatch):
    experiment_id = mlflow.create_experiment("mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    assert mlflow.get_run(start_run("run").run_id).info.experiment_id == experiment_id


@pytest.mark.parametrize(("experiment_id", "name"), [("7", ""), ("text", ""), ("1", ""), ("0", "other")])
def test_unknown_deleted_or_conflicting_experiment_id_is_an_error(mlflow, monkeypatch, experiment_id, name):
    mlflow.delete_experiment(mlflow.create_experiment("deleted"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    with pytest.raises(TrackingError, match="MLFLOW_EXPERIMENT_ID"):
        start_run("run")
