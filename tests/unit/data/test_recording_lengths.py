"""Recording lengths that predict the target are rejected, and the suggested setting fixes them."""

import re
from types import SimpleNamespace

import mne
import nibabel
import numpy as np
import pandas as pd
import pytest

from brainmgf.config.loader import parse_yaml
from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.recording_lengths import check_recording_lengths
from support import trees
from support.helpers import build_design, create_study_content, get_input_error, simulate_series


def make_eeg_writer(bad_seconds):
    def write_recording(directory, row):
        values = simulate_series(
            np.random.default_rng(row), 8, 1, 2000 + 2000 * (row % 2) * (not bad_seconds)
        )
        raw = mne.io.RawArray(values.T, mne.create_info(trees.CHANNELS, 100, "eeg"))
        if bad_seconds and not row % 2:
            raw.set_annotations(mne.Annotations([2, 10], [bad_seconds / 2] * 2, "BAD"))
        raw.save(directory / f"{row}_raw.fif")
        return f"{row}_raw.fif"

    return write_recording


def write_scrubbed_bold(directory, row):
    table = directory / f"sub-{row}_desc-confounds_timeseries.tsv"
    trees.write_confounds(table, 200)
    confounds = pd.read_csv(table, sep="\t")
    confounds.loc[50 : 109 if row % 2 else 0, "framewise_displacement"] = 2
    confounds.to_csv(table, sep="\t", index=False)
    name = f"sub-{row}_space-MNI152NLin6Asym_desc-preproc_bold.nii"
    nibabel.save(trees.simulate_bold(row, volumes=200), directory / name)
    return name


@pytest.mark.parametrize(
    ("write_recording", "setting", "length"),
    [
        (make_eeg_writer(0), "crop: [0, 20]", 20),
        (make_eeg_writer(8), "duration: 12", 12),
        (write_scrubbed_bold, "duration: 280", 280),
    ],
)
def test_suggested_setting_equalises_lengths(tmp_path, write_recording, setting, length):
    with mne.use_log_level("error"):
        files = [write_recording(tmp_path, row) for row in range(12)]
    table = {"participant": range(12), "label": ["rest", "drug"] * 6, "brain": files}
    pd.DataFrame(table).to_csv(tmp_path / "cohort.csv", index=False)
    options = {}
    if write_recording is write_scrubbed_bold:
        options = {"atlas": str(trees.write_atlas(tmp_path)), "t_r": 2, "confounds": "scrubbing"}
    content = create_study_content(
        tmp_path / "cohort.csv", ["linear"], {"modalities": {"brain": options}}
    )
    assert re.findall("`(.*?)`", get_input_error(content)) == [setting]
    options |= parse_yaml(setting, "the message")
    assert [graph.length for graph in build_design(content).cohort.graphs["brain"].values()] == [
        length
    ] * 12


@pytest.mark.parametrize(
    ("y_true", "expected_message"),
    [
        (np.arange(30) // 10, "labelled a last about 100 samples and those labelled c 50"),
        (
            np.arange(30.0),
            "up to 9.66667 last about 100 samples and those with one over 19.3333 50",
        ),
        (np.arange(30) % 3, None),
    ],
)
def test_lengths_are_checked_for_multiclass_and_numeric_targets(y_true, expected_message):
    graphs = {row: Connectome("", {}, length=100 if row < 20 else 50) for row in range(30)}
    cohort = SimpleNamespace(
        graphs={"fmri": graphs},
        rows=list(graphs),
        labels=y_true,
        table=pd.DataFrame({"task": ["rest"] * 30}),
        index=SimpleNamespace(tasks=["rest"], labels="abc", get_options=lambda _: Modality()),
    )
    assert [expected_message in error for error in check_recording_lengths(cohort)] == (
        [True] if expected_message else []
    )
