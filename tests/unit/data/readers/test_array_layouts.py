"""Arrays as mne-connectivity, micapipe, CONN and SciPy save them, alone or stacked."""

import tracemalloc
from unittest.mock import Mock

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from mne_connectivity import spectral_connectivity_epochs

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph
from brainmgf.data.readers import arrays
from brainmgf.data.readers.signal import Slice, UnreadableFileError
from support.helpers import build_design, create_study_content, get_input_error, simulate_series

SERIES = simulate_series(np.random.default_rng(0), 10, 1, 60)
PEARSON = np.corrcoef(SERIES.T)
REGIONS = [f"atlas.Region {letter}" for letter in "ABCDEFGHIJ"]


def read_graph(path, **options):
    return build_graph("id", path, Modality(**options))


def save_npy(directory, values):
    np.save(directory / "a.npy", values)
    return directory / "a.npy"


def create_cell_array(items):
    cells = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        cells[0, index] = item
    return cells


@pytest.fixture(scope="module")
def coherence():
    epochs = (
        simulate_series(np.random.default_rng(1), 9, 1, 768).T.reshape(9, 6, -1).transpose(1, 0, 2)
    )
    bands = {"fmin": (4, 8, 13, 20), "fmax": (8, 13, 20, 30), "faverage": True}
    return spectral_connectivity_epochs(epochs, method="coh", sfreq=64, verbose="error", **bands)


@pytest.mark.parametrize("options", [{}, {"nodes": 9}])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("form", ["raveled", "symmetric", "triangle", "signed", "fisher"])
def test_edges_by_bands_is_rejected(tmp_path, coherence, form, transpose, options):
    dense = coherence.get_data("dense")
    symmetric, triangle = dense + dense.transpose(1, 0, 2), dense[np.tril_indices(9, -1)]
    values = {
        "raveled": coherence.get_data(),
        "symmetric": symmetric.reshape(81, 4),
        "triangle": triangle,
        "signed": triangle - 0.25,
        "fisher": 3 * np.arctanh(symmetric).reshape(81, 4),
    }[form]
    with pytest.raises(UnreadableFileError, match="edges x bands"):
        read_graph(save_npy(tmp_path, values.T if transpose else values), **options)


def test_columns_named_after_bands_are_rejected_at_any_length(tmp_path):
    table = pd.DataFrame(SERIES[:, :3], columns=["theta", "alpha", "beta"])
    table.to_csv(tmp_path / "a.csv")
    with pytest.raises(UnreadableFileError, match="edges x bands"):
        read_graph(tmp_path / "a.csv")
    graph = read_graph(tmp_path / "a.csv", layout="time_by_node")
    np.testing.assert_allclose(graph.pearson, PEARSON[:3, :3], atol=1e-6)


@pytest.mark.parametrize("sample_count", [100, 120])  # a square, and a triangular number
@pytest.mark.parametrize("scaling", ["raw", "volts", "min_max", "centred"])
def test_a_series_as_long_as_an_edge_vector_is_still_a_series(tmp_path, sample_count, scaling):
    raw = simulate_series(np.random.default_rng(2), 4, 1, sample_count)
    values = {
        "raw": raw,
        "volts": 2e-5 * raw,
        "min_max": (raw - raw.min(0)) / np.ptp(raw, axis=0),
        "centred": 0.1 * (raw - raw.mean(0)),
    }[scaling]
    graph = read_graph(save_npy(tmp_path, values))
    np.testing.assert_allclose(graph.pearson, np.corrcoef(raw.T), atol=1e-6)


def test_one_raveled_band_is_mirrored(tmp_path, coherence):
    lower = coherence.get_data("dense")[..., 0]
    for values in (coherence.get_data()[:, :1], lower.T.ravel()):
        graph = read_graph(save_npy(tmp_path, values))
        np.testing.assert_allclose(graph.pearson, lower + lower.T + np.eye(9), atol=1e-6)


def test_a_raveled_directed_matrix_needs_its_layout(tmp_path):
    directed = np.random.default_rng(0).random((10, 10)) * (1 - np.eye(10))
    path = save_npy(tmp_path, directed.ravel())
    with pytest.raises(UnreadableFileError, match="not symmetric"):
        read_graph(path)
    expected = (directed + directed.T) / 2 + np.eye(10)
    np.testing.assert_allclose(read_graph(path, layout="matrix").pearson, expected, atol=1e-6)


