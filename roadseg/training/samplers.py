"""Which crops each epoch trains on. They depend only on the seed and the epoch, so a resumed run repeats them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler


class CropSpec(NamedTuple):
    """The index of a training crop."""

    region_index: int
    angle_deg: int | None  # set for one of the paper's rotated copies
    seed: int  # of every random choice in the crop
    is_plain: bool = False  # use only flips and quarter turns, which keep pixels as sharp as they are in prediction


def plan_random_crops(
    crops_per_region: np.ndarray, cache_capacity_crops: int, sample_count: int, seed: int, epoch: int
) -> list[CropSpec]:
    """Cycle through the regions in shuffled order, continuing where the previous epoch ended.

    If all regions fit in the cache, each epoch visits them all. Otherwise each visit cuts enough crops to cover its
    region, and crops are shuffled only within blocks that fit, so that each visit decodes its region once.

    Args:
        crops_per_region: The area of each region, in crops.
        cache_capacity_crops: The area that the cache holds, in crops.
        sample_count: The number of crops in an epoch.
        seed: The seed of the run.
        epoch: The index of the epoch.
    """
    fits_in_cache = crops_per_region.sum() < cache_capacity_crops
    coverage = sample_count / crops_per_region.sum() if fits_in_cache else 1
    crop_counts = np.maximum(1, np.round(coverage * crops_per_region)).astype(int)
    cycle, offset = divmod(epoch * sample_count, int(crop_counts.sum()))
    region_indices: list[int] = []
    while len(region_indices) < sample_count:
        order = np.random.default_rng([seed, 0, cycle]).permutation(len(crop_counts))
        remaining_count = sample_count - len(region_indices)
        region_indices += np.repeat(order, crop_counts[order])[offset : offset + remaining_count].tolist()
        cycle, offset = cycle + 1, 0
    block_size = None if fits_in_cache else max(1, cache_capacity_crops // 2)
    return shuffle_crops([(index, None) for index in region_indices], seed, epoch, block_size)


def shuffle_crops(
    crops: Sequence[tuple[int, int | None]], seed: int, epoch: int, block_size: int | None = None
) -> list[CropSpec]:
    """Shuffle (region index, angle) pairs within consecutive blocks of `block_size`, and give each a seed."""
    generator = np.random.default_rng([seed, 1, epoch])
    block_indices = np.arange(len(crops)) // (block_size or len(crops))
    order = np.argsort(block_indices + generator.random(len(crops)))
    seeds = generator.integers(2**63, size=len(crops))
    shuffled = zip((crops[index] for index in order.tolist()), seeds.tolist(), strict=True)
    return [CropSpec(region_index, angle_deg, crop_seed) for (region_index, angle_deg), crop_seed in shuffled]


class EpochSampler(DistributedSampler[CropSpec]):
    """This process's part of the current epoch's crops. As a `DistributedSampler`, Lightning does not divide it again.

    Args:
        plan_epoch: Returns the crops of the current epoch, for all processes.
        is_plain: Returns whether the crop at an index of this process's part gets only plain augmentation.
        rank: The index of this process.
        process_count: The number of training processes.
    """

    def __init__(
        self, plan_epoch: Callable[[], list[CropSpec]], is_plain: Callable[[int], bool], rank: int, process_count: int
    ) -> None:
        self._plan_epoch = plan_epoch
        self._is_plain = is_plain
        self._rank = rank
        self._process_count = process_count
        self._length = math.ceil(len(plan_epoch()) / process_count)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[CropSpec]:
        crops = self._plan_epoch()
        for index in range(self._length):
            crop = crops[(self._rank + index * self._process_count) % len(crops)]
            yield crop._replace(is_plain=True) if self._is_plain(index) else crop
