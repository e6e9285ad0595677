"""Pairing of generated file names, whose correct pairs are known."""

from hypothesis import given, settings
from hypothesis import strategies as st

from roadseg.data.pairing.discovery import pair_files
from roadseg.files import FileInfo

LAYOUTS = [
    ("{split}images/{id}.png", "{split}masks/{id}.png"),
    ("{split}images/{id}.jpg", "{split}labels/{id}_mask.png"),
    ("images/{split}img_{id}.png", "gt/{split}gt_{id}.png"),
    ("{split}{id}_sat.jpg", "{split}{id}_mask.png"),
    ("{split}{id}.jpg", "{split}mask-{id}.png"),
]
# Small ranges, so that identifiers are often prefixes of each other, or differ only in a sign.
NUMBERS = st.integers(0, 12) | st.integers(98, 101)
IDENTIFIERS = [
    NUMBERS.map(str),
    st.builds("{}_{}".format, NUMBERS | st.integers(-2, -1), NUMBERS),
    st.builds("tile_{}_{}".format, st.integers(-2, 2), st.integers(-1, 1)),
    st.builds("{}{}".format, st.sampled_from(["bern", "bern-west", "zürich", "東京"]), st.integers(1, 3)),
]


@st.composite
def generate_pairs(draw):
    """Return the name of each image's label."""
    image_template, label_template = draw(st.sampled_from(LAYOUTS))
    splits = st.sampled_from(draw(st.sampled_from([[""], ["train/", "val/"], ["north/", "south/"]])))
    samples = draw(st.sets(st.tuples(splits, draw(st.sampled_from(IDENTIFIERS))), min_size=1, max_size=12))
    digit_count = draw(st.sampled_from([1, 3]))  # of the numbers in the images' names alone
    return {
        image_template.format(split=split, id=identifier.zfill(digit_count) if identifier.isdigit() else identifier): (
            label_template.format(split=split, id=identifier)
        )
        for split, identifier in sorted(samples)
    }


def pair_names(names):
    pairing = pair_files(sorted(FileInfo(name, name, 1) for name in names))
    return pairing, {pair.image.name: [file.name for file in pair.raster_labels] for pair in pairing.pairs}


@settings(max_examples=80)
@given(generate_pairs())
def test_every_image_is_paired_with_its_own_label(expected):
    pairing, actual = pair_names([*expected, *expected.values()])

    assert (pairing.errors, pairing.notes) == ([], [])
    assert actual == {image: [label] for image, label in expected.items()}
    assert all(pair.in_val_directory == ("val/" in pair.image.name) for pair in pairing.pairs)


@settings(max_examples=80)
@given(generate_pairs(), st.data())
def test_missing_files_are_reported_and_cause_no_wrong_pair(expected, data):
    all_names = [*expected, *expected.values()]
    names = set(all_names) - data.draw(st.sets(st.sampled_from(all_names), min_size=1, max_size=3))
    complete = {image: [label] for image, label in expected.items() if {image, label} <= names}

    pairing, actual = pair_names(names)

    if complete:  # without any pair, the names are no evidence of the layout
        assert actual == complete
    if len(names) > 2 * len(actual):
        assert pairing.errors or pairing.notes


def test_padded_and_unpadded_numbers_stay_distinct_where_both_have_a_label():
    expected = {f"{number}_sat.jpg": [f"{number}_mask.png"] for number in ("1", "01")} | {"02_sat.jpg": ["2_mask.png"]}

    pairing, actual = pair_names([*expected, *(label for (label,) in expected.values()), "001_sat.jpg"])

    assert actual == expected
    assert [error.split()[0] for error in pairing.errors] == ["001_sat.jpg"]


def test_image_is_not_paired_with_the_label_of_the_opposite_coordinate():
    pairing, actual = pair_names(["images/0_0.png", "masks/0_0.png", "images/0_-1.png", "masks/0_1.png"])

    assert actual == {"images/0_0.png": ["masks/0_0.png"]}
    assert len(pairing.errors) == 1
