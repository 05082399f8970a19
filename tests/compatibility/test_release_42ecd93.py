"""What release 42ecd93 stored opens, scores and predicts the same. Never regenerate the archive.

It holds simulated data and that release's outputs; its `make.py` is the script that wrote them:

    data/            cohort.csv and new.csv: EDF recordings, series, matrices, a site and an age
    STUDY.yaml       three studies, one for each kind of target, with the user models of models.py
    results/STUDY/   their results directories
    expected/        each variant's predictions for data/new.csv
    prepared/        binary.yaml after `prepare`
    exported/        two exported models, by variant
"""

import shutil
import sys

import pandas as pd
import pytest

import brainmgf
from support.helpers import ROOT, list_finished_fits

STUDY_NAMES = ["binary", "number", "multiclass"]


@pytest.fixture
def release_directory(tmp_path):
    archive = ROOT / "tests/fixtures/release-42ecd93.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path


def read_expected_predictions(release_directory, study_name):
    """Return each variant's table, without the columns that only other variants have."""
    table = pd.read_csv(release_directory / f"expected/{study_name}.csv")
    return {
        variant: rows.drop(columns="variant").dropna(axis=1, how="all").reset_index(drop=True)
        for variant, rows in table.groupby("variant")
    }


def assert_same_predictions(actual, expected, variant):
    columns = expected.filter(regex="^(participant$|probability|prediction|alpha_)").columns
    pd.testing.assert_frame_equal(
        actual[columns], expected[columns], check_dtype=False, atol=1e-4, rtol=0, obj=variant
    )


@pytest.mark.parametrize("study_name", STUDY_NAMES)
def test_summarise_reproduces_the_stored_scores(release_directory, study_name):
    """Intervals, p-values and verdicts are not compared: a later release may correct its tests."""
    results_directory = release_directory / "results" / study_name
    expected_tables = {
        name: pd.read_csv(results_directory / f"{name}.csv")
        for name in ("summary", "folds", "predictions", "splits", "fits")
    }
    expected_tables["summary"] = expected_tables["summary"].filter(
        regex="^(task|variant|folds|people)$|_(mean|sd)$"
    )
    for name in expected_tables:
        (results_directory / f"{name}.csv").unlink()

    assert not brainmgf.summarise(results_directory).failures

    for name, expected in expected_tables.items():
        actual = pd.read_csv(results_directory / f"{name}.csv")
        pd.testing.assert_frame_equal(actual[expected.columns], expected, obj=name)


@pytest.mark.parametrize("study_name", STUDY_NAMES)
def test_every_variant_predicts_the_same(release_directory, study_name):
    for variant, expected in read_expected_predictions(release_directory, study_name).items():
        actual = brainmgf.predict(
            release_directory / "results" / study_name,
            release_directory / "data/new.csv",
            variant,
            trust_code=True,
        )
        assert_same_predictions(actual, expected, variant)


@pytest.mark.parametrize(
    ("study_name", "variant"), [("binary", "brain_mgf_plus"), ("number", "dense")]
)
def test_an_exported_model_predicts_the_same(release_directory, monkeypatch, study_name, variant):
    """This release is already imported, so it reads the model in place of the bundled source."""
    import mlflow.pyfunc

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(release_directory / "data")
    model = mlflow.pyfunc.load_model(str(release_directory / "exported" / variant))
    expected = read_expected_predictions(release_directory, study_name)[variant]
    assert_same_predictions(model.predict(pd.read_csv("new.csv")), expected, variant)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("study_name", "study_file"),
    [("binary", "prepared/study.yaml"), ("multiclass", "multiclass.yaml")],
)
def test_a_sweep_reuses_unchanged_fits_and_keeps_all_runs(
    release_directory, study_name, study_file
):
    results_directory = release_directory / "results" / study_name
    stored_runs = list_finished_fits(results_directory)
    stored_fits = pd.read_csv(results_directory / "fits.csv")

    tables = brainmgf.run(release_directory / study_file, results_directory)

    assert not tables.failures
    assert set(tables.summary["variant"]) == set(stored_fits["variant"])
    assert stored_runs <= list_finished_fits(results_directory)
    if not study_file.startswith("prepared"):  # files are read again, and their graphs get new ids
        return
    # Other models' fits may get new ids, if a later release changes their arithmetic.
    reused_runs = stored_fits.query("variant in ['linear', 'chance']")["run_id"]
    assert set(reused_runs) <= set(tables.fits["run_id"])
