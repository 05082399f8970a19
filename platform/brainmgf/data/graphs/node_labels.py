"""A modality's `names`: the table that gives its nodes' names, networks and positions."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.loader import Cohort
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.readers.text import detect_delimiter, read_lines, read_sheets, split_cells
from brainmgf.data.table.reader import MISSING_MARKERS
from brainmgf.errors import InputError, format_truncated_list

# Headings, without case or punctuation, in order of priority.
_NAME_HEADINGS = (
    "name",
    "roiname",
    "regionname",
    "names",
    "region",
    "label",
    "roi",
    "node",
    "channel",
)
_NUMBER_HEADINGS = ("index", "roilabel", "number", "id", "label", "roi", "node")
_NETWORK_HEADINGS = ("network", "networks", "networkname", "networklabel", "system")
_AXIS_HEADINGS = ("x y z", "r a s", "xmni ymni zmni", "mnix mniy mniz")
_NO_NETWORK = "other"
_SKIPPED_LINE = re.compile(r"\s*$|#[^,;\t]")  # a lone # heads a column of numbers

Columns = dict[str, list[str]]


@dataclass(frozen=True)
class NodeTable:
    """Node attributes, in the order of the graphs' nodes."""

    names: list[str]
    networks: list[str] | None
    positions: list[list[float]] | None  # mm: right, anterior, superior


def load_node_table(cohort: Cohort, modality: str) -> NodeTable | None:
    """Return None if the study sets no `names` for `modality`."""
    file, graphs = cohort.index.get_options(modality).names, cohort.graphs[modality].values()
    named_graph = next((graph for graph in graphs if graph.names), cohort.get_first_graph(modality))
    return read_node_table(Path(file), named_graph) if file else None


def read_node_table(path: Path, graph: Connectome) -> NodeTable:
    """Match rows to nodes by name or number if `graph` has those, and otherwise by order."""
    try:
        columns = _to_columns(_read_rows(path))
        names = _find_column(columns, _NAME_HEADINGS, is_numeric=False) or []
        order = _match_rows_to_nodes(
            names, _find_column(columns, _NUMBER_HEADINGS, is_numeric=True), graph
        )
        columns = {heading: [cells[i] for i in order] for heading, cells in columns.items()}
        networks = next(
            (columns[heading] for heading in _NETWORK_HEADINGS if heading in columns), None
        )
        return NodeTable(
            _deduplicate_names([names[i] for i in order]),
            networks and [_NO_NETWORK if _is_empty(network) else network for network in networks],
            _parse_positions(columns),
        )
    except UnreadableFileError as error:
        raise InputError(f"{path}: {error}") from None


def parse_network_names(names: list[str]) -> list[str] | None:
    """Return the network in each Schaefer parcel name, or None unless most names have one."""
    matches = [re.match(r"(?:\d+Networks_)?[LR]H_([A-Za-z]+)_(.+_)?\d+$", name) for name in names]
    if 2 * matches.count(None) >= len(names):
        return None
    return [match[1] if match else _NO_NETWORK for match in matches]


def _read_rows(path: Path) -> list[list[str]]:
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return list(next(filter(None, read_sheets(path).values()), {}).values())
        lines = [line.strip(" ") for line in read_lines(path) if not _SKIPPED_LINE.match(line)]
    except UnreadableFileError:
        raise UnreadableFileError("it is not a table. Give a CSV, TSV or xlsx file.") from None
    except Exception as error:  # openpyxl raises many types for a corrupt workbook
        cause = getattr(error, "strerror", None) or error
        raise UnreadableFileError(
            f"it cannot be read ({cause}). Fix the file or its path."
        ) from None
    delimiter = detect_delimiter(lines)
    rows = [row for row in split_cells(lines, delimiter) if any(row)]
    if delimiter or not rows:
        return rows
    if all(row[0].isdigit() for row in rows):
        return [[row[0], " ".join(cell for cell in row[1:] if not cell.isdigit())] for row in rows]
    is_grid = (
        len({*map(len, rows)}) == 1
        and _normalize_heading(rows[0][0]) in _NAME_HEADINGS + _NUMBER_HEADINGS
    )
    return rows if is_grid else split_cells(lines, "\t")  # a list, whose names may hold spaces


