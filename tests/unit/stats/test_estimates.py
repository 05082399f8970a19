"""Intervals and tests as functions of arrays. All data here are simulated."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from brainmgf.analysis.gates import compute_wilcoxon_p
from brainmgf.stats import estimates
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Jackknife, Scores
from support.helpers import import_benchmark
from trainables.metrics import BINARY_METRICS, compute_sigmoid
from trainables.targets import BinaryTarget

AUC = BINARY_METRICS["auc"]


def build_scores(labels, participant_ids, logits, folds):
    """`logits` has a row for each repeat."""
    ground_truth, rows, fold_predictions = (
        GroundTruth(BinaryTarget(), labels, participant_ids),
        np.arange(len(labels)),
        [],
    )
    for repeat, repeat_logits in enumerate(np.atleast_2d(logits)):
        for fold in np.unique(folds):
            test = rows[folds == fold], compute_sigmoid(repeat_logits[folds == fold])
            fold_predictions.append(
                FoldPredictions.from_predictions(ground_truth, repeat, rows[folds != fold], test)
            )
    return Scores(ground_truth, fold_predictions)


def simulate_paired_cohort(participant_count, effect, repeats=1, seed=0):
    labels, participant_ids = (
        np.arange(2 * participant_count) % 2,
        np.arange(2 * participant_count) // 2,
    )
    logits = effect * labels + np.random.default_rng(seed).normal(
        size=(repeats, 2 * participant_count)
    )
    return labels, participant_ids, logits, participant_ids % 3


def test_jackknife_omits_a_participant_from_every_fold_and_repeat():
    labels, participant_ids, logits, folds = simulate_paired_cohort(12, 1, repeats=2)

    def compute_mean_auc(mask):
        subsets = [mask & (folds == fold) for fold in range(3)]
        return np.mean(
            [roc_auc_score(labels[subset], row[subset]) for subset in subsets for row in logits]
        )

    actual = build_scores(labels, participant_ids, logits, folds).compute_jackknife(AUC)
    assert actual.value == pytest.approx(compute_mean_auc(participant_ids >= 0))
    assert actual.leave_one_out_values == pytest.approx(
        [compute_mean_auc(participant_ids != participant) for participant in range(12)]
    )


def test_repeats_add_no_evidence():
    labels, participant_ids, logits, folds = simulate_paired_cohort(30, 1)
    once, tenfold = (
        estimates.compare_with_chance(
            build_scores(labels, participant_ids, logits.repeat(n, 0), folds)
        )
        for n in (1, 10)
    )
    assert tenfold == pytest.approx(once)

    # Repeats differ in their folds and a little in their models, and the participants are the same.
    rng = np.random.default_rng(1)
    ground_truth, fold_predictions = GroundTruth(BinaryTarget(), labels, participant_ids), []
    for repeat in range(10):
        repeat_logits, fold_indices = (
            logits + rng.normal(0, 0.1, 60),
            rng.permutation(30)[participant_ids] % 3,
        )
        folds = build_scores(labels, participant_ids, repeat_logits, fold_indices).folds
        fold_predictions += [replace(fold, repeat=repeat) for fold in folds]
    redrawn = estimates.compare_with_chance(Scores(ground_truth, fold_predictions))
    assert redrawn.high - redrawn.low == pytest.approx(once.high - once.low, rel=0.2)


def test_a_difference_of_means_is_a_t_test_with_twice_the_variance():
    values = np.random.default_rng(0).normal(0.3, 1, (2, 40)) * [[1], [0.1]]
    first, second = (Jackknife(v.mean(), (v.sum() - v) / 39, 40) for v in values)
    t_test = stats.ttest_rel(*values)
    actual = estimates.estimate_difference(first, second, BINARY_METRICS["bce"])
    assert actual.p == pytest.approx(2 * stats.t.sf(abs(t_test.statistic) / np.sqrt(2), 39))
    assert actual.high - actual.low == pytest.approx(
        np.ptp(t_test.confidence_interval()) * np.sqrt(2)
    )


@pytest.mark.parametrize("participant_count", [4, 6, 9, 30])
def test_perfect_score_matches_the_exact_binomial_test(participant_count):
    labels, participant_ids, logits, _ = simulate_paired_cohort(participant_count, 20)
    actual = estimates.compare_with_chance(
        build_scores(labels, participant_ids, logits - 10, participant_ids)
    )
    binomial_test = stats.binomtest(participant_count, participant_count)
    assert actual.value == actual.high == 1
    assert actual.low == pytest.approx(binomial_test.proportion_ci().low)
    assert actual.p >= binomial_test.pvalue * (1 - 1e-9)
    assert (actual.p < 0.05) == (binomial_test.pvalue < 0.05)


def test_interval_excludes_chance_iff_p_is_significant():
    outcomes = set()
    for seed in range(60):
        data = simulate_paired_cohort(6 + seed % 20, seed % 7 - 3, seed=seed)
        actual = estimates.compare_with_chance(build_scores(*data))
        assert (actual.p < 0.05) == (not actual.low <= 0.5 <= actual.high)
        outcomes.add(actual.p < 0.05)
    assert outcomes == {True, False}


@pytest.mark.parametrize("prior_fraction", [0, 0.5, 1])
def test_pooled_prior_only_model_scores_chance(prior_fraction):
    labels, rows = np.arange(20) % 2, np.arange(20)
    ground_truth, fold_predictions = GroundTruth(BinaryTarget(), labels, rows), []
    for row in rows:
        outer_train = rows[rows != row]
        probability = compute_sigmoid(
            prior_fraction * np.log(labels[outer_train].mean() / (1 - labels[outer_train].mean()))
        )
        valid = outer_train[:4], np.full(4, probability)
        fold_predictions.append(
            FoldPredictions.from_predictions(
                ground_truth, 0, outer_train, (rows[[row]], np.array([probability])), [valid]
            )
        )
    scores = Scores(ground_truth, fold_predictions)
    assert scores.is_pooled
    for name in ("auc", "accuracy", "balanced_accuracy"):
        assert scores.compute_mean(BINARY_METRICS[name]) == 0.5


@pytest.mark.parametrize("scheme", ["5 repeats", "leave one out"])
def test_false_positive_rate_is_controlled_on_noise(scheme):
    calibration = import_benchmark("calibration")
    setting = calibration.Setting(40, False, scheme)
    runs = [calibration.evaluate_null_cohort(setting, seed) for seed in range(150)]
    score, above, rejected, covered, _ = np.mean(runs, 0)
    assert abs(score - 0.5) < 0.03 and above <= 0.05 and rejected <= 0.07 and covered >= 0.93


def test_westfall_young_matches_a_worked_example():
    null = np.array([[0.5, 0.95, 0.5, 0.5], [0.5, 0.5, 0.5, 0.7], [0.92, 0.5, 0.5, 0.5]])
    assert estimates.adjust_westfall_young(np.array([0.9, 0.6, 0.93]), null) == pytest.approx(
        [0.4] * 3
    )
    assert estimates.adjust_westfall_young(np.array([0.99, 0.6, 0.9]), null) == pytest.approx(
        [0.2, 0.4, 0.4]
    )


def test_holm_matches_a_worked_example():
    np.testing.assert_allclose(
        estimates.adjust_holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005])),
        [0.03, 0.06, np.nan, 0.06, 0.02],
    )


def test_ties_and_undefined_permutations_count_against_the_result():
    assert estimates.compute_permutation_p(0.8, np.array([0.5, 0.8, 0.9, np.nan])) == 4 / 5


@pytest.mark.parametrize(("size", "decimals"), [(2, 9), (7, 1), (8, 1), (13, 9), (14, 1), (30, 9)])
def test_wilcoxon_equals_scipys_with_and_without_ties_and_zeros(size, decimals):
    for alpha in np.random.default_rng(size).uniform(0.35, 0.8, (5, size)).round(decimals):
        assert compute_wilcoxon_p(alpha, 0.5) == pytest.approx(stats.wilcoxon(alpha - 0.5).pvalue)
