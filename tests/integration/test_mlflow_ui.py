"""A study's runs, saved views and description in MLflow."""

import json
import re

import numpy as np
import pytest

import brainmgf
from brainmgf.tracking.backend import RunWrite
from brainmgf.tracking.local_backend import LocalBackend
from brainmgf.tracking.remote_backend import RemoteBackend
from support import helpers
from support.helpers import create_study_content, edit_table, search_mlflow_runs

TASKS = ["it's", "rest"]
NOTE_TAG = "mlflow.note.content"


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow_ui")
    cohort = helpers.write_cohort(directory / "c")
    edit_table(cohort, lambda table: table.assign(task=np.repeat(TASKS, 20)))
    content = create_study_content(
        cohort,
        ["brain_mgf", "chance"],
        search={"space": {"lr": [5e-4, 0.05]}},
        validation={"folds": 2, "inner_folds": 2},
        settings={"epochs": 4},
    )
    with helpers.replace_ray():
        return content, brainmgf.run(content, directory / "out")


def get_duration(run):
    return (run.info.end_time - run.info.start_time) / 1000


def test_best_epoch_matches_the_checkpoint(cohort, in_process, tmp_path):
    settings = {"stop_on": "auc", "epochs": 8, "lr": 0.05}
    tables = brainmgf.run(
        create_study_content(cohort, ["eeg", "fmri"], settings=settings), tmp_path
    )
    client, runs = search_mlflow_runs(tables.folder, "tags.kind = 'fit'")
    is_minimum = []
    for run in runs:
        losses = {p.step: p.value for p in client.get_metric_history(run.info.run_id, "valid_loss")}
        best_epoch_loss = losses[run.data.metrics["best_epoch"]]
        assert best_epoch_loss == pytest.approx(run.data.metrics["best_valid_loss"], rel=1e-4)
        is_minimum.append(best_epoch_loss == min(losses.values()))
    assert not all(is_minimum)


def test_fit_run_has_a_unique_name_its_duration_and_its_criterion(finished_sweep):
    tables = finished_sweep[1]
    client, runs = search_mlflow_runs(tables.folder)
    runs_by_id = {run.info.run_id: run for run in runs}
    assert len({run.info.run_name for run in runs}) == len(runs)
    fits = tables.fits.query("variant == 'brain_mgf'")
    means = fits.groupby(["task", "fold", "lr"])["valid_loss"].transform("mean")
    for fit, mean in zip(fits.itertuples(), means, strict=True):
        run = runs_by_id[fit.run_id]
        assert run.info.run_name.startswith(f"{fit.task}: brain_mgf, fold {fit.fold}, lr={fit.lr}")
        assert get_duration(run) == pytest.approx(fit.seconds, abs=0.002)
        assert run.data.metrics["criterion"] == pytest.approx(mean)
        assert run.data.tags["selected"] == str(fit.selected).lower()
        best_point = min(client.get_metric_history(fit.run_id, "valid_loss"), key=lambda p: p.value)
        assert run.data.metrics["best_epoch"] == best_point.step
    (variant,) = [run for run in runs if run.info.run_name == "rest: brain_mgf"]
    assert get_duration(variant) == pytest.approx(
        fits.query("task == 'rest'")["seconds"].sum(), abs=0.01
    )
    assert json.loads(variant.data.tags["space.lr"]) == {"choices": [5e-4, 0.05]}
    assert float(variant.data.tags["chosen.lr"]) == fits.groupby("lr")["valid_loss"].mean().idxmin()


def test_saved_views_match_runs_that_have_their_columns(finished_sweep):
    client, _ = search_mlflow_runs(finished_sweep[1].folder)
    experiment, run_counts = client.get_experiment_by_name("test"), {}
    for key, text in experiment.tags.items():
        if key.startswith("mlflow.sharedViewState."):
            view = json.loads(text)
            state = json.loads(view["state"])
            runs = client.search_runs(
                [experiment.experiment_id],
                state["searchFilter"],
                order_by=[state["orderByKey"]],
            )
            run_counts[view["name"]] = len(runs)
            for column in state["selectedColumns"][1:]:
                kind, name = column.replace("`", "").split(".", 1)
                assert any(name in getattr(run.data, kind) for run in runs), column
    # Each of the 4 outer folds has 2 candidates x 2 inner folds of brain_mgf, and 1 fit of chance.
    assert run_counts == {"Ranking: it's": 2, "Ranking: rest": 2, "Folds and gates": 8, "Fits": 20}


def test_description_links_to_the_tables_and_keeps_user_edits(finished_sweep, in_process):
    content, tables = finished_sweep
    client, _ = search_mlflow_runs(tables.folder)
    experiment = client.get_experiment_by_name("test")
    (run_id,) = re.findall(r"/runs/(\w+)/artifacts/summary.csv", experiment.tags[NOTE_TAG])
    artifact_paths = {
        file.path for path in (None, "tables") for file in client.list_artifacts(run_id, path)
    }
    assert {"chosen.yaml", "comparisons.csv", "tables/table1.tex"} <= artifact_paths
    client.set_experiment_tag(experiment.experiment_id, NOTE_TAG, "mine")
    brainmgf.run(content, tables.folder)
    assert client.get_experiment_by_name("test").tags == experiment.tags | {NOTE_TAG: "mine"}


def test_both_backends_store_durations_and_names(tmp_path, in_process, cohort):
    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path)
    client, uri = search_mlflow_runs(tmp_path)[0], f"sqlite:///{tmp_path}/mlflow.db"
    for backend in (LocalBackend(tmp_path, "test"), RemoteBackend(uri, "b", "0" * 16, tmp_path)):
        (run_id,) = backend.write_runs(
            [RunWrite(None, "FINISHED", {"mlflow.runName": "a"}, seconds=2.5)]
        )
        assert get_duration(client.get_run(run_id)) == 2.5
        backend.write_runs([RunWrite(run_id, tags={"mlflow.runName": "b"}, seconds=70)])
        run = client.get_run(run_id)
        assert (get_duration(run), run.info.run_name, run.info.status) == (70, "b", "FINISHED")
        backend.set_experiment_tags({"x": "y"})
        assert backend.get_experiment_tags()["x"] == "y"
