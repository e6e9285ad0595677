import shutil
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    FAST_TRAIN_OVERRIDES,
    UTM,
    load_image,
    read_json,
    save_image,
    start_process,
    wait_for_process,
    write_dataset,
)
from sklearn.metrics import f1_score

import roadseg
from roadseg.data.config import DataConfig
from roadseg.data.synthetic import generate_scene
from roadseg.errors import DataError, TrainingError
from roadseg.training import RoadSegmentationModule
from roadseg.training.data_loading import load_index
from roadseg.training.export import convert_to_input

pytestmark = pytest.mark.usefixtures("mlflow")

MODELS = sorted(path.name.removesuffix(".yaml") for path in (resources.files("roadseg.conf") / "model").iterdir())
SLOW_MARKS = dict.fromkeys(["segnet", "segnet_connected", "segnet_gate"], pytest.mark.slow)
EPOCH_METRICS = ["lr", "train/loss", "train/spatial_loss", "val/spatial_loss", "val/accuracy", "val/f1", "val/iou"]


def train(*overrides):
    return roadseg.train("data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, *overrides)


def get_run_id():
    return read_json("run/run.json")["mlflow_run_id"]


def get_mask_paths(side):
    """Return the masks that the default split puts on `side`."""
    config = DataConfig(root="data")
    return [Path(region.record.pair.label.path) for region in getattr(config.create_split(load_index(config)), side)]


@pytest.mark.parametrize("model", [pytest.param(name, marks=SLOW_MARKS.get(name, ())) for name in MODELS])
def test_every_model_learns_and_its_score_can_be_verified(cli, mlflow, model):
    write_dataset(Path("data"), 15, shape=(150, 170))
    metrics = train(f"model={model}", "trainer.epoch_samples=280")
    names = read_json("run/split.json")
    assert metrics == read_json("run/metrics.json")
    assert (len(names["train"]), len(names["val"])) == (12, 3)
    assert metrics["f1"] > (0.5 if model == "logistic" else 0.65)  # predicting road everywhere scores about 0.35

    cli("predict", *(f"data/{name}" for name in names["val"]), "-o", "out", "--model", f"runs:/{get_run_id()}")
    stems = [Path(name).stem for name in names["val"]]
    truth = np.ravel([load_image(f"data/masks/{stem}.png") > 0 for stem in stems])
    predicted = np.ravel([load_image(f"out/{stem}_mask.png") > 0 for stem in stems])
    assert f1_score(truth, predicted) == pytest.approx(metrics["f1"], abs=1e-9)
    curve = [metric.value for metric in mlflow.get_metric_history(get_run_id(), "val/f1")]
    assert metrics["f1"] == pytest.approx(max(curve), abs=0.002)


def test_default_run_uses_synthetic_scenes_and_is_tracked(cli, mlflow):
    assert "synthetic scenes" in cli("train", "model=segnet_gate", *FAST_TRAIN_OVERRIDES)
    (directory,) = Path("runs").iterdir()
    expected_files = {"config.yaml", "split.json", "metrics.json", "model.onnx", "report.html"}
    assert expected_files | {"best.ckpt", "last.ckpt"} <= {path.name for path in directory.iterdir()}
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("roadseg").experiment_id])
    assert (run.info.status, run.data.params["optimizer.name"]) == ("FINISHED", "shampoo")
    assert run.info.run_name.startswith("segnet_gate")
    assert expected_files | {"images", "curves.png"} <= {
        artifact.path for artifact in mlflow.list_artifacts(run.info.run_id)
    }
    for key in [*EPOCH_METRICS, "gate/1", "gate/4"]:
        assert [metric.step for metric in mlflow.get_metric_history(run.info.run_id, key)] == [0, 1]
    assert run.data.metrics["f1"] == read_json(directory / "metrics.json")["f1"]
    page = (directory / "report.html").read_text()
    assert page.count("src=") == page.count('src="data:image') > 8


