"""Sentences about a study, generated from its settings and results."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from brainmgf.errors import format_truncated_list
from brainmgf.stats.jackknife import GroundTruth
from brainmgf.tracking.manifest import Manifest
from trainables.metrics import Metric


def format_list(items: Iterable[object], conjunction: str = "and") -> str:
    """Join `items` with commas and `conjunction`."""
    *leading, final = [*map(str, items)] or [""]
    serial_comma = "," if len(leading) > 1 else ""
    return f"{', '.join(leading)}{serial_comma} {conjunction} {final}" if leading else final


def format_banner(manifest: Manifest) -> str:
    """Return the warnings that precede any score: smoke test, simulated data."""
    smoke = "Smoke test of one epoch, not a result. " if manifest.smoke else ""
    return smoke + ("These data are simulated. " if manifest.simulated else "")


def get_target_name(manifest: Manifest) -> str:
    """Return the target as a noun phrase."""
    labels = manifest.labels
    if len(labels) == 2:
        return f"{labels[1]} against {labels[0]}"
    return (
        f"which of {format_truncated_list(labels, 12)}"
        if labels
        else manifest.data.label_from or "the label"
    )


def describe_target_distribution(manifest: Manifest, task: str) -> str:
    """Return the recording count of each label, or the range of a numeric target."""
    if not manifest.labels:
        values = manifest.ground_truth.values[manifest.get_task_rows(task)]
        return f"{get_target_name(manifest)} from {values.min():g} to {values.max():g}"
    counts = Counter(row["label"] for row in manifest.recordings if row["task"] == task)
    return ", ".join(f"{counts[label]} {label}" for label in manifest.labels)


def describe_cohort(manifest: Manifest, task: str) -> str:
    rows = manifest.get_task_rows(task)
    return (
        f"{'' if task == 'all' else task + ': '}{len({*manifest.ground_truth.participant_ids[rows]})} participants, "
        f"{len(rows)} recordings ({describe_target_distribution(manifest, task)})."
    )


def describe_splits(manifest: Manifest) -> str:
    return f"{describe_outer_splits(manifest)}. {describe_inner_splits(manifest)}"


def get_unit_name(ground_truth: GroundTruth) -> str:
    """Return the plural of the independent unit."""
    return "participants" if ground_truth.families is None else "families"


def describe_outer_splits(manifest: Manifest) -> str:
    validation = manifest.validation
    group = validation.group_by
    if group == "participant" and manifest.families is not None:
        group = "family"
    scheme = f"Stratified {validation.folds}-fold"
    if validation.folds == "leave_one_out":
        scheme = f"Leave-one-{group or 'recording'}-out"
    repeats = f", repeated {validation.repeats} times" if validation.repeats > 1 else ""
    grouping = {
        None: "with recordings split regardless of participant (group_by: null), so one participant can "
        "be in both training and test sets, which can inflate the scores",
        "participant": "with each participant in one fold",
    }.get(group, f"with each {group} in one fold")
    return f"{scheme} cross-validation{repeats}, {grouping}"


def describe_inner_splits(manifest: Manifest) -> str:
    if (inner := manifest.validation.inner_folds) > 1:
        return f"Validation used {inner} inner folds, whose models were averaged."
    return "Validation used a held-out fifth of each outer training set."


def describe_search(manifest: Manifest, names: Collection[str]) -> str:
    """Describe the searched settings of the variants `names`."""
    search, searched = manifest.search, defaultdict(list)
    for variant in manifest.variants:
        if variant.name in names and variant.space:
            searched[format_list(sorted(variant.space))].append(variant.name)
    if not searched:
        return "No setting was searched."
    method = "TPE" if search.method == "tpe" else f"{search.method} search"
    if search.trials:
        method += f" over up to {search.trials} candidates"
        method += ", with pruning," if search.prune else ""
    metric = (
        manifest.ground_truth.target.primary_metric.heading if search.metric == "auc" else "loss"
    )
    searched_settings = "; ".join(
        f"{settings} for {format_list(variants)}" for settings, variants in searched.items()
    )
    return f"In each outer fold, {method} on validation {metric} chose {searched_settings}."


def describe_matrix_inputs(manifest: Manifest) -> str:
    matrices = [name for name, modality in manifest.modalities.items() if modality.matrix]
    if not matrices:
        return ""
    return f"For {format_truncated_list(matrices)}, one connectivity matrix gave both the features and the edges. "


def build_caption(manifest: Manifest, tasks: list[str], names: Collection[str] = ()) -> str:
    """Return the caption of a table of the variants `names`, by default all."""
    names = names or [variant.name for variant in manifest.variants]
    cohorts = " ".join(describe_cohort(manifest, task) for task in tasks)
    positive = f"Positive: {manifest.labels[1]}. " if len(manifest.labels) == 2 else ""
    return (
        f"{format_banner(manifest)}{cohorts} {positive}"
        f"{describe_matrix_inputs(manifest)}{describe_splits(manifest)} "
        f"{describe_search(manifest, names)}"
    )


def describe_pooling(manifest: Manifest, pooled: list[str]) -> str:
    """Describe the pooling. `pooled` holds the values of that column of summary.csv."""
    target = manifest.ground_truth.target
    if "all" in pooled:
        subject = "Some variants' test" if "none" in pooled else "Test"
        return (
            f"{subject} folds were too small to score alone, so their predictions were pooled, each "
            "without its fold's prior and scale."
        )
    if f"all but {target.primary_metric_name}" in pooled:
        unit = "participant" if manifest.families is None else "family"
        return (
            f"Each test fold held one {unit}, so the {target.primary_metric.heading} compares a "
            f"{unit}'s own recordings; for other metrics the predictions were pooled."
        )
    return ""


def describe_threshold(manifest: Manifest) -> str:
    if len(manifest.labels) == 2:
        threshold = manifest.validation.threshold or "the training set's fraction of positives"
        return f"A recording was classified as positive where its probability exceeded {threshold}."
    multiclass_rule = (
        "A recording was assigned the label whose probability most exceeded its frequency in the "
        "training set."
    )
    return multiclass_rule if manifest.labels else ""


def format_difference_cells(metric: Metric, row: dict[str, Any]) -> list[str]:
    """Return the cells of a comparison's difference, interval and adjusted p."""
    interval = metric.format_interval(row["low"], row["high"], "+")
    return [
        metric.format_value(row["difference"], "+"),
        interval,
        format_p_value(row["p_adjusted"]),
    ]


def format_p_value(p: float, prefix: str = "") -> str:
    return "undefined" if pd.isna(p) else "< 0.001" if p < 0.001 else f"{prefix}{p:.3f}"
