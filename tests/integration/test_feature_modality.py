"""`layout: features`, from each supported file format to predictions."""

import numpy as np
import pandas as pd
import pytest
import scipy.io

import brainmgf
from support.helpers import (
    build_design,
    create_study_content,
    edit_table,
    get_input_error,
    replace_ray,
)

PARTICIPANT_IDS = [str(1001 + i) for i in range(20)]
NAMES = [f"lh_region{letter}_thickness" for letter in "ABCDEFGHIJ"]
LABELS = ["rest", "drug"] * 10
DATA = {"modalities": {"thickness": {"layout": "features"}}}
FEATURES = pd.DataFrame(
    np.random.default_rng(0).normal(2.5, 0.1, (20, 10)).round(3) + np.c_[[0, 0.25] * 10],
    pd.Index(PARTICIPANT_IDS, name="participant_id"),
    NAMES,
)
FILE_WRITERS = {
    "vector.npy": lambda row, path: np.save(path, row.to_numpy()),
    "column.txt": lambda row, path: np.savetxt(path, row.to_numpy()),
    "row.txt": lambda row, path: np.savetxt(path, [row.to_numpy()]),
    "indexed.csv": lambda row, path: row.reset_index(drop=True).rename(None).to_csv(path),
    "named.csv": lambda row, path: row.rename("value").to_csv(path),
    "header.csv": lambda row, path: row.to_frame().T.rename_axis("subject").to_csv(path),
}
TABLE_WRITERS = {
    "shuffled.csv": lambda path: FEATURES[::-1].to_csv(path),
    "freesurfer.tsv": lambda path: (
        FEATURES[::-1]
        .rename("sub-{}".format)
        .rename_axis("lh.aparc.thickness")
        .to_csv(path, sep="\t")
    ),
    "stack.npy": lambda path: np.save(path, FEATURES.to_numpy().T),
    "stack.mat": lambda path: scipy.io.savemat(
        path, {"x": FEATURES[::-1].to_numpy(), "ids": np.array(PARTICIPANT_IDS[::-1], object)}
    ),
}


def write_feature_cohort(directory, file_name, features=FEATURES, prefix=""):
    if file_name in TABLE_WRITERS:
        TABLE_WRITERS[file_name](paths := directory / file_name)
    else:
        paths = [directory / f"{prefix}{i}-{file_name}" for i in PARTICIPANT_IDS]
        for (_, row), path in zip(features.iterrows(), paths, strict=True):
            FILE_WRITERS[file_name](row, path)
    ids = [prefix + participant_id for participant_id in PARTICIPANT_IDS]
    table = pd.DataFrame({"participant": ids, "label": LABELS, "thickness": paths})
    table.to_csv(directory / f"{prefix}cohort.csv", index=False)
    return directory / f"{prefix}cohort.csv"


@pytest.mark.parametrize("file_name", [*FILE_WRITERS, *TABLE_WRITERS])
def test_every_file_layout_gives_each_participants_vector(tmp_path, file_name):
    overview = brainmgf.check(
        create_study_content(write_feature_cohort(tmp_path, file_name), ["ridge"], DATA)
    )
    np.testing.assert_allclose(overview.connectivity("thickness"), FEATURES)
    is_named = file_name in ("named.csv", "header.csv", "shuffled.csv", "freesurfer.tsv")
    assert (overview.nodes("thickness") == NAMES) == is_named


def test_invalid_features_are_refused(tmp_path):
    table = write_feature_cohort(tmp_path, "shuffled.csv")
    assert "this model needs a graph" in get_input_error(
        create_study_content(table, ["brain_mgf"], DATA)
    )
    FEATURES.drop("1003").to_csv(tmp_path / "shuffled.csv")
    assert "no row with the id 1003" in get_input_error(
        create_study_content(table, ["ridge"], DATA)
    )
    FEATURES.replace(FEATURES.iat[4, 2], np.nan).to_csv(tmp_path / "shuffled.csv")
    assert f"{NAMES[2]} of 1005 is empty" in get_input_error(
        create_study_content(table, ["ridge"], DATA)
    )


def test_default_variants_give_features_only_to_models_that_take_them(own_cohort):
    np.save(own_cohort.with_name("thickness.npy"), np.random.default_rng(0).normal(size=(40, 9)))
    edit_table(own_cohort, lambda table: table.assign(thickness="thickness.npy"))
    content = create_study_content(
        own_cohort, data={"modalities": DATA["modalities"] | {"fmri": {}}}
    )
    del content["variants"]
    variants = build_design(content).variants
    assert {v.name for v in variants if "thickness" in v.modalities} == {
        *("thickness", "brain_mgf_plus", "chance", "linear", "ridge")
    }
    assert {v.name for v in variants} & {"brain_mgf", "no_gate"} == {"brain_mgf"}


def test_features_are_swept_prepared_and_predicted_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("brainmgf.report.html._draw_figures", lambda *_: [])
    content = create_study_content(
        write_feature_cohort(tmp_path, "header.csv"), data=DATA, report=True
    )
    del content["variants"], content["settings"]
    with replace_ray():
        tables = brainmgf.run(content, tmp_path / "results")
        assert not tables.warnings and not tables.failures
        prepared = brainmgf.prepare(content, tmp_path / "prepared")
        assert brainmgf.run(prepared, tables.folder, overrides={"report": False}).trained == 0
    scores = tables.summary.set_index("variant")["auc_mean"]
    assert scores.to_dict() == {"brain_mgf_plus": 1, "chance": 0.5, "linear": 1, "ridge": 1}
    reordered = write_feature_cohort(tmp_path, "named.csv", FEATURES[NAMES[::-1]], "new")
    actual = brainmgf.evaluate(tables.folder, reordered, "brain_mgf_plus").predictions
    expected = brainmgf.predict(tables.folder, tmp_path / "cohort.csv", "brain_mgf_plus")
    np.testing.assert_allclose(actual["probability"], expected["probability"])
    rescaled = write_feature_cohort(tmp_path, "named.csv", FEATURES / 10, "cm")
    with pytest.raises(brainmgf.InputError, match="seems to have other units"):
        brainmgf.predict(tables.folder, rescaled, "ridge")
