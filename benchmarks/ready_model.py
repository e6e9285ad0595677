"""Rebuild the ready model: python benchmarks/ready_model.py SETS -o OUT --minutes 10 [--init MODEL]

SETS has one directory for each name in SET_RECIPES, with images/ and masks/. The steps are: resample the sets into
OUT/data, train OUT/trained.onnx, and write OUT/ready.onnx and OUT/ready_float.onnx, which ship in roadseg/.
A step whose output exists is skipped.
"""

import argparse
import math
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import cv2
import lightning as L
import numpy as np
import onnx
import torch
from ready_files import METADATA, NETWORK_SPEC, write_ready_files
from torch import Tensor
from torch.nn import functional as F

from roadseg.cli.console import configure_training_process
from roadseg.data.fingerprints import serialize_fingerprints
from roadseg.data.index import Region
from roadseg.data.splits import Split
from roadseg.geo.resampling import Resampler
from roadseg.parallel import thread_map
from roadseg.prediction.model import READY_FLOAT_MODEL, read_model_file
from roadseg.training import RoadDataModule, RoadSegmentationModule
from roadseg.training.callbacks import RunRecorder
from roadseg.training.cuda_graph import CudaGraphs
from roadseg.training.data_loading import load_index
from roadseg.training.devices import select_device_type, select_precision
from roadseg.training.export import export_network, load_exported_weights
from roadseg.training.progress import TimeBudget
from roadseg.training.run_data import RunData
from roadseg.training.samplers import CropSpec, shuffle_crops
from roadseg.training.split_batch import SplitBatches


class SetRecipe(NamedTuple):
    pixel_size_m: float
    weight: float  # the fraction of the crops


# DeepGlobe and CIL label every road surface. The other sets omit minor roads, so they get less weight than their size.
SET_RECIPES = {
    "deepglobe": SetRecipe(0.5, 0.62),
    "us_urban": SetRecipe(0.48, 0.16),
    "us_rural": SetRecipe(0.44, 0.06),
    "cil": SetRecipe(0.5, 0.11),
    "massachusetts": SetRecipe(1.0, 0.03),
    "tianjin": SetRecipe(0.46, 0.02),
}
DEVICE_SETTINGS = {
    "cpu": {"batch_size": 8, "crop_px": 192, "epoch_samples": 4000, "lr": 0.002},
    "cuda": {"batch_size": 32, "crop_px": 320, "epoch_samples": 96_000, "lr": 0.004},
}
WEIGHT_DECAY = 0.03
CROPS_PER_VISIT = 4  # so that a set that exceeds the cache is decoded less often
SHUFFLE_BLOCK_SIZE = 512
JPEG_QUALITY = 88


