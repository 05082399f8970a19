"""The joint confound test as a function of arrays. All data are simulated."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

from brainmgf.stats import jackknife
from brainmgf.stats.columns import Column
from brainmgf.stats.confounds import run_joint_test
from brainmgf.stats.expansion import Candidate
from brainmgf.stats.selection import TermSelector, _orthonormalise, _test_association
from trainables.targets import create_target


def build_scores(y_true, logits, label_count=2, participants=None, families=None):
    target, rows = create_target(label_count), np.arange(len(y_true))
    participants = rows if participants is None else participants
    ground_truth = jackknife.GroundTruth(target, y_true, participants, families=families)
    return jackknife.Scores(
        ground_truth,
        [
            jackknife.FoldPredictions.from_predictions(
                ground_truth, 0, rows, (rows, target.convert_to_predictions(logits))
            )
        ],
    )


def simulate_two_confounds(row_count, effect):
    rng, y_true = np.random.default_rng(0), np.arange(row_count) % 2
    sites = (rng.random(row_count) < 0.25 + 0.5 * y_true).astype(int)
    motion = rng.normal(size=row_count) + y_true
    logits = 2 * sites + motion + effect * y_true + 0.5 * rng.normal(size=row_count)
    return y_true, logits, sites, motion


@pytest.mark.parametrize("effect", [0, 0.6])
def test_two_confounds_are_tested_together(effect):
    y_true, logits, sites, motion = simulate_two_confounds(400, effect)
    scores = build_scores(y_true, logits)
    columns = [Column.from_categories("site", sites), Column.from_numbers("motion", motion)]
    assert not any(run_joint_test(scores, [column]).is_confounded for column in columns)
    result = run_joint_test(scores, columns)
    assert set(result.names) == {"site", "motion"}
    assert result.is_confounded == (effect == 0)


def test_a_numeric_target_gives_the_partial_correlation():
    rng, sites = np.random.default_rng(0), np.arange(300) % 3
    y_true = sites + rng.normal(size=300)
    predictions = sites + 0.2 * y_true + rng.normal(size=300)
    variables, design = np.c_[y_true, predictions], np.eye(3)[sites]
    residuals = variables - LinearRegression().fit(design, variables).predict(design)
    scores, columns = build_scores(y_true, predictions, 0), [Column.from_categories("site", sites)]

    result = run_joint_test(replace(scores, external=True), columns)

    assert result.partial_r == pytest.approx(stats.pearsonr(*residuals.T).statistic)
    statistic = stats.ttest_1samp(residuals.prod(1), 0).statistic
    assert stats.t.isf(result.p / 2, 299) == pytest.approx(statistic, rel=0.03)
    doubled_p = run_joint_test(scores, columns).p
    assert stats.t.isf(doubled_p / 2, 299) == pytest.approx(statistic / np.sqrt(2), rel=0.03)


@pytest.mark.parametrize("unit", ["participants", "families"])
def test_copies_within_a_unit_add_no_evidence(unit):
    y_true, logits, sites, _ = simulate_two_confounds(80, 0)
    once = run_joint_test(build_scores(y_true, logits), [Column.from_categories("site", sites)])
    rows = np.arange(80).repeat(5)
    scores = build_scores(y_true[rows], logits[rows], **{unit: rows})
    copied = run_joint_test(scores, [Column.from_categories("site", sites[rows])])
    assert copied.p == pytest.approx(once.p, rel=0.1)


def test_an_irrelevant_column_needs_no_test():
    y_true, logits, _, _ = simulate_two_confounds(80, 2)
    column = Column.from_categories("hand", np.arange(80) // 2 % 2)
    assert run_joint_test(build_scores(y_true, logits), [column]) is None


@pytest.mark.parametrize("category_count", [40, 400])
def test_more_terms_than_the_cohort_supports_fail_closed(category_count):
    categories = np.r_[np.arange(category_count), np.arange(category_count * 3 // 4)]
    y_true = categories % 2
    y_true[0] = 1
    logits = 3.0 * y_true + np.random.default_rng(0).normal(size=len(y_true))
    scores = build_scores(y_true, logits)
    result = run_joint_test(scores, [Column.from_categories("household", categories)])
    assert result.names == ["household"]
    assert result.is_confounded and np.isnan(result.p)


def test_many_weak_confounds_are_selected_although_none_is_significant_alone():
    rng, y_true = np.random.default_rng(0), np.arange(36) % 2
    noise = rng.normal(size=(30, 18, 2))
    values = (noise - noise.mean(1, keepdims=True)).reshape(30, 36) + 0.6 * y_true
    columns = [Column.from_numbers(f"item_{index}", row) for index, row in enumerate(values)]
    logits = values.mean(0) + 0.1 * rng.normal(size=36)
    assert run_joint_test(build_scores(y_true, logits), columns).is_confounded


def test_the_association_test_is_an_analysis_of_variance():
    rng, sites = np.random.default_rng(0), np.arange(60) % 4
    values, intercept = rng.normal(size=60) + 0.3 * sites, np.full((60, 1), 60**-0.5)
    responses = _orthonormalise(values[:, None], intercept)
    p = _test_association(Candidate(("site",), np.eye(4)[sites]), responses, intercept, 60)
    assert p == pytest.approx(stats.f_oneway(*(values[sites == s] for s in range(4))).pvalue)


def test_missing_values_and_a_u_shape_predict_the_label():
    rng, y_true = np.random.default_rng(0), np.arange(200) % 2
    ages = 40 + rng.normal(0, 4 + 12 * y_true)
    iqs = np.where(rng.random(200) < 0.5 * y_true, np.nan, rng.normal(100, 15, 200))
    numbers = {"age": ages, "iq": iqs, "height": np.arange(200) // 2}
    columns = [Column.from_numbers(name, values) for name, values in numbers.items()]
    selector = TermSelector(columns, build_scores(y_true, y_true).ground_truth, np.arange(200))
    assert set(selector.find_predictors()) == {"age", "iq"}


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        (np.arange(20) + 100 * (np.arange(20) % 2), True),
        (np.where(np.arange(20) % 2, np.arange(20), np.nan), True),
        (np.arange(20), False),
    ],
)
def test_a_number_determines_the_label_only_through_separate_ranges(numbers, expected):
    assert Column.from_numbers("age", numbers).determines_target(np.arange(20) % 2) == expected


def test_a_stored_column_has_no_single_participants_value():
    column = Column.from_numbers("age", [10, 20, 30, 40, 50, 60, 140, np.nan])
    expected = (np.repeat([20, 72.5], [3, 4]) - 50) / 40
    assert list(column.strata) == [0, 1, 2, 3, 4, 5, 6, -1]
    assert column.centres == pytest.approx(expected, abs=1e-3)
