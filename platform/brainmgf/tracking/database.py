"""File-level operations on the SQLite database: integrity check, schema migration and copy."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from brainmgf.errors import InputError
from brainmgf.tracking.backend import MLFLOW_SETTINGS
from brainmgf.tracking.empty_store import EmptyStore

DATABASE_FILE = "mlflow.db"
# The schemas that local_backend.py's SQL is tested with. Any other uses MLflow's client.
TESTED_REVISIONS = {"a8f7c2d654e9"}  # MLflow 3.19
_REVISION_QUERY = "SELECT MAX(version_num) FROM alembic_version"
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def open_connection(path: Path) -> closing[sqlite3.Connection]:
    # The default journal, not WAL, which does not work on a cluster's network disk.
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", timeout=120, uri=True))


def read_revision(path: Path) -> str:
    with open_connection(path) as db:
        return db.execute(_REVISION_QUERY).fetchone()[0]


def get_installed_revision() -> str:
    """Return the installed MLflow's schema revision, without importing MLflow."""
    with closing(EmptyStore()) as empty_store, closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(empty_store.read_bytes())
        return db.execute(_REVISION_QUERY).fetchone()[0]


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Convert a `sqlite3.Error` to an `InputError` that names `path` and the fix."""
    try:
        yield
    except sqlite3.Error as error:
        fix = "Check the disk and its permissions."
        if _is_corruption_error(error):
            fix = "It is corrupt. Copy it again, or run the sweep again, which retrains every fit."
        raise InputError(f"{path} cannot be read: {error}. {fix}") from None


def _is_corruption_error(error: sqlite3.Error) -> bool:
    """Return False for a lock, a full disk or a permission error, which leave the file intact."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _CORRUPTION_CODES


def is_corrupt(path: Path) -> bool:
    try:
        with open_connection(path) as db:
            db.execute(_REVISION_QUERY)
            db.execute("SELECT key, value FROM tags").fetchall()  # text may no longer be UTF-8
            return db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok"
    except sqlite3.Error as error:
        if _is_corruption_error(error):
            return True
        raise


def quarantine_database(path: Path) -> Path:
    """Rename the database, and its journal, which SQLite would roll back into the next one."""
    quarantine_path = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    if (journal := Path(f"{path}-journal")).exists():
        journal.rename(f"{quarantine_path}-journal")
    return path.rename(quarantine_path)


def copy_database(path: Path, destination: Path) -> None:
    """Make a copy that is consistent even while a sweep writes."""
    with open_connection(path) as source, closing(sqlite3.connect(destination)) as target:
        source.backup(target)


def upgrade_schema(path: Path) -> Path:
    """Migrate to the installed MLflow's schema, and return the path of the backup.

    A migration is not transactional, so a copy is migrated and then replaces the original.
    """
    old_revision = read_revision(path)
    with tempfile.TemporaryDirectory(prefix=".upgrade", dir=path.parent) as temporary_directory:
        migrated = Path(temporary_directory, DATABASE_FILE)
        copy_database(path, migrated)
        process = subprocess.run(
            [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{DATABASE_FILE}"],
            cwd=temporary_directory,
            env=os.environ | MLFLOW_SETTINGS,
            capture_output=True,
        )
        if process.returncode:
            cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(
                f"{path} has the schema {old_revision}, which the installed MLflow cannot migrate ({cause}). "
                "If a newer MLflow wrote it, run `pip install --upgrade mlflow`. It is unchanged."
            )
        backup = path.with_name(f"{path.name}.backup-{time.strftime('%Y%m%d-%H%M%S')}")
        copy_database(path, backup)
        for file in (migrated, backup):
            file.chmod(path.stat().st_mode)
        migrated.replace(path)
    return backup
