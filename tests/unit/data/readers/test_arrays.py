"""Layout detection for arrays. Expected values come from NumPy, SciPy and nilearn."""

import gzip

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.signal
import scipy.sparse
from nibabel.cifti2 import cifti2_axes
from scipy.spatial.distance import squareform

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph
from brainmgf.data.readers.signal import UnreadableFileError
from support.helpers import build_design, create_study_content, get_input_error, require_real_data

NAMES = [
    "Amygdala",
    "Caudate",
    "Cuneus",
    "Fusiform",
    "Insula",
    "Lingual",
    "Pallidum",
    "Precuneus",
    "Putamen",
    "Thalamus",
]
ATLAS = [2001, 2002, 2101, 2102, 2111, 2112, 2201, 2202, 4001, 4002]
I, J = np.triu_indices(10, 1)  # noqa: E741


def simulate_mixed_series(seed, samples=60, nodes=10, ar_coefficient=0.0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(samples, 3)) @ rng.normal(size=(3, nodes))
    return scipy.signal.lfilter(
        [1], [1, -ar_coefficient], values + rng.normal(size=values.shape), 0
    )


SERIES = simulate_mixed_series(0)
PEARSON = np.corrcoef(SERIES.T)
COUNTS = squareform(np.random.default_rng(0).lognormal(6, 2, 45).round() + 1)
FRAME, LABELLED = pd.DataFrame(SERIES, columns=NAMES), pd.DataFrame(PEARSON, NAMES, NAMES)
EDGES = pd.DataFrame({"source": I + 1, "target": J + 1, "weight": PEARSON[I, J]})
LONG_TABLE = FRAME.rename_axis("time").reset_index().melt("time", var_name="region")


def save_and_read(directory, name, content, **options):
    path = directory / name
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif isinstance(content, dict):
        scipy.io.savemat(path, content) if name.endswith(".mat") else np.savez(path, **content)
    elif callable(content):
        content(path)
    else:
        np.save(path, content)
    return build_graph("id", path, Modality(**options))


def format_headerless_csv(values, **csv_options):
    return pd.DataFrame(values).to_csv(header=False, index=False, **csv_options)


def create_cell_array(strings):
    return np.array(strings, object)


def create_cifti_writer(values, *axis_codes):
    vertices = [cifti2_axes.BrainModelAxis.from_surface([i], 10, "CortexLeft") for i in range(10)]
    axes = {
        "p": cifti2_axes.ParcelsAxis.from_brain_models(list(zip(NAMES, vertices, strict=True))),
        "t": cifti2_axes.SeriesAxis(0, 2, 60),
        "d": sum(vertices[1:], vertices[0]),
    }
    return nibabel.Cifti2Image(values, [axes[code] for code in axis_codes]).to_filename


def create_lower_mask(k):
    return np.tri(10, k=k, dtype=bool)


