import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import UTM, read_dataset, save_image, write_dataset, write_model
from rasterio.warp import calculate_default_transform, reproject
from vector_files import write_features

import roadseg
from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError

SCENES = [generate_scene(seed, 64, 96) for seed in range(3)]
ROADS = [mask > 0 for _, mask in SCENES]


def read_roads(root, **options):
    return [road for _, road, _ in read_dataset(root, **options)]


def save_tile(path, pixels, index=0, scale=1):
    transform = UTM["transform"] @ Affine.translation(96 * index, 0) @ Affine.scale(scale)
    return save_image(path, pixels, crs=UTM["crs"], transform=transform)


@pytest.mark.parametrize(
    ("image", "label", "decoy"),
    [
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png"),
        ("train/{}.png", "trainannot/{}.png", "testannot/{}.png"),
        ("{0}/City-{0}.tif", "{}/segmentation.png", "{}/centerline.png"),
        ("input/{:03}.png", "output/{}.png", None),
        ("x/scene{}.png", "y/scene{}.png", None),
        ("{}.jpg", "{}.png", None),
        ("tile{}.png", "tile{}_seg.png", None),
        ("leftImg8bit/a{}.png", "gtFine/a{}.png", None),
        ("leftImg8bit/a_{}_leftImg8bit.png", "gtFine/a_{}_gtFine_labelIds.png", None),
        ("images/{}.png", "masks/{}_L.png", None),
    ],
)
def test_layout_is_paired_by_content(tmp_path, image, label, decoy):
    for index, (pixels, mask) in enumerate(SCENES):
        save_image(tmp_path / image.format(index), pixels)
        save_image(tmp_path / label.format(index), mask)
        if decoy:
            save_image(tmp_path / decoy.format(index), mask[::-1])
    np.testing.assert_equal(read_roads(tmp_path), ROADS)


def test_unrelated_names_are_not_paired(tmp_path):
    for (pixels, mask), image, label in zip(SCENES, ("paris", "rome", "oslo"), ("bern", "riga", "kyiv"), strict=True):
        save_image(tmp_path / f"images/{image}.png", pixels)
        save_image(tmp_path / f"masks/{label}.png", mask)
    with pytest.raises(DataError, match="do not match"):
        read_dataset(tmp_path)


