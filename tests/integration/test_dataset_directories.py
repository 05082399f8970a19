"""PsiConnect and BIDS trees, from the directory to the simulated effect."""

import types

import numpy as np
import pandas as pd
import pytest

import brainmgf
from brainmgf.data.discovery.datasets import normalize_label
from support import trees
from support.helpers import (
    ROOT,
    assert_same_tables,
    build_design,
    create_study_content,
    get_input_error,
    simulate_series,
)

LINEAR_VARIANTS = [
    {"name": f"linear {m}", "base": "linear", "modalities": m} for m in ("eeg", "fmri")
]


@pytest.fixture(scope="module")
def psiconnect_root(tmp_path_factory):
    return trees.write_psiconnect_tree(tmp_path_factory.mktemp("ds006110"))


@pytest.fixture
def fetched_atlas(tmp_path, monkeypatch):
    atlas = types.SimpleNamespace(maps=trees.write_atlas(tmp_path))
    monkeypatch.setattr("nilearn.datasets.fetch_atlas_schaefer_2018", lambda *_, **__: atlas)


def test_shipped_study_runs_on_psiconnect_with_defaults(psiconnect_root, fetched_atlas, in_process):
    tables = brainmgf.run(ROOT / "ablations.yaml", cohort=psiconnect_root, smoke=True)
    auc = tables.summary.set_index(["task", "variant"])["auc_mean"]
    assert not tables.failures and auc["rest", "linear"] > 0.9 and auc["meditation", "linear"] > 0.9
    assert "simulated" not in str(tables)
    assert list(tables.left_out["recording"]) == [
        "sub-PC002 psilocybin meditation",
        "sub-PC002 psilocybin rest",
    ]


def test_psiconnect_is_labelled_by_session_and_equals_its_written_table(
    psiconnect_root, fetched_atlas, tmp_path
):
    data = {"labels": ["baseline", "psilocybin"], "tasks": ["rest"]}
    brainmgf.check(
        create_study_content(psiconnect_root, data=data), write_cohort=tmp_path / "derived.csv"
    )
    from_tree, from_table = (
        build_design(create_study_content(source, data=data)).cohort
        for source in (psiconnect_root, tmp_path / "derived.csv")
    )
    assert from_tree.list_graph_ids("fmri") == from_table.list_graph_ids(
        "fmri"
    ) and from_tree.list_graph_ids("eeg") == from_table.list_graph_ids("eeg")
    assert list(from_tree.labels) == [int("ses-02" in file) for file in from_tree.table["eeg"]]
    assert from_tree.get_first_graph("fmri").length == pytest.approx(115 * 0.91)


def test_unfetched_files_error_gives_datalad_command_for_those_files(
    psiconnect_root, fetched_atlas
):
    message = get_input_error(create_study_content(psiconnect_root, data={"labels": None}))
    assert "18 files that the study needs are not downloaded" in message
    command = message.split("datalad get -- ")[1].split()
    assert len(command) == 18 and all("task-music" in name for name in command)


