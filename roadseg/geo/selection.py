"""Choosing the layer and the features of a vector file that are roads."""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import shapely

from roadseg.errors import ConfigError, DataError, format_truncated_list
from roadseg.geo import osm
from roadseg.geo.class_names import find_other_layer_nouns, is_other_name, is_road_name, split_name
from roadseg.geo.vector_io import Attributes, FeatureTable

OSM_LAYERS = {"lines", "multilinestrings"}
CLASS_ATTRIBUTE = re.compile(r"(class|category|label)_?(name|id)|class|category|cls")
TYPE_ATTRIBUTE = re.compile(r"(feature|object|f)?_?(type|kind)|feature|layer")  # its values may be kinds of road
MAX_CLASS_COUNT = 50  # an attribute with more values holds names or measurements
GEOMETRY_TYPE_COLUMN = "ogr_geometry"  # as in GDAL's SQL
SQL_LITERAL = re.compile(r"'(?:[^']|'')*'")
SQL_IDENTIFIER = re.compile(r'"([^"]+)"|([^\W\d]\w*)')
WHERE_HINT = "data.where (--where in evaluate and diff)"


def select_road_layer(layers: dict[str, str], path: str, layer: str | None) -> list[str]:
    """Choose the layer of roads: `layer`, or the only one, or the one named for roads, or the only one of lines.

    Args:
        layers: The geometry type of each layer.
        path: The file, for messages.
        layer: The user's choice.

    Returns:
        A list of one layer.

    Raises:
        DataError: `layer` does not exist, or the choice is ambiguous.
    """
    if layer:
        candidates = [layer] if layer in layers else [name for name in layers if name.lower() == layer.lower()]
    elif layers.keys() >= OSM_LAYERS:
        candidates = ["lines"]
    elif len(layers) == 1:
        candidates = list(layers)
    else:
        named = [name for name in layers if is_road_name(name) and "Point" not in layers[name]]
        unnamed = [name for name in layers if not is_other_name(name)]
        has_lines = {name for name, kind in layers.items() if "Point" not in kind and "Polygon" not in kind}
        candidates = named if len(named) == 1 else [name for name in named or unnamed if name in has_lines]
    if len(candidates) == 1:
        return candidates
    listing = format_truncated_list([f"{name} ({kind})" for name, kind in layers.items()], 20) or "none"
    problem = f"has no layer {layer!r}" if layer else "has no single layer of roads"
    raise DataError(f"{path} {problem}; choose one with data.layer (--layer in evaluate and diff): {listing}")


@dataclass
class Selection:
    """The features of one file that are roads.

    Attributes:
        is_road: One bool for each feature.
        has_class: Whether each feature has a class attribute, or a type that is a kind of road. It is False where
            `where` or an OpenStreetMap class chose the feature.
        layer_name: The layer that the features come from.
        widths_m: The width of each feature from its OpenStreetMap attributes, or NaN.
        kept_counts: The number of roads in each OpenStreetMap class.
        dropped_counts: The number of the other features, by class or by the reason for dropping them.
        attribute_values: The values that the roads have for each attribute, unless `where` or their class chose them.
        attribute_names: The attributes that any feature has.
        required_attributes: The attributes that `where` reads, and that the file is expected to have.
    """

    is_road: np.ndarray
    has_class: np.ndarray
    layer_name: str
    widths_m: np.ndarray
    kept_counts: Counter[str] = field(default_factory=Counter)
    dropped_counts: Counter[str] = field(default_factory=Counter)
    attribute_values: dict[str, set[str | float]] = field(default_factory=lambda: defaultdict(set))
    attribute_names: set[str] = field(default_factory=set)
    required_attributes: set[str] = field(default_factory=set)


def select_roads(table: FeatureTable, where: str | None) -> Selection:
    """Choose the features that match `where` or, without it, those that are not known to be something else.

    OpenStreetMap's tunnels are dropped in both cases, unless `where` reads `tunnel`.

    Raises:
        ConfigError: `where` is not a valid SQL condition.
    """
    count = len(table.attributes)
    selection = Selection(np.zeros(count, bool), np.zeros(count, bool), table.layer_name, np.full(count, np.nan))
    selection.attribute_names = {name for attributes in table.attributes for name in attributes}
    matches, where_attributes = evaluate_where(table, where) if where else (None, set())
    if count and not table.is_openstreetmap:  # any tag may be absent from a part of OpenStreetMap
        selection.required_attributes = where_attributes - {GEOMETRY_TYPE_COLUMN}
    is_osm = table.is_openstreetmap or any(map(osm.has_known_class, table.attributes))
    dimensions = shapely.get_dimensions(table.geometries)
    for index in np.flatnonzero(dimensions > 0):
        attributes = table.attributes[index]
        class_name, is_road = _classify_feature(attributes, is_osm, dimensions[index] == 2)
        if matches is not None:
            is_road = index in matches
        if is_road and is_osm and "tunnel" not in where_attributes and osm.has_tag(attributes, "tunnel"):
            class_name, is_road = "tunnel", False
        selection.is_road[index] = is_road
        if not is_road:
            selection.dropped_counts[class_name or "other"] += 1
        elif is_osm:
            selection.kept_counts[class_name or "other"] += 1
            selection.widths_m[index] = osm.estimate_width_m(attributes) or np.nan
        elif not where:
            _collect_values(selection.attribute_values, attributes)
            selection.has_class[index] = _has_class(attributes)
    return selection


def _classify_feature(attributes: Attributes, is_osm: bool, is_polygon: bool) -> tuple[str | None, bool]:
    """Return the feature's class, if it has one, and whether it is a road by default."""
    road_class = osm.get_road_class(attributes) if is_osm else None
    if road_class:
        return road_class, road_class in osm.CLASS_WIDTHS_M
    other_key = osm.find_other_key(attributes, is_polygon)
    if other_key or not is_osm:
        return other_key, other_key is None
    return None, not attributes and not is_polygon  # a line that someone added without attributes


