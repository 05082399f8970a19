"""End-to-end regression, multiclass and missing-modality studies. All data are simulated."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import brainmgf
from brainmgf.data.table.cells import find_missing_codes
from support.cohorts import NUMBER, STATES, write_labelled_cohort
from support.helpers import NODES, build_design, create_study_content, edit_table, get_input_error

pytestmark = pytest.mark.usefixtures("in_process")
CONVERGING_SETTINGS = {"epochs": 25, "lr": 0.01, "patience": None}


@pytest.fixture
def age_cohort(tmp_path):
    age = np.random.default_rng(1).uniform(20, 80, 60).round(1)
    return write_labelled_cohort(tmp_path, age, age / 50)


def test_regression_predicts_in_the_target_units(age_cohort, tmp_path):
    content = create_study_content(
        age_cohort, ["brain_mgf", "ridge", "chance"], NUMBER, settings=CONVERGING_SETTINGS
    )
    content["validation"] |= {"permutations": 19, "permute_variants": ["ridge"]}
    tables = brainmgf.run(content, tmp_path / "out")
    summary = tables.summary.set_index("variant")
    assert list(summary["verdict"]) == ["above_chance", "above_chance", "no_evidence"]
    assert (summary["mae_mean"][:2] < 0.6 * summary.at["chance", "mae_mean"]).all()
    assert summary.at["chance", "r_mean"] == 0 and summary.at["ridge", "p"] == 0.05
    assert abs(tables.permutations.at[0, "null_mean"]) < 0.15
    table = pd.read_csv(age_cohort)
    for (name, fold), predictions in tables.predictions.groupby(["variant", "fold"]):
        y_true, predicted = table["label"][predictions["row"]], predictions["prediction"]
        row = tables.folds.set_index(["variant", "fold"]).loc[name, fold]
        assert row["r2"] == pytest.approx(metrics.r2_score(y_true, predicted))
        assert abs(y_true.mean() - table["label"].mean()) < 1  # unbalanced folds stray by about 3
        if name == "chance":
            assert predicted.to_numpy() == pytest.approx(
                table["label"].drop(predictions["row"]).mean()
            )
    assert (
        tables.answers["all"][1].startswith("ridge scored highest")
        and ": r 0.9" in tables.answers["all"][1]
    )
    assert brainmgf.run(tmp_path / "out/study.yaml", tmp_path / "out").trained == 0


def test_empty_targets_are_excluded_and_missing_codes_and_text_are_rejected(age_cohort):
    def set_first_target(cell):
        edit_table(age_cohort, lambda table: table.assign(label=[cell, *table["label"][1:]]))
        return create_study_content(age_cohort, ["chance"], NUMBER)

    for cell in ("", "n/a"):
        assert brainmgf.check(set_first_target(cell)).left_out[
            ["row", "reason"]
        ].values.tolist() == [[0, "its target is empty"]]
    assert brainmgf.check(set_first_target("41,5")).recordings.at[0, "label"] == "41.5"
    assert "line 2: the target -9999 lies far" in get_input_error(set_first_target("-9999"))
    assert "line 2: the target is not a number" in get_input_error(set_first_target("forty"))
    assert "`data: {target: number}`" in get_input_error(
        set_first_target("40") | {"data": {"cohort": str(age_cohort)}}
    )


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([20, 50, 90, 99], []),
        ([1, 4, 7, 99], [99]),
        ([6, 30, 60, -1, 999], [-1, 999]),
        ([0, 1, 2, 5, -1], []),
        ([-20, -9, 3, 14], []),
        ([0, 40, 130, -99], [-99]),
    ],
)
def test_missing_codes_are_distinguished_from_measurements(values, codes):
    assert find_missing_codes(np.array(values, float)) == codes


def test_init_detects_regression_and_multiclass_targets(age_cohort, tmp_path):
    edit_table(age_cohort, lambda table: table.assign(decade=table["label"].str[0]))
    file = brainmgf.init(tmp_path / "number.yaml", age_cohort)
    assert "\n  target: number" in file.read_text() and "# outcomes: [decade]" in file.read_text()
    assert brainmgf.check(file).fits
    edit_table(age_cohort, lambda table: table.assign(label=STATES * 20))
    file = brainmgf.init(tmp_path / "labels.yaml", age_cohort)
    assert "\n  labels: [rest, deep, light]" in file.read_text() and brainmgf.check(file).fits


def test_multiclass_within_participant_study_matches_scikit_learn(tmp_path):
    rows = np.arange(60)
    cohort = write_labelled_cohort(tmp_path, STATES * 20, rows % 3 * 0.6, participants=rows // 3)
    search = {"space": {"lr": [0.01, 1e-6]}, "metric": "auc"}
    content = create_study_content(
        cohort,
        ["brain_mgf", "linear", "chance"],
        {"labels": STATES},
        settings=CONVERGING_SETTINGS,
        search=search,
    )
    tables = brainmgf.run(content, tmp_path / "out")
    summary = tables.summary.set_index("variant")
    assert list(summary["verdict"]) == ["above_chance", "above_chance", "no_evidence"]
    assert summary.loc["chance", ["auc_mean", "balanced_accuracy_mean"]].tolist() == pytest.approx(
        [0.5, 1 / 3]
    )
    predictions = tables.predictions.query("variant == 'brain_mgf' and fold == 0")
    y_true, probabilities = (
        predictions["label"].map(STATES.index),
        predictions[[f"probability_{name}" for name in STATES]],
    )
    row = tables.folds.iloc[0]
    assert row["auc"] == pytest.approx(
        metrics.roc_auc_score(y_true, probabilities, multi_class="ovr")
    )
    assert row["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(predictions["label"], predictions["called"])
    )
    assert row["lr"] == 0.01
    assert "where: {label: [rest, deep]}" in get_input_error(
        create_study_content(cohort, data={"labels": ["rest", "deep"]})
    )


def test_missing_keep_scores_participants_with_missing_modalities(tmp_path):
    labels = np.arange(60) % 2
    is_missing = lambda row, modality: row // 10 == list(NODES).index(modality)  # noqa: E731
    cohort = write_labelled_cohort(
        tmp_path, np.array(["rest", "drug"])[labels], labels, lacks=is_missing
    )
    variants = ["brain_mgf", "eeg", "fmri", "ridge", "chance"]
    assert "`missing: drop` excludes 20 participants" in str(
        brainmgf.check(create_study_content(cohort, variants))
    )
    content = create_study_content(cohort, variants, {"missing": "keep"})
    content["validation"] |= {"permutations": 1, "permute_variants": ["eeg"]}
    tables = brainmgf.run(content, tmp_path / "out")
    assert list(tables.summary["people"]) == [60, 50, 50, 60, 60] and tables.left_out.empty
    assert tables.summary.set_index("variant").at["ridge", "verdict"] == "above_chance"
    gated = tables.predictions.query("variant == 'brain_mgf'").set_index("row").sort_index()
    assert (gated["alpha_eeg"][:10] == 0).all() and (gated["alpha_eeg"][10:20] == 1).all()
    weights = tables.gates.query("variant == 'brain_mgf' and modality == 'eeg'")["mean"]
    assert list(weights) == pytest.approx(list(gated[20:].groupby("fold")["alpha_eeg"].mean()))
    eeg_predictions = tables.predictions.query("variant == 'eeg'").set_index("row")
    assert sorted(eeg_predictions.index) == list(range(10, 60))
    assert (eeg_predictions["fold"] == gated["fold"][eeg_predictions.index]).all()
    test = tables.comparisons.query(
        "variant == 'eeg' and reference == 'brain_mgf' and metric == 'auc'"
    ).iloc[0]

    def compute_mean_auc(predictions):
        return np.mean(
            [
                metrics.roc_auc_score(f["label"] == "drug", f["probability"])
                for _, f in predictions.groupby("fold")
            ]
        )

    assert test["people"] == 50
    assert test["difference"] == pytest.approx(
        compute_mean_auc(eeg_predictions) - compute_mean_auc(gated.loc[eeg_predictions.index])
    )
    assert "in the 50 participants whom both scored" in " ".join(tables.answers["all"])
    prepared = brainmgf.prepare(content, tmp_path / "prepared")
    assert brainmgf.run(prepared, tmp_path / "out").trained == 0


def test_modality_availability_is_tested_as_a_confound(tmp_path):
    labels = np.arange(80) % 2
    is_missing = lambda row, modality: modality == "eeg" and (row % 2) ^ (row % 20 < 2)  # noqa: E731
    cohort = write_labelled_cohort(
        tmp_path, np.array(["rest", "drug"])[labels], 0 * labels, lacks=is_missing
    )
    content = create_study_content(
        cohort, ["late_fusion"], {"missing": "keep"}, settings=CONVERGING_SETTINGS
    )
    tables = brainmgf.run(content, tmp_path / "out")
    assert tables.summary.loc[0, ["verdict", "confound"]].tolist() == ["confounded", "having eeg"]


def test_permutations_preserve_label_counts_per_available_modality(tmp_path):
    labels = np.array([1] * 4 + [0] * 16 + [1] * 16 + [0] * 4)
    is_missing = lambda row, modality: modality == "eeg" and row >= 20  # noqa: E731
    cohort = write_labelled_cohort(
        tmp_path, np.array(["rest", "drug"])[labels], 0 * labels, lacks=is_missing
    )
    splitter = build_design(create_study_content(cohort, ["ridge"], {"missing": "keep"})).splitter
    draws = np.array([splitter.permute_task_labels("all", labels, [seed]) for seed in range(60)])
    assert {*draws[:, :20].sum(1)} == {4} and np.ptp(draws, axis=0).all()
