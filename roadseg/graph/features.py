"""Conversion of a road graph to GeoJSON features, and writing them as GeoJSON or GeoPackage."""

import hashlib
import io
import json
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.warp import transform

from roadseg import atomic
from roadseg.errors import ConfigError
from roadseg.geo.grid import PIXEL_CRS, RasterGrid
from roadseg.graph.tracing import RoadGraph

MASK_ORIGIN_MEMBER = "ROADSEG_MASK_ORIGIN"  # the provenance of the mask that was predicted with the road graph
HEADER_BYTES = 4096
OUTPUT_SUFFIXES = (".geojson", ".json", ".gpkg")
DEGREE_DECIMALS = 8  # about a millimeter
LENGTH_DECIMALS = 2
CONFIDENCE_DECIMALS = 3
MIN_LENGTH = 1e-9
MAX_FIRST_NODE_ID = 9 * 10**14  # JavaScript and spreadsheets keep 15 digits exactly
GEOPACKAGE_VERSION = "1.2"  # older GIS software warns about later versions


def build_feature_collection(
    graph: RoadGraph, grid: RasterGrid | None, pixel_size_m: float | None, tile_name: str | None
) -> dict[str, Any]:
    """Convert a road graph to GeoJSON.

    Args:
        graph: The road graph in pixel coordinates.
        grid: The mask's georeferencing, if it has any.
        pixel_size_m: The pixel size of a mask without georeferencing, if it is known.
        tile_name: What distinguishes a mask without georeferencing from others. If there is neither a name nor a grid,
            the node ids count from 0. Otherwise they differ from those of every other graph.

    Returns:
        A FeatureCollection in longitude and latitude, or in pixels if `grid` is None.
    """
    collection: dict[str, Any] = {"type": "FeatureCollection"}
    if not grid:
        # RFC 7946 has no `crs` member, but without it a GIS reads pixels as degrees.
        collection |= {"units": "pixels", "crs": {"type": "name", "properties": {"name": PIXEL_CRS}}}
    if not len(graph.lines):
        return collection | {"features": []}

    pixels, line_indices = shapely.get_coordinates(graph.lines, return_index=True)
    if grid:
        degrees = np.column_stack(transform(grid.crs, "EPSG:4326", *grid.project_pixels(pixels)))
        geometries = build_geographic_lines(degrees, line_indices)
        first_node_id = _derive_first_node_id(degrees.round(DEGREE_DECIMALS), "")
    else:
        geometries = _build_lines(pixels.round(LENGTH_DECIMALS), line_indices)
        first_node_id = 0 if tile_name is None else _derive_first_node_id(pixels, tile_name)

    start_nodes, end_nodes = graph.nodes.T + first_node_id
    columns = {"u": start_nodes, "v": end_nodes} | _compute_properties(graph, grid, pixel_size_m)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    collection["features"] = [
        {"type": "Feature", "properties": dict(zip(columns, row, strict=True)), "geometry": geometry}
        for row, geometry in zip(rows, geometries, strict=True)
    ]
    return collection


def _derive_first_node_id(coordinates: np.ndarray, tile_name: str) -> int:
    """Return a digest of a graph's coordinates and name, so that merging graphs cannot join unrelated nodes."""
    digest = hashlib.sha256(os.fsencode(tile_name) + coordinates.tobytes()).digest()
    return int.from_bytes(digest) % MAX_FIRST_NODE_ID


def _compute_properties(graph: RoadGraph, grid: RasterGrid | None, pixel_size_m: float | None) -> dict[str, np.ndarray]:
    pixels, line_indices = shapely.get_coordinates(graph.lines, return_index=True)
    if grid:
        positions = grid.convert_to_geocentric(pixels)
        pixel_area = float(np.prod(grid.pixel_size_m))
    else:
        positions = pixels * (pixel_size_m or 1)
        pixel_area = (pixel_size_m or 1) ** 2
    is_segment = line_indices[1:] == line_indices[:-1]
    distances = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    lengths = np.bincount(line_indices[1:][is_segment], distances[is_segment], len(graph.lines))
    # Dividing the area by the length also gives the width where pixels are not square.
    areas = graph.width_px * shapely.length(graph.lines) * pixel_area
    widths = areas / np.maximum(lengths, MIN_LENGTH)

    unit = "m" if grid or pixel_size_m else "px"
    columns = {
        f"length_{unit}": lengths.round(LENGTH_DECIMALS),
        f"width_{unit}": widths.round(LENGTH_DECIMALS),
        f"bridged_{unit}": (graph.bridged_fraction * lengths).round(LENGTH_DECIMALS),
    }
    if graph.confidence is not None:
        columns["confidence"] = graph.confidence.astype(float).round(CONFIDENCE_DECIMALS)
    return columns


