"""The UI and the cache are closed to other users, and stored code runs only if trusted."""

import os
import re
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest
import requests

import brainmgf
from brainmgf.tracking import database
from brainmgf.utils.files import get_cache_directory
from support import helpers
from support.browser import render_page
from support.helpers import (
    build_command,
    create_marked_environment,
    create_study_content,
    list_marked_processes,
    search_mlflow_runs,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("in_process")
SEARCH_PATH = "ajax-api/2.0/mlflow/runs/search"


@contextmanager
def run_ui(arguments, mark):
    """Yield the UI process and its link, then kill it and check that no process remains."""
    ui = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, env=create_marked_environment(mark)
    )
    try:
        yield ui, re.search(r"http://127\.0\.0\.1:\d+/\S+", ui.stdout.readline())[0]
    finally:
        ui.kill()
        ui.wait()
    wait_until(lambda: not list_marked_processes(mark), 20)


def drop_root_capability(arguments):
    """Return the command, wrapped so that file permissions apply to root too."""
    if os.geteuid():
        return arguments
    return [helpers.require_program("setpriv"), "--bounding-set=-dac_override", *arguments]


def test_ui_requires_the_token_and_migrates_an_older_database(cohort, tmp_path):
    directory = brainmgf.run(create_study_content(cohort, ["linear"]), tmp_path / "out").folder
    client, (sweep,) = search_mlflow_runs(directory, "tags.kind = 'sweep'")
    fit_run_id = search_mlflow_runs(directory, "tags.kind = 'fit'")[1][0].info.run_id
    client.delete_run(sweep.info.run_id)
    with closing(sqlite3.connect(directory / "mlflow.db")) as db, db:  # revert the last migration
        db.execute("DROP TABLE scorer_tags")
        db.execute("UPDATE alembic_version SET version_num = 'e7f8a9b0c1d2'")

    with run_ui(build_command("ui", directory), tmp_path) as (ui, link):
        root, token = re.match(r"(.*)\?token=([\w-]+)#", link).groups()
        (backup,) = directory.glob("mlflow.db.backup-*")
        assert (
            backup.name in ui.stdout.readline() and database.read_revision(backup) == "e7f8a9b0c1d2"
        )
        api_calls = [
            ("GET", "", None),
            ("GET", f"get-artifact?path=result.json&run_uuid={fit_run_id}", None),
            ("POST", SEARCH_PATH, {"experiment_ids": ["1"]}),
            ("POST", "api/2.0/mlflow/runs/restore", {"run_id": sweep.info.run_id}),
            ("POST", "graphql", {"query": "{__typename}"}),
        ]
        session = requests.Session()
        assert session.get(link).ok
        for method, path, body in api_calls:
            for params in ({}, {"token": ""}, {"token": token[:-1] + "é"}):
                response = requests.request(method, root + path, params=params, json=body)
                assert response.status_code == 403 and not response.cookies
            assert session.request(method, root + path, json=body).ok
        assert requests.get(root, headers={"Authorization": f"Bearer {token}"}).ok
        processes = list_marked_processes(tmp_path)
        helpers.assert_loopback_only(processes)
        assert (
            token not in str([p.cmdline() for p in processes]) + (directory / "ui.log").read_text()
        )
    assert brainmgf.summarise(directory).summary["auc_mean"].item() == 1  # its sweep was restored


def test_ui_and_summarise_work_on_a_read_only_directory(cohort, tmp_path):
    brainmgf.run(
        create_study_content(cohort, [{"name": "<b>mine", "base": "linear"}]), tmp_path / "first"
    )
    directory = (tmp_path / "first").rename(tmp_path / "100% moved?")
    fit_run_id = next(directory.glob("artifacts/*/artifacts/result.json")).parts[-3]
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    expected_mtimes = {file: file.stat().st_mtime_ns for file in directory.rglob("*")}
    try:
        summarise = drop_root_capability(build_command("summarise", directory))
        output = subprocess.run(summarise, capture_output=True, text=True, check=True).stdout
        assert "<b>mine" in output and "is read-only" in output
        with run_ui(drop_root_capability(build_command("ui", directory)), tmp_path) as (ui, link):
            assert "is read-only" in ui.stdout.readline()
            page = render_page(link)
            assert "&lt;b&gt;mine" in page and "auc_mean" in page
            artifact_url = link.split("#")[0].replace("/?", "/get-artifact?")
            assert requests.get(
                artifact_url, {"path": "result.json", "run_uuid": fit_run_id}
            ).json()["test"]
            ui.send_signal(signal.SIGINT)
            assert ui.wait(30) == 130
        assert expected_mtimes == {file: file.stat().st_mtime_ns for file in directory.rglob("*")}
    finally:
        subprocess.run(["chmod", "-R", "u+w", directory], check=True)


def test_cache_directory_is_private(tmp_path, monkeypatch):
    def resolve_cache_directory(directory):
        monkeypatch.setenv("BRAINMGF_CACHE", str(directory))
        assert get_cache_directory().stat().st_mode & 0o777 == 0o700
        return get_cache_directory()

    assert resolve_cache_directory(tmp_path / "new/cache") == tmp_path / "new/cache"
    (tmp_path / "released/graphs").mkdir(parents=True)
    (tmp_path / "released").chmod(0o755)
    assert resolve_cache_directory(tmp_path / "released") == tmp_path / "released"
    (tmp_path / "lab/data").mkdir(parents=True)
    (tmp_path / "lab").chmod(0o775)
    assert resolve_cache_directory(tmp_path / "lab").parent == tmp_path / "lab"
    assert (tmp_path / "lab").stat().st_mode & 0o777 == 0o775


def test_stored_code_runs_only_if_trusted(cohort, tmp_path, monkeypatch):
    model_file, sentinel_file = tmp_path / "net.py", tmp_path / "ran"
    source = f"open({str(sentinel_file)!r}, 'w').close()\n{helpers.SLOW_MODEL}"
    model_file.write_text(source)
    content = create_study_content(
        cohort, [{"model": f"{model_file}:Net"}], validation={"folds": 2}
    )
    directory = brainmgf.run(content, tmp_path / "out").folder
    model_file.unlink()
    expected = brainmgf.predict(directory, cohort, "Net")

    monkeypatch.setenv("BRAINMGF_CACHE", str(tmp_path / "a colleague's cache"))
    sentinel_file.unlink()
    model_file.write_text(source + "# another")
    process = helpers.run_cli("predict", directory, cohort, "--variant", "Net")
    assert (
        process.returncode == 2 and "--trust-code" in process.stderr and not sentinel_file.exists()
    )
    model_file.unlink()
    (directory / "sent.py").write_text(source)
    model_file.symlink_to(directory / "sent.py")
    with pytest.raises(brainmgf.InputError, match="trust_code"):
        brainmgf.predict(directory, cohort, "Net")
    assert brainmgf.predict(directory, cohort, "Net", trust_code=True).equals(expected)
    model_file.unlink()
    model_file.write_text(source)
    assert brainmgf.predict(directory, cohort, "Net").equals(expected)
