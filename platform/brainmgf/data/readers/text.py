"""Reads delimited text and workbooks as rows of cells."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from itertools import islice
from pathlib import Path

from brainmgf.data.readers.signal import UnreadableFileError

_DELIMITERS = "\t;|,"  # a tie goes to the first
_SAMPLE_LINE_COUNT = 40
# No delimiter, except as a decimal comma.
_CLEAN_CELL = re.compile(rf"[^{_DELIMITERS}]*|[-+]?\d*,\d+([eE][-+]?\d+)?")


def read_lines(path: Path) -> list[str]:
    """Return the lines of a file in UTF-8, UTF-16 with a BOM, or Excel's Windows-1252."""
    from bs4 import UnicodeDammit

    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise UnreadableFileError(
            "it is not text, and its extension names no other format that can be read. Save it as "
            "CSV UTF-8, or an array as .npy or .mat."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def read_sheets(path: Path) -> dict[str, dict[int, list[str]]]:
    """Return each sheet's non-empty rows by row number, so that distant cells stay cheap."""
    import openpyxl

    sheets = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()
            rows = ((n, _format_cells(row)) for n, row in enumerate(sheet.values, 1) if row)
            sheets[sheet.title] = {number: row for number, row in rows if row}
    return sheets


def _format_cells(cells: tuple[object, ...]) -> list[str]:
    values = (
        int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells
    )
    texts = ["" if cell is None else str(cell).strip() for cell in values]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def detect_delimiter(lines: list[str], column_names: Collection[str] = ()) -> str | None:
    """Return the delimiter that splits `lines` most consistently, or None for spaces.

    One that yields a cell in `column_names`, which are in lower case, takes precedence.
    """
    sample = list(islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT))
    candidates = {}
    for delimiter in _DELIMITERS:
        if any(delimiter in line for line in sample):
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
            if 2 * sum(len(row) == 1 for row in rows) < len(rows):
                candidates[delimiter] = rows
    if len(candidates) < 2:
        return next(iter(candidates), None)
    return max(candidates, key=lambda delimiter: _score_split(candidates[delimiter], column_names))


def _score_split(rows: list[list[str]], column_names: Collection[str]) -> tuple[bool, int, float]:
    """Return (has a known header, count of equally long rows, fraction of clean cells)."""
    cells = [cell.strip() for row in rows if len(row) > 1 for cell in row]
    has_header = any(cell.casefold() in column_names for cell in cells)
    max_row_count = max(Counter(len(row) for row in rows if len(row) > 1).values())
    clean_count = sum(bool(_CLEAN_CELL.fullmatch(cell)) for cell in cells)
    return has_header, max_row_count, clean_count / len(cells)


def split_cells(lines: list[str], delimiter: str | None) -> list[list[str]]:
    if delimiter is None:
        return [[cell.strip('"') for cell in line.split()] for line in lines]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]
