"""The Tune trainable: a trial runs one batch of jobs, and its actor is reused by the next trial."""

import gc
import importlib
import os
import pickle
import queue
import socket
import sys
import threading
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from threadpoolctl import threadpool_limits

from brainmgf.execution import runner
from brainmgf.execution.jobs import Job, JobResult
from brainmgf.execution.memory import MemoryMonitor, get_private_memory_bytes
from brainmgf.execution.messages import WorkerInfo
from brainmgf.execution.versions import format_node_name, format_version_error, get_versions
from brainmgf.utils.processes import SINGLE_THREAD_ENVIRONMENT, close_stdin, redirect_output
from trainables.types import Data, Result


@dataclass(frozen=True)
class WorkerContext:
    """What every actor receives at startup."""

    graphs: ray.ObjectRef[Data]
    mailbox: Any  # a handle to the Mailbox actor
    driver_versions: dict[str, str] | None  # on a cluster
    log_path: Path | None  # on one machine; a cluster's workers log through Ray


@dataclass(frozen=True)
class Batch:
    jobs: list[Job]
    defer_subfits: bool


class WorkerExit(Exception):
    """Ends the actor deliberately. Tune may keep the actor of a trial that ends normally."""


class BatchTrainable(tune.Trainable):
    """Trains in a background thread, so that training does not wait for Tune to take a result.

    A trial's first step returns `worker_info` and `mailbox_key`. Its later steps wait for a
    `Batch` under that key and return the `results` of its jobs as they complete.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # A GPU trial reserves no core, or CPU trials could prevent it from starting.
        return tune.PlacementGroupFactory([{config["resource"]: 1}])

    def setup(self, config: dict[str, Any], **parameters: WorkerContext) -> None:
        context = parameters["context"]
        close_stdin()
        if context.log_path:
            redirect_output(context.log_path)
        os.environ.update(SINGLE_THREAD_ENVIRONMENT)
        threadpool_limits(1)
        self._mailbox = context.mailbox
        self._data = ray.get(context.graphs)  # read-only views of the node's single copy
        self._processor, self._info = _initialise_worker(config["resource"], context)
        self._batches: queue.SimpleQueue[Batch] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[str, JobResult] | WorkerExit] = queue.SimpleQueue()
        self._mailbox_key: str | None = None
        self._remaining_count = 0
        self._exit: WorkerExit | None = None
        threading.Thread(target=self._run_batches, daemon=True).start()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._mailbox_key = None
        return True

    def step(self) -> dict[str, Any]:
        if self._exit:
            raise self._exit
        if self._mailbox_key is None:
            # Not the trial id, under which a crashed attempt may still have a pending read.
            self._mailbox_key = uuid.uuid4().hex
            return {"worker_info": self._info, "mailbox_key": self._mailbox_key}
        if not self._remaining_count:
            message = pickle.loads(ray.get(self._mailbox.get_message.remote(self._mailbox_key)))
            if isinstance(message, WorkerExit):
                raise message
            self._remaining_count = len(message.jobs)
            print(
                f"Trial {self.trial_id}: batch size {len(message.jobs)}, "
                f"{self.config['resource']} worker {os.getpid()} on {self._info.node_name}"
            )
            self._batches.put(message)
        items = [self._results.get()]
        while not self._results.empty():
            items.append(self._results.get())
        if isinstance(items[-1], WorkerExit):
            self._exit = items[-1]
            items.pop()
        self._remaining_count -= len(items)
        return {"results": items, "is_exiting": self._exit is not None}

    def _run_batches(self) -> None:
        monitor = MemoryMonitor()
        try:
            while True:
                batch = self._batches.get()
                results = runner.run_jobs(
                    self._data, batch.jobs, self._processor, batch.defer_subfits
                )
                for count, (job_id, result) in enumerate(results, 1):
                    if isinstance(result, Result):
                        result.node = self._info.node_name
                    sys.stdout.flush()
                    self._results.put((job_id, result))
                    # A vectorised batch trains concurrently, so a restart within it loses work.
                    can_restart = not self._processor.is_vectorised or count == len(batch.jobs)
                    if can_restart and (growth := monitor.check_growth(get_private_memory_bytes())):
                        print(f"Restarting worker {os.getpid()}: its {growth}")
                        self._results.put(WorkerExit())
                        return
        except BaseException:  # not a job's own error, so it is handled as a crash
            traceback.print_exc()
            os._exit(1)


def _initialise_worker(
    resource: str, context: WorkerContext
) -> tuple[runner.Processor, WorkerInfo]:
    """Check the package versions, import torch, and open the GPU if `resource` is one."""
    node_id = ray.get_runtime_context().get_node_id()
    node_name = format_node_name(socket.gethostname(), node_id)
    if context.driver_versions and (
        error := format_version_error(node_name, get_versions(), context.driver_versions)
    ):
        return runner.CPU, WorkerInfo(node_name, node_id, version_error=error)
    gc.disable()  # it would repeatedly scan the growing heap
    for module in ("trainables.training.batch_runner", "trainables.inference.attribution"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    processor = runner.open_gpu() if resource == "GPU" else runner.CPU
    return processor, WorkerInfo(node_name, node_id, processor.name, processor.error)
