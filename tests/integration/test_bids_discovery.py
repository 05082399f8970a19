"""BIDS trees, from the file names and the tabular files to the cohort and its exclusions."""

import zlib
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from bids import BIDSLayout
from nibabel.cifti2.cifti2_axes import BrainModelAxis, ParcelsAxis, SeriesAxis

import brainmgf
from brainmgf.config.schema import DataSection
from brainmgf.data.cohort_index import build_cohort_index
from brainmgf.errors import InputError
from support.helpers import create_study_content, get_input_error, simulate_series
from support.trees import create_parents

SUBJECTS = [f"{number:02}" for number in range(1, 9)]
GROUPS = ["rest", "drug"] * 4
SERIES_SUFFIX = "seg-Five_stat-mean_timeseries.tsv"


def write_tsv(path, columns):
    pd.DataFrame(columns).to_csv(create_parents(path), sep="\t", index=False, na_rep="n/a")


def write_participants(root, ids=SUBJECTS, **columns):
    table = {"participant_id": [f"sub-{id}" for id in ids]} | (columns or {"group": GROUPS})
    write_tsv(root / "participants.tsv", table)


def build_path(root, subject, name, datatype="func"):
    session = name.partition("_")[0] if name.startswith("ses-") else ""
    return create_parents(root / f"sub-{subject}" / session / datatype / f"sub-{subject}_{name}")


def simulate_file_series(path):
    return simulate_series(np.random.default_rng(zlib.crc32(path.name.encode())), 5, 1, 40)


def write_series(root, entity_strings, subjects=SUBJECTS):
    """Return the Pearson matrices, in the order of the arguments."""
    paths = [
        build_path(root, subject, f"{entities}_{SERIES_SUFFIX}")
        for subject, entities in product(subjects, entity_strings)
    ]
    for path in paths:
        write_tsv(path, pd.DataFrame(simulate_file_series(path), columns=[*"abcde"]))
    return [np.corrcoef(simulate_file_series(path).T) for path in paths]


def create_study(root, **data):
    return create_study_content(
        root, ["linear"], {"label_from": "group"} | data, validation={"folds": 2}
    )


def list_table(root, **data):
    data = {"label_from": "group", "labels": ["rest", "drug"]} | data
    return build_cohort_index(DataSection(cohort=str(root), **data)).table


def get_exclusions(overview):
    return dict(zip(overview.left_out["recording"], overview.left_out["reason"], strict=True))


@pytest.mark.parametrize(
    ("entity_strings", "column", "values"),
    [
        (["task-a_run-5F", "task-a_run-5H"], "run", ["5F", "5H"]),
        (["task-a_run-2", "task-a_run-10"], "run", ["2", "10"]),
        (["task-a_dir-AP", "task-a_dir-PA"], "dir", ["AP", "PA"]),
        (["task-a_acq-mb_run-1", "task-a_acq-sb_run-1"], "acq", ["mb", "sb"]),
    ],
)
def test_entities_distinguish_recordings(tmp_path, entity_strings, column, values):
    expected = write_series(tmp_path, entity_strings)
    write_series(tmp_path, ["task-a"] if column != "acq" else [])  # XCP-D's concatenation
    write_participants(tmp_path)
    overview = brainmgf.check(create_study(tmp_path))
    np.testing.assert_allclose(overview.connectivity("fmri"), expected, atol=1e-6)
    assert list(list_table(tmp_path)[column]) == values * 8 and overview.left_out.empty


def test_modalities_are_paired_unless_that_is_ambiguous(tmp_path):
    write_series(tmp_path, ["task-a_acq-mb_dir-AP_run-01"])
    write_participants(tmp_path)
    for subject in SUBJECTS:
        build_path(tmp_path, subject, "task-a_acq-cap_eeg.edf", "eeg").touch()
    table = list_table(tmp_path)
    assert len(table) == 8 and table[["eeg", "fmri"]].all(axis=None) and "acq" not in table
    write_series(tmp_path, ["task-a_acq-mb_dir-PA_run-01"])
    with pytest.raises(InputError, match=r"Choose with `entities: \{dir: AP\}` for fmri"):
        list_table(tmp_path)
    table = list_table(tmp_path, modalities={"eeg": {}, "fmri": {"entities": {"dir": "pa"}}})
    assert table["fmri"].str.contains("dir-PA").sum() == len(table) == 8


