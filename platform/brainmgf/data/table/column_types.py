"""Infer a column's type from its name and cells. No other module guesses a type."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.config.schema import ColumnType
from brainmgf.data.table.cells import (
    DATE_ORDERS,
    DecimalMark,
    NumberCell,
    find_decimal_marks,
    find_missing_codes,
    find_unit,
    format_date,
    is_missing,
    is_missing_code,
    parse_dates,
    parse_number,
)
from brainmgf.data.table.schema import MAX_LEVELS, ColumnSpec

SITE_NAME = re.compile(
    r"(.*[\W_])?(sites?|scanners?|cent(er|re)s?|batch(es)?|hospital|clinic|institution|lab|cohort)"
    r"([\W_]*(id|no|nr|num|number|code))?"
)
_ID_NAME = re.compile(
    r"(.*[\W_])?(id|guid|mrn|name|surname|initials|e-?mail|(tele)?phone)([\W_]*(no|number))?"
    r"|index|row|no\.?|#|unnamed: \d+|subject"
)
_QUANTITY_NAME = re.compile(r"(.*[\W_])?(age|[fpv]?s?iq)([\W_].*)?")
_MAX_CODES = 30
_MIN_ROWS_PER_CODE = 6
_MIN_LEVEL_SIZE = 3  # participants
_MIN_COMMON_LEVEL_FRACTION = 0.85  # a measurement has rare values in its tails; codes have few
_MIN_CONSECUTIVE_FRACTION = 0.95
_MIN_DATE_FRACTION = 0.8
_DATE_SAMPLE_SIZE = 30
_MIN_GROUPED_NEIGHBOUR = 100  # beside 961, the cell 1,310 can be a thousand and more


def infer_column(
    name: str,
    cells: pd.Series,
    participants: pd.Series,
    declared_type: ColumnType | None = None,
    table_marks: Collection[DecimalMark] = (),
    assume_point: bool = False,
) -> ColumnSpec:
    """Return the column's spec, with the default role.

    Args:
        name: in lower case.
        cells: the text of each row.
        participants: the participant of each row.
        declared_type: if given, only the format of the cells is inferred.
        table_marks: the decimal marks that the table's other columns require.
        assume_point: read 1.310 as a decimal, even beside 961.
    """
    present = cells[~cells.isin([*filter(is_missing, cells.unique())])]
    distinct = pd.Series(present.unique(), dtype=object)
    level_sizes = participants.groupby(present).nunique()
    is_categorical = (
        len(distinct) <= max(2, participants.nunique() // 2)
        or 2 * level_sizes[level_sizes >= _MIN_LEVEL_SIZE].sum() >= level_sizes.sum()
    )
    has_few_levels = is_categorical and len(distinct) <= MAX_LEVELS

    column_type, fields = declared_type, dict[str, Any]()
    if not declared_type and is_categorical and SITE_NAME.fullmatch(name):
        column_type = "category"
    elif not declared_type and _ID_NAME.fullmatch(name):
        column_type = "category" if is_categorical else "id"
    if column_type == "date" or not (column_type or has_few_levels):
        fields = _infer_date_format(distinct, is_declared=column_type == "date")
        column_type = "date" if fields else column_type
    if not fields and column_type not in ("id", "text"):
        is_declared = column_type in ("number", "ordinal")
        fields = _infer_number_format(present, table_marks, is_declared, assume_point)

    spec = ColumnSpec(name=name, type=column_type or "number", **fields)
    if not fields:
        fallback_type = "category" if is_categorical else "text"
        return spec.model_copy(update={"type": column_type or fallback_type})
    unreadable_count = len(spec.find_unreadable(present))
    if not column_type and has_few_levels and (unreadable_count or spec.unit):
        return spec.model_copy(update={"type": "category"})
    if spec.is_numeric:
        codes = [] if spec.date_order else find_missing_codes(spec.parse(present))
        spec = spec.model_copy(
            update={"missing_codes": codes, "unreadable_count": unreadable_count}
        )
    if not column_type:
        column_type = _classify_numbers(name, spec.to_numbers(cells), participants, has_few_levels)
    return spec.model_copy(update={"type": column_type})


def find_table_marks(table: pd.DataFrame) -> set[DecimalMark]:
    """Return the decimal marks that the table's numbers require."""
    cells = (cell for name in table for cell in table[name].unique() if "." in cell or "," in cell)
    return find_decimal_marks(number for cell in cells if (number := parse_number(cell)))


def is_serial_number(spec: ColumnSpec, cells: pd.Series) -> bool:
    """Whether the values count up with hardly a gap, as measurements with few repeats do not."""
    numbers = spec.to_numbers(cells)
    steps = np.diff(np.unique(numbers[np.isfinite(numbers)]))
    if spec.type == "date" or _QUANTITY_NAME.fullmatch(spec.name) or len(steps) < MAX_LEVELS:
        return False
    return bool((steps == 1).mean() >= _MIN_CONSECUTIVE_FRACTION)


