"""`roadseg diff`. Coordinates are meters right of and below the top left corner of `helpers.UTM`."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import shapely
from helpers import UTM, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from pyproj import Transformer
from shapely import LineString
from vector_files import CRS, ORIGIN, project, write_features

import roadseg
from roadseg.diff.osm_output import format_osm_xml
from roadseg.diff.pipeline import find_missing_roads
from roadseg.errors import ConfigError, DataError, OutputError

ROAD = {"highway": "residential"}
NORTH, SOUTH = LineString([(0, 0), (300, 0)]), LineString([(0, 100), (300, 100)])
LINK = LineString([(150, 0), (150, 100)])
TO_METERS = Transformer.from_crs("EPSG:4326", CRS, always_xy=True)


def write_graph(lines, **properties):
    """Write `lines` as a road graph, with one feature between each two junctions."""
    parts = shapely.get_parts(shapely.node(shapely.MultiLineString(lines)))
    return write_features(Path("roads.geojson"), [(part, properties) for part in parts])


def get_lines(collection):
    def convert_to_meters(points):
        return (np.column_stack(TO_METERS.transform(*points.T)) - ORIGIN) * (1, -1)

    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in collection["features"]]
    return [shapely.transform(geometry, convert_to_meters) for geometry in geometries]


def run_diff(predicted, reference, name="map.geojson", **options):
    features = [item if isinstance(item, tuple) else (item, ROAD) for item in reference]
    return find_missing_roads(write_graph(predicted), write_features(Path(name), features), **options)


def assert_lines_equal(actual, expected, tolerance_m=0.1):
    assert len(actual) == len(expected)
    for actual_line, expected_line in zip(actual, expected, strict=True):
        assert actual_line.hausdorff_distance(expected_line) < tolerance_m


@pytest.mark.parametrize(
    ("name", "shift_m"), [("map.osm", 3), ("map.osm.pbf", -3), ("map.gpkg", 3), ("map.geojson", -3)]
)
def test_a_missing_street_ends_on_a_shifted_map(name, shift_m):
    reference = [shapely.affinity.translate(line, 0, shift_m) for line in (NORTH, SOUTH)]
    collection = run_diff([NORTH, SOUTH, LINK], reference, name)
    assert_lines_equal(get_lines(collection), [shapely.affinity.translate(LINK, 0, shift_m)])
    assert collection["features"][0]["properties"] == pytest.approx(
        {"length_m": 100, "confidence": 1, "bridged_m": 0}, abs=0.1
    )


@pytest.mark.parametrize(
    ("tags", "expected_count"),
    [
        *(({"highway": name}, 0) for name in ("track", "service", "footway", "path", "construction")),
        ({"highway": "primary", "tunnel": "yes"}, 0),
        ({"aeroway": "taxiway"}, 0),
        ({"highway": "footway", "footway": "sidewalk"}, 1),
        ({"waterway": "ditch"}, 1),
        ({"power": "line"}, 1),
        ({"railway": "rail"}, 1),
    ],
    ids=str,
)
def test_which_ways_count_as_mapped(tags, expected_count):
    assert len(run_diff([NORTH, SOUTH, LINK], [NORTH, SOUTH, (LINK, tags)], "map.gpkg")["features"]) == expected_count


def test_where_selects_the_mapped_ways():
    reference = [NORTH, SOUTH, (LINK, {"highway": "footway"})]
    assert_lines_equal(get_lines(run_diff([NORTH, SOUTH, LINK], reference, where="highway != 'footway'")), [LINK])


def test_a_road_surface_counts_as_mapped():
    reference = [(line.buffer(4), {}) for line in (NORTH, SOUTH)]
    actual = get_lines(run_diff([NORTH, SOUTH, LINK], reference, "map.geojson"))
    assert_lines_equal(actual, [LineString([(150, 4), (150, 96)])])


@pytest.mark.parametrize("polygon", [shapely.box(-50, -50, 350, 150), shapely.box(130, 30, 170, 70)])
def test_a_polygon_of_another_shape_requires_where(polygon):
    reference = [(geometry, {}) for geometry in (NORTH, SOUTH, polygon)]
    with pytest.raises(DataError, match="--where"):
        run_diff([NORTH, SOUTH, LINK], reference)
    collection = run_diff([NORTH, SOUTH, LINK], reference, where="ogr_geometry LIKE '%LINE%'")
    assert_lines_equal(get_lines(collection), [LINK])


def test_a_map_named_for_other_features_requires_layer():
    with pytest.raises(DataError, match="--layer"):
        run_diff([NORTH], [(NORTH, {})], "railroads.geojson")
    assert not run_diff([NORTH], [(NORTH, {})], "railroads.geojson", layer="railroads")["features"]


def test_a_crossing_path_does_not_cut_a_missing_street():
    path = (LineString([(0, 50), (300, 50)]), {"highway": "path"})
    assert_lines_equal(get_lines(run_diff([NORTH, SOUTH, LINK], [NORTH, SOUTH, path])), [LINK])


def test_a_gap_in_a_mapped_road_is_joined_to_both_ends():
    reference = [LineString([(0, 2), (100, 2)]), LineString([(160, 2), (300, 2)])]
    (line,) = get_lines(run_diff([NORTH], reference))
    assert line.boundary.hausdorff_distance(shapely.MultiPoint([(100, 2), (160, 2)])) < 0.02


@pytest.mark.parametrize(
    ("end_y", "tags", "expected_y"),
    [(90, {}, 100), (70, {}, 70), (90, {"tunnel": "yes"}, 90), (90, {"bridge": "yes"}, 90)],
)
def test_a_dead_end_is_extended_only_to_a_near_road_on_the_ground(end_y, tags, expected_y):
    collection = run_diff([NORTH, LineString([(150, 0), (150, end_y)])], [NORTH, (SOUTH, ROAD | tags)])
    assert_lines_equal(get_lines(collection), [LineString([(150, 0), (150, expected_y)])])
    assert collection["features"][0]["properties"]["bridged_m"] == pytest.approx(expected_y - end_y, abs=0.1)


@pytest.mark.parametrize(("min_length_m", "expected_count"), [(0, 3), (15, 2), (70, 1), (200, 0)])
def test_streets_continue_through_junctions_and_come_longest_first(min_length_m, expected_count):
    streets = [LINK, LineString([(150, 30), (210, 30)]), LineString([(150, 60), (140, 60)])]
    collection = run_diff([NORTH, SOUTH, *streets[::-1]], [NORTH, SOUTH], min_length_m=min_length_m)
    assert_lines_equal(get_lines(collection), streets[:expected_count])


def test_an_isolated_ring_is_one_street():
    ring = LineString(shapely.Point(150, 50).buffer(25).exterior.coords)
    assert_lines_equal(get_lines(run_diff([NORTH, ring], [NORTH, SOUTH])), [ring])


@pytest.mark.parametrize(("buffer_m", "width_m", "expected_count"), [(7, 4, 1), (12, 4, 0), (7, 24, 0)])
def test_the_buffer_or_the_road_width_sets_the_tolerance(buffer_m, width_m, expected_count):
    reference = write_features(Path("map.geojson"), [(shapely.affinity.translate(NORTH, 0, 10), ROAD)])
    collection = find_missing_roads(write_graph([NORTH], width_m=width_m), reference, buffer_m=buffer_m)
    assert len(collection["features"]) == expected_count


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_streets_deleted_from_a_shifted_grid_are_found(seed):
    rng = np.random.default_rng(seed)
    corners = 80 * np.indices((6, 6)).transpose(1, 2, 0) + rng.uniform(-12, 12, (6, 6, 2))
    ends = [np.stack([grid[1:], grid[:-1]], 2).reshape(-1, 2, 2) for grid in (corners, corners.transpose(1, 0, 2))]
    deleted, kept = np.split(rng.permutation(shapely.linestrings(np.vstack(ends))), [6])
    shift = 3 * np.array([np.cos(seed), np.sin(seed)])
    reference = shapely.transform(kept, lambda points: points + shift)
    actual = shapely.MultiLineString(get_lines(run_diff([*deleted, *kept], reference)))
    expected = shapely.multilinestrings(deleted)
    assert expected.intersection(actual.buffer(4)).length > 0.98 * expected.length
    assert actual.difference(expected.buffer(4)).length < 0.01 * actual.length


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".osm"])
@pytest.mark.parametrize("expected_count", [0, 1])
def test_each_output_format_is_readable(cli, suffix, expected_count):
    write_graph([NORTH, SOUTH, LINK][: 2 + expected_count], confidence=0.8)
    write_features(Path("map.geojson"), [(NORTH, ROAD), (SOUTH, ROAD)])
    cli("diff", "roads.geojson", "map.geojson", "-o", f"missing{suffix}")
    options = {"layer": "lines", "USE_CUSTOM_INDEXING": "NO"} if suffix == ".osm" else {}
    lines = shapely.from_wkb(pyogrio.raw.read(f"missing{suffix}", **options)[2])
    assert_lines_equal(lines, [project(LINK)] * expected_count, 1e-6)


def test_osm_output_is_new_connected_and_not_uploadable(cli):
    write_graph([NORTH, SOUTH, LINK, LineString([(150, 30), (210, 30)])], confidence=0.8)
    cli("diff", "roads.geojson", write_features(Path("map.osm"), [(NORTH, ROAD), (SOUTH, ROAD)]), "-o", "missing.osm")
    root = ElementTree.parse("missing.osm").getroot()
    assert root.get("upload") == "never"
    assert [int(element.get("id")) for element in root] == [-1, -2, -3, -4, -5, -6]
    first, second = ({node.get("ref") for node in way.iter("nd")} for way in root.iter("way"))
    assert len(first & second) == 1
    tags = {tag.get("k"): tag.get("v") for tag in root.find("way").iter("tag")}
    assert (tags["highway"], tags["confidence"], round(float(tags["length_m"]))) == ("road", "0.8", 100)


def test_a_way_over_the_node_limit_is_split():
    geometry = {"type": "LineString", "coordinates": [[index * 1e-4, 0] for index in range(2500)]}
    root = ElementTree.fromstring(format_osm_xml({"features": [{"geometry": geometry, "properties": {}}]}))
    assert [len(way.findall("nd")) for way in root.iter("way")] == [2000, 501]


def test_a_mask_is_traced():
    mask = np.zeros((200, 200), np.uint8)
    mask[46:54] = mask[50:, 96:104] = 255
    reference = write_features(Path("map.osm"), [(LineString([(-50, 25), (150, 25)]), ROAD)])
    collection = find_missing_roads(save_image(Path("mask.tif"), mask, **UTM), reference)
    assert_lines_equal(get_lines(collection), [LineString([(50, 25), (50, 100)])], 0.5)


def test_a_street_across_the_antimeridian_is_one_feature():
    def write_lines(name, lines):
        Path(name).write_text(json.dumps({"type": "MultiLineString", "coordinates": lines}))
        return name

    mapped = [[[longitude, -0.001], [longitude, 0], [longitude, 0.001]] for longitude in (179.999, -179.999)]
    missing = [[[179.999, 0], [180, 0]], [[-180, 0], [-179.999, 0]]]
    collection = find_missing_roads(write_lines("a.geojson", mapped + missing), write_lines("b.geojson", mapped))
    assert [feature["properties"]["length_m"] for feature in collection["features"]] == pytest.approx([222.6], abs=0.1)


def test_roads_beyond_the_bounds_of_an_extract_are_ignored():
    path = write_features(Path("map.osm"), [(NORTH, ROAD)])
    left, bottom, right, top = project(shapely.box(-10, -10, 310, 60)).bounds
    bounds = f'<bounds minlon="{left}" minlat="{bottom}" maxlon="{right}" maxlat="{top}"/>'
    path.write_text(path.read_text().replace("<node", bounds + "<node", 1))
    collection = find_missing_roads(write_graph([NORTH, SOUTH, LINK]), path)
    assert_lines_equal(get_lines(collection), [LineString([(150, 0), (150, 60)])])


def test_every_road_is_missing_from_an_empty_map():
    assert_lines_equal(get_lines(run_diff([LINK], [], "map.geojson")), [LINK])


def test_an_empty_prediction_gives_an_empty_list():
    assert run_diff([], [NORTH])["features"] == []


@pytest.mark.parametrize("name", ["map.osm", "map.gpkg", "map.geojson"])
def test_a_map_of_another_area_is_refused(name):
    with pytest.raises(DataError):
        run_diff([LINK], [shapely.affinity.translate(NORTH, 50_000)], name)


def test_a_graph_in_pixels_is_refused():
    roadseg.vectorize(np.pad(np.ones((6, 80), bool), 30), "pixels.geojson")
    with pytest.raises(DataError):
        find_missing_roads("pixels.geojson", write_features(Path("map.osm"), [(NORTH, ROAD)]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"out": "missing.txt"}, ConfigError),
        ({"buffer_m": 0}, ConfigError),
        ({"min_length_m": float("nan")}, ConfigError),
        ({"out": "earlier.osm"}, OutputError),
        ({"out": "map.geojson", "overwrite": True}, OutputError),
    ],
)
def test_invalid_arguments_are_refused(options, error):
    Path("earlier.osm").touch()
    with pytest.raises(error):
        run_diff([LINK], [NORTH], **options)


@pytest.mark.slow
def test_diff_imports_no_training_library():
    write_graph([NORTH, LINK])
    write_features(Path("map.osm"), [(NORTH, ROAD)])
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'lightning', 'mlflow', 'hydra', 'omegaconf']));"
        "from roadseg.cli.main import main; main('diff')"
    )
    subprocess.run([sys.executable, "-c", program, "roads.geojson", "map.osm", "-o", "missing.gpkg"], check=True)
    assert pyogrio.read_info("missing.gpkg")["features"] == 1
