"""Band power and feature vectors across a cohort: shared bands, shared units, and their profile."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.readers.signal import format_bands
from brainmgf.utils.files import compute_digest
from trainables.preprocessing.vectors import compute_log_power

_MAX_AMPLITUDE_RATIO = 300  # volts, millivolts and microvolts differ by 1000
_PROFILED_FEATURE_COUNT = 256
_MAX_MEDIAN_Z = 8
_MIN_LOG_POWER_DEVIATION = 0.5  # so that a uniform study accepts another amplifier's gain


class FeatureProfile(BaseModel):
    """The study's mean and standard deviation of log band power, or of a file's features."""

    means: list[float]
    deviations: list[float]

    @classmethod
    def from_graphs(cls, graphs: Iterable[Connectome]) -> Self:
        values = np.array([_sample_features(graph) for graph in graphs])
        means, deviations = (
            [float(f"{value:.4g}") for value in row] for row in (values.mean(0), values.std(0))
        )
        return cls(means=means, deviations=deviations)

    def describe_outlier(self, graph: Connectome) -> str | None:
        """Return why `graph` is far outside the study's recordings, or None if it is not."""
        is_eeg = graph.vector is None
        deviations = np.maximum(self.deviations, _MIN_LOG_POWER_DEVIATION if is_eeg else 0)
        is_varying = deviations > 1e-3 * np.abs(self.means)  # `means` has four digits
        distances = (
            np.abs(_sample_features(graph) - self.means)[is_varying] / deviations[is_varying]
        )
        if not len(distances) or np.median(distances) <= _MAX_MEDIAN_Z:
            return None
        return (
            f"its {'log band power is' if is_eeg else 'features are'} a median of "
            f"{np.median(distances):.0f} standard deviations from the study's mean, so it seems to "
            "have other units"
        )


def align_filter_banks(graphs: dict[int, Connectome], paths: Mapping[int, Path]) -> list[str]:
    """Limit `graphs`, in place, to the bands that all sampling rates allow. Return the errors."""
    banks = [graph.bands for graph in graphs.values()]
    shared_count = 0
    while banks and all(
        shared_count < len(b) and b[shared_count] == banks[0][shared_count] for b in banks
    ):
        shared_count += 1
    if any(banks) and not shared_count:
        cause = (
            "it shares no frequency band with the other recordings. If it is a prepared graph, run "
            "`brainmgf prepare` on all of them again; otherwise resample it."
        )
        smallest_bank = min(banks, key=len)
        return group_errors(
            {paths[row]: cause for row in graphs if graphs[row].bands == smallest_bank}
        )
    if all(len(bands) == shared_count for bands in banks):
        return []
    limiting_bank = min(banks, key=lambda bands: (len(bands), bands[-1][1] or 0))
    for row, graph in graphs.items():
        if graph.bands == limiting_bank:
            shared_bands = format_bands(graph.bands[:shared_count])
            note = f"its sampling rate is lower, which limits the filter bank to {shared_bands}"
            graph = replace(graph, notes=[*graph.notes, note])
        graphs[row] = select_leading_bands(graph, shared_count)
    return []


def select_leading_bands(graph: Connectome, band_count: int) -> Connectome:
    if graph.band_covariances is None or band_count >= len(graph.bands):
        return graph
    return replace(
        graph,
        id=compute_digest(graph.id, "bands", band_count),
        bands=graph.bands[:band_count],
        band_covariances=graph.band_covariances[:band_count],
    )


def check_amplitude_units(graphs: Mapping[int, Connectome], paths: Mapping[int, Path]) -> list[str]:
    """Return an error for EEG recordings in another unit, which a model of power would learn."""
    amplitudes = {row: np.exp(np.median(_sample_features(g)) / 2) for row, g in graphs.items()}
    median_row = sorted(amplitudes, key=amplitudes.__getitem__)[len(amplitudes) // 2]
    cause = (
        f"its amplitude differs from that of {paths[median_row].name} by a factor of over "
        f"{_MAX_AMPLITUDE_RATIO}, so it seems to have another unit. Save all recordings in one unit, "
        "or remove the variants that use band power: band_power, filter_bank and brain_mgf_plus."
    )
    ratios = {row: amplitude / amplitudes[median_row] for row, amplitude in amplitudes.items()}
    return group_errors(
        {paths[row]: cause for row, r in ratios.items() if max(r, 1 / r) > _MAX_AMPLITUDE_RATIO}
    )


def _sample_features(graph: Connectome) -> np.ndarray:
    values = graph.vector
    if values is None:
        assert graph.band_covariances is not None
        values = compute_log_power(graph.band_covariances).ravel()
    count = min(len(values), _PROFILED_FEATURE_COUNT)
    return values[np.linspace(0, len(values) - 1, count).astype(int)]
