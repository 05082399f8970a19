"""A variant's cross-validated predictions, and their leave-one-unit-out scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trainables.leave_one_out import LeaveOneOut
from trainables.metrics import Metric, compute_ratio
from trainables.targets import Target

_DECIMALS = 7  # of a logit; rounding errors must not break the ties of a constant prediction
_MAX_SCALE_ROWS = 32  # per validation set; bounds the memory of pooled permutations
_SCALE_ITERATIONS = 5


@dataclass(frozen=True)
class GroundTruth:
    """The target, with a value for every row of the cohort."""

    target: Target
    values: np.ndarray
    participant_ids: np.ndarray  # integers from 0
    threshold: float | None = None  # None: each label's frequency in the outer training set
    families: np.ndarray | None = None  # integers from 0; an unrelated participant has their own

    @property
    def units(self) -> np.ndarray:
        """The independent unit of each row: its family if there are any, else its participant."""
        return self.participant_ids if self.families is None else self.families

    def count_contrasts(self, rows: np.ndarray) -> int:
        """Count the independent contrasts in `rows`, which are Bernoulli trials under the null."""
        return self.target.count_contrasts(self.values[rows], self.units[rows])

    def needs_pooling(self, test_sets: list[np.ndarray]) -> bool:
        """Return whether any of `test_sets` is too small for the primary metric."""
        return not all(self.target.can_score(self.values[rows]) for rows in test_sets)


@dataclass(frozen=True)
class FoldPredictions:
    """One outer fold's predictions."""

    repeat: int
    rows: np.ndarray
    predictions: np.ndarray
    prior: np.ndarray  # of the outer training set
    baseline_logit: np.ndarray  # the model's logit for an uninformative recording
    validation_samples: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # (rows, predictions)

    @classmethod
    def from_predictions(
        cls,
        ground_truth: GroundTruth,
        repeat: int,
        outer_train: np.ndarray,
        test: tuple[np.ndarray, np.ndarray],
        validation_sets: Sequence[tuple[np.ndarray, np.ndarray]] = (),
        carries_prior: bool = False,
    ) -> Self:
        """Build a fold from (rows, predictions) pairs for `test` and each of `validation_sets`.

        A regression's logits contain the prior of `outer_train`. A network's may contain any
        fraction of it, and subtracting all of it would then leak the test label. The baseline logit
        is therefore estimated from `validation_sets`, unless `carries_prior` is true.
        """
        target = ground_truth.target
        prior = target.compute_prior(ground_truth.values[outer_train])
        neutral_logits = [
            target.compute_neutral_logit(ground_truth.values[rows], predictions, prior)
            for rows, predictions in validation_sets
            if not carries_prior
        ]
        baseline_logit = (
            np.mean(neutral_logits, 0) if neutral_logits else target.convert_to_logits(prior)
        )
        samples = [(sample_rows(rows), sample_rows(values)) for rows, values in validation_sets]
        return cls(repeat, *test, prior, baseline_logit, samples)


def sample_rows(array: np.ndarray) -> np.ndarray:
    """Return the evenly spaced rows of a validation set that measure a model's scale."""
    return array[:: max(1, math.ceil(len(array) / _MAX_SCALE_ROWS))]


class ScoringGroup(NamedTuple):
    """Recordings that are scored together."""

    rows: np.ndarray
    values: np.ndarray  # the raw predictions
    ranks: np.ndarray  # the predictions, corrected to be comparable within the group
    calls: np.ndarray  # predicted labels
    weight: float = 1

    def select_rows(self, mask: np.ndarray) -> ScoringGroup:
        return ScoringGroup(self.rows[mask], self.values[mask], self.ranks[mask], self.calls[mask])


class Jackknife(NamedTuple):
    value: float
    leave_one_out_values: np.ndarray  # the value without each unit that was scored
    contrast_count: int
    external: bool = False  # as `Scores.external`


def average_defined_values(values: Sequence[float | np.ndarray] | np.ndarray) -> float:
    values = np.asarray(values)
    return float(compute_ratio(np.nansum(values), np.isfinite(values).sum()))


