"""`version_1/` holds small data sets and the digests that release 0.1.0 computed for them. Never regenerate it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import UTM, save_image

from roadseg.data import identity
from roadseg.data.identity import compute_comparison_digest, compute_content_digest, compute_version_1_digest
from roadseg.data.index import ReadOptions
from roadseg.data.validation import scan_dataset
from roadseg.files import get_file_info

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")
VERSION_1_CASES = json.loads((VERSION_1_DIRECTORY / "digests.json").read_text())


@pytest.mark.parametrize("case", VERSION_1_CASES, ids=lambda case: f"{case['label']} {case['options']}")
def test_digests_equal_those_of_version_1(case):
    image = "image.tif" if case["label"].endswith(".geojson") else "image.png"
    index = scan_dataset(VERSION_1_DIRECTORY, ReadOptions(images=image, labels=case["label"], **case["options"]))
    (record,) = index.records
    if record.pixel_size_m:
        record.pixel_size_m = (0.5, 0.5)  # as when the digests were recorded: the last digits depend on PROJ's build
    assert index.errors == []
    assert compute_version_1_digest(index) == case["version_1"]
    assert compute_comparison_digest(index) == case["comparison"]


def test_sampled_checksum_equals_that_of_version_1(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(251)) * 8000)
    assert get_file_info(tmp_path / "file").compute_sampled_checksum(2**20) == 3589594144


@pytest.fixture
def large_pixels():
    return np.random.default_rng(0).integers(1, 255, (1024, 1024, 3), np.uint8)


def write_large_pair(root, pixels, stem="a"):
    mask = np.zeros(pixels.shape[:2], np.uint8)
    mask[100:120] = 255
    save_image(root / f"masks/{stem}.png", mask)
    return save_image(root / f"images/{stem}.tif", pixels, **UTM)


def edit_unsampled_pixels(pixels):
    edited = pixels.copy()
    edited[500:525, 500] = 0
    return edited


@pytest.mark.parametrize("max_checksum_bytes", [identity.MAX_CHECKSUM_BYTES, 2**21])
def test_content_digest_detects_edit_between_samples(tmp_path, monkeypatch, large_pixels, max_checksum_bytes):
    monkeypatch.setattr(identity, "MAX_CHECKSUM_BYTES", max_checksum_bytes)
    os.utime(write_large_pair(tmp_path, large_pixels), (0, 0))
    original = scan_dataset(tmp_path, ReadOptions())
    original_digest = compute_content_digest(original)
    write_large_pair(tmp_path, edit_unsampled_pixels(large_pixels))
    edited = scan_dataset(tmp_path, ReadOptions())
    assert compute_version_1_digest(edited) == compute_version_1_digest(original)
    assert compute_content_digest(edited) != original_digest


@pytest.mark.parametrize("max_checksum_bytes", [identity.MAX_CHECKSUM_BYTES, 2**21])
def test_content_digest_ignores_location_times_and_proj_rounding(
    tmp_path, monkeypatch, large_pixels, max_checksum_bytes
):
    monkeypatch.setattr(identity, "MAX_CHECKSUM_BYTES", max_checksum_bytes)
    write_large_pair(tmp_path / "original", large_pixels)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    os.utime(tmp_path / "copy/images/a.tif", (0, 0))
    original, copy = (scan_dataset(tmp_path / name, ReadOptions()) for name in ("original", "copy"))
    copy.records[0].pixel_size_m = tuple(np.nextafter(copy.records[0].pixel_size_m, 1))
    assert compute_content_digest(copy) == compute_content_digest(original)


def test_images_that_differ_between_samples_are_not_duplicates(tmp_path, large_pixels):
    write_large_pair(tmp_path, large_pixels)
    write_large_pair(tmp_path, edit_unsampled_pixels(large_pixels), "b")
    first, second = scan_dataset(tmp_path, ReadOptions()).records
    assert first.checksum == second.checksum
    assert first.content != second.content
