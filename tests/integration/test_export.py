"""Exported models: their predictions, portability and privacy."""

import json
import os
import pickletools
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import psutil
import pytest
import requests
import safetensors.numpy

import brainmgf
from brainmgf.data.graphs.profiles import compute_fingerprints, sample_edges
from brainmgf.utils.processes import kill_descendants
from support import helpers
from support.cohorts import create_cohort_frame, run_frame_study
from support.helpers import create_study_content

pytestmark = pytest.mark.usefixtures("in_process")

STUDY_COHORT = create_cohort_frame(20, 0, prefix="zq-hidden-").assign(
    site=["Ulaanbaatar", "Timbuktu"] * 10
)
NEW_COHORT = create_cohort_frame(3, 1, prefix="new").drop(columns="label")
# Runs before MLflow, to simulate a machine without brainmgf or the sweep's dependencies.
ISOLATION_SCRIPT = """
import os, sys
sys.path[:] = [p for p in sys.path if not os.path.isdir(f"{p}/brainmgf") and not os.path.isdir(f"{p}/trainables")]
sys.modules.update(dict.fromkeys(["ray", "optuna", "umap", "numba"]))
for name in [name for name in sys.modules if name.startswith("brainmgf")]:
    del sys.modules[name]
"""


@pytest.fixture(scope="module")
def exported_study(tmp_path_factory):
    """An exported model, its moved results directory and its summary row."""
    directory = tmp_path_factory.mktemp("export")
    with helpers.replace_ray():
        tables = run_frame_study(
            STUDY_COHORT, directory / "100% mine?", ["brain_mgf_plus"], missing="keep"
        )
    exported = brainmgf.export(tables.folder, "brain_mgf_plus", directory / "model")
    assert not exported.warnings
    return exported, tables.folder.rename(directory / "moved"), tables.summary.iloc[0]


def predict_directly(directory, table, variant="brain_mgf_plus"):
    return brainmgf.predict(directory, table, variant).drop(columns="in_study")


def test_model_served_without_brainmgf_matches_predict(exported_study, tmp_path):
    exported, results, _ = exported_study
    (tmp_path / "sitecustomize.py").write_text(ISOLATION_SCRIPT)
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        port = port_probe.getsockname()[1]
    bin_directory = Path(sys.executable).parent
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "PATH": f"{bin_directory}:{os.environ['PATH']}",
    }
    import_result = subprocess.run(
        [sys.executable, "-c", "import brainmgf"], env=environment, cwd=tmp_path
    )
    assert import_result.returncode or "site-packages" in brainmgf.__file__
    np.save(tmp_path / "eeg.npy", NEW_COHORT["eeg"][0])
    table = NEW_COHORT.assign(
        eeg=[str(tmp_path / "eeg.npy"), *NEW_COHORT["eeg"][1:]],
        fmri=[*NEW_COHORT["fmri"][:2], None],
    )
    rows = table.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
    command = [
        bin_directory / "mlflow",
        "models",
        "serve",
        "-m",
        exported,
        "--env-manager",
        "local",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port)]

    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=environment, cwd=tmp_path) as server:
        try:
            helpers.wait_until(is_listening, 400)
            reply = requests.post(
                f"http://127.0.0.1:{port}/invocations",
                json={"dataframe_records": rows.to_dict("records")},
                timeout=400,
            )
            helpers.assert_loopback_only(psutil.Process(server.pid).children(recursive=True))
        finally:
            kill_descendants(server.pid)
            server.kill()
    assert reply.ok, reply.text
    served = pd.DataFrame(reply.json()["predictions"])
    pd.testing.assert_frame_equal(served, predict_directly(results, table), atol=1e-6)


def test_export_contains_no_participant_data(exported_study):
    exported, results, summary = exported_study
    files = [f for f in exported.folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts]
    content = b"".join(file.read_bytes() for file in files)
    secrets = [
        b"zq-hidden",
        b"Ulaanbaatar",
        str(results.parent).encode(),
        str(helpers.ROOT).encode(),
    ]
    labels = (STUDY_COHORT["label"] == "drug").to_numpy()
    secrets += [labels.astype(kind).tobytes() for kind in ("i1", "i4", "i8", "f4", "f8")]
    secrets += [b"restdrugrest", b"0101010101"]
    overview = brainmgf.check(create_study_content("", ["ridge"]), cohort=STUDY_COHORT)
    matrices = {m: overview.connectivity(m) for m in helpers.NODES}
    for m, modality_matrices in matrices.items():
        fragments = [series[0, :2] for series in STUDY_COHORT[m]] + [
            matrix[0, 1:3] for matrix in modality_matrices
        ]
        secrets += [values.astype(kind).tobytes() for values in fragments for kind in ("f4", "f8")]
        secrets += [
            f"{a}{b}".encode() for a, b, *_ in compute_fingerprints(sample_edges(modality_matrices))
        ]
    stripped_content = content.translate(None, b"\"', \n")
    assert not [secret for secret in secrets if secret in content or secret in stripped_content]
    assert b"drug" in content  # positive control: label names are exported

    # No weight array correlates with a recording's edges.
    for file in exported.folder.rglob("*.safetensors"):
        for array in safetensors.numpy.load_file(file).values():
            for modality_matrices in matrices.values():
                if array.shape[-2:] == modality_matrices.shape[1:] and array.any():
                    stored = sample_edges(array.reshape(-1, *modality_matrices.shape[1:]))
                    correlations = np.corrcoef(stored, sample_edges(modality_matrices))[
                        : len(stored), len(stored) :
                    ]
                    assert np.abs(correlations).max() < 0.95
    for file in files:
        if file.suffix == ".py":
            continue
        with pytest.raises(ValueError):
            pickletools.dis(file.read_bytes(), open(os.devnull, "w"))  # noqa: PTH123, SIM115
    assert not [file for file in files if file.suffix in (".pkl", ".pt", ".pyc")]
    assert f"{100 * summary['auc_mean']:.2f}%" in (exported.folder / "README.md").read_text()
    assert "brainmgf" not in (exported.folder / "requirements.txt").read_text()


