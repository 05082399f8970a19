"""The delimiter of a table whose cells contain another one."""

import csv

import numpy as np
import pandas as pd
import pytest

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph
from brainmgf.data.table.reader import read_table


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("heading", ["drugs", "drug; dose, mg"])
@pytest.mark.parametrize("cell", ["a; b", "a;b;c;d;e", "a | b", "a, b", "1,5"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_cohort_table_keeps_its_cells(tmp_path, delimiter, cell, heading, quoting):
    table = pd.DataFrame({"participant": [*"pqrstu"], heading: cell, "label": ["x", "y"] * 3})
    table.to_csv(tmp_path / "a.csv", sep=delimiter, index=False, quoting=quoting)
    parsed = read_table(tmp_path / "a.csv", ["participant", "label"])
    assert parsed.to_dict("list") == table.to_dict("list")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(("delimiter", "decimal", "inner"), [(",", ".", ";"), (";", ",", ",")])
def test_a_matrix_keeps_its_node_names(tmp_path, delimiter, decimal, inner, header):
    names = [f"{region}{inner} left" for region in "abcdef"]
    matrix = np.corrcoef(np.random.default_rng(0).normal(size=(6, 30)))
    table = pd.DataFrame(matrix, names, names)
    table.to_csv(tmp_path / "a.csv", sep=delimiter, decimal=decimal, header=header)
    graph = build_graph("id", tmp_path / "a.csv", Modality())
    np.testing.assert_allclose(graph.pearson, matrix, atol=1e-6)
    assert graph.names == names
