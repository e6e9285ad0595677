"""Splits of images with generated sizes, positions and duplicates, checked against their true footprints."""

from itertools import combinations

import pytest
import shapely
from affine import Affine
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasterio.windows import Window, intersect

from roadseg.data import FOLD_COUNT
from roadseg.data.index import SampleRecord
from roadseg.data.leaks.layout import INSET_PX
from roadseg.data.pairs import Pair
from roadseg.data.splits import split_dataset
from roadseg.errors import DataError
from roadseg.files import FileInfo
from roadseg.geo.grid import RasterGrid

ORIGINS = [
    (CRS.from_epsg(32632), Affine(0.5, 0, 500_000, 0, -0.5, 5_200_000)),
    (CRS.from_epsg(4326), Affine(5e-6, 0, -115.2, 0, -5e-6, 36.1)),
    (CRS.from_epsg(32760), Affine(0.5, 0, 819_660, 0, -0.5, 8_140_200)),  # the antimeridian is near column 250
]
SIDES_PX = st.sampled_from([48, 100, 200, 333, 640])
OFFSETS_PX = st.integers(0, 12).map(lambda index: 50 * index)
FRACTIONS = st.none() | st.floats(0.05, 0.6)


def create_footprints(windows, crs, transform):
    """Return the window of each record in one scene. Records with equal windows are duplicates."""
    footprints = {}
    for index, window in enumerate(windows):
        column, row, width, height = window.flatten()
        file = FileInfo(f"{index:02}.tif", "", 1)
        grid = RasterGrid(file.name, crs, transform @ Affine.translation(column, row), width, height)
        record = SampleRecord(Pair(file, file), Window(0, 0, width, height), 3, "uint8", grid, None, "", str(window))
        footprints[record] = window
    return footprints


@st.composite
def generate_footprints(draw):
    windows = draw(st.lists(st.builds(Window, OFFSETS_PX, OFFSETS_PX, SIDES_PX, SIDES_PX), min_size=1, max_size=12))
    return create_footprints(windows, *draw(st.sampled_from(ORIGINS)))


def compute_outline(footprints, regions):
    """Return the union of `regions` in the pixels of the scene."""
    boxes = []
    for region in regions:
        column, row, width, height = region.window.flatten()
        left, top = footprints[region.record].col_off + column, footprints[region.record].row_off + row
        boxes.append(shapely.box(left, top, left + width, top + height))
    return shapely.union_all(boxes)


def measure_overlap(first, second):
    """Return the area in which two outlines overlap by more than the tolerance for adjacent tiles."""
    return first.intersection(second).buffer(-INSET_PX - 0.1).area


def split_or_reject(*arguments, **options):
    try:
        return split_dataset(*arguments, **options)
    except DataError:
        assume(False)


@given(generate_footprints(), FRACTIONS, st.integers(0, 9))
@example(create_footprints([Window(50, 0, 100, 100), Window(100, 0, 640, 100)], *ORIGINS[2]), None, 0)
def test_split_is_leak_free_and_omits_only_what_it_reports(footprints, val_fraction, seed):
    split = split_or_reject(list(footprints), val_fraction, None, seed)

    train, val = compute_outline(footprints, split.train), compute_outline(footprints, split.val)
    assert train.area and val.area
    assert measure_overlap(train, val) == 0
    for region in (record.labeled_region for record in footprints):
        outline = compute_outline(footprints, [region])
        if not (train | val).covers(outline):
            assert split.dropped_count
            assert outline.intersects(val)


@settings(max_examples=12)
@given(generate_footprints(), st.integers(0, 9))
def test_folds_are_disjoint_leak_free_and_cover_the_imagery(footprints, seed):
    folds = [split_or_reject(list(footprints), None, fold, seed) for fold in range(FOLD_COUNT)]

    imagery = compute_outline(footprints, [record.labeled_region for record in footprints])
    assert compute_outline(footprints, [region for fold in folds for region in fold.val]).equals(imagery)
    for fold in folds:
        assert measure_overlap(compute_outline(footprints, fold.train), compute_outline(footprints, fold.val)) == 0
    for first, second in combinations([region for fold in folds for region in fold.val], 2):
        assert first.record is not second.record or not intersect(first.window, second.window)


@settings(max_examples=15)
@given(generate_footprints(), FRACTIONS, FRACTIONS, st.integers(0, 9))
def test_fine_tuning_never_validates_on_earlier_training_imagery(footprints, first_fraction, second_fraction, seed):
    first = split_or_reject(list(footprints), first_fraction, None, 0)

    second = split_dataset(list(footprints), second_fraction, None, seed, training_only=first.train)

    val = compute_outline(footprints, second.val)
    assert val.area
    assert measure_overlap(compute_outline(footprints, first.train + second.train), val) == 0


@pytest.mark.parametrize("fold", [None, 0])
def test_small_chip_does_not_prevent_the_split_of_a_scene(fold):
    footprints = create_footprints([Window(0, 0, 640, 333), Window(300, 100, 48, 48)], *ORIGINS[0])

    split = split_dataset(list(footprints), None, fold, 0)

    assert compute_outline(footprints, split.val).bounds == (0, 0, 128, 333)
    assert compute_outline(footprints, split.train).bounds == (128, 0, 640, 333)


@pytest.mark.parametrize(("chip_count", "fold"), [(1, None), (3, 0)])
def test_too_few_overlapping_chips_are_an_error(chip_count, fold):
    footprints = create_footprints([Window(20 * index, 0, 48, 48) for index in range(chip_count)], *ORIGINS[0])

    with pytest.raises(DataError, match="too few labeled pixels"):
        split_dataset(list(footprints), None, fold, 0)
