"""`data.covariates` from the cohort table to the answer and to `predict`, on simulated cohorts."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import brainmgf
from brainmgf.commands.prepare import write_prepared_study
from brainmgf.errors import InputError
from brainmgf.planning.design import has_batched_permutations
from brainmgf.planning.plan import Plan
from brainmgf.report.methods import build_methods
from support import helpers

PARTICIPANTS = np.arange(80)
RAW = {"name": "raw", "base": "ridge", "adjust": "none"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Four sites with different label frequencies. `artefact` depends only on the site."""
    directory, random = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    site = PARTICIPANTS % 4
    label = (np.array([3, 7, 13, 17])[site] > PARTICIPANTS // 4).astype(int)
    files = {}
    for name, coupling in {"artefact": 0.5 * site, "brain": 0.5 + 0.05 * site + label}.items():
        files[name] = [str(directory / f"{name}{participant}.npy") for participant in PARTICIPANTS]
        for file, strength in zip(files[name], coupling, strict=True):
            np.save(file, helpers.simulate_series(random, 8, strength))
    columns = {
        "participant": [f"p{participant}" for participant in PARTICIPANTS],
        "label": np.array(["rest", "drug"])[label],
        "site": np.array(list("ABCD"))[site],
        "age": random.uniform(8, 40, len(PARTICIPANTS)).round(2),
        "iq": ["", "-9999", "n/a", *random.integers(80, 130, len(PARTICIPANTS) - 3)],
    }
    return pd.DataFrame(columns | files).astype(str)


@pytest.fixture
def study(table, tmp_path):
    def create_content(
        variants=("ridge",), changed=None, covariates=("site", "age"), data=None, **sections
    ):
        table.assign(**changed or {}).to_csv(tmp_path / "cohort.csv", index=False)
        data = {"modalities": ["brain"], "covariates": list(covariates)} | (data or {})
        return helpers.create_study_content(tmp_path / "cohort.csv", variants, data, **sections)

    return create_content


def group_fit_ids(design):
    ids_by_variant = {}
    for selection, fit in Plan(design).plan_next_fits({}, lambda _: []):
        ids_by_variant.setdefault(selection.variant.name, set()).add(fit.id)
    return ids_by_variant


def test_fit_id_depends_only_on_used_covariates(study, table):
    variants = ["ridge", RAW, "covariates", "chance"]
    first = group_fit_ids(helpers.build_design(study(variants)))
    unadjusted = group_fit_ids(helpers.build_design(study(["ridge", "chance"], covariates=[])))
    assert (first["raw"], first["chance"]) == (unadjusted["ridge"], unadjusted["chance"])
    assert group_fit_ids(helpers.build_design(study(variants, covariates=["age", "Site"]))) == first
    edited = group_fit_ids(helpers.build_design(study(variants, {"age": ["9", *table["age"][1:]]})))
    assert [bool(edited[name] & first[name]) for name in first] == [False, True, False, True]


def test_prepared_study_has_same_fit_ids(study, tmp_path):
    design = helpers.build_design(study(["ridge", RAW], covariates=["site", "iq"]))
    assert group_fit_ids(
        helpers.build_design(write_prepared_study(design, tmp_path / "prepared"))
    ) == group_fit_ids(design)


def test_check_counts_empty_cells_and_missing_codes(study):
    overview_text = repr(brainmgf.check(study(covariates=["site", "iq"])))
    assert "site: 4 categories\n  iq: a number; empty or -9999 in 3 recordings" in overview_text


@pytest.mark.parametrize(
    ("name", "cells", "listed", "categorical"),
    [
        ("site_id", 100 + PARTICIPANTS % 12, [], True),
        ("magnet", 1 + PARTICIPANTS % 12, [], True),
        ("magnet", 10 * (PARTICIPANTS % 4), ["magnet"], True),
        ("age", PARTICIPANTS % 5, [], False),
        ("school", 8 + PARTICIPANTS % 9, [], False),
    ],
)
def test_numeric_codes_are_categorical(study, name, cells, listed, categorical):
    design = helpers.build_design(study(["ridge"], {name: cells}, [name], {"categories": listed}))
    assert design.cohort.covariates.categorical == (categorical,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["sites"]}, "no such column. Did you mean site"),
        ({"covariates": ["label"]}, "it is what is predicted"),
        ({"covariates": ["participant"]}, "names participants or files"),
        ({"data": {"outcomes": ["age"]}}, "would use the label"),
        ({"changed": {"age": ["old", *PARTICIPANTS[1:]]}}, "it has numbers, but also old"),
        ({"changed": {"age": [f"x{n}" for n in PARTICIPANTS]}}, "Write plain numbers"),
        ({"changed": {"age": "7"}}, "the same value everywhere"),
        ({"covariates": [], "variants": ["covariates"]}, "it needs covariates"),
        ({"covariates": [], "settings": {"adjust": "regress"}}, "it needs covariates"),
        ({"covariates": ["age"], "settings": {"adjust": "combat"}}, "ComBat needs a covariate"),
        ({"settings": {"adjust_on": "control"}}, "control is not a label"),
    ],
)
def test_rejects_invalid_covariates(study, options, message):
    assert message in helpers.get_input_error(study(**options))


