"""The rows of confounds.csv."""

from typing import Any

from brainmgf.analysis.verdicts import Finding
from brainmgf.stats.columns import Column
from brainmgf.stats.confounds import compute_stratified_score
from brainmgf.stats.jackknife import Scores


def get_confound_header(primary_metric_name: str) -> list[str]:
    return ["column", primary_metric_name, "low", "high", "p", "partial_r", "joint_p"]


def build_confound_rows(
    finding: Finding, scores: Scores, columns: list[Column]
) -> list[dict[str, Any]]:
    """Return a row for each column of the joint test: its stratified score, then the joint result."""
    if not (joint := finding.joint_test):
        return []
    header = get_confound_header(scores.ground_truth.target.primary_metric_name)
    by_name = {column.name: column for column in columns}
    rows = (
        (name, *compute_stratified_score(scores, by_name[name]), joint.partial_r, joint.p)
        for name in joint.names
    )
    return [dict(zip(header, row, strict=True)) for row in rows]