def resample_pair(image_path: Path, pixel_size_m: float, output_directory: Path) -> None:
    """Write one pair at the model's working scale, as prediction resamples it."""
    set_directory = image_path.parent.parent
    image = cv2.imread(str(image_path))
    mask = cv2.imread(str(set_directory / "masks" / f"{image_path.stem}.png"), cv2.IMREAD_GRAYSCALE)
    resampler = Resampler.from_scale(METADATA.scale, (pixel_size_m, pixel_size_m), METADATA.pixel_size_m)
    image, mask = resampler.resample_to_working(image), resampler.resample_to_working(mask)
    stem = f"{set_directory.name}-{image_path.stem}"
    cv2.imwrite(str(output_directory / "images" / f"{stem}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    cv2.imwrite(
        str(output_directory / "masks" / f"{stem}.png"), (mask > 127) * np.uint8(255), [cv2.IMWRITE_PNG_BILEVEL, 1]
    )


def resample_sets(sets_directory: Path, output_directory: Path) -> None:
    for kind in ("images", "masks"):
        (output_directory / kind).mkdir(parents=True)
    pairs = [
        (path, recipe.pixel_size_m)
        for name, recipe in SET_RECIPES.items()
        for path in sorted((sets_directory / name / "images").glob("*"))
    ]
    list(thread_map(lambda pair: resample_pair(*pair, output_directory), pairs))


def degrade_images(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Imitate other sensors: blur, sharpening, gray, gamma, exposure, haze and noise. A few crops become one color."""
    uniform = torch.rand(14, len(images), 1, 1, 1, device=images.device)
    signed = 2 * uniform - 1
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    blur = torch.where(uniform[0] < 0.15, 0.3 + 0.7 * uniform[1], -0.9 * uniform[1] * (uniform[0] > 0.6))
    images = images.lerp(blurred, blur)  # a negative weight sharpens
    saturation = (uniform[2] > 0.08) * torch.exp(0.5 * signed[3])
    gray = images.mean(1, keepdim=True)
    images = (
        torch.addcmul(gray * (1 - saturation), images, saturation).clamp_(1e-3, 1).pow_(torch.exp(0.35 * signed[4]))
    )
    exposure = torch.where(uniform[5] < 0.07, 0.25 + 0.4 * uniform[6], torch.exp(0.15 * signed[6]))
    exposure = torch.where(uniform[5] > 0.93, 1.3 + 0.9 * uniform[6], exposure)
    haze = (uniform[7] < 0.08) * (0.25 + 0.45 * uniform[8])
    is_flat = uniform[9] < 0.01
    gain = exposure * (1 - haze) * ~is_flat
    flat_color = uniform[10] + 0.3 * signed[11] * torch.randn(len(images), 3, 1, 1, device=images.device)
    offset = torch.where(is_flat, flat_color, haze * (0.75 + 0.15 * signed[10]))
    noise_level = ((uniform[12] < 0.25) | is_flat) * 0.025 * uniform[13]
    images = images.mul_(gain).add_(offset).addcmul_(torch.randn_like(gray), noise_level).clamp_(0, 1)
    return images, masks * ~is_flat


class CorpusDataModule(RoadDataModule):
    """Samples the sets by their weights, and degrades the crops."""

    def plan_epoch(self, epoch: int) -> list[CropSpec]:
        set_names = [Path(region.record.name).name.partition("-")[0] for region in self.train_dataset.regions]
        region_counts = Counter(set_names)
        weights = np.array([SET_RECIPES[name].weight / region_counts[name] for name in set_names])
        visit_count = math.ceil(self.epoch_samples / CROPS_PER_VISIT)
        indices = np.random.default_rng([self.seed, epoch]).choice(len(weights), visit_count, p=weights / weights.sum())
        crops = [(index, None) for index in np.repeat(indices, CROPS_PER_VISIT).tolist()]
        return shuffle_crops(crops, self.seed, epoch, SHUFFLE_BLOCK_SIZE)

    def on_after_batch_transfer(self, batch: dict, dataloader_idx: int) -> dict:
        batch = super().on_after_batch_transfer(batch, dataloader_idx)
        batch["image"], batch["mask"] = degrade_images(batch["image"], batch["mask"])
        return batch


def train_network(data_directory: Path, initial_model: str, deadline: float) -> torch.nn.Module:
    device_type = select_device_type()
    settings = DEVICE_SETTINGS[device_type]
    module = RoadSegmentationModule(NETWORK_SPEC, optimizer={"lr": settings["lr"], "weight_decay": WEIGHT_DECAY})
    if initial_model != "none":
        load_exported_weights(module.network, onnx.load_from_string(read_model_file(initial_model)), initial_model)
    augment = {"crop_px": settings["crop_px"], "zoom": 0.3, "colour": 0.25, "plain_end": 0.1}
    sizes = {key: settings[key] for key in ("batch_size", "epoch_samples")}
    datamodule = CorpusDataModule(data_directory, scale=1.0, augment=augment, **sizes)
    index = load_index(datamodule.data_config)
    split = Split([Region(record, record.window) for record in index.records], [], "no validation")
    datamodule.create_datasets(RunData(index, split, b"", None), module.stride)
    trainer = L.Trainer(
        accelerator=device_type,
        devices=1,
        precision=select_precision(device_type),
        benchmark=True,
        max_epochs=-1,
        limit_val_batches=0,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=data_directory.parent,
        callbacks=[TimeBudget(deadline), SplitBatches(), CudaGraphs(), RunRecorder([], time.time())],
    )
    trainer.fit(module, datamodule)
    print(f"{trainer.global_step} steps of {settings}", flush=True)
    return module.network


def main() -> None:
    start_time = time.time()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10, help="the wall time until training ends")
    parser.add_argument("--init", default=str(READY_FLOAT_MODEL), help="the model to continue from, or none")
    args = parser.parse_args()
    configure_training_process()
    data_directory, trained_path = args.out / "data", args.out / "trained.onnx"
    if not data_directory.exists():
        resample_sets(args.sets, data_directory)
    if not trained_path.exists():
        network = train_network(data_directory, args.init, start_time + 60 * args.minutes)
        onnx.save(export_network(network, METADATA), trained_path)
    network = RoadSegmentationModule(NETWORK_SPEC).network
    load_exported_weights(network, onnx.load(trained_path), str(trained_path))
    index = load_index(RoadDataModule(data_directory).data_config)
    write_ready_files(network, serialize_fingerprints(index, index.records), data_directory / "images", args.out)


if __name__ == "__main__":
    main()
