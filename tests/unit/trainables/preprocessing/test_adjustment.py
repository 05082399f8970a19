"""Covariate adjustment on simulated graphs: the mathematics, and every kind of model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from neuroCombat import neuroCombat
from sklearn.linear_model import LinearRegression, Ridge

from support import helpers
from trainables.inference.attribution import compute_attributions
from trainables.inference.checkpoint import predict_rows
from trainables.linear.kernel_ridge import KernelRidge
from trainables.preprocessing.adjustment import AdjustmentSpec
from trainables.preprocessing.design_matrix import DesignMatrix
from trainables.preprocessing.edges import Edges, extract_upper_triangles
from trainables.preprocessing.preprocessor import Preprocessor
from trainables.targets import create_target
from trainables.training.batch_runner import run_batch
from trainables.types import Covariates, Graphs, Split

CPU, ROWS = torch.device("cpu"), np.arange(42)
OUTER_TRAIN, TEST = ROWS[:-6], ROWS[-6:]
SITE, AGE = ROWS // 2 % 3, np.random.default_rng(0).uniform(8, 40, len(ROWS))
SPLIT = Split(ROWS[:26], ROWS[26:-6], TEST, ROWS % 2, ROWS)
COLUMNS = np.c_[SITE == 1, SITE == 2, AGE]
RAW = helpers.create_small_data(len(ROWS))
EDGES = extract_upper_triangles(RAW["fmri"].pearson).astype(float)


def create_covariates(site=SITE, age=AGE):
    return Covariates(np.c_[site, age], (True, False), ROWS[: len(site)], ("rest", "drug"))


def create_data(covariates=None, missing_rows=()):
    data = {
        m: replace(graphs, covariates=covariates or create_covariates())
        for m, graphs in RAW.items()
    }
    if len(missing_rows):
        is_present, eeg = ~np.isin(ROWS, missing_rows), data["eeg"]
        blank = {
            name: getattr(eeg, name) * is_present[:, None, None] for name in ("pearson", "partial")
        }
        data["eeg"] = replace(eeg, present=is_present, **blank)
    return data


def adjust_edges(covariates=None, **settings):
    graphs = create_data(covariates)["fmri"]
    return extract_upper_triangles(
        Preprocessor.fit(graphs, SPLIT, settings).compute_features("pearson")
    )


def create_fit(model, modalities=("eeg", "fmri"), split=SPLIT, **settings):
    return replace(helpers.create_small_fit(model, modalities, **settings), split=split)


def run_fit(data, fit):
    ((_, result),) = run_batch(data, [fit], CPU)
    assert result.status == "finished", result.error
    return result


@pytest.mark.parametrize("label", [None, "rest"])
def test_regress_equals_scikit_learn_residuals_plus_training_mean(label):
    fit_rows = OUTER_TRAIN[::2] if label else OUTER_TRAIN
    explained = LinearRegression().fit(COLUMNS[fit_rows], EDGES[fit_rows]).predict(COLUMNS)
    expected = EDGES - explained + explained[OUTER_TRAIN].mean(0)
    assert adjust_edges(adjust="regress", adjust_on=label) == pytest.approx(expected, abs=1e-6)


def test_combat_equals_neurocombat_minus_other_covariate_effects():
    values = EDGES * (1 + SITE[:, None]) + 0.1 * SITE[:, None] + AGE[:, None] / 100
    table = pd.DataFrame({"site": SITE, "age": AGE})[:-6]
    reference = neuroCombat(values[OUTER_TRAIN].T, table, "site", continuous_cols=["age"])
    estimates, graphs = reference["estimates"], create_data()["fmri"]
    age_effect = estimates[
        "mod.mean"
    ].T  # neuroCombat restores the age effect, which the adjustment removes
    adjustment = AdjustmentSpec.create_from_settings(graphs, SPLIT, {"adjust": "combat"}).fit(
        Edges(values)
    )
    actual = adjustment.adjust_values(values, graphs)
    assert actual[OUTER_TRAIN] == pytest.approx(
        reference["data"].T - age_effect + age_effect.mean(0), abs=1e-4
    )

    test_age_effect = (
        LinearRegression().fit(AGE[OUTER_TRAIN, None], age_effect).predict(AGE[TEST, None])
    )
    mean, deviation = estimates["stand.mean"][:, 0], np.sqrt(estimates["var.pooled"][:, 0])
    standard = (values[TEST] - mean - test_age_effect) / deviation - estimates["gamma.star"][
        SITE[TEST]
    ]
    expected = (
        standard / np.sqrt(estimates["delta.star"][SITE[TEST]]) * deviation
        + mean
        + age_effect.mean(0)
    )
    assert actual[TEST] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["regress", "combat"])
def test_unseen_site_and_missing_number_are_mean_imputed(method):
    covariates = create_covariates(np.where(ROWS == 41, 9, SITE), np.where(ROWS == 41, np.nan, AGE))
    assert adjust_edges(covariates, adjust=method)[41] == pytest.approx(EDGES[41], abs=1e-6)


def test_missing_numbers_get_training_mean_and_indicator_term():
    is_missing = ROWS % 7 == 0
    columns = np.c_[
        COLUMNS[:, :2],
        np.where(is_missing, AGE[OUTER_TRAIN][~is_missing[OUTER_TRAIN]].mean(), AGE),
        is_missing,
    ]
    explained = LinearRegression().fit(columns[OUTER_TRAIN], EDGES[OUTER_TRAIN]).predict(columns)
    actual = adjust_edges(
        create_covariates(age=np.where(is_missing, np.nan, AGE)), adjust="regress"
    )
    assert actual == pytest.approx(EDGES - explained + EDGES[OUTER_TRAIN].mean(0), abs=1e-6)


@pytest.mark.parametrize(
    ("columns", "categorical"),
    [([ROWS == 0], [True]), ([ROWS < 4, ROWS < 3], [True, True]), ([ROWS == 0], [False])],
)
def test_design_matrix_isolates_no_participant(columns, categorical):
    covariates = Covariates(np.array(columns, float).T, tuple(categorical), ROWS)
    design = np.c_[
        np.ones(len(ROWS)), DesignMatrix.fit(covariates, ROWS, ROWS).encode_covariates(covariates)
    ]
    assert np.diag(design @ np.linalg.pinv(design)).max() < 0.34


@pytest.mark.parametrize("method", ["regress", "combat"])
def test_preprocessor_state_is_independent_of_labels_and_test_rows(method):
    settings = {"adjust": method, "features": "tangent", "density": 0.4}
    graphs = create_data()["fmri"]
    order = np.r_[OUTER_TRAIN, OUTER_TRAIN[:6]]
    other = Graphs(
        graphs.pearson[order],
        graphs.partial[order],
        graphs.shrinkage[order],
        covariates=create_covariates(
            np.r_[SITE[OUTER_TRAIN], [7] * 6], np.r_[AGE[OUTER_TRAIN], [99] * 6]
        ),
    )
    expected = Preprocessor.fit(graphs, SPLIT, settings).get_state("m")
    actual = Preprocessor.fit(other, replace(SPLIT, labels=ROWS // 3 % 2), settings).get_state("m")
    assert len(expected) == 11
    for name, array in expected.items():
        np.testing.assert_array_equal(array, actual[name])


def test_ridge_refits_adjustment_without_held_out_participant():
    participant_ids = ROWS // 2
    y = np.random.default_rng(1).normal(size=len(ROWS)) + EDGES[:, 0] * 5
    x = EDGES - LinearRegression().fit(COLUMNS, EDGES).predict(COLUMNS)
    solution = KernelRidge(x @ x.T, participant_ids, COLUMNS).solve_targets(y[None, :, None])
    for is_held_out in (participant_ids == participant for participant in range(4)):
        residuals = EDGES - LinearRegression().fit(
            COLUMNS[~is_held_out], EDGES[~is_held_out]
        ).predict(COLUMNS)
        expected = (
            residuals[is_held_out]
            @ Ridge(solution.penalty[0]).fit(residuals[~is_held_out], y[~is_held_out]).coef_
        )
        assert solution.held_out_scores[0, is_held_out, 0] == pytest.approx(expected, abs=1e-6)


MODELS = [
    ("linear", {}),
    ("ridge", {"adjust_on": "rest"}),
    ("tangent", {}),
    ("global_mean", {}),
    ("plus", {"branches": "graph", "epochs": 1}),
    ("mgf", {"features": "tangent", "edges": "shuffled"}),
    ("sklearn.svm:SVC", {}),
]


@pytest.mark.parametrize("method", ["regress", "combat"])
@pytest.mark.parametrize(("model", "settings"), MODELS)
def test_checkpoint_reproduces_adjustment_on_new_recordings(model, settings, method):
    data = create_data(missing_rows=[3, 8, 40])
    fit = create_fit(model, adjust=method, **settings)
    result = run_fit(data, fit)
    assert result.test != pytest.approx(run_fit(data, create_fit(model, **settings)).test, abs=1e-6)
    covariates = create_covariates(SITE[TEST], AGE[TEST])
    new = {
        m: Graphs(
            g.pearson[TEST], g.partial[TEST], g.shrinkage[TEST], g.has_modality(TEST), covariates
        )
        for m, g in data.items()
    }
    actual = predict_rows(new, fit, result.weights, np.arange(6))["probability"]
    assert actual == pytest.approx(result.test, abs=2e-4)


@pytest.mark.parametrize("label_count", [0, 3])
@pytest.mark.parametrize("model", ["covariates", "ridge", "mgf"])
def test_adjustment_supports_every_target(model, label_count):
    y_true = ROWS % 3 if label_count else AGE + 9 * (ROWS % 2)
    split = replace(SPLIT, labels=y_true, target=create_target(label_count))
    data, fit = create_data(), create_fit(model, split=split, adjust="regress")
    result = run_fit(data, fit)
    actual, *_ = predict_rows(data, fit, result.weights, TEST).values()
    assert actual == pytest.approx(np.array(result.test), abs=2e-4)
    assert compute_attributions(data, fit, result.weights, CPU)


def test_covariates_model_regresses_on_covariates_only():
    y_true = AGE + 9 * (SITE == 1)
    split = replace(SPLIT, labels=y_true, target=create_target(0))
    result = run_fit(create_data(), create_fit("covariates", split=split))
    assert result.test == pytest.approx(y_true[TEST], abs=0.01)


@pytest.mark.parametrize("model", ["linear", "mgf"])
def test_site_shift_is_removed_from_features_and_adjacency(model):
    data, fit = create_data(), create_fit(model, ("fmri",), adjust="regress")
    shifts = np.random.default_rng(2).normal(0, 0.2, (3, 12, 12)).astype("f4")[SITE]
    shifts = np.triu(shifts, 1) + np.triu(shifts, 1).mT
    shifts -= shifts[OUTER_TRAIN].mean(0)
    graphs = data["fmri"]
    shifted = replace(graphs, pearson=graphs.pearson + shifts, partial=graphs.partial + shifts)
    assert run_fit({"fmri": shifted}, fit).test == pytest.approx(run_fit(data, fit).test, abs=1e-4)


def test_adjusted_fits_vectorise_across_training_sets():
    data, other = create_data(), Split(ROWS[16:], ROWS[6:16], ROWS[:6], ROWS % 2, ROWS)
    fits = [
        create_fit("mgf", split=split, adjust="combat", density=density)
        for split, density in [(SPLIT, 0.3), (other, 0.3), (SPLIT, 0.6)]
    ]
    for fit, result in run_batch(data, fits, CPU, vectorised=True):
        assert result.vectorised_count == 3
        assert result.test == pytest.approx(run_fit(data, fit).test, abs=1e-4)


@pytest.mark.parametrize(("model", "cohort_count"), [("ridge", 8), ("brain_mgf", 4), ("linear", 1)])
def test_adjustment_removes_simulated_confounds_and_preserves_effect(model, cohort_count):
    """The first cohorts of the benchmark. One cohort's AUC has a standard deviation of 0.07."""
    simulation = helpers.import_benchmark("covariates")

    def compute_rates(scenario, adjust):
        estimates = [
            simulation.estimate_auc(scenario, model, adjust, seed) for seed in range(cohort_count)
        ]
        return simulation.compute_rates(estimates)

    for scenario in ("site", "motion"):
        auc, above, below = compute_rates(scenario, "regress")
        assert (auc, above, below) == (pytest.approx(0.5, abs=0.15 / cohort_count**0.5), 0, 0)
    if model != "linear":  # linear takes a second per cohort
        assert compute_rates("site", "none")[0] > 0.65
        retained_fraction = (compute_rates("effect+site", "regress")[0] - 0.5) / (
            compute_rates("effect", "none")[0] - 0.5
        )
        assert retained_fraction > 0.8
