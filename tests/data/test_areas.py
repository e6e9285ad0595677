import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import UTM, read_dataset, save_image, write_dataset
from vector_files import write_features

import roadseg
from roadseg.data.config import DataConfig
from roadseg.data.identity import compute_comparison_digest
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError

PIXELS = generate_scene(0, 320, 400)[0]  # 200 m wide and 160 m high
LEFT_PART = shapely.box(0, 0, 80, 160)
IN_LEFT_PART = np.tile(np.arange(400) < 160, (320, 1))


def create_streets(right_ends_m):
    """Return one street down the left side, and one to the right for each of `right_ends_m`."""
    rows_m = np.linspace(10, 150, len(right_ends_m))
    lines = [[(0, y), (20, y), (x, y)] for x, y in zip(right_ends_m, rows_m, strict=True)]
    lines.append([(20, y) for y in (0, *rows_m, 160)])
    return [(shapely.LineString(line), {}) for line in lines]


@pytest.fixture
def root(tmp_path):
    return save_image(tmp_path / "set/scene.tif", PIXELS, **UTM).parent


def scan_and_split(root, **settings):
    config = DataConfig(**settings)
    index = scan_dataset(root, config.read_options)
    index.raise_for_errors(root)
    return index, config.create_split(index)


@pytest.mark.parametrize("name", ["streets.geojson", "scene.geojson"])
def test_imagery_beyond_clipped_labels_is_unlabeled(root, name):
    write_features(root / name, create_streets([80] * 4))
    np.testing.assert_equal(read_dataset(root)[0][2], IN_LEFT_PART)


@pytest.mark.parametrize("right_ends_m", [[60, 75, 66, 80, 70, 55, 72, 63, 77], [80, 80], [70]])
def test_uncertain_coverage_requires_aoi(root, right_ends_m):
    write_features(root / "streets.geojson", create_streets(right_ends_m))
    with pytest.raises(DataError, match=r"data\.aoi"):
        read_dataset(root)
    assert read_dataset(root, aoi="all")[0][2].all()


@pytest.mark.parametrize("name", ["streets.geojson", "scene_2024.geojson"])
@pytest.mark.parametrize(
    "lines",
    [
        [[(0, 90), (150, 90)]],
        [[(250, 10), (400, 10)], [(250, 300), (400, 300)]],
        [[(75, 150), (200, 150), (325, 150)], [(200, 150), (200, 245)]],
    ],
    ids=["one road", "two distant roads", "center"],
)
def test_few_roads_that_end_far_inside_the_scene_require_aoi(tmp_path, name, lines):
    save_image(tmp_path / "scene_2024.tif", PIXELS, crs=UTM["crs"], transform=UTM["transform"] @ Affine.scale(2))
    write_features(tmp_path / name, [(shapely.LineString(line), {}) for line in lines])
    with pytest.raises(DataError, match=r"data\.aoi"):
        read_dataset(tmp_path)


def test_tile_with_open_ground_beside_a_street_grid_is_covered(root):
    lines = [[(0, y), (200, y)] for y in (55, 100, 150)] + [[(x, 55), (x, 160)] for x in range(10, 200, 15)]
    write_features(root / "streets.geojson", [(shapely.LineString(line), {}) for line in lines])
    assert read_dataset(root)[0][2].all()


def test_nodata_beyond_labels_is_not_suspicious(root):
    save_image(root / "scene.tif", PIXELS, mask=IN_LEFT_PART, **UTM)
    write_features(root / "streets.geojson", create_streets([60, 75, 66, 80, 70, 55, 72, 63, 77]))
    np.testing.assert_equal(read_dataset(root)[0][2], IN_LEFT_PART)


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("streets.geojson", create_streets([200] * 4)),
        ("streets.geojson", create_streets([200])),
        ("streets.geojson", create_streets([120])),
    ],
    ids=["full grid", "two roads", "dead end"],
)
def test_ordinary_labels_cover_their_image(root, name, features):
    write_features(root / name, features)
    assert read_dataset(root)[0][2].all()


@pytest.mark.parametrize("stems", [["img7"], ["north", "south"]])
def test_tiles_with_their_own_files_are_covered(tmp_path, stems):
    for stem in stems:
        save_image(tmp_path / f"{stem}.tif", PIXELS, **UTM)
        write_features(tmp_path / f"{stem}.geojson", create_streets([60, 75, 66, 80, 70, 55, 72, 63, 77]))
    assert all(valid.all() for _, _, valid in read_dataset(tmp_path))


