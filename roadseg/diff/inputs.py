"""Reading the predicted roads and the reference map into one local CRS in meters."""

import math
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from roadseg.errors import DataError
from roadseg.files import FileInfo, get_file_info
from roadseg.geo import osm
from roadseg.geo.geojson import DEFAULT_CRS
from roadseg.geo.grid import RasterGrid
from roadseg.geo.selection import (
    WHERE_HINT,
    evaluate_where,
    require_known_attributes,
    require_road_layer_name,
    require_single_class,
    select_road_layer,
    select_roads,
)
from roadseg.geo.vector import OUTLINE_SEGMENT_COUNT, READ_MARGIN_M, GeometrySet, compute_read_extent, split_parts
from roadseg.geo.vector_formats import VECTOR_SUFFIXES
from roadseg.geo.vector_io import Attributes, read_features
from roadseg.geo.vector_polygons import (
    TOUCH_DISTANCE_M,
    count_building_shapes,
    require_few_building_shapes,
    require_narrow_polygons,
    require_road_shapes_among_lines,
)

MAX_RADIUS_M = 500_000  # from the center of the local CRS, where its scale error reaches 0.3%
NON_HIGHWAY_CLASSES = {"rail", "tram", "subway", "light_rail", "river", "stream", "canal", "drain", "building"}


@dataclass(frozen=True)
class PredictedRoads:
    """LineStrings in the local `crs`, with one entry for each line in the other arrays. `name` is their file's."""

    name: str
    crs: CRS
    lines: np.ndarray
    confidence: np.ndarray
    width_m: np.ndarray
    bridged_m: np.ndarray


@dataclass(frozen=True)
class ReferenceMap:
    """The mapped ways near the predicted roads, in their local CRS.

    Attributes:
        geometries: Lines, and polygons of road surfaces.
        is_drivable: Whether each is a road, as opposed to a path or a runway.
        is_grade_separated: Whether each is a bridge or a tunnel.
        declared_extent: The area that the file says that it covers.
    """

    geometries: np.ndarray
    is_drivable: np.ndarray
    is_grade_separated: np.ndarray
    declared_extent: shapely.Geometry | None


def read_predicted_roads(path: Path) -> PredictedRoads:
    """Read a road graph, or trace a mask. A line without a `confidence` has the confidence 1.

    Raises:
        DataError: The file is unreadable, has polygons, is not georeferenced, or extends beyond `MAX_RADIUS_M`.
    """
    file = _describe_file(path)
    with tempfile.TemporaryDirectory() as directory:
        if file.suffix not in VECTOR_SUFFIXES:
            from roadseg.graph.vectorize import vectorize  # slow to import

            vectorize(path, Path(directory, "roads.geojson"))
            file = _describe_file(Path(directory, "roads.geojson"))
        table = read_features(file, partial(select_road_layer, path=file.path, layer=None), lambda _: None)
    parts, indices, _ = split_parts(table.geometries)
    roads = GeometrySet(str(path), table.crs, parts)
    if roads.in_pixels:
        raise DataError(f"{path} is in pixels, so it cannot be compared with a map; predict georeferenced imagery")
    if (shapely.get_dimensions(parts) == 2).any():
        raise DataError(f"{path} has polygons, expected centerlines; give the road graph or the mask as PREDICTED")
    crs = _create_local_crs(roads)
    lines = _project_geometries(roads, crs)
    if not (np.abs(shapely.get_coordinates(lines)) <= MAX_RADIUS_M).all():
        raise DataError(f"{path} spans over {2 * MAX_RADIUS_M // 1000:,} km; check its CRS, or compare it in parts")

    def read_column(name: str, default: float) -> np.ndarray:
        values = (table.attributes[index].get(name) for index in indices)
        return np.array([value if isinstance(value, int | float) else default for value in values], float)

    return PredictedRoads(
        path.name, crs, lines, read_column("confidence", 1), read_column("width_m", 0), read_column("bridged_m", 0)
    )


