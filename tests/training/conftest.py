import lightning as L
import pytest

from roadseg.training.checkpoints import RunCheckpoint


@pytest.fixture
def create_trainer():
    """Return a factory of plain, quiet trainers."""

    def create(**arguments):
        defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return L.Trainer(**defaults | {"enable_model_summary": False, "num_sanity_val_steps": 0} | arguments)

    return create


@pytest.fixture
def interrupt_after_first_epoch(monkeypatch):
    """Raise KeyboardInterrupt once, when the first epoch's last.ckpt has been saved and its best.ckpt has not."""
    original_hook = RunCheckpoint.on_train_epoch_end

    def interrupt(*arguments):
        original_hook(*arguments)
        monkeypatch.setattr(RunCheckpoint, "on_train_epoch_end", original_hook)
        raise KeyboardInterrupt

    monkeypatch.setattr(RunCheckpoint, "on_train_epoch_end", interrupt)
