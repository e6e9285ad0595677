"""Predicting a batch of files."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path

from roadseg.errors import ClusterError, DataError, OutputError, RoadsegError, format_truncated_list
from roadseg.geo.bands import name_band_option
from roadseg.geo.gdal import GDAL_ERRORS, create_gdal_env
from roadseg.geo.reader import MAX_SMALL_SCENE_PIXELS
from roadseg.parallel import Item, Result
from roadseg.prediction.executors import Executor, ThreadExecutor
from roadseg.prediction.jobs import (
    MAX_NAMED_FILES,
    Job,
    OutputKind,
    PredictionOptions,
    raise_for_conflicts,
)
from roadseg.prediction.model import Model
from roadseg.prediction.planning import find_adjacent_images, plan_jobs
from roadseg.prediction.predictors import DeviceMemoryError
from roadseg.prediction.scene import SceneResult, predict_scene
from roadseg.prediction.submission import parse_image_numbers, write_submission

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 16
MAX_WHOLE_FILE_PIXELS = 2**28  # a larger scene is always cut into windows on a cluster, so that a rerun can resume it
MIN_FILES_PER_THREAD = 2
MIN_TASK_PIXELS = 2**23  # smaller files are combined, since the client spends milliseconds on each task

ProgressCallback = Callable[[int, int], object]
Outcome = tuple[Job, SceneResult | RoadsegError | None]


@dataclass(frozen=True)
class Batch:
    """The planned jobs of one command.

    Attributes:
        jobs: A job for each readable image.
        pending_jobs: The jobs that have an output to write.
        errors: A message for each unreadable image.
    """

    jobs: list[Job]
    pending_jobs: list[Job]
    errors: list[str]


def predict_files(
    executor: Executor,
    inputs: Sequence[str | Path],
    output_directory: Path,
    options: PredictionOptions,
    submission_path: Path | None = None,
    on_progress: ProgressCallback = lambda pixel_count, total_pixel_count: None,
) -> None:
    """Predict each image in `inputs`, skipping those whose outputs are current. A failed image does not stop the rest.

    Args:
        executor: Runs the tasks, with its model.
        inputs: Image files, URLs, and directories whose structure is mirrored in `output_directory`.
        output_directory: Created if it does not exist.
        options: The outputs to write, and how to predict.
        submission_path: An AIcrowd submission file to write from the masks.
        on_progress: Called, from any thread, with the pixel counts of a finished block and of the whole batch.

    Raises:
        ClusterError: The workers cannot run the tasks.
        DataError: An input is missing, or at least one image failed.
        ModelError: The device is out of memory.
        OutputError: An output would replace existing data.
    """
    if executor.count_worker_threads():
        output_directory = output_directory.absolute()  # workers have their own working directory
    with create_gdal_env():
        batch = _plan_batch(executor, inputs, output_directory, options, submission_path)
        output_directory.mkdir(parents=True, exist_ok=True)
        executor.verify_shared_directory(output_directory)
        _report_plan(executor, batch)
        with closing(_run_jobs(executor, batch.pending_jobs, on_progress)) as outcomes:
            written_count, job_errors = _report_outcomes(outcomes)
    current_count = len(batch.jobs) - written_count - len(job_errors)
    skipped = f"; skipped {current_count} that were finished already" if current_count else ""
    noun = "scene" if written_count == 1 else "scenes"
    logger.info("Wrote the results for %d %s to %s%s", written_count, noun, output_directory, skipped)
    errors = batch.errors + job_errors
    if errors:
        consequence = ", so no submission was written" if submission_path else ""
        raise DataError("\n  ".join([f"{len(errors)} of the images could not be finished{consequence}:", *errors]))
    if submission_path:
        mask_paths = {Path(job.scene.name): job.output_paths[OutputKind.MASK] for job in batch.jobs}
        write_submission(submission_path, mask_paths, options.overwrite)


def _plan_batch(
    executor: Executor,
    inputs: Sequence[str | Path],
    output_directory: Path,
    options: PredictionOptions,
    submission_path: Path | None,
) -> Batch:
    """Plan the jobs, and raise every error that can be known before the first prediction."""
    jobs, errors = plan_jobs(inputs, output_directory, executor.model.digest, options, partial(_map_files, executor))
    states = list(_map_files(executor, Job.inspect_outputs, jobs))
    raise_for_conflicts(states)
    if submission_path:
        parse_image_numbers([Path(job.scene.name) for job in jobs])
        if submission_path.suffix.lower() != ".csv":
            raise OutputError(f"the submission file must have the suffix .csv; got {submission_path}")
        has_new_masks = any(OutputKind.MASK in state.pending_kinds for state in states)
        if submission_path.exists() and has_new_masks and not options.overwrite:
            raise OutputError(f"{submission_path} exists already; choose another name, or add --overwrite")
    return Batch(jobs, [job for job, state in zip(jobs, states, strict=True) if state.pending_kinds], errors)


def _map_files(executor: Executor, function: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
    """Apply a short `function` on the workers, if there are any. Threads would only contend for the interpreter."""
    if executor.count_worker_threads():
        return executor.map(partial(_call_without_model, function), items, MAX_BATCH_SIZE)
    return map(function, items)


def _call_without_model(function: Callable[[Item], Result], model: Model, item: Item) -> Result:
    return function(item)


def _report_plan(executor: Executor, batch: Batch) -> None:
    thread_count = executor.count_worker_threads()
    device = f"{thread_count} worker threads" if thread_count else executor.model.device
    if batch.pending_jobs and (images := batch.jobs[0].mosaic_images):
        logger.info("Predicting %d images as the mosaic %s on %s", len(images), batch.jobs[0].scene.name, device)
        return
    logger.info(
        "Predicting %d of %d images on %s", len(batch.pending_jobs), len(batch.jobs) + len(batch.errors), device
    )
    if names := find_adjacent_images([job.scene for job in batch.jobs]):
        logger.info("%s touches %s; with --mosaic NAME, the images become one scene whose roads connect", *names)


def _run_jobs(executor: Executor, jobs: Sequence[Job], on_progress: ProgressCallback) -> Generator[Outcome, None, None]:
    """Run the small scenes concurrently, and then each large one, whose tiles occupy every CPU or worker."""
    total_pixel_count = sum(job.scene.pixel_count for job in jobs)
    max_pixel_count = MAX_SMALL_SCENE_PIXELS
    if thread_count := executor.count_worker_threads():
        balanced_pixel_count = total_pixel_count // (MIN_FILES_PER_THREAD * thread_count)
        max_pixel_count = max(max_pixel_count, min(balanced_pixel_count, MAX_WHOLE_FILE_PIXELS))
    small_jobs = [job for job in jobs if job.scene.pixel_count <= max_pixel_count and not job.mosaic_images]
    large_jobs = [job for job in jobs if job.scene.pixel_count > max_pixel_count or job.mosaic_images]
    largest_pixel_count = max((job.scene.pixel_count for job in small_jobs), default=1)
    batch_size = min(MAX_BATCH_SIZE, ceil(MIN_TASK_PIXELS / largest_pixel_count))
    with closing(executor.map(_run_whole_job, small_jobs, batch_size)) as results:
        for job, result in zip(small_jobs, results, strict=True):
            on_progress(job.scene.pixel_count, total_pixel_count)
            yield job, result
    for job in large_jobs:
        yield job, _run_job(executor, job, lambda pixel_count: on_progress(pixel_count, total_pixel_count))


def _run_whole_job(model: Model, job: Job) -> SceneResult | RoadsegError | None:
    return _run_job(ThreadExecutor(model), job, lambda pixel_count: None)


def _run_job(executor: Executor, job: Job, on_progress: Callable[[int], object]) -> SceneResult | RoadsegError | None:
    try:
        with create_gdal_env(), name_band_option("--bands"):
            return predict_scene(executor, job, on_progress)
    except (DeviceMemoryError, ClusterError):
        raise  # the other images would fail too
    except RoadsegError as error:
        return error.with_traceback(None)
    except (*GDAL_ERRORS, OSError) as error:
        return OutputError(
            f"{job.output_paths[OutputKind.MASK]} could not be written; check the free disk space and the "
            f"permissions ({error.__cause__ or error})"
        )


def _report_outcomes(outcomes: Generator[Outcome, None, None]) -> tuple[int, list[str]]:
    """Log each outcome as it arrives. Return the number of written scenes, and the error messages."""
    written_count = 0
    errors, names_without_road = [], []
    logged_notes = {""}
    for job, result in outcomes:
        if isinstance(result, RoadsegError):
            errors.append(str(result))
        elif result:
            written_count += 1
            if result.scale_note not in logged_notes:
                logged_notes.add(result.scale_note)
                logger.info("%s", result.scale_note)
            if result.warning:
                logger.warning("%s", result.warning)
            for path in result.deleted_paths:
                logger.info("Deleted %s, which belonged to the replaced mask", path)
            logger.info("%s: %s", job.scene.name, _describe_road_fraction(result))
            if not result.road_pixel_count:
                names_without_road.append(job.scene.name)
    if names_without_road:
        names = format_truncated_list(names_without_road, MAX_NAMED_FILES)
        logger.warning("no road was found in %s; if there are roads, check the pixel size, bands and exposure", names)
    return written_count, errors


def _describe_road_fraction(result: SceneResult) -> str:
    if not result.valid_pixel_count:
        return "no road, since every pixel is nodata"
    if not result.road_pixel_count:
        return "no road"
    return f"{100 * result.road_pixel_count / result.valid_pixel_count:.3g}% road"
