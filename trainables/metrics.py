"""Metrics, as fractions or in the target's units. An undefined metric is NaN.

Each function takes `y_true` and predictions. With `leave_out` it returns one value per left-out
participant or family, for the jackknife.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from trainables.leave_one_out import LeaveOneOut, count_smaller_keys

Value = Any  # a float, or an array with one value per left-out unit


def compute_accuracy(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(y_true == y_pred, leave_out)


def compute_precision(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(y_true == 1, leave_out, mask=y_pred == 1)


def compute_sensitivity(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(y_pred == 1, leave_out, mask=y_true == 1)


def compute_specificity(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(y_pred == 0, leave_out, mask=y_true == 0)


def compute_f1(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    true_positives = _compute_sum((y_true == 1) & (y_pred == 1), leave_out)
    return compute_ratio(
        2 * true_positives,
        _compute_sum(y_true == 1, leave_out) + _compute_sum(y_pred == 1, leave_out),
    )


def compute_balanced_accuracy(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    labels = np.union1d(y_true, [0, 1])
    return np.mean(
        [_compute_mean(y_pred == label, leave_out, mask=y_true == label) for label in labels], 0
    )


def compute_auc(
    y_true: ArrayLike, scores: ArrayLike, leave_out: LeaveOneOut | None = None
) -> Value:
    """Return the fraction of correctly ordered positive-negative pairs. A tie counts half."""
    is_positive, scores = np.asarray(y_true) == 1, np.asarray(scores)
    if leave_out is None:
        ordered_count = count_smaller_keys(scores, ~is_positive)[is_positive].sum()
    else:
        ordered_count = leave_out.count_ordered_pairs(is_positive, _rank_scores(scores))
    return compute_ratio(
        ordered_count, _compute_sum(is_positive, leave_out) * _compute_sum(~is_positive, leave_out)
    )


def compute_average_precision(
    y_true: ArrayLike, scores: ArrayLike, leave_out: LeaveOneOut | None = None
) -> Value:
    is_positive, ranks = np.asarray(y_true) == 1, _rank_scores(-np.asarray(scores))
    if leave_out is None:
        positives = np.bincount(ranks, is_positive)
        precision_sum = positives @ (positives.cumsum() / np.bincount(ranks).cumsum())
    else:
        precision_sum = leave_out.sum_precisions(is_positive, ranks)
    return compute_ratio(
        precision_sum,
        _compute_sum(is_positive, leave_out) * (_compute_sum(~is_positive, leave_out) > 0),
    )


def compute_cross_entropy(
    y_true: ArrayLike, probabilities: ArrayLike, leave_out: LeaveOneOut | None = None
) -> Value:
    """Return the mean cross-entropy, for any number of labels."""
    y_true, values = np.asarray(y_true, int), np.asarray(probabilities, float)
    values = values if values.ndim == 2 else np.stack([1 - values, values], 1)
    return _compute_mean(-compute_clipped_log(values[np.arange(len(y_true)), y_true]), leave_out)


def compute_correlation(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    """Return Pearson's r, or 0 if `y_pred` is constant."""
    std_product = np.sqrt(
        _compute_variance(y_true, leave_out) * _compute_variance(y_pred, leave_out)
    )
    r = np.nan_to_num(
        compute_ratio(_compute_covariance(y_true, y_pred, leave_out), std_product)
    ).clip(-1, 1)
    return np.where(_compute_variance(y_true, leave_out) > 0, r, np.nan)[()]


