"""The paper's SegNet, with its skip connections absent, added or gated, as its text and as its code define it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadseg.networks.layers import append_norm_and_relu, create_classifier, create_conv_block, normalize_image

SKIP_MODES = ("none", "add", "gate")
GATE_INIT_STD = 0.35
# For each layer of StridedSegNet: the kernel size, the stride, and the rows that the stride drops from a multiple of 8.
STRIDED_LAYERS = ((5, 2, 1), (5, 2, 1), (5, 2, 0), (3, 1, 0), (3, 1, 0))
STRIDED_MIN_INPUT_PX = 64  # the smallest input that these five unpadded convolutions accept


class SkipConnections(nn.Module):
    """Combine the input of each decoder stage with the output of the matching encoder stage.

    Args:
        mode: "none" ignores the encoder, "add" adds it, and "gate" adds it times a learned `sigmoid(g)`.
        stage_count: The number of skip connections.
    """

    def __init__(self, mode: str, stage_count: int) -> None:
        super().__init__()
        if mode not in SKIP_MODES:
            raise ValueError(f"skips must be one of {', '.join(SKIP_MODES)}; got {mode!r}")
        self.mode = mode
        self.gates = nn.Parameter(GATE_INIT_STD * torch.randn(stage_count)) if mode == "gate" else None

    def forward(self, decoded: Tensor, encoded: Tensor, stage_index: int) -> Tensor:
        """Return `decoded` combined with `encoded`."""
        if self.gates is not None:
            return decoded + encoded * self.gates[stage_index].sigmoid().to(encoded.dtype)
        return decoded + encoded if self.mode == "add" else decoded

    def get_gate_values(self) -> dict[str, float]:
        """Return each gate's value by metric name. `gate/1` is the connection nearest to the image."""
        values = [] if self.gates is None else self.gates.sigmoid().tolist()
        return {f"gate/{number}": value for number, value in enumerate(values, 1)}


def apply_max_unpool(x: Tensor, indices: Tensor) -> Tensor:
    """Invert 2x2 max-pooling: write each value of `x` at its position in `indices`, and zero elsewhere."""
    if not torch.onnx.is_in_onnx_export():
        return F.max_unpool2d(x, indices, [2, 2])
    # The exporter has no unpooling. An index is row * width + column, so it matches one of its cell's four pixels.
    height, width = 2 * x.shape[2], 2 * x.shape[3]
    pixel_indices = torch.arange(height * width, dtype=torch.float32).reshape(1, 1, height, width)
    is_maximum = F.interpolate(indices.float(), scale_factor=2.0) == pixel_indices
    return F.interpolate(x, scale_factor=2.0) * is_maximum


class SegNet(nn.Module):
    """An encoder of convolution blocks and max-pooling, and a decoder that unpools by index.

    Args:
        skips: One of `SKIP_MODES`.
        widths: The channel counts of the stem and of each pooling stage.
    """

    capturable = True

    def __init__(self, skips: str, widths: Sequence[int]) -> None:
        super().__init__()
        self.stride = 2 ** len(widths)
        self.stem = create_conv_block(3, widths[0], stride=2)  # stride 1 costs four times as much and scores the same
        self.encoders = nn.ModuleList(create_conv_block(narrow, wide) for narrow, wide in pairwise(widths))
        self.middle = nn.Sequential(*(create_conv_block(widths[-1], widths[-1]) for _ in range(2)))
        self.decoders = nn.ModuleList(create_conv_block(wide, narrow) for narrow, wide in pairwise(widths))
        self.classifier = create_classifier(widths[0])
        self.skips = SkipConnections(skips, len(self.encoders))  # last, so that a seed initializes all modes alike

    def forward(self, image: Tensor) -> Tensor:
        """Map RGB in [0, 1] of shape (N, 3, H, W) to road logits of shape (N, 1, H, W)."""
        x = self.stem(normalize_image(image))  # (N, C, H/2, W/2)
        stages = []
        for encoder in self.encoders:
            encoded = encoder(x)
            x, indices = F.max_pool2d(encoded, 2, return_indices=True)
            stages.append((encoded, indices))
        x = self.middle(x)  # (N, C, H/stride, W/stride)
        for stage_index in reversed(range(len(stages))):
            encoded, indices = stages[stage_index]
            x = self.skips(apply_max_unpool(x, indices), encoded, stage_index)
            x = self.decoders[stage_index](x)
        return F.interpolate(self.classifier(x).float(), scale_factor=2.0, mode="bilinear")

    def readings(self) -> dict[str, float]:
        """Return the gate values to log."""
        return self.skips.get_gate_values()


class StridedSegNet(nn.Module):
    """Five unpadded convolutions, the first three with stride 2, and five transposed convolutions. No pooling.

    Args:
        skips: One of `SKIP_MODES`.
        widths: The channel counts of the five convolutions.
    """

    stride = 8
    capturable = True

    def __init__(self, skips: str, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList()
        for (narrow, wide), (kernel_size, stride, _) in zip(pairwise([3, *widths]), STRIDED_LAYERS, strict=True):
            self.encoders.append(append_norm_and_relu(nn.Conv2d(narrow, wide, kernel_size, stride, bias=False)))
        self.decoders = nn.ModuleList()
        for (narrow, wide), (kernel_size, stride, padding) in zip(pairwise([1, *widths]), STRIDED_LAYERS, strict=True):
            convolution = nn.ConvTranspose2d(wide, narrow, kernel_size, stride, output_padding=padding, bias=False)
            is_output_layer = len(self.decoders) == 0
            block = append_norm_and_relu(convolution)
            self.decoders.append(block[:-1] if is_output_layer else block)  # logits take no ReLU
        self.skips = SkipConnections(skips, len(STRIDED_LAYERS) - 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map RGB in [0, 1] of shape (N, 3, H, W) to road logits of shape (N, 1, H, W)."""
        height, width = image.shape[2:]
        x = image
        if torch.onnx.is_in_onnx_export() or min(height, width) < STRIDED_MIN_INPUT_PX:
            # As tensors, the sizes stay dynamic in the exported graph.
            right, bottom = ((STRIDED_MIN_INPUT_PX - torch.as_tensor(side)).clamp(min=0) for side in (width, height))
            x = F.pad(x, (0, right, 0, bottom), mode="replicate")  # type: ignore[arg-type]
        features = []
        for encoder in self.encoders:
            x = encoder(x)
            features.append(x)
        for stage_index in reversed(range(len(features) - 1)):
            x = self.skips(self.decoders[stage_index + 1](x), features[stage_index], stage_index)
        return self.decoders[0](x)[:, :, :height, :width].float()

    def readings(self) -> dict[str, float]:
        """Return the gate values to log."""
        return self.skips.get_gate_values()
