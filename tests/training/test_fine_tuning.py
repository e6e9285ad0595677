import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import FAST_TRAIN_OVERRIDES, REPO, load_image, read_json, save_image, score_stored_model, write_dataset
from mlflow import register_model

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.errors import ConfigError, DataError, ModelError
from roadseg.training.provenance import set_properties

pytestmark = pytest.mark.usefixtures("mlflow")

VERSION_1 = REPO / "tests/stored/1"
SHAPE = (160, 160)


def train(*overrides, run_dir="run"):
    return roadseg.train("data.root=data", f"run_dir={run_dir}", *FAST_TRAIN_OVERRIDES, *overrides)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, empty_database):
    """Return a directory with `data/` and the run `first/`, which was trained on it."""
    directory = tmp_path_factory.mktemp("trained")
    shutil.copy(empty_database, directory / "mlflow.db")
    write_dataset(directory / "data", 5, shape=SHAPE, first=100)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        overrides = ["model.widths=[8,12,16]", "model.depth=0", "model.scale=0.5", "trainer.epoch_samples=320"]
        train(*overrides, run_dir="first")
    return directory


@pytest.fixture
def version_1_run():
    shutil.copytree(VERSION_1 / "stopped", "old/run")
    shutil.copytree(VERSION_1 / "data", "old/data")
    shutil.copy(VERSION_1 / "model.onnx", "old/run")
    config = Path("old/run/config.yaml")
    config.write_text(config.read_text().replace("root: data", f"root: {Path('old/data').absolute()}"))
    return Path("old/run")


def test_ready_model_improves_and_passes_on_its_license_notice(cli, data):
    output = cli(
        "train", "init=ready", "data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, "trainer.epoch_samples=96"
    )
    metrics = read_json("run/metrics.json")
    assert metrics["f1"] > metrics["initial/f1"] + 0.02
    assert f"Before  F1 {metrics['initial/f1']:.3f}" in output
    assert roadseg.load_model("run").metadata.license_notice == roadseg.load_model().metadata.license_notice != ""


@pytest.mark.parametrize(("pixel_size", "expected_scale"), [("null", 0.75), ("0.25", 0.375)])
@pytest.mark.slow
def test_scale_follows_the_initial_models_ground_resolution(data, pixel_size, expected_scale):
    train("init=ready", f"data.pixel_size={pixel_size}", "data.val_fraction=0", "+trainer.fast_dev_run=true")
    assert roadseg.load_model("run").metadata.scale == expected_scale


@pytest.mark.slow
def test_worse_result_is_not_exported(trained_run, data):
    metrics = train(f"init={trained_run / 'first'}", "optimizer.lr=3", "trainer.max_epochs=1")
    assert metrics["exported_initial_model"]
    assert metrics["f1"] == metrics["initial/f1"] > 0.5
    image = generate_scene(50, 64, 64)[0]
    np.testing.assert_array_equal(*(roadseg.load_model(run).predict(image) for run in ("run", trained_run / "first")))


@pytest.mark.slow
def test_images_that_an_ancestor_trained_on_are_not_validated_on(trained_run):
    write_dataset(Path("data"), 5, shape=SHAPE, first=200)
    train(f"init={trained_run / 'first'}", run_dir="second")
    shutil.rmtree("data")
    write_dataset(Path("data"), 2, shape=SHAPE)
    for index, name in enumerate(read_json(trained_run / "first/split.json")["train"]):  # flipped and renamed
        for kind in ("images", "masks"):
            pixels = load_image(trained_run / "data" / name.replace("images", kind))
            save_image(Path(f"data/{kind}/copy{index}.png"), pixels[::-1])
    train("init=second", "data.val_fraction=0.3")
    assert read_json("run/split.json")["val"] == ["images/0.png", "images/1.png"]


@pytest.mark.slow
def test_data_that_the_initial_model_has_trained_on_cannot_validate(trained_run):
    shutil.copytree(trained_run / "data", "data")
    for name in read_json(trained_run / "first/split.json")["val"]:
        Path("data", name).unlink()
        Path("data", name.replace("images", "masks")).unlink()
    with pytest.raises(DataError, match=r"data\.val_fraction=0"):
        train(f"init={trained_run / 'first'}")


