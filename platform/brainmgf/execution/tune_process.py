"""Runs Ray in a subprocess that exits with the driver, even if the driver is killed.

This isolates the caller from Ray's settings and logging, and Tune's loop from MLflow's writes.
"""

import contextlib
import gc
import os
import pickle
import queue
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

from brainmgf.errors import InputError, SweepError
from brainmgf.execution.messages import Device, ExecutionOptions, LogMessage, Message
from brainmgf.utils.processes import (
    SINGLE_THREAD_ENVIRONMENT,
    close_stdin,
    kill_descendants,
    redirect_output,
)

if TYPE_CHECKING:  # the subprocess starts Ray before it imports these
    from brainmgf.execution.jobs import Job
    from trainables.types import Data

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DEDUP_LOGS": "0",  # otherwise identical lines from several workers are delayed and merged
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",  # the scheduler logs them, except for deliberate exits
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the dispatcher limits the number of trials
}
_LOCAL_SETTINGS = {
    # Tune's trials cannot use prestarted workers, and nothing reads the metrics.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # Each training step frees and allocates the same buffers, so malloc should retain them.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456",
}
_MAX_TEMP_PATH_LENGTH = 20  # Ray's sockets are below it, and a socket path is limited to 103 bytes
_LOG_DELAY_SECONDS = 1  # the output of a cluster's workers arrives after their results
_MAX_BUFFERED_REPORTS = 256  # beyond this, training waits for the store


def get_loopback_settings(temp_directory: str) -> dict[str, str]:
    """Return the environment for a Ray instance that only this user's local processes can reach."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": temp_directory,
    }


class TuneProcess:
    """The driver's interface to the subprocess. Results arrive in any order."""

    def __init__(self, address: str | None, workers: int | None, device: Device = "auto") -> None:
        self.options = ExecutionOptions(address, workers, device)
        self._report_count = self._acknowledged_count = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._log_path: Path | None = None
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inbox: queue.Queue[Any] = queue.Queue(_MAX_BUFFERED_REPORTS)

    def start(self) -> None:
        """Start Ray without waiting for it, so that it starts while the data is read."""
        is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH or os.name == "nt"
        self._temp_directory = Path(tempfile.mkdtemp(prefix="bm", dir=None if is_short else "/tmp"))
        environment = {**os.environ, **RAY_SETTINGS, **SINGLE_THREAD_ENVIRONMENT}
        if not self.options.address:
            environment |= get_loopback_settings(str(self._temp_directory)) | _LOCAL_SETTINGS
        with (self._temp_directory / "start.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(self._temp_directory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._temp_directory,
                env=environment,
                start_new_session=True,  # only the driver gets Ctrl-C, as it saves results first
            )
        self._outbox.put(self.options)
        for target, pipe in (
            (self._write_messages, self._process.stdin),
            (self._read_messages, self._process.stdout),
        ):
            threading.Thread(target=target, args=[pipe], daemon=True).start()

    def load(self, data: Data, log_path: Path) -> None:
        if self._process is None:
            self.start()
        self._log_path = log_path.resolve()
        self._outbox.put((data, self._log_path))

    def submit(self, jobs: list[Job]) -> None:
        self._outbox.put(jobs)

    def receive_message(self, timeout: float) -> Message:
        """Return the next message, or an empty report after `timeout` seconds.

        This acknowledges earlier reports, so submit the jobs that follow from them first.
        """
        if self._acknowledged_count < self._report_count:
            self._outbox.put(self._report_count)
            self._acknowledged_count = self._report_count
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return []
        if isinstance(message, Exception):
            raise message
        if not isinstance(message, LogMessage):
            self._report_count += 1
        return message

    def close(self) -> None:
        """Kill the subprocess and its descendants. A cluster then releases the job's resources."""
        if self._process is None:
            return
        if self.options.address and self._report_count:
            time.sleep(_LOG_DELAY_SECONDS)
        kill_descendants(self._process.pid)
        self._process.kill()
        self._process.wait()
        self._process = None
        self._outbox.put(None)
        _remove_temp_directory(self._temp_directory, self._log_path)

    def _write_messages(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (message := self._outbox.get()) is not None:
                _write_message(pipe, message)
                del message  # one message holds all the graphs

    def _read_messages(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError), pipe:
            while True:
                self._inbox.put(pickle.load(pipe))
        self._inbox.put(SweepError("Ray stopped unexpectedly; sweep.log has the cause."))


def _remove_temp_directory(directory: Path, log_path: Path | None) -> None:
    """First append to `log_path` what processes printed before they were redirected to it."""
    with contextlib.suppress(OSError), (log_path or Path(os.devnull)).open("ab") as log:
        worker_logs = directory.glob("ray/session_latest/logs/worker-*.[oe][ur][tr]")
        for path in [directory / "start.log", *worker_logs]:
            with path.open("rb") as lines:
                log.writelines(line for line in lines if not line.startswith(b":"))
    shutil.rmtree(directory, ignore_errors=True)


def _write_message(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _run_subprocess(temp_directory: Path) -> NoReturn:
    from_driver, to_driver = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    close_stdin()  # Ray's processes inherit it
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read_messages() -> None:
        try:
            while True:
                inbox.put(pickle.load(from_driver))
        finally:  # the pipe closes when the driver dies, even by SIGKILL
            kill_descendants(os.getpid())
            _remove_temp_directory(temp_directory, None)
            os._exit(1)

    (reader := threading.Thread(target=read_messages)).start()
    try:
        _run_tune(inbox, to_driver, temp_directory)
    except BaseException as error:
        traceback.print_exc()
        wrapped = SweepError(f"Ray stopped ({str(error)[:200]}); sweep.log has the details.")
        _write_message(to_driver, error if isinstance(error, InputError | SweepError) else wrapped)
    reader.join()
    sys.exit(1)


def _run_tune(inbox: queue.SimpleQueue[Any], to_driver: IO[bytes], temp_directory: Path) -> None:
    gc.disable()  # repeated scans of the growing heap would take a fifth of the import time
    sys.modules["mlflow"] = None  # type: ignore[assignment]  # Tune imports it to count callbacks
    import ray

    from brainmgf.execution.cluster import connect_to_cluster, start_local_cluster
    from brainmgf.execution.mailbox import start_mailbox

    options: ExecutionOptions = inbox.get()
    if options.address:
        cluster = connect_to_cluster(options.address)
    else:
        cluster = start_local_cluster(options.workers, options.device)
    mailbox = start_mailbox()
    from brainmgf.execution.dispatcher import Dispatcher
    from brainmgf.execution.trainable import WorkerContext
    from brainmgf.execution.tuner import BatchScheduler, run_trials
    from brainmgf.execution.versions import get_versions

    def send_message(message: Message | Exception) -> None:
        if isinstance(message, LogMessage):
            print(message.text)
        _write_message(to_driver, message)

    gc.freeze()
    gc.enable()
    data, log_path = inbox.get()
    redirect_output(log_path)
    graphs = ray.put(data)
    del data
    if options.address:
        context = WorkerContext(graphs, mailbox, get_versions(), None)
    else:
        context = WorkerContext(graphs, mailbox, None, log_path)
    dispatcher = Dispatcher(options, cluster.get_capacity(), send_message)
    scheduler = BatchScheduler(dispatcher, cluster, inbox, mailbox, send_message)
    run_trials(scheduler, context, str(temp_directory))


if __name__ == "__main__":
    _run_subprocess(Path(sys.argv[1]))
