"""What a sweep prints while it runs, without Ray."""

from dataclasses import replace

import pytest

import brainmgf
from support import helpers
from support.helpers import create_study_content


def test_a_repeated_fallback_is_printed_once_and_the_bar_counts_fits(
    cohort, tmp_path, in_process, monkeypatch, capsys
):
    def run_jobs_with_notice(*arguments):
        for job_id, result in run_jobs(*arguments):
            yield job_id, replace(result, log_messages=["capture failed"])

    run_jobs = helpers.run_jobs
    monkeypatch.setattr(helpers, "run_jobs", run_jobs_with_notice)
    tables = brainmgf.run(create_study_content(cohort, ["linear"]), tmp_path / "out")
    stderr = capsys.readouterr().err
    assert tables.warnings.count("capture failed") == stderr.count("capture failed") == 1
    assert "| 3/3 [" in stderr


def test_an_unknown_device_is_rejected(cohort, tmp_path):
    with pytest.raises(brainmgf.InputError, match="--device gpu: unknown device"):
        brainmgf.run(create_study_content(cohort), tmp_path / "out", device="gpu")
