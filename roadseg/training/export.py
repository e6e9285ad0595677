"""Exporting a network as a model file, and checking that the export computes what the network does."""

import io
import tempfile
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from roadseg.data.synthetic import generate_scene
from roadseg.errors import ModelError
from roadseg.networks import get_stride
from roadseg.prediction.metadata import MAX_STRIDE, ModelMetadata
from roadseg.prediction.model import Model
from roadseg.training.provenance import set_properties

OPSET_VERSION = 17
VERIFICATION_SHAPES = ((5, 3), (1, 1))  # in strides
VERIFICATION_TOLERANCE = 0.02


def convert_to_input(images: Tensor) -> Tensor:
    """Convert (N, H, W, 3) uint8 to a network's input, which stays channels-last in memory."""
    return images.permute(0, 3, 1, 2).float() * (1 / 255)


class _ExportedNetwork(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network(convert_to_input(image)).sigmoid().squeeze(1)  # (N, H, W, 3) uint8 to (N, H, W)


def export_network(network: nn.Module, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return the model file of `network`, which is moved to the CPU and put in evaluation mode."""
    example = torch.zeros(1, 3 * metadata.stride, 4 * metadata.stride, 3, dtype=torch.uint8)
    axes = {0: "batch", 1: "height", 2: "width"}
    buffer = io.BytesIO()
    # The TorchScript exporter is deprecated, but it takes a fraction of a second where its successor takes ten.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _ExportedNetwork(network).cpu().eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET_VERSION,
            do_constant_folding=False,  # keeps the parameters by name, for fine-tuning; ONNX Runtime folds on loading
            input_names=["image"],
            output_names=["probability"],
            dynamic_axes={"image": axes, "probability": axes},
        )
    model = onnx.load_from_string(buffer.getvalue())
    set_properties(model, metadata.to_properties())
    return model


def load_exported_weights(network: nn.Module, model: onnx.ModelProto, name: str) -> None:
    """Copy into `network` the parameters and buffers that `export_network` stored in the model called `name`.

    Raises:
        ModelError: The model's weights do not fit `network`.
    """
    arrays = {
        initializer.name: onnx.numpy_helper.to_array(initializer)
        for initializer in model.graph.initializer
        if not onnx.external_data_helper.uses_external_data(initializer)  # which would read another file
    }
    for node in model.graph.node:  # the exporter stores equal tensors once, and the ready model stores float16
        if node.op_type in ("Identity", "Cast") and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
    exported = _ExportedNetwork(network)
    state = {key: torch.tensor(arrays[key]) for key in exported.state_dict() if key in arrays}
    image = generate_scene(0, 2 * get_stride(network), 2 * get_stride(network))[0]
    try:
        exported.load_state_dict(state, strict=False)  # the export omits tensors that inference does not use
        with torch.no_grad():
            probability = deepcopy(exported).eval()(torch.tensor(image)[None])[0]
        if not np.allclose(open_exported_model(model, name).predict_tile(image), probability, atol=0.005):
            raise RuntimeError("the two give different results")
    except RuntimeError as error:
        raise ModelError(f"the weights in {name} do not fit the network that it names: {error}") from error


def open_exported_model(model: onnx.ModelProto, name: str) -> Model:
    """Load `model` as `roadseg predict` would on a CPU. `name` stands for it in error messages."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(model.SerializeToString())
        return Model(path, name, device="cpu")


def verify_network(network: nn.Module, name: str) -> None:
    """Run a copy of `network` and its export at two sizes. An export is traced at one size, and may fail at others.

    Raises:
        ModelError: The stride or the output shape is wrong, or the export fails or disagrees with the network.
    """
    try:
        _compare_with_export(deepcopy(network).eval())
    except Exception as error:  # a third-party network may raise anything
        raise ModelError(f"the network {name} cannot be used: {' '.join(str(error).split())[:400]}") from error


@torch.no_grad()
def _compare_with_export(network: nn.Module) -> None:
    stride = get_stride(network)
    if stride not in range(1, MAX_STRIDE + 1):
        raise ValueError(f"its `stride` must be an integer from 1 to {MAX_STRIDE}; got {stride}")
    images = [generate_scene(0, rows * stride, columns * stride)[0] for rows, columns in VERIFICATION_SHAPES]
    outputs = [network(convert_to_input(torch.tensor(image)[None])) for image in images]
    for image, logits in zip(images, outputs, strict=True):
        expected_shape = (1, 1, *image.shape[:2])
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if actual != expected_shape:
            raise ValueError(f"it returns {actual}, expected logits of shape {expected_shape}")
    model = open_exported_model(export_network(network, ModelMetadata(scale=1, stride=stride)), "its export")
    for image, logits in zip(images, outputs, strict=True):
        if not np.allclose(model.predict_tile(image), logits.sigmoid()[0, 0].numpy(), atol=VERIFICATION_TOLERANCE):
            raise ValueError("its ONNX export gives different results; avoid Python logic on sizes or values")
