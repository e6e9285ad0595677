"""Planning a batch: finding its images, reading their headers, and naming their outputs."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from roadseg.errors import ConfigError, DataError, OutputError, format_truncated_list
from roadseg.files import get_file_info, walk_files
from roadseg.geo.gdal import FORMAT_NAMES
from roadseg.geo.grid import PixelGrid, RasterGrid
from roadseg.geo.mosaic import create_mosaic_grid, locate_grid
from roadseg.geo.rasters import RASTER_SUFFIXES, open_raster
from roadseg.geo.remote import convert_url_to_gdal_path, is_url, redact_path
from roadseg.geo.writer import ORIGIN_TAG, get_georeferencing_profile
from roadseg.hashing import compute_digest
from roadseg.prediction.jobs import MAX_NAMED_FILES, InputImage, Job, OutputKind, PredictionOptions
from roadseg.prediction.provenance import Provenance, compute_input_digest

if TYPE_CHECKING:
    from roadseg.geo.vector import Area

logger = logging.getLogger(__name__)

MODEL_DIGEST_LENGTH = 16
MAX_SPARSE_COVERAGE = 0.5  # a mosaic whose images cover less of its grid is predicted only where they lie
_SIDECAR_NAME = re.compile(r"\.(\w\ww|(png|jpe?g|tiff?|jp2)w|wld|prj|xml|ovr|msk|aux|rrd|ige|rpb)$|_roads\.geojson$")
_CAMERA_RAW_SUFFIXES = (".raw", ".arw", ".crw", ".nrw", ".srw", ".ecw")  # these resemble the suffix of a world file


def plan_jobs(
    inputs: Sequence[str | Path],
    output_directory: Path,
    model_digest: str,
    options: PredictionOptions,
    map_images: Callable[[Callable[[InputImage], Any], list[InputImage]], Iterable[Any]] = map,
) -> tuple[list[Job], list[str]]:
    """Create a job for each image in `inputs`, or one job for their mosaic.

    Args:
        inputs: Files, directories and URLs.
        output_directory: The directory of the outputs.
        model_digest: Identifies the model.
        options: The settings of the batch.
        map_images: Like `map`. It reads the headers.

    Returns:
        The jobs, and an error message for each image that cannot be opened.

    Raises:
        ConfigError: The name of the mosaic is not a file name.
        DataError: An input does not exist, no image is in the area of interest, or the images do not form a mosaic.
        OutputError: `output_directory` is a file, or an output would replace an input or another output.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise OutputError(f"{output_directory} is a file; -o must name a directory")
    area = _load_area(options.aoi_path) if options.aoi_path else None
    read_header = partial(_read_header, area, options.mosaic_name is not None)
    headers = list(map_images(read_header, _list_images(inputs, output_directory)))
    errors = [header for header in headers if isinstance(header, str)]
    images = [header for header in headers if isinstance(header, InputImage)]
    if not images and not errors:
        names = format_truncated_list([redact_path(str(path)) for path in inputs])
        raise DataError(f"{names} contains only outputs of roadseg; give the images")
    selected_images = [image for image in images if image.pixel_count]
    if not selected_images and not errors:
        raise DataError(f"{options.aoi_path} does not overlap any image; check the CRS of both")
    if len(selected_images) < len(images):
        logger.info("Skipping %d images outside %s", len(images) - len(selected_images), options.aoi_path)

    def create_job(scene: InputImage, members: Sequence[InputImage]) -> Job:
        output_paths = _get_output_paths(output_directory / scene.relative_path, ".tif" if scene.is_geotiff else ".png")
        return Job(scene, members, output_paths, model_digest[:MODEL_DIGEST_LENGTH], options)

    if options.mosaic_name is None:
        jobs = [create_job(image, ()) for image in selected_images]
    elif errors:
        raise DataError("\n  ".join([f"{len(errors)} of the images cannot be part of the mosaic:", *errors]))
    else:
        jobs = [create_job(_describe_mosaic(options.mosaic_name, images, area), selected_images)]
    _check_collisions(jobs, images)
    return jobs, errors


def find_adjacent_images(images: Sequence[InputImage]) -> tuple[str, str] | None:
    """Return the names of two images that touch or overlap at an edge, unlike two dates of one place, or None."""
    grids_by_crs: dict[CRS, dict[Affine, RasterGrid]] = defaultdict(dict)
    for grid in filter(None, (image.grid for image in images)):
        grids_by_crs[grid.crs][grid.transform] = grid
    for grids in (list(grids.values()) for grids in grids_by_crs.values() if len(grids) > 1):
        import shapely  # a single image does not need it

        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        margins = 2 * corners - 1  # one pixel outward
        outlines = shapely.polygons(
            [grid.project_pixels(corners * (grid.width, grid.height) + margins).T for grid in grids]
        )
        tree = shapely.STRtree(outlines)
        for grid, outline in zip(grids, outlines, strict=True):
            for index in tree.query(outline, predicate="intersects"):
                if not outline.contains(outlines[index].centroid) and not outlines[index].contains(outline.centroid):
                    return grid.name, grids[index].name
    return None


def _load_area(path: Path) -> "Area":
    from roadseg.geo.vector import Area  # slow to import

    if not path.is_file():
        raise DataError(f"the area of interest {path} does not exist; give a vector file of polygons")
    return Area.from_file(get_file_info(path))


