import pytest
from hypothesis import given
from hypothesis import strategies as st

from roadseg.data.pairing.discovery import pair_files
from roadseg.files import FileInfo

VEGAS = "AOI_2_Vegas/{0}/SN3_roads_train_AOI_2_Vegas_{0}_img{{}}.{1}"
LAYOUTS = {
    "epfl": ("training/images/satImage_{:03}.png", "training/groundtruth/satImage_{:03}.png"),
    "massachusetts": ("train/sat/{}_15.tiff", "train/map/{}_15.tif"),
    "massachusetts, flat": ("tiff/train/{}_15.tiff", "tiff/train_labels/{}_15.tif"),
    "deepglobe": ("train/{}_sat.jpg", "train/{}_mask.png"),
    "deepglobe, wrapped": ("satellite images/{}_sat.jpg", "satellite images/{}_mask.png"),
    "spacenet": (VEGAS.format("PS-RGB", "tif"), VEGAS.format("geojson_roads", "geojson")),
    "plain": ("Images/A{}.PNG", "LABELS/a{}.tif"),
    "split inside": ("images/train/img{}.png", "masks/train/mask{}.png"),
    "a directory for each scene": ("tile_{}/image.png", "tile_{}/mask.png"),
    "directory overrides name": ("images/{}_mask.png", "masks/{}_sat.png"),
    "accents, composed or not": ("images/caf\u00e9{}.png", "masks/cafe\u0301{}.png"),
    "a parent named test": ("my test v2/images/{}.png", "my test v2/masks/{}.png"),
}


def pair_names(names, *patterns):
    result = pair_files(sorted(FileInfo(name, name, 1) for name in names), *patterns)
    pairs = {pair.image.name: pair.label.name for pair in result.pairs}
    return pairs, "\n".join(result.errors), "\n".join(result.notes)


@given(st.sampled_from(list(LAYOUTS.values())), st.sets(st.integers(0, 1200), min_size=1, max_size=30), st.booleans())
def test_layout_pairs_and_missing_label_is_reported(layout, numbers, upper_case):
    expected = {
        layout[0].format(n): layout[1].format(n).upper() if upper_case else layout[1].format(n) for n in numbers
    }
    if upper_case and layout[0].split("/")[0] in ("my test v2", "satellite images"):
        return  # the parent directory would become two directories
    assert pair_names([*expected, *expected.values(), "Thumbs.db", "a.png.aux.xml", "info.json"]) == (expected, "", "")
    unlabeled = layout[0].format(5000)
    _, errors, notes = pair_names([*expected, *expected.values(), unlabeled])
    assert "5000" in (notes if layout in (LAYOUTS["spacenet"], LAYOUTS["a directory for each scene"]) else errors)


def test_test_and_unlabeled_directories_are_skipped_with_notes():
    names = ["train/1_sat.jpg", "train/1_mask.png", "valid/2_sat.jpg", "test/3_sat.jpg", "test/3_mask.png"]
    pairs, errors, notes = pair_names([*names, "test_set_images/test_1/test_1.png"])
    assert (pairs, errors) == ({names[0]: names[1]}, "")
    assert "test data: test, test_set_images" in notes
    assert "without labels: valid" in notes


def test_other_spacenet_sensors_are_skipped():
    image, label = (name.format(1) for name in LAYOUTS["spacenet"])
    pairs, errors, notes = pair_names(
        [image, label, VEGAS.format("MS", "tif").format(1), LAYOUTS["spacenet"][1].format(2)]
    )
    assert (pairs, errors) == ({image: label}, "")
    assert "AOI_2_Vegas/MS" in notes


def test_one_vector_file_labels_the_whole_area():
    assert pair_names(["a.tif", "north/b.tif", "osm.gpkg"])[0] == {"a.tif": "osm.gpkg", "north/b.tif": "osm.gpkg"}
    assert pair_names(["a.tif", "streets.gpkg", "rivers.gpkg"])[0] == {"a.tif": "streets.gpkg"}
    assert "any of" in pair_names(["a.tif", "north.gpkg", "south.gpkg"])[1]


def test_ambiguous_names_are_errors():
    assert "several labels" in pair_names(["images/a.png", "masks/a.png", "masks/a.tif"])[1]
    assert "all match the label" in pair_names(["images/a.png", "images/a.jpg", "masks/a.png"])[1]
    names = ["images/sat_1.png", "images/img_1.png", "masks/sat_1.png", "masks/img_1.png"]
    assert pair_names(names)[:2] == ({names[0]: names[2], names[1]: names[3]}, "")


@pytest.mark.parametrize("patterns", [("x [1]/*_in.png", "y/out-*.png"), ("**/*_in.png", "**/out-*.png")])
def test_patterns_select_files(patterns):
    directory = "y" if patterns[0].startswith("x") else "x [1]"
    expected = {f"x [1]/{n}_in.png": f"{directory}/out-{n}.png" for n in (1, 2)}
    assert pair_names([*expected, *expected.values()], *patterns)[:2] == (expected, "")


def test_directory_names_work_as_patterns():
    assert pair_names(["x/a.jpg", "y/a.png"], "x", "./y/")[0] == {"x/a.jpg": "y/a.png"}


def test_directory_of_only_test_data_is_named_as_such():
    pairs, errors, _ = pair_names(["test_1/test_1.png", "test_2/test_2.png"])
    assert not pairs
    assert "names mark test data" in str(errors)