@pytest.mark.slow
def test_early_stopping_exports_the_best_epoch_and_reports_overfitting(mlflow, data):
    for path in get_mask_paths("val"):  # the better the network learns, the worse it now validates
        save_image(path, np.roll(load_image(path), (40, 50), (0, 1)))
    metrics = train("trainer.max_epochs=30", "trainer.epoch_samples=64", "trainer.patience=4")
    losses = [metric.value for metric in mlflow.get_metric_history(get_run_id(), "val/spatial_loss")]
    assert len(losses) == metrics["best_epoch"] + 5
    assert metrics["overfit_epoch"] == np.argmin(losses) == mlflow.get_run(get_run_id()).data.metrics["overfit_epoch"]
    assert torch.load("run/best.ckpt", weights_only=True)["epoch"] == metrics["best_epoch"]

    image = generate_scene(0, 64, 96)[0]
    module = RoadSegmentationModule.load_from_checkpoint("run/best.ckpt").eval()
    expected = module(convert_to_input(torch.tensor(image)[None])).sigmoid()[0, 0].detach()
    np.testing.assert_allclose(roadseg.load_model("run").predict_tile(image), expected, atol=1e-3)


def test_run_without_validation_has_no_scores(data):
    assert train("data.val_fraction=0") == {"best_epoch": 1, "overfit_epoch": None}
    names = read_json("run/split.json")
    assert (len(names["train"]), names["val"]) == (10, [])


@pytest.mark.slow
def test_leaky_split_is_marked_everywhere(cli, mlflow):
    write_dataset(Path("data"), 2)
    overrides = ["experiment=paper", "data.leaky_split=true", "trainer.max_epochs=1", "augment.crop_px=64"]
    assert "This run leaks" in cli("train", "data.root=data", "run_dir=run", *overrides)
    assert mlflow.get_run(get_run_id()).data.tags["leaks"] == "true"
    assert "This run leaks" in Path("run/report.html").read_text()
    assert "LEAKS" in cli("compare")


@pytest.mark.slow
def test_model_of_a_16_bit_scene_remembers_how_to_read_it(cli):
    pixels, mask = map(np.hstack, zip(*(generate_scene(seed, 200, 100) for seed in range(5)), strict=True))
    save_image(Path("data/images/<script>.tif"), np.dstack([pixels, pixels]) * np.uint16(8), **UTM)
    save_image(Path("data/masks/<script>.png"), mask)
    metrics = train("data.bands=4,5,6", "trainer.epoch_samples=160")
    assert read_json("run/split.json")["val"] == ["images/<script>.tif#xywh=0,0,96,200"]
    assert "<script>" not in Path("run/report.html").read_text()
    assert roadseg.load_model("run").metadata.pixel_size_m == pytest.approx(0.5, abs=0.001)
    cli("predict", "data/images", "-o", "out", "--model", "run")
    predicted = load_image("out/<script>_mask.tif")[:, :96] > 0
    assert predicted.any()
    assert f1_score(mask[:, :96].ravel() > 0, predicted.ravel()) == pytest.approx(metrics["f1"], abs=1e-9)


