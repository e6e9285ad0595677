"""A run from start to end. torch is imported only after the settings and the data have passed their checks."""

import logging
import shlex
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roadseg import atomic
from roadseg.config import TrainConfig, flatten_config, parse_config
from roadseg.data import synthetic
from roadseg.data.identity import compute_comparison_digest, compute_content_digest, compute_version_1_digest
from roadseg.data.index import DatasetIndex
from roadseg.data.splits import Split
from roadseg.errors import ConfigError, DataError
from roadseg.tracking.client import create_database_concurrently
from roadseg.tracking.tracker import RunTracker
from roadseg.training.data_loading import find_moved_path, get_split_names, load_index
from roadseg.training.initial_model import INITIAL_MODEL_NAME, InitialModel
from roadseg.training.run_data import RunData
from roadseg.training.run_directory import RunDirectory, read_stored_config, validate_unused
from roadseg.training.summary import get_split_method, log_data_summary, log_results

if TYPE_CHECKING:
    from roadseg.training.job import TrainingJob

logger = logging.getLogger(__name__)

DATA_PATH_KEYS = ("root", "test_root", "aoi")
WorkerInitializer = Callable[[], None] | None  # called in each of DDP's processes


def start_run(
    run: RunDirectory, values: dict[str, Any], start_time: float, initialize_worker: WorkerInitializer = None
) -> dict[str, Any]:
    """Train a new run.

    Args:
        run: Its directory, which must be absent or empty.
        values: The composed settings.
        start_time: The wall time from which `minutes` counts.
        initialize_worker: Called in each of DDP's processes.

    Returns:
        The content of `metrics.json`.

    Raises:
        RoadsegError: The settings, the data or the network are unusable, or training failed.
    """
    config = parse_config(values)
    validate_unused(run.path)
    if config.init and not config.data.root:
        raise ConfigError(f"init={config.init} needs labeled images to fine-tune on; set data.root")
    initial = InitialModel.from_source(config.init, config.data) if config.init else None
    if initial:
        values = initial.apply_to_settings(values)
        config = parse_config(values)
    index = load_index(config.data) if config.data.root else None
    values = _make_paths_absolute(values)
    with create_database_concurrently(), ThreadPoolExecutor(1) as pool:  # both work while torch is imported
        initial_fingerprints = initial.provenance.fingerprints if initial else None
        pending_data = pool.submit(RunData.from_index, index, config.data, initial_fingerprints) if index else None

        from roadseg.training.devices import select_device_type
        from roadseg.training.job import TrainingJob

        device_type = select_device_type(config.trainer.accelerator, config.trainer.devices)
        config = parse_config(values, device_type)
        job = TrainingJob(run, config, device_type, start_time, initial)
        data = pending_data.result() if pending_data else None
    with run.lock():
        validate_unused(run.path)  # again, now that no other process can start here
        if initial:
            atomic.write_file(run.path / INITIAL_MODEL_NAME, initial.model.SerializeToString())
        run.write_config(config)
        run.save()
        data = data or RunData.from_index(_create_synthetic_index(run, config), config.data)
        return _train(run, config, job, data, initialize_worker)


def resume_run(path: Path, start_time: float, initialize_worker: WorkerInitializer = None) -> dict[str, Any]:
    """Continue the run in the directory `path`. If it has finished, only send MLflow what it missed.

    The other arguments and the result are those of `start_run`.

    Raises:
        RoadsegError: The directory is corrupt, its data has changed, or training failed.
    """
    run = RunDirectory.from_path(path)
    config = read_stored_config(path)
    with run.lock():
        if run.is_finished:
            logger.info("%s has finished already, so there is nothing to train", path)
            if (path / "unsent.json").exists():
                _send_results(run, _start_tracker(run, config, {}))
            return dict(run.read_json("metrics.json"))
        paths = {key: str(find_moved_path(Path(text), path)) for key, text in _get_paths(config.data.model_dump())}
        config = config.model_copy(update={"data": config.data.model_copy(update=paths)})
        index = load_index(config.data) if config.data.root else _create_synthetic_index(run, config)
        if run.data not in (None, _compute_data_digest(run, index)):
            raise DataError(f"the data of {path} has changed since the run began; restore it, or start a new run")
        initial = InitialModel.from_source(str(path / INITIAL_MODEL_NAME), config.data) if config.init else None
        split_names = run.read_json("split.json") if (path / "split.json").exists() else None
        data = RunData.from_index(index, config.data, initial.provenance.fingerprints if initial else None, split_names)

        from roadseg.training.components import validate_stored_targets
        from roadseg.training.devices import select_device_type
        from roadseg.training.job import TrainingJob

        validate_stored_targets(config.model_dump(exclude={"data", "init"}), path / "config.yaml")
        job = TrainingJob(
            run, config, select_device_type(config.trainer.accelerator, config.trainer.devices), start_time, initial
        )
        (path / "failed.txt").unlink(missing_ok=True)
        return _train(run, config, job, data, initialize_worker)


