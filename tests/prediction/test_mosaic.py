"""`roadseg predict --mosaic`."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import UTM, load_image, read_json, save_image, write_model
from prediction_scenes import IMAGE, generate_noise, list_outputs, load_mask, save_crop
from rasterio.enums import ColorInterp
from rasterio.vrt import WarpedVRT

PIXELS = generate_noise(120, 200)
ROAD = PIXELS[..., 0] > 127
CROSS = np.full((120, 200, 3), 30, np.uint8)
CROSS[25:35] = CROSS[:, 45:55] = 220


def save_quadrants(pixels):
    for top in (0, 60):
        for left in (0, 100):
            save_crop(f"in/{top}_{left}.tif", pixels[top : top + 60, left : left + 100], left, top)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS.astype(np.uint16) * 8], ids=["uint8", "uint16"])
def test_mosaic_gives_the_mask_of_the_whole_scene(predict, pixels):
    write_model("m.onnx", reach=2)
    save_quadrants(pixels)
    predict("in", "--mosaic", "town")
    assert list_outputs() == ["town_mask.tif"]
    predict(save_crop("whole.tif", pixels))
    np.testing.assert_equal(load_mask("out/town_mask.tif"), load_mask("out/whole_mask.tif"))
    with rasterio.open("out/town_mask.tif") as raster:
        assert (raster.crs, raster.transform) == (UTM["crs"], UTM["transform"])


def test_roads_connect_across_images(predict):
    save_quadrants(CROSS)
    predict("in", "--mosaic", "town", "--graph")
    lines = [feature["geometry"]["coordinates"] for feature in read_json("out/town_roads.geojson")["features"]]
    graph = nx.Graph((tuple(line[0]), tuple(line[-1])) for line in lines)
    assert sorted(degree for _, degree in graph.degree) == [1, 1, 1, 1, 4]


@pytest.mark.parametrize("offset_px", [110, 5000])
def test_gap_between_images_is_nodata(predict, offset_px):
    save_crop("in/a.tif", PIXELS[:, :100])
    save_crop("in/b.tif", PIXELS[:, 100:], offset_px)
    predict("in", "--mosaic", "town")
    road, valid = load_mask("out/town_mask.tif")
    np.testing.assert_equal(np.flatnonzero(~valid.all(axis=0)), np.arange(100, offset_px))
    np.testing.assert_equal(road[valid].reshape(ROAD.shape), ROAD)


@pytest.mark.parametrize("kind", ["black", "white", "declared", "mask", "alpha"])
def test_nodata_of_an_image_does_not_hide_its_neighbor(predict, kind):
    save_crop("in/a.tif", PIXELS[:, :100])
    pixels, valid = PIXELS[:, 50:].copy(), np.tile(np.arange(150) >= 50, (120, 1))
    pixels[~valid] = {"black": 0, "white": 255}.get(kind, 200)
    if kind == "alpha":
        pixels = np.dstack([pixels, valid * np.uint8(255)])
    save_crop("in/b.tif", pixels, 50, **{"declared": {"nodata": 200}, "mask": {"mask": valid}}.get(kind, {}))
    predict("in", "--mosaic", "town")
    np.testing.assert_equal(load_mask("out/town_mask.tif"), (ROAD, True))


def test_each_image_is_read_with_its_own_bands_and_georeferencing(predict):
    save_crop("in/a.tif", PIXELS[:, :50])
    with rasterio.open(save_crop("in/b.tif", PIXELS[:, 50:100, ::-1], 50), "r+") as raster:
        raster.descriptions = ("blue", "green", "red")
    with rasterio.open(save_crop("in/c.tif", PIXELS[:, 100:150, 0], 100, photometric="palette"), "r+") as raster:
        raster.write(255 - raster.read())
        raster.write_colormap(1, {index: (255 - index, 9, 9) for index in range(256)})
        assert raster.colorinterp[0] == ColorInterp.palette
    save_image(Path("in/d & é.png"), PIXELS[:, 150:])
    Path("in/d & é.pgw").write_text("0.5\n0\n0\n-0.5\n500075.25\n5199999.75\n")
    Path("in/d & é.prj").write_text(rasterio.CRS.from_string(UTM["crs"]).to_wkt())
    predict("in", "--mosaic", "town")
    np.testing.assert_equal(load_mask("out/town_mask.tif"), (ROAD, True))


@pytest.mark.parametrize("kind", ["another CRS", "finer", "south up"])
def test_image_on_another_grid_is_resampled(predict, kind):
    save_quadrants(CROSS)
    pixels = CROSS[:60, :100]
    if kind == "finer":
        save_crop("in/0_0.tif", pixels.repeat(2, 0).repeat(2, 1), transform=UTM["transform"] @ Affine.scale(0.5))
    elif kind == "south up":
        save_crop("in/0_0.tif", pixels[::-1], transform=UTM["transform"] @ Affine(1, 0, 0, 0, -1, 60))
    else:
        with rasterio.open("in/0_0.tif") as raster, WarpedVRT(raster, crs="EPSG:32633", nodata=0) as warped:
            warped_pixels, profile = warped.read(), {"crs": warped.crs, "transform": warped.transform, "nodata": 0}
        save_image(Path("in/0_0.tif"), warped_pixels.transpose(1, 2, 0), **profile)
    predict("in", "--mosaic", "town")
    with rasterio.open("out/town_mask.tif") as raster, WarpedVRT(raster, width=200, height=120, **UTM) as aligned:
        assert ((aligned.read(1) > 0) != (CROSS[..., 0] > 127)).mean() < 0.005


@pytest.mark.parametrize(
    "write_image",
    [
        lambda path: save_image(path, IMAGE),
        lambda path: save_crop(path, IMAGE.astype(np.uint16)),
        lambda path: path.write_text("corrupt"),
    ],
    ids=["not georeferenced", "another data type", "corrupt"],
)
def test_unsuitable_image_is_named_and_nothing_is_written(predict, write_image):
    save_quadrants(PIXELS)
    write_image(Path("in/unsuitable.tif"))
    predict("in", "--mosaic", "town", fails="unsuitable.tif")
    assert not list_outputs()


def test_distant_images_are_rejected(predict):
    predict(save_crop("a.tif", IMAGE), save_crop("b.tif", IMAGE, 600_000), "--mosaic", "town", fails="600053x37")


@pytest.mark.parametrize("name", ["", "../town", "a/b"])
def test_name_must_be_a_file_name(predict, name):
    predict(save_crop("a.tif", IMAGE), "--mosaic", name, fails="--mosaic")


def test_mosaic_is_current_until_an_image_is_added(predict):
    save_quadrants(PIXELS)
    predict("in", "--mosaic", "town.v2")
    assert "skipped 1" in predict("in", "--mosaic", "town.v2")
    save_crop("in/new.tif", IMAGE, 200)
    predict("in", "--mosaic", "town.v2", fails="town.v2_mask.tif")


@pytest.mark.parametrize(("offset_px", "is_suggested"), [(53, True), (45, True), (0, False), (3, False), (70, False)])
def test_mosaic_is_suggested_for_adjacent_images(predict, offset_px, is_suggested):
    text = predict(save_crop("a.tif", IMAGE), save_crop("b.tif", IMAGE, offset_px))
    assert ("--mosaic" in text) == is_suggested
    np.testing.assert_equal(load_image("out/b_mask.tif"), load_image("out/a_mask.tif"))
