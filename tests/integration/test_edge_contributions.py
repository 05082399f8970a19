"""Node names and edge contributions. The signals are simulated."""

import shutil

import numpy as np
import pandas as pd
import pytest

import brainmgf
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.graphs.node_labels import parse_network_names, read_node_table
from brainmgf.errors import InputError
from support.helpers import create_study_content, get_input_error, open_results, require_real_data

THREE_NODE_GRAPH = Connectome("", {}, np.eye(3))
NAMES = ["Left amygdala", "PCC", "mPFC"]


def read_table_text(tmp_path, text, graph=THREE_NODE_GRAPH):
    (tmp_path / "names.txt").write_text(text)
    return read_node_table(tmp_path / "names.txt", graph)


@pytest.mark.parametrize(
    "text",
    [
        "Left amygdala\nPCC\nmPFC\n",
        "\ufeffName\r\nLeft amygdala\r\nPCC\r\nmPFC\r\n\r\n",
        "index\tname\tcolor\n0\tBackground\t#000\n1\tLeft amygdala\t#f00\n2\tPCC\t#0f0\n3\tmPFC\t#00f\n",
        "Label;Region\n30;mPFC\n4;Left amygdala\n10;PCC\n",
        "# a lookup table\n1 Left amygdala 120 18 134 0\n2 PCC 1 2 3 0\n3 mPFC 4 5 6 0\n",
        ",name\n0,Left amygdala\n1,PCC\n2,mPFC\n",
    ],
)
def test_node_names_are_read_from_common_formats(tmp_path, text):
    assert read_table_text(tmp_path, text).names == NAMES


def test_node_table_reads_networks_positions_and_duplicate_names(tmp_path):
    text = "name;Network;x (mm);y (mm);z (mm)\nPCC;DMN;-1,5;2;3\nPCC;DMN;4;5;6\nV1;n/a;7;8;9\n"
    table = read_table_text(tmp_path, text)
    assert table.names == ["PCC (1)", "PCC (2)", "V1"] and table.networks == ["DMN", "DMN", "other"]
    assert table.positions == [[-1.5, 2, 3], [4, 5, 6], [7, 8, 9]]
    pd.DataFrame({"name": NAMES}).to_excel(tmp_path / "names.xlsx", index=False)
    assert read_node_table(tmp_path / "names.xlsx", THREE_NODE_GRAPH).names == NAMES


def test_rows_are_matched_by_channel_name_or_atlas_label(tmp_path):
    montage = Connectome("", {}, np.eye(3), kind="eeg", names=["Fz", "T7", "Oz"])
    text = "name,network\nOZ,back\nT3,side\nCz,top\nFz,front\n"
    assert read_table_text(tmp_path, text, montage).networks == ["front", "side", "back"]
    with pytest.raises(InputError, match="does not list T7 once"):
        read_table_text(tmp_path, "Fz\nCz\nOz\n", montage)
    atlas = Connectome("", {}, np.eye(3), kind="image", names=["1", "2", "4"])
    assert read_table_text(tmp_path, "1 a\n2 b\n3 c\n4 d\n", atlas).names == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\nb\n", "it names 2 nodes, and the data have 3"),
        ("parcel\na\nb\nc\n", "it names 4 nodes"),
        ("name\n", "no name"),
        ("name,network\na,x\n,x\nc,x\n", "no name"),
        ("a,x\nb,x\nc,y\n", "without a known heading"),
        ("index,name\n1,a\n1,b\n2,c\n", "the same number"),
        ("name,x,y\na,1,2\nb,1,2\nc,1,2\n", "only some of the columns"),
        ("name,x,y,z\na,1,2,3\nb,1,2,\nc,1,2,3\n", "not every cell of x, y, z is a number"),
    ],
)
def test_invalid_node_table_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"names.txt: .*{cause}"):
        read_table_text(tmp_path, text)


def test_unreadable_node_table_is_rejected_before_training(cohort, tmp_path):
    options = {"modalities": {"eeg": {"names": str(tmp_path / "none.tsv")}}}
    assert "none.tsv: it cannot be read" in get_input_error(
        create_study_content(cohort, ["linear"], options)
    )


def test_schaefer_table_provides_networks_and_centroids():
    file = next(require_real_data("schaefer200").glob("*Centroid_RAS.csv"))
    table = read_node_table(file, Connectome("", {}, np.eye(200)))
    assert table.names[0] == "7Networks_LH_Vis_1" and table.positions[0] == [-24, -54, -10]
    assert parse_network_names(table.names) == [name.split("_")[2] for name in table.names]
    assert parse_network_names(NAMES) is None


def test_contributions_are_named_directed_and_summed_by_network(cohort, tmp_path, in_process):
    networks = ["Default"] * 3 + ["Visual"] * 4 + ["Alone"]
    names = [f"r{index}" for index in range(8)]
    pd.DataFrame({"name": names, "network": networks}).to_csv(tmp_path / "regions.tsv", sep="\t")
    unnamed = create_study_content(cohort, ["linear"], {"modalities": {"eeg": {}}})
    unnamed_tables = brainmgf.run(unnamed, tmp_path / "out")
    content = unnamed | {"report": True}
    content["data"]["modalities"]["eeg"]["names"] = str(tmp_path / "regions.tsv")
    tables = brainmgf.run(content, tmp_path / "out")
    assert list(tables.fits["fit"]) == list(unnamed_tables.fits["fit"]) and not tables.warnings

    overview = brainmgf.check(content)
    assert overview.nodes("eeg") == names
    matrices, drug = overview.connectivity("eeg"), overview.recordings["label"] == "drug"
    difference = pd.DataFrame(matrices[drug].mean(0) - matrices[~drug].mean(0), names, names)
    edges, network_by_node = tables.edges, dict(zip(names, networks, strict=True))
    edges["gap"] = [
        difference.at[a, b] for a, b in zip(edges["node_a"], edges["node_b"], strict=True)
    ]
    assert list(edges["stronger_in"]) == list(np.where(edges["gap"] > 0, "drug", "rest"))
    assert len(edges) == 28 and list(edges["network_b"]) == list(
        edges["node_b"].map(network_by_node)
    )
    regions = tables.regions.set_index("node").loc[names]
    assert list(regions["stronger_in"]) == list(np.where(difference.sum() > 0, "drug", "rest"))

    pairs = tables.networks.set_index(["network_a", "network_b"]).sort_index()
    by_pair = edges.groupby(["network_a", "network_b"])
    assert list(pairs["contribution"]) == pytest.approx(
        list(by_pair["contribution"].sum()), abs=1e-5
    )
    assert list(pairs["edges"]) == list(by_pair.size())
    assert list(pairs["stronger_in"]) == list(np.where(by_pair["gap"].sum() > 0, "drug", "rest"))
    first_row = tables.formatted["networks"].rows[0]
    assert {"Default – Default", "drug", "100%"} <= {*first_row}
    assert "Default" in (tables.folder / "tables/networks.tex").read_text()

    # Neither a prepared study nor the results need the node table at its original path.
    prepared = brainmgf.prepare(content, tmp_path / "prepared")
    shutil.move(tmp_path / "regions.tsv", tmp_path / "moved.tsv")
    assert brainmgf.check(prepared).nodes("eeg") == names
    assert open_results(tables).manifest.modalities["eeg"].networks == networks
    assert len(brainmgf.predict(tables.folder, cohort, variant="linear")) == len(matrices)
