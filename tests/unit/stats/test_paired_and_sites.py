"""The paired test, site differences and the jackknife by family. All data are simulated."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from brainmgf.analysis.verdicts import Finding, assign_verdict
from brainmgf.stats import jackknife
from brainmgf.stats.heterogeneity import compare_groups
from brainmgf.stats.paired import run_paired_test
from trainables.targets import BinaryTarget

AUC = BinaryTarget().primary_metric


def build_scores(logits, participants, fold_indices, families=None):
    """Labels alternate."""
    rows, target = np.arange(len(logits)), BinaryTarget()
    ground_truth = jackknife.GroundTruth(target, rows % 2, participants, families=families)
    masks = (fold_indices == index for index in np.unique(fold_indices))
    folds = [
        jackknife.FoldPredictions.from_predictions(
            ground_truth, 0, rows[~mask], (rows[mask], target.convert_to_predictions(logits[mask]))
        )
        for mask in masks
    ]
    return jackknife.Scores(ground_truth, folds)


def simulate_pairs(differences):
    participants = np.arange(2 * len(differences)) // 2
    offsets = np.linspace(-7, 7, len(differences))
    return np.c_[offsets, offsets + differences].ravel(), participants


def test_a_small_effect_in_every_participant_is_above_chance():
    logits, participants = simulate_pairs(np.linspace(0.1, 0.5, 14))
    scores = build_scores(logits, participants, participants % 2)
    finding = Finding.from_scores(scores)
    assign_verdict(finding, scores, [])
    assert scores.count_correctly_ranked() == (14, 14) and finding.estimate.low < 0.5
    assert finding.verdict == "above_chance"
    assert finding.deciding_test[:2] == ("paired", pytest.approx(stats.binomtest(14, 14).pvalue))


def test_the_paired_score_is_the_signed_rank_statistic():
    differences = np.random.default_rng(0).normal(0.2, 1, 20)
    logits, participants = simulate_pairs(differences)
    result = run_paired_test(build_scores(logits, participants, participants % 2))
    rank_sum = stats.wilcoxon(differences, alternative="greater").statistic
    assert result.estimate.value == pytest.approx((2 * rank_sum - (differences > 0).sum()) / 400)


def test_a_mixed_design_shares_the_level():
    logits, participants = simulate_pairs(np.linspace(0.1, 0.5, 14))
    fold_indices = participants % 2
    participants[20:] = np.arange(10, 18)
    finding = Finding.from_scores(build_scores(logits, participants, fold_indices))
    assert finding.deciding_test[:2] == (
        "paired",
        pytest.approx(stats.binomtest(10, 10).pvalue * 18 / 10),
    )


def test_participants_divided_between_folds_get_no_paired_test():
    logits, participants = simulate_pairs(np.ones(14))
    assert run_paired_test(build_scores(logits, participants, np.arange(28) % 3)) is None


def test_the_jackknife_leaves_out_whole_families():
    rows, logits = np.arange(40), np.random.default_rng(0).normal(size=40)
    families, fold_indices = rows // 4, rows // 20
    result = build_scores(logits, rows, fold_indices, families).compute_jackknife(AUC)
    expected = [
        np.mean([roc_auc_score(rows[mask] % 2, logits[mask]) for mask in masks])
        for family in range(10)
        for masks in [[(fold_indices == index) & (families != family) for index in (0, 1)]]
    ]
    assert result.leave_one_out_values == pytest.approx(expected)


@pytest.mark.parametrize(("effects", "bounds"), [((1, 1), (0, 0.1)), ((2, 0), (0.8, 1))])
def test_rejection_rate_of_equal_scores_between_sites(effects, bounds):
    rows = np.arange(80)
    sites, p_values = (rows >= 50).astype(int), []
    for seed in range(60):
        logits = np.random.default_rng(seed).normal(size=80) + np.take(effects, sites) * (rows % 2)
        result = compare_groups(build_scores(logits, rows, rows // 2 % 4), sites)
        p_values.append(result.p)
    assert result.estimates["1"].value == pytest.approx(roc_auc_score(rows[50:] % 2, logits[50:]))
    assert bounds[0] <= np.mean(np.array(p_values) < 0.05) <= bounds[1]
