"""Evaluation of trained models on an external cohort: its data frames, tables and answer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.confounds import build_confound_rows, get_confound_header
from brainmgf.analysis.frames import build_frame
from brainmgf.analysis.verdicts import Finding, Verdict, assign_verdict
from brainmgf.prediction.metadata import PredictorMetadata
from brainmgf.report.confounds import describe_joint_test
from brainmgf.report.formats import Table
from brainmgf.report.prose import get_unit_name
from brainmgf.stats.columns import Column
from brainmgf.stats.estimates import Estimate, compare_with_chance, estimate_interval
from brainmgf.stats.jackknife import Scores

_CALIBRATION_BIN_COUNT = 5
_VERDICTS = {
    Verdict.ABOVE: "It is above chance in this cohort",
    Verdict.NONE: "There is no evidence that it differs from chance in this cohort",
    Verdict.BELOW: "It is below chance in this cohort",
    Verdict.CONFOUNDED: "It is confounded in this cohort",
}


@dataclass
class ExternalCohort:
    metadata: PredictorMetadata
    origin: str
    scores: Scores
    confounds: list[Column]  # every candidate
    groups: pd.DataFrame  # the scored recordings' categories, such as site
    predictions: pd.DataFrame  # includes the excluded recordings


@dataclass
class Evaluation:
    """The result of `evaluate`. Print it for the formatted tables.

    Args:
        summary: one row, with every metric, its 95% interval, `p` and the `verdict`.
        predictions: a row for each recording.
        breakdown: the metrics within each value of a column such as site.
        calibration: the mean prediction and the observed mean, in bins of equal size.
        confounds: the columns of the joint test, its result, and the primary metric within each.
        formatted: the tables as they are printed.
        answer: the finding, in a few sentences.
        warnings: the limitations of the evaluation.
        folder: the output directory; None if no files were written.

    Example:
        >>> brainmgf.evaluate("results/study", "elsewhere.csv", "ridge").summary["verdict"]
    """

    summary: pd.DataFrame
    predictions: pd.DataFrame
    breakdown: pd.DataFrame
    calibration: pd.DataFrame
    confounds: pd.DataFrame
    formatted: list[Table]
    answer: list[str]
    warnings: list[str] = field(default_factory=list)
    folder: Path | None = None

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        return {k: v for k, v in vars(self).items() if isinstance(v, pd.DataFrame)}

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.frames[name]

    def __repr__(self) -> str:
        lines = self.answer + [f"warning: {warning}" for warning in self.warnings]
        if self.folder:
            lines.append(f"Results are in {self.folder}: report.html and CSV files.")
        return "\n\n".join([*(table.format_text() for table in self.formatted), "\n".join(lines)])


def build_evaluation(external: ExternalCohort, study_scores: Scores) -> Evaluation:
    """Score `external`. `study_scores` are the variant's cross-validation scores in its study."""
    scores, metadata = external.scores, external.metadata
    estimates = _estimate_metrics(scores)
    finding = Finding.from_scores(scores)
    assign_verdict(finding, scores, external.confounds)
    summary: dict[str, Any] = {"task": metadata.task, "variant": metadata.variant}
    summary |= {"modalities": "+".join(metadata.inputs)} | _count_cohort(scores)
    for name, estimate in estimates.items():
        summary |= {
            f"{name}_{kind}": v
            for kind, v in zip(("mean", "low", "high"), estimate[:3], strict=True)
        }
    summary |= {"verdict": str(finding.verdict), "confound": finding.confound or None}
    summary |= {"p": finding.estimate.p}
    breakdown = _build_breakdown_frame(external)
    confounds = build_frame(
        build_confound_rows(finding, scores, external.confounds),
        get_confound_header(metadata.target.primary_metric_name),
    )
    formatted = [_build_metric_table(external, estimates, study_scores)]
    formatted += [_build_group_table(metadata, breakdown)] if len(breakdown) else []
    return Evaluation(
        pd.DataFrame([summary]),
        _add_predicted_labels(external),
        breakdown,
        _build_calibration_frame(external),
        confounds,
        formatted,
        _build_answer(external, finding, confounds, compare_with_chance(study_scores)),
    )


def _estimate_metrics(scores: Scores) -> dict[str, Estimate]:
    target = scores.ground_truth.target
    estimates = {
        name: estimate_interval(scores.compute_jackknife(metric), metric)
        for name, metric in target.metrics.items()
    }
    return estimates | {target.primary_metric_name: compare_with_chance(scores)}


def _count_cohort(scores: Scores) -> dict[str, Any]:
    return {
        "people": len({*scores.ground_truth.participant_ids[scores.rows]}),
        "recordings": len(scores.rows),
    }


def _add_predicted_labels(external: ExternalCohort) -> pd.DataFrame:
    table, labels = external.predictions, external.metadata.labels
    if not labels:
        return table
    predicted_labels = np.array(labels, object)[external.scores.by_fold[0].calls]
    return table.assign(called=table["row"].map(pd.Series(predicted_labels, external.groups.index)))


