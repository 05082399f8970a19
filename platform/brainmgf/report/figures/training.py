"""The figure of training and validation losses."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results
from brainmgf.report.figures.common import (
    BLUE,
    GREY,
    CaptionedFigure,
    draw_variant_panels,
    register_figure,
)

_MAX_FITS = 15
_CURVE_STYLES = {"train_loss": ("training", GREY), "valid_loss": ("validation", BLUE)}


@register_figure("learning")
def draw_losses(results: Results, frames: Frames, task: str) -> CaptionedFigure:
    curves = {
        name: _read_loss_curves(results, task, name)
        for name in results.list_complete_variants(task)
    }

    def draw(axes: Axes, name: str) -> None:
        for kind, losses in curves[name]:
            label, colour = _CURVE_STYLES[kind]
            epochs, marker = range(1, len(losses) + 1), "." if len(losses) == 1 else ""
            axes.plot(epochs, losses, color=colour, linewidth=0.8, marker=marker, label=label)
        # A diverging loss would flatten all the other curves.
        ceiling = 2 * np.median([losses[0] for _, losses in curves[name]])
        if axes.get_ylim()[1] > ceiling > 0:
            axes.set_ylim(0, ceiling)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))

    loss = "Cross-entropy" if results.target.class_count else "Squared error"
    caption = f"The loss in each epoch, of up to {_MAX_FITS} of each network's chosen fits."
    return draw_variant_panels(
        [name for name in curves if curves[name]], draw, "Epoch", loss, caption
    )


def _read_loss_curves(results: Results, task: str, name: str) -> list[tuple[str, list[float]]]:
    fits = [fit for fold in results.rows[task, name] for fit in fold.selected_fits][:_MAX_FITS]
    return [
        (kind, losses)
        for fit in fits
        for curve, losses in results.read_result(fit)["curves"].items()
        if (kind := curve.rpartition(".")[2]) in _CURVE_STYLES and losses
    ]
