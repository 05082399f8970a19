"""Count the fits per vectorised model, from the plan and the dispatcher alone. It needs no GPU.

No network is trained: the GPUs complete their batches in turn, with random validation scores. A real
GPU may split a vectorised model to fit its memory; `stack` in fits.csv holds the actual size.
"""

import argparse
from collections import Counter, deque

import numpy as np
from common import BENCHMARK_DIRECTORY, print_row

from brainmgf.commands.sweep import make_job
from brainmgf.config.loader import load_study
from brainmgf.execution.capacity import Capacity, Resources
from brainmgf.execution.dispatcher import Dispatcher
from brainmgf.execution.jobs import TrainingJob
from brainmgf.execution.messages import ExecutionOptions, LogMessage, WorkerInfo
from brainmgf.execution.runner import run_jobs
from brainmgf.planning.design import Design
from brainmgf.planning.outcome import Outcome
from brainmgf.planning.plan import Plan
from brainmgf.planning.stages import make_design
from trainables.types import Result

TPE = {
    "variants": ["brain_mgf"],
    "search": {"method": "tpe", "space": "wide", "trials": 24},
}
CASES = [("ablations.yaml", {}, 1), ("ablations.yaml", {}, 8)]
CASES += [("TPE over `wide`", TPE, 1), ("TPE over `wide`", TPE, 8)]
CASES += [("graph experts", {"variants": [{"name": "brain_mgf_plus", "branches": "graph"}]}, 1)]


def simulate_gpu_batches(design: Design, gpus: int) -> list[list[TrainingJob]]:
    """Return every batch that a sweep gives to a GPU, on a machine with eight cores per GPU."""
    plan, data, rng = Plan(design), design.cohort.stack_graphs(), np.random.default_rng(0)
    fits, outcomes, messages, running, batches, current_time = {}, {}, [], deque(), [], 0
    capacity = Capacity(Resources(8 * gpus, gpus))
    dispatcher = Dispatcher(ExecutionOptions(), capacity, messages.append, lambda: current_time)

    def simulate_result(job: TrainingJob) -> Result:
        if job.trains_network and not job.prefers_gpu and job.fit.subfit_results is None:
            return next(run_jobs(data, [job], defer_subfits=True))[1]  # it lists its graph experts
        return Result(valid=rng.uniform(size=len(job.fit.split.valid)).tolist())

    while True:
        for completed_jobs in [
            message for message in messages if not isinstance(message, LogMessage)
        ]:
            outcomes |= {
                fit_id: Outcome.from_result(fits[fit_id], result)
                for fit_id, result in completed_jobs
            }
            dispatcher.acknowledged_count += 1
        messages.clear()
        for search, fit in plan.plan_next_fits(outcomes, lambda _: []):
            if fits.setdefault(fit.id, fit) is fit:
                dispatcher.submit_jobs([make_job(design, fit.id, search.variant, fit)])
        if len(outcomes) == len(fits):
            return batches
        for worker in list(iter(dispatcher.request_worker, None)):
            dispatcher.register_worker(worker, WorkerInfo("simulated"))
        for worker, batch in dispatcher.assign_batches():
            if worker.resource == "GPU":
                running.append((worker, batch))
                batches.append(batch)
            else:  # CPU batches are assumed to complete first
                running.appendleft((worker, batch))
        if running:
            worker, batch = running.popleft()
            dispatcher.complete_jobs(worker, [(job.id, simulate_result(job)) for job in batch])
        else:
            current_time += 1


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_row(
        "study", "GPUs", "networks", "batches", "vectorised models", "smallest", "mean", "largest"
    )
    for name, overrides, gpus in CASES:
        design = make_design(
            *load_study(BENCHMARK_DIRECTORY.parent / "ablations.yaml", None, overrides)
        )
        batches = simulate_gpu_batches(design, gpus)
        sizes = [
            size
            for batch in batches
            for size in Counter(job.fit.vectorisation_key for job in batch).values()
        ]
        counts = sum(sizes), len(batches), len(sizes)
        print_row(name, gpus, *counts, min(sizes), float(np.mean(sizes)), max(sizes))