def _build_lines(coordinates: np.ndarray, line_indices: np.ndarray) -> list[dict[str, Any]]:
    positions = coordinates.tolist()
    starts = np.flatnonzero(np.diff(line_indices, prepend=-1, append=-1)).tolist()
    return [{"type": "LineString", "coordinates": positions[start:stop]} for start, stop in pairwise(starts)]


def build_geographic_lines(degrees: np.ndarray, line_indices: np.ndarray) -> list[dict[str, Any]]:
    """Apply `build_geographic_line` to many lines, given their (N, 2) vertices and the line index of each vertex."""
    geometries = _build_lines(degrees.round(DEGREE_DECIMALS), line_indices)
    if not geometries or _avoids_antimeridian(degrees[:, 0]):
        return geometries
    return [build_geographic_line(np.array(geometry["coordinates"])) for geometry in geometries]


def _avoids_antimeridian(longitudes: np.ndarray) -> bool:
    return bool(np.abs(longitudes).max() <= 180 and np.ptp(longitudes) < 180)


def build_geographic_line(degrees: np.ndarray) -> dict[str, Any]:
    """Convert a line to a GeoJSON geometry, cut at the antimeridian as RFC 7946, section 3.1.9, requires.

    Args:
        degrees: Longitudes and latitudes of shape (N, 2). Longitudes may lie outside -180 to 180.

    Returns:
        A LineString, or a MultiLineString if the line crosses the antimeridian.
    """
    longitudes, latitudes = degrees.round(DEGREE_DECIMALS).T
    if _avoids_antimeridian(longitudes):
        return {"type": "LineString", "coordinates": np.column_stack([longitudes, latitudes]).tolist()}

    longitudes = np.unwrap(longitudes % 360, period=360)  # continuous, with the antimeridian at 180
    parts: list[list[list[float]]] = []
    for index in range(len(longitudes) - 1):
        segment_longitudes = longitudes[index : index + 2]
        segment = np.column_stack([segment_longitudes, latitudes[index : index + 2]])
        pieces = [segment]
        if segment_longitudes.min() < 180 < segment_longitudes.max():
            fraction = (180 - segment_longitudes[0]) / np.diff(segment_longitudes)[0]
            crossing = segment[0] + fraction * (segment[1] - segment[0])
            pieces = [np.array([segment[0], crossing]), np.array([crossing, segment[1]])]
        for piece in pieces:
            mean_longitude, _ = piece.mean(axis=0)
            shift = [360 if mean_longitude > 180 else 0, 0]
            start, end = (piece - shift).round(DEGREE_DECIMALS).tolist()
            if not parts or parts[-1][-1] != start:
                parts.append([start])
            parts[-1].append(end)
    if len(parts) == 1:
        return {"type": "LineString", "coordinates": parts[0]}
    return {"type": "MultiLineString", "coordinates": parts}


def read_mask_provenance(path: Path) -> str | None:
    """Return the `MASK_ORIGIN_MEMBER` of a GeoJSON file, which precedes its features, or None."""
    if not path.is_file():  # for example, in a zip
        return None
    with path.open("rb") as stream:
        header = stream.read(HEADER_BYTES)
    match = re.search(f'"{MASK_ORIGIN_MEMBER}": ?"([^"]*)"'.encode(), header)
    return match[1].decode() if match else None


def validate_output_suffix(path: Path) -> None:
    """Raise ConfigError unless `write_feature_collection` supports the suffix of `path`."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ConfigError(f"the output must have the suffix .geojson or .gpkg; got {path}")


def write_feature_collection(collection: dict[str, Any], path: Path) -> None:
    """Write `collection` atomically, as a GeoPackage if `path` has the suffix .gpkg, and otherwise as GeoJSON."""
    content = json.dumps(collection, separators=(",", ":")).encode()
    if path.suffix.lower() == ".gpkg":
        import pyogrio  # slow to import

        is_multipart = any(feature["geometry"]["type"] == "MultiLineString" for feature in collection["features"])
        metadata, _, geometries, field_values = pyogrio.raw.read(content)
        buffer = io.BytesIO()
        pyogrio.raw.write(
            buffer,
            geometries,
            field_values,
            metadata["fields"],
            crs=metadata["crs"],
            layer="roads",
            driver="GPKG",
            geometry_type="MultiLineString" if is_multipart else "LineString",
            promote_to_multi=is_multipart,
            dataset_options={"VERSION": GEOPACKAGE_VERSION},
        )
        content = buffer.getvalue()
    atomic.write_file(path, content)
