"""Neural networks, in torch alone.

A network is a `torch.nn.Module` that maps RGB in [0, 1] of shape (N, 3, H, W) to road logits of shape (N, 1, H, W).
H and W are multiples of its `stride` attribute. Parameters below an attribute named `pretrained` train at a lower
learning rate. Those, and parameters below `classifier`, are not preconditioned by Shampoo. A network whose
training pass always launches the same kernels may set `capturable = True`, to be replayed as a CUDA graph.
"""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

DEFAULT_STRIDE = 32  # of the usual five-stage encoders


def get_stride(network: nn.Module) -> int:
    """Return the number that the height and width of an input of `network` must be multiples of."""
    return getattr(network, "stride", DEFAULT_STRIDE)


def get_readings(network: nn.Module) -> dict[str, float]:
    """Return the values that the optional method `network.readings()` gives for the log, such as SegNet's gates."""
    readings: dict[str, float] = getattr(network, "readings", dict)()
    return {name: float(value) for name, value in readings.items()}  # a checkpoint cannot hold NumPy's scalars


@runtime_checkable
class SupportsFit(Protocol):
    """A network that is solved directly, without gradient descent."""

    def fit(self, samples: Iterable[tuple[Tensor, np.ndarray, np.ndarray]]) -> None:
        """Set the parameters from `samples`: each an image (1, 3, H, W), its road mask (H, W) and validity (H, W)."""
