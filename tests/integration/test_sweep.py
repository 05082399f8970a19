"""End-to-end sweeps with the real trainer and store. test_processes.py adds Ray."""

import json
import shutil
import sqlite3

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.metrics import log_loss, roc_auc_score

import brainmgf
from support import helpers
from support.helpers import (
    ROOT,
    assert_same_tables,
    create_study_content,
    search_mlflow_runs,
    simulate_series,
    write_cohort,
)
from trainables.metrics import BINARY_METRICS

GRID = {"space": {"lr": [5e-4, 1e-2]}}
CONVERGING_SETTINGS = {"epochs": 25, "lr": 0.01}
pytestmark = pytest.mark.usefixtures("in_process")


def get_aucs(tables):
    return tables.summary.set_index("variant")["auc_mean"]


def read_artifact(directory, run, name):
    return (directory / "artifacts" / run / "artifacts" / name).read_bytes()


def test_tables_match_the_stored_fits(cohort, tmp_path):
    tables = brainmgf.run(
        create_study_content(cohort, search=GRID, validation={"inner_folds": 2, "repeats": 2}),
        tmp_path,
    )
    assert len(tables.fits) == tables.trained == 2 * 3 * 2 * 2
    for (repeat, fold), fits in tables.fits.groupby(["repeat", "fold"]):
        fold_query = f"repeat == {repeat} and fold == {fold}"
        selected_fits = fits[fits["selected"]]
        predictions = tables.predictions.query(fold_query)
        row = tables.folds.query(fold_query).iloc[0]
        assert (
            list(selected_fits["lr"])
            == [fits.groupby("lr")["valid_loss"].mean().idxmin()] * 2
            == [row["lr"]] * 2
        )
        stored = [
            json.loads(read_artifact(tmp_path, run, "result.json"))["test"]
            for run in selected_fits["run_id"]
        ]
        np.testing.assert_allclose(np.sort(predictions["probability"]), np.sort(np.mean(stored, 0)))
        assert {*predictions["row"]} == {
            *tables.splits.query(fold_query + " and role == 'test'")["row"]
        }
        y_true = predictions["label"] == "drug"
        assert row["auc"] == pytest.approx(roc_auc_score(y_true, predictions["probability"]))
        assert row["bce"] == pytest.approx(log_loss(y_true, predictions["probability"]))
    cohort_rows = pd.read_csv(cohort, dtype=str).loc[
        tables.predictions["row"], ["participant", "label"]
    ]
    assert (
        cohort_rows.values.tolist() == tables.predictions[["participant", "label"]].values.tolist()
    )
    np.testing.assert_allclose(
        tables.predictions[["alpha_eeg", "alpha_fmri"]].sum(axis=1), 1, atol=1e-6
    )
    summary = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    for metric in BINARY_METRICS:
        assert summary[[f"{metric}_mean", f"{metric}_sd"]].tolist() == pytest.approx(
            list(tables.folds[metric].agg(["mean", "std"]))
        )
    assert (
        f"{100 * summary['auc_mean']:.2f} ± {100 * summary['auc_sd']:.2f}"
        in (tmp_path / "tables/table1.md").read_text()
    )


def test_mlflow_client_lists_variant_fold_and_fit_runs(cohort, tmp_path):
    tables = brainmgf.run(create_study_content(cohort, search=GRID), tmp_path)
    client, fits = search_mlflow_runs(tmp_path, "tags.kind = 'fit' and params.lr = '0.01'")
    assert len(fits) == 3 and {run.info.status for run in search_mlflow_runs(tmp_path)[1]} == {
        "FINISHED"
    }
    fit = fits[0]
    assert fit.data.metrics.keys() == {
        "train_loss",
        "valid_loss",
        "best_valid_loss",
        "valid_auc",
        "epochs_run",
        "best_epoch",
        "criterion",
    }
    assert [point.step for point in client.get_metric_history(fit.info.run_id, "train_loss")] == [
        1,
        2,
        3,
    ]
    assert "gate.0.weight" in safetensors.numpy.load_file(
        client.download_artifacts(fit.info.run_id, "checkpoint.safetensors", tmp_path)
    )
    fold = client.get_parent_run(fit.info.run_id)
    assert (
        fold.data.metrics["auc"] == tables.folds["auc"][int(fit.data.tags["fold"])]
        and "alpha_eeg_mean" in fold.data.metrics
    )
    assert (
        client.get_parent_run(fold.info.run_id).data.metrics["auc_mean"] == get_aucs(tables).item()
    )


