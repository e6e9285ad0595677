"""Reading the features of a vector file, without following references to other files or to URLs."""

import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from roadseg.errors import DataError
from roadseg.files import FileInfo, find_sidecar, read_head, resolve_gdal_path
from roadseg.geo.geojson import ExtentFunction, read_geojson
from roadseg.geo.osm_xml import MAX_SORTED_BYTES, sort_osm_xml
from roadseg.geo.vector_formats import VECTOR_FORMATS, format_unsupported_vector

SHAPEFILE_HEADER_BYTES = 28
HEAD_BYTES = 2**16
# GDAL chooses a driver by content, and some drivers open URLs. So the content must be what the suffix says.
SIGNATURES = {
    ".gpkg": rb"SQLite format 3\x00",
    ".shp": rb"\x00\x00\x27\x0a",
    ".fgb": rb"fgb\x03fgb[\x00\x01]",
    ".pbf": rb"(?s)\x00.{3,16}OSMHeader",
    ".kmz": rb"PK\x03\x04.\x00",
}
HSTORE_PAIR = re.compile(r'"((?:[^"\\]|\\.)*)"=>"((?:[^"\\]|\\.)*)"')
NULL_TEXTS = {"", "nan", "none", "null"}

Attributes = dict[str, str | float]  # by lower-case name, without null values
LayerSelector = Callable[[dict[str, str]], list[str]]  # from the geometry type of each layer to the layers to read


@dataclass
class FeatureTable:
    """The features of a vector file that lie in an extent.

    Attributes:
        crs: The CRS of the geometries, if the file has one.
        geometries: One geometry for each feature, or None for a null one.
        attributes: The attributes of each feature. OpenStreetMap's tags are attributes too.
        has_omitted_features: Whether the file has, or may have, features outside the extent.
        is_openstreetmap: Whether GDAL's OSM driver produced the layer.
        declared_extent: The area that an OpenStreetMap extract says that it covers.
        layer_name: The name of the layer. That of a GeoJSON file is its stem, as in GDAL.
    """

    crs: str | None = None
    geometries: np.ndarray = field(default_factory=lambda: np.array([], object))
    attributes: list[Attributes] = field(default_factory=list)
    has_omitted_features: bool = False
    is_openstreetmap: bool = False
    declared_extent: shapely.Polygon | None = None
    layer_name: str = ""


def read_features(file: FileInfo, select_layers: LayerSelector, get_extent: ExtentFunction) -> FeatureTable:
    """Read a vector file.

    Args:
        file: The file. A GeoJSON file of zero bytes has no features.
        select_layers: Chooses the layers, in a format that has them.
        get_extent: Returns the area to read, in the CRS that it is given.

    Returns:
        The features that intersect the extent, and those with a null geometry.

    Raises:
        DataError: The format is not supported, or the file is missing or corrupt.
    """
    if file.suffix not in VECTOR_FORMATS:
        raise DataError(format_unsupported_vector(file.path))
    if not resolve_gdal_path(file.path).is_file():
        raise DataError(f"{file.path} does not exist; check the path")
    if VECTOR_FORMATS[file.suffix] == "GeoJSON":
        return _read_geojson_table(file.path, get_extent) if file.size else FeatureTable()
    source, options = _prepare_source(file)
    with _wrap_ogr_errors(file):
        layers = {name: geometry_type for name, geometry_type in pyogrio.list_layers(source) if geometry_type}
        tables = [_read_layer(source, layer, get_extent, options) for layer in select_layers(layers)]
    table, *others = tables
    for other in others:
        table.geometries = np.concatenate([table.geometries, other.geometries])
        table.attributes += other.attributes
    return table


def _read_geojson_table(path: str, get_extent: ExtentFunction) -> FeatureTable:
    crs, geometry_list, properties, has_omitted_features = read_geojson(path, get_extent)
    geometries = np.array(geometry_list, object)
    is_kept = np.ones(len(geometries), bool)
    extent = get_extent(crs) if len(geometries) else None
    if extent is not None:
        is_null = shapely.is_missing(geometries) | shapely.is_empty(geometries)
        is_kept = is_null | shapely.intersects(extent, shapely.envelope(geometries))
    attributes = [_normalize_attributes(properties[index]) for index in np.flatnonzero(is_kept)]
    has_omitted_features = has_omitted_features or not is_kept.all()
    return FeatureTable(crs, geometries[is_kept], attributes, has_omitted_features, layer_name=PurePath(path).stem)


