"""Verdicts on the first cohorts of benchmarks/calibration.py, and the answers that report them."""

import numpy as np
import pandas as pd
import pytest

import brainmgf
from support import helpers

COHORTS = helpers.import_benchmark("confounded_cohorts")
pytestmark = pytest.mark.usefixtures("in_process")


def run_study(directory, cohort, variants=("ridge",), data=None, **validation):
    np.save(directory / "matrices.npy", cohort.build_matrices())
    table = cohort.build_table().drop(columns="task").assign(fmri="matrices.npy")
    table.to_csv(directory / "cohort.csv", index=False)
    study = {
        "data": {"cohort": str(directory / "cohort.csv")} | (data or {}),
        "variants": list(variants),
        "validation": cohort.validation | validation,
        "report": False,
    }
    tables = brainmgf.run(study, directory / "results")
    return tables, " ".join(tables.answers["all"])


@pytest.mark.parametrize("kind", COHORTS.SIMULATORS)
def test_null_cohorts_are_rarely_above_chance(kind):
    """At a rate of 2.5%, two of three has a probability of 0.002."""
    calibration = helpers.import_benchmark("calibration")
    verdicts = [calibration.judge_cohort(kind, seed).verdict for seed in range(3)]
    assert verdicts.count("above_chance") <= 1


@pytest.mark.parametrize(
    "kind", sorted(set(COHORTS.SIMULATORS) - {"too_many_columns", "adjusted_sparse_counts"})
)
def test_a_strong_effect_is_above_chance(kind):
    assert (
        helpers.import_benchmark("calibration").judge_cohort(kind, 0, 3).verdict == "above_chance"
    )


@pytest.mark.parametrize(
    ("kind", "chance", "tolerance"),
    [("leave_one_out", 0.5, 0.055), ("numeric_leave_one_out", 0, 0.09)],
)
def test_pooled_ridge_is_unbiased_on_noise(kind, chance, tolerance):
    """The tolerance is two standard errors. Without rescaling, the means are 0.43 and -0.18."""
    calibration = helpers.import_benchmark("calibration")
    values = [calibration.judge_cohort(kind, seed).estimate.value for seed in range(40)]
    assert np.mean(values) == pytest.approx(chance, abs=tolerance)


def test_the_answer_names_both_confounds_despite_permutations(tmp_path):
    cohort = COHORTS.simulate_cohort("site_and_motion", 0)
    tables, answer = run_study(tmp_path, cohort, permutations=39, permute_variants=["ridge"])
    row = tables.summary.iloc[0]
    assert row["test"] == "permutations" and row["p"] <= 0.05 and row["verdict"] == "confounded"
    assert {"site", "motion"} <= set(row["confound"].split(", ")) == set(tables.confounds["column"])
    assert "site" in answer and "motion" in answer and "given them together no effect" in answer


def test_a_forest_on_adjusted_sparse_counts_shows_no_effect_and_no_gain(tmp_path):
    cohort = COHORTS.simulate_cohort("adjusted_sparse_counts", 0)
    variants = [{"name": "forest", "model": cohort.model, "n_estimators": 5}, "covariates"]
    tables, answer = run_study(tmp_path, cohort, variants, {"covariates": ["age", "motion"]})
    assert tables.summary.at[0, "verdict"] == "confounded"
    assert pd.notna(tables.added.at[0, "confound"]) and "the brain adds" not in answer
    assert "can recover a covariate from adjusted edges" in answer


def test_the_answer_explains_a_paired_test_beside_a_wide_interval(tmp_path):
    cohort = COHORTS.simulate_cohort("paired", 0)
    cohort.edges = 0.02 * cohort.edges + np.linspace(-3, 3, 14)[cohort.participants, None]
    cohort.edges += 0.2 * cohort.y_true[:, None]
    tables, answer = run_study(tmp_path, cohort, ["global_mean"], folds=2)
    assert tables.summary.loc[0, ["verdict", "test"]].tolist() == ["above_chance", "paired"]
    assert (
        "Its interval includes chance" in answer and "correctly in 14 of 14 participants" in answer
    )


@pytest.mark.parametrize("is_uniform", [False, True])
def test_the_answer_reports_a_score_that_differs_between_sites(tmp_path, is_uniform):
    sites = (np.arange(120) >= 80).astype(int)
    columns = {"site": COHORTS.name_sites(sites)}
    cohort = COHORTS.SimulatedCohort(np.random.default_rng(0), np.arange(120) % 2, columns=columns)
    cohort.add_slope(cohort.y_true * ((sites == 0) | is_uniform), 0.6)
    tables, answer = run_study(tmp_path, cohort)
    assert tables.summary.at[0, "verdict"] == "above_chance"
    assert ("differs by site" in answer) == ("`group_by: site`" in answer) != is_uniform


def test_the_answer_suggests_holding_out_sites_in_epilepsy(tmp_path):
    cohort_path = helpers.require_real_data("epilepsy") / "cohort.csv"
    data = {"cohort": str(cohort_path), "outcomes": ["side"], "modalities": ["eeg", "fmri"]}
    data["labels"] = ["control", "epilepsy"]
    variant = {"name": "plus", "base": "brain_mgf_plus", "branches": "linear"}
    study = {"data": data, "variants": [variant], "validation": {"repeats": 3}, "report": False}
    verdict_line = brainmgf.run(study, tmp_path).answers["all"][2]
    assert "above chance" in verdict_line and "`group_by: site`" in verdict_line


def test_autism_in_abide_is_above_chance(tmp_path):
    data = {
        "cohort": str(helpers.require_real_data("abide") / "cohort.csv"),
        "labels": ["control", "autism"],
    }
    tables = brainmgf.run({"data": data, "variants": ["ridge"], "report": False}, tmp_path)
    assert tables.summary.at[0, "verdict"] == "above_chance"
    assert "motion" in set(tables.confounds["column"])
