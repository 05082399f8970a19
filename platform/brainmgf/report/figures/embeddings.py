"""The paper's UMAP figure."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.patches import Patch

from brainmgf.analysis.frames import Frames
from brainmgf.analysis.results import FoldResult, Results
from brainmgf.report import prose
from brainmgf.report.figures.common import (
    GREY,
    CaptionedFigure,
    FigureFunction,
    add_legend,
    create_panel_grid,
    get_colours,
    truncate_middle,
)
from brainmgf.report.umap_projection import MIN_DISTANCE, NEIGHBOUR_COUNT, project_embeddings

_MIN_POINT_COUNT = 8
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "training": {"s": 10, "alpha": 0.35, "linewidths": 0},
    "test": {"s": 26, "marker": "^", "edgecolors": "black", "linewidths": 0.5},
}


def start_umap(results: Results, frames: Frames, pool: Executor) -> FigureFunction:
    """Start the projections in `pool`, and return the function that draws them.

    Importing UMAP takes seconds, during which the other figures are drawn.
    """
    embeddings = [
        panel for task in results.tasks for panel in _select_embeddings(results, frames, task)
    ]
    projections = pool.submit(project_embeddings, [points for _, points in embeddings])

    def draw(results: Results, frames: Frames, task: str) -> CaptionedFigure:
        pairs = zip(embeddings, projections.result(), strict=True)
        task_panels = [(fold, points) for (fold, _), points in pairs if fold.split.task == task]
        return _draw_projections(results, task_panels) if task_panels else None

    return draw


def _draw_projections(
    results: Results, projected: list[tuple[FoldResult, np.ndarray]]
) -> CaptionedFigure:
    figure, panels = create_panel_grid(len(projected), size=2.6, max_columns=3)
    labels, y_true = results.manifest.labels, results.ground_truth.values
    scale = ScalarMappable(Normalize(y_true.min(), y_true.max()), "viridis")
    palette = get_colours(len(labels))
    point_colours = to_rgba_array(palette)[y_true] if labels else scale.to_rgba(y_true)
    for axes, (fold, points) in zip(panels, projected, strict=True):
        inner, test = fold.split.inner[0], fold.split.test
        rows = np.array(inner.train + inner.valid + test)
        for style, indices in zip(
            _MARKER_STYLES.values(), np.split(np.arange(len(rows)), [-len(test)]), strict=True
        ):
            axes.scatter(
                points[indices, 0], points[indices, 1], c=point_colours[rows[indices]], **style
            )
        axes.set(xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")
        axes.set_title(
            f"{truncate_middle(fold.variant.name, 20)}, fold {fold.split.fold}", fontsize=9
        )
    entries = {
        f"{name} ": Patch(color=colour) for name, colour in zip(labels, palette, strict=True)
    }
    add_legend(
        figure,
        entries
        | {
            role: panels[0].scatter([], [], c=GREY, **style)
            for role, style in _MARKER_STYLES.items()
        },
    )
    if not labels:
        figure.colorbar(
            scale, ax=panels, label=truncate_middle(prose.get_target_name(results.manifest))
        )
    return figure, (
        f"UMAP ({NEIGHBOUR_COUNT} neighbours, minimum distance {MIN_DISTANCE}) of the embeddings in each "
        "variant's best fold. Training recordings are ordered by the target by construction, and "
        "the best fold is optimistic."
    )


def _select_embeddings(
    results: Results, frames: Frames, task: str
) -> list[tuple[FoldResult, np.ndarray]]:
    """Return the embeddings of the paper's variants, or else of the first three that have any."""
    panels = {
        n: panel
        for n in results.variants
        if (panel := _read_best_embedding(results, frames, task, n))
    }
    paper_names = [name for name in panels if name in [*results.manifest.modalities, "brain_mgf"]]
    return [panels[name] for name in paper_names or list(panels)[:3]]


def _read_best_embedding(
    results: Results, frames: Frames, task: str, name: str
) -> tuple[FoldResult, np.ndarray] | None:
    if not results.is_complete((task, name)):
        return None
    folds = frames["folds"]
    scores = folds[results.target.primary_metric_name][
        (folds["task"] == task) & (folds["variant"] == name)
    ]
    fold = results.rows[task, name][int(scores.fillna(-1).argmax())]
    embedding = next(
        (explanation.get("embedding") for explanation in results.read_explanations(fold)), None
    )
    return (
        (fold, embedding) if embedding is not None and len(embedding) >= _MIN_POINT_COUNT else None
    )
