import re

import numpy as np
import pyogrio
import pytest
import shapely
from helpers import UTM, read_dataset, save_image
from vector_files import project, write_features, write_osm_xml

import roadseg
from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import ConfigError, DataError
from roadseg.geo.osm import estimate_width_m

PIXELS = generate_scene(0, 256, 96)[0]


def create_line(y_m):
    return shapely.LineString([(-10, y_m), (60, y_m)])


def create_mask(widths_by_y_m):
    mask = np.zeros(PIXELS.shape[:2], bool)
    for y_m, width_m in widths_by_y_m.items():
        mask[2 * y_m - width_m : 2 * y_m + width_m] = True
    return mask


LINES = [
    (create_line(10), {"highway": "residential"}),
    (create_line(25), {"highway": "primary", "lanes": "2"}),
    (create_line(40), {"highway": "service", "width": "5 m", "tunnel": "no"}),
    (create_line(55), {"highway": "footway"}),
    (create_line(65), {"highway": "cycleway"}),
    (create_line(75), {"highway": "primary", "tunnel": "yes"}),
    (create_line(85), {"highway": "proposed"}),
    (create_line(95), {"railway": "rail"}),
    (create_line(105), {"waterway": "ditch"}),
    (create_line(115), {"power": "line"}),
    (create_line(90_000), {"highway": "motorway"}),
]
BUILDING = (shapely.box(5, 118, 25, 126), {"building": "yes"})
EXPECTED = create_mask({10: 6, 25: 7, 40: 5})


@pytest.fixture
def root(tmp_path):
    return save_image(tmp_path / "set/scene.tif", PIXELS, **UTM).parent


def read_road(root, **options):
    ((_, road, valid),) = read_dataset(root, **options)
    assert valid.all()
    return road


@pytest.mark.parametrize("name", ["city.osm", "city.osm.pbf", "export.geojson", "city.gpkg", "city.fgb"])
def test_only_drivable_surface_roads_are_rasterized(root, name):
    write_features(root / name, [*LINES, BUILDING])
    np.testing.assert_equal(read_road(root), EXPECTED)


def test_notes_count_features_near_the_imagery_by_class(root):
    write_features(root / "city.osm.pbf", LINES)
    kept, dropped = (dict(re.findall(r"(\w+) (\d+)", note)) for note in scan_dataset(root, ReadOptions()).notes)
    assert kept == dict.fromkeys(["residential", "primary", "service"], "1")
    assert dropped == dict.fromkeys(["footway", "cycleway", "tunnel", "proposed", "railway", "waterway", "power"], "1")


def test_five_layer_geopackage_of_gdal_is_read(root, tmp_path):
    source = write_features(tmp_path / "city.osm", [*LINES, BUILDING])
    for layer, geometry_type in pyogrio.list_layers(source):
        metadata, _, wkb, columns = pyogrio.raw.read(source, layer=layer)
        options = {"layer": layer, "crs": metadata["crs"], "geometry_type": geometry_type}
        pyogrio.raw.write(root / "city.gpkg", wkb, columns, metadata["fields"], **options)
    np.testing.assert_equal(read_road(root), EXPECTED)


@pytest.mark.parametrize("directory", [".", "bremen-latest-free.shp"])
def test_geofabrik_shapefiles_are_read(root, directory):
    roads = [(10, "residential", "F"), (25, "track_grade2", "F"), (55, "footway", "F"), (75, "primary", "T")]
    features = [(create_line(y_m), {"fclass": name, "tunnel": tunnel}) for y_m, name, tunnel in roads]
    write_features(root / directory / "gis_osm_roads_free_1.shp", features)
    write_features(root / directory / "gis_osm_railways_free_1.shp", [(create_line(95), {"fclass": "rail"})])
    write_features(root / directory / "gis_osm_pois_a_free_1.shp", [(BUILDING[0], {"fclass": "school"})])
    np.testing.assert_equal(read_road(root), create_mask({10: 6, 25: 3}))


