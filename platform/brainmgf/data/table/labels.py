"""Parse the label column as the target: one of the study's labels, or a number."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from brainmgf.config.schema import DataSection
from brainmgf.data.discovery.datasets import PSICONNECT_LABELS
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.table.cells import format_number, is_missing
from brainmgf.data.table.row_filter import normalize_value
from brainmgf.data.table.schema import ColumnSpec
from brainmgf.errors import InputError, format_truncated_list


@dataclass
class ParsedLabels:
    cells: pd.Series  # each label in the study's spelling, or each number in one spelling
    labels: list[str]  # empty for a number
    unlabelled: dict[int, str] = field(default_factory=dict)  # by row: the reason for its exclusion
    errors: list[str] = field(default_factory=list)


def read_labels(
    cells: pd.Series,
    spec: ColumnSpec,
    data: DataSection,
    locations: dict[int, str],
    is_from_directory: bool,
) -> ParsedLabels:
    """Parse `cells`. `locations` has each row's location for error messages.

    With `is_from_directory`, rows with a label that the study does not list are excluded.
    """
    if data.target == "number":
        return _read_numeric_targets(cells, spec, locations)
    labels = _resolve_labels(cells, spec, data)
    matched = cells.map(normalize_value).map(
        dict(zip(map(normalize_value, labels), labels, strict=True))
    )
    parsed = ParsedLabels(matched.fillna(cells), labels)
    expected = (
        f"neither {labels[0]} nor {labels[1]}"
        if len(labels) == 2
        else f"not {format_truncated_list(labels)}"
    )
    for label, rows in cells[matched.isna()].groupby(cells).groups.items():
        cause = f"the label {label or '(empty)'} is {expected}"
        if is_from_directory and matched.nunique() == len(labels):
            parsed.unlabelled |= dict.fromkeys(rows, cause)
        else:
            suffix = f", as in {len(rows) - 1} more rows" if len(rows) > 1 else ""
            parsed.errors.append(
                f"{locations[rows[0]]}: {cause}{suffix}. Fix it or data.labels, or keep only the listed "
                f"labels with `data: {{where: {{label: [{', '.join(labels)}]}}}}`."
            )
    if len(labels) > 2 and (
        unused_labels := [label for label in labels if label not in {*matched}]
    ):
        parsed.errors.append(
            f"{data.cohort}: no recording has the label {format_truncated_list(unused_labels)}. "
            "Remove it from data.labels."
        )
    return parsed


def encode_labels(cells: pd.Series, labels: list[str]) -> np.ndarray:
    """Return `ParsedLabels.cells` as models take them: indices into `labels`, or numbers."""
    if labels:
        return cells.map({label: index for index, label in enumerate(labels)}).to_numpy(int)
    return cells.to_numpy(float)


def _resolve_labels(cells: pd.Series, spec: ColumnSpec, data: DataSection) -> list[str]:
    if data.labels:
        if len({*map(normalize_value, data.labels)}) < len(data.labels):
            raise InputError(
                "data.labels names one label twice. List each once; of two, the negative first."
            )
        return data.labels
    present = {*map(normalize_value, cells)} - {""}
    # With any other labels, a guess at which is positive could swap sensitivity and specificity.
    if present <= {"0", "1"}:
        return ["0", "1"]
    default_labels = list(PSICONNECT_LABELS.values())
    if present == {*default_labels} and (data.cohort == "simulated" or Path(data.cohort).is_dir()):
        return default_labels
    fix = "Say which is which in the study: `data: {labels: [NEGATIVE, POSITIVE]}`."
    if spec.is_quantity(cells):
        fix = "To predict them as a number, set `data: {target: number}`."
    elif len(present) > 2:
        fix = "List them under data.labels, or keep two of them with data.where."
    raise InputError(
        f"{data.cohort}: its labels are {format_truncated_list(sorted({*cells}))}. {fix}"
    )


def _read_numeric_targets(
    cells: pd.Series, spec: ColumnSpec, locations: dict[int, str]
) -> ParsedLabels:
    is_empty = cells.map(is_missing).astype(bool)
    numbers = pd.Series(spec.parse(cells), cells.index)
    cause = "the target is not a number. Fix it, or empty the cell to leave the recording out."
    causes = {locations[row]: cause for row in cells.index[~is_empty & ~np.isfinite(numbers)]}
    for code in spec.missing_codes:
        causes |= dict.fromkeys(
            map(locations.__getitem__, cells.index[numbers == code]),
            f"the target {code:g} lies far from the others, and looks like a code for a missing value. "
            "Empty the cell to leave the recording out.",
        )
    canonical_cells = numbers.map(format_number)
    unlabelled = dict.fromkeys(cells.index[is_empty], "its target is empty")
    return ParsedLabels(canonical_cells.astype(str), [], unlabelled, group_errors(causes))
