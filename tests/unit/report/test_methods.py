"""The methods text, checked against a study's settings. All data are simulated."""

import re

import numpy as np
import pytest

import brainmgf
from brainmgf.config.models import find_model, get_built_in_models
from brainmgf.report.methods import build_methods, find_references
from brainmgf.report.setting_descriptions import build_setting_phrases
from search_spaces.settings import Settings
from support.cohorts import NUMBER, STATES, write_labelled_cohort
from support.helpers import create_study_content, edit_table, open_results

pytestmark = pytest.mark.usefixtures("in_process")


def build_methods_text(tables):
    text = " ".join(
        paragraph
        for section in build_methods(open_results(tables), tables).values()
        for paragraph in section
    )
    cited = re.findall(r"[A-Z]\w+(?: et al\.| and [A-Z]\w+)? (?:19|20)\d\d", text)
    assert len({*cited}) == len(find_references(text)) > 0
    assert not re.search(r"[{}]|\bNone\b(?! predicted)|\bnan\b| [,.;]|\.\.", text)
    return text


def test_methods_describe_fixed_and_searched_settings(cohort, tmp_path):
    variants = [
        {"name": "brain_mgf", "mixup": 0.2},
        {"name": "pinned", "base": "brain_mgf", "lr": 0.02, "conv": "gcn"},
        "fmri",
        "linear",
    ]
    validation = {"folds": 2, "inner_folds": 1, "permutations": 2, "permute_variants": ["linear"]}
    content = create_study_content(
        cohort,
        variants,
        {"where": {"site": ["A", "B", "C"]}},
        settings={"epochs": 1, "density": 0.25},
        search={"space": {"lr": [0.001, 0.003]}},
        validation=validation,
    )
    tables = brainmgf.run(content, tmp_path)
    text = build_methods_text(tables)
    for expected in [
        "whose site was A, B, or C. We analysed 30 recordings of 15 participants (15 rest, 15 drug)",
        "distinguished drug, the positive label, from rest",
        "partial correlations as edge weights, the 25% of node pairs",
        "the learning rate searched over 0.001 and 0.003",
        "pinned was as brain_mgf, except that it had GCN layers (Kipf and Welling 2017) and a learning rate of 0.02.",
        "fmri was as brain_mgf, except that it read fmri alone and had no mixup.",
        "lr for brain_mgf and fmri",
        "In linear, an L2-penalised logistic regression was fitted to the Pearson correlations",
        "binary cross-entropy",
        "stratified 2-fold",
        "For linear, the whole procedure was repeated on 2 permutations",
        "As possible confounds, we considered site.",
        "Scores are means over the test folds.",
    ]:
        assert expected in text
    assert "lr for brain_mgf and fmri" in tables.formatted["table1"].caption

    # Each value of a setting has a distinct phrase.
    manifest = open_results(tables).manifest
    variant = manifest.variants[1]
    for name, schema in Settings.model_json_schema()["properties"].items():
        schema = schema.get("anyOf", [schema])[0]
        values = schema.get("enum") or (
            [True, False] if schema.get("type") == "boolean" else [0.5, 1]
        )
        changed = [variant.model_copy(update={"fixed": {name: value}}) for value in values]
        assert len({build_setting_phrases(manifest, copy)[name] for copy in changed}) == len(values)


def test_methods_omit_correlations_for_matrix_inputs(tmp_path):
    cohort, random = write_labelled_cohort(tmp_path, STATES * 6, [0] * 18), np.random.default_rng(0)
    for file in tmp_path.glob("*.npy"):
        counts = np.triu(random.poisson(300, (8, 8)), 1)
        np.save(file, counts + counts.T)
    content = create_study_content(
        cohort, ["eeg", "linear"], {"labels": STATES}, settings={"epochs": 1}
    )
    text = build_methods_text(brainmgf.run(content, tmp_path / "out"))
    assert not re.search("partial|Pearson|Ledoit|binary", text)
    assert "connectivity matrices were brought to scale as log(1 + x)" in text
    assert "the 3 labels rest, light, and deep" in text and "each label against the rest" in text


def test_methods_describe_regression_missing_modalities_pooling_and_confounds(tmp_path):
    age = np.arange(20.0, 44)
    cohort = write_labelled_cohort(
        tmp_path, age, age / 30, lacks=lambda row, m: m == "eeg" and row % 8 == 0
    )
    edit_table(cohort, lambda table: table.assign(site=np.repeat([*"AB"], 12), iq=age % 5))
    data = NUMBER | {"missing": "keep", "where": {"iq": {"high": 4}}}
    content = create_study_content(cohort, ["ridge"], data, validation={"folds": "leave_one_out"})
    text = build_methods_text(brainmgf.run(content, tmp_path / "out"))
    for expected in [
        "iq was at most 4",
        "as a number",
        "3 lacked eeg",
        "leave-one-participant-out",
        "their predictions were pooled",
        "Pearson's r",
        "The target was predicted by site.",
    ]:
        assert expected in text
    assert not re.search("AUC|Adam|positive|held-out fifth|means over the test folds", text)


def test_every_model_citation_is_in_the_reference_list():
    for model in map(find_model, get_built_in_models()):
        assert len(find_references(model.citation)) == len(re.findall(r"\d{4}", model.citation))
        assert model.citation or model.role != "network"
