"""The default filter, annotations, projectors, references and events, against MNE."""

import edfio
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph, pin_released_filter, read_signal
from brainmgf.data.readers.eeg_annotations import Annotation
from brainmgf.data.readers.signal import UnreadableFileError
from support.helpers import build_design, create_study_content, get_input_error, simulate_series

mne.set_log_level("error")
CHANNELS = ["Fp1", "Fp2", "T7", "Cz", "P8", "O1"]
RATE = 128


def create_raw(seed=0, rate=RATE, seconds=12, channels=CHANNELS):
    values = simulate_series(np.random.default_rng(seed), len(channels), 1, rate * seconds).T
    return mne.io.RawArray(1e-5 * values, mne.create_info(channels, rate, "eeg"))


def save_fif(source, directory, name="sub-01_task-rest_eeg"):
    source.save(directory / f"{name}.fif", fmt="double", overwrite=True)
    return directory / f"{name}.fif"


def read_unfiltered(path, **options):
    return read_signal(path, Modality(band=[None, None], **options)).values.T


def assert_segments(actual, *segments, atol=1e-12):
    expected = np.hstack([segment - segment.mean(1, keepdims=True) for segment in segments])
    np.testing.assert_allclose(actual, expected, atol=atol)


def write_table(path, **columns):
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False, na_rep="n/a")


def write_fif_cohort(directory, sources):
    paths = [save_fif(source, directory, f"p{i}") for i, source in enumerate(sources)]
    labels = ["rest", "drug"] * (len(paths) // 2)
    columns = {"participant": range(len(paths)), "label": labels, "eeg": paths}
    pd.DataFrame(columns).to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


@pytest.mark.parametrize(
    ("rate", "high", "transition"), [(256, 45, 5), (100, 45, "auto"), (64, None, "auto")]
)
def test_default_filter_equals_mne_within_the_nyquist_limit(tmp_path, rate, high, transition):
    raw = create_raw(rate=rate).apply_function(lambda x: x - x.mean())
    actual = read_signal(save_fif(raw, tmp_path), Modality()).values.T
    expected = raw.filter(1, high, h_trans_bandwidth=transition).get_data()
    np.testing.assert_allclose(actual, expected, atol=1e-14)


@pytest.mark.parametrize("epoch_seconds", [None, 2, 0.5])
@pytest.mark.parametrize("hertz", [0.05, 50, 49.95, 60])
def test_default_filter_removes_mains_and_drift(tmp_path, hertz, epoch_seconds):
    clean = create_raw(rate=256, seconds=60)
    noisy = clean.copy().apply_function(
        lambda x: x + 3e-5 * np.sin(2 * np.pi * hertz * clean.times)
    )
    matrices = []
    for raw in (clean, noisy):
        source = mne.make_fixed_length_epochs(raw, epoch_seconds) if epoch_seconds else raw
        graph = build_graph("", save_fif(source, tmp_path), Modality())
        assert graph.length == 60
        matrices.append(graph.pearson)
    assert np.corrcoef(noisy.get_data())[4, 5] > 0.75
    assert abs(matrices[1][4, 5] - matrices[0][4, 5]) < 0.03


def test_options_of_an_earlier_release_keep_its_filter(tmp_path):
    raw = create_raw(rate=256).apply_function(lambda x: x - x.mean())
    path = save_fif(raw, tmp_path)
    for options, expected in [({}, raw), ({"band": [1, 45]}, raw.copy().filter(1, 45))]:
        actual = read_signal(path, Modality(**pin_released_filter(options))).values.T
        np.testing.assert_allclose(actual, expected.get_data(), atol=1e-14)


@pytest.mark.parametrize(
    ("rate", "band", "expected"),
    [
        (128, [6, 20], [[6, 8], [8, 13], [13, 20]]),
        (256, [60, 90], [[60, 90]]),
        (50, None, [[1, 4], [4, 8], [8, 13], [13, None]]),
    ],
)
def test_filter_bank_stays_within_the_band(tmp_path, rate, band, expected):
    path = save_fif(create_raw(rate=rate), tmp_path)
    assert read_signal(path, Modality(band=band)).bands == expected


def test_mixed_sampling_rates_share_the_lower_bands(tmp_path):
    sources = [create_raw(seed, 64 if seed == 3 else RATE) for seed in range(12)]
    cohort = build_design(
        create_study_content(write_fif_cohort(tmp_path, sources), ["band_power"])
    ).cohort
    assert cohort.stack_graphs()["eeg"].band_covariances.shape == (12, 4, 6, 6)
    assert [row for row, graph in cohort.graphs["eeg"].items() if graph.notes] == [3]


def test_plv_equals_its_definition(tmp_path):
    raw = create_raw()
    actual = read_signal(save_fif(raw, tmp_path), Modality(measure="plv", band=[8, 13])).values
    windows = np.stack(np.split(raw.get_data(), 6, 1))
    windows -= windows.mean(2, keepdims=True)
    phases = np.exp(1j * np.angle(np.fft.rfft(windows * np.hanning(2 * RATE))[..., 16:27]))
    expected = np.abs((phases[:, :, None] * phases[:, None].conj()).mean(0)).mean(-1)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("description", "is_boundary", "is_bad"),
    [
        *((text, True, False) for text in ["boundary", "EDGE boundary", "-99", "-99.0", "-88"]),
        *(
            (text, True, False)
            for text in ["Comment/boundary", "Stimulus/Boundary", "New Segment/"]
        ),
        *((text, True, False) for text in ["Comment/New Segment/", "Stimulus/S-99"]),
        ("Comment/BAD boundary", True, True),
        *((text, False, True) for text in ["BAD_", "Bad Interval/Userdefined", "Stimulus/bad_eye"]),
        *(
            (text, False, False)
            for text in ["99", "-990", "feedback/bad", "edges", "Stimulus/S 99"]
        ),
    ],
)
def test_annotation_descriptions_are_classified(description, is_boundary, is_bad):
    annotation = Annotation(0, 0, description)
    assert (annotation.is_boundary, annotation.is_bad) == (is_boundary, is_bad)


