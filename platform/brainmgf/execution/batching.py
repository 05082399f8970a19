"""Job queues that form a batch when a worker is ready for one."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from brainmgf.execution.jobs import Job, TrainingJob

MAX_CPU_BATCH_SIZE, MAX_GPU_BATCH_LOAD = 32, 512
FULL_STACK_SIZE = 32  # a smaller stack is bound by kernel launch latency, so none is split below it


class CpuQueue:
    """Batches of decreasing size, so that there are few trials and all workers finish together."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._is_sorted = True

    @property
    def load(self) -> int:
        return len(self._jobs)

    @staticmethod
    def get_job_load(job: Job) -> int:
        return 1

    def add_jobs(self, jobs: Iterable[Job]) -> None:
        self._jobs += jobs
        self._is_sorted = False

    def pop_batch(self, worker_count: int) -> list[Job]:
        """Remove and return the next batch for one of `worker_count` workers."""
        if not self._is_sorted:
            self._jobs, self._is_sorted = _sort_by_descending_cost(self._jobs), True
        batch_count = 2 * worker_count
        window = self._jobs[: batch_count * MAX_CPU_BATCH_SIZE]
        cost_budget = sum(job.cost for job in window) / batch_count
        batch: list[Job] = []
        for job in self._jobs[:MAX_CPU_BATCH_SIZE]:
            cost_budget -= job.cost
            if batch and cost_budget < 0:
                break
            batch.append(job)
        del self._jobs[: len(batch)]
        return batch

    def pop_all(self) -> list[Job]:
        jobs, self._jobs = self._jobs, []
        return jobs


class GpuQueue:
    """Large batches of complete stacks (vectorised models), which a GPU runs concurrently."""

    def __init__(self) -> None:
        self._stacks: dict[Hashable, list[Job]] = defaultdict(list)
        self.load = 0

    @staticmethod
    def get_job_load(job: Job) -> int:
        """In vectorised fits. A user's model is not vectorised and takes as long as a stack."""
        return FULL_STACK_SIZE if isinstance(job, TrainingJob) and job.fit.source else 1

    def add_jobs(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._stacks[_get_stack_key(job)].append(job)
            self.load += self.get_job_load(job)

    def pop_batch(self, worker_count: int) -> list[Job]:
        """Remove and return about 1 / `worker_count` of the queued cost, in complete stacks."""
        stack_costs = {key: sum(job.cost for job in jobs) for key, jobs in self._stacks.items()}
        target_cost = sum(stack_costs.values()) / worker_count
        batch: list[Job] = []
        batch_cost, batch_load = 0.0, 0
        for key in sorted(stack_costs, key=stack_costs.__getitem__, reverse=True):
            jobs = self._stacks[key]
            chunk_count = max(
                min(round(stack_costs[key] / target_cost), len(jobs) // FULL_STACK_SIZE),
                math.ceil(len(jobs) / MAX_GPU_BATCH_LOAD),
            )
            chunk = jobs[: math.ceil(len(jobs) / chunk_count)]
            chunk_cost = stack_costs[key] / chunk_count
            chunk_load = len(chunk) * self.get_job_load(jobs[0])
            if batch and (
                batch_cost + chunk_cost / 2 > target_cost
                or batch_load + chunk_load > MAX_GPU_BATCH_LOAD
            ):
                continue
            batch += chunk
            batch_cost, batch_load = batch_cost + chunk_cost, batch_load + chunk_load
            del jobs[: len(chunk)]
            if not jobs:
                del self._stacks[key]
        self.load -= batch_load
        return batch

    def pop_all(self) -> list[Job]:
        jobs = list(itertools.chain.from_iterable(self._stacks.values()))
        self._stacks.clear()
        self.load = 0
        return jobs


def _get_stack_key(job: Job) -> Hashable:
    """A job that cannot be vectorised is its own key."""
    return job.fit.vectorisation_key if isinstance(job, TrainingJob) and not job.fit.source else job


def _sort_by_descending_cost(jobs: list[Job]) -> list[Job]:
    """Jobs with the same `cache_key` follow the most expensive of them."""
    groups = defaultdict(list)
    for job in sorted(jobs, key=lambda job: -job.cost):
        groups[job.cache_key or job].append(job)
    return list(itertools.chain.from_iterable(groups.values()))
