"""XCP-D's parcel series, without the volumes that it marks as outliers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.derivatives import OUTLIERS_TABLE
from brainmgf.data.discovery.sidecars import read_metadata
from brainmgf.data.readers.layout import preprocess_series
from brainmgf.data.readers.repetition_time import resolve_repetition_time
from brainmgf.data.readers.signal import Signal, UnreadableFileError
from brainmgf.data.readers.tsv import read_records

# `denoising` adds the volumes that options such as --censor-between remove.
_OUTLIER_COLUMNS = ("framewise_displacement", "denoising")


def read_bids_series(
    reader: Callable[[Path, Modality], Signal], path: Path, options: Modality
) -> Signal:
    """Read `path` without its outliers, which XCP-D removes or interpolates, by mode."""
    if options.band or options.t_r:
        sidecar_value = read_metadata(path, "timeseries").get("RepetitionTime")
        t_r = resolve_repetition_time(sidecar_value, options.t_r)
        options = options.model_copy(update={"t_r": t_r})
    outliers_path = OUTLIERS_TABLE.find_file(path)
    if outliers_path is None:
        if unmatched_paths := OUTLIERS_TABLE.list_dependencies(path):
            raise UnreadableFileError(
                "no outliers table beside it has its entities, though there is "
                f"{unmatched_paths[0].name}. Copy the table of this run there, or move the others "
                "away."
            )
        return reader(path, options)
    is_outlier = _read_outlier_flags(outliers_path)
    sample_mask = np.flatnonzero(~is_outlier)
    signal = reader(path, options.model_copy(update=dict.fromkeys(["band", "crop", "duration"])))
    if len(signal.values) == len(sample_mask):
        if any([options.band, options.crop, options.duration]):
            signal = reader(path, options)
    elif len(signal.values) == len(is_outlier):
        signal = preprocess_series(signal, options, sample_mask)
        signal.steps.append("stripped of the volumes that XCP-D marks as motion outliers")
        signal.notes.append(f"{is_outlier.sum()} volumes scrubbed")
    else:
        raise UnreadableFileError(
            f"it has {len(signal.values)} volumes, and {outliers_path.name} lists "
            f"{len(is_outlier)}, of which {len(sample_mask)} are not outliers. Use the files of "
            "one XCP-D run."
        )
    signal.excluded_length = int(is_outlier.sum())
    return signal


def _read_outlier_flags(path: Path) -> np.ndarray:
    records = read_records(path)
    columns = [column for column in _OUTLIER_COLUMNS if records and column in records[0]]
    try:
        flags = np.array([[record[column] for record in records] for column in columns], float)
    except ValueError:
        flags = np.empty(0)
    if not flags.size or not np.isin(flags, (0, 1)).all():
        raise UnreadableFileError(
            f"its outliers table {path.name} needs a column {' or '.join(_OUTLIER_COLUMNS)} with 0 "
            "or 1 for each volume. Restore the file that XCP-D wrote."
        )
    return np.asarray(flags.any(0))