def test_only_roadless_tiles_outside_the_labels_are_skipped(tmp_path):
    for index in range(5):
        transform = UTM["transform"] @ Affine.translation(64 * index, 0)
        save_image(tmp_path / f"{index}.tif", generate_scene(index, 64, 64)[0], crs=UTM["crs"], transform=transform)
    write_features(tmp_path / "streets.gpkg", [(shapely.LineString([(x, 0), (x, 32)]), {}) for x in (10, 80)])
    index, _ = scan_and_split(tmp_path, val_fraction=0.0)
    assert [record.name for record in index.records] == ["0.tif", "1.tif", "2.tif"]


@pytest.mark.parametrize("name", ["area.geojson", "area.gpkg", "area.shp", "area.kml", "area.fgb"])
def test_aoi_in_any_format_limits_validity(root, name):
    write_features(root / "map.geojson", create_streets([200] * 4))
    write_features(root / name, [(LEFT_PART, {})])
    ((_, road, valid),) = read_dataset(root, aoi=name)
    np.testing.assert_equal(valid, IN_LEFT_PART)
    assert not road[~valid].any()


def test_aoi_may_be_a_layer_of_the_label_file(root):
    write_features(root / "map.gpkg", create_streets([200] * 4), layer="network")
    write_features(root / "map.gpkg", [(LEFT_PART, {})], layer="done")
    np.testing.assert_equal(read_dataset(root, aoi="map.gpkg")[0][2], IN_LEFT_PART)


def test_aoi_limits_raster_labels_and_changes_the_digest(root, tmp_path):
    save_image(root / "scene_mask.png", generate_scene(0, 320, 400)[1])
    aoi = str(write_features(tmp_path / "area.geojson", [(LEFT_PART, {})]))
    np.testing.assert_equal(read_dataset(root, aoi=aoi)[0][2], IN_LEFT_PART)
    digests = {compute_comparison_digest(scan_and_split(root, aoi=value, val_fraction=0.0)[0]) for value in (None, aoi)}
    assert len(digests) == 2


@pytest.mark.parametrize("fold", range(5))
def test_split_divides_the_aoi(root, fold):
    write_features(root / "map.geojson", create_streets([200] * 4))
    write_features(root / "area.geojson", [(shapely.box(0, 0, 40, 160), {}), (shapely.box(160, 0, 200, 160), {})])
    index, split = scan_and_split(root, aoi="area.geojson", fold=fold)
    train_count, val_count = (sum(index.read(region)[2].sum() for region in side) for side in (split.train, split.val))
    assert train_count + val_count == 160 * 320
    assert val_count / (160 * 320) == pytest.approx(0.2, abs=0.01)


def test_validation_area_without_roads_is_refused(root):
    write_features(root / "map.geojson", [(shapely.LineString([(100, 0), (100, 160)]), {})])
    with pytest.raises(DataError, match="validation"):
        scan_and_split(root)


@pytest.mark.parametrize("geometry", [shapely.box(900, 0, 990, 90), shapely.Point(5, 5)], ids=["elsewhere", "point"])
def test_unusable_aoi_is_refused(root, geometry):
    write_features(root / "map.geojson", create_streets([200] * 4))
    write_features(root / "area.geojson", [(geometry, {})])
    with pytest.raises(DataError, match=r"area\.geojson"):
        read_dataset(root, aoi="area.geojson")


def test_aoi_requires_georeferencing(tmp_path):
    aoi = write_features(tmp_path / "area.geojson", [(LEFT_PART, {})])
    with pytest.raises(DataError, match="georeferencing"):
        read_dataset(write_dataset(tmp_path / "set", 1), aoi=str(aoi))


@pytest.mark.parametrize("predicted_name", ["predicted.tif", "predicted.geojson"])
@pytest.mark.parametrize("truth_name", ["truth.tif", "truth.geojson"])
def test_evaluate_scores_only_the_aoi(root, tmp_path, predicted_name, truth_name):
    for stem, right_m in (("predicted", 200), ("truth", 90)):
        features = create_streets([right_m] * 4)
        write_features(tmp_path / f"{stem}.geojson", features)
        write_features(root / "map.geojson", features)
        save_image(tmp_path / f"{stem}.tif", read_dataset(root, aoi="all")[0][1].astype(np.uint8), **UTM)
    aoi = write_features(tmp_path / "area.kml", [(LEFT_PART, {})])
    assert roadseg.evaluate(predicted_name, truth_name, aoi="all")["apls"] < 0.8
    metrics = roadseg.evaluate(predicted_name, truth_name, aoi=aoi)
    assert (metrics.get("f1", 1), metrics["apls"]) == (1, pytest.approx(1, abs=0.03))