def test_logged_model_registers_and_loads_after_the_directory_moves(exported_study, monkeypatch):
    import mlflow

    exported, results, _ = exported_study
    expected, uri = predict_directly(results, NEW_COHORT), f"sqlite:///{results}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setattr(sys, "path", [*sys.path])
    client = mlflow.MlflowClient(uri)
    (logged,) = client.search_logged_models([client.get_experiment_by_name("test").experiment_id])
    assert logged.model_uri == exported.uri and logged.params["variant"] == "brain_mgf_plus"
    mlflow.register_model(exported.uri, "mine")
    brainmgf.summarise(results.rename(results.with_name("again")))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("/moved/", "/again/"))
    try:
        model = mlflow.pyfunc.load_model("models:/mine/1")
    finally:
        results.with_name("again").rename(results)
    pd.testing.assert_frame_equal(model.predict(NEW_COHORT), expected)
    assert model.predict(NEW_COHORT.drop(columns="fmri"))["alpha_eeg"].eq(1).all()


def test_export_includes_the_atlas(tmp_path):
    from brainmgf.prediction.predictor import Predictor

    (tmp_path / "lab").mkdir()
    parcels = np.arange(1, 7, dtype=np.int16).reshape(6, 1, 1).repeat(2, 1).repeat(2, 2)
    nibabel.Nifti1Image(parcels, np.eye(4)).to_filename(tmp_path / "lab/atlas.nii")
    (tmp_path / "lab/atlas.tsv").write_text("".join(f"{i}\tregion{i}\n" for i in range(1, 7)))
    table = create_cohort_frame(13, 0).drop(columns="eeg")
    volumes = (100 + own.T[parcels - 1].astype("f4") for own in table["fmri"])
    table["fmri"] = pd.Series(dict(enumerate(nibabel.Nifti1Image(v, np.eye(4)) for v in volumes)))
    options = {"atlas": str(tmp_path / "lab/atlas.nii"), "t_r": 2}
    run_frame_study(table[:12], tmp_path / "lab/out", modalities={"fmri": options})
    expected = predict_directly(tmp_path / "lab/out", table[12:], "ridge")
    brainmgf.export(tmp_path / "lab/out", "ridge", tmp_path / "model")
    shutil.rmtree(tmp_path / "lab")
    saved = tmp_path / "model/data/predictor"
    pd.testing.assert_frame_equal(Predictor.load(saved).predict(table[12:]), expected)
    metadata = (saved / "predictor.json").read_text()
    assert (
        json.loads(metadata)["inputs"]["fmri"]["names"][0] == "region1"
        and str(tmp_path) not in metadata
    )


def test_export_rejects_models_with_recoverable_recordings(tmp_path):
    svm = {"name": "svm", "model": "sklearn.svm:SVC"}
    content = create_study_content("", ["ridge", svm], validation={"folds": "leave_one_out"})
    brainmgf.run(content, tmp_path / "out", cohort=STUDY_COHORT[:6])
    for variant, expected_message in {
        "ridge": "the recordings of 6 participants",
        "svm": "support vectors",
    }.items():
        with pytest.raises(brainmgf.InputError, match=expected_message):
            brainmgf.export(tmp_path / "out", variant, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_export_includes_covariates_unless_offsets_disclose_recordings(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr(sys, "path", [*sys.path])  # MLflow adds the model's code to it
    table = create_cohort_frame(30, 0).assign(
        site=[*"AB"] * 3 + [*"AABB"] * 6, age=np.linspace(20, 60, 30)
    )
    data = {"covariates": ["site", "age"]}
    folds = run_frame_study(table, tmp_path / "large", **data).predictions.set_index("row")["fold"]
    brainmgf.export(tmp_path / "large", "ridge", tmp_path / "model")
    new = NEW_COHORT.assign(site=["A", "B", "Z"], age=[25, None, 50])
    actual = mlflow.pyfunc.load_model(tmp_path / "model").predict(new)
    pd.testing.assert_frame_equal(actual, predict_directly(tmp_path / "large", new, "ridge"))
    assert "no fitted offset" in actual["notes"][2]

    # One of this site's five participants is alone in a test fold.
    table.loc[folds.sort_index().groupby(folds).head(2).sort_values().index[1:], "site"] = "C"
    run_frame_study(table, tmp_path / "small", **data)
    with pytest.raises(brainmgf.InputError, match=r"offset for every site.* of \d participants"):
        brainmgf.export(tmp_path / "small", "ridge", tmp_path / "other")
    brainmgf.export(tmp_path / "small", "ridge", tmp_path / "other", allow_recordings=True)
    assert "may be recovered" in (tmp_path / "other/README.md").read_text()
