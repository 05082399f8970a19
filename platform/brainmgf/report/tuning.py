"""The tables of the hyperparameter search: its gain, and the settings that each fold selected."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.planning.importance import is_numeric
from brainmgf.report import prose
from brainmgf.report.formats import Table

_MAX_LISTED_VALUES = 5


def build_search_table(results: Results, frames: dict[str, pd.DataFrame]) -> Table:
    primary = results.target.primary_metric
    cells = [
        [
            *(row["task"], row["variant"]),
            *(primary.format_value(row[key]) for key in ("searched", "untuned")),
            *prose.format_difference_cells(primary, row)[:2],
            f"{row['folds_untuned']}/{row['folds']}",
        ]
        for row in frames["search"].to_dict("records")
    ]
    caption = (
        f"{prose.format_banner(results.manifest)}Test {primary.heading}{primary.unit_suffix} "
        "with the settings that each fold chose, and with the untuned settings on the same splits. "
        f"Intervals come from the jackknife over {prose.get_unit_name(results.ground_truth)}. "
        "Kept: the folds that chose the untuned settings."
    )
    header = ["Task", "Variant", "Searched", "Untuned", "Difference", "95% interval", "Kept"]
    return Table("What the search gained", caption, header, cells)


def build_choices_table(results: Results, frames: dict[str, pd.DataFrame]) -> Table:
    cells = []
    for row in frames["importance"].to_dict("records"):
        folds, setting = results.rows[row["task"], row["variant"]], row["setting"]
        selected_settings = [fold.get_settings(fold.best_index or 0) for fold in folds]
        defaults = (
            {} if folds[0].default_index is None else folds[0].get_settings(folds[0].default_index)
        )
        cells.append(
            [
                *(row["task"], row["variant"], setting),
                _summarise_values(
                    [settings[setting] for settings in selected_settings if setting in settings]
                ),
                format_setting_value(defaults[setting]) if setting in defaults else "",
                f"{row['importance']:.2f}" if len(folds[0].variant.space) > 1 else "",
            ]
        )
    caption = (
        f"{prose.format_banner(results.manifest)}The values that the outer folds chose, with the number of "
        "folds in brackets; folds.csv has each fold's. Importance is a setting's relative contribution to "
        "separating the better half of the candidates on validation (PED-ANOVA, pooled over folds)."
    )
    header = ["Task", "Variant", "Setting", "Chosen", "Untuned", "Importance"]
    return Table("What the folds chose", caption, header, cells, label_column_count=4)


def format_setting_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def _summarise_values(values: list[Any]) -> str:
    counts = Counter(map(format_setting_value, sorted(values) if is_numeric(values) else values))
    if len(counts) > _MAX_LISTED_VALUES and is_numeric(values):
        low, median, high = map(format_setting_value, np.quantile(values, [0, 0.5, 1]).tolist())
        return f"{low} to {high}, median {median}"
    return ", ".join(text if n == 1 else f"{text} ({n})" for text, n in counts.most_common())
