"""Figures of edge and region contributions."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch, Polygon
from matplotlib.ticker import PercentFormatter

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.contributions import (
    TOP_EDGE_FRACTION,
    TOP_REGION_FRACTION,
    Contributions,
    compute_contributions,
    list_direction_names,
    select_explained_variant,
)
from brainmgf.report.figures.common import (
    GREY,
    WIDTH,
    CaptionedFigure,
    get_colours,
    register_figure,
    truncate_middle,
)

_MAX_BARS, _MAX_TWO_LINE_BARS, _MAX_MAPPED_EDGES = 12, 8, 30
_MAX_TICKS, _MAX_LABELLED_NODES = 21, 32
_HEAD_CENTRE, _HEAD_RADIUS = np.array([0, -18, 5]), 95  # mm, of the standard montage

Palette = dict[str, Any]  # colours, by value of `stronger_in`


@register_figure("edges")
def draw_edges(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    return _draw_variant_edges(results, task, select_explained_variant(results, frames, task))


@register_figure("regions")
def draw_regions(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    name = select_explained_variant(results, frames, task)
    if not (by_modality := _list_contributions(results, task, name)):
        return None
    mapped_modalities = [
        contributions.modality for contributions in by_modality if contributions.metadata.positions
    ]

    def draw(contributions: Contributions, panels: list[Axes], palette: Palette) -> None:
        _plot_bars(
            panels[-2:],
            contributions.regions,
            list(map(_shorten_node_name, contributions.regions["node"][:_MAX_BARS])),
            palette,
        )
        panels[-2].set_title(f"The leading regions of {contributions.modality}", fontsize=9)
        if contributions.metadata.positions:
            _plot_edge_map(panels[0], contributions, palette)
        elif mapped_modalities:
            panels[0].set_axis_off()

    caption = (
        f"The regions that drive {name}. A region has half of the contribution of each of its edges, and "
        f"its stability is the fraction of folds that rank it in the top {TOP_REGION_FRACTION:.0%}."
    )
    if mapped_modalities:
        caption += (
            f" For {prose.format_list(mapped_modalities)}, the {_MAX_MAPPED_EDGES} leading edges are drawn from above, "
            "with the front at the top; the darker, the more stable."
        )
    figure = _draw_modality_rows(results, by_modality, draw, has_image=bool(mapped_modalities))
    return figure, caption


@register_figure("reference_edges")
def draw_reference_edges(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    name = results.manifest.reference
    return (
        None
        if name == select_explained_variant(results, frames, task)
        else _draw_variant_edges(results, task, name)
    )


def _draw_variant_edges(results: Results, task: str, name: str | None) -> CaptionedFigure:
    if not (by_modality := _list_contributions(results, task, name)):
        return None

    def draw(contributions: Contributions, panels: list[Axes], palette: Palette) -> None:
        _plot_matrix(panels[0], contributions)
        top = contributions.edges.head(_MAX_BARS)
        separator = "\n" if top["node_a"].map(_shorten_node_name).str.len().max() > 10 else " – "
        top = top.head(_MAX_BARS if separator != "\n" else _MAX_TWO_LINE_BARS)
        names = (
            top["node_a"].map(_shorten_node_name)
            + separator
            + top["node_b"].map(_shorten_node_name)
        )
        _plot_bars(panels[1:], top, list(names), palette)
        panels[1].set_title("The leading edges", fontsize=9)

    has_networks = [not contributions.networks.empty for contributions in by_modality]
    grouping = ", summed by pair of networks" if any(has_networks) else ""
    grouping += " where those are known" if grouping and not all(has_networks) else ""
    return _draw_modality_rows(results, by_modality, draw, has_image=True), (
        f"The edges that drive {name}. A contribution is an edge's share of "
        f"{results.target.report_terms.contrast}, averaged over folds. Left: all edges{grouping}; "
        "green is positive, and purple negative. Right: the leading edges, with the fraction of folds that rank each "
        f"in the top {TOP_EDGE_FRACTION:.0%}. This describes the model, and means little where it scores near chance."
    )


def _list_contributions(results: Results, task: str, name: str | None) -> list[Contributions]:
    return compute_contributions(results, task, name) if name else []


def _draw_modality_rows(
    results: Results,
    by_modality: list[Contributions],
    draw: Callable[[Contributions, list[Axes], Palette], None],
    has_image: bool,
) -> Figure:
    """Draw a row per modality: an image if `has_image`, then bars and their stabilities."""
    names = list_direction_names(results.manifest)
    widths = [2.9, 1.5, 0.7] if has_image else [1.5, 0.7]
    palette = dict(zip(names, get_colours(len(names)), strict=True))
    figure = Figure((WIDTH if has_image else 5, 0.4 + 3.1 * len(by_modality)), layout="constrained")
    rows = figure.subplots(len(by_modality), len(widths), squeeze=False, width_ratios=widths)
    for contributions, panels in zip(by_modality, rows, strict=True):
        draw(contributions, list(panels), palette)
    if any(contributions.edges["stronger_in"].any() for contributions in by_modality):
        figure.legend(
            [Patch(color=colour) for colour in palette.values()],
            [f"stronger in {truncate_middle(name, 24)}" for name in palette],
            loc="outside lower center",
            ncols=min(4, len(palette)),
            fontsize=8,
        )
    return figure


def _shorten_node_name(name: str) -> str:
    return truncate_middle(re.sub(r"^\d+Networks_", "", name), 26)


def _plot_matrix(axes: Axes, contributions: Contributions) -> None:
    """Plot by network if nodes have networks, in equal cells so that every name fits."""
    networks = contributions.metadata.node_networks
    table, unit = (contributions.networks, "Network") if networks else (contributions.edges, "Node")
    names = list(dict.fromkeys(networks)) if networks else contributions.metadata.node_names
    matrix = np.zeros((len(names), len(names)))
    matrix[table["a"], table["b"]] = matrix[table["b"], table["a"]] = table["contribution"]
    limit = np.quantile(np.abs(matrix), 0.999) or 1
    image = axes.imshow(matrix, cmap="PRGn", vmin=-limit, vmax=limit, aspect="auto")
    step = 1 if len(names) <= _MAX_TICKS else math.ceil(len(names) / 10)
    ticks = range(0, len(names), step)
    labels = [truncate_middle(_shorten_node_name(names[tick]), 14) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=6)
    axes.set_yticks(ticks, labels, fontsize=6)
    axes.set_xlabel(unit, fontsize=8)
    axes.set_ylabel(unit, fontsize=8)
    axes.set_title(
        f"{truncate_middle(contributions.variant, 24)}: all edges of {contributions.modality}",
        fontsize=9,
    )
    bar = axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label("Contribution", fontsize=8)
    bar.ax.tick_params(labelsize=6)
    bar.ax.yaxis.get_offset_text().set_fontsize(6)


def _plot_bars(panels: list[Axes], table: pd.DataFrame, names: list[str], palette: Palette) -> None:
    """Plot stability on a separate axis, so that it is not mistaken for the contribution."""
    (bar_axes, stability_axes), top = panels, table.head(len(names))
    y_positions = range(len(top))
    bar_axes.barh(
        y_positions, top["contribution"], color=[palette.get(s, GREY) for s in top["stronger_in"]]
    )
    bar_axes.set_yticks(y_positions, names, fontsize=6 if "\n" in names[0] else 7)
    bar_axes.locator_params(axis="x", nbins=2)
    bar_axes.set_xlabel("Contribution", fontsize=8)
    stability_axes.plot(
        top["stability"], y_positions, "o", color="black", markersize=3, clip_on=False
    )
    stability_axes.set_xticks([0, 1])
    stability_axes.xaxis.set_major_formatter(PercentFormatter(1))
    stability_axes.set_yticks(y_positions, [""] * len(top))
    stability_axes.tick_params(left=False)
    stability_axes.grid(axis="y", linewidth=0.4)
    stability_axes.set_xlim(0, 1)
    stability_axes.set_xlabel("Stability", fontsize=8)
    for axes in panels:
        axes.set_ylim(len(top) - 0.4, -0.6)
        axes.tick_params(axis="x", labelsize=7)


def _plot_edge_map(axes: Axes, contributions: Contributions, palette: Palette) -> None:
    positions = np.array(contributions.metadata.positions)
    points = (
        _project_onto_scalp(axes, positions)
        if contributions.metadata.kind == "eeg"
        else positions[:, :2]
    )
    axes.scatter(points[:, 0], points[:, 1], s=8, color=GREY, alpha=0.6, linewidths=0)
    top = contributions.edges.query("contribution > 0").head(_MAX_MAPPED_EDGES)
    if len(top):
        lines = LineCollection(
            list(np.stack([points[top["a"]], points[top["b"]]], 1)),
            colors=[palette.get(direction, GREY) for direction in top["stronger_in"]],
            alpha=(0.15 + 0.85 * top["stability"]).to_numpy(),
            linewidths=1,
        )
        axes.add_collection(lines)
    if contributions.metadata.kind == "eeg" and contributions.metadata.nodes <= _MAX_LABELLED_NODES:
        for name, point in zip(contributions.metadata.node_names, points, strict=True):
            axes.annotate(name, point, (0, 3), textcoords="offset points", ha="center", fontsize=6)
    for hemisphere, x in {"L": 0, "R": 1}.items():
        axes.text(x, 0.95, hemisphere, transform=axes.transAxes, ha="center", color=GREY)
    axes.set_aspect("equal")
    axes.set_axis_off()
    axes.set_title(
        f"{truncate_middle(contributions.variant, 24)}: the leading edges of {contributions.modality}",
        fontsize=9,
    )


def _project_onto_scalp(axes: Axes, positions: np.ndarray) -> np.ndarray:
    """Draw a head outline, and return the azimuthal projection of `positions` about the vertex."""
    unit = np.median(np.linalg.norm(positions, axis=1)) / _HEAD_RADIUS or 1
    x, y, z = (positions / unit - _HEAD_CENTRE).T
    radial_distance = np.hypot(x, y).clip(1e-6)
    points = np.stack([x, y], 1) * (np.arctan2(radial_distance, z) / radial_distance)[:, None]
    radius = 1.12 * max(np.pi / 2, np.hypot(*points.T).max())
    axes.add_patch(Circle((0, 0), radius, fill=False, color=GREY))
    nose = radius * np.array([(-0.1, 1), (0, 1.12), (0.1, 1)])
    axes.add_patch(Polygon(nose, closed=False, fill=False, color=GREY))
    return points
