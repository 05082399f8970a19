"""The paper's tables, and the tables of statistical tests."""

import math
from string import ascii_lowercase
from typing import Any

import pandas as pd

from brainmgf.analysis.comparisons import find_comparison
from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.errors import format_truncated_list
from brainmgf.planning.outcome import UNUSABLE_STATUSES
from brainmgf.report import factorial, prose, tuning
from brainmgf.report.covariates import build_added_value_table
from brainmgf.report.formats import Table, number_tables
from brainmgf.report.learning_curve import build_learning_curve_table
from brainmgf.stats.estimates import ALPHA
from trainables.metrics import PAPER_METRIC_COUNT, Metric

# The variants in the paper's Table 2, in addition to the single-modality ones.
_FUSED_VARIANTS = ("brain_mgf", "brain_mgf_plus")

_TEST_MARKS = {"jackknife": "", "permutations": " (P)", "paired": " (W)"}


def build_tables(results: Results, frames: Frames, **extra_tables: Table) -> dict[str, Table]:
    """Return the non-empty tables by file name, numbered in order."""
    tables = _build_paper_tables(results, frames) | {
        "ablations": _build_ablations_table(results, frames),
        "effects": factorial.build_effects_table(results, frames),
        "added": build_added_value_table(results, frames),
        "gates": _build_gates_table(results, frames),
        "permutations": _build_permutations_table(results, frames),
        "held_out": _build_held_out_table(results, frames),
        "learning_curve": build_learning_curve_table(results, frames),
        "search": tuning.build_search_table(results, frames),
        "choices": tuning.build_choices_table(results, frames),
    }
    tables |= extra_tables
    number_tables(table for table in tables.values() if table.rows)
    # Unnumbered: it accompanies the answer, which is last in a terminal and first in a report.
    tables["verdicts"] = _build_verdicts_table(results, frames)
    if results.manifest.simulated:
        for table in tables.values():
            table.title += " (simulated)"
    return {name: table for name, table in tables.items() if table.rows}


def _build_paper_tables(results: Results, frames: Frames) -> dict[str, Table]:
    rows, tables = frames["summary"].to_dict("records"), {}
    for index, task in enumerate(results.tasks):
        letter = "" if index == 0 else ascii_lowercase[index] if index < 26 else f"_{index + 1}"
        title = f"Table 1{letter}. Models" + ("" if task == "all" else f", {task}")
        task_rows = [row for row in rows if row["task"] == task]
        tables[f"table1{letter}"] = _build_scores_table(
            results, frames, title, task_rows, ["variant", "modalities"]
        )
    if len(results.tasks) > 1:  # or it would repeat rows of Table 1
        table2_rows = [
            row
            for row in rows
            if row["variant"] in (*results.manifest.modalities, *_FUSED_VARIANTS)
        ]
        table2_rows.sort(
            key=lambda row: (results.tasks.index(row["task"]), row["variant"] in _FUSED_VARIANTS)
        )
        title = "Tasks and modalities"
        tables["table2"] = _build_scores_table(
            results, frames, title, table2_rows, ["task", "variant"]
        )
    return tables


def get_primary_comparisons(results: Results, frames: Frames) -> pd.DataFrame:
    return frames["comparisons"][
        frames["comparisons"]["metric"] == results.target.primary_metric_name
    ]


def list_ablation_rows(results: Results, frames: Frames) -> list[dict[str, Any]]:
    """Return each summary row that has a base, with their comparison if both are complete."""
    rows, comparisons = {}, get_primary_comparisons(results, frames)
    for row in frames["summary"].to_dict("records"):
        base = results.variants[row["variant"]].compare_to or ""
        if results.is_ablation(row["task"], row["variant"]) and base != row["variant"]:
            test = find_comparison(
                comparisons[comparisons["task"] == row["task"]], row["variant"], base
            )
            # Two rows that are each other's base are one comparison; the later is kept.
            pair = {"variant": row["variant"], "base": base}
            rows[row["task"], frozenset(pair.values())] = row | (test or {}) | pair
    return list(rows.values())


