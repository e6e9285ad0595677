"""Encoders from timm."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from roadseg.errors import ModelError
from roadseg.telemetry import disable_telemetry


def create_encoder(name: str, strides: Sequence[int], load_weights: bool) -> tuple[nn.Module, list[int]]:
    """Create a timm encoder that returns one feature map for each of `strides`, without the layers past the last.

    Args:
        name: A timm model name.
        strides: The strides of the feature maps, in ascending order.
        load_weights: Whether to load the pretrained weights, which timm downloads on first use.

    Returns:
        The encoder, and the channel count of each feature map.

    Raises:
        ModelError: The name is unknown, the download failed, or the model lacks one of `strides`.
    """
    architecture = _create_timm_model(name)
    levels = getattr(architecture, "feature_info", [])
    index_by_stride = {level["reduction"]: index for index, level in enumerate(levels)}
    has_fixed_size = getattr(architecture, "pretrained_cfg", {}).get("fixed_input_size")
    if has_fixed_size or not set(strides) <= set(index_by_stride):
        raise ModelError(
            f"model.encoder={name} must accept variable input sizes and provide feature maps at strides "
            f"{tuple(strides)}; got {tuple(index_by_stride)}. Try resnet18"
        )
    indices = tuple(index_by_stride[stride] for stride in strides)
    # Of timm's feature extractors, "getter" keeps the state-dict keys that stored checkpoints have.
    encoder = _create_timm_model(
        name, pretrained=load_weights, features_only=True, feature_cls="getter", out_indices=indices
    )
    return encoder, [levels[index]["num_chs"] for index in indices]


def _create_timm_model(name: str, **arguments: Any) -> nn.Module:
    disable_telemetry()
    import timm

    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # from timm, the hub's client or its HTTP library
        raise ModelError(
            f"model.encoder={name} cannot be loaded. Give a timm name such as resnet18; its first use downloads "
            f"the weights from huggingface.co, and model.encoder=null needs no connection ({error})"
        ) from error
