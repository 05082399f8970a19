"""Adaptive search, pruning and permutations."""

import numpy as np
import pytest

import brainmgf
from brainmgf.planning.outcome import Outcome, select_best_candidate
from brainmgf.planning.plan import Plan
from brainmgf.planning.search import compute_pruning_thresholds
from support import helpers
from support.helpers import (
    assert_same_tables,
    build_design,
    create_small_fit,
    create_study_content,
    search_mlflow_runs,
    write_cohort,
)
from trainables.training.trainer import TrainingState

SPACE = {
    "lr": {"low": 1e-4, "high": 1e-1, "log": True},
    "depth": {"low": 1, "high": 3},
    "edges": ["partial", "none"],
    "density": {"low": 0.1, "high": 0.9},
}
ONE_INNER_FOLD = {"inner_folds": 1}


def simulate_search(cohort, method, trials, space=SPACE):
    """Return each fold's candidates, for a loss that is minimal at lr 0.01."""
    plan = Plan(
        build_design(
            create_study_content(
                cohort,
                ["eeg"],
                search={"method": method, "trials": trials, "space": space},
                validation=ONE_INNER_FOLD,
            )
        )
    )
    outcomes = {}
    while planned_fits := plan.plan_next_fits(outcomes, lambda _: []):
        outcomes |= {
            fit.id: Outcome("finished", abs(np.log10(fit.settings["lr"]) + 2), 0.5)
            for _, fit in planned_fits
        }
    return [[fit.settings for fit in search.fits] for search in plan.searches]


def test_folds_search_independently_and_tpe_converges(cohort):
    tpe, random = (simulate_search(cohort, method, 40) for method in ("tpe", "random"))
    assert [len(fold) for fold in tpe] == [40] * 3 and tpe[0][1] != tpe[1][1]
    assert all(
        ("density" in candidate) == (candidate["edges"] != "none")
        and candidate["depth"] in (1, 2, 3)
        for candidate in tpe[0]
    )
    errors = [
        np.median([abs(np.log10(candidate["lr"]) + 2) for fold in folds for candidate in fold[20:]])
        for folds in (tpe, random)
    ]
    assert errors[0] < errors[1] / 2


def test_small_space_is_exhausted_without_duplicates(cohort):
    folds = simulate_search(cohort, "tpe", 30, {"lr": [0.1, 0.01, 0.001], "depth": [1, 2, 3, 4]})
    assert (
        [len({str(candidate) for candidate in fold}) for fold in folds]
        == [len(fold) for fold in folds]
        == [12 + 1] * 3
    )


def test_more_trials_extend_a_search_independently_of_result_order(
    cohort, tmp_path, in_process, monkeypatch
):
    content = create_study_content(
        cohort,
        ["eeg"],
        search={"trials": 5, "space": SPACE, "prune": True},
        settings={"epochs": 16},
        validation={"folds": 2, "inner_folds": 1},
    )
    initial = brainmgf.run(content, tmp_path / "a")
    extended = brainmgf.run(content, tmp_path / "a", overrides={"search.trials": 14})
    assert extended.trained == 2 * 9 and list(extended.fits.query("candidate < 5")["fit"]) == list(
        initial.fits["fit"]
    )
    pruned = extended.fits[extended.fits["status"] == "pruned"]
    assert len(pruned) and pruned["epochs_run"].max() < 16 and pruned["candidate"].min() >= 4
    monkeypatch.setattr(helpers.InProcessExecutor, "backwards", True)
    assert list(
        brainmgf.run(content, tmp_path / "b", overrides={"search.trials": 14}).fits["fit"]
    ) == list(extended.fits["fit"])
    assert_same_tables(tmp_path / "a", tmp_path / "b")


def test_pruning_threshold_is_a_quantile_of_running_minima():
    curves = [
        [0.9, 0.5, 0.7, 0.6, 0.2],
        [0.6, 0.8],
        [0.9, 0.9, 0.9, 0.1],
        [0.7, 0.7, 0.7, 0.7],
        [1.0],
    ]
    thresholds = dict(compute_pruning_thresholds(curves, quantile=0.25))
    assert (thresholds[4], thresholds[8]) == (0.5, 0.2) and compute_pruning_thresholds(
        curves[:2]
    ) == []


@pytest.mark.parametrize(
    ("curve", "status"),
    [([0.7] * 5, "pruned"), ([0.5] + [0.7] * 4, "running"), ([0.9, 0.8, 0.8, 0.8, 0.8], "running")],
)
def test_fit_is_pruned_only_when_above_threshold_and_stalled(curve, status):
    state = TrainingState(create_small_fit(epochs=50, prune_at=[[4, 0.6], [8, 0.1]]))
    for loss in curve:
        state.record_epoch(0, loss)
    assert state.status == status


def test_candidate_selection_uses_all_inner_folds():
    outcomes = {
        "a": Outcome("finished", 0.1, 0.6),
        "b": Outcome("finished", 0.9, 0.9),
        "c": Outcome("finished", 0.4, 0.7),
        "x": Outcome("diverged"),
    }
    candidates = [["a", "x"], ["a", "b"], ["c", "c"]]
    assert [select_best_candidate(candidates, outcomes, metric) for metric in ("loss", "auc")] == [
        2,
        1,
    ]
    assert select_best_candidate([*candidates, ["a", "pending"]], outcomes, "loss") is None


def test_forty_candidates_on_noise_still_score_chance(tmp_path, in_process):
    cohort = write_cohort(tmp_path / "c", participant_count=50, effect={"eeg": 0.0})
    tables = brainmgf.run(
        create_study_content(
            cohort,
            ["eeg"],
            search={"trials": 40, "space": SPACE, "metric": "auc"},
            validation=ONE_INNER_FOLD,
        ),
        tmp_path / "out",
    )
    assert tables.fits.query("selected")["valid_auc"].mean() > 0.7
    assert 0.35 < tables.summary["auc_mean"].item() < 0.65


def test_permutations_resume_and_are_one_run_each_without_weights(cohort, tmp_path, in_process):
    validation = {"permutations": 4, "permute_variants": ["eeg"]}
    content = create_study_content(
        cohort,
        ["eeg", "chance"],
        validation=validation,
        settings={"epochs": 8, "lr": 0.01},
        search={"space": {"lr": [0.01, 0.02]}},
    )
    assert (
        brainmgf.run(content, tmp_path).trained == 3 + 6 * (1 + 4) == brainmgf.check(content).fits
    )
    tables = brainmgf.run(content, tmp_path, overrides={"validation.permutations": 9})
    client, runs = search_mlflow_runs(
        tmp_path, "tags.kind = 'permutation' and tags.current = 'true'"
    )
    null = np.array([run.data.metrics["null_auc"] for run in runs])
    (row,) = tables.permutations.to_dict("records")
    assert tables.trained == 6 * 5 and len(runs) == row["permutations"] == 9
    assert row["p"] == (1 + (null >= row["observed"]).sum()) / 10 == 0.1 and 0.3 < null.mean() < 0.7
    assert not client.list_artifacts(runs[0].info.run_id) and len(tables.fits) == 9
