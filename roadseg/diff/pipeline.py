"""Finding the missing roads of a map: read, match, connect, join and write."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.warp import transform

from roadseg import atomic
from roadseg.diff.connecting import connect_ends
from roadseg.diff.defaults import BUFFER_M, MIN_LENGTH_M
from roadseg.diff.inputs import PredictedRoads, ReferenceMap, read_predicted_roads, read_reference_map
from roadseg.diff.matching import find_unmapped_sections
from roadseg.diff.osm_output import format_osm_xml
from roadseg.diff.streets import Street, build_streets
from roadseg.errors import ConfigError, DataError, OutputError
from roadseg.geo.geojson import DEFAULT_CRS
from roadseg.graph.features import (
    CONFIDENCE_DECIMALS,
    LENGTH_DECIMALS,
    OUTPUT_SUFFIXES,
    build_geographic_lines,
    write_feature_collection,
)

logger = logging.getLogger(__name__)

BUFFER_RANGE_M = (0.1, 1000)
MAX_OUTSIDE_FRACTION = 0.1  # of the predicted length that may lie far beyond the map without a warning
MAP_MARGIN_M = 300


def find_missing_roads(
    predicted: str | Path,
    reference: str | Path,
    out: str | Path | None = None,
    *,
    buffer_m: float = BUFFER_M,
    min_length_m: float = MIN_LENGTH_M,
    layer: str | None = None,
    where: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Find the predicted roads that a map lacks.

    Args:
        predicted: A georeferenced road graph or mask.
        reference: The map, as a vector file or an OpenStreetMap extract.
        out: A .geojson, .gpkg or .osm file to write.
        buffer_m: The distance within which a parallel way of the map counts as the same road.
        min_length_m: The length below which a missing road is omitted.
        layer: The layer of `reference` that holds the roads.
        where: An SQL condition that selects the features of `reference` that count as mapped.
        overwrite: Whether to replace an existing `out`.

    Returns:
        A GeoJSON FeatureCollection with one feature for each missing road, longest first.

    Raises:
        ConfigError: An argument is invalid.
        DataError: An input is unreadable, ambiguous or not georeferenced, or the two cover different areas.
        OutputError: `out` is an input, or it exists and `overwrite` is False.
    """
    if not BUFFER_RANGE_M[0] <= buffer_m <= BUFFER_RANGE_M[1]:
        raise ConfigError(f"the buffer is {buffer_m} m; expected {BUFFER_RANGE_M[0]} to {BUFFER_RANGE_M[1]} m")
    if not 0 <= min_length_m < math.inf:
        raise ConfigError(f"the minimum length is {min_length_m} m; expected 0 or more")
    predicted, reference = Path(predicted), Path(reference)
    if not reference.exists():
        raise DataError(f"{reference} does not exist; check the path")
    if out is not None:
        _validate_output(Path(out), [predicted, reference], overwrite)
    roads = read_predicted_roads(predicted)
    streets = []
    if len(roads.lines):
        reference_map = read_reference_map(reference, roads, layer, where)
        roads = _clip_to_map(roads, reference_map, reference)
        logger.info(
            "Comparing %.1f km of predicted roads with %s mapped ways",
            shapely.length(roads.lines).sum() / 1000,
            f"{len(reference_map.geometries):,}",
        )
        sections, mapped_nodes = find_unmapped_sections(roads, reference_map.geometries, buffer_m)
        connected_nodes = connect_ends(sections, mapped_nodes, reference_map, buffer_m)
        streets = build_streets(sections, connected_nodes, min_length_m)
    else:
        logger.warning("%s has no roads, so none can be missing from the map", predicted)
    collection = _build_collection(streets, roads.crs)
    if out is not None and Path(out).suffix.lower() == ".osm":
        atomic.write_file(Path(out), format_osm_xml(collection))
    elif out is not None:
        write_feature_collection(collection, Path(out))
    return collection


def _validate_output(path: Path, input_paths: list[Path], overwrite: bool) -> None:
    if path.suffix.lower() not in (*OUTPUT_SUFFIXES, ".osm"):
        raise ConfigError(f"the output must have the suffix .geojson, .gpkg or .osm; got {path}")
    if not path.exists():
        return
    if any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise OutputError(f"{path} is an input; choose another -o")
    if not overwrite:
        raise OutputError(f"{path} exists already; choose another name, or add --overwrite")


def _clip_to_map(roads: PredictedRoads, reference: ReferenceMap, path: Path) -> PredictedRoads:
    """Remove the roads outside the extent that the map declares. Without one, only warn if the map seems smaller."""
    if reference.declared_extent is None:
        _warn_if_map_is_smaller(roads.lines, reference.geometries, path)
        return roads
    shapely.prepare(reference.declared_extent)
    is_crossing = ~shapely.covers(reference.declared_extent, roads.lines)
    clipped = roads.lines.copy()
    clipped[is_crossing] = shapely.intersection(clipped[is_crossing], reference.declared_extent)
    lines, indices = shapely.get_parts(clipped, return_index=True)
    is_line = shapely.length(lines) > 0
    if not is_line.any():
        raise DataError(f"the bounds of {path} contain none of the predicted roads; use an extract of their area")
    if is_crossing.any():
        outside_km = (shapely.length(roads.lines).sum() - shapely.length(lines).sum()) / 1000
        logger.warning("%.1f km of predicted roads lie outside the bounds of %s, and are ignored", outside_km, path)
    indices = indices[is_line]
    return replace(
        roads,
        lines=lines[is_line],
        confidence=roads.confidence[indices],
        width_m=roads.width_m[indices],
        bridged_m=roads.bridged_m[indices],
    )


def _warn_if_map_is_smaller(lines: np.ndarray, ways: np.ndarray, path: Path) -> None:
    if not len(ways):
        return
    bounds = shapely.total_bounds(ways) + MAP_MARGIN_M * np.array([-1, -1, 1, 1])
    outside_fraction = 1 - shapely.length(shapely.clip_by_rect(lines, *bounds)).sum() / shapely.length(lines).sum()
    if outside_fraction > MAX_OUTSIDE_FRACTION:
        logger.warning(
            "%.0f%% of the predicted length lies far beyond the roads of %s; check that it covers the whole area",
            100 * outside_fraction,
            path,
        )


def _build_collection(streets: list[Street], crs: CRS) -> dict[str, Any]:
    points, line_indices = shapely.get_coordinates([street.line for street in streets], return_index=True)
    degrees = np.column_stack(transform(crs, DEFAULT_CRS, *points.T))
    features = []
    for street, geometry in zip(streets, build_geographic_lines(degrees, line_indices), strict=True):
        properties = {
            "length_m": round(street.line.length, LENGTH_DECIMALS),
            "confidence": round(street.confidence, CONFIDENCE_DECIMALS),
            "bridged_m": round(street.bridged_m, LENGTH_DECIMALS),
        }
        features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    return {"type": "FeatureCollection", "features": features}