@pytest.mark.parametrize("scheme", ["runs", "models"])
@pytest.mark.slow
def test_init_takes_an_mlflow_uri_and_keeps_its_bands(mlflow, data, monkeypatch, scheme):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.tracking_uri)
    first_metrics = train("model=segnet_gate", "trainer.epoch_samples=80", "data.bands=3,2,1", run_dir="first")
    uri = f"runs:/{read_json('first/run.json')['mlflow_run_id']}"
    if scheme == "models":
        mlflow.set_registered_model_alias("roads", "champion", register_model(f"{uri}/model", "roads").version)
        uri = "models:/roads@champion"
    assert train(f"init={uri}")["initial/f1"] == first_metrics["f1"]
    assert roadseg.load_model("run").metadata.bands == [3, 2, 1]


@pytest.mark.slow
def test_fine_tuning_resumes_without_the_original_model(trained_run, data, interrupt_after_first_epoch):
    shutil.copy(trained_run / "first/model.onnx", "start.onnx")
    with pytest.raises(KeyboardInterrupt):
        train("init=start.onnx")
    Path("start.onnx").unlink()
    assert roadseg.train("resume=run")["initial/f1"] > 0.5


@pytest.mark.parametrize("has_original_data", [True, False])
@pytest.mark.slow
def test_version_1_run_is_fine_tuned_and_its_training_images_do_not_validate(version_1_run, has_original_data):
    shutil.copytree("old/data", "data")
    if not has_original_data:
        shutil.rmtree("old/data")
    metrics = train(f"init={version_1_run}", "data.split_seed=1")
    assert read_json("run/split.json")["val"] == read_json(version_1_run / "split.json")["val"]
    assert metrics["initial/f1"] == pytest.approx(score_stored_model(VERSION_1), abs=1e-3)


@pytest.mark.slow
def test_version_1_run_is_found_through_mlflow(mlflow, version_1_run, data):
    run_id = mlflow.create_run("0", tags={"run_dir": str(version_1_run.absolute())}).info.run_id
    model = onnx.load(version_1_run / "model.onnx")
    set_properties(model, {"source_run": json.dumps(run_id)})
    onnx.save(model, "model.onnx")
    mlflow.log_artifact(run_id, "model.onnx")
    assert train(f"init=runs:/{run_id}")["initial/f1"] > 0.5


def test_version_1_model_file_alone_is_refused(data):
    with pytest.raises(ModelError, match=r"best\.ckpt"):
        train(f"init={VERSION_1 / 'model.onnx'}")


@pytest.mark.parametrize("override", ["model=segnet", "model.depth=3", "experiment=best"])
def test_init_with_another_network_is_refused(data, override):
    with pytest.raises(ConfigError, match="brings its own network"):
        train("init=ready", override)


@pytest.mark.slow
def test_model_file_cannot_name_a_program(trained_run, data):
    model = onnx.load(trained_run / "first/model.onnx")
    set_properties(model, {"network": json.dumps({"_target_": "os.mkdir", "path": "marker"})})
    onnx.save(model, "model.onnx")
    with pytest.raises(ModelError, match=r"os\.mkdir"):
        train("init=model.onnx")
    assert not Path("marker").exists()


def test_test_set_is_scored_as_evaluate_scores_it(cli, mlflow, data):
    write_dataset(Path("test"), 3, first=20)
    metrics = train("model=logistic", "data.test_root=test")
    cli("predict", "test/images", "-o", "out", "--model", "run")
    assert metrics["test/f1"] == pytest.approx(roadseg.evaluate("out", "test")["f1"], abs=1e-9)
    assert mlflow.get_run(read_json("run/run.json")["mlflow_run_id"]).data.metrics["test/f1"] == metrics["test/f1"]


def test_test_set_that_overlaps_the_data_is_refused():
    write_dataset(Path("data"), 5, shape=SHAPE)
    write_dataset(Path("test"), 2, shape=SHAPE, first=20)
    for kind in ("images", "masks"):
        save_image(Path(f"test/{kind}/copy.png"), np.rot90(load_image(f"data/{kind}/3.png")))
    with pytest.raises(DataError, match=r"1 images .*\(images/copy.png\)"):
        train("data.test_root=test")
    assert not Path("run").exists()