def _build_scores_table(
    results: Results,
    frames: Frames,
    title: str,
    rows: list[dict[str, Any]],
    label_columns: list[str],
) -> Table:
    best_cells, metrics = set(), dict(list(results.target.metrics.items())[:PAPER_METRIC_COUNT])
    for column, (metric_name, metric) in enumerate(metrics.items(), len(label_columns)):
        ranking_keys = [metric.get_ranking_key(row[f"{metric_name}_mean"]) for row in rows]
        by_task = pd.Series(ranking_keys, dtype=float).groupby([row["task"] for row in rows])
        is_best = (by_task.transform("max") == ranking_keys) & (by_task.transform("count") > 1)
        best_cells |= {
            (row_index, column)
            for row_index in is_best.index[is_best]
            if _is_eligible_for_best(results, rows[row_index], metric)
        }
    cells = [
        [row[label] for label in label_columns]
        + [_format_score(row, *item) for item in metrics.items()]
        for row in rows
    ]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    caption = prose.build_caption(results.manifest, tasks, {row["variant"] for row in rows})
    threshold = prose.describe_threshold(results.manifest)
    caption += f" {_describe_averaging(results, rows)} {threshold}".rstrip()
    if percent_headings := [metric.heading for metric in metrics.values() if metric.is_percentage]:
        caption += f" {percent_headings[0]} to {percent_headings[-1]} are in percent."
    if any(
        0 < row[f"{metric_name}_folds"] < row["folds"] for row in rows for metric_name in metrics
    ):
        caption += " (n): defined in only n folds, and averaged over those."
    shown_rows = {(row["task"], row["variant"]) for row in rows}
    fits = frames["fits"]
    failed = fits[fits["status"].isin(UNUSABLE_STATUSES)]
    if count := sum(
        row in shown_rows for row in zip(failed["task"], failed["variant"], strict=True)
    ):
        caption += f" {count} fits failed, and their candidates could not be chosen."
    return Table(
        title,
        caption,
        [label.capitalize() for label in label_columns]
        + [metric.heading for metric in metrics.values()],
        cells,
        len(label_columns),
        best_cells,
    )


def _is_eligible_for_best(results: Results, row: dict[str, Any], metric: Metric) -> bool:
    """Exclude constant predictors, which maximise specificity and often accuracy."""
    if results.variants[row["variant"]].model_spec.role == "chance":
        return False
    return (
        metric.input_field != "calls"
        or row["balanced_accuracy_mean"] > 1 / len(results.manifest.labels) + 1e-9
    )


def _describe_averaging(results: Results, rows: list[dict[str, Any]]) -> str:
    pooling = prose.describe_pooling(results.manifest, [row["pooled"] for row in rows])
    return (
        f"{pooling} The SD of a pooled score is over repeats."
        if pooling
        else "Mean ± SD over folds."
    )


def _format_score(row: dict[str, Any], metric_name: str, metric: Metric) -> str:
    if row["folds"] < row["folds_planned"]:
        failed = f", {row['folds_failed']} failed" if row["folds_failed"] else ""
        return f"{row['folds']}/{row['folds_planned']} folds{failed}"
    mean, sd, defined_count = (row[f"{metric_name}_{kind}"] for kind in ("mean", "sd", "folds"))
    if not defined_count:
        return "undefined"
    text = " ± ".join(metric.format_value(value) for value in (mean, sd) if pd.notna(value))
    return f"{text} ({defined_count:.0f})" if defined_count < row["folds"] else text


def _build_verdicts_table(results: Results, frames: Frames) -> Table:
    target, cells = results.target, []
    primary, other_metrics = (
        target.primary_metric,
        list(target.metrics.items())[PAPER_METRIC_COUNT:],
    )
    rows = frames["summary"].dropna(subset="verdict").to_dict("records")
    for row in rows:
        low, high = (row[f"{target.primary_metric_name}_{suffix}"] for suffix in ("low", "high"))
        verdict = row["verdict"].replace("_", " ")
        if pd.notna(row["confound"]):
            verdict += f": {format_truncated_list(row['confound'].split(', '), 3)}"
        cells.append(
            [
                *(row["task"], row["variant"]),
                verdict,
                primary.format_value(row[f"{target.primary_metric_name}_mean"]),
                primary.format_interval(low, high),
                prose.format_p_value(row["p_adjusted"]) + _TEST_MARKS[row["test"]],
                *(
                    metric.format_value(row[f"{metric_name}_mean"])
                    for metric_name, metric in other_metrics
                ),
            ]
        )
    caption = (
        f"{prose.format_banner(results.manifest)}Each variant against chance{primary.unit_suffix}. "
        f"Intervals and p come from the jackknife over {prose.get_unit_name(results.ground_truth)}, "
        "and p is adjusted by Holm's method over the models, or "
        "over the ablations. Confounded: those columns predict the label, and given them no effect was shown."
    )
    if any(row["test"] == "permutations" for row in rows):
        caption += " (P): from permutations, adjusted by the highest score of each."
    if any(row["test"] == "paired" for row in rows):
        caption += " (W): from comparisons within each participant."
    header = ["Task", "Variant", "Verdict", primary.heading, "95% interval", "Adjusted p"]
    header += [metric.heading for _, metric in other_metrics]
    return Table("Verdicts", caption, header, cells, label_column_count=3)


