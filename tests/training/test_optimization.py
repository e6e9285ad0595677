from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from roadseg.evaluation.metrics import compute_metrics, count_overlap
from roadseg.networks.fpn import FPN
from roadseg.training.losses import BCEDiceLoss, mask_invalid_pixels
from roadseg.training.metrics import OverlapMetrics
from roadseg.training.optim import WarmupDecayLR, create_parameter_groups
from roadseg.training.shampoo import Shampoo, approximate_inverse_roots, compute_inverse_roots
from roadseg.training.split_batch import SplitBatchExecutor, uses_random_numbers


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def test_cross_entropy_gradient_at_logit_zero_is_symmetric():
    logits = torch.zeros(2, requires_grad=True)
    BCEDiceLoss(dice_weight=0)(logits, torch.tensor([0.0, 1.0])).backward()
    assert logits.grad.tolist() == [0.25, -0.25]


def test_invalid_pixels_change_neither_loss_nor_gradient():
    torch.manual_seed(0)
    logits, mask, valid = torch.randn(50, requires_grad=True), torch.rand(50), torch.arange(50) < 30
    loss = BCEDiceLoss()(*mask_invalid_pixels(logits, mask, valid))
    other_loss = BCEDiceLoss()(*mask_invalid_pixels(logits.where(valid, 9), mask.where(valid, 1), valid))
    loss.backward()
    assert loss == other_loss
    assert (logits.grad != 0).tolist() == valid.tolist()


@given(st.integers(0, 1000), st.integers(1, 53), st.integers(1, 37))
def test_device_metrics_equal_those_of_evaluate(seed, height, width):
    predicted, road, valid = np.random.default_rng(seed).random((3, height, width)) < [[[0.25]], [[0.27]], [[0.9]]]
    metric = OverlapMetrics()
    metric.update(*(torch.tensor(mask)[None, None] for mask in (predicted, road, valid)))
    expected = compute_metrics(count_overlap(predicted, road, valid))
    assert metric.compute() == {name: expected[name] for name in ("accuracy", "f1", "iou", "patch_f1")}


@pytest.mark.parametrize("thread_count", [1, 2])
def test_split_batch_optimizes_one_loss_over_both_halves(set_thread_count, thread_count):
    torch.manual_seed(0)
    set_thread_count(thread_count)
    network, images, mask = FPN([4, 6, 8]), torch.rand(9, 3, 32, 32), torch.rand(9, 1, 32, 32).round()
    references = [deepcopy(network) for _ in range(2)]
    logits = torch.cat([reference(half) for reference, half in zip(references, images.chunk(2), strict=True)])
    expected_loss = BCEDiceLoss()(logits, mask)
    expected_loss.backward()

    executor = SplitBatchExecutor(network)
    loss = BCEDiceLoss()(executor(images), mask)
    loss.backward()
    executor.close()

    assert torch.get_num_threads() == thread_count
    torch.testing.assert_close(loss, expected_loss)
    for actual, first, second in zip(*(model.parameters() for model in (network, *references)), strict=True):
        torch.testing.assert_close(actual.grad, first.grad + second.grad)
    for actual, first, second in zip(*(model.buffers() for model in (network, *references)), strict=True):
        torch.testing.assert_close(actual.float(), (first + second) / 2)


@pytest.mark.parametrize(("dropout_rate", "expected"), [(0, False), (0.5, True)])
def test_dropout_is_detected(dropout_rate, expected):
    assert uses_random_numbers(nn.Sequential(nn.Conv2d(3, 1, 1), nn.Dropout(dropout_rate))) == expected


def test_learning_rate_warms_up_and_decays_to_zero():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2)
    scheduler = WarmupDecayLR(optimizer, iter([0, 0.05, 0.525, 1]).__next__)
    rates = [scheduler.get_last_lr()[0]]
    for _ in range(3):
        optimizer.step()
        scheduler.step()
        rates.append(scheduler.get_last_lr()[0])
    assert rates == pytest.approx([0.02, 2, 1, 0])


def test_parameter_groups_follow_the_networks_attributes():
    network = nn.Module()
    network.pretrained, network.body, network.classifier = (nn.Conv2d(2, 2, 1) for _ in range(3))
    settings = {
        id(parameter): (group["lr"], group["weight_decay"], group["whiten"])
        for group in create_parameter_groups(network, lr=1, weight_decay=0.1)
        for parameter in group["params"]
    }
    assert settings[id(network.pretrained.weight)] == (0.05, 0.1, False)
    assert settings[id(network.body.weight)] == (1, 0.1, True)
    assert settings[id(network.body.bias)] == (1, 0, False)
    assert settings[id(network.classifier.weight)] == (1, 0.1, False)


def test_shampoo_fits_correlated_inputs_faster_than_adamw():
    final_losses = []
    for optimizer_class in (Shampoo, torch.optim.AdamW):
        torch.manual_seed(0)
        layer, target_layer = nn.Conv2d(12, 6, 3, bias=False), nn.Conv2d(12, 6, 3, bias=False).requires_grad_(False)
        optimizer = optimizer_class([{"params": layer.parameters(), "whiten": True}], weight_decay=0)
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 100)
            inputs = torch.randn(8, 1, 9, 9) + 0.05 * torch.randn(8, 12, 9, 9)
            loss = F.mse_loss(layer(inputs), target_layer(inputs))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        final_losses.append(loss.item())
    assert final_losses[0] < final_losses[1] / 3


@pytest.mark.parametrize(("rank", "magnitude"), [(5, 1e-6), (24, 1), (200, 1e3)])
def test_newton_schulz_roots_point_where_the_exact_ones_do(rank, magnitude):
    torch.manual_seed(0)
    factors = magnitude * torch.randn(3, 24, rank, dtype=torch.float64) * torch.logspace(0, -1.5, 24)[:, None]
    covariances = factors @ factors.mT
    roots = (function(covariances).flatten(1) for function in (approximate_inverse_roots, compute_inverse_roots))
    assert F.cosine_similarity(*roots).min() > 0.98
