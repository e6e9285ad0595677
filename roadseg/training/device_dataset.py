"""Cutting whole batches of crops on the training device, from regions that are cached in its memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from roadseg.parallel import count_available_cpus
from roadseg.training.datasets import CropDataset
from roadseg.training.samplers import CropSpec
from roadseg.training.transforms import CropCenters, sample_transform

MAX_DECODER_THREADS = 8


class ResidentRegion(NamedTuple):
    """A region in the device's cache."""

    offset: int  # of its first pixel
    centers: CropCenters


class DeviceCropDataset(Dataset):
    """The crops of a `CropDataset`, cut in batches on `device` without host synchronization.

    A region is uploaded when a crop first needs it. When the cache is full, it is emptied, so a larger set streams.

    Args:
        source: Reads the regions, and defines the crops.
        device: The training device.
        capacity_px: The size of the cache in working pixels. It must hold the regions of any one batch.
    """

    def __init__(self, source: CropDataset, device: torch.device, capacity_px: int) -> None:
        self._source = source
        self._device = device
        self._channels = torch.empty(capacity_px, dtype=torch.int32, device=device)  # four bytes in one gather
        self._valid = torch.empty(capacity_px, dtype=torch.bool, device=device)
        self._regions: dict[int, ResidentRegion] = {}
        self._used_px = 0

    def __getitems__(self, specs: Sequence[CropSpec]) -> dict[str, Tensor]:
        """Return the batch that collating the source's samples would give, with floating-point pixels."""
        source = self._source
        regions = [self._regions[region_index] for region_index in self._upload_regions(specs)]
        transforms = [
            sample_transform(spec, region.centers, source.config, source.crop_px)
            for spec, region in zip(specs, regions, strict=True)
        ]
        values = np.array([(*transform.matrix, *transform.gain, *transform.bias) for transform in transforms], "f4")
        layouts = np.array([(region.offset, region.centers.height, region.centers.width) for region in regions])
        matrices, gain, bias = self._copy_to_device(values).split([6, 3, 3], dim=1)
        channels, valid = self._sample_pixels(matrices, self._copy_to_device(layouts))
        channels = channels.permute(0, 3, 1, 2)
        return {"image": channels[:, :3], "mask": channels[:, 3:], "valid": valid[:, None], "gain": gain, "bias": bias}

    def _upload_regions(self, specs: Sequence[CropSpec]) -> list[int]:
        """Make the region of each of `specs` resident, substituting empty ones, and return their indices."""
        source = self._source
        while True:
            region_indices = [next(source.iterate_candidates(spec)) for spec in specs]
            missing_indices = sorted(set(region_indices) - self._regions.keys())
            if not missing_indices:
                return region_indices
            missing_px = sum(source.reader.count_working_pixels(source.regions[index]) for index in missing_indices)
            if self._used_px + missing_px > len(self._channels):
                self._regions.clear()
                self._used_px = 0
                missing_indices = sorted(set(region_indices))
            with ThreadPoolExecutor(min(MAX_DECODER_THREADS, count_available_cpus())) as pool:
                for region_index, region in zip(
                    missing_indices, pool.map(source.load_region, missing_indices), strict=True
                ):
                    target = slice(self._used_px, self._used_px + region.valid.size)
                    self._channels[target] = self._copy_to_device(region.channels.view(np.int32).ravel())
                    self._valid[target] = self._copy_to_device(region.valid.ravel())
                    self._regions[region_index] = ResidentRegion(target.start, region.centers)
                    self._used_px = target.stop

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            tensor = tensor.pin_memory()  # a copy from pageable memory would wait for the queued steps
        return tensor.to(self._device, non_blocking=True)

    def _sample_pixels(self, matrices: Tensor, layouts: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, H, W, 4) bilinear channels and (N, H, W) nearest-neighbor validity, as `warp_image` samples them.

        Args:
            matrices: (N, 6) affine maps from crop to region.
            layouts: (N, 3) offset, height and width of each crop's region.
        """
        xx, xy, x_offset, yx, yy, y_offset = matrices[:, :, None, None].unbind(1)
        offset, height, width = layouts[:, :, None, None].unbind(1)
        axis = torch.arange(self._source.crop_px, dtype=torch.float32, device=self._device)
        x = _reflect_coordinates((xx * axis + x_offset) + xy * axis[:, None], width.float())
        y = _reflect_coordinates((yx * axis + y_offset) + yy * axis[:, None], height.float())

        left, right = x.long(), x.ceil().long()
        top, bottom = torch.addcmul(offset, y.long(), width), torch.addcmul(offset, y.ceil().long(), width)
        x_weight, y_weight = x.frac(), y.frac()
        dtype = torch.float16  # exact to a quarter of a gray level
        column_weight, row_weight = x_weight.to(dtype)[..., None], y_weight.to(dtype)[..., None]

        def gather_channels(indices: Tensor) -> Tensor:
            return self._channels.take(indices)[..., None].view(torch.uint8).to(dtype)

        upper = gather_channels(top + left).lerp_(gather_channels(top + right), column_weight)
        lower = gather_channels(bottom + left).lerp_(gather_channels(bottom + right), column_weight)
        nearest = top.where(y_weight < 0.5, bottom) + left.where(x_weight < 0.5, right)
        return upper.lerp_(lower, row_weight), self._valid.take(nearest)


def _reflect_coordinates(coordinates: Tensor, size: Tensor) -> Tensor:
    """Fold pixel coordinates into [0, size - 1] by mirroring them about the outer edges of the border pixels."""
    distance_from_far_edge = coordinates.add_(0.5).remainder_(2 * size).sub_(size).abs_()
    return (size - 0.5 - distance_from_far_edge).clamp_(torch.zeros_like(size), size - 1)