def test_permutations_are_batched_only_for_label_independent_adjustment(
    study, in_process, tmp_path
):
    on_one_label = {"name": "on_one", "base": "ridge", "adjust_on": "Rest"}
    content = study(["ridge", on_one_label], validation={"permutations": 2})
    assert list(map(has_batched_permutations, helpers.build_design(content).variants)) == [
        True,
        False,
    ]
    tables = brainmgf.run(content, tmp_path / "out")
    (statistics,) = build_methods(helpers.open_results(tables), tables)["Statistics"]
    assert "The permutations of ridge kept the folds" in statistics


def test_adjustment_removes_site_artefact_and_keeps_real_effect(study, in_process, tmp_path):
    artefact = {"name": "artefact", "base": "ridge", "modalities": ["artefact"]}
    variants = ["ridge", "covariates", artefact, RAW | {"base": "artefact"}]
    validation = {"permutations": 19, "permute_variants": ["artefact", "raw"]}
    tables = brainmgf.run(study(variants, validation=validation), tmp_path / "out")
    summary, added = tables["summary"].set_index("variant"), tables["added"].set_index("variant")
    assert list(summary["verdict"]) == ["above_chance", "confounded", "no_evidence", "confounded"]
    assert tables["confounds"].query("variant == 'ridge'")["column"].tolist() == ["site"]
    assert list(added["p_adjusted"] < 0.05) == [True, False]

    wide = tables["predictions"].pivot(
        index=["fold", "row", "label"], columns="variant", values="probability"
    )
    odds = (wide / (1 - wide)).reset_index()
    combined_aucs = [
        roc_auc_score(fold_odds["label"] == "drug", fold_odds["ridge"] * fold_odds["covariates"])
        for _, fold_odds in odds.groupby("fold")
    ]
    assert added.at["ridge", "together"] == pytest.approx(np.mean(combined_aucs))
    assert added.at["ridge", "alone"] == pytest.approx(summary.at["covariates", "auc_mean"])
    (answer,) = tables.answers.values()
    assert len(answer) <= 8
    assert "ridge, adjusted for site" in answer[1]
    assert any(line.endswith("the brain adds to them.") for line in answer)


def test_below_chance_covariates_do_not_inflate_added_value(study, in_process, tmp_path):
    """The covariate's association with the label has opposite signs in the two pairs of sites."""
    drug = np.array([3, 7, 13, 17])[PARTICIPANTS % 4] > PARTICIPANTS // 4
    changed = {
        "hand": np.where(drug == (PARTICIPANTS % 2 == 0), "left", "right"),
        "half": PARTICIPANTS % 2,
    }
    validation = {"folds": "leave_one_out", "group_by": "half"}
    content = study(["ridge", "covariates"], changed, ["hand"], validation=validation)
    (row,) = brainmgf.run(content, tmp_path / "out")["added"].to_dict("records")
    assert row["alone"] < 0.1
    assert row["difference"] == pytest.approx(row["together"] - 0.5)


def test_unseen_site_gets_average_offset_in_folds_and_predict(study, table, in_process, tmp_path):
    validation, output_directory = {"folds": "leave_one_out", "group_by": "site"}, tmp_path / "out"
    tables = brainmgf.run(study(["ridge", RAW], validation=validation), output_directory)
    text = str(build_methods(helpers.open_results(tables), tables))
    assert "in testing, this applied to the site of 80 recordings" in text

    def predict_first_rows(variant="ridge", **columns):
        return brainmgf.predict(output_directory, table[:4].assign(**columns), variant)

    new = predict_first_rows(site="Elsewhere")
    assert "the site Elsewhere has no fitted offset" in new.at[0, "notes"]
    assert list(new["probability"]) == pytest.approx(
        list(predict_first_rows(site="")["probability"])
    )
    assert list(new["probability"]) != pytest.approx(
        list(predict_first_rows(site="a")["probability"])
    )
    assert "notes" not in predict_first_rows("raw", age="anything")
    with pytest.raises(InputError, match="far outside the study's values"):
        predict_first_rows(age="600")
    with pytest.raises(InputError, match="covariate age: there is no such column"):
        brainmgf.predict(output_directory, table[:4].drop(columns="age"), "ridge")
