"""Intervals and p-values, all from the doubled jackknife variance over units.

The unit is the family where there is one, else the participant.
The jackknife keeps the trained models fixed, so it treats each unit as a test case only. Each is
also a training case for all other units, which under the null adds the same variance again.
No model was trained on an external cohort, so its variance is not doubled.
"""

import math
from typing import NamedTuple

import numpy as np

from brainmgf.stats.jackknife import Jackknife, Scores
from trainables.metrics import Metric

ALPHA = 0.05


class Estimate(NamedTuple):
    """A value with its 95% interval, which excludes the null iff the two-sided p < 0.05."""

    value: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan

    def subtract_constant(self, constant: float) -> Estimate:
        return Estimate(self.value - constant, self.low - constant, self.high - constant, self.p)


def compare_with_chance(scores: Scores) -> Estimate:
    """Return the primary metric's estimate, tested against its chance level."""
    target = scores.ground_truth.target
    return estimate_bounded_metric(
        scores.compute_jackknife(target.primary_metric), target.primary_metric, target.chance_level
    )


def estimate_bounded_metric(score: Jackknife, metric: Metric, null: float) -> Estimate:
    """Test `score` against `null`, as a proportion of the metric's range on the arcsine scale.

    Near a bound the jackknife variance vanishes, so the score counts there as `contrast_count`
    Bernoulli trials. Neither side of the interval is narrower, and p is no smaller, than the exact
    binomial result when all of them succeed.
    """
    from scipy.special import stdtr, stdtrit

    variance, degrees_of_freedom = _compute_variance(score.leave_one_out_values, score.external)
    if not (degrees_of_freedom and score.contrast_count and math.isfinite(score.value)):
        return Estimate(score.value)
    lower_bound, range_width = metric.bounds[0], metric.bounds[1] - metric.bounds[0]
    proportion, null = (
        np.clip((value - lower_bound) / range_width, 0, 1) for value in (score.value, null)
    )
    trial_weight = 1 / score.contrast_count
    effective_trials = (proportion * (1 - proportion) + trial_weight) / (
        variance / range_width**2 + trial_weight**2
    )
    angle, standard_error = math.asin(math.sqrt(proportion)), 0.5 / math.sqrt(effective_trials)
    margin = stdtrit(degrees_of_freedom, 1 - ALPHA / 2) * standard_error
    low, high = np.sin(np.clip([angle - margin, angle + margin], 0, math.pi / 2)) ** 2
    exact_limit = (ALPHA / 2) ** trial_weight
    low, high = min(low, exact_limit), max(high, 1 - exact_limit)
    p = 2 * stdtr(degrees_of_freedom, -abs(angle - math.asin(math.sqrt(null))) / standard_error)
    min_p = 2 * (null if proportion > null else 1 - null) ** score.contrast_count
    return Estimate(
        score.value,
        lower_bound + range_width * low,
        lower_bound + range_width * high,
        min(1, max(p, min_p)),
    )


def estimate_difference(first: Jackknife, second: Jackknife, metric: Metric) -> Estimate:
    """Return the estimate of `first` minus `second`, which must score the same units."""
    from scipy.special import stdtr, stdtrit

    value = first.value - second.value
    variance, degrees_of_freedom = _compute_variance(
        first.leave_one_out_values - second.leave_one_out_values, first.external
    )
    # Two scores that agree on all units may still differ on a new one.
    if metric.range_width < math.inf:
        variance += (metric.range_width / (degrees_of_freedom + 1)) ** 2
    if not (degrees_of_freedom and variance and math.isfinite(value)):
        return Estimate(value)
    standard_error = math.sqrt(variance)
    min_p = 0.5**degrees_of_freedom  # the sign test's p if all differences have the same sign
    margin = (
        stdtrit(degrees_of_freedom, 1 - ALPHA / 2) * standard_error if min_p < ALPHA else math.inf
    )
    low, high = max(value - margin, -metric.range_width), min(value + margin, metric.range_width)
    return Estimate(
        value, low, high, max(min_p, 2 * stdtr(degrees_of_freedom, -abs(value) / standard_error))
    )


def estimate_interval(score: Jackknife, metric: Metric) -> Estimate:
    """Return the interval of a bounded or unbounded `metric`, without a p-value."""
    lower_bound, upper_bound = metric.bounds
    if metric.range_width < math.inf:
        return estimate_bounded_metric(score, metric, lower_bound)._replace(p=math.nan)
    value, low, high, _ = estimate_difference(
        score, Jackknife(0, 0 * score.leave_one_out_values, 0), metric
    )
    return Estimate(value, max(low, lower_bound), min(high, upper_bound))


def adjust_holm(p: np.ndarray) -> np.ndarray:
    """Return Holm-adjusted p-values. A NaN stays NaN, and does not count as a test."""
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def compute_permutation_p(observed: float, null: np.ndarray) -> float:
    """Return the one-sided p. A NaN in `null` counts as at least `observed`."""
    if math.isnan(observed) or np.isnan(null).all():
        return math.nan
    return (1 + np.count_nonzero(~(null < observed - 1e-12))) / (1 + len(null))


def adjust_westfall_young(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Return step-down adjusted p-values. `null` is [variants, shared permutations].

    Holm's method would need `variants` times as many permutations to reach 0.05 at all.
    """
    order, adjusted = np.argsort(-observed), np.empty(len(observed))
    p = [
        compute_permutation_p(observed[i], null[order[rank:]].max(0))
        for rank, i in enumerate(order)
    ]
    adjusted[order] = np.maximum.accumulate(p)
    return adjusted


def _compute_variance(leave_one_out_values: np.ndarray, external: bool) -> tuple[float, int]:
    """Return the jackknife variance and its degrees of freedom."""
    leave_one_out_values = leave_one_out_values[np.isfinite(leave_one_out_values)]
    degrees_of_freedom = max(0, len(leave_one_out_values) - 1)
    factor = 1 if external else 2
    return (
        factor * degrees_of_freedom * float(leave_one_out_values.var())
        if degrees_of_freedom
        else math.nan
    ), degrees_of_freedom
