"""Read a CSV, TSV or Excel table as text, in any common dialect."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from brainmgf.data.error_grouping import group_errors
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.readers.text import detect_delimiter, read_lines, read_sheets, split_cells
from brainmgf.errors import InputError, format_truncated_list, suggest_name

# Not a bare `id`: if it numbered recordings, one participant could be in both training and test sets.
PARTICIPANT_HEADINGS = (
    *("participant", "participant_id", "participant id", "participantid"),
    *("subject", "subject_id", "subject id", "subjectid", "sub_id", "subid"),
)
MISSING_MARKERS = {"n/a", "#n/a", "na", "nan", "null", "-"}
_UNAMBIGUOUS_MARKERS = {"n/a", "#n/a"}
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_COLUMN_HINTS = {"label": ", or name yours as data.label_from"}
_MAX_LINES_ABOVE_HEADER = 50

Rows = dict[int, list[str]]  # by line number


def read_table(
    path: Path,
    required: list[str],
    frame: pd.DataFrame | None = None,
    *,
    participant_headings: Sequence[str] = PARTICIPANT_HEADINGS,
    sheets: Sequence[str] = (),
    label_column: str = "label",
    labels: Collection[str] = (),
) -> pd.DataFrame:
    """Return a table with lower-case column names and stripped cells, indexed by line number.

    The first of `participant_headings` that is a column is renamed `participant`. In
    `label_column`, a value in `labels` is never a missing-value marker.
    """
    try:
        rows_by_sheet = _load_sheets(path, frame, {*participant_headings, *required})
    except UnreadableFileError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # openpyxl raises many types for a corrupt workbook
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path}: it cannot be read ({cause}). Give a CSV, TSV or xlsx table."
        ) from None
    tables = [
        _parse_body(path, sheet, rows_by_sheet[sheet], line, participant_headings, required)
        for sheet, line in _find_header_lines(
            path, rows_by_sheet, required, participant_headings, sheets
        ).items()
    ]
    table = tables[0]
    if len(tables) > 1:
        sheet_tables = zip(sheets, tables, strict=True)
        table = pd.concat(
            t.rename(lambda line, s=s: f"{line} of {s}") for s, t in sheet_tables
        ).fillna("")
    declared_labels = {label.casefold() for label in labels}
    for name in table:
        table[name] = _blank_missing_markers(
            table[name],
            MISSING_MARKERS - declared_labels if name == label_column else MISSING_MARKERS,
        )
    return table


def _load_sheets(path: Path, frame: pd.DataFrame | None, columns: set[str]) -> dict[str, Rows]:
    """Return the rows by sheet name. A text file or data frame is one unnamed sheet."""
    if frame is not None:
        rows = split_cells(frame.to_csv(index=False).splitlines(True), ",")
    elif path.suffix.lower() in (".xlsx", ".xlsm"):
        return read_sheets(path)
    else:
        lines = [line + "\n" for line in read_lines(path)]
        rows = split_cells(lines, detect_delimiter(lines, columns))
    return {"": {line: row for line, row in enumerate(rows, 1) if any(row)}}


def _find_header_lines(
    path: Path,
    rows_by_sheet: dict[str, Rows],
    required: list[str],
    participant_headings: Sequence[str],
    requested_sheets: Sequence[str],
) -> dict[str, int]:
    """Return the line number of the header of each sheet to read."""
    canonical_names = {sheet.casefold(): sheet for sheet in rows_by_sheet}
    for sheet in requested_sheets:
        if sheet.casefold() not in canonical_names:
            fix = (
                "Remove data.sheets." if "" in rows_by_sheet else suggest_name(sheet, rows_by_sheet)
            )
            raise InputError(f"{path}: it has no sheet {sheet}. {fix}")
    headers, complete_sheets = {}, []
    for sheet in [canonical_names[sheet.casefold()] for sheet in requested_sheets] or rows_by_sheet:
        for line, row in list(rows_by_sheet[sheet].items())[:_MAX_LINES_ABOVE_HEADER]:
            if required[0] in (names := _parse_header(row, participant_headings)):
                headers[sheet] = line
                if {*required} <= {*names}:
                    complete_sheets.append(sheet)
                break
    if len(headers) < max(len(requested_sheets), 1):
        first_row = next(
            (row for s in rows_by_sheet if s not in headers for row in rows_by_sheet[s].values()),
            [],
        )
        column = required[0]
        fix = f"It needs the columns {format_truncated_list(required)}: rename yours."
        if column == "participant":
            column = participant_headings[0]
            fix = "Rename your column of participants, or name it as data.participant_from."
        raise InputError(
            f"{path}: no header row names the column {column}; the table starts with "
            f"{format_truncated_list(cell[:30] for cell in first_row) or 'nothing'}. {fix}"
        )
    if len(complete_sheets) > 1 and not requested_sheets:
        raise InputError(
            f"{path}: the sheets {format_truncated_list(complete_sheets, 30)} each list recordings. "
            f"Say which to read, as in `data: {{sheets: [{', '.join(complete_sheets)}]}}`, or keep one."
        )
    if requested_sheets:
        return headers
    first_sheet = [*complete_sheets, *headers][0]
    return {first_sheet: headers[first_sheet]}


def _parse_header(row: list[str], participant_headings: Sequence[str]) -> list[str]:
    names = [cell.casefold() for cell in row]
    heading = next((name for name in participant_headings if name in names), None)
    return [
        "participant" if name == heading else "" if name == "participant" else name
        for name in names
    ]


def _parse_body(
    path: Path,
    sheet: str,
    rows: Rows,
    header_line: int,
    participant_headings: Sequence[str],
    required: list[str],
) -> pd.DataFrame:
    names = _parse_header(rows[header_line], participant_headings)
    # A header may be repeated on each page.
    rows = {
        n: row
        for n, row in rows.items()
        if n > header_line and _parse_header(row, participant_headings) != names
    }
    counts = Counter(filter(None, names))
    errors = [f"two columns are named {name}. Rename one." for name in counts if counts[name] > 1]
    errors += [
        f"it has no column {name}, only {format_truncated_list(counts, 20)}. "
        f"Add or rename it{_COLUMN_HINTS.get(name, '')}."
        for name in required
        if name not in counts
    ]
    errors = [f"{path}: {error}" for error in errors]
    if not sheet:
        cause = (
            "it has more cells than the header. Put quotes around a cell with the separator in it."
        )
        overlong_lines = [line for line, row in rows.items() if any(row[len(names) :])]
        errors += group_errors({f"{path}, line {line}": cause for line in overlong_lines})
    if errors:
        raise InputError(*errors)
    named_indices = [i for i, name in enumerate(names) if name]
    cells = {n: [row[i] if i < len(row) else "" for i in named_indices] for n, row in rows.items()}
    cells = {line: row for line, row in cells.items() if any(row)}
    return pd.DataFrame(cells.values(), list(cells), list(counts), dtype=object)


def _blank_missing_markers(column: pd.Series, markers: set[str]) -> pd.Series:
    """Blank the `markers` that mean a missing value.

    NA is missing among numbers, and a value among words, such as North America.
    """
    folded = column.map(str.casefold)
    is_marker = folded.isin(markers)
    if not is_marker.any():
        return column
    other_cells = column[~is_marker & (column != "")]
    if column.name == "participant":  # a real id has no more rows than some other id
        means_missing = max(Counter(folded[is_marker]).values()) > max(
            Counter(other_cells).values(), default=0
        )
    else:
        means_missing = all(map(_NUMBER.fullmatch, other_cells))
    return column.mask(
        is_marker if means_missing else folded.isin(markers & _UNAMBIGUOUS_MARKERS), ""
    )
