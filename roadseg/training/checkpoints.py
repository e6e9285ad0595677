"""Writing checkpoints atomically, and reading those of every format version."""

import pickle
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from roadseg import atomic
from roadseg.config import TrainConfig
from roadseg.errors import ModelError
from roadseg.history import MONITORED_METRIC, History, find_best_epoch
from roadseg.prediction.model import Model
from roadseg.training.run_directory import read_stored_config, validate_format_version


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU with restricted unpickling, and migrate it to the present format version.

    Raises:
        ModelError: The file is missing, corrupt or of a newer format version.
    """
    try:
        checkpoint = dict(torch.load(path, "cpu", weights_only=True))
    except (RuntimeError, EOFError, OSError, LookupError, TypeError, ValueError, pickle.UnpicklingError) as error:
        refused_type = re.search(r"GLOBAL (\S+)", str(error))
        if refused_type:
            raise ModelError(
                f"{path} holds an object of type {refused_type[1]}; checkpoints and the states of callbacks may hold "
                "only tensors and plain Python types"
            ) from error
        raise ModelError(f"{path} is missing or corrupt; restore it") from error
    version = checkpoint.get("roadseg", {}).get("format_version")  # absent if a plain Trainer wrote the file
    if version == 1:
        _migrate_version_1(checkpoint)
    elif version:
        validate_format_version(version, path)
    for optimizer_state in checkpoint.get("optimizer_states", []):
        for group in optimizer_state["param_groups"]:
            if group.get("capturable"):  # set for a CUDA graph, but the run may resume on a CPU
                group["capturable"] = False
    return checkpoint


def _migrate_version_1(checkpoint: dict[str, Any]) -> None:
    """Add the states of the scheduler and of `EarlyStopping`. Version 1 derived both from the step and the history."""
    checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
    history = checkpoint["roadseg"]["history"]
    best_epoch = find_best_epoch(history)
    if MONITORED_METRIC in history[best_epoch]:
        checkpoint["callbacks"][create_early_stopping(1).state_key] = {
            "wait_count": len(history) - 1 - best_epoch,
            "stopped_epoch": 0,
            "best_score": torch.tensor(history[best_epoch][MONITORED_METRIC]),
            "patience": 0,  # replaced from the run's settings
        }


def get_hyperparameters(config: TrainConfig) -> dict[str, Any]:
    """Return the arguments of `RoadSegmentationModule` that `config` determines."""
    return {
        "network": config.model.network_spec,
        "loss": config.loss_spec,
        "optimizer": config.optimizer_spec,
        "scheduler": config.scheduler_spec,
    }


def read_hyperparameters(path: Path) -> dict[str, Any]:
    """Return the module arguments of the checkpoint at `path`. Version 1 kept them in its run's other files."""
    checkpoint = read_checkpoint(path)
    if "state_dict" not in checkpoint:
        raise ModelError(f"{path} is not a Lightning checkpoint; give best.ckpt or last.ckpt of a run")
    if "hyper_parameters" in checkpoint:
        return dict(checkpoint["hyper_parameters"])
    hyperparameters = get_hyperparameters(read_stored_config(path.parent))
    if (model_path := path.with_name("model.onnx")).exists():
        hyperparameters["metadata"] = asdict(Model(model_path, device="cpu").metadata)
    return hyperparameters


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves by renaming a complete file. Lightning's own save is a plain copy if /tmp is on another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint` to `path`."""
        with atomic.open_atomic_path(Path(path)) as temporary_path, open(temporary_path, "wb") as stream:
            torch.save(checkpoint, stream)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Read and migrate the checkpoint at `path`."""
        return read_checkpoint(Path(path))


class RunEarlyStopping(EarlyStopping):
    """Stops when `val/f1` has not improved for `patience` validations. The run's settings decide `patience`."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the best score and the wait count."""
        super().load_state_dict(state_dict | {"patience": self.patience})


def create_early_stopping(patience: int) -> EarlyStopping:
    """Return the callback for `trainer.patience`."""
    return RunEarlyStopping(MONITORED_METRIC, patience=patience, mode="max", strict=False)


class RunCheckpoint(ModelCheckpoint):
    """Keeps `NAME.ckpt` in a run directory.

    `ModelCheckpoint` stores absolute paths, and forgets its best score when the directory moves. This class stores
    nothing, and takes its best score from the history.

    Args:
        directory: The run directory.
        name: The file name, without its suffix.
        monitor: The metric to maximize, or None to save every epoch.
        history: The metrics of the epochs before a resume.
    """

    def __init__(self, directory: Path, name: str, monitor: str | None, history: History) -> None:
        super().__init__(
            directory, name, monitor, mode="max", enable_version_counter=False, save_on_train_epoch_end=True
        )
        scores = [row[monitor] for row in history if monitor in row]
        if scores:
            self.best_model_path = self.kth_best_model_path = self.format_checkpoint_name({})
            self.best_model_score = self.kth_value = torch.tensor(max(scores))
            self.best_k_models = {self.best_model_path: self.best_model_score}

    @property
    def state_key(self) -> str:
        """A key that differs between the run's two instances."""
        return self._generate_state_key(filename=self.filename)

    def state_dict(self) -> dict[str, Any]:
        """Return no state."""
        return {}


def create_checkpoint_callbacks(directory: Path, history: History, has_validation: bool) -> list[L.Callback]:
    """Return the callbacks that write `last.ckpt` and then `best.ckpt`. Without validation, the last is the best."""
    monitor = MONITORED_METRIC if has_validation else None
    return [RunCheckpoint(directory, "last", None, history), RunCheckpoint(directory, "best", monitor, history)]


def repair_best_checkpoint(directory: Path, history: History) -> None:
    """Copy `last.ckpt` to `best.ckpt` if it is the best epoch, in case the process was killed between the two."""
    if find_best_epoch(history) == len(history) - 1:
        with atomic.open_atomic_path(directory / "best.ckpt") as temporary_path:
            shutil.copyfile(directory / "last.ckpt", temporary_path)