def test_two_reconstructions_require_the_entities_option(tmp_path):
    write_series(tmp_path, ["task-a", "task-a_rec-norm"])
    write_participants(tmp_path)
    assert "Choose with `entities: {rec: norm}`" in get_input_error(create_study(tmp_path))
    table = list_table(tmp_path, modalities={"fmri": {"entities": {"rec": "none"}}})
    assert len(table) == 8 and not table["fmri"].str.contains("rec-").any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_discovery_equals_pybids(tmp_path):
    rng = np.random.default_rng(0)
    create_parents(tmp_path / "dataset_description.json").write_text(
        '{"Name": "x", "BIDSVersion": "1.10.0"}'
    )
    write_participants(tmp_path)
    for subject, session in product(SUBJECTS, ["pre", "post"]):
        for task, acq, run in product(["a", "b"], ["x", "y"], ["01", "02"]):
            stem = f"ses-{session}_task-{task}_acq-{acq}_run-{run}"
            for suffix in ("eeg.vhdr", "eeg.eeg", "events.tsv") if rng.random() < 0.6 else ():
                build_path(tmp_path, subject, f"{stem}_{suffix}", "eeg").touch()
        sessions = {"session_id": ["ses-post", "ses-pre"], "dose": rng.integers(9, size=2)}
        write_tsv(tmp_path / f"sub-{subject}/sub-{subject}_sessions.tsv", sessions)
    layout = BIDSLayout(tmp_path, validate=False)
    groups = layout.get_collections("dataset", "participants", merge=True).to_df()
    doses = layout.get_collections("subject", "sessions", merge=True).to_df()
    files = pd.DataFrame(
        file.get_entities() | {"eeg": Path(file.relpath).as_posix()}
        for file in layout.get(suffix="eeg", extension=".vhdr")
    )
    expected = files.merge(groups[["subject", "group"]]).merge(
        doses[["subject", "session", "dose"]]
    )
    assert sorted(
        (f"sub-{r.subject}", r.session, r.task, r.acquisition, r.run, r.group, r.dose, r.eeg)
        for r in expected.itertuples()
    ) == sorted(
        (
            r.participant,
            r.session,
            r.task,
            r.acq,
            int(r.run),
            r.label,
            int(r.dose),
            r.eeg,
        )
        for r in list_table(tmp_path).itertuples()
    )
    assert len(expected) == len(files) > 50


@pytest.mark.parametrize("location", ["subject", "root", "phenotype", "participants", "scans"])
def test_labels_of_sessions_are_read_from_any_tabular_file(tmp_path, location):
    write_series(tmp_path / "derivatives/xcp_d", ["ses-01_task-a", "ses-02_task-a"])
    labels = [["rest", "drug"][i] for first in (0, 1) * 4 for i in (first, 1 - first)]
    ids = [f"sub-{subject}" for subject in SUBJECTS for _ in range(2)]
    table = pd.DataFrame(
        {"participant_id": ids, "session_id": ["ses-01", "ses-2"] * 8, "group": labels}
    )
    paths = {
        "root": "sessions.tsv",
        "phenotype": "phenotype/a.tsv",
        "participants": "participants.tsv",
    }
    if location in paths:
        write_tsv(tmp_path / paths[location], table[::-1])
    for id, rows in table.groupby("participant_id") if location == "subject" else []:
        write_tsv(tmp_path / id / f"{id}_sessions.tsv", rows[::-1].drop(columns="participant_id"))
    for id, session, label in table.to_numpy() if location == "scans" else []:
        stem = f"{id}_ses-0{session[-1]}"
        names = [
            f"anat/{stem}_T1w.nii",
            f"func/{stem}_task-b_bold.nii",
            f"func/{stem}_task-a_bold.nii",
        ]
        scans = {"filename": names, "group": ["x", "y", label]}
        write_tsv(tmp_path / id / f"ses-0{session[-1]}/{stem}_scans.tsv", scans)
    for root in (tmp_path, tmp_path / "derivatives/xcp_d"):
        assert list(list_table(root)["label"]) == labels


def test_phenotype_columns_are_joined_or_reported(tmp_path):
    write_series(tmp_path, ["task-a"])
    write_participants(tmp_path, group=GROUPS, age=range(20, 28))
    ids = [f"sub-{subject}" for subject in SUBJECTS]
    write_tsv(tmp_path / "phenotype/adhd.tsv", {"participant_id": ids[:4], "total": 1, "age": 9})
    write_tsv(tmp_path / "phenotype/bdi.tsv", {"participant_id": ids[4:], "total": 2, "site": "x"})
    visits = {"participant_id": ids * 2, "visit": [1] * 8 + [2] * 8, "sex": [*"FFMM"] * 4}
    write_tsv(tmp_path / "phenotype/visits.tsv", visits)
    write_tsv(tmp_path / "phenotype/other.tsv", {"participant_id": ["x1"], "iq": [100]})
    write_tsv(tmp_path / "phenotype/codes.tsv", {"code": [1]})
    table = list_table(tmp_path)
    assert list(table["age"]) == [*map(str, range(20, 28))] and list(table["sex"]) == [*"FFMM"] * 2
    assert list(table["adhd.total"]) == ["1"] * 4 + [""] * 4 and table.at[0, "adhd.age"] == "9"
    notes = " ".join(brainmgf.check(create_study(tmp_path)).notes["note"])
    assert all(text in notes for text in ("visit not read", "iq not read", "codes.tsv"))
    for column, cause in [
        ("total", "adhd.total or bdi.total"),
        ("visit", "several rows"),
        ("iq", "none of the ids"),
    ]:
        assert cause in get_input_error(create_study(tmp_path, covariates=[column]))