EQUIVALENT_FILES = {
    "lower.npy": np.tril(PEARSON, -1),
    "upper.npy": np.triu(PEARSON),
    "nan.npy": np.where(create_lower_mask(-1), PEARSON, np.nan),
    "blank.csv": format_headerless_csv(np.where(create_lower_mask(0), PEARSON, np.nan)),
    "ragged.txt": "\n".join(" ".join(map(str, row[: i + 1])) for i, row in enumerate(PEARSON)),
    "named-lower.csv": LABELLED.where(create_lower_mask(-1)).to_csv(),
    "named-upper.csv": LABELLED.where(~create_lower_mask(0)).to_csv(),
    "named-rows-reordered.csv": LABELLED[::-1].to_csv(),
    "named.xlsx": LABELLED.to_excel,
    "sparse.mat": {"w": scipy.sparse.csc_matrix(np.triu(PEARSON, 1))},
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(PEARSON)),
    "named.npz": {"r": PEARSON, "labels": NAMES, "tr": 2.0},
    "named-conn.mat": {
        "Z": np.column_stack([PEARSON + np.diag([np.nan] * 10), PEARSON[0] / 2]),
        "names": create_cell_array(NAMES),
        "names2": create_cell_array([*NAMES, "Grey Matter"]),
    },
    "named.pconn.nii": create_cifti_writer(PEARSON, "p", "p"),
    "named.ptseries.nii": create_cifti_writer(SERIES, "t", "p"),
    "vector.npy": PEARSON[I, J],
    "vector.txt": format_headerless_csv(PEARSON[np.tril_indices(10, -1)]),
    "vector-in-a-row.csv": format_headerless_csv(PEARSON[I, J][None]),
    "vector.mat": {"edges": PEARSON[I, J], "age": 40},
    "vector-with-diagonal.npy": PEARSON[np.tril_indices(10)],
    "vector-by-pandas.csv": pd.Series(PEARSON[I, J]).to_csv(),
    "flat.npy": PEARSON.ravel(),
    "edges.csv": EDGES.to_csv(),
    "edges.npy": EDGES.to_numpy(),
    "edges-shuffled.txt": format_headerless_csv(EDGES.sample(frac=1, random_state=0), sep=" "),
    "named-edges.csv": LABELLED.stack().to_csv(),
    "named-rows.csv": FRAME.T.to_csv(),
    "named-rows-under-r.csv": FRAME.T.add_prefix("V").to_csv(),
    "named-rows-under-seconds.csv": FRAME.set_index(np.arange(60) * 0.72).T.to_csv(),
    "numbered-rows.csv": pd.DataFrame(SERIES).add_prefix("ROI_").T.to_csv(),
    "under-volumes.csv": pd.DataFrame(SERIES.T).add_prefix("vol").to_csv(index=False),
    "named-two-indices.csv": FRAME.set_index(FRAME.index * 0.72).reset_index(names="s").to_csv(),
    "named-after-words.1D": FRAME.set_index(
        [["a.nii"] * 60, FRAME.index.map("{}[?]".format)]
    ).to_csv(sep="\t", index_label=["File", "Sub-brick"]),
    "clock.npy": np.column_stack([np.arange(60) * 2.0, SERIES]),
    "any.ending": format_headerless_csv(SERIES, sep=" "),
    "named.tsv.gz": gzip.compress(FRAME.to_csv(sep="\t", index=False).encode()),
    "named-utf-16.txt": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_graph(tmp_path, name):
    graph = save_and_read(tmp_path, name, EQUIVALENT_FILES[name])
    np.testing.assert_allclose(graph.pearson, PEARSON, atol=1e-6)
    assert (graph.names == NAMES) == name.startswith("named")


@pytest.mark.parametrize("name", ["a.npy", "a.1D"])
@pytest.mark.parametrize("numbers", [ATLAS, ATLAS[::-1], range(10)])
def test_leading_column_of_atlas_labels_is_dropped(tmp_path, name, numbers):
    values = np.column_stack([numbers, SERIES.T])
    graph = save_and_read(
        tmp_path, name, values if name == "a.npy" else format_headerless_csv(values), nodes=10
    )
    np.testing.assert_allclose(graph.pearson, PEARSON, atol=1e-6)