def read_reference_map(path: Path, predicted: PredictedRoads, layer: str | None, where: str | None) -> ReferenceMap:
    """Read the part of a map that is near the `predicted` roads, of which there must be at least one.

    Args:
        path: A vector file or an OpenStreetMap extract.
        predicted: The roads that give the extent and the CRS.
        layer: The layer to read. By default it is chosen by its name and geometry type.
        where: An SQL condition that selects the mapped ways. By default they are the roads and `_is_mapped_way`.

    Returns:
        The mapped ways.

    Raises:
        ConfigError: `where` is malformed.
        DataError: The file is unreadable, may hold other features than roads, or covers another area.
    """
    file = _describe_file(path)
    left, bottom, right, top = shapely.total_bounds(predicted.lines)
    size = math.ceil(right - left) + 1, math.ceil(top - bottom) + 1
    grid = RasterGrid("the predicted roads", predicted.crs, Affine(1, 0, left, 0, -1, top), *size)
    table = read_features(
        file,
        partial(select_road_layer, path=file.path, layer=layer),
        partial(compute_read_extent, path=file.path, grids=[grid]),
    )
    selection = select_roads(table, where)
    if not layer and not where:
        require_road_layer_name(selection, file.path, [predicted.name])
    require_known_attributes([selection])
    require_single_class([selection], file.path)
    parts, indices, _ = split_parts(table.geometries)
    if not len(parts) and table.has_omitted_features and table.declared_extent is None:
        raise DataError(
            f"{path} has no line within {READ_MARGIN_M} m of the predicted roads; check its area, CRS and axis order, "
            "or, if nothing is mapped there, give an empty GeoJSON file as REFERENCE"
        )
    if where:
        is_mapped = np.isin(indices, list(evaluate_where(table, where)[0]))
        if not is_mapped.any():
            raise DataError(f"no feature of {path} near the predicted roads matches {where!r}; correct {WHERE_HINT}")
    else:
        is_mapped = (selection.is_road | np.array(list(map(_is_mapped_way, table.attributes)), bool))[indices]
    indices = indices[is_mapped]
    geometries = _project_geometries(GeometrySet(file.path, table.crs, parts[is_mapped]), predicted.crs)
    if not where and not selection.kept_counts:
        is_road = selection.is_road[indices]
        _require_road_shaped_polygons(geometries[is_road], selection.has_class[indices[is_road]], file.path)
    is_grade_separated = [
        osm.has_tag(table.attributes[index], "bridge") or osm.has_tag(table.attributes[index], "tunnel")
        for index in indices
    ]
    return ReferenceMap(
        geometries,
        selection.is_road[indices],
        np.array(is_grade_separated, bool),
        _project_extent(table.declared_extent, grid, file.path),
    )


def _require_road_shaped_polygons(geometries: np.ndarray, has_class: np.ndarray, path: str) -> None:
    """Raise DataError if polygons are not shaped like roads. A boundary would make every road count as mapped."""
    is_polygon = shapely.get_dimensions(geometries) == 2
    if not is_polygon.any():
        return
    polygons = geometries[is_polygon]
    require_narrow_polygons(polygons, path)
    if not is_polygon.all():
        require_road_shapes_among_lines(geometries[is_polygon & ~has_class], geometries[~is_polygon], path)
    require_few_building_shapes(count_building_shapes(polygons, geometries, TOUCH_DISTANCE_M), len(polygons), path)


def _is_mapped_way(attributes: Attributes) -> bool:
    """Return whether a road that is predicted on this feature is in the map already, although it is no road label.

    That holds for paths, tunnels, roads under construction and runways. A sidewalk lies beside a road, not on it.
    """
    road_class = osm.get_road_class(attributes)
    if road_class is None:
        return osm.has_tag(attributes, "aeroway")
    return road_class not in NON_HIGHWAY_CLASSES and attributes.get("footway") != "sidewalk"


def _describe_file(path: Path) -> FileInfo:
    if path.is_dir():
        raise DataError(f"{path} is a directory, expected one file; predict tiles as one scene with --mosaic")
    if not path.exists():
        raise DataError(f"{path} does not exist; check the path")
    return get_file_info(path)


def _create_local_crs(roads: GeometrySet) -> CRS:
    """Return a transverse Mercator projection that is centered on `roads`, even across the antimeridian."""
    longitudes, latitudes = roads.project_coordinates(DEFAULT_CRS).T if len(roads.geometries) else np.zeros((2, 1))
    if not (np.abs(latitudes) <= 90).all():
        raise DataError(f"{roads.path} has coordinates outside its CRS; check its CRS and axis order")
    longitude = np.angle(np.exp(1j * np.radians(longitudes)).mean(), deg=True)
    return CRS.from_dict(proj="tmerc", lon_0=float(longitude), lat_0=float(latitudes.mean()), datum="WGS84")


def _project_geometries(geometries: GeometrySet, crs: CRS) -> np.ndarray:
    if not len(geometries.geometries):
        return geometries.geometries
    return np.asarray(
        shapely.set_coordinates(geometries.geometries.copy(), geometries.project_coordinates(crs.to_wkt()))
    )


def _project_extent(extent: shapely.Polygon | None, grid: RasterGrid, path: str) -> shapely.Geometry | None:
    """Project the part of `extent` that is near `grid`. A whole continent lies outside the domain of the local CRS."""
    if extent is None:
        return None
    parts = shapely.get_parts(extent.intersection(compute_read_extent(DEFAULT_CRS, path, [grid])))
    parts = parts[shapely.area(parts) > 0]
    parts = shapely.segmentize(parts, shapely.length(parts) / OUTLINE_SEGMENT_COUNT)
    return shapely.union_all(_project_geometries(GeometrySet(path, DEFAULT_CRS, parts), grid.crs))
