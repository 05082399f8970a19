"""The report, the tables' formats and the MLflow UI, on a study whose names need escaping."""

import html
import re
import shutil
import subprocess
import sys
from collections import Counter

import pandas as pd
import pytest
import requests
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

import brainmgf
from brainmgf.report.formats import Table, render_template
from support import helpers
from support.browser import measure_overflow, print_to_text, render_page
from support.helpers import create_study_content, require_program, write_cohort

pytestmark = pytest.mark.xdist_group("report")  # drawn once
UNSAFE_NAME = "=1+1 <b>x</b> & 5% $a_b$ \\end β"


@pytest.fixture(scope="module")
def report_tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    cohort = write_cohort(directory / "c", participant_count=30, effect={"eeg": 0.7, "fmri": 0.0})
    entries = [
        "brain_mgf",
        {"name": UNSAFE_NAME, "base": "brain_mgf", "depth": 1},
        "brain_mgf_plus",
        "linear",
        "chance",
    ]
    content = create_study_content(
        cohort,
        entries,
        settings={"epochs": 20},
        search={"space": {"lr": [0.003, 0.01]}},
        report=True,
    )
    with helpers.replace_ray():
        return brainmgf.run(content, directory / "out")


def test_report_starts_with_the_answer_and_works_offline(report_tables):
    assert not report_tables.warnings
    page = render_page((report_tables.folder / "report.html").as_uri())
    best = report_tables.summary["variant"][report_tables.summary["auc_mean"].idxmax()]
    assert f"<p>{best} scored highest" in html.unescape(page).partition("<h2")[0]
    assert html.escape(UNSAFE_NAME) in page and "<b>" not in page
    assert not re.search(r'src="(?!data:)|href="\w*:?//', page)
    names = {"scores", "ablations", "gates", "roc", "calibration", "breakdown", "learning", "umap"}
    figure_names = {file.stem for file in report_tables.folder.glob("figures/*.pdf")}
    assert figure_names >= names | {"edges", "regions"} and not figure_names & {
        "confusion",
        "predicted",
    }
    assert page.count("<img") == len(figure_names)


def test_links_resolve_and_cover_every_table_and_figure(report_tables):
    page = BeautifulSoup((report_tables.folder / "report.html").read_text(), "html.parser")
    links = {link["href"] for link in page("a")}
    assert all(page.find(id=link[1:]) for link in links if link[0] == "#")
    files = {report_tables.folder / link for link in links if link[0] != "#"}
    assert files == {
        file
        for pattern in ("tables/*", "figures/*", "*.csv", "*.yaml")
        for file in report_tables.folder.glob(pattern)
    }
    for word, elements in {"Table": page("h3"), "Figure": page("figcaption")}.items():
        numbers = re.findall(
            rf"(?m)^{word} (\d+)\.", "\n".join(element.text for element in elements)
        )
        assert len(numbers) > 2 and numbers == [str(n + 1) for n in range(len(numbers))]
    assert page.find("table").find_previous("h3").text == "Verdicts"
    assert "table2" not in report_tables.formatted and "Bold marks" in page.find(id="table1").text
    assert re.search(r"sweep began on \d{4}-\d\d-\d\d", page.text)


WIDE_TABLE = Table(
    "Wide",
    "",
    ["Site", *(f"brain_mgf[weight_decay=0.00{n:02}]" for n in range(17))],
    [["A_site_with_a_long_name_and_no_space_in_it", *(f"{n + 60}.13 ± 10.57" for n in range(17))]],
    label_column_count=1,
)


@pytest.fixture
def wide_report_path(report_tables, tmp_path):
    """The path of a copy of the report, with `WIDE_TABLE` inserted."""
    wide, anchor = (
        render_template("tables.html.jinja", tables=[WIDE_TABLE], remarks=[]),
        '<h2 id="data">',
    )
    page = (report_tables.folder / "report.html").read_text().replace(anchor, wide + anchor)
    (tmp_path / "report.html").write_text(page)
    return tmp_path / "report.html"


def test_the_page_fits_a_phone_and_its_tables_fit_a_tablet(wide_report_path):
    phone, tablet = measure_overflow(wide_report_path, 390, 1024)
    assert phone["page"] == 0 < phone["tables"] and tablet == {"page": 0, "tables": 0}


def test_every_numeric_cell_is_printed_on_a4(report_tables, wide_report_path):
    text, size = print_to_text(wide_report_path)
    cells = [
        cell
        for table in [*report_tables.formatted.values(), WIDE_TABLE]
        for row in table.rows
        for cell in row[table.label_column_count :]
    ]
    assert "A4" in size and not Counter(" ".join(cells).split()) - Counter(text.split())


def test_tables_fit_a_terminal_and_lose_no_column(report_tables):
    for table in [*report_tables.formatted.values(), WIDE_TABLE]:
        text = table.format_text()
        assert max(map(len, text.splitlines())) <= 100
        assert all(cell in text for row in table.rows for cell in row)


