from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import UTM
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.rpc import RPC
from rasterio.windows import Window

from roadseg.data.synthetic import generate_scene
from roadseg.geo.grid import estimate_pixel_size
from roadseg.geo.rasters import open_raster, subdivide_window
from roadseg.geo.writer import RasterWriter, get_georeferencing_profile

PIXELS, MASK = (np.tile(array, (4, 4, 1)[: array.ndim]) for array in generate_scene(0, 300, 330))
VALID = np.add(*np.indices(MASK.shape)) > 700


def write_raster(path, values, valid=None, window_size=(400, 300), georeferencing=UTM, **options):
    """Write the windows from several threads, last window first."""
    with RasterWriter(Path(path), values.shape, **options) as writer, ThreadPoolExecutor(4) as executor:

        def write_window(window):
            writer.write(window, values[window.toslices()], None if valid is None else valid[window.toslices()])

        windows = subdivide_window(Window(0, 0, values.shape[1], values.shape[0]), *window_size)
        list(executor.map(write_window, reversed(windows)))
        writer.finish(georeferencing, {"KEY": "value"})
    return path


@settings(max_examples=15)
@given(st.integers(1, 1200), st.integers(1, 1320), st.integers(150, 700), st.integers(150, 700))
def test_windows_in_any_order_give_the_raster(tmp_path_factory, height, width, window_height, window_width):
    values, valid = PIXELS[:height, :width, 0], VALID[:height, :width]
    path = write_raster(tmp_path_factory.mktemp("cog") / "a.tif", values, valid, (window_width, window_height))
    with rasterio.open(path) as raster:
        np.testing.assert_equal(raster.read(1), values)
        np.testing.assert_equal(raster.dataset_mask() > 0, valid)


@pytest.mark.parametrize("max_classic_bytes", [2**32, 0], ids=["classic", "bigtiff"])
def test_cog_has_georeferencing_tags_and_masked_overviews(monkeypatch, max_classic_bytes):
    monkeypatch.setattr("roadseg.geo.cog.MAX_CLASSIC_TIFF_BYTES", max_classic_bytes)
    with rasterio.open(write_raster("a.tif", MASK, VALID, is_categorical=True)) as raster:
        assert (raster.crs, raster.transform, raster.tags()["KEY"]) == (UTM["crs"], UTM["transform"], "value")
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert raster.overviews(1) == [2, 4]
        offsets = [int(raster.get_tag_item("IFD_OFFSET", "TIFF", 1, level)) for level in (None, 0, 1)]
        offsets += [int(raster.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1, level)) for level in (1, 0, None)]
        assert offsets == sorted(offsets)
    with rasterio.open("a.tif", overview_level=1) as overview:
        np.testing.assert_equal(overview.read(1), MASK[::4, ::4])
        np.testing.assert_equal(overview.dataset_mask() > 0, VALID[::4, ::4])


@pytest.mark.parametrize(("name", "max_mean_error"), [("a.tif", 5), ("a.png", 0)])
@pytest.mark.parametrize("values", [PIXELS, MASK], ids=["rgb", "gray"])
def test_pillow_reads_the_file(name, max_mean_error, values):
    actual = np.array(Image.open(write_raster(name, values, georeferencing={})), int)
    assert np.abs(actual - values).mean() <= max_mean_error


def test_rpcs_are_kept_and_give_the_pixel_size():
    constant, longitude, latitude = np.eye(20)[:3]
    ranges = {
        "height_off": 0,
        "height_scale": 100,
        "lat_off": 0,
        "lat_scale": 0.001,
        "long_off": 9,
        "long_scale": 0.001,
    }
    ranges |= {"line_off": 100, "line_scale": 100, "samp_off": 100, "samp_scale": 100}
    coefficients = {"line_num": -latitude, "line_den": constant, "samp_num": longitude, "samp_den": constant}
    rpcs = RPC(**ranges, **{f"{name}_coeff": values.tolist() for name, values in coefficients.items()})
    with open_raster(write_raster("a.tif", MASK[:200, :200], georeferencing={"rpcs": rpcs})) as raster:
        assert get_georeferencing_profile(raster)["rpcs"].long_off == 9
        assert estimate_pixel_size(raster) == pytest.approx((1.113, 1.106), abs=0.002)
