from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from roadseg.training.samplers import CropSpec, EpochSampler, plan_random_crops


@given(st.integers(1, 40), st.integers(1, 4))
def test_processes_get_equal_parts_that_cover_the_epoch(crop_count, process_count):
    crops = [CropSpec(index, None, 0) for index in range(crop_count)]
    parts = [list(EpochSampler(lambda: crops, lambda _: False, rank, process_count)) for rank in range(process_count)]
    assert len({len(part) for part in parts}) == 1
    assert {crop for part in parts for crop in part} == set(crops)
    assert sum(map(len, parts)) < crop_count + process_count


def test_sampler_marks_plain_crops_by_position():
    crops = [CropSpec(index, None, 0) for index in range(4)]
    sampler = EpochSampler(lambda: crops, lambda index: index >= 3, 0, 1)
    assert [crop.is_plain for crop in sampler] == [False, False, False, True]


def test_epoch_visits_cached_regions_in_proportion_to_their_area():
    specs = plan_random_crops(np.array([10.0, 30.0, 60.0]), 1000, sample_count=50, seed=0, epoch=3)
    assert Counter(spec.region_index for spec in specs) == {0: 5, 1: 15, 2: 30}


def test_uncached_regions_are_covered_once_per_cycle_in_blocks_that_fit():
    epochs = [plan_random_crops(np.full(40, 5.0), 40, sample_count=100, seed=0, epoch=epoch) for epoch in range(2)]
    region_indices = [spec.region_index for specs in epochs for spec in specs]
    assert Counter(region_indices) == dict.fromkeys(range(40), 5)
    assert all(len(set(region_indices[start : start + 20])) == 4 for start in range(0, 200, 20))
