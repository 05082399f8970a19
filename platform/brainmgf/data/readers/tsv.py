"""Reads the small tables of a BIDS tree, without pandas because there are thousands."""

from itertools import zip_longest
from pathlib import Path

from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.readers.text import detect_delimiter, read_lines, split_cells


def read_records(path: Path) -> list[dict[str, str]]:
    """Return each row as a mapping from lower-case column name to text. `n/a` is empty."""
    try:
        lines = [f"{line}\n" for line in read_lines(path)]
    except (OSError, UnreadableFileError) as error:
        cause = getattr(error, "strerror", None) or "it is not text"
        raise UnreadableFileError(
            f"{path} cannot be read ({cause}). Fetch or restore it."
        ) from None
    header, *rows = [row for row in split_cells(lines, detect_delimiter(lines)) if any(row)] or [[]]
    columns = [name.casefold() for name in header]
    names = [name for name in columns if name]
    if len({*names}) < len(names) or any(any(row[len(columns) :]) for row in rows):
        raise UnreadableFileError(
            f"{path} repeats a column name, or has a row with more cells than its header. Give "
            "each column one name in the first row."
        )
    return [
        {
            column: "" if cell.casefold() == "n/a" else cell
            for column, cell in zip_longest(columns, row, fillvalue="")
            if column
        }
        for row in rows
    ]
