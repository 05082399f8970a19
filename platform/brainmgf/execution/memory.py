"""Detects a worker process whose memory keeps growing."""

import psutil

_MIN_GROWTH_BYTES = 2**30


class MemoryMonitor:
    """The first measurement is the baseline, so imports and a first job's caches do not count."""

    def __init__(self) -> None:
        self._baseline_bytes: int | None = None

    def check_growth(self, used_bytes: int) -> str | None:
        """Describe the growth if `used_bytes` is over twice the baseline and 1 GiB above it."""
        if self._baseline_bytes is None:
            self._baseline_bytes = used_bytes
        if used_bytes - self._baseline_bytes <= max(_MIN_GROWTH_BYTES, self._baseline_bytes):
            return None
        return (
            f"memory grew from {self._baseline_bytes / 2**30:.1f} to {used_bytes / 2**30:.1f} GiB"
        )


def get_private_memory_bytes() -> int:
    """On Linux this excludes the graphs, which are in Ray's shared object store."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