def compute_r2(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return 1 - compute_ratio(
        compute_mse(y_true, y_pred, leave_out), _compute_variance(y_true, leave_out)
    )


def compute_mae(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(np.abs(y_true - y_pred), leave_out)


def compute_rmse(
    y_true: np.ndarray, y_pred: np.ndarray, leave_out: LeaveOneOut | None = None
) -> Value:
    return np.sqrt(compute_mse(y_true, y_pred, leave_out))


def compute_mse(
    y_true: ArrayLike, y_pred: ArrayLike, leave_out: LeaveOneOut | None = None
) -> Value:
    return _compute_mean(np.square(np.subtract(y_true, y_pred)), leave_out)


def create_one_vs_rest_metric(metric: Callable[..., Value]) -> Callable[..., Value]:
    """Return the macro average of the binary `metric`, for scores [recordings, labels]."""

    def compute_macro_average(
        y_true: np.ndarray, scores: np.ndarray, leave_out: LeaveOneOut | None = None
    ) -> Value:
        return np.mean(
            [metric(y_true == i, column, leave_out) for i, column in enumerate(scores.T)], 0
        )

    return compute_macro_average


@dataclass(frozen=True)
class Metric:
    heading: str
    compute: Callable[..., Value]
    # The input of `compute`: predicted labels, scores whose order alone counts, or predictions.
    input_field: Literal["calls", "ranks", "values"]
    bounds: tuple[float, float] = (0, 1)
    lower_is_better: bool = False
    decimals: int = 3  # unused if `is_percentage`

    @property
    def range_width(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def is_percentage(self) -> bool:
        return self.bounds == (0, 1)

    @property
    def unit_suffix(self) -> str:
        """The text that follows `heading` in a caption."""
        return " (percent)" if self.is_percentage else ""

    def format_value(self, value: float, sign: str = "") -> str:
        """Format `value` for a table. Pass `sign="+"` for a difference."""
        if math.isnan(value):
            return "undefined"
        return (
            f"{100 * value:{sign}z.2f}"
            if self.is_percentage
            else f"{value:{sign}z.{self.decimals}f}"
        )

    def format_interval(self, low: float, high: float, sign: str = "") -> str:
        return (
            "undefined"
            if math.isnan(low)
            else f"{self.format_value(low, sign)} to {self.format_value(high, sign)}"
        )

    def get_ranking_key(self, value: float) -> float:
        """Return `value` rounded as in tables, and negated if `lower_is_better`."""
        rounded = math.nan if math.isnan(value) else float(self.format_value(value))
        return -rounded if self.lower_is_better else rounded


# The number of a target's metrics in Table 1. Append new metrics, so that no column moves.
PAPER_METRIC_COUNT = 7
BINARY_METRICS = {
    "accuracy": Metric("Accuracy", compute_accuracy, "calls"),
    "precision": Metric("Precision", compute_precision, "calls"),
    "sensitivity": Metric("Sensitivity", compute_sensitivity, "calls"),
    "specificity": Metric("Specificity", compute_specificity, "calls"),
    "f1": Metric("F1", compute_f1, "calls"),
    "auc": Metric("ROC-AUC", compute_auc, "ranks"),
    "bce": Metric(
        "BCE", compute_cross_entropy, "values", (0, math.inf), lower_is_better=True, decimals=4
    ),
    "balanced_accuracy": Metric("Balanced accuracy", compute_balanced_accuracy, "calls"),
    "average_precision": Metric("Average precision", compute_average_precision, "ranks"),
}
MULTICLASS_METRICS = {
    "accuracy": BINARY_METRICS["accuracy"],
    "balanced_accuracy": BINARY_METRICS["balanced_accuracy"],
    "auc": Metric("ROC-AUC", create_one_vs_rest_metric(compute_auc), "ranks"),
    "average_precision": Metric(
        "Average precision", create_one_vs_rest_metric(compute_average_precision), "ranks"
    ),
    "bce": Metric(
        "Cross-entropy",
        compute_cross_entropy,
        "values",
        (0, math.inf),
        lower_is_better=True,
        decimals=4,
    ),
}
REGRESSION_METRICS = {
    "r": Metric("r", compute_correlation, "ranks", bounds=(-1, 1)),
    "r2": Metric("R²", compute_r2, "values", bounds=(-math.inf, 1)),
    "mae": Metric("MAE", compute_mae, "values", bounds=(0, math.inf), lower_is_better=True),
    "rmse": Metric("RMSE", compute_rmse, "values", bounds=(0, math.inf), lower_is_better=True),
}


def compute_chance_auc_error(labels: np.ndarray) -> float:
    """Return the standard error of the AUC under the null hypothesis."""
    return math.sqrt((len(labels) + 1) / (12 * labels.sum() * (1 - labels).sum()))


def compute_sigmoid(logits: ArrayLike) -> np.ndarray:
    """Return the sigmoid in float64, so that confident predictions do not tie."""
    return np.exp(-np.logaddexp(0, -np.asarray(logits, dtype=float)))


def compute_clipped_log(probabilities: ArrayLike) -> np.ndarray:
    return np.log(np.asarray(probabilities, float).clip(np.finfo(float).eps))


def compute_ratio(numerator: Value, denominator: Value) -> Value:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _compute_sum(values: np.ndarray, leave_out: LeaveOneOut | None) -> Value:
    return values.sum(dtype=float) if leave_out is None else leave_out.sum_values(values)


def _compute_mean(
    values: np.ndarray, leave_out: LeaveOneOut | None, mask: np.ndarray | None = None
) -> Value:
    mask = np.ones(len(values)) if mask is None else mask
    return compute_ratio(_compute_sum(values * mask, leave_out), _compute_sum(mask, leave_out))


def _compute_covariance(a: np.ndarray, b: np.ndarray, leave_out: LeaveOneOut | None) -> Value:
    a, b = a - np.median(a), b - np.median(b)  # so that a constant is exactly 0
    return _compute_mean(a * b, leave_out) - _compute_mean(a, leave_out) * _compute_mean(
        b, leave_out
    )


def _compute_variance(values: np.ndarray, leave_out: LeaveOneOut | None) -> Value:
    return np.maximum(_compute_covariance(values, values, leave_out), 0)


def _rank_scores(scores: np.ndarray) -> np.ndarray:
    """Return dense ranks from 0, in rising order."""
    return np.unique(scores, return_inverse=True)[1]
