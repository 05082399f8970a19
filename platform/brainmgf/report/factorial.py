"""The table of main effects and interactions."""

import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.formats import Table


def build_effects_table(results: Results, frames: dict[str, pd.DataFrame]) -> Table:
    primary = results.target.primary_metric
    cells = [
        [
            *(row["task"], row["base"], row["contrast"]),
            *prose.format_difference_cells(primary, row),
        ]
        for row in frames["effects"].to_dict("records")
    ]
    caption = (
        f"{prose.format_banner(results.manifest)}A main effect is the change in {primary.heading}"
        f"{primary.unit_suffix} from a factor's first value to another, averaged over "
        "the other factors. An interaction (×) is how much one such change alters another. "
        f"Intervals and p come from the jackknife over {prose.get_unit_name(results.ground_truth)}; "
        "p is adjusted by Holm's method over "
        "the effects of one base."
    )
    header = ["Task", "Base", "Effect", "Difference", "95% interval", "Adjusted p"]
    return Table("Main effects and interactions", caption, header, cells, label_column_count=3)
