"""What each format version wrote must keep opening. Never regenerate these files; add a directory for a new version.

A directory holds synthetic data, a run that was stopped after its second epoch, the model file and the scores that the
run ended with, that model's mask of the first image, and the parameters, tags and metrics of four MLflow runs.
"""

import copy
import csv
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from helpers import load_image, read_json, score_stored_model
from mlflow.entities import Metric, Param

import roadseg
from roadseg.training import RoadDataModule, RoadSegmentationModule

pytestmark = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def test_stored_model_predicts_the_recorded_mask(cli, stored):
    cli("predict", stored / "data/images/0.jpg", "-o", "out", "--model", stored / "model.onnx")
    np.testing.assert_array_equal(load_image("out/0_mask.png"), load_image(stored / "mask_0.png"))


def test_stored_model_gives_its_recorded_score(stored):
    assert score_stored_model(stored) == pytest.approx(read_json(stored / "metrics.json")["f1"], abs=0.005)


def test_stored_checkpoint_loads_and_reproduces_its_score(stored):
    module = RoadSegmentationModule.load_from_checkpoint(stored / "stopped/best.ckpt")
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (metrics,) = trainer.validate(module, RoadDataModule(stored / "data", val_fraction=0.25), verbose=False)
    assert metrics["val/f1"] == pytest.approx(score_stored_model(stored), abs=1e-3)


def test_stored_run_resumes_with_its_optimizer_state_and_schedule(mlflow, stored, monkeypatch):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    checkpoint = torch.load("stopped/last.ckpt", weights_only=True)
    restored_states = []

    def record_optimizer_state(module):
        restored_states.append(copy.deepcopy(module.trainer.optimizers[0].state_dict()["state"]))

    monkeypatch.setattr(RoadSegmentationModule, "on_train_start", record_optimizer_state)
    metrics = roadseg.train("resume=stopped")
    stored_state = checkpoint["optimizer_states"][0]["state"]
    assert restored_states[0].keys() == stored_state.keys()
    for index, values in stored_state.items():
        for key, value in values.items():
            assert torch.equal(restored_states[0][index][key], torch.as_tensor(value)), (index, key)
    history = torch.load("stopped/last.ckpt", weights_only=True)["roadseg"]["history"]
    assert history[:2] == checkpoint["roadseg"]["history"]
    assert [row["lr"] for row in history[2:]] == pytest.approx([0.01 * (1 / 6) / 0.95], rel=0.01)  # the last third
    assert metrics["f1"] == pytest.approx(read_json("metrics.json")["f1"], abs=0.015)


@pytest.mark.parametrize("run_index", range(4))
@pytest.mark.slow
def test_repeat_of_stored_mlflow_run_joins_its_compare_group(cli, mlflow, stored, run_index):
    shutil.copytree(stored / "data", "data")
    stored_run = read_json(stored / "mlflow_runs.json")[run_index]
    run_id = mlflow.create_run(mlflow.create_experiment("roadseg"), tags=stored_run["tags"]).info.run_id
    mlflow.log_batch(
        run_id,
        metrics=[Metric(key, value, 0, 0) for key, value in stored_run["metrics"].items()],
        params=[Param(key, value) for key, value in stored_run["params"].items()],
    )
    mlflow.set_terminated(run_id)
    cli("train", *stored_run["overrides"])
    cli("compare", "--csv", "table.csv")
    with open("table.csv", encoding="utf-8-sig") as table:
        assert [row["runs"] for row in csv.DictReader(table)] == ["2"]