def _classify_numbers(
    name: str, numbers: np.ndarray, participants: pd.Series, has_few_levels: bool
) -> ColumnType:
    """Return `ordinal` for numbers that could be either a quantity or codes of categories."""
    level_sizes = participants.groupby(numbers).nunique()
    values = level_sizes.index.to_numpy(float)
    if len(values) < 2 or (values % 1).any() or _QUANTITY_NAME.fullmatch(name):
        return "ordinal" if has_few_levels else "number"
    is_enumeration = values[0] in (0, 1) and values[-1] < 2 * len(values)
    row_count = np.isfinite(numbers).sum()
    if is_enumeration and len(values) <= min(_MAX_CODES, row_count // _MIN_ROWS_PER_CODE):
        return "category"
    is_repeated = (level_sizes >= _MIN_LEVEL_SIZE).mean() >= _MIN_COMMON_LEVEL_FRACTION
    return "ordinal" if has_few_levels or is_repeated else "number"


def _infer_number_format(
    cells: pd.Series, table_marks: Collection[DecimalMark], is_declared: bool, assume_point: bool
) -> dict[str, Any]:
    """Return fields of `ColumnSpec`, or none if most of the distinct cells are not numbers."""
    distinct = cells.unique()
    numbers = {cell: number for cell in distinct if (number := parse_number(cell))}
    unit = find_unit(numbers.values())
    numbers = {cell: number for cell, number in numbers.items() if number.unit in ("", unit)}
    if 2 * len(numbers) <= len(distinct) and not is_declared:
        return {}
    decimal, ambiguity = _choose_decimal_mark(numbers, table_marks, assume_point)
    bound_count = int(cells.isin([cell for cell in numbers if numbers[cell].is_bound]).sum())
    return {"decimal": decimal, "unit": unit, "bound_count": bound_count, "ambiguity": ambiguity}


def _choose_decimal_mark(
    numbers: dict[str, NumberCell], table_marks: Collection[DecimalMark], assume_point: bool
) -> tuple[DecimalMark, str]:
    """Return the mark, and an error message if a cell such as 1,310 has two readings."""
    column_marks = find_decimal_marks(numbers.values())
    ambiguous: dict[DecimalMark, str] = {
        "," if "," in cell else ".": cell for cell, number in numbers.items() if number.is_ambiguous
    }
    if not ambiguous:
        return ("," if column_marks == {","} else "."), ""
    required_marks = column_marks or {*table_marks}
    has_large_values = any(
        abs(value) >= _MIN_GROUPED_NEIGHBOUR and not is_missing_code(value)
        for number in numbers.values()
        if not number.is_ambiguous
        for value in number.values.values()
    )
    mark = min(ambiguous)  # the comma, if both occur
    if len(ambiguous) == 1:
        if mark in required_marks and (column_marks or not has_large_values):
            return mark, ""
        if mark == "." and (not has_large_values or (assume_point and "," not in column_marks)):
            return mark, ""
        if required_marks and mark not in required_marks and has_large_values:
            return required_marks.pop(), ""
    cell = ambiguous[mark]
    readings = " or ".join(f"{value:g}" for value in sorted(numbers[cell].values.values()))
    return ".", (
        f"{cell} can be read as {readings}. Save the column without thousands separators, and with a "
        "point for decimals. If it is saved so, declare it as `number` under data.columns."
    )


def _infer_date_format(distinct: pd.Series, is_declared: bool) -> dict[str, Any]:
    """Return fields of `ColumnSpec`, or none if too few of the `distinct` cells are dates."""
    sample = distinct[:: 1 + len(distinct) // _DATE_SAMPLE_SIZE]  # a failed parse is slow
    if not is_declared and all(np.isnan(parse_dates(sample, order)).all() for order in DATE_ORDERS):
        return {}
    days = {order: parse_dates(distinct, order) for order in DATE_ORDERS}
    counts = {order: np.isfinite(values).sum() for order, values in days.items()}
    first, *others = [order for order in counts if counts[order] == max(counts.values())]
    if counts[first] < max(1, _MIN_DATE_FRACTION * len(distinct)) and not is_declared:
        return {}
    for other in others:
        if len(differing := np.flatnonzero(np.abs(days[first] - days[other]) > 0)):
            readings = " or ".join(
                format_date(days[order][differing[0]]) for order in (first, other)
            )
            message = (
                f"{distinct[differing[0]]} can be read as {readings}. Write dates as YYYY-MM-DD."
            )
            return {"date_order": first, "ambiguity": message}
    return {"date_order": first}
