"""Layers that several networks share."""

from torch import Tensor, nn

BACKGROUND_LOGIT = -1.5  # the initial output, since most pixels are not road
INPUT_MEAN = 0.45  # this mean and gain are close enough to ImageNet's statistics for pretrained encoders
INPUT_GAIN = 4


def normalize_image(image: Tensor) -> Tensor:
    """Map RGB in [0, 1] to about zero mean and unit variance."""
    return (image - INPUT_MEAN) * INPUT_GAIN


def append_norm_and_relu(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    """Return `convolution` followed by batch normalization and ReLU."""
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(inplace=True))


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Create a padded convolution followed by batch normalization and ReLU."""
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return append_norm_and_relu(convolution)


def create_classifier(in_channels: int, out_channels: int = 1) -> nn.Conv2d:
    """Create a 1x1 convolution whose `out_channels` filters share initial weights and the bias `BACKGROUND_LOGIT`."""
    layer = nn.Conv2d(in_channels, out_channels, 1)
    weight = layer.weight.detach()[:1].repeat(out_channels, 1, 1, 1)
    layer.load_state_dict({"weight": weight, "bias": weight.new_full([out_channels], BACKGROUND_LOGIT)})
    return layer
