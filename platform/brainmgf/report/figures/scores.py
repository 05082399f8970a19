"""Figures of test scores and gates."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report.figures.common import (
    BLUE,
    GREY,
    ORANGE,
    WIDTH,
    CaptionedFigure,
    add_legend,
    filter_by_task,
    register_figure,
    truncate_middle,
)
from brainmgf.report.tables import list_ablation_rows
from brainmgf.stats.estimates import ALPHA

_MAX_GROUPS, _MAX_VARIANTS = 36, 14  # per page
_GATE_MARKER_STYLES = {
    f"p < {ALPHA}": {"marker": "o", "color": BLUE},
    "not significant": {"marker": "o", "color": BLUE, "markerfacecolor": "white"},
    "not tested": {"marker": "x", "color": GREY},
}


@register_figure("scores")
def draw_scores(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    target = results.target
    columns = [f"{target.primary_metric_name}_{kind}" for kind in ("mean", "low", "high")]
    summary = (
        filter_by_task(frames["summary"], task).dropna(subset=columns[0]).sort_values(columns[0])
    )
    if summary.empty:
        return None
    heading = target.primary_metric.heading
    figure, axes = _draw_forest_plot(
        list(summary["variant"]), summary[columns], heading, target.chance_level
    )
    caption = f"Test {heading} with its 95% jackknife interval. The dotted line is chance."
    folds = filter_by_task(frames["folds"], task)
    unpooled = summary["pooled"] != "all"
    for position in np.flatnonzero(unpooled):
        fold_scores = folds[target.primary_metric_name][
            folds["variant"] == summary["variant"].iloc[position]
        ]
        axes.plot(
            fold_scores, np.full(len(fold_scores), position - 0.25), "|", color=GREY, markersize=4
        )
    return figure, caption + (" Grey ticks are single folds." if unpooled.any() else "")


@register_figure("ablations")
def draw_ablations(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    rows = [
        row
        for row in list_ablation_rows(results, frames)
        if row["task"] == task and "difference" in row
    ][::-1]
    if not rows:
        return None
    names = [
        f"{truncate_middle(row['variant'], 32)} − {truncate_middle(row['base'], 20)}"
        for row in rows
    ]
    intervals = pd.DataFrame(rows)[["difference", "low", "high"]]
    label = f"Difference in {results.target.primary_metric.heading}"
    figure, _ = _draw_forest_plot(names, intervals, label, null_value=0)
    return (
        figure,
        "Each variant less its base, with the 95% jackknife interval (not adjusted).",
    )


@register_figure("gates")
def draw_gates(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    table = filter_by_task(frames["gates"], task)
    groups = list(table.groupby(["variant", "modality"], sort=False))[::-1]
    if not groups:
        return None
    heading, loss_column = (
        results.target.primary_metric.heading,
        f"{results.target.primary_metric_name}_lost",
    )
    figure = Figure((WIDTH, 1.2 + 0.4 * len(groups)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    entries = {}
    for position, (_, gate) in enumerate(groups):
        heights = position + np.linspace(-0.2, 0.2, len(gate))
        tests = np.select([gate["p"] < ALPHA, gate["p"].notna()], [0, 1], 2)
        for index, (test, style) in enumerate(_GATE_MARKER_STYLES.items()):
            if (mask := tests == index).any():
                points = gate["mean"][mask], heights[mask]
                entries[test] = left.plot(*points, linestyle="", markersize=4, **style)[0]
        right.plot(gate[loss_column], heights, ".", color="black", markersize=4)
        for axes, column in ((left, "mean"), (right, loss_column)):
            axes.plot([gate[column].mean()] * 2, [position - 0.35, position + 0.35], color=ORANGE)
    names = [f"{truncate_middle(str(name), 28)}: {modality}" for (name, modality), _ in groups]
    left.set_yticks(range(len(groups)), names)
    left.set(xlim=(-0.03, 1.03), xlabel="Gate weight")
    right.set_xlabel(f"{heading} lost without it")
    right.axvline(0, color=GREY, linestyle=":")
    ordered_entries = {test: entries[test] for test in _GATE_MARKER_STYLES if test in entries}
    add_legend(figure, ordered_entries | {"mean": Line2D([], [], color=ORANGE)})
    caption = (
        "A point for each fold. Left: the gate's mean weight on the test recordings, marked by the "
        f"Wilcoxon test against uniform weights. Right: the test {heading} lost when the modality is "
        "replaced by its training mean."
    )
    if "not tested" in entries:
        caption += " A gate that gives every recording the same weight cannot be tested."
    return figure, caption


@register_figure("breakdown")
def draw_breakdown(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    target = results.target
    table = filter_by_task(frames["breakdown"], task).dropna(subset=target.primary_metric_name)
    if table.empty:
        return None
    names = [name for name in results.list_complete_variants(task) if name in {*table["variant"]}]
    grid = table.pivot_table(target.primary_metric_name, ["column", "value"], "variant")[names]
    full_shape, grid = grid.shape, grid.iloc[:_MAX_GROUPS, :_MAX_VARIANTS]
    sizes = table.groupby(["column", "value"])["recordings"].max()
    groups = [
        truncate_middle(f"{key[0]} = {key[1]}", 28) + f" ({sizes[key]})" for key in grid.index
    ]
    size = min(WIDTH, 3.2 + 0.5 * len(names)), 1.6 + 0.22 * len(grid)
    figure = Figure(size, layout="constrained")
    axes, half_range = figure.subplots(), target.primary_metric.range_width
    # The colour limits exceed the range of scores, so that the values stay legible.
    axes.imshow(
        grid,
        cmap="RdBu",
        vmin=target.chance_level - half_range,
        vmax=target.chance_level + half_range,
        aspect="auto",
    )
    for (row, column), score in np.ndenumerate(grid.to_numpy()):
        if np.isfinite(score):
            axes.text(column, row, f"{score:z.2f}", ha="center", va="center", fontsize=7.5)
    columns = [truncate_middle(name, 28) for name in grid.columns]
    axes.set_xticks(range(len(columns)), columns, rotation=40, ha="right")
    axes.set_yticks(range(len(grid)), groups)
    omitted = (
        "" if full_shape == grid.shape else ", and the groups or variants that do not fit here"
    )
    return figure, (
        f"{target.primary_metric.heading} of the test predictions within each group (recordings in "
        "brackets), pooled over folds: blue above chance, red below. Pooling mixes models, which tends "
        f"to lower it. breakdown.csv has every metric{omitted}."
    )


def _draw_forest_plot(
    names: list[str], intervals: pd.DataFrame, label: str, null_value: float
) -> tuple[Figure, Axes]:
    estimates, low, high = intervals.to_numpy(float).T
    figure = Figure((WIDTH, 0.9 + 0.26 * len(names)), layout="constrained")
    axes, positions = figure.subplots(), range(len(names))
    axes.hlines(positions, low, high, color=BLUE)
    axes.plot(estimates, positions, "o", color=BLUE)
    axes.set_yticks(positions, [truncate_middle(name, 56) for name in names])
    axes.set_ylim(-0.7, len(names) - 0.3)
    axes.axvline(null_value, color=GREY, linestyle=":")
    axes.set_xlabel(label)
    return figure, axes
