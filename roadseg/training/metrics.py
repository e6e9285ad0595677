"""torchmetrics classes that accumulate on the device, without host synchronization."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from roadseg.data.patches import PATCH_PX, PATCH_THRESHOLD
from roadseg.evaluation.metrics import compute_metrics

COUNT_KEYS = ("pixels", "predicted", "true", "both", "predicted_patches", "true_patches", "both_patches")
LOGGED_METRICS = ("accuracy", "f1", "iou", "patch_f1")


class WeightedMean(Metric):
    """A sum of values divided by a sum of counts. Unlike `MeanMetric`, it does not inspect values on the host."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, total: Tensor | float, count: Tensor | int = 1) -> None:
        """Add `total`, which is a sum over `count` items."""
        self.total += total
        self.count += count

    def compute(self) -> Tensor:
        """Return the mean of the items."""
        return self.total / self.count.clamp(min=1)


class OverlapMetrics(Metric):
    """Accuracy, F1, IoU and patch F1, from the same counts and formulas as `roadseg evaluate`."""

    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(len(COUNT_KEYS), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, mask: Tensor, valid: Tensor) -> None:
        """Count three bool tensors of shape (N, 1, H, W)."""
        predicted, mask = predicted & valid, mask & valid
        channels = torch.cat([valid, predicted, mask, predicted & mask], 1).float()
        patch_sums = F.avg_pool2d(channels, PATCH_PX, ceil_mode=True, divisor_override=1)  # (N, 4, H/16, W/16)
        road_patches = patch_sums[:, 1:3] > PATCH_THRESHOLD * patch_sums[:, :1]  # predicted and true
        road_patches = torch.cat([road_patches, road_patches.all(1, keepdim=True)], 1)
        self.counts += torch.cat([patch_sums.long().sum((0, 2, 3)), road_patches.sum((0, 2, 3))])

    def compute(self) -> dict[str, float]:
        """Return the metrics by name."""
        metrics = compute_metrics(dict(zip(COUNT_KEYS, self.counts.tolist(), strict=True)))
        return {name: metrics[name] for name in LOGGED_METRICS}
