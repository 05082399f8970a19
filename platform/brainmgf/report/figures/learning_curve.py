"""The learning curve."""

from matplotlib.axes import Axes

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report.figures.common import (
    BLUE,
    GREY,
    CaptionedFigure,
    draw_variant_panels,
    filter_by_task,
    register_figure,
)


@register_figure("learning_curve")
def draw_learning_curve(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    target = results.target
    mean, low, high = (
        f"{target.primary_metric_name}_{suffix}" for suffix in ("mean", "low", "high")
    )
    points = filter_by_task(frames["learning_curve"], task).dropna(subset=mean)

    def draw(axes: Axes, name: str) -> None:
        curve = points[points["variant"] == name]
        axes.fill_between(
            curve["train_people"], curve[low], curve[high], color=BLUE, alpha=0.15, linewidth=0
        )
        axes.plot(curve["train_people"], curve[mean], "o-", color=BLUE, markersize=4)
        axes.axhline(target.chance_level, color=GREY, linestyle=":")
        axes.set_xlim(left=0)
        axes.set_ylim(min(target.chance_level, points[low].min()) - 0.03, 1.02)

    names = [
        name
        for name in points["variant"].unique()
        if results.variants[name].model_spec.role != "chance"
    ]
    caption = (
        "The test score by the number of training participants, with its 95% interval; the dotted "
        "line is chance. Where the curve still rises at its right end, more participants would help."
    )
    return draw_variant_panels(
        names, draw, "Training participants", target.primary_metric.heading, caption
    )
