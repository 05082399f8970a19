"""An interrupt leaves no writer thread behind, and loses no stored run."""

import shutil
import threading
import time
from contextlib import closing

import pytest
from mlflow.exceptions import MlflowException

import brainmgf
from brainmgf.tracking import store as store_module
from brainmgf.tracking.backend import RunWrite
from brainmgf.tracking.empty_store import EmptyStore
from brainmgf.tracking.local_backend import LocalBackend
from brainmgf.tracking.recorder import Recorder
from brainmgf.tracking.remote_backend import RemoteBackend
from support.helpers import create_study_content, search_mlflow_runs

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def shared_uri(tmp_path):
    with closing(EmptyStore()) as empty_store:
        (tmp_path / "shared.db").write_bytes(empty_store.read_bytes())
    return f"sqlite:///{tmp_path}/shared.db"


def test_queued_writes_are_committed_before_an_interrupted_sweep_returns(
    cohort, tmp_path, monkeypatch
):
    write_runs, log_tables = LocalBackend.write_runs, Recorder.log_tables
    writer_threads = set()

    def write_runs_slowly(backend, writes):
        writer_threads.add(threading.current_thread())
        time.sleep(0.2)
        return write_runs(backend, writes)

    def log_tables_and_interrupt(*arguments):
        log_tables(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalBackend, "write_runs", write_runs_slowly)
    monkeypatch.setattr(Recorder, "log_tables", log_tables_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)

    assert [thread.is_alive() for thread in writer_threads] == [False]
    runs = LocalBackend(tmp_path, "test").list_runs()
    assert [run.tags["selected"] for run in runs if run.tags["kind"] == "fit"] == ["true"] * 3


def test_close_cancels_the_retries_for_an_unavailable_server(shared_uri, tmp_path, monkeypatch):
    def refuse_request(*_, **__):
        raise MlflowException("unavailable")

    backend = RemoteBackend(shared_uri, "test", "0a", tmp_path)
    backend.claim_experiment()
    store = store_module.Store(backend)
    monkeypatch.setattr(backend, "_is_http", True)
    monkeypatch.setattr(backend.client, "create_run", refuse_request)
    monkeypatch.setattr(store_module, "_CLOSE_TIMEOUT_SECONDS", 1)
    store.put_run("key", RunWrite())

    store.close()

    with pytest.raises(brainmgf.SweepError, match="cancelled"):
        store.raise_error()


def test_an_interrupted_copy_of_a_shared_experiment_resumes(
    cohort, shared_uri, tmp_path, monkeypatch
):
    content = create_study_content(cohort, ["linear"], tracking={"uri": shared_uri})
    original = brainmgf.run(content, tmp_path / "original")
    copy_directory = shutil.copytree(original.folder, tmp_path / "copy")
    write_runs = RemoteBackend.write_runs

    def write_and_interrupt(*arguments):
        write_runs(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RemoteBackend, "write_runs", write_and_interrupt)
        brainmgf.run(content, copy_directory)

    assert brainmgf.summarise(copy_directory).summary.equals(original.summary)
    assert brainmgf.run(content, copy_directory).trained == 0
    client = search_mlflow_runs(None, uri=shared_uri)[0]
    fit_counts = [
        len(client.search_runs([experiment.experiment_id], "tags.kind = 'fit'"))
        for experiment in client.search_experiments()
        if "test" in experiment.name
    ]
    assert fit_counts == [3, 3]
