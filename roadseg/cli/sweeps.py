"""Hydra sweeps in which a failed job does not stop the others."""

import contextlib
import gc
import logging
import shlex
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from roadseg import atomic
from roadseg.cli.console import configure_training_process
from roadseg.config import flatten_config
from roadseg.errors import ConfigError, RoadsegError, TrackingError, TrainingError, format_error
from roadseg.tracking.parent_run import finish_parent_run, read_parent_run_id
from roadseg.training.pipeline import create_tracker, resume_run, start_run
from roadseg.training.run_directory import RunDirectory, validate_unused

logger = logging.getLogger(__name__)

MAX_REASON_LENGTH = 500


class SweepCallback(Callback):
    """Checks a sweep before Hydra writes anything. `conf/train.yaml` registers it."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Exit with an error message if the sweep cannot work."""
        try:
            _validate_sweep(config)
        except RoadsegError as error:
            sys.exit(format_error(error))  # Hydra turns any other exception of a callback into a warning


def _validate_sweep(config: DictConfig) -> None:
    if any(override.startswith("resume=") for override in config.hydra.overrides.task):
        raise ConfigError("resume= continues one run; drop -m, and give it the directory of one job")
    if config.hydra.runtime.choices.search and config.data.val_fraction == 0:
        raise ConfigError("a search ranks its trials by validation F1; drop data.val_fraction=0")
    validate_unused(Path(config.run_dir))


def run_sweep_job(run: RunDirectory, values: dict[str, Any]) -> float | None:
    """Run one job of a sweep with the settings `values`, and return its validation F1, or None if it failed."""
    try:
        # The sweep's directory was empty when it began, so this is a job that Slurm preempted and requeued.
        if (run.path / "run.json").exists():
            return resume_run(run.path, time.time(), configure_training_process).get("f1")
        return start_run(run, values, time.time(), configure_training_process).get("f1")
    except KeyboardInterrupt:
        print("The remaining jobs were not run; sweep again over their values", file=sys.stderr)
        raise
    except Exception as error:
        _record_failure(run, values, error)
        return None  # a failed trial to Optuna; NaN would end its search, and raising would report the error again
    finally:
        gc.collect()  # the trainer, the module and the data module refer to each other


def _record_failure(run: RunDirectory, values: dict[str, Any], error: Exception) -> None:
    message = str(error) if isinstance(error, RoadsegError | OSError) else repr(error)
    reason = " ".join(message.split())[:MAX_REASON_LENGTH]
    path = run.path / "failed.txt"
    print(f"Job failed: {reason} (see {path})", file=sys.stderr, flush=True)
    atomic.write_file(path, f"{run.name}: {reason}\n\n{''.join(traceback.format_exception(error))}")
    if not run.mlflow_run_id:
        with contextlib.suppress(RoadsegError):  # MLflow itself may be the cause
            tracker = create_tracker(run)
            tracker.start(run.choices | flatten_config({k: v for k, v in values.items() if k != "auto"}), {})
            tracker.terminate("FAILED", reason)


@contextlib.contextmanager
def end_parent_run(directory: Path) -> Iterator[None]:
    """If the block runs a sweep in `directory`, end the sweep's MLflow run afterward, and print its best job."""
    earlier_run_id = read_parent_run_id(directory)  # of another sweep, for which this one is refused
    status = "FAILED"
    try:
        yield
        status = "FAILED" if any(directory.glob("*/failed.txt")) else "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        run_id = read_parent_run_id(directory)
        if run_id and not earlier_run_id:
            try:
                print("", *finish_parent_run(run_id, status), sep="\n", flush=True)
            except TrackingError as error:
                logger.warning("%s; the sweep's MLflow run lacks its summary, which roadseg compare also prints", error)


def report_sweep(directory: Path) -> None:
    """Print the outcome of the sweep in `directory`.

    Raises:
        TrainingError: A job failed. The message lists each such job.
    """
    search_results = directory / "optimization_results.yaml"
    if search_results.exists():
        print(f"\n{search_results}:\n{search_results.read_text(encoding='utf-8')}", end="")
    print(f"\nTo compare the jobs: roadseg compare --sweep {shlex.quote(str(directory))}", flush=True)
    failure_paths = sorted(directory.glob("*/failed.txt"), key=lambda path: (len(str(path)), path))
    if failure_paths:
        lines = [f"{path.parent}, {path.read_text(encoding='utf-8').splitlines()[0]}" for path in failure_paths]
        raise TrainingError("\n  ".join([f"{len(lines)} of the sweep's jobs failed:", *lines]))
