"""The GDAL configuration and error handling that every raster access shares."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from roadseg.errors import DataError
from roadseg.geo.remote import call_with_retries, create_remote_error, get_remote_options, redact_path

GDAL_ERRORS = (RasterioError, CPLE_BaseError)
GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,  # in bytes; the default is 5% of the machine's memory
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # find sidecars by name, without listing the directory
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # otherwise a truncated JPEG is padded with gray
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that code path does not detect a truncated PNG
    "VRT_SHARED_SOURCE": "NO",  # handles in different threads must not share source datasets
}
FORMAT_NAMES = "PNG, JPEG, TIFF, VRT, JPEG 2000, ERDAS Imagine, BMP, GIF, WebP and PNM"

_warning_filter_lock = threading.RLock()  # warnings.catch_warnings is not thread-safe


def create_gdal_env(**options: str) -> rasterio.Env:
    """Return a `rasterio.Env` with `GDAL_OPTIONS` and `options`, except those that environment variables set.

    An environment belongs to the thread that enters it.
    """
    merged_options = GDAL_OPTIONS | options
    return rasterio.Env(**{name: value for name, value in merged_options.items() if name not in os.environ})


@contextmanager
def allow_missing_georeferencing() -> Iterator[None]:
    """Suppress the warning that rasterio gives when it opens or creates a raster without georeferencing."""
    with _warning_filter_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


@contextmanager
def wrap_gdal_errors(path: str, is_remote: bool = False, **options: str) -> Iterator[None]:
    """Enter roadseg's GDAL environment with the additional `options`, and translate errors in reading `path`.

    Raises:
        DataError: GDAL reported an error inside the block. If `is_remote`, it is a `RemoteReadError`.
    """
    try:
        with create_gdal_env(**(get_remote_options() if is_remote else {}), **options):
            yield
    except UnicodeEncodeError as error:
        raise DataError(f"{path!r} has a name that is not valid UTF-8; rename it") from error
    except GDAL_ERRORS as error:
        root_cause: BaseException = error
        while root_cause.__cause__:
            root_cause = root_cause.__cause__
        reason = str(root_cause).strip()
        if is_remote:
            raise create_remote_error(path, reason) from None  # the cause may contain credentials
        if "not recognized as" in reason:
            advice = f"the supported formats are {FORMAT_NAMES}"
        else:
            advice = "replace it if it is truncated or corrupt, or encode it again with another tool"
        raise DataError(f"{path} cannot be read as an image; {advice} ({reason})") from error


def open_dataset(path: str, drivers: Sequence[str], is_remote: bool = False, **options: str) -> DatasetReader:
    """Open `path` with the GDAL `options` and one of `drivers`, of which `rasterio.open` accepts only one.

    Raises:
        DataError: None of the drivers can open the file.
    """

    def open_once() -> DatasetReader:
        with wrap_gdal_errors(path, is_remote, **options), allow_missing_georeferencing():
            if not is_remote:
                return DatasetReader(path, driver=list(drivers))
            # GDAL ignores a tag, a mask or an overview whose request failed, so the header is read twice.
            with DatasetReader(path, driver=list(drivers)) as first_dataset:
                first_header = _read_header(first_dataset)
            dataset = DatasetReader(path, driver=list(drivers))
            if _read_header(dataset) == first_header:
                return dataset
            dataset.close()
            raise create_remote_error(path, "two requests for its header gave different results")

    return call_with_retries(open_once)


def _read_header(dataset: DatasetReader) -> str:
    if dataset.tags(ns="OVERVIEWS"):  # GDAL would open the file that these name, with any driver
        raise DataError(f"{redact_path(dataset.name)} refers to an external overview file; convert it to a COG")
    overview_factors = dataset.overviews(1) if dataset.driver == "GTiff" else None  # a VRT would open its sources
    return repr((dataset.profile, dataset.colorinterp, dataset.descriptions, dataset.mask_flag_enums, overview_factors))
