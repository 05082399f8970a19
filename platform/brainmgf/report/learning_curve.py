"""The table of the learning curve."""

import math

import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.formats import Table


def build_learning_curve_table(results: Results, frames: dict[str, pd.DataFrame]) -> Table:
    metric_name, metric, cells = (
        results.target.primary_metric_name,
        results.target.primary_metric,
        [],
    )
    for row in frames["learning_curve"].to_dict("records"):
        score = [
            metric.format_value(row[f"{metric_name}_mean"]),
            metric.format_interval(row[f"{metric_name}_low"], row[f"{metric_name}_high"]),
        ]
        participant_count = "" if math.isnan(row["train_people"]) else f"{row['train_people']:.0f}"
        cells.append(
            [row["task"], row["variant"], f"{row['share']:.0%}", participant_count]
            + (score if row["status"] == "finished" else [row["status"]] * 2)
        )
    caption = (
        f"{prose.format_banner(results.manifest)}{metric.heading}{metric.unit_suffix} on the same "
        "test folds, after training on a fraction of each training set's participants."
    )
    header = ["Task", "Variant", "Fraction", "Participants", metric.heading, "95% interval"]
    return Table("Learning curve", caption, header, cells)
