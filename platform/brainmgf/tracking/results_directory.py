"""The results directory: its study, its lock, and the backend that stores its runs."""

import json
import os
import re
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from filelock import FileLock, Timeout

from brainmgf.errors import InputError, redact_secrets
from brainmgf.tracking import database
from brainmgf.tracking.artifact_directory import format_stat_signature
from brainmgf.tracking.backend import MLFLOW_SETTINGS, Backend, restore_deleted_experiment
from brainmgf.tracking.database import DATABASE_FILE
from brainmgf.tracking.directory_metadata import (
    FORMAT_VERSION,
    METADATA_FILE,
    DirectoryMetadata,
    generate_study_id,
    read_directory_metadata,
    recover_directory_metadata,
)
from brainmgf.tracking.empty_store import EmptyStore
from brainmgf.tracking.local_backend import LOCAL_STUDY_ID, LocalBackend
from brainmgf.utils.cache_entries import read_cache_entry, write_cache_entry
from brainmgf.utils.files import (
    compute_digest,
    get_cache_directory,
    make_private_directory,
    resolve_sqlite_uri,
    write_atomically,
)
from brainmgf.utils.processes import override_environment

# Imported lazily: they load NumPy or MLflow, which would delay the study's validation errors.
if TYPE_CHECKING:
    from brainmgf.tracking.remote_backend import RemoteBackend
    from brainmgf.tracking.store import Store

LOG_FILE, _LOCK_FILE = "sweep.log", ".lock"


def get_default_directory(name: str) -> Path:
    return Path("results", re.sub(r"[^\w.+ -]", "_", name).strip(". ") or "study")


