"""Quantize an `fpn` model file to int8 for CPUs: python benchmarks/quantization.py FLOAT.onnx IMAGES OUTPUT.onnx"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import onnx

from roadseg.prediction.metadata import ModelMetadata
from roadseg.telemetry import disable_telemetry

CALIBRATION_TILE_PX = 256
MAX_CALIBRATION_IMAGES = 96
MAX_WEIGHT_LEVEL = 64  # of ONNX Runtime's reduced range
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
QUANTIZED_OPERATORS = ["Conv", "Relu", "Add", "Resize"]


class CalibrationReader:
    """Feeds ONNX Runtime's calibrator one tile from each of an evenly spaced sample of the images in a directory."""

    def __init__(self, directory: Path, scale: float) -> None:
        paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
        if not paths:
            raise FileNotFoundError(f"{directory} contains no {', '.join(IMAGE_SUFFIXES)} file")
        step = -(-len(paths) // MAX_CALIBRATION_IMAGES)
        self._tiles: Iterator[np.ndarray] = (read_calibration_tile(path, scale) for path in paths[::step])

    def get_next(self) -> dict[str, np.ndarray] | None:
        tile = next(self._tiles, None)
        return None if tile is None else {"image": tile[None]}


def read_calibration_tile(path: Path, scale: float) -> np.ndarray:
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    tile = image[:CALIBRATION_TILE_PX, :CALIBRATION_TILE_PX]
    bottom, right = CALIBRATION_TILE_PX - np.array(tile.shape[:2])
    return cv2.copyMakeBorder(tile, 0, bottom, 0, right, cv2.BORDER_REFLECT)


def fold_constants(input_path: Path, output_path: Path) -> None:
    """Fold weight casts and batch norm into the convolutions, so that each layer is quantized once."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    onnxruntime.InferenceSession(input_path, options, ["CPUExecutionProvider"])


def split_input_normalization(model: onnx.ModelProto) -> tuple[list[onnx.NodeProto], float, float]:
    """Return the nodes that precede the first convolution, and the gain and offset that they apply to a pixel."""
    from onnx.reference import ReferenceEvaluator

    convolution = next(node for node in model.graph.node if node.op_type == "Conv")
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
    prefix = extractor.extract_model(["image"], [convolution.input[0]])
    ramp = np.arange(256, dtype=np.uint8).reshape(1, 1, 256, 1).repeat(3, axis=3)
    (normalized,) = ReferenceEvaluator(prefix).run(None, {"image": ramp})
    gain, offset = np.polyfit(np.arange(256), normalized[0, 0, 0], 1)
    if not np.allclose(normalized[0, :, 0], gain * np.arange(256) + offset, atol=1e-4):
        raise ValueError("expected one linear normalization of all bands before the first convolution")
    return list(prefix.graph.node), float(gain), float(offset)


def feed_bytes_to_first_convolution(model: onnx.ModelProto) -> None:
    """Replace the input normalization with a dequantization, which ONNX Runtime fuses into the first convolution.

    Otherwise the graph converts the pixels to floats and back to bytes, which takes a fifth of its time. The offset
    moves into the bias, which is exact because the first convolution has no padding.
    """
    prefix_nodes, gain, offset = split_input_normalization(model)
    graph = model.graph
    convolution = next(node for node in graph.node if node.op_type == "Conv")
    if any(any(attribute.ints) for attribute in convolution.attribute if attribute.name == "pads"):
        raise ValueError("expected a first convolution without padding")
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    weight, bias = (onnx.numpy_helper.to_array(initializers[name]) for name in convolution.input[1:])
    folded_values = (weight * gain, bias + offset * weight.sum(axis=(1, 2, 3)))
    for name, values in zip(convolution.input[1:], folded_values, strict=True):
        initializers[name].CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    prefix_outputs = {node.output[0] for node in prefix_nodes}
    nodes = [
        onnx.helper.make_node("Transpose", ["image"], ["planes"], perm=[0, 3, 1, 2]),
        onnx.helper.make_node("Cast", ["planes"], [convolution.input[0]], to=onnx.TensorProto.FLOAT),
        *(node for node in graph.node if node.output[0] not in prefix_outputs),
    ]
    used_names = {name for node in nodes for name in node.input}
    used_initializers = [initializer for name, initializer in initializers.items() if name in used_names]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, used_initializers))


def compute_input_means(model: onnx.ModelProto, reader: CalibrationReader) -> dict[str, np.ndarray]:
    """Return the mean of each input channel of each convolution over the calibration tiles, by tensor name."""
    import onnxruntime

    names = sorted({node.input[0] for node in model.graph.node if node.op_type == "Conv"})
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    tile_means = [
        [activation.mean(axis=(0, 2, 3)) for activation in session.run(names, inputs)]
        for inputs in iter(reader.get_next, None)
    ]
    return {name: np.mean(means, axis=0) for name, means in zip(names, zip(*tile_means, strict=True), strict=True)}


def round_weights(model: onnx.ModelProto, input_means: dict[str, np.ndarray]) -> None:
    """Round each filter as the quantizer will, and subtract the mean effect of the rounding from its bias.

    The inputs are non-negative, so rounding errors would otherwise shift every output of a filter in one direction.
    """
    initializers = {initializer.name: initializer for initializer in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type != "Conv":
            continue
        weight, bias = (onnx.numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        steps = np.abs(weight).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-12) / MAX_WEIGHT_LEVEL
        rounded_weight = np.round(weight / steps) * steps
        corrected_bias = bias - (rounded_weight - weight).sum(axis=(2, 3)) @ input_means[node.input[0]]
        for name, values in zip(node.input[1:], (rounded_weight, corrected_bias), strict=True):
            initializers[name].CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), name))


def remove_input_round_trip(model: onnx.ModelProto) -> None:
    """Remove the cast of the pixels to floats and the quantization that restores the same bytes."""
    cast, quantization, dequantization = (find_consumer(model, "planes", depth) for depth in (1, 2, 3))
    dequantization.input[0] = "planes"
    model.graph.node.remove(cast)
    model.graph.node.remove(quantization)


def find_consumer(model: onnx.ModelProto, tensor_name: str, depth: int) -> onnx.NodeProto:
    """Return the node that is `depth` steps downstream of a tensor, along a chain without branches."""
    (node,) = (node for node in model.graph.node if tensor_name in node.input)
    return node if depth == 1 else find_consumer(model, node.output[0], depth - 1)


def quantize_model(float_path: Path, calibration_directory: Path, output_path: Path) -> None:
    """Write an int8 copy of an `fpn` model file, with the same metadata and `lightweight` set.

    Args:
        float_path: The float32 model. Its weights may be stored as float16, and its batch norm need not be folded.
        calibration_directory: 8-bit images at the model's `pixel_size_m`, without masks. They determine the range of
            each activation, so they should be as varied as the training set.
        output_path: The file to write.
    """
    disable_telemetry()
    from onnxruntime.quantization import QuantType, quantize_static

    properties = {entry.key: entry.value for entry in onnx.load(float_path).metadata_props}
    metadata = ModelMetadata.from_properties(properties, str(float_path))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        fold_constants(Path(float_path), path)
        model = onnx.load(path)
        feed_bytes_to_first_convolution(model)
        round_weights(model, compute_input_means(model, CalibrationReader(Path(calibration_directory), metadata.scale)))
        input_name = find_consumer(model, "planes", 1).output[0]
        onnx.save(model, path)
        quantize_static(
            path,
            path,
            CalibrationReader(Path(calibration_directory), metadata.scale),
            op_types_to_quantize=QUANTIZED_OPERATORS,
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, or 16-bit sums would saturate on processors without VNNI
            extra_options={
                "TensorQuantOverrides": {input_name: [{"rmin": np.float32(0), "rmax": np.float32(255)}]},
                "CalibMovingAverage": True,
            },
        )
        model = onnx.load(path)
    remove_input_round_trip(model)
    onnx.helper.set_model_props(model, properties | {"lightweight": "true"})
    onnx.save(model, output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument_name in ("float_path", "calibration_directory", "output_path"):
        parser.add_argument(argument_name, type=Path)
    quantize_model(**vars(parser.parse_args()))
