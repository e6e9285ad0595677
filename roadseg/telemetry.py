"""Disabling the telemetry of third-party libraries."""

import os

_OPT_OUT_VARIABLES = {
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


def disable_telemetry() -> None:
    """Set each library's opt-out variable, unless the user has set it.

    albumentations, MLflow, ONNX Runtime and timm's hub client contact outside hosts, some of them at import. So they
    are imported inside the function that first needs them, after a call to this one.
    """
    for name, value in _OPT_OUT_VARIABLES.items():
        os.environ.setdefault(name, value)