def _to_columns(rows: list[list[str]]) -> Columns:
    headings = [_normalize_heading(cell) for cell in rows[0]] if rows else []
    if {*headings} & {*_NAME_HEADINGS} and not rows[0][0].isdigit():
        rows = rows[1:]
    elif rows and all(len(row) > 1 and row[0].isdigit() for row in rows):
        headings = ["index", "name"]  # a lookup table, in which colours may follow
        rows = [row[:2] for row in rows]
    else:
        headings = ["name"]
    if any(any(row[len(headings) :]) for row in rows):
        raise UnreadableFileError(
            "it has columns without a known heading. Begin it with a line such as name,network,x,y,z, "
            "and put quotes around a name with the separator in it."
        )
    return {h: [row[i] if i < len(row) else "" for row in rows] for i, h in enumerate(headings)}


def _normalize_heading(cell: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", cell.casefold())


def _find_column(columns: Columns, headings: tuple[str, ...], is_numeric: bool) -> list[str] | None:
    """Return the first matching column. `label` and `roi` may head either numbers or names."""
    candidates = (columns[heading] for heading in headings if heading in columns)
    return next((cells for cells in candidates if all(map(str.isdigit, cells)) == is_numeric), None)


def _match_rows_to_nodes(
    names: list[str], numbers: list[str] | None, graph: Connectome
) -> list[int]:
    """Return the table row of each node of `graph`."""
    if not (names and all(names)):
        raise UnreadableFileError(
            "some nodes have no name. Give each one, in a column headed `name`."
        )
    if numbers and len({*numbers}) < len(numbers):
        raise UnreadableFileError("two of its rows have the same number. Number each node once.")
    graph_names, node_count = graph.names or [], graph.node_count
    if graph_names and graph_names != names:
        keys = (
            _normalize_names(names, graph.kind)
            if not all(map(str.isdigit, graph_names))
            else numbers or []
        )
        graph_keys = _normalize_names(graph_names, graph.kind)
        unmatched = [
            name for name, key in zip(graph_names, graph_keys, strict=True) if keys.count(key) != 1
        ]
        if not unmatched:
            return [keys.index(key) for key in graph_keys]
        if graph.kind == "eeg" or ({*graph_keys} & {*keys} and not graph_names[0].isdigit()):
            raise UnreadableFileError(
                f"the data name their nodes, and it does not list {format_truncated_list(unmatched)} once. Give each a "
                "row, spelt as in the data."
            )
    order = sorted(range(len(names)), key=lambda row: int(numbers[row]) if numbers else row)
    if numbers and len(order) == node_count + 1 and int(numbers[order[0]]) == 0:
        order = order[1:]  # the background of a label image
    if len(order) != node_count:
        raise UnreadableFileError(
            f"it names {len(order)} nodes, and the data have {node_count}. Give one row for each node, "
            "in the data's order, below a header with the column `name`."
        )
    return order


def _normalize_names(names: list[str], kind: str) -> list[str]:
    if kind == "eeg":
        from brainmgf.data.readers.eeg_channels import normalize_channel_names

        names = normalize_channel_names(names)
    return [name.casefold() for name in names]


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append the node number to repeated names, which atlases often have."""
    counts = Counter(names)
    return [f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(names, 1)]


def _is_empty(cell: str) -> bool:
    return not cell or cell.casefold() in MISSING_MARKERS


def _parse_positions(columns: Columns) -> list[list[float]] | None:
    axes = next(
        (
            axes_names.split()
            for axes_names in _AXIS_HEADINGS
            if {*axes_names.split()} <= columns.keys()
        ),
        None,
    )
    if axes is None:
        if {"x", "y", "z"} & columns.keys():
            raise UnreadableFileError(
                "it has only some of the columns x, y and z. Give all three, or none."
            )
        return None
    cells = [[cell.replace(",", ".").replace("−", "-") for cell in columns[axis]] for axis in axes]
    try:
        return np.asarray_chkfinite(cells, float).T.tolist()
    except ValueError:
        raise UnreadableFileError(
            f"not every cell of {format_truncated_list(axes)} is a number. Fill them in, or remove those columns."
        ) from None
