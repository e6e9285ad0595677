"""The Lightning classes with a plain `Trainer`, as in a notebook."""

import itertools

import lightning as L
import pytest
import torch
from helpers import FAST_TRAIN_OVERRIDES
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import roadseg
from roadseg.training import RoadDataModule, RoadSegmentationModule
from roadseg.training.cuda_graph import get_capture_unsupported_reason
from roadseg.training.device_dataset import DeviceCropDataset
from roadseg.training.progress import TimeBudget

SMALL_NETWORK = {"_target_": "roadseg.networks.fpn.FPN", "widths": [8, 12, 16], "depth": 0}


def create_datamodule(root, **arguments):
    return RoadDataModule(root, **{"epoch_samples": 16, "augment": {"crop_px": 64}} | arguments)


def test_plain_trainer_fits_checkpoints_and_tests(data, create_trainer):
    checkpoint = ModelCheckpoint("checkpoints", monitor="val/f1", mode="max")
    callbacks = [checkpoint, EarlyStopping("val/spatial_loss")]
    trainer = create_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(RoadSegmentationModule(SMALL_NETWORK), create_datamodule(data, epoch_samples=320, scale=0.5))
    assert checkpoint.best_model_score > 0.5

    module = RoadSegmentationModule.load_from_checkpoint(checkpoint.best_model_path)
    (metrics,) = create_trainer().test(module, RoadDataModule(root=data), verbose=False)
    assert module.metadata.scale == 0.5
    assert metrics["test/f1"] == pytest.approx(float(checkpoint.best_model_score), abs=1e-6)


@pytest.mark.parametrize("model", ["segnet_gate", "logistic"])
def test_checkpoint_of_a_run_reproduces_its_score(data, mlflow, create_trainer, model):
    overrides = [*FAST_TRAIN_OVERRIDES, "trainer.epoch_samples=120", f"model={model}", "data.root=data", "run_dir=run"]
    expected_metrics = roadseg.train(*overrides)
    module = RoadSegmentationModule.load_from_checkpoint("run/best.ckpt")
    (metrics,) = create_trainer().validate(module, RoadDataModule(root="data"), verbose=False)
    assert expected_metrics["f1"] > 0.3
    assert metrics["val/f1"] == pytest.approx(expected_metrics["f1"], abs=0.002)


@pytest.mark.slow
def test_device_dataset_trains_inside_lightning(data, create_trainer, monkeypatch):
    monkeypatch.setattr("roadseg.training.datamodule.DEVICE_DATASET_TYPES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))  # so the regions stream through the cache
    datamodule = create_datamodule(data, epoch_samples=320, batch_size=4, scale=0.5)
    trainer = create_trainer(max_epochs=1)
    trainer.fit(RoadSegmentationModule(SMALL_NETWORK), datamodule)
    assert isinstance(trainer.train_dataloader.dataset, DeviceCropDataset)
    assert trainer.callback_metrics["val/f1"] > 0.5


def test_reused_data_module_follows_each_modules_scale(data, create_trainer):
    datamodule = RoadDataModule(data)
    for scale in (0.5, 1.0):
        module = RoadSegmentationModule(SMALL_NETWORK, metadata={"scale": scale, "stride": 16})
        create_trainer().validate(module, datamodule, verbose=False)
        assert datamodule.reader.scale == scale


def test_forward_accepts_any_size():
    assert RoadSegmentationModule(SMALL_NETWORK)(torch.rand(2, 3, 37, 53)).shape == (2, 1, 37, 53)


def test_result_does_not_depend_on_worker_count(data, create_trainer):
    state_dicts = []
    for num_workers in (0, 2):
        L.seed_everything(0, verbose=False)
        module = RoadSegmentationModule(SMALL_NETWORK)
        create_trainer(max_epochs=2).fit(module, create_datamodule(data, epoch_samples=48, num_workers=num_workers))
        state_dicts.append(module.state_dict())
    torch.testing.assert_close(*state_dicts, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("initial_progress", "expected"), [(0, [0, 0.25, 0.5, 0.75, 1]), (0.6, [0.6, 0.7, 0.8, 0.9, 1])]
)
def test_time_budget_spreads_the_schedule_until_its_deadline(data, create_trainer, initial_progress, expected):
    budget = TimeBudget(deadline=140, progress=initial_progress, get_time=itertools.count(100, 10).__next__)
    progress_values = []
    recorder = LambdaCallback(on_train_batch_end=lambda *_: progress_values.append(budget.progress))
    trainer = create_trainer(max_epochs=-1, callbacks=[budget, recorder])
    trainer.fit(RoadSegmentationModule(SMALL_NETWORK), create_datamodule(data))
    assert progress_values == pytest.approx(expected)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0


class GradientReader(L.Callback):
    def on_after_backward(self, trainer, module):
        self.gradient = next(module.parameters()).grad


@pytest.mark.parametrize(
    ("trainer_arguments", "module_arguments", "is_capturable"),
    [
        ({}, {}, True),
        ({"gradient_clip_val": 1}, {}, False),
        ({"accumulate_grad_batches": 2}, {}, False),
        ({"callbacks": [GradientReader()]}, {}, False),
        ({}, {"optimizer": {"_target_": "torch.optim.SGD"}}, False),
        ({}, {"scheduler": {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.01}}, False),
        ({}, {"loss": {"_target_": "torch.nn.BCEWithLogitsLoss"}}, False),
    ],
)
def test_graph_capture_is_ruled_out_where_it_would_change_the_result(
    data, create_trainer, trainer_arguments, module_arguments, is_capturable
):
    trainer = create_trainer(max_epochs=1, limit_val_batches=0, **trainer_arguments)
    module = RoadSegmentationModule(SMALL_NETWORK, **module_arguments)
    trainer.fit(module, create_datamodule(data))
    assert (get_capture_unsupported_reason(trainer, module) is None) == is_capturable
