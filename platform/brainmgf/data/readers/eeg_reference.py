"""The option `reference`: which channels are re-referenced, and the signal subtracted from them."""

import numpy as np

from brainmgf.data.readers.eeg_channels import (
    Channel,
    create_missing_channel_error,
    find_channels,
    normalize_channel_names,
)
from brainmgf.data.readers.eeg_recording import Recording
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list

# Relative to the median channel's standard deviation. EDF stores zero as up to half a digital step.
_MAX_ZERO_OFFSET = 0.05
_USUAL_ONLINE_REFERENCES = {"Cz", "FCz", "CPz"}


def find_online_reference(
    segment: np.ndarray, nodes: list[str], is_varying: np.ndarray, is_bad: np.ndarray
) -> int | None:
    """Return the index of the channel that holds zeros because the others were measured from it.

    Of several such channels, at most one is the reference and the others are disconnected.
    """
    if (is_varying | is_bad).all() or not is_varying.any():
        return None
    tolerance = _MAX_ZERO_OFFSET * np.median(segment[is_varying].std(1))
    candidates = np.flatnonzero(~is_varying & ~is_bad & (np.abs(segment[:, 0]) <= tolerance))
    if len(candidates) > 1:
        candidates = candidates[[nodes[i] in _USUAL_ONLINE_REFERENCES for i in candidates]]
    return int(candidates[0]) if len(candidates) == 1 else None


def read_reference_channels(
    recording: Recording, channels: list[Channel], labels: list[str], window: slice
) -> np.ndarray:
    """Return the mean of the channels `labels` in `window`. Raises if one is absent or bad."""
    names = normalize_channel_names(labels)
    indices = find_channels(channels, names)
    if missing_names := [name for name in names if name not in indices]:
        raise create_missing_channel_error(channels, missing_names)
    bad_names = normalize_channel_names(recording.bad_channels)
    if bad_references := [
        name for name in names if any(map(channels[indices[name]].has_name, bad_names))
    ]:
        raise UnreadableFileError(
            f"its reference channel {format_truncated_list(bad_references)} is marked bad, and its "
            "noise would be subtracted from every node. Set `reference: average` or other "
            "channels, interpolate that channel, or remove the recording."
        )
    return recording.read_samples(list(indices.values()), window).mean(0, dtype=float)
