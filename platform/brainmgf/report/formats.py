"""Format a table as terminal text, Markdown, LaTeX, CSV and HTML, escaping user-supplied text."""

import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from brainmgf.utils.spreadsheet import escape_formula

TERMINAL_WIDTH = 100
_MAX_NUMERIC_COLUMNS, _MIN_HEADING_WIDTH = 7, 10
_TABLE_NUMBER = re.compile(r"^Table (\d+)\w*\. ")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "²": r"$^2$",
    "[": "{[}",  # after \\, these two would be read as its options
    "*": "{*}",
}


@dataclass
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    label_column_count: int = 2  # leading columns of text; the rest are numeric
    best_cells: set[tuple[int, int]] = field(default_factory=set)  # row, column

    def format_text(self) -> str:
        """Return terminal text. Columns beyond `TERMINAL_WIDTH` continue below, with their header."""
        starred = self._format_cells(_collapse_whitespace, "{}*")
        rows = [
            [
                cell if c < self.label_column_count or (r, c) in self.best_cells else f"{cell} "
                for c, cell in enumerate(row)
            ]
            for r, row in enumerate(starred)
        ]
        columns = [
            _format_text_column(heading, cells, c < self.label_column_count)
            for c, (heading, *cells) in enumerate(zip(self.header, *rows, strict=True))
        ]
        widths = [len(column[0]) + 2 for column in columns]
        blocks = [
            _format_text_block([columns[c] for c in block], len(rows))
            for block in self.split_columns(
                lambda columns: sum(widths[c] for c in columns) - 2 <= TERMINAL_WIDTH
            )
        ]
        caption = textwrap.fill(self.format_caption("*"), TERMINAL_WIDTH, break_on_hyphens=False)
        return "\n".join([self.title, "\n\n".join(blocks), caption])

    def split_columns(self, can_fit: Callable[[list[int]], bool] | None = None) -> list[list[int]]:
        """Split the column indices into the fewest even blocks that satisfy `can_fit`.

        The default limit is a page. Every block starts with the label columns.
        """
        can_fit = can_fit or (
            lambda columns: len(columns) <= self.label_column_count + _MAX_NUMERIC_COLUMNS
        )
        label_columns, numeric_columns = (
            list(range(self.label_column_count)),
            range(self.label_column_count, len(self.header)),
        )
        for count in range(1, len(numeric_columns) + 1):
            blocks = [
                label_columns + columns.tolist()
                for columns in np.array_split(numeric_columns, count)
            ]
            if all(map(can_fit, blocks)):
                return blocks
        return [label_columns + list(numeric_columns)]  # the labels alone are too wide

    def format_caption(self, mark: str = "Bold") -> str:
        """Return the caption, with an explanation of `mark` if there are `best_cells`."""
        best = f" {mark} marks a task's best value in each column, unless chance does as well."
        return self.caption + (best if self.best_cells else "")

    def render_files(self, name: str) -> dict[str, str]:
        """Return the text of each format, by its path in a results directory."""
        texts = {"md": self.format_markdown(), "tex": self.format_latex(), "csv": self.format_csv()}
        return {f"tables/{name}.{extension}": text for extension, text in texts.items()}

    def format_markdown(self) -> str:
        rule = [":--" if c < self.label_column_count else "--:" for c in range(len(self.header))]
        rows = [
            list(map(escape_markdown, self.header)),
            rule,
            *self._format_cells(escape_markdown, "**{}**"),
        ]
        grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"**{escape_markdown(self.title)}**\n\n{grid}\n\n{escape_markdown(self.format_caption())}\n"

    def format_latex(self) -> str:
        columns = "l" * self.label_column_count + "r" * (len(self.header) - self.label_column_count)
        rows = [
            list(map(escape_latex, self.header)),
            *self._format_cells(escape_latex, "\\textbf{{{}}}"),
        ]
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        caption = escape_latex(f"{_TABLE_NUMBER.sub('', self.title)}. {self.format_caption()}")
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit.",
                r"\begin{table*}",
                r"\centering",
                rf"\caption{{{caption}}}",
                r"\scriptsize\setlength{\tabcolsep}{3pt}",
                r"\providecommand{\resizebox}[3]{#3}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{columns}}}",
                *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
                r"\end{tabular}}",
                "\\end{table*}\n",
            ]
        )

    def format_csv(self) -> str:
        """Return CSV with the caption in the last row, so that it stays with the values."""
        note = [f"{self.title}. {self.caption}"] + [""] * (len(self.header) - 1)
        return frame_to_csv(pd.DataFrame([*self.rows, note], columns=self.header))

    def _format_cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [
                bold.format(escape(cell)) if (r, c) in self.best_cells else escape(cell)
                for c, cell in enumerate(row)
            ]
            for r, row in enumerate(self.rows)
        ]


def number_tables(tables: Iterable[Table]) -> None:
    """Number the unnumbered titles, continuing from the preceding numbered title."""
    number = 0
    for table in tables:
        if match := _TABLE_NUMBER.match(table.title):
            number = int(match[1])
        else:
            number += 1
            table.title = f"Table {number}. {table.title}"


def render_template(template: str, **values: object) -> str:
    """Render the file `template` of templates/ with `values`."""
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(template).render(values)


def frame_to_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, escaping cells that a spreadsheet would evaluate as formulas."""
    escaped = table.rename(columns=escape_formula)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        replacements = {
            v: escape_formula(v)
            for v in escaped[name].dropna().astype(str).unique()
            if v != escape_formula(v)
        }
        if replacements:
            escaped[name] = escaped[name].replace(replacements)
    return escaped.to_csv(index=False, lineterminator="\n")


def escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis, and brain_mgf should stay readable.
    return re.sub(
        r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _collapse_whitespace(text)
    )


def escape_latex(text: str) -> str:
    return "".join(
        _LATEX_ESCAPES.get(character) or _escape_greek(character)
        for character in _collapse_whitespace(text)
    )


def _format_text_column(heading: str, cells: list[str], is_label: bool) -> list[str]:
    """Return the column's lines, of equal width. `heading` wraps at about the width of `cells`."""
    heading_width = max(len(cell) for cell in [*cells, *heading.split(), " " * _MIN_HEADING_WIDTH])
    lines = textwrap.wrap(_collapse_whitespace(heading), heading_width, break_on_hyphens=False) or [
        ""
    ]
    lines = [line if is_label else f"{line} " for line in lines] + cells
    width = max(map(len, lines))
    return [line.ljust(width) if is_label else line.rjust(width) for line in lines]


def _format_text_block(columns: list[list[str]], row_count: int) -> str:
    height = max(map(len, columns))
    padded = [[" " * len(column[0])] * (height - len(column)) + column for column in columns]
    lines = ["  ".join(cells) for cells in zip(*padded, strict=True)]
    lines.insert(height - row_count, "-" * len(lines[0]))
    return "\n".join(line.rstrip() for line in lines)


def _escape_greek(character: str) -> str:
    """Return a Greek letter as a macro: bands are often named α or β, which pdfLaTeX rejects."""  # noqa: RUF002
    name = unicodedata.name(character, "").replace("LAMDA", "LAMBDA")
    match = re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", name)
    return f"$\\{match[1].lower()}$" if match else character


def _collapse_whitespace(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
