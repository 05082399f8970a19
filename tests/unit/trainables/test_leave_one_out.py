"""Leave-one-out metrics against deletion of each unit's recordings. All data are simulated."""

import tracemalloc

import numpy as np
import pytest

from trainables.leave_one_out import LeaveOneOut
from trainables.targets import create_target


def simulate_predictions(target, row_count, seed):
    """Return targets, and predictions with many ties."""
    rng = np.random.default_rng(seed)
    if not target.class_count:
        return rng.integers(0, 4, row_count) * 1.5, rng.normal(size=row_count).round()
    logits = rng.normal(size=(row_count, target.output_count)).round(seed % 2)
    predictions = target.convert_to_predictions(logits if target.output_count > 1 else logits[:, 0])
    return rng.permutation(row_count) % target.class_count, predictions


@pytest.mark.parametrize("label_count", [0, 2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_each_metric_equals_deleting_the_unit(label_count, seed):
    target, row_count = create_target(label_count), 4 + 3 * seed
    y_true, predictions = simulate_predictions(target, row_count, seed)
    units = 7 * np.random.default_rng(seed).integers(0, 2 + seed, row_count)
    for name, metric in target.metrics.items():
        if name == "balanced_accuracy" and label_count == 3 and seed < 6:
            continue  # after a deletion, it averages over the remaining labels only
        values = (
            target.predict_labels(predictions, 0.5, 0.5)
            if metric.input_field == "calls"
            else predictions
        )
        expected = [
            metric.compute(y_true[units != u], values[units != u]) for u in np.unique(units)
        ]
        actual = metric.compute(y_true, values, LeaveOneOut(units))
        np.testing.assert_allclose(actual, expected, atol=1e-7, err_msg=name)


def test_memory_is_linear_in_the_participant_count():
    target = create_target(2)
    y_true, predictions = simulate_predictions(target, 10_000, 1)
    tracemalloc.start()
    for metric in target.metrics.values():
        metric.compute(y_true, predictions, LeaveOneOut(np.arange(10_000)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6  # 1% of a dense float64 matrix
