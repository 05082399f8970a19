"""The analysis of hyperparameter searches, ablations and factorial designs."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import brainmgf
from brainmgf.planning.importance import compute_importances
from brainmgf.planning.plan import Plan
from brainmgf.report.chosen_study import find_medoid
from support import helpers, trees
from support.helpers import build_design, create_study_content, get_input_error, write_study

# `gain` scales the signal, and `spare` only perturbs the noise.
MODEL_SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes, gain=0.0, spare=0.0):
        super().__init__()
        self.gain, self.spare, self.bias = gain, spare, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        noise = torch.sin(1e3 * (1 + self.spare) * x[:, 5, 6])
        return self.gain * (x[:, 0, 1] - 0.25) + 0.3 * noise + self.bias
"""


@pytest.fixture(scope="module")
def searched_study(cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    (directory / "planted.py").write_text(MODEL_SOURCE)
    space = {"gain": {"low": 0.1, "high": 10}, "spare": {"low": 0.1, "high": 1}}
    content = create_study_content(
        cohort,
        [{"model": f"{directory}/planted.py:Net", "modalities": "eeg"}, "chance"],
        search={"method": "random", "trials": 10, "space": space},
        validation={"inner_folds": 2},
        settings={"epochs": 1},
    )
    with helpers.replace_ray():
        return content, brainmgf.run(content, directory / "out")


def test_importance_identifies_the_influential_setting(searched_study):
    importances = pd.read_csv(searched_study[1].folder / "importance.csv").set_index("setting")[
        "importance"
    ]
    assert importances["gain"] > 0.8 and importances.sum() == pytest.approx(1)


def test_untuned_score_equals_the_score_without_a_search(searched_study, tmp_path, in_process):
    content, tables = searched_study
    unsearched = brainmgf.run(content | {"search": {}}, tmp_path)
    (row,) = tables.search.to_dict("records")
    assert row["untuned"] == pytest.approx(unsearched.summary["auc_mean"][0])
    assert row["searched"] == pytest.approx(tables.summary["auc_mean"][0])
    assert row["difference"] == pytest.approx(row["searched"] - row["untuned"]) and row["low"] > 0
    assert "What the search gained" in str(tables) and not (tmp_path / "chosen.yaml").exists()


def test_chosen_yaml_is_a_study_without_a_search(searched_study):
    file = searched_study[1].folder / "chosen.yaml"
    design = build_design(file)
    net = design.variants[0]
    assert not net.space and net.settings["gain"] in {*searched_study[1].folds["gain"]}
    assert net.settings["gain"] > 5 and design.study.name == "test-chosen"
    assert "unbiased score is the nested one" in file.read_text()


def test_grid_selection_pools_folds_and_drops_duplicate_variants(cohort, tmp_path, in_process):
    variants = ["eeg", {"name": "fast", "base": "eeg", "lr": 0.02}]
    content = create_study_content(
        cohort, variants, search={"space": {"lr": [1e-6, 0.02]}}, settings={"epochs": 6}
    )
    tables = brainmgf.run(content, tmp_path)
    losses = tables.fits.query("variant == 'eeg'").groupby("lr")["valid_loss"].mean()
    assert list(losses.index) == [1e-6, 5e-4, 0.02] and losses.idxmin() == 0.02
    assert brainmgf.check(content).fits == len(tables.fits)
    (variant,) = build_design(tmp_path / "chosen.yaml").variants
    assert (variant.name, variant.settings["lr"]) == ("eeg", 0.02)


def test_medoid_is_the_most_central_choice():
    choices = [
        {"lr": lr, "conv": c} for lr, c in [(1, "a"), (30, "a"), (2, "a"), (3, "b"), (0, "a")]
    ]
    assert find_medoid(choices) == {"lr": 2, "conv": "a"}


def test_importance_handles_conditional_settings_and_constant_scores():
    random = np.random.default_rng(0)
    candidates = [
        {"conv": ["gcn", "gat"][i % 2], "lr": random.random()} | ({"heads": i % 5} if i % 2 else {})
        for i in range(80)
    ]
    importances = compute_importances(candidates, [candidate["lr"] for candidate in candidates])
    assert importances["lr"] > 0.8 and importances.keys() == {"conv", "lr", "heads"}
    assert not any(compute_importances(candidates, [1.0] * 80).values())


def test_factorial_effects_equal_differences_of_cell_means(cohort, tmp_path, in_process):
    cross = {"edges": ["partial", "none"], "lr": [1e-5, 1e-2, 3e-2]}
    content = create_study_content(cohort, ["eeg", {"base": "eeg", "cross": cross}])
    tables = brainmgf.run(content, tmp_path / "a")
    auc = (
        tables.predictions.groupby(["variant", "fold"], sort=False)
        .apply(lambda fold: roc_auc_score(fold["label"] == "drug", fold["probability"]))
        .groupby("variant", sort=False)
        .mean()
    )
    assert auc.index[1] == "eeg[edges=partial,lr=1e-05]"
    cells = auc.to_numpy()[1:].reshape(2, 3)
    lr_effects = cells[:, 1:] - cells[:, :1]
    expected = [(cells[1] - cells[0]).mean(), *lr_effects.mean(0), *(lr_effects[1] - lr_effects[0])]
    effects = tables.effects
    assert effects["difference"].tolist() == pytest.approx(expected)
    assert effects["kind"].tolist() == ["main"] * 3 + ["interaction"] * 2
    assert ((effects["low"] > 0) | (effects["high"] < 0)).equals(effects["p"] < 0.05)
    resumed = brainmgf.run(tmp_path / "a" / "study.yaml", tmp_path / "a")
    assert resumed.trained == 0 and resumed.effects.equals(effects)


def test_single_factor_effect_equals_the_pairwise_comparison(cohort, tmp_path, in_process):
    variants = ["eeg", {"base": "eeg", "cross": {"lr": [5e-4, 0.02]}}]
    tables = brainmgf.run(create_study_content(cohort, variants), tmp_path)
    comparison = tables.comparisons.query("variant == 'eeg[lr=0.02]' and metric == 'auc'")
    columns = ["difference", "low", "high", "p"]
    assert tables.effects[columns].to_numpy() == pytest.approx(comparison[columns].to_numpy())


def test_ablated_option_matches_a_study_with_that_option(cohort, tmp_path, in_process):
    ablate = {"eeg.crop": [[0, 60]], "fmri.crop": {"late": [60, None]}}
    tables = brainmgf.run(
        create_study_content(cohort, [{"base": "brain_mgf", "ablate": ablate}]), tmp_path / "a"
    )
    names = ["brain_mgf", "brain_mgf[eeg.crop=0-60]", "brain_mgf[fmri.crop=late]"]
    assert tables.summary["variant"].tolist() == names
    cropped = {"modalities": {"eeg": {"crop": [0, 60]}, "fmri": {}}}
    baseline = brainmgf.run(create_study_content(cohort, data=cropped), tmp_path / "b")
    losses = tables.summary["bce_mean"]
    assert losses[1] == baseline.summary["bce_mean"].item() and losses.is_unique
    assert brainmgf.run(tmp_path / "a" / "study.yaml", tmp_path / "a").trained == 0
    probabilities = brainmgf.predict(tmp_path / "a", cohort, names[1])["probability"]
    assert probabilities.equals(
        brainmgf.predict(tmp_path / "b", cohort, "brain_mgf")["probability"]
    )


def test_ablated_atlas_resolves_relative_to_the_study_and_sets_node_count(tmp_path):
    trees.write_atlas(tmp_path)
    coarse = nibabel.Nifti1Image(np.ceil(trees.LABELS / 2), trees.AFFINE)
    nibabel.save(coarse, tmp_path / "coarse.nii.gz")
    rows = [(row // 2, ["rest", "drug"][row % 2], f"{row}.nii.gz") for row in range(12)]
    for row in range(12):
        nibabel.save(trees.simulate_bold(row, volumes=110), tmp_path / f"{row}.nii.gz")
    table = pd.DataFrame(rows, columns=["participant", "label", "fmri"])
    table.to_csv(tmp_path / "cohort.csv", index=False)
    options = {"modalities": {"fmri": {"atlas": "atlas.nii.gz", "nodes": 8, "t_r": 2}}}
    entry = {"base": "fmri", "ablate": {"atlas": "coarse.nii.gz"}}
    design = build_design(
        write_study(tmp_path, create_study_content("cohort.csv", [entry], options))
    )
    nodes = {
        v.name: len(design.cohort.get_first_graph(*v.modalities).pearson) for v in design.variants
    }
    assert nodes == {"fmri": 8, "fmri[atlas=coarse]": 4}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"ablate": {"crop": [[0, 60]]}}, "Write eeg.crop or fmri.crop"),
        ({"ablate": {"eeg.band": [8, 13]}}, "list of pairs"),
        ({"ablate": {"eeg.bnad": [[8, 13]]}}, "no option bnad"),
        ({"ablate": {"meg.band": [[8, 13]]}}, "no modality meg"),
        ({"ablate": {"eeg.measure": ["correlation"]}}, "would change nothing"),
        ({"ablate": {"fmri.atlas": ["a/x.nii", "b/x.nii"]}}, "both be shown as x"),
        ({"cross": {"depth": [2], "lr": [1, 2]}}, "depth needs two values"),
        ({"cross": {"depth": [2, 2]}}, "two variants are named"),
        ({"cross": {"depth": [1, 2]}, "ablate": {"depth": 4}}, "both ablate and cross"),
    ],
)
def test_invalid_ablation_is_rejected(cohort, entry, message):
    assert message in get_input_error(create_study_content(cohort, [{"base": "brain_mgf"} | entry]))


def test_a_training_seed_changes_the_weights_and_not_the_splits(cohort):
    plan = Plan(
        build_design(
            create_study_content(cohort, [{"base": "eeg", "ablate": {"training_seed": [1, 2]}}])
        )
    )
    fits = [fit for search, fit in plan.plan_next_fits({}, lambda _: []) if search.fold.number == 0]
    assert len({fit.seed for fit in fits}) == 3 and len({fit.split for fit in fits}) == 1
    assert (
        len({fit.vectorisation_key for fit in fits}) == 1
        and "training_seed" not in fits[0].settings
    )