def test_resume_trains_missing_fits_and_excludes_stale_runs(own_cohort, tmp_path, monkeypatch):
    output_directory, data = tmp_path / "out", {"modalities": ["eeg", "fmri"]}
    brainmgf.run(create_study_content(own_cohort, ["eeg"], data), output_directory)
    run_count = len(search_mlflow_runs(output_directory)[1])
    with monkeypatch.context() as patch:
        patch.setattr(helpers.InProcessExecutor, "start", None)
        patch.setattr(helpers.InProcessExecutor, "load", None)
        assert (
            brainmgf.run(create_study_content(own_cohort, ["eeg"], data), output_directory).trained
            == 0
        )
    assert len(search_mlflow_runs(output_directory)[1]) == run_count
    assert (
        brainmgf.run(
            create_study_content(own_cohort, ["eeg", "fmri"], data), output_directory
        ).trained
        == 3
    )

    np.save(own_cohort.with_name("000_rest_eeg.npy"), simulate_series(np.random.default_rng(9), 8))
    tables = brainmgf.run(create_study_content(own_cohort, ["eeg", "fmri"], data), output_directory)
    assert tables.trained == 3
    assert {
        run.info.run_id
        for run in search_mlflow_runs(
            output_directory, "tags.kind = 'fit' and tags.current = 'true'"
        )[1]
    } == {*tables.fits["run_id"]}
    assert (
        len(search_mlflow_runs(output_directory, "tags.kind = 'fit' and tags.current = 'false'")[1])
        == 3
    )
    brainmgf.run(create_study_content(own_cohort, ["eeg", "fmri"], data), tmp_path / "fresh")
    assert_same_tables(output_directory, tmp_path / "fresh")
    assert (
        brainmgf.run(
            create_study_content(own_cohort, ["eeg"], data, validation={"seed": 1}),
            output_directory,
        ).trained
        == 3
    )


def test_weights_and_selection_are_independent_of_the_test_set(own_cohort, tmp_path):
    content = create_study_content(
        own_cohort,
        ["brain_mgf", "tangent"],
        search={"space": GRID["space"] | {"features": ["pearson", "tangent"]}, "trials": 4},
        validation={"inner_folds": 2},
    )
    before, rng = brainmgf.run(content, tmp_path / "a"), np.random.default_rng(1)
    for row in before.splits.query("fold == 0 and role == 'test'")["row"]:
        for modality, nodes in helpers.NODES.items():
            np.save(
                own_cohort.with_name(pd.read_csv(own_cohort)[modality][row]),
                simulate_series(rng, nodes, 2),
            )
    after = brainmgf.run(content, tmp_path / "b")
    first, second = (tables.fits.query("fold == 0") for tables in (before, after))
    assert first[["selected", "valid_loss", "lr"]].equals(second[["selected", "valid_loss", "lr"]])
    for a, b in zip(first["run_id"], second["run_id"], strict=True):
        assert read_artifact(tmp_path / "a", a, "checkpoint.safetensors") == read_artifact(
            tmp_path / "b", b, "checkpoint.safetensors"
        )
    assert not before.predictions.query("fold == 0").equals(after.predictions.query("fold == 0"))


def test_effect_is_detected_only_in_its_modality(tmp_path):
    cohort = write_cohort(tmp_path / "c", participant_count=40, effect={"eeg": 1.0, "fmri": 0.0})
    tables = brainmgf.run(
        create_study_content(
            cohort, ["eeg", "fmri", "brain_mgf", "brain_mgf_plus"], settings=CONVERGING_SETTINGS
        ),
        tmp_path / "out",
    )
    assert (get_aucs(tables).drop("fmri") > 0.9).all() and 0.3 < get_aucs(tables)["fmri"] < 0.7
    assert (
        tables.gates.query("variant == 'brain_mgf_plus' and modality == 'fmri'")["mean"].max() < 0.1
    )