def test_ids_match_without_their_zero_padding_unless_that_is_ambiguous(tmp_path):
    write_series(tmp_path, ["task-a"])
    write_participants(tmp_path, range(1, 9))
    assert list(list_table(tmp_path)["label"]) == GROUPS
    write_participants(tmp_path, [*range(1, 8), "001"])
    assert "sub-001, sub-1 cannot be matched one to one" in get_input_error(create_study(tmp_path))


@pytest.fixture
def incomplete_tree(tmp_path):
    """sub-09 has only raw files, sub-10 only another task, sub-11 only an anatomical scan, and
    sub-12 only a row. The second run of sub-01 was not processed."""
    root = tmp_path / "bids"
    write_series(root / "derivatives/xcp_d", ["task-a_run-1"], ["00", *SUBJECTS])
    write_series(root / "derivatives/xcp_d", ["task-b_run-1"], ["01", "10"])
    for subject, name in [*product([*SUBJECTS, "09"], ["a_run-1", "c"]), ("01", "a_run-2")]:
        build_path(root, subject, f"task-{name}_bold.nii.gz").touch()
    build_path(root, "11", "T1w.nii.gz", "anat").touch()
    write_participants(root, [*SUBJECTS, "09", "10", "12", "00"], group=[*GROUPS, *GROUPS[:4]])
    return root


def test_every_participant_is_analysed_or_reported_as_excluded(incomplete_tree, tmp_path):
    content = create_study(
        incomplete_tree,
        tasks="a",
        where={"participant": [f"sub-{s}" for s in [*SUBJECTS, "10"]]},
    )
    overview = brainmgf.check(content)
    assert list(overview.recordings["participant"]) == [f"sub-{s}" for s in SUBJECTS]
    assert get_exclusions(overview) == {
        "sub-00 drug a": "is outside the subgroup of data.where",
        "sub-10 drug b": "has none of the study's tasks",
        "sub-01 rest a": "has no fmri among the parcel time series",
        "sub-09 rest a": "has no fmri among the parcel time series",
        "sub-11": "has no fmri file",
        "sub-12 rest": "has no fmri file",
    }
    prepared = brainmgf.check(brainmgf.prepare(content, tmp_path / "prepared"))
    pd.testing.assert_frame_equal(prepared.left_out, overview.left_out)
    pd.testing.assert_frame_equal(prepared.recordings, overview.recordings)


def test_every_table_row_is_analysed_or_reported_as_excluded(cohort):
    overview = brainmgf.check(
        create_study_content(cohort, ["linear"], {"where": {"site": ["A", "B", "C"]}})
    )
    assert list(overview.left_out["row"]) == list(pd.read_csv(cohort).query("site == 'D'").index)
    assert len(overview.recordings) + len(overview.left_out) == 40


def test_a_derivative_of_all_runs_covers_each_raw_run(tmp_path):
    for subject, run in product(SUBJECTS, "12"):
        build_path(tmp_path, subject, f"task-a_run-{run}_eeg.edf", "eeg").touch()
    for subject in SUBJECTS[:6]:
        build_path(tmp_path / "derivatives/x", subject, "task-a_proc-clean_epo.fif", "eeg").touch()
    write_participants(tmp_path)
    data = DataSection(cohort=str(tmp_path), label_from="group", labels=["rest", "drug"])
    rows = build_cohort_index(data).all_rows
    assert list(rows["participant"][6:]) == ["sub-07", "sub-07", "sub-08", "sub-08"]


def test_a_tree_of_cifti_files_is_read_if_they_are_parcellated(tmp_path):
    write_participants(tmp_path)
    build_path(tmp_path, "01", "task-a_space-fsLR_den-91k_desc-denoised_bold.dtseries.nii").touch()
    assert "-cifti-parcellate" in get_input_error(create_study(tmp_path))
    vertices = BrainModelAxis.from_mask(np.ones(5), "cortex_left")
    parcels = ParcelsAxis.from_brain_models(
        [(n, vertices[i : i + 1]) for i, n in enumerate("abcde")]
    )
    is_outlier, expected = np.arange(40) % 9 == 0, []
    for subject in SUBJECTS:
        path = build_path(
            tmp_path, subject, "task-a_space-fsLR_seg-Five_den-91k_timeseries.ptseries.nii"
        )
        nibabel.Cifti2Image(
            simulate_file_series(path), (SeriesAxis(0, 2, 40), parcels)
        ).to_filename(path)
        write_tsv(
            build_path(tmp_path, subject, "task-a_outliers.tsv"), {"denoising": 1 * is_outlier}
        )
        expected.append(np.corrcoef(simulate_file_series(path)[~is_outlier].T))
    overview = brainmgf.check(create_study(tmp_path))
    np.testing.assert_allclose(overview.connectivity("fmri"), expected, atol=1e-6)


def test_a_prediction_lists_the_recordings_without_a_derivative(
    incomplete_tree, tmp_path, in_process
):
    content = create_study(incomplete_tree, tasks="a") | {"variants": ["ridge"]}
    results = brainmgf.run(content, tmp_path / "results")
    table = brainmgf.predict(results.folder, incomplete_tree, "ridge")
    assert list(table["participant"][table["left_out"].notna()]) == ["sub-01", "sub-09"]
    assert table["probability"].count() == 9
