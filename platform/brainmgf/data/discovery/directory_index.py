"""The parsed file names of a directory, listed once for all the recordings that share it."""

import os
import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from brainmgf.data.discovery.filenames import BidsName, parse_filename

# A directory that changed more recently can change again under the same timestamp.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def list_related_names(directory: Path, recording: BidsName) -> list[BidsName]:
    """Return the entries of `directory` that have the subject of `recording`, or no subject.

    A broken link is included, so that a file that DataLad has not fetched is reported.
    """
    try:
        status = directory.stat()
        is_stable = time.time() - status.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        if is_stable:
            index = _index_directory(directory, status.st_ino, status.st_ctime_ns)
        else:
            index = _index_filenames(_list_filenames(directory))
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []
    subjects = dict.fromkeys(["", _get_subject(recording)])
    return [name for subject in subjects for name in index.get(subject, [])]


@lru_cache(maxsize=64)
def _index_directory(directory: Path, *_stat_signature: int) -> dict[str, list[BidsName]]:
    return _index_filenames(_list_filenames(directory))


def _list_filenames(directory: Path) -> tuple[str, ...]:
    return tuple(os.listdir(directory))  # noqa: PTH208


@lru_cache(maxsize=16)
def _index_filenames(filenames: tuple[str, ...]) -> dict[str, list[BidsName]]:
    index = defaultdict(list)
    for filename in sorted(filenames):
        if not filename.startswith("."):
            name = parse_filename(filename)
            index[_get_subject(name)].append(name)
    return index


def _get_subject(name: BidsName) -> str:
    return name.entities.get("sub", "").casefold()
