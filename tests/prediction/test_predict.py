"""`roadseg predict` on single scenes: formats, georeferencing, bands and value ranges."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from helpers import UTM, load_image, save_image, write_model
from PIL import Image
from prediction_scenes import IMAGE, ROAD, list_outputs
from rasterio.control import GroundControlPoint

from roadseg.data.synthetic import generate_scene


def test_directories_are_mirrored_and_outputs_keep_input_size(predict):
    save_image(Path("in/a.b.png"), IMAGE)
    save_image(Path("in/deep/é.TIFF"), IMAGE[:1, 16:17])
    save_image(Path("c.jpg"), IMAGE, quality=95)
    predict("in", "c.jpg", "--overlay", "--probability")
    patterns = ("a.b_{}.png", "c_{}.png", "deep/é_{}.tif")
    kinds = ("mask", "overlay", "probability")
    assert list_outputs() == [pattern.format(kind) for pattern in patterns for kind in kinds]
    np.testing.assert_equal(load_image("out/a.b_mask.png"), ROAD * 255)
    np.testing.assert_equal(load_image("out/c_mask.png"), ROAD * 255)
    np.testing.assert_equal(load_image("out/a.b_probability.png"), IMAGE[..., 0])
    np.testing.assert_equal((load_image("out/a.b_overlay.png") != IMAGE).any(2), ROAD)
    assert load_image("out/deep/é_mask.tif").tolist() == [[255]]


def test_geotiff_gives_cogs_on_its_grid_with_a_mask_band(predict):
    road = np.tile(ROAD, (31, 25))
    valid = np.add(*np.indices(road.shape)) > 500
    transform = UTM["transform"] @ rasterio.Affine.rotation(20)
    image = np.tile(IMAGE, (31, 25, 1)) * valid[..., None]
    save_image(Path("a.tif"), image, nodata=0, crs=UTM["crs"], transform=transform)
    predict("a.tif", "--overlay", "--probability")
    for name in list_outputs():
        with rasterio.open(f"out/{name}") as raster:
            assert (raster.crs, raster.transform, raster.nodata) == (UTM["crs"], transform, None)
            assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert raster.compression
            assert "ROADSEG_ORIGIN" in raster.tags()
            np.testing.assert_equal(raster.dataset_mask() > 0, valid)
    np.testing.assert_equal(load_image("out/a_mask.tif"), (road & valid) * 255)


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n0\n0\n-0.5\n100.25\n899.75\n",
        "0,5\r\n0,0\r\n0,0\r\n-0,5\r\n100,25\r\n899,75",
        "\ufeff0.5\r\n0\r\n0\r\n-0.5 \r\n100.25\r\n899.75\r\n\r\n",
    ],
)
def test_world_file_georeferences_the_mask(predict, text):
    save_image(Path("a.png"), IMAGE).with_suffix(".pgw").write_bytes(text.encode())
    Path("a.prj").write_text(rasterio.CRS.from_epsg(32632).to_wkt(version="WKT1_ESRI") + "\r\n", "utf-8-sig")
    predict("a.png")
    with rasterio.open("out/a_mask.tif") as raster:
        assert raster.transform == rasterio.Affine(0.5, 0, 100, 0, -0.5, 900)
        assert raster.crs.to_epsg() == 32632


def test_malformed_world_file_is_an_error(predict):
    save_image(Path("a.png"), IMAGE).with_suffix(".pgw").write_text("0.5\n0\n0\n")
    predict("a.png", fails="a.pgw")


def save_with_control_points(path, image, corner_shift_m=0):
    height, width = image.shape[:2]
    corners = [(row, column) for row in (0, height) for column in (0, width)]
    points = [GroundControlPoint(row, column, *(UTM["transform"] @ (column, row))) for row, column in corners]
    points[0].x -= corner_shift_m
    return save_image(path, image, gcps=points, crs=UTM["crs"])


def test_control_points_give_the_same_graph_as_a_transform(predict):
    write_model("m.onnx", pixel_size_m=1.0)
    image = np.kron(IMAGE, np.ones((3, 3, 1), np.uint8))
    predict(save_image(Path("a.tif"), image, **UTM), save_with_control_points(Path("b.tif"), image), "--graph")
    expected, actual = (json.loads(Path(f"out/{stem}_roads.geojson").read_text())["features"] for stem in "ab")
    assert expected
    assert actual == expected
    with rasterio.open("out/b_mask.tif") as raster:
        assert (len(raster.gcps[0]), raster.gcps[1]) == (4, UTM["crs"])


def test_non_affine_control_points_give_a_mask_but_no_graph(predict):
    save_with_control_points(Path("a.tif"), IMAGE, corner_shift_m=15)
    predict("a.tif", "--graph", fails="gdalwarp")
    predict("a.tif")
    np.testing.assert_equal(load_image("out/a_mask.tif"), ROAD * 255)


def test_mask_follows_exif_orientation(predict):
    exif = Image.Exif()
    exif[274] = 6
    predict(save_image(Path("a.jpg"), np.rot90(IMAGE), exif=exif, quality=95))
    np.testing.assert_equal(load_image("out/a_mask.png"), ROAD * 255)


@pytest.mark.parametrize("layout", [{}, {"compress": "deflate"}, {"interleave": "band"}])
def test_large_striped_scene_keeps_its_pixels_and_mask(predict, monkeypatch, layout):
    monkeypatch.setattr("roadseg.geo.reader.MAX_SMALL_SCENE_PIXELS", 1000)
    valid = np.tile(np.arange(53 * 30) > 100, (37, 1))
    save_image(Path("a.tif"), np.tile(IMAGE, (1, 30, 1)), mask=valid, **layout, **UTM)
    predict("a.tif")
    np.testing.assert_equal(load_image("out/a_mask.tif"), (np.tile(ROAD, 30) & valid) * 255)
    assert list_outputs() == ["a_mask.tif"]


@pytest.mark.parametrize("layout", [{}, {"tiled": True}, {"interleave": "band"}, {"compress": "lzw"}])
def test_large_truncated_tiff_is_an_error(predict, monkeypatch, layout):
    monkeypatch.setattr("roadseg.geo.reader.MAX_SMALL_SCENE_PIXELS", 1000)
    path = save_image(Path("a.tif"), np.tile(IMAGE, (14, 10, 1)), **layout)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    predict("a.tif", fails="a.tif cannot be read")


@pytest.mark.parametrize(("name", "options"), [("a.tif", UTM), ("a.png", {})])
def test_scene_is_resampled_to_the_model_pixel_size(predict, name, options):
    write_model("m.onnx", reach=4, pixel_size_m=2.0)  # detects only roads over 9 m wide
    image = np.full((200, 300, 3), 5, np.uint8)
    image[:, 60:72] = image[:, 160:200] = 250  # 6 m and 20 m wide
    predict(save_image(Path(name), image, **options), "--pixel-size", "0.5")
    (output_name,) = list_outputs()
    assert np.flatnonzero(load_image(f"out/{output_name}")[100]).tolist() == list(range(160, 200))


@pytest.mark.parametrize(("pixel_size_m", "message"), [(21, "coarser"), (0.001, "too fine")])
def test_pixel_size_far_from_the_model_is_an_error(predict, pixel_size_m, message):
    write_model("m.onnx", pixel_size_m=2.0)
    predict(save_image(Path("a.png"), IMAGE), "--pixel-size", pixel_size_m, fails=message)


def save_two_band_image(gain=8):
    band = IMAGE[..., 0] * np.uint16(gain)
    return save_image(Path("a.tif"), np.dstack([250 * gain - band, band]))


@pytest.mark.parametrize("arguments", [[], ["--bands", "1,2,3"]])
def test_band_error_names_the_option(predict, arguments):
    predict(save_two_band_image(), *arguments, fails="--bands")


def test_requested_bands_are_used(predict):
    predict(save_two_band_image(), "--bands", "2,1,1")
    np.testing.assert_equal(load_image("out/a_mask.tif"), ROAD * 255)


def test_training_bands_and_stretch_are_used(predict):
    write_model("m.onnx", dtype="uint16", stretch=[[0, 4080]] * 3, band_count=2, bands=[2, 2, 2])
    predict(save_two_band_image(), "--probability")
    np.testing.assert_equal(load_image("out/a_probability.tif"), IMAGE[..., 0] // 2)


@pytest.mark.parametrize("gain", [1, 257])
def test_training_stretch_is_not_applied_to_another_value_range(predict, gain):
    write_model("m.onnx", dtype="uint16", stretch=[[0, 2040]] * 3)
    assert "a.tif has values" in predict(save_image(Path("a.tif"), IMAGE * np.uint16(gain)))
    np.testing.assert_equal(load_image("out/a_mask.tif"), ROAD * 255)


def test_scene_without_the_training_bands_needs_a_selection(predict):
    write_model("m.onnx", band_count=4, bands=[4, 1, 2])
    predict(save_image(Path("a.tif"), IMAGE), fails="bands 4,1,2 of 4")
    predict("a.tif", "--bands", "1,2,3")


@pytest.mark.parametrize("threshold", [0.5, 0.2, 0.3, 0.777])
def test_thresholded_probability_equals_the_mask(predict, threshold):
    write_model("m.onnx", reach=2, scale=0.75, decision_threshold=threshold)
    image = cv2.normalize(generate_scene(0, 200, 200)[0], None, 1, 254, cv2.NORM_MINMAX)
    predict(save_image(Path("a.png"), image), "--probability")
    with rasterio.open("out/a_probability.png") as raster:
        assert float(raster.tags()["ROADSEG_THRESHOLD"]) == threshold
        probability = raster.read(1) / 255
    road = load_image("out/a_mask.png") > 0
    assert 0 < road.mean() < 1
    np.testing.assert_equal(probability > threshold, road)
    np.testing.assert_equal(probability >= threshold, road)


def test_road_fraction_is_reported_and_roadless_images_are_named(predict):
    text = predict(save_image(Path("a.png"), IMAGE), save_image(Path("dark.png"), IMAGE // 8))
    assert f"a.png: {ROAD.mean():.1%} road" in text
    assert "warning: no road was found in dark.png;" in text


def test_license_notice_is_printed(predict):
    write_model("m.onnx", license_notice="For research only.")
    assert "For research only." in predict(save_image(Path("a.png"), IMAGE))
