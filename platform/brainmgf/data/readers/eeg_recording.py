"""Opens any EEG format as a `Recording`, through MNE."""

import filecmp
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mne
import numpy as np

from brainmgf.data.discovery.companion_files import list_header_references
from brainmgf.data.discovery.sidecars import find_sidecar
from brainmgf.data.readers.edf import EdfLayout
from brainmgf.data.readers.eeg_annotations import (
    Annotation,
    find_biosemi_restarts,
    list_raw_annotations,
    matches_event,
    read_events_table,
)
from brainmgf.data.readers.eeg_channels import normalize_channel_names, parse_channels
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.table.reader import read_table
from brainmgf.errors import format_truncated_list

_INSTALL_COMMAND = "`pip install 'brainmgf[eeg-formats]'`"


@dataclass
class Recording:
    """An EEG recording. Epochs and trials are concatenated, with a boundary between each pair."""

    labels: list[str]
    types: list[str]
    rate: float
    sample_count: int
    # Given channel indices and a sample window, returns a new array [channels, samples].
    read_samples: Callable[[list[int], slice], np.ndarray]
    boundaries: list[int] = field(default_factory=list)
    bad_spans: list[tuple[int, int]] = field(default_factory=list)
    bad_channels: list[str] = field(default_factory=list)
    # The sample intervals of each annotation description or epoch type.
    events: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    projector_reference: str = ""  # the reference after the projectors; empty if it is not known

    def add_annotations(self, annotations: list[Annotation]) -> None:
        for annotation in annotations:
            start = self._get_sample_index(annotation.onset)
            stop = self._get_sample_index(annotation.onset + annotation.duration)
            if annotation.is_boundary:
                self.boundaries.append(start)
            if annotation.is_bad:
                self.bad_spans.append((start, stop))
            self.events[annotation.description].append((start, stop))

    def build_mask(self, intervals: list[tuple[int, int]]) -> np.ndarray:
        mask = np.zeros(self.sample_count, bool)
        for start, stop in intervals:
            mask[start:stop] = True
        return mask

    def select_event(self, event: str) -> Recording:
        """Return the annotations or epochs that match `event`, concatenated."""
        descriptions = [name for name in self.events if matches_event(name, event)]
        if not descriptions:
            cause = f"no annotation or epoch is named {event}" if event else "its event is empty"
            raise UnreadableFileError(
                f"{cause}. Name one of its events: "
                f"{format_truncated_list(sorted(self.events), 20) or 'it has none'}."
            )
        # BrainVision gives a marker without a duration the length of one sample.
        intervals = [(a, b) for name in descriptions for a, b in self.events[name] if b - a > 1]
        if not intervals:
            raise UnreadableFileError(
                f"its annotations {event} have no duration, so the end of the condition is "
                "unknown. Give them durations, in the file or in events.tsv, or save epochs."
            )
        mask = self.build_mask(intervals)
        indices, runs = np.flatnonzero(mask), find_runs(mask)

        def read_selection(channels: list[int], window: slice) -> np.ndarray:
            first, last = indices[window][[0, -1]].tolist()
            parts = (slice(max(start, first), min(stop, last + 1)) for start, stop in runs)
            return np.hstack([self.read_samples(channels, p) for p in parts if p.start < p.stop])

        return replace(
            self,
            sample_count=len(indices),
            read_samples=read_selection,
            boundaries=indices.searchsorted(
                [*self.boundaries, *(start for start, _ in runs)]
            ).tolist(),
            bad_spans=find_runs(self.build_mask(self.bad_spans)[mask]),
            events={},
        )

    def _get_sample_index(self, seconds: float) -> int:
        # EEGLAB puts a boundary halfway between two samples, where `round` would go to the even one.
        return int(np.clip(math.floor(seconds * self.rate + 0.55), 0, self.sample_count))