@pytest.mark.parametrize("name", ["l'été [1] (a=b), c & ~d", "2024_01", "${oc.env:HOME} \\"])
@pytest.mark.slow
def test_paths_are_taken_literally(cli, data, name):
    shutil.move(data, name)
    cli("train", f"data.root={name}", f"run_dir={name} run", "model=logistic")
    assert yaml.safe_load(Path(f"{name} run/config.yaml").read_bytes())["data"]["root"] == str(Path(name).absolute())
    assert "finished already" in cli("train", f"resume={name} run")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.root=nowhere", "nowhere does not exist"),
        ("data.root=", "data.root= is not allowed"),
        ("model=segnet_gated", "choose from"),
        ("data.rooot=x", "did you mean data.root?"),
        ("data.val_fraction=1.5", "less than 1"),
        ("data.fold=7", "0, 1, 2, 3 or 4"),
        ("data.fold=0,1", "add -m"),
        ("minutes=0", "greater than 0"),
        ("data.leaky_split=true", "experiment=paper"),
        ("nonsense", "key=value"),
        ("epochs=3", "did you mean trainer.max_epochs?"),
        ("trainer.fast_dev_run=true", "+trainer.fast_dev_run="),
        ("--minutes", "did you mean minutes=VALUE?"),
        (".", "did you mean data.root=.?"),
        ("model.widths=[8]", "3 or 4 positive"),
        ("experiment=paper trainer.epoch_samples=100", "trainer.epoch_samples has no effect"),
    ],
)
def test_invalid_setting_is_refused_before_any_work(cli, argument, message):
    assert cli("train", *argument.split(), fails=message).startswith("error: ")
    assert not Path("runs").exists()


def test_terminal_gets_a_status_line_before_the_data_is_read(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli("train", "data.root=nowhere", fails="does not exist").startswith("Loading")


@pytest.mark.parametrize("command", [["check", "data"], ["train", "data.root=data"]], ids=["check", "train"])
def test_every_data_error_is_listed(cli, data, command):
    (data / "masks/0.png").unlink()
    save_image(data / "masks/1.png", np.zeros((5, 7), np.uint8))
    (data / "images/2.png").write_bytes((data / "images/2.png").read_bytes()[:-3000])
    save_image(data / "images/3.png", np.ones((96, 128), np.uint16))
    output = cli(*command, fails="4 errors")
    assert all(name in output for name in ("images/0.png", "masks/1.png", "images/2.png", "images/3.png"))


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_existing_directory_is_not_overwritten(cli, data, flags):
    names = sorted(data.rglob("*"))
    cli("train", *flags, "run_dir=data", fails="not an empty directory")
    assert sorted(data.rglob("*")) == names


def test_diverged_run_fails(mlflow, data):
    with pytest.raises(TrainingError, match=r"optimizer.lr"):
        train("optimizer.lr=1e30")
    assert mlflow.get_run(get_run_id()).info.status == "FAILED"
    assert not Path("run/model.onnx").exists()


def test_out_of_memory_names_the_settings_to_lower(data, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(RoadSegmentationModule, "compute_losses", fail)
    with pytest.raises(TrainingError, match=r"trainer.batch_size \(now 8\)"):
        train()


def test_deleted_experiment_does_not_block_training(mlflow, data):
    mlflow.delete_experiment(mlflow.create_experiment("roadseg"))
    train("model=logistic")
    assert len(mlflow.search_runs([mlflow.get_experiment_by_name("roadseg").experiment_id])) == 1


def test_minutes_takes_precedence_over_epochs(data):
    train("trainer.max_epochs=1", "trainer.epoch_samples=8", "data.val_fraction=0", "minutes=0.001")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    assert checkpoint["epoch"] > 0
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0


def test_check_does_not_import_torch(data):
    program = "from roadseg.cli.main import main; main()"
    exit_code, output = wait_for_process(start_process("-Ximporttime", "-c", program, "check", data))
    assert exit_code == 0
    assert " torch" not in output


@pytest.mark.parametrize(("side", "name"), [("train", "training"), ("val", "validation")])
def test_side_of_the_split_without_road_is_refused(data, side, name):
    for path in get_mask_paths(side):
        save_image(path, np.zeros((96, 128), np.uint8))
    with pytest.raises(DataError, match=f"the {name} area has no labeled road"):
        train()


@pytest.mark.slow
def test_own_outputs_inside_the_data_are_not_trained_on(cli, data):
    cli("train", "run_dir=data/runs/first", "model=logistic")
    cli("predict", "data/images", "-o", "data/images/out", "--model", "data/runs/first", "--overlay")
    cli("check", "data", "-o", "data/checks/sheet.jpg")
    assert "Pairs       10," in cli("check", "data")
