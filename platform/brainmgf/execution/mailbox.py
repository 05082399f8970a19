"""A Ray actor that delivers batches to running trials."""

import asyncio
import sys
from collections import defaultdict
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_MAX_WAITING_TRIALS = 100_000


class Mailbox:
    """One queue per trial, so that the dispatcher knows which jobs a failed trial had.

    Messages are bytes and the class is pickled by value, so the actor does not import brainmgf.
    """

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)

    async def put_message(self, key: str, message: bytes) -> None:
        self._queues[key].put_nowait(message)

    async def get_message(self, key: str) -> bytes:
        message = await self._queues[key].get()
        if self._queues[key].empty():
            del self._queues[key]
        return message


def start_mailbox() -> Any:
    """Start the actor on the driver's node, which outlives every worker node."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class = ray.remote(Mailbox).options(
        num_cpus=0, max_concurrency=_MAX_WAITING_TRIALS, scheduling_strategy=strategy
    )
    return actor_class.remote()
