"""Training: from settings to a run directory. The Lightning classes also work with a plain `Trainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roadseg.training.cuda_graph import CudaGraphs
    from roadseg.training.datamodule import RoadDataModule
    from roadseg.training.module import RoadSegmentationModule
    from roadseg.training.split_batch import SplitBatches

__all__ = ["CudaGraphs", "RoadDataModule", "RoadSegmentationModule", "SplitBatches"]

_LAZY_CLASS_MODULES = {
    "RoadDataModule": "datamodule",
    "RoadSegmentationModule": "module",
    "CudaGraphs": "cuda_graph",
    "SplitBatches": "split_batch",
}


def __getattr__(name: str) -> Any:
    """Import a class on first use, so that a run checks its settings and data before it waits for torch."""
    if name not in _LAZY_CLASS_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_CLASS_MODULES[name]}"), name)