def save_gifti(path, arrays, intent="none"):
    darrays = [nibabel.gifti.GiftiDataArray(np.float32(a), intent) for a in arrays]
    nibabel.GiftiImage(darrays=darrays).to_filename(path)
    return path


@pytest.mark.parametrize("arrays", [[np.triu(PEARSON)], [SERIES], SERIES], ids=range(3))
def test_gifti_holds_a_matrix_or_a_series(tmp_path, arrays):
    graph = read_graph(save_gifti(tmp_path / "a.shape.gii", arrays))
    np.testing.assert_allclose(graph.pearson, PEARSON, atol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "intent", "message"),
    [
        (np.ones((3, 10242)), "time series", "GIFTI .* each vertex"),
        ([np.ones((10242, 30))], "none", "GIFTI .* each vertex"),
        ([np.ones((50, 3))], "pointset", "GIFTI with a surface mesh"),
        ([PEARSON, PEARSON], "none", "GIFTI with 2 data arrays"),
    ],
)
def test_unsupported_gifti_content_is_named_in_the_error(tmp_path, arrays, intent, message):
    with pytest.raises(UnreadableFileError, match=message):
        read_graph(save_gifti(tmp_path / "a.func.gii", arrays, intent))


@pytest.mark.parametrize("variable", [None, "data"])
@pytest.mark.parametrize("first_volume", [0, 20])
def test_conn_series_have_only_the_regions_and_the_volumes_of_the_condition(
    tmp_path, variable, first_volume
):
    noise = np.random.default_rng(3).normal(size=(60, 16))
    names = ["Grey Matter", "White Matter", "CSF", *REGIONS, "Effect of rest"]
    data = [noise[:, :1], noise, noise, *np.hsplit(SERIES, 10), np.ones((60, 1))]
    weights = 1.0 * (np.arange(60)[:, None] >= first_volume)
    variables = {
        "data": data,
        "d1data": data,
        "names": names,
        "xyz": [np.ones((1, 3))] * 14,
        "conditionweights": [weights, weights],
    }
    scipy.io.savemat(tmp_path / "a.mat", {k: create_cell_array(v) for k, v in variables.items()})
    graph = read_graph(tmp_path / "a.mat", variable=variable)
    np.testing.assert_allclose(graph.pearson, np.corrcoef(SERIES[first_volume:].T), atol=1e-6)
    assert graph.names == REGIONS and graph.dropped == [*names[:3], names[-1]]


def test_a_cell_array_has_one_series_per_node(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"roi": create_cell_array(np.hsplit(SERIES, 10))})
    np.testing.assert_allclose(read_graph(tmp_path / "a.mat").pearson, PEARSON, atol=1e-6)
    scipy.io.savemat(tmp_path / "a.mat", {"roi": create_cell_array([SERIES[:, 0], SERIES[1:, 1]])})
    with pytest.raises(UnreadableFileError, match="cell array of 2"):
        read_graph(tmp_path / "a.mat")


