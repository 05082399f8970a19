"""The sweep's event loop: submit the planned fits, record their results, and extend the plan."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from brainmgf.config.variants import Variant
from brainmgf.errors import SweepError
from brainmgf.execution.jobs import (
    AttributionJob,
    AttributionResult,
    Job,
    PermutationJob,
    TrainingJob,
)
from brainmgf.execution.messages import LogMessage, Message
from brainmgf.planning.design import Design
from brainmgf.planning.outcome import Outcome
from brainmgf.planning.plan import FoldSearch, Plan
from brainmgf.planning.resampling import BatchedPermutations, ResamplingPlan, ResamplingRun
from brainmgf.tracking import records
from brainmgf.tracking.recorder import Recorder
from brainmgf.tracking.store import Store
from brainmgf.utils.progress import Progress
from trainables.types import Data, Fit, Result

_SAVE_ON_INTERRUPT_SECONDS = 6
_PERMUTATIONS_PER_FIT_COST = 500  # closed-form permutations that cost as much as one fit
_MAX_ATTRIBUTIONS_IN_FLIGHT = 200  # each such job carries a checkpoint
_ATTRIBUTION_BACKLOG_LIMIT = 200  # fits in flight; attributions would only queue behind more


class Executor(Protocol):
    def load(self, data: Data, log_path: Path) -> None: ...

    def submit(self, jobs: list[Job]) -> None: ...

    def receive_message(self, timeout: float) -> Message: ...

    def close(self) -> None: ...


class Driver:
    def __init__(self, design: Design, store: Store, study_directory: Path) -> None:
        self.design, self.store, self.plan = design, store, Plan(design)
        # Divergence is deterministic. Other failures may be transient, so they are retried.
        self.outcomes = {
            id: outcome
            for id, outcome in records.get_outcomes(store).items()
            if outcome.status != "failed"
        }
        self.resampling = ResamplingPlan(self.plan, {*filter(store.is_finished, store.runs)})
        self.recorder = Recorder(store, self.plan, self.resampling)
        suffix = " (simulated)" if self.recorder.description["simulated"] else ""
        self.progress = Progress(design.study.name + suffix)
        self.warnings = list[str]()
        self._curves: dict[str, list[float]] = {}
        self._pending_jobs: list[Job] = []
        # Each in-flight job and its result handler, by job id.
        self._in_flight: dict[str, tuple[Job, Callable[[Any], None]]] = {}
        self._planned_fit_ids: set[str] = set()
        self._unattributed_searches = list(self.plan.searches) if design.study.report else []
        self._attributed_fit_ids: set[str] = set()
        self._attribution_count = 0
        initial_fits = self.plan.plan_next_fits(self.outcomes, self._get_loss_curve)
        has_missing_fits = any(fit.id not in self.outcomes for _, fit in initial_fits)
        pending_resampling = (
            self.resampling.count_future_fits() or self.resampling.batched_permutations
        )
        self.recorder.begin_sweep(has_missing_fits or bool(pending_resampling), study_directory)
        self._schedule_fits(initial_fits)
        for permutations in self.resampling.batched_permutations:
            self._enqueue_batched_permutations(permutations)

    def run(self, executor: Executor, log_path: Path) -> None:
        """Run all pending jobs. `executor` is started only if there are any."""
        self._schedule_deferred_jobs()
        if self._in_flight:
            with ExitStack() as stack:
                stack.callback(self._save_completed_fits)
                stack.callback(executor.close)
                executor.load(self.design.cohort.stack_graphs(), log_path)
                stack.callback(self.progress.close)
                self._process_messages(executor)
        self.store.flush_writes()

    def _process_messages(self, executor: Executor) -> None:
        while self._in_flight:
            if self._pending_jobs:
                executor.submit(self._pending_jobs)
                self._pending_jobs = []
            message = executor.receive_message(timeout=1)
            if isinstance(message, LogMessage):
                self._log_message(message)
                continue
            for id, result in message:
                for text in result.log_messages if isinstance(result, Result) else []:
                    self._log_message(LogMessage(text, is_warning=True))
                if id in self._in_flight:  # a retried job may arrive twice
                    job, handler = self._in_flight.pop(id)
                    handler(result)
                    if not isinstance(job, AttributionJob):
                        self.progress.completed_count += 1
            if message:
                if new_fits := self.plan.plan_next_fits(self.outcomes, self._get_loss_curve):
                    self._schedule_fits(new_fits)
                    self.recorder.save_manifest()
                self._schedule_deferred_jobs()
            self.store.raise_error()
            self.progress.update_bar(
                (self.plan.count_future_fits() + self.resampling.count_future_fits()).total()
            )

    def _log_message(self, message: LogMessage) -> None:
        """Log `message`. A warning that several workers send is logged once."""
        if message.is_warning:
            if message.text in self.warnings:
                return
            self.warnings.append(message.text)
        self.progress.log_message(message.text)

    def _schedule_fits(self, planned_fits: list[tuple[FoldSearch, Fit]]) -> None:
        for search, fit in planned_fits:
            if fit.id in self._planned_fit_ids:  # two variants may share a fit
                continue
            self._planned_fit_ids.add(fit.id)
            if fit.id in self.outcomes:
                self.recorder.adopt_fit(search, fit)
            else:
                job = make_job(self.design, fit.id, search.variant, fit, _describe_fold(search))
                self._enqueue_job(job, partial(self._handle_fit_result, search, fit))

    def _schedule_deferred_jobs(self) -> None:
        """Enqueue resampling fits and attributions, up to their in-flight limits."""
        for run, fit in self.resampling.start_pending_runs(len(self._in_flight)):
            self._enqueue_resampling_fit(run, fit)
        if self._unattributed_searches and not self._in_flight:
            self.store.flush_writes()  # attributions read their checkpoints from the store
        if len(self._in_flight) - self._attribution_count < _ATTRIBUTION_BACKLOG_LIMIT:
            self._unattributed_searches = [
                s for s in self._unattributed_searches if not self._schedule_attributions(s)
            ]

    def _schedule_attributions(self, search: FoldSearch) -> bool:
        """Enqueue attributions for the selected fits of `search`. Return False if not ready."""
        if self._attribution_count >= _MAX_ATTRIBUTIONS_IN_FLIGHT or not search.is_done(
            self.outcomes
        ):
            return False
        selected_fits = search.get_selected_fits(self.outcomes)
        if not all(self.store.is_finished(fit.id) for fit in selected_fits):
            return False
        for fit in selected_fits:
            if fit.id not in self._attributed_fit_ids and not self.recorder.is_explained(fit):
                weights = records.read_arrays(self.store, fit.id, records.CHECKPOINT)
                self._attributed_fit_ids.add(fit.id)
                self._attribution_count += 1
                training_job = make_job(
                    self.design, fit.id, search.variant, fit, _describe_fold(search)
                )
                job = AttributionJob.from_training_job(training_job, weights)
                self._enqueue_job(job, partial(self._handle_attribution_result, search, fit))
        return True

    def _enqueue_job(self, job: Job, handler: Callable[[Any], None]) -> None:
        self._pending_jobs.append(job)
        self._in_flight[job.id] = job, handler
        if not isinstance(job, AttributionJob):
            self.progress.submitted_count += 1

    def _enqueue_resampling_fit(self, run: ResamplingRun, fit: Fit) -> None:
        job = make_job(self.design, f"{run.key} {fit.id}", run.variant, fit, run.name)
        job.keep_weights = False
        self._enqueue_job(job, partial(self._handle_resampling_result, run, fit))

    def _enqueue_batched_permutations(self, permutations: BatchedPermutations) -> None:
        variant, scorer = permutations.variant, permutations.scorer
        template_fit = next(s for s in self.plan.searches if s.variant is variant).fits[0]
        fit_cost = make_job(self.design, template_fit.id, variant, template_fit).cost
        job = PermutationJob(
            id=permutations.key,
            cost=fit_cost
            * len(scorer.folds)
            * max(1, scorer.permutation_count / _PERMUTATIONS_PER_FIT_COST),
            variant=f"the permutations of {variant.name}",
            description=f"task {permutations.task}",
            compute_scores=scorer,
        )
        self._enqueue_job(job, partial(self.recorder.log_batched_permutations, permutations))

    def _handle_fit_result(self, search: FoldSearch, fit: Fit, result: Result) -> None:
        self.outcomes[fit.id] = outcome = Outcome.from_result(fit, result)
        if self.design.study.search.method != "grid":
            self._curves[fit.id] = result.curves.get("valid_loss", [])
        self.recorder.log_fit(search, fit, result, outcome)

    def _handle_resampling_result(self, run: ResamplingRun, fit: Fit, result: Result) -> None:
        next_fits, is_complete = self.resampling.record_result(run, fit, result)
        for next_fit in next_fits:
            self._enqueue_resampling_fit(run, next_fit)
        if is_complete:
            self.recorder.log_resampling_run(run)

    def _handle_attribution_result(
        self, search: FoldSearch, fit: Fit, result: AttributionResult
    ) -> None:
        self._attribution_count -= 1
        if not result.error:
            self.recorder.log_explanation(fit, result.arrays)
        else:
            cause = result.error.strip().splitlines()[-1]
            self.warnings.append(f"{search.variant.name} could not be explained: {cause}")

    def _get_loss_curve(self, fit_id: str) -> list[float]:
        if fit_id not in self._curves:
            self._curves[fit_id] = records.read_result(self.store, fit_id)["curves"].get(
                "valid_loss", []
            )
        return self._curves[fit_id]

    def _save_completed_fits(self) -> None:
        """Flush completed fits to the store, also after an exception or an interrupt."""
        try:
            if self.design.study.search.method != "grid" and self.progress.completed_count:
                self.recorder.save_manifest(force=True)
            self.store.flush_writes(_SAVE_ON_INTERRUPT_SECONDS)
        except SweepError:
            if self._in_flight:
                return  # do not mask the exception that stopped the loop
            raise


def make_job(
    design: Design, id: str, variant: Variant, fit: Fit, location: str = ""
) -> TrainingJob:
    """Return `fit` with its scheduling metadata. `location` names its fold or resampling run."""
    size = sum(design.cohort.get_first_graph(m).node_count ** 1.5 for m in fit.modalities) or 1
    epochs = fit.settings.get("epochs", 5)
    if fit.settings.get("patience"):
        epochs = min(epochs, 4 * fit.settings["patience"])
    # An outer training set's tangent space takes seconds to fit, so a worker caches it.
    uses_tangent = variant.model.uses_tangent or fit.settings.get("features") == "tangent"
    searched_settings = [
        f"{name} {fit.settings[name]}" for name in variant.space if name in fit.settings
    ]
    return TrainingJob(
        id=id,
        fit=fit,
        cost=variant.model.cost * size * len(fit.split.train) * epochs,
        cache_key=hash(fit.split.outer_train) if uses_tangent else None,
        prefers_gpu=variant.model.on_gpu,
        trains_network=variant.model.trained,
        variant=variant.name,
        description=", ".join([location, *searched_settings]),
    )


def _describe_fold(search: FoldSearch) -> str:
    fold = search.fold
    return f"task {fold.task}, repeat {fold.repeat}, fold {fold.number}"
