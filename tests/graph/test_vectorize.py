import json
from pathlib import Path

import networkx as nx
import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from helpers import UTM, save_image, write_model
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer
from rasterio.features import rasterize
from rasterio.transform import from_origin
from scipy import ndimage
from skimage.morphology import skeletonize

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.graph import skeleton
from roadseg.graph.carriageways import unbraid_carriageways
from roadseg.graph.features import build_geographic_line
from roadseg.graph.points import add_road
from roadseg.graph.thinning import thin_mask

RING = shapely.Point(150, 100).buffer(50).exterior.coords
# The lines, and the degrees of the nodes.
GRAPHS = {
    "a cross": ([[(-50, 90), (400, 90)], [(170, -50), (170, 300)]], [1, 1, 1, 1, 4]),
    "a skewed cross": ([[(-50, 20), (350, 180)], [(-50, 190), (350, 10)]], [1, 1, 1, 1, 4]),
    "a staggered junction": (
        [[(-50, 90), (400, 90)], [(140, -50), (140, 90)], [(170, 90), (170, 300)]],
        [1, 1, 1, 1, 3, 3],
    ),
    "a ring": ([RING], [2]),
    "a roundabout": ([RING, [(-50, 100), (100, 100)], [(200, 100), (400, 100)]], [1, 1, 3, 3]),
    "a dead end": ([[(-50, 50), (400, 50)], [(120, 50), (120, 150)]], [1, 1, 1, 3]),
    "parallel roads": ([[(-50, 80), (400, 80)], [(-50, 96), (400, 96)]], [1, 1, 1, 1]),
    "a road along the edge": ([[(-50, 3), (400, 3)]], [1, 1]),
}


def rasterize_lines(lines, width=12, shape=(200, 300)):
    return rasterize([shapely.LineString(line).buffer(width / 2) for line in lines], shape, dtype="uint8") > 0


def build_networkx_graph(collection):
    """Join the lines by their coordinates, and assert that the node ids agree."""
    graph, ids = nx.MultiGraph(), {}
    for feature in collection["features"]:
        line, properties = feature["geometry"]["coordinates"], feature["properties"]
        ends = tuple(line[0]), tuple(line[-1])
        assert (ids.setdefault(ends[0], properties["u"]), ids.setdefault(ends[1], properties["v"])) == (
            properties["u"],
            properties["v"],
        )
        graph.add_edge(*ends, line=shapely.LineString(line), **properties)
    assert len(set(ids.values())) == len(ids)
    return graph


def get_degrees(collection):
    return sorted(degree for _, degree in build_networkx_graph(collection).degree)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("width", [3, 12])
def test_rasterized_graphs_are_recovered(name, width):
    lines, expected = GRAPHS[name]
    collection = roadseg.vectorize(rasterize_lines(lines, width))
    assert get_degrees(collection) == expected
    truth = shapely.MultiLineString([list(line) for line in lines]).intersection(shapely.box(0, 0, 300, 200))
    actual = shapely.MultiLineString([line for *_, line in build_networkx_graph(collection).edges(data="line")])
    assert actual.hausdorff_distance(truth) < 5
    assert sum(f["properties"]["length_px"] for f in collection["features"]) == pytest.approx(truth.length, rel=0.03)
    if "edge" not in name:
        assert all(f["properties"]["width_px"] == pytest.approx(width, abs=1.3) for f in collection["features"])
    assert sum(len(f["geometry"]["coordinates"]) for f in collection["features"]) < 40
    assert collection["units"] == "pixels"


@given(st.integers(0, 179), st.integers(4, 30))
def test_a_road_at_any_angle_is_one_line_from_edge_to_edge(angle, width):
    step = 500 * np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    (feature,) = roadseg.vectorize(rasterize_lines([[np.subtract((150, 100), step), np.add((150, 100), step)]], width))[
        "features"
    ]
    for x, y in np.array(feature["geometry"]["coordinates"])[[0, -1]]:
        assert min(x, y, 300 - x, 200 - y) == 0


@given(st.integers(0, 179), st.integers(35, 90), st.integers(4, 16))
def test_a_crossroads_at_any_angle_is_one_junction(angle, crossing_angle, width):
    steps = [
        500 * np.array([np.cos(direction), np.sin(direction)])
        for direction in np.radians([angle, angle + crossing_angle])
    ]
    assert get_degrees(
        roadseg.vectorize(rasterize_lines([[150 - step, 150 + step] for step in steps], width, (300, 300)))
    ) == [
        1,
        1,
        1,
        1,
        4,
    ]


