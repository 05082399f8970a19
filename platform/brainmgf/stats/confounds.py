"""Test whether a score still depends on the target, given all confounds jointly.

This is the generalised covariance measure (Shah and Peters 2020): the mean product of the score's
and the target's residuals. It is valid if either of the two regressions is right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from brainmgf.stats.columns import Column
from brainmgf.stats.estimates import ALPHA, Estimate, estimate_bounded_metric
from brainmgf.stats.jackknife import GroundTruth, Scores
from brainmgf.stats.paired import centre_within_participants
from brainmgf.stats.selection import TermSelector

_PRIOR_SD = 3.0  # of a standardised logistic slope; keeps it finite where a category has one label
_MAX_LEVERAGE = 0.9


@dataclass(frozen=True)
class JointTest:
    """The result of the joint confound test.

    Args:
        names: the columns that could account for the score, strongest evidence first.
        partial_r: the correlation of the two residuals.
        p: two-sided. NaN if the columns need more terms than the cohort can support.
    """

    names: list[str]
    partial_r: float = math.nan
    p: float = math.nan

    @property
    def is_confounded(self) -> bool:
        return not (self.partial_r > 0 and self.p < ALPHA)


def run_joint_test(scores: Scores, columns: Sequence[Column]) -> JointTest | None:
    """Return None if no column could account for the score."""
    logits = scores.mean_logits
    # Differences between participants would hide a column that acts within them.
    screened = np.hstack([logits, centre_within_participants(scores)])
    selection = TermSelector(columns, scores.ground_truth, scores.rows).select_terms(screened)
    if not selection.names:
        return None
    if not selection.is_supported:
        return JointTest(selection.names)
    return JointTest(selection.names, *_test_residuals(scores, selection.basis))


def find_determining_columns(
    columns: Sequence[Column], ground_truth: GroundTruth, rows: np.ndarray
) -> list[str]:
    """Return the columns that each give the target of all `rows`."""
    y_true = ground_truth.values[rows]
    return [column.name for column in columns if column.select_rows(rows).determines_target(y_true)]


def compute_stratified_score(scores: Scores, column: Column) -> Estimate:
    """Return the primary metric within the groups of `column`, weighted by target variance."""
    ground_truth, target, scoring_groups = scores.ground_truth, scores.ground_truth.target, []
    groups = column.group_rows(len(np.unique(ground_truth.units[scores.rows])))
    group_ids = np.unique(groups[scores.rows])
    for repeat in scores.by_repeat:
        for subset in (repeat.select_rows(groups[repeat.rows] == group) for group in group_ids):
            if len(subset.rows) and (
                variance := target.encode_values(ground_truth.values[subset.rows]).var(0).sum()
            ):
                scoring_groups.append(subset._replace(weight=len(subset.rows) * variance))
    if not scoring_groups:
        return Estimate(math.nan)
    contrast_count = sum(
        ground_truth.count_contrasts(scores.rows[groups[scores.rows] == group])
        for group in group_ids
    )
    score = scores.compute_jackknife(target.primary_metric, scoring_groups)
    score = score._replace(contrast_count=min(contrast_count, score.contrast_count))
    return estimate_bounded_metric(score, target.primary_metric, target.chance_level)


def _test_residuals(scores: Scores, basis: np.ndarray) -> tuple[float, float]:
    """Return the partial correlation and its two-sided p, with a variance by independent unit."""
    from scipy.special import stdtr

    units = np.unique(scores.ground_truth.units[scores.rows], return_inverse=True)[1]
    target_residuals, weights = _regress_target(scores, basis)
    score_residuals, leverages = np.empty_like(target_residuals), np.empty_like(weights)
    for output, roots in enumerate(np.sqrt(weights).T):
        vectors, triangle = np.linalg.qr(basis * roots[:, None])
        logits = scores.mean_logits[:, output]
        fitted = basis @ np.linalg.solve(triangle, vectors.T @ (roots * logits))
        score_residuals[:, output], leverages[:, output] = (
            logits - fitted,
            np.square(vectors).sum(1),
        )
    if np.abs(score_residuals).max() <= 1e-6 * np.abs(scores.mean_logits).max():
        return 0.0, 1.0

    products = np.bincount(units, (target_residuals * score_residuals).sum(1))
    leverage = np.bincount(units, leverages.mean(1)).clip(max=_MAX_LEVERAGE)
    variance = (np.square(products - products.mean()) / (1 - leverage)).sum()
    variance *= 1 if scores.external else 2  # as for the jackknife
    # Units whose target the columns predict with certainty add no degrees of freedom.
    sizes = np.bincount(units, np.abs(target_residuals).sum(1))
    if not sizes.any():
        return 0.0, 1.0
    degrees_of_freedom = min(len(sizes) - basis.shape[1], sizes.sum() ** 2 / (sizes @ sizes) - 1)
    if degrees_of_freedom < 1:
        return math.nan, math.nan
    statistic = products.sum() / max(math.sqrt(variance), np.finfo(float).tiny ** 0.5)
    sign_test_p = 0.5**degrees_of_freedom  # if all products have the same sign
    norms = math.sqrt((weights * score_residuals**2).sum() * (target_residuals**2 / weights).sum())
    return float(products.sum() / norms), float(
        max(2 * stdtr(degrees_of_freedom, -abs(statistic)), sign_test_p)
    )


def _regress_target(scores: Scores, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the target's residuals and its relative variances, each [rows, outputs]."""
    target, y_true = scores.ground_truth.target, scores.ground_truth.values[scores.rows]
    encoded = target.encode_values(y_true).reshape(len(y_true), -1)
    if not target.class_count:
        return encoded - basis @ (basis.T @ encoded), np.ones_like(encoded)
    from sklearn.linear_model import LogisticRegression

    terms = basis[:, 1:] * math.sqrt(len(basis)) * _PRIOR_SD  # the default penalty is one
    model = LogisticRegression(solver="newton-cholesky").fit(terms, y_true)
    fitted = np.zeros((len(y_true), target.class_count))
    fitted[:, model.classes_] = model.predict_proba(terms)
    fitted = fitted[:, -target.output_count :]
    return encoded - fitted, (fitted * (1 - fitted)).clip(1e-9)
