"""Values in the tables, each checked against an independent computation. All data are simulated."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import brainmgf
from brainmgf.analysis.added_value import combine_scores
from brainmgf.analysis.comparisons import find_comparison
from brainmgf.analysis.verdicts import compute_permutation_tests
from brainmgf.planning.plan import Plan
from brainmgf.planning.resampling import ResamplingPlan
from brainmgf.stats.columns import Column
from brainmgf.stats.confounds import compute_stratified_score
from brainmgf.stats.estimates import adjust_holm
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores
from support import helpers
from support.cohorts import NUMBER, write_labelled_cohort
from support.helpers import (
    build_design,
    create_small_fit,
    create_study_content,
    edit_table,
    open_results,
    write_cohort,
)
from trainables.targets import BinaryTarget, RegressionTarget
from trainables.training.state import TrainingState

pytestmark = pytest.mark.usefixtures("in_process")
LABELS = np.array(["rest", "drug"])


@pytest.fixture(scope="module")
def weak_effect_tables(tmp_path_factory):
    """Tables of several models, with an effect so weak that no p is at its minimum."""
    directory = tmp_path_factory.mktemp("faint")
    cohort = write_cohort(directory / "c", participant_count=16, effect={"eeg": 0.25, "fmri": 0.25})
    variants = [{"name": f"on_{m}", "model": "ridge", "modalities": [m]} for m in helpers.NODES]
    permuted_names = ["ridge", *(variant["name"] for variant in variants)]
    validation = {"repeats": 2, "permutations": 99, "permute_variants": permuted_names}
    content = create_study_content(
        cohort, ["ridge", *variants, "global_mean"], validation=validation
    )
    with helpers.replace_ray():
        return brainmgf.run(content, directory / "out")


def test_best_permutation_p_is_adjusted_by_the_maximum_statistic(weak_effect_tables):
    null_maxima = np.max(
        [
            test.null_scores
            for test in compute_permutation_tests(open_results(weak_effect_tables), "all").values()
        ],
        0,
    )
    best = weak_effect_tables.permutations.sort_values("observed").iloc[-1]
    assert (
        best["p"]
        < best["p_adjusted"]
        == (1 + (null_maxima >= best["observed"] - 1e-12).sum()) / 100
    )


def test_comparisons_are_adjusted_within_each_question(weak_effect_tables):
    comparisons = weak_effect_tables.comparisons.query("metric == 'auc'")
    assert (comparisons["p_adjusted"] > comparisons["p"]).any()
    for _, family in comparisons.groupby("question"):
        assert list(family["p_adjusted"]) == pytest.approx(adjust_holm(family["p"].to_numpy()))


def test_reversed_comparison_negates_its_interval():
    row = {"variant": "a", "reference": "b", "difference": 2, "low": 1, "high": 4}
    comparison = find_comparison(pd.DataFrame([row]), "b", "a")
    assert [comparison[key] for key in ("difference", "low", "high")] == [-2, -4, -1]


def test_site_score_pools_folds_and_averages_repeats(weak_effect_tables):
    predictions = weak_effect_tables.predictions.query("variant == 'ridge'")
    site_a = predictions[predictions["participant"].astype(int) % 4 == 0]
    aucs = [
        roc_auc_score(r["label"] == "drug", r["probability"]) for _, r in site_a.groupby("repeat")
    ]
    row = weak_effect_tables.breakdown.query("variant == 'ridge' and value == 'A'").iloc[0]
    assert row["recordings"] == 8 and row["auc"] == pytest.approx(np.mean(aucs))


def test_resampling_run_on_all_participants_matches_the_study_score(tmp_path):
    """Resampling runs are scored by separate code; this covers inner folds and pooling."""
    labels = np.arange(12) % 2
    validation = {"folds": "leave_one_out", "inner_folds": 2, "train_shares": [0.999]}
    content = create_study_content(
        write_labelled_cohort(tmp_path, LABELS[labels], 0.3 * labels),
        ["eeg"],
        validation=validation,
    )
    resampled, full = (
        brainmgf.run(content, tmp_path / "out").learning_curve.filter(regex="_").to_numpy()
    )
    assert resampled == pytest.approx(full, nan_ok=True)


def test_permute_within_changes_the_permutation_keys(cohort):
    unrestricted, within_site = (
        ResamplingPlan(
            Plan(
                build_design(
                    create_study_content(cohort, ["ridge", "linear"], validation=validation)
                )
            ),
            (),
        ).permutation_keys
        for validation in ({"permutations": 1}, {"permutations": 1, "permute_within": "site"})
    )
    assert len(unrestricted) == 2 and all(
        unrestricted[row] != within_site[row] for row in unrestricted
    )


def test_batched_ridge_permutations_apply_the_covariate_adjustment(own_cohort, tmp_path):
    edit_table(own_cohort, lambda table: table.assign(motion=table.index % 2 + table.index / 99))
    content = create_study_content(own_cohort, ["ridge"], {"covariates": ["motion"]})
    design = build_design(content | {"validation": {"folds": 3, "permutations": 1}})
    scorer = ResamplingPlan(Plan(design), ()).batched_permutations[0].scorer
    (null_score,) = scorer(design.cohort.stack_graphs())
    labels = design.splitter.permute_task_labels("all", design.ground_truth.values, [0, 1, 0])
    edit_table(own_cohort, lambda table: table.assign(label=LABELS[labels]))
    assert brainmgf.run(content, tmp_path / "out").summary.at[0, "auc_mean"] == pytest.approx(
        null_score
    )


def test_combined_predictions_count_the_training_mean_once(tmp_path):
    age, height = np.random.default_rng(0).uniform(20, 80, (2, 24)).round(1)
    cohort = write_labelled_cohort(tmp_path, age, age / 50)
    edit_table(cohort, lambda table: table.assign(height=height + age))
    content = create_study_content(
        cohort, ["ridge", "covariates", "chance"], NUMBER | {"covariates": ["height"]}
    )
    tables = brainmgf.run(content, tmp_path / "out")
    by_variant = tables.predictions.pivot_table("prediction", "row", "variant")
    expected = (by_variant["ridge"] + by_variant["covariates"] - by_variant["chance"]).to_numpy()
    folds = combine_scores(open_results(tables), "all", "ridge", "covariates").folds
    assert len(folds) == 3
    for fold in folds:
        assert fold.predictions == pytest.approx(expected[fold.rows])


def test_default_threshold_is_the_outer_train_prevalence():
    ground_truth = GroundTruth(BinaryTarget(), np.array([0, 0, 0, 1, 0, 0, 1, 1]), np.arange(8))
    test = np.arange(4, 8), np.array([0.1, 0.2, 0.3, 0.4])
    (group,) = Scores(
        ground_truth, [FoldPredictions.from_predictions(ground_truth, 0, np.arange(4), test)]
    ).by_fold
    assert list(group.calls) == [0, 0, 1, 1]


def test_strata_are_weighted_by_size_and_label_variance():
    """A balanced stratum of 10 is ranked correctly, and one of 4 with one positive incorrectly."""
    labels, sites = np.array([0, 1] * 5 + [1, 0, 0, 0]), np.repeat([0, 1], [10, 4])
    ground_truth, rows = GroundTruth(BinaryTarget(), labels, np.arange(14)), np.arange(14)
    predictions = FoldPredictions.from_predictions(
        ground_truth, 0, rows, (rows, 0.25 + 0.5 * (labels ^ sites))
    )
    large, small = 10 * 1 / 2 * 1 / 2, 4 * 1 / 4 * 3 / 4
    estimate = compute_stratified_score(Scores(ground_truth, [predictions]), Column("site", sites))
    assert estimate.value == pytest.approx(large / (large + small))


def test_target_scaling_uses_only_the_outer_training_set():
    fit, ages = create_small_fit(), np.arange(30.0)
    split = replace(fit.split, labels=ages, target=RegressionTarget())
    assert TrainingState(replace(fit, split=split)).scaling == pytest.approx(
        (11.5, ages[:24].std())
    )