DIRECTED = np.random.default_rng(0).random((10, 10)) * (1 - np.eye(10))
INVALID_FILES = {
    "tidy.csv": (LONG_TABLE.to_csv(index=False), "long table"),
    "tidy.npy": (LONG_TABLE.assign(region=LONG_TABLE.index // 60).to_numpy(), "long table"),
    "stacked.csv": (LONG_TABLE.iloc[:, 1:].to_csv(index=False), "long table"),
    "two-weights.csv": (EDGES.assign(p=PEARSON[I, J] ** 2).to_csv(index=False), "long table"),
    "directed.npy": (DIRECTED, "`layout: matrix`"),
    "directed.csv": (pd.DataFrame(DIRECTED).stack().to_csv(), "two directions differ"),
    "counts.npy": (COUNTS[I, J], "`layout: upper_triangle`"),
    "one-node.npy": (SERIES[:, 0], "one line of 60 numbers"),
    "no-diagonal.csv": (
        format_headerless_csv(np.where(create_lower_mask(-1), PEARSON, np.nan)),
        "one triangle",
    ),
    "two-matrices.npy": (np.vstack([PEARSON, PEARSON]), "2 matrices"),
    "epochs.npy": (SERIES.reshape(3, 20, 10), r"shape \[3, 20, 10\]"),
    "beside.mat": ({"data": SERIES.reshape(3, 20, 10), "events": SERIES[:9, :3]}, "`variable:`"),
    "a.dtseries.nii": (create_cifti_writer(SERIES, "t", "d"), "cifti-parcellate"),
    "binary.dat": (SERIES.tobytes() + bytes(8), "not text"),
    "one-nan.npy": (np.where(PEARSON[2, 3].round(9) == PEARSON.round(9), np.nan, PEARSON), "NaN"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_layout_is_named_in_the_error(tmp_path, name):
    with pytest.raises(UnreadableFileError, match=INVALID_FILES[name][1]):
        save_and_read(tmp_path, name, INVALID_FILES[name][0])


def test_layout_option_resolves_ambiguous_arrays(tmp_path):
    from nilearn.connectome import sym_matrix_to_vec

    symmetric = (DIRECTED + DIRECTED.T) / 2
    for content, layout in [
        (DIRECTED, "matrix"),
        (squareform(symmetric), "upper_triangle"),
        (sym_matrix_to_vec(symmetric, discard_diagonal=True), "lower_triangle"),
    ]:
        graph = save_and_read(tmp_path, "a.npy", content, layout=layout)
        np.testing.assert_allclose(graph.pearson, symmetric + np.eye(10), atol=1e-6)


def test_temporal_electrode_and_block_labels_do_not_transpose_the_table(tmp_path):
    temporal = pd.DataFrame(SERIES[:, :4], columns=["T7", "T8", "T9", "T10"])
    blocks = [f"{block}_{i}" for block in ("rest", "task") for i in range(30)]
    by_block = pd.DataFrame(SERIES[:, :4], blocks).add_prefix("r")
    for table in (temporal, by_block):
        np.testing.assert_allclose(
            save_and_read(tmp_path, "a.csv", table.to_csv()).pearson, PEARSON[:4, :4], atol=1e-6
        )


def test_narrow_integer_series_is_not_a_long_table(tmp_path):
    for seed in range(40):
        values = (
            simulate_mixed_series(seed, 12 + 5 * seed, 3 + seed % 3, 0.5) * (1 + seed % 7)
        ).round()
        graph = save_and_read(tmp_path, "a.npy", values)
        np.testing.assert_allclose(graph.pearson, np.corrcoef(values.T), atol=1e-6)


@pytest.mark.parametrize("parcel", [0, 4, 9])
@pytest.mark.parametrize("missing_marker", ["n/a", ""])
def test_missing_parcel_is_an_isolated_node(tmp_path, parcel, missing_marker):
    matrix, series, expected = LABELLED.copy(), FRAME.copy(), PEARSON.copy()
    matrix.iloc[parcel] = matrix.iloc[:, parcel] = series.iloc[:, parcel] = np.nan
    expected[parcel] = expected[:, parcel] = np.arange(10) == parcel
    for table in (matrix, series, series.T):
        graph = save_and_read(tmp_path, "a.tsv", table.to_csv(sep="\t", na_rep=missing_marker))
        np.testing.assert_allclose(graph.pearson, expected, atol=1e-6)
        assert graph.notes == [f"constant nodes, left isolated: {NAMES[parcel]}"]


def test_variable_option_selects_the_afni_block(tmp_path):
    text = "# 10  # Number of network ROIs\n# 2  # Number of netcc matrices\n# WITH_ROI_LABELS\n"
    text += f"{' '.join(NAMES)}\n{format_headerless_csv([ATLAS], sep=' ')}"
    text += f"# CC\n{format_headerless_csv(PEARSON, sep=' ')}# PC\n{format_headerless_csv(PEARSON**3, sep=' ')}"
    np.testing.assert_allclose(save_and_read(tmp_path, "a.netcc", text).pearson, PEARSON, atol=1e-6)
    np.testing.assert_allclose(
        save_and_read(tmp_path, "a.netcc", text, variable="PC").pearson, PEARSON**3, atol=1e-6
    )


@pytest.mark.parametrize("unit", [1e-6, 0.3, 1, 50])
def test_covariances_become_correlations(tmp_path, unit):
    graph = save_and_read(tmp_path, "a.npy", np.cov(unit * SERIES.T))
    np.testing.assert_allclose(graph.pearson, PEARSON, atol=1e-6)
    assert graph.steps == ["scaled from covariances to correlations"]


def test_counts_are_rescaled_and_correlations_are_unchanged(tmp_path):
    graph = save_and_read(tmp_path, "a.npy", COUNTS + np.diag(COUNTS.sum(0) + 1))
    expected = np.log(1 + COUNTS) / np.log(1 + COUNTS.max())
    np.testing.assert_allclose(graph.pearson[I, J], expected[I, J], atol=1e-6)
    assert "log(1 + x)" in graph.steps[0]
    for diagonal in (0, np.inf, 3.8, np.linspace(17.6, 18.7, 10)):
        z = squareform(np.arctanh(PEARSON[I, J]))
        np.fill_diagonal(z, diagonal)
        graph = save_and_read(tmp_path, "a.npy", z)
        np.testing.assert_allclose(graph.pearson[I, J], z[I, J], atol=1e-6)
    assert (
        save_and_read(tmp_path, "a.npy", COUNTS, scale="none").pearson[I, J] == COUNTS[I, J]
    ).all()


def test_nearly_symmetric_tractography_is_symmetrised(tmp_path):
    counts = (COUNTS * np.random.default_rng(1).uniform(0.9, 1.1, (10, 10))).round()
    graph = save_and_read(tmp_path, "a.npy", counts, nodes=10, scale="none")
    np.testing.assert_allclose(graph.pearson[I, J], (counts[I, J] + counts[J, I]) / 2)


def create_array_study(directory, arrays, data=None, **options):
    """Return a study of twelve participants, with a file each or, for a dict, one .mat file."""
    files = ["all.mat"] * 12 if isinstance(arrays, dict) else [f"{i}.npy" for i in range(12)]
    if isinstance(arrays, dict):
        scipy.io.savemat(directory / "all.mat", arrays)
    else:
        for file, array in zip(files, arrays, strict=True):
            np.save(directory / file, array)
    table = {"participant": list("abcdefghijkl"), "label": ["rest", "drug"] * 6, "fmri": files}
    pd.DataFrame(table).to_csv(directory / "cohort.csv", index=False)
    data = {"modalities": {"fmri": options}} | (data or {})
    return create_study_content(directory / "cohort.csv", ["linear"], data) | {
        "validation": {"folds": 2}
    }


def load_pearson(source):
    return build_design(source).cohort.stack_graphs()["fmri"].pearson


@pytest.mark.parametrize(("samples", "nodes"), [(30, 50), (50, 30)])
def test_smoothness_identifies_the_time_axis(tmp_path, samples, nodes):
    series = [
        simulate_mixed_series(i, samples, nodes, 0.7) + 100 * np.arange(nodes) for i in range(12)
    ]
    expected = [np.corrcoef(array.T) for array in series]
    np.testing.assert_allclose(
        load_pearson(create_array_study(tmp_path, series)), expected, atol=1e-6
    )
    transposed = [array.T for array in series]
    assert f"`nodes: {nodes}` or `nodes: {samples}`" in get_input_error(
        create_array_study(tmp_path, transposed)
    )
    np.testing.assert_allclose(
        load_pearson(create_array_study(tmp_path, transposed, nodes=nodes)), expected, atol=1e-6
    )


@pytest.mark.parametrize("name", ["abide", "cni", "propofol"])
def test_transposed_real_fmri_is_rejected(tmp_path, name):
    directory = require_real_data(name)
    files = pd.read_csv(directory / "cohort.csv")["fmri"][:12]
    transposed = [np.load(directory / file)[:45].T for file in files]
    assert "as node x time is" in get_input_error(create_array_study(tmp_path, transposed))


def test_square_series_takes_its_orientation_from_the_other_files(tmp_path):
    series = [simulate_mixed_series(i, 20 + i, 20) for i in range(12)]
    assert len(load_pearson(create_array_study(tmp_path, series, nodes=20))) == 12
    transposed = [array.T for array in series]
    for arrays in (transposed, [array[:20] for array in series]):
        assert "`layout: node_by_time`" in get_input_error(
            create_array_study(tmp_path, arrays, nodes=20)
        )
    actual = load_pearson(create_array_study(tmp_path, transposed, layout="node_by_time"))
    np.testing.assert_allclose(actual[0], np.corrcoef(transposed[0]), atol=1e-6)


@pytest.mark.parametrize("form", ["first", "last", "series", "cells", "vectors", "ids"])
def test_stack_indices_are_stable_when_rows_are_excluded(tmp_path, form):
    series = [simulate_mixed_series(i, nodes=12) for i in range(12)]
    expected = np.array([np.corrcoef(array.T) for array in series])
    cell_array = np.empty(12, object)
    cell_array[:] = series
    variables = {
        "first": {"r": expected},
        "last": {"r": np.moveaxis(expected, 0, 2)},
        "series": {"x": np.stack([array[:, :11] for array in series], 2)},
        "cells": {"x": cell_array},
        "vectors": {"r": expected[:, *np.triu_indices(12, 1)]},
        "ids": {
            "r": expected[::-1],
            "ids": create_cell_array([f"sub-{x}" for x in "LKJIHGFEDCBA"]),
        },
    }[form]
    where = {"where": {"participant": list("cdefghijkl")}}
    nodes = 11 if form == "series" else 12
    actual = load_pearson(create_array_study(tmp_path, variables, where))
    np.testing.assert_allclose(actual, expected[2:, :nodes, :nodes], atol=1e-6)


def test_shared_file_with_a_wrong_recording_count_is_rejected(tmp_path):
    assert "12 rows of the cohort name it" in get_input_error(
        create_array_study(tmp_path, {"r": np.stack([PEARSON] * 13)})
    )
    assert "listed more than once" in get_input_error(create_array_study(tmp_path, {"r": PEARSON}))


def test_counts_among_correlations_are_rejected(tmp_path):
    arrays = [COUNTS, *(np.corrcoef(simulate_mixed_series(i).T) for i in range(11))]
    assert "0.npy: it seems to hold counts" in get_input_error(create_array_study(tmp_path, arrays))


@pytest.mark.parametrize(
    "option", [{"atlas": "a.nii"}, {"variable": "x"}, {"t_r": 2}, {"entities": {"run": 1}}]
)
def test_inapplicable_option_is_rejected(tmp_path, option):
    arrays = [np.corrcoef(simulate_mixed_series(i).T) for i in range(12)]
    assert f"`{next(iter(option))}`" in get_input_error(
        create_array_study(tmp_path, arrays, **option)
    )


def test_repeated_error_is_reported_once(tmp_path):
    arrays = [
        np.where(np.eye(60, 10, -10 * (i % 5)), np.nan, simulate_mixed_series(i)) for i in range(12)
    ]
    message = get_input_error(create_array_study(tmp_path, arrays))
    assert message.count("NaN") == 1 and "11 more: 1.npy, 2.npy" in message
