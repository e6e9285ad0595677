import json

import numpy as np
import pytest
import shapely
from helpers import UTM, read_dataset, save_image
from vector_files import build_collection, project, write_features

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.errors import DataError
from roadseg.geo import geojson

PIXELS = generate_scene(0, 96, 128)[0]
ROAD = shapely.LineString([(-10, 20), (80, 20)])
OTHER_LINE = shapely.LineString([(-10, 40), (80, 40)])
BUILDINGS = [shapely.box(x, 30, x + 10, 38) for x in (5, 25, 45)]
EXPECTED = np.zeros((96, 128), bool)
EXPECTED[36:44] = True


@pytest.fixture
def root(tmp_path):
    return save_image(tmp_path / "set/a.tif", PIXELS, **UTM).parent


@pytest.fixture(params=["train", "evaluate"])
def assert_reads_expected_road(request, root, tmp_path):
    """Read the one vector file in `root` as each command does."""

    def read(**options):
        if request.param == "train":
            np.testing.assert_equal(read_dataset(root, **options)[0][1], EXPECTED)
        else:
            (truth,) = root.glob("map.*")
            mask = save_image(tmp_path / "mask.tif", EXPECTED.astype(np.uint8), **UTM)
            assert roadseg.evaluate(mask, truth, **options)["f1"] == 1

    return read


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ({"railroads": OTHER_LINE, "streets": ROAD}, {}),
        ({"parcels": BUILDINGS[0], "network": ROAD}, {}),
        ({"road_markings": OTHER_LINE, "RoadCenterlines": ROAD}, {}),
        ({"stream_centerlines": OTHER_LINE, "network": ROAD}, {}),
        ({"roads_2019": OTHER_LINE, "roads_2024": ROAD}, {"layer": "roads_2024"}),
    ],
)
def test_road_layer_is_chosen(root, assert_reads_expected_road, layers, options):
    for name, geometry in layers.items():
        write_features(root / "map.gpkg", [(geometry, {})], layer=name)
    assert_reads_expected_road(**options)


@pytest.mark.parametrize(
    ("names", "options"), [(("a", "b"), {}), (("rivers", "railroads"), {}), (("a", "b"), {"layer": "c"})]
)
def test_ambiguous_layers_are_listed(root, assert_reads_expected_road, names, options):
    for name in names:
        write_features(root / "map.gpkg", [(ROAD, {})], layer=name)
    with pytest.raises(DataError, match=f"{names[0]}.*{names[1]}"):
        assert_reads_expected_road(**options)


@pytest.mark.parametrize("layer", ["railroads", "waterways", "county_rivers", "StreamCenterline", "rail_2020"])
def test_only_layer_with_another_name_requires_layer(root, assert_reads_expected_road, layer):
    write_features(root / "map.gpkg", [(ROAD, {})], layer=layer)
    with pytest.raises(DataError, match=rf"data\.layer={layer}"):
        assert_reads_expected_road()
    assert_reads_expected_road(layer=layer)


@pytest.mark.parametrize("suffix", [".geojson", ".shp", ".kml"])
def test_only_file_with_another_name_requires_layer(root, suffix):
    write_features(root / f"waterways{suffix}", [(ROAD, {})])
    with pytest.raises(DataError, match=r"data\.layer=waterways"):
        read_dataset(root)
    np.testing.assert_equal(read_dataset(root, layer="waterways")[0][1], EXPECTED)


@pytest.mark.parametrize(
    ("image_stem", "label_stem", "attributes"),
    [
        ("a", "salt_lake_city", {}),
        ("a", "SN3_roads_train_AOI_2_Vegas", {}),
        ("a", "forest_roads", {}),
        ("three_rivers_2020", "three_rivers", {}),
        ("a", "three_rivers", {"highway": "service"}),
    ],
)
def test_file_named_for_a_location_is_read(tmp_path, image_stem, label_stem, attributes):
    save_image(tmp_path / f"{image_stem}.tif", PIXELS, **UTM)
    write_features(tmp_path / f"{label_stem}.geojson", [(ROAD, attributes)])
    np.testing.assert_equal(read_dataset(tmp_path)[0][1], EXPECTED)


@pytest.mark.parametrize(
    ("name", "road", "other"),
    [
        ("class_id", 1, 2),
        ("Class", "paved", "pond"),
        ("label", "road", "wall"),
        ("use", "road", "river"),
        ("type", "road", "trail"),
        ("feature", "calle", "river"),
    ],
)
def test_several_classes_require_where(root, assert_reads_expected_road, name, road, other):
    write_features(root / "map.geojson", [(ROAD, {name: road}), (OTHER_LINE, {name: other})])
    with pytest.raises(DataError, match=str(other)):
        assert_reads_expected_road()
    assert_reads_expected_road(where=f"{name} = {road!r}")


