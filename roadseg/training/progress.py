"""How far training has progressed, by epochs or by wall time."""

import math
import time
from collections.abc import Callable
from typing import Any

import lightning as L

MIN_TRAINING_TIME_S = 1.0  # if start-up has used the whole budget, this still gives a model


class TimeBudget(L.Callback):
    """Stop training at a deadline, and stretch the learning rate schedule over the time until then.

    Args:
        deadline: The wall time of the last step. Unlike a monotonic clock, wall time is valid in DDP's processes.
        progress: The fraction of the schedule that was completed before a resume.
        get_time: The clock.
    """

    def __init__(self, deadline: float, progress: float = 0.0, get_time: Callable[[], float] = time.time) -> None:
        self.deadline = deadline
        self.progress = progress
        self._get_time = get_time
        self._initial_progress = progress
        self._start_time: float | None = None

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """Update `progress`, and make this batch the last if it has reached 1."""
        now = self._get_time()
        if self._start_time is None:
            self._start_time = now
        elapsed_fraction = (now - self._start_time) / max(MIN_TRAINING_TIME_S, self.deadline - self._start_time)
        progress = self._initial_progress + (1 - self._initial_progress) * elapsed_fraction
        self.progress = trainer.strategy.broadcast(min(1.0, progress))
        if self.progress >= 1:
            trainer.should_stop = True


def get_progress(trainer: L.Trainer, epochs: float | None = None) -> float:
    """Return the completed fraction of training, from 0 to 1. It is 0 throughout a run that has no limit.

    Args:
        trainer: The running trainer. Its `TimeBudget`, `max_epochs` and `max_steps` are the limits.
        epochs: The fractional epoch count to evaluate. The default is the middle of the next optimizer step.
    """
    steps_per_epoch = trainer.num_training_batches
    if math.isfinite(steps_per_epoch):  # it is infinite until the data loader is set up
        steps_per_epoch = max(1, math.ceil(steps_per_epoch / trainer.accumulate_grad_batches))
    if epochs is None:
        epochs = (trainer.global_step + 0.5) / steps_per_epoch
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    fractions = [callback.progress for callback in callbacks if isinstance(callback, TimeBudget)]
    if trainer.max_epochs and trainer.max_epochs > 0:
        fractions.append(epochs / trainer.max_epochs)
    if trainer.max_steps > 0 and math.isfinite(steps_per_epoch):
        fractions.append(epochs * steps_per_epoch / trainer.max_steps)
    return min(1.0, max(fractions, default=0.0))
