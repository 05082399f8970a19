"""New output directories are closed to other users, and no prepared cell is a formula."""

import csv
import os
import stat

import pandas as pd
import pytest

import brainmgf
from support.helpers import build_design, create_study_content, edit_table, write_cohort

pytestmark = pytest.mark.usefixtures("in_process")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o002, 0o770), (0o022, 0o750)])
def test_new_directories_are_closed_to_others(cohort, tmp_path, request, umask, expected_mode):
    previous_umask = os.umask(umask)
    request.addfinalizer(lambda: os.umask(previous_umask))
    content = create_study_content(cohort, ["linear"])
    external_cohort = write_cohort(tmp_path / "external", participant_count=8, seed=1)
    edit_table(external_cohort, lambda table: table.assign(participant="x" + table["participant"]))
    (tmp_path / "prepared").mkdir()

    results_directory = brainmgf.run(content, tmp_path / "results/test").folder
    brainmgf.prepare(content, tmp_path / "prepared")
    brainmgf.evaluate(results_directory, external_cohort, "linear", out=tmp_path / "evaluation")

    for directory in (results_directory, tmp_path / "prepared", tmp_path / "evaluation"):
        assert get_mode(directory) == expected_mode
    results_directory.chmod(0o755)  # the owner's choice
    assert get_mode(brainmgf.run(content, results_directory).folder) == 0o755


def test_a_prepared_table_escapes_formulas_and_reads_back_the_same(own_cohort, tmp_path):
    def add_formulas(table):
        sites = {"A": "=SUM(A1)", "B": "'=SUM(A1)", "C": "@north", "D": "'south"}
        table["site"] = table["site"].map(sites)
        table["label"] = table["label"].map({"rest": "-drug", "drug": "+drug"})
        table["=offset"] = [str(-0.5 - index) for index in table.index]

    edit_table(own_cohort, add_formulas)
    data = {"labels": ["-drug", "+drug"], "covariates": ["site", "=offset"]}
    content = create_study_content(own_cohort, ["linear"], data)

    prepared = brainmgf.prepare(content, tmp_path / "prepared")

    rows = csv.reader(prepared.with_name("cohort.csv").read_text().splitlines())
    cells = {cell for row in rows for cell in row}
    assert {"'=SUM(A1)", "'=offset", "'-drug", "-0.5"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "-d"))]
    columns = ["label", "site", "=offset"]
    pd.testing.assert_frame_equal(
        build_design(prepared).cohort.table[columns], build_design(content).cohort.table[columns]
    )
