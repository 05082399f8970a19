"""Series and matrices with their numbers as spreadsheets display them."""

import numpy as np
import pandas as pd
import pytest

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph
from brainmgf.data.readers.signal import UnreadableFileError

NAMES = ["Amygdala", "Caudate", "Cuneus", "Insula", "Putamen"]
SERIES = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 5)).round(4), columns=NAMES)
MATRIX = (0.1 * SERIES.corr() - 0.5).round(4)


def read_text(directory, text):
    (directory / "a.txt").write_text(text, "utf-8")
    return build_graph("id", directory / "a.txt", Modality())


@pytest.mark.parametrize("separators", [{}, {"sep": ";", "decimal": ","}])
def test_unicode_minus_sign_is_parsed(tmp_path, separators):
    graph = read_text(tmp_path, MATRIX.to_csv(**separators).replace("-", "\u2212"))
    np.testing.assert_allclose(graph.pearson, np.where(np.eye(5), 1, MATRIX), atol=1e-6)
    assert graph.names == NAMES


@pytest.mark.parametrize("template", ["({})", "{}-", "{}%"])
def test_formatted_numbers_are_not_parsed_as_names(tmp_path, template):
    table = MATRIX.abs().map(template.format).mask(np.eye(5, dtype=bool), "1")
    with pytest.raises(UnreadableFileError, match="row 1 of its numbers has"):
        read_text(tmp_path, table.to_csv())


@pytest.mark.parametrize("column", ["Amygdala", "Cuneus", "Putamen"])
def test_a_node_with_units_is_not_dropped(tmp_path, column):
    table = SERIES.assign(**{column: SERIES[column].map("{} µV".format)})
    with pytest.raises(UnreadableFileError, match="µV"):
        read_text(tmp_path, table.to_csv(index=False))


def test_times_with_units_and_a_row_of_units_are_not_signal(tmp_path):
    table = SERIES.set_axis([f"{0.72 * i:.2f} s" for i in range(30)])
    header, body = table.to_csv().split("\n", 1)
    graph = read_text(tmp_path, f"{header}\ns,µV,µV,mV,µV,µV\n{body}")
    np.testing.assert_allclose(graph.pearson, SERIES.corr(), atol=1e-6)
    assert graph.names == NAMES


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    counts = np.add.outer(*[np.arange(5) * 301] * 2)
    with pytest.raises(UnreadableFileError, match=r"'1,204' can be a decimal mark or a thousands"):
        read_text(tmp_path, "\n".join("\t".join(f"{n:,}" for n in row) for row in counts))


def test_sheet_without_numbers_is_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"Read me": ["Exported by the lab"]}).to_excel(
            workbook, sheet_name="a", index=False
        )
        SERIES.to_excel(workbook, sheet_name="b", index=False)
    graph = build_graph("id", tmp_path / "a.xlsx", Modality())
    np.testing.assert_allclose(graph.pearson, SERIES.corr(), atol=1e-6)
