"""Resolves fits that depend on subfits, as brain_mgf_plus does on its graph experts."""

from dataclasses import dataclass, field, replace

from trainables.types import Fit, Result


@dataclass
class _Parent:
    fit: Fit
    subfits: list[Fit]
    results: dict[Fit, Result] = field(default_factory=dict)
    seconds: float = 0
    log_messages: list[str] = field(default_factory=list)


class SubfitResolver:
    """Resumes a "waiting" fit, with `subfit_results` set, when all of its `subfits` have a result.

    The caller decides where each fit runs.
    """

    def __init__(self) -> None:
        self._parents: dict[Fit, _Parent] = {}  # by subfit, or by resumed fit

    def record_result(self, fit: Fit, result: Result) -> tuple[list[Fit], Fit | None]:
        """Return the fits to run next, and the original fit if `result` is its final result.

        A final result is updated with the seconds and log messages of the runs that led to it.
        """
        if result.status == "waiting":
            parent = _Parent(
                fit, result.subfits, seconds=result.seconds, log_messages=result.log_messages
            )
            self._parents.update(dict.fromkeys(result.subfits, parent))
            return list(result.subfits), None
        if fit not in self._parents:
            return [], fit
        parent = self._parents.pop(fit)
        parent.seconds += result.seconds
        parent.log_messages = parent.log_messages + result.log_messages
        if fit.subfit_results is not None:
            result.seconds, result.log_messages = parent.seconds, parent.log_messages
            return [], parent.fit
        parent.results[fit] = result
        if len(parent.results) < len(parent.subfits):
            return [], None
        subfit_results = tuple(parent.results[subfit] for subfit in parent.subfits)
        resumed = replace(parent.fit, subfit_results=subfit_results)
        self._parents[resumed] = parent
        return [resumed], None
