"""User-facing exceptions, and helpers that format their messages."""

import difflib
import errno
import re
import sqlite3
from collections.abc import Iterable
from typing import Any

_MAX_LISTED_ERRORS = 60


class InputError(ValueError):
    """An invalid study, cohort or results directory. Each error names its location, cause and fix."""

    def __init__(self, *errors: str) -> None:
        self.errors = list(dict.fromkeys(errors))
        super().__init__(*self.errors)

    def __str__(self) -> str:
        if len(self.errors) == 1:
            return self.errors[0]
        lines = [
            f"{len(self.errors)} errors:",
            *(f"- {error}" for error in self.errors[:_MAX_LISTED_ERRORS]),
        ]
        if len(self.errors) > _MAX_LISTED_ERRORS:
            lines.append(f"and {len(self.errors) - _MAX_LISTED_ERRORS} more.")
        return "\n".join(lines)

    def _render_traceback_(self) -> list[str]:
        """Return the message alone, for IPython: the fix is in the input, not in the stack frames."""
        return [f"InputError: {self}"]


class SweepError(RuntimeError):
    """The sweep stopped for a reason other than invalid input. Completed fits stay stored."""


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error`, or one of its causes, reports a full disk or an exceeded quota."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return error is not None and is_disk_full(error.__cause__ or error.__context__)


def suggest_name(unknown_name: Any, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or else lists them."""
    names = {name.casefold(): name for name in valid_names}
    matches = difflib.get_close_matches(str(unknown_name).casefold()[:100], names, 1)
    return (
        f"Did you mean {names[matches[0]]}?"
        if matches
        else f"Use one of: {format_truncated_list(names.values(), 30)}."
    )


def redact_secrets(text: str) -> str:
    """Remove the credentials and query string from each URI in `text`."""
    text = re.sub(r"(://)\S*@", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def format_truncated_list(items: Iterable[Any], max_count: int = 6) -> str:
    """Join the first `max_count` items, as in `a, b, c and 4 more`."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
