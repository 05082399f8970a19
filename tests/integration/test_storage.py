"""The results directory with user files, copies, schema upgrades and limited terminals."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas as pd
import pytest
from ruamel.yaml import YAML

import brainmgf
from brainmgf.report import writer
from brainmgf.tracking import database
from brainmgf.tracking.local_backend import LocalBackend
from support import helpers
from support.helpers import (
    assert_same_tables,
    build_command,
    create_study_content,
    search_mlflow_runs,
    write_study,
)

pytestmark = pytest.mark.usefixtures("in_process")
USER_FILES = [
    *("tables/table1_final.tex", "tables/gates.docx", "tables/table1b.tex", "tables/held_out.md"),
    *("figures/roc_2024_poster.pdf", "figures/roc_2.png", "notes.txt"),
]


@pytest.mark.parametrize("has_file_list", [True, False], ids=["current", "released"])
def test_rerun_removes_only_generated_files(cohort, tmp_path, monkeypatch, has_file_list):
    figure = "figures/roc", "all", "A curve", {"png": b"png", "pdf": b"pdf"}
    monkeypatch.setattr("brainmgf.report.html._draw_figures", lambda *_: [figure])
    brainmgf.run(create_study_content(cohort, report=True), tmp_path)
    generated_files = ["tables/gates.tex", "figures/roc.pdf", "report.html", "edges.csv"]
    assert all((tmp_path / name).exists() for name in generated_files)
    # With the file list, a generated file that the user has edited is kept too.
    user_files = [*USER_FILES, "tables/gates.md"] if has_file_list else USER_FILES
    for name in user_files:
        (tmp_path / name).write_text("mine")
    if not has_file_list:
        (tmp_path / ".written.json").unlink()
        with (tmp_path / "report.html").open("a") as page:  # the released caption format
            page.write("<figcaption>A curve (figures/roc.pdf)</figcaption>")
    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)
    assert [(tmp_path / name).read_text() for name in user_files] == ["mine"] * len(user_files)
    assert not any((tmp_path / name).exists() for name in generated_files)


def test_summarise_keeps_the_output_of_a_concurrent_sweep(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("brainmgf.report.html._draw_figures", lambda *_: [])
    brainmgf.run(create_study_content(cohort, ["chance"], report=True), tmp_path)
    for index, step in enumerate(["_render_table_files", "_render_report_files"]):
        render = getattr(writer, step)

        def render_after_sweep(
            *arguments, step=step, render=render, name=f"newer{index}", **options
        ):
            monkeypatch.setattr(writer, step, render)
            brainmgf.run(
                create_study_content(cohort, [{"name": name, "base": "chance"}], report=True),
                tmp_path,
            )
            return render(*arguments, **options)

        monkeypatch.setattr(writer, step, render_after_sweep)
        assert "newer results" in brainmgf.summarise(tmp_path).warnings[0]
        for name in ("summary.csv", "report.html"):
            assert f"newer{index}" in (tmp_path / name).read_text()


def test_prepared_and_recorded_studies_apply_overrides(own_cohort, tmp_path):
    def add_columns(table):
        participant_number = table["participant"].astype(int)
        return table.assign(
            age=20 + participant_number,
            name="N" + table["participant"],
            born=19800101 + participant_number,
        )

    helpers.edit_table(own_cohort, add_columns)
    variants = ["no_edges", {"name": "brief", "base": "brain_mgf", "epochs": 1}, "brainnetcnn"]
    content = create_study_content(
        own_cohort, variants, validation={"folds": 2}, settings={"epochs": 2}
    )
    prepared = brainmgf.prepare(content, tmp_path / "prepared")
    columns = set(pd.read_csv(prepared.with_name("cohort.csv")).columns)
    assert {"age", "site"} <= columns and not columns & {"name", "born"}
    brainmgf.run(content, tmp_path / "out")
    recorded = shutil.copy(tmp_path / "out/study.yaml", tmp_path)
    assert YAML().load(tmp_path / "study.yaml")["settings"]["patience"] == 8
    overrides = {"settings.epochs": 3, "search.space": {"lr": [0.01, 0.02]}}
    fits = brainmgf.run(content, tmp_path / "out", overrides=overrides).fits
    assert fits.groupby("variant")["epochs_run"].max().to_dict() == {
        "no_edges": 3,
        "brief": 1,
        "brainnetcnn": 3,
    }
    for file in (prepared, recorded):
        rerun = brainmgf.run(file, tmp_path / "out", overrides=overrides)
        assert rerun.trained == 0 and list(rerun.fits["fit"]) == list(fits["fit"])
        assert brainmgf.run(file, tmp_path / "out").trained == 0

    graph = min(prepared.parent.glob("graphs/*"))
    graph.write_bytes(graph.read_bytes()[:-1] + b"\x01")
    with pytest.raises(brainmgf.InputError, match=f"{graph.name}: it has changed"):
        brainmgf.check(prepared)


def test_forked_experiment_keeps_curves_and_resampling_runs(cohort, tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"
    (tmp_path / "shared.db").write_bytes(read_empty_database())
    validation = {"permutations": 4, "permute_variants": ["ridge"], "train_shares": [0.6]}
    sections = {"validation": validation, "settings": {"stop_on": "auc"}, "tracking": {"uri": uri}}
    content = create_study_content(cohort, ["eeg", "ridge"], **sections)
    copy = shutil.copytree(brainmgf.run(content, tmp_path / "first").folder, tmp_path / "copy")
    assert brainmgf.run(content, copy).trained == 0
    client = search_mlflow_runs(None, uri=uri)[0]
    experiment_ids = [e.experiment_id for e in client.search_experiments() if "test" in e.name]
    assert len(experiment_ids) == 2
    for name, steps in {"valid_score": [1, 2, 3], "null_auc": [1, 2, 3, 4]}.items():
        for experiment_id in experiment_ids:
            run, *_ = client.search_runs([experiment_id], f"metrics.{name} >= 0")
            assert sorted(p.step for p in client.get_metric_history(run.info.run_id, name)) == steps


def test_copied_directory_forks_the_shared_experiment(cohort, tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/shared.db"
    (tmp_path / "shared.db").write_bytes(read_empty_database())
    content = create_study_content(cohort, ["linear"], tracking={"uri": "sqlite:///shared.db"})
    file = write_study(tmp_path, content)
    monkeypatch.chdir(cohort.parent)  # the URI must stay relative to the study file
    original = brainmgf.run(file, tmp_path / "first").folder
    copy = shutil.copytree(original, tmp_path / "copy")
    original = original.rename(tmp_path / "moved")
    monkeypatch.chdir(copy)

    def list_variants(tables):
        return list(tables.summary["variant"])

    assert not brainmgf.run(file, original, overrides={"variants": ["chance"]}).warnings
    assert list_variants(brainmgf.summarise(copy)) == ["linear"]
    forked = brainmgf.run(file, copy, overrides={"variants": ["linear", "global_mean"]})
    assert forked.trained == 3 and "is a copy" in forked.warnings[0]
    assert list_variants(brainmgf.summarise(original)) == ["chance"]
    assert list_variants(brainmgf.summarise(copy)) == ["linear", "global_mean"]
    assert not list(tmp_path.glob("*/shared.db")) and not (cohort.parent / "shared.db").exists()

    client = search_mlflow_runs(None, uri=uri)[0]
    experiment_id = client.get_experiment_by_name("test").experiment_id
    client.delete_experiment_tag(experiment_id, "brainmgf")
    client.delete_experiment(experiment_id)
    with pytest.raises(brainmgf.InputError, match="was deleted"):
        brainmgf.summarise(original)
    assert brainmgf.run(file, original).trained == 0
    assert len(client.search_experiments(3)) == 3  # including Default; no duplicate


def read_empty_database():
    with closing(database.EmptyStore()) as empty_store:
        return empty_store.read_bytes()


def test_untested_schema_uses_the_mlflow_client(cohort, tmp_path, monkeypatch):
    brainmgf.run(create_study_content(cohort, ["chance", "linear"]), tmp_path / "by sql")
    directory = brainmgf.run(
        create_study_content(cohort, ["chance"]), tmp_path / "100% client?"
    ).folder
    monkeypatch.setattr(database, "TESTED_REVISIONS", set())
    monkeypatch.setattr(LocalBackend, "write_runs", None)
    monkeypatch.setattr(LocalBackend, "list_runs", None)
    assert brainmgf.run(create_study_content(cohort, ["chance", "linear"]), directory).trained == 3
    assert_same_tables(directory, tmp_path / "by sql")
    assert brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path / "new").trained == 3


def test_installed_schema_revision_is_tested():
    """On failure, check local_backend.py's SQL against it and add it: the client is much slower."""
    assert database.get_installed_revision() in database.TESTED_REVISIONS