def is_sweep_running(directory: Path) -> bool:
    try:
        with FileLock(directory / _LOCK_FILE, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


class ResultsDirectory:
    """Opens the store of a results directory. `exit_stack` closes all that is opened."""

    def __init__(self, path: Path, exit_stack: ExitStack, uri: str | None = None) -> None:
        self.path, self._exit_stack = path, exit_stack
        self._uri = uri and resolve_sqlite_uri(uri, Path())
        self.warnings: list[str] = []  # repairs and migrations made while opening it
        self._database_path = path / DATABASE_FILE
        self._empty_store: EmptyStore | None = None
        self._is_locked = False

    def reserve_for_study(self, name: str) -> None:
        """Lock an existing results directory, or raise if the path is not the study `name`'s.

        This creates nothing, so it can be called before any data is read.
        """
        if not self.is_new:
            metadata = read_directory_metadata(self.path)
            if metadata.name != name:
                raise InputError(
                    f"{self.path} holds the study {metadata.name}, not {name}. Choose another "
                    "directory with --out, or give the study that name to resume it."
                )
            tracking = metadata.tracking and resolve_sqlite_uri(metadata.tracking, Path())
            if self._uri and redact_secrets(self._uri) != tracking:
                raise InputError(
                    f"{self.path} stores its runs in {tracking or DATABASE_FILE}, and tracking.uri or "
                    f"MLFLOW_TRACKING_URI is {redact_secrets(self._uri)}. Unset that, or choose another --out."
                )
            self.acquire_lock()
        elif self.path.exists() and (
            self.path.is_file()
            or any(not entry.name.startswith(".") for entry in self.path.iterdir())
        ):
            raise InputError(
                f"{self.path} is neither empty nor a results directory. "
                "Choose a new or empty directory with --out."
            )

    @property
    def is_new(self) -> bool:
        return not ((self.path / METADATA_FILE).exists() or recover_directory_metadata(self.path))

    def prepare_store(self) -> None:
        """Start creating an empty database, concurrently with imports and data loading."""
        if not self._uri and not self._database_path.exists():
            self._empty_store = self._exit_stack.enter_context(closing(EmptyStore()))

    def open_writable_store(self, name: str) -> Store:
        """Open the store for a sweep. Deleted or corrupt data is restored, or counts as missing."""
        from brainmgf.tracking import integrity, records

        self.acquire_lock()
        self.reserve_for_study(name)  # again: another sweep may have run since the first call
        tracking = self._uri and redact_secrets(self._uri)
        new_metadata = DirectoryMetadata(
            format=FORMAT_VERSION, name=name, id=generate_study_id(), tracking=tracking
        )
        metadata = new_metadata if self.is_new else read_directory_metadata(self.path)
        verified_signatures = self._load_verified_signatures()
        with database.translate_errors(self._database_path):
            if metadata.tracking:
                backend: Backend = self._claim_experiment(metadata)
            else:
                metadata.save_to_directory(self.path)
                self._ensure_database(verified_signatures)
                backend = self._open_local_backend(metadata)
                self.warnings += restore_deleted_experiment(backend)
            store = self._create_store(backend, verified_signatures)
        integrity.verify_runs(store, require_checkpoints=True)

        def save_final_state(exception_type: object, *_: object) -> None:
            store.close()  # the state below must include the writer's last commit
            with suppress(OSError):
                if metadata.tracking:
                    metadata.sweep = records.get_last_sweep_number(store)
                    metadata.save_to_directory(self.path)
                elif exception_type:
                    verified_signatures.pop(DATABASE_FILE, None)
                else:
                    verified_signatures[DATABASE_FILE] = format_stat_signature(
                        self._database_path.stat()
                    )

        self._exit_stack.push(save_final_state)
        return store

    def open_store(self) -> Store:
        """Open the store for reading. Deleted or corrupt runs are in `Store.missing_runs`."""
        from brainmgf.tracking import integrity

        metadata = read_directory_metadata(self.path)
        remote = self._open_remote_backend(metadata) if metadata.tracking else None
        with database.translate_errors(self._database_path):
            backend = remote or self.open_backend()
            if backend.is_experiment_deleted():
                raise InputError(self.format_restore_instructions(backend))
            store = self._create_store(backend, self._load_verified_signatures())
        if remote and not remote.get_experiment_id():
            raise InputError(
                f"{metadata.tracking} has no experiment of this directory that you can access. "
                "If it was erased, run the sweep again."
            )
        if remote and remote.is_owned_by_other_directory():
            store.last_sweep_number = metadata.sweep
        integrity.verify_runs(store, require_checkpoints=False)
        return store

    def open_backend(self) -> Backend:
        metadata = read_directory_metadata(self.path)
        if metadata.tracking:
            return self._open_remote_backend(metadata)
        if not self._database_path.exists():
            raise InputError(
                f"{self._database_path} is missing. Copy the directory again, or run the sweep again."
            )
        with database.translate_errors(self._database_path):
            return self._open_local_backend(metadata)

    def open_client_backend(self) -> RemoteBackend:
        """Return a backend with an MLflow client, for operations that `Backend` lacks."""
        metadata = read_directory_metadata(self.path)
        if metadata.tracking:
            return self._open_remote_backend(metadata)
        self.upgrade_database()
        return self._open_local_client(metadata)

    def resolve_tracking_uri(self, metadata: DirectoryMetadata) -> str:
        """Return `metadata.tracking`, with the password from the study or the environment."""
        configured_uris = [self._uri or "", os.environ.get("MLFLOW_TRACKING_URI", "")]
        stored_uri = metadata.tracking or ""
        return resolve_sqlite_uri(
            next((uri for uri in configured_uris if redact_secrets(uri) == stored_uri), stored_uri),
            Path(),
        )

    def format_restore_instructions(self, backend: Backend) -> str:
        uri = (
            read_directory_metadata(self.path).tracking
            or f"sqlite:///{self._database_path.resolve()}"
        )
        return (
            f"the experiment of {self.path} was deleted in MLflow. To restore it, run the sweep again, "
            f"or `mlflow experiments restore -x {backend.get_experiment_id()}` with MLFLOW_TRACKING_URI={uri}. "
            "Until then, `mlflow gc` would erase it."
        )

    def upgrade_database(self) -> None:
        """Migrate to the installed MLflow's schema, the only one that its client and UI accept."""
        if database.read_revision(self._database_path) != database.get_installed_revision():
            self.acquire_lock()
            backup = database.upgrade_schema(self._database_path)
            self.warnings.append(
                f"{self._database_path} was migrated for the installed MLflow. "
                f"The original is saved as {backup.name}."
            )

    def acquire_lock(self) -> None:
        try:
            if not self._is_locked:
                if self.is_new:
                    make_private_directory(self.path)
                self._exit_stack.enter_context(FileLock(self.path / _LOCK_FILE, timeout=0))
                self._is_locked = True
        except Timeout:
            raise InputError(
                f"{self.path}: another sweep is running in this directory. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path}: {error.strerror}. Use a writable directory, or copy the results into one."
            ) from None

    def _create_store(self, backend: Backend, verified_signatures: dict[str, str]) -> Store:
        from brainmgf.tracking.store import Store

        store = self._exit_stack.enter_context(closing(Store(backend, verified_signatures)))
        store.warnings = self.warnings
        return store

    def _load_verified_signatures(self) -> dict[str, str]:
        """Return the cached signatures, which avoid rereading checkpoints. They are saved on exit."""
        cache_path = get_cache_directory() / "seen" / compute_digest(os.fspath(self.path.resolve()))
        cached_signatures = json.loads(read_cache_entry(cache_path) or "{}")
        signatures = dict(cached_signatures)

        def save_signatures() -> None:
            if signatures != cached_signatures:
                write_cache_entry(cache_path, json.dumps(dict(signatures)).encode())

        self._exit_stack.callback(save_signatures)
        return signatures

    def _ensure_database(self, verified_signatures: dict[str, str]) -> None:
        """Quarantine a corrupt database, and create an empty one if there is none."""
        path, verified_signature = self._database_path, verified_signatures.get(DATABASE_FILE)
        is_changed = path.exists() and format_stat_signature(path.stat()) != verified_signature
        if is_changed and database.is_corrupt(path):
            self.warnings.append(
                f"{path} was corrupt, so every fit was trained again. It is kept as "
                f"{database.quarantine_database(path).name}."
            )
        if not path.exists():
            Path(f"{path}-journal").unlink(missing_ok=True)
            empty_store = self._empty_store or self._exit_stack.enter_context(closing(EmptyStore()))
            write_atomically(path, empty_store.read_bytes(), durable=True)

    def _open_local_backend(self, metadata: DirectoryMetadata) -> Backend:
        if database.read_revision(self._database_path) not in database.TESTED_REVISIONS:
            self.upgrade_database()
        backend = LocalBackend(self.path, metadata.name)
        with suppress(sqlite3.OperationalError):  # a read-only copy can still be read
            backend.update_artifact_paths()
        if database.read_revision(self._database_path) in database.TESTED_REVISIONS:
            return backend
        return self._open_local_client(metadata)

    def _open_local_client(self, metadata: DirectoryMetadata) -> RemoteBackend:
        # A symlink, so that no character of the directory's path is parsed as URI syntax.
        link = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()), DATABASE_FILE)
        link.symlink_to(self._database_path.resolve())
        return self._connect_client(
            f"sqlite:///{link}", metadata.model_copy(update={"id": LOCAL_STUDY_ID})
        )

    def _open_remote_backend(self, metadata: DirectoryMetadata) -> RemoteBackend:
        uri = self.resolve_tracking_uri(metadata)
        file = uri.removeprefix("sqlite:///").partition("?")[0]
        if uri.startswith("sqlite:///") and not (self._is_locked or Path(file).exists()):
            raise InputError(
                f"{self.path} stores its runs in {file}, which is missing. Restore that file."
            )
        try:
            return self._connect_client(uri, metadata)
        except InputError as error:
            raise InputError(
                f"tracking.uri {metadata.tracking}: {redact_secrets(str(error))}. Check the URI, "
                "and MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            ) from None

    def _connect_client(self, uri: str, metadata: DirectoryMetadata) -> RemoteBackend:
        settings, parts = dict(MLFLOW_SETTINGS), urlsplit(uri)
        if uri.startswith("http") and parts.password:  # MLflow quotes the URI in its messages
            settings["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username or "")
            settings["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
            uri = redact_secrets(uri)
        self._exit_stack.enter_context(override_environment(**settings))
        from brainmgf.tracking.remote_backend import RemoteBackend

        return RemoteBackend(uri, metadata.name, metadata.id, self.path, metadata.experiment)

    def _claim_experiment(self, metadata: DirectoryMetadata) -> Backend:
        """Make this directory the experiment's only writer. A copied directory forks it first."""
        # Connect first, so that an invalid URI is never saved.
        backend = self._open_remote_backend(metadata)
        if backend.is_owned_by_other_directory():
            # `id` names the original until every run is copied, so an interrupt loses no run.
            metadata.pending_id = metadata.pending_id or generate_study_id()
            metadata.save_to_directory(self.path)
            backend.fork_experiment(metadata.pending_id)
            metadata.id, metadata.pending_id = metadata.pending_id, None
            self.warnings.append(
                f"{self.path} is a copy, so it now has an MLflow experiment of its own."
            )
        self.warnings += restore_deleted_experiment(backend)
        metadata.experiment = backend.claim_experiment()
        metadata.tracking = redact_secrets(self.resolve_tracking_uri(metadata))
        metadata.save_to_directory(self.path)
        return backend
