"""The figure of validation score against each searched setting."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.analysis.tuning import compute_validation_scores
from brainmgf.planning.importance import is_numeric
from brainmgf.report.figures.common import (
    BLUE,
    GREY,
    ORANGE,
    CaptionedFigure,
    add_legend,
    create_panel_grid,
    filter_by_task,
    register_figure,
    truncate_middle,
)
from brainmgf.report.tuning import format_setting_value

_MAX_PANELS, _MAX_TICKS = 18, 6
_MIN_LOG_SCALE_RATIO = 30  # a range within this factor may hold too few powers of ten to label
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "candidate": {"color": GREY, "s": 6, "alpha": 0.6, "linewidths": 0},
    "untuned": {"color": ORANGE, "s": 18, "marker": "x", "linewidths": 0.8},
    "chosen by a fold": {"edgecolors": BLUE, "facecolors": "none", "s": 34},
}


@register_figure("search")
def draw_search(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    rows = filter_by_task(frames["importance"], task)
    if rows.empty:
        return None
    plotted = rows.groupby("variant").head(max(1, _MAX_PANELS // rows["variant"].nunique()))
    plotted = plotted.head(_MAX_PANELS)
    figure, panels = create_panel_grid(len(plotted), max_columns=3)
    for axes, name, setting in zip(panels, plotted["variant"], plotted["setting"], strict=True):
        _plot_setting(axes, results, task, name, setting)
        axes.set_title(textwrap.fill(truncate_middle(name, 60), 20), fontsize=9)
        axes.set_xlabel(setting)
        axes.tick_params(labelsize=7)
    by_loss = results.manifest.search.metric == "loss"
    score = "loss" if by_loss else results.target.primary_metric.heading
    figure.supylabel(f"Validation {score},\nless the fold's median", fontsize=9, ma="center")
    handles, labels = panels[0].get_legend_handles_labels()
    add_legend(figure, dict(zip(labels, handles, strict=True)))
    caption = (
        f"Each candidate's validation {score} against each searched setting, less the median of its "
        f"outer fold. {'Lower' if by_loss else 'Higher'} is better. A variant's settings come in order "
        "of importance"
    )
    return figure, caption + (
        "." if len(plotted) == len(rows) else "; importance.csv has the rest."
    )


def _plot_setting(axes: Axes, results: Results, task: str, name: str, setting: str) -> None:
    sign = 1 if results.manifest.search.metric == "loss" else -1
    values, scores, kinds = [], [], []
    for fold in results.rows[task, name]:
        relative = compute_validation_scores(results, fold)
        relative = sign * (relative - np.nanmedian(relative))
        for index, candidate in enumerate(fold.candidates):
            if setting in candidate.settings and np.isfinite(relative[index]):
                values.append(candidate.settings[setting])
                scores.append(relative[index])
                kinds.append(
                    [
                        index != fold.default_index,
                        index == fold.default_index,
                        index == fold.best_index,
                    ]
                )
    if not values:
        return
    x = _lay_out_x_axis(axes, values, results.variants[name].space[setting].get("log", False))
    axes.axhline(0, color=GREY, linewidth=0.4)
    for (label, style), mask in zip(_MARKER_STYLES.items(), np.array(kinds).T, strict=True):
        if mask.any():
            axes.scatter(x[mask], np.array(scores)[mask], label=label, **style)


def _lay_out_x_axis(axes: Axes, values: list[Any], log: bool) -> np.ndarray:
    """Set the x axis and return each value's x: a numeric scale, or jittered ticks for few values."""
    is_number = is_numeric(values)
    ticks = list(
        dict.fromkeys(map(format_setting_value, sorted(values, key=float if is_number else str)))
    )
    if is_number and len(ticks) > _MAX_TICKS:
        axes.margins(x=0.1)
        if log and 0 < _MIN_LOG_SCALE_RATIO * min(values) < max(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(numticks=4))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
        return np.array(values, float)
    is_crowded = sum(map(len, ticks)) > 10
    axes.set_xticks(
        range(len(ticks)), ticks, rotation=40 * is_crowded, ha="right" if is_crowded else "center"
    )
    axes.set_xlim(-0.5, len(ticks) - 0.5)
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(values))
    return np.array([ticks.index(format_setting_value(value)) for value in values]) + jitter