def _build_ablations_table(results: Results, frames: Frames) -> Table:
    cells, primary = [], results.target.primary_metric
    rows = list_ablation_rows(results, frames)
    for row in rows:
        test = ["unfinished"] * 3
        if "difference" in row:
            test = prose.format_difference_cells(primary, row)
        score = _format_score(row, results.target.primary_metric_name, primary)
        cells.append([row["task"], row["variant"], row["base"], score, *test])
    names = {row[role] for row in rows for role in ("variant", "base")}
    caption = (
        f"{prose.build_caption(results.manifest, results.tasks, names)} "
        f"Each row's {primary.heading}{primary.unit_suffix} minus that of its base on the same folds. "
        f"{_describe_averaging(results, rows)} Intervals and p come from the "
        f"jackknife over {prose.get_unit_name(results.ground_truth)}; "
        "p is adjusted by Holm's method over the values of one setting."
    )
    header = [
        "Task",
        "Variant",
        "Base",
        primary.heading,
        "Difference",
        "95% interval",
        "Adjusted p",
    ]
    return Table("Ablations", caption, header, cells, label_column_count=3)


def _build_gates_table(results: Results, frames: Frames) -> Table:
    cells, primary = [], results.target.primary_metric
    for (task, name, modality), gate in frames["gates"].groupby(
        ["task", "variant", "modality"], sort=False
    ):
        if results.is_complete((task, name)):
            decreases = gate[f"{results.target.primary_metric_name}_lost"].dropna()
            cells.append(
                [
                    *(task, name, modality),
                    f"{gate['mean'].mean():.2f} ± {gate['mean'].std():.2f}",
                    f"{gate['mean'].min():.2f} to {gate['mean'].max():.2f}",
                    f"{(gate['p'] < ALPHA).sum()}/{gate['p'].count()}"
                    if gate["p"].count()
                    else "undefined",
                    f"{primary.format_value(decreases.mean(), '+')} ± {primary.format_value(decreases.std())}"
                    if len(decreases) > 1
                    else "not computed",
                ]
            )
    caption = (
        f"{prose.format_banner(results.manifest)}The gate's weight on the test recordings, mean ± SD and range "
        "over folds. The Wilcoxon test against uniform weights describes one fold's network, and a weight "
        f"depends on the scale of its embedding, so judge a modality by the "
        f"{primary.heading}{primary.unit_suffix} lost when its "
        "graphs are replaced by the training mean."
    )
    header = [
        "Task",
        "Variant",
        "Modality",
        "Weight",
        "Range",
        "Folds with p < 0.05",
        f"{primary.heading} lost without",
    ]
    return Table("Gate weights", caption, header, cells, label_column_count=3)


def _build_permutations_table(results: Results, frames: Frames) -> Table:
    primary = results.target.primary_metric
    cells = [
        [
            *(row["task"], row["variant"]),
            *(primary.format_value(row[key]) for key in ("observed", "null_mean")),
            f"{row['permutations']}"
            + (f"/{row['planned']}" if row["permutations"] < row["planned"] else ""),
            *(prose.format_p_value(row[key]) for key in ("p", "p_adjusted")),
        ]
        for row in frames["permutations"].to_dict("records")
    ]
    caption = (
        f"{prose.format_banner(results.manifest)}{primary.heading}{primary.unit_suffix} beside that of "
        "the whole procedure on permuted "
        "labels. p = (1 + k) / (1 + N), where k of N permutations scored as high. The adjusted p "
        "counts those in which any of the variants did (Westfall and Young's step-down method)."
    )
    header = ["Task", "Variant", primary.heading, "Permuted", "N", "p", "Adjusted p"]
    return Table("Permutation tests", caption, header, cells)


def _build_held_out_table(results: Results, frames: Frames) -> Table:
    """Return the score at each held-out group. Empty unless the folds leave one group out."""
    validation = results.manifest.validation
    group, primary = validation.group_by, results.target.primary_metric
    if validation.folds != "leave_one_out" or group is None or group == "participant":
        return Table("", "", [], [])
    scores = (
        frames["folds"]
        .groupby(["task", "held_out", "variant"])[results.target.primary_metric_name]
        .mean()
    )

    def format_cell(task: str, site: str, name: str) -> str:
        if (task, name) not in results.rows:
            return ""
        return (
            primary.format_value(scores.get((task, site, name), math.nan))
            if results.is_complete((task, name))
            else "unfinished"
        )

    sites = {
        (fold.task, fold.held_out): f"{fold.held_out} ({len(fold.test)})"
        for fold in results.manifest.folds
        if not fold.only
    }
    grid = [[group.capitalize(), *results.variants]]
    for (task, site), site_label in sites.items():
        label = site_label if task == "all" else f"{task}: {site_label}"
        grid.append([label, *(format_cell(task, site, name) for name in results.variants)])
    if len(grid) < len(grid[0]):  # a page fits more rows than columns
        grid[0][0] = "Variant"
        grid = [list(column) for column in zip(*grid, strict=True)]
    caption = (
        f"{prose.format_banner(results.manifest)}{primary.heading}{primary.unit_suffix} on each {group} "
        "(recording count in brackets), of models that were trained on the others."
    )
    return Table(f"Each {group} held out", caption, grid[0], grid[1:], label_column_count=1)
