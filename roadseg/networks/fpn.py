"""A feature pyramid network: a light encoder with a small top-down decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadseg.networks.encoders import create_encoder
from roadseg.networks.layers import append_norm_and_relu, create_classifier, create_conv_block, normalize_image

STEM_STRIDE = 4
MAX_LIGHTWEIGHT_WIDTH = 192
CONTEXT_DILATIONS = {3: (2, 4), 4: (2,)}  # by stage count; both reach about 200 pixels


class ResidualBlock(nn.Module):
    """One 3x3 convolution block with an identity shortcut."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.branch = create_conv_block(width, width, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus the block's output."""
        return x + self.branch(x)


class FPN(nn.Module):
    """A pyramid of a few wide, dense convolutions, which a CPU runs far nearer its peak than thin or depthwise ones.

    Args:
        widths: The channel count of each of three or four stages, at strides 4, 8, 16 and 32.
        depth: The number of residual blocks in every stage of the built-in encoder, or one number for each stage.
        encoder: The timm name of an encoder to use in place of the built-in one.
        load_encoder_weights: Whether to load the pretrained weights of `encoder`.

    Raises:
        ValueError: `widths` or `depth` has the wrong length or is out of range.
    """

    capturable = True

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 96),
        depth: int | Sequence[int] = 1,
        encoder: str | None = None,
        load_encoder_weights: bool = True,
    ) -> None:
        super().__init__()
        depths = [depth] * len(widths) if isinstance(depth, int) else list(depth)
        if len(widths) not in CONTEXT_DILATIONS or min(widths) < 1:
            raise ValueError(f"widths must be 3 or 4 positive numbers; got {list(widths)}")
        if len(depths) != len(widths) or min(depths) < 0:
            raise ValueError(f"depth must be one number or {len(widths)} numbers, each 0 or more; got {depth}")
        strides = [STEM_STRIDE * 2**index for index in range(len(widths))]
        self.stride = strides[-1]
        self.lightweight = not encoder and max(widths) <= MAX_LIGHTWEIGHT_WIDTH  # see ModelMetadata
        self.pretrained: nn.Module | None = None
        if encoder:
            self.pretrained, channel_counts = create_encoder(encoder, strides, load_encoder_weights)
            self.stages = nn.ModuleList(
                create_conv_block(channel_count, width, kernel_size=1)
                for channel_count, width in zip(channel_counts, widths, strict=True)
            )
        else:
            self.stages = _create_stages(widths, depths)
        dilations = CONTEXT_DILATIONS[len(widths)]
        self.context = nn.Sequential(*(ResidualBlock(widths[-1], dilation) for dilation in dilations))
        self.reducers = nn.ModuleList(create_conv_block(wide, narrow, 1) for narrow, wide in pairwise(widths))
        self.decoders = nn.ModuleList(create_conv_block(width, width) for width in widths[:-1])
        self.classifier = create_classifier(widths[0], STEM_STRIDE**2)  # one logit for each pixel of a 4x4 cell

    def forward(self, image: Tensor) -> Tensor:
        """Map RGB in [0, 1] of shape (N, 3, H, W) to road logits of shape (N, 1, H, W)."""
        features = self._encode(normalize_image(image))
        x = self.context(features[-1])  # (N, C, H/stride, W/stride)
        for index in reversed(range(len(self.decoders))):
            upsampled = _upsample(self.reducers[index](x))
            x = self.decoders[index](upsampled + features[index])
        return F.pixel_shuffle(self.classifier(x).float(), STEM_STRIDE)  # from (N, 16, H/4, W/4)

    def _encode(self, x: Tensor) -> list[Tensor]:
        if self.pretrained is not None:
            return [stage(feature) for stage, feature in zip(self.stages, self.pretrained(x), strict=True)]
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


def _upsample(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # on CUDA, autocast would promote the result to float32
        return F.interpolate(x, scale_factor=2.0)


def _create_stages(widths: Sequence[int], depths: Sequence[int]) -> nn.ModuleList:
    stem = append_norm_and_relu(nn.Conv2d(3, widths[0], STEM_STRIDE, STEM_STRIDE, bias=False))
    downsamplers = [stem, *(create_conv_block(narrow, wide, stride=2) for narrow, wide in pairwise(widths))]
    return nn.ModuleList(
        nn.Sequential(downsampler, *(ResidualBlock(width) for _ in range(depth)))
        for downsampler, width, depth in zip(downsamplers, widths, depths, strict=True)
    )
