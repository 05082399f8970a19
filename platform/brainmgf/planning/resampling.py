"""Resampling runs: the full procedure on permuted labels or on subsampled participants.

Only their metrics are stored.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean

import numpy as np

from brainmgf.config.variants import Variant
from brainmgf.errors import InputError
from brainmgf.planning.batched_permutations import PermutationScorer
from brainmgf.planning.design import count_fits_per_run, has_batched_permutations
from brainmgf.planning.outcome import Outcome
from brainmgf.planning.plan import FoldSearch, Plan, count_future_fits
from brainmgf.planning.splits import Fold
from brainmgf.stats.estimates import compare_with_chance
from brainmgf.stats.jackknife import FoldPredictions, Scores
from brainmgf.utils.files import compute_digest
from trainables.types import Fit, Result

_MAX_FITS_IN_FLIGHT = 2000  # enough to fill the batches of many GPUs
_MAX_DRAWS = 100


@dataclass
class ResamplingRun:
    key: str
    task: str
    variant: Variant
    permutation: int = 0  # 0 for the true labels
    train_fraction: float = 1  # of the training participants
    searches: list[FoldSearch] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return (
            f"permutation {self.permutation}"
            if self.permutation
            else f"{self.train_fraction:.0%} of the participants"
        )

    def advance_searches(self) -> list[Fit]:
        def get_loss_curve(id: str) -> list[float]:
            return self.results[id].curves.get("valid_loss", [])

        return [
            fit
            for search in self.searches
            for fit in search.advance_rounds(self.outcomes, get_loss_curve)
        ]

    def compute_metrics(self) -> dict[str, float]:
        """Return the MLflow metrics, or {} if a fit failed, so that the next sweep retries."""
        folds, design = [], self.searches[0].plan.design
        ground_truth = replace(design.ground_truth, values=self.searches[0].fold.inner[0].labels)
        for search in self.searches:
            selected_fits = search.get_selected_fits(self.outcomes)
            if not selected_fits or any(
                self.outcomes[fit.id].status == "failed" for fit in search.fits
            ):
                return {}
            split = selected_fits[0].split
            test = split.test, np.mean([self.results[fit.id].test for fit in selected_fits], 0)
            valid = [
                (fit.split.valid, np.array(self.results[fit.id].valid)) for fit in selected_fits
            ]
            outer_train, carries_prior = np.array(split.outer_train), self.variant.model.whole_side
            folds.append(
                FoldPredictions.from_predictions(
                    ground_truth, search.fold.repeat, outer_train, test, valid, carries_prior
                )
            )
        scores = Scores(ground_truth, folds)
        means = {
            name: scores.compute_mean(metric)
            for name, metric in ground_truth.target.metrics.items()
        }
        if self.permutation:  # prefixed, so that the UI never plots them as results
            return {f"null_{name}": mean for name, mean in means.items()}
        primary, estimate = ground_truth.target.primary_metric_name, compare_with_chance(scores)
        participant_counts = [
            len({*ground_truth.participant_ids[list(s.fold.inner[0].outer_train)]})
            for s in self.searches
        ]
        bounds = {f"{primary}_low": estimate.low, f"{primary}_high": estimate.high}
        return (
            {f"{k}_mean": v for k, v in means.items()}
            | bounds
            | {"train_people": fmean(participant_counts)}
        )


def make_subsample_key(search_keys: list[str], fraction: float, threshold: float | None) -> str:
    """Return the key of the run that repeats `search_keys` on `fraction` of the participants.

    The run stores metrics but no predictions, so the key depends on `threshold`.
    """
    return compute_digest("share", search_keys, fraction, threshold)


@dataclass
class BatchedPermutations:
    """Every permutation of one closed-form variant."""

    key: str
    task: str
    variant: Variant
    scorer: PermutationScorer


class ResamplingPlan:
    """The runs that are not in `stored_keys`, started in windows to bound the memory."""

    def __init__(self, plan: Plan, stored_keys: Container[str]) -> None:
        self.plan, design = plan, plan.design
        self.permutation_keys: dict[tuple[str, str], list[str]] = {}  # by task and variant name
        self.subsample_keys: dict[tuple[str, str], list[str]] = {}
        self.batched_permutations: list[BatchedPermutations] = []
        searches_by_variant: dict[tuple[str, str], list[FoldSearch]] = defaultdict(list)
        for search in plan.searches:
            searches_by_variant[search.fold.task, search.variant.name].append(search)
        runs = [
            run
            for searches in searches_by_variant.values()
            for run in (*self._plan_subsampled_runs(searches), *self._plan_permuted_runs(searches))
        ]
        self.batched_permutations = [
            permutations
            for permutations in self.batched_permutations
            if permutations.key not in stored_keys
        ]
        pending_runs = [run for run in runs if run.key not in stored_keys]
        self._pending_runs = deque(sorted(pending_runs, key=lambda run: run.permutation))
        self._pending_fit_counts = Counter[str]()
        for run in pending_runs:
            self._pending_fit_counts[run.variant.name] += self._count_fits(run)
        self._active_runs: dict[str, ResamplingRun] = {}
        self._get_permuted_folds = lru_cache(maxsize=len(design.tasks))(self._draw_permuted_folds)

    def count_future_fits(self) -> Counter[str]:
        active_counts = count_future_fits(
            s for run in self._active_runs.values() for s in run.searches
        )
        return active_counts + self._pending_fit_counts

    def start_pending_runs(self, in_flight_count: int) -> Iterator[tuple[ResamplingRun, Fit]]:
        design = self.plan.design
        while self._pending_runs and in_flight_count < _MAX_FITS_IN_FLIGHT:
            run = self._pending_runs.popleft()
            self._pending_fit_counts[run.variant.name] -= self._count_fits(run)
            if run.permutation:
                folds = self._get_permuted_folds(run.task, run.permutation)[run.variant.modalities]
            else:
                full_folds = (
                    fold for fold in design.get_variant_folds(run.variant) if fold.task == run.task
                )
                folds = [
                    design.splitter.subsample_fold(fold, run.train_fraction) for fold in full_folds
                ]
            run.searches = [FoldSearch(self.plan, run.variant, fold) for fold in folds]
            self._active_runs[run.key] = run
            for fit in run.advance_searches():
                in_flight_count += 1
                yield run, fit

    def record_result(self, run: ResamplingRun, fit: Fit, result: Result) -> tuple[list[Fit], bool]:
        """Return the next fits of `run`, and whether it is complete."""
        run.outcomes[fit.id] = Outcome.from_result(fit, result)
        run.results[fit.id] = result
        next_fits = run.advance_searches()
        is_complete = all(search.is_done(run.outcomes) for search in run.searches)
        if is_complete:
            del self._active_runs[run.key]
        return next_fits, is_complete

    def _plan_subsampled_runs(self, searches: list[FoldSearch]) -> list[ResamplingRun]:
        task, variant = searches[0].fold.task, searches[0].variant
        keys, validation = [search.key for search in searches], self.plan.design.study.validation
        runs = [
            ResamplingRun(
                make_subsample_key(keys, fraction, validation.threshold),
                task,
                variant,
                train_fraction=fraction,
            )
            for fraction in validation.subsample_fractions
        ]
        self.subsample_keys[task, variant.name] = [run.key for run in runs]
        return runs

    def _plan_permuted_runs(self, searches: list[FoldSearch]) -> list[ResamplingRun]:
        design, task, variant = self.plan.design, searches[0].fold.task, searches[0].variant
        if not (count := design.count_permutations(variant)):
            return []
        folds, rows = [search.fold for search in searches], design.splitter.tasks == task
        permutation_inputs = [
            column[rows].tolist() for column in (design.ground_truth.values, design.splitter.blocks)
        ]
        if design.ground_truth.families is not None:
            permutation_inputs.append(design.ground_truth.families[rows].tolist())
        # Earlier releases pooled small folds differently, so their scores cannot be reused.
        is_pooled = design.ground_truth.needs_pooling([fold.inner[0].test for fold in folds])
        pooled = ["pooled and rescaled"] if is_pooled else []
        base_key = compute_digest([search.key for search in searches], permutation_inputs, *pooled)
        if has_batched_permutations(variant):
            (key,) = self.permutation_keys[task, variant.name] = [
                compute_digest(base_key, "at once", count)
            ]
            scorer = PermutationScorer(
                variant.model.permutes,
                variant.modalities,
                folds,
                design.splitter,
                design.ground_truth,
                count,
                variant.fixed_settings.get("adjust"),
            )
            self.batched_permutations.append(BatchedPermutations(key, task, variant, scorer))
            return []
        keys = self.permutation_keys[task, variant.name] = [
            compute_digest(base_key, n) for n in range(1, count + 1)
        ]
        return [
            ResamplingRun(key, task, variant, permutation)
            for permutation, key in enumerate(keys, 1)
        ]

    def _count_fits(self, run: ResamplingRun) -> int:
        design = self.plan.design
        return count_fits_per_run(design.study, run.variant, 1 + design.folds[-1].number)

    def _draw_permuted_folds(
        self, task: str, permutation: int
    ) -> dict[tuple[str, ...], list[Fold]]:
        """Return the folds for each set of modalities, redrawing labels that cannot be split."""
        design = self.plan.design
        for draw in range(_MAX_DRAWS):
            seed = [design.study.validation.seed, permutation, draw]
            try:
                labels = design.splitter.permute_task_labels(task, design.ground_truth.values, seed)
                folds = design.splitter.make_folds(task, labels, permutation)
                distinct = {v.modalities: v for v in design.variants if task in v.tasks}
                return {
                    modalities: design.get_variant_folds(v, folds)
                    for modalities, v in distinct.items()
                }
            except InputError:
                continue
        raise InputError(
            f"validation.permutations: the task {task} is too small to permute. Remove it."
        )
