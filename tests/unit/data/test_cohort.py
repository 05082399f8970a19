"""Reading cohort tables, series and matrices in the formats that users save."""

import os
import shutil
import time

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

import brainmgf
from brainmgf.config.schema import DataSection, Modality
from brainmgf.data.cohort_index import build_cohort_index
from brainmgf.data.graphs import cache
from brainmgf.data.graphs.connectome import read_signal
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.table.reader import read_table
from brainmgf.planning.plan import Plan
from support.helpers import (
    build_design,
    create_study_content,
    edit_table,
    get_input_error,
    require_real_data,
    simulate_series,
)

VALUES = simulate_series(np.random.default_rng(0), 5, samples=30).round(5)
NAMES = ["Left V1", "Right V1", "PCC", "mPFC", "Insula"]
FRAME = pd.DataFrame(VALUES, columns=NAMES)
HEADERLESS_CSV = FRAME.to_csv(index=False, header=False)


def list_fit_ids(table, **data):
    return [
        fit.id
        for _, fit in Plan(build_design(create_study_content(table, data=data))).plan_next_fits(
            {}, lambda _: []
        )
    ]


def rewrite_arrays(cohort, modality, change):
    for file in cohort.parent.glob(f"*_{modality}.npy"):
        np.save(file, change(np.load(file), file.name))


