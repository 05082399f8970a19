"""The order of the stages of `make_design`."""

import numpy as np
import pytest

from brainmgf.planning import stages
from support.helpers import build_design, create_study_content, get_input_error, simulate_series


def test_errors_of_the_table_are_all_raised_before_large_files_are_read(cohort, monkeypatch):
    monkeypatch.setattr(stages, "_MAX_BYTES_READ_AFTER_ERROR", 0)
    monkeypatch.setattr(stages, "read_files", lambda *_: pytest.fail("files were read"))
    data = {"covariates": ["hieght"]}
    message = get_input_error(
        create_study_content(cohort, ["ridge", "rigde"], data, validation={"folds": 500})
    )
    assert all(text in message for text in ("rigde", "hieght", "500 folds"))


def test_cohort_without_exclusions_is_split_once(cohort, monkeypatch):
    calls, split_cohort = [], stages._split_cohort
    monkeypatch.setattr(stages, "_split_cohort", lambda *a: calls.append(a) or split_cohort(*a))
    design = build_design(create_study_content(cohort, ["ridge"]))
    assert len(calls) == 1
    assert all(design.cohort.graphs.values())


def test_splits_and_covariates_omit_a_recording_that_proves_too_short(own_cohort):
    short_series = simulate_series(np.random.default_rng(0), 8, samples=99)
    np.save(own_cohort.with_name("002_rest_eeg.npy"), short_series)
    data = {"modalities": {"eeg": {"crop": [0, 100]}}, "covariates": ["site"]}
    design = build_design(create_study_content(own_cohort, ["ridge"], data))
    row_count = len(design.cohort.index.table) - 1
    test_rows = np.concatenate([fold.inner[0].test for fold in design.folds])
    assert sorted(test_rows) == list(range(row_count))
    assert len(design.cohort.covariates.values) == row_count
