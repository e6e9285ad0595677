import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import UTM, read_dataset, save_image
from PIL import Image, ImageOps
from rasterio.transform import from_origin

from roadseg.data.index import ReadOptions
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError
from roadseg.geo.bands import BandSelectionError, select_bands
from roadseg.geo.rasters import open_raster, subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.geo.source import RasterSource

PIXELS, MASK = generate_scene(1, 150, 210)
PIXELS = PIXELS.clip(1, 254)
PIXELS[60:85, :25], PIXELS[100:125, 90:115] = 255, 0  # a white roof at the edge, and a black shadow
INFRARED = np.random.default_rng(0).integers(0, 220, MASK.shape, np.uint8)
NODATA = np.add(*np.indices(MASK.shape)) > 250
RGB = {"photometric": "RGB"}


def read_sample(root, name, array, settings=None, **options):
    save_image(root / "images" / name, array, **options)
    save_image(root / "masks/a.png", MASK)
    return read_dataset(root, **settings or {})[0]


@pytest.mark.parametrize(
    ("name", "array", "options", "settings"),
    [
        ("a.png", PIXELS, {}, {}),
        ("a.png", np.dstack([PIXELS, np.full_like(MASK, 255)]), {}, {}),
        ("a.jpg", PIXELS, {"format": "PNG"}, {}),
        ("a.tif", PIXELS * np.uint16(8) + 40, UTM, {}),
        ("a.tif", PIXELS / np.float32(255), {}, {}),
        ("a.tif", np.dstack([PIXELS, INFRARED]), RGB | {"alpha": "YES"}, {}),
        ("a.tif", np.dstack([INFRARED, PIXELS[..., ::-1], INFRARED]), {}, {"bands": [4, 3, 2]}),
    ],
)
def test_formats_and_data_types_give_the_same_pixels(tmp_path, name, array, options, settings):
    pixels, road, valid = read_sample(tmp_path, name, array, settings, **options)
    np.testing.assert_equal(pixels, PIXELS)
    np.testing.assert_equal(road, MASK > 0)
    assert valid.all()


def test_gray_and_palette_images_become_rgb(tmp_path):
    np.testing.assert_equal(read_sample(tmp_path, "a.png", PIXELS[..., 0])[0], PIXELS[..., [0, 0, 0]])
    indexed = Image.fromarray(PIXELS).quantize(64)
    np.testing.assert_equal(read_sample(tmp_path, "a.png", indexed)[0], np.array(indexed.convert("RGB")))


def fill_nodata_area(value, dtype=np.uint8):
    return np.where(NODATA[..., None], value, PIXELS.astype(dtype))


@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("a.png", fill_nodata_area(255), {}),
        ("a.png", fill_nodata_area(0), {}),
        ("a.png", np.dstack([PIXELS, ~NODATA * np.uint8(255)]), {}),
        ("a.tif", PIXELS, {"mask": ~NODATA}),
        ("a.tif", fill_nodata_area(-9999, np.int16), {"nodata": -9999}),
        ("a.tif", fill_nodata_area(np.nan, np.float32), {}),
        ("a.tif", fill_nodata_area(-9999, np.float32), {}),
        ("a.tif", fill_nodata_area(-32768, np.int16), {}),
        ("a.tif", fill_nodata_area(-200, np.int16), {}),
        ("a.tif", fill_nodata_area(9999, np.uint16), {}),
        ("a.tif", fill_nodata_area(np.finfo(np.float32).min, np.float32), {"nodata": -3.40282e38}),
        ("a.png", fill_nodata_area(np.uint8([255, 0, 255])), {"transparency": (255, 0, 255)}),
    ],
)
def test_nodata_is_detected_and_roofs_and_shadows_stay_valid(tmp_path, name, array, options):
    pixels, road, valid = read_sample(tmp_path, name, array, **options)
    np.testing.assert_equal(valid, ~NODATA)
    np.testing.assert_equal(road, (MASK > 0) & ~NODATA)
    np.testing.assert_equal(pixels[valid], PIXELS[valid])


def test_blank_area_of_a_large_scene_is_the_same_in_every_window(tmp_path):
    blank = np.add(*np.indices((2100, 2300))) < 900
    pixels = np.where(blank, 255, 90).astype(np.uint8)
    pixels[1200:1500, 1200:1500] = 255  # a large roof, inside
    pixels[-120:, 1000:1200] = 255  # and one that the edge cuts
    with RasterReader(open_raster(str(save_image(tmp_path / "a.tif", pixels)))) as scene:
        for window in subdivide_window(scene.window, 777, 555):
            np.testing.assert_equal(scene.read(window)[1], ~blank[window.toslices()])


def test_data_set_shares_one_stretch(tmp_path):
    for name, gain in (("bright", 8), ("dim", 2)):
        save_image(tmp_path / f"images/{name}.tif", PIXELS * np.uint16(gain))
        save_image(tmp_path / f"masks/{name}.png", MASK)
    bright, dim = (pixels.mean() for pixels, _, _ in read_dataset(tmp_path))
    assert dim == pytest.approx(bright / 4, rel=0.05)


