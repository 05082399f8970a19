"""Runs a batch of jobs in the current process, without Ray."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from brainmgf.execution.jobs import (
    AttributionJob,
    AttributionResult,
    Job,
    JobResult,
    PermutationJob,
    TrainingJob,
)
from brainmgf.planning.outcome import PermutationResult
from trainables.types import Data


@dataclass(frozen=True)
class Processor:
    """The device that a worker trains on."""

    device: str = "cpu"
    is_vectorised: bool = False
    name: str = ""
    error: str = ""  # why the assigned GPU is unusable


CPU = Processor()


def open_gpu() -> Processor:
    """Initialise and check the GPU that Ray assigned to this process."""
    import torch

    from trainables.gpu.device_check import get_gpu_error

    if error := get_gpu_error():
        return Processor(error=f"{error}.")
    return Processor("cuda", is_vectorised=True, name=torch.cuda.get_device_name())


def run_jobs(
    data: Data, jobs: Sequence[Job], processor: Processor = CPU, defer_subfits: bool = False
) -> Iterator[tuple[str, JobResult]]:
    """Yield each job's id and result as it completes.

    With `defer_subfits`, a fit that needs subfits returns a "waiting" result that lists them.
    """
    import torch

    from trainables.inference.attribution import compute_attributions
    from trainables.training.batch_runner import run_batch

    torch.set_num_threads(1)
    device = torch.device(processor.device)
    training_jobs = {job.fit: job for job in jobs if isinstance(job, TrainingJob)}
    fits = list(training_jobs)
    for fit, result in run_batch(
        data, fits, device, processor.is_vectorised, defer_subfits=defer_subfits
    ):
        if not training_jobs[fit].keep_weights:
            result.weights = {}
        yield training_jobs[fit].id, result
    for job in jobs:
        try:
            if isinstance(job, AttributionJob):
                yield (
                    job.id,
                    AttributionResult(compute_attributions(data, job.fit, job.weights, device)),
                )
            elif isinstance(job, PermutationJob):
                start_time, scores = time.perf_counter(), job.compute_scores(data)
                yield job.id, PermutationResult(scores, time.perf_counter() - start_time)
        except Exception:
            yield job.id, job.create_failure(traceback.format_exc())
