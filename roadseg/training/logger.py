"""The Lightning logger of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from roadseg.tracking.tracker import RunTracker


class MLflowRunLogger(Logger):
    """Sends what Lightning logs to a `RunTracker`.

    Lightning's `MLFlowLogger` would stop training when the server is unreachable, and would mark the run finished
    before its model is exported.
    """

    def __init__(self, tracker: RunTracker) -> None:
        super().__init__()
        self.tracker = tracker

    @property
    def name(self) -> str:
        """The name of the logger."""
        return "mlflow"

    @property
    def version(self) -> str | None:
        """The id of the MLflow run."""
        return self.tracker.run_id

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log nothing. The run's settings, which include the module's hyperparameters, are logged when it starts."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log `metrics` at `step`, or keep them for later if the server is unreachable."""
        self.tracker.log_metrics({key: value for key, value in metrics.items() if key != "epoch"}, int(step or 0))

    def finalize(self, status: str) -> None:
        """Wait until everything has been sent, since DDP's processes exit after this."""
        self.tracker.flush()

    @rank_zero_only
    def log_validation_image(self, image: np.ndarray, epoch: int) -> None:
        """Log an (H, W, 3) uint8 image of `epoch`."""
        self.tracker.log_validation_image(image, epoch)
