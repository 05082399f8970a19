"""The data frames behind the CSV files."""

from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis import comparisons, factorial, tuning
from brainmgf.analysis.added_value import build_added_value_frame
from brainmgf.analysis.confounds import build_confound_rows, get_confound_header
from brainmgf.analysis.gates import build_gate_rows
from brainmgf.analysis.learning_curve import build_learning_curve_frame
from brainmgf.analysis.results import FoldResult, Results
from brainmgf.analysis.verdicts import (
    Finding,
    PermutationTest,
    compute_findings,
    compute_permutation_tests,
)
from brainmgf.planning.outcome import FOLD_KEY_COLUMNS
from brainmgf.stats.jackknife import Scores, ScoringGroup
from trainables.metrics import PAPER_METRIC_COUNT

Frames = dict[str, pd.DataFrame]


def build_frames(results: Results) -> Frames:
    manifest, loss_column = results.manifest, f"{results.target.primary_metric_name}_lost"
    permutation_tests = {task: compute_permutation_tests(results, task) for task in results.tasks}
    findings = {
        task: compute_findings(results, task, permutation_tests[task]) for task in results.tasks
    }
    comparison_rows = [
        row
        for task in findings
        for row in comparisons.build_comparison_rows(results, task, findings[task])
    ]
    left_out, notes = (
        [record.model_dump() for record in rows] for rows in (manifest.left_out, manifest.notes)
    )
    summary = _build_summary_frame(results, findings)
    return {
        "summary": summary,
        "folds": _build_folds_frame(results),
        "predictions": _build_predictions_frame(results),
        "splits": _build_splits_frame(results),
        "fits": _build_fits_frame(results),
        "comparisons": build_frame(comparison_rows, comparisons.COLUMNS),
        "confounds": _build_confounds_frame(results, findings),
        "added": build_added_value_frame(results, findings),
        "gates": build_frame(
            build_gate_rows(results),
            [*FOLD_KEY_COLUMNS, "modality", "mean", "sd", "p", loss_column],
        ),
        "permutations": _build_permutations_frame(results, permutation_tests),
        "breakdown": _build_breakdown_frame(results),
        "learning_curve": build_learning_curve_frame(results, summary),
        "search": tuning.build_search_frame(results),
        "importance": tuning.build_importance_frame(results),
        "effects": factorial.build_effects_frame(results),
        "left_out": build_frame(left_out, ["row", "recording", "reason"]),
        "notes": build_frame(notes, ["row", "recording", "modality", "note"]),
    }


def build_frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """Return a frame of `rows` that starts with `columns`, even if `rows` is empty."""
    table = pd.DataFrame(rows)
    return table.reindex(columns=[*columns, *table.columns.difference(columns, sort=False)])