def test_database_of_a_newer_mlflow_is_not_modified(cohort, tmp_path):
    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = 'f00000000000'")
    before = (tmp_path / "mlflow.db").read_bytes()
    with pytest.raises(brainmgf.InputError, match="pip install --upgrade mlflow"):
        brainmgf.run(create_study_content(cohort, ["linear"]), tmp_path)
    assert (tmp_path / "mlflow.db").read_bytes() == before


# The command line without Ray, with a progress bar that is redrawn on every update.
SWEEP_SCRIPT = """
import sys
from brainmgf import cli
from brainmgf.utils import progress
from support import helpers
progress.get_redraw_interval = lambda: 0
with helpers.replace_ray():
    sys.exit(cli.main(sys.argv[1:]))
"""


def test_tables_are_written_with_a_closed_pipe_and_an_ascii_locale(cohort, tmp_path):
    file = write_study(
        tmp_path, create_study_content(cohort, [{"name": "α Müller", "base": "chance"}])
    )
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    sweep = subprocess.run(
        [sys.executable, "-c", SWEEP_SCRIPT, "sweep", file, "--out", tmp_path / "out"],
        cwd=helpers.ROOT / "tests",
        env=ascii_environment,
        stdout=write_fd,
        stderr=write_fd,
    )
    os.close(write_fd)
    assert sweep.returncode == 0
    assert "α Müller" in (tmp_path / "out/summary.csv").read_text("utf-8")
    summarise = subprocess.run(
        build_command("summarise", tmp_path / "out"), env=ascii_environment, capture_output=True
    )
    assert (summarise.returncode, summarise.stderr) == (0, b"")
    assert "50.00 +/- 0.00" in summarise.stdout.decode("ascii")
