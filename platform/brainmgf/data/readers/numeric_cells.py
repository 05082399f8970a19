"""Distinguishes numbers from labels and formatted text in the cells of a signal file."""

import re
import unicodedata

import numpy as np

from brainmgf.data.readers.signal import UnreadableFileError

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_INTEGER = re.compile(r"[-+]?\d+")
# As a spreadsheet displays numbers: (0.5), 0.5-, 50%, 1,305.7, 1 305,7.
_FORMATTED_NUMBER = re.compile(r"\([\d.,]+\)|[\d.,]+ ?[-%]|[-+]?\d{1,3}([,.' ]\d{3})+([.,]\d+)?")
_NUMBER_WITH_UNIT = re.compile(r"[^\w\s.,-]?(-?\d+)([.,]\d+)?\s?[^\d\s.,:_][^\s:_]{0,5}")
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def is_formatted_number(cell: str) -> bool:
    """Return whether `cell` is a number in a display format, which is never a name."""
    return bool(_FORMATTED_NUMBER.fullmatch(unicodedata.normalize("NFKC", cell)))


def normalize_number(cell: str, allow_decimal_comma: bool) -> str:
    """Return a number as `float` reads it, and any other cell unchanged."""
    if cell.isascii() and "," not in cell:
        return cell
    number = unicodedata.normalize("NFKC", cell).translate(_MINUS_SIGNS)
    if allow_decimal_comma and _DECIMAL_COMMA.fullmatch(number):
        return number.replace(",", ".")
    return number if is_number(number) else cell


def reject_grouped_integers(rows: list[list[str]]) -> None:
    """Raise if every comma in `rows` can separate thousands, as in a matrix of streamline counts."""
    cells = [cell for row in rows for cell in row[1:]]
    with_comma = [cell for cell in cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
    is_ambiguous = with_comma and all(map(_GROUPED_INTEGER.fullmatch, with_comma))
    if is_ambiguous and any(map(_INTEGER.fullmatch, cells)):
        raise UnreadableFileError(
            f"the comma in {with_comma[0]!r} can be a decimal mark or a thousands separator. Save "
            "the numbers with a decimal point and no separator."
        )


def is_signal_with_units(column: list[str], is_leading: bool) -> bool:
    """Return whether a column of text is a signal, such as `1.5 µV`, and not labels or times.

    In a leading column, integers with letters, such as the Brodmann area `9a`, are labels.
    """
    if 2 * sum(map(is_formatted_number, column)) > len(column):
        return True
    matches = [match for cell in column if (match := _NUMBER_WITH_UNIT.fullmatch(cell))]
    if 2 * len(matches) <= len(column) or (is_leading and not any(match[2] for match in matches)):
        return False
    values = [float(match[1] + (match[2] or "").replace(",", ".")) for match in matches]
    return not (np.diff(values) > 0).all()
