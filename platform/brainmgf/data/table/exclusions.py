"""The rows and participants that a cohort has and a study does not use."""

from collections.abc import Mapping

import pandas as pd

from brainmgf.data.table.ids import normalize_id

# In a derived or prepared table, the reason why a row is only listed. Empty for the other rows.
REASON_COLUMN = "brainmgf_left_out"
WHERE_REASON = "is outside the subgroup of data.where"
_TASK_REASON = "has none of the study's tasks"
_COLUMNS = ["participant", "label", "task", REASON_COLUMN]


def list_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return what identifies each row of `table`, and its reason if it has one."""
    return table.reindex(columns=_COLUMNS, fill_value="").astype(object)


def list_exclusions(
    all_rows: pd.DataFrame, used_rows: list[int], reasons: Mapping[int, str], tasks: list[str]
) -> pd.DataFrame:
    """Return the rows of `all_rows`, from `list_rows`, that are not used, each with its reason.

    `reasons` has the exclusions made after indexing. A row outside `tasks` is returned only if it
    is the first of a participant who has no used or returned row.
    """
    rows = all_rows.copy()
    rows.loc[list(reasons), REASON_COLUMN] = list(reasons.values())
    is_used = rows.index.isin(used_rows)
    in_study = rows["task"].str.casefold().isin(["", *map(str.casefold, tasks)])
    in_study |= rows[REASON_COLUMN] == WHERE_REASON
    is_listed = ~is_used & (rows[REASON_COLUMN] != "") & in_study
    keys = rows["participant"].map(normalize_id)
    is_unmentioned = ~keys.isin(keys[is_used | is_listed]) & ~keys.duplicated()
    rows.loc[is_unmentioned & (rows[REASON_COLUMN] == ""), REASON_COLUMN] = _TASK_REASON
    return rows[is_listed | is_unmentioned]


def describe_row(row: pd.Series) -> str:
    cells = [row[column] for column in ("participant", "label", "task")]
    return " ".join(cell for cell in cells if cell and cell != "all")