@pytest.mark.parametrize("extension", [".npz", ".mat"])
@pytest.mark.parametrize("shape", [(20_000, 20_000), (1000, 200_000)])
def test_oversized_sparse_matrix_is_rejected_before_allocation(tmp_path, extension, shape):
    matrix, path = scipy.sparse.eye_array(*shape, format="csc"), tmp_path / f"a{extension}"
    if extension == ".npz":
        scipy.sparse.save_npz(path, matrix)
    else:
        scipy.io.savemat(path, {"w": matrix})
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableFileError, match=f"sparse matrix of {shape[0]} x {shape[1]}"):
            read_graph(path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


MATRICES = np.array(
    [np.corrcoef(simulate_series(np.random.default_rng(i), 5).T) for i in range(12)]
)
IDS = np.arange(101, 113)
ORDER = np.random.default_rng(0).permutation(12)


def read_stack(path, variables, table_ids=IDS):
    if path.suffix == ".mat":
        scipy.io.savemat(path, variables)
    else:
        np.savez(path, **variables)
    ids = tuple(map(str, table_ids))
    graphs = [build_graph("id", path, Slice.create(Modality(), i, ids)) for i in range(12)]
    return np.array([graph.pearson for graph in graphs]), graphs[0].notes


@pytest.mark.parametrize(
    ("filename", "name", "ids"),
    [
        ("a.mat", "ids", IDS[ORDER]),
        ("a.mat", "subject", IDS[ORDER, None].astype(float)),
        ("a.mat", "anything", IDS[ORDER].astype("uint8")),
        ("a.mat", "cells", create_cell_array(IDS[ORDER].tolist())),
        ("a.mat", "cells", create_cell_array([f"sub-{i:04}" for i in IDS[ORDER]])),
        ("a.mat", "characters", IDS[ORDER].astype(str)),
        ("a.npz", "eid", IDS[ORDER]),
        ("a.npz", "text", IDS[ORDER].astype("S")),
    ],
)
def test_stacked_ids_of_any_type_give_the_order(tmp_path, filename, name, ids):
    variables = {"fc": MATRICES[ORDER], name: ids, "age": np.arange(20, 32)}
    matrices, notes = read_stack(tmp_path / filename, variables)
    np.testing.assert_allclose(matrices, MATRICES, atol=1e-6)
    assert not notes


def test_a_participant_may_have_two_slices(tmp_path):
    by_session = np.r_[0:12:2, 1:12:2]
    table_ids = IDS[:6].repeat(2)
    variables = {"fc": MATRICES[by_session], "ids": table_ids[by_session]}
    matrices, notes = read_stack(tmp_path / "a.mat", variables, table_ids)
    np.testing.assert_allclose(matrices, MATRICES, atol=1e-6)
    assert "table's order" in notes[0]


@pytest.mark.parametrize(
    ("filename", "name", "ids"),
    [
        ("a.mat", "ids", IDS + 100),
        ("a.mat", "ids", IDS + 1),
        ("a.mat", "ids", IDS + 0.5),
        ("a.mat", "codes", IDS + 100),
        ("a.mat", "anything", create_cell_array([f"x{i}" for i in IDS])),
        ("a.npz", "subjects", IDS.astype(object)),
    ],
)
def test_unmatched_ids_never_give_the_table_order(tmp_path, filename, name, ids):
    with pytest.raises(UnreadableFileError, match=f"variable {name} .*participant ids"):
        read_stack(tmp_path / filename, {"fc": MATRICES, name: ids})


def test_measures_and_labels_are_not_ids(tmp_path):
    variables = {
        "fc": MATRICES,
        "age": np.arange(20, 32),
        "group": np.arange(12) % 2,
        "subjects": 12,
    }
    matrices, notes = read_stack(tmp_path / "a.mat", variables)
    np.testing.assert_allclose(matrices, MATRICES, atol=1e-6)
    assert "table's order" in notes[0]


def test_stacked_integer_ids_are_matched_to_the_cohort_table(tmp_path):
    scipy.io.savemat(tmp_path / "all.mat", {"fc": MATRICES[ORDER], "ids": IDS[ORDER]})
    table = pd.DataFrame({"participant": IDS, "label": ["rest", "drug"] * 6, "fmri": "all.mat"})
    table.to_csv(tmp_path / "cohort.csv", index=False)
    content = create_study_content(tmp_path / "cohort.csv", ["linear"], validation={"folds": 2})
    np.testing.assert_allclose(
        build_design(content).cohort.stack_graphs()["fmri"].pearson, MATRICES, atol=1e-6
    )
    table.assign(participant=IDS + 1).to_csv(tmp_path / "cohort.csv", index=False)
    assert "has no id for the table's 113" in get_input_error(content)


def test_the_ids_of_a_stacked_file_are_matched_once(tmp_path, monkeypatch):
    resolve = Mock(wraps=arrays.resolve_stack_order)
    monkeypatch.setattr(arrays, "resolve_stack_order", resolve)
    path, ids = save_npy(tmp_path, MATRICES), tuple(map(str, IDS))
    for index, expected in enumerate(MATRICES):
        graph = build_graph("id", path, Slice.create(Modality(), index, ids))
        np.testing.assert_allclose(graph.pearson, expected, atol=1e-6)
    assert resolve.call_count == 1
