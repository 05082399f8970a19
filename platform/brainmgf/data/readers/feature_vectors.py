"""`layout: features`: a vector per recording, from its own file or its row of a shared table."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.readers.arrays import load_array
from brainmgf.data.readers.delimited import load_table
from brainmgf.data.readers.signal import Signal, Slice, UnreadableFileError
from brainmgf.data.table.ids import normalize_id
from brainmgf.errors import format_truncated_list

_ARRAY_EXTENSIONS = (".npy", ".npz", ".mat", ".gii", ".gii.gz")
_SIGNAL_OPTIONS = {"crop", "duration", "band", "t_r", "channels", "scale", "atlas"}
# FreeSurfer's aparcstats2table and asegstats2table head the ids with the measure's name.
_ID_HEADER = re.compile(
    r"(?i)|id|eid|index|unnamed: 0|(participant|subject|subj|sub)([\W_]?id)?"
    r"|[lr]h\.(aparc|ba_exvivo)\b.*|measure:.*"
)


@dataclass
class _FeatureTable:
    values: np.ndarray  # [rows, columns]
    column_labels: list[list[str]]  # each list has a label for every column
    row_labels: list[list[str]]

    def transpose(self) -> _FeatureTable:
        return _FeatureTable(self.values.T, self.row_labels, self.column_labels)


# A recording's features, the lists of text that may name them, and notes.
type _Selection = tuple[np.ndarray, list[list[str]], list[str]]


def read_feature_vector(path: Path, options: Modality) -> Signal:
    if inapplicable_options := sorted(
        _SIGNAL_OPTIONS & options.model_dump(exclude_defaults=True).keys()
    ):
        raise UnreadableFileError(
            f"{format_truncated_list(inapplicable_options)} cannot apply to `layout: features`. "
            "Remove it."
        )
    is_array = path.name.lower().endswith(_ARRAY_EXTENSIONS)
    values, name_lists, notes = (_select_from_array if is_array else _select_from_table)(
        path, options
    )
    if values.squeeze().ndim > 1 or not values.size:
        raise UnreadableFileError(
            f"it has the shape {list(values.shape)}, and `layout: features` needs one row or one "
            "column. If it has a row for each participant, name it in each of their rows of the "
            "cohort."
        )
    vector = np.array(values, float).ravel()
    names = next((n for n in reversed(name_lists) if len({*n}) == len(n) == len(vector)), None)
    if invalid_indices := np.flatnonzero(~np.isfinite(vector)).tolist():
        participant_suffix = (
            f" of {options.participant_ids[options.place]}" if isinstance(options, Slice) else ""
        )
        features = format_truncated_list(names[i] if names else i + 1 for i in invalid_indices)
        raise UnreadableFileError(
            f"the feature {features}{participant_suffix} is empty or infinite. Fill it in, or "
            "remove that feature or that recording."
        )
    if options.nodes not in (None, len(vector)):
        raise UnreadableFileError(
            f"it has {len(vector)} features, and the study has {options.nodes}. Give the same "
            "features."
        )
    return Signal(vector, "features", names=names, notes=notes)


def _select_from_array(path: Path, options: Modality) -> _Selection:
    file = load_array(path, options)
    if not isinstance(file.values, np.ndarray) or file.values.dtype.kind not in "fiub":
        raise UnreadableFileError("it holds no array of real numbers. Save a vector of features.")
    if not isinstance(options, Slice):
        return file.values, file.list_names([]), []
    axes = [axis for axis, size in enumerate(file.values.shape) if size == options.count]
    if len(axes) != 1:
        raise UnreadableFileError(
            f"it has the shape {list(file.values.shape)}, and {options.count} rows of the cohort "
            "name it. Exactly one axis must count those rows; otherwise save it as a table with "
            "ids."
        )
    stack = np.moveaxis(file.values, axes[0], 0)
    return file.select_slice(stack if stack.ndim > 1 else stack[:, None], options)


def _select_from_table(path: Path, options: Modality) -> _Selection:
    stat = path.stat()
    table = _load_feature_table(path, options.variable, stat.st_ctime_ns, stat.st_size)
    if isinstance(options, Slice):
        table, row_index, notes = _find_participant(table, options)
        return table.values[row_index], table.column_labels, notes
    return table.values, table.column_labels if len(table.values) == 1 else table.row_labels, []


@lru_cache(maxsize=1)  # a shared table is requested once per row; `_signature` detects a change
def _load_feature_table(path: Path, sheet: str | None, *_signature: int) -> _FeatureTable:
    table = load_table(path, Modality(variable=sheet))
    header = [table.columns] if table.columns else []
    return _split_id_columns(_FeatureTable(table.values, header, table.text_columns))


def _split_id_columns(table: _FeatureTable) -> _FeatureTable:
    """Return `table` with its numeric id or index columns as row labels, so that none is a feature."""
    values, header = table.values, next(iter(table.column_labels), None)
    is_id = np.zeros(values.shape[1], bool)
    if header:
        is_id = np.array([bool(_ID_HEADER.fullmatch(name)) for name in header])
    elif values.shape[1] == 2 < len(values):
        is_id[0] = (np.diff(values[:, 0]) == 1).all()
    is_id &= (values % 1 == 0).all(0) & (values.shape[1] > 1)
    return _FeatureTable(
        values[:, ~is_id],
        [np.array(names)[~is_id].tolist() for names in table.column_labels],
        [[f"{value:.0f}" for value in column] for column in values.T[is_id]] + table.row_labels,
    )


def _find_participant(table: _FeatureTable, options: Slice) -> tuple[_FeatureTable, int, list[str]]:
    """Return `table` with a row per recording, the index of the row of `options`, and notes."""
    participant_id = options.participant_ids[options.place]
    key = normalize_id(participant_id)
    # Text labels, which are last, take precedence: a numeric column may be a row index.
    for candidate in (table, table.transpose()):
        for ids in reversed(candidate.row_labels):
            matches = [i for i, text in enumerate(ids) if normalize_id(text) == key]
            if len(matches) == 1:
                return candidate, matches[0], []
            if options.place in matches and len(ids) == options.count:
                return candidate, options.place, [f"matched to row {options.place + 1} of its file"]
            if matches:
                raise UnreadableFileError(
                    f"it has {len(matches)} rows for {participant_id}. List its rows in the cohort "
                    "in the same order, or save a file for each session."
                )
    candidates = [t for t in (table, table.transpose()) if len(t.values) == options.count]
    if len(candidates) != 1 or candidates[0].row_labels:
        raise UnreadableFileError(
            f"it has no row with the id {participant_id}. Give it a column of the cohort's "
            f"participant ids, or exactly {options.count} rows in the cohort's order and no ids."
        )
    note = f"its file holds {options.count} recordings, taken in the table's order"
    return candidates[0], options.place, [note] if options.place == 0 else []
