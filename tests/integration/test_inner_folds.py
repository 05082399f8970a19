"""By default, networks and controls learn from the same participants. All data are simulated."""

import pandas as pd
import pytest

import brainmgf
from support.helpers import build_design, create_study_content


def create_study(cohort, variants, participant_count=20, **sections):
    where = {"where": {"participant": [f"{index:03}" for index in range(participant_count)]}}
    return create_study_content(cohort, variants, where, **sections) | {"validation": {"folds": 3}}


@pytest.mark.parametrize(
    ("variant", "search", "participant_count", "expected"),
    [
        ("eeg", {}, 20, 5),
        ("eeg", {"space": "paper"}, 20, 5),
        ("eeg", {"trials": 2}, 20, 5),
        ("eeg", {}, 5, 3),
        ("linear", {}, 20, 1),
    ],
)
def test_default_inner_fold_count(cohort, variant, search, participant_count, expected):
    content = create_study(cohort, [variant], participant_count, search=search)
    content["settings"] = {}
    design = build_design(content)
    assert {len(fold.inner) for fold in design.folds} == {expected}
    assert design.study.validation.inner_folds == expected


def test_networks_train_on_every_participant_and_controls_are_fitted_once(
    cohort, tmp_path, in_process
):
    content = create_study(cohort, ["eeg", "ridge"])
    tables = brainmgf.run(content, out=tmp_path)
    fits, splits = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("fits", "splits"))
    assert fits["variant"].value_counts().to_dict() == {"eeg": 3 * 5, "ridge": 3}
    for _, rows in splits.groupby("fold"):
        participants = rows.groupby("role")["participant"].agg(set)
        assert len(participants["train"]) == 20 - len(participants["test"])
    assert "four fifths" not in str(tables.answers)

    content["validation"]["inner_folds"] = 1
    tables = brainmgf.run(content, out=tmp_path)
    assert "eeg was trained on about four fifths" in str(tables.answers)
