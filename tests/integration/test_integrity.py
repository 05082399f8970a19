"""Corrupt or deleted data in a results directory is reported, and the next sweep repairs it."""

import json
import random
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import brainmgf
from brainmgf.tracking import database
from brainmgf.tracking.artifact_directory import ArtifactDirectory
from brainmgf.tracking.empty_store import EmptyStore
from brainmgf.utils.files import get_cache_directory
from support import helpers
from support.helpers import ROOT, assert_same_tables, create_study_content, search_mlflow_runs

pytestmark = pytest.mark.xdist_group("integrity")  # the tests share one sweep


class Baseline(NamedTuple):
    content: dict
    directory: Path


@pytest.fixture(autouse=True)
def disabled_figures(monkeypatch):
    """Skip drawing, which takes seconds: these tests need only the explanations."""
    monkeypatch.setattr("brainmgf.report.html._draw_figures", lambda *_: [])


@pytest.fixture(scope="module")
def baseline(cohort, tmp_path_factory):
    validation = {"folds": 2, "permutations": 2, "permute_variants": ["linear"]}
    content = create_study_content(
        cohort, ["linear", "brain_mgf"], report=True, validation=validation
    )
    with helpers.replace_ray(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("brainmgf.report.html._draw_figures", lambda *_: [])
        return Baseline(content, brainmgf.run(content, tmp_path_factory.mktemp("baseline")).folder)


@pytest.fixture
def directory(baseline, tmp_path, in_process):
    return shutil.copytree(baseline.directory, tmp_path / "results")


def assert_sweep_repairs(baseline, directory, expected_trained):
    tables = brainmgf.run(baseline.content, directory)
    assert tables.trained == expected_trained
    assert_same_tables(directory, baseline.directory)
    for name in ("edges.csv", "permutations.csv"):
        assert (directory / name).read_text() == (baseline.directory / name).read_text()
    return tables


def get_summarise_messages(baseline, directory):
    try:
        messages = "\n".join(brainmgf.summarise(directory).warnings)
    except brainmgf.InputError as error:
        messages = str(error)
    assert_same_tables(directory, baseline.directory)
    return messages


def flip_value_bit(content, rng):
    """Flip a bit so that `content` still parses: in a JSON decimal, or in the last array."""
    if content.startswith(b"{"):
        offset = rng.choice(list(re.finditer(rb"\d\.\d", content))).end() - 1
    else:
        offset = len(content) - rng.randint(1, 4)
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


CORRUPTIONS = {
    "missing": None,
    "empty": lambda content, rng: b"",
    "truncated": lambda content, rng: content[: rng.randrange(1, len(content) - 1)],
    "zeroed": lambda content, rng: bytes(len(content)),
    "overwritten": lambda content, rng: rng.randbytes(len(content)),
    "another file": lambda content, rng: b"{}",
    "changed": flip_value_bit,
}


def corrupt_file(file, corruption, rng):
    if corruption == "missing":
        file.unlink()
    else:
        file.write_bytes(CORRUPTIONS[corruption](file.read_bytes(), rng))


@pytest.mark.parametrize(
    ("name", "expected_trained"),
    [
        ("result.json", 1),
        ("checkpoint.safetensors", 1),
        ("explanation.safetensors", 0),
        ("manifest.json", 0),
    ],
)
def test_corrupt_artifact_is_reported_and_repaired(baseline, directory, name, expected_trained):
    rng = random.Random(name)
    for corruption in CORRUPTIONS:
        kind = "sweep" if name == "manifest.json" else "fit"
        runs = search_mlflow_runs(directory, f"tags.kind = '{kind}' and tags.current = 'true'")[1]
        run = rng.choice(sorted(runs, key=lambda run: run.data.tags["key"]))
        file = ArtifactDirectory(directory).get_run_directory(run.info.run_id) / name
        corrupt_file(file, corruption, rng)
        messages = get_summarise_messages(baseline, directory)
        assert str(file) in messages and "run the sweep again" in messages, corruption
        assert_sweep_repairs(baseline, directory, expected_trained)
    assert not get_summarise_messages(baseline, directory)


@pytest.mark.parametrize("name", ["brainmgf.json", ".written.json", "summary.csv", "report.html"])
def test_corrupt_metadata_and_output_files_are_rewritten(baseline, directory, name):
    rng = random.Random(name)
    for corruption in CORRUPTIONS.keys() - {"changed"}:
        corrupt_file(directory / name, corruption, rng)
        assert brainmgf.run(baseline.content, directory).trained == 0
        assert_same_tables(directory, baseline.directory)
        assert (directory / "report.html").read_text().rstrip().endswith("</html>")
        assert json.loads((directory / "brainmgf.json").read_text())["name"] == "test"


def test_corrupt_database_is_reported_quarantined_and_replaced(cohort, tmp_path, in_process):
    content, rng = create_study_content(cohort, ["chance"]), random.Random(0)
    baseline = Baseline(content, brainmgf.run(content, tmp_path / "baseline").folder)
    for corruption in CORRUPTIONS.keys() - {"changed"}:
        directory = shutil.copytree(baseline.directory, tmp_path / corruption)
        corrupt_file(directory / "mlflow.db", corruption, rng)
        assert str(directory / "mlflow.db") in get_summarise_messages(baseline, directory)
        assert brainmgf.run(content, directory).trained == 3
        assert_same_tables(directory, baseline.directory)
        assert len(list(directory.glob("mlflow.db.damaged-*"))) == (corruption != "missing")


def test_modified_validation_loss_is_reported_and_retrained(baseline, directory):
    with closing(sqlite3.connect(directory / "mlflow.db")) as db, db:
        first_run_query = "SELECT MIN(run_uuid) FROM latest_metrics WHERE key = 'best_valid_loss'"
        db.execute(
            f"UPDATE latest_metrics SET value = 0 WHERE key = 'best_valid_loss' AND run_uuid = ({first_run_query})"
        )
    assert "were changed in MLflow" in get_summarise_messages(baseline, directory)
    assert_sweep_repairs(baseline, directory, 1)


def test_rerun_skips_verified_checkpoints(baseline, tmp_path, in_process, monkeypatch):
    brainmgf.run(baseline.content, tmp_path)
    read, names = ArtifactDirectory.read_artifact, set()
    monkeypatch.setattr(
        ArtifactDirectory,
        "read_artifact",
        lambda *arguments: names.add(arguments[2]) or read(*arguments),
    )
    assert brainmgf.run(baseline.content, tmp_path).trained == 0
    assert "result.json" in names and "checkpoint.safetensors" not in names


def test_predict_reports_a_corrupt_checkpoint(baseline, directory, cohort):
    run = search_mlflow_runs(directory, "tags.kind = 'fit' and tags.variant = 'linear'")[1][0]
    file = (
        ArtifactDirectory(directory).get_run_directory(run.info.run_id) / "checkpoint.safetensors"
    )
    corrupt_file(file, "changed", random.Random(0))
    with pytest.raises(brainmgf.InputError, match=re.escape(f"{file} is corrupt")):
        brainmgf.predict(directory, cohort, "linear")
    assert len(brainmgf.predict(directory, cohort, "brain_mgf")) == 40


@pytest.mark.parametrize("name", ["result.json", "manifest.json"])
def test_truncated_artifact_is_reported_without_checksums(tmp_path, name):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.xz", tmp_path, filter="data")
    file = min(tmp_path.rglob(name))
    corrupt_file(file, "truncated", random.Random(0))
    with pytest.raises(brainmgf.InputError, match=re.escape(f"{file} is corrupt")):
        brainmgf.summarise(tmp_path / "results")


def find_current_run(directory, kind):
    client, runs = search_mlflow_runs(directory, f"tags.kind = '{kind}' and tags.current = 'true'")
    return client, runs[0].info.run_id


@pytest.mark.parametrize(
    ("kind", "expected_trained"), [("fit", 1), ("permutation", 2), ("sweep", 0)]
)
def test_deleted_run_is_reported_and_repaired_by_restore_or_sweep(
    baseline, directory, kind, expected_trained
):
    client, run_id = find_current_run(directory, kind)
    client.delete_run(run_id)
    messages = get_summarise_messages(baseline, directory)
    assert all(text in messages.lower() for text in (run_id, "deleted", "restore", "sweep again"))
    client.restore_run(run_id)
    assert not get_summarise_messages(baseline, directory)
    client.delete_run(run_id)
    assert_sweep_repairs(baseline, directory, expected_trained)
    client.restore_run(run_id)  # now a duplicate of its replacement
    assert_sweep_repairs(baseline, directory, 0)
    assert client.get_run(run_id).data.tags["current"] == "false"


def erase_run(directory, run_id):
    """Delete the run permanently, as `mlflow gc` does."""
    client = search_mlflow_runs(directory)[0]
    client.delete_run(run_id)
    client._tracking_client.store._hard_delete_run(run_id)
    shutil.rmtree(directory / "artifacts" / run_id)


def test_older_sweep_does_not_replace_a_deleted_one(baseline, directory):
    brainmgf.run(baseline.content | {"variants": ["linear"]}, directory)
    client, run_id = find_current_run(directory, "sweep")
    client.delete_run(run_id)
    with pytest.raises(brainmgf.InputError, match=r"`sweep 2`.* was deleted"):
        brainmgf.summarise(directory)
    client.restore_run(run_id)
    erase_run(directory, run_id)
    with pytest.raises(brainmgf.InputError, match="deleted and erased"):
        brainmgf.summarise(directory)
    assert_sweep_repairs(baseline, directory, 0)


def test_erased_fit_is_reported_as_erased(baseline, directory):
    erase_run(directory, find_current_run(directory, "fit")[1])
    assert "deleted and erased" in get_summarise_messages(baseline, directory)
    assert_sweep_repairs(baseline, directory, 1)


def test_a_sweep_restores_a_deleted_experiment(baseline, directory, monkeypatch):
    client = search_mlflow_runs(directory)[0]
    experiment_id = client.get_experiment_by_name("test").experiment_id
    client.delete_experiment(experiment_id)
    assert f"mlflow experiments restore -x {experiment_id}" in get_summarise_messages(
        baseline, directory
    )
    assert "restored" in assert_sweep_repairs(baseline, directory, 0).warnings[0]
    assert client.get_experiment(experiment_id).lifecycle_stage == "active"
    assert not client.search_runs([experiment_id], run_view_type=2)  # ViewType.DELETED_ONLY
    client.delete_experiment_tag(experiment_id, "brainmgf")
    assert_sweep_repairs(baseline, directory, 0)

    load = helpers.InProcessExecutor.load
    monkeypatch.setattr(
        helpers.InProcessExecutor,
        "load",
        lambda *arguments: load(*arguments) or client.delete_experiment(experiment_id),
    )
    assert (
        "restored"
        in brainmgf.run(baseline.content | {"variants": ["linear", "chance"]}, directory).warnings[
            0
        ]
    )
    assert list(brainmgf.summarise(directory).summary["folds"]) == [2, 2]


@pytest.mark.parametrize(
    ("kind", "tags"),
    [
        ("variant", ["key"]),
        ("fold", ["kind", "key"]),
        ("fit", ["kind", "key", "fit", "node", "checksum.result.json", "status"]),
        ("sweep", ["kind", "key", "number", "state"]),
    ],
)
def test_a_removed_tag_changes_no_table(baseline, directory, kind, tags):
    client, run_id = find_current_run(directory, kind)
    for tag in tags:
        client.delete_tag(run_id, tag)
        assert bool(get_summarise_messages(baseline, directory)) == (tag == "status")
        assert brainmgf.run(baseline.content, directory).trained == (tag == "status")
        assert_same_tables(directory, baseline.directory)


def test_relabelling_a_held_out_site_recomputes_its_explanation(own_cohort, tmp_path, in_process):
    helpers.edit_table(own_cohort, lambda t: t.assign(participant=t.index))
    validation = {"group_by": "site", "folds": "leave_one_out"}
    content = create_study_content(own_cohort, ["linear"], report=True, validation=validation)
    brainmgf.run(content, tmp_path / "again")
    swapped = {"rest": "drug", "drug": "rest"}
    helpers.edit_table(
        own_cohort,
        lambda t: t.assign(label=t["label"].mask(t["site"] == "A", t["label"].map(swapped))),
    )
    rerun = brainmgf.run(content, tmp_path / "again")
    assert rerun.trained == 3
    pd.testing.assert_frame_equal(rerun.edges, brainmgf.run(content, tmp_path / "fresh").edges)


def test_corrupt_cache_does_not_change_results(cohort, tmp_path, in_process, monkeypatch):
    cache = shutil.copytree(
        get_cache_directory(), tmp_path / "cache", ignore=shutil.ignore_patterns("numba", "umap")
    )
    monkeypatch.setenv("BRAINMGF_CACHE", str(cache))
    monkeypatch.setattr("brainmgf.data.graphs.cache._MIN_FILE_AGE_SECONDS", -1)
    content, rng = create_study_content(cohort, ["linear"]), random.Random(0)
    brainmgf.run(content, tmp_path / "before")
    # The next test covers the empty database, which MLflow takes seconds to recreate.
    for file in sorted(cache.glob("*/*")):
        if file.is_file() and file.stat().st_size > 2 and file.suffix != ".checksum":
            corruption = rng.choice(
                ["truncated", "zeroed", "changed" if file.suffix == ".graph" else "empty"]
            )
            corrupt_file(file, corruption, rng)
    assert brainmgf.run(content, tmp_path / "before").trained == 0
    brainmgf.run(content, tmp_path / "after")
    assert_same_tables(tmp_path / "before", tmp_path / "after")


def test_truncated_cached_database_is_recreated():
    with closing(EmptyStore()) as empty_store:
        content = empty_store.read_bytes()
    (cache_file,) = get_cache_directory().glob("mlflow-*.db")
    cache_file.write_bytes(content[:50_000])
    assert database.get_installed_revision() and len(cache_file.read_bytes()) == len(content)
