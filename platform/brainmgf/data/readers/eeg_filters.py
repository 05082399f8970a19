"""FIR filters for EEG: the passband of a modality, and the covariances of its filter bank."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import mne
import numpy as np
from scipy.signal import fftconvolve
from scipy.special import betainccinv

from brainmgf.config.schema import Modality
from brainmgf.data.readers.signal import Band, get_band_edges

DEFAULT_BAND = (1.0, 45.0)
FILTER_BANK = ((1.0, 4.0), (4.0, 8.0), (8.0, 13.0), (13.0, 30.0), (30.0, 45.0))
_MAINS_HZ = (50.0, 60.0)
_MAINS_FIT_SECONDS = 0.5
_MIN_MAINS_FRACTION = 0.2  # of a channel's variance; below it, the signal's transient dominates
_MAINS_FALSE_POSITIVE_RATE = 1e-7  # per channel of white noise
_MIN_TRANSITION_HZ = 2.0  # MNE's minimum
_MIN_BANDWIDTH_HZ = 1.0
_BLOCK_SIZE = 2**22  # values that are convolved at once, which bounds the temporary arrays


def resolve_passband(options: Modality, rate: float) -> Band:
    """Return `options.band`, or `DEFAULT_BAND` within the Nyquist limit if it is not set."""
    if options.band is None:
        return get_band_edges(list(_limit_to_nyquist(DEFAULT_BAND, rate)), rate)
    return get_band_edges(options.band, rate)


def list_filter_bank_bands(passband: Band, rate: float) -> list[Band]:
    """Return the parts of `FILTER_BANK` inside `passband`, or `passband` if there are none."""
    start, stop = passband[0] or 0, passband[1] or rate / 2
    overlaps = [(max(low, start), min(high, stop)) for low, high in FILTER_BANK]
    bands = [band for band in overlaps if band[1] - band[0] >= _MIN_BANDWIDTH_HZ]
    return [_limit_to_nyquist(band, rate) for band in bands] or [passband]


@dataclass(frozen=True)
class FirFilter:
    """MNE's default zero-phase filter or, with `suppress_mains`, one that no mains leaks through.

    MNE's transition band is 25% of the upper edge, so at 45 Hz it passes 60% of a 50 Hz amplitude.
    Its padding also reflects the mains into a step, whose transient is inside the passband.
    """

    band: Band
    rate: float
    suppress_mains: bool

    @property
    def coefficients(self) -> np.ndarray:
        return _design_filter(self)

    def apply(self, segment: np.ndarray) -> np.ndarray:
        """Return `segment` [channels, samples] filtered."""
        padded_length, filtered = segment.shape[1] + len(self.coefficients), np.empty_like(segment)
        channel_count = max(1, _BLOCK_SIZE // padded_length)
        for start in range(0, len(segment), channel_count):
            block = segment[start : start + channel_count]
            before, after = (
                self._build_left_padding(block),
                self._build_left_padding(block[:, ::-1])[:, ::-1],
            )
            padded = np.hstack([before, block, after])
            filtered[start : start + channel_count] = fftconvolve(
                padded, self.coefficients[None], "valid", axes=1
            )
        return filtered

    def _build_left_padding(self, segment: np.ndarray) -> np.ndarray:
        """Return the padding that precedes `segment`: its reflection, with the mains continued."""
        pad_length = len(self.coefficients) // 2
        # MNE's odd reflection adds a step, whose transient would fill a segment shorter than the filter.
        parity: Literal["even", "odd"] = "even" if segment.shape[1] <= 2 * pad_length else "odd"
        head = segment[:, : pad_length + 1]

        def reflect(values: np.ndarray) -> np.ndarray:
            widths = (0, 0), (pad_length, 0)
            return np.pad(values, widths, "reflect", reflect_type=parity)[:, :pad_length]

        if not self.suppress_mains or (amplitudes := _fit_mains(segment, self.rate)) is None:
            return reflect(head)
        mains = amplitudes @ _build_mains_basis(np.arange(-pad_length, head.shape[1]), self.rate)
        return reflect(head - mains[:, pad_length:]) + mains[:, :pad_length]


@lru_cache(maxsize=64)
def _design_filter(fir: FirFilter) -> np.ndarray:
    (low, high), rate = fir.band, fir.rate
    width: float | str = "auto"
    if fir.suppress_mains and high and _MIN_TRANSITION_HZ <= _MAINS_HZ[0] - high < 0.25 * high:
        width = min(_MAINS_HZ[0], rate / 2) - high
    return mne.filter.create_filter(None, rate, low, high, h_trans_bandwidth=width, verbose="error")


def _fit_mains(segment: np.ndarray, rate: float) -> np.ndarray | None:
    """Return each channel's weights on `_build_mains_basis`, or None if no channel starts with mains."""
    window = segment[:, : round(_MAINS_FIT_SECONDS * rate)]
    basis, trend, pseudoinverse = _build_mains_regression(window.shape[1], rate)
    residual_degrees = window.shape[1] - len(basis) - len(trend)
    if not len(basis) or residual_degrees < 1:
        return None
    noise_fraction = betainccinv(len(basis) / 2, residual_degrees / 2, _MAINS_FALSE_POSITIVE_RATE)
    min_fraction = max(_MIN_MAINS_FRACTION, noise_fraction)
    weights = window @ pseudoinverse
    mains = weights[:, : len(basis)] @ basis
    detrended = window - weights[:, len(basis) :] @ trend
    has_mains = np.square(mains).sum(1) > min_fraction * np.square(detrended).sum(1)
    return weights[:, : len(basis)] * has_mains[:, None] if has_mains.any() else None


@lru_cache(maxsize=16)
def _build_mains_regression(sample_count: int, rate: float) -> tuple[np.ndarray, ...]:
    """Return the mains basis, a linear trend's basis, and the pseudoinverse of both."""
    basis = _build_mains_basis(np.arange(sample_count), rate)
    trend = np.stack([np.ones(sample_count), np.linspace(-1, 1, sample_count)])
    return basis, trend, np.linalg.pinv(np.vstack([basis, trend]), rtol=1e-2)


def _build_mains_basis(sample_indices: np.ndarray, rate: float) -> np.ndarray:
    """Return [terms, samples]: a cosine and a sine for each mains frequency below Nyquist."""
    frequencies = [hertz for hertz in _MAINS_HZ if hertz < rate / 2]
    phases = 2 * np.pi * np.outer(frequencies, sample_indices / rate)
    return np.vstack([np.cos(phases), np.sin(phases)])


def _limit_to_nyquist(band: tuple[float, float], rate: float) -> Band:
    """Open the upper edge of `band` if no transition band fits below the Nyquist frequency."""
    low, high = band
    return low, high if high + _MIN_BANDWIDTH_HZ <= rate / 2 else None
