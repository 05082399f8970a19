"""Entries of the user's cache, verified by checksum on every read."""

import contextlib
from pathlib import Path

from brainmgf.utils.files import compute_checksum, write_atomically


def write_cache_entry(path: Path, content: bytes) -> None:
    """Write `content` and its checksum file. Ignore a full or read-only cache."""
    with contextlib.suppress(OSError):
        write_atomically(path, content)
        write_atomically(_get_checksum_path(path), _compute_signature(path, content))


def read_cache_entry(path: Path) -> bytes | None:
    """Return the content at `path`, or None if it is missing or fails its checksum."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if _get_checksum_path(path).read_bytes() == _compute_signature(path, content):
            return content
    return None


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.checksum")


def _compute_signature(path: Path, content: bytes) -> bytes:
    return f"{path.name} {compute_checksum(content)}".encode()
