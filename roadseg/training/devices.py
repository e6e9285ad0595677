"""Choosing the training device and its precision."""

import logging
import warnings

import torch

from roadseg.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_REASON_LENGTH = 240


def select_device_type(accelerator: str = "auto", devices: int | list[int] | str = 1) -> str:
    """Return "cuda" or "cpu" for these `trainer.*` settings. With "auto", an unusable GPU gives the CPU and a warning.

    Raises:
        ConfigError: The settings require GPUs that are absent or unusable.
    """
    if accelerator == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
        # torch reports a driver that is too old as a warning.
        failure = _probe_gpu(devices) if is_available else "".join(str(item.message) for item in caught_warnings[:1])
    if is_available and not failure:
        return "cuda"
    reason = failure.strip().partition("\n")[0][:MAX_REASON_LENGTH]
    if accelerator != "auto" or isinstance(devices, list):
        raise ConfigError(
            f"trainer.accelerator={accelerator} with trainer.devices={devices} needs a GPU, but "
            f"{reason or 'torch finds none'}; set trainer.accelerator=cpu, with a number for trainer.devices"
        )
    if reason:
        logger.warning("training on the CPU, because the GPU is unusable: %s", reason)
    return "cpu"


def _probe_gpu(devices: int | list[int] | str) -> str:
    """Run a kernel on the first of `devices`, and return why it failed, or an empty string."""
    indices = devices if isinstance(devices, list) else range(devices if isinstance(devices, int) else 1) or [0]
    gpu_count = torch.cuda.device_count()
    if max(indices) >= gpu_count:
        raise ConfigError(f"trainer.devices={devices} needs {max(indices) + 1} GPUs, but torch finds {gpu_count}")
    try:
        # is_available() is also true for a GPU that this build of torch has no kernels for.
        torch.ones(1, device=f"cuda:{indices[0]}").add(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            return f"other programs use all the memory of GPU {indices[0]}"
        return f"torch {torch.__version__} cannot run on it: {error}"
    return ""


def select_precision(device_type: str) -> str:
    """Return the fastest precision that the hardware supports, which `trainer.precision=auto` stands for."""
    if device_type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    capabilities = torch.cpu.get_capabilities()
    return "bf16-mixed" if capabilities.get("avx512_bf16") else "32-true"
