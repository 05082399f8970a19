"""ComBat's parametric empirical Bayes estimates (Johnson et al. 2007; Fortin et al. 2018)."""

import numpy as np

_TOLERANCE, _MAX_ITERATIONS = 1e-6, 100


def estimate_shift_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one site's mean and standard deviation per edge, shrunk towards those of all edges.

    Args:
        values: [the site's recordings, edges], in units of each edge's pooled standard deviation.
    """
    row_count, means, variances = len(values), values.mean(0), values.var(0, ddof=1)
    if len(means) < 2 or not (means.var() > 0 and variances.var() > 0):  # no prior to fit
        return means, np.ones_like(means)
    prior_mean, prior_variance = means.mean(), means.var(ddof=1)
    # An inverse gamma prior on the variance, by the method of moments.
    shape = 2 + variances.mean() ** 2 / variances.var(ddof=1)
    rate = variances.mean() * (shape - 1)
    variance = variances
    for _ in range(_MAX_ITERATIONS):
        shift = (row_count * prior_variance * means + variance * prior_mean) / (
            row_count * prior_variance + variance
        )
        squares = (row_count - 1) * variances + row_count * (means - shift) ** 2
        previous, variance = variance, (squares / 2 + rate) / (row_count / 2 + shape - 1)
        if np.abs(previous / variance - 1).max() < _TOLERANCE:
            break
    return shift, np.sqrt(variance)
