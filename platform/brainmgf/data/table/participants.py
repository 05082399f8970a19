"""Give each participant one spelling, so that no split can divide them."""

import re

import numpy as np
import pandas as pd

from brainmgf.data.table.column_types import SITE_NAME
from brainmgf.data.table.families import FAMILY_NAME
from brainmgf.data.table.ids import normalize_id, normalize_text
from brainmgf.errors import format_truncated_list

_TRAIT_NAME = re.compile(rf"sex|gender|{SITE_NAME.pattern}|{FAMILY_NAME.pattern}")


def encode_participants(table: pd.DataFrame) -> np.ndarray:
    """Return an integer per row. The order of the ids, not of the rows, sets it."""
    return pd.factorize(table["participant"].str.casefold(), sort=True)[0]


def unify_participants(table: pd.DataFrame) -> tuple[pd.Series, list[str]]:
    """Return the participant column with one spelling for each id, and validation errors.

    Spellings with one `normalize_id` key are merged, unless the table suggests that they are two
    participants. Those stay apart, and an error names both.
    """
    ids = table["participant"]
    spellings, keys = ids.map(normalize_text), ids.map(normalize_id)
    has_variants = spellings.groupby(keys).transform("nunique") > 1
    conflicts = _find_conflicts(table, spellings, keys, has_variants) if has_variants.any() else {}
    keys = keys.mask(keys.isin(conflicts), spellings)
    # The longest spelling has its zeros and its prefix. Among equals in all but case, the first.
    ranked = sorted(ids.unique(), key=lambda id: (-len(id), id.casefold()))
    key_by_id = dict(zip(ids, keys, strict=True))
    preferred = {key_by_id[id]: id for id in reversed(ranked)}
    errors = [
        f"the participant ids {format_truncated_list(conflicts.values())} may be one participant or two. If one, "
        "use one spelling. If two, give them ids that differ in more than zeros, separators or sub-."
    ]
    return keys.map(preferred), errors if conflicts else []


def _find_conflicts(
    table: pd.DataFrame, spellings: pd.Series, keys: pd.Series, has_variants: pd.Series
) -> dict[str, str]:
    """Return, by key, the spellings that may be two participants and the evidence for that."""
    others = table[~has_variants].groupby([keys[~has_variants], "task"])
    traits = [name for name in table if _TRAIT_NAME.fullmatch(name)]
    if not (others["label"].nunique() > 1).any():
        traits.append("label")
    is_one_row_each = others.ngroups >= has_variants.sum() and others.size().max() == 1
    conflicts = {}
    for key, rows in table[has_variants].groupby(keys[has_variants]):
        evidence = [
            f"different {name}" for name in traits if _has_disjoint_values(rows[name], spellings)
        ]
        if is_one_row_each and not rows["task"].is_unique:
            evidence.append("every other id has one row")
        if evidence:
            conflicts[key] = f"{' and '.join(rows['participant'].unique())} ({evidence[0]})"
    return conflicts


def _has_disjoint_values(cells: pd.Series, spellings: pd.Series) -> bool:
    """Return whether the spellings of an id that have values in `cells` share none of them."""
    cells = cells[cells != ""].map(normalize_id)
    value_sets = [{*values} for _, values in cells.groupby(spellings[cells.index])]
    return len(value_sets) > 1 and not set.intersection(*value_sets)
