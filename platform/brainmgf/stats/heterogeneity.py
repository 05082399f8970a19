"""Test whether a score differs between groups of recordings, such as sites."""

from dataclasses import dataclass

import numpy as np

from brainmgf.stats.estimates import Estimate, estimate_bounded_metric
from brainmgf.stats.jackknife import GroundTruth, Jackknife, Scores

_MIN_CONTRAST_COUNT = 3


@dataclass(frozen=True)
class Heterogeneity:
    estimates: dict[str, Estimate]  # of the primary metric, in each group that is large enough
    p: float


def compare_groups(scores: Scores, groups: np.ndarray) -> Heterogeneity | None:
    """Run an F test of equal scores. `groups` has a name for each row of the cohort.

    A small group's own jackknife variance is noisy and falls as its score rises, so the variance
    per independent contrast is pooled over the groups.
    """
    from scipy.special import fdtrc

    ground_truth, target = scores.ground_truth, scores.ground_truth.target
    scored_units, estimates, moments = np.unique(ground_truth.units[scores.rows]), {}, []
    for group in np.unique(groups[scores.rows]):
        rows = scores.rows[groups[scores.rows] == group]
        if ground_truth.count_contrasts(rows) < _MIN_CONTRAST_COUNT or not target.can_score(
            ground_truth.values[rows]
        ):
            continue
        scoring_groups = [
            repeat.select_rows(groups[repeat.rows] == group) for repeat in scores.by_repeat
        ]
        value, leave_one_out_values, *_ = scores.compute_jackknife(
            target.primary_metric, scoring_groups
        )
        leave_one_out_values = leave_one_out_values[
            np.isin(scored_units, ground_truth.units[rows]) & np.isfinite(leave_one_out_values)
        ]
        jackknife = Jackknife(
            value, leave_one_out_values, ground_truth.count_contrasts(rows), scores.external
        )
        estimates[str(group)] = estimate_bounded_metric(
            jackknife, target.primary_metric, target.chance_level
        )
        degrees_of_freedom = len(leave_one_out_values) - 1
        moments.append(
            (
                value,
                degrees_of_freedom * leave_one_out_values.var(),
                _compute_precision(ground_truth, rows),
                degrees_of_freedom,
            )
        )
    if len(estimates) < 2:
        return None
    values, variances, precisions, group_dofs = np.transpose(moments)
    pooled_variance = max(np.average(variances * precisions, weights=group_dofs), 1e-12)
    squares = precisions @ np.square(values - np.average(values, weights=precisions))
    statistic = squares / (len(values) - 1) / pooled_variance
    return Heterogeneity(estimates, float(fdtrc(len(values) - 1, group_dofs.sum(), statistic)))


def _compute_precision(ground_truth: GroundTruth, rows: np.ndarray) -> float:
    """Return a number proportional to the inverse variance of the primary metric on `rows`."""
    units, y_true = ground_truth.units[rows], ground_truth.values[rows]
    if not ground_truth.target.class_count:
        return len(np.unique(units))
    counts = [
        len(np.unique(units[y_true == label])) for label in range(ground_truth.target.class_count)
    ]
    return float(1 / np.reciprocal(counts, dtype=float).sum())