def test_spurs_small_components_and_pinholes_are_removed():
    mask = rasterize_lines([[(-50, 100), (400, 100)]], 16)
    mask[88:93, 60:66] = mask[20:29, 40:50] = mask[160, 250] = True
    mask[99:102, 120:123] = mask[94, 200] = mask[97:103, 250:256] = False
    assert get_degrees(roadseg.vectorize(mask)) == [1, 1]


@pytest.mark.parametrize(
    "mask", [rasterize_lines([[(128, -50), (128, 300)], [(-50, 64), (400, 64)]], 70), generate_scene(5)[1]]
)
def test_window_size_does_not_change_the_graph(mask, monkeypatch):
    whole = roadseg.vectorize(mask)
    monkeypatch.setattr(skeleton, "WINDOW_PX", 64)
    assert roadseg.vectorize(mask) == whole
    assert whole["features"]


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.booleans())
def test_noise_gives_a_valid_graph(seed, height, width, road_fraction, bridge):
    graph = build_networkx_graph(
        roadseg.vectorize(np.random.default_rng(seed).random((height, width)) < road_fraction, bridge=bridge)
    )
    assert all(shapely.box(0, 0, width, height).covers(line) and line.length for *_, line in graph.edges(data="line"))


def test_a_road_that_narrows_toward_the_border_ends_on_it():
    rows, columns = np.indices((120, 200))
    half_width = np.interp(columns, [0, 165, 199], [8, 8, 2])
    (feature,) = roadseg.vectorize(np.abs(rows - 40 - 0.2 * columns) < half_width)["features"]
    points = feature["geometry"]["coordinates"]
    assert sorted([points[0][0], points[-1][0]]) == [0, 200]


@pytest.mark.parametrize("junction_x", [55, 60, 65])
def test_a_short_arm_of_a_wide_road_reaches_the_border(junction_x):
    mask = np.zeros((200, 300), bool)
    mask[40:88] = True
    mask[40:, junction_x - 10 : junction_x + 10] = True
    assert get_degrees(roadseg.vectorize(mask)) == [1, 1, 1, 3]


def test_a_dead_end_near_the_border_is_not_extended():
    (feature,) = roadseg.vectorize(rasterize_lines([[(150, 20), (150, 300)]], 20))["features"]
    assert sorted(y for _, y in feature["geometry"]["coordinates"]) == pytest.approx([20, 200], abs=3)


def test_binary_masks_bridge_only_facing_dead_ends():
    facing = rasterize_lines([[(-50, 50), (130, 50)], [(165, 50), (400, 50)]])
    assert (get_degrees(roadseg.vectorize(facing)), get_degrees(roadseg.vectorize(facing, bridge=True))) == (
        [1] * 4,
        [1, 1],
    )
    offset = rasterize_lines([[(-50, 50), (130, 50)], [(135, 80), (400, 80)]])
    assert get_degrees(roadseg.vectorize(offset, bridge=True)) == [1] * 4


@pytest.mark.parametrize(("gap_level", "expected"), [(90, [1, 1, 1, 3]), (5, [1, 1, 1, 1])])
def test_predicted_bridges_need_probability(cli, gap_level, expected):
    image = np.where(rasterize_lines([[(-50, 50), (400, 50)], [(120, 50), (120, 300)]]), 230, 5).astype(np.uint8)
    image[56:80] = image[56:80].clip(max=gap_level)
    cli(
        "predict",
        save_image(Path("a.png"), image),
        "-o",
        "out",
        "--model",
        write_model("m.onnx", scale=0.5),
        "--graph",
        "--bridge",
    )
    collection = json.loads(Path("out/a_roads.geojson").read_text())
    assert get_degrees(collection) == expected
    assert all(0.75 < feature["properties"]["confidence"] < 0.91 for feature in collection["features"])
    bridged_px = sorted(feature["properties"]["bridged_px"] for feature in collection["features"])
    assert not any(bridged_px[:-1])
    assert bridged_px[-1] == pytest.approx(36 if 3 in expected else 0, rel=0.15)  # the gap and two radii
    assert sorted(path.name for path in Path("out").iterdir()) == ["a_mask.png", "a_roads.geojson"]
    assert "skipped 1" in cli("predict", "a.png", "-o", "out", "--model", "m.onnx", "--graph", "--bridge")


