"""Verdicts and the answer, end to end. Cohorts are simulated unless a test requires real data."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import brainmgf
from support.helpers import (
    create_study_content,
    get_input_error,
    require_real_data,
    simulate_series,
    write_cohort,
)

pytestmark = pytest.mark.usefixtures("in_process")


def write_single_label_cohort(directory, labels, coupling, **columns):
    random, names = np.random.default_rng(0), [f"{i:03}" for i in range(len(labels))]
    for name, strength in zip(names, np.broadcast_to(coupling, len(labels)), strict=True):
        np.save(directory / f"{name}.npy", simulate_series(random, 8, strength))
    table = {"participant": names, "label": np.array(["rest", "drug"])[labels]}
    files = {"fmri": [f"{name}.npy" for name in names]}
    pd.DataFrame(table | files | columns).to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


def run_study(directory, cohort, variants=("linear", "chance"), **sections):
    tables = brainmgf.run(create_study_content(cohort, variants, **sections), directory / "out")
    assert len(tables.answers["all"]) <= 8 and "too small to tell" not in str(tables)
    return tables, tables.summary.set_index("variant"), tables.answers["all"]


def test_strong_effect_is_above_chance_and_answer_matches_tables(tmp_path):
    cohort = write_cohort(tmp_path / "c", participant_count=30, effect={"eeg": 0.6, "fmri": 0.4})
    variants = ["brain_mgf", "eeg", "fmri", "no_gate", "linear", "global_mean", "chance"]
    tables, summary, answer = run_study(tmp_path, cohort, variants)
    best = summary.loc["linear"]
    assert best["verdict"] == "above_chance" and summary.at["chance", "verdict"] == "no_evidence"
    printed_values = [f"{100 * best[f'auc_{suffix}']:.2f}" for suffix in ("mean", "low", "high")]
    assert answer[0] == "Predicted: drug against rest, in 30 participants (60 recordings)."
    assert answer[1].startswith(
        "linear scored highest: ROC-AUC {}% (95% interval {} to {}).".format(*printed_values)
    )
    assert answer[2] == "It is above chance (adjusted p < 0.001)."
    predictions = tables.predictions.query("variant == 'linear'").pivot_table(
        "probability", "participant", "label"
    )
    assert (
        f"correctly in {(predictions['drug'] > predictions['rest']).sum()} of 30 participants"
        in answer[3]
    )
    single = summary["auc_mean"][["eeg", "fmri"]].idxmax()
    for line, reference in zip(answer[4:], ["linear", single, "no_gate"], strict=True):
        difference = 100 * (summary.at["brain_mgf", "auc_mean"] - summary.at[reference, "auc_mean"])
        assert (
            f"brain_mgf against {reference}," in line
            and f": {difference:+z.2f} points (95% interval" in line
        )
    assert "linear is better." in answer[4] and answer[6].endswith("no difference was detected.")

    comparisons = tables.comparisons.query("metric == 'auc'").set_index(["variant", "reference"])
    assert comparisons.at[("linear", "chance"), "low"] == pytest.approx(best["auc_low"] - 0.5)
    assert comparisons.at[("linear", "chance"), "p_adjusted"] == pytest.approx(best["p_adjusted"])
    assert best["p_adjusted"] == pytest.approx(3 * best["p"])  # 3 models; the rest are ablations
    assert len({*map(frozenset, comparisons.index)}) == len(comparisons)
    alpha = tables.predictions.query("variant == 'brain_mgf' and fold == 0")["alpha_eeg"]
    assert tables.gates.iloc[0][["mean", "sd", "p"]].tolist() == pytest.approx(
        [alpha.mean(), alpha.std(), stats.wilcoxon(alpha - 0.5).pvalue]
    )

    ablated = {"base": "brain_mgf", "ablate": {"depth": [1, 2]}}
    extended, extended_summary, _ = run_study(tmp_path, cohort, [*variants, ablated])
    extended_comparisons = extended.comparisons.query("metric == 'auc'").set_index(
        ["variant", "reference"]
    )
    for pair in [("no_gate", "brain_mgf"), ("brain_mgf", "linear"), ("brain_mgf", "chance")]:
        assert extended_comparisons.at[pair, "p_adjusted"] == comparisons.at[pair, "p_adjusted"]
    assert extended_summary.at["linear", "p_adjusted"] == best["p_adjusted"]


def test_leave_one_out_pools_folds_and_noise_scores_at_chance(tmp_path):
    cohort = write_single_label_cohort(tmp_path, np.arange(20) % 2, 0)
    variants = ["linear", "fmri", "chance"]
    _, summary, answer = run_study(
        tmp_path, cohort, variants, validation={"folds": "leave_one_out"}
    )
    assert (
        summary.loc["chance", ["auc_mean", "accuracy_mean", "balanced_accuracy_mean"]] == 0.5
    ).all()
    assert {*summary["verdict"]} == {"no_evidence"} and summary["auc_mean"].between(
        0.15, 0.85
    ).all()
    precision, recall, f1 = summary.loc["linear", ["precision_mean", "sensitivity_mean", "f1_mean"]]
    assert f1 == pytest.approx(stats.hmean([precision, recall]))
    assert "pooled" in answer[0] and answer[2].startswith("No difference from chance was detected")


def test_leave_one_out_detects_psilocybin_in_nine_participants(tmp_path):
    cohort = require_real_data("psilocybin") / "cohort.csv"
    sections = {
        "data": {"labels": ["placebo", "psilocybin"]},
        "validation": {"folds": "leave_one_out"},
    }
    tables, summary, answer = run_study(tmp_path, cohort, **sections)
    row, predictions = summary.loc["linear"], tables.predictions.query("variant == 'linear'")
    assert row["auc_mean"] == pytest.approx(
        np.mean(
            [
                roc_auc_score(p["label"], p["probability"])
                for _, p in predictions.groupby("participant")
            ]
        )
    )
    assert row["f1_mean"] == pytest.approx(
        stats.hmean([row["precision_mean"], row["sensitivity_mean"]])
    )
    assert "compares a participant's own recordings" in answer[0]
    assert 0.5 < row["auc_low"] < 0.7 and row["p"] >= 2 / 2**9 and row["verdict"] == "above_chance"
    assert re.search(r"correctly in [89] of 9 participants", answer[3])


def test_two_held_out_sites_detect_an_effect_or_its_reversal(tmp_path):
    labels, site = np.arange(80) % 2, np.arange(80) // 40
    by_site = {"validation": {"folds": "leave_one_out", "group_by": "site"}}
    _, summary, _ = run_study(
        tmp_path, write_single_label_cohort(tmp_path, labels, 0.5 * labels, site=site), **by_site
    )
    assert summary.at["linear", "verdict"] == "above_chance" and summary.at["linear", "p"] < 0.001
    cohort = write_single_label_cohort(tmp_path, labels, 0.5 * (labels ^ site), site=site)
    _, summary, answer = run_study(tmp_path, cohort, **by_site)
    assert summary.at["linear", "verdict"] == "below_chance"
    assert answer[2].startswith("It is below chance") and "reverses on a held-out site" in answer[2]


@pytest.mark.parametrize("has_effect", [False, True])
def test_site_confound_is_reported_first_unless_effect_holds_within_sites(tmp_path, has_effect):
    site = np.arange(100) // 50
    labels = site ^ (np.arange(100) % 5 == 0)
    cohort = write_single_label_cohort(
        tmp_path, labels, 0.8 * (labels if has_effect else site), site=site
    )
    _, summary, answer = run_study(tmp_path, cohort)
    assert summary.at["linear", "auc_low"] > 0.5
    assert summary.at["linear", "verdict"] == ("above_chance" if has_effect else "confounded")
    if has_effect:
        assert "site also predicts the label, but the effect holds given it" in answer[2]
    else:
        assert answer[0].startswith("site predicts the label") and "above chance" not in str(answer)


def test_controls_relabelled_by_site_are_confounded(tmp_path):
    directory = require_real_data("abide")
    table = pd.read_csv(directory / "cohort.csv").query(
        "label == 'control' and site in ['NYU', 'UM_1']"
    )
    is_patient = np.random.default_rng(0).random(len(table)) < np.where(
        table["site"] == "NYU", 0.15, 0.85
    )
    table = table.assign(
        label=np.where(is_patient, "drug", "rest"), fmri=[directory / f for f in table["fmri"]]
    )
    table.to_csv(tmp_path / "cohort.csv", index=False)
    _, summary, answer = run_study(
        tmp_path,
        tmp_path / "cohort.csv",
        data={"modalities": {"fmri": {"crop": [0, 176]}}},
        validation={"folds": 5},
    )
    assert summary.at["linear", "verdict"] == "confounded" and answer[0].startswith("site predicts")


@pytest.mark.parametrize("column", ["side", "age"])
def test_label_determining_column_confounds_unless_it_is_an_outcome(tmp_path, column):
    labels = np.arange(30) % 2
    cells = {
        "side": ["none", "left", "none", "right", "none", "left"] * 5,
        "age": np.arange(30) + 40 * labels,
    }
    cohort = write_single_label_cohort(tmp_path, labels, labels, **{column: cells[column]})
    _, summary, answer = run_study(tmp_path, cohort)
    assert summary.at["linear", "verdict"] == "confounded"
    assert answer[0].startswith(f"{column} determines the label, so")
    tables, summary, _ = run_study(tmp_path, cohort, data={"outcomes": [column]})
    assert summary.at["linear", "verdict"] == "above_chance" and tables.trained == 0
    proposed = brainmgf.init(tmp_path / "new.yaml", cohort).read_text()
    assert ("\n  outcomes: [side]" in proposed) == (column == "side")
    assert "no column sied" in get_input_error(
        create_study_content(cohort, data={"outcomes": ["sied"]})
    )


def test_init_does_not_enable_a_label_determining_site_as_outcome(tmp_path):
    labels = np.arange(12) % 2
    cohort = write_single_label_cohort(tmp_path, labels, 0, site=labels)
    assert "  # outcomes: [site]" in brainmgf.init(tmp_path / "new.yaml", cohort).read_text()


def test_permutation_test_decides_the_verdict(tmp_path):
    labels = np.arange(10) % 2  # too few for any interval to exclude chance
    validation = {"permutations": 39, "permute_variants": ["linear"], "folds": 2}
    tables, summary, answer = run_study(
        tmp_path, write_single_label_cohort(tmp_path, labels, 2 * labels), validation=validation
    )
    row = summary.loc["linear"]
    assert row["auc_low"] < 0.5 and row["p"] == tables.permutations.at[0, "p"] <= 0.05
    assert row["verdict"] == "above_chance" and "adjusted permutation p" in answer[2]
    assert "Its interval includes chance, because" in answer[2]


def test_threshold_defaults_to_prevalence_and_constant_predictor_is_not_marked_best(tmp_path):
    labels = (np.arange(42) < 7).astype(int)
    cohort = write_single_label_cohort(tmp_path, labels, 0.45 * labels)
    tables, summary, _ = run_study(tmp_path, cohort, validation={"folds": 5})
    assert summary.at["linear", "sensitivity_mean"] > 0.5
    assert summary.at["chance", "balanced_accuracy_mean"] == 0.5
    assert not any(row == 1 for row, _ in tables.formatted["table1"].best_cells)
    cohort = write_single_label_cohort(tmp_path, labels, 0)
    tables, summary, _ = run_study(tmp_path, cohort, validation={"folds": 5, "threshold": 0.5})
    assert (
        summary.at["linear", "sensitivity_mean"] == 0
        and summary.at["linear", "accuracy_mean"] > 0.8
    )
    table = tables.formatted["table1"]
    assert not {table.header[column] for _, column in table.best_cells} & {
        "Accuracy",
        "Specificity",
    }
    assert (
        (tables.predictions["probability"] >= 0.5) == (tables.predictions["called"] == "drug")
    ).all()
