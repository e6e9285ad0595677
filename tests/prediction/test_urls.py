"""`roadseg predict` on URLs, against a loopback server."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from helpers import write_model
from prediction_scenes import generate_noise, list_outputs, load_mask, save_crop, write_area
from raster_server import serve_directory

from roadseg.geo import remote

PIXELS = generate_noise(300, 400)
VALID = np.tile(np.arange(400) >= 30, (300, 1))
EXPECTED = ((PIXELS[..., 0] > 127) & VALID, VALID)


@pytest.fixture(autouse=True)
def configure_requests(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.001,) * 4)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_NO_SIGN_REQUEST", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)


def save_cog(name, pixels, left=0, **options):
    path = Path("served", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    source_path = save_crop("source.tif", pixels, left, **options)
    rasterio.shutil.copy(source_path, path, driver="COG", blocksize=128, compress="none", resampling="average")
    return path


def test_url_gives_the_mask_of_the_file_and_requests_nothing_else(predict):
    save_cog("my town.tif", PIXELS, mask=VALID)
    query = "?signature=" + "x" * 400
    with serve_directory("served") as server:
        text = predict(server.get_url("my town.tif" + query))
        assert "skipped 1" in predict(server.get_url("my%20town.tif" + query))
    np.testing.assert_equal(load_mask("out/my town_mask.tif"), EXPECTED)
    assert {request["path"] for request in server.list_requests()} == {"/my%20town.tif" + query}
    assert "signature" not in text


@pytest.mark.parametrize("failure", [503, "truncate"])
@pytest.mark.parametrize("period", [pytest.param(period, marks=pytest.mark.slow) for period in range(9, 20)] + [8])
def test_recurring_failure_does_not_change_the_mask(predict, failure, period):
    save_cog("a.tif", PIXELS, mask=VALID)
    with serve_directory("served", dict.fromkeys(range(period % 8, 1000, period), failure)) as server:
        predict(server.get_url("a.tif"))
    np.testing.assert_equal(load_mask("out/a_mask.tif"), EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(30))
def test_truncated_header_does_not_lose_the_mask_band(predict, index):
    save_crop("served/a.tif", PIXELS, mask=VALID, tiled=True)  # the mask's directory follows the pixels
    with serve_directory("served", {index: "truncate"}) as server:
        predict(server.get_url("a.tif"))
    np.testing.assert_equal(load_mask("out/a_mask.tif"), EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("index", [1, 17])
def test_stalled_request_is_repeated(predict, monkeypatch, index):
    monkeypatch.setattr(remote, "TIMEOUT_S", 1)
    save_cog("a.tif", PIXELS, mask=VALID)
    with serve_directory("served", {index: "stall"}) as server:
        predict(server.get_url("a.tif"))
    np.testing.assert_equal(load_mask("out/a_mask.tif"), EXPECTED)
    assert len(server.list_requests()) > index


@pytest.mark.parametrize(("failure", "max_request_count"), [(404, 3), (403, 3), (503, 60), ("truncate", 60)])
def test_lasting_failure_is_an_error_without_the_credentials(predict, failure, max_request_count):
    save_cog("a.tif", PIXELS)
    with serve_directory("served", dict.fromkeys(range(1000), failure)) as server:
        text = predict(f"http://user:secret@{server.address}/a.tif?token=secret", fails=server.get_url("a.tif"))
    assert "secret" not in text
    assert len(server.list_requests()) <= max_request_count
    assert not list_outputs()


@pytest.mark.parametrize("arguments", [[], ["--mosaic", "a"]])
def test_overview_is_read_if_the_model_needs_no_more(predict, arguments):
    write_model("m.onnx", scale=0.25)
    path = save_cog("a.tif", generate_noise(256, 256).repeat(4, 0).repeat(4, 1))
    predict(path, "-o", "local")
    with serve_directory("served") as server:
        predict(server.get_url("a.tif"), *arguments)
    np.testing.assert_equal(load_mask("out/a_mask.tif"), load_mask("local/a_mask.tif"))
    assert server.count_sent_bytes() < 0.2 * path.stat().st_size


def test_area_of_one_percent_fetches_under_five_percent(predict):
    pixels = generate_noise(4000, 4000)[..., 0]
    path = save_cog("a.tif", pixels)
    with serve_directory("served") as server:
        predict(server.get_url("a.tif"), "--aoi", write_area("area.geojson", shapely.box(1800, 1800, 2200, 2200)))
    np.testing.assert_equal(load_mask("out/a_mask.tif")[0][1800:2200, 1800:2200], pixels[1800:2200, 1800:2200] > 127)
    assert server.count_sent_bytes() < 0.05 * path.stat().st_size


def test_mosaic_joins_a_url_and_a_file(predict):
    save_cog("a.tif", PIXELS[:, :200], mask=VALID[:, :200])
    with serve_directory("served") as server:
        predict(server.get_url("a.tif?a=1&b=2"), save_crop("b.tif", PIXELS[:, 200:], 200), "--mosaic", "town")
    np.testing.assert_equal(load_mask("out/town_mask.tif"), EXPECTED)
    assert {request["path"] for request in server.list_requests()} == {"/a.tif?a=1&b=2"}


@pytest.mark.parametrize("has_key", [False, True])
def test_s3_request_is_signed_only_with_a_key(predict, monkeypatch, has_key):
    save_cog("bucket/a.tif", PIXELS, mask=VALID)
    with serve_directory("served") as server:
        variables = {"AWS_S3_ENDPOINT": server.address, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
        variables["CPL_AWS_EC2_API_ROOT_URL"] = server.get_url("metadata")
        variables["CPL_AWS_AUTODETECT_EC2"] = "NO"  # as on an EC2 instance
        if has_key:
            variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        predict("s3://bucket/a.tif")
    np.testing.assert_equal(load_mask("out/a_mask.tif"), EXPECTED)
    requests = {(request["path"], bool(request["authorization"])) for request in server.list_requests()}
    assert requests == {("/bucket/a.tif", has_key)}


def test_remote_file_cannot_refer_to_another(predict):
    path = save_crop("served/a.tif", PIXELS)
    with serve_directory("served") as server:
        with rasterio.open(path, "r+") as raster:
            raster.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"/vsicurl/{server.get_url('other.tif')}")
        predict(server.get_url("a.tif"), fails="overview")
    assert {request["path"] for request in server.list_requests()} == {"/a.tif"}


def test_unsupported_scheme_is_an_error(predict):
    predict("unknown://127.0.0.1/a.tif", fails="expected http, https or s3")
