"""Build the candidate confounds: columns, such as site and age, that may predict the label."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brainmgf.data.loader import Cohort
from brainmgf.data.table.clusters import encode_levels, encode_small_groups, find_clusters
from brainmgf.data.table.schema import MAX_LEVELS, ColumnSpec
from brainmgf.planning.splits import Fold
from brainmgf.stats.columns import Column
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores

_MAX_SHARED_LEVELS = 30
_MIN_MEAN_LEVEL_SIZE = 4  # participants, in a column with more levels than that


def build_confound_columns(cohort: Cohort, ground_truth: GroundTruth) -> list[Column]:
    """Return every candidate that varies: the table's, undeclared families, and the recordings'."""
    table, schema = cohort.table, cohort.index.schema
    columns = [
        build_column(schema[name], table[name])
        for name in sorted(schema)
        if schema[name].is_confound_candidate
    ]
    for name in (cluster.column for cluster in find_clusters(table, schema, ground_truth)):
        if schema[name].type != "category":
            groups = encode_small_groups(
                encode_levels(schema[name], table[name]), ground_truth.units
            )
            columns.append(Column.from_categories(f"sharing {name}", groups))
    for modality in cohort.graphs:
        columns += _build_modality_columns(cohort, modality)
    return [column for column in columns if np.ptp(column.strata)]


def build_column(spec: ColumnSpec, cells: pd.Series) -> Column:
    """Return `cells` as a `Column`. Ordinals become categories, which subsume a numeric trend."""
    if spec.type in ("number", "date"):
        return Column.from_numbers(spec.name, spec.to_numbers(cells))
    return Column.from_categories(spec.name, pd.factorize(spec.to_categories(cells), sort=True)[0])


def get_category_names(cohort: Cohort) -> list[str]:
    """Return the columns, such as site, whose values may be stored and shown in a breakdown."""
    table, names = cohort.table, []
    participant_count = table["participant"].nunique()
    for name, spec in cohort.index.schema.items():
        max_count = min(_MAX_SHARED_LEVELS, participant_count // 2)
        if spec.type == "category":
            max_count = max(max_count, participant_count // _MIN_MEAN_LEVEL_SIZE)
        is_shared = spec.type in ("category", "ordinal") and 2 <= table[name].nunique() <= max_count
        if (is_shared or spec.role == "group") and name not in ("label", "task", "row"):
            names.append(name)
    return names


def compute_column_score(column: Column, ground_truth: GroundTruth, folds: list[Fold]) -> float:
    """Return the primary metric of a ridge regression on `column` alone, over `folds`."""
    target, strata, fold_predictions = ground_truth.target, column.strata[:, None], []
    x = (strata if column.ordered else strata == np.unique(strata)).astype(float)
    for fold in folds:
        outer_train, test = np.array(fold.inner[0].outer_train), fold.inner[0].test
        y, centred = (
            target.encode_values(ground_truth.values[outer_train]),
            x - x[outer_train].mean(0),
        )
        gram = centred[outer_train].T @ centred[outer_train] + np.eye(x.shape[1])
        logits = centred[test] @ np.linalg.solve(gram, centred[outer_train].T @ y)
        predictions = target.convert_to_predictions(
            logits.round(9) + target.convert_to_logits(y.mean(0))
        )
        fold_predictions.append(
            FoldPredictions.from_predictions(
                ground_truth, fold.repeat, outer_train, (test, predictions)
            )
        )
    return Scores(ground_truth, fold_predictions).compute_mean(target.primary_metric)


def _build_modality_columns(cohort: Cohort, modality: str) -> Iterator[Column]:
    yield Column.from_categories(f"having {modality}", cohort.get_presence_mask(modality))
    graphs = [cohort.graphs[modality].get(row) for row in cohort.rows]
    usable = np.array([graph and graph.length for graph in graphs], float)
    excluded = np.array([graph.excluded_length if graph else 0 for graph in graphs])
    lengths = {f"length of {modality}": usable + excluded}
    if excluded.any():
        lengths[f"usable length of {modality}"] = usable
    for name, values in lengths.items():
        codes, distinct = pd.factorize(values.round(3), sort=True)
        if len(distinct) > min(MAX_LEVELS, len(values) // _MIN_MEAN_LEVEL_SIZE + 1):
            yield Column.from_numbers(name, values.round(3))
        elif len(distinct) > 1:  # a few protocols, which need not be ordered by length
            yield Column.from_categories(name, codes)
