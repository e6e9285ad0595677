from pathlib import Path

import cv2
import numpy as np
import pytest
from affine import Affine
from helpers import UTM, save_image, write_dataset

from roadseg.data.config import DataConfig
from roadseg.data.fingerprints import find_known_regions, merge_fingerprints, serialize_fingerprints
from roadseg.data.index import ReadOptions, Region
from roadseg.data.leaks.detection import build_layout
from roadseg.data.leaks.hamming import find_similar_codes
from roadseg.data.splits import split_dataset
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError, ModelError

SIDE_PX = 192


def rotate_image(image, degrees):
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((95.5, 95.5), degrees, 1), (SIDE_PX, SIDE_PX))


AUGMENTATIONS = {
    "reencoded": np.asarray,
    "flipped": np.fliplr,
    "quarter turn": np.rot90,
    "rotated": lambda image: rotate_image(np.flipud(image), 37),
    "resized": lambda image: cv2.resize(image, (150, 110), interpolation=cv2.INTER_AREA),
    "cropped": lambda image: cv2.resize(image[10:170, 25:185], (SIDE_PX, SIDE_PX)),
}


def save_pair(root, name, image, mask, **options):
    save_image(Path(root, "images", name), np.ascontiguousarray(image), **options)
    save_image(Path(root, "masks", name).with_suffix(".png"), (mask > 127) * np.uint8(255))


def save_copy(root, seed, augmentation):
    image, mask = generate_scene(seed, SIDE_PX, SIDE_PX)
    augment = AUGMENTATIONS[augmentation]
    save_pair(root, f"{seed}_copy.jpg", augment(cv2.convertScaleAbs(image, alpha=1.2, beta=-10)), augment(mask))


def scan(root):
    index = scan_dataset(Path(root), ReadOptions())
    index.raise_for_errors(Path(root))
    return index


def get_groups(root):
    index = scan(root)
    graph = build_layout(index).build_overlap_graph([Region(record, record.window) for record in index.records])
    groups = [sorted(Path(index.records[member].name).stem for member in group) for group in graph.find_groups()]
    return sorted(group for group in groups if len(group) > 1)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmented_copies_are_grouped_with_their_source(augmentation):
    write_dataset(Path("data"), 4, shape=(SIDE_PX, SIDE_PX))
    for seed in range(3):
        save_copy("data", seed, augmentation)
    assert get_groups("data") == [[f"{seed}", f"{seed}_copy"] for seed in range(3)]


def test_unrelated_images_split_as_without_the_leak_check():
    write_dataset(Path("data"), 30)
    for seed in range(30, 35):
        save_pair("data", f"{seed}.png", generate_scene(seed, 96, 128)[0], np.zeros((96, 128)))
    index = scan("data")
    assert DataConfig().create_split(index) == split_dataset(index.records, None, None, 0)


def test_one_location_on_two_dates_is_grouped_by_its_label():
    write_dataset(Path("data"), 4, shape=(SIDE_PX, SIDE_PX))
    save_pair("data", "later.png", generate_scene(99, SIDE_PX, SIDE_PX)[0], generate_scene(1, SIDE_PX, SIDE_PX)[1])
    assert get_groups("data") == [["1", "later"]]


def test_a_shared_blank_margin_relates_nothing():
    rows, columns = np.indices((SIDE_PX, SIDE_PX))
    for seed in range(4):
        image, mask = generate_scene(seed, SIDE_PX, SIDE_PX)
        image[rows < 0.42 * SIDE_PX - 0.03 * columns] = 255
        save_pair("data", f"{seed}.png", image, mask)
    assert get_groups("data") == []


def test_a_shared_watermark_and_straight_road_relate_nothing():
    watermark = np.random.default_rng(0).integers(0, 255, (20, 50, 3))
    mask = np.zeros((128, 128), np.uint8)
    mask[60:70] = 255
    for seed in range(5):
        image, _ = generate_scene(seed, 128, 128)
        image[-20:, :50] = watermark
        save_pair("data", f"{seed}.png", image, mask)
    assert get_groups("data") == []


@pytest.mark.parametrize(("suffix", "stride_px"), [("png", 64), ("png", 121), ("jpg", 100), ("png", 128)])
def test_chips_without_georeferencing_share_no_pixels_across_the_split(suffix, stride_px):
    image, mask = generate_scene(1, 512, 640)
    windows = {}
    for row in range(0, 4 * stride_px, stride_px):
        for column in range(0, 5 * stride_px, stride_px):
            name = f"{len(windows) * 7 % 20}.{suffix}"
            window = windows[f"images/{name}"] = np.s_[row : row + 128, column : column + 128]
            save_pair("data", name, image[window], mask[window])
    split = DataConfig().create_split(scan("data"))
    is_trained = np.zeros(mask.shape, bool)
    for region in split.train:
        is_trained[windows[region.name]] = True
    assert not any(is_trained[windows[region.name]].any() for region in split.val)
    assert (len(split.train), len(split.val)) == (16 if stride_px == 128 else 12, 4)


