import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from roadseg.data.patches import classify_patches
from roadseg.evaluation.metrics import compute_metrics, count_all
from roadseg.history import find_overfit_epoch

ALL_VALID = np.ones((37, 53), bool)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_scores_agree_with_scikit_learn_and_brute_force(seed):
    predicted, truth, valid = (
        np.random.default_rng(seed).random((3, 37, 53)) < np.array([0.03, 0.02, 0.8])[:, None, None]
    )
    result = compute_metrics(count_all(predicted, truth, valid))
    for key in ("accuracy", "precision", "recall", "f1", "iou"):
        reference_metric = getattr(metrics, f"{key.replace('iou', 'jaccard')}_score")
        assert result[key] == pytest.approx(reference_metric(truth[valid], predicted[valid]))
    assert result["background_accuracy"] == pytest.approx(1 - truth[valid].mean())
    near = np.abs(np.argwhere(predicted & valid)[:, None] - np.argwhere(truth & valid)).max(axis=2) <= 3
    assert result["relaxed_f1"] == pytest.approx(2 / (1 / near.any(1).mean() + 1 / near.any(0).mean()))


def test_empty_masks_score_one_only_if_both_are_empty():
    assert set(compute_metrics(count_all(~ALL_VALID, ~ALL_VALID, ALL_VALID)).values()) == {1}
    missed = compute_metrics(count_all(~ALL_VALID, ALL_VALID, ALL_VALID))
    assert set(missed.values()) == {0}


def test_a_patch_needs_more_than_a_quarter_of_its_valid_pixels():
    road = ~ALL_VALID
    road[:4, :32] = road[4, 16] = True  # 64 and 65 pixels
    road[32:34, 48:52] = True  # 8 of the corner's 25
    assert np.argwhere(classify_patches(road, ALL_VALID)).tolist() == [[0, 1], [2, 3]]


def test_cldice_ignores_width_and_penalizes_gaps():
    truth, thin = ~ALL_VALID, ~ALL_VALID
    truth[15:20], thin[16:19] = True, True
    assert compute_metrics(count_all(thin, truth, ALL_VALID))["cldice"] > 0.97
    thin[:, 26:] = False
    assert compute_metrics(count_all(thin, truth, ALL_VALID))["cldice"] == pytest.approx(2 / 3, abs=0.04)


@pytest.mark.parametrize(
    ("losses", "epoch"),
    [
        ([0.8863, 0.7758, 0.7335, 0.7245, 0.7248, 0.7271, 0.7150, 0.7203, 0.7380], 6),  # the paper's
        ([0.5, 0.303, 0.3, 0.305, 0.302, 0.306], None),
        ([0.5, 0.4, 0.45, 0.3, 0.35], None),
        ([0.3, 0.6, 0.302], None),
        ([1, 1.01, 1.03], 0),
        ([], None),
    ],
)
def test_overfit_epoch(losses, epoch):
    assert find_overfit_epoch(losses) == epoch
