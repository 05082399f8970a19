"""The overview that `brainmgf check` prints."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import pandas as pd

from brainmgf.errors import InputError, format_truncated_list, suggest_name
from brainmgf.execution.duration import Duration, estimate_duration
from brainmgf.planning.design import Design, count_resampling_runs
from brainmgf.planning.plan import Plan
from brainmgf.report import prose
from brainmgf.report.columns import describe_cluster, describe_column
from brainmgf.report.covariates import describe_covariate
from brainmgf.stats.confounds import find_determining_columns
from brainmgf.stats.selection import TermSelector
from brainmgf.tracking.manifest import Manifest, ModalityMetadata, OuterFold
from brainmgf.tracking.manifest_builder import describe_design


class Overview:
    """The data, splits and fit counts of a study. Print it, or read its attributes.

    Attributes:
        recordings: The rows of the cohort that are used.
        left_out: The excluded rows, each with its reason.
        notes: Isolated nodes and unused spans of single recordings.
        columns: The `name`, `type` and `role` of each column of the cohort table.
        column_scores: How well each other column predicts the label.
        fits: The number of fits in the study.

    Example:
        >>> brainmgf.check("study.yaml").connectivity("fmri").mean(0)
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._cohort, manifest = design.cohort, describe_design(design)
        self._manifest = Manifest.model_validate(manifest)
        self.recordings, self.left_out, self.notes, self.column_scores = (
            pd.DataFrame(manifest[key])
            for key in ("recordings", "left_out", "notes", "column_scores")
        )
        self.columns = pd.DataFrame(manifest["column_specs"])[["name", "type", "role"]]
        self._fit_counts: dict[str, int] = defaultdict(int)
        for search in Plan(design).searches:
            first_round_count = len(list(search.advance_rounds({}, lambda _: [])))
            self._fit_counts[search.variant.name] += first_round_count + search.count_future_fits()
        self._resampling_fit_count = sum(
            self._fit_counts[v.name] * count_resampling_runs(design.study, v)
            for v in design.variants
        )
        self.fits = sum(self._fit_counts.values()) + self._resampling_fit_count

    @cached_property
    def duration(self) -> Duration:
        """The estimated duration on this machine. Timing the variants takes some seconds."""
        return estimate_duration(self._design)

    def connectivity(self, name: str) -> np.ndarray:
        """Return the modality's matrices, [recordings, nodes, nodes], in the order of `recordings`.

        They are a series' Pearson correlations, or a file's own matrix, rescaled. A
        recording that is kept without the modality has NaN. `layout: features` gives its vectors,
        [recordings, features].
        """
        attribute = "vector" if self._get_modality_metadata(name).kind == "features" else "pearson"
        arrays = {
            row: getattr(graph, attribute)
            for row, graph in self._cohort.graphs[name.casefold()].items()
        }
        empty = np.full_like(next(iter(arrays.values())), np.nan)
        return np.stack([arrays.get(row, empty) for row in self._cohort.rows])

    def nodes(self, name: str) -> list[str]:
        """Return the names of the modality's nodes. Unnamed nodes are numbered from 1."""
        return self._get_modality_metadata(name).node_names

    def _describe_dropped_recordings(self) -> list[str]:
        rows = self._cohort.list_incomplete_exclusions()
        participant_ids = self._cohort.index.table["participant"]
        excluded_ids = {*participant_ids[rows]} - {*participant_ids[self._cohort.rows]}
        line = (
            f"`missing: drop` excludes {len(excluded_ids)} participants and {len(rows)} recordings that have "
            "only some of the modalities. `data: {missing: keep}` would use them."
        )
        return [line] if rows else []

    def _get_modality_metadata(self, name: str) -> ModalityMetadata:
        modalities = self._manifest.modalities
        if name.casefold() not in modalities:
            raise InputError(f"the study has no modality {name}. {suggest_name(name, modalities)}")
        return modalities[name.casefold()]

    def __repr__(self) -> str:
        manifest, target = self._manifest, self._manifest.ground_truth.target
        first_repeat_folds = [fold for fold in manifest.folds if fold.repeat == 0 and not fold.only]
        counts = [
            *self._fit_counts.items(),
            ("on permuted labels or fewer participants", self._resampling_fit_count),
        ]
        sections = {
            "Cohort": [
                *(prose.describe_cohort(manifest, task) for task in manifest.tasks),
                *self._describe_dropped_recordings(),
            ],
            "Columns": [describe_column(spec) for spec in manifest.column_specs],
            "Possible families": [describe_cluster(cluster) for cluster in manifest.clusters],
            "Modalities": [
                describe_modality(name, metadata) for name, metadata in manifest.modalities.items()
            ],
            "Covariates": [describe_covariate(covariate) for covariate in manifest.covariates],
            "Left out of every variant": _format_exclusions(manifest),
            "Notes": [f"{n.recording}, {n.modality}: {n.note}" for n in manifest.notes],
            f"How well other columns predict the label (test {target.primary_metric.heading}; "
            f"{target.chance_level:g} is chance)": describe_column_scores(manifest),
            "Splits": [prose.describe_splits(manifest), *map(_describe_fold, first_repeat_folds)],
            f"{self.fits} fits": [f"{name}: {count}" for name, count in counts if count],
        }
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([f"{manifest.name}. {prose.format_banner(manifest)}".strip(), *blocks])


