"""Warns about jobs that may be hanging."""

from collections import defaultdict

from brainmgf.errors import format_truncated_list
from brainmgf.execution.jobs import Job

_INITIAL_TIMEOUT_SECONDS = 300


class StragglerDetector:
    """Each warning doubles the timeout of its variants, so a slow model causes few warnings."""

    def __init__(self) -> None:
        self._timeouts: dict[str, float] = defaultdict(lambda: _INITIAL_TIMEOUT_SECONDS)

    def get_warning(
        self, running_jobs: list[Job], elapsed_seconds: float, node_name: str
    ) -> str | None:
        """Return a warning if `elapsed_seconds` exceeds the timeout for `running_jobs`, else None."""
        variants = {job.variant for job in running_jobs}
        if elapsed_seconds < max(self._timeouts[variant] for variant in variants):
            return None
        self._timeouts.update(dict.fromkeys(variants, 2 * elapsed_seconds))
        names = dict.fromkeys(f"{job.variant} ({job.description})" for job in running_jobs)
        return (
            f"Still running after {elapsed_seconds / 60:.0f} min on {node_name}: "
            f"{format_truncated_list(names, 3)}. If it hangs, press Ctrl-C; finished fits are kept, "
            "and sweep.log has its output."
        )
