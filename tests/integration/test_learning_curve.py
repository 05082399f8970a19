"""`train_shares`. All data here are simulated."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import brainmgf
from support.helpers import (
    build_design,
    create_study_content,
    edit_table,
    get_input_error,
    open_results,
    write_cohort,
)


def test_subsamples_are_nested_stratified_and_keep_the_test_fold(own_cohort):
    edit_table(own_cohort, lambda table: table.assign(participant=table.index))
    design = build_design(create_study_content(own_cohort, ["ridge"], validation={"folds": 5}))
    for fold in design.folds:
        full, half, quarter = (
            design.splitter.subsample_fold(fold, fraction).inner[0] for fraction in (1, 0.5, 0.25)
        )
        assert (
            {*quarter.outer_train}
            < {*half.outer_train}
            < {*full.outer_train}
            == {*fold.inner[0].outer_train}
        )
        assert np.bincount(full.labels[list(quarter.outer_train)]).tolist() == [4, 4]
        assert quarter.test.tolist() == fold.inner[0].test.tolist()
    assert "With 0.05 of the participants" in get_input_error(
        create_study_content(own_cohort, validation={"train_shares": [0.05]})
    )


def test_curve_rises_to_the_summary_score(tmp_path, in_process):
    cohort = write_cohort(tmp_path / "c", participant_count=60, effect={"fmri": 0.33})
    content = create_study_content(cohort, ["linear"], validation={"train_shares": [1, 0.1]})
    tables = brainmgf.run(content, tmp_path / "out")
    subsampled, full = tables.learning_curve.to_dict("records")
    assert [subsampled["train_people"], full["train_people"]] == [4, 40]
    assert (
        subsampled["auc_low"]
        < subsampled["auc_mean"]
        < min(subsampled["auc_high"], full["auc_mean"] - 0.05)
    )
    assert full["auc_low"] == tables.summary.at[0, "auc_low"]
    assert tables.trained == brainmgf.check(content).fits == 6
    assert brainmgf.run(content, tmp_path / "out").trained == 0

    design, aucs = build_design(content), []
    edges = brainmgf.check(content).connectivity("fmri")[:, *np.triu_indices(12, 1)]
    for split in (design.splitter.subsample_fold(fold, 0.1).inner[0] for fold in design.folds):
        model = LogisticRegression().fit(
            edges[list(split.outer_train)], split.labels[list(split.outer_train)]
        )
        aucs.append(
            roc_auc_score(split.labels[split.test], model.decision_function(edges[split.test]))
        )
    assert subsampled["auc_mean"] == pytest.approx(np.mean(aucs), abs=0.03)


def test_changed_threshold_applies_to_every_point_of_the_curve(cohort, tmp_path, in_process):
    content = create_study_content(cohort, ["ridge"], validation={"train_shares": [0.5]})
    assert brainmgf.run(content, tmp_path).learning_curve["sensitivity_mean"].min() > 0.8
    tables = brainmgf.run(content, tmp_path, overrides={"validation.threshold": 1 - 1e-6})
    assert tables.learning_curve["sensitivity_mean"].tolist() == [0, 0]

    # A report that was drawn while a point was pending is stale.
    results = open_results(tables)
    digest = results.compute_digest()
    del results.store.runs[results.get_subsample_keys(("all", "ridge"))[0.5]]
    assert results.compute_digest() != digest