def test_atlas_download_error_suggests_the_atlas_option(psiconnect_root, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("nilearn.datasets.fetch_atlas_schaefer_2018", raise_connection_error)
    assert "`atlas: FILE`" in get_input_error(
        create_study_content(psiconnect_root, data={"labels": None, "tasks": "rest"})
    )


def test_prepared_study_has_no_signal_files_and_equal_fits(
    psiconnect_root, fetched_atlas, tmp_path, in_process
):
    content = create_study_content(
        psiconnect_root,
        ["brain_mgf", "tangent"],
        {"labels": None, "tasks": "rest", "modalities": {"eeg": {"band": [4, 40]}, "fmri": {}}},
    )
    prepared = brainmgf.prepare(content, tmp_path / "prepared")
    assert {file.suffix for file in prepared.parent.rglob("*.*")} == {".yaml", ".csv", ".graph"}
    brainmgf.run(content, tmp_path / "direct")
    brainmgf.run(prepared, tmp_path / "copy")
    assert_same_tables(tmp_path / "direct", tmp_path / "copy")
    assert brainmgf.run(content, tmp_path / "copy").trained == 0
    with pytest.raises(brainmgf.InputError, match="it was prepared with the options"):
        brainmgf.check(prepared, overrides={"data.modalities.eeg.band": [8, 12]})


def test_fmriprep_and_eeg_derivatives_are_paired_and_labelled_from_participants(
    tmp_path, fetched_atlas, in_process
):
    root = trees.write_bids_tree(tmp_path / "bids", "fmriprep")
    assert "It offers: group (control, patient, relative)" in get_input_error(
        create_study_content(root, data={"labels": None})
    )
    tables = brainmgf.run(
        create_study_content(root, LINEAR_VARIANTS, {"labels": ["control", "patient"]}),
        tmp_path / "out",
    )
    assert (tables.summary["auc_mean"] > 0.9).all()
    assert list(tables.left_out["reason"]) == [
        "the label relative is neither control nor patient",
        "has no eeg",
    ]


def test_two_xcp_d_atlases_are_two_modalities(tmp_path, in_process):
    root, labels = (
        trees.write_bids_tree(tmp_path / "bids", "xcp_d"),
        {"labels": ["control", "patient"]},
    )
    assert "Choose with `entities: {seg: Glasser}`" in get_input_error(
        create_study_content(root, data=labels)
    )
    atlases = {
        name: {"column": "fmri", "entities": {"seg": name}} for name in ("glasser", "gordon")
    }
    tables = brainmgf.run(
        create_study_content(root, ["linear"], labels | {"modalities": atlases}), tmp_path / "out"
    )
    assert (
        tables.summary["auc_mean"].item() > 0.9
        and tables.summary["modalities"].item() == "glasser+gordon"
    )
    assert list(tables.notes["note"]) == [
        f"constant nodes, left isolated: {name}" for name in ("Glasser_9", "Gordon_11")
    ]


def test_xcp_d_outliers_and_concatenated_runs_are_dropped(tmp_path):
    def write_table(table, name):
        table.to_csv(
            trees.create_parents(tmp_path / subject / "func" / name), sep="\t", index=False
        )

    expected, is_outlier = [], np.arange(120) % 15 == 3
    for index in range(12):
        subject, runs = f"sub-{index:02}", []
        for run in (1, 2):
            values = simulate_series(np.random.default_rng([index, run]), 5, 1)
            expected.append(np.corrcoef(values[~is_outlier].T))
            values[is_outlier] = 50
            # Half are saved as in the XCP-D mode that removes the outliers.
            runs.append(
                pd.DataFrame(values[~is_outlier] if index < 6 else values, columns=[*"abcde"])
            )
            stem = f"{subject}_task-rest_run-{run}"
            write_table(runs[-1], f"{stem}_space-fsLR_seg-Glasser_stat-mean_timeseries.tsv")
            write_table(
                pd.DataFrame({"framewise_displacement": 1.0 * is_outlier}), f"{stem}_outliers.tsv"
            )
        write_table(
            pd.concat(runs), f"{subject}_task-rest_space-fsLR_seg-Glasser_stat-mean_timeseries.tsv"
        )
    rows = "".join(f"sub-{i:02}\t{['rest', 'drug'][i % 2]}\n" for i in range(12))
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\n" + rows)
    cohort = build_design(create_study_content(tmp_path, ["linear"])).cohort
    np.testing.assert_allclose(cohort.stack_graphs()["fmri"].pearson, expected, atol=1e-6)


def test_a_bids_tree_can_be_labelled_by_session(psiconnect_root, tmp_path):
    for file in psiconnect_root.glob("derivatives/tedana*/*/*/func/task-rest/*_bold.nii.gz"):
        trees.create_parents(
            tmp_path / "bids" / file.name.replace("optcomGLM", "denoised")
        ).symlink_to(file)
    data = {
        "labels": ["ses-02", "01"],
        "modalities": {"fmri": {"t_r": 1, "atlas": str(trees.write_atlas(tmp_path))}},
    }
    cohort = build_design(create_study_content(tmp_path / "bids", data=data)).cohort
    assert list(cohort.labels) == [int("ses-01" in file) for file in cohort.table["fmri"]]


def test_normalize_label_ignores_case_padding_and_session_prefix():
    assert [normalize_label(text) for text in ("Drug", "1.0", "ses-01", "10", "0", "1.5")] == [
        "drug",
        "1",
        "1",
        "10",
        "0",
        "1.5",
    ]
