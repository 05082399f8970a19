"""Parse the text of table cells as numbers and dates."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from brainmgf.data.table.ids import normalize_text
from brainmgf.data.table.reader import MISSING_MARKERS

DecimalMark = Literal[".", ","]
EPOCH = datetime(1900, 1, 1)

_MISSING_WORDS = {
    *(
        "",
        *MISSING_MARKERS,
        "?",
        ".",
        "--",
        "n.a.",
        "nd",
        "n.d.",
        "nat",
        "none",
        "unknown",
        "missing",
    ),
    *("not available", "not applicable", "#value!", "#div/0!", "#ref!", "#null!"),
}
_MISSING_CODE = re.compile(r"-(1|7+|8+|9+|9+[78])|(7{3,}|8{3,}|9{2,}|9{2,}[78])")
_NUMBER = re.compile(
    r"(?P<below>[<>≤≥]=? ?)?(?P<sign>[-+−]?)(?P<digits>[\d.,'’ ]*\d\.?)(?P<exponent>e[-+]?\d{1,3})?"
    r"(?P<above> ?\+)? ?(?P<unit>%|[^\W\d_]+)?"
)
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}'’ ]\d{{3}})+)([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}
_CLOCK_TIME = r"(\d{1,2}):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?(am|pm)?"
_TIME_SUFFIX = re.compile(rf"[t ]{_CLOCK_TIME} ?(?:z|utc|[-+]\d\d:?\d\d)?$")
_DATE = re.compile(r"(19|20)\d{6}|\w+([-/]\w+){1,2}")
_DECIMAL = re.compile(r"-?\d{1,7}[.,]\d+")  # such as 2020.5, which is not May 2020
_YEAR_FIRST = "%y-%m-%d"  # only with hyphens; the other formats take any separator
# Each cell identifies its own format among these, so one column may mix them.
_UNAMBIGUOUS_FORMATS = (
    *("%Y/%m/%d", "%Y%m%d", "%d/%b/%Y", "%b/%d/%Y", "%d/%b/%y"),
    *("%Y/%m", "%m/%Y", "%b/%Y", "%b/%y"),
)
DATE_ORDERS = {
    "day-month-year": ("%d/%m/%Y", "%d/%m/%y"),
    "month-day-year": ("%m/%d/%Y", "%m/%d/%y"),
    "year-month-day": (_YEAR_FIRST,),
}


class NumberCell(NamedTuple):
    values: dict[DecimalMark, float]  # for each decimal mark with which the cell is valid
    unit: str = ""
    is_bound: bool = False  # such as 89+ or <5

    @property
    def is_ambiguous(self) -> bool:
        return len({*self.values.values()}) > 1


def is_missing(cell: str) -> bool:
    """Whether a cell of a column of numbers, dates or ids has no value."""
    return normalize_text(cell) in _MISSING_WORDS


def is_missing_code(number: float) -> bool:
    return bool(_MISSING_CODE.fullmatch(f"{number:g}"))


def parse_number(cell: str) -> NumberCell | None:
    """Return None if `cell` is not a number. A clock time is a number of hours."""
    text = normalize_text(cell)
    if time := re.fullmatch(_CLOCK_TIME, text):
        return NumberCell({".": _parse_hours(time), ",": _parse_hours(time)})
    if not (match := _NUMBER.fullmatch(text)):
        return None
    values: dict[DecimalMark, float] = {}
    for mark in (".", ","):
        if _DIGITS[mark].fullmatch(match["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
            values[mark] = float(
                match["sign"].replace("−", "-") + digits + (match["exponent"] or "")
            )
    if not values or not np.isfinite([*values.values()]).all():
        return None
    return NumberCell(values, match["unit"] or "", bool(match["below"] or match["above"]))


def parse_numbers(cells: pd.Series, decimal: DecimalMark, unit: str) -> np.ndarray:
    """Return NaN for a cell that is not a number, or that has another unit."""

    def parse(cell: str) -> float:
        number = parse_number(cell)
        if number is None or number.unit not in ("", unit):
            return np.nan
        return number.values.get(decimal, next(iter(number.values.values())))

    return _map_distinct(cells, parse)


def find_unit(numbers: Collection[NumberCell]) -> str:
    """Return the suffix that most of `numbers` have, which may be empty."""
    units = Counter(number.unit for number in numbers).most_common(1)
    return units[0][0] if units and 2 * units[0][1] > len(numbers) else ""


def find_decimal_marks(numbers: Iterable[NumberCell]) -> set[DecimalMark]:
    """Return the marks that some cell requires, as 0,5 requires the comma."""
    return {mark for number in numbers if len(number.values) == 1 for mark in number.values}


def find_missing_codes(numbers: np.ndarray) -> list[float]:
    """Return codes such as -9999 and 999, if they lie far outside the other values."""
    values = np.unique(numbers[np.isfinite(numbers)])
    is_code = np.array([*map(is_missing_code, values)], bool)
    measurements = values[~is_code]
    if len(measurements) < 2:
        return []
    low, high, span = measurements[0], measurements[-1], np.ptp(measurements)
    return [
        float(value)
        for value in values[is_code]
        if not low - span <= value <= high + span or (value < 0 <= low and low - value > 1)
    ]


def parse_dates(cells: pd.Series, order: str) -> np.ndarray:
    """Return days since `EPOCH`, or NaN. `order` is a key of `DATE_ORDERS`."""
    formats = (*DATE_ORDERS[order], *_UNAMBIGUOUS_FORMATS)
    return _map_distinct(cells, lambda cell: _parse_date(cell, formats))


def format_date(days: float) -> str:
    """The inverse of `parse_dates`, to the second."""
    date = EPOCH + timedelta(seconds=round(days * 86400))
    return date.isoformat().removesuffix("T00:00:00")


def format_number(number: float) -> str:
    return "" if np.isnan(number) else repr(float(number)).removesuffix(".0")


def _parse_date(cell: str, formats: Iterable[str]) -> float:
    text, hours = normalize_text(cell), 0.0
    if time := _TIME_SUFFIX.search(text):
        text, hours = text[: time.start()], _parse_hours(time)
    text = re.sub(r"^(\d{8})\.0$", r"\1", text)
    text = re.sub(r"([a-z]{3})[a-z]*", r"/\1/", text)  # a month's name
    text = re.sub(r"[-/., ]{2,}|[/., ]", "/", text).strip("/")
    if _DATE.fullmatch(text) and not _DECIMAL.fullmatch(cell):
        for date_format in formats:
            with suppress(ValueError):
                is_literal = date_format == _YEAR_FIRST
                date = datetime.strptime(
                    text if is_literal else text.replace("-", "/"), date_format
                )
                if 1800 < date.year < 2200:
                    return (date - EPOCH).days + hours / 24
    return np.nan


def _parse_hours(time: re.Match[str]) -> float:
    hours = int(time[1]) % 12 + 12 * (time[4] == "pm") if time[4] else int(time[1])
    return hours + int(time[2]) / 60 + int(time[3] or 0) / 3600


def _map_distinct(cells: pd.Series, parse: Callable[[str], float]) -> np.ndarray:
    codes, distinct = pd.factorize(cells)
    return np.array([*map(parse, distinct)], float)[codes]
