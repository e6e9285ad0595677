import json
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import FAST_TRAIN_OVERRIDES, load_image, read_json, save_image, start_process, wait_for_process

import roadseg
from roadseg.errors import ConfigError, DataError, ModelError, TrackingError
from roadseg.tracking.client import create_client, get_tracking_uri

pytestmark = pytest.mark.usefixtures("mlflow", "data")

OVERRIDES = ["data.root=data", *FAST_TRAIN_OVERRIDES]
DROPOUT_NETWORK = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 1), nn.Dropout(), nn.Conv2d(4, 1, 1))

    def readings(self):
        return {"bias": self[2].bias.detach().numpy()[0]}
"""


def get_curve(directory):
    run_id = read_json(f"{directory}/run.json")["mlflow_run_id"]
    metrics = create_client(get_tracking_uri()).get_metric_history(run_id, "val/spatial_loss")
    return [(metric.step, metric.value) for metric in metrics]


def get_logged_epochs(directory="run"):
    return [step for step, _ in get_curve(directory)]


def get_status(mlflow):
    return mlflow.get_run(read_json("run/run.json")["mlflow_run_id"]).info.status


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def signal_after_an_epoch(signal_number, *arguments):
    checkpoint = Path("run/last.ckpt")

    def get_modification_time():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None

    initial_time = get_modification_time()
    process = start_process("train.py", *arguments)
    while process.poll() is None and get_modification_time() == initial_time:
        time.sleep(0.01)
    process.send_signal(signal_number)
    exit_code, output = wait_for_process(process)
    assert exit_code, output
    return output


@pytest.fixture
def start_interrupted_run(interrupt_after_first_epoch):
    def start(*overrides):
        with pytest.raises(KeyboardInterrupt):
            roadseg.train(*OVERRIDES, "run_dir=run", *overrides)

    return start


@pytest.mark.slow
def test_run_killed_twice_ends_as_an_uninterrupted_one(mlflow):
    overrides = [*OVERRIDES, "trainer.max_epochs=6", "trainer.epoch_samples=96"]
    assert "roadseg train resume=run" in signal_after_an_epoch(signal.SIGTERM, *overrides, "run_dir=run")
    assert get_status(mlflow) == "KILLED"
    signal_after_an_epoch(signal.SIGKILL, "resume=run")
    assert get_status(mlflow) == "RUNNING"
    assert roadseg.train("resume=run") == roadseg.train(*overrides, "run_dir=uninterrupted")
    assert get_status(mlflow) == "FINISHED"
    assert get_curve("run") == get_curve("uninterrupted")


@pytest.mark.parametrize(
    "overrides", [["trainer.patience=5"], ["model=logistic", "model._target_=dropout.Network"]], ids=["fpn", "dropout"]
)
def test_resumed_run_repeats_an_uninterrupted_one(start_interrupted_run, monkeypatch, overrides):
    Path("dropout.py").write_text(DROPOUT_NETWORK)
    monkeypatch.syspath_prepend(Path.cwd())
    start_interrupted_run(*overrides, "trainer.max_epochs=3")
    metrics = roadseg.train("resume=run")
    assert metrics == roadseg.train(*OVERRIDES, *overrides, "trainer.max_epochs=3", "run_dir=uninterrupted")
    assert get_curve("run") == get_curve("uninterrupted")
    sys.modules.pop("dropout", None)


def test_resuming_a_finished_run_changes_nothing():
    metrics = roadseg.train(*OVERRIDES, "run_dir=run", "model=logistic")
    files = read_files("run")
    assert roadseg.train("resume=run") == metrics
    assert read_files("run") == files


@pytest.mark.slow
def test_changed_data_is_refused_until_it_is_restored(data, start_interrupted_run):
    start_interrupted_run()
    original = (data / "masks/3.png").read_bytes()
    save_image(data / "masks/3.png", load_image(data / "masks/3.png")[::-1])
    with pytest.raises(DataError, match="has changed"):
        roadseg.train("resume=run")
    (data / "masks/3.png").write_bytes(original)
    roadseg.train("resume=run")
    assert get_logged_epochs() == [0, 1]


@pytest.mark.parametrize(
    ("overrides", "error_type"), [(["resume=run", "optimizer.lr=1"], ConfigError), (["resume=data"], ModelError)]
)
def test_invalid_resume_is_refused(overrides, error_type):
    with pytest.raises(error_type):
        roadseg.train(*overrides)


@pytest.mark.slow
def test_run_resumes_from_another_working_directory(start_interrupted_run, monkeypatch):
    start_interrupted_run()
    with monkeypatch.context() as context:
        context.chdir("data")
        roadseg.train("resume=../run")
    assert get_logged_epochs() == [0, 1]


@pytest.mark.slow
def test_run_resumes_after_its_project_directory_has_moved(start_interrupted_run, monkeypatch, tmp_path):
    start_interrupted_run()
    sources = list(tmp_path.iterdir())
    (tmp_path / "moved").mkdir()
    for source in sources:
        shutil.move(source, tmp_path / "moved")
    monkeypatch.chdir("moved")
    roadseg.train("resume=run")
    assert get_logged_epochs() == [0, 1]


@pytest.mark.parametrize("deleted", ["run", "experiment"])
@pytest.mark.slow
def test_run_that_was_deleted_in_mlflow_is_logged_again(mlflow, start_interrupted_run, deleted):
    start_interrupted_run()
    run = mlflow.get_run(read_json("run/run.json")["mlflow_run_id"])
    if deleted == "run":
        mlflow.delete_run(run.info.run_id)
    else:
        mlflow.delete_experiment(run.info.experiment_id)
    roadseg.train("resume=run")
    assert (get_logged_epochs(), get_status(mlflow)) == ([0, 1], "FINISHED")


@pytest.mark.slow
def test_repeated_epoch_is_logged_once(start_interrupted_run):
    start_interrupted_run()
    Path("run/last.ckpt").unlink()
    roadseg.train("resume=run")
    assert get_logged_epochs() == [0, 1]


@pytest.mark.slow
def test_timed_run_resumes_with_the_time_that_it_had_left(start_interrupted_run):
    start_interrupted_run("minutes=60")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    checkpoint["roadseg"]["spent_s"] = 3599.0
    torch.save(checkpoint, "run/last.ckpt")
    roadseg.train("resume=run")  # takes an hour if the time spent is forgotten
    state = torch.load("run/last.ckpt", weights_only=True)["roadseg"]
    assert state["progress"] == 1
    assert state["spent_s"] > 3599


def test_tracking_outage_is_made_up_on_resume(mlflow, monkeypatch):
    log_batch = type(mlflow).log_batch

    def fail_after_first_epoch(client, run_id, metrics=(), **options):
        if any(metric.step for metric in metrics):
            raise ConnectionError("no route")
        return log_batch(client, run_id, metrics, **options)

    with monkeypatch.context() as outage:
        outage.setattr(type(mlflow), "log_batch", fail_after_first_epoch)
        assert "f1" in roadseg.train(*OVERRIDES, "trainer.max_epochs=3", "run_dir=run")
    assert get_logged_epochs() == [0]
    roadseg.train("resume=run")
    assert (get_logged_epochs(), get_status(mlflow)) == ([0, 1, 2], "FINISHED")


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("_target_: roadseg.networks.fpn.FPN", "_target_: os.mkdir\n  path: marker"),
        ("trainer:", "trainer:\n  logger: '${oc.create:{_target_:os.mkdir,path:marker}}'"),
    ],
)
@pytest.mark.slow
def test_stored_config_cannot_run_code(start_interrupted_run, original, replacement):
    start_interrupted_run()
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace(original, replacement))
    with pytest.raises(ModelError):
        roadseg.train("resume=run")
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("fields", "error_type"),
    [({"tracking_uri": "http://127.0.0.1:1"}, TrackingError), ({"format_version": 3}, ModelError)],
)
@pytest.mark.slow
def test_stored_server_or_newer_format_is_refused(start_interrupted_run, fields, error_type):
    start_interrupted_run()
    Path("run/run.json").write_text(json.dumps(read_json("run/run.json") | fields))
    with pytest.raises(error_type, match=r"MLFLOW_TRACKING_URI to that|upgrade roadseg"):
        roadseg.train("resume=run")


@pytest.mark.slow
def test_requeued_slurm_job_resumes(cli, start_interrupted_run, monkeypatch):
    start_interrupted_run()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming after epoch 0" in cli("train", *OVERRIDES, "run_dir=run")
