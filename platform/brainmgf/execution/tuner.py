"""Runs batches as Ray Tune trials. Runs in the Tune process.

Tune places each trial, requests nodes for it from the autoscaler, reuses actors and restarts
failed trials. A trial receives its batch after it starts, so a batch includes every job that
became ready meanwhile, and an actor stays alive between search rounds.
"""

import contextlib
import pickle
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from brainmgf.errors import InputError, SweepError
from brainmgf.execution.cluster import Cluster, LivenessCheck
from brainmgf.execution.dispatcher import Dispatcher, Worker
from brainmgf.execution.jobs import Job
from brainmgf.execution.messages import WorkerInfo
from brainmgf.execution.trainable import Batch, BatchTrainable, WorkerContext, WorkerExit

# New jobs, or the number of reports that the driver has processed.
Inbox = queue.SimpleQueue[list[Job] | int]

_POLL_INTERVAL_SECONDS = 1


@dataclass(eq=False)
class _TrialState:
    worker: Worker
    trial: Any = None  # set when Tune adds the trial
    mailbox_key: str | None = None  # set while the trial can receive a message
    is_released: bool = False
    is_restarting: bool = False


class BatchScheduler(FIFOScheduler):
    """Passes trial events to the dispatcher, and ends a trial when its batch is complete."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        cluster: Cluster,
        inbox: Inbox,
        mailbox: Any,
        send_error: Callable[[Exception], None],
    ) -> None:
        super().__init__()
        self._dispatcher, self._cluster, self._inbox = dispatcher, cluster, inbox
        self._mailbox, self._send_error = mailbox, send_error
        self._states: dict[str, _TrialState] = {}  # of live trials, by trial id
        self._reusable_worker: Worker | None = None  # its actor is in Tune's cache
        self._successor: _TrialState | None = None  # the trial that takes that actor
        self._started: list[tuple[Worker, WorkerInfo]] = []
        self._failed_trial_ids: set[str] = set()
        self._liveness_checks: dict[Worker, LivenessCheck] = {}
        self._cancelled_resources: set[str] = set()
        self._last_poll_time = 0.0

    def __getstate__(self) -> dict[str, Any]:
        """Tuner pickles its arguments for `Tuner.restore`. A sweep resumes from MLflow instead."""
        return {}

    def create_trial_config(self, trial_id: str) -> dict[str, str] | None:
        """Return the config of a new trial, or None if none is needed now."""
        if worker := self._reusable_worker:
            self._reusable_worker = None
            self._successor = self._states[trial_id] = _TrialState(worker)
            return {"resource": worker.resource}
        while (worker := self._dispatcher.request_worker()) is None:
            if self._states:
                return None
            # Without a live trial, Tune would sleep for a second after each None.
            self._process_events(_POLL_INTERVAL_SECONDS)
        self._states[trial_id] = _TrialState(worker)
        return {"resource": worker.resource}

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._states[trial.trial_id].trial = trial

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        state = self._states[trial.trial_id]
        worker = state.worker
        if "worker_info" in result:
            state.mailbox_key = result["mailbox_key"]
            self._started.append((worker, result["worker_info"]))
            return self.CONTINUE
        self._dispatcher.complete_jobs(worker, result["results"])
        result["results"].clear()  # Tune would retain these weights in the trial's last result
        if result["is_exiting"]:
            state.is_restarting = True
            self._dispatcher.suspend_worker(worker)
            return self.CONTINUE
        if worker.jobs or not self._would_keep_actor(worker.resource):
            return self.CONTINUE
        self._dispatcher.suspend_worker(worker)
        self._reusable_worker = self._states.pop(trial.trial_id).worker
        return self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        state = self._states[trial.trial_id]
        if not (state.is_released or state.is_restarting):
            print(f"Trial {trial.trial_id}: {Path(trial.error_file).read_text(errors='replace')}")
        state.mailbox_key, state.is_restarting = None, False
        self._failed_trial_ids.add(trial.trial_id)
        failed = self._dispatcher.record_failure(state.worker)
        if failed.info and failed.jobs:
            self._liveness_checks[failed] = self._cluster.start_liveness_check(failed.info.node_id)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Tune calls this in every iteration, and offers the returned trial a cached actor first."""
        self._process_events()
        self._cancel_unneeded_retries(tune_controller)
        self._send_batches()
        if not self._has_active_trial() and not self._dispatcher.has_queued_jobs:
            self._process_events(_POLL_INTERVAL_SECONDS)  # Tune's own wait ignores the inbox
            self._send_batches()
        self._release_surplus_workers(tune_controller)
        successor, self._successor = self._successor, None
        return successor.trial if successor else None

    def _would_keep_actor(self, resource: str) -> bool:
        """Whether Tune would cache the actor of a finished trial that requested `resource`.

        It discards the actor if only trials for another resource are pending, and it counts a
        cancelled trial as pending. The running trial then takes a further batch instead.
        """
        pending_resources = {
            state.worker.resource
            for state in self._states.values()
            if state.trial.status == Trial.PENDING
        }
        if resource in pending_resources:
            return True
        return not pending_resources and self._cancelled_resources <= {resource}

    def _has_active_trial(self) -> bool:
        return any(
            state.worker.jobs or not state.worker.is_ready or state.is_released
            for state in self._states.values()
        )

    def _process_events(self, timeout: float = 0) -> None:
        """Every error that ends the sweep is raised here, as Tune wraps those of other hooks."""
        with contextlib.suppress(queue.Empty):
            while True:
                message, timeout = self._inbox.get(timeout=timeout), 0
                if isinstance(message, int):
                    self._dispatcher.acknowledged_count = message
                else:
                    self._dispatcher.submit_jobs(message)
        try:
            self._dispatcher.check_startup_failures()
            while self._started:
                self._dispatcher.register_worker(*self._started.pop(0))
        except (InputError, SweepError) as error:
            self._send_error(error)  # now, since Tune first waits for every trial to stop
            raise
        for failed, check in list(self._liveness_checks.items()):
            if (is_alive := check()) is not None:
                del self._liveness_checks[failed]
                self._dispatcher.retry_jobs(failed, is_node_lost=not is_alive)
        if time.monotonic() - self._last_poll_time > _POLL_INTERVAL_SECONDS:
            self._last_poll_time = time.monotonic()
            self._dispatcher.update_capacity(self._cluster.get_capacity())
            self._dispatcher.report_stalls()

    def _send_batches(self) -> None:
        for worker, jobs in self._dispatcher.assign_batches():
            self._send_message(self._get_state(worker), Batch(jobs, self._dispatcher.uses_gpus))

    def _cancel_unneeded_retries(self, tune_controller: Any) -> None:
        """Runs before Tune requests resources for the failed trials that it has requeued."""
        while self._failed_trial_ids:
            trial_id = self._failed_trial_ids.pop()
            state = self._states[trial_id]
            if state.trial.status == Trial.ERROR or not self._dispatcher.has_worker(state.worker):
                self._dispatcher.remove_worker(state.worker)
                tune_controller.stop_trial(self._states.pop(trial_id).trial)

    def _release_surplus_workers(self, tune_controller: Any) -> None:
        for worker in self._dispatcher.remove_surplus_workers():
            self._get_state(worker).is_released = True
            print(f"Releasing an idle {worker.resource} worker")
        for state in [state for state in self._states.values() if state.is_released]:
            if state.trial.status == Trial.PENDING:
                self._cancelled_resources.add(state.worker.resource)
                tune_controller.stop_trial(self._states.pop(state.trial.trial_id).trial)
            elif state.mailbox_key:
                self._send_message(state, WorkerExit())
                state.mailbox_key = None

    def _get_state(self, worker: Worker) -> _TrialState:
        return next(state for state in self._states.values() if state.worker is worker)

    def _send_message(self, state: _TrialState, message: Batch | WorkerExit) -> None:
        ray.get(self._mailbox.put_message.remote(state.mailbox_key, pickle.dumps(message)))


class BatchSearcher(Searcher):
    """Suggests a trial for each batch. The hyperparameter search itself is in the plan."""

    def __init__(self, scheduler: BatchScheduler) -> None:
        super().__init__(metric="done", mode="max")
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> dict[str, str] | None:
        return self._scheduler.create_trial_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`BatchScheduler` has already processed the results."""

    def save(self, checkpoint_path: str) -> None:
        """There is no state to save: a sweep resumes from MLflow."""


def run_trials(scheduler: BatchScheduler, context: WorkerContext, storage_path: str) -> None:
    """Run trials until the process is killed."""
    tune.Tuner(
        tune.with_parameters(BatchTrainable, context=context),
        tune_config=tune.TuneConfig(
            search_alg=BatchSearcher(scheduler),
            scheduler=scheduler,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="batches",
            storage_path=storage_path,
            # The dispatcher limits crashes per job, so that lost nodes count against nothing.
            failure_config=tune.FailureConfig(max_failures=-1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
