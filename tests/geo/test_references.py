"""An input cannot make roadseg open a connection."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import save_image
from prediction_scenes import IMAGE, write_vrt

from roadseg.errors import DataError
from roadseg.geo.rasters import open_raster


@pytest.fixture
def url():
    """Yield the URL of an image on a loopback server, and then verify that the server received no connection."""
    handler = mock.Mock(side_effect=BaseHTTPRequestHandler)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.tif"
        server.shutdown()
    assert not handler.called


def write_nested_vrt(url):
    write_vrt("inner.vrt", url)
    return write_vrt("a.vrt", "inner.vrt")


def write_renamed_source(url):
    write_vrt("inner.tif", url)
    return write_vrt("a.vrt", "inner.tif")


def write_service_source(url):
    Path("service.xml").write_text(f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>")
    return write_vrt("a.vrt", "service.xml")


def write_warped_vrt(url):
    options = f"<GDALWarpOptions><SourceDataset>{url}</SourceDataset></GDALWarpOptions>"
    Path("a.vrt").write_text(
        f'<VRTDataset rasterXSize="9" rasterYSize="9" subClass="VRTWarpedDataset">{options}</VRTDataset>'
    )
    return Path("a.vrt")


def write_mask_sidecar(url):
    write_vrt("a.tif.msk", url)
    return save_image(Path("a.tif"), IMAGE)


def write_overview_sidecar(url):
    write_vrt("a.tif.ovr", url)
    return save_image(Path("a.tif"), IMAGE)


def write_overview_metadata(url):
    metadata = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{url}</MDI></Metadata>'
    Path("a.png.aux.xml").write_text(f"<PAMDataset>{metadata}</PAMDataset>")
    return save_image(Path("a.png"), IMAGE)


def write_source_with_sidecar(url):
    return write_vrt("a.vrt", str(write_overview_metadata(url)))


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_remote_vrt_source_is_rejected(url, prefix):
    with pytest.raises(DataError, match="remote"):
        open_raster(str(write_vrt("a.vrt", prefix + url).absolute()))


@pytest.mark.parametrize(
    "write_input",
    [
        write_nested_vrt,
        write_renamed_source,
        write_service_source,
        write_warped_vrt,
        write_mask_sidecar,
        write_overview_sidecar,
        write_overview_metadata,
        write_source_with_sidecar,
    ],
)
def test_indirect_remote_reference_is_rejected(url, write_input):
    with pytest.raises(DataError):
        open_raster(str(write_input(url).absolute()))


@pytest.mark.parametrize("source_name", ["a.vrt", "missing.tif"])
def test_vrt_with_a_circular_or_missing_source_is_rejected(source_name):
    with pytest.raises(DataError, match=source_name):
        open_raster(str(write_vrt("a.vrt", source_name).absolute()))


@pytest.mark.parametrize("is_zipped", [False, True])
def test_vrt_of_local_files_is_read(is_zipped):
    save_image(Path("set/tiles/a.tif"), IMAGE)
    shutil.copy("set/tiles/a.tif", "set/tiles/a.tif.ovr")
    write_vrt("set/tiles/inner.vrt", "../tiles/a.tif")
    write_vrt("set/a.vrt", "tiles/inner.vrt")
    root = f"/vsizip/{{{shutil.make_archive('set', 'zip', 'set')}}}" if is_zipped else Path("set").absolute()
    with open_raster(f"{root}/a.vrt") as raster:
        np.testing.assert_equal(raster.read(1), IMAGE[..., 0])
