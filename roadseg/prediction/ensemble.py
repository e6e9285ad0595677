"""Averaging the probabilities of several models."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from rasterio.windows import Window

from roadseg.errors import ModelError, format_truncated_list
from roadseg.geo.rasters import get_relative_slices, subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.hashing import compute_digest
from roadseg.parallel import Result
from roadseg.prediction.executors import map_with_prefetch
from roadseg.prediction.model import MODEL_FILE_NAME, MemberGroup, Model
from roadseg.prediction.predictors import EnsemblePredictor, Predictor
from roadseg.prediction.tiling import CHUNK_PX, Block, assemble_window, map_blocks

logger = logging.getLogger(__name__)

# Members that tile a scene differently are averaged in windows of this side. Tiles on a border are predicted twice.
WINDOW_PX = 6 * CHUNK_PX


class Ensemble(Model):
    """A model whose probability is the mean of those of its members, each at its own scale.

    Args:
        members: The models.

    Raises:
        ModelError: The members read imagery with different bands or stretches.
    """

    def __init__(self, members: Sequence[Model]) -> None:
        _validate_members(members)
        self.members = sorted(members, key=lambda member: member.digest)  # so that their order changes no rounding
        self.name = " + ".join(member.name for member in members)
        self.digest = compute_digest([member.digest for member in self.members])
        self.uses_cuda = all(member.uses_cuda for member in members)
        notices = dict.fromkeys(member.metadata.license_notice for member in members)
        self.metadata = replace(
            max((member.metadata for member in self.members), key=lambda metadata: metadata.scale),
            decision_threshold=fmean(member.metadata.decision_threshold for member in members),
            license_notice=" ".join(filter(None, notices)),
            source_run="",
        )

    def __reduce__(self) -> tuple[type, tuple]:
        return Ensemble, (self.members,)

    def get_predictor(self, tta: bool = False) -> Predictor:
        """Return the predictor that passes the same tiles to every member."""
        return EnsemblePredictor([member.get_predictor(tta) for member in self.members])

    def predict_window(
        self, scene: RasterReader, window: Window, pixel_size_m: float | None = None, tta: bool = False
    ) -> np.ndarray:
        """Return the mean probability of `window`, in the pixels of `scene`."""
        probability = np.zeros((window.height, window.width), np.float32)
        for resampler, predictor, weight in self.group_members(scene, pixel_size_m, tta):
            group_probability = assemble_window(scene, window, resampler, predictor)
            group_probability *= weight
            probability += group_probability
        return np.minimum(probability, 1, out=probability)

    def map_blocks(
        self, function: Callable[[Block], Result], scene: RasterReader, pixel_size_m: float | None, tta: bool
    ) -> Generator[Result, None, None]:
        """Predict `scene`, and yield `function(block)` for blocks that partition it."""
        groups = self.group_members(scene, pixel_size_m, tta)
        if len(groups) == 1:
            yield from map_blocks(function, scene, scene.window, groups[0].resampler, groups[0].predictor)
            return

        def process_chunk(item: tuple[Window, np.ndarray]) -> Result:
            chunk, chunk_probability = item
            _, valid = scene.read_raw(chunk)
            return function(Block(chunk, np.ascontiguousarray(chunk_probability), None if valid.all() else valid))

        for window in subdivide_window(scene.window, WINDOW_PX, WINDOW_PX):
            probability = self.predict_window(scene, window, pixel_size_m, tta)
            chunks = subdivide_window(window, CHUNK_PX, CHUNK_PX)
            items = [(chunk, probability[get_relative_slices(chunk, window)]) for chunk in chunks]
            yield from map_with_prefetch(process_chunk, items)

    def group_members(self, scene: RasterReader, pixel_size_m: float | None, tta: bool) -> list[MemberGroup]:
        """Combine the members that cut `scene` into the same tiles, so that those are read and resampled once."""
        groups = defaultdict(list)
        for member in self.members:
            predictor = member.get_predictor(tta)
            resampler = member.create_resampler(scene, pixel_size_m)
            groups[resampler, predictor.stride, predictor.max_tile_px, predictor.crs_aligned].append(predictor)
        return [
            MemberGroup(resampler, EnsemblePredictor(predictors), len(predictors) / len(self.members))
            for (resampler, *_), predictors in groups.items()
        ]


def load_models(sources: Sequence[str | os.PathLike[str]]) -> Model:
    """Return the model that `sources` name, or their `Ensemble` if they name several.

    Args:
        sources: What `Model` takes, or the directories of sweeps, which stand for their finished jobs.

    Raises:
        ModelError: A model cannot be loaded, a sweep has no finished job, or the models cannot be combined.
        TrackingError: An MLflow run or model does not exist.
    """
    models = [Model(member) for source in sources for member in _expand_sweep(os.fspath(source))]
    if not models:
        raise ModelError("no model was given; expected at least one")
    if len(models) == 1:
        return models[0]
    logger.info("Averaging %d models: %s", len(models), format_truncated_list([model.name for model in models]))
    return Ensemble(models)


def _expand_sweep(source: str) -> list[str]:
    """Return the directories of the finished jobs if `source` is a sweep, and otherwise only `source`."""
    directory = Path(source).expanduser()
    if not any((directory / name).is_file() for name in ("multirun.yaml", "optimization_results.yaml", "sweep.json")):
        return [source]
    jobs = sorted({path.parent for name in ("run.json", "failed.txt") for path in directory.rglob(name)})
    finished_jobs = [str(job) for job in jobs if (job / "metrics.json").exists() and (job / MODEL_FILE_NAME).exists()]
    if not finished_jobs:
        raise ModelError(f"the sweep {source} has no finished job; finish one with roadseg train resume=JOB_DIRECTORY")
    if omitted_jobs := [str(job) for job in jobs if str(job) not in finished_jobs]:
        logger.warning("left out the jobs that failed or are unfinished: %s", format_truncated_list(omitted_jobs))
    return finished_jobs


def _validate_members(members: Sequence[Model]) -> None:
    """Raise a `ModelError` unless one reading of a scene suits all `members`."""
    first, *others = members
    for other in others:
        keys = ["bands", "stretch"]
        if first.metadata.bands:
            keys.append("band_count")
        for key in keys:
            expected, actual = getattr(first.metadata, key), getattr(other.metadata, key)
            if actual != expected:
                raise ModelError(
                    f"{other.name} has {key}={actual}, but {first.name} has {key}={expected}; "
                    "the models of an ensemble must be trained on the same kind of imagery"
                )
