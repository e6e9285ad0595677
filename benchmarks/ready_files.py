"""Turning trained weights into the two model files that the package ships."""

from pathlib import Path

import numpy as np
import onnx
from quantization import quantize_model
from torch import nn

from roadseg.prediction.metadata import ModelMetadata
from roadseg.training.export import export_network
from roadseg.training.provenance import FINGERPRINTS_KEY, NETWORK_KEY, Provenance, get_properties, set_properties

NETWORK_SPEC = {
    "_target_": "roadseg.networks.fpn.FPN",
    "widths": [32, 64, 128, 192],
    "depth": [1, 2, 2, 1],
    "encoder": None,
}
METADATA = ModelMetadata(
    scale=0.75,
    stride=32,
    pixel_size_m=0.5,
    license_notice="The weights of the ready model, and of models made from it, are for research and evaluation only.",
    lightweight=True,
    crs_aligned=True,
)


def store_weights_as_float16(model: onnx.ModelProto) -> None:
    """Halve the file. Each filter is cast back under its original name, and ONNX Runtime does that once, on loading."""
    casts = []
    for initializer in model.graph.initializer:
        values, name = onnx.numpy_helper.to_array(initializer), initializer.name
        if values.ndim > 1:
            initializer.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.float16"))
            casts.append(onnx.helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT))
    nodes = [*casts, *model.graph.node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def write_ready_files(network: nn.Module, fingerprints: bytes, calibration_directory: Path, directory: Path) -> None:
    """Write `ready_float.onnx`, for GPUs and for fine-tuning, and the 8-bit `ready.onnx`, for CPUs."""
    float_path, int8_path = directory / "ready_float.onnx", directory / "ready.onnx"
    model = export_network(network, METADATA)
    store_weights_as_float16(model)
    set_properties(model, Provenance(NETWORK_SPEC, fingerprints).to_properties())
    onnx.save(model, float_path)

    quantize_model(float_path, calibration_directory, int8_path)
    model = onnx.load(int8_path)
    properties = get_properties(model)
    del properties[NETWORK_KEY], properties[FINGERPRINTS_KEY]  # it cannot be fine-tuned
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, int8_path)