def create_tracker(run: RunDirectory) -> RunTracker:
    """Return the tracker of `run`. It has not contacted MLflow yet."""
    return RunTracker(run.path, run.name, run.key, run.sweep, run.tracking_uri, run.mlflow_run_id)


def _train(
    run: RunDirectory,
    config: TrainConfig,
    job: "TrainingJob",
    data: RunData,
    initialize_worker: WorkerInitializer,
) -> dict[str, Any]:
    index, split = data.index, data.split
    tracker = None
    try:
        run.data = run.data or _compute_data_digest(run, index)
        run.write_json("split.json", get_split_names(split, config.data.leaky_split))
        run.save()
        report_fields = log_data_summary(config.data, index, split)
        if (resolved_config := job.set_data(data)) != config:
            config = resolved_config
            run.write_config(config)
        tracker = _start_tracker(run, config, _create_data_tags(run, config, index, split))
        tracker.log_history(job.history)
        job.fit(tracker, initialize_worker)
        metrics = job.finish(report_fields)
        # Kept until MLflow has it all, so that a finished run can make up for an outage.
        results = metrics | {"seconds": time.time() - job.start_time}
        run.write_json("unsent.json", {"history": job.history, "results": results})
        run.write_json("metrics.json", metrics)
    except KeyboardInterrupt:
        if tracker:
            tracker.terminate("KILLED", "a signal")
        logger.warning("stopped; to continue, run: roadseg train %s", shlex.quote(f"resume={run.path}"))
        raise
    except BaseException as error:
        if tracker:
            tracker.terminate("FAILED", str(error))
        raise
    _send_results(run, tracker)
    log_results(run.path, metrics, len(job.history), config.data)
    if not run.sweep:  # a sweep prints one link at its end
        logger.info("        %s", tracker.ui_instructions)
    elapsed_s = time.time() - job.start_time
    if config.minutes and elapsed_s > 60 * config.minutes:
        message = "this took %.0f s, because start-up and validation left too little of minutes=%g for training"
        logger.warning(message, elapsed_s, config.minutes)
    return metrics


def _create_synthetic_index(run: RunDirectory, config: TrainConfig) -> DatasetIndex:
    logger.info("No data.root was given, so this run learns from built-in synthetic scenes")
    directory = run.path / "synthetic"
    if directory.exists() and not run.data:
        shutil.rmtree(directory)  # left by a kill; in someone else's run, its files could be links to any path
    if not directory.exists():
        synthetic.write_scenes(directory)
    return load_index(config.data.model_copy(update={"root": str(directory)}))


def _compute_data_digest(run: RunDirectory, index: DatasetIndex) -> str:
    return compute_version_1_digest(index) if run.format_version == 1 else compute_content_digest(index)


def _get_paths(data_values: dict[str, Any]) -> list[tuple[str, str]]:
    return [(key, data_values[key]) for key in DATA_PATH_KEYS if data_values.get(key)]


def _make_paths_absolute(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with absolute data paths, so that the run resumes from any directory."""
    paths = {key: str(Path(text).expanduser().absolute()) for key, text in _get_paths(values["data"])}
    if "aoi" in paths and not Path(paths["aoi"]).is_file():
        del paths["aoi"]  # it is `all`, or is relative to the root
    return values | {"data": values["data"] | paths}


def _create_data_tags(run: RunDirectory, config: TrainConfig, index: DatasetIndex, split: Split) -> dict[str, str]:
    content_tags = {"roadseg.content": str(run.data)} if run.format_version > 1 else {}
    return content_tags | {
        "data": Path(config.data.root or "synthetic").name,
        "roadseg.data": compute_comparison_digest(index),
        "roadseg.split": get_split_method(config.data, split),
        "leaks": str(config.data.leaky_split).lower(),
    }


def _start_tracker(run: RunDirectory, config: TrainConfig, tags: dict[str, str]) -> RunTracker:
    tracker = create_tracker(run)
    tracker.start(run.choices | flatten_config(config.model_dump()), tags)
    run.tracking_uri, run.mlflow_run_id = tracker.public_uri, tracker.run_id
    run.save()
    return tracker


def _send_results(run: RunDirectory, tracker: RunTracker) -> None:
    unsent = run.read_json("unsent.json")
    if tracker.finish(unsent["history"], unsent["results"]):
        (run.path / "unsent.json").unlink()
