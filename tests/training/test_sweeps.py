import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from helpers import FAST_TRAIN_OVERRIDES, read_json, start_process, wait_for_process

from roadseg.cli.sweeps import run_sweep_job
from roadseg.errors import TrainingError
from roadseg.overrides import compose_values
from roadseg.tracking.client import create_client, get_tracking_uri
from roadseg.training.run_directory import RunDirectory


def get_runs_by_name(client):
    runs = client.search_runs([client.get_experiment_by_name("roadseg").experiment_id], "tags.`roadseg.key` != ''")
    return {run.info.run_name: run for run in runs}


@pytest.mark.slow
def test_sweep_continues_after_job_failure(cli, mlflow, data):
    shutil.copytree(data, "a,b")
    arguments = ["-m", "data.root=a,b,nowhere,data", "run_dir=sweep", "model=logistic"]
    output = cli("train", *arguments, fails="1 of the sweep's jobs failed")
    assert "sweep/1, logistic root=nowhere: nowhere does not exist" in output
    runs = get_runs_by_name(mlflow)
    assert {name: run.info.status for name, run in runs.items()} == {
        "logistic root=a,b": "FINISHED",
        "logistic root=nowhere": "FAILED",
        "logistic root=data": "FINISHED",
    }
    assert {run.data.tags["sweep"] for run in runs.values()} == {"sweep"}
    assert "Left out: 1" in cli("compare", "--sweep", "last")


@pytest.mark.slow
def test_sweep_has_a_parent_run_with_its_summary_and_best_job(cli, mlflow, data):
    output = cli("train", "-m", "model=logistic", "data.fold=0,1", "data.root=data", "run_dir=sweep")
    parent = mlflow.get_run(read_json("sweep/sweep.json")["mlflow_run_id"])
    jobs = get_runs_by_name(mlflow).values()
    best_job = max(jobs, key=lambda job: job.data.metrics["f1"])
    assert [job.data.tags["mlflow.parentRunId"] for job in jobs] == [parent.info.run_id] * 2
    assert (parent.info.status, parent.data.tags["best_run_id"]) == ("FINISHED", best_job.info.run_id)
    assert parent.data.metrics["f1"] == best_job.data.metrics["f1"]
    assert {item.path for item in mlflow.list_artifacts(parent.info.run_id)} == {"summary.csv", "summary.png"}
    assert f"runs:/{best_job.info.run_id}" in output


@pytest.mark.slow
def test_interrupted_sweep_ends_its_parent_run(cli, mlflow, data, interrupt_after_first_epoch):
    cli("train", "-m", *FAST_TRAIN_OVERRIDES, "seed=0,1", "data.root=data", "run_dir=sweep", fails="were not run")
    assert mlflow.get_run(read_json("sweep/sweep.json")["mlflow_run_id"]).info.status == "KILLED"


@pytest.mark.slow
def test_job_of_a_sweep_scores_as_it_does_alone(cli, mlflow, data):
    overrides = [*FAST_TRAIN_OVERRIDES, "data.root=data", "trainer.epoch_samples=80"]
    cli("train", "-m", *overrides, "seed=1,0", "run_dir=sweep")
    cli("train", *overrides, "run_dir=alone")
    assert read_json("alone/metrics.json") == read_json("sweep/1/metrics.json") != read_json("sweep/0/metrics.json")


@pytest.mark.slow
def test_preempted_job_resumes_when_it_is_requeued(mlflow, data, interrupt_after_first_epoch):
    values, choices = compose_values(["data.root=data", *FAST_TRAIN_OVERRIDES])
    with pytest.raises(KeyboardInterrupt):
        run_sweep_job(RunDirectory(Path("sweep/0"), "job", choices, "sweep"), values)
    f1 = run_sweep_job(RunDirectory(Path("sweep/0"), "job", choices, "sweep"), values)
    assert f1 == read_json("sweep/0/metrics.json")["f1"]
    assert get_runs_by_name(mlflow)["job"].info.status == "FINISHED"


@pytest.mark.slow
def test_search_maximizes_f1(cli, mlflow, data):
    overrides = [*FAST_TRAIN_OVERRIDES, "trainer.epoch_samples=80", "data.root=data", "run_dir=sweep"]
    cli("train", "-m", "search=optuna", "hydra.sweeper.n_trials=2", *overrides)
    results = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert results["best_value"] == max(read_json(f"sweep/{job}/metrics.json")["f1"] for job in range(2))
    assert len({run.data.params["optimizer.lr"] for run in get_runs_by_name(mlflow).values()}) == 2


@pytest.mark.slow
def test_search_continues_after_a_failed_trial(cli, mlflow, monkeypatch):
    outcomes = [TrainingError("the loss became NaN"), {"f1": 0.5}, {"f1": 0.25}]
    monkeypatch.setattr("roadseg.cli.sweeps.start_run", Mock(side_effect=outcomes))
    cli("train", "-m", "search=optuna", "hydra.sweeper.n_trials=3", "run_dir=sweep", fails="1 of the sweep's jobs")
    assert yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"] == 0.5


@pytest.mark.slow
def test_search_in_which_every_trial_fails_lists_the_failures(cli, mlflow):
    arguments = ["-m", "search=optuna", "hydra.sweeper.n_trials=2", "data.root=nowhere"]
    assert "nowhere does not exist" in cli("train", *arguments, fails="2 of the sweep's jobs failed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "search=optuna", "data.val_fraction=0"], "drop data.val_fraction=0"),
        (["search=optuna"], "with -m"),
        (["-m", "resume=run"], "drop -m"),
    ],
)
def test_invalid_sweep_is_refused_before_it_has_a_directory(cli, arguments, message):
    cli("train", *arguments, fails=message)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_parallel_jobs_start_on_a_new_database(data):
    arguments = [
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "data.root=data",
        "model=logistic",
        "data.fold=0,1",
    ]
    exit_code, output = wait_for_process(start_process("train.py", "-m", *arguments))
    assert exit_code == 0, output
    runs = get_runs_by_name(create_client(get_tracking_uri()))
    assert {name: run.info.status for name, run in runs.items()} == {f"logistic fold={k}": "FINISHED" for k in (0, 1)}


@pytest.mark.slow
def test_ddp_makes_one_run_and_scores_each_image_once(mlflow, data):
    overrides = ["trainer.epoch_samples=240", "trainer.devices=2", "+trainer.strategy=ddp", "data.val_fraction=0.3"]
    process = start_process("train.py", "data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, *overrides)
    exit_code, output = wait_for_process(process)
    assert exit_code == 0, output
    assert output.count("epoch   1") == 1
    (run,) = get_runs_by_name(mlflow).values()
    curve = [metric.value for metric in mlflow.get_metric_history(run.info.run_id, "val/f1")]
    assert len(curve) == 2
    assert max(curve) == pytest.approx(read_json("run/metrics.json")["f1"], abs=5e-4)
    assert max(curve) > 0.3
