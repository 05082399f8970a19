"""Series and matrices in text files. A header or an index is never read as signal."""

import re
from pathlib import Path

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.readers.layout import Table, interpret_table, is_node_numbering
from brainmgf.data.readers.numeric_cells import (
    is_formatted_number,
    is_number,
    is_signal_with_units,
    normalize_number,
    reject_grouped_integers,
)
from brainmgf.data.readers.signal import Signal, UnreadableFileError
from brainmgf.data.readers.text import detect_delimiter, read_lines, read_sheets, split_cells
from brainmgf.errors import format_truncated_list, suggest_name

_MISSING_MARKERS = {
    "",
    "n/a",
    "na",
    "null",
    "#n/a",
    "#div/0!",
    "#value!",
    "#ref!",
    "#num!",
    "#name?",
}
_MAX_HEADER_LINES = 100


def read_text(path: Path, options: Modality) -> Signal:
    return interpret_table(load_table(path, options), options)


def load_table(path: Path, options: Modality) -> Table:
    """Return the numbers of a text file or a workbook as saved, with their headers."""
    if path.suffix.lower() == ".xlsx":
        return _load_sheet(path, options)
    lines = read_lines(path)
    if "# Number of network ROIs" in lines[0]:
        return _parse_afni_matrix(lines, options.variable)
    return _parse_table(lines)


def _load_sheet(path: Path, options: Modality) -> Table:
    sheets = {name: rows for name, rows in read_sheets(path).items() if rows}
    if options.variable and options.variable not in sheets:
        raise UnreadableFileError(
            f"it has no sheet {options.variable}. {suggest_name(options.variable, sheets)}"
        )
    if not options.variable:
        sheets = {name: rows for name, rows in sheets.items() if _has_numbers(rows)} or sheets
    if len(sheets) > 1 and not options.variable:
        raise UnreadableFileError(
            f"it has several sheets ({format_truncated_list(sheets)}). Name one with `variable:`."
        )
    rows = sheets.get(options.variable or next(iter(sheets), ""), {}).values()
    width = max(map(len, rows), default=0)
    return _parse_table(["\t".join(row) + "\t" * (width - len(row)) for row in rows])


def _has_numbers(rows: dict[int, list[str]]) -> bool:
    """Return whether any cell is a number, which excludes a sheet of comments."""
    return any(is_number(normalize_number(cell, True)) for row in rows.values() for cell in row)


def _parse_table(lines: list[str]) -> Table:
    lines = [line for line in lines if line.strip(" \t,;|")]
    if lines and re.fullmatch(r"[,\t]{1,2}0", lines[0]):  # pandas' header above one column
        del lines[0]
    delimiter = detect_delimiter(lines)
    while lines and _is_comment(_parse_cells(lines[-1:], delimiter)[0]):
        lines.pop()
    rows = _parse_cells(lines[:_MAX_HEADER_LINES], delimiter)
    first_data_row = _find_first_data_row(rows)
    width = len(rows[first_data_row])
    try:
        table = Table(
            np.loadtxt(lines[first_data_row:], delimiter=delimiter, comments=None, ndmin=2)
        )
        value_columns = list(range(width))
    except ValueError:  # non-numeric cells: parsing each cell is far slower, but can name the error
        reject_grouped_integers(split_cells(lines[first_data_row:], delimiter))
        body = _pad_rows(_parse_cells(lines[first_data_row:], delimiter))
        header_row = rows[first_data_row - 1] if first_data_row else []
        table, value_columns = _parse_numbers(body, header_row)
        width = len(body[0])
    header_candidates = [
        _parse_header(row, width, value_columns) for row in rows[:first_data_row][::-1]
    ]
    # The header has the most distinct cells, because a row of units repeats them.
    headers = [names for names in header_candidates if names and len({*names}) > 1]
    header = max(headers, key=lambda names: len({*names}), default=None)
    values = table.values
    if header is None and len(values) > 1 and is_node_numbering(values[0], values[1:]):
        header = ["" if np.isnan(value) else f"{value:.0f}" for value in values[0]]
        table.values, table.text_columns = values[1:], [column[1:] for column in table.text_columns]
    table.columns, table.rows = header, table.text_columns[-1] if table.text_columns else None
    return table


def _parse_afni_matrix(lines: list[str], name: str | None) -> Table:
    """Return the matrix `name`, or the first, from the output of 3dNetCorr or 3dTrackID.

    The format has the regions' names and numbers, and then a block for each measure.
    """
    node_count = int(lines[0].split()[1])
    heading_indices = [i for i, line in enumerate(lines) if re.fullmatch(r"#\s*\w+\s*", line)]
    block_starts = {lines[i].strip("# \t"): i + 1 for i in heading_indices}
    label_line_index = block_starts.pop("WITH_ROI_LABELS", None)
    if name and name not in block_starts:
        raise UnreadableFileError(f"it has no matrix {name}. {suggest_name(name, block_starts)}")
    start = block_starts[name or next(iter(block_starts))]
    values = np.loadtxt(lines[start : start + node_count])
    return Table(values, lines[label_line_index].split() if label_line_index else None)


