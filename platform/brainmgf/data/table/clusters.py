"""Find columns that look like undeclared families: small groups whose members share a label."""

import numpy as np
import pandas as pd
from pydantic import BaseModel

from brainmgf.data.table.cells import is_missing
from brainmgf.data.table.column_types import is_serial_number
from brainmgf.data.table.schema import ColumnSpec, Schema
from brainmgf.stats.jackknife import GroundTruth

_MAX_GROUP_SIZE = 8  # independent units
_MIN_CORRELATION = 0.25  # of the target within groups
# Three groups that each have one label reach the first. Measurements tie by chance and need more.
_MIN_Z_OF_TEXT, _MIN_Z_OF_NUMBERS = 1.7, 3.0


class Cluster(BaseModel):
    """A column whose small groups have more similar targets than chance would give."""

    column: str
    group_count: int
    participant_count: int


def find_clusters(table: pd.DataFrame, schema: Schema, ground_truth: GroundTruth) -> list[Cluster]:
    targets = ground_truth.target.encode_values(ground_truth.values).reshape(len(table), -1)
    unit_targets = pd.DataFrame(targets).groupby(ground_truth.units).mean()
    clusters = []
    for name, spec in schema.items():
        if spec.role in ("confound", "covariate", "group", "ignored"):
            levels = encode_levels(spec, table[name])
            groups = _find_small_groups(levels, ground_truth.units)
            is_quantity = spec.is_numeric and not is_serial_number(spec, table[name])
            if groups and _has_similar_targets(
                groups, levels, ground_truth.units, unit_targets, is_quantity
            ):
                participant_count = len(
                    {*ground_truth.participant_ids[np.isin(levels, list(groups))]}
                )
                clusters.append(
                    Cluster(
                        column=name, group_count=len(groups), participant_count=participant_count
                    )
                )
    return clusters


def encode_levels(spec: ColumnSpec, cells: pd.Series) -> np.ndarray:
    """Return each cell's rank among the distinct values, or -1 if it is missing."""
    if spec.is_numeric:
        return pd.factorize(spec.to_numbers(cells), sort=True)[0]
    return pd.factorize(cells.mask(cells.isin([*filter(is_missing, cells.unique())])), sort=True)[0]


def encode_small_groups(levels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return `levels`, with -1 for every row that is in no small group."""
    return np.where(np.isin(levels, list(_find_small_groups(levels, units))), levels, -1)


def _find_small_groups(levels: np.ndarray, units: np.ndarray) -> dict[int, np.ndarray]:
    """Return the units of each level that a few share; none if most shared levels are large."""
    pairs = np.unique(np.c_[levels, units][levels >= 0], axis=0)
    distinct, starts, sizes = np.unique(pairs[:, 0], return_index=True, return_counts=True)
    is_small = (sizes > 1) & (sizes <= _MAX_GROUP_SIZE)
    if is_small.sum() <= 2 * (sizes > _MAX_GROUP_SIZE).sum():
        return {}
    return {
        int(distinct[i]): pairs[starts[i] : starts[i] + sizes[i], 1]
        for i in np.flatnonzero(is_small)
    }


def _has_similar_targets(
    groups: dict[int, np.ndarray],
    levels: np.ndarray,
    units: np.ndarray,
    unit_targets: pd.DataFrame,
    is_quantity: bool,
) -> bool:
    """Compare squared differences of the target within groups with those between groups.

    For a quantity, the comparison is with adjacent values, so that a trend is not taken for families.
    """
    targets = unit_targets.reindex(range(units.max() + 1)).to_numpy()
    overall = 2 * unit_targets.var().sum()
    if not overall > 1e-12:
        return False
    gains = []
    for level, members in groups.items():
        within, between = 2 * targets[members].var(0, ddof=1).sum(), overall
        if is_quantity:
            neighbours = np.unique(units[(levels >= 0) & (np.abs(levels - level) == 1)])
            differences = targets[members][:, None] - targets[neighbours]
            between = np.square(differences).sum(-1).mean() if len(neighbours) else within
        gains.append((between - within) / overall)
    min_z = _MIN_Z_OF_NUMBERS if is_quantity else _MIN_Z_OF_TEXT
    return bool(np.mean(gains) >= _MIN_CORRELATION and sum(gains) >= min_z * np.linalg.norm(gains))
