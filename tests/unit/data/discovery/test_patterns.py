"""File patterns, for a directory of matrices and a cohort table without paths."""

import numpy as np
import pandas as pd
import pytest

import brainmgf
from brainmgf.config.loader import load_study
from brainmgf.data.discovery.patterns import match_row_files, suggest_patterns
from support.helpers import build_design, get_input_error, simulate_series


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def lab_directory(tmp_path):
    """Excel has dropped the zeros of the ids, and the last participant has no matrix."""
    rng, participant_ids = np.random.default_rng(0), range(1, 22)
    (tmp_path / "fc").mkdir()
    for participant_id in participant_ids[:-1]:
        matrix = np.corrcoef(simulate_series(rng, 6, participant_id % 2).T)
        np.savetxt(tmp_path / f"fc/sub-{participant_id:03}_conn.csv", matrix, delimiter=",")
    table = {
        "Subject": participant_ids,
        "Group": [["HC", "TLE"][p % 2] for p in participant_ids],
        "Sex": list("FFM" * 7),
    }
    pd.DataFrame(table).to_excel(tmp_path / "labels.xlsx", index=False)
    return tmp_path


def test_pattern_study_supports_init_run_predict_and_prepare(lab_directory, in_process):
    file = brainmgf.init(lab_directory / "study.yaml", lab_directory / "labels.xlsx")
    assert 'connectivity: {files: "fc/sub-{participant}_conn.csv"}' in file.read_text()
    tables = brainmgf.run(
        file, lab_directory / "out", overrides={"variants": ["linear"], "report": False}
    )
    assert list(tables.left_out["recording"]) == ["21 TLE"]
    assert list(tables.summary["test"]) == ["jackknife", "permutations"]  # ridge keeps its test
    assert tables.summary["auc_mean"][0] == 1  # so rows and files are matched correctly
    assert "Positive: TLE" in (lab_directory / "out/tables/table1.tex").read_text()
    for text in ("participant\n3", "participant,connectivity\nnew,fc/sub-003_conn.csv"):
        (lab_directory / "new.csv").write_text(text)
        assert (
            brainmgf.predict(lab_directory / "out", lab_directory / "new.csv", "linear")[
                "probability"
            ].item()
            > 0.9
        )
    frame = pd.DataFrame(
        {"Participant": ["new"], "connectivity": [lab_directory / "fc/sub-004_conn.csv"]}
    )
    assert brainmgf.predict(lab_directory / "out", frame, "linear")["probability"].item() < 0.1
    prepared = brainmgf.prepare(file, lab_directory / "prepared")
    assert build_design(prepared).cohort.list_graph_ids("connectivity") == build_design(
        file
    ).cohort.list_graph_ids("connectivity")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*{participant}.npy", ["s1.npy", "s11.npy", "s02.npy"]),
        ("{Participant}*", ["1_a.npy", "11_a.npy", "2.npy"]),
        ("{site}\\s{participant}_*.1D", ["nyu/s1_2.1D", "NYU/s11_2.1D", "[a]*/s2_1.1D"]),
        (
            "{participant}/x[1]-{participant}.csv",
            ["1/x[1]-1.csv", "11/x[1]-11.csv", "2/x[1]-2.csv"],
        ),
    ],
)
def test_each_row_matches_the_file_named_after_its_cells(tmp_path, pattern, names):
    table = pd.DataFrame(
        {"participant": ["1", "11", "002", "3"], "site": ["NYU", "NYU", "[a]*", "*"]}
    )
    touch_files(tmp_path, [*names, "s111.npy", "31.npy", "nyu/s3_1.1D", "3/x[1]-1.csv"])
    assert match_row_files(table, pattern, tmp_path) == [*names, ""]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"files": "fc/*{participant}*"}, "fc/sub-005_run-2.csv matches several rows"),
        ({"files": "fc/*.csv"}, "names no column"),
        ({"files": "fc/{participants}.csv"}, "Did you mean participant?"),
        ({"files": "fc/s{participant}_conn.csv"}, "though there is fc/sub-001_conn.csv"),
        (
            {"files": "fc/sub-{participant}_*"},
            "sub-004_conn.csv, fc/sub-004_old.csv all match one row",
        ),
        ({"files": "fc/sub-{participant}_conn.csv", "column": "sex"}, "Keep one"),
    ],
)
def test_pattern_without_one_to_one_matches_is_rejected(lab_directory, options, expected):
    touch_files(lab_directory, ["fc/sub-004_old.csv", "fc/sub-005_run-2.csv"])
    data = {
        "cohort": str(lab_directory / "labels.xlsx"),
        "label_from": "group",
        "labels": ["HC", "TLE"],
    }
    message = get_input_error({"data": data | {"modalities": {"fmri": options}}})
    assert expected in message and "labels.xlsx" in message


@pytest.mark.parametrize(
    ("ids", "file_ids"),
    [
        (["6", "006"], ["006", "006"]),
        (["sub-b7", "B07"], ["b007", "b7"]),
        (["1007.0", "NDAR_A1"], ["1007", "NDARA1"]),
        (["\u00e91", "e\u03012"], ["e\u03011", "\u00e92"]),
    ],
)
def test_pattern_matches_canonical_ids(tmp_path, ids, file_ids):
    table = pd.DataFrame({"participant": ids, "label": ["a", "b"]})
    names = [f"sub-{id}_{label}.npy" for id, label in zip(file_ids, "ab", strict=True)]
    touch_files(tmp_path, names)
    assert match_row_files(table, "sub-{participant}_{label}.npy", tmp_path) == names


def test_suggest_patterns_covers_sessions_and_several_modalities():
    table = pd.DataFrame({"participant": list("112233"), "label": ["pre", "post"] * 3, "age": "2"})
    expected = ["eeg/s{participant}_{label}.edf", "fmri/s{participant}_{label}.npy"]
    names = [pattern.format(**row) for pattern in expected for row in table.to_dict("records")]
    assert suggest_patterns(table, [*names, "notes_1.txt"]) == expected


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["eeg-fmri/{}.npy"], ["connectivity"]),
        (["m/{}_EEG.npy", "m/{}_fmri.npy"], ["eeg", "fmri"]),
        (["{}_eeg-alpha.npy", "{}_eeg-beta.npy", "{}_fmri.npy"], ["eeg_alpha", "eeg_beta", "fmri"]),
    ],
)
def test_init_derives_modality_names_from_filenames(tmp_path, patterns, names):
    (tmp_path / "a.csv").write_text("participant,label\np1,0\np2,1")
    touch_files(
        tmp_path,
        [pattern.format(participant_id) for pattern in patterns for participant_id in ("p1", "p2")],
    )
    file = brainmgf.init(tmp_path / "study.yaml", tmp_path / "a.csv")
    assert list(load_study(file)[0].data.modalities) == names


def test_init_suggests_the_files_flag_if_no_pattern_matches(lab_directory):
    with pytest.raises(brainmgf.InputError, match="--files"):
        brainmgf.init(
            lab_directory / "study.yaml",
            lab_directory / "labels.xlsx",
            files=lab_directory / "elsewhere",
        )
    assert not (lab_directory / "study.yaml").exists()
