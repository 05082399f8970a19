"""Turn a table of text into the typed table: one spelling per value, one `ColumnSpec` per column."""

from dataclasses import dataclass

import pandas as pd

from brainmgf.config.schema import ColumnType, DataSection, Validation
from brainmgf.data.discovery.datasets import normalize_label
from brainmgf.data.table.column_types import find_table_marks, infer_column
from brainmgf.data.table.families import encode_families, fill_families, find_family_column
from brainmgf.data.table.ids import normalize_text
from brainmgf.data.table.participants import unify_participants
from brainmgf.data.table.schema import ColumnSpec, Role, Schema
from brainmgf.errors import InputError, suggest_name


@dataclass(frozen=True)
class TypedTable:
    table: pd.DataFrame
    schema: Schema
    errors: list[str]


def build_typed_table(
    table: pd.DataFrame,
    data: DataSection,
    file_columns: list[str],
    validation: Validation | None = None,
) -> TypedTable:
    """`table` is all text, and has the columns participant, label and task."""
    validation, table = validation or Validation(), table.copy()
    names = [name for name in table if name not in ("participant", *file_columns)]
    for name in names:
        table[name] = _unify_spellings(table[name], table[name].map(normalize_text))
    table["participant"], errors = unify_participants(table)

    schema = {"participant": ColumnSpec(name="participant", type="id", role="participant")}
    schema |= {name: ColumnSpec(name=name, type="file", role="modality") for name in file_columns}
    try:
        if family := find_family_column(table, data.family_from, validation.group_by):
            if family not in names or family in ("label", "task"):
                raise InputError(f"data.family_from: {family} cannot hold family ids. Remove it.")
            table[family] = fill_families(table, family)
            schema[family] = ColumnSpec(name=family, type="id", role="family")
    except InputError as error:
        errors += error.errors

    grouping = [name for name in (validation.group_by, validation.permute_within) if name]
    declared_types = _get_declared_types(data, grouping)
    for key, declared_names in (("columns", data.columns), ("categories", data.categories)):
        errors += [
            f"data.{key}: there is no column {name}. {suggest_name(name, table)}"
            for name in declared_names
            if name not in (*table, data.label_from)
        ]
    marks, families = find_table_marks(table[names]), encode_families(table, schema)
    for name in (name for name in names if name not in schema):
        cells, role = table[name], _get_role(name, data, grouping)
        source_name = data.label_from or name if role == "label" else name
        is_declared = source_name in data.columns
        spec = infer_column(
            name, cells, table["participant"], declared_types.get(name), marks, is_declared
        )
        if spec.type == "category" and role not in ("label", "task"):
            table[name] = _unify_spellings(cells, cells.map(normalize_text).map(normalize_label))
        if role == "confound" and spec.type == "category" and families is not None:
            # A value that stays within one family, such as a mother's id, is never in both sets.
            family_counts = pd.Series(families, table.index).groupby(cells[cells != ""]).nunique()
            if len(family_counts) > 2 and family_counts.max() == 1:
                spec = ColumnSpec(name=name, type="id")
        if role == "confound" and spec.type in ("id", "text"):
            role = "ignored"
        schema[name] = spec.model_copy(update={"role": role})
        if spec.is_numeric and spec.ambiguity and role != "outcome":
            errors.append(f"in the column {source_name}, {spec.ambiguity}")
    errors = [f"{data.cohort}: {error}" for error in errors]
    return TypedTable(table, {name: schema[name] for name in table}, errors)


def _unify_spellings(cells: pd.Series, keys: pd.Series) -> pd.Series:
    return cells.groupby(keys).transform("first")


def _get_declared_types(data: DataSection, grouping: list[str]) -> dict[str, ColumnType]:
    types: dict[str, ColumnType] = dict(data.columns)
    for name in (*data.categories, *grouping, "task"):
        types[name] = "category"
    types["label"] = "number" if data.target == "number" else "category"
    return types


def _get_role(name: str, data: DataSection, grouping: list[str]) -> Role:
    names_by_role: dict[Role, list[str]] = {
        "label": ["label"],
        "task": ["task"],
        "outcome": [*data.outcomes, data.label_from or "", data.event_from or ""],
        "covariate": data.covariates,
        "group": grouping,
    }
    return next((role for role, names in names_by_role.items() if name in names), "confound")
