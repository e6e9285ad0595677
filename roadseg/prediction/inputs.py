"""Deciding how the images of a job are read for a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from roadseg.geo.bands import create_band_error
from roadseg.geo.mosaic import MosaicImage, write_mosaic
from roadseg.geo.rasters import open_raster
from roadseg.geo.reader import RasterReader
from roadseg.geo.remote import is_remote
from roadseg.geo.resampling import CELL_PX
from roadseg.geo.source import RasterSource
from roadseg.geo.stretch import is_stretch_suitable
from roadseg.hashing import compute_digest
from roadseg.prediction.executors import Executor
from roadseg.prediction.jobs import InputImage, Job, PredictionOptions
from roadseg.prediction.metadata import ModelMetadata
from roadseg.prediction.model import Model

MAX_BATCH_SIZE = 16
TILED_COPY_NAME = "input.tif"


@dataclass
class SharedScene:
    """A scene that the tasks of a job read. After unpickling, it opens its own reader on first use."""

    source: RasterSource
    scratch_directory: Path

    @classmethod
    def from_reader(cls, source: RasterSource, reader: RasterReader, scratch_directory: Path) -> "SharedScene":
        """Share `reader`, which was opened from `source`, with the threads of this process."""
        scene = cls(source, scratch_directory)
        scene.reader = reader
        return scene

    def __reduce__(self) -> tuple[type, tuple]:
        return SharedScene, (self.source, self.scratch_directory)

    @cached_property
    def reader(self) -> RasterReader:
        """The reader. It uses the tiled copy that the process of the job has made, if there is one."""
        reader = self.source.open()
        reader.ensure_random_access(self.scratch_directory / TILED_COPY_NAME)
        return reader

    def detect_nodata(self, executor: Executor) -> None:
        """Detect the undeclared nodata once for all tasks. `executor` runs the scan, if one is needed."""
        if self.reader.is_small:
            return

        def map_pixels(function: Callable[[np.ndarray], np.ndarray], windows: list[Window]) -> Iterator[np.ndarray]:
            return executor.map(partial(_apply_to_pixels, self, function), windows, MAX_BATCH_SIZE)

        self.reader.nodata_rules = self.reader.detect_nodata_rules(map_pixels)

    def share_statistics(self) -> None:
        """Store the reader's nodata and stretch in `source`, so that no worker computes them again."""
        stretch = None if self.reader.dtype == "uint8" else self.reader.stretch
        self.source = replace(self.source, nodata_rules=self.reader.nodata_rules, stretch=stretch)


def create_job_source(executor: Executor, job: Job, scratch_directory: Path) -> RasterSource:
    """Return the source of the scene of `job`. For a mosaic, it is a VRT in `scratch_directory`.

    Raises:
        DataError: An image is unreadable, or does not fit the model or the other images.
    """
    if not job.mosaic_images or not job.scene.grid:
        return create_image_source(executor.model, job.scene, job.options)
    inspect_image = partial(_inspect_mosaic_image, job.options, scratch_directory)
    images = list(executor.map(inspect_image, job.mosaic_images, MAX_BATCH_SIZE))
    return replace(write_mosaic(scratch_directory / "mosaic.vrt", job.scene.grid, images), area=job.scene.area)


def create_image_source(model: Model, image: InputImage, options: PredictionOptions) -> RasterSource:
    """Describe how to read `image`: with the model's bands and, at a URL, from the smallest overview that suffices."""
    source = RasterSource(image.path, options.bands or _select_model_bands(image.path, model.metadata), area=image.area)
    if not is_remote(image.path):
        return source
    with source.open() as scene:
        groups = model.group_members(scene, options.pixel_size_m, options.tta)
        max_factor = min(min(group.resampler.cell_width, group.resampler.cell_height) for group in groups) / CELL_PX
        factors = [factor for factor in scene.raster.overviews(1) if factor <= max_factor]
    return replace(source, overview_factor=max(factors, default=1))


def apply_stored_stretch(scene: RasterReader, metadata: ModelMetadata) -> str:
    """Give `scene` the stretch of the training imagery, if it has the same data type and value range.

    Returns:
        A warning if only the value range differs, and otherwise an empty string.
    """
    if not metadata.stretch or scene.dtype != metadata.dtype:
        return ""
    if is_stretch_suitable(metadata.stretch, scene.sample_valid_pixels()):
        scene.stretch = metadata.stretch
        return ""
    return (
        f"{scene.name} has values from {np.min(scene.stretch):g} to {np.max(scene.stretch):g}, unlike the training "
        f"imagery's {np.min(metadata.stretch):g} to {np.max(metadata.stretch):g}, so it is stretched by its own range"
    )


def _apply_to_pixels(
    scene: SharedScene, function: Callable[[np.ndarray], np.ndarray], model: Model, window: Window
) -> np.ndarray:
    return function(scene.reader.decode(window))


def _inspect_mosaic_image(
    options: PredictionOptions, scratch_directory: Path, model: Model, image: InputImage
) -> MosaicImage:
    assert image.grid, "planning rejects an image without a grid"
    with create_image_source(model, image, options).open() as reader:
        blank_mask_path = scratch_directory / f"blank_{compute_digest(image.path)}.tif"
        return MosaicImage.from_reader(image.path, image.grid, reader, blank_mask_path)


def _select_model_bands(path: str, metadata: ModelMetadata) -> list[int] | None:
    """Return the bands of the training imagery, or None for red, green and blue."""
    if not metadata.bands:
        return None
    with open_raster(path) as raster:
        if raster.count == metadata.band_count:
            return metadata.bands
        if metadata.bands != [1, 2, 3]:
            trained_bands = ",".join(map(str, metadata.bands))
            problem = f"has {raster.count} bands, but the model was trained on bands {trained_bands}"
            raise create_band_error(raster, f"{problem} of {metadata.band_count}")
    return None
