"""Find roads in aerial and satellite images."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roadseg.errors import RoadsegError

if TYPE_CHECKING:
    from roadseg.evaluation.evaluate import evaluate
    from roadseg.graph.vectorize import vectorize
    from roadseg.prediction.model import Model
    from roadseg.training.api import train

__version__ = "0.2.0"
__all__ = ["RoadsegError", "evaluate", "load_model", "train", "vectorize"]

READY_MODEL = Path(__file__).absolute().with_name("ready.onnx")
_LAZY_FUNCTION_MODULES = {
    "evaluate": "roadseg.evaluation.evaluate",
    "train": "roadseg.training.api",
    "vectorize": "roadseg.graph.vectorize",
}


def load_model(source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = READY_MODEL) -> "Model":
    """Load a model, whose `predict(image)` returns the road probability.

    Args:
        source: A run directory, a `.onnx` file, `runs:/ID` or `models:/NAME@ALIAS`. A list of these, or the directory
            of a sweep, gives an ensemble. By default, the ready model.

    Raises:
        ModelError: A model is missing or corrupt, or the models cannot be combined.
        TrackingError: An MLflow run or model does not exist.
    """
    from roadseg.prediction.ensemble import load_models

    return load_models([source] if isinstance(source, str | os.PathLike) else source)


def __getattr__(name: str) -> Any:
    """Import a public function on first use, so that `import roadseg` stays fast."""
    if name not in _LAZY_FUNCTION_MODULES:
        raise AttributeError(f"module 'roadseg' has no attribute {name!r}")
    return getattr(import_module(_LAZY_FUNCTION_MODULES[name]), name)


def __dir__() -> list[str]:
    """Include the lazily imported functions, so that `help` and tab completion list them."""
    return sorted({*globals(), *_LAZY_FUNCTION_MODULES})
