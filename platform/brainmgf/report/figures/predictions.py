"""Figures of the test predictions against the true values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.figures.common import (
    BLUE,
    GREY,
    CaptionedFigure,
    draw_variant_panels,
    get_colours,
    register_figure,
    truncate_middle,
)
from brainmgf.stats.jackknife import ScoringGroup

_CALIBRATION_BIN_COUNT = 5
_MAX_ANNOTATED_LABELS = 8  # with more labels, a cell is too small for its value


@register_figure("predicted")
def draw_predictions(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    if results.target.class_count:
        return None
    y_true = results.ground_truth.values

    def draw(axes: Axes, name: str) -> None:
        rows, values = _concatenate_groups(results.get_scores(task, name).by_fold)
        means = pd.Series(values).groupby(rows).mean()
        axes.plot(y_true[means.index], means, ".", color=BLUE, markersize=4, alpha=0.6)
        diagonal = [extreme([*y_true[rows], *means]) for extreme in (min, max)]
        axes.plot(diagonal, diagonal, ":", color=GREY)
        axes.locator_params(nbins=4)

    target_name = truncate_middle(prose.get_target_name(results.manifest).removeprefix("the "))
    caption = (
        "Each recording's test prediction, averaged over any repeats, against its true value. "
        "Perfect predictions would lie on the dotted line."
    )
    return draw_variant_panels(
        _list_models(results, task),
        draw,
        f"True {target_name}",
        f"Predicted {target_name}",
        caption,
    )


@register_figure("roc")
def draw_roc(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    if not results.target.class_count:
        return None
    y_true, grid = results.ground_truth.values, np.linspace(0, 1, 201)

    def draw(axes: Axes, name: str) -> None:
        groups = results.get_scores(task, name).get_groups(results.target.primary_metric)
        for label, style in _iterate_curve_styles(results):
            samples = [
                (y_true[group.rows] == label, _get_label_column(group.ranks, label))
                for group in groups
            ]
            curves = [
                np.interp(grid, *_compute_roc_points(*sample))
                for sample in samples
                if sample[0].std()
            ]
            if curves:
                axes.plot([0, *grid], [0, *np.mean(curves, 0)], linewidth=1.2, **style)
        axes.plot([0, 1], [0, 1], ":", color=GREY)

    caption = f"ROC curves {_describe_curve_labels(results)}, averaged as the AUC is. The dotted line is chance."
    axis_labels = "False positive rate", "True positive rate"
    return draw_variant_panels(_list_models(results, task), draw, *axis_labels, caption)


@register_figure("calibration")
def draw_calibration(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    if not results.target.class_count:
        return None

    def draw(axes: Axes, name: str) -> None:
        rows, values = _concatenate_groups(results.get_scores(task, name).by_fold)
        for label, style in _iterate_curve_styles(results):
            table = pd.DataFrame(
                {
                    "p": _get_label_column(values, label),
                    "y": results.ground_truth.values[rows] == label,
                }
            )
            bins = np.ceil(_CALIBRATION_BIN_COUNT * table["p"].rank() / len(table))
            means = table.groupby(bins).mean()
            axes.plot(means["p"], means["y"], "o-", markersize=3, linewidth=0.8, **style)
        axes.plot([0, 1], [0, 1], ":", color=GREY)

    caption = (
        f"Calibration {_describe_curve_labels(results)}: all test predictions, "
        f"in {_CALIBRATION_BIN_COUNT} bins of equal size. "
        "Calibrated probabilities lie on the dotted line."
    )
    axis_labels = "Predicted probability", "Observed frequency"
    return draw_variant_panels(_list_models(results, task), draw, *axis_labels, caption)


@register_figure("confusion")
def draw_confusion(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    """Draw confusion matrices for over two labels. For two, sensitivity and specificity suffice."""
    count = results.target.class_count
    if count <= 2:
        return None
    labels = [truncate_middle(label, 14) for label in results.manifest.labels]

    def draw(axes: Axes, name: str) -> None:
        counts = np.zeros((count, count))
        for group in results.get_scores(task, name).by_fold:
            np.add.at(counts, (results.ground_truth.values[group.rows], group.calls), 1)
        percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
        for (row, column), percentage in (
            np.ndenumerate(percentages) if count <= _MAX_ANNOTATED_LABELS else ()
        ):
            text_colour = "white" if percentage > 60 else "black"
            axes.text(
                column,
                row,
                f"{percentage:.0f}",
                ha="center",
                va="center",
                color=text_colour,
                fontsize=8,
            )
        axes.set_xticks(range(count), labels, rotation=40, ha="right")
        axes.set_yticks(range(count), labels)

    caption = (
        "Confusion matrices: of the test recordings with each true label, the percentage that was "
        f"assigned each label (darker is more). {prose.describe_threshold(results.manifest)}"
    )
    columns = 3 if count <= 5 else 2
    return draw_variant_panels(
        _list_models(results, task), draw, "Predicted label", "True label", caption, columns
    )


def _list_models(results: Results, task: str) -> list[str]:
    return [
        n
        for n in results.list_complete_variants(task)
        if results.variants[n].model_spec.role != "chance"
    ]


def _iterate_curve_styles(results: Results) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each plotted label and its style. Of two labels, only the positive one is plotted."""
    labels = results.manifest.labels
    if len(labels) == 2:
        yield 1, {"color": BLUE}
        return
    for index, (label, colour) in enumerate(zip(labels, get_colours(len(labels)), strict=True)):
        # Matplotlib keeps a name that starts with an underscore out of a legend.
        yield index, {"color": colour, "label": f" {label}"}


def _describe_curve_labels(results: Results) -> str:
    labels = results.manifest.labels
    return f"for {labels[1]}" if len(labels) == 2 else "for each label against the rest"


def _get_label_column(predictions: np.ndarray, label: int) -> np.ndarray:
    return predictions[:, label] if predictions.ndim == 2 else predictions


def _concatenate_groups(groups: list[ScoringGroup]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([g.rows for g in groups]), np.concatenate([g.values for g in groups])


def _compute_roc_points(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_predicted = scores >= np.r_[np.inf, np.unique(scores)[::-1]][:, None]
    return is_predicted[:, ~positive].mean(1), is_predicted[:, positive].mean(1)
