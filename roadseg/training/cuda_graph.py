"""Replaying the training step as one CUDA graph. Launching a small network's kernels takes longer than running them."""

import logging
import warnings
from collections.abc import Callable
from typing import cast

import lightning as L
import torch
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from roadseg.training.module import Batch, RoadSegmentationModule, StepOutput
from roadseg.training.shampoo import Shampoo

logger = logging.getLogger(__name__)

WARMUP_STEPS = 3  # eager steps, which allocate the optimizer's state and the libraries' workspaces
CAPTURABLE_OPTIMIZERS = (Shampoo, torch.optim.AdamW, torch.optim.Adam)
HOOKS_INSIDE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")


class GraphedStep:
    """The forward pass, the backward pass and the optimizer's update, captured after a few eager steps.

    Args:
        compute_losses: Maps a batch to its losses.
        optimizer: One of `CAPTURABLE_OPTIMIZERS`.
    """

    def __init__(self, compute_losses: Callable[[Batch], StepOutput], optimizer: Optimizer) -> None:
        self._compute_losses = compute_losses
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._stream = torch.cuda.Stream()
        self._step_count = 0
        self._image_shape: torch.Size | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        # The graph reads and writes these tensors at fixed addresses.
        self._static_batch: Batch = {}
        self._static_output: StepOutput
        self._static_gradients: list[Tensor | None] = []
        self._static_lrs = [self._parameters[0].new_zeros(()) for _ in optimizer.param_groups]

    def __call__(self, batch: Batch) -> StepOutput:
        """Train on `batch`, and return its detached losses, which are valid until the next call."""
        self._step_count += 1
        self._image_shape = self._image_shape or batch["image"].shape
        if self._step_count <= WARMUP_STEPS:
            return self._run_warmup_step(batch)
        if batch["image"].shape != self._image_shape:  # the last batch of an epoch
            return self._run_eager_step(batch)
        self.graph = self.graph or self._capture(batch)
        for key, static_tensor in self._static_batch.items():
            static_tensor.copy_(batch[key])
        for static_lr, group in zip(self._static_lrs, self._optimizer.param_groups, strict=True):
            static_lr.fill_(group["lr"])
        self.graph.replay()
        if isinstance(self._optimizer, Shampoo):
            with torch.autocast("cuda", enabled=False):
                self._optimizer.update_preconditioners()
        return self._static_output

    def _backpropagate(self, batch: Batch) -> StepOutput:
        self._optimizer.zero_grad()
        # A cached cast of a weight would be computed once, outside the graph, and never updated.
        use_autocast, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with torch.autocast("cuda", dtype, use_autocast, cache_enabled=False):
            output = self._compute_losses(batch)
        with torch.autocast("cuda", enabled=False):
            output.loss.backward()
        return output._replace(loss=output.loss.detach())

    def _run_eager_step(self, batch: Batch) -> StepOutput:
        output = self._backpropagate(batch)
        with torch.autocast("cuda", enabled=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            self._optimizer.step()
        for parameter, gradient in zip(self._parameters, self._static_gradients, strict=False):
            parameter.grad = gradient
        return output

    def _run_warmup_step(self, batch: Batch) -> StepOutput:
        """Run an eager step on the stream of the capture, as torch requires."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._run_eager_step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        self._static_batch = {key: tensor.clone() for key, tensor in batch.items()}
        groups = self._optimizer.param_groups
        host_lrs = [group["lr"] for group in groups]
        for group, static_lr in zip(groups, self._static_lrs, strict=True):
            group["lr"] = static_lr
            if not group.get("whiten") or not isinstance(self._optimizer, Shampoo):
                self._make_capturable(group)
        graph = torch.cuda.CUDAGraph()
        # Thread-local error checking lets a data loader's thread pin memory during the capture.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._static_output = self._backpropagate(self._static_batch)
            with torch.autocast("cuda", enabled=False):
                if isinstance(self._optimizer, Shampoo):
                    self._optimizer.update_parameters()
                else:
                    self._optimizer.step()
        for group, host_lr in zip(groups, host_lrs, strict=True):
            group["lr"] = host_lr  # schedulers and checkpoints keep seeing plain numbers
        self._static_gradients = [parameter.grad for parameter in self._parameters]
        return graph

    def _make_capturable(self, group: dict) -> None:
        """Move Adam's step counters to the device."""
        group["capturable"] = True
        for parameter in group["params"]:
            if state := self._optimizer.state.get(parameter):
                state["step"] = state["step"].to(parameter.device)


def get_capture_unsupported_reason(trainer: L.Trainer, module: RoadSegmentationModule) -> str | None:
    """Return why the training step of `module` cannot be replayed as a graph, or None if it can."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    has_step_hooks = any(is_overridden(hook, owner) for hook in HOOKS_INSIDE_STEP for owner in (*callbacks, module))
    scheduler_cycles_momentum = any(
        getattr(config.scheduler, "cycle_momentum", False) for config in trainer.lr_scheduler_configs
    )
    # A replay skips Python code, so a network or loss that branches on values must not be captured.
    is_capturable = all(getattr(component, "capturable", False) for component in (module.network, module.loss))
    changes_trainable_layers = any(isinstance(callback, BaseFinetuning) for callback in callbacks)
    reasons = {
        "several devices are used": trainer.world_size > 1,
        "float16 needs a gradient scaler": getattr(trainer.precision_plugin, "scaler", None) is not None,
        "gradients are accumulated": trainer.accumulate_grad_batches > 1
        or any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks),
        "gradients are clipped": bool(trainer.gradient_clip_val),
        "a callback acts inside the step": has_step_hooks or changes_trainable_layers,
        "the optimizer is not Shampoo or Adam": type(trainer.optimizers[0]) not in CAPTURABLE_OPTIMIZERS,
        "the scheduler changes the momentum": scheduler_cycles_momentum,
        "the network or the loss does not declare `capturable = True`": not is_capturable,
        "anomaly detection is on": torch.is_anomaly_enabled(),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class CudaGraphs(L.Callback):
    """Train through a `GraphedStep` on a CUDA device, unless the network or the trainer's arguments rule it out."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Install the graphed step."""
        module = cast(RoadSegmentationModule, pl_module)
        if module.device.type != "cuda":
            return
        if reason := get_capture_unsupported_reason(trainer, module):
            logger.info("Training without a CUDA graph, because %s", reason)
        else:
            module.graphed_step = GraphedStep(module.compute_losses, trainer.optimizers[0])

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Release the graph and its memory."""
        cast(RoadSegmentationModule, pl_module).graphed_step = None

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Release the graph, whose addresses are invalid once Lightning has moved the module to the CPU."""
        self.on_train_end(trainer, pl_module)
