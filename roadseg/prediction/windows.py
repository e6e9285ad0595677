"""Predicting a scene as independent tasks whose results are files, so that any worker or a later run can use them.

A tile task runs the network on one tile, and stores its probability. A window task blends the stored tiles of one
square of the scene, and stores its compressed part of each output. The process of the job only concatenates the parts.
"""

import logging
import shutil
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from rasterio.windows import Window

from roadseg import __version__
from roadseg.atomic import open_atomic_path
from roadseg.errors import OutputError
from roadseg.geo.rasters import get_relative_slices, subdivide_window
from roadseg.geo.writer import PART_PX, RasterWriter
from roadseg.hashing import compute_digest
from roadseg.prediction.executors import Executor
from roadseg.prediction.inputs import SharedScene
from roadseg.prediction.jobs import Job, OutputKind, PredictionOptions
from roadseg.prediction.model import MemberGroup, Model
from roadseg.prediction.outputs import PixelCounts, create_writer, write_block
from roadseg.prediction.tiles import Tile, plan_tiles
from roadseg.prediction.tiling import CHUNK_PX, Block, PredictedTile, map_predicted_tiles, predict_batch

logger = logging.getLogger(__name__)

GroupTile = tuple[int, Tile]  # a tile, after the index of the group of models that predicts it


@dataclass(frozen=True)
class SceneTasks:
    """The tasks of one scene. It is picklable.

    Attributes:
        scene: The scene.
        options: The settings of the batch.
        threshold: A probability above this is road.
        staged_paths: The path of each output to write.
        directory: The directory of the tasks' results.
    """

    scene: SharedScene
    options: PredictionOptions
    threshold: float
    staged_paths: Mapping[OutputKind, Path]
    directory: Path

    def get_tile_path(self, group_tile: GroupTile) -> Path:
        """Return the file of the result of `predict_tile`."""
        group_index, tile = group_tile
        return self.directory / f"tile_{group_index}_{tile.row.input_range[0]}_{tile.column.input_range[0]}.npy"

    def get_window_path(self, window: Window) -> Path:
        """Return the file of the result of `encode_window`."""
        return self.directory / f"window_{window.row_off}_{window.col_off}.npz"

    def list_tiles(self, model: Model, window: Window) -> list[GroupTile]:
        """Return the tiles that `encode_window` needs for `window`."""
        groups = enumerate(self._group_members(model))
        return [(index, tile) for index, group in groups for tile in self._plan_tiles(group, window)]

    def predict_tile(self, model: Model, group_tile: GroupTile) -> None:
        """Store the probability of a tile, unless an earlier run has."""
        path = self.get_tile_path(group_tile)
        if path.exists():
            return
        group_index, tile = group_tile
        group = self._group_members(model)[group_index]
        (predicted,) = predict_batch(self.scene.reader, group.resampler, group.predictor, [tile])
        if predicted.has_nodata:
            path.with_suffix(".nodata").touch()
        with open_atomic_path(path) as temporary_path, temporary_path.open("wb") as stream:
            np.save(stream, predicted.probability)

    def encode_window(self, model: Model, window: Window) -> Window:
        """Store the pixel counts of `window` and its part of each output, and return `window`."""
        scene = self.scene.reader
        probability, valid = self._blend_window(model, window)
        writers = {kind: create_writer(kind, path, scene, is_part=True) for kind, path in self.staged_paths.items()}
        counts = []
        for chunk in subdivide_window(window, CHUNK_PX, CHUNK_PX):
            slices = get_relative_slices(chunk, window)
            counts.append(write_block(scene, self.threshold, writers, Block(chunk, probability[slices], valid[slices])))
        arrays = {"counts": np.sum(counts, axis=0)}
        for kind, writer in writers.items():
            arrays |= {f"{kind}.{name}": array for name, array in writer.export_part().items()}
        with open_atomic_path(self.get_window_path(window)) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **arrays)
        return window

    def _blend_window(self, model: Model, window: Window) -> tuple[np.ndarray, np.ndarray]:
        probability = np.zeros((window.height, window.width), np.float32)
        valid = np.ones(probability.shape, bool)
        for group_index, group in enumerate(self._group_members(model)):

            def add_block(block: Block, weight: float = group.weight) -> None:
                slices = get_relative_slices(block.window, window)
                probability[slices] += block.probability if weight == 1 else block.probability.clip(0, 1) * weight
                if block.valid is not None:
                    valid[slices] = block.valid

            tiles = (self._load_tile((group_index, tile)) for tile in self._plan_tiles(group, window))
            list(map_predicted_tiles(add_block, tiles, self.scene.reader, window, group.resampler))
        return probability, valid

    def _load_tile(self, group_tile: GroupTile) -> PredictedTile:
        path = self.get_tile_path(group_tile)
        probability = np.load(path, mmap_mode="c")  # copy-on-write, since blending changes the seams in place
        return PredictedTile(group_tile[1], np.asarray(probability), path.with_suffix(".nodata").exists())

    def _group_members(self, model: Model) -> list[MemberGroup]:
        return model.group_members(self.scene.reader, self.options.pixel_size_m, self.options.tta)

    def _plan_tiles(self, group: MemberGroup, window: Window) -> list[Tile]:
        return plan_tiles(self.scene.reader, window, group.resampler, group.predictor)


