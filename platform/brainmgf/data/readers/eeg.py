"""Preprocesses an EEG recording: channel selection, bad spans, re-referencing and filtering."""

from pathlib import Path
from typing import Any

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectivity import expand_to_all_nodes, find_varying_columns
from brainmgf.data.graphs.montages import MIN_CHANNEL_FRACTION
from brainmgf.data.readers.duration import describe_duration, get_duration_slice
from brainmgf.data.readers.eeg_channels import (
    Channel,
    create_missing_channel_error,
    find_channels,
    get_standard_positions,
    list_scalp_channels,
    normalize_channel_names,
    parse_channels,
)
from brainmgf.data.readers.eeg_filters import (
    FirFilter,
    list_filter_bank_bands,
    resolve_passband,
)
from brainmgf.data.readers.eeg_recording import (
    Recording,
    convert_fieldtrip,
    find_runs,
    open_recording,
)
from brainmgf.data.readers.eeg_reference import find_online_reference, read_reference_channels
from brainmgf.data.readers.signal import (
    Band,
    Signal,
    UnreadableFileError,
    describe_band,
    get_crop_slice,
    require_finite,
)
from brainmgf.errors import format_truncated_list

_MIN_FLAT_SECONDS = 0.05  # no connected electrode is constant for this long
_MIN_SPAN_SECONDS = 0.25
_WINDOW_SECONDS = 2.0
# For each `measure`: mne-connectivity's method, and its name in the methods text.
_SPECTRAL_MEASURES = {
    "coherence": ("coh", "coherence"),
    "imaginary_coherency": ("imcoh", "imaginary coherency"),
    "wpli": ("wpli", "wPLI"),
    "plv": ("plv", "phase-locking value"),
}
_PROJECTOR_KEY = "(projector)"  # in `Signal.references`, beside the channels' names


def read_eeg(path: Path, options: Modality) -> Signal:
    return _preprocess_recording(open_recording(path), options)


def read_fieldtrip(struct: dict[str, Any], options: Modality) -> Signal:
    return _preprocess_recording(convert_fieldtrip(struct), options)


