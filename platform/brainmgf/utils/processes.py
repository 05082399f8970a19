"""Child processes that never outlive their parent, and the environment that they inherit."""

import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import psutil

# More threads would oversubscribe the cores, and round differently from machine to machine.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)


def count_usable_cores() -> int:
    from joblib import cpu_count  # it respects affinity and container limits

    return cpu_count()


@contextlib.contextmanager
def open_process_pool(worker_count: int) -> Iterator[Executor]:
    """Yield a loky pool, whose workers, unlike the standard library's, do not rerun `__main__`."""
    from joblib.externals.loky import ProcessPoolExecutor

    existing_threads = {*threading.enumerate()}
    pool = ProcessPoolExecutor(
        worker_count, initializer=_exit_with_parent, env=SINGLE_THREAD_ENVIRONMENT
    )
    try:
        with warnings.catch_warnings():
            # loky replaces a worker whose memory has grown, and no work is lost by that.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            yield pool
    finally:
        pool.shutdown(kill_workers=True)
        # If Python ended while this thread frees its locks, loky would warn of a leak.
        for thread in {*threading.enumerate()} - existing_threads:
            if thread.name == "QueueFeederThread":
                thread.join(1)


@contextlib.contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set `variables`. On exit, restore the entire environment, including changes by imports."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def close_stdin() -> None:
    """Redirect stdin from the null device, so that `input()` and debuggers fail instead of blocking."""
    with Path(os.devnull).open() as null_device:
        os.dup2(null_device.fileno(), 0)


def redirect_output(log_path: Path) -> None:
    """Append stdout and stderr, of both Python and C code, to `log_path`, with line buffering."""
    with log_path.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )


def _exit_with_parent() -> None:
    """Exit this worker when its parent dies, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver reports Ctrl-C and ends them
    parent_pid = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def kill_descendants(pid: int) -> None:
    """Kill all descendants of `pid`, after suspending them so that none can spawn another."""
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        while new_descendants := [
            p for p in psutil.Process(pid).children(recursive=True) if p not in descendants
        ]:
            descendants += new_descendants
            for process in new_descendants:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
