"""The datasets: augmented crops to train on, and whole images to evaluate on."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from cachetools import LRUCache
from torch.utils.data import Dataset

from roadseg.config import AugmentConfig
from roadseg.data.index import Region
from roadseg.geo.resampling import CELL_PX, pad_to_multiple
from roadseg.training.components import build_component
from roadseg.training.regions import RegionReader, RegionView
from roadseg.training.samplers import CropSpec
from roadseg.training.transforms import CropCenters, rotate_sample, sample_transform, warp_image

HOST_CACHE_BYTES = 500 * 2**20  # of training regions, in each process
EVALUATION_CACHE_BYTES = 200 * 2**20
BYTES_PER_WORKING_PIXEL = 5  # red, green, blue, road fraction and validity
MAX_SUBSTITUTE_COUNT = 50


class LoadedRegion(NamedTuple):
    """A training region at the working scale."""

    channels: np.ndarray  # (H, W, 4) uint8: red, green, blue and road fraction
    valid: np.ndarray  # (H, W) bool
    centers: CropCenters


def _count_bytes(values: tuple[Any, ...]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


class CropDataset(Dataset):
    """Augmented crops, indexed by `CropSpec` and cut on the CPU from regions in an LRU cache.

    A sample has "image" (3, H, W) and "mask" (1, H, W) in [0, 255], "valid" (1, H, W), and the "gain" and "bias" of its
    color transform, which `RoadDataModule.on_after_batch_transfer` applies on the device.

    Args:
        reader: Reads the regions.
        regions: The training regions.
        fallback_index: The index of a region that is known to have valid pixels.
        config: The augmentation settings.
        crop_px: The side of a crop, a multiple of the network's stride.
    """

    def __init__(
        self, reader: RegionReader, regions: Sequence[Region], fallback_index: int, config: AugmentConfig, crop_px: int
    ) -> None:
        self.reader = reader
        self.regions = regions
        self.config = config
        self.crop_px = crop_px
        self.empty_indices: set[int] = set()  # of the regions that were found to have no valid pixel
        self._fallback_index = fallback_index
        self._cache: LRUCache[int, LoadedRegion] = LRUCache(HOST_CACHE_BYTES, _count_bytes)
        self._extra_transform = _build_extra_transform(config.transforms)

    def __getitem__(self, spec: CropSpec) -> dict[str, torch.Tensor]:
        for region_index in self.iterate_candidates(spec):
            region = self._get_cached_region(region_index)
            if region_index not in self.empty_indices:
                break
        transform = sample_transform(spec, region.centers, self.config, self.crop_px)
        size = (self.crop_px, self.crop_px)
        channels = warp_image(region.channels, transform.matrix, size)
        valid = warp_image(region.valid.view(np.uint8), transform.matrix, size, cv2.INTER_NEAREST)
        image, mask = cv2.cvtColor(channels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(channels, 3)
        if self._extra_transform and not spec.is_plain:
            image, mask, valid = self._apply_extra_transform(image, mask, valid, spec.seed)
        return {
            "image": torch.from_numpy(image).permute(2, 0, 1),
            "mask": torch.from_numpy(mask)[None],
            "valid": torch.from_numpy(valid > 0)[None],
            "gain": torch.tensor(transform.gain),
            "bias": torch.tensor(transform.bias),
        }

    def iterate_candidates(self, spec: CropSpec) -> Iterator[int]:
        """Yield the region of `spec` and then random substitutes, skipping those known to have no valid pixel."""
        if spec.region_index not in self.empty_indices:
            yield spec.region_index
        generator = np.random.default_rng(spec.seed)
        for region_index in generator.integers(len(self.regions), size=MAX_SUBSTITUTE_COUNT).tolist():
            if region_index not in self.empty_indices:
                yield region_index
        yield self._fallback_index

    def load_region(self, region_index: int) -> LoadedRegion:
        """Read a region from its files, and record it in `empty_indices` if it has no valid pixel."""
        channels, valid = self.reader.read_channels(self.regions[region_index])
        if not valid.any():
            self.empty_indices.add(region_index)
        return LoadedRegion(channels, valid, CropCenters.from_labels(channels[..., 3], valid, self.crop_px))

    def _get_cached_region(self, region_index: int) -> LoadedRegion:
        if region_index not in self._cache:
            self._cache[region_index] = self.load_region(region_index)
        return self._cache[region_index]

    def _apply_extra_transform(
        self, image: np.ndarray, mask: np.ndarray, valid: np.ndarray, seed: int
    ) -> tuple[np.ndarray, ...]:
        # Without a seed for each crop, albumentations repeats its random choices in every worker and epoch.
        self._extra_transform.set_random_state(np.random.default_rng(seed), random.Random(seed + 1))
        result = self._extra_transform(image=image, mask=cv2.merge([mask, valid]))
        return tuple(map(np.ascontiguousarray, (result["image"], result["mask"][..., 0], result["mask"][..., 1])))


def _build_extra_transform(specs: dict[str, dict[str, Any]]) -> Any:
    """Return the albumentations transforms of `augment.transforms` as one, or None if there are none."""
    if not specs:
        return None
    transforms = [build_component(spec, f"augment.transforms.{name}") for name, spec in specs.items()]
    return build_component({"_target_": "albumentations.Compose", "strict": True}, "augment.transforms", transforms)


class EvaluationDataset(Dataset):
    """Whole regions, each as a batch of one: the image at the working scale, and the labels at their own size.

    Args:
        reader: Reads the regions.
        views: The regions. None stands for a sample without valid pixels, which evens out DDP's processes.
        stride: The image is padded to multiples of this, as in prediction.
    """

    def __init__(self, reader: RegionReader, views: Sequence[RegionView | None], stride: int) -> None:
        self._reader = reader
        self._views = views
        self._stride = stride
        self._cache: dict[Region, tuple[np.ndarray, ...]] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> dict[str, Any]:
        view = self._views[index]
        if view is None:
            image = np.zeros((self._stride, self._stride, 3), np.uint8)
            road = valid = np.zeros(image.shape[:2], bool)
            pixel_ratio = (1.0, 1.0)
        else:
            pixels, road, valid = self._read_region(view.region)
            pixels, road, valid = rotate_sample(pixels, road, valid, view.angle_deg)
            image = pad_to_multiple(self._reader.resample_image(view.region, pixels, valid), self._stride, self._stride)
            resampler = self._reader.create_resampler(view.region)
            pixel_ratio = (resampler.cell_height / CELL_PX, resampler.cell_width / CELL_PX)
        return {
            "image": torch.tensor(image)[None].permute(0, 3, 1, 2),
            "mask": torch.tensor(road * np.uint8(255))[None, None],
            "valid": torch.tensor(valid)[None, None],
            "pixel_ratio": pixel_ratio,
        }

    def _read_region(self, region: Region) -> tuple[np.ndarray, ...]:
        """Cache the first regions that fit. Every epoch reads them in the same order, which defeats an LRU cache."""
        if region in self._cache:
            return self._cache[region]
        arrays = self._reader.index.read(region)
        if self._cached_bytes < EVALUATION_CACHE_BYTES:
            self._cache[region] = arrays
            self._cached_bytes += _count_bytes(arrays)
        return arrays