def _preprocess_recording(recording: Recording, options: Modality) -> Signal:
    steps = []
    if options.event is not None:
        recording = recording.select_event(options.event)
        steps.append("limited to the annotated spans or epochs of the selected event")
    channels, rate = parse_channels(recording.labels, recording.types), recording.rate
    node_indices = _select_nodes(channels, options)
    nodes, rows = list(node_indices), list(node_indices.values())
    window = get_crop_slice(options.crop, recording.sample_count, rate, "s")
    values = np.ascontiguousarray(recording.read_samples(rows, window), dtype=float)
    bad_names = normalize_channel_names(recording.bad_channels)
    is_bad = np.array([any(map(channels[row].has_name, bad_names)) for row in rows])
    values[is_bad] = 0
    spans = _find_good_spans(recording, values, window)
    if not spans:
        raise UnreadableFileError("all of it is flat or marked bad. Remove it from the cohort.")
    bad_seconds = (values.shape[1] - _count_samples(spans)) / rate
    notes = []
    if is_bad.any():
        notes.append(f"marked bad: {format_truncated_list(np.array(nodes)[is_bad], 30)}")
    if bad_seconds >= _MIN_FLAT_SECONDS:
        notes.append(f"{bad_seconds:.1f} s flat or marked bad, not used")
    passband, fir, usable_spans = resolve_passband(options, rate), None, spans
    if options.measure == "correlation" and any(passband):
        fir = FirFilter(passband, rate, options.suppress_mains)
        if options.band:  # the default band must accept epochs of any length
            usable_spans = _drop_short_spans(spans, rate, len(fir.coefficients))
    usable_count = _count_samples(usable_spans)
    if short_span_seconds := (_count_samples(spans) - usable_count) / rate:
        notes.append(f"{short_span_seconds:.1f} s in spans shorter than the filter, not used")
    is_varying = np.any([find_varying_columns(values[:, span].T) for span in usable_spans], 0)
    for span in usable_spans:
        require_finite(values[:, span].T, nodes)
    selection = "chosen" if options.channels else "scalp"
    steps.append(
        f"reduced to the {selection} channels, without bad channels, bad spans and flat padding"
    )
    references = {name: channels[row].reference for name, row in node_indices.items()}
    if options.reference:
        online_index = find_online_reference(values[:, usable_spans[0]], nodes, is_varying, is_bad)
        if online_index is not None:
            is_varying[online_index] = True
            notes.append(
                f"{nodes[online_index]} is all zeros, and was taken as the online reference"
            )
        if [name.lower() for name in options.reference] == ["average"]:
            reference_name, reference = "their average", values[is_varying].mean(0)
        else:
            reference_name = format_truncated_list(normalize_channel_names(options.reference))
            reference = read_reference_channels(recording, channels, options.reference, window)
        values[is_varying] -= reference
        steps.append(f"referenced to {reference_name}")
        if len({*references.values()}) == 1:  # only a common reference cancels
            references = dict.fromkeys(nodes, reference_name)
    elif recording.projector_reference:
        references[_PROJECTOR_KEY] = recording.projector_reference
    values[~is_varying] = 0
    segments = [values[:, span] for span in usable_spans]
    for segment in segments:
        segment -= segment.mean(1, keepdims=True)  # so that epoch offsets do not count as signal

    sample_count = get_duration_slice(options.duration, usable_count, rate, "s").stop
    bands = list_filter_bank_bands(passband, rate)
    band_covariances = [
        _compute_covariance(
            _filter_segments(segments, FirFilter(band, rate, options.suppress_mains), sample_count)
        )
        for band in bands
    ]
    segments = _filter_segments(segments, fir, sample_count)
    steps += [describe_band(*passband)] if fir else []
    steps += describe_duration(options.duration)
    if options.measure != "correlation":
        series, step = _compute_spectral_connectivity(
            segments, rate, _resolve_spectral_band(passband, options, rate), options.measure
        )
        steps.append(step)
    else:
        series = (segments[0] if len(segments) == 1 else np.hstack(segments)).T
    gapless_starts = np.cumsum([0, *(_count_samples([span]) for span in usable_spans[:-1])])
    leading_spans = [s for s, i in zip(usable_spans, gapless_starts, strict=True) if s.start == i]
    positions = get_standard_positions()
    return Signal(
        series,
        "eeg",
        is_matrix=options.measure != "correlation",
        length=sample_count / rate,
        excluded_length=bad_seconds + short_span_seconds,
        unbroken=_count_samples(leading_spans) / rate,
        names=nodes,
        positions=[positions[name] for name in nodes] if positions.keys() >= {*nodes} else None,
        dropped=[channel.label for i, channel in enumerate(channels) if i not in rows],
        notes=notes,
        steps=steps,
        references=references,
        bands=[list(band) for band in bands],
        band_covariances=np.array(band_covariances, np.float32),
    )


def _filter_segments(
    segments: list[np.ndarray], fir: FirFilter | None, sample_count: int
) -> list[np.ndarray]:
    """Filter each segment separately, and return the first `sample_count` samples in total."""
    filtered = []
    for segment in segments:
        if sample_count > 0:
            output = fir.apply(segment) if fir else segment
            filtered.append(output[:, :sample_count])
        sample_count -= segment.shape[1]
    return filtered


def _compute_covariance(segments: list[np.ndarray]) -> np.ndarray:
    """Return the maximum-likelihood covariance of the concatenated `segments`."""
    sample_count = sum(segment.shape[1] for segment in segments)
    mean = sum(segment.sum(1) for segment in segments) / sample_count
    return sum(segment @ segment.T for segment in segments) / sample_count - np.outer(mean, mean)


def _resolve_spectral_band(passband: Band, options: Modality, rate: float) -> tuple[float, float]:
    """Return both edges for a spectral measure. The default band may end at the Nyquist limit."""
    low, high = passband
    high = high or (None if options.band else rate / 2 - 1)
    if not (low and high):
        raise UnreadableFileError(
            f"{options.measure} needs a band. Set `band: [low, high]` for this modality."
        )
    return low, high