@pytest.mark.parametrize("name", ["roads.geojson", "roads.gpkg"])
def test_georeferenced_output_is_in_degrees_and_true_meters(cli, name):
    save_image(
        Path("m.tif"),
        rasterize_lines(GRAPHS["a cross"][0]) * np.uint8(150),
        crs="EPSG:3857",
        transform=from_origin(0, 8_399_738, 1, 1),
    )
    cli("vectorize", "m.tif", "-o", name)
    properties, _, lines, fields = pyogrio.raw.read(name)
    columns = dict(zip(properties["fields"], fields, strict=True))
    assert properties["crs"] == "EPSG:4326"
    assert columns["length_m"].sum() == pytest.approx(250, rel=0.01)  # half the map's metres, at 60 degrees north
    assert columns["width_m"] == pytest.approx(6, abs=0.5)
    junction = shapely.get_coordinates(shapely.intersection_all(shapely.from_wkb(lines)))[0]
    assert Transformer.from_crs(4326, 3857, always_xy=True).transform(*junction) == pytest.approx(
        (170, 8_399_648), abs=1
    )
    cli("vectorize", "m.tif", "-o", name, fails="exists already")


@pytest.mark.parametrize("name", ["roads.geojson", "roads.gpkg"])
@pytest.mark.parametrize("georeferencing", [UTM, {}])
def test_an_empty_mask_gives_an_empty_valid_file(cli, name, georeferencing):
    cli("vectorize", save_image(Path("m.tif"), np.zeros((37, 53), np.uint8), **georeferencing), "-o", name)
    assert pyogrio.read_info(name)["features"] == 0


@pytest.mark.parametrize("name", ["roads.geojson", "roads.gpkg"])
def test_lines_are_cut_at_the_antimeridian(name):
    x, y = Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -16.8)
    mask = rasterize_lines(GRAPHS["a cross"][0]) * np.uint8(255)
    save_image(Path("m.tif"), mask, crs="EPSG:32760", transform=from_origin(x - 40, y, 0.5, 0.5))
    collection = roadseg.vectorize("m.tif", name)
    parts = shapely.get_parts(shapely.from_wkb(pyogrio.raw.read(name)[2]))
    assert (len(collection["features"]), len(parts)) == (4, 5)
    assert shapely.length(parts).max() < 0.01
    assert roadseg.evaluate("m.tif", name)["apls"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ([[179, 0], [-179, 2]], [[[179, 0], [180, 1]], [[-180, 1], [-179, 2]]]),
        ([[-179, 0], [180, 1], [179, 2]], [[[-179, 0], [-180, 1]], [[180, 1], [179, 2]]]),
        ([[181, 0], [182, 1]], [[-179, 0], [-178, 1]]),
        ([[359, 0], [361, 1]], [[-1, 0], [1, 1]]),
    ],
)
def test_longitudes_are_wrapped(line, expected):
    assert build_geographic_line(np.array(line, float))["coordinates"] == expected


@given(st.integers(0, 999), st.sampled_from([0, 1, 4]), st.floats(0.1, 0.9))
def test_thinning_equals_scikit_image(seed, sigma, road_fraction):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).random((70, 90)), sigma)
    mask = values < np.quantile(values, road_fraction)
    assert np.array_equal(thin_mask(mask), skeletonize(mask))


def test_a_very_wide_road_is_one_line():
    (feature,) = roadseg.vectorize(rasterize_lines([[(-500, 450), (2500, 450)]], 260, (900, 1500)))["features"]
    assert feature["properties"]["length_px"] == pytest.approx(1500, rel=0.02)


def test_roads_stay_connected_across_a_filled_region():
    mask = np.zeros((1600, 1600), bool)
    mask[350:1250, 350:1250] = mask[796:804] = True
    graph = build_networkx_graph(roadseg.vectorize(mask))
    assert nx.is_connected(graph)
    assert {0, 1600} <= {x for x, _ in graph}


@pytest.mark.parametrize(
    ("road", "background", "road_value"),
    [(2, 1, 2), (0, 1, 0), (0, 255, [0]), (2, 1, np.uint8(2)), ((255, 0, 0), (0, 0, 255), "#ff0000")],
)
def test_road_value_selects_the_class(road, background, road_value):
    mask = rasterize_lines(GRAPHS["a cross"][0])
    values = np.where(mask[..., None], road, background).astype(np.uint8).squeeze()
    assert roadseg.vectorize(save_image(Path("m.png"), values), road_value=road_value) == roadseg.vectorize(mask)


def get_node_ids(collection):
    return {feature["properties"][end] for feature in collection["features"] for end in "uv"}


def test_a_bridged_gap_is_measured():
    mask = rasterize_lines([[(-50, 50), (130, 50)], [(165, 50), (400, 50)], [(-50, 150), (400, 150)]])
    features = roadseg.vectorize(mask, pixel_size_m=0.5, bridge=True)["features"]
    assert sorted(feature["properties"]["bridged_m"] for feature in features) == pytest.approx([0, 17.5], rel=0.1)


