"""Training on a CUDA device. Run these with `make test-gpu`."""

import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from helpers import read_json, start_process, wait_for_process, write_dataset
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import default_collate

import roadseg
from roadseg.errors import TrainingError
from roadseg.training import RoadDataModule, RoadSegmentationModule
from roadseg.training.cuda_graph import CudaGraphs, GraphedStep
from roadseg.training.device_dataset import DeviceCropDataset

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("mlflow", "scenes")]

CUDA_GRAPHS = "+callbacks.graph._target_=roadseg.training.CudaGraphs"
OVERRIDES = [
    CUDA_GRAPHS,
    "data.root=scenes",
    "trainer.accelerator=gpu",
    "trainer.max_epochs=2",
    "trainer.epoch_samples=404",  # the last batch is smaller than the graph's
    "trainer.batch_size=8",
    "augment.crop_px=96",
]


@pytest.fixture
def scenes():
    return write_dataset(Path("scenes"), 15, shape=(150, 170))


@pytest.fixture
def captures(monkeypatch):
    """Record each graph capture."""
    batches = []
    capture = GraphedStep._capture
    monkeypatch.setattr(GraphedStep, "_capture", lambda step, batch: batches.append(batch) or capture(step, batch))
    return batches


def fit_module(scenes, callbacks, max_epochs=1, **module_arguments):
    L.seed_everything(0, verbose=False)
    module = RoadSegmentationModule(**module_arguments)
    datamodule = RoadDataModule(scenes, epoch_samples=8 * 30 + 4, augment={"crop_px": 96})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = L.Trainer(accelerator="cuda", devices=1, max_epochs=max_epochs, callbacks=callbacks, **quiet)
    trainer.fit(module, datamodule)
    return trainer.callback_metrics


@pytest.mark.parametrize(
    ("overrides", "is_captured"),
    [
        (["model=fpn"], True),
        (["model=segnet"], True),
        (["model=segnet_connected"], True),
        (["model=segnet_gate"], True),
        (["model=logistic"], False),
        (["init=ready"], True),
        (["trainer.precision=32"], True),
        (["trainer.precision=16-mixed"], False),
        (["+trainer.accumulate_grad_batches=2", "+trainer.gradient_clip_val=1"], False),
        (["+augment.transforms.blur._target_=albumentations.Blur"], True),
    ],
    ids=str,
)
def test_network_learns(captures, overrides, is_captured):
    metrics = roadseg.train(*OVERRIDES, *overrides)
    assert metrics["f1"] > (0.5 if "model=logistic" in overrides else 0.7)
    assert len(captures) == is_captured


def test_paper_recipe_learns_with_its_own_settings(captures):
    roadseg.train("data.root=scenes", "experiment=paper", CUDA_GRAPHS, "trainer.max_epochs=3", "run_dir=run")
    history = torch.load("run/last.ckpt", "cpu", weights_only=True)["roadseg"]["history"]
    assert history[-1]["train/spatial_loss"] < history[0]["train/spatial_loss"] - 0.02
    assert [batch["image"].shape for batch in captures] == [(50, 3, 224, 224)]


def test_best_recipe_learns_without_a_download(captures):
    assert roadseg.train(*OVERRIDES, "experiment=best", "+model.load_encoder_weights=false")["f1"] > 0.6
    assert len(captures) == 1


@pytest.mark.parametrize("optimizer", ["roadseg.training.shampoo.Shampoo", "torch.optim.AdamW"])
def test_graph_trains_as_eager_steps_do(scenes, optimizer):
    arguments = {"max_epochs": 3, "optimizer": {"_target_": optimizer}}
    graphed, eager = (fit_module(scenes, callbacks, **arguments) for callbacks in ([CudaGraphs()], []))
    assert float(graphed["train/loss"]) == pytest.approx(float(eager["train/loss"]), rel=0.1)
    assert float(graphed["val/f1"]) == pytest.approx(float(eager["val/f1"]), abs=0.03)


def test_steps_do_not_synchronize_with_the_host(scenes):
    checked_steps = []

    def start_checking(trainer, module, batch, batch_index, *_):
        if trainer.current_epoch == 1 and batch_index < (1 if trainer.validating else 29):
            checked_steps.append(batch_index)
            torch.cuda.set_sync_debug_mode("error")  # until the start of the next batch, so loading is included
        else:
            torch.cuda.set_sync_debug_mode("default")

    checker = LambdaCallback(on_train_batch_start=start_checking, on_validation_batch_start=start_checking)
    try:
        fit_module(scenes, [CudaGraphs(), checker], max_epochs=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(checked_steps) == 30


def test_gpu_cuts_the_same_crops_as_the_cpu(scenes):
    datamodule = RoadDataModule(scenes, epoch_samples=4, scale=1.0)
    datamodule.setup("fit")
    dataset = DeviceCropDataset(datamodule.train_dataset, torch.device("cuda"), 4 * 150 * 170)  # so it streams
    for epoch in range(4):
        specs = datamodule.plan_epoch(epoch)
        expected = default_collate([datamodule.train_dataset[spec] for spec in specs])
        expected, actual = (datamodule.on_after_batch_transfer(b, 0) for b in (expected, dataset.__getitems__(specs)))
        torch.testing.assert_close(actual, expected, atol=0.04, rtol=0, check_device=False, check_stride=False)


@pytest.mark.parametrize("visible_devices", ["0", ""], ids=["gpu", "cpu"])
def test_killed_run_resumes(visible_devices):
    overrides = [*OVERRIDES, "trainer.accelerator=auto", "trainer.max_epochs=5", "run_dir=run"]
    process = start_process("train.py", *overrides)
    while process.poll() is None and not Path("run/last.ckpt").exists():
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    assert "on CUDA" in wait_for_process(process)[1]
    process = start_process("train.py", "resume=run", env={"CUDA_VISIBLE_DEVICES": visible_devices})
    exit_code, output = wait_for_process(process)
    assert exit_code == 0, output
    assert "Resuming after epoch" in output
    assert read_json("run/metrics.json")["f1"] > 0.75


def test_parallel_sweep_shares_the_gpu():
    arguments = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1", "run_dir=sweep", *OVERRIDES]
    exit_code, output = wait_for_process(start_process("train.py", *arguments))
    assert exit_code == 0, output
    assert min(read_json(f"sweep/{job}/metrics.json")["f1"] for job in range(2)) > 0.7


def test_out_of_memory_names_the_setting_to_lower():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(TrainingError, match=r"lower trainer\.batch_size"):
            roadseg.train(*OVERRIDES, "trainer.batch_size=64", "augment.crop_px=1024")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
