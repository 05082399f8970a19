"""Starts a local Ray instance or connects to a cluster. Runs in the Tune process."""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from brainmgf.errors import InputError
from brainmgf.execution import versions
from brainmgf.execution.capacity import Capacity, Resources
from brainmgf.execution.messages import Device
from brainmgf.utils.processes import count_usable_cores

LivenessCheck = Callable[[], bool | None]  # whether a node is alive; None until that is known

_MONITOR_SCRIPTS = ("monitor.py", "log_monitor.py")
_MONITOR_POLL_SECONDS = 0.15
_NODE_SHUTDOWN_SECONDS = 3  # a terminating node may briefly outlive its workers


@dataclass(frozen=True)
class Cluster:
    """The Ray instance that this process is connected to."""

    max_resources: Resources | None = None  # the autoscaler's limit; None for a local instance

    def get_capacity(self) -> Capacity:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return Capacity(Resources.from_nodes(nodes), self.max_resources or Resources())

    def start_liveness_check(self, node_id: str) -> LivenessCheck:
        """Ray reports a worker's death before its node's, so a task probes the node."""
        if self.max_resources is None:
            return lambda: True
        probe = _run_on_node(node_id, lambda: time.sleep(_NODE_SHUTDOWN_SECONDS), soft=False)

        def is_alive() -> bool | None:
            try:
                ray.get(probe, timeout=0)
            except ray.exceptions.GetTimeoutError:
                return None
            except ray.exceptions.RayError:
                return False
            return True

        return is_alive


def disable_metadata_probe() -> None:
    """Ray's API server queries three clouds' metadata services, and no setting prevents it.

    Tune does not need that server. This is the only use of a private Ray name.
    """
    services = ray._private.services
    if not hasattr(services, "start_api_server"):
        raise RuntimeError(f"cannot disable the cloud metadata probe of Ray {ray.__version__}")
    services.start_api_server = lambda *_, **__: (None, None)


def start_local_cluster(worker_count: int | None, device: Device = "auto") -> Cluster:
    disable_metadata_probe()
    # If this package of ray[default] is importable, Ray's node agent starts an HTTP server.
    sys.modules["aiohttp_cors"] = None  # type: ignore[assignment]
    # Ray passes this path through a shell without quoting it.
    executable = shlex.quote(sys.executable)
    needs_quoting = executable != sys.executable and os.name != "nt"
    with _kill_monitors():
        ray.init(
            address="local",
            num_cpus=worker_count or count_usable_cores(),
            num_gpus=0 if device == "cpu" or sys.platform == "darwin" else None,
            include_dashboard=False,
            log_to_driver=False,  # local workers write to sweep.log directly
            runtime_env={"py_executable": executable} if needs_quoting else None,
        )
    return Cluster()


def connect_to_cluster(address: str) -> Cluster:
    """Raises InputError if `address` is unreachable or a node's versions differ from the driver's."""
    try:
        ray.init(address=address)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"--address {address}: cannot join a Ray cluster there ({cause}). Check the address, "
            "that Ray and Python have the cluster's versions, and RAY_AUTH_MODE and the token."
        ) from None
    ray.cloudpickle.register_pickle_by_value(versions)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    descriptions = ray.get([_run_on_node(node["NodeID"], versions.describe_node) for node in nodes])
    driver_versions, errors = versions.get_versions(), []
    for node, (node_versions, _) in zip(nodes, descriptions, strict=True):
        name = versions.format_node_name(node["NodeManagerHostname"], node["NodeID"])
        if node["Resources"].keys() & {"CPU", "GPU"}:
            errors.append(versions.format_version_error(name, node_versions, driver_versions))
    if any(errors):
        raise InputError(*filter(None, errors))
    head_config: dict[str, Any] = next((config for _, config in descriptions if config), {})
    return Cluster(Resources.from_launcher_config(head_config))


@contextlib.contextmanager
def _kill_monitors() -> Iterator[None]:
    """Kill the autoscaler monitor and the log monitor as `ray.init` starts them.

    It has no option to omit them. A local sweep needs neither, each takes about a CPU second to
    import Ray, and the first may serve metrics without authentication.
    """
    is_done = threading.Event()

    def poll_children() -> None:
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = is_done.wait(_MONITOR_POLL_SECONDS)
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if any(Path(argument).name in _MONITOR_SCRIPTS for argument in child.cmdline()):
                        child.kill()

    (thread := threading.Thread(target=poll_children)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def _run_on_node(node_id: str, function: Callable[[], Any], soft: bool = True) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft)
    task = ray.remote(num_cpus=0, max_retries=3 if soft else 0)(function)
    return task.options(scheduling_strategy=strategy).remote()
