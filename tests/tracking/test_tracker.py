import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import write_model

from roadseg.history import find_overfit_epoch
from roadseg.tracking.experiments import format_ui_instructions
from roadseg.tracking.tracker import RunTracker


@pytest.fixture
def tracker(mlflow):
    tracker = RunTracker(Path(), "name", "key", None, None, None)
    tracker.start({"data.root": "epfl/training"}, {"roadseg.data": "sampled", "roadseg.content": "complete"})
    return tracker


def get_steps(client, tracker):
    return [metric.step for metric in client.get_metric_history(tracker.run_id, "loss")]


def test_run_names_its_data_set_and_its_source(mlflow, tracker):
    run = mlflow.get_run(tracker.run_id)
    (dataset,) = (item.dataset for item in run.inputs.dataset_inputs)
    assert (dataset.name, dataset.digest) == ("epfl/training", "complete")
    assert run.data.tags["mlflow.source.name"] == "roadseg train"


def test_logging_does_not_wait_for_the_store(mlflow, tracker, monkeypatch):
    store_is_ready = threading.Event()
    log_batch = type(mlflow).log_batch

    def log_batch_when_ready(*arguments):
        assert store_is_ready.wait(timeout=30)
        log_batch(*arguments)

    monkeypatch.setattr(type(mlflow), "log_batch", log_batch_when_ready)
    for epoch in range(5):
        tracker.log_metrics({"loss": 1.0}, epoch)
    assert get_steps(mlflow, tracker) == []
    store_is_ready.set()
    tracker.flush()
    assert get_steps(mlflow, tracker) == [0, 1, 2, 3, 4]


def test_pickled_tracker_continues_the_run(mlflow, tracker):
    tracker.log_metrics({"loss": 1.0}, 0)
    copy = pickle.loads(pickle.dumps(tracker))
    copy.log_metrics({"loss": 0.5}, 1)
    copy.flush()
    assert get_steps(mlflow, tracker) == [0, 1]


def test_validation_images_are_logged_by_step(mlflow, tracker):
    for epoch in range(2):
        tracker.log_validation_image(np.zeros((8, 8, 3), np.uint8), epoch)
    tracker.flush()
    prefixes = {item.path.partition("+timestamp")[0] for item in mlflow.list_artifacts(tracker.run_id, "images")}
    assert prefixes == {"images/validation+step+0", "images/validation+step+1"}


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([0.5], "too few epochs to tell"), ([0.5] * 9, "no"), ([0.5, 0.4, 0.5, 0.6], "after epoch 1")],
)
def test_verdict_on_overfitting_needs_enough_epochs(mlflow, tracker, losses, expected):
    write_model("model.onnx")
    history = [{"val/f1": 0.5, "val/spatial_loss": loss} for loss in losses]
    assert tracker.finish(history, {"f1": 0.5, "best_epoch": 0, "overfit_epoch": find_overfit_epoch(losses)})
    assert mlflow.get_run(tracker.run_id).data.tags["overfits"] == expected


def test_link_to_a_server_has_no_credentials():
    instructions = format_ui_instructions("https://user:secret@mlflow.invalid/", "3")
    assert instructions.startswith("open https://mlflow.invalid/#/experiments/3/runs?")


def test_link_opens_a_stored_view_in_descending_order_of_f1(mlflow, tracker):
    view_key = tracker.ui_instructions.rpartition("viewStateShareKey=")[2]
    view = json.loads(mlflow.get_experiment_by_name("roadseg").tags[f"mlflow.sharedViewState.{view_key}"])
    assert (view["orderByKey"], view["orderByAsc"]) == ("metrics.`f1`", False)