@pytest.mark.parametrize(
    ("crs", "transform", "expected_size_m"),
    [
        ("EPSG:32632", UTM["transform"], (0.5, 0.5)),
        ("EPSG:32632", UTM["transform"] @ rasterio.Affine.rotation(30), (0.5, 0.5)),
        ("EPSG:4326", from_origin(10, 60, 1e-5, 1e-5), (0.558, 1.114)),
        ("EPSG:3857", from_origin(0, 8_399_738, 1, 1), (0.501, 0.5)),
        ("EPSG:2263", from_origin(1_000_000, 200_000, 1, 1), (0.3048, 0.3048)),
    ],
)
def test_pixel_size_is_in_true_metres(tmp_path, crs, transform, expected_size_m):
    with RasterReader(open_raster(str(save_image(tmp_path / "a.tif", PIXELS, crs=crs, transform=transform)))) as scene:
        assert scene.grid.pixel_size_m == pytest.approx(expected_size_m, rel=0.003)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.6])
def test_truncated_file_is_reported_outside_the_decoded_sample(tmp_path, suffix, kept_fraction):
    for i in range(6):
        path = save_image(tmp_path / f"images/{i}{suffix}", np.roll(PIXELS, i, 1))
        save_image(tmp_path / f"masks/{i}.png", MASK)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    (error,) = scan_dataset(tmp_path, ReadOptions(), max_pixels=1).errors
    assert str(path) in error


def test_raster_beyond_the_size_limit_is_rejected(tmp_path):
    (path := tmp_path / "a.vrt").write_text(
        '<VRTDataset rasterXSize="200000" rasterYSize="200000"><VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    )
    with pytest.raises(DataError, match="claims 200000x200000"):
        open_raster(str(path))


def test_world_files_are_read_inside_a_zip(tmp_path):
    image = save_image(tmp_path / "set/images/a.png", PIXELS)
    save_image(tmp_path / "set/masks/a.png", MASK)
    image.with_suffix(".pgw").write_text("0.5\n0\n0\n-0.5\n500000\n5200000\n", "utf-8-sig")
    image.with_suffix(".prj").write_text(rasterio.CRS.from_epsg(32632).to_wkt(version="WKT1_ESRI"))
    for root in (tmp_path / "set", Path(shutil.make_archive("set", "zip", tmp_path / "set"))):
        assert scan_dataset(root, ReadOptions()).pixel_size_m == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_every_window(suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(PIXELS[:40, :56])
    stored.save(f"a{suffix}", exif=exif, **{".jpg": {"subsampling": 0}, ".webp": {"lossless": True}}.get(suffix, {}))
    expected = np.array(ImageOps.exif_transpose(Image.open(f"a{suffix}")), int)
    with open_raster(f"a{suffix}") as raster:
        assert raster.shape == expected.shape[:2]
        for window in subdivide_window(rasterio.windows.Window(0, 0, raster.width, raster.height), 33, 27):
            np.testing.assert_allclose(raster.read(1, window=window), expected[window.toslices()][..., 0], atol=2)


def test_exif_orientation_is_ignored_with_georeferencing():
    exif = Image.Exif()
    exif[274] = 6
    save_image(Path("a.jpg"), PIXELS, exif=exif).with_suffix(".jgw").write_text("0.5\n0\n0\n-0.5\n100\n900\n")
    with open_raster("a.jpg") as raster:
        assert raster.shape == MASK.shape


def save_described_bands(descriptions):
    save_image(Path("a.tif"), np.zeros((4, 4, len(descriptions)), np.uint8))
    with rasterio.open("a.tif", "r+") as raster:
        raster.descriptions = descriptions
    return "a.tif"


@pytest.mark.parametrize(
    ("descriptions", "expected_bands"),
    [
        (("blue", "green", "red", "nir"), [3, 2, 1]),
        (("B", "G", "R"), [3, 2, 1]),
        (("Coastal Blue", "B2 (Blue)", "Green", "Red Edge", "Red", "Near infra-red"), [5, 3, 2]),
        (("Band 1", "Band 2", "Band 3"), [1, 2, 3]),
    ],
)
def test_band_descriptions_select_the_bands(descriptions, expected_bands):
    with open_raster(save_described_bands(descriptions)) as raster:
        assert select_bands(raster) == expected_bands


def test_false_color_bands_need_a_selection():
    with open_raster(save_described_bands(("nir", "red", "green"))) as raster, pytest.raises(BandSelectionError):
        select_bands(raster)


@pytest.mark.parametrize(("gains", "error_count"), [((8, 8, 257), 1), ((1, 1, 8, 8), 1), ((2, 4, 8, 16), 0)])
def test_mixed_value_ranges_are_an_error(tmp_path, gains, error_count):
    for index, gain in enumerate(gains):
        save_image(tmp_path / f"images/{index}.tif", np.roll(PIXELS, index, 1) * np.uint16(gain))
        save_image(tmp_path / f"masks/{index}.png", MASK)
    errors = scan_dataset(tmp_path, ReadOptions()).errors
    assert len(errors) == sum("value ranges" in error for error in errors) == error_count


def test_unpickled_source_reads_with_its_bands_and_stretch():
    path = save_image(Path("a.tif"), PIXELS * np.uint16(2))
    with pickle.loads(pickle.dumps(RasterSource(str(path), [3, 2, 1], [[0, 510]] * 3))).open() as scene:
        np.testing.assert_equal(scene.read(scene.window)[0], PIXELS[..., ::-1])


def test_import_and_reading_leave_the_gdal_configuration_unchanged():
    code = """
import rasterio.env
from roadseg.geo.source import RasterSource
cache_bytes = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
with RasterSource("a.png").open() as scene:
    scene.read(scene.window)
assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") == cache_bytes
assert rasterio.env.get_gdal_config("GDAL_DISABLE_READDIR_ON_OPEN") is None
"""
    save_image(Path("a.png"), PIXELS)
    process = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
