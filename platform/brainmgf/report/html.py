"""report.html: one file that works offline, and its figures as PNG and PDF."""

import base64
import io
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

from matplotlib.figure import Figure

from brainmgf.analysis.results import Results
from brainmgf.report import prose
from brainmgf.report.check_overview import describe_column_scores, describe_modality
from brainmgf.report.chosen_study import build_chosen_study
from brainmgf.report.figures.common import FIGURES, use_report_style
from brainmgf.report.figures.embeddings import start_umap
from brainmgf.report.formats import render_template
from brainmgf.report.methods import build_methods, find_references
from brainmgf.report.output_files import REPORT
from brainmgf.report.tables_result import Tables
from brainmgf.utils.processes import count_usable_cores, open_process_pool

_MAX_WORKERS = 6  # each takes a second to start
_DPI = 150
_UMAP = "umap"  # started first and drawn last, so it is not in FIGURES


@dataclass
class _ReportFigure:
    number: int
    name: str  # the file path, without an extension
    task: str
    caption: str
    png: bytes

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    @property
    def width_inches(self) -> float:
        return int.from_bytes(self.png[16:20]) / _DPI  # the width field of the PNG header

    @property
    def topic(self) -> str:
        return self.name.removeprefix("figures/").rstrip("_0123456789").replace("_", " ")


def draw_report(results: Results, tables: Tables) -> dict[str, bytes]:
    """Return the report's files by path. A figure that fails becomes a warning in the report."""
    drawn = sorted(
        _draw_figures(results, tables), key=lambda figure: results.tasks.index(figure[1])
    )
    figures, files = [], dict[str, bytes]()
    for number, (name, task, caption, images) in enumerate(drawn, 1):
        files |= {f"{name}.{suffix}": image for suffix, image in images.items()}
        figures.append(_ReportFigure(number, name, task, caption, images["png"]))
    return files | {REPORT: _render_page(results, tables, figures).encode()}


def _render_page(results: Results, tables: Tables, figures: list[_ReportFigure]) -> str:
    manifest, methods = results.manifest, build_methods(results, tables)
    return render_template(
        "report.html.jinja",
        manifest=manifest,
        banner=prose.format_banner(manifest),
        answers=tables.answers,
        tables=tables.formatted,
        figures={
            task: [figure for figure in figures if figure.task == task] for task in results.tasks
        },
        warnings=tables.failures + tables.warnings,
        methods=methods,
        references=find_references(
            " ".join(paragraph for section in methods.values() for paragraph in section)
        ),
        data_files=[f"{name}.csv" for name in tables]
        + (["chosen.yaml"] if build_chosen_study(results) else []),
        modalities=[describe_modality(*item) for item in manifest.modalities.items()],
        columns=describe_column_scores(manifest),
        target=results.target,
        models=dict.fromkeys(
            f"{variant.model} ({variant.version})" for variant in manifest.variants
        ),
        nodes=sorted({node.rpartition("/")[0] for node in tables["fits"]["node"].dropna()}),
        today=date.today().isoformat(),
    )


def _draw_figures(
    results: Results, tables: Tables
) -> Iterator[tuple[str, str, str, dict[str, bytes]]]:
    """Yield each figure's name, task, caption and images. Encoding is slow, so it runs in a pool."""
    pending: list[tuple[str, str, str, Future[dict[str, bytes]]]] = []

    @contextmanager
    def catch_figure_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            tables.warnings.append(f"the figure {name} could not be drawn: {error}")

    with open_process_pool(min(_MAX_WORKERS, count_usable_cores())) as pool:
        for kind, draw in (FIGURES | {_UMAP: start_umap(results, tables, pool)}).items():
            for number, task in enumerate(results.tasks, 1):
                name = f"figures/{kind}" if number == 1 else f"figures/{kind}_{number}"
                with catch_figure_error(name), use_report_style():
                    if drawn := draw(results, tables, task):
                        figure, caption = drawn
                        _set_title(figure, task, results.manifest.simulated)
                        pending.append((name, task, caption, pool.submit(_encode_figure, figure)))
        for name, task, caption, images in pending:
            with catch_figure_error(name):
                yield name, task, caption, images.result()


def _set_title(figure: Figure, task: str, simulated: bool) -> None:
    title_parts = ([] if task == "all" else [task]) + (["simulated data"] if simulated else [])
    if title_parts:
        figure.suptitle(", ".join(title_parts), fontsize=10)


def _encode_figure(figure: Figure) -> dict[str, bytes]:
    images = {}
    with use_report_style():
        for suffix in ("png", "pdf"):
            figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=_DPI)
            figure.set_layout_engine("none")  # layout takes half the time, so compute it once
            images[suffix] = buffer.getvalue()
    return images