@pytest.mark.parametrize("file_format", ["EDF", "BrainVision"])
def test_bad_segments_in_events_tsv_equal_mne_bids(tmp_path, file_format):
    mne_bids = pytest.importorskip("mne_bids")
    raw = create_raw().set_annotations(mne.Annotations([4, 8], [2, 1], ["BAD_move", "stimulus"]))
    path = mne_bids.BIDSPath("01", task="rest", datatype="eeg", root=tmp_path)
    path = mne_bids.write_raw_bids(raw, path, format=file_format, allow_preload=True)
    expected = mne_bids.read_raw_bids(path).get_data(reject_by_annotation="omit")
    assert expected.shape[1] == 10 * RATE
    assert_segments(read_unfiltered(path.fpath), *np.split(expected, [4 * RATE], 1))


def test_events_tsv_gives_boundaries_and_errors(tmp_path):
    raw, events_path = create_raw(), tmp_path / "sub-01_task-rest_events.tsv"
    path, values = save_fif(raw, tmp_path), raw.get_data()
    columns = {"onset": [-1, 385.5 / RATE, None], "duration": [2, None, None]}
    write_table(events_path, **columns, value=["BAD", "boundary", "response"])
    assert_segments(read_unfiltered(path), values[:, RATE:386], values[:, 386:])
    write_table(events_path, **columns, value=["BAD", "boundary", "BAD"])
    with pytest.raises(
        UnreadableFileError, match=r"line 4 of sub-01_task-rest_events\.tsv has BAD without"
    ):
        read_unfiltered(path)


def test_erplab_boundary_code_splits_an_eeglab_file(tmp_path):
    values = 1e6 * create_raw().get_data().astype(np.float32)
    events = np.array([(-99, 385.5, 40.0)], [("type", "O"), ("latency", "O"), ("duration", "O")])
    struct = {"data": values, "nbchan": 6.0, "pnts": 12.0 * RATE, "trials": 1.0, "event": events}
    struct |= {"srate": float(RATE), "xmin": 0.0, "xmax": 12.0}
    struct["chanlocs"] = np.array([(name,) for name in CHANNELS], [("labels", "O")])
    scipy.io.savemat(tmp_path / "a.set", {"EEG": struct}, appendmat=False)
    assert_segments(
        read_unfiltered(tmp_path / "a.set"), *np.split(1e-6 * values, [385], 1), atol=1e-10
    )


def test_biosemi_pause_splits_a_bdf_file_and_its_fif_copy(tmp_path):
    status = np.full(12 * RATE, 1 << 20)
    status[[*range(4), *range(700, 704)]] |= 1 << 16
    status[300:310] |= 7  # a trigger
    rows = [*(1e6 * create_raw().get_data()).round(), status.astype(float)]
    signals = [
        edfio.BdfSignal(row, RATE, label=name, physical_range=(-(2**23), 2**23 - 1))
        for name, row in zip([*CHANNELS, "Status"], rows, strict=True)
    ]
    edfio.Bdf(signals).write(tmp_path / "a.bdf")
    raw = mne.io.read_raw(tmp_path / "a.bdf")
    for path in (tmp_path / "a.bdf", save_fif(raw, tmp_path)):
        assert_segments(
            read_unfiltered(path), *np.split(raw.get_data(CHANNELS), [700], 1), atol=1e-9
        )


