import warnings

import pytest
import torch

import roadseg
from roadseg.errors import ConfigError
from roadseg.training.devices import select_device_type


def simulate_old_driver(monkeypatch):
    def warn_and_refuse():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", warn_and_refuse)


def simulate_unsupported_gpu(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", fail)


@pytest.mark.parametrize(
    ("simulate", "reason"), [(simulate_old_driver, "too old"), (simulate_unsupported_gpu, "kernel")]
)
def test_unusable_gpu_falls_back_to_the_cpu_with_one_line(monkeypatch, simulate, reason):
    lines = []
    monkeypatch.setattr("roadseg.training.devices.logger.warning", lambda text, *args: lines.append(text % args))
    simulate(monkeypatch)
    assert select_device_type() == "cpu"
    (line,) = lines
    assert reason in line
    assert "\n" not in line


@pytest.mark.parametrize("override", ["+trainer.accelerator=gpu", "+trainer.devices=[0,1]"])
def test_requested_gpu_must_be_usable(monkeypatch, override):
    simulate_unsupported_gpu(monkeypatch)
    with pytest.raises(ConfigError, match="no kernel image"):
        roadseg.train(override)
