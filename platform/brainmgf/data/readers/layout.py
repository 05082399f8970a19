"""What an array is: a series, a matrix, a vector of edges, a long table, or in doubt.

A reader hands over a `Table` as it was saved. Nothing else decides what its rows and columns mean.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from brainmgf.config.schema import MAX_NODES, Modality
from brainmgf.data.readers import matrices as edges
from brainmgf.data.readers.duration import get_duration_slice
from brainmgf.data.readers.raveled import reject_edges_by_band, unravel_matrix
from brainmgf.data.readers.signal import Signal, UnreadableFileError, get_crop_slice, require_finite

_TIME_STEMS = r"t|tr|tp|(time ?(point|stamp)?|vol(ume)?|sample|frame|scan)s?"
_NODE_STEMS = r"roi|region|parcel|node|ch(an(nel)?)?|label|area|ic|comp(onent)?"
_DEFAULT_LABEL_STEMS = {"v", "x", "var", "col", "column", "unnamed:"}  # for any axis without names
_MAX_TEMPORAL_ELECTRODES = 10  # T7 and TP9 are no time points
_MIN_SMOOTHNESS_SIZE, _MAX_SMOOTHNESS_SIZE = 16, 64


@dataclass
class Table:
    """Numbers, with the words that stood above and beside them."""

    values: np.ndarray
    columns: list[str] | None = None
    rows: list[str] | None = None
    text_columns: list[list[str]] = field(default_factory=list)  # its columns of words

    @property
    def node_names(self) -> list[str] | None:
        """Of a matrix's nodes."""
        return _ignore_positional_labels(self.columns) or _ignore_positional_labels(self.rows)

    def transpose(self) -> Self:
        return replace(self, values=self.values.T, columns=self.rows, rows=self.columns)

    def select_columns(self, kept: list[int] | range) -> Self:
        columns = self.columns and [self.columns[i] for i in kept]
        return replace(self, values=self.values[:, kept], columns=columns)


def interpret_table(table: Table, options: Modality) -> Signal:
    """The series or matrix that a table holds. Raises where it holds neither, or could be both."""
    values = table.values.squeeze()
    if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or not values.size:
        raise UnreadableFileError(
            f"it holds {values.dtype} of shape {list(table.values.shape)}. Give real numbers: time "
            "x node, or a node x node matrix. Of three axes, one must count the rows of the "
            "cohort that name this file. If one counts frequency bands, save a file for each band."
        )
    if min(values.shape) > MAX_NODES and values.ndim == 2:
        raise UnreadableFileError(
            f"it is {_format_shape(values)}, and a graph may have {MAX_NODES} nodes."
        )
    table = replace(table, values=np.array(values, dtype=float))
    if values.ndim == 1:
        table = Table(table.values[:, None], text_columns=table.text_columns)
    signal = _parse_symmetric_matrix(table) or _parse_long_table(table)
    if signal is None:
        table = _drop_index_columns(table)
        if (
            table.values.shape[1] == 1
            and (square := unravel_matrix(table.values[:, 0], options)) is not None
        ):
            table = Table(square)
        signal = _parse_symmetric_matrix(table) or _parse_other_matrix(table, options)
    if signal is None:
        reject_edges_by_band(table.values, [table.columns, table.rows], options)
        return preprocess_series(_parse_series(table, options), options)
    if options.crop or options.duration or options.band or options.channels:
        raise UnreadableFileError(
            "it is a connectivity matrix. Remove crop, duration, band and channels."
        )
    if options.layout in ("time_by_node", "node_by_time"):
        raise UnreadableFileError("it is a connectivity matrix. Remove `layout:`.")
    if options.nodes not in (None, len(signal.values)):
        raise _create_node_count_error(signal.values, options)
    return signal


def preprocess_series(signal: Signal, options: Modality, kept: np.ndarray | None = None) -> Signal:
    """A series filtered, without the samples that are not `kept`, and cut to length."""
    values = signal.values
    if options.band and any(options.band):
        from brainmgf.data.readers.denoising import clean_series

        if not options.t_r:
            raise UnreadableFileError(
                "a series can be filtered only with `t_r:`, its seconds per sample."
            )
        require_finite(values, signal.names)
        values, signal.steps = clean_series(values, options.band, options.t_r, sample_mask=kept)
    elif kept is not None:
        values = values[kept]
    values = values[get_crop_slice(options.crop, len(values), 1, "samples")]
    signal.values = values[get_duration_slice(options.duration, len(values), 1, "samples")]
    if options.duration:
        signal.steps.append(f"limited to the first {options.duration:g} samples")
    signal.length = len(signal.values)
    return signal