def test_classes_are_compared_across_files(root):
    save_image(root / "b.tif", PIXELS[::-1], **UTM)
    write_features(root / "a.geojson", [(ROAD, {"class_id": 1})])
    write_features(root / "b.geojson", [(OTHER_LINE, {"class_id": 2})])
    with pytest.raises(DataError, match="class_id"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("name", "values"),
    [("class", ("primary", "Local Road")), ("name", ("Canal Street", "Forest")), ("road_type", (1, 5))],
)
def test_kinds_and_names_of_roads_are_not_classes(root, assert_reads_expected_road, name, values):
    write_features(root / "map.geojson", [(ROAD, {name: value}) for value in values])
    assert_reads_expected_road()


def test_tagged_buildings_are_dropped(root, assert_reads_expected_road):
    write_features(root / "map.geojson", [(ROAD, {}), (BUILDINGS[0], {"building": "yes"})])
    assert_reads_expected_road()


@pytest.mark.parametrize(
    "polygons",
    [
        BUILDINGS,
        BUILDINGS[:1],
        [shapely.box(5, 30, 55, 38)],
        [shapely.box(5, 15, 35, 40)],
        [shapely.box(-50, -50, 150, 150)],
    ],
    ids=["buildings", "one building", "long building", "parking lot on the road", "boundary"],
)
def test_polygons_of_other_shapes_require_where(root, assert_reads_expected_road, polygons):
    write_features(root / "map.geojson", [(geometry, {}) for geometry in (ROAD, *polygons)])
    with pytest.raises(DataError, match="polygon"):
        assert_reads_expected_road()
    assert_reads_expected_road(where="ogr_geometry LIKE '%LINE%'")


@pytest.mark.parametrize(
    ("polygon", "attributes"),
    [
        (shapely.box(30, 20, 34, 48), {}),
        (shapely.box(-10, 36, 80, 40), {}),
        (BUILDINGS[0], {"class_id": 1}),
        (BUILDINGS[0], {"type": "road"}),
    ],
    ids=["side street", "long isolated road", "class of the lines", "road type"],
)
def test_road_polygon_among_lines_is_filled(root, polygon, attributes):
    write_features(root / "map.geojson", [(ROAD, attributes), (polygon, attributes)])
    rows, columns = np.indices(EXPECTED.shape)
    is_in_polygon = shapely.contains_xy(polygon, (columns + 0.5) / 2, (rows + 0.5) / 2)
    np.testing.assert_equal(read_dataset(root)[0][1], EXPECTED | is_in_polygon)


def write_edited_collection(root, edit):
    collection = build_collection([(ROAD, {})])
    edit(collection["features"][0])
    (root / "map.geojson").write_text(json.dumps(collection))


def convert_coordinates(feature, convert):
    feature["geometry"]["coordinates"] = [list(map(convert, point)) for point in feature["geometry"]["coordinates"]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda feature: feature.update(type="feature"),
        lambda feature: feature.pop("type"),
        lambda feature: feature.pop("properties"),
        lambda feature: feature["geometry"].update(type="Linestring"),
        lambda feature: convert_coordinates(feature, str),
        lambda feature: feature["geometry"]["coordinates"][0].append(None),
    ],
)
def test_unambiguous_geojson_mistakes_are_read(root, assert_reads_expected_road, edit):
    write_edited_collection(root, edit)
    assert_reads_expected_road()


@pytest.mark.parametrize(
    "edit",
    [
        lambda feature: feature["geometry"].update(type="Line"),
        lambda feature: feature["geometry"].update(type="Polygon"),
        lambda feature: feature["geometry"].update(coordinates=None),
        lambda feature: feature["geometry"].update(coordinates="9 46, 9.1 46"),
        lambda feature: convert_coordinates(feature, lambda _: None),
        lambda feature: feature.update(geom=feature.pop("geometry")),
    ],
)
def test_malformed_geojson_feature_is_named(root, assert_reads_expected_road, edit):
    write_edited_collection(root, edit)
    with pytest.raises(DataError, match="feature 1"):
        assert_reads_expected_road()


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_large_geojson_is_filtered_in_its_own_crs(root, assert_reads_expected_road, monkeypatch, crs):
    monkeypatch.setattr(geojson, "MIN_FILTERED_CHARACTERS", 0)
    lines = project([ROAD, shapely.LineString([(0, 9000), (9, 9000)])], crs)
    features = [{"type": "Feature", "geometry": line.__geo_interface__} for line in lines]
    (root / "map.geojson").write_text(json.dumps({"features": features, "crs": {"properties": {"name": crs}}}))
    assert_reads_expected_road()


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp", ".fgb", ".kml", ".osm", ".pbf"])
def test_reference_to_another_source_is_not_followed(root, tmp_path, assert_reads_expected_road, suffix):
    source = write_features(tmp_path / "source.geojson", [(ROAD, {})])
    layer = f'<OGRVRTLayer name="source"><SrcDataSource>{source}</SrcDataSource></OGRVRTLayer>'
    (root / f"map{suffix}").write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    with pytest.raises(DataError, match=f"map{suffix}"):
        assert_reads_expected_road()


def test_linked_crs_is_refused(root, assert_reads_expected_road):
    collection = build_collection([(ROAD, {})]) | {"crs": {"type": "link", "properties": {"href": "map.prj"}}}
    (root / "map.geojson").write_text(json.dumps(collection))
    with pytest.raises(DataError, match=r"map\.prj"):
        assert_reads_expected_road()