def find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of true values in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def open_recording(path: Path) -> Recording:
    with mne.use_log_level("error"):
        is_edf = path.suffix.lower() in (".edf", ".bdf")
        source, annotations = _open_edf(path) if is_edf else (_open_with_mne(path), None)
        types = source.get_channel_types()
        if channels_path := find_sidecar(path, "channels"):
            _apply_channels_table(source, types, channels_path)
        # After the bad channels are known, so that no projector spreads their noise.
        if not all(projector["active"] for projector in source.info["projs"]):
            source.apply_proj()
        if isinstance(source, mne.BaseEpochs):
            recording = _convert_epochs(source, types)
        else:
            recording = _convert_raw(source, types)
            recording.add_annotations(annotations or list_raw_annotations(source))
            if events_path := find_sidecar(path, "events"):
                recording.add_annotations(read_events_table(events_path))
    recording.bad_channels = list(source.info["bads"])
    recording.projector_reference = _describe_projector_reference(source.info)
    return recording


def _convert_epochs(epochs: Any, types: list[str]) -> Recording:
    values, epoch_length = np.hstack(epochs.get_data()), len(epochs.times)
    starts = list(range(0, values.shape[1], epoch_length))
    recording = Recording(
        list(epochs.ch_names),
        types,
        epochs.info["sfreq"],
        values.shape[1],
        _create_array_reader(values),
        starts,
    )
    for start, code in zip(starts, epochs.events[:, 2], strict=True):
        for name in (name for name, value in epochs.event_id.items() if value == code):
            recording.events[name].append((start, start + epoch_length))
    return recording


def _convert_raw(raw: Any, types: list[str]) -> Recording:
    def read_samples(channels: list[int], window: slice) -> np.ndarray:
        """Read only `window` from disk, so that memory does not grow with the file's length."""
        values = raw.get_data(channels, window.start, window.stop, verbose="error")
        return values if values.flags.owndata else values.copy()

    boundaries = find_biosemi_restarts(raw)
    return Recording(
        list(raw.ch_names), types, raw.info["sfreq"], int(raw.n_times), read_samples, boundaries
    )


def _describe_projector_reference(info: Any) -> str:
    average_kind = mne.io.constants.FIFF.FIFFV_PROJ_ITEM_EEG_AVREF
    if any(projector["kind"] == average_kind for projector in info["projs"]):
        return "the average, by a projector"
    return "" if info["custom_ref_applied"] else "as recorded"


def convert_fieldtrip(struct: dict[str, Any]) -> Recording:
    """Convert a FieldTrip `struct`. MNE's reader needs a single trial and the variable's name."""
    labels = _get_string_list(struct, "label")
    trials = struct["trial"]
    # A cell with one trial loads as a bare array, whose rows are channels and not trials.
    trials = [trials] if isinstance(trials, np.ndarray) and trials.ndim == 2 else list(trials)
    if any(np.ndim(trial) != 2 or len(trial) != len(labels) for trial in trials):
        raise UnreadableFileError(
            f"its trials are not {len(labels)} channels x samples. Save raw FieldTrip data."
        )
    rate = struct.get("fsample")
    if rate is None:
        rate = 1 / np.median(np.diff(np.hstack(struct["time"])))
    types_by_label = dict.fromkeys(_get_string_list(struct.get("grad"), "label"), "meg")
    for part in (struct.get("hdr"), struct):
        label_types = zip(
            _get_string_list(part, "label"), _get_string_list(part, "chantype"), strict=False
        )
        types_by_label |= {
            label: channel_type.lower()
            for label, channel_type in label_types
            if channel_type != "unknown"
        }
    types = [types_by_label.get(label, "eeg") for label in labels]
    boundaries = np.cumsum([trial.shape[1] for trial in trials]).tolist()
    read_samples = _create_array_reader(trials[0] if len(trials) == 1 else np.hstack(trials))
    recording = Recording(labels, types, float(rate), boundaries[-1], read_samples, boundaries)
    trial_info = np.asarray(struct.get("trialinfo", []))
    if trial_info.dtype.kind in "fiu" and trial_info.size and trial_info.size % len(trials) == 0:
        codes = trial_info.reshape(len(trials), -1)[:, 0]
        for code, start, stop in zip(codes, [0, *boundaries], boundaries, strict=False):
            recording.events[f"{code:g}"].append((start, stop))
    return recording


def _get_string_list(struct: Any, name: str) -> list[str]:
    strings = struct.get(name, []) if isinstance(struct, dict) else []
    return [str(string).strip() for string in np.atleast_1d(strings)]