def is_node_numbering(line: np.ndarray, rest: np.ndarray) -> bool:
    """Whether these are node numbers: whole and rising, and either consecutive or unlike the rest."""
    line = line[1:] if np.isnan(line[0]) else line
    steps = np.diff(line)
    if len(line) < 3 or not ((line % 1 == 0).all() and (steps > 0).all()):
        return False
    return bool((steps == 1).all() or (np.nan_to_num(rest) % 1).any())


def _parse_symmetric_matrix(table: Table) -> Signal | None:
    """Symmetric, or with one triangle filled."""
    values, names = table.values, table.node_names
    if len(values) != values.shape[1]:
        return None
    if table.rows and names and table.rows != names and sorted({*table.rows}) == sorted(names):
        values = values[[table.rows.index(name) for name in names]]
    whole = values if edges.is_symmetric(values) else edges.mirror_triangle(values)
    return None if whole is None else _create_matrix_signal(whole, names)


def _parse_long_table(table: Table) -> Signal | None:
    if found := edges.parse_edge_list(table.values, table.text_columns):
        return _create_matrix_signal(*found)
    return None


def _parse_other_matrix(table: Table, options: Modality) -> Signal | None:
    """A vector of edges, sources by more targets, or a matrix whose two directions differ."""
    values, (height, width) = table.values, table.values.shape
    if width == 1:
        return _create_matrix_signal(edges.parse_edge_vector(values[:, 0], options), None)
    if options.layout in ("upper_triangle", "lower_triangle"):
        raise UnreadableFileError(
            f"it is {_format_shape(values)}, and no vector of edges. Remove `layout:`."
        )
    if height != width and (square := edges.extract_leading_square(values)) is not None:
        names = table.rows or table.columns
        signal = _create_matrix_signal(square, names and names[: len(square)])
        signal.dropped = (table.columns or [])[len(square) :]
        signal.steps.append(f"cut to the {len(square)} regions that are both sources and targets")
        return signal
    if height != width:
        if options.layout == "matrix":
            raise UnreadableFileError(
                f"it is {_format_shape(values)}, and a matrix is square. Remove `layout:`."
            )
        return None
    if options.layout == "matrix" or (not options.layout and edges.is_nearly_symmetric(values)):
        signal = _create_matrix_signal((values + values.T) / 2, table.node_names)
        signal.steps.append("made symmetric by the mean of both directions")
        return signal
    alike = table.rows and table.rows == table.columns
    if not options.layout and (alike or edges.has_constant_diagonal(values)):
        raise UnreadableFileError(
            "it is a matrix that is not symmetric, and graphs here have no directions. To take the "
            "mean of both, set `layout: matrix` for this modality."
        )
    return None


def _create_matrix_signal(values: np.ndarray, names: list[str] | None) -> Signal:
    if np.isnan(values).any():
        empty = (np.isnan(values) | np.eye(len(values), dtype=bool)).all(0)
        values[empty] = values[:, empty] = 0  # a parcel outside the scan
    return Signal(values, is_matrix=True, names=names)


def _drop_index_columns(table: Table) -> Table:
    """Without the leading columns that count time or number the regions."""
    while table.values.shape[1] > 1 and not _is_increasing(table.values[:, -1]):
        first, rest = table.values[:, 0], table.values[:, 1:]
        named = table.columns and re.fullmatch(
            r"(?i)|t|index|unnamed: 0|(time ?(point|stamp)?|volume|sample|frame)s?(\W.*|_\w+)?",
            table.columns[0],
        )
        if not (named or _is_index(first, rest)):
            break
        table = table.select_columns(range(1, table.values.shape[1]))
    return table


def _is_index(column: np.ndarray, rest: np.ndarray) -> bool:
    """No signal rises at every single step, and none is whole and unique among fractions."""
    if _is_row_counter(column, rest) or _is_increasing(column):
        return True
    whole = len(column) > 4 and not (column % 1).any() and len(np.unique(column)) == len(column)
    return bool(whole and (np.nan_to_num(rest) % 1).any())


def _is_row_counter(column: np.ndarray, rest: np.ndarray) -> bool:
    if len(column) == rest.shape[1] and is_node_numbering(column, rest):
        return True
    steps = np.diff(column)
    return len(column) > 4 and bool((steps > 0).all()) and steps.max() <= 3 * steps.min()


