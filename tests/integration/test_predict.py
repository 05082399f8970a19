"""Prediction on new recordings: targets, missing modalities and rejected inputs."""

import json
import shutil
import warnings

import mne
import numpy as np
import pandas as pd
import pytest

import brainmgf
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.graphs.profiles import (
    Profile,
    compute_fingerprints,
    match_fingerprints,
    sample_edges,
)
from support import helpers
from support.cohorts import create_cohort_frame, run_frame_study
from support.helpers import NODES, create_study_content

pytestmark = pytest.mark.usefixtures("in_process")


def remove_manifest_profiles(monkeypatch):
    """Patch manifests to omit the fields that release 0.1.0 did not store."""
    from brainmgf.tracking import records

    read = records.read_manifest

    def read_old_manifest(store):
        manifest = json.loads(json.dumps(read(store)))
        for metadata in manifest["modalities"].values():
            del metadata["profile"], metadata["fingerprints"], metadata["references"]
        return manifest

    monkeypatch.setattr(records, "read_manifest", read_old_manifest)


@pytest.mark.parametrize(
    ("labels", "data", "columns"),
    [
        ("abc", {"labels": [*"abc"]}, ["probability_a", "probability_b", "probability_c"]),
        ((10, 20, 30, 40), {"labels": None, "target": "number"}, ["prediction"]),
    ],
)
def test_fold_model_reproduces_its_test_predictions(tmp_path, monkeypatch, labels, data, columns):
    from brainmgf.tracking import records

    table, read = create_cohort_frame(24, 0, labels), records.read_arrays
    tables = run_frame_study(table, tmp_path, ["ridge", "brain_mgf"], **data)
    for variant, fit in tables.fits.query("fold == 1")[["variant", "fit"]].to_numpy():
        monkeypatch.setattr(records, "read_arrays", lambda s, _, name, f=fit: read(s, f, name))
        expected = tables.predictions.query("fold == 1 and variant == @variant")
        actual = brainmgf.predict(tmp_path, table.drop(columns="label"), variant)
        np.testing.assert_allclose(
            actual[columns].iloc[expected["row"]], expected[columns], rtol=1e-4
        )


def test_missing_modality_is_scored_only_with_missing_keep(tmp_path):
    table, new = create_cohort_frame(24, 0), create_cohort_frame(4, 1, prefix="new")
    table.loc[:3, "fmri"] = None
    run_frame_study(
        table, tmp_path / "keep", ["brain_mgf", "brain_mgf_plus", "tangent"], missing="keep"
    )
    mixed = new.assign(fmri=[None, None, *new["fmri"][2:]])
    for variant in ("brain_mgf", "brain_mgf_plus", "tangent"):
        mixed_predictions = brainmgf.predict(tmp_path / "keep", mixed, variant)
        assert list(mixed_predictions["notes"]) == ["has no fmri"] * 2 + [""] * 2
        assert variant == "tangent" or list(mixed_predictions["alpha_eeg"][:2]) == [1, 1]
        for eeg_only in (new.drop(columns="fmri"), new.assign(fmri=None)):
            predictions = brainmgf.predict(tmp_path / "keep", eeg_only, variant)["probability"]
            np.testing.assert_allclose(
                predictions[:2], mixed_predictions["probability"][:2], atol=1e-6
            )
    run_frame_study(table, tmp_path / "drop")
    assert brainmgf.predict(tmp_path / "drop", mixed, "ridge")["left_out"].count() == 2
    with pytest.raises(brainmgf.InputError, match="no column fmri"):
        brainmgf.predict(tmp_path / "drop", new.drop(columns="fmri"), "ridge")


def test_eeg_with_another_reference_is_rejected(tmp_path):
    def create_referenced_cohort(reference, table):
        names = [f"{name}-{reference}" for name in "Fp1 Fp2 F3 F4 C3 C4 O1 O2".split()]  # noqa: SIM905
        info = mne.create_info(names, 100, "eeg")
        raws = [mne.io.RawArray(series.T, info, verbose="error") for series in table["eeg"]]
        return table[["participant", "label"]].assign(eeg=pd.Series(dict(enumerate(raws))))

    run_frame_study(create_referenced_cohort("Cz", create_cohort_frame(12, 0)), tmp_path)
    assert (
        len(
            brainmgf.predict(
                tmp_path, create_referenced_cohort("Cz", create_cohort_frame(1, 1)), "ridge"
            )
        )
        == 1
    )
    with pytest.raises(brainmgf.InputError, match=r"is the left ear, and the study's was CZ"):
        brainmgf.predict(
            tmp_path, create_referenced_cohort("A1", create_cohort_frame(1, 1)), "ridge"
        )


