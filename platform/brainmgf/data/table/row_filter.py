"""`data.where`: the rows of a cohort that a study keeps."""

import contextlib

import pandas as pd

from brainmgf.config.schema import DataSection, Range
from brainmgf.data.discovery.datasets import normalize_label
from brainmgf.data.table.ids import normalize_id
from brainmgf.data.table.schema import ColumnSpec, Schema
from brainmgf.errors import InputError, format_truncated_list, suggest_name


def normalize_value(cell: str) -> str:
    """Normalise as a label, and give `0.10` the same form as the `0.1` that YAML parses it to."""
    normalized = normalize_label(cell)
    with contextlib.suppress(ValueError):
        return (
            repr(float(normalized.replace(",", "."))) if {".", ","} & {*normalized} else normalized
        )
    return normalized


def filter_rows(table: pd.DataFrame, data: DataSection, schema: Schema) -> pd.DataFrame:
    """Return the rows that meet every condition of `data.where`. An empty cell meets none."""
    standard_names = {data.label_from: "label", data.participant_from: "participant"}
    mask, errors = pd.Series(True, table.index), []
    for name, condition in data.where.items():
        column = standard_names.get(name, name)
        try:
            if column not in table:
                raise InputError(f"there is no such column. {suggest_name(name, table)}")
            cells = table[column]
            if isinstance(condition, Range):
                mask &= _match_range(cells, schema[column], condition)
            else:
                mask &= _match_values(cells, schema[column], condition)
        except InputError as error:
            errors += [f"{data.cohort}, data.where.{name}: {message}" for message in error.errors]
    if not (errors or mask.any()):
        errors = [f"{data.cohort}: no row meets all of data.where. Loosen it."]
    if errors:
        raise InputError(*errors)
    return table[mask]


def _match_values(cells: pd.Series, spec: ColumnSpec, values: list[str]) -> pd.Series:
    normalize = normalize_id if spec.type == "id" else normalize_value
    normalized = cells.map(normalize)
    present = sorted({*cells} - {""})
    if unmatched := [value for value in values if not (normalized == normalize(value)).any()]:
        raise InputError(
            *(f"no row has {value}. {suggest_name(value, present)}" for value in unmatched)
        )
    return normalized.isin([*map(normalize, values)])


def _match_range(cells: pd.Series, spec: ColumnSpec, value_range: Range) -> pd.Series:
    if spec.ambiguity:
        raise InputError(spec.ambiguity)
    if unreadable := sorted({*(spec.find_unreadable(cells) if spec.decimal else cells)} - {""}):
        raise InputError(
            f"a range needs numbers, and it has {format_truncated_list(unreadable)}. List the values to keep."
        )
    low, high = (
        float(default if bound is None else bound)
        for bound, default in ((value_range.low, "-inf"), (value_range.high, "inf"))
    )
    return pd.Series(spec.to_numbers(cells), cells.index).between(low, high)
