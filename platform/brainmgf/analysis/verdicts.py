"""Test each variant against chance and for confounding, and assign its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

import numpy as np

from brainmgf.analysis.results import Results
from brainmgf.stats.columns import Column
from brainmgf.stats.confounds import JointTest, find_determining_columns, run_joint_test
from brainmgf.stats.estimates import (
    ALPHA,
    Estimate,
    adjust_holm,
    adjust_westfall_young,
    compare_with_chance,
    compute_permutation_p,
)
from brainmgf.stats.jackknife import Scores
from brainmgf.stats.paired import run_paired_test
from brainmgf.tracking import records


class Verdict(StrEnum):
    ABOVE = "above_chance"
    NONE = "no_evidence"
    BELOW = "below_chance"
    CONFOUNDED = "confounded"


@dataclass
class PermutationTest:
    observed: float
    null_scores: np.ndarray  # of the finished permutations
    planned_count: int
    failed_count: int
    p: float = math.nan  # NaN until all have run: stopping early would bias it
    p_adjusted: float = math.nan

    @property
    def is_decisive(self) -> bool:
        """Whether this test decides the verdict. Under 19 permutations cannot reach `ALPHA`."""
        return not math.isnan(self.p) and 1 / (1 + self.planned_count) <= ALPHA


@dataclass
class Finding:
    """The test of one variant against chance."""

    estimate: Estimate  # of the primary metric, with the p of `test_statistic`
    test_statistic: Estimate  # decides the verdict, unless `permutation_test` does
    is_paired: bool = False  # whether `test_statistic` compares within participants
    permutation_test: PermutationTest | None = None
    p_adjusted: float = math.nan  # of the estimate
    joint_test: JointTest | None = None
    confounds: list[str] = field(default_factory=list)  # columns that could account for the score
    verdict: Verdict = Verdict.NONE

    @classmethod
    def from_scores(cls, scores: Scores, permutation_test: PermutationTest | None = None) -> Self:
        """Return a finding with an unadjusted p and no verdict."""
        estimate = compare_with_chance(scores)
        paired = run_paired_test(scores)
        statistic, is_paired = paired.combine_estimates(estimate) if paired else (estimate, False)
        return cls(
            estimate._replace(p=statistic.p), statistic, is_paired, permutation_test, statistic.p
        )

    @property
    def confound(self) -> str:
        return ", ".join(self.confounds)

    @property
    def deciding_test(self) -> tuple[str, float, float]:
        """The name, p and adjusted p of the test that decides the verdict."""
        if self.permutation_test and self.permutation_test.is_decisive:
            return "permutations", self.permutation_test.p, self.permutation_test.p_adjusted
        return "paired" if self.is_paired else "jackknife", self.estimate.p, self.p_adjusted


def compute_findings(
    results: Results, task: str, permutation_tests: dict[str, PermutationTest]
) -> dict[str, Finding]:
    """Return the finding of each complete variant of `task`."""
    findings = {
        name: Finding.from_scores(results.get_scores(task, name), permutation_tests.get(name))
        for name in results.list_complete_variants(task)
    }
    for family in _list_holm_families(results, task):
        # An incomplete variant counts as a test too, so that no verdict changes when it ends.
        p = np.array([findings[name].estimate.p if name in findings else 1 for name in family])
        for name, adjusted in zip(family, adjust_holm(p), strict=True):
            if name in findings:
                findings[name].p_adjusted = adjusted
    for name, finding in findings.items():
        if results.variants[name].model_spec.role != "chance":
            assign_verdict(
                finding, results.get_scores(task, name), results.manifest.confound_columns
            )
    return findings


def compute_permutation_tests(results: Results, task: str) -> dict[str, PermutationTest]:
    tests, target, store = {}, results.target, results.store
    for entry in (entry for entry in results.manifest.permutations if entry.task == task):
        keys = [key for key in entry.keys if key in store.runs]
        finished_keys = list(filter(store.is_finished, keys))
        null_scores = np.array(
            [
                score
                for key in finished_keys
                for score in records.read_null_scores(store, key, target.primary_metric_name)
            ]
        )
        observed, planned_count = math.nan, results.manifest.validation.permutations
        failed_count = (len(keys) - len(finished_keys)) * planned_count // len(entry.keys)
        if results.is_complete((task, entry.variant)):
            scores = results.get_scores(task, entry.variant)
            # The observed score is computed as the stored permutations were.
            if results.manifest.pooling_version < 2:
                scores = replace(
                    scores, folds=[replace(f, validation_samples=()) for f in scores.folds]
                )
            groups = scores.by_fold if results.manifest.pooling_version == 0 else None
            observed = scores.compute_mean(target.primary_metric, groups)
        tests[entry.variant] = test = PermutationTest(
            observed, null_scores, planned_count, failed_count
        )
        if len(null_scores) == test.planned_count:
            test.p = test.p_adjusted = compute_permutation_p(observed, null_scores)
    for family in _list_holm_families(results, task):
        if finished_tests := [
            tests[n] for n in family if n in tests and not math.isnan(tests[n].p)
        ]:
            observations = np.array([test.observed for test in finished_tests])
            adjusted = adjust_westfall_young(
                observations, np.array([test.null_scores for test in finished_tests])
            )
            for test, p in zip(finished_tests, adjusted, strict=True):
                test.p_adjusted = p
    return tests


def _list_holm_families(results: Results, task: str) -> list[list[str]]:
    """Return the models and the ablations separately, so that ablations change no model's verdict."""
    variants = [
        v for v in results.variants.values() if task in v.tasks and v.model_spec.role != "chance"
    ]
    ablations = [v.name for v in variants if results.is_ablation(task, v.name)]
    return [[v.name for v in variants if v.name not in ablations], ablations]


def assign_verdict(finding: Finding, scores: Scores, columns: Sequence[Column]) -> None:
    """Set the verdict and the confounds of `finding`. `columns` are all candidate confounds."""
    chance = scores.ground_truth.target.chance_level
    test_name, _, p_adjusted = finding.deciding_test
    statistic = finding.estimate if test_name == "permutations" else finding.test_statistic
    is_above = statistic.value > chance and p_adjusted <= ALPHA
    # A warning, unlike a claim, needs no adjustment.
    seems_above = is_above or finding.estimate.low > chance or finding.test_statistic.low > chance
    finding.confounds = find_determining_columns(columns, scores.ground_truth, scores.rows)
    if seems_above and not finding.confounds:
        finding.joint_test = run_joint_test(scores, columns)
        if finding.joint_test and finding.joint_test.is_confounded:
            finding.confounds = finding.joint_test.names
    if finding.confounds:
        finding.verdict = Verdict.CONFOUNDED
    elif is_above:
        finding.verdict = Verdict.ABOVE
    elif finding.test_statistic.value < chance and finding.test_statistic.p < ALPHA:
        finding.verdict = Verdict.BELOW
