"""The gain in score from adding an adjusted variant's predictions to those of the covariates."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.analysis.verdicts import Finding
from brainmgf.stats.estimates import adjust_holm, estimate_bounded_metric, estimate_difference
from brainmgf.stats.jackknife import Scores

COLUMNS = ["task", "variant", "control", "metric", "alone", "together", "difference", "low", "high"]
COLUMNS += ["p", "p_adjusted", "confound"]


def build_added_value_frame(
    results: Results, findings: dict[str, dict[str, Finding]]
) -> pd.DataFrame:
    """Compare each adjusted variant plus the control `covariates` with that control alone."""
    rows = [row for task in results.tasks for row in _build_task_rows(results, task)]
    for row in rows:  # a nonlinear model can recover the covariates from adjusted edges
        row["confound"] = findings[row["task"]][row["variant"]].confound or None
    return pd.DataFrame(rows, columns=COLUMNS)


def combine_scores(results: Results, task: str, name: str, control: str) -> Scores:
    """Return the scores of the summed logits of the variants `name` and `control`.

    The logits add because adjusted edges are uncorrelated with the covariates.
    """
    variant_folds, control_folds = (
        {
            (fold.split.repeat, fold.split.fold): predictions
            for fold, predictions in zip(
                results.rows[task, variant], results.get_scores(task, variant).folds, strict=True
            )
        }
        for variant in (name, control)
    )
    target, folds = results.target, []
    for key in (key for key in control_folds if key in variant_folds):
        control_fold, variant_fold = control_folds[key], variant_folds[key]
        rows, control_indices, variant_indices = np.intersect1d(
            control_fold.rows, variant_fold.rows, return_indices=True
        )
        if len(rows):
            logits = target.convert_to_logits(control_fold.predictions[control_indices])
            logits = logits - variant_fold.baseline_logit
            logits += target.convert_to_logits(variant_fold.predictions[variant_indices])
            predictions = target.convert_to_predictions(logits)
            folds.append(replace(control_fold, rows=rows, predictions=predictions))
    return Scores(results.ground_truth, folds)


def _build_task_rows(results: Results, task: str) -> list[dict[str, Any]]:
    variants = [results.variants[name] for name in results.list_complete_variants(task)]
    control = next((v.name for v in variants if not v.model_spec.sees_edges), None)
    if not control:
        return []
    metric_name, metric = results.target.primary_metric_name, results.target.primary_metric
    chance, rows = results.target.chance_level, list[dict[str, Any]]()
    for name in (variant.name for variant in variants if variant.always_adjusted):
        combined_scores = combine_scores(results, task, name, control)
        if combined_scores.folds:
            control_scores = results.get_scores(task, control).select_rows(combined_scores.rows)
            combined = combined_scores.compute_jackknife(metric)
            baseline = control_scores.compute_jackknife(metric)
            gain = estimate_difference(combined, baseline, metric)
            if baseline.value < chance:  # a sampling error, which adding noise would also reduce
                gain = estimate_bounded_metric(combined, metric, chance).subtract_constant(chance)
            values = task, name, control, metric_name, baseline.value, combined.value, *gain
            rows.append(dict(zip(COLUMNS, values, strict=False)))
    for row, p in zip(rows, adjust_holm(np.array([row["p"] for row in rows])), strict=True):
        row["p_adjusted"] = p
    return rows
