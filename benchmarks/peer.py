"""The peer: segmentation_models.pytorch's U-Net on an ImageNet ResNet-34, in a plain PyTorch loop."""

import time
from dataclasses import dataclass
from pathlib import Path

import onnx
import segmentation_models_pytorch as smp
import timm
import torch

from roadseg.cli.console import keep_freed_memory
from roadseg.prediction.metadata import ModelMetadata
from roadseg.training import RoadDataModule
from roadseg.training.export import export_network
from roadseg.training.losses import BCEDiceLoss

ENCODER_WEIGHTS = "resnet34.a1_in1k"
LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.05
EPOCH_SAMPLES = 40_000  # long, so that the workers rarely restart


@dataclass(frozen=True)
class Recipe:
    device: str
    scale: float
    crop_px: int
    batch_size: int
    num_workers: int
    bfloat16: bool


CPU_RECIPE = Recipe("cpu", scale=0.5, crop_px=160, batch_size=8, num_workers=0, bfloat16=False)
GPU_RECIPE = Recipe("cuda", scale=1.0, crop_px=320, batch_size=16, num_workers=12, bfloat16=True)


class Peer(torch.nn.Module):
    stride = 32

    def __init__(self, encoder_weights: str | None) -> None:
        super().__init__()
        keep_freed_memory()  # roadseg's command has this gain, so the peer gets it too
        self.unet = smp.Unet("resnet34", encoder_weights=None)
        if encoder_weights:
            self.unet.encoder.load_state_dict(timm.create_model(encoder_weights, pretrained=True).state_dict())
        self.register_buffer("mean", torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(timm.data.IMAGENET_DEFAULT_STD)[:, None, None])
        self.to(memory_format=torch.channels_last)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.unet((image - self.mean) / self.std).float()

    def save_model(self, path: Path, scale: float) -> None:
        onnx.save(export_network(self, ModelMetadata(scale, self.stride)), path)


def iterate_batches(root: Path, recipe: Recipe):
    datamodule = RoadDataModule(
        root,
        scale=recipe.scale,
        batch_size=recipe.batch_size,
        epoch_samples=EPOCH_SAMPLES,
        augment={"crop_px": recipe.crop_px},
        num_workers=recipe.num_workers,
        val_fraction=0.0,
    )
    datamodule.setup("fit")
    loader = datamodule.train_dataloader()
    loader.pin_memory = recipe.device == "cuda"
    while True:
        for batch in loader:
            batch = {key: tensor.to(recipe.device, non_blocking=True) for key, tensor in batch.items()}
            yield datamodule.on_after_batch_transfer(batch, 0)
        datamodule.seed += 1


def train_peer(
    root: Path, seconds: float, recipe: Recipe, encoder_weights: str = ENCODER_WEIGHTS
) -> tuple[Peer, float]:
    """Train for `seconds` after a first, untimed step. Return the network and its megapixels a second."""
    torch.manual_seed(0)
    network, loss_function = Peer(encoder_weights).to(recipe.device), BCEDiceLoss()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0, fused=True)
    start_time = None
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for step, batch in enumerate(iterate_batches(root, recipe)):
            with torch.autocast(recipe.device, torch.bfloat16, enabled=recipe.bfloat16):
                logits = network(batch["image"])
            loss_function(logits, batch["mask"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            start_time = start_time or time.perf_counter()
            progress = (time.perf_counter() - start_time) / seconds
            if progress >= 1:
                return network, step * recipe.batch_size * recipe.crop_px**2 / 1e6 / seconds
            factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
