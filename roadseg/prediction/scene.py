"""Predicting one scene into its output files."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock, Timeout

from roadseg.errors import OutputError
from roadseg.geo.mosaic import write_cropped_vrt
from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import Resampler
from roadseg.geo.writer import ORIGIN_TAG, THRESHOLD_TAG, get_georeferencing_profile
from roadseg.prediction.executors import Executor
from roadseg.prediction.inputs import TILED_COPY_NAME, SharedScene, apply_stored_stretch, create_job_source
from roadseg.prediction.jobs import Job, OutputKind, raise_for_conflicts
from roadseg.prediction.metadata import ModelMetadata
from roadseg.prediction.outputs import create_writer, write_block
from roadseg.prediction.windows import SceneTasks, get_checkpoint_root, prepare_checkpoint_directory, write_windows

if TYPE_CHECKING:
    from roadseg.graph.tracing import RoadGraph


@dataclass
class SceneResult:
    """The road and valid pixel counts of a predicted scene, and a note on its scale and a warning that may be empty."""

    scale_note: str = ""
    warning: str = ""
    road_pixel_count: int = 0
    valid_pixel_count: int = 0
    deleted_paths: list[Path] = field(default_factory=list)


def predict_scene(executor: Executor, job: Job, on_progress: Callable[[int], object]) -> SceneResult | None:
    """Write the outputs of `job` that are missing. Each appears under its name only when it is complete.

    Args:
        executor: Runs the tasks of the scene, with the model that `job` was planned for.
        job: The input, the output paths and the options.
        on_progress: Called with the number of pixels in each finished block.

    Returns:
        The statistics of the mask, or None if another process has written the outputs since the job was planned.

    Raises:
        DataError: The input cannot be read, or does not fit the model.
        ModelError: Inference failed.
        OutputError: Another process is writing the outputs, or has written different ones.
        OSError: An output cannot be written.
    """
    with lock_scratch_directory(job.output_paths[OutputKind.MASK]) as scratch_directory:
        state = job.inspect_outputs()  # another process may have written since planning
        raise_for_conflicts([state])
        if not state.pending_kinds:
            return None
        source = create_job_source(executor, job, scratch_directory)
        with source.open() as reader:
            scene = SharedScene.from_reader(source, reader, scratch_directory)
            staged_paths, result = _stage_outputs(executor, job, scene, state.pending_kinds, on_progress)
        for path in state.stale_paths:
            path.unlink(missing_ok=True)
            result.deleted_paths.append(path)
        # The old outputs are deleted first, so that an interruption cannot leave them beside new ones.
        for kind in state.pending_kinds[1:]:
            job.output_paths[kind].unlink(missing_ok=True)
        for kind in state.pending_kinds:
            staged_paths[kind].replace(job.output_paths[kind])
        shutil.rmtree(get_checkpoint_root(job), ignore_errors=True)
        return result


@contextmanager
def lock_scratch_directory(mask_path: Path) -> Iterator[Path]:
    """Yield an empty hidden directory beside `mask_path`, which excludes other processes and is removed afterward.

    Raises:
        OutputError: Another process holds the directory.
    """
    directory = mask_path.with_name(f".{mask_path.name}.partial").absolute()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / "lock").acquire(timeout=0)
    except Timeout:
        raise OutputError(f"{mask_path} is being written by another run; wait for it, or choose another -o") from None
    with lock:
        for path in directory.glob("*.*"):  # left by a killed process
            path.unlink()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _stage_outputs(
    executor: Executor,
    job: Job,
    shared_scene: SharedScene,
    kinds: list[OutputKind],
    on_progress: Callable[[int], object],
) -> tuple[dict[OutputKind, Path], SceneResult]:
    """Write the outputs of `kinds` into the scratch directory, and return their paths and the statistics."""
    model, options, scene = executor.model, job.options, shared_scene.reader
    threshold = options.threshold or model.metadata.decision_threshold
    georeferencing = get_georeferencing_profile(scene.raster)
    grid = scene.grid if OutputKind.ROADS in kinds else None  # raises before the slow part if the grid is unusable
    resampler = model.create_resampler(scene, options.pixel_size_m)
    result = SceneResult(_describe_scale(scene, resampler, model.metadata, options.pixel_size_m))
    scene.ensure_random_access(shared_scene.scratch_directory / TILED_COPY_NAME)
    shared_scene.detect_nodata(executor)
    result.warning = apply_stored_stretch(scene, model.metadata)

    paths = {kind: shared_scene.scratch_directory / f"{kind}{job.output_paths[kind].suffix}" for kind in kinds}
    with ExitStack() as stack:
        writers = {kind: stack.enter_context(create_writer(kind, path, scene)) for kind, path in paths.items()}
        if executor.count_worker_threads() or scene.area or get_checkpoint_root(job).exists():
            shared_scene.share_statistics()
            tasks = SceneTasks(shared_scene, options, threshold, paths, prepare_checkpoint_directory(job, kinds))
            counts = write_windows(executor, tasks, writers, job.scene.pixel_count)
        else:
            write = partial(write_block, scene, threshold, writers)
            counts = model.map_blocks(write, scene, options.pixel_size_m, options.tta)
        for pixel_count, valid_count, road_count in stack.enter_context(closing(counts)):
            result.valid_pixel_count += valid_count
            result.road_pixel_count += road_count
            on_progress(pixel_count)
        for kind, writer in writers.items():
            tags = {ORIGIN_TAG: str(job.get_provenance(kind))}
            if kind == OutputKind.PROBABILITY:
                tags[THRESHOLD_TAG] = repr(threshold)
            writer.finish(georeferencing, tags)

    if OutputKind.ROADS in kinds:
        from roadseg.prediction.road_graph import write_road_graph  # slow to import

        road_graph = _trace_area(writers[OutputKind.ROADS].path, scene, resampler, threshold, options.bridge)
        pixel_size_m = float(np.mean(scene.pixel_size_m)) if scene.pixel_size_m else options.pixel_size_m
        write_road_graph(paths[OutputKind.ROADS], road_graph, grid, pixel_size_m, job)
    return paths, result


def _trace_area(path: Path, scene: RasterReader, resampler: Resampler, threshold: float, bridge: bool) -> "RoadGraph":
    """Trace the probability raster at `path`, but only within the bounds of the scene's area."""
    import shapely

    from roadseg.prediction.road_graph import trace_probability

    window = scene.get_area_window(scene.window)
    if not window or window == scene.window:
        return trace_probability(path, resampler, threshold, bridge)
    graph = trace_probability(write_cropped_vrt(path, window), resampler, threshold, bridge)
    offset = np.array([window.col_off, window.row_off])
    return replace(graph, lines=shapely.transform(graph.lines, lambda points: points + offset))


def _describe_scale(
    scene: RasterReader, resampler: Resampler, metadata: ModelMetadata, default_pixel_size_m: float | None
) -> str:
    scene_size_m = np.mean(scene.pixel_size_m) if scene.pixel_size_m else default_pixel_size_m
    model_size_m = metadata.pixel_size_m
    if scene_size_m and not model_size_m:
        return "The model does not know its pixel size (train it with data.pixel_size), so nothing is resampled"
    if model_size_m and not scene_size_m:
        return (
            f"Assuming that pixels of unknown size are the model's {model_size_m:.3g} m; --pixel-size sets their size"
        )
    if model_size_m and resampler != Resampler.from_scale(metadata.scale):
        working_size_m = model_size_m / metadata.scale
        return f"Resampling {scene_size_m:.3g} m pixels to the network's {working_size_m:.3g} m, and the result back"
    return ""
