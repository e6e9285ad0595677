"""A raster's georeferencing, from its header, its sidecar files, its ground control points or its RPCs."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import affine
import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import RPCTransformer

from roadseg.errors import DataError
from roadseg.files import find_sidecar
from roadseg.geo.remote import is_remote

MIN_CONTROL_POINT_COUNT = 3


@dataclass(frozen=True)
class Georeferencing:
    """An affine mapping from pixels to a CRS.

    Attributes:
        crs: None if the file does not give one.
        transform: The identity if the file is not georeferenced.
        residual_px: For a transform that is fitted to ground control points, the largest error at any of them.
    """

    crs: CRS | None
    transform: Affine
    residual_px: float = 0.0


def read_georeferencing(dataset: DatasetReader) -> Georeferencing:
    """Return the georeferencing of `dataset`.

    Sidecars are parsed here, because GDAL ignores a world file that starts with a byte order mark, and does not read
    a `.prj` file beside an image.

    Raises:
        DataError: A world file or `.prj` file is malformed.
    """
    transform = _read_world_file(dataset) or dataset.transform
    if not transform.is_identity:
        return Georeferencing(dataset.crs or _read_projection_file(dataset.name), transform)
    control_points, crs = dataset.gcps
    pixels = np.array([(point.col, point.row) for point in control_points])
    coordinates = np.array([(point.x, point.y) for point in control_points])
    return _fit_affine(pixels, coordinates, crs or None) or Georeferencing(dataset.crs, transform)


def approximate_rpcs(dataset: DatasetReader) -> Georeferencing | None:
    """Fit a transform to the RPCs of `dataset`, if it has any. It ignores terrain, so only its scale is reliable."""
    if not dataset.rpcs:
        return None
    pixels = np.array([(column, row) for row in (0, dataset.height) for column in (0, dataset.width)])
    with RPCTransformer(dataset.rpcs) as transformer:
        coordinates = transformer.xy(pixels[:, 1], pixels[:, 0], zs=dataset.rpcs.height_off, offset="ul")
    return _fit_affine(pixels, np.column_stack(coordinates), CRS.from_epsg(4326))


def _fit_affine(pixels: np.ndarray, coordinates: np.ndarray, crs: CRS | None) -> Georeferencing | None:
    """Fit (N, 2) pixels to (N, 2) coordinates by least squares. Return None if the points do not span a plane."""
    if len(pixels) < MIN_CONTROL_POINT_COUNT or not np.isfinite(coordinates).all():
        return None
    design_matrix = np.column_stack([pixels, np.ones(len(pixels))])
    origin = coordinates[0]  # subtracted for numerical precision
    coefficients, _, rank, _ = np.linalg.lstsq(design_matrix, coordinates - origin)
    coefficients[2] += origin
    transform = Affine(*coefficients.T.ravel().tolist())
    if rank < MIN_CONTROL_POINT_COUNT or transform.is_degenerate:
        return None
    fitted_pixels = np.column_stack(~transform @ coordinates.T)
    return Georeferencing(crs, transform, float(np.linalg.norm(fitted_pixels - pixels, axis=1).max()))


def _read_world_file(dataset: DatasetReader) -> Affine | None:
    """Return the transform of the world file, unless there is none or the file's header takes precedence."""
    suffix = Path(dataset.name).suffix.lower()
    world_file = _find_local_sidecar(dataset.name, f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    if not world_file:
        return None
    is_used_by_gdal = any(Path(name).name == world_file.name for name in dataset.files)
    if not dataset.transform.is_identity and not is_used_by_gdal:
        return None
    try:
        transform = affine.loadsw(world_file.read_text(encoding="utf-8-sig").replace(",", "."))
        if transform.is_degenerate:
            raise ValueError("the pixel size is 0")
    except ValueError as error:
        raise DataError(f"{world_file} should be six numbers, one per line, in UTF-8; correct it ({error})") from error
    return transform


def _read_projection_file(raster_path: str) -> CRS | None:
    projection_file = _find_local_sidecar(raster_path, ".prj")
    if not projection_file:
        return None
    try:
        return CRS.from_wkt(projection_file.read_text(encoding="utf-8-sig").strip())
    except ValueError as error:
        raise DataError(f"{projection_file} should be a CRS as WKT, in UTF-8; export it again") from error


def _find_local_sidecar(raster_path: str, *suffixes: str) -> Path | zipfile.Path | None:
    return None if is_remote(raster_path) else find_sidecar(raster_path, *suffixes)
