"""deploy/tracking/serve.sh with a real PostgreSQL and moto's S3. BRAINMGF_OUTAGE=60 is the full test."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import boto3
import pytest
import requests
from mlflow import MlflowClient
from mlflow.entities import ViewType
from moto.server import ThreadedMotoServer

import brainmgf
from brainmgf.tracking.backend import RunWrite
from brainmgf.tracking.local_backend import LocalBackend
from brainmgf.tracking.remote_backend import RemoteBackend
from brainmgf.utils.processes import kill_descendants
from support import helpers
from support.helpers import (
    ROOT,
    assert_same_tables,
    create_study_content,
    search_mlflow_runs,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("server")  # started once
PASSWORDS = {"admin": "admin-secret-0123", "ada": "first-secret-0123", "ben": "other-secret-0123"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def postgres_uri():
    bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not bin_directory:
        pytest.skip("PostgreSQL is not installed: apt-get install postgresql")
    user, port = "postgres" if os.geteuid() == 0 else None, find_free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        if user:
            shutil.chown(directory, user)
        subprocess.run(
            [bin_directory / "initdb", "-U", "mlflow", "--no-sync", directory],
            user=user,
            cwd="/",
            check=True,
            capture_output=True,
        )
        options = ["-D", directory, "-F", "-h", "127.0.0.1", "-p", str(port), "-k", directory]
        process = subprocess.Popen([bin_directory / "postgres", *options], user=user, cwd="/")
        wait_until(
            lambda: (
                not subprocess.run(
                    [bin_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
                ).returncode
            )
        )
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        process.send_signal(2)
        process.wait()


class TrackingServer:
    def __init__(self, directory, database, s3):
        port, self.directory = find_free_port(), directory
        self.uri = f"http://127.0.0.1:{port}"
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            **{
                "PORT": str(port),
                "WORKERS": "1",
                "DATABASE": database,
                "ARTIFACTS": "s3://artifacts",
            },
            **{
                "MLFLOW_S3_ENDPOINT_URL": s3,
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
            },
            **{
                "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORDS["admin"],
                "MLFLOW_FLASK_SERVER_SECRET_KEY": "test",
            },
        }

    def start_process(self):
        self.process = subprocess.Popen(
            ["bash", ROOT / "deploy/tracking/serve.sh"], cwd=self.directory, env=self.environment
        )
        wait_until(self.is_healthy, 240)

    def is_healthy(self):
        assert self.process.poll() is None
        try:
            return requests.get(f"{self.uri}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def kill_process(self):
        kill_descendants(self.process.pid)
        self.process.kill()
        self.process.wait()

    def get_user_uri(self, name):
        return self.uri.replace("//", f"//{name}:{PASSWORDS[name]}@")


@pytest.fixture(scope="module")
def server(postgres_uri, tmp_path_factory):
    s3 = ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)
    s3.start()
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys).create_bucket(
        Bucket="artifacts"
    )
    server = TrackingServer(
        tmp_path_factory.mktemp("server"), postgres_uri, f"http://127.0.0.1:{port}"
    )
    try:
        server.start_process()
        for name in ("ada", "ben"):
            user = {"username": name, "password": PASSWORDS[name]}
            requests.post(
                f"{server.get_user_uri('admin')}/api/2.0/mlflow/users/create", json=user
            ).raise_for_status()
        yield server
    finally:
        server.kill_process()
        s3.stop()


def test_server_isolates_users_survives_an_outage_and_stores_no_password(
    server, cohort, tmp_path, in_process, monkeypatch
):
    content = create_study_content(cohort, ["brain_mgf", "linear"])
    receive_message = helpers.InProcessExecutor.receive_message
    brainmgf.run(content, tmp_path / "local")
    restart = threading.Timer(float(os.environ.get("BRAINMGF_OUTAGE", "1")), server.start_process)

    def receive_with_outage(self, timeout):
        time.sleep(0.5)
        if len(in_process) == 6 + 3:
            server.kill_process()
            restart.start()
        return receive_message(self, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(helpers.InProcessExecutor, "receive_message", receive_with_outage)
        assert (
            brainmgf.run(
                content | {"tracking": {"uri": server.get_user_uri("ada")}}, tmp_path / "ada"
            ).trained
            == 6
        )
    restart.join()
    assert_same_tables(tmp_path / "ada", tmp_path / "local")
    assert not (tmp_path / "ada/mlflow.db").exists()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.get_user_uri("ben"))
    assert list(
        brainmgf.run(create_study_content(cohort, ["linear"]), tmp_path / "ben").summary["variant"]
    ) == ["linear"]
    assert len(in_process) == 6 + 6 + 3
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(brainmgf.InputError, match="MLFLOW_TRACKING_PASSWORD"):
        brainmgf.summarise(tmp_path / "ada")

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ada")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORDS["ada"])
    brainmgf.summarise(tmp_path / "ada")
    assert_same_tables(tmp_path / "ada", tmp_path / "local")
    assert brainmgf.run(content, tmp_path / "ada").trained == 0
    client, runs = search_mlflow_runs(None, uri=server.uri)
    assert len([run for run in runs if run.data.tags["kind"] == "fit"]) == 6
    for run in (run for run in runs if run.data.tags["kind"] == "sweep"):
        client.download_artifacts(run.info.run_id, "", tmp_path / "ada")
    stored_bytes = str(runs).encode() + b"".join(
        file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
    )
    assert (tmp_path / "ada/manifest.json").exists() and b"secret-0123" not in stored_bytes


def test_server_runs_are_forked_verified_and_repaired(
    server, cohort, tmp_path, in_process, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ada")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORDS["ada"])
    content = create_study_content(cohort, name="repaired", validation={"folds": 2})
    directory = brainmgf.run(content, tmp_path / "first").folder
    copy = shutil.copytree(directory, tmp_path / "copy")
    client = MlflowClient(server.uri)
    experiment_id = client.get_experiment_by_name("repaired").experiment_id
    deleted_run, corrupt_run = client.search_runs([experiment_id], "tags.kind = 'fit'")

    forked = brainmgf.run(content | {"variants": ["brain_mgf", "chance"]}, copy)
    assert forked.trained == 2 and deleted_run.info.run_id not in set(forked.fits["run_id"])
    assert len(client.get_metric_history(forked.fits["run_id"][0], "valid_loss")) == 3
    expected_summary = (directory / "summary.csv").read_text()
    assert list(brainmgf.summarise(directory).summary["variant"]) == ["brain_mgf"]

    client.delete_run(deleted_run.info.run_id)
    client.log_text(corrupt_run.info.run_id, '{"test": [', "result.json")
    with pytest.raises(brainmgf.InputError) as error:
        brainmgf.summarise(directory)
    assert f"{deleted_run.info.run_id} was deleted" in str(error.value)
    assert f"{corrupt_run.info.run_id} is corrupt" in str(error.value)
    assert brainmgf.run(content, directory).trained == 2

    client.delete_experiment(experiment_id)
    experiment_count = len(client.search_experiments(ViewType.ALL))
    with pytest.raises(brainmgf.InputError, match="was deleted"):
        brainmgf.summarise(directory)
    assert brainmgf.run(content, directory).trained == 0
    assert len(client.search_experiments(ViewType.ALL)) == experiment_count
    assert (directory / "summary.csv").read_text() == expected_summary


def test_an_exported_model_is_logged_on_the_server(
    server, cohort, tmp_path, in_process, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ada")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORDS["ada"])
    directory = brainmgf.run(
        create_study_content(cohort, ["ridge"], name="exported"), tmp_path / "out"
    ).folder
    exported, client = (
        brainmgf.export(directory, "ridge", tmp_path / "model"),
        MlflowClient(server.uri),
    )
    assert not exported.warnings
    (logged_model,) = client.search_logged_models(
        [client.get_experiment_by_name("exported").experiment_id]
    )
    assert logged_model.model_uri == exported.uri and logged_model.status == "READY"


def test_lost_response_does_not_duplicate_a_run(server, tmp_path, monkeypatch):
    backend, created_ids = RemoteBackend(server.get_user_uri("ben"), "lost", "1" * 16, tmp_path), []
    create_run = backend.client.create_run

    def create_run_and_drop_response(*arguments, **options):
        created_ids.append(create_run(*arguments, **options).info.run_id)
        raise requests.ConnectionError

    monkeypatch.setattr(backend.client, "create_run", create_run_and_drop_response)
    assert backend.write_runs([RunWrite(status="FINISHED", tags={"key": "abc"})]) == created_ids
    assert [run.status for run in backend.list_runs()] == ["FINISHED"]


def test_unreachable_tracking_uri_fails_without_retries(cohort, tmp_path, in_process):
    with pytest.raises(
        brainmgf.InputError, match=r"tracking.uri http://127.0.0.1:\d+: no MLflow server responds"
    ):
        brainmgf.run(
            create_study_content(
                cohort, tracking={"uri": f"http://ada:secret@127.0.0.1:{find_free_port()}"}
            ),
            tmp_path,
        )
    assert brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path).trained == 3


def test_bulk_writes_equal_those_of_mlflows_client(cohort, tmp_path, in_process):
    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client, snapshots = search_mlflow_runs(tmp_path)[0], []
    for backend in (
        LocalBackend(tmp_path, "test"),
        RemoteBackend(uri, "other", "0" * 16, tmp_path),
    ):
        write = RunWrite(
            None,
            "SCHEDULED",
            {"mlflow.runName": "é'\""},
            {"lr": "0.1"},
            {"auc": 0.1},
            {"loss": [3, 1, 2]},
            {"a/b.txt": b"c"},
        )
        active_id, deleted_id = backend.write_runs([write, write])
        time.sleep(0.002)
        backend.write_runs(
            [RunWrite(active_id, "FINISHED", {"current": "false"}, metrics={"auc": 0.2})]
        )
        backend.delete_run(deleted_id)
        run, listed_run = (
            client.get_run(active_id),
            next(run for run in backend.list_runs() if run.id in (active_id, deleted_id)),
        )
        info = {
            k: v
            for k, v in dict(run.info).items()
            if k in ("run_name", "status", "lifecycle_stage", "user_id")
        }
        history = [
            (point.step, point.value) for point in client.get_metric_history(active_id, "loss")
        ]
        files = [file.path for file in client.list_artifacts(active_id, "a")]
        stage = client.get_run(deleted_id).info.lifecycle_stage
        snapshots.append(
            [
                info,
                run.data.to_dictionary(),
                history,
                files,
                stage,
                listed_run.tags,
                listed_run.metrics,
                backend.artifacts.read_artifact(active_id, "a/b.txt"),
            ]
        )
    assert snapshots[0] == snapshots[1] and snapshots[0][6] == {"auc": 0.2, "loss": 2}