def _parse_cells(lines: list[str], delimiter: str | None) -> list[list[str]]:
    rows = split_cells(lines, delimiter)
    if all(line.isascii() and (delimiter == "," or "," not in line) for line in lines):
        return rows  # the usual case, which is several times faster
    return [[normalize_number(cell, delimiter != ",") for cell in row] for row in rows]


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.casefold() in _MISSING_MARKERS


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and row[0].casefold() not in _MISSING_MARKERS


def _is_data(row: list[str]) -> bool:
    """Return whether most cells after the first, which may be a name, are numbers.

    A majority suffices, so that one non-numeric cell does not turn a time point into a header.
    """
    cells = [cell for cell in row[1:] if cell.casefold() not in _MISSING_MARKERS]
    number_count = sum(is_number(cell) or is_formatted_number(cell) for cell in cells)
    return not _is_comment(row) and 2 * number_count > len(cells)


def _find_first_data_row(rows: list[list[str]]) -> int:
    row_index = next((i for i, row in enumerate(rows) if _is_data(row)), None)
    if row_index is None:  # one column, or a long table with text keys
        numeric_rows = (i for i, row in enumerate(rows) if any(map(is_number, row)))
        row_index = next((i for i in numeric_rows if not _is_comment(rows[i])), None)
    if row_index is None:
        raise UnreadableFileError(
            "it has no rows of numbers. Give a table of time points by nodes."
        )
    # A matrix may start with a parcel that is n/a, or with the one-cell row of a triangle.
    while (
        row_index and all(map(_is_value, (row := rows[row_index - 1])[1:])) and not _is_comment(row)
    ):
        has_node_name = any(row[0] in previous[1:] for previous in rows[: row_index - 1])
        is_triangle_start = is_number(row[0]) and not all(rows[row_index][2:] or [""])
        if not (any(row[1:]) or has_node_name or is_triangle_start):
            break
        row_index -= 1
    return row_index


def _pad_rows(rows: list[list[str]]) -> list[list[str]]:
    """Return `rows` padded to equal length. Raises for ragged rows that are not a triangle."""
    lengths = [len(row) for row in rows]
    increments = {*np.diff(lengths).tolist()}
    if len(rows) > 2 and (increments == {1} or (increments == {-1} and is_number(rows[0][0]))):
        paddings = ([""] * (max(lengths) - len(row)) for row in rows)
        return [
            row + padding if increments == {1} else padding + row
            for row, padding in zip(rows, paddings, strict=True)
        ]
    width = lengths[0]
    for row_number, row in enumerate(rows, 1):
        if any(row[width:]) or any(rows[0][len(row) :]):
            raise UnreadableFileError(
                f"row {row_number} of its numbers has {len(row)} cells, and the first has {width}. "
                "If the file is truncated, copy it again."
            )
    return [row[:width] + [""] * (width - len(row)) for row in rows]


def _parse_numbers(rows: list[list[str]], header_row: list[str]) -> tuple[Table, list[int]]:
    """Return `rows` as a `Table`, and the indices of the columns that hold its values."""
    filled_columns = [i for i in range(len(rows[0])) if any(row[i] for row in rows)]
    text_indices = [
        i for i in filled_columns if not any(_is_value(row[i]) for row in rows[1:] or rows)
    ]
    first_numeric = next((i for i in filled_columns if i not in text_indices), len(rows[0]))
    text_indices = [
        i for i in text_indices if not is_signal_with_units([r[i] for r in rows], i < first_numeric)
    ]
    stop = filled_columns[-1] + 1
    if len(rows) == stop - filled_columns[0] - len(text_indices) + 1 and not rows[0][stop - 1]:
        stop = min(stop + 1, len(rows[0]))  # a blank diagonal leaves a triangle's last column blank
    named_columns = (
        [i for i, name in enumerate(header_row) if name] if len(header_row) == len(rows[0]) else []
    )
    # A named column counts even if it is blank, as for a parcel outside the scan.
    span = range(min([filled_columns[0], *named_columns]), max([stop - 1, *named_columns]) + 1)
    value_columns = [i for i in span if i not in text_indices]
    cells = [[row[i] for i in value_columns] for row in rows]
    try:
        values = np.array(cells, dtype=float)
    except ValueError:
        cells = [
            ["nan" if cell.casefold() in _MISSING_MARKERS else cell for cell in row]
            for row in cells
        ]
        for row_number, row in enumerate(cells, 1):
            for cell in row:
                if not is_number(cell):
                    raise UnreadableFileError(
                        f"row {row_number} of its numbers has {cell[:40]!r}. Remove what is not a "
                        "number."
                    ) from None
        values = np.array(cells, dtype=float)
    text_columns = [[row[i] for row in rows] for i in text_indices]
    return Table(values, text_columns=text_columns), value_columns


def _parse_header(row: list[str], width: int, value_columns: list[int]) -> list[str] | None:
    """Return the names in `row` for `value_columns`, or None if it is a title or lacks names."""
    row = row[1:] if row[0] == "#" and len(row) > width else [row[0].lstrip("# "), *row[1:]]
    # R writes no name above its row names.
    if len(row) == width - 1 and value_columns[-1] == len(row):
        row = ["", *row]
    names = [row[i] for i in value_columns if i < len(row)]
    return names if len(names) == len(value_columns) and all(names[1:]) else None
