"""Building the optimizer, its parameter groups and its learning rate scheduler."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roadseg.config import ComponentSpec
from roadseg.errors import ConfigError
from roadseg.training.components import build_component, get_parameter_names
from roadseg.training.progress import get_progress

PRETRAINED_LR_FACTOR = 0.05
WARMUP_FRACTION = 0.05
WARMUP_START_FACTOR = 0.01


class WarmupDecayLR(LRScheduler):
    """Raise the learning rate linearly over the first 5% of training, then lower it linearly to zero.

    Args:
        optimizer: The optimizer to schedule.
        get_progress: Returns the completed fraction of training, by steps or by wall time.
    """

    def __init__(self, optimizer: Optimizer, get_progress: Callable[[], float]) -> None:
        self._get_progress = get_progress
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Return the learning rate of each parameter group."""
        progress = self._get_progress()
        factor = min(WARMUP_START_FACTOR + progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        return [base_lr * factor for base_lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Return the state without the callable, which restricted unpickling would refuse."""
        return {key: value for key, value in super().state_dict().items() if key != "_get_progress"}


def create_parameter_groups(network: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Group the parameters of `network` by learning rate, weight decay and whether Shampoo preconditions them."""
    pretrained_ids = _get_parameter_ids(network, "pretrained")
    classifier_ids = _get_parameter_ids(network, "classifier")
    groups = defaultdict(list)
    for parameter in network.parameters():
        is_pretrained = id(parameter) in pretrained_ids
        is_matrix = parameter.ndim > 1
        whiten = is_matrix and not is_pretrained and id(parameter) not in classifier_ids
        groups[is_pretrained, is_matrix, whiten].append(parameter)
    return [
        {
            "params": parameters,
            "lr": lr * PRETRAINED_LR_FACTOR if is_pretrained else lr,
            "weight_decay": weight_decay if is_matrix else 0.0,  # zero is no neutral value for a gate or batch norm
            "whiten": whiten,
        }
        for (is_pretrained, is_matrix, whiten), parameters in groups.items()
    ]


def _get_parameter_ids(network: nn.Module, attribute: str) -> set[int]:
    child = getattr(network, attribute, None)
    return set(map(id, child.parameters())) if isinstance(child, nn.Module) else set()


def build_optimizer(network: nn.Module, spec: ComponentSpec) -> Optimizer:
    """Build the optimizer that `spec` describes. Its `lr` is required.

    Raises:
        ConfigError: The target cannot be built.
    """
    spec = dict(spec)
    groups = create_parameter_groups(network, spec["lr"], spec.pop("weight_decay", 0.0))
    if "foreach" in get_parameter_names(spec, "optimizer") and not spec.get("fused"):
        spec.setdefault("foreach", True)  # faster on a CPU too, where torch does not choose it
    optimizer: Optimizer = build_component(spec, "optimizer", groups)
    return optimizer


def build_scheduler(
    optimizer: Optimizer, spec: ComponentSpec, trainer: L.Trainer, count_steps: Callable[[], float]
) -> LRSchedulerConfigType:
    """Build the scheduler that `spec` describes, in the form that `configure_optimizers` returns.

    The keys `interval` and `monitor` of `spec` are Lightning's. The arguments `total_steps` and `T_max` default to the
    length of the run. A scheduler that takes `total_steps` or `get_progress` steps after every batch, and any other
    after every epoch. `count_steps` returns the run's optimizer steps; it is called only if they are needed.

    Raises:
        ConfigError: The target cannot be built, or it needs the length of a run that is limited by time.
    """
    spec = dict(spec)
    missing_names = get_parameter_names(spec, "scheduler") - set(spec)
    is_stepwise = "total_steps" in spec or bool(missing_names & {"get_progress", "total_steps"})
    interval = spec.pop("interval", "step" if is_stepwise else "epoch")
    monitor = spec.pop("monitor", "val/spatial_loss")
    arguments: dict[str, Any] = {}
    if "get_progress" in missing_names:
        arguments["get_progress"] = partial(get_progress, trainer)
    for name in missing_names & {"total_steps", "T_max"}:
        length = count_steps() if interval == "step" else trainer.max_epochs
        if length is None or not 0 < length < float("inf"):
            raise ConfigError(f"scheduler.{name} is unknown in a run limited by minutes; set +scheduler.{name}")
        arguments[name] = int(length)
    scheduler = build_component(spec, "scheduler", optimizer, **arguments)
    is_monitoring = isinstance(scheduler, ReduceLROnPlateau) and interval == "epoch"
    frequency = (trainer.check_val_every_n_epoch or 1) if is_monitoring else 1
    return {"scheduler": scheduler, "interval": interval, "monitor": monitor, "frequency": frequency}
