import numpy as np
import pytest
from affine import Affine
from helpers import UTM, load_image, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasterio.windows import Window, intersect

from roadseg.data.index import ReadOptions, SampleRecord
from roadseg.data.pairing.discovery import Pair
from roadseg.data.splits import split_dataset
from roadseg.data.validation import scan_dataset
from roadseg.errors import DataError
from roadseg.files import FileInfo
from roadseg.geo.grid import RasterGrid


def create_record(index, content=None, offset=None, size=(200, 200), in_val_directory=False):
    file = FileInfo(f"{index:04}.tif", "", 1)
    grid = offset and RasterGrid(
        file.name, CRS.from_string(UTM["crs"]), UTM["transform"] @ Affine.translation(*offset), *size
    )
    return SampleRecord(
        Pair(file, file, in_val_directory),
        Window(0, 0, *size),
        3,
        "uint8",
        grid,
        None,
        "",
        str(index if content is None else content),
    )


def get_names(regions):
    return [region.name for region in regions]


@given(st.lists(st.integers(0, 30), min_size=5, max_size=60).filter(lambda c: len(set(c)) >= 5), st.integers(0, 99))
def test_folds_are_disjoint_cover_the_data_and_keep_duplicates_together(contents, seed):
    records = [create_record(i, content) for i, content in enumerate(contents)]
    folds = [split_dataset(records, None, fold, seed) for fold in range(5)]
    assert sorted(name for fold in folds for name in get_names(fold.val)) == [record.name for record in records]
    for fold in folds:
        assert fold.val
        assert len(fold.train) + len(fold.val) == len(records)
        assert not {a.record.content for a in fold.train} & {a.record.content for a in fold.val}


@given(st.integers(2, 200), st.floats(0.01, 0.99))
def test_the_fraction_is_kept_and_neither_side_is_empty(count, fraction):
    split = split_dataset([create_record(i) for i in range(count)], fraction, None, 0)
    assert abs(len(split.val) - np.clip(count * fraction, 1, count - 1)) <= 0.5001


def test_default_validation_set_is_capped():
    records = [create_record(i, size=(1000, 1000)) for i in range(2000)]
    assert [len(split_dataset(records, fraction, None, 0).val) for fraction in (None, 0.2)] == [256, 400]


@given(st.integers(1, 7), st.integers(1, 7), st.sampled_from([100, 180, 200, 300]), st.sampled_from([None, 0, 2, 4]))
def test_no_ground_is_on_both_sides(rows, columns, step, fold):
    offsets = [(x * step, y * step) for y in range(rows) for x in range(columns)]
    records = [create_record(i, offset=offset) for i, offset in enumerate(offsets)]
    split = split_dataset(records, None, fold if len(offsets) >= 5 else None, 0)

    def get_scene_window(region):
        x, y = offsets[records.index(region.record)]
        return Window(region.window.col_off + x, region.window.row_off + y, region.window.width, region.window.height)

    assert split.train
    assert split.val
    assert not any(intersect(get_scene_window(a), get_scene_window(b)) for a in split.train for b in split.val)
    if step >= 200:  # neighbors that only touch are all used
        assert sum(region.pixel_count for region in split.train + split.val) == len(offsets) * 200**2


@pytest.mark.parametrize("size", [(5000, 1300), (333, 901)])
def test_a_single_scene_is_split_into_bands(size):
    covered = np.zeros(size[::-1], int)
    for fold in range(5):
        split = split_dataset([create_record(0, size=size)], None, fold, 0)
        (val,) = split.val
        covered[val.window.toslices()] += 1
        assert not any(intersect(region.window, val.window) for region in split.train)
        assert sum(part.pixel_count for region in [val, *split.train] for part in region.subdivide()) == covered.size
        assert 0.14 < val.pixel_count / covered.size < 0.26
    assert (covered == 1).all()


