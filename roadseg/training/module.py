"""The LightningModules through which every network is trained."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from roadseg.config import DEFAULT_LOSS_TARGET, OPTIMIZER_TARGETS, SCHEDULER_SPECS, ComponentSpec
from roadseg.errors import TrainingError
from roadseg.networks import SupportsFit, get_readings, get_stride
from roadseg.prediction.metadata import ModelMetadata
from roadseg.training.checkpoints import read_hyperparameters
from roadseg.training.components import build_component, build_network, disable_downloads, validate_stored_targets
from roadseg.training.losses import mask_invalid_pixels, sum_cross_entropy
from roadseg.training.metrics import OverlapMetrics, WeightedMean
from roadseg.training.optim import build_optimizer, build_scheduler

Batch = dict[str, Any]  # "image" (N, 3, H, W) in [0, 1]; "mask" (N, 1, H, W) in [0, 1]; "valid" (N, 1, H, W) bool

HYPERPARAMETER_NAMES = ("network", "loss", "optimizer", "scheduler", "metadata")
DEFAULT_NETWORK_SPEC = {"_target_": "roadseg.networks.fpn.FPN"}
DEFAULT_OPTIMIZER_SPEC = {"_target_": OPTIMIZER_TARGETS["shampoo"], "lr": 0.01, "weight_decay": 0.05}


class StepOutput(NamedTuple):
    """The losses of one training batch."""

    loss: Tensor  # what is optimized
    cross_entropy_sum: Tensor  # against binary labels, over the valid pixels
    valid_count: Tensor


class RoadSegmentationModule(L.LightningModule):
    """A road segmentation network with its loss, optimizer and scheduler.

    Each component is a plain dictionary of a `_target_` and its arguments, so checkpoints load with
    `weights_only=True`. Each epoch logs `train/loss`, `train/spatial_loss`, the mean `lr`, `val/spatial_loss`,
    `val/accuracy`, `val/f1`, `val/iou` and `val/patch_f1`.

    Args:
        network: The network. The default is `fpn`.
        loss: The loss, which is called with logits and a mask. The default is cross-entropy plus Dice.
        optimizer: The optimizer, with its `lr`. The default is Shampoo.
        scheduler: The learning rate scheduler. The default is linear warm-up and decay.
        metadata: The fields of `ModelMetadata`, which say at what scale the network sees imagery. If it is None,
            fitting takes them from the `RoadDataModule`.

    Raises:
        ConfigError: The network or the loss cannot be built.
    """

    def __init__(
        self,
        network: ComponentSpec | None = None,
        loss: ComponentSpec | None = None,
        optimizer: ComponentSpec | None = None,
        scheduler: ComponentSpec | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(
            {
                "network": dict(network or DEFAULT_NETWORK_SPEC),
                "loss": dict(loss or {"_target_": DEFAULT_LOSS_TARGET}),
                "optimizer": DEFAULT_OPTIMIZER_SPEC | dict(optimizer or {}),
                "scheduler": dict(scheduler or SCHEDULER_SPECS["linear"]),
                "metadata": metadata,
            }
        )
        self.network = build_network(self.hparams["network"])
        self.network.to(memory_format=torch.channels_last)
        self.loss = build_component(self.hparams["loss"], "loss")
        self.mean_lr = WeightedMean()
        self.train_loss = WeightedMean()
        self.train_spatial_loss = WeightedMean()
        self.evaluation_spatial_loss = WeightedMean()
        self.evaluation_metrics = OverlapMetrics()
        # The callbacks `SplitBatches` and `CudaGraphs` set these, to speed up training on their device.
        self.training_forward: Callable[[Tensor], Tensor] | None = None
        self.graphed_step: Callable[[Batch], StepOutput] | None = None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **kwargs: Any) -> Self:  # type: ignore[override]
        """Restore a module from a checkpoint of any format version, without downloading pretrained weights.

        Args:
            checkpoint_path: A `.ckpt` file. One of format version 1 needs the `config.yaml` of its run beside it.
            **kwargs: Arguments of Lightning's method, such as `map_location`, and hyperparameters to replace.

        Raises:
            ModelError: The file is corrupt, or it names a `_target_` that a stored file may not.
        """
        path = Path(checkpoint_path).expanduser().absolute()
        hyperparameters = read_hyperparameters(path)
        # Every argument is passed, or Lightning would take it from legacy keys of the file, unvalidated.
        stored = {name: hyperparameters.get(name) for name in HYPERPARAMETER_NAMES if name not in kwargs}
        validate_stored_targets(stored, path)
        arguments: dict[str, Any] = stored | kwargs | {"weights_only": True}
        arguments["network"] = disable_downloads(arguments["network"] or DEFAULT_NETWORK_SPEC)
        return super().load_from_checkpoint(path, **arguments)

    @property
    def stride(self) -> int:
        """The number that the height and width of an input must be multiples of."""
        return get_stride(self.network)

    @property
    def metadata(self) -> ModelMetadata | None:
        """How imagery must be read and resampled for this network, if that is known yet."""
        fields = self.hparams["metadata"]
        return ModelMetadata(**fields) if fields else None

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB in [0, 1] of shape (N, 3, H, W), at the working scale, to road logits of shape (N, 1, H, W)."""
        height, width = images.shape[2:]
        padding = (0, -width % self.stride, 0, -height % self.stride)
        if not any(padding):
            return cast(Tensor, self.network(images))
        return cast(Tensor, self.network(F.pad(images, padding, "replicate"))[..., :height, :width])

    def setup(self, stage: str) -> None:
        """Record how the data module resamples imagery, so that checkpoints carry it."""
        metadata = getattr(self.trainer.datamodule, "metadata", None)  # type: ignore[attr-defined]
        if stage == "fit" and metadata:
            self.hparams["metadata"] = asdict(metadata)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Build the optimizer and its scheduler."""
        optimizer = build_optimizer(self.network, self.hparams["optimizer"])
        if isinstance(self.loss, nn.Module) and (loss_parameters := list(self.loss.parameters())):
            optimizer.add_param_group({"params": loss_parameters, "weight_decay": 0.0})
        scheduler = build_scheduler(
            optimizer, self.hparams["scheduler"], self.trainer, lambda: self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def compute_losses(self, batch: Batch) -> StepOutput:
        """Run the network on a training batch. Nothing here reads a value on the host."""
        logits = (self.training_forward or self)(batch["image"]).float()
        logits, mask = mask_invalid_pixels(logits, batch["mask"], batch["valid"])
        # Resampling softens the edges of the labels, which helps training but would inflate the logged loss.
        cross_entropy_sum = sum_cross_entropy(logits.detach(), mask.round())
        return StepOutput(self.loss(logits, mask), cross_entropy_sum, batch["valid"].sum())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of `batch`."""
        output = (self.graphed_step or self.compute_losses)(batch)
        self.train_loss.update(output.loss.detach())
        self.train_spatial_loss.update(output.cross_entropy_sum, output.valid_count)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        self.log("train/spatial_loss", self.train_spatial_loss, on_step=False, on_epoch=True)
        lr = max(float(group["lr"]) for group in self.trainer.optimizers[0].param_groups)
        self.mean_lr.update(lr)
        self.log("lr", self.mean_lr, on_step=False, on_epoch=True)
        return output.loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate, unless the graphed step has done so."""
        if not self.graphed_step:
            super().backward(loss, *args, **kwargs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """Run the training step and update the parameters. A graphed step includes the update."""
        if self.graphed_step:
            optimizer_closure()
        else:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """Clear the gradients, unless a graphed step owns them."""
        if not self.graphed_step:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients during validation, unless a graphed step owns them."""
        if not self.graphed_step:
            super().on_validation_model_zero_grad()

    def on_train_epoch_end(self) -> None:
        """Stop if the loss has diverged, and log the network's readings."""
        self._raise_if_diverged(self.trainer.callback_metrics.get("train/loss", 0.0))
        self._log_epoch(get_readings(self.network))

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Score one whole image, and return its predicted road mask."""
        logits, predicted = self.predict_at_label_size(batch)
        masked_logits, mask = mask_invalid_pixels(logits, batch["mask"], batch["valid"])
        self.evaluation_spatial_loss.update(sum_cross_entropy(masked_logits, mask), batch["valid"].sum())
        self.evaluation_metrics.update(predicted, mask > 0.5, batch["valid"])
        return predicted

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Score one whole image, and return its predicted road mask."""
        return self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        """Log the `val/` metrics."""
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        """Log the `test/` metrics."""
        self._log_evaluation("test")

    def predict_at_label_size(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return logits and the road mask at the size of the labels, in float32, as the exported model gives them.

        Args:
            batch: Its "image" has "pixel_ratio" label pixels, down and across, for each of its own. The default is 1.
        """
        with torch.autocast(self.device.type, enabled=False):
            logits = self(batch["image"])
            channels = torch.cat([logits, logits.sigmoid()], 1)
            channels = F.interpolate(
                channels, scale_factor=tuple(batch.get("pixel_ratio", (1.0, 1.0))), mode="bilinear"
            )
        height, width = batch["mask"].shape[2:]
        logits, probability = channels[..., :height, :width].split(1, dim=1)
        return logits, probability > ModelMetadata.decision_threshold

    def _log_evaluation(self, prefix: str) -> None:
        values = {"spatial_loss": float(self.evaluation_spatial_loss.compute()), **self.evaluation_metrics.compute()}
        self.evaluation_spatial_loss.reset()
        self.evaluation_metrics.reset()
        self._raise_if_diverged(values["spatial_loss"])
        self._log_epoch({f"{prefix}/{name}": value for name, value in values.items()})

    def _log_epoch(self, values: dict[str, float]) -> None:
        """Log `values`, which are equal in every process. The key "step" makes the epoch the x-axis in loggers."""
        if self.trainer.state.fn == "fit":
            values = values | {"step": float(self.current_epoch)}
        self.log_dict(values, sync_dist=True, reduce_fx="max")

    def _raise_if_diverged(self, loss: Tensor | float) -> None:
        if not math.isfinite(loss):
            raise TrainingError(f"the loss became NaN or infinite in epoch {self.current_epoch}; lower optimizer.lr")


class DirectFitModule(RoadSegmentationModule):
    """The module for a network with `fit(samples)`. Its training steps only measure the loss of the solution."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return an optimizer that changes nothing. Lightning counts steps, and saves checkpoints, through it."""
        return torch.optim.SGD(self.parameters(), lr=0)

    def on_train_start(self) -> None:
        """Solve the network on the unaugmented training images."""
        samples = self.trainer.datamodule.iterate_unaugmented_samples()  # type: ignore[attr-defined]
        cast(SupportsFit, self.network).fit((image.to(self.device), road, valid) for image, road, valid in samples)
