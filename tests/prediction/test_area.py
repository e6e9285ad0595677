"""`roadseg predict --aoi`."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from helpers import UTM, read_json, save_image, write_model
from prediction_scenes import IMAGE, generate_noise, list_outputs, load_mask, save_crop, write_area
from rasterio.warp import transform

PIXELS = generate_noise(300, 1400)
AREAS = {
    "triangle": shapely.Polygon([(100.2, 20.1), (1300.3, 40.1), (900.1, 250.3)]),
    "with a hole": shapely.box(10, 10, 200, 200) - shapely.box(50, 50, 90, 90),
    "two parts": shapely.box(5, 5, 50, 50) | shapely.box(1300, 200, 1350, 290),
    "beyond the edge": shapely.box(-500, -500, 100, 100),
}


@pytest.mark.parametrize(("name", "scale"), [*((name, 1) for name in AREAS), ("triangle", 0.3)])
def test_mask_is_unchanged_inside_and_nodata_outside(predict, name, scale):
    write_model("m.onnx", reach=2, scale=scale)
    predict(save_crop("a.tif", PIXELS), "-o", "whole")
    predict("a.tif", "--aoi", write_area("area.geojson", AREAS[name]))
    rows, columns = np.indices(PIXELS.shape[:2]) + 0.5
    is_inside = shapely.contains_xy(AREAS[name], columns, rows)
    road, valid = load_mask("out/a_mask.tif")
    assert (valid != is_inside).sum() <= 20  # edges are straight in longitude and latitude
    np.testing.assert_equal(road, load_mask("whole/a_mask.tif")[0] & valid)
    assert list_outputs() == ["a_mask.tif"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_pixels_far_outside_are_not_read(predict, dtype):
    path = save_crop("a.tif", generate_noise(1500, 600).astype(dtype), tiled=True, compress="deflate", zlevel=1)
    os.truncate(path, path.stat().st_size // 2)
    predict(path, "--aoi", write_area("area.geojson", shapely.box(100, 100, 300, 300)), "--overlay")
    road, valid = load_mask("out/a_mask.tif")
    assert valid.sum() == 200 * 200
    assert road[valid].mean() == pytest.approx(0.5, abs=0.02)


def test_blank_area_that_crosses_the_outline_is_nodata(predict):
    pixels = PIXELS.copy()
    pixels[:, :300] = 255
    predict(save_crop("a.tif", pixels), "--aoi", write_area("area.geojson", shapely.box(100, 50, 500, 250)))
    expected = np.zeros(pixels.shape[:2], bool)
    expected[50:250, 300:500] = True
    np.testing.assert_equal(load_mask("out/a_mask.tif")[1], expected)


def test_road_graph_ends_at_the_outline(predict):
    pixels = np.full((200, 5000, 3), 30, np.uint8)
    pixels[95:105] = 220
    area_path = write_area("area.geojson", shapely.box(4300, 50, 4700, 150))
    predict(save_crop("a.tif", pixels), "--aoi", area_path, "--graph")
    (feature,) = read_json("out/a_roads.geojson")["features"]
    coordinates = transform("EPSG:4326", UTM["crs"], *np.transpose(feature["geometry"]["coordinates"]))
    columns, rows = ~UTM["transform"] @ np.array(coordinates)
    np.testing.assert_allclose([columns.min(), columns.max()], [4300, 4700], atol=6)
    np.testing.assert_allclose(rows, 100, atol=1)


@pytest.mark.parametrize(("arguments", "expected"), [([], "a_mask.tif"), (["--mosaic", "town"], "town_mask.tif")])
def test_images_outside_are_skipped(predict, arguments, expected):
    save_crop("in/a.tif", IMAGE)
    path = save_crop("in/b.tif", PIXELS, 53)
    os.truncate(path, path.stat().st_size // 2)
    predict("in", "--aoi", write_area("area.geojson", shapely.box(10, 10, 30, 30)), *arguments)
    assert list_outputs() == [expected]
    assert load_mask(Path("out", expected))[1].sum() == 20 * 20


def test_output_of_another_area_is_not_current(predict):
    predict(save_crop("a.tif", IMAGE), "--aoi", write_area("area.geojson", shapely.box(10, 10, 30, 30)))
    assert "skipped 1" in predict("a.tif", "--aoi", "area.geojson")
    predict("a.tif", "--aoi", write_area("area.geojson", shapely.box(10, 10, 40, 30)), fails="a_mask.tif")
    predict("a.tif", fails="a_mask.tif")


def test_overviews_outside_are_nodata(predict):
    path = Path("a.tif")
    with rasterio.open(path, "w", "GTiff", 9001, 300, 3, dtype="uint8", tiled=True, sparse_ok=True, **UTM) as raster:
        raster.write(generate_noise(300, 600).transpose(2, 0, 1) | 128, window=((0, 300), (0, 600)))
    predict(path, "--aoi", write_area("area.geojson", shapely.box(64, 64, 384, 192)))
    with rasterio.open("out/a_mask.tif", overview_level=4) as overview:  # reduced 32 times
        np.testing.assert_equal(overview.read(1), overview.read_masks(1))
        assert np.count_nonzero(overview.read(1)) == 10 * 4


@pytest.mark.parametrize("problem", ["elsewhere", "missing", "image without georeferencing"])
def test_unusable_area_is_an_error(predict, problem):
    write_area("area.geojson", shapely.box(900, 900, 950, 950))
    save_image(Path("a.tif"), IMAGE, **({} if problem == "image without georeferencing" else UTM))
    name = "missing.geojson" if problem == "missing" else "area.geojson"
    predict("a.tif", "--aoi", name, fails=name)
    assert not list_outputs()
