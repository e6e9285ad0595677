"""Hydra's conventions: `+trainer.X`, and components from a `_target_`."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import FAST_TRAIN_OVERRIDES, load_image, read_json

import roadseg
from roadseg.errors import ConfigError, ModelError
from roadseg.training import RoadSegmentationModule
from roadseg.training.components import validate_stored_targets

pytestmark = pytest.mark.usefixtures("mlflow", "data")

CUSTOM_MODULE = """
from torch import nn

def create_network(activation):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), activation, nn.Conv2d(4, 1, 1))

class Faulty(nn.Module):
    def __init__(self, stride, error):
        super().__init__()
        self.stride, self.error = stride, error

    def forward(self, image):
        x = image[:, :1]
        if self.error == "shape":
            return x[..., ::2, ::2]
        return x + (9 if int(x.shape[2]) < 30 else -9)
"""


@pytest.fixture
def custom_module(monkeypatch):
    Path("custom.py").write_text(CUSTOM_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("custom", None)


def train(*overrides):
    roadseg.train("data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, *overrides)
    return torch.load("run/last.ckpt", weights_only=True)


def test_trainer_arguments_reach_lightning():
    checkpoint = train(
        "trainer.epoch_samples=80",
        "+trainer.limit_train_batches=6",
        "+trainer.accumulate_grad_batches=2",
        "+trainer.gradient_clip_val=0.5",
        "+trainer.check_val_every_n_epoch=2",
        "+trainer.precision=32-true",
    )
    assert checkpoint["global_step"] == 6
    assert ["val/f1" in row for row in checkpoint["roadseg"]["history"]] == [False, True]
    assert read_json("run/metrics.json")["best_epoch"] == 1


def test_fast_dev_run_exports_a_model():
    metrics = roadseg.train("data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, "+trainer.fast_dev_run=true")
    assert "f1" in metrics
    assert sorted(path.name for path in Path("run").glob("*.[oc][nk]*")) == ["model.onnx"]


def test_loss_optimizer_scheduler_and_callback_come_from_targets():
    checkpoint = train(
        "trainer.max_epochs=9",
        "loss._target_=torch.nn.BCEWithLogitsLoss",
        "optimizer._target_=torch.optim.SGD",
        "+optimizer.momentum=0.8",
        "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR",
        "+scheduler.gamma=0.5",
        "+callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping",
        "+callbacks.stop.monitor=val/spatial_loss",
        "+callbacks.stop.min_delta=100",
        "+callbacks.stop.patience=2",
    )
    history = checkpoint["roadseg"]["history"]
    assert [row["lr"] for row in history] == pytest.approx([0.01, 0.005, 0.0025])
    assert history[0]["train/loss"] == pytest.approx(history[0]["train/spatial_loss"], abs=0.01)  # so there is no Dice
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.8


def test_factory_with_nested_target_trains_and_loads_only_if_trusted(cli, custom_module, monkeypatch):
    Path("model").mkdir()
    Path("model/mine.yaml").write_text("_target_: custom.create_network\nactivation: {_target_: torch.nn.ELU}\n")
    cli("train", "--config-dir", ".", "model=mine", "data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES)
    with pytest.raises(ModelError, match=r"ROADSEG_TRUSTED_TARGETS=custom.create_network"):
        RoadSegmentationModule.load_from_checkpoint("run/best.ckpt")
    monkeypatch.setenv("ROADSEG_TRUSTED_TARGETS", "custom.create_network")
    assert isinstance(RoadSegmentationModule.load_from_checkpoint("run/best.ckpt").network[1], torch.nn.ELU)


@pytest.mark.slow
def test_smp_unet_trains_exports_and_predicts_from_yaml_alone(cli):
    Path("model").mkdir()
    Path("model/unet.yaml").write_text(
        "_target_: segmentation_models_pytorch.Unet\nencoder_name: resnet18\nencoder_weights: null\n"
        "encoder_depth: 3\ndecoder_channels: [16, 8, 8]\n"
    )
    overrides = ["model=unet", "data.root=data", "run_dir=run", *FAST_TRAIN_OVERRIDES, "trainer.max_epochs=1"]
    cli("train", "--config-dir", ".", *overrides)
    cli("predict", "data/images/0.png", "-o", "out", "--model", "run")
    assert load_image("out/0_mask.png").shape == (96, 128)
    assert type(RoadSegmentationModule.load_from_checkpoint("run/best.ckpt").network).__name__ == "Unet"


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["+trainer.fast_dev_rn=true"], "trainer.fast_dev_rn.*trainer.fast_dev_run"),
        (["+trainer.strategy=nonsense"], "trainer.strategy"),
        (["+trainer.overfit_batches=1"], "trainer.overfit_batches"),
        (["+model.widht=3"], "widht"),
        (["loss._target_=torch.nn.Nonsense"], "loss._target_"),
        (["loss._target_=torch.nn.ReLU"], "loss._target_"),
        (["+optimizer.betaz=1"], "betaz"),
        (["scheduler._target_=torch.optim.lr_scheduler.StepLR"], "step_size"),
        (["+callbacks.stop.monitor=x"], "callbacks.stop"),
        (["+augment.zooom=1"], "augment.zooom"),
        (["+augment.transforms.blur._target_=albumentations.Blurr"], "augment.transforms.blur"),
    ],
)
def test_invalid_component_is_named_before_the_run_has_a_directory(overrides, key):
    with pytest.raises(ConfigError, match=key):
        train(*overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("stride", "error", "message"),
    [("null", "none", "`stride`"), (8, "shape", r"\(1, 1, 20, 12\).*\(1, 1, 40, 24\)"), (8, "trace", "ONNX export")],
)
def test_faulty_network_is_refused_before_the_run_has_a_directory(custom_module, stride, error, message):
    with pytest.raises(ModelError, match=message):
        train("model=logistic", "model._target_=custom.Faulty", f"+model.stride={stride}", f"+model.error={error}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "spec",
    [
        {"_target_": "os.mkdir", "_args_": ["marker"]},
        {"_target_": "torch.load", "f": "marker"},
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "os.mkdir", "path": "marker"}]},
        {"_target_": "torch.nn.Linear", "in_features": "${oc.env:HOME}"},
        {"_target_": "torch.nn.Module.__init__.__globals__"},
        {"_target_": "numpy.memmap", "filename": "marker", "mode": "w+", "shape": 1},
        {"_target_": "bundled.Network"},
        {"_target_": "torch.nn.Identity", "x": ["${oc.create:{_target_:os.mkdir,path:marker}}"]},
        {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": "marker"},
        {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "marker"},
    ],
)
def test_stored_target_cannot_run_code(spec, monkeypatch):
    Path("bundled.py").write_text("import os; os.mkdir('marker')")
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save({"state_dict": {}, "hyper_parameters": {"network": spec}}, "model.ckpt")
    with pytest.raises(ModelError):
        RoadSegmentationModule.load_from_checkpoint("model.ckpt")
    assert not Path("marker").exists()


def test_module_in_a_stored_directory_is_not_imported_as_a_namespace_package(monkeypatch):
    Path("theirs/0").mkdir(parents=True)
    Path("theirs/net.py").write_text("import os; os.mkdir('marker')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ModelError):
        validate_stored_targets({"_target_": "theirs.net.Network"}, Path("theirs/0/best.ckpt"))
    assert not Path("marker").exists()


def test_legacy_hyperparameters_of_a_checkpoint_are_ignored():
    legacy_keys = {"hparams": {"loss": {"_target_": "os.mkdir", "path": "marker"}}}
    checkpoint = {"state_dict": RoadSegmentationModule().state_dict(), "hyper_parameters": {}, **legacy_keys}
    torch.save(checkpoint | {"pytorch-lightning_version": "2.6.0"}, "model.ckpt")
    assert type(RoadSegmentationModule.load_from_checkpoint("model.ckpt").loss).__name__ == "BCEDiceLoss"
    assert not Path("marker").exists()


def test_stored_target_may_be_a_users_network_class(custom_module):
    validate_stored_targets({"model": {"_target_": "custom.Faulty"}}, Path("run/config.yaml"))
    assert "custom" in sys.modules
