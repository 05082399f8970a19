"""Whether connectivity beats band power: each variant's difference from the `band_power` control."""

from typing import Any

import pandas as pd

from brainmgf.analysis.comparisons import find_comparison
from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.formats import Table
from brainmgf.report.tables import get_primary_comparisons

CONNECTIVITY, BOTH = "connectivity", "connectivity and power"


def list_band_power_comparisons(
    results: Results, comparisons: pd.DataFrame, task: str
) -> list[dict[str, Any]]:
    """Return the rows of `comparisons` (primary metric, `task`) that are against band power.

    Only variants that read no other modality than the control count: a gain from fMRI would be no
    evidence about EEG connectivity. Each row gains `inputs`, which is `CONNECTIVITY` or `BOTH`.
    """
    variants = [results.variants[name] for name in results.list_complete_variants(task)]
    control = next((v for v in variants if v.model == "band_power" and not v.source), None)
    if control is None:
        return []
    recordings = {_get_source_column(results, m) for m in control.modalities}
    return [
        test
        | {"variant": variant.name, "reference": control.name}
        | {"inputs": BOTH if variant.model_spec.uses_power else CONNECTIVITY}
        for variant in variants
        if variant.model_spec.uses_brain_data
        and variant.model != control.model
        and {_get_source_column(results, m) for m in variant.modalities} <= recordings
        and (test := find_comparison(comparisons, variant.name, control.name))
    ]


def build_band_power_table(results: Results, frames: Frames) -> Table:
    metric, cells = results.target.primary_metric, []
    comparisons = get_primary_comparisons(results, frames)
    scores = frames["summary"].set_index(["task", "variant"])[
        f"{results.target.primary_metric_name}_mean"
    ]
    for task in results.tasks:
        cells += [
            [
                *(task, row["variant"], row["inputs"]),
                *(metric.format_value(scores[task, row[key]]) for key in ("variant", "reference")),
                *prose.format_difference_cells(metric, row),
            ]
            for row in list_band_power_comparisons(
                results, comparisons[comparisons["task"] == task], task
            )
        ]
    caption = (
        f"{prose.format_banner(results.manifest)}{metric.heading}{metric.unit_suffix} of each variant that reads "
        "only the EEG recordings, and its paired difference from ridge regression on their log band "
        "power. Intervals and p are those of comparisons.csv."
    )
    header = ["Task", "Variant", "Reads", metric.heading, "Band power", "Difference"]
    header += ["95% interval", "Adjusted p"]
    return Table("Connectivity against band power", caption, header, cells, label_column_count=3)


def _get_source_column(results: Results, modality: str) -> str:
    return results.manifest.modalities[modality].options.get("column", modality)
