"""Standard streams that tolerate a closed reader and unencodable characters."""

import codecs
import errno
import io
import os
import sys
from typing import Any

_CLOSED_STREAM_ERRNOS = (errno.EPIPE, errno.EIO, errno.EBADF)  # `| head`, a closed terminal, `>&-`
_ASCII_REPLACEMENTS = {"±": "+/-", "×": "x", "−": "-", "–": "-", "≤": "<=", "≥": ">="}


class _PipeTolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _CLOSED_STREAM_ERRNOS:
                raise
            return len(data)


def wrap_standard_streams() -> None:
    """Discard output to a closed stdout or stderr, and replace unencodable characters with ASCII."""
    codecs.register_error("brainmgf", _replace_with_ascii)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__"):
            continue  # the caller has replaced it
        raw = (
            _PipeTolerantFile(stream.fileno(), "w", closefd=False)
            if stream
            else _PipeTolerantFile(os.devnull, "w")
        )
        encoding = stream.encoding if stream else "utf-8"
        text = io.TextIOWrapper(io.BufferedWriter(raw), encoding, "brainmgf", line_buffering=True)
        setattr(sys, name, text)


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_ASCII_REPLACEMENTS.get(c) or ascii(c)[1:-1] for c in characters), error.end
