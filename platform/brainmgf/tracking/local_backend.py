"""Bulk reads and writes of MLflow's SQLite store in the results directory.

MLflow's client takes one transaction per call and 30 ms per fit, which is slower than a GPU trains.
Here a batch of complete runs is one transaction, so a killed process leaves no partial run. MLflow
creates the database, and the tests check that these writes equal those of its client.
"""

import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brainmgf.tracking.artifact_directory import ArtifactDirectory
from brainmgf.tracking.backend import EXPERIMENT_TAGS, Run, RunWrite
from brainmgf.tracking.database import DATABASE_FILE, open_connection

LOCAL_STUDY_ID = "study"  # the experiment's `brainmgf` tag, in a database with one study


class LocalBackend:
    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory.resolve() / DATABASE_FILE
        self.artifacts = ArtifactDirectory(directory)
        self.name = name

    def list_runs(self, deleted: bool = False) -> list[Run]:
        if not self.path.exists():
            return []
        run_filter = "JOIN runs USING (run_uuid) WHERE experiment_id = ? AND lifecycle_stage = ?"
        with self._open_transaction("DEFERRED") as db:
            parameters = [self._find_experiment_id(db), "deleted" if deleted else "active"]
            rows = db.execute(
                "SELECT run_uuid, status FROM runs WHERE experiment_id = ? "
                "AND lifecycle_stage = ? ORDER BY rowid",
                parameters,
            )
            runs = {run_id: Run(run_id, status, {}, {}) for run_id, status in rows}
            for run_id, key, value in db.execute(
                f"SELECT run_uuid, key, value FROM tags {run_filter}", parameters
            ):
                runs[run_id].tags[key] = value
            for run_id, key, value in db.execute(
                f"SELECT run_uuid, key, value FROM latest_metrics {run_filter}", parameters
            ):
                runs[run_id].metrics[key] = value
        return list(runs.values())

    def write_runs(self, writes: list[RunWrite]) -> list[str]:
        run_ids = [write.id or uuid.uuid4().hex for write in writes]
        for run_id, write in zip(run_ids, writes, strict=True):
            self.artifacts.write_artifacts(run_id, write.artifacts)
        now = int(time.time() * 1000)
        with self._open_transaction("IMMEDIATE") as db:
            experiment_id = self._find_experiment_id(db) or self._create_experiment(db, now)
            for run_id, write in zip(run_ids, writes, strict=True):
                if write.id is None:
                    db.execute(
                        "INSERT INTO runs (run_uuid, name, source_type, source_name, entry_point_name, "
                        "user_id, start_time, source_version, lifecycle_stage, artifact_uri, experiment_id) "
                        "VALUES (?, ?, 'UNKNOWN', '', '', 'unknown', ?, '', 'active', ?, ?)",
                        (
                            run_id,
                            write.tags["mlflow.runName"],
                            now - write.milliseconds,
                            self.artifacts.get_run_directory(run_id).as_uri(),
                            experiment_id,
                        ),
                    )
                if write.status:
                    update = "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?"
                    db.execute(update, (write.status, now, run_id))
                if write.seconds is not None:
                    update = "UPDATE runs SET end_time = start_time + ? WHERE run_uuid = ?"
                    db.execute(update, (write.milliseconds, run_id))
                if write.id and (name := write.tags.get("mlflow.runName")):
                    db.execute("UPDATE runs SET name = ? WHERE run_uuid = ?", (name, run_id))
                for table, pairs in (("tags", write.tags), ("params", write.params)):
                    insert = (
                        f"INSERT OR REPLACE INTO {table} (key, value, run_uuid) VALUES (?, ?, ?)"
                    )
                    db.executemany(insert, [(key, value, run_id) for key, value in pairs.items()])
                points = [(*point, now, run_id) for point in write.list_metric_points()]
                for table, rows in (
                    ("metrics", points),
                    ("latest_metrics", {p[0]: p for p in points}.values()),
                ):
                    db.executemany(
                        f"INSERT OR REPLACE INTO {table} (key, value, step, timestamp, run_uuid, is_nan) "
                        "VALUES (?, ?, ?, ?, ?, 0)",
                        rows,
                    )
        return run_ids

    def cancel_writes(self) -> None:
        """Do nothing: `write_runs` is one short transaction."""

    def delete_run(self, run_id: str) -> None:
        with self._open_transaction("IMMEDIATE") as db:
            update = (
                "UPDATE runs SET lifecycle_stage = 'deleted', status = 'KILLED', deleted_time = ? "
                "WHERE run_uuid = ?"
            )
            db.execute(update, (int(time.time() * 1000), run_id))

    def get_experiment_id(self) -> str | None:
        return self._read_experiment_column("experiment_id")

    def get_experiment_name(self) -> str | None:
        return self._read_experiment_column("name")

    def get_experiment_tags(self) -> dict[str, str]:
        with self._open_transaction("DEFERRED") as db:
            query = "SELECT key, value FROM experiment_tags WHERE experiment_id = ?"
            return dict(db.execute(query, [self._find_experiment_id(db)]))

    def set_experiment_tags(self, tags: dict[str, str]) -> None:
        with self._open_transaction("IMMEDIATE") as db:
            _insert_experiment_tags(db, self._find_experiment_id(db), tags)

    def is_experiment_deleted(self) -> bool:
        return self._read_experiment_column("lifecycle_stage") == "deleted"

    def restore_experiment(self) -> None:
        with self._open_transaction("IMMEDIATE") as db:
            restore_clause = "SET lifecycle_stage = 'active', {} WHERE experiment_id = ?"
            now, experiment_id = int(time.time() * 1000), self._find_experiment_id(db)
            db.execute(
                f"UPDATE runs {restore_clause.format('deleted_time = NULL')}", [experiment_id]
            )
            db.execute(
                f"UPDATE experiments {restore_clause.format('last_update_time = ?')}",
                [now, experiment_id],
            )

    def update_artifact_paths(self) -> None:
        """Rewrite MLflow's absolute paths after the directory has moved, for its client and UI."""
        if not self.path.exists():
            return
        root = self.artifacts.root.as_uri()
        with self._open_transaction("DEFERRED") as db:
            update = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ? AND artifact_location != ?"
            experiment_id = self._find_experiment_id(db)
            if db.execute(update, (root, experiment_id, root)).rowcount:
                update = "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE experiment_id = ?"
                db.execute(update, (root, experiment_id))
                db.execute(
                    "UPDATE logged_models SET artifact_location = ? || '/models/' || model_id || "
                    "'/artifacts' WHERE experiment_id = ?",
                    (root, experiment_id),
                )
                db.execute(
                    "UPDATE model_versions SET storage_location = artifact_location FROM logged_models "
                    "WHERE source = 'models:/' || model_id"
                )

    def _read_experiment_column(self, column: str) -> str | None:
        if not self.path.exists():
            return None
        with self._open_transaction("DEFERRED") as db:
            query = f"SELECT {column} FROM experiments WHERE experiment_id = ?"
            row = db.execute(query, [self._find_experiment_id(db)]).fetchone()
        return row and str(row[0])

    def _find_experiment_id(self, db: sqlite3.Connection) -> int | None:
        """Find it by tag, since the UI can rename it, or by its sweep runs if the tag was removed."""
        tag_query = "SELECT MIN(experiment_id) FROM experiment_tags WHERE key = 'brainmgf'"
        sweep_query = (
            "SELECT MIN(experiment_id) FROM runs JOIN tags a USING (run_uuid) JOIN tags b USING (run_uuid) "
            "WHERE a.key = 'kind' AND a.value = 'sweep' AND b.key = 'state'"
        )
        return db.execute(tag_query).fetchone()[0] or db.execute(sweep_query).fetchone()[0]

    def _create_experiment(self, db: sqlite3.Connection, now: int) -> int | None:
        db.execute("UPDATE experiments SET name = 'Default (unused)' WHERE name = ?", [self.name])
        experiment_id = db.execute(
            "INSERT INTO experiments (name, artifact_location, lifecycle_stage, creation_time, "
            "last_update_time) VALUES (?, ?, 'active', ?, ?)",
            (self.name, self.artifacts.root.as_uri(), now, now),
        ).lastrowid
        _insert_experiment_tags(db, experiment_id, EXPERIMENT_TAGS | {"brainmgf": LOCAL_STUDY_ID})
        return experiment_id

    @contextmanager
    def _open_transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        with open_connection(self.path) as db, db:
            db.execute(f"BEGIN {mode}")
            yield db


def _insert_experiment_tags(
    db: sqlite3.Connection, experiment_id: int | None, tags: dict[str, str]
) -> None:
    insert = "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, ?)"
    db.executemany(insert, [(*tag, experiment_id) for tag in tags.items()])