def _is_increasing(column: np.ndarray) -> bool:
    return len(column) > 11 and bool((np.diff(column) > 0).all())


def _parse_series(table: Table, options: Modality) -> Signal:
    """As time x node. What nothing settles is left for `axes_in_doubt`, which sees all the files."""
    shape = table.values.shape
    above, beside = _classify_labels(table.columns), _classify_labels(table.rows)
    if options.layout:
        turn = options.layout == "node_by_time"
    elif options.nodes and shape[0] != shape[1] and options.nodes in shape:
        turn = shape[0] == options.nodes
    else:
        unnamed = _get_label_stems(table.columns) <= {"", *_DEFAULT_LABEL_STEMS}
        turn = (beside == "nodes" and unnamed) or (above == "time" and beside != "time")
    if turn:
        table = _drop_index_columns(table.transpose())
    names = (
        _ignore_positional_labels(table.columns)
        if _classify_labels(table.columns) != "time"
        else None
    )
    dropped = []
    if names:
        from brainmgf.data.readers.eeg_channels import select_node_columns

        kept = select_node_columns(names, options)
        if kept != list(range(len(names))):
            dropped = [name for i, name in enumerate(names) if i not in kept]
            table = table.select_columns(kept)
            names = table.columns
    elif options.channels:
        raise UnreadableFileError(
            "its columns have no names, so `channels:` cannot apply. Remove it."
        )
    values = table.values
    if options.nodes not in (None, values.shape[1]):
        raise _create_node_count_error(values.T if turn else values, options)
    if values.shape[1] > MAX_NODES:
        raise UnreadableFileError(
            f"it has {values.shape[1]} columns, and a graph may have {MAX_NODES} nodes. If it is "
            f"node x time, set `nodes: {len(values)}` for this modality."
        )
    if np.isnan(values[0]).any():
        values[:, np.isnan(values).all(0)] = 0  # a parcel outside the scan
    signal = Signal(values, names=names, dropped=dropped, transposed=turn)
    square = len(values) == values.shape[1]
    if not (options.layout or turn or above == "nodes" or (options.nodes and not square)):
        signal.smoothness = _compute_smoothness(values)
        if square or not names or _get_label_stems(names) <= _DEFAULT_LABEL_STEMS:
            signal.shape = list(values.shape)
    return signal


def _classify_labels(names: list[str] | None) -> Literal["nodes", "time", "either"]:
    """What a line of labels counts."""
    if not names:
        return "either"
    stems = _get_label_stems(names)
    if len(stems) > 1:
        return "nodes" if len({*names}) > len(names) / 2 else "either"
    (stem,) = stems
    if (
        re.fullmatch(rf"{_TIME_STEMS}|[-:. t]*:[-:. ]*|m?s", stem)
        and len(names) > _MAX_TEMPORAL_ELECTRODES
    ):
        return "time"
    return "nodes" if re.search(rf"(^|[\W_])({_NODE_STEMS})$", stem) else "either"


def _get_label_stems(names: list[str] | None) -> set[str]:
    return {re.sub(r"\d+", "", name).strip(" _-.#").casefold() for name in names or []}


def _ignore_positional_labels(names: list[str] | None) -> list[str] | None:
    plain = [name.lstrip("#") for name in names or []]
    counted = [[str(i + first) for i in range(len(plain))] for first in (0, 1)]
    return None if plain in counted else names


def _compute_smoothness(values: np.ndarray) -> list[float]:
    """Down the columns and along the rows: the squared change over three steps, to that over one.

    It is 1 for noise and up to 9 for a smooth signal, whatever the offsets.
    """
    if min(values.shape) < _MIN_SMOOTHNESS_SIZE:
        return []
    part = values[:_MAX_SMOOTHNESS_SIZE, :_MAX_SMOOTHNESS_SIZE]
    part = part - part.mean(0)
    part -= part.mean(1, keepdims=True)
    ratios = [
        np.mean((x[3:] - x[:-3]) ** 2) / np.mean((x[1:] - x[:-1]) ** 2) for x in (part, part.T)
    ]
    return [float(ratio) for ratio in ratios] if np.isfinite(ratios).all() else []


def _create_node_count_error(values: np.ndarray, options: Modality) -> UnreadableFileError:
    return UnreadableFileError(
        f"it is {_format_shape(values)}, and the study says nodes: {options.nodes}. "
        "Mend the file or the setting."
    )


def _format_shape(values: np.ndarray) -> str:
    return " x ".join(map(str, values.shape))