def _format_exclusions(manifest: Manifest) -> list[str]:
    """Return a line per reason, since `where` can exclude hundreds of rows."""
    recordings_by_reason = defaultdict(list)
    for exclusion in manifest.left_out:
        recordings_by_reason[exclusion.reason].append(exclusion.recording)
    return [
        f"{format_truncated_list(names, 20)}: {reason}"
        for reason, names in recordings_by_reason.items()
    ]


def describe_modality(name: str, metadata: ModalityMetadata) -> str:
    line = f"{name}: {metadata.nodes} {'features' if metadata.kind == 'features' else 'nodes'}"
    if metadata.lengths:
        span = " to ".join(dict.fromkeys(f"{length:.0f}" for length in metadata.lengths))
        line += f", {span} {'samples' if metadata.kind == 'series' else 's'}"
    if metadata.matrix:
        line += ", connectivity matrices"
    if metadata.lacking:
        line += f", missing in {len(metadata.lacking)} recordings"
    if metadata.kind == "eeg":
        line += f" ({format_truncated_list(metadata.node_names, 300)})"
    if metadata.dropped:
        line += f"; channels dropped: {format_truncated_list(metadata.dropped, 100)}"
    if filters := [
        step for step in metadata.steps if "filtered" in step and metadata.kind == "eeg"
    ]:
        line += f"; {filters[0]}"
    return line


def describe_column_scores(manifest: Manifest) -> list[str]:
    """Return a line per column, with how well it predicts the label on the study's folds."""
    lines, ground_truth = [], manifest.ground_truth
    columns = manifest.confound_columns
    rows = {task: manifest.get_task_rows(task) for task in manifest.tasks}
    determining = {
        task: find_determining_columns(columns, ground_truth, rows[task]) for task in rows
    }
    predictors = {
        task: TermSelector(columns, ground_truth, rows[task]).find_predictors() for task in rows
    }
    for column_score in manifest.column_scores:
        line = column_score.column + (
            "" if column_score.task == "all" else f" ({column_score.task})"
        )
        line += ": undefined" if pd.isna(column_score.score) else f": {column_score.score:.2f}"
        if column_score.column in determining[column_score.task]:
            line += (
                "; it determines the label, so every result will be reported as confounded. If it "
                "follows from the label, list it under data.outcomes"
            )
        elif column_score.column in predictors[column_score.task]:
            line += "; a model may be learning this instead of the label"
        lines.append(line)
    return lines


def _describe_fold(fold: OuterFold) -> str:
    task = "" if fold.task == "all" else f"{fold.task} "
    sizes = [
        f"{len(rows)} {role}" for role, rows in (dict(fold.inner[0]) | {"test": fold.test}).items()
    ]
    held_out = f" ({fold.held_out})" if fold.held_out else ""
    return f"{task}fold {fold.fold}: {', '.join(sizes)}{held_out}"
