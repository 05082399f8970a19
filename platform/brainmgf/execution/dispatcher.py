"""Decides how many trials to run and which batch each receives. It does not import Ray."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from brainmgf.errors import InputError, SweepError
from brainmgf.execution.batching import FULL_STACK_SIZE, MAX_GPU_BATCH_LOAD, CpuQueue, GpuQueue
from brainmgf.execution.capacity import Capacity
from brainmgf.execution.jobs import Job, JobResult, TrainingJob
from brainmgf.execution.messages import ExecutionOptions, LogMessage, Message, Report, WorkerInfo
from brainmgf.execution.status_messages import format_start_message, format_waiting_message
from brainmgf.execution.stragglers import StragglerDetector
from trainables.training.subfits import SubfitResolver
from trainables.types import Result

Resource = Literal["CPU", "GPU"]

_MAX_CRASH_COUNT = 3
_BATCH_FILL_TIMEOUT_SECONDS = 2  # how long an idle GPU waits for larger stacks
_IDLE_TIMEOUT_SECONDS = 15  # longer than the gap between search rounds
_WAITING_MESSAGE_INTERVAL_SECONDS = 300


@dataclass(eq=False)
class Worker:
    """A Tune actor, requested or running. It runs one trial after another."""

    resource: Resource
    last_activity_time: float
    info: WorkerInfo | None = None  # None until the actor has started
    is_ready: bool = False  # whether a trial on it can receive a batch
    jobs: dict[str, Job] = field(default_factory=dict)  # the incomplete jobs of its batch
    report_count: int = 0  # the dispatcher's count when this worker last completed a job

    @property
    def running_jobs(self) -> list[Job]:
        """A GPU runs its batch concurrently, and a CPU in order."""
        return list(self.jobs.values())[: None if self.resource == "GPU" else 1]


@dataclass
class _DeviceGroup:
    """The jobs and workers of one resource type."""

    queue: CpuQueue | GpuQueue
    workers: list[Worker] = field(default_factory=list)
    isolation_queue: deque[list[Job]] = field(default_factory=deque)  # batches that may crash
    load: int = 0  # of queued and running jobs
    target_worker_count: int = 0
    next_waiting_message_time: float = 0

    @property
    def has_queued_jobs(self) -> bool:
        return bool(self.isolation_queue or self.queue.load)

    @property
    def is_stalled(self) -> bool:
        """Workers have been requested for queued jobs, and none has started."""
        has_started = any(worker.info for worker in self.workers)
        return self.has_queued_jobs and bool(self.workers) and not has_started


class Dispatcher:
    """Uses at most one worker per core and one per GPU. `send` passes a message to the driver."""

    def __init__(
        self,
        options: ExecutionOptions,
        capacity: Capacity,
        send: Callable[[Message], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._options, self._send, self._clock = options, send, clock
        self._cpu, self._gpu = _DeviceGroup(CpuQueue()), _DeviceGroup(GpuQueue())
        self._groups: dict[Resource, _DeviceGroup] = {"GPU": self._gpu, "CPU": self._cpu}
        self._subfits, self._stragglers = SubfitResolver(), StragglerDetector()
        self._report_count = 0
        self.acknowledged_count = 0  # reports that the driver has processed
        self._gpu_fill_start_time = 0.0
        self._startup_failure_count = self._peak_worker_count = 0
        self._gpu_errors: list[str] = []  # one per unusable GPU
        self._lost_nodes: set[str] = set()
        self._has_started = self._has_networks = self.uses_gpus = False
        self.update_capacity(capacity)
        if options.device == "cuda" and not self.uses_gpus:
            # A cluster that has no nodes yet may still get GPUs.
            if capacity.current.cores or capacity.maximum.cores:
                cause = "the cluster has no GPU and can start none"
                raise InputError(
                    f"--device cuda: {cause if options.address else 'this machine has no GPU'}. "
                    "Check that nvidia-smi lists one, or leave --device out to train on CPUs."
                )
            self.uses_gpus = True

    @property
    def has_queued_jobs(self) -> bool:
        return self._cpu.has_queued_jobs or self._gpu.has_queued_jobs

    def update_capacity(self, capacity: Capacity) -> None:
        gpu_count = capacity.current.gpus - len(self._gpu_errors)
        if self._options.workers:
            gpu_count = min(gpu_count, self._options.workers)
        self._reported_capacity = capacity
        self._capacity = replace(capacity, current=replace(capacity.current, gpus=gpu_count))
        if self._capacity.has_gpus and self._options.device != "cpu" and not self.uses_gpus:
            self.uses_gpus = True
            self._reassign_queued_jobs(self._cpu)
            if self._has_started:
                self._send(LogMessage("A GPU has joined the cluster, so networks now train on it."))

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        self._has_networks |= any(job.needs_network for job in jobs)
        self._enqueue_jobs(jobs)
        self._send_start_message()

    def request_worker(self) -> Worker | None:
        """Add and return a worker if the queued jobs need another one."""
        self._update_target_counts()
        for resource, group in self._groups.items():
            is_needed = group.has_queued_jobs or not self._has_started
            if is_needed and len(group.workers) < group.target_worker_count:
                if not group.workers:
                    group.next_waiting_message_time = self._clock()
                group.workers.append(Worker(resource, self._clock()))
                self._peak_worker_count = max(self._peak_worker_count, len(group.workers))
                return group.workers[-1]
        return None

    def register_worker(self, worker: Worker, info: WorkerInfo) -> None:
        """Record that a trial has started. Raises InputError if `info` has a fatal error."""
        self._startup_failure_count = 0
        if info.version_error:
            raise InputError(info.version_error)
        worker.info, worker.is_ready, worker.last_activity_time = info, True, self._clock()
        if info.gpu_error:
            self._exclude_gpu(worker, info)
        self._send_start_message()

    def assign_batches(self) -> Iterator[tuple[Worker, list[Job]]]:
        """Give batches to the oldest workers only, so that surplus ones reach the idle timeout."""
        self._update_target_counts()
        for group in self._groups.values() if self._has_started else ():
            started_workers = [worker for worker in group.workers if worker.info]
            for worker in started_workers[: group.target_worker_count]:
                is_idle = worker.is_ready and not worker.jobs
                if is_idle and group.has_queued_jobs and (batch := self._pop_batch(worker)):
                    worker.jobs = {job.id: job for job in batch}
                    worker.last_activity_time = self._clock()
                    yield worker, batch

    def complete_jobs(self, worker: Worker, results: Report) -> None:
        completed = [(worker.jobs.pop(job_id), result) for job_id, result in results]
        self._report_results(self._groups[worker.resource], completed)
        worker.last_activity_time, worker.report_count = self._clock(), self._report_count

    def suspend_worker(self, worker: Worker) -> None:
        """Requeue the worker's incomplete jobs, and give it no batch until it registers again."""
        if worker.jobs:
            self._groups[worker.resource].queue.add_jobs(worker.jobs.values())
        worker.is_ready, worker.jobs = False, {}

    def record_failure(self, worker: Worker) -> Worker:
        """Reset a worker whose actor died, and return a copy of its last state for `retry_jobs`.

        The worker is removed if there are no jobs to restart it for.
        """
        failed = replace(worker)
        if worker.info is None:
            self._startup_failure_count += 1
        if not worker.jobs and not self._groups[worker.resource].has_queued_jobs:
            self.remove_worker(worker)
        worker.info, worker.is_ready, worker.jobs = None, False, {}
        worker.last_activity_time = self._clock()
        return failed

    def retry_jobs(self, failed: Worker, is_node_lost: bool) -> None:
        """Requeue a failed worker's jobs, and bisect those that may have crashed it."""
        group = self._groups[failed.resource]
        candidates = [] if is_node_lost else failed.running_jobs
        group.queue.add_jobs(list(failed.jobs.values())[len(candidates) :])
        if len(candidates) > 1:
            middle = len(candidates) // 2
            group.isolation_queue += [candidates[:middle], candidates[middle:]]
        elif candidates:
            (job,) = candidates
            job.crash_count += 1
            if job.crash_count < _MAX_CRASH_COUNT:
                group.isolation_queue.append(candidates)
            else:
                error = f"its worker died {job.crash_count} times, perhaps for lack of memory"
                self._report_results(group, [(job, job.create_failure(f"{error}; see sweep.log"))])
        elif failed.info and (name := failed.info.node_name) not in self._lost_nodes:
            self._lost_nodes.add(name)
            self._send(
                LogMessage(f"The node {name} was lost. Its unfinished fits will be retried.")
            )

    def check_startup_failures(self) -> None:
        """Raises SweepError after more consecutive startup failures than lost nodes would explain."""
        if self._startup_failure_count > _MAX_CRASH_COUNT * self._peak_worker_count:
            raise SweepError("The workers crash at startup; sweep.log has the cause.")

    def has_worker(self, worker: Worker) -> bool:
        return worker in self._groups[worker.resource].workers

    def remove_worker(self, worker: Worker) -> None:
        if self.has_worker(worker):
            self._groups[worker.resource].workers.remove(worker)

    def remove_surplus_workers(self) -> list[Worker]:
        """Remove and return the idle workers that prevent a cluster from scaling down."""
        surplus: list[Worker] = []
        for group in self._groups.values() if self._options.address else ():
            needed_count = group.target_worker_count if group.has_queued_jobs else 0
            idle_workers = [
                worker
                for worker in reversed(group.workers)
                if not worker.jobs
                and self._clock() - worker.last_activity_time > _IDLE_TIMEOUT_SECONDS
            ]
            idle_workers.sort(key=lambda worker: worker.info is not None)
            surplus += idle_workers[: max(0, len(group.workers) - needed_count)]
        for worker in surplus:
            self.remove_worker(worker)
        return surplus

    def report_stalls(self) -> None:
        """Tell the user about long-running jobs, and about workers that have not started."""
        now = self._clock()
        for worker in self._gpu.workers + self._cpu.workers:
            if worker.info and worker.jobs:
                elapsed_seconds, name = now - worker.last_activity_time, worker.info.node_name
                if text := self._stragglers.get_warning(worker.running_jobs, elapsed_seconds, name):
                    self._send(LogMessage(text))
        group = self._gpu if self._gpu.is_stalled else self._cpu
        if self._options.address and group.is_stalled and now >= group.next_waiting_message_time:
            elapsed_seconds = now - group.workers[0].last_activity_time
            if text := format_waiting_message(
                self._capacity, group is self._gpu, len(group.workers), elapsed_seconds
            ):
                self._send(LogMessage(text))
                group.next_waiting_message_time = now + _WAITING_MESSAGE_INTERVAL_SECONDS

    def _pop_batch(self, worker: Worker) -> list[Job]:
        group = self._groups[worker.resource]
        if group.isolation_queue:
            return group.isolation_queue.popleft()
        if group is self._cpu:
            return group.queue.pop_batch(group.target_worker_count)
        busy_count = sum(bool(other.jobs) for other in group.workers)
        if busy_count >= group.target_worker_count:
            return []
        # More jobs may follow from unacknowledged reports, or from the results of other GPUs.
        expects_jobs = self.acknowledged_count < worker.report_count or (
            busy_count and group.queue.load < FULL_STACK_SIZE
        )
        deadline = (
            max(worker.last_activity_time, self._gpu_fill_start_time) + _BATCH_FILL_TIMEOUT_SECONDS
        )
        if expects_jobs and group.queue.load < MAX_GPU_BATCH_LOAD and self._clock() < deadline:
            return []
        return group.queue.pop_batch(group.target_worker_count - busy_count)

    def _enqueue_jobs(self, jobs: Sequence[Job]) -> None:
        if not self._gpu.queue.load:
            self._gpu_fill_start_time = self._clock()
        for job in jobs:
            group = self._gpu if job.prefers_gpu and self.uses_gpus else self._cpu
            group.queue.add_jobs([job])
            group.load += group.queue.get_job_load(job)

    def _reassign_queued_jobs(self, group: _DeviceGroup) -> None:
        """Call this after `uses_gpus` has changed."""
        group.load -= group.queue.load
        self._enqueue_jobs(group.queue.pop_all())

    def _report_results(self, group: _DeviceGroup, results: list[tuple[Job, JobResult]]) -> None:
        """Subjobs are queued here, and only the result of their parent reaches the driver."""
        report: Report = []
        for job, result in results:
            group.load -= group.queue.get_job_load(job)
            if isinstance(job, TrainingJob) and isinstance(result, Result):
                next_fits, completed = self._subfits.record_result(job.fit, result)
                self._enqueue_jobs((job.parent or job).create_subjobs(next_fits))
                if completed is None:
                    continue
            report.append((job.id, result))
        if report:
            self._report_count += 1
            self._send(report)

    def _update_target_counts(self) -> None:
        gpu_count = self._capacity.count_gpu_workers(self._gpu.load)
        if self._is_probing_gpus:
            gpu_count = self._capacity.current.gpus
        self._gpu.target_worker_count = gpu_count
        self._cpu.target_worker_count = self._capacity.count_cpu_workers(
            self._cpu.load, gpu_count if self.uses_gpus else None
        )

    @property
    def _is_probing_gpus(self) -> bool:
        """On one machine, GPUs are used only after a worker has found one of them usable."""
        is_undecided = self.uses_gpus and self._has_networks and not self._has_started
        return is_undecided and not self._options.address

    def _exclude_gpu(self, worker: Worker, info: WorkerInfo) -> None:
        """The worker's trial stays idle, so that Ray assigns its GPU to no other trial."""
        if self._options.address:
            raise InputError(
                f"the node {info.node_name} cannot train on its GPU: {info.gpu_error} "
                "Or pass --device cpu to train on the cluster's CPUs."
            )
        self.remove_worker(worker)
        self._gpu_errors.append(info.gpu_error)
        self.update_capacity(self._reported_capacity)
        if self._has_started:
            self._send_gpu_warning(info.gpu_error)
        if self._capacity.has_gpus:
            return
        if self._options.device == "cuda":
            raise InputError(f"--device cuda: {info.gpu_error}")
        self.uses_gpus = False
        self._reassign_queued_jobs(self._gpu)

    def _send_start_message(self) -> None:
        """Send the sweep's first line, once it is known whether GPUs are used."""
        gpu_names = [worker.info.gpu_name for worker in self._gpu.workers if worker.info]
        if self._has_started or (self._is_probing_gpus and not gpu_names):
            return
        self._has_started = True
        uses_gpus = self.uses_gpus and self._has_networks
        text = format_start_message(
            self._capacity, bool(self._options.address), uses_gpus, next(iter(gpu_names), "")
        )
        if self._gpu_errors and not uses_gpus:
            text += f" Its GPU cannot be used: {self._gpu_errors[0]}"
            self._send(LogMessage(text, is_warning=True))
            return
        self._send(LogMessage(text))
        for error in self._gpu_errors:
            self._send_gpu_warning(error)

    def _send_gpu_warning(self, error: str) -> None:
        self._send(LogMessage(f"A GPU is excluded: {error}", is_warning=True))
