"""Loss functions. A loss maps logits and a road mask in [0, 1], both of shape (N, 1, H, W), to a scalar."""

from torch import Tensor, nn
from torch.nn import functional as F

IGNORED_LOGIT = -20.0  # a certain background prediction, whose cross-entropy is 2e-9


def mask_invalid_pixels(logits: Tensor, mask: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Make invalid pixels correctly predicted background with no gradient, so that any loss ignores them."""
    return logits.where(valid, IGNORED_LOGIT), mask * valid


def sum_cross_entropy(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over all pixels."""
    return F.binary_cross_entropy_with_logits(logits, mask, reduction="sum")


class BCEDiceLoss(nn.Module):
    """The mean binary cross-entropy plus `dice_weight` times the soft Dice loss of the whole batch."""

    capturable = True

    def __init__(self, dice_weight: float = 1.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Return the loss of `logits` against `mask`."""
        probability = logits.sigmoid()
        dice = (2 * (probability * mask).sum() + 1) / (probability.sum() + mask.sum() + 1)
        return F.binary_cross_entropy_with_logits(logits, mask) + self.dice_weight * (1 - dice)
