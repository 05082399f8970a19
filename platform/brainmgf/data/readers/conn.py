"""The ROI time series of the CONN toolbox: ROI_Subject*_Condition*.mat and its session files."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.readers.layout import Table, interpret_table
from brainmgf.data.readers.signal import Signal, UnreadableFileError
from brainmgf.errors import format_truncated_list

# CONN lists its tissue masks and first-level covariates among the ROIs.
_NUISANCE_NAME = re.compile(
    r"(?i)gr[ae]y matter|white matter|csf|realignment|scrubbing|effect of .*|qc_.*|qa_.*"
)


def is_conn_series(variables: dict[str, Any]) -> bool:
    data, names = variables.get("data"), variables.get("names")
    is_paired = isinstance(data, list) and isinstance(names, list) and len(data) == len(names)
    return is_paired and "xyz" in variables


def read_conn_series(variables: dict[str, Any], options: Modality) -> Signal:
    cells = list(zip(map(str, variables["names"]), variables["data"], strict=True))
    regions = [(name, cell) for name, cell in cells if not _NUISANCE_NAME.fullmatch(name)]
    if invalid_names := [name for name, cell in regions if np.ndim(cell) != 1]:
        raise UnreadableFileError(
            "it is CONN's cell array of ROI time series, in which "
            f"{format_truncated_list(invalid_names)} has several components or none. Extract one "
            "mean time series for each ROI."
        )
    if len({len(cell) for _, cell in regions}) != 1:
        raise UnreadableFileError(
            "it is CONN's cell array of ROI time series, and has no ROIs of one common length. "
            "Export it again."
        )
    values = np.column_stack([cell for _, cell in regions])
    # A condition's file has the volumes of all sessions; its weights select the condition's.
    weights: Any = variables.get("conditionweights")
    weights = np.ravel(weights[0] if isinstance(weights, list) and weights else weights)
    steps = []
    if len(weights) == len(values) and not (is_selected := weights > 0).all():
        values = values[is_selected]
        steps.append("limited to the volumes that have a positive weight in CONN's condition")
    table = Table(values, [name for name, _ in regions])
    signal = interpret_table(
        table, options.model_copy(update={"layout": options.layout or "time_by_node"})
    )
    nuisance_names = [name for name, _ in cells if _NUISANCE_NAME.fullmatch(name)]
    return replace(signal, steps=steps + signal.steps, dropped=nuisance_names + signal.dropped)