@pytest.mark.parametrize("is_georeferenced", [True, False])
@pytest.mark.parametrize("command", ["predict", "vectorize"])
def test_graphs_of_identical_tiles_share_no_node_id(cli, command, is_georeferenced):
    mask = rasterize_lines(GRAPHS["a cross"][0]) * np.uint8(255)
    pixels = mask.clip(5, 230) if command == "predict" else mask
    node_ids = []
    for index in range(2):
        georeferencing = UTM | {"transform": UTM["transform"] @ Affine.translation(300 * index, 0)}
        path = save_image(Path(f"{index}.tif"), pixels, **(georeferencing if is_georeferenced else {}))
        if command == "predict":
            cli("predict", path, "-o", "out", "--model", write_model("m.onnx"), "--graph")
        else:
            cli("vectorize", path, "-o", f"out/{index}_roads.geojson")
        node_ids += get_node_ids(json.loads(Path(f"out/{index}_roads.geojson").read_text()))
    assert len(set(node_ids)) == len(node_ids) == 10
    assert max(node_ids) < 10**15


def test_node_ids_count_from_zero_without_a_location_or_a_file():
    assert get_node_ids(roadseg.vectorize(rasterize_lines(GRAPHS["a cross"][0]))) == set(range(5))


def rotate_lines(lines, angle):
    """Rotate lines around the origin, and move it to the center of a mask of 600x600."""
    matrix = Affine.translation(300, 300) @ Affine.rotation(angle)
    return [[matrix @ point for point in line] for line in lines]


@pytest.mark.parametrize("angle", [0, 7, 30, 45, 100])
def test_a_ragged_road_is_straight_through_its_junctions(angle):
    lines = rotate_lines([[(-900, 0), (900, 0)], [(-100, 0), (-100, 900)], [(120, 0), (120, -900)]], angle)
    noise = ndimage.gaussian_filter(np.random.default_rng(angle).normal(size=(600, 600)), 3)
    mask = ndimage.gaussian_filter(rasterize_lines(lines, 20, (600, 600)) * 1.0, 3) + 0.1 * noise / noise.std() > 0.5
    features = roadseg.vectorize(mask)["features"]
    vertices = [vertex for feature in features for vertex in feature["geometry"]["coordinates"]]
    assert (len(features), len(vertices)) == (5, 10)
    assert shapely.distance(shapely.points(vertices), shapely.MultiLineString(lines)).max() < 2


@pytest.mark.parametrize("angle", [0, 20, 45, 110])
@pytest.mark.parametrize(
    ("closed_intervals", "expected_offsets"),
    [
        ([(-130, -90), (60, 130)], [-8, 8]),
        ([(-100, -92), (100, 106)], [-8, 8]),
        ([(-900, -200), (-160, -100), (-50, -20), (10, 80), (140, 900)], [0]),
    ],
    ids=["long closures", "short closures", "short medians"],
)
def test_a_dual_carriageway_does_not_braid(angle, closed_intervals, expected_offsets):
    mask = rasterize_lines(rotate_lines([[(-900, y), (900, y)] for y in (-8, 8)], angle), 12, (600, 600))
    mask |= rasterize_lines(rotate_lines([[(x0, 0), (x1, 0)] for x0, x1 in closed_intervals], angle), 6, (600, 600))
    lines = [shapely.geometry.shape(feature["geometry"]) for feature in roadseg.vectorize(mask)["features"]]
    assert len(lines) == len(expected_offsets)
    for expected in shapely.linestrings(rotate_lines([[(-900, y), (900, y)] for y in expected_offsets], angle)):
        assert min(shapely.distance(shapely.points(line.coords), expected).max() for line in lines) < 3


def test_a_loop_road_between_adjacent_junctions_is_not_merged_as_a_carriageway():
    graph = nx.MultiGraph()
    link = shapely.LineString([(0, 0), (1, 0)])
    loop = shapely.LineString([(0, 0), (0, 100), (100, 100), (100, 0), (1, 0)])
    for line in (link, loop):
        positions = shapely.get_coordinates(line.segmentize(1))
        add_road(graph, 0, 1, np.column_stack([positions, np.tile([6, 1, 0], (len(positions), 1))]))
    unbraid_carriageways(graph)
    assert graph.size("length") == pytest.approx(400)


def test_a_street_across_a_dual_carriageway_joins_both():
    mask = rasterize_lines([[(-50, 90), (400, 90)], [(-50, 108), (400, 108)], [(150, -50), (150, 300)]])
    assert nx.is_connected(build_networkx_graph(roadseg.vectorize(mask)))


def test_a_narrow_predicted_road_is_traced(cli):
    image = np.full((100, 150), 5, np.uint8)
    image[50:52] = 170
    cli("predict", save_image(Path("a.png"), image), "-o", "out", "--model", write_model("m.onnx"), "--graph")
    assert get_degrees(json.loads(Path("out/a_roads.geojson").read_text())) == [1, 1]
