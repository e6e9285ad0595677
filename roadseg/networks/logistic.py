"""The paper's baseline: a logistic regression on 14 features of each 8x8 patch."""

from collections.abc import Iterable
from math import cos, pi, sin

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadseg.data.patches import classify_patches
from roadseg.errors import DataError

FEATURE_PATCH_PX = 8
ORIENTATION_COUNT = 8
FEATURE_COUNT = 6 + ORIENTATION_COUNT
MAX_PATCH_COUNT = 1_000_000  # ample for 15 coefficients
BIN_EDGE_TOLERANCE = 1e-4


def compute_hog(image: Tensor) -> Tensor:
    """Return each patch's unit-length histogram of gradient orientations, (N, 8, H/8, W/8), as scikit-image does."""
    levels = (image * 255).round()  # integers, so that a gradient on a bin's edge falls the same way everywhere
    row_gradients = F.pad(levels[:, :, 2:] - levels[:, :, :-2], (0, 0, 1, 1))
    column_gradients = F.pad(levels[..., 2:] - levels[..., :-2], (1, 1, 0, 0))
    y, x = row_gradients[:, :1], column_gradients[:, :1]
    for band in (1, 2):  # each pixel takes the band with the strongest gradient
        band_y, band_x = row_gradients[:, band : band + 1], column_gradients[:, band : band + 1]
        is_stronger = band_y * band_y + band_x * band_x > y * y + x * x
        y, x = torch.where(is_stronger, band_y, y), torch.where(is_stronger, band_x, x)
    sign = torch.where((y < 0) | ((y == 0) & (x < 0)), -1.0, 1.0)  # orientations run from 0 to 180 degrees
    y, x = y * sign, x * sign
    magnitude = (y * y + x * x).sqrt()
    cumulative = []  # for each bin, the mean magnitude of the gradients in it or in a later bin
    for index in range(ORIENTATION_COUNT):
        edge = pi * index / ORIENTATION_COUNT
        is_past_edge = y * cos(edge) - x * sin(edge) > -BIN_EDGE_TOLERANCE
        cumulative.append(F.avg_pool2d(magnitude * is_past_edge, FEATURE_PATCH_PX))
    later_bins = [*cumulative[1:], torch.zeros_like(cumulative[0])]
    histogram = (torch.cat(cumulative, 1) - torch.cat(later_bins, 1)).relu()
    return histogram / ((histogram * histogram).sum(1, keepdim=True) + 1e-10).sqrt()


def compute_features(image: Tensor) -> Tensor:
    """Return each patch's mean and variance of R, G and B and its orientation histogram, (N, 14, H/8, W/8)."""
    mean = F.avg_pool2d(image, FEATURE_PATCH_PX)
    deviation = image - F.interpolate(mean, scale_factor=float(FEATURE_PATCH_PX))
    variance = F.avg_pool2d(deviation * deviation, FEATURE_PATCH_PX)
    return torch.cat([mean, variance, compute_hog(image)], 1)


class Logistic(nn.Module):
    """A linear classifier on the square roots of each patch's features."""

    stride = FEATURE_PATCH_PX

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Conv2d(FEATURE_COUNT, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map RGB in [0, 1] of shape (N, 3, H, W) to road logits of shape (N, 1, H, W), constant in each patch."""
        return F.interpolate(self.linear(compute_features(image).sqrt()), scale_factor=float(FEATURE_PATCH_PX))

    @torch.no_grad()
    def fit(self, samples: Iterable[tuple[Tensor, np.ndarray, np.ndarray]]) -> None:
        """Solve for the coefficients with scikit-learn, with balanced class weights.

        Raises:
            DataError: The patches are all road or all background.
        """
        from sklearn.linear_model import LogisticRegression  # slow to import

        feature_rows, label_rows = [], []
        patch_count = 0
        for image, road, valid in samples:
            is_valid_patch = classify_patches(valid, np.ones_like(valid), FEATURE_PATCH_PX)
            features = compute_features(image).sqrt()[0].permute(1, 2, 0)  # (H/8, W/8, 14)
            feature_rows.append(features.cpu().numpy()[is_valid_patch])
            label_rows.append(classify_patches(road, valid, FEATURE_PATCH_PX)[is_valid_patch])
            patch_count += len(label_rows[-1])
            if patch_count >= MAX_PATCH_COUNT:
                break
        labels = np.concatenate(label_rows)
        if labels.all() or not labels.any():
            raise DataError("the logistic baseline needs 8x8 patches of both road and background; check the labels")
        regression = LogisticRegression(class_weight="balanced", max_iter=1000)
        regression.fit(np.concatenate(feature_rows).astype(float), labels)
        weight = torch.tensor(regression.coef_)[..., None, None]
        self.linear.load_state_dict({"weight": weight, "bias": torch.tensor(regression.intercept_)})
