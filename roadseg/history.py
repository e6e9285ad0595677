"""The metrics of a run, epoch by epoch."""

import math
from collections.abc import Sequence

History = list[dict[str, float]]  # one row of metrics for each epoch

MONITORED_METRIC = "val/f1"  # selects the best epoch
OVERFIT_MIN_RISE = 0.03
OVERFIT_MIN_EPOCHS = 2
MIN_EPOCHS_FOR_OVERFIT_CHECK = 9  # the rule needs this many to detect the paper's turning point at epoch 6
TOO_FEW_EPOCHS = "too few epochs to tell"
SELECTION_NOTE = "The best epoch was chosen on the validation images, so validation scores are slightly optimistic."


def find_overfit_epoch(losses: Sequence[float]) -> int | None:
    """Return the epoch of the lowest validation loss, if the loss ends at least 3% higher, two or more epochs later."""
    epochs = [epoch for epoch, loss in enumerate(losses) if not math.isnan(loss)]
    if not epochs:
        return None
    lowest_epoch = min(epochs, key=losses.__getitem__)
    lowest_loss, last_loss = losses[lowest_epoch], losses[epochs[-1]]
    has_risen = last_loss > lowest_loss and last_loss >= lowest_loss * (1 + OVERFIT_MIN_RISE) - 1e-12
    return lowest_epoch if has_risen and epochs[-1] - lowest_epoch >= OVERFIT_MIN_EPOCHS else None


def describe_overfitting(overfit_epoch: float | None, epoch_count: int) -> str:
    """Answer whether a run of `epoch_count` validated epochs overfits, given the result of `find_overfit_epoch`."""
    if overfit_epoch is not None:
        return f"after epoch {overfit_epoch}"
    return "no" if epoch_count >= MIN_EPOCHS_FOR_OVERFIT_CHECK else TOO_FEW_EPOCHS


def find_best_epoch(history: History) -> int:
    """Return the first epoch with the highest validation F1, or the last epoch if none was validated."""
    validated_epochs = [epoch for epoch, row in enumerate(history) if MONITORED_METRIC in row]
    return max(validated_epochs, key=lambda epoch: history[epoch][MONITORED_METRIC], default=len(history) - 1)


def get_curve(history: History, key: str) -> list[float]:
    """Return the value of the metric `key` in each epoch, with NaN where it was not logged."""
    return [row.get(key, math.nan) for row in history]