def _build_breakdown_frame(external: ExternalCohort) -> pd.DataFrame:
    target, cohort, rows = external.metadata.target, external.scores.by_fold[0], []
    bounds = [f"{target.primary_metric_name}_low", f"{target.primary_metric_name}_high"]
    for column, cells in external.groups.items():
        for value in sorted({*cells}):
            mask = (cells == value).to_numpy()
            scores = external.scores.select_rows(np.flatnonzero(mask))
            group = cohort.select_rows(mask)
            row = {"column": column, "value": value} | _count_cohort(scores)
            row |= {
                name: scores.compute_mean(metric, [group])
                for name, metric in target.metrics.items()
            }
            if target.can_score(scores.ground_truth.values[mask]):
                row |= dict(zip(bounds, compare_with_chance(scores)[1:3], strict=True))
            rows.append(row)
    return build_frame(rows, ["column", "value", "people", "recordings", *target.metrics, *bounds])


def _build_calibration_frame(external: ExternalCohort) -> pd.DataFrame:
    metadata, group, tables = external.metadata, external.scores.by_fold[0], []
    y_true = metadata.target.encode_values(external.scores.ground_truth.values)
    outputs = (array.reshape(len(array), -1).T for array in (group.values, y_true))
    for label, predicted, observed in zip(
        metadata.labels[-metadata.target.output_count :] or [""], *outputs, strict=True
    ):
        pairs = pd.DataFrame({"predicted": predicted, "observed": observed})
        bins = pairs.groupby(
            np.ceil(_CALIBRATION_BIN_COUNT * pairs["predicted"].rank() / len(pairs)).to_numpy()
        )
        tables.append(bins.mean().assign(label=label, recordings=bins.size()))
    columns = (["label"] if metadata.labels else []) + ["recordings", "predicted", "observed"]
    return pd.concat(tables, ignore_index=True)[columns]


def _build_metric_table(
    external: ExternalCohort, estimates: dict[str, Estimate], study_scores: Scores
) -> Table:
    metadata, rows = external.metadata, []
    for name, metric in metadata.target.metrics.items():
        value, low, high, _ = estimates[name]
        cells = (
            metric.format_value(value),
            metric.format_interval(low, high),
            metric.format_value(study_scores.compute_mean(metric)),
        )
        rows.append([metric.heading, *cells])
    caption = (
        f"The mean prediction of the study's {len(metadata.settings)} selected models, unchanged. The "
        f"interval is the jackknife's over this cohort's {get_unit_name(external.scores.ground_truth)}; the last "
        "column is the study's own cross-validation."
    )
    if metadata.labels:
        caption += (
            " Proportions are in percent, and labels are predicted with the study's threshold."
        )
    title = f"{metadata.variant} on the new cohort"
    title += " (trained on simulated data)" if metadata.simulated else ""
    header = ["Metric", "Here", "95% interval", "In the study"]
    return Table(title, caption, header, rows, label_column_count=1)


def _build_group_table(metadata: PredictorMetadata, breakdown: pd.DataFrame) -> Table:
    name, metric = metadata.target.primary_metric_name, metadata.target.primary_metric
    columns = ["column", "value", "people", name, f"{name}_low", f"{name}_high"]
    rows = [
        [
            column,
            value or "(empty)",
            str(participant_count),
            metric.format_value(score),
            metric.format_interval(low, high),
        ]
        for column, value, participant_count, score, low, high in breakdown[columns].itertuples(
            index=False
        )
    ]
    header = ["Column", "Value", "Participants", metric.heading, "95% interval"]
    caption = "Within each group. The intervals are not adjusted for multiple comparisons."
    return Table("By group", caption, header, rows)


def _build_answer(
    external: ExternalCohort, finding: Finding, confounds: pd.DataFrame, study_estimate: Estimate
) -> list[str]:
    metadata, scores = external.metadata, external.scores
    metric, counts = metadata.target.primary_metric, _count_cohort(scores)

    def format_estimate(estimate: Estimate) -> str:
        interval = metric.format_interval(estimate.low, estimate.high)
        return f"{metric.format_value(estimate.value)} ({interval})"

    p = finding.estimate.p
    test = "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
    if finding.is_paired:
        test += ", comparing each participant's own recordings"
    reason = (
        f": {finding.confound} could account for the score" if finding.confound else f" ({test})"
    )
    lines = [
        f"{metadata.variant} has {metric.heading} {format_estimate(finding.estimate)} on {counts['people']} "
        f"participants who were not in the study, and had {format_estimate(study_estimate)} in the study.",
        f"{_VERDICTS[finding.verdict]}{reason}.",
    ]
    if finding.joint_test:
        lines.append(describe_joint_test(confounds, metadata.variant))
    if metadata.target.output_count == 1:
        predicted_mean = scores.by_fold[0].values.mean()
        true_mean = float(metadata.target.compute_prior(scores.ground_truth.values))
        lines.append(
            f"It gives {metadata.labels[1]} a mean probability of {predicted_mean:.0%}, and {true_mean:.0%} have it."
            if metadata.labels
            else f"Its mean prediction is {predicted_mean:.4g}, and the true mean is {true_mean:.4g}."
        )
    if excluded_count := len(external.predictions) - counts["recordings"]:
        lines.append(f"{excluded_count} recordings were left out; predictions.csv says why.")
    return lines
