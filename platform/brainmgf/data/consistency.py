"""Checks across a modality's files: ambiguous axes, inconsistent files and unused options."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.connectome import SUFFIX, Connectome

# Of `Signal.smoothness`. In five public fMRI cohorts, its median was 1.3 to 5 along time, and 1 to
# 1.5 along the regions.
_WEAK_SMOOTHNESS_RATIO, _STRONG_SMOOTHNESS_RATIO = 1.12, 1.5
_UNIFORM_PREPROCESSING_FIX = "Preprocess all {} files identically, with one atlas or montage."
_SCALE_DESCRIPTIONS = {
    "none": "correlations",
    "log": "counts or weights",
    "correlation": "covariances",
}
_UNIFORM_PROPERTIES: list[tuple[Callable[[Connectome], str], str]] = [
    (
        lambda graph: f"has {graph.node_count} {'nodes' if graph.vector is None else 'features'}",
        _UNIFORM_PREPROCESSING_FIX,
    ),
    (
        lambda graph: "is a matrix" if graph.partial is None else "is a time series",
        _UNIFORM_PREPROCESSING_FIX,
    ),
    (
        lambda graph: "has confounds" if graph.confounds else "has no confounds",
        _UNIFORM_PREPROCESSING_FIX,
    ),
    (
        lambda graph: f"seems to hold {_SCALE_DESCRIPTIONS[graph.scale]}",
        "If all {} files hold the same measure, set `scale:` to none, log or correlation.",
    ),
]


def find_inconsistencies(
    modality: str, graphs: dict[int, Connectome], paths: dict[int, Path]
) -> list[str]:
    """Return an error for each file that differs from the majority in `_UNIFORM_PROPERTIES`."""
    if axis_error := check_axis_order(modality, graphs, paths):
        return [axis_error]
    errors = []
    for describe, fix in _UNIFORM_PROPERTIES:
        majority = Counter(map(describe, graphs.values())).most_common(1)[0][0]
        example = next(paths[row] for row, graph in graphs.items() if describe(graph) == majority)
        outliers = {
            paths[row]: describe(graph)
            for row, graph in graphs.items()
            if describe(graph) != majority
        }
        contrast = f"while {example.name} {majority}. {fix.format(modality)}"
        errors += group_errors(
            {path: f"it {description}, {contrast}" for path, description in outliers.items()}
        )
    return errors


def check_axis_order(
    modality: str, graphs: dict[int, Connectome], paths: dict[int, Path]
) -> str | None:
    """Return an error if series that were read as time x node may have another layout."""
    location = f"under data.modalities.{modality}"
    shapes = {row: graph.shape for row, graph in graphs.items() if graph.shape}
    smoothness = {row: graph.smoothness for row, graph in graphs.items() if graph.smoothness}
    column_smoothness, row_smoothness = (
        np.median(list(smoothness.values()), axis=0) if smoothness else (1, 1)
    )
    square_rows = [row for row, (height, width) in shapes.items() if height == width]
    is_time_by_node = column_smoothness > _STRONG_SMOOTHNESS_RATIO * max(row_smoothness, 1)
    has_transposed = any(graph.transposed for graph in graphs.values())
    if square_rows and (
        has_transposed or (len(square_rows) == len(graphs) > 1 and not is_time_by_node)
    ):
        return (
            f"{paths[square_rows[0]]}: it is square and not symmetric, so it may be a series either way "
            f"round, or a matrix with directions. Say which {location}: `layout: time_by_node`, "
            "`layout: node_by_time`, or `layout: matrix` for the mean of both directions."
        )
    # Lengths that vary show which axis is time.
    if (
        len({height for height, _ in shapes.values()} or {graphs[r].length for r in smoothness})
        != 1
    ):
        return None
    row = next(iter(shapes or smoothness))
    height, width = shapes.get(row) or (round(graphs[row].length or 0), len(graphs[row].pearson))
    if row_smoothness > (
        _WEAK_SMOOTHNESS_RATIO if len(smoothness) > 4 else _STRONG_SMOOTHNESS_RATIO
    ) * max(column_smoothness, 1):
        evidence = "is smoother along its rows than down its columns, as node x time is"
    elif (
        len(shapes) > 1
        and not is_time_by_node
        and height <= np.median([s[1] for s in shapes.values()])
    ):
        evidence = "could as well be node x time as time x node"
    else:
        return None
    return (
        f"{paths[row]}: at {height} x {width}, it {evidence}. Say how many nodes it has with "
        f"`nodes: {height}` or `nodes: {width}` {location}."
    )


def check_unused_options(
    modality: str, options: Modality, graphs: list[Connectome], paths: list[Path]
) -> list[str]:
    """Return an error for each option that is set and applies to none of the files."""
    names = [path.name.lower() for path in paths]
    if any(name.endswith((SUFFIX, ".simulated")) for name in names):
        return []
    arrays = [graph for graph in graphs if graph.kind == "series"]
    matrices = [graph for graph in arrays if graph.partial is None]
    requirements = {
        "atlas": ("images", any(name.endswith((".nii", ".nii.gz")) for name in names)),
        "variable": (
            "files of several arrays",
            any(name.endswith((".mat", ".npz", ".netcc", ".grid", ".xlsx")) for name in names),
        ),
        "layout": ("series and matrices", bool(arrays) or options.layout == "features"),
        "scale": ("matrices", bool(matrices)),
        "t_r": (
            "images and series",
            len(matrices) + sum(graph.kind == "eeg" for graph in graphs) < len(graphs),
        ),
    }
    return [
        f"data.modalities.{modality}: `{option}` is for {file_kind}, and cannot apply to files such as "
        f"{paths[0].name}. Remove it."
        for option, (file_kind, applies) in requirements.items()
        if getattr(options, option) and not applies
    ]