def _add_settings(row: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return `row` with `settings`. A user's setting named like a column gets a prefix."""
    return row | {f"setting_{k}" if k in row else k: v for k, v in settings.items()}


def _cast_integer_columns(table: pd.DataFrame, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Use a nullable integer type, since a setting that some variants lack would print as 64.0."""
    floats = table.select_dtypes("float").dropna(axis=1, how="all")
    integer_columns = [
        name for name in floats if not any(isinstance(row.get(name), float) for row in rows)
    ]
    return table.astype(dict.fromkeys(integer_columns, "Int64"))


def _compute_metrics(scores: Scores, groups: list[ScoringGroup]) -> dict[str, float]:
    return {
        name: scores.compute_mean(metric, groups)
        for name, metric in scores.ground_truth.target.metrics.items()
    }


def _list_finished_folds(results: Results) -> list[tuple[FoldResult, Scores, ScoringGroup]]:
    return [
        (fold, results.get_scores(*row), group)
        for row, planned_folds in results.rows.items()
        if (folds := [fold for fold in planned_folds if fold.selected_fits])
        for fold, group in zip(folds, results.get_scores(*row).by_fold, strict=True)
    ]


def _build_folds_frame(results: Results) -> pd.DataFrame:
    rows = [
        _add_settings(
            fold.key_columns
            | {"held_out": fold.split.held_out}
            | _compute_metrics(scores, [group]),
            fold.get_settings(fold.best_index or 0),
        )
        for fold, scores, group in _list_finished_folds(results)
    ]
    return _cast_integer_columns(
        build_frame(rows, [*FOLD_KEY_COLUMNS, "held_out", *results.target.metrics]), rows
    )


def _build_predictions_frame(results: Results) -> pd.DataFrame:
    columns, rows, labels = ["row", "participant", "label"], [], results.manifest.labels
    recording_columns = {name: results.recordings[name].to_numpy() for name in columns}
    outputs = results.target.get_prediction_columns(labels)
    for fold, _, group in _list_finished_folds(results):
        cells = {name: values[group.rows] for name, values in recording_columns.items()}
        cells |= dict(zip(outputs, group.values.reshape(len(group.rows), -1).T, strict=True))
        cells |= {
            f"alpha_{modality}": alpha for modality, alpha in results.average_gates(fold).items()
        }
        cells |= {"called": np.array(labels, object)[group.calls]} if labels else {}
        rows += [
            fold.key_columns | {name: values[i] for name, values in cells.items()}
            for i in np.argsort(cells["row"])
        ]
    table = build_frame(rows, [*FOLD_KEY_COLUMNS, *columns, *outputs])
    return table.assign(called=table.pop("called")) if "called" in table else table


def _build_splits_frame(results: Results) -> pd.DataFrame:
    keys, recording_indices = [], []
    for fold in results.manifest.folds:
        for inner, split in enumerate(fold.inner):
            for role, rows in (dict(split) | {"test": fold.test}).items():
                keys += [
                    (fold.task, fold.repeat, fold.fold, inner, role, "+".join(fold.only))
                ] * len(rows)
                recording_indices += sorted(rows)
    table = pd.DataFrame(keys, columns=["task", "repeat", "fold", "inner", "role", "only"])
    identifiers = results.recordings.loc[recording_indices, ["row", "participant"]].reset_index(
        drop=True
    )
    columns = ["task", "repeat", "fold", "inner", "row", "participant", "role"]
    columns += ["only"] if any(fold.only for fold in results.manifest.folds) else []
    return table.join(identifiers)[columns]


def _build_fits_frame(results: Results) -> pd.DataFrame:
    rows = []
    outcome_columns = ["epochs_run", "valid_loss", "valid_auc", "node", "error"]
    outcome_columns += ["device", "stack", "seconds"]
    for fold in results.folds:
        for index, candidate in enumerate(fold.candidates):
            for inner, fit in enumerate(candidate.fits):
                outcome = results.outcomes.get(fit)
                run_id = outcome and results.store.runs[fit].id
                row = {"fit": fit, "run_id": run_id} | fold.key_columns
                row |= {"candidate": index, "inner": inner, "selected": index == fold.best_index}
                row |= {"status": outcome.status if outcome else "pending"}
                row |= {name: getattr(outcome, name, None) for name in outcome_columns}
                rows.append(
                    _add_settings(
                        row, fold.get_settings(index) | (outcome.learnt if outcome else {})
                    )
                )
    columns = ["fit", "run_id", *FOLD_KEY_COLUMNS, "candidate", "inner", "status", "selected"]
    columns += outcome_columns
    return _cast_integer_columns(build_frame(rows, columns), rows)


def _build_summary_frame(results: Results, findings: dict[str, dict[str, Finding]]) -> pd.DataFrame:
    """Return a row per variant. One with a missing fold has no scores, as they would be biased."""
    rows, target = [], results.target
    interval_columns = [f"{target.primary_metric_name}_low", f"{target.primary_metric_name}_high"]
    test_columns = ["test", "p", "p_adjusted"]
    ranking_columns = ["people_ranked_rightly", "people_paired"]
    for (task, name), folds in results.rows.items():
        row: dict[str, Any] = {"task": task, "variant": name}
        row |= {"modalities": "+".join(results.variants[name].modalities)}
        row |= {
            "folds": sum(bool(fold.selected_fits) for fold in folds),
            "folds_planned": len(folds),
        }
        row |= {"folds_failed": sum(fold.has_ended and not fold.selected_fits for fold in folds)}
        if finding := findings[task].get(name):
            scores = results.get_scores(task, name)
            for metric_name, metric in target.metrics.items():
                values = pd.Series(scores.compute_group_scores(metric))
                row |= {f"{metric_name}_mean": values.mean(), f"{metric_name}_sd": values.std()}
                # A pooled score counts as defined in every fold.
                row[f"{metric_name}_folds"] = values.count() * len(folds) // len(values)
            row |= dict(zip(interval_columns, finding.estimate[1:3], strict=True))
            row |= {"verdict": str(finding.verdict), "confound": finding.confound or None}
            row |= dict(zip(test_columns, finding.deciding_test, strict=True))
            row |= {
                "pooled": _describe_pooled_metrics(scores),
                "people": len({*results.ground_truth.participant_ids[scores.rows]}),
            }
            if (counts := scores.count_correctly_ranked())[1]:
                row |= dict(zip(ranking_columns, counts, strict=True))
        rows.append(row)
    names = list(target.metrics)
    paper_metrics, other_metrics = names[:PAPER_METRIC_COUNT], names[PAPER_METRIC_COUNT:]
    columns = ["task", "variant", "modalities", "folds", "folds_planned", "folds_failed"]
    columns += [f"{metric_name}_{kind}" for metric_name in paper_metrics for kind in ("mean", "sd")]
    columns += [*interval_columns, *(f"{metric_name}_folds" for metric_name in paper_metrics)]
    columns += [
        f"{metric_name}_{kind}" for metric_name in other_metrics for kind in ("mean", "sd", "folds")
    ]
    columns += ["verdict", "confound", *test_columns, "pooled", "people", *ranking_columns]
    return build_frame(rows, columns).astype(dict.fromkeys(["people", *ranking_columns], "Int64"))


def _describe_pooled_metrics(scores: Scores) -> str:
    """Return which metrics are computed on pooled predictions instead of averaged over folds."""
    others = f"all but {scores.ground_truth.target.primary_metric_name}"
    return "all" if scores.is_pooled else others if scores.has_single_unit_folds else "none"


def _build_confounds_frame(
    results: Results, findings: dict[str, dict[str, Finding]]
) -> pd.DataFrame:
    columns = results.manifest.confound_columns
    rows = [
        {"task": task, "variant": name} | row
        for task, task_findings in findings.items()
        for name, finding in task_findings.items()
        for row in build_confound_rows(finding, results.get_scores(task, name), columns)
    ]
    return build_frame(
        rows, ["task", "variant", *get_confound_header(results.target.primary_metric_name)]
    )


def _build_permutations_frame(
    results: Results, permutation_tests: dict[str, dict[str, PermutationTest]]
) -> pd.DataFrame:
    rows = [
        {
            "task": task,
            "variant": name,
            "metric": results.target.primary_metric_name,
            "observed": test.observed,
            "permutations": len(test.null_scores),
            "p": test.p,
            "planned": test.planned_count,
            "failed": test.failed_count,
            "null_mean": pd.Series(test.null_scores, dtype=float).mean(),
            "p_adjusted": test.p_adjusted,
        }
        for task in results.tasks
        for name, test in permutation_tests[task].items()
    ]
    columns = ["task", "variant", "metric", "observed", "permutations", "p"]
    return build_frame(rows, [*columns, "planned", "failed", "null_mean", "p_adjusted"])


def _build_breakdown_frame(results: Results) -> pd.DataFrame:
    """Return metrics per value of a column such as site: pooled over folds, averaged over repeats."""
    rows, recordings = [], results.recordings
    for column in recordings.columns.difference(
        ["row", "participant", "label", "task"], sort=False
    ):
        cells = recordings[column].to_numpy()
        for task, name in filter(results.is_complete, results.rows):
            scores = results.get_scores(task, name)
            for value in sorted({*cells[scores.rows]}):
                groups = [
                    group.select_rows(cells[group.rows] == value) for group in scores.by_repeat
                ]
                key_columns = {"task": task, "variant": name, "column": column, "value": value}
                rows.append(
                    key_columns
                    | {"recordings": len(groups[0].rows)}
                    | _compute_metrics(scores, groups)
                )
    return build_frame(
        rows, ["task", "variant", "column", "value", "recordings", *results.target.metrics]
    )
