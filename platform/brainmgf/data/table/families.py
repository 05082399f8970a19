"""Families: groups of participants who are not independent of each other."""

import re

import numpy as np
import pandas as pd

from brainmgf.data.table.cells import is_missing
from brainmgf.data.table.column_types import SITE_NAME
from brainmgf.data.table.ids import normalize_id
from brainmgf.data.table.schema import Schema
from brainmgf.errors import InputError, format_truncated_list, suggest_name

FAMILY_NAME = re.compile(
    r"(rel[\W_]*)?(fam|family|pedigree|sibship|household|twin[\W_]*pair)"
    r"([\W_]*(id|no|nr|num|number|code|name))?"
)
_MAX_PLAUSIBLE_SIZE = 10  # participants; a larger family must be a small part of the cohort
_MAX_PLAUSIBLE_FRACTION = 0.2
# The groups of a `group_by` column are taken for families if they are this small and this many.
_MAX_MEAN_SIZE, _MIN_FAMILY_COUNT = 4, 8


def find_family_column(
    table: pd.DataFrame, family_from: str | None, group_by: str | None
) -> str | None:
    """Resolve `data.family_from`. A `group_by` column of small groups is the last default."""
    if family_from != "auto":
        if family_from and family_from not in table:
            suggestion = suggest_name(family_from, table)
            raise InputError(f"data.family_from: there is no column {family_from}. {suggestion}")
        return family_from
    sizes = {name: _count_members(table, name) for name in table if FAMILY_NAME.fullmatch(name)}
    names = [name for name in sizes if len(sizes[name])]
    if len(names) > 1:
        raise InputError(
            f"each of the columns {format_truncated_list(names)} could hold family ids. Name one as "
            "data.family_from, or set that to null."
        )
    if names:
        name, participant_count = names[0], table["participant"].nunique()
        if sizes[name].max() > max(
            _MAX_PLAUSIBLE_SIZE, _MAX_PLAUSIBLE_FRACTION * participant_count
        ):
            raise InputError(
                f"{sizes[name].max()} participants have the {name} {sizes[name].idxmax()}, which can "
                f"be a family id or a category. For family ids, set `data: {{family_from: {name}}}` and "
                "empty the cells of unrelated participants. For a category, set it to null."
            )
        return name
    if (
        group_by
        and group_by in table
        and group_by != "participant"
        and not SITE_NAME.fullmatch(group_by)
    ):
        group_sizes = _count_members(table, group_by)
        if len(group_sizes) >= _MIN_FAMILY_COUNT and group_sizes.mean() <= _MAX_MEAN_SIZE:
            return group_by
    return None


def fill_families(table: pd.DataFrame, column: str) -> pd.Series:
    """Return each row's canonical family id: its participant's, or empty if they have none."""
    by_participant = _normalize_ids(table[column]).groupby(table["participant"])
    counts = by_participant.nunique()
    if len(conflicting := counts.index[counts > 1]):
        raise InputError(
            f"the participants {format_truncated_list(conflicting)} have more than one {column}. Give each one "
            "family, or set data.family_from to another column or to null."
        )
    return by_participant.transform("first").fillna("")


def get_family_column(schema: Schema) -> str | None:
    return next((name for name, spec in schema.items() if spec.role == "family"), None)


def encode_families(table: pd.DataFrame, schema: Schema) -> np.ndarray | None:
    """Return an integer per row, or None if no two participants are related.

    Families are numbered by their first participant, so renaming them changes no split.
    """
    if not (column := get_family_column(schema)):
        return None
    participants = table["participant"].str.casefold()
    first_members = participants.groupby(table[column]).transform("min")
    first_members = first_members.mask(table[column] == "", participants)
    if first_members.nunique() == participants.nunique():
        return None
    return pd.factorize(first_members, sort=True)[0]


def _normalize_ids(cells: pd.Series) -> pd.Series:
    return cells.map(lambda cell: None if is_missing(cell) else normalize_id(cell))


def _count_members(table: pd.DataFrame, column: str) -> pd.Series:
    return table["participant"].groupby(_normalize_ids(table[column])).nunique()
