"""The output files of `evaluate`: CSV tables and a one-page report."""

import base64
import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainmgf.report.external import Evaluation, ExternalCohort
from brainmgf.report.figures.common import (
    GREY,
    WIDTH,
    add_legend,
    get_colours,
    truncate_middle,
    use_report_style,
)
from brainmgf.report.formats import frame_to_csv, render_template
from brainmgf.report.output_files import REPORT
from brainmgf.utils.files import make_private_directory, write_atomically


def write_evaluation(
    evaluation: Evaluation, external: ExternalCohort, output_directory: Path
) -> None:
    metadata = external.metadata
    make_private_directory(output_directory)
    for name, table in evaluation.frames.items():
        marked = table.assign(trained_on="simulated data") if metadata.simulated else table
        write_atomically(output_directory / f"{name}.csv", frame_to_csv(marked))
    with use_report_style():
        _draw_figure(evaluation, external).savefig(png := io.BytesIO(), format="png", dpi=150)
    page = render_template(
        "external.html.jinja",
        evaluation=evaluation,
        metadata=metadata,
        origin=Path(external.origin).name,
        figure=base64.b64encode(png.getvalue()).decode(),
    )
    write_atomically(output_directory / REPORT, page)
    evaluation.folder = output_directory


def _draw_figure(evaluation: Evaluation, external: ExternalCohort) -> Figure:
    labels, table = external.metadata.labels, evaluation.calibration
    figure = Figure((WIDTH, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    (_plot_roc if labels else _plot_predictions)(left, external)
    groups = list(table.groupby("label", sort=False)) if labels else [("", table)]
    lines = {}
    for (label, bins), colour in zip(groups, get_colours(len(groups)), strict=True):
        points = bins["predicted"], bins["observed"]
        (lines[str(label)],) = right.plot(*points, "o-", color=colour, markersize=4)
    x_label, y_label = (
        ("Predicted probability", "Observed frequency") if labels else ("Predicted", "True mean")
    )
    right.set(xlabel=x_label, ylabel=y_label, title="Calibration")
    for axes in (left, right):
        limits = [*axes.get_xlim(), *axes.get_ylim()]
        diagonal = [0, 1] if labels else [min(limits), max(limits)]
        axes.plot(diagonal, diagonal, ":", color=GREY, zorder=0)
    if len(lines) > 1:
        add_legend(figure, lines)
    if external.metadata.simulated:
        figure.suptitle("trained on simulated data", fontsize=10)
    return figure


def _plot_roc(axes: Axes, external: ExternalCohort) -> None:
    from sklearn.metrics import roc_curve

    ground_truth, values = external.scores.ground_truth, external.scores.by_fold[0].values
    outputs = (
        array.reshape(len(array), -1).T
        for array in (ground_truth.target.encode_values(ground_truth.values), values)
    )
    for y_true, scores, colour in zip(
        *outputs, get_colours(ground_truth.target.output_count), strict=True
    ):
        axes.plot(*roc_curve(y_true, scores)[:2], color=colour)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title="ROC")


def _plot_predictions(axes: Axes, external: ExternalCohort) -> None:
    scores, target_name = external.scores, truncate_middle(external.metadata.label_from or "value")
    axes.plot(scores.ground_truth.values, scores.by_fold[0].values, ".", color=get_colours(1)[0])
    axes.set(
        xlabel=f"True {target_name}", ylabel=f"Predicted {target_name}", title="Each recording"
    )