def test_validation_directory_is_the_default_validation_set():
    records = [create_record(i, in_val_directory=i >= 7) for i in range(10)] + [create_record(10, content=9)]
    split = split_dataset(records, None, None, 0)
    assert get_names(split.val) == ["0007.tif", "0008.tif", "0009.tif"]
    assert "0010.tif" not in get_names(split.train)
    assert (
        get_names(split_dataset(records, 0.2, None, 0).val)
        == get_names(split_dataset(records, None, 0, 0).val)
        != get_names(split.val)
    )


def test_duplicates_are_detected_across_formats(tmp_path):
    write_dataset(tmp_path, 2)
    pixels = load_image(tmp_path / "images/0.png")
    save_image(tmp_path / "images/copy.tif", pixels)
    pixels[-1, -1] += 1
    save_image(tmp_path / "images/edited.png", pixels)
    for name in ("copy", "edited"):
        save_image(tmp_path / f"masks/{name}.png", load_image(tmp_path / "masks/0.png"))
    assert scan_dataset(tmp_path, ReadOptions()).summary["duplicates"] == "1 (images/0.png = images/copy.tif)"


def test_nodata_tiles_are_in_no_fold(tmp_path):
    write_dataset(tmp_path, 5)
    for i in range(5, 15):
        save_image(tmp_path / f"images/{i}.png", np.zeros((96, 128, 3), np.uint8))
        save_image(tmp_path / f"masks/{i}.png", np.zeros((96, 128), np.uint8))
    index = scan_dataset(tmp_path, ReadOptions())
    folds = sorted(region.name for fold in range(5) for region in split_dataset(index.records, None, fold, 0).val)
    assert folds == [f"images/{i}.png" for i in range(5)]
    assert "skipped 10 images" in index.notes[0]


@pytest.mark.parametrize(
    ("image_count", "val_directory_size", "val_fraction", "fold", "expected"),
    [
        (10, 0, 0, None, "no validation"),
        (10, 3, None, None, "the set's own validation folder"),
        (10, 0, None, None, "20% held out, by image, seed 7"),
        (10, 0, 1 / 3, None, "33.3% held out, by image, seed 7"),
        (10, 0, None, 2, "5 folds, by image, seed 7"),
        (1, 0, None, None, "20% held out, by area"),
        (1, 0, None, 2, "5 folds, by area"),
    ],
)
def test_method_strings_match_the_stored_mlflow_tags(image_count, val_directory_size, val_fraction, fold, expected):
    records = [create_record(i, in_val_directory=i < val_directory_size) for i in range(image_count)]
    assert split_dataset(records, val_fraction, fold, 7).method == expected


def test_unrelated_images_split_as_in_version_1():
    split = split_dataset([create_record(i) for i in range(20)], None, None, 0)
    assert get_names(split.val) == ["0002.tif", "0004.tif", "0006.tif", "0019.tif"]


def test_training_only_images_and_their_duplicates_never_validate():
    records = [create_record(i, content=i % 10) for i in range(20)]
    split = split_dataset(records, 0.5, None, 0, training_only=records[:7])
    assert {region.record.content for region in split.val} == {"7", "8", "9"}
    assert len(split.train) == 14


@pytest.mark.parametrize("image_count", [1, 10])
def test_nothing_to_validate_on_is_an_error(image_count):
    records = [create_record(i) for i in range(image_count)]
    with pytest.raises(DataError, match=r"data\.val_fraction=0"):
        split_dataset(records, None, None, 0, training_only=records)


@pytest.mark.parametrize("fold", [0, 2, 4])
@pytest.mark.parametrize("offsets", [[None], [(100 * x, 100 * y) for x in range(9) for y in range(4)]])
def test_held_out_band_of_the_starting_model_validates_again(offsets, fold):
    size = (2000, 700) if len(offsets) == 1 else (200, 200)
    records = [create_record(i, offset=offset, size=size) for i, offset in enumerate(offsets)]
    first = split_dataset(records, None, fold, 0)
    second = split_dataset(records, None, None, 0, training_only=first.train)
    assert second.val
    if len(offsets) == 1:
        assert second.val == first.val
    assert not set(second.val) & set(first.train)