def _select_nodes(channels: list[Channel], options: Modality) -> dict[str, int]:
    """Return each node's channel index, by name.

    A few requested channels may be absent, which is validated across the cohort.
    """
    requested_names = (
        normalize_channel_names(options.channels)
        if options.channels
        else list_scalp_channels(channels)
    )
    indices = find_channels(channels, requested_names)
    if len(indices) < MIN_CHANNEL_FRACTION * len({*requested_names}):
        raise create_missing_channel_error(
            channels, [name for name in requested_names if name not in indices]
        )
    if len(indices) < 2:
        raise UnreadableFileError("a graph needs two channels. List more as `channels:`.")
    return indices


def _count_samples(spans: list[slice]) -> int:
    return sum(span.stop - span.start for span in spans)


def _drop_short_spans(spans: list[slice], rate: float, tap_count: int) -> list[slice]:
    """Return the spans of at least `tap_count` samples. A shorter one would be mostly padding."""
    usable_spans = [span for span in spans if _count_samples([span]) >= tap_count]
    if 2 * _count_samples(usable_spans) < _count_samples(spans):
        median_seconds = np.median([_count_samples([span]) for span in spans]) / rate
        raise UnreadableFileError(
            f"its epochs or continuous spans, of about {median_seconds:.3g} s, are shorter than "
            f"the filter of {tap_count / rate:.3g} s that `band` needs. Filter the continuous "
            "recording before cutting it and set `band: [null, null]`, remove `band` for the "
            "default filter, give longer epochs, or use `measure: coherence`."
        )
    return usable_spans


def _find_good_spans(recording: Recording, values: np.ndarray, window: slice) -> list[slice]:
    """Return the continuous spans of `values` that are neither marked bad nor flat everywhere."""
    is_good = ~recording.build_mask(recording.bad_spans)[window]
    is_flat = (values[:, 1:] == values[:, :-1]).all(0)
    for start, stop in find_runs(is_flat):
        if stop - start >= _MIN_FLAT_SECONDS * recording.rate:
            is_good[start : stop + 1] = False
    boundaries = np.array(sorted(recording.boundaries), int) - window.start
    spans = list[slice]()
    for start, stop in find_runs(is_good):
        if stop - start >= _MIN_SPAN_SECONDS * recording.rate:
            inner_boundaries = boundaries[(boundaries > start) & (boundaries < stop)]
            edges = [start, *np.unique(inner_boundaries).tolist(), stop]
            spans += map(slice, edges, edges[1:], strict=False)
    return spans


def _compute_spectral_connectivity(
    segments: list[np.ndarray], rate: float, band: tuple[float, float], measure: str
) -> tuple[np.ndarray, str]:
    """Return the matrix of `measure` in `band`, and the step for the methods text."""
    from mne_connectivity import spectral_connectivity_epochs

    (low, high), (method, measure_name) = band, _SPECTRAL_MEASURES[measure]
    window_length = min(
        round(_WINDOW_SECONDS * rate), max(segment.shape[1] for segment in segments)
    )
    windows = [
        s[:, i : i + window_length]
        for s in segments
        for i in range(0, s.shape[1] - window_length + 1, window_length)
    ]
    if len(windows) < 3:
        raise UnreadableFileError(
            f"it is too short for {measure}, which needs three windows of {window_length / rate:g} "
            "s."
        )
    is_nonzero = np.any([window.any(1) for window in windows], 0)
    by_frequency = spectral_connectivity_epochs(
        np.array(windows)[:, is_nonzero],
        method=method,
        sfreq=rate,
        mode="fourier",
        fmin=low,
        fmax=high,
        verbose="error",
    ).get_data("dense")
    # Imaginary coherency changes sign with the order of a pair, so edges take its magnitude.
    lower = np.tril(np.abs(by_frequency).mean(-1), -1)
    step = (
        f"turned into absolute {measure_name} at "
        f"{low:g}-{high:g} Hz, over Hann windows of {window_length / rate:g} s"
    )
    return expand_to_all_nodes(lower + lower.T, is_nonzero), step
