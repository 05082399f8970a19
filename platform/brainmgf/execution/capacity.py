"""A cluster's current and maximum resources, and the number of workers to request from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from brainmgf.execution.batching import FULL_STACK_SIZE

# A new node takes minutes to start and is billed from then on, so each needs a minimum load.
_MIN_LOAD_PER_NEW_GPU = 8 * FULL_STACK_SIZE
_MIN_JOBS_PER_NEW_CORE = 16  # when GPUs train the networks, a CPU job takes a second or less


@dataclass(frozen=True)
class Resources:
    cores: int = 0
    gpus: int = 0
    cpu_node_cores: int = 0  # on nodes without a GPU

    @classmethod
    def from_nodes(cls, nodes: Sequence[Mapping[str, float]]) -> Resources:
        """Sum the Ray resources of `nodes`."""
        return cls(
            sum(int(node.get("CPU", 0)) for node in nodes),
            sum(int(node.get("GPU", 0)) for node in nodes),
            sum(int(node.get("CPU", 0)) for node in nodes if not node.get("GPU")),
        )

    @classmethod
    def from_launcher_config(cls, config: Mapping[str, Any]) -> Resources:
        """Return the maximum that the autoscaler may run at once."""
        node_types = config.get("available_node_types", {})
        limit, head_type = config.get("max_workers", 2), config.get("head_node_type")
        workers = []
        for name, node_type in node_types.items():
            count = min(limit, node_type.get("max_workers", 0 if name == head_type else limit))
            workers += [node_type.get("resources", {})] * count
        workers.sort(key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)), reverse=True)
        cpu_workers = [node for node in workers if not node.get("GPU")]
        head = node_types.get(head_type, {}).get("resources", {})
        largest = cls.from_nodes([head, *workers[:limit]])
        cpu_only = cls.from_nodes([head, *cpu_workers[:limit]])
        return cls(largest.cores, largest.gpus, cpu_only.cpu_node_cores)


@dataclass(frozen=True)
class Capacity:
    current: Resources
    maximum: Resources = Resources()  # zero without an autoscaler

    @property
    def has_gpus(self) -> bool:
        return bool(self.current.gpus or self.maximum.gpus)

    def count_gpu_workers(self, load: int) -> int:
        """One worker per GPU: a running GPU per full stack, or a new GPU per eight."""
        if not load:
            return 0
        running_count = min(self.current.gpus, math.ceil(load / FULL_STACK_SIZE))
        return max(1, running_count, min(self.maximum.gpus, load // _MIN_LOAD_PER_NEW_GPU))

    def count_cpu_workers(self, job_count: int, gpu_worker_count: int | None) -> int:
        """One worker per core. `gpu_worker_count` is None if networks train on CPUs."""
        if gpu_worker_count is None:
            return min(job_count, max(1, self.current.cores, self.maximum.cores))
        # Each GPU worker occupies a core, and no GPU node is started only for its cores.
        new_count = min(self.maximum.cpu_node_cores, job_count // _MIN_JOBS_PER_NEW_CORE)
        return min(job_count, max(1, self.current.cores - gpu_worker_count, new_count))
