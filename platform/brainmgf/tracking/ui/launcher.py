"""Start the MLflow UI for one study, on loopback and behind a token."""

import atexit
import html
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

from brainmgf.errors import InputError, SweepError, redact_secrets
from brainmgf.tracking import database
from brainmgf.tracking.backend import MLFLOW_SETTINGS
from brainmgf.tracking.database import DATABASE_FILE
from brainmgf.tracking.directory_metadata import read_directory_metadata
from brainmgf.tracking.results_directory import ResultsDirectory
from brainmgf.tracking.ui.views import DEFAULT_VIEW_QUERY

_STARTUP_TIMEOUT_SECONDS = 180


@dataclass(repr=False)
class Server:
    """The result of `ui`. It serves until `close()` is called or this process exits.

    Attributes:
        url: The link to open in a browser.
        log: The file that the server writes its messages to.
        notices: Warnings about the results directory.

    Example:
        >>> webbrowser.open(brainmgf.ui("results/study", wait=False).url)
    """

    url: str
    log: Path
    process: subprocess.Popen[bytes] | None = None  # None for a shared server
    notices: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join([f"MLflow is at {self.url}", *(f"warning: {n}" for n in self.notices)])

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        notices = "".join(f"<br>warning: {html.escape(notice)}" for notice in self.notices)
        return f'MLflow is at <a href="{url}" target="_blank">{url}</a>{notices}'

    def wait(self) -> None:
        """Serve until interrupted."""
        print(f"{self}\nCtrl-C stops it." if self.process else self, flush=True)
        if self.process:
            try:
                self.process.wait()
                raise _build_exit_error(self.log)
            finally:
                self.close()

    def close(self) -> None:
        if self.process and self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()  # the server exits when stdin closes
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


def launch_ui(path: Path, port: int | None) -> Server:
    """Start the UI, even if runs or the experiment are deleted, since it can restore them."""
    metadata = read_directory_metadata(path)
    temporary_directory = Path(tempfile.mkdtemp(prefix="brainmgf"))
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    with ExitStack() as stack:
        results = ResultsDirectory(path, stack)
        if not all(os.access(p, os.W_OK) for p in (path, *path.glob(DATABASE_FILE))):
            results = ResultsDirectory(_create_writable_copy(path, temporary_directory), stack)
            results.warnings.append(
                f"{path} is read-only, so changes made in the UI are not saved."
            )
        backend = results.open_backend()
        if not (experiment_id := backend.get_experiment_id()):
            raise InputError(f"{path} has no runs yet. Run the sweep first.")
        if backend.is_experiment_deleted():
            results.warnings.append(
                ResultsDirectory(path, stack).format_restore_instructions(backend)
            )
        if not metadata.tracking:
            results.upgrade_database()
        # Relative, so that no character of the directory's path is parsed as URI syntax.
        store_uri = (
            results.resolve_tracking_uri(metadata)
            if metadata.tracking
            else f"sqlite:///{DATABASE_FILE}"
        )
    page, log = f"#/experiments/{experiment_id}/runs?{DEFAULT_VIEW_QUERY}", results.path / "ui.log"
    if store_uri.startswith("http"):
        return Server(
            f"{redact_secrets(store_uri).rstrip('/')}/{page}", log, None, results.warnings
        )
    token = secrets.token_urlsafe(32)
    process, port = _start_server(store_uri, token, port, log, temporary_directory)
    server = Server(f"http://127.0.0.1:{port}/?token={token}{page}", log, process, results.warnings)
    atexit.register(server.close)
    if not _is_responding(port):
        server.close()
        raise _build_exit_error(log)
    return server


def _create_writable_copy(path: Path, temporary_directory: Path) -> Path:
    """Copy the database, which MLflow writes to when opening it, and symlink the artifacts."""
    read_directory_metadata(path).save_to_directory(temporary_directory)
    (temporary_directory / "artifacts").symlink_to(path.resolve() / "artifacts")
    if (path / DATABASE_FILE).exists():
        with database.translate_errors(path / DATABASE_FILE):
            database.copy_database(path / DATABASE_FILE, temporary_directory / DATABASE_FILE)
    return temporary_directory


def _start_server(
    store_uri: str, token: str, port: int | None, log: Path, temporary_directory: Path
) -> tuple[subprocess.Popen[bytes], int]:
    """Bind the port here and pass the socket on, so that no other program can take the port."""
    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except (OSError, OverflowError) as error:
        raise InputError(f"--port {port}: {error}. Choose another, or omit the option.") from None
    with listener, log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "brainmgf.tracking.ui.server"],
            cwd=log.parent,
            env=os.environ | MLFLOW_SETTINGS,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            bufsize=0,
            start_new_session=True,  # so that a notebook's interrupt does not stop it
        )
        settings = {"store": store_uri, "token": token, "listener": listener.fileno()}
        assert process.stdin
        process.stdin.write(
            json.dumps(settings | {"scratch": str(temporary_directory)}).encode() + b"\n"
        )
        return process, listener.getsockname()[1]


def _build_exit_error(log: Path) -> SweepError:
    with suppress(OSError):
        last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return SweepError(f"the MLflow UI stopped: {redact_secrets(last_line)}. See {log}.")
    return SweepError("the MLflow UI stopped.")


def _is_responding(port: int) -> bool:
    """Block until the server responds; return False as soon as its process exits."""
    connection = HTTPConnection("127.0.0.1", port, timeout=_STARTUP_TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/")
        connection.getresponse()
    except OSError:
        return False
    finally:
        connection.close()
    return True
