"""Messages that state which resources a sweep uses or is waiting for."""

from brainmgf.execution.capacity import Capacity

_WORKER_STARTUP_SECONDS = 30


def format_start_message(
    capacity: Capacity, on_cluster: bool, uses_gpus: bool, gpu_name: str = ""
) -> str:
    current, maximum = capacity.current, capacity.maximum
    resources = _format_count(current.cores, "CPU core", maximum.cores)
    if uses_gpus:
        gpus = _format_count(current.gpus, "GPU", maximum.gpus)
        gpus += f" ({gpu_name})" if gpu_name else ""
        resources = f"networks on {gpus}, the rest on {resources}"
    return f"Training on {'the cluster' if on_cluster else 'this machine'}: {resources}."


def format_waiting_message(
    capacity: Capacity, needs_gpu: bool, requested_count: int, elapsed_seconds: float
) -> str | None:
    """Explain why no requested worker has started. Return None if one may still be starting."""
    current, maximum = capacity.current, capacity.maximum
    resource = "GPU" if needs_gpu else "CPU core"
    elapsed = f" ({elapsed_seconds / 60:.0f} min so far)" if elapsed_seconds > 60 else ""
    if current.gpus if needs_gpu else current.cores:
        if elapsed_seconds < _WORKER_STARTUP_SECONDS:
            return None
        return f"Waiting for a free {resource}{elapsed}: `ray status` shows the resources in use."
    prefix = f"Waiting for a node with a {resource}{elapsed}"
    if maximum.gpus if needs_gpu else maximum.cores:
        return (
            f"{prefix}: requested {_format_count(requested_count, resource)} from the autoscaler. "
            "This takes minutes; `ray status` on the head shows launch failures, such as a quota."
        )
    alternative = ", or run again with --device cpu" if needs_gpu and current.cores else ""
    return f"{prefix}: the cluster has none, and no autoscaler. Add a node{alternative}."


def _format_count(count: int, noun: str, max_count: int = 0) -> str:
    if max_count > count:
        return f"up to {_format_count(max_count, noun)} ({count} now)"
    return f"{count} {noun}{'' if count == 1 else 's'}"