def test_profile_detects_reordered_nodes_and_fingerprints_match_rounded_copies():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(4, 30))
    series = rng.normal(size=(80, 100, 4)) @ sources + 2 * rng.normal(size=(80, 100, 30))
    matrices = np.array([np.corrcoef(recording.T) for recording in series])
    study_edges, new_edges = sample_edges(matrices[:40]), sample_edges(matrices[40:])
    profile, order = Profile.from_edges(study_edges), rng.permutation(30)
    assert not profile.describe_outliers(new_edges) and not match_fingerprints(
        new_edges, compute_fingerprints(study_edges)
    )
    shuffled = profile.describe_outliers(sample_edges(matrices[40:, order][:, :, order]))
    assert len(shuffled) == 40 and "another order" in shuffled[0]
    assert match_fingerprints(study_edges[[7, 3]].round(3), compute_fingerprints(study_edges)) == {
        0: 7,
        1: 3,
    }


@pytest.mark.parametrize("profile_source", ["manifest", "files", "checkpoints"])
def test_swapped_modality_is_rejected_and_another_site_is_accepted(
    tmp_path, monkeypatch, profile_source
):
    source = helpers.require_real_data("epilepsy")
    table = pd.read_csv(source / "cohort.csv")
    table[["eeg", "fmri"]] = table[["eeg", "fmri"]].map(lambda path: source / path)
    geneva, marseille = (site_table for _, site_table in table.groupby("site"))
    geneva.to_csv(tmp_path / "geneva.csv", index=False)
    variants = [{"name": m, "base": "linear", "modalities": [m]} for m in ("eeg", "fmri")]
    content = create_study_content(
        tmp_path / "geneva.csv", variants, {"labels": ["control", "epilepsy"]}
    )
    directory = brainmgf.run(content, tmp_path / "out").folder
    if profile_source != "manifest":
        remove_manifest_profiles(monkeypatch)
    if profile_source == "checkpoints":
        shutil.move(tmp_path / "geneva.csv", tmp_path / "moved.csv")
    swapped = marseille.rename(columns={"eeg": "fmri", "fmri": "eeg"})
    for variant in ("eeg", "fmri"):
        assert "notes" not in brainmgf.predict(directory, marseille, variant)
        for mismatched in (swapped, swapped[:1]):
            with pytest.raises(brainmgf.InputError, match=f"far outside the {variant}"):
                brainmgf.predict(directory, mismatched, variant)
    predictions = brainmgf.predict(directory, swapped, "eeg", extrapolate=True)
    assert predictions["notes"].str.contains("far outside").all()


def test_first_release_profile_is_estimated_from_checkpoints(tmp_path):
    shutil.unpack_archive(helpers.ROOT / "tests/fixtures/format-1.tar.xz", tmp_path, filter="data")
    table = pd.read_csv(tmp_path / "prepared/cohort.csv")
    first_graphs = {m: Connectome.load(tmp_path / "prepared" / table[m][0]) for m in NODES}
    rng = np.random.default_rng(0)
    uncorrelated_series = {
        m: rng.normal(size=(50_000, len(graph.pearson))) for m, graph in first_graphs.items()
    }
    with pytest.raises(brainmgf.InputError, match="far outside"):
        brainmgf.predict(
            tmp_path / "results",
            pd.DataFrame([{"participant": "a"} | uncorrelated_series]),
            "brain_mgf",
        )
    with warnings.catch_warnings(action="error", category=UserWarning):
        brainmgf.predict(tmp_path / "results", tmp_path / "prepared/cohort.csv", "brain_mgf")


def test_stored_source_with_an_estimator_name_requires_trust(tmp_path, monkeypatch):
    from brainmgf.tracking import records

    run_frame_study(create_cohort_frame(12, 0), tmp_path)
    read = records.read_manifest

    def read_manifest_with_source(store):
        manifest = read(store)
        manifest["variants"][0] |= {"model": "sklearn.svm:SVC", "source": "raise SystemExit"}
        return manifest

    monkeypatch.setattr(records, "read_manifest", read_manifest_with_source)
    with pytest.raises(brainmgf.InputError, match="--trust-code"):
        brainmgf.predict(tmp_path, create_cohort_frame(1, 1), "ridge")