@dataclass(frozen=True)
class Scores:
    """A score is the mean over groups: test folds, or pooled repeats if folds are too small."""

    ground_truth: GroundTruth
    folds: Sequence[FoldPredictions]
    external: bool = False  # whether no model was trained on these participants

    @cached_property
    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([fold.rows for fold in self.folds]))

    @cached_property
    def is_pooled(self) -> bool:
        return self.ground_truth.needs_pooling([fold.rows for fold in self.folds])

    @cached_property
    def has_single_unit_folds(self) -> bool:
        """Such folds can rank one unit's own recordings, but are too small for any other metric."""
        return all(not np.ptp(self.ground_truth.units[fold.rows]) for fold in self.folds)

    @cached_property
    def by_fold(self) -> list[ScoringGroup]:
        return self._build_fold_groups(correct_prior=self.is_pooled or self.has_single_unit_folds)

    @cached_property
    def by_repeat(self) -> list[ScoringGroup]:
        repeats = defaultdict(list)
        for fold, group in zip(
            self.folds, self._build_fold_groups(correct_prior=True), strict=True
        ):
            repeats[fold.repeat].append(group[:4])
        joined = (map(np.concatenate, zip(*groups, strict=True)) for groups in repeats.values())
        return [ScoringGroup(rows, values, ranks, calls) for rows, values, ranks, calls in joined]

    def get_groups(self, metric: Metric) -> list[ScoringGroup]:
        is_secondary = metric is not self.ground_truth.target.primary_metric
        return (
            self.by_repeat
            if self.is_pooled or (is_secondary and self.has_single_unit_folds)
            else self.by_fold
        )

    def select_rows(self, rows: np.ndarray) -> Self:
        masks = [(fold, np.isin(fold.rows, rows)) for fold in self.folds]
        folds = [
            replace(fold, rows=fold.rows[mask], predictions=fold.predictions[mask])
            for fold, mask in masks
            if mask.any()
        ]
        return replace(self, folds=folds)

    def compute_group_scores(
        self, metric: Metric, groups: Sequence[ScoringGroup] | None = None
    ) -> np.ndarray:
        return np.array(
            [self._compute_metric(metric, group) for group in groups or self.get_groups(metric)],
            float,
        )

    def compute_mean(self, metric: Metric, groups: Sequence[ScoringGroup] | None = None) -> float:
        """Return the mean of `metric` over the groups in which it is defined."""
        return average_defined_values(self.compute_group_scores(metric, groups))

    def compute_jackknife(
        self, metric: Metric, groups: Sequence[ScoringGroup] | None = None
    ) -> Jackknife:
        """Omit each unit from all `groups` at once, keeping the predictions fixed."""
        units = self.ground_truth.units
        total, change = np.zeros((2, 1)), np.zeros((2, units.max() + 1))  # a sum, and its weight
        for group in groups or self.get_groups(metric):
            leave_out = LeaveOneOut(units[group.rows])
            values = np.append(
                self._compute_metric(metric, group, leave_out), self._compute_metric(metric, group)
            )
            terms = group.weight * np.array([np.nan_to_num(values), np.isfinite(values)])
            total += terms[:, -1:]
            change[:, leave_out.unit_ids] += terms[:, :-1] - terms[:, -1:]
        leave_one_out_values = compute_ratio(*(total + change[:, np.unique(units[self.rows])]))
        return Jackknife(
            float(compute_ratio(*total[:, 0])),
            leave_one_out_values,
            self.ground_truth.count_contrasts(self.rows),
            self.external,
        )

    @cached_property
    def mean_logits(self) -> np.ndarray:
        """[`rows`, outputs], averaged over repeats, with each fold's baseline and scale removed."""
        indices = self.rows.searchsorted(np.concatenate([fold.rows for fold in self.folds]))
        logits = np.concatenate(
            [
                self._centre_logits(fold, fold.predictions) / scale
                for fold, scale in zip(self.folds, self._fold_scales, strict=True)
            ]
        )
        counts = np.bincount(indices)
        return np.column_stack([np.bincount(indices, column) / counts for column in logits.T])

    def count_correctly_ranked(self) -> tuple[int, int]:
        """Return (correctly ranked, total) counts of the participants who have every label."""
        ground_truth = self.ground_truth
        rows = np.concatenate([group.rows for group in self.by_repeat])
        ranks = np.concatenate([group.ranks for group in self.by_repeat])
        order = np.argsort(ground_truth.participant_ids[rows], kind="stable")
        starts = np.flatnonzero(np.diff(ground_truth.participant_ids[rows][order])) + 1
        is_correct = [
            ground_truth.target.is_ranked_correctly(
                ground_truth.values[rows[indices]], ranks[indices]
            )
            for indices in np.split(order, starts)
        ]
        return is_correct.count(True), len(is_correct) - is_correct.count(None)

    def _compute_metric(
        self, metric: Metric, group: ScoringGroup, leave_out: LeaveOneOut | None = None
    ) -> np.ndarray:
        return metric.compute(
            self.ground_truth.values[group.rows], getattr(group, metric.input_field), leave_out
        )

    def _centre_logits(self, fold: FoldPredictions, predictions: np.ndarray) -> np.ndarray:
        """Return [recordings, outputs]. A shift that all labels share changes no probability."""
        logits = (
            self.ground_truth.target.convert_to_logits(predictions) - fold.baseline_logit
        ).reshape(len(predictions), -1)
        if logits.shape[1] > 1:
            logits -= logits.mean(1, keepdims=True)
        return logits.round(_DECIMALS)

    @cached_property
    def _fold_scales(self) -> np.ndarray:
        """The size of each fold's validation logits, with a geometric mean of one.

        A squared logit is modelled as a fold's factor times a recording's, so that the scale does
        not depend on which recordings a small validation set has. No label is read.
        """
        samples = [
            (np.full(len(rows), index), rows, np.square(self._centre_logits(fold, values)).sum(1))
            for index, fold in enumerate(self.folds)
            for rows, values in fold.validation_samples
        ]
        fold_factors = np.ones(len(self.folds))
        if not samples:
            return fold_factors
        folds, rows, squares = map(np.concatenate, zip(*samples, strict=True))
        row_factors = np.ones(rows.max() + 1)
        totals = np.bincount(folds, squares, len(self.folds))
        is_measured = totals > 0
        for _ in range(_SCALE_ITERATIONS):
            expected = np.bincount(folds, row_factors[rows], len(self.folds))
            fold_factors[is_measured] = totals[is_measured] / expected[is_measured]
            row_sums = np.bincount(rows, squares / fold_factors[folds])
            row_factors = row_sums / np.bincount(rows).clip(1)
        if is_measured.any():
            fold_factors[is_measured] /= np.exp(np.log(fold_factors[is_measured]).mean())
        return np.sqrt(fold_factors)

    def _build_fold_groups(self, correct_prior: bool) -> list[ScoringGroup]:
        """Return a group per fold, shifted to a common prior if `correct_prior` is true.

        A label that is frequent in a test fold is rare in its training set, so the priors alone
        would rank pooled folds inversely to `y_true`. Likewise, a model that tunes its confidence
        is most confident without the recordings that it misclassifies, so pooled folds also get a
        common scale.
        """
        target, threshold = self.ground_truth.target, self.ground_truth.threshold
        overall_prior = target.compute_prior(self.ground_truth.values[self.rows])
        has_unequal_priors = bool(np.ptp([fold.prior for fold in self.folds], axis=0).any())
        correct_prior = correct_prior and has_unequal_priors
        is_rescaled = self.is_pooled and bool(np.ptp(self._fold_scales))
        overall_logit, groups = target.convert_to_logits(overall_prior), []
        for index, fold in enumerate(self.folds):
            ranks, prior = fold.predictions, fold.prior
            if correct_prior or is_rescaled:
                shift = (target.convert_to_logits(ranks) - fold.baseline_logit).round(_DECIMALS)
            if correct_prior:
                ranks, prior = target.convert_to_predictions(shift + overall_logit), overall_prior
            calls = target.predict_labels(ranks, threshold or prior, threshold or overall_prior)
            if is_rescaled:
                ranks = target.convert_to_predictions(
                    shift / self._fold_scales[index] + overall_logit
                )
            groups.append(ScoringGroup(fold.rows, fold.predictions, ranks, calls))
        return groups
