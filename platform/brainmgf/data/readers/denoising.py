"""Filtering, scrubbing and confound regression of BOLD series, by nilearn."""

import numpy as np

from brainmgf.data.graphs.connectivity import find_varying_columns
from brainmgf.data.readers.signal import UnreadableFileError, describe_band, get_band_edges

_FILTER_PADDING = 33  # samples that the Butterworth filter adds to each end


def clean_series(
    series: np.ndarray,
    band: list[float | None],
    t_r: float,
    confounds: np.ndarray | None = None,
    sample_mask: np.ndarray | None = None,
) -> tuple[np.ndarray, list[str]]:
    """Filter `series` [volumes, nodes], regress out `confounds` and select `sample_mask`.

    Returns the values and the steps for the methods text. Constant columns become zero, where
    nilearn would leave noise.
    """
    from nilearn.signal import clean

    low, high = get_band_edges(band, 1 / t_r)
    confounds = confounds if confounds is not None and confounds.size else None
    if sample_mask is not None and len(sample_mask) == len(series):
        sample_mask = None
    if sample_mask is not None:
        series = _interpolate_scrubbed(series, sample_mask)
        confounds = None if confounds is None else _interpolate_scrubbed(confounds, sample_mask)
        sample_mask = sample_mask - sample_mask[0]
    if (low or high) and len(series) <= _FILTER_PADDING:
        raise UnreadableFileError(
            f"it has {len(series)} samples, too few to filter. Set `band: [null, null]`."
        )
    is_varying = find_varying_columns(series)
    values = clean(
        series[:, is_varying],
        detrend=False,
        confounds=confounds,
        sample_mask=sample_mask,
        high_pass=low,
        low_pass=high,
        t_r=t_r,
    )
    cleaned_series = np.zeros((len(values), len(is_varying)))
    cleaned_series[:, is_varying] = values
    return cleaned_series, [describe_band(low, high)] if low or high else []


def compute_degrees_of_freedom(volume_count: int, band: list[float | None], t_r: float) -> int:
    """Return `volume_count` times the fraction of the range up to Nyquist that `band` passes."""
    low, high = get_band_edges(band, 1 / t_r)
    return round(volume_count * 2 * t_r * ((high or 0.5 / t_r) - (low or 0)))


def _interpolate_scrubbed(values: np.ndarray, sample_mask: np.ndarray) -> np.ndarray:
    """Return the volumes from the first to the last of `sample_mask`, with cubic splines in gaps.

    nilearn 0.14 intends the same, but does not interpolate volume i if volume n - 1 - i is
    scrubbed too, and the filter then spreads that spike over the retained volumes.
    """
    from scipy.interpolate import CubicSpline

    if len(sample_mask) < 2:
        raise UnreadableFileError("all its volumes are scrubbed. Remove it from the cohort.")
    interpolated = CubicSpline(sample_mask, values[sample_mask])(
        np.arange(sample_mask[0], sample_mask[-1] + 1)
    )
    interpolated[sample_mask - sample_mask[0]] = values[sample_mask]
    return interpolated
