"""The LightningDataModule. It owns label thresholding, the split, the working scale and augmentation."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import cv2
import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from roadseg.config import AugmentConfig, parse_section
from roadseg.data.config import DataConfig
from roadseg.data.index import DatasetIndex, Region
from roadseg.errors import DataError
from roadseg.geo.resampling import pad_to_multiple
from roadseg.networks import DEFAULT_STRIDE
from roadseg.overrides import compose_config
from roadseg.parallel import count_available_cpus
from roadseg.prediction.metadata import ModelMetadata
from roadseg.training.data_loading import load_index
from roadseg.training.datasets import BYTES_PER_WORKING_PIXEL, HOST_CACHE_BYTES, CropDataset, EvaluationDataset
from roadseg.training.device_dataset import DeviceCropDataset
from roadseg.training.progress import get_progress
from roadseg.training.regions import (
    RegionReader,
    RegionView,
    convert_scale,
    estimate_scale,
    find_region_with_road,
    get_whole_views,
    subdivide_regions,
)
from roadseg.training.run_data import RunData
from roadseg.training.samplers import CropSpec, EpochSampler, plan_random_crops, shuffle_crops
from roadseg.training.transforms import PAPER_ANGLES_DEG, apply_color_transform

logger = logging.getLogger(__name__)

MAX_WORKER_COUNT = 8
DEVICE_DATASET_TYPES = ("cuda",)  # on a CPU, OpenCV cuts the same crops faster
DEVICE_CACHE_FRACTION = 0.5  # of the GPU's free memory
MAX_CACHE_FILL_FRACTION = 0.9
EPOCH_VAL_FRACTION = 0.27  # of an epoch's training pixels; a larger validation set is scored in full only at the end
MIN_EPOCH_VAL_REGIONS = 4
MIN_EPOCH_VAL_CROPS = 1600  # shorter epochs validate on as many pixels as an epoch of this many crops


class RoadDataModule(L.LightningDataModule):
    """Augmented crops to train on, and whole images to validate and test on.

    A batch has "image" (N, 3, H, W) and "mask" (N, 1, H, W), both float32 in [0, 1], and "valid" (N, 1, H, W). With a
    trained `RoadSegmentationModule`, imagery is read at the scale and with the bands that the module was trained with.

    Args:
        root: The directory or zip file of the data set.
        scale: Working pixels for each image pixel. "auto" takes the trained module's, or else follows `road_px`.
        road_px: The road width in working pixels that "auto" aims for.
        batch_size: Crops in a batch, for each device.
        epoch_samples: Crops in an epoch.
        augment: Any of the `augment.*` settings, such as `{"crop_px": 192}`.
        seed: The seed of the crops.
        num_workers: Processes that cut crops on the CPU. By default a GPU cuts its own crops, and needs none.
        **data: Any other of the `data.*` settings, such as `fold=0`.
    """

    # These exist after `setup` or `create_datasets`.
    index: DatasetIndex
    test_index: DatasetIndex | None
    metadata: ModelMetadata
    reader: RegionReader
    train_dataset: CropDataset
    val_views: list[RegionView]  # all validation regions
    epoch_val_views: list[RegionView]  # those that are scored after every epoch

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        *,
        scale: float | Literal["auto"] = "auto",
        road_px: float = 24,
        batch_size: int = 8,
        epoch_samples: int = 800,
        augment: AugmentConfig | dict[str, Any] | None = None,
        seed: int = 0,
        num_workers: int | None = None,
        **data: Any,
    ) -> None:
        super().__init__()
        if isinstance(augment, AugmentConfig):
            self.augment_config = augment
        else:
            defaults = compose_config([]).augment.model_dump()
            self.augment_config = parse_section(AugmentConfig, "augment", defaults | (augment or {}))
        data = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in (data | {"root": root}).items()
        }
        self.data_config = parse_section(DataConfig, "data", data)
        self.scale = scale
        self.road_px = road_px
        self.batch_size = batch_size
        self.epoch_samples = epoch_samples
        self.seed = seed
        self.num_workers = num_workers
        self._trained_metadata: ModelMetadata | None = None  # of the module that `setup` last ran for
        self._rotated_copies: list[tuple[int, int]] = []  # region index and angle, if augment.rotation is "every"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"trainer": None}  # a trainer cannot be pickled for DDP's processes

    def setup(self, stage: str) -> None:
        """Read and split the data set, unless that has been done for this module.

        Raises:
            DataError: The data set has errors, or its training images contain no road.
        """
        module = self.trainer.lightning_module if self.trainer else None
        trained_metadata = getattr(module, "metadata", None)
        if hasattr(self, "metadata") and trained_metadata in (None, self.metadata, self._trained_metadata):
            return
        self._trained_metadata = trained_metadata
        config = self.data_config
        if trained_metadata and not config.bands:
            config = config.model_copy(update={"bands": trained_metadata.bands})
        index = load_index(config)
        if trained_metadata and trained_metadata.stretch and trained_metadata.dtype == index.records[0].dtype:
            index.stretch = trained_metadata.stretch
        self.create_datasets(
            RunData.from_index(index, config), getattr(module, "stride", DEFAULT_STRIDE), trained_metadata
        )

    def create_datasets(
        self, data: RunData, stride: int, trained_metadata: ModelMetadata | None = None, auto_scale_factor: float = 1
    ) -> None:
        """Set up from a data set that has been read and split.

        Args:
            data: The data set and its split.
            stride: The stride of the network.
            trained_metadata: The metadata of a trained network, whose scale and license notice are then used.
            auto_scale_factor: Raises a scale that is estimated from the roads' width, but not above 1.

        Raises:
            DataError: The training regions contain no road.
        """
        index, split = data.index, data.split
        self.index, self.test_index = index, data.test_index
        regions = subdivide_regions(split.train, index.pixel_size_m)
        road_index = find_region_with_road(index, regions, range(len(regions)))
        if road_index is None:
            raise DataError("the training images contain no road; check the labels with roadseg check")
        scale = self.scale
        if scale == "auto":
            if trained_metadata:
                scale = convert_scale(trained_metadata, index.pixel_size_m)
            else:
                scale = estimate_scale(index, regions, regions[road_index], self.road_px)
                scale = max(scale, min(1.0, round(scale * auto_scale_factor, 3)))
        self.metadata = ModelMetadata(
            scale=scale,
            stride=stride,
            pixel_size_m=index.pixel_size_m,
            dtype=index.records[0].dtype,
            stretch=index.stretch,
            band_count=index.records[0].band_count,
            bands=index.read_options.bands,
            license_notice=trained_metadata.license_notice if trained_metadata else "",
        )
        self.reader = RegionReader(index, self.metadata.scale, self.metadata.pixel_size_m)
        crop_px = stride * math.ceil(self.augment_config.crop_px / stride)
        self.train_dataset = CropDataset(self.reader, regions, road_index, self.augment_config, crop_px)
        self._region_areas_px = np.array([self.reader.count_working_pixels(region) for region in regions])

        self.val_views = [RegionView(region) for region in subdivide_regions(split.val, index.pixel_size_m)]
        if self.augment_config.rotation == "every":
            self._rotated_copies = list(product(range(len(regions)), PAPER_ANGLES_DEG))
        if self.data_config.leaky_split and self._rotated_copies:
            self._hold_out_rotated_copies(regions)
        self.epoch_val_views = self._select_epoch_val_views()

    def plan_epoch(self, epoch: int) -> list[CropSpec]:
        """Return the crops of `epoch`, for all processes."""
        if self._rotated_copies:
            return shuffle_crops(self._rotated_copies, self.seed, epoch)
        crop_area_px = self.train_dataset.crop_px**2
        capacity_crops = int(MAX_CACHE_FILL_FRACTION * HOST_CACHE_BYTES / BYTES_PER_WORKING_PIXEL / crop_area_px)
        crops_per_region = self._region_areas_px / crop_area_px
        return plan_random_crops(crops_per_region, capacity_crops, self.epoch_samples, self.seed, epoch)

    def train_dataloader(self) -> DataLoader:
        """Return the loader of training crops."""
        trainer = self.trainer
        sampler: EpochSampler = EpochSampler(
            lambda: self.plan_epoch(trainer.current_epoch if trainer else 0),
            lambda sample_index: self._is_plain(sample_index, len(sampler)),
            *self._get_rank_and_process_count(),
        )
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        is_cuda = device.type == "cuda"
        if device.type in DEVICE_DATASET_TYPES and self.num_workers is None and not self.augment_config.transforms:
            dataset = DeviceCropDataset(self.train_dataset, device, self._get_device_capacity_px(device))
            return DataLoader(dataset, self.batch_size, sampler=sampler, collate_fn=_return_batch)
        worker_count = self.num_workers or 0  # on a CPU, workers would only take cores from the network
        if is_cuda and self.num_workers is None:
            worker_count = min(MAX_WORKER_COUNT, count_available_cpus() // (2 * self._get_rank_and_process_count()[1]))
        return DataLoader(
            self.train_dataset,
            self.batch_size,
            sampler=sampler,
            num_workers=worker_count,
            pin_memory=is_cuda,
            persistent_workers=worker_count > 0,
            worker_init_fn=_limit_opencv_threads,
        )

    def val_dataloader(self) -> DataLoader:
        """Return the loader of validation images. While fitting, a large validation set is subsampled."""
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return self.create_evaluation_loader(self.reader, self.epoch_val_views if is_fitting else self.val_views)

    def test_dataloader(self) -> DataLoader:
        """Return the loader of the images in `test_root`, or else of the validation images."""
        if not self.test_index:
            logger.warning("there is no test_root, so the test metrics are computed on the validation images")
            return self.create_evaluation_loader(self.reader, self.val_views)
        reader = replace(self.reader, index=self.test_index)
        return self.create_evaluation_loader(reader, get_whole_views(self.test_index))

    def create_evaluation_loader(self, reader: RegionReader, views: Sequence[RegionView]) -> DataLoader:
        """Return a loader of this process's part of `views`."""
        rank, process_count = self._get_rank_and_process_count()
        # Every process needs the same step count. Lightning's own padding would repeat images and score them twice.
        padded_views = [*views, *[None] * (-len(views) % process_count)]
        dataset = EvaluationDataset(reader, padded_views[rank::process_count], self.metadata.stride)
        is_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        # This sampler changes nothing, but it keeps Lightning from dividing the dataset again.
        sampler = DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=False)  # type: ignore[var-annotated]
        return DataLoader(dataset, batch_size=None, sampler=sampler, pin_memory=is_cuda)

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        """Convert pixels and masks to float32 in [0, 1], and apply the color transforms of training crops."""
        batch = dict(batch)
        if "gain" in batch:
            batch["image"] = apply_color_transform(batch["image"], batch.pop("gain"), batch.pop("bias"))
        else:
            batch["image"] = batch["image"].float() * (1 / 255)
        batch["mask"] = batch["mask"].float() / 255
        return batch

    def iterate_unaugmented_samples(self) -> Iterator[tuple[torch.Tensor, np.ndarray, np.ndarray]]:
        """Yield the training regions in shuffled order, as `SupportsFit.fit` takes them."""
        regions, stride = self.train_dataset.regions, self.metadata.stride
        for region_index in np.random.default_rng(self.seed).permutation(len(regions)):
            channels, valid = self.reader.read_channels(regions[region_index])
            channels = pad_to_multiple(channels, stride, stride)
            valid = pad_to_multiple(valid.view(np.uint8), stride, stride) > 0
            image = torch.tensor(channels[None, ..., :3]).permute(0, 3, 1, 2) / 255
            yield image, channels[..., 3] > 127, valid

    def _hold_out_rotated_copies(self, regions: list[Region]) -> None:
        """Make the paper's leaky split."""
        copies = self._rotated_copies
        order = np.random.default_rng(self.data_config.split_seed).permutation(len(copies))
        val_count = max(1, round(len(copies) * self.data_config.leaky_val_fraction))
        val_copies = [copies[position] for position in sorted(order[:val_count])]
        self.val_views = [RegionView(regions[region_index], angle_deg) for region_index, angle_deg in val_copies]
        self._rotated_copies = [copies[position] for position in sorted(order[val_count:])]

    def _select_epoch_val_views(self) -> list[RegionView]:
        regions = [view.region for view in self.val_views]
        order = np.random.default_rng(0).permutation(len(regions))
        road_index = find_region_with_road(self.index, regions, order)
        if road_index is None:  # without road, the best F1 would go to an epoch that predicts none
            return []
        crop_count = len(self._rotated_copies) or max(self.epoch_samples, MIN_EPOCH_VAL_CROPS)
        max_area_px = EPOCH_VAL_FRACTION * crop_count * self.train_dataset.crop_px**2
        cumulative_area_px = np.cumsum([self.reader.count_working_pixels(regions[position]) for position in order])
        view_count = max(MIN_EPOCH_VAL_REGIONS, int(np.searchsorted(cumulative_area_px, max_area_px)))
        return [self.val_views[position] for position in sorted({road_index, *order[:view_count]})]

    def _is_plain(self, sample_index: int, sample_count: int) -> bool:
        """Decide from the crop's position, not from the current step, so that prefetching changes nothing."""
        if not self.trainer:
            return False
        batch_count = min(math.ceil(sample_count / self.batch_size), self.trainer.num_training_batches)
        epochs = self.trainer.current_epoch + (sample_index // self.batch_size) / batch_count
        return get_progress(self.trainer, epochs) > 1 - self.augment_config.plain_end

    def _get_rank_and_process_count(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _get_device_capacity_px(self, device: torch.device) -> int:
        available_px = DEVICE_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0] / BYTES_PER_WORKING_PIXEL
        largest_batch_px = np.sort(self._region_areas_px)[-self.batch_size :].sum()
        return int(min(self._region_areas_px.sum(), max(available_px, largest_batch_px)))


def _return_batch(batch: Any) -> Any:
    return batch


def _limit_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)