def test_world_files_without_a_crs_relate_images():
    write_dataset(Path("data"), 4)
    for seed, left in enumerate([0, 100, 228, 1000]):
        Path(f"data/images/{seed}.pgw").write_text(f"1\n0\n0\n-1\n{5000 + left}\n7000\n")
    assert get_groups("data") == [["0", "1"]]


@pytest.mark.slow
def test_check_reports_the_groups(cli):
    write_dataset(Path("data"), 4, shape=(SIDE_PX, SIDE_PX))
    save_copy("data", 1, "flipped")
    assert "images/1.png, images/1_copy.jpg" in cli("check", "data")


def test_similar_codes_are_found_among_many():
    codes = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    codes[-100:] = codes[:100] ^ np.uint64(0x8000100020004)
    pairs = find_similar_codes(codes, np.arange(len(codes)), max_distance=6)
    assert pairs.tolist() == [[index, 2900 + index] for index in range(100)]


@pytest.mark.parametrize("has_keypoints", [True, False])
def test_fingerprints_recognize_copies_and_nothing_else(has_keypoints, monkeypatch):
    if not has_keypoints:
        monkeypatch.setattr("roadseg.data.fingerprints.MAX_KEYPOINT_ENTRY_COUNT", 0)
    old_index = scan(write_dataset(Path("old"), 6, shape=(SIDE_PX, SIDE_PX)))
    write_dataset(Path("new"), 4, shape=(SIDE_PX, SIDE_PX), first=6)
    augmentations = [name for name in AUGMENTATIONS if has_keypoints or name != "cropped"]
    for seed, augmentation in enumerate(augmentations):
        save_copy("new", seed, augmentation)
    parts = [serialize_fingerprints(old_index, records) for records in (old_index.records[:4], old_index.records[2:])]
    stored = merge_fingerprints(*parts)
    assert stored == serialize_fingerprints(old_index, old_index.records)
    known = {region.record.name for region in find_known_regions(scan("new"), stored)}
    assert known == {f"images/{seed}_copy.jpg" for seed in range(len(augmentations))}


def test_fingerprints_recognize_overlapping_footprints():
    for root, seed, column in [("old", 0, 0), ("new", 1, 100), ("new", 2, -128)]:
        transform = UTM["transform"] @ Affine.translation(column, 0)
        save_pair(root, f"{seed}.tif", *generate_scene(seed, 128, 128), crs=UTM["crs"], transform=transform)
    old_index = scan("old")
    (region,) = find_known_regions(scan("new"), serialize_fingerprints(old_index, old_index.records))
    assert region.record.name == "images/1.tif"
    assert region.window.flatten() == pytest.approx((0, 0, 28, 128), abs=4)


@pytest.mark.parametrize("georeferencing", [UTM, {}])
def test_held_out_band_of_a_scene_validates_again_after_fine_tuning(georeferencing):
    save_pair("data", "scene.tif", *generate_scene(0, 300, 640), **georeferencing)
    index = scan("data")
    split = DataConfig(fold=2).create_split(index)
    known = find_known_regions(index, serialize_fingerprints(index, split.train))
    assert DataConfig().create_split(index, known).val == split.val
    with pytest.raises(DataError):
        DataConfig().create_split(index, find_known_regions(index, serialize_fingerprints(index, index.records)))


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-30], lambda data: data[:200] + bytes(50) + data[250:]]
)
def test_corrupt_fingerprints_are_a_model_error(corrupt):
    index = scan(write_dataset(Path("data"), 2))
    with pytest.raises(ModelError):
        find_known_regions(index, corrupt(serialize_fingerprints(index, index.records)))


@pytest.mark.parametrize("augmentation", ["resized", "cropped"])
def test_stored_fingerprints_still_identify_their_images(augmentation):
    """Models contain this format, so never regenerate the file. It describes the scenes with seeds 0 and 1."""
    stored = Path(__file__).with_name("fingerprints_v1.npz").read_bytes()
    for seed in range(3):
        save_copy("data", seed, augmentation)
    known = {region.record.name for region in find_known_regions(scan("data"), stored)}
    assert known == {"images/0_copy.jpg", "images/1_copy.jpg"}
