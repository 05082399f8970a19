"""Sentences about the covariates, and the table of the gain over them."""

from collections.abc import Iterator

import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.data.table.covariates import CovariateMetadata
from brainmgf.report import prose
from brainmgf.report.formats import Table
from brainmgf.report.prose import format_list
from brainmgf.tracking.manifest import Manifest
from trainables.preprocessing.design_matrix import MIN_PARTICIPANTS_PER_TERM


def build_added_value_table(results: Results, frames: dict[str, pd.DataFrame]) -> Table:
    metric = results.target.primary_metric
    cells = [
        [
            row["task"],
            row["variant"] + (" (confounded)" if pd.notna(row["confound"]) else ""),
            *(metric.format_value(row["alone"]), metric.format_value(row["together"])),
            *prose.format_difference_cells(metric, row),
        ]
        for row in frames["added"].to_dict("records")
    ]
    caption = (
        f"{prose.format_banner(results.manifest)}{metric.heading}{metric.unit_suffix} of "
        "the covariates alone, and with an adjusted variant's prediction added to theirs. Where "
        "they alone score below chance, the difference is from chance. Intervals "
        f"and p come from the jackknife over {prose.get_unit_name(results.ground_truth)}; "
        "p is adjusted by Holm's method over a task's rows."
    )
    header = ["Task", "Variant", "Alone", "Together", "Difference", "95% interval", "Adjusted p"]
    return Table(
        "What the brain adds to the covariates", caption, header, cells, label_column_count=2
    )


def describe_covariate(covariate: CovariateMetadata) -> str:
    """Return the covariate's line in `check`."""
    parts = [
        "a number" if covariate.categories is None else f"{len(covariate.categories)} categories"
    ]
    if covariate.empty:
        codes = (
            f" or {format_list((f'{code:g}' for code in covariate.codes), 'or')}"
            if covariate.codes
            else ""
        )
        parts.append(f"empty{codes} in {_format_recording_count(covariate.empty)}")
    if covariate.unseen:
        parts.append(
            f"no fitted offset when {_format_recording_count(covariate.unseen)} are tested"
        )
    return f"{covariate.name}: {'; '.join(parts)}"


def describe_covariate_methods(manifest: Manifest) -> Iterator[str]:
    covariates, variants = manifest.covariates, manifest.variants
    adjustments = {way for variant in variants for way in variant.adjustments}
    if not any(variant.uses_covariates for variant in variants):
        return
    descriptions = (
        f"{covariate.name} ({'a number' if covariate.categories is None else 'categories'})"
        for covariate in covariates
    )
    yield f"The covariates were {format_list(descriptions)}."
    if adjustments:
        yield (
            "Adjustments were fitted on each fold's training set, without the target as a term, and "
            "applied to its test recordings. They acted on each edge that a model read, after any "
            "matrix logarithm or tangent projection and before any threshold."
        )
    if "regress" in adjustments:
        yield "Regression removed the least-squares effect of all the covariates."
    if "combat" in adjustments:
        others = [covariate.name for covariate in covariates[1:]]
        other_effects = (
            f", and the linear effects of {format_list(others)} were also removed" if others else ""
        )
        yield (
            f"ComBat (Johnson et al. 2007; Fortin et al. 2018) removed a shift and a scale for each "
            f"{covariates[0].name}, by parametric empirical Bayes{other_effects}."
        )
    if any(covariate.categories is not None for covariate in covariates):
        counts = [
            f"the {covariate.name} of {_format_recording_count(covariate.unseen)}"
            for covariate in covariates
            if covariate.unseen
        ]
        in_testing = f"; in testing, this applied to {format_list(counts)}" if counts else ""
        yield (
            f"A category with fewer than {MIN_PARTICIPANTS_PER_TERM} participants in the training set, or "
            f"none, had no offset of its own and was assigned that set's average{in_testing}."
        )
    if missing_counts := [
        f"{covariate.name} for {_format_recording_count(covariate.empty)}"
        for covariate in covariates
        if covariate.empty
    ]:
        yield (
            f"We lacked {format_list(missing_counts)}. A missing value was imputed with the training set's "
            f"average, and missingness had its own offset where at least {MIN_PARTICIPANTS_PER_TERM} "
            "participants in that set lacked the value."
        )


def _format_recording_count(count: int) -> str:
    return f"{count} recording{'' if count == 1 else 's'}"
