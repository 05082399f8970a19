"""The closed-form models against scikit-learn and SciPy, for every kind of target."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy.linalg import logm
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from support.helpers import create_small_data, create_small_fit
from trainables.linear import kernel_ridge
from trainables.models.ridge import predict_labellings
from trainables.preprocessing import edges, features
from trainables.targets import BinaryTarget, MulticlassTarget, RegressionTarget
from trainables.training.batch_runner import run_batch
from trainables.types import Graphs, Split

ROWS = np.arange(30)
PARTICIPANT_IDS = np.r_[
    ROWS[:12] // 3, ROWS[12:20] // 2, ROWS[20:]
]  # of three, two and one recordings
TARGET_VALUES = {
    BinaryTarget(): ROWS % 2,
    MulticlassTarget(3): ROWS % 2 * (1 + ROWS // 2 % 2),
    RegressionTarget(): 40 + 10 * (ROWS % 2) + np.random.default_rng(0).normal(size=30),
}
SERIES = create_small_data()
DATA = {"eeg": Graphs(50 * SERIES["eeg"].pearson, SERIES["eeg"].pearson), "fmri": SERIES["fmri"]}
every_target = pytest.mark.parametrize(
    "target", TARGET_VALUES, ids=lambda target: type(target).__name__
)


def run_fit(model, target, data=DATA, labels=None):
    labels = TARGET_VALUES[target] if labels is None else labels
    split = Split(ROWS[:18], ROWS[18:24], ROWS[24:], labels, PARTICIPANT_IDS, target)
    fit = dataclasses.replace(create_small_fit(model), split=split)
    ((_, result),) = run_batch(data, [fit], torch.device("cpu"))
    assert result.status == "finished", result.error
    return split, result


def concatenate_edges(*blocks):
    """Return the upper triangles of `blocks`, each scaled to an equal part of a training variance of 1."""
    flat = [np.array([m[np.triu_indices(len(m), 1)] for m in block], float) for block in blocks]
    return np.hstack([values / np.sqrt(len(flat) * values[:24].var(0).sum()) for values in flat])


@every_target
def test_ridge_equals_scikit_learn_with_leave_one_participant_out(target):
    logs = [logm(0.7 * matrix.astype(float) + 0.3 * np.eye(12)) for matrix in DATA["fmri"].pearson]
    x = concatenate_edges(DATA["eeg"].pearson, logs)
    y = target.encode_values(TARGET_VALUES[target])[:24]
    held_out = [
        cross_val_predict(
            Ridge(penalty), x[:24], y, groups=PARTICIPANT_IDS[:24], cv=LeaveOneGroupOut()
        )
        for penalty in kernel_ridge.PENALTIES
    ]
    best = np.argmin([np.square(scores - y).sum() for scores in held_out])
    expected = Ridge(kernel_ridge.PENALTIES[best]).fit(x[:24], y).predict(x[24:])
    _, result = run_fit("ridge", target)
    assert result.fitted_parameters["penalty"] == kernel_ridge.PENALTIES[best]
    if target == RegressionTarget():
        np.testing.assert_allclose(result.test, expected, atol=1e-4)
        return
    # Logits are those scores times one positive slope, plus a bias for each label.
    logits = target.convert_to_logits(result.test)
    logits, expected = (a - a.mean(0) for a in (logits, expected))
    if target.output_count > 1:
        logits -= logits.mean(1, keepdims=True)
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=1e-4)


def test_held_out_score_is_relative_to_mean_of_other_participants():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 50)) / 7, rng.normal(size=30)
    x -= x.mean(0)
    solution = kernel_ridge.KernelRidge(x @ x.T, PARTICIPANT_IDS).solve_targets(y[None, :, None])
    for train_rows, test_rows in LeaveOneGroupOut().split(x, groups=PARTICIPANT_IDS):
        expected = (
            Ridge(solution.penalty[0]).fit(x[train_rows], y[train_rows]).predict(x[test_rows])
        )
        np.testing.assert_allclose(
            solution.held_out_scores[0, test_rows, 0], expected - y[train_rows].mean()
        )


def test_calibration_equals_logistic_regression_with_positive_slope():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.2).astype(int)
    scores = 0.1 * (y + rng.normal(size=4000))
    both = np.array([scores, -scores])[..., None]
    slope, bias = kernel_ridge.fit_calibration(
        BinaryTarget(), both, np.array([y, y], float)[..., None]
    )
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(scores[:, None], y)
    assert slope[0].item() == pytest.approx(expected.coef_.item(), rel=2e-3)
    assert bias[0].item() == pytest.approx(expected.intercept_.item(), rel=2e-3)
    assert 0 < slope[1].item() < 1
    assert BinaryTarget().convert_to_predictions(bias[1]).item() == pytest.approx(y.mean())


@every_target
def test_batched_label_vectors_equal_single_fits(target, monkeypatch):
    rng = np.random.default_rng(0)
    label_vectors = np.array(
        [TARGET_VALUES[target], *(rng.permutation(TARGET_VALUES[target]) for _ in range(4))]
    )
    fits = [run_fit("ridge", target, labels=labels) for labels in label_vectors]
    assert len({result.fitted_parameters["penalty"] for _, result in fits}) > 1
    monkeypatch.setattr("trainables.models.ridge._MAX_TARGETS_PER_CHUNK", 50)
    actual = predict_labellings(DATA, ["eeg", "fmri"], fits[0][0], label_vectors)
    np.testing.assert_allclose(actual, [result.test for _, result in fits], atol=1e-7)


def test_logarithms_and_gram_matrices_are_computed_once_for_a_cohort(monkeypatch):
    data, calls, original = create_small_data(), [], edges.extract_upper_triangles
    monkeypatch.setattr(
        edges, "extract_upper_triangles", lambda *a: calls.append(a) or original(*a)
    )
    run_fit("ridge", BinaryTarget(), data)
    gram = edges.get_cohort_edges(data["fmri"], "log").gram
    run_fit("ridge", RegressionTarget(), data)
    assert len(calls) == len(data) and edges.get_cohort_edges(data["fmri"], "log").gram is gram


@every_target
@pytest.mark.parametrize("model", ["linear", "global_mean"])
def test_linear_equals_scikit_learn_on_outer_training_set(model, target):
    blocks = [graphs.pearson for graphs in DATA.values()]
    if model == "global_mean":
        blocks = [
            np.triu(block, 1).sum((1, 2))[:, None, None] * np.ones((2, 2)) for block in blocks
        ]
    x, y = concatenate_edges(*blocks), TARGET_VALUES[target]
    _, result = run_fit(model, target)
    if target == RegressionTarget():
        expected = Ridge(1 / result.fitted_parameters["C"]).fit(x[:24], y[:24]).predict(x[24:])
    else:
        regression = LogisticRegression(C=result.fitted_parameters["C"], tol=1e-10, max_iter=5000)
        expected = regression.fit(x[:24], y[:24]).predict_proba(x[24:])
        expected = expected if target.output_count > 1 else expected[:, 1]
    np.testing.assert_allclose(result.test, expected, atol=2e-4)


@every_target
def test_chance_predicts_outer_training_set_prior(target):
    _, result = run_fit("chance", target)
    expected = target.encode_values(TARGET_VALUES[target][:24]).mean(0)
    np.testing.assert_allclose(result.test, [expected] * 6)


@pytest.mark.parametrize("model", ["linear", "tangent", "ridge", "plus"])
def test_validation_predictions_are_out_of_fold(model):
    """With more edges than recordings, any labels could be memorised."""
    data, rows = create_small_data(100, {"eeg": 20, "fmri": 30}), np.arange(100)
    labels = np.random.default_rng(0).permutation(rows % 2)
    split = Split(rows[:34], rows[34:94], rows[94:], labels, rows)
    fit = dataclasses.replace(create_small_fit(model), split=split)
    ((_, result),) = run_batch(data, [fit], torch.device("cpu"))
    assert split.target.compute_score(labels[split.valid], result.valid) < 0.72


@pytest.mark.parametrize("model", ["linear", "ridge", "global_mean", "plus"])
def test_identical_recordings_predict_prior(model):
    same = np.repeat(DATA["eeg"].pearson[:1], 30, 0)
    _, result = run_fit(model, BinaryTarget(), dict.fromkeys(DATA, Graphs(same, same)))
    np.testing.assert_allclose(result.test, 0.5, atol=1e-6)


@pytest.mark.parametrize("kind", ["tangent", "log"])
def test_device_features_equal_host_features(kind):
    graphs = dataclasses.replace(SERIES["fmri"], present=ROWS % 4 > 0)
    reference = features.fit_reference(graphs, kind, tuple(range(20)))
    np.testing.assert_allclose(
        features.compute_features_on_device(graphs, kind, reference, torch.device("cpu")),
        features.compute_node_features(graphs, kind, reference),
        atol=1e-5,
    )