def test_the_edges_figure_explains_the_variant_that_the_answer_names(report_tables):
    best, page = (
        report_tables.answers["all"][1].split()[0],
        (report_tables.folder / "report.html").read_text(),
    )
    assert re.findall(r"The edges that drive (\w+)", page) == [*dict.fromkeys([best, "brain_mgf"])]


def test_names_are_escaped_in_csv_and_markdown(report_tables):
    for name in ("summary.csv", "predictions.csv", "tables/table1.csv"):
        assert f"'{UNSAFE_NAME}" in pd.read_csv(report_tables.folder / name).to_numpy()
    assert f'<td style="text-align:left">{html.escape(UNSAFE_NAME)}</td>' in MarkdownIt(
        "js-default", {"html": True}
    ).render((report_tables.folder / "tables/table1.md").read_text())


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_with_graphicx_fits_the_page(report_tables, tmp_path, packages):
    tables = "".join(file.read_text() for file in sorted(report_tables.folder.glob("tables/*.tex")))
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    (tmp_path / "a.tex").write_text(f"{preamble}\\begin{{document}}\n{tables}\\end{{document}}")
    process = subprocess.run(
        [require_program("pdflatex"), "-halt-on-error", "-no-shell-escape", "a.tex"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert bool(re.search(r"Overfull .hbox \(\d\d+", process.stdout)) == (packages == "booktabs")
    assert tables.count(r"\toprule") == len(report_tables.formatted) and r"\textbf{" in tables


def test_simulated_edges_and_modality_rank_highest(report_tables):
    for variant in ("linear", "brain_mgf_plus"):
        top = report_tables.edges[report_tables.edges["variant"] == variant].nlargest(
            3, "contribution"
        )
        assert {*zip(top["modality"], top["node_a"], top["node_b"], strict=True)} == {
            ("eeg", "1", "2"),
            ("eeg", "1", "3"),
            ("eeg", "2", "3"),
        }
    regions = report_tables.regions.query("variant == 'brain_mgf'").nlargest(3, "contribution")
    assert {*zip(regions["modality"], regions["node"], strict=True)} == {
        ("eeg", "1"),
        ("eeg", "2"),
        ("eeg", "3"),
    }
    auc_decrease = (
        report_tables.gates.query("variant == 'brain_mgf'").groupby("modality")["auc_lost"].mean()
    )
    assert auc_decrease["eeg"] > 0.25 and abs(auc_decrease["fmri"]) < 0.1


def test_tables_are_written_when_the_report_fails(report_tables, tmp_path, monkeypatch):
    directory = shutil.copytree(report_tables.folder, tmp_path / "copy")
    (directory / "summary.csv").unlink()
    monkeypatch.setattr("brainmgf.report.html.start_umap", None)
    assert "the report could not be drawn" in str(brainmgf.summarise(directory))
    assert (directory / "summary.csv").exists() and not (directory / "report.html").exists()


def test_corrupt_explanation_is_reported_and_omits_only_its_variant(report_tables, tmp_path):
    directory = shutil.copytree(report_tables.folder, tmp_path / "copy")
    (directory / "summary.csv").unlink()
    run = report_tables.fits.query("variant == 'linear'")["run_id"].iloc[0]
    (directory / "artifacts" / run / "artifacts/explanation.safetensors").write_bytes(b"")
    tables = brainmgf.summarise(directory)
    assert "corrupt runs:\n  linear, repeat 0 fold 0" in tables.warnings[0]
    assert (directory / "summary.csv").exists()
    assert {*tables.edges["variant"]} == {*report_tables.edges["variant"]} - {"linear"}


def test_sweep_redraws_only_a_stale_report(cohort, tmp_path, in_process):
    content, report = (
        create_study_content(cohort, ["linear"], report=True),
        tmp_path / "report.html",
    )

    def is_redrawn(**overrides):
        previous_mtime = report.stat().st_mtime_ns if report.exists() else None
        tables = brainmgf.run(content, tmp_path, overrides=overrides)
        assert len(tables.edges) and not tables.warnings
        return report.stat().st_mtime_ns != previous_mtime

    assert is_redrawn() and not is_redrawn()
    (tmp_path / "figures/roc.pdf").unlink()
    assert is_redrawn() and is_redrawn(variants=["linear", "chance"])
    (tmp_path / "figures/mine.png").touch()
    brainmgf.run(content | {"report": False}, tmp_path)
    assert [file.name for file in tmp_path.glob("figures/*")] == ["mine.png"]
    assert not report.exists() and not (tmp_path / "edges.csv").exists()


def test_notebook_html_has_tables_answer_and_escaped_names(report_tables):
    page = report_tables._repr_html_()
    assert page.count("<table") == len(report_tables.formatted) and "scored highest" in page
    assert html.escape(UNSAFE_NAME) in page and "<b>" not in page


def test_ui_serves_in_the_background_in_a_notebook_until_closed(report_tables, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    server = brainmgf.ui(report_tables.folder)
    try:
        assert requests.get(server.url).ok
    finally:
        server.close()
    with pytest.raises(requests.ConnectionError):
        requests.get(server.url)
