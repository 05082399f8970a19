"""The estimate of a study's duration. No assertion depends on a measured time."""

import math

import pytest

from brainmgf.execution import duration
from brainmgf.planning.plan import Plan
from support.helpers import SLOW_MODEL, build_design, create_study_content


def test_a_timed_sample_is_one_batch_with_every_label(cohort):
    design = build_design(create_study_content(cohort, settings={"batch_size": 4}))
    (selection, fit), *_ = Plan(design).plan_next_fits({}, lambda _: [])
    data = design.cohort.stack_graphs()
    graphs, sample, scale = duration._subsample_fit(data, fit, selection.variant.model)
    assert (
        scale == len(fit.split.train) / 4
        and len(graphs["eeg"].pearson) == len(sample.split.labels) < 10
    )
    for rows in (sample.split.train, sample.split.valid):
        assert {*sample.split.labels[rows]} == {0, 1}


@pytest.mark.parametrize("adjust", ["regress", "combat"])
def test_a_study_with_covariates_can_be_timed(cohort, adjust):
    variants = ["brain_mgf", "brain_mgf_plus", "ridge", "linear", "covariates"]
    content = create_study_content(
        cohort, variants, {"covariates": ["site"]}, settings={"adjust": adjust}
    )
    assert math.isfinite(duration.estimate_duration(build_design(content)).seconds)


def test_every_kind_of_model_can_be_timed_and_a_crash_gives_no_estimate(cohort, tmp_path):
    design = build_design(
        create_study_content(cohort, ["brain_mgf", "brain_mgf_plus", "tangent", "chance"])
    )
    estimate = duration.estimate_duration(design, cores=2)
    assert math.isfinite(estimate.seconds) and str(estimate).endswith("this machine's 2 CPU cores.")
    (tmp_path / "net.py").write_text(SLOW_MODEL)
    crashing = build_design(
        create_study_content(cohort, [{"model": f"{tmp_path}/net.py:Net", "crashes": True}])
    )
    assert "unknown" in str(duration.estimate_duration(crashing))