@contextmanager
def _wrap_ogr_errors(file: FileInfo) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # callers count the defects instead
            yield
    except (DataSourceError, DataLayerError) as error:
        raise DataError(
            f"{file.path} cannot be read as {VECTOR_FORMATS[file.suffix]} ({error}); copy or export it again"
        ) from error


def _prepare_source(file: FileInfo) -> tuple[str | bytes, dict[str, str]]:
    """Verify the file's format, and return what pyogrio opens and the driver's open options."""
    head = read_head(file.path, HEAD_BYTES)
    signature = SIGNATURES.get(file.suffix)
    matches_suffix = re.match(signature, head) if signature else f".{_get_xml_root_tag(head)}" == file.suffix
    if not matches_suffix:
        raise DataError(
            f"{file.path} is not {VECTOR_FORMATS[file.suffix]}, despite its suffix; download or export it again"
        )
    if file.suffix == ".shp":
        _require_complete_shapefile(file.path)
    if file.suffix == ".osm" and file.size <= MAX_SORTED_BYTES:
        return sort_osm_xml(file.path), {"USE_CUSTOM_INDEXING": "NO"}  # that index rejects an editor's negative ids
    if "!" in file.path and file.crc is None:  # pyogrio would take it for the start of an archive member
        return f"/vsisubfile/0,{file.path}", {}
    return file.path, {}


def _get_xml_root_tag(head: bytes) -> str | None:
    parser: Any = ElementTree.XMLPullParser(["start"])
    try:
        parser.feed(head)
        events = list(parser.read_events())
    except ElementTree.ParseError:
        return None
    return events[0][1].tag.rpartition("}")[2] if events else None


def _require_complete_shapefile(path: str) -> None:
    """Compare the size of each part with its header, because GDAL reads a truncated file as null geometries."""
    for suffix in (".shp", ".shx", ".dbf"):
        part = find_sidecar(path, suffix)
        if not part:
            continue
        with part.open("rb") as stream:
            header = stream.read(SHAPEFILE_HEADER_BYTES).ljust(SHAPEFILE_HEADER_BYTES, b"\xff")
            actual_size = stream.seek(0, os.SEEK_END)
        if suffix == ".dbf":
            record_count, header_size, record_size = struct.unpack_from("<IHH", header, 4)
            expected_size = header_size + record_count * record_size
        else:
            expected_size = 2 * int.from_bytes(header[24:])  # in 16-bit words
        if actual_size < expected_size:
            raise DataError(f"{part} is truncated ({actual_size} of {expected_size} bytes); copy or export it again")


def _read_layer(source: str | bytes, layer: str, get_extent: ExtentFunction, options: dict[str, str]) -> FeatureTable:
    info = pyogrio.read_info(source, layer=layer, **options)
    extent = get_extent(info["crs"]) if info["crs"] else None
    arguments = {"layer": layer, "mask": extent, "force_2d": True, "datetime_as_string": True, **options}
    try:
        metadata, _, wkb, columns = pyogrio.raw.read(source, **arguments)
    except UnicodeDecodeError:  # a Shapefile truncates long text in the middle of a character
        metadata, _, wkb, columns = pyogrio.raw.read(source, encoding="ISO-8859-1", **arguments)
    names = list(metadata["fields"])
    rows = zip(*(column.tolist() for column in columns), strict=True) if names else [()] * len(wkb)
    attributes = [_normalize_attributes(dict(zip(names, row, strict=True))) for row in rows]
    with np.errstate(invalid="ignore"):
        geometries = shapely.from_wkb(wkb, on_invalid="fix")
    table = FeatureTable(metadata["crs"], geometries, attributes, info["features"] != len(wkb), "other_tags" in names)
    table.layer_name = layer
    if info["driver"] == "OSM" and info["total_bounds"]:
        table.declared_extent = shapely.box(*info["total_bounds"])
    return table


def _normalize_attributes(properties: dict[str, Any]) -> Attributes:
    """Flatten OpenStreetMap's nested tags, convert names to lower case, and drop null values."""
    other_tags, nested_tags = properties.get("other_tags"), properties.get("tags")
    if isinstance(other_tags, str):
        properties = properties | dict(HSTORE_PAIR.findall(other_tags))
    if isinstance(nested_tags, dict):
        properties = properties | nested_tags
    attributes: Attributes = {}
    for name, value in properties.items():
        text = str(value).strip()
        if text.lower() not in NULL_TEXTS:
            attributes[name.strip().lower()] = value if isinstance(value, int | float) else text
    return attributes
