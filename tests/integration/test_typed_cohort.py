"""Column types, ids, copies and families, from the table to the verdict, on simulated cohorts."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform

import brainmgf
from brainmgf.commands.prepare import write_prepared_study
from brainmgf.data.graphs.profiles import find_copies
from brainmgf.report.methods import build_methods
from brainmgf.tracking.manifest import Manifest
from brainmgf.tracking.manifest_builder import describe_design
from support import helpers

NODE_COUNT, EDGE_COUNT = 20, 190
TWINS = np.repeat(np.arange(60), [2] * 50 + [1] * 10)


def simulate_edges(groups, correlation=0.8):
    """Return edges that are correlated within each group and independent of any label."""
    random = np.random.default_rng(0)
    shared = random.normal(size=(groups.max() + 1, EDGE_COUNT))[groups]
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * random.normal(size=shared.shape)


def build_matrices(edges):
    return [squareform(0.1 * row) + np.eye(NODE_COUNT) for row in edges]


def write_study(directory, labels, edges=None, data=None, validation=None, **columns):
    edges = simulate_edges(np.arange(len(labels))) if edges is None else edges
    np.save(directory / "matrices.npy", build_matrices(edges))
    table = {"participant": [f"p{row}" for row in range(len(labels))], "label": labels}
    table |= {"fmri": "matrices.npy"} | columns
    pd.DataFrame(table).to_csv(directory / "cohort.csv", index=False)
    data, validation = {"labels": None} | (data or {}), {"folds": 5} | (validation or {})
    return helpers.create_study_content(
        directory / "cohort.csv", ["ridge"], data, validation=validation
    )


def build_manifest(study):
    return Manifest.model_validate(describe_design(helpers.build_design(study)))


def build_lab_columns():
    rows = np.arange(len(TWINS))
    return {
        "site": 1 + TWINS % 32,
        "family_id": [f"Smith{family}" for family in TWINS],
        "age": [
            *(f"{20 + row / 2}".replace(".", ",") for row in rows[3:]),
            "89+",
            "unknown",
            "old",
        ],
        "iq": [-9999, *(70 + rows[1:])],
        "room": [*(100 + rows[1:] % 12), "annex"],
        "scan_date": pd.date_range("2021-03-01", periods=len(rows), freq="3D").strftime("%d/%m/%Y"),
        "contact": 447700900000 + rows * 37 % 1000,
        "remarks": [f"Jones {row}" for row in rows],
    }


def test_check_lists_each_column_with_type_and_role(tmp_path):
    overview = brainmgf.check(write_study(tmp_path, TWINS % 2, **build_lab_columns()))
    assert {name: (type, role) for name, type, role in overview.columns.to_numpy()} == {
        "participant": ("id", "participant"),
        "label": ("category", "label"),
        "task": ("category", "task"),
        "fmri": ("file", "modality"),
        "site": ("category", "confound"),
        "family_id": ("id", "family"),
        "age": ("number", "confound"),
        "iq": ("number", "confound"),
        "room": ("ordinal", "confound"),
        "scan_date": ("date", "confound"),
        "contact": ("number", "confound"),
        "remarks": ("text", "ignored"),
    }
    assert "read as that bound: 1; cells with other text, read as missing: 1" in repr(overview)
    assert "remarks: text, not tested as a confound" in repr(overview)


@pytest.mark.parametrize("covariates", [[], ["site", "iq", "scan_date"]])
def test_prepared_study_has_the_same_confounds_and_splits(tmp_path, covariates):
    study = write_study(tmp_path, TWINS % 2, data={"covariates": covariates}, **build_lab_columns())
    prepared = write_prepared_study(helpers.build_design(study), tmp_path / "prepared")
    expected, actual = build_manifest(study), build_manifest(prepared)
    assert {"site", "age", "iq", "room", "scan_date", "contact"} == {*expected.columns}
    for field in ("columns", "families", "folds", "recordings", "covariates"):
        assert getattr(actual, field) == getattr(expected, field)
    assert {(s.name, s.type, s.role) for s in actual.column_specs} == {
        (s.name, s.type, s.role) for s in expected.column_specs
    }
    stored = prepared.with_name("cohort.csv").read_text() + expected.model_dump_json()
    assert not [text for text in ("smith", "jones", "4477009") if text in stored.lower()]
    assert ("2021-" in stored) == bool(covariates)


def test_ambiguous_target_is_refused(tmp_path):
    study = write_study(tmp_path, ["1,310", *range(940, 979)], data={"target": "number"})
    assert "1,310 can be read as 1.31 or 1310" in helpers.get_input_error(study)


def test_range_condition_uses_the_parsed_numbers(tmp_path):
    where = {"age": {"low": 40}, "iq": {"high": 200}}
    columns = {"age": [*range(30, 69), "89+"], "iq": [*range(80, 118), -9999, 100]}
    study = write_study(tmp_path, np.arange(40) % 2, data={"where": where}, **columns)
    assert helpers.build_design(study).cohort.rows == [*range(10, 38), 39]


@pytest.mark.parametrize("name", ["site", "age", "scan_date"])
def test_column_that_explains_the_score_confounds_it(tmp_path, in_process, name):
    random = np.random.default_rng(1)
    if name == "site":
        sites = np.arange(160) // 10
        labels = (np.arange(160) % 10 < np.tile([9, 1, 1, 9], 4)[sites]).astype(int)
        edges, cells = simulate_edges(sites), sites + 1
    else:
        ages = np.linspace(20, 88, 80).round(1)
        labels = (ages + random.normal(0, 8, 80) > 54).astype(int)
        trend = (ages[:, None] - 54) / 20 * random.normal(size=EDGE_COUNT)
        edges = 0.5 * (trend + random.normal(size=trend.shape))
        dates = np.datetime64("2020-01-01") + (10 * ages).astype(int).astype("timedelta64[D]")
        cells = [*ages[:-1], "89+"] if name == "age" else dates
    tables = brainmgf.run(write_study(tmp_path, labels, edges, **{name: cells}), tmp_path / "out")
    assert tables.summary.loc[0, ["verdict", "confound"]].tolist() == ["confounded", name]


def test_recording_length_is_a_confound_column(tmp_path):
    random, sample_counts = np.random.default_rng(0), np.tile([118, 118, 146, 146], 8)
    series = [helpers.simulate_series(random, 6, samples=count) for count in sample_counts]
    frame = pd.DataFrame({"participant": range(32), "label": ["rest", "drug"] * 16, "fmri": series})
    design = helpers.build_design(
        helpers.create_study_content("unused", ["ridge"], {"cohort": frame})
    )
    assert describe_design(design)["columns"]["length of fmri"]["strata"] == [0, 0, 1, 1] * 8
    for graph in design.cohort.graphs["fmri"].values():
        graph.excluded_length = 150 - graph.length
    assert list(describe_design(design)["columns"]) == ["usable length of fmri"]


@pytest.mark.parametrize(
    "validation",
    [
        {},
        {"group_by": "site"},
        {"group_by": "family"},
        {"folds": "leave_one_out"},
        {"inner_folds": 3},
    ],
)
def test_no_split_divides_a_family(tmp_path, validation):
    cells = [f"F{family:0{1 + row % 3}}" if family < 50 else "" for row, family in enumerate(TWINS)]
    study = write_study(
        tmp_path, TWINS % 2, validation=validation, family=cells, site=TWINS // 2 % 5
    )
    design = helpers.build_design(study)
    for fold in (
        *design.folds,
        *(design.splitter.subsample_fold(fold, 0.5) for fold in design.folds),
    ):
        for split in fold.inner:
            families = [{*TWINS[rows]} for rows in (split.train, split.valid, split.test)]
            assert sum(map(len, families)) == len(set.union(*families))
            used = np.concatenate([split.train, split.valid, split.test])
            assert np.isin(TWINS, TWINS[used]).sum() == len(used)
            assert pd.factorize(split.groups)[0].tolist() == TWINS.tolist()
    permuted = design.splitter.permute_task_labels("all", TWINS % 2, [0])
    assert (permuted[:100:2] == permuted[1:100:2]).all() and (permuted != TWINS % 2).any()


def test_family_at_two_sites_is_refused_when_sites_are_held_out(tmp_path):
    sites = [9, *TWINS[1:] % 5]
    study = write_study(
        tmp_path, TWINS % 2, validation={"group_by": "site"}, family=TWINS, site=sites
    )
    assert "the relatives p0 and p1 differ in site" in helpers.get_input_error(study)


@pytest.mark.parametrize("effect", [0, 0.8])
def test_twins_neither_leak_nor_confound(tmp_path, in_process, effect):
    edges = simulate_edges(TWINS) + effect * (TWINS % 2)[:, None]
    study = write_study(
        tmp_path, TWINS % 2, edges, validation={"permutations": 99}, family_id=TWINS
    )
    tables = brainmgf.run(study, tmp_path / "out")
    assert (tables.summary.at[0, "verdict"] == "above_chance") == (effect > 0)
    text = str(build_methods(helpers.open_results(tables), tables))
    assert "100 participants belonged to 50 families of up to 2" in text


def test_undeclared_twins_are_reported_and_not_above_chance(tmp_path, in_process):
    study = write_study(tmp_path, TWINS % 2, simulate_edges(TWINS), pair=[f"T{n}" for n in TWINS])
    tables = brainmgf.run(study, tmp_path / "out")
    assert tables.summary.at[0, "verdict"] == "confounded"
    for text in (repr(brainmgf.check(study)), " ".join(tables.answers["all"])):
        assert "pair puts 100 participants into 50 small groups" in text
        assert "family_from: pair" in text


def test_only_groups_that_share_a_label_are_reported(tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "birth_number": random.permutation(60)[TWINS] + 500,
        "numbered_by_label": 1000 * (1 + TWINS % 2) + TWINS // 2,
        "age": (40 + 30 * (TWINS % 2) + random.normal(0, 12, len(TWINS))).round(),
        "appointment": [f"a{n}" for n in random.permutation(TWINS)],
    }
    manifest = build_manifest(write_study(tmp_path, TWINS % 2, **columns))
    assert [cluster.column for cluster in manifest.clusters] == [
        "birth_number",
        "numbered_by_label",
    ]


@pytest.mark.parametrize("decimals", [6, 2])
def test_resaved_copy_is_refused(own_cohort, decimals):
    series = np.load(own_cohort.with_name("003_rest_eeg.npy"))
    np.savetxt(own_cohort.with_name("copy.csv"), series, f"%.{decimals}f", ",")
    helpers.edit_table(own_cohort, lambda table: table.replace("011_rest_eeg.npy", "copy.csv"))
    message = helpers.get_input_error(helpers.create_study_content(own_cohort))
    assert "listed more than once, as 003 rest, 011 rest" in message


def test_find_copies_distinguishes_rounded_copies_from_similar_recordings():
    random = np.random.default_rng(0)
    twins = [squareform(0.2 * row) for row in simulate_edges(np.arange(40) // 2, 0.98)]
    saturated = [squareform(random.uniform(0.99, 1, EDGE_COUNT)) for _ in range(2)]
    copies = [twins[0].round(2), twins[0].astype(np.float16), twins[5].copy()]
    codes = pd.factorize(find_copies([*twins, *saturated, *copies]))[0]
    assert codes.tolist() == [*range(42), 0, 0, 5]


def test_evaluate_and_predict_match_participants_by_canonical_id(tmp_path, in_process):
    ids, output_directory = [f"sub-{number:03}" for number in range(40)], tmp_path / "out"
    brainmgf.run(write_study(tmp_path, np.arange(40) % 2, participant=ids), output_directory)
    edges = np.random.default_rng(5).normal(size=(12, EDGE_COUNT))
    new_cohort = pd.DataFrame({"participant": np.arange(38.0, 50), "label": np.arange(12) % 2})
    new_cohort["fmri"] = build_matrices(edges)
    with pytest.raises(brainmgf.InputError, match=r"2 of its 12 .* 38.0 \(there sub-038\)"):
        brainmgf.evaluate(output_directory, new_cohort, "ridge")
    assert (
        brainmgf.predict(output_directory, new_cohort, "ridge")["in_study"].tolist()
        == [True] * 2 + [False] * 10
    )
