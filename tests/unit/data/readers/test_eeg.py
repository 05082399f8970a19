from datetime import UTC, datetime
from pathlib import Path

import edfio
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

import brainmgf
from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectivity import compute_correlations
from brainmgf.data.graphs.connectome import read_signal
from brainmgf.data.readers.eeg import read_eeg
from brainmgf.data.readers.eeg_channels import normalize_channel_names
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.table.dataframe_input import save_recordings
from support.helpers import (
    build_design,
    create_study_content,
    get_input_error,
    require_real_data,
    simulate_series,
)
from support.trees import load_graph_or_error

mne.set_log_level("error")
RATE, SCALP = 100, ["Fp1", "Fp2", "T7", "Cz", "P8", "O1"]
UNFILTERED = Modality(band=[None, None])


def create_raw(names=(*SCALP, "ECG", "A1"), seconds=12, seed=0):
    values = simulate_series(np.random.default_rng(seed), len(names), 1, RATE * seconds).T * 1e-5
    return mne.io.RawArray(values, mne.create_info(list(names), RATE, "eeg"))


def save_and_read(raw, directory, **options):
    raw.save(directory / "a_raw.fif", fmt="double", overwrite=True)
    return read_signal(directory / "a_raw.fif", Modality(**{"band": [None, None]} | options))


def centre_and_transpose(values):
    return (values - values.mean(-1, keepdims=True)).T


def save_fieldtrip(path, names, trials):
    cell = np.empty((1, len(trials)), object)
    cell[0, :] = list(trials)
    scipy.io.savemat(
        path, {"ftData": {"trial": cell, "label": np.array(names, object), "fsample": RATE}}
    )


def test_normalize_channel_names_strips_affixes_and_standardises_spelling():
    assert normalize_channel_names(["EEG FP1-REF", "Fc5.", "cz  ", "EEG T3", "t6", "EEG 007"]) == [
        "Fp1",
        "FC5",
        "Cz",
        "T7",
        "P8",
        "7",
    ]


@pytest.mark.parametrize("suffix", ["edf", "bdf", "vhdr", "set"])
def test_each_format_gives_the_scalp_channels_in_one_order(tmp_path, suffix):
    raw = create_raw()
    raw.copy().reorder_channels(raw.ch_names[::-1]).export(tmp_path / f"a.{suffix}")
    signal = read_signal(tmp_path / f"a.{suffix}", UNFILTERED)
    assert (signal.names, signal.dropped) == (SCALP, ["A1", "ECG"])
    np.testing.assert_allclose(signal.values, centre_and_transpose(raw.get_data(SCALP)), atol=1e-8)


@pytest.mark.parametrize("file_format", ["fif", "set", "fieldtrip"])
def test_epochs_are_centred_and_concatenated(tmp_path, file_format):
    raw = create_raw()
    trials = np.stack(np.split(raw.get_data(), 4, 1)) + np.arange(4)[:, None, None] * 1e-4
    path = tmp_path / {"fif": "a-epo.fif", "set": "a.set", "fieldtrip": "a.mat"}[file_format]
    epochs = mne.EpochsArray(trials, raw.info)
    {
        "fif": epochs.save,
        "set": epochs.export,
        "fieldtrip": lambda p: save_fieldtrip(p, raw.ch_names, trials),
    }[file_format](path)
    expected = np.vstack([centre_and_transpose(trial[:6]) for trial in trials])
    np.testing.assert_allclose(read_signal(path, UNFILTERED).values, expected, atol=1e-9)


def test_bad_spans_flat_padding_and_bad_channels_are_excluded(tmp_path):
    raw = create_raw()
    raw._data[:, 1000:] = raw._data[:, 1000:1001]
    raw.set_annotations(mne.Annotations([2, 5], [1, 1], ["BAD_blink", "stimulus"]))
    raw.info["bads"] = ["Cz"]
    signal, values = (
        save_and_read(raw, tmp_path),
        raw.get_data(SCALP) * (np.array(SCALP) != "Cz")[:, None],
    )
    np.testing.assert_allclose(
        signal.values,
        np.vstack(
            [centre_and_transpose(values[:, :200]), centre_and_transpose(values[:, 300:1000])]
        ),
    )
    assert signal.notes == ["marked bad: Cz", "3.0 s flat or marked bad, not used"]