def _create_array_reader(values: np.ndarray) -> Callable[[list[int], slice], np.ndarray]:
    return lambda channels, window: values[channels, window]


def _open_edf(path: Path) -> tuple[Any, list[Annotation] | None]:
    """Return the Raw object and, if the file has pauses, the corrected annotations."""
    layout = EdfLayout.read_header(path)
    # MNE resamples slower channels, which is exact only for a preloaded file. Latin-1 decodes
    # any bytes, and the relevant annotations are ASCII.
    raw = mne.io.read_raw(path, preload=layout.has_several_rates, encoding="latin1")
    return raw, layout.read_gap_corrected_annotations(raw.info["sfreq"])


def _open_with_mne(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".vhdr", ".ahdr"):
        return mne.io.read_raw(
            path, overrides={"data_fname": _find_brainvision_data(path).absolute()}
        )
    if suffix == ".eeg" and (header := path.with_suffix(".vhdr")).exists():
        raise UnreadableFileError(
            f"it is the data of a BrainVision recording. List {header.name} instead."
        )
    if suffix == ".set":
        try:
            # Signals inside the .set itself would otherwise be held twice.
            return mne.io.read_raw_eeglab(path, preload=not path.with_suffix(".fdt").exists())
        except TypeError:  # raised by MNE for a file with epochs
            return mne.read_epochs_eeglab(path)
    if ".fif" in path.name.lower() and (content_type := mne.what(path)) not in ("raw", "unknown"):
        if content_type != "epochs":
            raise UnreadableFileError(
                f"it holds MNE's {content_type} data. Give the raw recording or its epochs."
            )
        return mne.read_epochs(path, proj=False)
    try:
        return mne.io.read_raw(path)
    except (RuntimeError, ImportError) as error:  # raised by MNE for a missing package
        if not re.search(r"(?i)install|required|any of the possible readers", str(error)):
            raise
        cause = " ".join(str(error).split()).split(". ")[0]
        raise UnreadableFileError(
            f"MNE could not open it ({cause}). Some formats need packages that {_INSTALL_COMMAND} "
            "adds."
        ) from None


def _find_brainvision_data(header: Path) -> Path:
    """Return the DataFile of `header` or, if the files were renamed, the one with its stem."""
    declared_path = [*list_header_references(header, "DataFile"), header.with_suffix(".eeg")][0]
    same_stem_path = header.with_suffix(declared_path.suffix)
    if not (declared_path.exists() or same_stem_path.exists()):
        raise UnreadableFileError(
            f"its data file {declared_path.name} is not beside it. Copy that there."
        )
    if (
        declared_path != same_stem_path
        and declared_path.exists()
        and same_stem_path.exists()
        and not filecmp.cmp(declared_path, same_stem_path, False)
    ):
        raise UnreadableFileError(
            f"it names {declared_path.name} as its data, and {same_stem_path.name} beside it holds "
            "other data. Fix its lines DataFile and MarkerFile, or move the wrong file away."
        )
    return declared_path if declared_path.exists() else same_stem_path


def _apply_channels_table(source: Any, types: list[str], path: Path) -> None:
    """Update the bad channels of `source`, and `types`, which most formats cannot store."""
    table = read_table(path, ["name"])
    if "status" in table:
        bad_names = normalize_channel_names(
            table["name"][table["status"].str.lower() == "bad"].tolist()
        )
        source.info["bads"] = [
            channel.label
            for channel in parse_channels(source.ch_names, types)
            if channel.label in source.info["bads"] or any(map(channel.has_name, bad_names))
        ]
    if "type" in table:
        types_by_name = dict(
            zip(table["name"].str.casefold(), table["type"].str.lower(), strict=True)
        )
        for i, label in enumerate(source.ch_names):
            channel_type = types_by_name.get(label.strip().casefold(), "n/a")
            if channel_type not in ("", "n/a") and (channel_type == "eeg") != (types[i] == "eeg"):
                # MNE's misc stands for "not known", and BIDS's for "not EEG".
                types[i] = channel_type.replace("misc", "other")
