"""Verifying that a raster refers only to local files.

GDAL opens the sources of a VRT, overview and mask sidecars, and an overview file named in metadata with any driver.
Each of them could be a URL, or a description of a web service. So each is opened here first, with only the drivers
that cannot make a request.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from xml.etree import ElementTree

from rasterio.io import DatasetReader

from roadseg.errors import DataError
from roadseg.files import is_existing_file, resolve_gdal_path
from roadseg.geo.gdal import open_dataset

IMAGE_DRIVERS = ("GTiff", "PNG", "JPEG", "JP2OpenJPEG", "HFA", "BMP", "GIF", "WEBP", "PNM")
SOURCE_DRIVERS = (*IMAGE_DRIVERS, "ENVI", "EHdr", "GPKG", "AAIGrid", "netCDF", "HDF5Image")
MAX_NESTING_DEPTH = 16

_REMOTE_NAME = re.compile(r"://|/vsi(curl|s3|gs|az|adls|oss|swift|hdfs|webhdfs)(_streaming)?[/?]", re.IGNORECASE)
_DATASET_KEY = re.compile(r"sourcefilename|sourcedataset|dempath|[xy]_dataset|.*dataset_filename.*|overview_file")
_DESCRIPTIVE_TAGS = {"metadata", "description", "srs"}  # GDAL does not follow a URL in their text


def is_vrt(path: str) -> bool:
    """Return whether `path` has the suffix of a VRT. A file with another suffix is never opened as one."""
    return path.lower().endswith(".vrt")


def open_local_dataset(path: str) -> tuple[DatasetReader, list[str]]:
    """Open a raster after verifying that reading it cannot open a network connection.

    Returns:
        The dataset, and the paths of the sources of a VRT, including those of nested VRTs.

    Raises:
        DataError: The raster or a file that it refers to is remote, unreadable, or in an unsupported format.
    """
    return _open_verified(path, IMAGE_DRIVERS, depth=0)


def _open_verified(path: str, drivers: tuple[str, ...], depth: int) -> tuple[DatasetReader, list[str]]:
    if depth > MAX_NESTING_DEPTH:
        raise DataError(f"{path} is nested over {MAX_NESTING_DEPTH} levels deep; check for a VRT that includes itself")
    source_paths = []
    if is_vrt(path) and resolve_gdal_path(path).is_file():
        drivers = ("VRT",)
        for source_path, is_raw in _list_vrt_sources(path, resolve_gdal_path(path).read_bytes()):
            source_paths.append(source_path)
            if not is_raw:
                source_paths += _verify_reference(path, source_path, depth)
    for suffix in (".ovr", ".OVR", ".msk", ".MSK"):
        if is_existing_file(path + suffix):
            _verify_reference(path, path + suffix, depth)
    dataset = open_dataset(path, drivers)
    try:
        for key, name in dataset.tags(ns="OVERVIEWS").items():
            if key.upper() == "OVERVIEW_FILE":
                _verify_reference(path, name.replace(":::BASE:::", os.path.dirname(path) + "/"), depth)
    except DataError:
        dataset.close()
        raise
    return dataset, source_paths


def _verify_reference(parent_path: str, path: str, depth: int) -> list[str]:
    _reject_remote_name(parent_path, path)
    if is_vrt(path) or not os.path.isfile(path):
        return _list_nested_sources(path, depth + 1)
    _verify_image_source(path, os.stat(path).st_mtime_ns, depth + 1)
    return []


def _list_nested_sources(path: str, depth: int) -> list[str]:
    if not resolve_gdal_path(path).is_file():
        raise DataError(f"{path} does not exist, but a VRT or sidecar refers to it; correct the reference")
    dataset, source_paths = _open_verified(path, SOURCE_DRIVERS, depth)
    dataset.close()
    return source_paths


@lru_cache(maxsize=2**16)
def _verify_image_source(path: str, modification_time_ns: int, depth: int) -> None:
    """Verify each source once, because training opens a mosaic of thousands of files for every window."""
    _list_nested_sources(path, depth)


def _reject_remote_name(parent_path: str, name: str) -> None:
    if _REMOTE_NAME.search(name):
        address = name.strip().partition("?")[0]  # a query string may hold credentials
        raise DataError(
            f"{parent_path} refers to the remote resource {address}, and roadseg does not follow such references; "
            "download it and refer to the local copy"
        )


def _list_vrt_sources(path: str, content: bytes) -> dict[tuple[str, bool], None]:
    """Return the path of each source, and whether it is a raw binary file, as an ordered set."""
    try:
        root = ElementTree.fromstring(content.decode("utf-8-sig", "surrogateescape").strip())
    except (ElementTree.ParseError, UnicodeError) as error:
        raise DataError(f"{path} cannot be read as a VRT; it must be well-formed XML in UTF-8 ({error})") from error
    directory = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
    sources: dict[tuple[str, bool], None] = {}
    for name, is_relative, is_raw in _find_dataset_names(path, root, is_descriptive=False, is_raw=False):
        _reject_remote_name(path, name)
        source_path = os.path.join(directory, name) if is_relative else name
        sources[os.path.normpath(source_path) if path.startswith("/vsi") else source_path, is_raw] = None
    return sources


def _find_dataset_names(
    path: str, element: ElementTree.Element, is_descriptive: bool, is_raw: bool
) -> Iterator[tuple[str, bool, bool]]:
    """Yield each dataset name below `element`, whether it is relative to the VRT, and whether it is a raw file.

    GDAL ignores case in tags, and accepts an attribute wherever it expects a child element.
    """
    tag = element.tag.rpartition("}")[2].lower()
    attributes = {key.lower(): value for key, value in element.attrib.items()}
    text = (element.text or "").strip()
    is_descriptive = is_descriptive or tag in _DESCRIPTIVE_TAGS
    if not is_descriptive:
        for value in (text, *element.attrib.values()):
            _reject_remote_name(path, value)
    if any(_DATASET_KEY.fullmatch(key.lower()) for key in (tag, attributes.get("key", ""), attributes.get("name", ""))):
        yield text.replace(":::BASE:::", os.path.dirname(path) + "/"), attributes.get("relativetovrt") == "1", is_raw
    for key, value in attributes.items():
        if _DATASET_KEY.fullmatch(key):
            yield value, False, False
    is_raw_band = tag == "vrtrasterband" and attributes.get("subclass", "").lower() == "vrtrawrasterband"
    for child in element:
        yield from _find_dataset_names(path, child, is_descriptive, is_raw_band)