def get_checkpoint_root(job: Job) -> Path:
    """Return the hidden directory that keeps the finished tasks of `job` until its outputs are complete."""
    mask_path = job.output_paths[OutputKind.MASK]
    return mask_path.with_name(f".{mask_path.name}.windows").absolute()


def prepare_checkpoint_directory(job: Job, kinds: list[OutputKind]) -> Path:
    """Return the directory of the tasks that write `kinds`, and delete those of another model, option or input."""
    directory = get_checkpoint_root(job) / compute_digest(__version__, kinds, job.get_provenance(OutputKind.MASK))
    directory.mkdir(parents=True, exist_ok=True)
    for stale_directory in set(directory.parent.iterdir()) - {directory}:
        shutil.rmtree(stale_directory, ignore_errors=True)
    return directory


def write_windows(
    executor: Executor, tasks: SceneTasks, writers: Mapping[OutputKind, RasterWriter], total_pixel_count: int
) -> Generator[PixelCounts, None, None]:
    """Fill `writers` window by window, and yield the counts of each. Their `pixel_count` sums to `total_pixel_count`.

    Raises:
        OutputError: The stored result of a task is corrupt.
    """
    scene = tasks.scene.reader
    finished_windows, pending_windows = [], []
    for window in subdivide_window(scene.window, PART_PX, PART_PX):
        if not scene.get_area_window(window):
            for writer in writers.values():
                writer.add_nodata_part(window)
        elif tasks.get_window_path(window).exists():
            finished_windows.append(window)
        else:
            pending_windows.append(window)
    windows = finished_windows + pending_windows
    if finished_windows:
        logger.info("Resuming %s: %d of %d windows are finished", scene.name, len(finished_windows), len(windows))
    progress_scale = total_pixel_count / sum(window.width * window.height for window in windows)
    with closing(_run_tasks(executor, tasks, pending_windows)) as encoded_windows:
        for window in chain(finished_windows, encoded_windows):
            counts = _add_parts(tasks.get_window_path(window), writers)
            yield counts._replace(pixel_count=round(counts.pixel_count * progress_scale))


def _run_tasks(executor: Executor, tasks: SceneTasks, windows: list[Window]) -> Generator[Window, None, None]:
    """Yield each of `windows` once it is stored. It starts when its tiles exist, which are deleted after use."""
    tiles_by_window = [tasks.list_tiles(executor.model, window) for window in windows]
    last_uses = {tile: index for index, tiles in enumerate(tiles_by_window) for tile in tiles}  # in order of first use

    def iterate_ready_windows(finished_tiles: Iterator[tuple[GroupTile, None]]) -> Iterator[Window]:
        stored_tiles: set[GroupTile] = set()
        for window, tiles in zip(windows, tiles_by_window, strict=True):
            while not stored_tiles.issuperset(tiles):
                stored_tiles.add(next(finished_tiles)[0])
            yield window

    with closing(executor.map(tasks.predict_tile, list(last_uses))) as tile_results:
        ready_windows = iterate_ready_windows(zip(last_uses, tile_results, strict=True))
        with closing(executor.map(tasks.encode_window, ready_windows)) as encoded_windows:
            for index, window in enumerate(encoded_windows):
                for tile in tiles_by_window[index]:
                    if last_uses[tile] == index:
                        tasks.get_tile_path(tile).unlink(missing_ok=True)
                yield window


def _add_parts(path: Path, writers: Mapping[OutputKind, RasterWriter]) -> PixelCounts:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (BadZipFile, EOFError, ValueError) as error:
        path.unlink()
        raise OutputError(f"{path} was corrupt and has been deleted; run the command again") from error
    for kind, writer in writers.items():
        writer.add_part({name.removeprefix(f"{kind}."): array for name, array in arrays.items()})
    return PixelCounts(*arrays["counts"].tolist())
