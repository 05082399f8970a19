"""The gain from hyperparameter search, and the importance of each setting."""

import numpy as np
import pandas as pd

from brainmgf.analysis.results import FoldResult, Results, Row
from brainmgf.planning.importance import compute_importances
from brainmgf.planning.outcome import compute_objective
from brainmgf.stats.estimates import adjust_holm, estimate_difference

_SEARCH_COLUMNS = ["task", "variant", "metric", "searched", "untuned", "difference", "low", "high"]
_SEARCH_COLUMNS += ["p", "p_adjusted", "folds", "folds_untuned"]


def list_searched_rows(results: Results) -> list[Row]:
    return [
        row for row in results.rows if results.variants[row[1]].space and results.is_complete(row)
    ]


def compute_validation_scores(results: Results, fold: FoldResult) -> np.ndarray:
    """Return each candidate's objective value (lower is better), or NaN if it failed."""
    metric = results.manifest.search.metric
    objectives = [
        compute_objective([results.outcomes[fit] for fit in c.fits], metric)
        for c in fold.candidates
    ]
    return np.array([objective[0] if objective else np.nan for objective in objectives])


def build_search_frame(results: Results) -> pd.DataFrame:
    """Compare each searched variant's test score with that of its default configuration."""
    rows, metric = [], results.target.primary_metric
    for task, name in list_searched_rows(results):
        if (default_scores := results.compute_default_scores(task, name)) is None:
            continue
        folds = results.rows[task, name]
        searched = results.get_scores(task, name).compute_jackknife(metric)
        default = default_scores.compute_jackknife(metric)
        values = [task, name, results.target.primary_metric_name, searched.value, default.value]
        values += [*estimate_difference(searched, default, metric), np.nan]
        rows.append(
            [*values, len(folds), sum(fold.best_index == fold.default_index for fold in folds)]
        )
    table = pd.DataFrame(rows, columns=_SEARCH_COLUMNS)
    adjusted = table.groupby("task")["p"].transform(lambda p: adjust_holm(p.to_numpy(float)))
    return table.assign(p_adjusted=adjusted)


def build_importance_frame(results: Results) -> pd.DataFrame:
    """Return each setting's importance. Folds differ in difficulty, so ranks are within a fold."""
    rows = []
    for task, name in list_searched_rows(results):
        candidates, ranks = [], []
        for fold in results.rows[task, name]:
            candidates += [candidate.settings for candidate in fold.candidates]
            scores = pd.Series(compute_validation_scores(results, fold))
            ranks += scores.rank(pct=True, na_option="bottom").tolist()
        importances = dict.fromkeys(results.variants[name].space, 0.0)
        importances |= compute_importances(candidates, ranks)
        ordered = sorted(importances.items(), key=lambda item: -item[1])
        rows += [[task, name, setting, importance] for setting, importance in ordered]
    return pd.DataFrame(rows, columns=["task", "variant", "setting", "importance"])