def test_voc_image_sets_assign_the_split(tmp_path):
    write_dataset(tmp_path, 3, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in (("train", "0\n"), ("val", "1\r\n"), ("test", "2")):
        (tmp_path / f"ImageSets/Segmentation/{name}.txt").write_text(text)
    assert [record.pair.in_val_directory for record in scan_dataset(tmp_path, ReadOptions()).records] == [False, True]


@pytest.mark.parametrize("label_directory", ["geojson_roads", "geojson_roads_speed"])
def test_spacenet_pairs_rgb_tiles_and_skips_those_without_a_label(tmp_path, label_directory):
    name = "{0}/SN5_roads_train_AOI_7_Moscow_{0}_chip{1}"
    for index, (pixels, _) in enumerate(SCENES):
        for sensor in ("PS-RGB", "PS-MS"):
            save_tile(tmp_path / f"{name.format(sensor, index)}.tif", pixels, index)
        if index:
            line = shapely.LineString([(48 * index, 10), (48 * index + 48, 10)])
            write_features(tmp_path / f"{name.format(label_directory, index)}.geojson", [(line, {})])
    index = scan_dataset(tmp_path, ReadOptions())
    assert index.errors == []
    assert [record.name for record in index.records] == [f"{name.format('PS-RGB', i)}.tif" for i in (1, 2)]
    assert any("PS-RGB_chip0" in note for note in index.notes)


@pytest.mark.parametrize(
    ("label", "decoy"),
    [("masks/a{}-road-{}.png", "masks/a{}-building-0.png"), ("masks/a{}_{}.png", None), ("masks/a{}/{}.png", None)],
)
def test_partial_masks_are_united(tmp_path, label, decoy):
    for index, (pixels, mask) in enumerate(SCENES):
        save_image(tmp_path / f"set/images/a{index}.png", pixels)
        save_image(tmp_path / f"out/a{index}_mask.png", mask)
        for part in (0, 1):
            save_image(tmp_path / "set" / label.format(index, part), mask * (np.arange(96) // 48 == part))
        if decoy:
            save_image(tmp_path / "set" / decoy.format(index), mask[::-1])
    np.testing.assert_equal(read_roads(tmp_path / "set"), ROADS)
    assert roadseg.evaluate("out", "set")["f1"] == 1


@pytest.mark.parametrize("edges_px", [(0, 288), (0, 130, 288)], ids=["mosaic", "other tiles"])
def test_area_raster_is_read_by_location(tmp_path, edges_px):
    mosaic = np.hstack([mask for _, mask in SCENES])
    for index, (pixels, mask) in enumerate(SCENES):
        save_tile(tmp_path / f"set/images/{index}.tif", pixels, index)
        save_tile(tmp_path / f"out/{index}_mask.tif", mask, index)
    for name, left, right in zip(("west", "east"), edges_px, edges_px[1:], strict=False):
        save_tile(tmp_path / f"set/labels/{name}.tif", mosaic[:, left:right], left / 96)
    np.testing.assert_equal(read_roads(tmp_path / "set"), ROADS)
    assert roadseg.evaluate("out", "set")["f1"] == 1


@pytest.mark.parametrize("predicted", ["out", "out/1_mask.tif"])
def test_evaluate_reads_one_raster_for_the_area(tmp_path, predicted):
    for index, (_, mask) in enumerate(SCENES):
        save_tile(tmp_path / f"out/{index}_mask.tif", mask, index)
    assert (
        roadseg.evaluate(predicted, save_tile(tmp_path / "city.tif", np.hstack([mask for _, mask in SCENES])))["f1"]
        == 1
    )


def test_coarser_label_that_covers_half_leaves_the_rest_unlabeled(tmp_path):
    pixels, mask = SCENES[0]
    save_tile(tmp_path / "a.tif", pixels)
    save_tile(tmp_path / "a_mask.tif", mask[::2, :48:2], scale=2)
    ((_, road, valid),) = read_dataset(tmp_path)
    np.testing.assert_equal(valid, np.tile(np.arange(96) < 48, (64, 1)))
    np.testing.assert_equal(road[:, :48], np.kron(mask[::2, :48:2], np.ones((2, 2))) > 0)


def test_label_in_another_crs_is_reprojected(tmp_path):
    pixels, mask = SCENES[0]
    save_tile(tmp_path / "a.tif", pixels)
    bounds = (500_000, 5_199_968, 500_048, 5_200_000)
    transform, width, height = calculate_default_transform(UTM["crs"], "EPSG:4326", 96 * 4, 64 * 4, *bounds)
    warped = np.zeros((height, width), np.uint8)
    reproject(mask, warped, UTM["transform"], src_crs=UTM["crs"], dst_transform=transform, dst_crs="EPSG:4326")
    save_image(tmp_path / "a_mask.tif", warped, crs="EPSG:4326", transform=transform)
    np.testing.assert_equal(read_roads(tmp_path), ROADS[:1])


def test_label_raster_elsewhere_is_refused(tmp_path):
    save_tile(tmp_path / "a.tif", SCENES[0][0])
    save_tile(tmp_path / "a_mask.tif", SCENES[0][1], 5)
    with pytest.raises(DataError, match="overlap"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_predictions_are_labels_only_when_selected(cli, tmp_path, suffix):
    save_image(tmp_path / f"set/a{suffix}", SCENES[0][1] // 4 * 3 + 20, **(UTM if suffix == ".tif" else {}))
    cli("predict", "set", "-o", "set/roads", "--model", write_model("model.onnx"), "--graph", "--overlay")
    assert scan_dataset(tmp_path / "set", ReadOptions()).records == []
    np.testing.assert_equal(
        read_roads(tmp_path / "set", images=f"*{suffix}", labels=f"roads/*_mask{suffix}"), ROADS[:1]
    )


@pytest.mark.parametrize("name", ["labels/0.txt", "Annotations/0.xml", "roads.parquet", "via.json"])
def test_unsupported_label_format_is_named(tmp_path, name):
    save_image(tmp_path / "images/0.png", SCENES[0][0])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(DataError, match=rf"COCO.*\.{name.rpartition('.')[2]} \(1\)"):
        read_dataset(tmp_path)


def test_unsupported_image_format_is_noted(tmp_path):
    write_dataset(tmp_path, 1)
    (tmp_path / "images/1.ecw").touch()
    assert "images/1.ecw" in scan_dataset(tmp_path, ReadOptions()).notes[0]
