"""The result of `run` and `summarise`, and its terminal and notebook representations."""

from pathlib import Path

import pandas as pd

from brainmgf.execution.duration import Duration
from brainmgf.report.formats import Table, render_template
from brainmgf.report.output_files import REPORT


class Tables(dict[str, pd.DataFrame]):
    """A study's CSV files as data frames, by key or attribute. Print it for the formatted tables.

    Attributes:
        summary: A row for each task and variant, with its metrics and verdict. Every other CSV
            file is there under its name too, such as `folds`, `predictions` and `comparisons`.
        formatted: The tables for a paper, by file name.
        answers: For each task, the lines that the report opens with.
        folder: The output directory; None if no files were written.
        previous_directory: Where this call archived the tables and study file that it replaced;
            None if it changed neither.
        trained: The number of fits that this call trained; None from `summarise`.
        duration: After a smoke test, the estimated duration of the full study.
        simulated: Whether the data were simulated.
        failures: Lines that name the fits that failed; empty if none did.
        warnings: Warnings other than failed fits.

    Example:
        >>> brainmgf.summarise("results/study").folds.groupby("variant")["auc"].min()
    """

    def __init__(self, frames: dict[str, pd.DataFrame], formatted: dict[str, Table]) -> None:
        super().__init__(frames)
        self.formatted = formatted
        self.folder: Path | None = None
        self.previous_directory: Path | None = None
        self.trained: int | None = None
        self.duration: Duration | None = None
        self.answers: dict[str, list[str]] = {}
        self.simulated = False
        self.failures: list[str] = []
        self.warnings: list[str] = []

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        texts = [table.format_text() for table in self.formatted.values()]
        return "\n\n".join([*texts, *self._format_answers(), "\n".join(self._list_remarks())])

    def _repr_html_(self) -> str:
        remarks = self._format_answers() + self._list_remarks()
        tables = render_template(
            "tables.html.jinja", tables=self.formatted.values(), remarks=remarks
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'  # a $ in a name is text

    def _format_answers(self) -> list[str]:
        data = " (simulated)" if self.simulated else ""
        return [
            "\n".join([f"The answer{'' if task == 'all' else f' for {task}'}{data}", *lines])
            for task, lines in self.answers.items()
        ]

    def _list_remarks(self) -> list[str]:
        lines = []
        if excluded_count := len(self["left_out"]):
            lines.append(
                f"{excluded_count} recordings were left out of every variant; left_out.csv lists them."
            )
        if noted_count := self["notes"]["row"].nunique():
            lines.append(
                f"{noted_count} recordings have isolated nodes or unused spans; notes.csv lists them."
            )
        lines += [f"warning: {warning}" for warning in self.warnings]
        if self.trained is not None:
            lines.append(
                f"Trained {self.trained} fits."
                if self.trained
                else "Nothing to train: every fit is on record."
            )
        if self.duration:
            lines.append(str(self.duration))
        if self.previous_directory:
            lines.append(
                f"The previous tables and study file are kept in {self.previous_directory}."
            )
        if self.folder:
            report = f"{REPORT}, " if (self.folder / REPORT).exists() else ""
            lines.append(f"Results are in {self.folder}: {report}CSV files, and LaTeX in tables/.")
        return lines + self.failures
