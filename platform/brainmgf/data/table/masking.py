"""The cohort table of a prepared study: all that a verdict needs, without names or real dates."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from brainmgf.data.table.cells import format_date, format_number, is_missing
from brainmgf.data.table.schema import ColumnSpec, Schema

MASKED_SUFFIX = " (masked)"
_MIN_IDENTIFYING_NUMBER = 1e7  # an integer of eight digits may be a telephone or record number


def mask_table(table: pd.DataFrame, schema: Schema, public: Collection[str]) -> pd.DataFrame:
    """Return all but the file columns. Only the `public` ones and measurements keep their values.

    Text is replaced by codes. Dates and long integers are shifted by a constant, which changes no
    test. The names of such columns get `MASKED_SUFFIX`.
    """
    columns = {}
    for name, spec in schema.items():
        cells = table[name]
        if spec.type == "category":
            cells = spec.to_categories(cells)
        if spec.role == "label" or (name in public and not spec.is_numeric):
            columns[name] = cells
        elif spec.is_numeric:
            offset = 0 if name in public else _get_offset(spec, cells)
            texts, unreadable = _format_cells(spec, cells, offset), spec.find_unreadable(cells)
            texts.loc[unreadable.index] = (
                unreadable if name in public else _encode_cells(unreadable)
            )
            columns[name + MASKED_SUFFIX if offset else name] = texts
        elif spec.type != "file":
            is_missing_cell = cells.map(is_missing).astype(bool)
            columns[name + MASKED_SUFFIX] = cells.where(is_missing_cell, _encode_cells(cells))
    return pd.DataFrame(columns)


def restore_names(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=lambda name: name.removesuffix(MASKED_SUFFIX))


def _get_offset(spec: ColumnSpec, cells: pd.Series) -> float:
    numbers = spec.to_numbers(cells)
    numbers = numbers[np.isfinite(numbers)]
    has_long_integers = (numbers >= _MIN_IDENTIFYING_NUMBER).any() and not (numbers % 1).any()
    if len(numbers) and (spec.type == "date" or has_long_integers):
        return float(np.floor(numbers.min()))
    return 0


def _format_cells(spec: ColumnSpec, cells: pd.Series, offset: float) -> pd.Series:
    """Return the numbers or dates in a form that has one reading."""
    numbers = spec.to_numbers(cells) - offset if offset else spec.parse(cells)
    format_value = format_date if spec.type == "date" else format_number
    return pd.Series(["" if np.isnan(n) else format_value(n) for n in numbers], cells.index)


def _encode_cells(cells: pd.Series) -> pd.Series:
    """Return codes that sort as the cells do."""
    codes = pd.factorize(cells, sort=True)[0]
    return pd.Series([f"v{code:06}" for code in codes], cells.index, dtype=object)