def _has_class(attributes: Attributes) -> bool:
    return any(
        CLASS_ATTRIBUTE.fullmatch(name)
        or ((name == "label" or TYPE_ATTRIBUTE.fullmatch(name)) and _is_road_class(value))
        for name, value in attributes.items()
    )


def _collect_values(values: dict[str, set[str | float]], attributes: Attributes) -> None:
    for name, value in attributes.items():
        if len(values[name]) <= MAX_CLASS_COUNT:
            values[name].add(value)


def evaluate_where(table: FeatureTable, where: str) -> tuple[set[int], set[str]]:
    """Evaluate an SQL condition in SQLite, so that it means the same in every format. An absent attribute is NULL.

    Returns:
        The indices of the matching features, and the attributes that the condition reads.

    Raises:
        ConfigError: `where` is not a valid SQL condition.
    """
    identifiers = {(quoted or plain).lower() for quoted, plain in SQL_IDENTIFIER.findall(SQL_LITERAL.sub("", where))}
    columns = [GEOMETRY_TYPE_COLUMN, *sorted(identifiers - {"true", "false", "_rowid_", GEOMETRY_TYPE_COLUMN})]
    rows = (
        [geometry.geom_type.upper() if geometry else None, *(attributes.get(name) for name in columns[1:])]
        for geometry, attributes in zip(table.geometries, table.attributes, strict=True)
    )
    read_columns: set[str] = set()

    def record_read(action: int, _table: str | None, column: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and column and column in columns:
            read_columns.add(column)
        return sqlite3.SQLITE_OK

    definitions = ", ".join(f'"{name}" NUMERIC' for name in columns)  # so that the text '2' equals the number 2
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"CREATE TABLE features ({definitions})")
            database.executemany(f"INSERT INTO features VALUES ({', '.join('?' * len(columns))})", rows)
            database.set_authorizer(record_read)
            matches = {index for (index,) in database.execute(f"SELECT _rowid_ - 1 FROM features WHERE {where}")}
    except (sqlite3.Error, OverflowError) as error:
        raise ConfigError(
            f"{WHERE_HINT} must be an SQL condition such as \"class = 'road'\"; got {where!r} ({error})"
        ) from error
    return matches, read_columns


def require_known_attributes(selections: Collection[Selection]) -> None:
    """Raise ConfigError if the SQL condition reads an attribute that no file has."""
    names = set().union(*(selection.attribute_names for selection in selections))
    unknown = set().union(*(selection.required_attributes for selection in selections)) - names
    if unknown:
        raise ConfigError(
            f"{WHERE_HINT} reads {format_truncated_list(sorted(unknown))}, which no feature has; put text in single "
            f"quotes, and use the attributes {format_truncated_list(sorted(names), 30) or '(none)'}"
        )


def require_road_layer_name(selection: Selection, path: str, scene_names: Iterable[str]) -> None:
    """Require that a layer which the user did not choose is not named for other features than roads.

    Args:
        selection: The layer's features. Its name is ignored if OpenStreetMap's classes identify the roads.
        path: The file, for messages.
        scene_names: The names of the imagery or the prediction. A word that the layer shares with one names a location.

    Raises:
        DataError: The layer has a name such as `railroads` or `waterways`.
    """
    nouns = find_other_layer_nouns(selection.layer_name)
    if nouns and not selection.kept_counts and not any(nouns <= split_name(name) for name in scene_names):
        raise DataError(
            f"the layer {selection.layer_name!r} of {path} is named for other features than roads; if it holds roads, "
            f"confirm that with data.layer={selection.layer_name} (--layer in evaluate and diff)"
        )


def require_single_class(selections: Iterable[Selection], path: str) -> None:
    """Raise DataError if an attribute says that the selected features, over all files, are not all roads."""
    values_by_name: dict[str, set[str | float]] = defaultdict(set)
    for selection in selections:
        for name, values in selection.attribute_values.items():
            values_by_name[name] |= values
    conflicts = {name: values for name, values in values_by_name.items() if _has_other_classes(name, values)}
    if not conflicts:
        return
    name = min(conflicts, key=lambda name: (not any(map(_is_road_class, conflicts[name])), name))
    classes = sorted(conflicts[name], key=lambda value: (not _is_road_class(value), str(value)))
    listing = format_truncated_list(list(map(str, classes)), 20)
    raise DataError(
        f"{path} has features of classes that may not be roads ({name}: {listing}); "
        f'select the roads with {WHERE_HINT}, such as "{name} = {classes[0]!r}", or all features with "true"'
    )


def _is_road_class(value: str | float) -> bool:
    words = split_name(str(value))
    return is_road_name(str(value)) or bool(words and words <= {*osm.CLASS_WIDTHS_M, "link", "local", "arterial"})


def _has_other_classes(name: str, values: set[str | float]) -> bool:
    if len(values) > MAX_CLASS_COUNT:
        return False
    has_other_noun = any(len(split_name(str(value))) == 1 and is_other_name(str(value)) for value in values)
    if CLASS_ATTRIBUTE.fullmatch(name):
        return has_other_noun or (len(values) > 1 and not all(map(_is_road_class, values)))
    has_road_noun = any(len(split_name(str(value))) == 1 and _is_road_class(value) for value in values)
    if name == "label":  # a class in labeling tools, but a street's name in maps
        return (has_road_noun and not all(map(_is_road_class, values))) or (has_other_noun and len(values) == 1)
    return has_other_noun and (has_road_noun or bool(TYPE_ATTRIBUTE.fullmatch(name)))
