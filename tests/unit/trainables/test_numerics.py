"""Correlations, tangent space and metrics against NumPy, nilearn and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nilearn.connectome import ConnectivityMeasure
from sklearn import metrics as reference

from brainmgf.data.graphs.connectivity import compute_correlations
from trainables import metrics
from trainables.leave_one_out import LeaveOneOut
from trainables.preprocessing import features
from trainables.types import Graphs


def simulate_series(rng, samples, nodes):
    return rng.normal(size=(samples, nodes)) @ rng.normal(size=(nodes, nodes)) * 0.01 + 900


def standardise_columns(values):
    return (values - values.mean(0)) / values.std(0)


@pytest.mark.parametrize("samples", [12, 300])
def test_correlations_equal_numpy_and_nilearn(samples):
    values = simulate_series(np.random.default_rng(0), samples, 20)
    pearson, partial, _ = compute_correlations(values)
    expected = ConnectivityMeasure(kind="partial correlation").fit_transform(
        [standardise_columns(values)]
    )[0]
    np.testing.assert_allclose(pearson, np.corrcoef(values.T), atol=1e-6)
    np.testing.assert_allclose(partial, expected, atol=1e-6)


def test_a_constant_node_is_isolated_and_changes_no_other():
    values = simulate_series(np.random.default_rng(0), 50, 6)
    for with_constant, expected in zip(
        compute_correlations(np.insert(values, 2, 0.1, 1))[:2],
        compute_correlations(values),
        strict=False,
    ):
        np.testing.assert_array_equal(with_constant[2], np.eye(7)[2])
        np.testing.assert_allclose(
            np.delete(np.delete(with_constant, 2, 0), 2, 1), expected, atol=1e-7
        )


@pytest.mark.parametrize("samples", [15, 2000])
def test_tangent_space_equals_nilearn(samples):
    rng = np.random.default_rng(0)
    recordings = [standardise_columns(simulate_series(rng, samples, 10)) for _ in range(14)]
    graphs = Graphs(*map(np.array, zip(*map(compute_correlations, recordings), strict=True)))
    actual = features.compute_node_features(
        graphs, "tangent", features.fit_reference(graphs, "tangent", tuple(range(10)))
    )
    expected = ConnectivityMeasure(kind="tangent").fit(recordings[:10]).transform(recordings)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 0.1, 0.4, 0.5, 0.8, 1])), max_size=30)
)
def test_binary_metrics_equal_scikit_learn(pairs):
    labels, scores = np.array([(0, 0.3), (1, 0.3), *pairs]).T
    y_pred = scores >= 0.5
    expected = {
        "accuracy": reference.accuracy_score(labels, y_pred),
        "precision": reference.precision_score(labels, y_pred, zero_division=np.nan),
        "sensitivity": reference.recall_score(labels, y_pred),
        "specificity": reference.recall_score(labels, y_pred, pos_label=0),
        "f1": reference.f1_score(labels, y_pred),
        "auc": reference.roc_auc_score(labels, scores),
        "bce": reference.log_loss(labels, scores),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, y_pred),
        "average_precision": reference.average_precision_score(labels, scores),
    }
    actual = compute_all_metrics(metrics.BINARY_METRICS, labels, scores, y_pred)
    assert actual == pytest.approx(expected, nan_ok=True)


def compute_all_metrics(table, y_true, predictions, y_pred=None):
    """Return each metric of `table`, and assert that leaving out a unit equals deleting its row."""
    values = {}
    for name, metric in table.items():
        inputs = y_pred if metric.input_field == "calls" else predictions
        values[name] = metric.compute(y_true, inputs)
        leave_out = LeaveOneOut(np.r_[np.ones(len(y_true)), 0])
        extended = np.r_[y_true, y_true[:1]], np.concatenate([inputs, inputs[1:2]])
        assert metric.compute(*extended, leave_out)[0] == pytest.approx(values[name], nan_ok=True)
    return values


def test_multiclass_metrics_equal_scikit_learn():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 3, 40), rng.dirichlet(np.ones(3), 40)
    y_pred = scores.argmax(1)
    assert compute_all_metrics(metrics.MULTICLASS_METRICS, labels, scores, y_pred) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, y_pred),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, y_pred),
            "auc": reference.roc_auc_score(labels, scores, multi_class="ovr"),
            "average_precision": reference.average_precision_score(np.eye(3)[labels], scores),
            "bce": reference.log_loss(labels, scores),
        }
    )


def test_regression_metrics_equal_scikit_learn():
    y_true, predicted = 50 + np.random.default_rng(0).normal(size=(2, 40)).cumsum(0)
    assert compute_all_metrics(metrics.REGRESSION_METRICS, y_true, predicted) == pytest.approx(
        {
            "r": np.corrcoef(y_true, predicted)[0, 1],
            "r2": reference.r2_score(y_true, predicted),
            "mae": reference.mean_absolute_error(y_true, predicted),
            "rmse": reference.root_mean_squared_error(y_true, predicted),
        }
    )
    assert metrics.compute_correlation(y_true, np.full(40, 0.1)) == 0


def test_auc_of_one_label_is_undefined():
    assert np.isnan(metrics.compute_auc([1, 1], [0.2, 0.9]))
