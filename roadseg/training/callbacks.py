"""The callbacks that record a run, show its progress and keep it reproducible."""

import logging
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from roadseg.history import History
from roadseg.networks import get_readings
from roadseg.training.logger import MLflowRunLogger
from roadseg.training.progress import get_progress
from roadseg.training.run_directory import FORMAT_VERSION
from roadseg.training.summary import THUMBNAIL_PX, render_comparison_grid

logger = logging.getLogger(__name__)

PRINTED_METRICS = ("train/spatial_loss", "val/spatial_loss", "val/f1")
MAX_LOGGED_IMAGES = 3  # MLflow's step slider shrinks a wider grid too much


@dataclass
class RunState:
    """What a checkpoint stores under the key "roadseg".

    Attributes:
        history: The metrics of each finished epoch.
        progress: The completed fraction of training.
        spent_s: The wall time of the run so far, summed over resumes.
        trained: Whether training has ended, so that only the export remains.
        format_version: The version of the checkpoint.
    """

    history: History = field(default_factory=list)
    progress: float = 0.0
    spent_s: float = 0.0
    trained: bool = False
    format_version: int = FORMAT_VERSION


class RunRecorder(L.Callback):
    """Collects each epoch's metrics, prints them, and stores the `RunState` in checkpoints.

    Args:
        history: The metrics of the epochs before a resume.
        start_time: The wall time at which the run would have begun, had it never been interrupted.
    """

    def __init__(self, history: History, start_time: float) -> None:
        self.history = list(history)
        self._start_time = start_time
        self._has_validated = False

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Note that the `val/` metrics belong to this epoch."""
        self._has_validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Append the epoch's metrics to the history."""
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items() if key != "step"}
        row = {key: value for key, value in metrics.items() if self._has_validated or not key.startswith("val/")}
        row |= get_readings(pl_module.get_submodule("network"))  # the module logs them only after this hook
        self._has_validated = False
        self.history.append(row)
        if trainer.is_global_zero:
            columns = [f"{key} {row[key]:.3f}" for key in PRINTED_METRICS if key in row]
            logger.info("epoch %3d  %s", trainer.current_epoch, "  ".join(columns))

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        """Add the `RunState`."""
        has_reached_limit = len(self.history) == trainer.max_epochs or trainer.global_step == trainer.max_steps
        is_trained = bool(trainer.should_stop or has_reached_limit)
        state = RunState(self.history, get_progress(trainer), time.time() - self._start_time, is_trained)
        checkpoint["roadseg"] = asdict(state)


class ImageLogger(L.Callback):
    """Logs a few validation images after each epoch, with their labels and their predicted roads."""

    def __init__(self, run_logger: MLflowRunLogger) -> None:
        self._run_logger = run_logger
        self._thumbnails: list[Tensor] = []

    def on_validation_batch_end(  # type: ignore[override]
        self, trainer: L.Trainer, pl_module: L.LightningModule, predicted: Tensor, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Keep a thumbnail on the device: red, green, blue, the label and the prediction."""
        if len(self._thumbnails) >= MAX_LOGGED_IMAGES or trainer.sanity_checking or not trainer.is_global_zero:
            return
        label_shape = np.array(predicted.shape[2:])
        height, width = np.ceil(label_shape / batch["pixel_ratio"]).astype(int)  # without the padding
        size = np.maximum(1, label_shape * THUMBNAIL_PX // label_shape.max()).tolist()
        channels = (batch["image"][..., :height, :width], batch["mask"], predicted.float())
        self._thumbnails.append(
            torch.cat([F.interpolate(channel, size, mode="bilinear") for channel in channels], 1)[0]
        )

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Log the thumbnails as one image."""
        arrays = [(255 * thumbnail).byte().permute(1, 2, 0).cpu().numpy() for thumbnail in self._thumbnails]
        self._thumbnails = []
        if arrays and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            samples = [(array[..., :3], array[..., 3] > 127, array[..., 4] > 127) for array in arrays]
            self._run_logger.log_validation_image(render_comparison_grid(samples), trainer.current_epoch)


class RunProgressBar(L.Callback):
    """Shows one bar for the whole run, on a terminal only."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """Advance the bar."""
        progress = get_progress(trainer)
        if self._bar is None:
            layout = "Training {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
            disable = None if trainer.is_global_zero else True  # None hides it unless stderr is a terminal
            self._bar = tqdm(total=1, initial=progress, bar_format=layout, leave=False, disable=disable)
        self._bar.update(progress - self._bar.n)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.close()

    on_exception = on_train_end


class EpochSeeder(L.Callback):
    """Seeds torch from the epoch, so that dropout in a resumed run repeats that of an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Seed this process at an epoch's first batch, after the data loader has drawn its own seed."""
        if batch_idx == 0:
            sequence = np.random.SeedSequence([self._seed, trainer.current_epoch, trainer.global_rank])
            torch.manual_seed(int(sequence.generate_state(1)[0]))


class ProcessSetup(L.Callback):
    """Runs `initialize_worker` in each of DDP's processes, and keeps the SIGTERM handler that the process has.

    Lightning adds a handler that exits with status 0 at the next step. Under submitit, which ignores SIGTERM and
    requeues on a later signal, that would end a preempted job for good.
    """

    def __init__(self, initialize_worker: Callable[[], None] | None) -> None:
        self._initialize_worker = initialize_worker
        self._sigterm_handler: Any = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Initialize a worker process, or note the main process's handler."""
        if trainer.world_size == 1:
            self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        elif self._initialize_worker:
            self._initialize_worker()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Restore the handler, if Lightning has replaced it."""
        if callable(self._sigterm_handler) and signal.getsignal(signal.SIGTERM) is not self._sigterm_handler:
            signal.signal(signal.SIGTERM, self._sigterm_handler)