def test_osmnx_layers_with_list_values_are_read(root):
    edges = [
        (create_line(10), {"highway": "['footway', 'residential']", "lanes": "", "tunnel": ""}),
        (create_line(25), {"highway": "primary", "lanes": "['2', '3']", "tunnel": "nan"}),
        (create_line(55), {"highway": "['steps', 'footway']"}),
    ]
    write_features(root / "graph.gpkg", [(shapely.Point(5, 10), {"highway": "crossing"})], layer="nodes")
    write_features(root / "graph.gpkg", edges, layer="edges")
    np.testing.assert_equal(read_road(root), create_mask({10: 6, 25: 7}))


@pytest.mark.parametrize("options", [{"ways_first": True}, {"id_sign": -1}])
def test_xml_of_overpass_and_editors_is_read(root, options):
    write_osm_xml(root / "map.osm", project([line for line, _ in LINES]), [tags for _, tags in LINES], **options)
    np.testing.assert_equal(read_road(root), EXPECTED)


def test_imagery_outside_declared_bounds_is_unlabeled(root):
    path = write_features(root / "map.osm", LINES)
    left, bottom, right, top = project(shapely.box(-10, -10, 60, 64)).bounds
    bounds = f'<bounds minlon="{left}" minlat="{bottom}" maxlon="{right}" maxlat="{top}"/>'
    path.write_text(path.read_text().replace("<node", bounds + "<node", 1))
    ((_, _, valid),) = read_dataset(root)
    assert valid[:128].all()
    assert not valid[128:].any()


@pytest.mark.parametrize(
    ("options", "widths_by_y_m"),
    [
        ({"road_width_m": 4}, {10: 4, 25: 4, 40: 4}),
        ({"where": "highway = 'primary'"}, {25: 7}),
        ({"where": "\"highway\" IN ('footway') OR lanes >= 2"}, {25: 7, 55: 4}),
        ({"where": "tunnel = 'yes'"}, {75: 9}),
    ],
)
def test_options_override_the_defaults(root, options, widths_by_y_m):
    write_features(root / "city.osm.pbf", LINES)
    np.testing.assert_equal(read_road(root, **options), create_mask(widths_by_y_m))


@pytest.mark.parametrize(
    ("where", "error_type"),
    [
        ("higway = 'primary'", ConfigError),
        ("highway = primary", ConfigError),
        ("highway =", ConfigError),
        ("highway = 'x'", DataError),
    ],
)
def test_mistaken_where_is_refused(tmp_path, where, error_type):
    truth = write_features(tmp_path / "city.geojson", LINES)
    with pytest.raises(error_type):
        roadseg.evaluate(save_image(tmp_path / "mask.tif", EXPECTED.astype(np.uint8), **UTM), truth, where=where)


def test_evaluate_reads_an_extract_as_training_does(tmp_path):
    truth = write_features(tmp_path / "city.osm.pbf", [*LINES, BUILDING])
    metrics = roadseg.evaluate(save_image(tmp_path / "mask.tif", EXPECTED.astype(np.uint8), **UTM), truth)
    assert (metrics["f1"], metrics["apls"]) == (1, pytest.approx(1, abs=0.02))


def test_highway_attribute_of_other_data_is_not_a_class(root):
    write_features(root / "state.geojson", [(create_line(10), {"HIGHWAY": "US 93"}), (create_line(25), {"FCLASS": 3})])
    np.testing.assert_equal(read_road(root), create_mask({10: 4, 25: 4}))


@pytest.mark.parametrize(
    ("tags", "width_m"),
    [
        ({"width": "7,5"}, 7.5),
        ({"width": "20 ft"}, 6.096),
        ({"width": "20'6\""}, 6.096),
        ({"width": "['8', '9']"}, 8),
        ({"width": "narrow", "lanes": "3;4"}, 10.5),
        ({"width": "700", "lanes": "0"}, 6),
    ],
)
def test_width_is_parsed_or_falls_back(tags, width_m):
    assert estimate_width_m({"highway": "residential"} | tags) == pytest.approx(width_m)