@pytest.mark.parametrize("as_epochs", [False, True])
def test_projectors_are_applied_without_the_bad_channels(tmp_path, as_epochs):
    raw = create_raw()
    raw.add_proj(mne.compute_proj_raw(raw, n_eeg=1)).set_eeg_reference(projection=True)
    source = mne.make_fixed_length_epochs(raw, 12, proj=False) if as_epochs else raw
    statuses = ["good"] * 5 + ["bad"]
    write_table(tmp_path / "sub-01_task-rest_channels.tsv", name=CHANNELS, status=statuses)
    actual = read_unfiltered(save_fif(source, tmp_path))
    raw.info["bads"] = ["O1"]
    assert_segments(actual[:5], raw.apply_proj().get_data(CHANNELS[:5]), atol=1e-10)


def test_an_average_projector_in_some_files_is_a_mixed_reference(tmp_path):
    sources = [create_raw(seed) for seed in range(12)]
    sources[2].set_eeg_reference(projection=True)
    table = write_fif_cohort(tmp_path, sources)
    assert "p2.fif: its reference is the average" in get_input_error(create_study_content(table))
    build_design(
        create_study_content(table, data={"modalities": {"eeg": {"reference": "average"}}})
    )


@pytest.mark.parametrize("reference", ["average", ["M1", "M2"]])
@pytest.mark.parametrize("extension", ["fif", "edf"])
def test_rereferencing_restores_the_online_reference(tmp_path, reference, extension):
    raw = create_raw(channels=CHANNELS + ([] if reference == "average" else reference))
    raw.set_eeg_reference(["Cz"])
    path = save_fif(raw, tmp_path) if extension == "fif" else tmp_path / "a.edf"
    if extension == "edf":
        raw.export(path)
    expected = raw.set_eeg_reference(reference).get_data(CHANNELS)
    assert_segments(read_unfiltered(path, reference=reference), expected, atol=1e-8)


@pytest.mark.parametrize("constant", [0, 3e-3])
def test_a_disconnected_channel_is_not_the_online_reference(tmp_path, constant):
    raw = create_raw().set_eeg_reference(["Cz"]).apply_function(lambda x: 0 * x + constant, "O1")
    actual = read_unfiltered(save_fif(raw, tmp_path), reference="average")
    assert not actual[5].any()
    assert_segments(actual[:5], raw.pick(CHANNELS[:5]).set_eeg_reference().get_data())


def test_bad_reference_channel_is_rejected(tmp_path):
    raw = create_raw(channels=[*CHANNELS, "M1", "M2"])
    raw.info["bads"] = ["M2"]
    with pytest.raises(UnreadableFileError, match="reference channel M2 is marked bad"):
        read_unfiltered(save_fif(raw, tmp_path), reference=["M1", "M2"])


def test_event_selects_annotations_before_the_crop(tmp_path):
    descriptions = ["eyes/closed", "open", "BAD", "Eyes/Closed", "marker"]
    raw = create_raw().set_annotations(
        mne.Annotations([1, 3, 7, 6, 11], [2, 3, 1, 4, 0], descriptions)
    )
    path, seconds = save_fif(raw, tmp_path), np.split(raw.get_data(), 12, 1)
    segments = np.hstack(seconds[1:3]), seconds[6], np.hstack(seconds[8:10])
    assert_segments(read_unfiltered(path, event="closed"), *segments)
    assert_segments(read_unfiltered(path, event="closed", crop=[1, 3]), seconds[2], seconds[6])
    with pytest.raises(UnreadableFileError, match=r"no annotation or epoch is named shut.*open"):
        read_unfiltered(path, event="shut")
    with pytest.raises(UnreadableFileError, match="have no duration"):
        read_unfiltered(path, event="marker")


@pytest.mark.parametrize("file_format", ["fif", "set", "fieldtrip"])
def test_event_selects_epochs(tmp_path, file_format):
    raw, codes = create_raw(), [1, 2, 2, 1, 2, 1]
    trials = np.stack(np.split(raw.get_data(), 6, 1))
    events = np.c_[np.arange(6) * 2 * RATE, np.zeros(6, int), codes]
    epochs, event = mne.EpochsArray(trials, raw.info, events, 0, {"closed": 1, "open": 2}), "open"
    if file_format == "fif":
        path = save_fif(epochs, tmp_path)
    elif file_format == "set":
        epochs.export(path := tmp_path / "a.set")
    else:
        cell, path, event = np.empty((1, 6), object), tmp_path / "a.mat", "2"
        cell[0, :] = list(trials)
        struct = {"trial": cell, "label": np.array(CHANNELS, object), "fsample": RATE}
        scipy.io.savemat(path, {"data": struct | {"trialinfo": np.c_[codes, range(6)]}})
    assert_segments(read_unfiltered(path, event=event), *epochs["open"].get_data(), atol=1e-10)
