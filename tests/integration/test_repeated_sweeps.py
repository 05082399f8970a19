"""A second sweep into one results directory: the previous tables, and `--refit`."""

import pytest
from filelock import FileLock

import brainmgf
from brainmgf import cli
from brainmgf.tracking.recorder import Recorder
from support.helpers import create_study_content, write_study

pytestmark = pytest.mark.usefixtures("in_process")


def read_outputs(directory):
    files = [directory / "study.yaml", *directory.glob("*.csv"), *directory.glob("tables/*")]
    return {file.relative_to(directory): file.read_bytes() for file in files}


def test_other_settings_keep_the_previous_tables_and_study_file(cohort, tmp_path):
    content = create_study_content(cohort, ["linear"])
    assert brainmgf.run(content, tmp_path).previous_directory is None
    first_outputs = read_outputs(tmp_path)
    assert brainmgf.run(content, tmp_path).previous_directory is None
    assert brainmgf.summarise(tmp_path).previous_directory is None

    recorded_study = tmp_path / "study.yaml"
    recorded_study.write_text(recorded_study.read_text().replace("  seed: 0", "  seed: 1"))
    tables = brainmgf.run(recorded_study, tmp_path)
    second_outputs = read_outputs(tmp_path)
    assert f"kept in {tmp_path / 'previous/1'}." in str(tables)
    assert read_outputs(tmp_path / "previous/1") == first_outputs != second_outputs

    assert brainmgf.run(tmp_path / "previous/1/study.yaml", tmp_path).trained == 0
    assert read_outputs(tmp_path / "previous/1") == first_outputs
    assert read_outputs(tmp_path / "previous/2") == second_outputs


def test_summarise_during_a_sweep_keeps_the_previous_tables_but_not_its_own(
    cohort, tmp_path, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)
    first_outputs = read_outputs(tmp_path)
    content = create_study_content(cohort, ["chance", "linear"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "log_fit", raise_interrupt)
        brainmgf.run(content, tmp_path)

    with FileLock(tmp_path / ".lock"):
        assert read_outputs(brainmgf.summarise(tmp_path).previous_directory) == first_outputs
    assert brainmgf.run(content, tmp_path).previous_directory is None


def test_refit_retrains_all_runs_of_only_that_variant(cohort, tmp_path, in_process):
    search = {"trials": 6, "space": {"lr": {"low": 1e-3, "high": 1e-1, "log": True}}}
    validation = {"folds": 2, "inner_folds": 1, "permutations": 1, "permute_variants": ["linear"]}
    content = create_study_content(
        cohort, ["eeg", "linear"], search=search, validation=validation, settings={"epochs": 1}
    )
    previous = brainmgf.run(content, tmp_path)
    for variant, expected_count in [("eeg", 12), ("linear", 4)]:
        tables = brainmgf.run(content, tmp_path, refit=variant)
        is_new_run = tables.fits["run_id"] != previous.fits["run_id"]
        assert tables.trained == expected_count and not tables.warnings
        assert is_new_run.equals(tables.fits["variant"] == variant)
        assert tables.summary.equals(previous.summary)
        previous = tables


def test_an_interrupted_refit_leaves_no_old_fit_behind(cohort, tmp_path, monkeypatch):
    log_fit = Recorder.log_fit

    def log_fit_and_interrupt(*arguments):
        log_fit(*arguments)
        raise KeyboardInterrupt

    content = create_study_content(cohort, ["linear"])
    brainmgf.run(content, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "log_fit", log_fit_and_interrupt)
        brainmgf.run(content, tmp_path, refit=["linear"])
    assert brainmgf.run(content, tmp_path).trained == 2


def test_refit_refuses_an_unknown_variant(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    file = write_study(tmp_path, create_study_content(cohort, ["linear"]))
    assert cli.main(["sweep", str(file), "--out", str(tmp_path / "out"), "--refit", "liner"]) == 2
    assert "--refit liner: the study has no such variant" in capsys.readouterr().err