TEXTS = {
    "bare": HEADERLESS_CSV,
    "spaces": "  " + HEADERLESS_CSV.replace(",", "   "),
    "afni": "#1\t#2\t#3\t#4\t#5\n" + HEADERLESS_CSV.replace(",", "\t"),
    "comments": "# made by a script, version 2\n# a b\n"
    + HEADERLESS_CSV.replace(",", " ")
    + "# end\n",
    "header": FRAME.to_csv(index=False),
    "header and index": FRAME.to_csv(),
    "named index": FRAME.to_csv(index_label="frame no"),
    "numbered header": pd.DataFrame(VALUES).to_csv(index=False),
    "numbered header and index": pd.DataFrame(VALUES).to_csv(sep="\t"),
    "atlas numbers": pd.DataFrame(VALUES, columns=[2001, 2002, 2101, 2102, 4001]).to_csv(
        index=False
    ),
    "index alone": FRAME.to_csv(header=False),
    "seconds": FRAME.set_index(np.arange(30) * 0.91).to_csv(header=False),
    "R": FRAME.to_csv(index_label=False, sep="\t"),
    "semicolons": "\ufeff" + FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
    "title and gaps": "Subject 1,,,,\n\n" + FRAME.to_csv(index=False).replace("\n", "\n,,,,\n", 3),
    "units row": FRAME.to_csv(index=False).replace("\n", "\n" + ",".join(["a.u."] * 5) + "\n", 1),
    "short title": "Resting state\n" + HEADERLESS_CSV,
    "trailing separator": FRAME.to_csv(index=False).replace("\n", ",\n"),
    "stray spaces": FRAME.to_csv(index=False).replace(",", " , "),
    "a row per region": FRAME.T.to_csv(),
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_series_is_independent_of_file_dialect(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(TEXTS[form].encode())
    signal = read_signal(tmp_path / "a.csv", Modality())
    np.testing.assert_array_equal(signal.values, VALUES)
    assert (signal.names == NAMES) == ("Insula" in TEXTS[form])


@pytest.mark.parametrize("names", [NAMES, None, range(1, 6)])
def test_detects_matrix_with_row_and_column_labels(tmp_path, names):
    matrix = np.corrcoef(VALUES.T)
    pd.DataFrame(matrix, names, names).to_csv(tmp_path / "a.csv")
    signal = read_signal(tmp_path / "a.csv", Modality())
    assert signal.is_matrix
    np.testing.assert_allclose(signal.values, matrix)


def test_reads_v5_and_hdf5_mat_files(tmp_path):
    scipy.io.savemat(
        tmp_path / "old.mat", {"time_series": VALUES, "ROI_names": np.array(NAMES, object), "tr": 2}
    )
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file.create_dataset("tc", data=VALUES.T).attrs["MATLAB_class"] = np.bytes_("double")
    with (tmp_path / "new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for name in ("old.mat", "new.mat"):
        np.testing.assert_array_equal(read_signal(tmp_path / name, Modality()).values, VALUES)
    assert read_signal(tmp_path / "old.mat", Modality()).names == NAMES
    scipy.io.savemat(tmp_path / "two.mat", {"a": VALUES, "b": -VALUES})
    with pytest.raises(
        UnreadableFileError, match=r"several arrays \(a, b\). Name one with `variable:`"
    ):
        read_signal(tmp_path / "two.mat", Modality())
    np.testing.assert_array_equal(
        read_signal(tmp_path / "two.mat", Modality(variable="b")).values, -VALUES
    )


@pytest.mark.parametrize("first_row", ["#DIV/0!,0.1,0.2,0.3,0.4", "0.5,1,oops,3,4"])
def test_invalid_first_row_is_not_parsed_as_header(tmp_path, first_row):
    (tmp_path / "a.csv").write_text(f"{first_row}\n{HEADERLESS_CSV}")
    assert "row 1" in cache.load_graphs([(tmp_path / "a.csv", Modality())]).errors[0]


def test_rejects_truncated_text_file(tmp_path):
    (tmp_path / "a.csv").write_text(HEADERLESS_CSV[:-25])
    with pytest.raises(UnreadableFileError, match=r"row 30 of its numbers has . cells"):
        read_signal(tmp_path / "a.csv", Modality())


TABLES = {
    "semicolons": lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "case": lambda text: text.replace("participant,label", "Participant_ID,LABEL").replace(
        ",drug,", ",Drug,", 5
    ),
    "spaces": lambda text: text.replace(",", " , "),
    "title and gaps": lambda text: "Our cohort, 2026\n\n" + text.replace("\n", "\n,,,,\n\n", 4),
    "backslashes": lambda text: text.replace(",0", ",..\\cohort\\0"),
    "rows reversed": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
}


@pytest.mark.parametrize("form", TABLES)
def test_fit_ids_are_independent_of_table_dialect(own_cohort, form):
    saved = own_cohort.with_name("saved.csv")
    saved.write_bytes(TABLES[form](own_cohort.read_text()).encode())
    assert list_fit_ids(saved) == list_fit_ids(own_cohort)


def test_reads_workbook_with_ids_as_text(own_cohort):
    pd.read_csv(own_cohort, dtype=str).to_excel(
        own_cohort.with_suffix(".xlsx"), startrow=2, index=False
    )
    assert list_fit_ids(own_cohort.with_suffix(".xlsx")) == list_fit_ids(own_cohort)
    assert "007" in {
        *brainmgf.check(create_study_content(own_cohort.with_suffix(".xlsx"))).recordings[
            "participant"
        ]
    }


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_decodes_excel_text_encodings(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("participant\tsite\n1\tZürich’s €\n", encoding)
    assert read_table(tmp_path / "a.csv", ["participant"]).at[2, "site"] == "Zürich’s €"


def test_several_cohort_sheets_require_sheets_option(own_cohort):
    table, workbook_path = pd.read_csv(own_cohort, dtype=str), own_cohort.with_suffix(".xlsx")
    with pd.ExcelWriter(workbook_path) as sheets:
        table[["participant"]].to_excel(sheets, sheet_name="consent", index=False)
        table[:30].to_excel(sheets, sheet_name="north", index=False)
        table[30:].to_excel(sheets, sheet_name="south", index=False)
        sheets.book["north"]["XFD100000"] = " "  # as a rectangle, 13 GB
    assert "sheets: [north, south]" in get_input_error(create_study_content(workbook_path))
    assert list_fit_ids(workbook_path, sheets=["North", "south"]) == list_fit_ids(own_cohort)
    assert "Did you mean south?" in get_input_error(
        create_study_content(workbook_path, data={"sheets": "suoth"})
    )


def test_participant_from_selects_participant_column(own_cohort):
    before = list_fit_ids(own_cohort)
    edit_table(own_cohort, lambda t: t.rename(columns={"participant": "ScanDir ID"}))
    assert "data.participant_from" in get_input_error(create_study_content(own_cohort))
    edit_table(own_cohort, lambda t: t.assign(participant=t.index))
    files = {"eeg": {"files": "{ScanDir ID}_{label}_eeg.npy"}, "fmri": None}
    assert list_fit_ids(own_cohort, participant_from="ScanDir ID", modalities=files) == before


@pytest.mark.parametrize("labels", [["-", "+"], ["NA", "EU"], ["NA", 1], ["0.10", "0.50"]])
def test_keeps_labels_sites_and_ids_that_resemble_missing_markers(own_cohort, labels):
    replacements = {"rest": labels[0], "drug": labels[1], "000": "NA", "001": "-", "002": "0.10"}
    edit_table(
        own_cohort,
        lambda t: t.replace(replacements).assign(site=["NA", "EU"] * 20, age=["NA", "30"] * 20),
    )
    declared_labels = [0.1, 0.5] if "0.10" in labels else labels
    table = build_design(
        create_study_content(own_cohort, data={"labels": declared_labels})
    ).cohort.table
    assert table["label"].value_counts().tolist() == [20, 20]
    assert {"NA", "-", "0.10"} < {*table["participant"]}
    assert ({*table["site"]}, {*table["age"]}) == ({"NA", "EU"}, {"", "30"})


@pytest.mark.parametrize("labelled", [True, False])  # `evaluate` indexes its cohort as unlabelled
def test_keeps_declared_label_na_among_numeric_labels(own_cohort, labelled):
    edit_table(own_cohort, lambda table: table.replace({"rest": "NA", "drug": "1"}))
    index = build_cohort_index(DataSection(cohort=str(own_cohort), labels=["NA", "1"]), labelled)
    assert index.table["label"].tolist() == ["NA", "1"] * 20


def test_rejects_participant_na_with_more_rows_than_any_other_id(own_cohort):
    edit_table(own_cohort, lambda table: table.replace({"000": "NA", "001": "NA"}))
    assert "line 2: its participant is empty" in get_input_error(create_study_content(own_cohort))


def test_where_filters_rows_by_range_and_label(own_cohort):
    edit_table(
        own_cohort,
        lambda t: t.assign(age=[*t.index[:-1], ""], label=t["label"].mask(t.index == 9, "sham")),
    )
    assert "where: {label: [rest, drug]}" in get_input_error(create_study_content(own_cohort))
    where = {"Label": ["Rest", "drug"], "age": {"low": 4}}
    assert build_design(create_study_content(own_cohort, data={"where": where})).cohort.rows == [
        row for row in range(4, 39) if row != 9
    ]
    message = get_input_error(
        create_study_content(own_cohort, data={"where": {"ages": 1, "label": "drgu", "eeg": {}}})
    )
    for expected_message in ("Did you mean age?", "no row has drgu", "a range needs numbers"):
        assert expected_message in message


def test_data_frame_arrays_have_same_graph_ids_as_files(own_cohort):
    frame = pd.read_csv(own_cohort, dtype=str)
    frame["eeg"] = [np.load(own_cohort.with_name(file)) for file in frame["eeg"]]
    frame["fmri"] = [own_cohort.with_name(file) for file in frame["fmri"]]
    actual = build_design(
        create_study_content(own_cohort, data={"cohort": frame.set_index("participant")})
    ).cohort
    saved = build_design(create_study_content(own_cohort)).cohort
    assert all(actual.list_graph_ids(m) == saved.list_graph_ids(m) for m in ("eeg", "fmri"))
    frame.at[3, "eeg"] = None
    overview = brainmgf.check(create_study_content(own_cohort), cohort=frame)
    assert overview.left_out["row"].tolist() == [3] and isinstance(frame.at[0, "eeg"], np.ndarray)
    np.testing.assert_allclose(
        overview.connectivity("eeg")[0], np.corrcoef(frame.at[0, "eeg"].T), atol=1e-6
    )


def test_data_frame_accepts_mne_objects():
    import mne

    signals = [simulate_series(np.random.default_rng(i), 4, samples=600).T for i in range(12)]
    info = mne.create_info(["Fz", "Cz", "Pz", "ECG"], 100, "eeg")
    raws = [mne.io.RawArray(signal_values, info, verbose="error") for signal_values in signals]
    raws[0] = mne.EpochsArray(signals[0][None], info, verbose="error")
    frame = pd.DataFrame({"participant": range(12), "label": ["rest", "drug"] * 6, "eeg": raws})
    unfiltered = {"eeg": {"band": [None, None]}}
    content = create_study_content(
        "unused", ["linear"], {"cohort": frame, "modalities": unfiltered}
    )
    overview = brainmgf.check(content)
    assert overview.nodes("eeg") == ["Fz", "Cz", "Pz"]
    expected = [np.corrcoef(signal_values[:3]) for signal_values in signals]
    np.testing.assert_allclose(overview.connectivity("eeg"), expected, atol=1e-6)
    assert build_design(content).cohort.list_graph_ids("eeg") == build_design(
        content
    ).cohort.list_graph_ids("eeg")


def test_participant_ids_are_case_insensitive(own_cohort):
    edit_table(
        own_cohort,
        lambda t: t.assign(
            participant=t["label"].map({"rest": "sub-", "drug": "Sub-"}) + t["participant"]
        ),
    )
    assert (
        brainmgf.check(create_study_content(own_cohort)).recordings["participant"].nunique() == 20
    )


def test_reports_all_invalid_files_and_rows_together(own_cohort):
    directory, random = own_cohort.parent, np.random.default_rng(0)
    (directory / "001_rest_eeg.npy").write_bytes(
        (directory / "001_rest_eeg.npy").read_bytes()[:900]
    )
    np.save(
        directory / "002_rest_eeg.npy",
        np.where(np.eye(120, 8, -4), np.nan, simulate_series(random, 8)),
    )
    np.save(directory / "003_rest_eeg.npy", simulate_series(random, 9))
    np.save(directory / "004_rest_eeg.npy", np.corrcoef(simulate_series(random, 8).T))
    shutil.copy(directory / "005_rest_fmri.npy", directory / "006_drug_fmri.npy")
    own_cohort.write_text(
        own_cohort.read_text()
        .replace("007,drug", "007,placebo")
        .replace("008_drug_eeg", "008_rest_eeg")
    )
    message = get_input_error(create_study_content(own_cohort))
    for expected_message in [
        "001_rest_eeg.npy: it cannot be read",
        "002_rest_eeg.npy: it has NaN or infinite values, the first in row 5, node 1",
        "003_rest_eeg.npy: it has 9 nodes, while 000_rest_eeg.npy has 8 nodes",
        "004_rest_eeg.npy: it is a matrix",
        "listed more than once, as 005 rest, 006 drug",
        "line 17: the label placebo is neither rest nor drug",
        "listed more than once, as 008 rest, 008 drug",
    ]:
        assert expected_message in message


def test_text_labels_must_be_declared(cohort):
    assert "its labels are drug, rest. Say which is which" in get_input_error(
        create_study_content(cohort, data={"labels": None})
    )


def test_check_lists_exclusions_and_isolated_nodes(own_cohort):
    own_cohort.write_text(own_cohort.read_text().replace("001_drug_fmri.npy", ""))
    np.save(
        own_cohort.with_name("002_rest_eeg.npy"),
        simulate_series(np.random.default_rng(0), 8, samples=99),
    )
    np.save(
        own_cohort.with_name("003_rest_eeg.npy"),
        simulate_series(np.random.default_rng(1), 8) * (np.arange(8) != 4),
    )
    overview = brainmgf.check(
        create_study_content(
            own_cohort, ["eeg", "fmri"], {"modalities": {"eeg": {"crop": [0, 100]}, "fmri": None}}
        )
    )
    assert overview.left_out[["row", "reason"]].values.tolist() == [
        [3, "has no fmri"],
        [4, "its eeg has 99 samples, too few for the crop"],
    ]
    assert "003 rest, eeg: constant nodes, left isolated: 5" in str(overview)
    assert brainmgf.check(
        create_study_content(own_cohort, ["eeg"])
    ).left_out.empty  # this study does not use fMRI


def test_ambiguous_axes_require_nodes_option(own_cohort):
    before = build_design(create_study_content(own_cohort)).cohort.stack_graphs()["eeg"].pearson
    rewrite_arrays(own_cohort, "eeg", lambda values, _: values.T)
    assert "`nodes: 8` or `nodes: 120`" in get_input_error(create_study_content(own_cohort))
    after = (
        build_design(create_study_content(own_cohort, data={"modalities": {"eeg": {"nodes": 8}}}))
        .cohort.stack_graphs()["eeg"]
        .pearson
    )
    np.testing.assert_allclose(after, before, atol=1e-7)


def test_named_nodes_are_aligned_by_name(own_cohort):
    before = build_design(create_study_content(own_cohort)).cohort.stack_graphs()["eeg"].partial
    for file in own_cohort.parent.glob("*_eeg.npy"):
        frame = pd.DataFrame(np.load(file), columns=list("abcdefgh"))
        frame.iloc[:, :: -1 if file.name.startswith("005") else 1].to_csv(
            file.with_suffix(".csv"), index=False
        )
    own_cohort.write_text(own_cohort.read_text().replace("eeg.npy", "eeg.csv"))
    np.testing.assert_allclose(
        build_design(create_study_content(own_cohort)).cohort.stack_graphs()["eeg"].partial,
        before,
        atol=1e-6,
    )


def test_matrix_input_gets_unit_diagonal_and_rejects_tangent_features(own_cohort):
    with np.errstate(divide="ignore", invalid="ignore"):
        rewrite_arrays(own_cohort, "eeg", lambda values, _: np.arctanh(np.corrcoef(values.T)))
    graphs = build_design(create_study_content(own_cohort)).cohort.stack_graphs()["eeg"]
    assert graphs.partial is graphs.pearson and (graphs.pearson.diagonal(0, 1, 2) == 1).all()
    assert "tangent space needs time series" in get_input_error(
        create_study_content(own_cohort, [{"name": "eeg", "features": "tangent"}])
    )
    assert "would change nothing" in get_input_error(
        create_study_content(own_cohort, [{"base": "eeg", "ablate": {"edges": ["pearson"]}}])
    )


def test_confounding_length_error_suggests_working_crop(own_cohort):
    rewrite_arrays(own_cohort, "eeg", lambda values, name: values[: 40 if "drug" in name else None])
    assert "Set `crop: [0, 40]`" in get_input_error(create_study_content(own_cohort))
    assert (
        len(
            build_design(
                create_study_content(own_cohort, data={"modalities": {"eeg": {"crop": [0, 40]}}})
            ).cohort.rows
        )
        == 40
    )


def test_check_reports_auc_of_each_column(own_cohort):
    edit_table(
        own_cohort,
        lambda t: t.assign(motion=(t["label"] == "drug") + t.index / 100, scanner=t["label"] + "1"),
    )
    scores = brainmgf.check(create_study_content(own_cohort)).column_scores.set_index("column")[
        "auc"
    ]
    assert scores.to_dict() == {"motion": 1, "scanner": 1, "site": 0.5}


def test_warm_cache_skips_reading_and_detects_changed_file(own_cohort, monkeypatch):
    monkeypatch.setattr(cache, "_MIN_FILE_AGE_SECONDS", -1)
    first, file = list_fit_ids(own_cohort), own_cohort.with_name("000_rest_eeg.npy")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "build_graph", None)
        patch.setattr(cache.hashlib, "file_digest", None)
        assert list_fit_ids(own_cohort) == first
    stat = file.stat()
    time.sleep(0.02)
    np.save(file, np.load(file)[::-1] ** 3)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not {*list_fit_ids(own_cohort)} & {*first}


def test_process_pool_and_corrupt_cache_give_same_graphs(cohort, monkeypatch, tmp_path):
    before = build_design(create_study_content(cohort)).cohort.stack_graphs()["fmri"].partial
    monkeypatch.setenv("BRAINMGF_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MIN_SECONDS_FOR_POOL", 0)
    build_design(create_study_content(cohort))
    entries = list(tmp_path.glob("graphs/*.graph"))
    entries[0].write_bytes(entries[0].read_bytes()[:100])
    assert len(entries) == 80
    np.testing.assert_array_equal(
        build_design(create_study_content(cohort)).cohort.stack_graphs()["fmri"].partial, before
    )


def test_abide_correlations_match_numpy():
    directory = require_real_data("abide") / "as-saved"
    design = build_design(
        create_study_content(directory / "cohort.csv", data={"labels": ["control", "autism"]})
    )
    for actual, name in zip(
        design.cohort.stack_graphs()["fmri"].pearson, design.cohort.table["fmri"], strict=True
    ):
        with np.errstate(invalid="ignore"):
            expected = np.nan_to_num(np.corrcoef(np.loadtxt(directory / name).T))
        np.fill_diagonal(expected, 1)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
