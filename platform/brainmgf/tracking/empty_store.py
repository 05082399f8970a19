"""An empty MLflow database. Creating one takes seconds, so a subprocess does it and it is cached."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from brainmgf.errors import SweepError
from brainmgf.tracking.backend import MLFLOW_SETTINGS
from brainmgf.utils.cache_entries import read_cache_entry, write_cache_entry
from brainmgf.utils.files import get_cache_directory

_CREATE_DATABASE_SCRIPT = """
import gc, os; gc.disable()
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
SqlAlchemyStore("sqlite:///empty.db", "artifacts")
os._exit(0)
"""


class EmptyStore:
    def __init__(self) -> None:
        self._cache_path = (
            get_cache_directory() / f"mlflow-{importlib.metadata.version('mlflow')}.db"
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._content = read_cache_entry(self._cache_path) or b""
        if not self._content:
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="brainmgf")
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CREATE_DATABASE_SCRIPT],
                cwd=self._temporary_directory.name,
                env={**os.environ, **MLFLOW_SETTINGS},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # survives Ctrl-C, after which the driver may still need it
            )

    def read_bytes(self) -> bytes:
        if self._process is None:
            return self._content
        output = self._process.communicate()[0].decode(errors="replace")
        if self._process.returncode:
            raise SweepError(f"MLflow could not create its database: {output.strip()[-300:]}")
        content = Path(self._temporary_directory.name, "empty.db").read_bytes()
        write_cache_entry(self._cache_path, content)
        return content

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._temporary_directory.cleanup()
