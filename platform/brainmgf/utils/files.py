"""Digests, the user's cache directory, and atomic writes."""

import contextlib
import hashlib
import json
import os
import secrets
import stat
import zlib
from pathlib import Path
from typing import Any

import platformdirs

from brainmgf.errors import InputError

_PRIVATE_MODE = 0o700


def compute_digest(*parts: Any) -> str:
    """Hash the JSON values `parts`. Stored results are keyed by it, so it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def compute_checksum(content: bytes) -> str:
    """Return the length and CRC-32, which is fast and detects corruption but not tampering."""
    return f"{len(content):x}-{zlib.crc32(content):08x}"


def get_cache_directory() -> Path:
    """Create and return the cache directory, with owner-only access: it holds participant data."""
    directory = Path(os.environ.get("BRAINMGF_CACHE") or platformdirs.user_cache_dir("brainmgf"))
    with contextlib.suppress(OSError):  # the cache is optional
        if _is_shared(directory):
            directory /= f"brainmgf-{os.geteuid()}"
            if _is_shared(directory):
                raise InputError(
                    f"{directory} is shared with other users. Set BRAINMGF_CACHE to a new directory."
                )
        if directory.stat().st_mode & 0o077:
            directory.chmod(_PRIVATE_MODE)
    return directory


def _is_shared(directory: Path) -> bool:
    """Return whether `directory` is another user's, or is accessible and has other uses, like /tmp."""
    if not directory.exists():
        directory.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return True
    if not status.st_mode & 0o077:
        return False
    names = [entry.name for entry in directory.iterdir()]
    return bool(names) and not any(name.startswith(("graphs", "mlflow-")) for name in names)


def resolve_sqlite_uri(uri: str, base_directory: Path) -> str:
    """Make a relative `sqlite:///` URI absolute, so that every command opens the same file."""
    file = uri.removeprefix("sqlite:///")
    return uri if file == uri else f"sqlite:///{base_directory.resolve() / file}"


def make_private_directory(path: Path) -> None:
    """Create `path`, or take over an empty one, with no access for others. The umask sets the group's."""
    path.mkdir(0o770, parents=True, exist_ok=True)
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & stat.S_IRWXO:
        with contextlib.suppress(PermissionError):  # another user's, or a file system without modes
            path.chmod(mode & ~stat.S_IRWXO)


def require_empty_directory(path: Path) -> None:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} already exists, and is never overwritten. Choose another name.")


def write_atomically(path: Path, content: bytes | str, durable: bool = False) -> None:
    """Write through a temporary file. `durable` adds an fsync, so that it survives a power loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
