"""Which channels become nodes, in one recording and across a cohort."""

import json

import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import read_signal
from brainmgf.data.readers.eeg_channels import (
    list_scalp_channels,
    parse_channels,
    select_node_columns,
)
from brainmgf.data.readers.signal import UnreadableFileError
from support.helpers import build_design, create_study_content, get_input_error, simulate_series
from support.trees import create_parents

mne.set_log_level("error")
TEN_TWENTY = "Fp1 Fp2 F7 F3 Fz F4 F8 T7 C3 Cz C4 T8 P7 P3 Pz P4 P8 O1 O2"
HEADSET = "AF3 AF4 F7 F3 F4 F8 FC5 FC6 T7 T8 P7 P8 O1 O2"
QUALITIES = " ".join(f"CQ_{name}" for name in HEADSET.split())
BIOSEMI = " ".join(f"{bundle}{i}" for bundle in "ABCD" for i in range(1, 33))
CAP = TEN_TWENTY.split()[:12]


def format_numbered_labels(pattern, first, last):
    return " ".join(pattern.format(i) for i in range(first, last + 1))


@pytest.mark.parametrize(
    ("scalp", "non_scalp", "nodes"),
    [
        (HEADSET, f"COUNTER INTERPOLATED RAW_CQ GYROX GYROY SYNC {QUALITIES}", HEADSET),
        ("AF7 TP9", "AF7_alpha AF7_beta TP9_alpha TP9_beta Battery", "AF7 TP9"),
        (
            "FP1-F7 F7-T7 T8-P8-0 FZ-CZ",
            "--0 --1 . T8-P8-1 VNS SpO2 HR LOC-ROC",
            "F7-T7 FP1-F7 FZ-CZ T8-P8",
        ),
        ("A1-T3 T3-C3 C3-CZ", "Flow Thor", "A1-T3 C3-CZ T3-C3"),
        ("Fp1-(A1+A2)/2 O1-(A1+A2)/2", "Flow Thor Abdo", "Fp1 O1"),
        ("Fp1-G2 T3-G2 O1-G2", "SaO2 PR Pleth DC1 DC2", "Fp1 T7 O1"),
        ("C3-M2 C4-M1", "E1-M2 E2-M2 Chin Flow Thor Abdo Snore", "C3 C4"),
        ("C3:A2 C4:A1 O1A2", "Chin Flow Thor Abdo", "C3:A2 C4:A1 O1A2"),
        (TEN_TWENTY, format_numbered_labels("EEG{}-REF", 20, 60), TEN_TWENTY),
        (
            "EEG001 EEG002 EEG003",
            format_numbered_labels("MEG011{}", 1, 6) + " STI014 CHPI001",
            "1 2 3",
        ),
        (BIOSEMI, "EXG1 Status Erg1 Temp", BIOSEMI),
        (
            format_numbered_labels("E{}", 1, 32) + " Cz",
            "ECG",
            "Cz " + format_numbered_labels("E{}", 1, 32),
        ),
        ("1Z 2L 3LB", "EOG", "1Z 2L 3LB"),
        ("front back", "", "BACK FRONT"),
    ],
)
def test_list_scalp_channels_returns_only_the_montage(scalp, non_scalp, nodes):
    labels = [*non_scalp.split(), *scalp.split()]
    assert list_scalp_channels(parse_channels(labels, ["eeg"] * len(labels))) == nodes.split()


@pytest.mark.parametrize("labels", ["front back ECG Flow", "MLC11 MLC12 MZO01 BG1 SCLK01"])
def test_ambiguous_channel_names_require_the_channels_option(labels):
    with pytest.raises(UnreadableFileError, match="List the nodes as `channels:`"):
        list_scalp_channels(parse_channels(labels.split(), ["eeg"] * len(labels.split())))


@pytest.mark.parametrize(
    ("labels", "channels", "columns"),
    [
        ("timestamps,TP9,AF7,Right AUX,Marker0", None, [1, 2]),
        ("EEG.Counter,EEG.AF3,EEG.O1,CQ.AF3,POW.AF3.Theta", None, [1, 2]),
        ("EEG 1,EEG 2,Accelerometer X,Validation Indicator", None, [0, 1]),
        ("C3,C4,class", None, [0, 1]),
        ("TP9,AF7,Right AUX", ["af7", "Right AUX"], [1, 2]),
        ("PreCG.L,ACC.L,LOC,FP1,FP2", None, [0, 1, 2, 3, 4]),
        (format_numbered_labels("C{}", 1, 9).replace(" ", ","), None, list(range(9))),
    ],
)
def test_non_scalp_columns_are_dropped_only_from_eeg_tables(labels, channels, columns):
    assert select_node_columns(labels.split(","), Modality(channels=channels)) == columns


def test_fieldtrip_channel_types_exclude_meg_sensors(tmp_path):
    labels = np.array(["A4", "A5", "A6", "E1", "E2"], object)
    values = simulate_series(np.random.default_rng(0), 5, samples=200).T
    struct = {"trial": values, "label": labels, "fsample": 100, "grad": {"label": labels[:3]}}
    scipy.io.savemat(tmp_path / "a.mat", {"data": struct})
    assert read_signal(tmp_path / "a.mat", Modality()).names == ["E1", "E2"]


