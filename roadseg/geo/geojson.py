"""Reading GeoJSON. GDAL's driver is not used, because it drops malformed features silently and fetches a linked CRS."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import shapely
from pyproj import CRS
from pyproj.exceptions import CRSError

from roadseg.errors import DataError
from roadseg.files import parse_json, read_text

DEFAULT_CRS = "EPSG:4326"
PIXEL_CRS_PREFIXES = ('LOCAL_CS["pixels"', 'ENGCRS["pixels"')
MIN_FILTERED_CHARACTERS = 2**20  # a longer text is filtered while it is parsed, which bounds memory
GEOMETRY_TYPES = {"point", "multipoint", "linestring", "multilinestring", "polygon", "multipolygon"}
OUTSIDE = object()  # replaces a feature that lies outside the extent

ExtentFunction = Callable[[str], shapely.Geometry | None]  # from a CRS to the area to read in it, or None for all


def read_geojson(path: str, get_extent: ExtentFunction) -> tuple[str, list[shapely.Geometry | None], list[dict], bool]:
    """Read a feature collection, a list of features, one feature or one geometry.

    Args:
        path: The file, as GDAL would open it.
        get_extent: Returns the area outside which features may be omitted.

    Returns:
        The CRS, the geometries (None for a null one), their properties, and whether any feature was omitted.

    Raises:
        DataError: The file is not GeoJSON, or a feature or the CRS is malformed.
    """
    text = read_text(path)
    is_large = len(text) >= MIN_FILTERED_CHARACTERS
    document = _parse(path, text, get_extent(DEFAULT_CRS) if is_large else None, get_extent)
    crs = _get_crs(path, document)
    features = _get_features(path, document)
    geometries, properties = [], []
    for number, feature in enumerate(features, 1):
        if feature is OUTSIDE:
            continue
        try:
            geometries.append(_build_geometry(feature["geometry"]))
            properties.append(dict(feature.get("properties") or {}))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            reason = f"it has no member {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{path}: feature {number} is malformed ({reason}); correct or delete it") from error
    return crs, geometries, properties, len(geometries) < len(features)


def _parse(path: str, text: str, extent: shapely.Geometry | None, get_extent: ExtentFunction) -> Any:
    """Parse `text` within the `extent` in the default CRS, and again if the document turns out to have another."""
    if extent is None:
        return parse_json(path, text)
    document = parse_json(path, text, partial(_omit_outside, bounds=extent.bounds))
    actual_extent = get_extent(_get_crs(path, document))
    if actual_extent is None:
        return parse_json(path, text)
    if actual_extent.bounds == extent.bounds:
        return document
    return parse_json(path, text, partial(_omit_outside, bounds=actual_extent.bounds))


def _omit_outside(item: dict, bounds: tuple[float, float, float, float]) -> Any:
    """Return OUTSIDE for a well-formed feature that misses `bounds`, and `item` for any other JSON object."""
    if item.get("type") != "Feature":
        return item
    left, bottom, right, top = bounds
    try:
        positions = item["geometry"]["coordinates"]
        if not isinstance(positions[0], list):
            positions = [positions]
        while isinstance(positions[0][0], list):
            positions = [position for part in positions for position in part]
        x, y, *_ = zip(*positions, strict=False)
        is_outside = max(x) < left or min(x) > right or max(y) < bottom or min(y) > top
    except (LookupError, TypeError, ValueError):
        return item
    return OUTSIDE if is_outside else item


def _get_features(path: str, document: Any) -> list:
    if document is OUTSIDE:
        return [document]
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        if isinstance(document.get("features"), list):
            return document["features"]
        if "geometry" in document:
            return [document]
        if "coordinates" in document or "geometries" in document:
            return [{"geometry": document}]
    raise DataError(f"{path} is not GeoJSON, because it has no list of 'features'; export it as GeoJSON")


def _get_crs(path: str, document: Any) -> str:
    member = document.get("crs") if isinstance(document, dict) else None
    if not member:
        return DEFAULT_CRS
    try:
        properties = {"name": member} if isinstance(member, str) else member["properties"]
        name = properties.get("name") or properties.get("urn") or f"EPSG:{properties['code']}"
        if not name.startswith(PIXEL_CRS_PREFIXES):
            CRS.from_user_input(name)
    except (KeyError, TypeError, AttributeError, CRSError) as error:
        raise DataError(
            f"{path} has the crs {json.dumps(member)[:200]}; expected a name such as 'EPSG:32611', "
            "and links are not followed"
        ) from error
    return str(name)


def _build_geometry(member: dict | None) -> shapely.Geometry | None:
    if not member:
        return None
    kind = str(member["type"]).strip().lower()
    if kind == "geometrycollection":
        return shapely.geometrycollections([_build_geometry(part) for part in member["geometries"]] or [None])
    if kind not in GEOMETRY_TYPES:
        raise ValueError(f"its geometry type is {member['type']!r}, expected one such as 'LineString'")
    coordinates = member["coordinates"]
    if not isinstance(coordinates, list):
        raise ValueError(f"its coordinates are {json.dumps(coordinates)[:40]}, expected a list")
    if not coordinates:
        return None
    if kind in ("point", "multipoint"):
        return shapely.multipoints(_convert_positions([coordinates] if kind == "point" else coordinates))
    build_part = _build_polygon if kind.endswith("polygon") else _build_line
    if kind.startswith("multi"):
        return shapely.geometrycollections([build_part(part) for part in coordinates])
    return build_part(coordinates)


def _build_line(positions: list) -> shapely.LineString | None:
    points = _convert_positions(positions)
    return shapely.linestrings(points) if len(points) >= 2 else None


def _build_polygon(rings: list) -> shapely.Polygon | None:
    arrays = [_convert_positions(ring) for ring in rings]
    if not arrays or len(arrays[0]) < 3:
        return None
    return shapely.Polygon(arrays[0], [hole for hole in arrays[1:] if len(hole) >= 3])


def _convert_positions(positions: list) -> np.ndarray:
    """Return the (N, 2) array of a list of positions. Numbers may be written as text."""
    if not all(isinstance(position, list) and len(position) >= 2 for position in positions):
        raise ValueError("its coordinates are not nested as its geometry type requires")
    points = np.array([position[:2] for position in positions], float)
    if len(points) and (points.ndim != 2 or not np.isfinite(points).all()):
        raise ValueError("a position is not a pair of finite numbers")
    return points
