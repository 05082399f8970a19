"""Name parsing and inheritance, compared with pybids and MNE-BIDS on generated trees."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
from bids import BIDSLayout
from bids.layout import parse_file_entities
from mne_bids import get_bids_path_from_fname

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.companion_files import list_dependency_files
from brainmgf.data.discovery.filenames import parse_filename
from brainmgf.data.discovery.sidecars import find_sidecar, read_metadata
from brainmgf.data.readers.signal import UnreadableFileError
from support.trees import create_parents

PYBIDS_KEYS = {"sub": "subject", "ses": "session", "acq": "acquisition", "dir": "direction"}


def format_name(entities, suffix):
    return "_".join([*(f"{key}-{value}" for key, value in entities.items()), suffix])


def write_tree(root, seed, datatype, suffix, extension):
    """Write recordings, and at each level sidecars of which at most one applies to a recording."""
    rng, recordings = random.Random(seed), []
    create_parents(root / "dataset_description.json").write_text(
        '{"Name": "x", "BIDSVersion": "1.10.0"}'
    )
    level_keys = [
        rng.choice([["task"], ["task", "acq"]]),
        rng.choice([["sub", "task"], ["sub", "task", "acq"]]),
        rng.choice([["sub", "ses", "task"], ["sub", "ses", "task", "run"]]),
        rng.choice([["sub", "ses", "task", "acq"], ["sub", "ses", "task", "acq", "run"]]),
    ]
    for values in product(["01", "1a"], ["pre", "2"], ["rest", "rest2"], "ab", ["01", "10"]):
        entities = dict(zip(["sub", "ses", "task", "acq", "run"], values, strict=True))
        directory = root / f"sub-{values[0]}/ses-{values[1]}/{datatype}"
        recordings.append(create_parents(directory / format_name(entities, suffix + extension)))
        recordings[-1].touch()
        for level, keys in zip(
            [*reversed(directory.parents[:3]), directory], level_keys, strict=True
        ):
            selected = {key: entities[key] for key in keys}
            if rng.random() < 0.25:
                metadata = {key: rng.random() for key in rng.sample("ABCDE", 2)}
                (level / format_name(selected, f"{suffix}.json")).write_text(json.dumps(metadata))
            if rng.random() < 0.25:
                (level / format_name(selected, "events.tsv")).write_text("onset\tduration\n")
    return recordings


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("file_type", [("func", "bold", ".nii.gz"), ("eeg", "eeg", ".edf")])
def test_inheritance_equals_pybids(tmp_path, seed, file_type):
    recordings = write_tree(tmp_path, seed, *file_type)
    layout = BIDSLayout(tmp_path, validate=False)
    for recording in recordings:
        assert read_metadata(recording, file_type[1]) == layout.get_metadata(str(recording))
        query = {"suffix": "events", "ignore_strict_entities": ["suffix", "extension"]}
        expected = layout.get_nearest(recording, all_=True, **query)  # the nearest comes first
        assert find_sidecar(recording, "events") == (Path(expected[0]) if expected else None)


def test_sibling_sidecar_equals_mne_bids(tmp_path):
    recordings = write_tree(tmp_path, 0, "eeg", "eeg", ".edf")
    for recording in recordings:
        create_parents(
            recording.with_name(recording.name.replace("eeg.edf", "channels.tsv"))
        ).touch()
    for recording in recordings[::3]:
        expected = get_bids_path_from_fname(recording).find_matching_sidecar("channels", ".tsv")
        assert find_sidecar(recording, "channels") == expected


@pytest.mark.parametrize(
    "filename",
    [
        "sub-01_ses-02_task-rest_acq-mb4_dir-AP_run-03_echo-1_part-mag_bold.nii.gz",
        "sub-A1_task-a+b_space-MNI152NLin6Asym_res-2_desc-preproc_bold.nii",
        "sub-007_task-rest_space-fsLR_den-91k_bold.dtseries.nii",
    ],
)
def test_entities_equal_those_of_pybids(filename):
    name = parse_filename(filename)
    expected = parse_file_entities(f"/{filename}")
    if "run" in expected:
        expected["run"] = f"{expected['run']:d}"
    parsed = {PYBIDS_KEYS.get(key, key): value for key, value in name.entities.items()}
    assert parsed | {"suffix": name.suffix, "extension": name.extension} == expected


def write_files(root, *names):
    for name in names:
        create_parents(root / name).write_text("{}")
    return root / names[0]


def test_non_bids_filename_matches_only_sidecars_with_its_prefix(tmp_path):
    recording = write_files(
        tmp_path, "p1_eeg.edf", "events.tsv", "p2_events.tsv", "p1_channels.tsv"
    )
    assert find_sidecar(recording, "events") is None
    assert find_sidecar(recording, "channels") == tmp_path / "p1_channels.tsv"


@pytest.mark.parametrize("entities", ["task-Rest", "task-rest_run-1"])
def test_a_sidecar_that_applies_to_no_recording_is_reported(tmp_path, entities):
    recording = write_files(tmp_path, "sub-1_task-rest_eeg.edf", f"sub-1_{entities}_events.tsv")
    with pytest.raises(UnreadableFileError, match="applies to no recording"):
        find_sidecar(recording, "events")
    write_files(tmp_path, f"sub-1_{entities}_eeg.edf")
    assert find_sidecar(recording, "events") is None


def test_sidecars_of_equal_precedence_are_reported(tmp_path):
    recording = write_files(
        tmp_path, "sub-1/eeg/sub-1_task-a_run-1_eeg.edf", "task-a_events.tsv", "run-1_events.tsv"
    )
    with pytest.raises(UnreadableFileError, match="neither precedence"):
        find_sidecar(recording, "events")
    (tmp_path / "task-a_eeg.json").write_text('{"A": 1, "B": 2}')
    (tmp_path / "run-1_eeg.json").write_text('{"A": 1, "C": 3}')
    assert read_metadata(recording, "eeg") == {"A": 1, "B": 2, "C": 3}
    (tmp_path / "run-1_eeg.json").write_text('{"A": 0}')
    with pytest.raises(UnreadableFileError, match="different values for A"):
        read_metadata(recording, "eeg")


def test_every_inherited_sidecar_is_a_cache_dependency(tmp_path):
    names = ["task-a_eeg.json", "sub-1/sub-1_eeg.json", "task-a_events.tsv", "channels.tsv"]
    recording = write_files(tmp_path, "sub-1/eeg/sub-1_task-a_eeg.edf", *names, "task-b_events.tsv")
    assert {*list_dependency_files(recording, Modality())} == {tmp_path / name for name in names}
