"""Decide which user code from a results directory may run without `--trust-code`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from brainmgf.config.local_modules import ModelFile
from brainmgf.errors import InputError
from brainmgf.utils.files import get_cache_directory, write_atomically
from trainables.user_code import UserCode


def trust_sources(sources: Iterable[UserCode | None]) -> None:
    """Mark as trusted the models that this user has trained or prepared."""
    for source in filter(None, sources):
        with contextlib.suppress(OSError):
            if not _get_trust_file(source).exists():
                write_atomically(_get_trust_file(source), b"")


def is_trusted(source: UserCode, file: Path, results_directory: Path) -> bool:
    """Return whether this user trained the model, or has its `file` and modules unchanged."""
    with contextlib.suppress(OSError, ValueError, InputError):
        if _get_trust_file(source).exists() and _is_owned_by_user(_get_trust_file(source)):
            return True
        # The directory's sender chose the path, and may have included a file at that path.
        is_external = file == file.resolve() and not file.is_relative_to(
            results_directory.resolve()
        )
        if (
            is_external
            and file.is_file()
            and _is_owned_by_user(file)
            and file.read_text("utf-8-sig") == source.text
        ):
            model_file = ModelFile(file)
            return model_file.code == source and not any(
                module_file.resolve().is_relative_to(results_directory.resolve())
                for module_file in model_file.module_files
            )
    return False


def _is_owned_by_user(file: Path) -> bool:
    return file.stat().st_uid == os.geteuid()


def _get_trust_file(source: UserCode) -> Path:
    """Return the cache file that marks `source` as trusted.

    A source without modules keeps the file name that earlier releases used.
    """
    content = json.dumps(astuple(source)) if source.modules else source.text
    return get_cache_directory() / "trusted" / hashlib.sha256(content.encode()).hexdigest()