def test_participant_identity_leaks_only_without_grouping(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for participant, label in enumerate(rng.permutation(["rest", "drug"] * 20)):
        series = simulate_series(rng, 24, samples=30)
        for copy in range(4):
            np.save(
                tmp_path / f"{participant}_{copy}.npy",
                series + 0.05 * rng.normal(size=series.shape),
            )
            rows.append(
                {"participant": participant, "label": label, "eeg": f"{participant}_{copy}.npy"}
            )
    pd.DataFrame(rows).to_csv(tmp_path / "cohort.csv", index=False)
    content = create_study_content(
        tmp_path / "cohort.csv",
        ["eeg"],
        settings={"epochs": 30, "patience": None, "lr": 0.003, "hidden": 32},
        validation={"folds": 5},
    )
    assert 0.25 < get_aucs(brainmgf.run(content, tmp_path / "a")).item() < 0.7
    leaky = brainmgf.run(content, tmp_path / "b", overrides={"validation.group_by": None})
    assert (
        get_aucs(leaky).item() > 0.85
        and "regardless of participant" in leaky.formatted["table1"].caption
    )


def test_leave_one_site_out_names_held_out_sites(cohort, tmp_path):
    tables = brainmgf.run(
        create_study_content(
            cohort, ["linear", "chance"], validation={"group_by": "site", "folds": "leave_one_out"}
        ),
        tmp_path,
    )
    assert list(tables.folds["held_out"]) == list("ABCD") * 2
    assert list(get_aucs(tables)) == [1, 0.5]


@pytest.mark.parametrize(
    "variants", [["eeg", "fmri"], ["eeg", "fmri", "no_gate", "brain_mgf", "chance"]]
)
def test_held_out_table_has_an_auc_per_site(cohort, tmp_path, variants):
    validation = {"group_by": "site", "folds": "leave_one_out"}
    tables = brainmgf.run(create_study_content(cohort, variants, validation=validation), tmp_path)
    table = pd.read_csv(tmp_path / "tables/held_out.csv", index_col=0)[:-1]
    table = table.T if len(variants) > 4 else table
    predictions = tables.predictions.assign(
        site=["ABCD"[int(p) % 4] for p in tables.predictions["participant"]]
    )
    assert table.shape == (4, len(variants))
    for (site, name), group in predictions.groupby(["site", "variant"]):
        expected = 100 * roc_auc_score(group["label"] == "drug", group["probability"])
        assert table.at[f"{site} (10)", name] == pytest.approx(expected, abs=0.006)


def test_mutually_compared_variants_give_one_ablation_row(cohort, tmp_path):
    entries = ["no_edges", {"base": "brain_mgf", "compare_to": "no_edges"}]
    (row,) = (
        brainmgf.run(create_study_content(cohort, entries), tmp_path).formatted["ablations"].rows
    )
    assert row[1:3] == ["brain_mgf", "no_edges"]


def test_directory_with_other_content_is_rejected_and_unchanged(cohort, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(brainmgf.InputError, match="is neither empty nor a results directory"):
        brainmgf.run(create_study_content(cohort), tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("summary.csv", "mine")
    ]
    brainmgf.run(create_study_content(cohort, ["chance"]), tmp_path / "out")
    with pytest.raises(brainmgf.InputError, match="holds the study test, not other"):
        brainmgf.run(create_study_content(cohort, name="other"), tmp_path / "out")


def test_moved_directory_resumes_and_serves_checkpoints(cohort, tmp_path):
    brainmgf.run(create_study_content(cohort), tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    before = (tmp_path / "b/summary.csv").read_text()
    (moved / "summary.csv").unlink()
    brainmgf.summarise(moved)
    assert (moved / "summary.csv").read_text() == before
    client, fits = search_mlflow_runs(moved, "tags.kind = 'fit'")
    assert safetensors.numpy.load_file(
        client.download_artifacts(fits[0].info.run_id, "checkpoint.safetensors", tmp_path)
    )
    assert (
        brainmgf.run(
            create_study_content(cohort, ["brain_mgf", "no_gate"]),
            moved.rename(tmp_path / "100% c?"),
        ).trained
        == 3
    )


def test_first_release_directory_reproduces_tables_and_predictions(tmp_path):
    """Never regenerate this fixture: it represents users' stored results."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.xz", tmp_path, filter="data")
    stored = shutil.copytree(tmp_path / "results", tmp_path / "stored")
    tables = brainmgf.summarise(tmp_path / "results")
    for name in ("summary", "folds", "predictions", "splits", "fits"):
        # Intervals come from another method now.
        expected = pd.read_csv(stored / f"{name}.csv").drop(
            columns=["auc_low", "auc_high"], errors="ignore"
        )
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / f"results/{name}.csv")[expected.columns], expected
        )
    assert tables.summary["verdict"].notna().all()
    assert tables.summary.eval("auc_low < auc_mean <= auc_high").all()
    assert len(search_mlflow_runs(tmp_path / "results", "tags.kind = 'fit'")[1]) == len(tables.fits)
    for variant, expected in pd.read_csv(tmp_path / "predicted.csv").groupby("variant"):
        predictions = brainmgf.predict(
            tmp_path / "results", tmp_path / "prepared/cohort.csv", variant
        )
        np.testing.assert_allclose(predictions["probability"], expected["probability"], atol=1e-4)


FAILING_MODEL = """
import os
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes, fails=False):
        super().__init__()
        self.out = nn.Linear(nodes, 2)
        if fails and "BREAK" in os.environ:
            raise MemoryError("allocation failed")

    def forward(self, x, adj):
        return self.out((adj @ x).mean(1))
"""


def test_failed_fit_is_reported_unselected_and_retried_unless_diverged(
    cohort, tmp_path, monkeypatch
):
    (tmp_path / "net.py").write_text(FAILING_MODEL)
    net = {"model": f"{tmp_path}/net.py:Net"}
    entries = [
        net | {"name": "searched"},
        net | {"name": "failing", "fails": True, "lr": 0.1},
        {"name": "eeg", "lr": 1e30},
    ]
    content = create_study_content(cohort, entries, search={"space": {"fails": [True, False]}})
    output_directory = tmp_path / "out"
    monkeypatch.setenv("BREAK", "1")
    tables = brainmgf.run(content, output_directory)
    assert tables.fits["status"].value_counts().to_dict() == {
        "failed": 6,
        "finished": 3,
        "diverged": 3,
    }
    assert not tables.folds["fails"].any() and list(get_aucs(tables).isna()) == [False, True, True]
    assert "0/3 folds, 3 failed" in str(tables) and "MemoryError: allocation failed" in "".join(
        str(tables).splitlines()[-3:]
    )
    assert (
        len(
            search_mlflow_runs(
                output_directory,
                "tags.error LIKE '%allocation failed%' and attributes.status = 'FAILED'",
            )[1]
        )
        == 6
    )
    monkeypatch.delenv("BREAK")
    tables = brainmgf.run(content, output_directory)
    assert tables.trained == 6 and len(tables.failures) == 2
    assert len(search_mlflow_runs(output_directory, "tags.kind = 'fit'")[1]) == 12


def test_editing_the_example_model_refits_only_its_variant(cohort, tmp_path):
    for name in ("own-model.yaml", "my_models.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    overrides = {
        "data.labels": ["rest", "drug"],
        "data.tasks": None,
        "validation": {"folds": 2, "inner_folds": 1},
        "search.trials": 2,
        "settings.epochs": 15,
        "report": False,
    }
    first = brainmgf.run(
        tmp_path / "own-model.yaml", tmp_path / "out", cohort=cohort, overrides=overrides
    )
    assert not first.failures and first.fits["hops"].count() == 4 and get_aucs(first)["mine"] > 0.7
    (tmp_path / "my_models.py").write_text(
        (tmp_path / "my_models.py").read_text().replace("relu", "tanh")
    )
    assert (
        brainmgf.run(
            tmp_path / "own-model.yaml", tmp_path / "out", cohort=cohort, overrides=overrides
        ).trained
        == 4
    )


@pytest.mark.parametrize(
    "forward",
    [
        "def forward(self, data):\n    "
        "return global_mean_pool(self.conv(data.x, data.edge_index, data.edge_weight), data.batch)",
        "def forward(self, graphs):\n    "
        "return self.dense(torch.cat([(g.adj @ g.x).mean(1) for g in graphs.values()], 1)), self.dense.weight.norm()",
    ],
    ids=["PyG data", "every modality, with a penalty"],
)
def test_alternative_forward_signatures_train(cohort, tmp_path, forward):
    layer = (
        "self.conv = GraphConv(-1, 1)"
        if "conv" in forward
        else "self.dense = nn.Linear(sum(nodes.values()), 1)"
    )
    source = "import torch\nfrom torch import nn\nfrom torch_geometric.nn import GraphConv, global_mean_pool\n"
    source += f"class Net(nn.Module):\n  def __init__(self, nodes):\n    super().__init__()\n    {layer}\n  {forward}\n"
    (tmp_path / "net.py").write_text(source)
    tables = brainmgf.run(
        create_study_content(cohort, [{"model": f"{tmp_path}/net.py:Net"}]), tmp_path / "out"
    )
    assert not tables.failures and tables.summary["variant"].item() == "Net"


TUTORIAL_MODEL = """from torch import nn
from torch_geometric.nn import GCNConv, global_mean_pool

class Net(nn.Module):
    def __init__(self, in_channels, signed=False, out=2):
        super().__init__()
        self.conv, self.norm, self.out = GCNConv(in_channels, 2), nn.BatchNorm1d(2), nn.Linear(out, 2)
        self.signed = signed

    def forward(self, x, edge_index, edge_weight, batch):
        x = self.conv(x, edge_index, -edge_weight if self.signed else edge_weight.abs())
        return self.out(self.norm(global_mean_pool(x, batch)))
"""


def test_pyg_tutorial_model_trains_and_reports_its_errors(cohort, tmp_path):
    (tmp_path / "net.py").write_text(TUTORIAL_MODEL)
    entries = [
        {"name": "mine", "model": f"{tmp_path}/net.py:Net"},
        {"name": "signed", "base": "mine", "signed": True},
        {"name": "wrong_shape", "base": "mine", "out": 3},
    ]
    content = create_study_content(cohort, entries, settings={"batch_size": 19, "epochs": 2})
    tables = brainmgf.run(content, tmp_path / "out")
    sizes = tables.splits.query("role == 'train'").groupby("fold").size()
    assert 1 in list(sizes % 19) and list(tables.summary["folds"]) == [3, 0, 0]
    assert "edges are signed" in str(tables) and "(line 12 of the model's file)" in str(tables)
    assert len(brainmgf.predict(tmp_path / "out", cohort, "mine")) == 40


def test_full_disk_raises_sweep_error_and_keeps_the_store_readable(cohort, tmp_path, monkeypatch):
    brainmgf.run(create_study_content(cohort, ["eeg"]), tmp_path)
    connect = sqlite3.connect

    def connect_with_full_disk(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA max_page_count = 1")  # growth now raises SQLITE_FULL
        return db

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_with_full_disk)
        with pytest.raises(brainmgf.SweepError, match="The disk is full"):
            brainmgf.run(
                create_study_content(cohort, ["eeg", "linear"], validation={"repeats": 5}), tmp_path
            )
    assert brainmgf.summarise(tmp_path).fits["status"].eq("finished").sum() >= 3
    assert not brainmgf.run(create_study_content(cohort, ["eeg", "chance"]), tmp_path).failures


def test_predict_averages_fold_models_and_marks_study_participants(cohort, tmp_path, monkeypatch):
    tables = brainmgf.run(
        create_study_content(
            cohort,
            data={"modalities": {"eeg": {"crop": [0, 100]}, "fmri": {}}},
            validation={"folds": 2},
        ),
        tmp_path / "out",
    )
    for modality in helpers.NODES:
        values = np.load(cohort.with_name(f"000_drug_{modality}.npy"))
        np.save(
            tmp_path / f"{modality}.npy",
            np.vstack([values[:100], 9 * values[:50] ** 2]).T if modality == "eeg" else values,
        )
    (tmp_path / "new.csv").write_text("participant,eeg,fmri\nnew,eeg.npy,fmri.npy\n")
    new_predictions = brainmgf.predict(
        tmp_path / "out", tmp_path / "new.csv", "brain_mgf", out=tmp_path / "scored.csv"
    )
    study_predictions = brainmgf.predict(tmp_path / "out", cohort, "brain_mgf")
    assert study_predictions["in_study"].all() and not new_predictions["in_study"].item()
    columns = ["probability", "alpha_eeg", "alpha_fmri"]
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "scored.csv")[columns], study_predictions[columns][1:2], atol=1e-6
    )
    with pytest.raises(brainmgf.InputError, match="never overwritten"):
        brainmgf.predict(tmp_path / "out", cohort, "brain_mgf", out=tmp_path / "scored.csv")

    # With one fold's checkpoint loaded for both models, the mean is that fold's model.
    fold_predictions = []
    for fold, run in tables.fits[["fold", "run_id"]].to_numpy():
        weights = safetensors.numpy.load(
            read_artifact(tmp_path / "out", run, "checkpoint.safetensors")
        )
        monkeypatch.setattr("brainmgf.tracking.records.read_arrays", lambda *_, w=weights: w)
        fold_predictions.append(
            brainmgf.predict(tmp_path / "out", cohort, "brain_mgf")[columns].to_numpy()
        )
        predictions = tables.predictions[tables.predictions["fold"] == fold]
        np.testing.assert_allclose(
            fold_predictions[-1][predictions["row"]], predictions[columns], atol=1e-6
        )
    assert np.abs(fold_predictions[0] - fold_predictions[1]).max() > 1e-3
    np.testing.assert_allclose(study_predictions[columns], np.mean(fold_predictions, 0), atol=1e-6)