def save_recording(path, names, seed=0, bads=(), dropped_names=()):
    values = simulate_series(np.random.default_rng(seed), len(names), 1, 300).T
    raw = mne.io.RawArray(values * 1e-5, mne.create_info(list(names), 100, "eeg"))
    raw.info["bads"] = list(bads)
    raw.drop_channels(list(dropped_names)).save(create_parents(path))
    return values


def test_the_nearest_channels_table_gives_types_and_status(tmp_path):
    def write_channels_table(path, channel_type, status):
        rows = {
            "name": ["1", "2", "3", "4"],
            "type": ["EEG"] * 3 + [channel_type],
            "status": "good",
        }
        pd.DataFrame(rows).assign(status=[status, *["good"] * 3]).to_csv(
            path, sep="\t", index=False
        )

    path = tmp_path / "sub-1/ses-1/eeg/sub-1_ses-1_task-rest_eeg.fif"
    save_recording(path, "1234")
    write_channels_table(tmp_path / "task-rest_channels.tsv", "VEOG", "bad")
    write_channels_table(tmp_path / "sub-1/sub-1_task-oddball_channels.tsv", "EEG", "good")
    signal = read_signal(path, Modality())
    assert (signal.names, signal.notes) == (["1", "2", "3"], ["marked bad: 1"])
    write_channels_table(tmp_path / "sub-1/sub-1_channels.tsv", "MISC", "good")
    signal = read_signal(path, Modality())
    assert (signal.names, signal.notes) == (["1", "2", "3"], [])


def create_cohort_study(directory, write_recording, recording_count=16, **options):
    files = [f"sub-{row}_eeg.fif" for row in range(recording_count)]
    for row, file in enumerate(files):
        write_recording(directory / file, row)
    rows = {
        "participant": range(recording_count),
        "label": ["rest", "drug"] * (recording_count // 2),
    }
    pd.DataFrame(rows | {"eeg": files}).to_csv(directory / "cohort.csv", index=False)
    return create_study_content(
        directory / "cohort.csv", ["linear"], {"modalities": {"eeg": options}}
    )


@pytest.mark.parametrize("options", [{}, {"reference": "average", "channels": CAP}])
def test_dropped_channel_is_equivalent_to_a_bad_channel(tmp_path, options):
    def write_dropped(path, row):
        save_recording(path, CAP, row, dropped_names=[CAP[row % 12]])

    def write_marked(path, row):
        save_recording(path, CAP, row, bads=[CAP[row % 12]])

    actual, expected = (
        build_design(
            create_cohort_study(tmp_path / write_recording.__name__, write_recording, **options)
        ).cohort
        for write_recording in (write_dropped, write_marked)
    )
    assert actual.get_first_graph("eeg").names == CAP and actual.get_first_graph("eeg").positions
    assert actual.get_first_graph("eeg").notes == ["absent, left isolated: Fp1"]
    for matrix in ("pearson", "partial"):
        np.testing.assert_allclose(
            *(getattr(cohort.stack_graphs()["eeg"], matrix) for cohort in (actual, expected)),
            atol=1e-6,
        )


def test_channel_whose_absence_leaks_the_label_is_dropped_from_the_cohort(tmp_path):
    def write_recording(path, row):
        other_names = ["F3"] if row == 0 else []
        save_recording(
            path, CAP, row, dropped_names=["Cz"] if row % 2 and row < 18 else other_names
        )

    cohort = build_design(create_cohort_study(tmp_path, write_recording, 36)).cohort
    assert cohort.get_first_graph("eeg").names == [name for name in CAP if name != "Cz"]


def test_recording_without_over_a_quarter_of_the_channels_is_rejected(tmp_path):
    content = create_cohort_study(
        tmp_path, lambda path, row: save_recording(path, CAP[: 6 if row == 3 else 12], row)
    )
    assert "sub-3_eeg.fif: it lacks the channels F8, T7, C3, Cz, C4, T8" in get_input_error(content)


@pytest.mark.parametrize(("suffix", "reference_name"), [("-LE", "linked ears"), ("-G2", "G2")])
def test_mixed_references_are_rejected_unless_rereferenced(tmp_path, suffix, reference_name):
    def write_recording(path, row):
        save_recording(path, [name + (suffix if row % 2 else "-REF") for name in CAP], row)

    message = get_input_error(create_cohort_study(tmp_path / "mixed", write_recording))
    assert (
        f"its reference is {reference_name} (8 of 16" in message
        and "`reference: average`" in message
    )
    assert build_design(
        create_cohort_study(tmp_path / "averaged", write_recording, reference="average")
    )


def test_mixed_references_in_bids_sidecars_are_rejected(tmp_path):
    def write_recording(path, row):
        save_recording(path, CAP, row)
        reference = "average" if row == 5 else ["FCz", "FCZ"][row % 2]
        path.with_suffix(".json").write_text(json.dumps({"EEGReference": reference}))

    assert "sub-5_eeg.fif: its reference is AVERAGE (1 of 16" in get_input_error(
        create_cohort_study(tmp_path, write_recording)
    )
