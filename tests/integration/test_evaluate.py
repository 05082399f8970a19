"""Evaluation on a labelled external cohort."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import brainmgf
from brainmgf.stats.estimates import compare_with_chance
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores
from support import helpers, trees
from support.cohorts import create_cohort_frame, run_frame_study
from trainables.targets import BinaryTarget

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    """A third of its participants have the positive label."""
    with helpers.replace_ray():
        table = create_cohort_frame(30, 0, ("rest", "drug", "rest"))
        return run_frame_study(table, tmp_path_factory.mktemp("study")).folder


def create_external_cohort(participant_count=40):
    return create_cohort_frame(participant_count, 1, prefix="new", step=0.4).assign(
        site=[*"AAB<"] * (participant_count // 4)
    )


def test_metrics_match_scikit_learn_at_the_study_threshold(results_directory, tmp_path):
    external = create_external_cohort().replace({"site": {"<": "<script>"}})
    external.loc[[0, 1], "label"] = "Drug", "rest"  # wrong, so that no metric is perfect
    external.loc[2, "fmri"] = None
    evaluation = brainmgf.evaluate(results_directory, external, "ridge", out=tmp_path)
    table = pd.read_csv(tmp_path / "predictions.csv")
    np.testing.assert_allclose(
        table["probability"], brainmgf.predict(results_directory, external, "ridge")["probability"]
    )
    assert table["left_out"].dropna().to_dict() == {2: "has no fmri"}
    table = table.drop(2)
    y_true, probabilities = table["label"] == "drug", table["probability"]
    y_pred = probabilities > 1 / 3
    assert (table["called"] == "drug").equals(y_pred) and not y_pred.equals(probabilities > 0.5)
    expected = {
        "auc": metrics.roc_auc_score(y_true, probabilities),
        "average_precision": metrics.average_precision_score(y_true, probabilities),
        "bce": metrics.log_loss(y_true, probabilities),
        "accuracy": metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred),
        "precision": metrics.precision_score(y_true, y_pred),
        "sensitivity": metrics.recall_score(y_true, y_pred),
        "specificity": metrics.recall_score(~y_true, ~y_pred),
        "f1": metrics.f1_score(y_true, y_pred),
    }
    summary = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    for name, value in expected.items():
        assert summary[f"{name}_mean"] == pytest.approx(value)
        assert summary[f"{name}_low"] < value <= summary[f"{name}_high"]
    assert (summary["verdict"], summary["people"]) == ("above_chance", 39)
    is_site_a = external["site"].drop(2) == "A"
    assert evaluation.breakdown.set_index("value").at["A", "auc"] == pytest.approx(
        metrics.roc_auc_score(y_true[is_site_a], probabilities[is_site_a])
    )
    bins = evaluation.calibration
    assert bins["observed"] @ bins["recordings"] == pytest.approx(y_true.sum())
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "above chance" in str(evaluation)


def test_regression_and_multiclass_metrics_match_references(tmp_path):
    run_frame_study(
        create_cohort_frame(24, 0, (10, 20, 30)), tmp_path / "number", labels=None, target="number"
    )
    external = create_cohort_frame(21, 1, (10, 20, 30), "new")
    evaluation = brainmgf.evaluate(tmp_path / "number", external, "ridge", out=tmp_path / "a")
    summary, predictions = evaluation.summary.iloc[0], evaluation.predictions["prediction"]
    assert summary["r_mean"] == pytest.approx(
        stats.pearsonr(external["label"], predictions).statistic
    )
    # The jackknife of a mean is Student's interval, here with no doubling.
    errors = stats.ttest_1samp((external["label"] - predictions).abs(), 0).confidence_interval()
    assert (summary["mae_low"], summary["mae_high"]) == pytest.approx(errors)

    run_frame_study(create_cohort_frame(24, 0, "cab"), tmp_path / "three", labels=[*"abc"])
    external = create_cohort_frame(21, 1, "cab", "new")
    evaluation = brainmgf.evaluate(tmp_path / "three", external, "ridge", out=tmp_path / "b")
    predictions = evaluation.predictions.filter(like="probability")
    expected = metrics.roc_auc_score(external["label"], predictions, multi_class="ovr")
    assert evaluation.summary["auc_mean"].item() == pytest.approx(expected)
    with pytest.raises(brainmgf.InputError, match="no recording with the label c"):
        brainmgf.evaluate(tmp_path / "three", external.query("label != 'c'"), "ridge")


def test_score_explained_by_site_is_confounded(results_directory):
    external = create_cohort_frame(80, 1, prefix="new")
    external["site"] = external["label"].map({"rest": "A", "drug": "B"})
    external.loc[:11, "label"] = external["label"][:12].map({"rest": "drug", "drug": "rest"})
    summary = brainmgf.evaluate(results_directory, external, "ridge").summary.iloc[0]
    assert summary["auc_low"] > 0.5 and list(summary[["verdict", "confound"]]) == [
        "confounded",
        "site",
    ]


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (
            lambda t: t.replace({"participant": {"new3": "P3"}}),
            "1 of its 8 participants were in the study: P3",
        ),
        (
            lambda t: t.assign(eeg=[create_cohort_frame(1, 0)["eeg"][0].round(3), *t["eeg"][1:]]),
            "1 of its eeg recordings were in the study under another id: new0 as p0",
        ),
        (lambda t: t.assign(fmri=[series[:, :10] for series in t["fmri"]]), "12"),
        (lambda t: t.drop(columns="label"), "no labels in a column label"),
        (lambda t: t.replace({"label": {"drug": "dose"}}), "the label dose is none of rest, drug"),
    ],
)
def test_overlapping_or_invalid_cohort_is_rejected(
    results_directory, tmp_path, change, expected_message
):
    with pytest.raises(brainmgf.InputError, match=expected_message):
        brainmgf.evaluate(
            results_directory, change(create_external_cohort(8)), "ridge", out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_intervals_of_fixed_models_cover_95_percent_without_doubling():
    rng, labels, rows = np.random.default_rng(0), np.arange(60) % 2, np.arange(60)
    ground_truth = GroundTruth(BinaryTarget(), labels, rows)
    for shift in (0, 1):
        auc, miss_count = stats.norm.cdf(shift / 2**0.5), 0
        for _ in range(1000):
            probabilities = stats.norm.cdf(rng.normal(shift * labels))
            fold = FoldPredictions(0, rows, probabilities, np.array(0.5), np.array(0))
            estimate = compare_with_chance(Scores(ground_truth, [fold], external=True))
            miss_count += not estimate.low <= auc <= estimate.high
        assert 25 <= miss_count <= 70


def test_bids_cohort_excludes_unknown_label_and_scores_missing_modality(tmp_path):
    root = trees.write_bids_tree(tmp_path / "bids", "xcp_d", participant_count=26)
    data = {"labels": ["control", "patient"], "label_from": "group", "missing": "keep"}
    data["modalities"] = {"eeg": {}, "fmri": {"entities": {"seg": "Glasser"}}}
    data["where"] = {"participant": [f"sub-{participant:02}" for participant in range(12)]}
    results_directory = brainmgf.run(
        helpers.create_study_content(root, ["ridge"], data), tmp_path / "out"
    ).folder
    with pytest.raises(brainmgf.InputError, match="12 of its 25 participants were in the study"):
        brainmgf.evaluate(results_directory, root, "ridge")
    for participant in data["where"]["participant"]:
        for path in list(root.rglob(participant)):
            shutil.rmtree(path)
    table = brainmgf.evaluate(results_directory, root, "ridge").predictions.set_index("participant")
    assert table["left_out"].dropna().to_dict() == {
        "sub-24": "the label relative is none of control, patient"
    }
    assert "has no eeg" in table.at["sub-25", "notes"] and table["probability"].count() == 13
