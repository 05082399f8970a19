"""A shared MLflow server or database, through MLflow's client."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

import requests
from mlflow import MlflowClient, entities
from mlflow.entities import Experiment, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from brainmgf.errors import InputError, SweepError, redact_secrets
from brainmgf.tracking.artifact_directory import ArtifactDirectory
from brainmgf.tracking.backend import EXPERIMENT_TAGS, Run, RunWrite, restore_deleted_experiment

_WRITER_THREAD_COUNT, _READER_THREAD_COUNT, _RETRY_TIMEOUT_SECONDS = 4, 8, 240
_TRANSIENT_ERROR_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE")
_TRAINED_RUN_KINDS = ("fit", "permutation", "share")
_OWNER_TAG = "brainmgf.folder"  # identifies the only directory that writes to the experiment


class ServerArtifactStore:
    """Artifacts on an MLflow server. File sizes serve as signatures, since it reports nothing else."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self._sizes: dict[str, dict[str, str]] = {}

    def write_artifacts(self, run_id: str, artifacts: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as directory:
            for name, content in artifacts.items():
                Path(directory, name).parent.mkdir(exist_ok=True)
                Path(directory, name).write_bytes(content)
            self._client.log_artifacts(run_id, directory)
        self._sizes.setdefault(run_id, {}).update({k: str(len(v)) for k, v in artifacts.items()})

    def read_artifact(self, run_id: str, artifact: str) -> bytes | None:
        # The client would retry the download of a missing file for minutes.
        if artifact not in self._get_file_sizes(run_id):
            return None
        with tempfile.TemporaryDirectory() as directory:
            try:
                return Path(
                    self._client.download_artifacts(run_id, artifact, directory)
                ).read_bytes()
            except (MlflowException, requests.RequestException) as error:
                raise _build_server_error(error) from None

    def get_signatures(self, run_ids: list[str]) -> list[dict[str, str]]:
        with ThreadPool(_READER_THREAD_COUNT) as pool:
            return pool.map(self._get_file_sizes, run_ids)

    def format_location(self, run_id: str, artifact: str) -> str:
        return f"{artifact} of the MLflow run {run_id}"

    def _get_file_sizes(self, run_id: str) -> dict[str, str]:
        if run_id not in self._sizes:
            try:
                files = self._client.list_artifacts(run_id)
            except (MlflowException, requests.RequestException) as error:
                raise _build_server_error(error) from None
            self._sizes[run_id] = {
                file.path: str(file.file_size) for file in files if not file.is_dir
            }
        return self._sizes[run_id]


class RemoteBackend:
    """A `Backend` on MLflow's client. The first write, not the constructor, creates the experiment."""

    def __init__(
        self, uri: str, name: str, study_id: str, directory: Path, reference: str | None = None
    ) -> None:
        self._is_http = uri.startswith("http")
        self._name, self._study_id, self._directory = name, study_id, directory
        self._cancelled = threading.Event()
        try:
            if self._is_http:  # fail on a wrong URI now, not after the client's retries
                requests.get(f"{uri.rstrip('/')}/health", timeout=15, allow_redirects=False)
        except requests.exceptions.SSLError:
            pass  # the server responds, and MLflow has its own certificate settings
        except requests.RequestException as error:
            raise InputError(f"no MLflow server responds ({type(error).__name__})") from None
        try:
            self.client = MlflowClient(uri)
            self._experiment = self._find_experiment(reference)
        except Exception as error:  # database drivers raise their own exception types
            raise InputError(" ".join(str(error).split())[:300]) from None
        self.artifacts = (
            ServerArtifactStore(self.client) if self._is_http else ArtifactDirectory(directory)
        )

    def list_runs(self, deleted: bool = False) -> list[Run]:
        runs = self._search_runs(self.get_experiment_id(), deleted)
        return [Run(r.info.run_id, r.info.status, r.data.tags, r.data.metrics) for r in runs]

    def write_runs(self, writes: list[RunWrite]) -> list[str]:
        self._experiment = self._experiment or self._create_experiment()
        # Unlike ThreadPoolExecutor, ThreadPool does not block Ctrl-C during a server outage.
        with ThreadPool(_WRITER_THREAD_COUNT if self._is_http else 1) as pool:
            return pool.map(self._write_with_retry, writes, chunksize=1)

    def cancel_writes(self) -> None:
        self._cancelled.set()

    def delete_run(self, run_id: str) -> None:
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)

    def get_experiment_id(self) -> str | None:
        return self._experiment.experiment_id if self._experiment else None

    def get_experiment_tags(self) -> dict[str, str]:
        try:
            return self.client.get_experiment(self._experiment_id).tags
        except (MlflowException, requests.RequestException) as error:
            raise _build_server_error(error) from None

    def set_experiment_tags(self, tags: dict[str, str]) -> None:
        try:
            for name, value in tags.items():
                self.client.set_experiment_tag(self._experiment_id, name, value)
        except (MlflowException, requests.RequestException) as error:
            raise _build_server_error(error) from None

    def is_experiment_deleted(self) -> bool:
        return bool(self._experiment and self._experiment.lifecycle_stage == "deleted")

    def restore_experiment(self) -> None:
        self.client.restore_experiment(self._experiment_id)
        self._experiment = self.client.get_experiment(self._experiment_id)

    def is_owned_by_other_directory(self) -> bool:
        owner_id = self._experiment and self._experiment.tags.get(_OWNER_TAG)
        return bool(owner_id) and owner_id != self._directory_id

    def claim_experiment(self) -> str:
        """Tag the experiment as owned by this directory, and return a `reference` to it."""
        self._experiment = experiment = self._experiment or self._create_experiment()
        for name, value in self._build_ownership_tags().items():
            if experiment.tags.get(name) != value:
                self.client.set_experiment_tag(experiment.experiment_id, name, value)
        return _format_reference(experiment)

    def fork_experiment(self, study_id: str) -> None:
        """Switch to the experiment of `study_id`, and copy the finished training runs into it.

        A second call with the same `study_id` completes an interrupted copy.
        """
        source_experiment_id, self._study_id = self.get_experiment_id(), study_id
        self._experiment = self._find_experiment(None)
        restore_deleted_experiment(self)
        copied_keys = {run.tags.get("key") for run in self.list_runs() if run.status == "FINISHED"}
        for run in self._search_runs(source_experiment_id):
            tags, run_id = dict(run.data.tags), run.info.run_id
            if run.info.status != "FINISHED" or tags.get("kind") not in _TRAINED_RUN_KINDS:
                continue
            if tags.get("key", run_id) in copied_keys:
                continue
            tags.pop("mlflow.parentRunId", None)
            write = RunWrite(None, "FINISHED", tags, run.data.params)
            write.seconds = (run.info.end_time - run.info.start_time) / 1000
            for name, value in run.data.metrics.items():
                points = sorted(self.client.get_metric_history(run_id, name), key=lambda p: p.step)
                if points[-1].step:
                    write.curves[name] = [point.value for point in points]
                else:
                    write.metrics[name] = value
            for name in self.artifacts.get_signatures([run_id])[0]:
                write.artifacts[name] = self.artifacts.read_artifact(run_id, name) or b""
            self.write_runs([write])

    @property
    def _experiment_id(self) -> str:
        assert self._experiment, "the experiment must exist before this call"
        return self._experiment.experiment_id

    @property
    def _directory_id(self) -> str:
        """The inode number, which a move preserves and a copy does not."""
        return str(self._directory.stat().st_ino)

    def _build_ownership_tags(self) -> dict[str, str]:
        return {"brainmgf": self._study_id, _OWNER_TAG: self._directory_id}

    def _search_runs(
        self, experiment_id: str | None, deleted: bool = False
    ) -> Iterator[entities.Run]:
        view, page_token = ViewType.DELETED_ONLY if deleted else ViewType.ACTIVE_ONLY, None
        while experiment_id:
            page = self.client.search_runs(
                [experiment_id],
                "",
                view,
                order_by=["attributes.start_time ASC"],
                page_token=page_token,
            )
            yield from page
            if not (page_token := page.token):
                return

    def _write_with_retry(self, write: RunWrite) -> str:
        """Retry a request that a server restart interrupts; the client retries only refused ones."""
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        now = int(time.time() * 1000)
        run_id = write.id
        is_retry = False
        while not self._cancelled.is_set():
            try:
                run_id = (
                    run_id
                    or (is_retry and self._find_incomplete_run(write))
                    or self._create_run(write, now)
                )
                self._apply_write(run_id, write, now)
                return run_id
            except (MlflowException, requests.RequestException) as error:
                error_code = getattr(error, "error_code", _TRANSIENT_ERROR_CODES[0])
                is_transient = error_code in _TRANSIENT_ERROR_CODES
                if not (is_transient and self._is_http) or time.monotonic() > deadline:
                    raise
            is_retry = True
            self._cancelled.wait(2)
        raise SweepError("the write was cancelled")

    def _create_run(self, write: RunWrite, now: int) -> str:
        start = now - write.milliseconds
        return self.client.create_run(self._experiment_id, start, write.tags).info.run_id

    def _find_incomplete_run(self, write: RunWrite) -> str | None:
        """Return the run's id if the server created it but the response was lost."""
        query = f"tags.key = '{write.tags['key']}' and attributes.status = 'RUNNING'"
        return next(
            (r.info.run_id for r in self.client.search_runs([self._experiment_id], query)), None
        )

    def _apply_write(self, run_id: str, write: RunWrite, now: int) -> None:
        """Log `write` to an existing run. This is idempotent."""
        if write.artifacts:
            self.artifacts.write_artifacts(run_id, write.artifacts)
        self.client.log_batch(
            run_id,
            [Metric(name, value, now, step) for name, value, step in write.list_metric_points()],
            [Param(*pair) for pair in write.params.items()],
            [RunTag(*pair) for pair in write.tags.items()] if write.id else [],
        )
        if write.id and write.seconds is not None:
            run = self.client.get_run(run_id).info
            self.client.set_terminated(
                run_id, write.status or run.status, run.start_time + write.milliseconds
            )
        elif write.status:
            self.client.set_terminated(run_id, write.status, now)

    def _find_experiment(self, reference: str | None) -> Experiment | None:
        """Find it by `reference` or study id, not by name, which two users' studies can share."""
        if reference:
            with suppress(MlflowException):  # erased, or another user's
                experiment = self.client.get_experiment(reference.partition("@")[0])
                if _format_reference(experiment) == reference:
                    return experiment
        query = f"tags.brainmgf = '{self._study_id}'"
        experiments = self.client.search_experiments(ViewType.ALL, filter_string=query)
        # Release 0.1.0 created an empty duplicate of a deleted experiment.
        return max(experiments, key=self._rank_experiment, default=None)

    def _rank_experiment(self, experiment: Experiment) -> tuple[bool, bool, int]:
        runs = self.client.search_runs([experiment.experiment_id], "", ViewType.ALL, max_results=1)
        return bool(runs), experiment.lifecycle_stage == "active", experiment.creation_time or 0

    def _create_experiment(self) -> Experiment:
        tags = EXPERIMENT_TAGS | self._build_ownership_tags()
        location = None if self._is_http else ArtifactDirectory(self._directory).root.as_uri()
        try:
            experiment_id = self.client.create_experiment(self._name, location, tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise _build_server_error(error) from None
            name = f"{self._name} ({time.strftime('%Y-%m-%d %H:%M:%S')}, {self._study_id[:6]})"
            experiment_id = self.client.create_experiment(name, location, tags)
        return self.client.get_experiment(experiment_id)


def _format_reference(experiment: Experiment) -> str:
    """Return `ID@CREATION_TIME`, since a reinstalled server reuses experiment ids."""
    return f"{experiment.experiment_id}@{experiment.creation_time}"


def _build_server_error(error: Exception) -> SweepError:
    cause = " ".join(redact_secrets(str(error)).split())[:300]
    return SweepError(f"an MLflow request failed: {cause}. Check the server.")