def _read_header(area: "Area | None", requires_grid: bool, image: InputImage) -> InputImage | str | None:
    """Return `image` with its header, or an error message, or None for an earlier output in an input directory."""
    try:
        with open_raster(image.path) as raster:
            if ORIGIN_TAG in raster.tags() and image.is_discovered:
                return None
            try:
                grid = RasterGrid.from_raster(raster)
            except DataError:
                if area or requires_grid:
                    raise
                grid = None
            if requires_grid and not grid:
                raise DataError(f"{image.name} has no transform and CRS; georeference it, or omit --mosaic")
            image = replace(
                image,
                grid=grid,
                is_geotiff=raster.driver in ("GTiff", "VRT", "HFA") or bool(get_georeferencing_profile(raster)),
                digest=compute_input_digest(raster),
                pixel_count=raster.width * raster.height,
            )
            if area:
                return _restrict_image(image, area, grid or PixelGrid.from_size(raster.width, raster.height, None))
            return image
    except DataError as error:
        return str(error)


def _restrict_image(image: InputImage, area: "Area", grid: RasterGrid) -> InputImage:
    from roadseg.geo.pixel_area import PixelArea

    pixel_area = PixelArea.from_area(area, grid)
    if not pixel_area:
        return replace(image, pixel_count=0)
    if pixel_area.pixel_count >= image.pixel_count:
        return image
    digest = compute_digest(image.digest, pixel_area.compute_digest())
    return replace(image, area=pixel_area, pixel_count=pixel_area.pixel_count, digest=digest)


def _describe_mosaic(name: str, images: Sequence[InputImage], area: "Area | None") -> InputImage:
    if not re.fullmatch(r"[^/\\.][^/\\]*", name):
        raise ConfigError(f"--mosaic must be the start of the outputs' names, such as town; got {name!r}")
    grids = [image.grid for image in images if image.grid]
    grid = create_mosaic_grid(name, grids)
    digest = compute_digest([image.digest for image in images])
    mosaic = InputImage(name, "", Path(f"{name}.tif"), False, grid, True, digest, grid.width * grid.height)
    if area:
        mosaic = _restrict_image(mosaic, area, grid)
    windows = [locate_grid(image_grid, grid) for image_grid in grids]
    if sum(window.width * window.height for window in windows) < MAX_SPARSE_COVERAGE * grid.width * grid.height:
        from roadseg.geo.pixel_area import PixelArea

        covered_area = mosaic.area.intersect_windows(windows) if mosaic.area else PixelArea.from_windows(windows)
        if covered_area:
            mosaic = replace(mosaic, area=covered_area, pixel_count=covered_area.pixel_count)
    return mosaic


def _list_images(inputs: Sequence[str | Path], output_directory: Path) -> list[InputImage]:
    """Return each image once, without its header."""
    images: dict[str, InputImage] = {}
    named_paths = {Path(path) for path in inputs}

    def add_file(path: Path, relative_path: Path) -> None:
        image = InputImage(str(path), str(path.absolute()), relative_path, is_discovered=path not in named_paths)
        images.setdefault(os.path.abspath(path), image)

    for name in map(str, inputs):
        if is_url(name):
            path = convert_url_to_gdal_path(name)
            file_name = re.split(r"[/\\]", unquote(redact_path(path)))[-1].lstrip(".") or "image"
            images.setdefault(path, InputImage(redact_path(path), path, Path(file_name)))
        elif os.path.isdir(name):
            for file_path in _list_directory(Path(name), output_directory):
                add_file(file_path, file_path.relative_to(name))
        elif os.path.exists(name):
            add_file(Path(name), Path(Path(name).name))
        else:
            raise DataError(f"{name} does not exist; give image files, directories of them, or URLs")
    return list(images.values())


def _list_directory(directory: Path, output_directory: Path) -> list[Path]:
    excluded_directories = {output_directory.resolve()} - {directory.resolve()}
    images, skipped_names = [], []
    for path in walk_files(directory, tuple(excluded_directories)):
        suffix = path.suffix.lower()
        if suffix in RASTER_SUFFIXES:
            images.append(path)
        elif suffix in _CAMERA_RAW_SUFFIXES or not _SIDECAR_NAME.search(path.name.lower()):
            skipped_names.append(str(path))
    if skipped_names:
        names = format_truncated_list(skipped_names, MAX_NAMED_FILES)
        logger.warning("skipped files that lack the suffix of a supported image format: %s", names)
    if not images:
        raise DataError(f"{directory} contains no images; the supported formats are {FORMAT_NAMES}")
    return images


def _get_output_paths(base_path: Path, raster_suffix: str) -> dict[OutputKind, Path]:
    suffixes = dict.fromkeys(OutputKind, raster_suffix) | {OutputKind.ROADS: ".geojson"}
    return {kind: base_path.with_name(f"{base_path.stem}_{kind}{suffix}") for kind, suffix in suffixes.items()}


def _check_collisions(jobs: Sequence[Job], images: Sequence[InputImage]) -> None:
    input_paths = {os.path.realpath(image.path) for image in images}
    writers: dict[str, Job] = {}
    for job in jobs:
        for kind, path in job.output_paths.items():
            is_requested = kind in job.options.kinds
            if os.path.realpath(path) in input_paths and (is_requested or Provenance.from_output(path)):
                raise OutputError(
                    f"{path} is an input, and the outputs of {job.scene.name} would replace it; choose another -o"
                )
            if not is_requested:
                continue
            first_writer = writers.setdefault(str(path).casefold(), job)  # Windows and macOS ignore case
            if first_writer is not job:
                raise OutputError(
                    f"{first_writer.scene.name} and {job.scene.name} would both be written to {path}; "
                    "rename one, or predict them into separate directories"
                )
