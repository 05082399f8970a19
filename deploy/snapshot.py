"""Snapshot ~/results with checksums, even during a sweep. cloud.py runs this on the head."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

RESULTS, SNAPSHOT = Path.home() / "results", Path.home() / "results.snapshot"
DATABASE = "mlflow.db"


def main() -> None:
    shutil.rmtree(SNAPSHOT, ignore_errors=True)
    SNAPSHOT.mkdir(0o700)
    # Databases first: a run's files are written before its rows, so every run has its files.
    for database in RESULTS.glob(f"*/{DATABASE}"):
        snapshot_path = _prepare_snapshot_path(database)
        with (
            closing(sqlite3.connect(database, timeout=120)) as source,
            closing(sqlite3.connect(snapshot_path)) as destination,
        ):
            source.backup(destination)
    for file in RESULTS.rglob("*"):
        is_temporary = file.name.endswith((".lock", ".partial", f"{DATABASE}-journal"))
        if file.is_file() and not (is_temporary or _prepare_snapshot_path(file).exists()):
            with suppress(FileNotFoundError):
                # Logs grow in place. Other files are replaced atomically, so a hard link suffices.
                (shutil.copy2 if file.suffix == ".log" else os.link)(
                    file, _prepare_snapshot_path(file)
                )
    checksums = {
        file.relative_to(SNAPSHOT).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in SNAPSHOT.rglob("*")
        if file.is_file()
    }
    (Path.home() / "results.checksums").write_text(json.dumps(checksums))


def _prepare_snapshot_path(file: Path) -> Path:
    snapshot_path = SNAPSHOT / file.relative_to(RESULTS)
    snapshot_path.parent.mkdir(parents=True, exist_ok=True)
    return snapshot_path


if __name__ == "__main__":
    main()
