"""One process's part of a run: from its start or its last checkpoint to its results."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from roadseg.config import TrainConfig
from roadseg.errors import ModelError
from roadseg.history import History
from roadseg.tracking.tracker import RunTracker
from roadseg.training.callbacks import EpochSeeder, ImageLogger, ProcessSetup, RunProgressBar, RunRecorder, RunState
from roadseg.training.checkpoints import create_checkpoint_callbacks, read_checkpoint, repair_best_checkpoint
from roadseg.training.components import validate_stored_targets
from roadseg.training.export import load_exported_weights
from roadseg.training.fitting import build_datamodule, build_module, build_trainer, run_fit, verify_components
from roadseg.training.initial_model import InitialModel
from roadseg.training.logger import MLflowRunLogger
from roadseg.training.module import DirectFitModule
from roadseg.training.progress import TimeBudget
from roadseg.training.provenance import Provenance
from roadseg.training.results import adapt_initial_model, estimate_export_duration_s, export_model, write_results
from roadseg.training.run_data import RunData
from roadseg.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

CUDA_SCALE_FACTOR = 4 / 3  # a GPU can afford finer working pixels
TIME_MARGIN = 0.005  # of `minutes`, for a machine that is busier at the end than at the start


class TrainingJob:
    """The Lightning objects of a run, built and verified before anything is written.

    Args:
        run: The run directory. If it holds `last.ckpt`, training continues from there.
        config: The settings.
        device_type: "cpu" or "cuda".
        start_time: The wall time at which this process began the run.
        initial: The model to fine-tune.

    Raises:
        ConfigError: A component cannot be built.
        ModelError: The network does not work, or the checkpoint is corrupt.
    """

    def __init__(
        self, run: RunDirectory, config: TrainConfig, device_type: str, start_time: float, initial: InitialModel | None
    ) -> None:
        self._run = run
        self._config = config
        self._device_type = device_type
        self._process_start_time = start_time
        self._state = _read_state(run.path)
        self.start_time = start_time - self._state.spent_s  # as if the run had never been interrupted
        self._initial = initial
        if initial:
            validate_stored_targets(initial.provenance.network_spec, initial.path)
        self.module = build_module(config, will_load_weights=bool(self.history or initial))
        if initial and not self.history:
            load_exported_weights(self.module.network, initial.model, f"init={config.init}")
        self.datamodule = build_datamodule(config)
        verify_components(config, self.module, device_type)

    @property
    def history(self) -> History:
        """The metrics of each finished epoch."""
        return self._state.history

    def set_data(self, data: RunData) -> TrainConfig:
        """Set up the data module, and return the settings with any scale that was chosen for the GPU.

        Raises:
            DataError: The training regions contain no road.
        """
        config = self._config
        is_new_cuda_run = self._device_type == "cuda" and not self.history  # a resumed run keeps its scale
        trained_metadata = self._initial.metadata if self._initial else None
        if trained_metadata and trained_metadata.pixel_size_m and not data.index.pixel_size_m:
            message = (
                "Assuming that the pixels are %.3g m, as the initial model's were; data.pixel_size sets their size"
            )
            logger.info(message, trained_metadata.pixel_size_m)
        scale_factor = CUDA_SCALE_FACTOR if is_new_cuda_run else 1
        self.datamodule.create_datasets(data, self.module.stride, trained_metadata, scale_factor)
        self._provenance = Provenance(config.model.network_spec, data.fingerprints)
        if not is_new_cuda_run:
            return config
        model = config.model.model_copy(update={"scale": self.datamodule.metadata.scale})
        return config.model_copy(update={"model": model})

    def fit(self, tracker: RunTracker, initialize_worker: Callable[[], None] | None) -> None:
        """Train until the run's limit, and leave the module with the weights of the best epoch.

        Args:
            tracker: Records the run in MLflow.
            initialize_worker: Called in each of DDP's processes.
        """
        run_path = self._run.path
        if self.history:
            logger.info("Resuming after epoch %d", len(self.history) - 1)
        if not self._state.trained:
            self._run_trainer(MLflowRunLogger(tracker), initialize_worker)
            self._state = _read_state(run_path)  # from the file, since DDP's processes do not share their callbacks
        if self.history:  # fast_dev_run saves no checkpoint
            self.module.load_state_dict(read_checkpoint(run_path / "best.ckpt")["state_dict"])

    def finish(self, report_fields: dict[str, str]) -> dict[str, Any]:
        """Export and score the model, write the report, and return the content of `metrics.json`."""
        metadata = replace(self.datamodule.metadata, source_run=self._run.mlflow_run_id or "")
        model = export_model(self.module, metadata, self._provenance)
        initial_model = adapt_initial_model(self._initial, metadata) if self._initial else None
        return write_results(self._run, model, initial_model, self.datamodule, self.history, report_fields)

    def _run_trainer(self, run_logger: MLflowRunLogger, initialize_worker: Callable[[], None] | None) -> None:
        config, run_path = self._config, self._run.path.absolute()
        has_validation = bool(self.datamodule.epoch_val_views)
        callbacks = [
            ProcessSetup(initialize_worker),
            EpochSeeder(config.seed),
            RunProgressBar(),
            ImageLogger(run_logger),
            RunRecorder(self.history, self.start_time),
            *create_checkpoint_callbacks(run_path, self.history, has_validation),
        ]
        if config.minutes and not isinstance(self.module, DirectFitModule):
            callbacks.insert(0, TimeBudget(self._compute_deadline(60 * config.minutes), self._state.progress))
        limit_val_batches = None if has_validation else 0
        trainer = build_trainer(
            config,
            self.module,
            self._device_type,
            callbacks,
            run_logger,
            limit_val_batches=limit_val_batches,
            default_root_dir=run_path,
        )
        devices = self._device_type.upper()
        if trainer.num_devices > 1:
            devices = f"{trainer.num_devices} x {devices}"
        scale = self.datamodule.metadata.scale
        precision = "float32" if trainer.precision == "32-true" else trainer.precision
        logger.info("Training %s on %s, in %s, at scale %g", self._run.name, devices, precision, scale)
        run_fit(trainer, self.module, self.datamodule, run_path / "last.ckpt" if self.history else None)

    def _compute_deadline(self, limit_s: float) -> float:
        start_up_s = time.time() - self._process_start_time
        finishing_s = estimate_export_duration_s(self.module, self.datamodule, start_up_s, self._initial is not None)
        return self.start_time + (1 - TIME_MARGIN) * limit_s - finishing_s


def _read_state(run_path: Path) -> RunState:
    """Return the state in `last.ckpt`, or that of a new run."""
    if not (run_path / "last.ckpt").exists():
        return RunState()
    try:
        state = RunState(**read_checkpoint(run_path / "last.ckpt")["roadseg"])
    except (KeyError, TypeError) as error:
        raise ModelError(f"{run_path / 'last.ckpt'} is not the checkpoint of a roadseg run; restore it") from error
    repair_best_checkpoint(run_path, state.history)
    return state