@pytest.mark.parametrize("reference", ["average", ["A1"]])
def test_crop_reference_and_band_equal_mne(tmp_path, reference):
    raw = create_raw()
    actual = save_and_read(raw, tmp_path, crop=[1, 11], band=[4, 20], reference=reference).values
    raw.pick(SCALP if reference == "average" else [*SCALP, "A1"]).crop(1, 11, include_tmax=False)
    expected = raw.set_eeg_reference(reference).filter(4, 20).get_data(SCALP)
    np.testing.assert_allclose(np.corrcoef(actual.T), np.corrcoef(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("measure", "detects_zero_lag"),
    [("coherence", True), ("imaginary_coherency", False), ("wpli", False), ("plv", True)],
)
def test_spectral_measures_distinguish_lagged_from_zero_lag_coupling(
    tmp_path, measure, detects_zero_lag
):
    values = np.random.default_rng(0).normal(size=(6, 20000))
    values[1] = values[0] + 0.3 * values[1]
    values[3] = np.roll(values[2], 2) + 0.3 * values[3]
    signal = save_and_read(
        mne.io.RawArray(values, mne.create_info(SCALP, RATE, "eeg")),
        tmp_path,
        measure=measure,
        band=[8, 13],
    )
    assert signal.is_matrix and signal.values[2, 3] > 0.8 and signal.values[4, 5] < 0.25
    assert signal.values[0, 1] > 0.8 if detects_zero_lag else signal.values[0, 1] < 0.25


@pytest.mark.parametrize("ecg_rate", [RATE, 3 * RATE])
def test_edf_crop_equals_a_slice_of_the_preloaded_file(tmp_path, ecg_rate):
    rng, rates = np.random.default_rng(0), dict.fromkeys(SCALP, RATE) | {"ECG": ecg_rate}
    signals = [edfio.EdfSignal(rng.normal(size=12 * r), r, label=n) for n, r in rates.items()]
    edfio.Edf(signals).write(tmp_path / "a.edf")
    expected = mne.io.read_raw(tmp_path / "a.edf", preload=True).get_data(SCALP, tmin=2.5, tmax=7)
    cropped = read_signal(tmp_path / "a.edf", Modality(crop=[2.5, 7], band=[None, None]))
    np.testing.assert_allclose(cropped.values, centre_and_transpose(expected), atol=1e-12)


def write_annotated_edf(path, annotations):
    """Write twelve records of one second, and return the signals as saved."""
    values = simulate_series(np.random.default_rng(0), len(SCALP), 1, 12 * RATE).T
    signals = [edfio.EdfSignal(row, RATE, label=n) for n, row in zip(SCALP, values, strict=True)]
    edfio.Edf(
        signals, annotations=[edfio.EdfAnnotation(*annotation) for annotation in annotations]
    ).write(path)
    return mne.io.read_raw(path).get_data()


def test_edf_pause_adds_a_boundary_and_shifts_later_annotations(tmp_path):
    values = write_annotated_edf(tmp_path / "a.edf", [(11, 0.5, "BAD")])
    content = (tmp_path / "a.edf").read_bytes().replace(b"EDF+C", b"EDF+D")
    for original, shifted in [
        (b"+10\x14", b"+90\x14"),
        (b"+11\x14", b"+91\x14"),
        (b"+11\x15", b"+91\x15"),
    ]:
        assert content.count(original) == 1
        content = content.replace(original, shifted)
    (tmp_path / "a.edf").write_bytes(content)
    spans = [values[:, :1000], values[:, 1000:1100], values[:, 1150:]]
    signal = read_signal(tmp_path / "a.edf", UNFILTERED)
    np.testing.assert_allclose(
        signal.values, np.vstack([*map(centre_and_transpose, spans)]), atol=1e-12
    )


def test_an_annotation_in_latin_1_is_read(tmp_path):
    values = write_annotated_edf(tmp_path / "a.edf", [(0, 2, "bad: fermes")])
    content = (tmp_path / "a.edf").read_bytes().replace(b"fermes", "fermés".encode("latin1"))
    (tmp_path / "a.edf").write_bytes(content)
    signal = read_signal(tmp_path / "a.edf", UNFILTERED)
    np.testing.assert_allclose(signal.values, centre_and_transpose(values[:, 200:]), atol=1e-12)


def test_renamed_brainvision_files_are_read_unless_the_data_file_is_ambiguous(tmp_path):
    raw = create_raw().set_annotations(mne.Annotations([0], [2], ["BAD"]))
    raw.export(tmp_path / "old.vhdr")
    for file in list(tmp_path.glob("old.*")):
        file.rename(file.with_stem("new"))
    values = read_signal(tmp_path / "new.vhdr", UNFILTERED).values
    np.testing.assert_allclose(values, centre_and_transpose(raw.get_data(SCALP, 200)), atol=1e-8)
    with pytest.raises(UnreadableFileError, match=r"List new\.vhdr instead"):
        read_signal(tmp_path / "new.eeg", UNFILTERED)
    create_raw(seed=1).export(tmp_path / "old.vhdr")
    with pytest.raises(UnreadableFileError, match=r"new\.eeg beside it holds other data"):
        read_signal(tmp_path / "new.vhdr", UNFILTERED)


def test_persyst_data_file_is_read_and_invalidates_the_cache(tmp_path):
    """Persyst has a text layout file and a binary sample file."""
    channels = "".join(f"{name}-Ref={i}\n" for i, name in enumerate(SCALP, 1))
    (tmp_path / "a.lay").write_text(
        f"[FileInfo]\nFile=a.dat\nFileType=Interleaved\nSamplingRate={RATE}\nHeaderLength=0\n"
        f"Calibration=1\nWaveformCount=6\nDataType=0\n[ChannelMap]\n{channels}"
        "[Patient]\nSex=m\nHand=r\nBirthDate=-\nTestDate=01/01/2020\nTestTime=00:00:00\n"
    )
    for seed in (0, 1):
        values = (100 * simulate_series(np.random.default_rng(seed), 6, 1)).astype("<i2")
        values.tofile(tmp_path / "a.dat")
        graph = load_graph_or_error(tmp_path / "a.lay", band=[None, None])
        np.testing.assert_allclose(graph.pearson, np.corrcoef(values.T), atol=1e-6)


def test_egi_mff_directory_is_read(tmp_path):
    mffpy = pytest.importorskip("mffpy")
    values = simulate_series(np.random.default_rng(0), 33, 1, 500).T.astype("float32")
    samples = mffpy.bin_writer.BinWriter(sampling_rate=RATE)
    samples.add_block(values)
    writer = mffpy.Writer(str(tmp_path / "a.mff"))
    writer.addxml("fileInfo", recordTime=datetime(2020, 1, 1, 1, 1, 1, 1, tzinfo=UTC))
    writer.add_coordinates_and_sensor_layout("HydroCel GSN 32 1.0")
    writer.addbin(samples)
    writer.write()
    graph = load_graph_or_error(tmp_path / "a.mff", band=[None, None])
    np.testing.assert_allclose(graph.pearson, np.corrcoef(values[:32]), atol=1e-5)


def read_from_memory(directory, source, options):
    """Read an MNE object through the path that a data frame's cell takes."""
    (path,) = save_recordings(pd.DataFrame({"eeg": pd.Series({0: source})}), directory)["eeg"]
    return read_eeg(Path(path), options)


def test_spans_shorter_than_the_filter_are_excluded(tmp_path):
    raw = create_raw().set_annotations(mne.Annotations([1], [1], ["BAD"]))
    signal = save_and_read(raw, tmp_path, band=[4, 20])
    expected = mne.filter.filter_data(centre_and_transpose(raw.get_data(SCALP, 200)).T, RATE, 4, 20)
    np.testing.assert_allclose(signal.values, expected.T, atol=1e-12)
    assert signal.length == 10 and "1.0 s in spans shorter than the filter" in signal.notes[1]
    with pytest.raises(
        UnreadableFileError, match=r"about 2 s, are shorter than the filter of 3\.31 s"
    ):
        read_from_memory(
            tmp_path, mne.make_fixed_length_epochs(create_raw(), 2), Modality(band=[1, 20])
        )


def test_in_memory_raw_equals_its_file_and_is_not_mutated(tmp_path):
    raw, options = create_raw(SCALP), {"reference": "average", "crop": [1, 9], "band": [1, 30]}
    before = raw.get_data().copy()
    signal = read_from_memory(tmp_path, raw, Modality(**options))
    np.testing.assert_array_equal(raw.get_data(), before)
    np.testing.assert_allclose(signal.values, save_and_read(raw, tmp_path, **options).values)


def test_truncated_edf_is_rejected(tmp_path):
    create_raw().export(tmp_path / "a.edf")
    (tmp_path / "a.edf").write_bytes((tmp_path / "a.edf").read_bytes()[:-3000])
    with pytest.raises(UnreadableFileError, match="truncated"):
        read_signal(tmp_path / "a.edf", UNFILTERED)


def test_brainvision_data_file_changes_the_graph_id(tmp_path):
    ids = []
    for seed in (0, 1):
        create_raw(seed=seed).export(tmp_path / "a.vhdr", overwrite=True)
        ids.append(load_graph_or_error(tmp_path / "a.vhdr").id)
    assert ids[0] != ids[1]


def test_channels_are_aligned_across_recordings_and_two_bands_share_a_column(tmp_path):
    rows = []
    for number in range(16):
        names = ["EEG O1", "eeg t3", "CZ", "T6", "FP2"] if number == 3 else SCALP
        create_raw(names, seed=number).save(tmp_path / f"{number}_raw.fif")
        rows.append(
            {
                "participant": number // 2,
                "label": ["rest", "drug"][number % 2],
                "eeg": f"{number}_raw.fif",
            }
        )
    pd.DataFrame(rows).to_csv(tmp_path / "cohort.csv", index=False)
    unfiltered = {"modalities": {"eeg": {"band": [None, None]}}}
    partial = (
        build_design(create_study_content(tmp_path / "cohort.csv", data=unfiltered))
        .cohort.stack_graphs()["eeg"]
        .partial
    )
    np.testing.assert_allclose(
        partial[0], compute_correlations(create_raw(SCALP).get_data()[1:].T)[1], atol=1e-5
    )
    np.testing.assert_allclose(
        partial[3],
        compute_correlations(create_raw(SCALP[:5], seed=3).get_data()[[4, 1, 2, 3, 0]].T)[1],
        atol=1e-5,
    )
    bands = {
        "modalities": {
            "theta": {"column": "eeg", "band": [4, 8]},
            "beta": {"column": "eeg", "band": [13, 30]},
        }
    }
    assert "theta: 5 nodes, 12 s (Fp2, T7, Cz, P8, O1); channels dropped: Fp1" in str(
        brainmgf.check(create_study_content(tmp_path / "cohort.csv", data=bands))
    )
    assert "no channel Fp1" in get_input_error(
        create_study_content(
            tmp_path / "cohort.csv", data={"modalities": {"eeg": {"channels": SCALP}}}
        )
    )


SCALP_COUNTS = {
    "asalab_export_bv.vhdr": 30,
    "bv_dig_test.vhdr": 64,
    "bv_export_bv_txt_bin_multi.set": 30,
    "test_raw_2021.set": 3,
    "test_raw.set": 32,
    "test_raw_h5.set": 32,
    "raw_v7.mat": 122,
    "raw_v73.mat": 122,
    "multiple_annotation_chans.bdf": 10,
    "test.bdf": 64,
    "mgh70_raw.fif": 70,
    "bv_dig_raw.fif": 64,
}


def test_real_files_have_the_expected_channels_and_length():
    directory = require_real_data("eeg-formats")
    expected = pd.read_csv(directory / "expected.csv")
    graphs = dict(
        zip(
            expected["path"].str.split("/").str[1],
            [load_graph_or_error(directory / p) for p in expected["path"]],
            strict=True,
        )
    )
    assert {
        name: getattr(graph, "pearson", graph)[0].size for name, graph in graphs.items()
    } == SCALP_COUNTS
    assert [graph.length for graph in graphs.values()] == pytest.approx(
        list(expected["samples"] / expected["sampling_rate"]), rel=0.02
    )
    for a, b in [
        ("asalab_export_bv.vhdr", "bv_export_bv_txt_bin_multi.set"),
        ("test_raw.set", "test_raw_h5.set"),
        ("raw_v7.mat", "raw_v73.mat"),
        ("bv_dig_test.vhdr", "bv_dig_raw.fif"),
    ]:
        np.testing.assert_allclose(graphs[a].pearson, graphs[b].pearson, atol=3e-3)


def test_real_edf_padding_is_excluded():
    signal = read_signal(require_real_data("eeg-arithmetic") / "Subject00_2.edf", UNFILTERED)
    assert len(signal.names) == 19 and signal.length == pytest.approx(60, abs=0.1)
