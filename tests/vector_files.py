"""Writers of vector files. Geometries are given in meters right of and below the top left corner of `helpers.UTM`."""

import json
import struct
import zlib
from xml.sax.saxutils import quoteattr

import numpy as np
import pyogrio
import shapely
from pyproj import Transformer

CRS = "EPSG:32632"
ORIGIN = (500_000, 5_200_000)
PBF_BLOCK_SIZE = 8000
PBF_UNITS_PER_DEGREE = 10**7


def project(geometries, crs="EPSG:4326"):
    transformer = Transformer.from_crs(CRS, crs, always_xy=True)
    return shapely.transform(
        geometries, lambda x, y: transformer.transform(ORIGIN[0] + x, ORIGIN[1] - y), interleaved=False
    )


def build_collection(features):
    """Return the GeoJSON of `features`, which are pairs of a geometry and its properties."""
    geometries = project([geometry for geometry, _ in features]) if features else []
    items = [
        {"type": "Feature", "properties": properties, "geometry": json.loads(shapely.to_geojson(geometry))}
        for geometry, (_, properties) in zip(geometries, features, strict=True)
    ]
    return {"type": "FeatureCollection", "features": items}


def write_features(path, features, crs="EPSG:4326", layer=None):
    """Write `features` in the format of the suffix of `path`. A GeoPackage that exists gains a layer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    geometries = project([geometry for geometry, _ in features], crs)
    if path.suffix in (".geojson", ".json"):
        path.write_text(json.dumps(build_collection(features)))
    elif path.suffix in (".osm", ".pbf"):
        write = write_osm_xml if path.suffix == ".osm" else write_osm_pbf
        write(path, geometries, [properties for _, properties in features])
    else:
        names = sorted({name for _, properties in features for name in properties})
        columns = [np.array([properties.get(name) for _, properties in features], object) for name in names]
        kinds = {geometry.geom_type for geometry in geometries}
        geometry_type = kinds.pop() if len(kinds) == 1 else "Unknown"
        wkb = shapely.to_wkb(geometries)
        driver = "KML" if path.suffix == ".kml" else None
        pyogrio.raw.write(
            str(path), wkb, columns, names, driver=driver, crs=crs, layer=layer, geometry_type=geometry_type
        )
    return path


def _list_nodes(geometries):
    """Return the coordinates of all nodes, whose ids count from 1, and the node ids of each way."""
    coordinates, indices = shapely.get_coordinates(geometries, return_index=True)
    node_ids = np.arange(1, len(coordinates) + 1)
    starts = np.flatnonzero(np.diff(indices, prepend=-1))
    ends = np.append(starts[1:], len(indices))
    is_closed = (coordinates[starts] == coordinates[ends - 1]).all(axis=1)
    node_ids[ends[is_closed] - 1] = node_ids[starts[is_closed]]
    node_ids = node_ids.tolist()
    return coordinates, [node_ids[start:end] for start, end in zip(starts, ends, strict=True)]


def write_osm_xml(path, geometries, tags, ways_first=False, id_sign=1):
    coordinates, way_nodes = _list_nodes(geometries)
    nodes = [f'<node id="{id_sign * i}" lon="{x:.7f}" lat="{y:.7f}"/>' for i, (x, y) in enumerate(coordinates, 1)]
    ways = []
    for way_id, (node_ids, way_tags) in enumerate(zip(way_nodes, tags, strict=True), 1):
        children = [f'<nd ref="{id_sign * node_id}"/>' for node_id in node_ids]
        children += [f"<tag k={quoteattr(key)} v={quoteattr(value)}/>" for key, value in way_tags.items()]
        ways.append(f'<way id="{id_sign * way_id}">{"".join(children)}</way>')
    elements = ways + nodes if ways_first else nodes + ways
    path.write_text("\n".join(['<?xml version="1.0" encoding="UTF-8"?>', '<osm version="0.6">', *elements, "</osm>"]))


def _encode_varints(values):
    result = bytearray()
    for value in values:
        while value > 127:
            result.append(value & 127 | 128)
            value >>= 7
        result.append(value)
    return bytes(result)


def _encode_deltas(values):
    deltas = (value - previous for previous, value in zip([0, *values], values, strict=False))
    return _encode_varints(2 * delta if delta >= 0 else -2 * delta - 1 for delta in deltas)


def _encode_field(number, value):
    if isinstance(value, int):
        return _encode_varints([number << 3, value])
    return _encode_varints([number << 3 | 2, len(value)]) + value


def _encode_blob(kind, content):
    blob = _encode_field(2, len(content)) + _encode_field(3, zlib.compress(content, 1))
    header = _encode_field(1, kind) + _encode_field(3, len(blob))
    return struct.pack(">I", len(header)) + header + blob


def _encode_block(strings, group):
    table = b"".join(_encode_field(1, text.encode()) for text in strings)
    return _encode_blob(b"OSMData", _encode_field(1, table) + _encode_field(2, group))


def write_osm_pbf(path, geometries, tags):
    coordinates, way_nodes = _list_nodes(geometries)
    strings = {"": 0}
    with path.open("wb") as stream:
        stream.write(_encode_blob(b"OSMHeader", _encode_field(4, b"OsmSchema-V0.6") + _encode_field(4, b"DenseNodes")))
        for start in range(0, len(coordinates), PBF_BLOCK_SIZE):
            block = coordinates[start : start + PBF_BLOCK_SIZE] * PBF_UNITS_PER_DEGREE
            longitudes, latitudes = block.round().astype(int).T.tolist()
            columns = {1: range(start + 1, start + len(block) + 1), 8: latitudes, 9: longitudes}
            dense_nodes = b"".join(_encode_field(number, _encode_deltas(values)) for number, values in columns.items())
            stream.write(_encode_block([""], _encode_field(2, dense_nodes)))
        for start in range(0, len(tags), PBF_BLOCK_SIZE):
            ways = []
            for index in range(start, min(start + PBF_BLOCK_SIZE, len(tags))):
                keys = _encode_varints([strings.setdefault(key, len(strings)) for key in tags[index]])
                values = _encode_varints([strings.setdefault(value, len(strings)) for value in tags[index].values()])
                fields = {1: index + 1, 2: keys, 3: values, 8: _encode_deltas(way_nodes[index])}
                ways.append(_encode_field(3, b"".join(_encode_field(*item) for item in fields.items())))
            stream.write(_encode_block(strings, b"".join(ways)))
