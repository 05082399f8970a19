"""MLflow runs by key. One thread writes them in batches, so that no caller blocks on MLflow."""

import math
import queue
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from brainmgf.errors import InputError, SweepError, is_disk_full, redact_secrets
from brainmgf.tracking import checksums
from brainmgf.tracking.backend import Backend, Run, RunWrite
from brainmgf.utils.files import compute_digest

_BATCH_SIZE = 200
_MAX_QUEUED_ARTIFACT_WRITES = 500
_BATCH_DELAY_SECONDS = 0.2  # a commit syncs to disk, so it should include several runs
_CLOSE_TIMEOUT_SECONDS = 5  # for each stage of `close`; a server may not respond for minutes


class CorruptArtifactError(InputError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(f"{cause}. Copy it again, or run the sweep again, which recreates it.")


@dataclass
class MissingRun:
    """A run that was deleted in MLflow, or is corrupt."""

    run: Run
    cause: str
    artifact: str | None = None  # the missing or corrupt file, if any
    deleted: bool = False


class Store:
    """`verified_signatures` maps `RUN_ID/ARTIFACT` to the signature at its last verification."""

    def __init__(self, backend: Backend, verified_signatures: dict[str, str] | None = None) -> None:
        self.backend, self.read_at = backend, time.time()
        self.verified_signatures = {} if verified_signatures is None else verified_signatures
        self.runs: dict[str, Run] = {}
        self.missing_runs: dict[str, MissingRun] = {}  # when the store was opened
        self.warnings: list[str] = []  # repairs and migrations made while opening it
        self.last_sweep_number: int | None = None  # later sweeps belong to another directory
        self._abandoned_runs: list[Run] = []
        self._duplicate_runs: list[Run] = []  # restored after they had been replaced
        self._quarantined_runs: dict[str, Run] = {}
        for run in backend.list_runs():
            run.tags = _drop_blank_tags(run.tags)
            if not (key := _get_run_key(run)):
                continue
            if _is_abandoned(run):
                self._abandoned_runs.append(run)
                continue
            if key in self.runs:
                self._duplicate_runs.append(self.runs[key])
            self.runs[key] = run
        for run in backend.list_runs(deleted=True):
            if (key := _get_run_key(run)) and key not in self.runs and not _is_abandoned(run):
                self.missing_runs[key] = MissingRun(
                    run, f"its run {run.id} was deleted in MLflow", deleted=True
                )
        self._queue: queue.Queue[tuple[str, str | None, RunWrite, bool]] = queue.Queue()
        self._artifact_slots = threading.Semaphore(_MAX_QUEUED_ARTIFACT_WRITES)
        self._flush_requested = threading.Event()
        self._error: Exception | None = None
        self._writer: threading.Thread | None = None
        self._cancelled = threading.Event()

    def put_run(
        self,
        key: str,
        write: RunWrite,
        parent_key: str | None = None,
        replace_existing: bool = False,
    ) -> None:
        """Queue a write that creates or updates the run `key`; `replace_existing` recreates it."""
        if self._writer is None:
            self._writer = threading.Thread(target=self._run_writer, daemon=True)
            self._writer.start()
        while write.artifacts and not self._artifact_slots.acquire(timeout=0.2):
            self.raise_error()
        self.raise_error()
        self._queue.put((key, parent_key, write, replace_existing))

    def is_finished(self, key: str) -> bool:
        run = self.runs.get(key)
        return run is not None and run.status == "FINISHED"

    def read_artifact(self, key: str, artifact: str) -> bytes:
        """Return the content, or raise `CorruptArtifactError` if it is missing or corrupt."""
        run, artifacts = self.runs[key], self.backend.artifacts
        content = artifacts.read_artifact(run.id, artifact)
        if content is None or not checksums.is_artifact_intact(run, artifact, content):
            self.verified_signatures.pop(f"{run.id}/{artifact}", None)
            state = "missing" if content is None else "corrupt"
            raise CorruptArtifactError(f"{artifacts.format_location(run.id, artifact)} is {state}")
        return content

    def verify_artifact(self, key: str, artifact: str, signature: str | None) -> None:
        """Raise as `read_artifact` does, but skip the read if `signature` is already verified."""
        cache_key = f"{self.runs[key].id}/{artifact}"
        if signature is None or self.verified_signatures.get(cache_key) != signature:
            self.read_artifact(key, artifact)
            self.verified_signatures[cache_key] = signature or ""

    def quarantine_run(self, key: str, missing: MissingRun) -> None:
        """Count the run as missing. It is deleted from MLflow only when it is replaced."""
        self.missing_runs[key] = missing
        self._quarantined_runs[key] = self.runs.pop(key)

    def delete_runs(self, keys: Iterable[str]) -> None:
        """Delete the runs among `keys`, so that they count as missing. Call before `put_run`."""
        for key in keys:
            if key in self.runs:
                self.backend.delete_run(self.runs.pop(key).id)

    def flush_writes(self, timeout_seconds: float = math.inf) -> None:
        deadline = time.monotonic() + timeout_seconds
        self._flush_requested.set()
        while self._queue.unfinished_tasks and not self._error and time.monotonic() < deadline:
            time.sleep(0.005)
        self._flush_requested.clear()
        self.raise_error()

    def close(self) -> None:
        """Write what is queued and join the writer, so that it does not outlive the directory's lock."""
        if self._writer is None or not self._writer.is_alive() or self._cancelled.is_set():
            return
        self._queue.put(("", None, RunWrite(), False))
        self._flush_requested.set()
        try:
            self._writer.join(_CLOSE_TIMEOUT_SECONDS)
        finally:  # also on a second interrupt
            if self._writer.is_alive():
                self._cancelled.set()
                self.backend.cancel_writes()
                self._writer.join(_CLOSE_TIMEOUT_SECONDS)

    def raise_error(self) -> None:
        if self._error:
            raise self._error

    def _run_writer(self) -> None:
        try:
            for run in self._abandoned_runs:
                self.backend.delete_run(run.id)
            stale_runs = [*self._duplicate_runs, *self._quarantined_runs.values()]
            if run_ids := [run.id for run in stale_runs if run.tags.get("current") == "true"]:
                self.backend.write_runs(
                    [RunWrite(run_id, tags={"current": "false"}) for run_id in run_ids]
                )
            while not self._cancelled.is_set():
                items = [self._queue.get()]
                if self._queue.qsize() < _BATCH_SIZE:
                    self._flush_requested.wait(_BATCH_DELAY_SECONDS)
                items += [self._queue.get() for _ in range(min(_BATCH_SIZE, self._queue.qsize()))]
                self._write_items([item for item in items if item[0]])
                for key, _, write, _ in items:
                    if not key:
                        return
                    if write.artifacts:
                        self._artifact_slots.release()
                    self._queue.task_done()
        except Exception as error:
            cause = " ".join(redact_secrets(str(error)).split())[:300]
            fix = "Check the disk or the server."
            if is_disk_full(error):
                fix = "The disk is full: free some space."
            self._error = SweepError(f"results cannot be recorded: {cause}. {fix}")

    def _write_items(self, items: list[tuple[str, str | None, RunWrite, bool]]) -> None:
        batch: dict[str, RunWrite] = {}
        for key, parent_key, write, replace_existing in items:
            if key in batch or (parent_key in batch and parent_key not in self.runs):
                self._commit_batch(batch)
            if key in self._quarantined_runs:
                self.backend.delete_run(self._quarantined_runs.pop(key).id)
            if replace_existing and key in self.runs:
                self.backend.delete_run(self.runs.pop(key).id)
            tags = write.tags | {"key": key}
            if parent_key:
                tags["mlflow.parentRunId"] = self.runs[parent_key].id
            if change := _diff_write(self.runs.get(key), replace(write, tags=tags)):
                batch[key] = change
        self._commit_batch(batch)

    def _commit_batch(self, batch: dict[str, RunWrite]) -> None:
        run_ids = self.backend.write_runs(list(batch.values())) if batch else []
        for (key, write), run_id in zip(batch.items(), run_ids, strict=True):
            previous = self.runs.get(key) or Run(run_id, "", {}, {})
            metrics = {name: value for name, value, _ in write.list_metric_points()}
            tags = _drop_blank_tags(previous.tags | write.tags)
            self.runs[key] = Run(
                run_id, write.status or previous.status, tags, previous.metrics | metrics
            )
        self._record_signatures([key for key, write in batch.items() if write.artifacts], batch)
        batch.clear()

    def _record_signatures(self, keys: list[str], batch: dict[str, RunWrite]) -> None:
        runs = [self.runs[key] for key in keys]
        run_signatures = (
            self.backend.artifacts.get_signatures([run.id for run in runs]) if runs else []
        )
        for key, run, signatures in zip(keys, runs, run_signatures, strict=True):
            for name in batch[key].artifacts:
                if checksums.get_tag_name(name) in run.tags and name in signatures:
                    self.verified_signatures[f"{run.id}/{name}"] = signatures[name]


def compute_sweep_key(number: int) -> str:
    return compute_digest("sweep", number)


def _get_run_key(run: Run) -> str | None:
    """Return None for a user's run. Fits and sweeps have a second tag, in case one is removed."""
    kind = run.tags.get("kind")
    if kind == "fit" and "fit" in run.tags:
        return run.tags["fit"]
    if kind == "sweep" and "key" not in run.tags and run.tags.get("number", "").isdecimal():
        return compute_sweep_key(int(run.tags["number"]))
    return run.tags.get("key")


def _is_abandoned(run: Run) -> bool:
    """Return whether its writer was killed, or it was replaced and restored with the experiment."""
    is_replaced = run.status == "KILLED" and run.tags.get("kind") not in ("variant", "fold")
    return is_replaced or run.status == "RUNNING"


def _drop_blank_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return the non-empty tags. Writing an empty value is how a tag is removed."""
    return {name: value for name, value in tags.items() if value}


def _diff_write(run: Run | None, write: RunWrite) -> RunWrite | None:
    """Return the part of `write` that changes `run`, or None if nothing does."""
    if run is None:
        return replace(write, status=write.status or "SCHEDULED")
    change = RunWrite(
        run.id,
        None if write.status == run.status else write.status,
        {name: value for name, value in write.tags.items() if run.tags.get(name, "") != value},
        metrics={
            k: v for k, v in write.metrics.items() if math.isfinite(v) and run.metrics.get(k) != v
        },
        artifacts=write.artifacts,
    )
    return None if change == RunWrite(run.id) else replace(change, seconds=write.seconds)
