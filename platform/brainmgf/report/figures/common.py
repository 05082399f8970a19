"""The figure registry, style and layout helpers."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import Results

BLUE, ORANGE, GREY = "#1f64a8", "#d9711a", "#8a8f98"
WIDTH = 7.2  # inches: a figure is printed on A4 at its own size
_COLOURS = [BLUE, ORANGE, "#009e73", "#a8479b", "#56b4e9", "#7a5230", "#d4b800", "#222222"]
_MAX_PANELS = 20
_STYLE: Any = {
    "text.parse_math": False,  # a name with $ in it is text
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

CaptionedFigure = tuple[Figure, str] | None  # None if the study has no data for the figure
FigureFunction = Callable[[Results, Frames, str], CaptionedFigure]
FIGURES: dict[str, FigureFunction] = {}


def register_figure(name: str) -> Callable[[FigureFunction], FigureFunction]:
    """Return a decorator that adds the figure `name` to the report, once per task, in definition order."""

    def register(draw: FigureFunction) -> FigureFunction:
        FIGURES[name] = draw
        return draw

    return register


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's style, regardless of the caller's Matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        yield


def filter_by_task(table: pd.DataFrame, task: str) -> pd.DataFrame:
    return table[table["task"] == task]


def get_colours(count: int) -> list[Any]:
    """Return `count` colours, so that a label has the same colour in every figure."""
    if count <= len(_COLOURS):
        return _COLOURS[:count]
    return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]


def truncate_middle(name: str, max_length: int = 40) -> str:
    """Shorten `name` to `max_length`, keeping both ends, since names often differ only in a suffix."""
    return (
        name
        if len(name) <= max_length
        else f"{name[: max_length // 2 - 1]}…{name[-max_length // 2 :]}"
    )


def create_panel_grid(
    count: int, size: float = 1.8, max_columns: int = 4
) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / max_columns)
    columns = math.ceil(count / rows)
    size = min(size, (WIDTH - 0.4) / columns)
    figure = Figure(
        (max(4, size * columns + 0.4), (size + 0.15) * rows + 0.5), layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def add_legend(figure: Figure, entries: dict[str, Any]) -> None:
    """Add a legend outside the panels, where it covers neither them nor a title."""
    names = [textwrap.fill(truncate_middle(name, 60), 18) for name in entries]
    figure.legend(entries.values(), names, loc="outside right center", fontsize=8)
    figure.set_figwidth(min(WIDTH, figure.get_figwidth() + 1.2))


def draw_variant_panels(
    names: list[str],
    draw: Callable[[Axes, str], None],
    x_label: str,
    y_label: str,
    caption: str,
    max_columns: int = 4,
) -> CaptionedFigure:
    """Draw a panel per variant. Artists to which `draw` gives a `label` share one legend."""
    if not names:
        return None
    figure, panels = create_panel_grid(min(len(names), _MAX_PANELS), max_columns=max_columns)
    entries: dict[str, Any] = {}
    for axes, name in zip(panels, names, strict=False):
        draw(axes, name)
        axes.set_title(textwrap.fill(truncate_middle(name, 60), 20), fontsize=9)
        axes.tick_params(labelsize=8)
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        add_legend(figure, entries)
    figure.supxlabel(x_label, fontsize=9)
    figure.supylabel(y_label, fontsize=9)
    if len(names) > _MAX_PANELS:
        caption += f" The first {_MAX_PANELS} of {len(names)} variants are drawn."
    return figure, caption
