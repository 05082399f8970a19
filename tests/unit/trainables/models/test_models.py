"""The contract of every model: any target, missing modalities, and a reproducible checkpoint."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from search_spaces import load_catalogue
from support.helpers import create_small_data, create_small_fit
from trainables.inference.attribution import compute_attributions
from trainables.inference.checkpoint import predict_rows
from trainables.targets import BinaryTarget, MulticlassTarget, RegressionTarget
from trainables.training.batch_runner import run_batch
from trainables.types import Graphs, Split, UnusableCheckpointError

CPU, ROWS, SERIES = torch.device("cpu"), np.arange(30), create_small_data()
BUILT_IN = {
    name: entry
    for name, entry in load_catalogue("models").items()
    if "code" in entry and entry.get("sees_edges", True) and not entry.get("needs_eeg")
}
OUTER_TRAIN_MODELS = [name for name, entry in BUILT_IN.items() if entry.get("whole_side")]
TARGET_VALUES = {
    BinaryTarget(): ROWS % 2,
    MulticlassTarget(3): ROWS % 2 * (1 + ROWS // 2 % 2),
    RegressionTarget(): 40 + 10 * (ROWS % 2) + np.random.default_rng(0).normal(size=30),
}
every_target = pytest.mark.parametrize(
    "target", TARGET_VALUES, ids=lambda target: type(target).__name__
)


def create_fit(model, target=None, **overrides):
    single = BUILT_IN.get(model, {}).get("single")
    fit = create_small_fit(
        model, **{"modalities": ("fmri",) if single else ("eeg", "fmri")} | overrides
    )
    target = target or BinaryTarget()
    split = dataclasses.replace(fit.split, labels=TARGET_VALUES[target], target=target)
    return dataclasses.replace(fit, split=split)


def run_fit(data, fit, status="finished", **options):
    ((_, result),) = run_batch(data, [fit], CPU, **options)
    assert result.status == status, result.error
    return result


def assert_checkpoint_reproduces(data, fit, result):
    restored = predict_rows(data, fit, result.weights, fit.split.test)
    np.testing.assert_allclose(next(iter(restored.values())), result.test, atol=2e-5, rtol=1e-5)
    for m, gate in result.gates.items():
        np.testing.assert_allclose(restored[f"alpha_{m}"], gate, atol=1e-6)


def scale_to_matrices(data, scales):
    scaled = {m: scale * data[m].pearson for m, scale in zip(data, scales, strict=True)}
    return {m: Graphs(matrices, matrices) for m, matrices in scaled.items()}


def mask_modalities(data, filler=0.0):
    """Remove the first modality from a fifth of the recordings, and the second from another fifth."""
    masked = {}
    for i, (m, graphs) in enumerate(data.items()):
        is_present = i != ROWS % 5
        matrices = (
            np.where(is_present[:, None, None], a, filler) for a in (graphs.pearson, graphs.partial)
        )
        masked[m] = Graphs(*matrices, graphs.shrinkage, is_present)
    return masked


@pytest.mark.parametrize("scales", [(300, 0.003), (0.003, 30)], ids=str)
@pytest.mark.parametrize(
    ("model", "settings"),
    [(name, {}) for name, entry in BUILT_IN.items() if not entry.get("needs_series")]
    + [("plus", {"branches": "graph"})],
    ids=str,
)
def test_checkpoint_reproduces_predictions_at_any_input_scale(model, settings, scales):
    data, first = scale_to_matrices(SERIES, scales), create_fit(model, **settings)
    other = Split(ROWS[13:], ROWS[7:13], ROWS[:7], 1 - ROWS % 2, ROWS)
    fits = [first, dataclasses.replace(first, split=other, seed=1)]
    results = [run_fit(data, fit) for fit in fits]
    for fit, result in zip(fits, results, strict=True):
        assert_checkpoint_reproduces(data, fit, result)
    swapped = predict_rows(data, first, results[1].weights, first.split.test)["probability"]
    assert np.abs(swapped - results[0].test).max() > 1e-3


@every_target
@pytest.mark.parametrize(
    ("model", "settings"),
    [(name, {}) for name in OUTER_TRAIN_MODELS] + [("plus", {"branches": "graph", "lr": 0.02})],
    ids=str,
)
def test_model_supports_every_target_with_missing_modalities(model, settings, target):
    data, fit = mask_modalities(SERIES), create_fit(model, target, **settings)
    result = run_fit(data, fit)
    assert_checkpoint_reproduces(data, fit, result)
    assert len(result.valid) == len(fit.split.valid)
    if model != "chance":
        assert target.compute_score(fit.split.labels[fit.split.test], result.test) > 0.6
        attributions = compute_attributions(data, fit, result.weights, CPU)
        assert all(np.isfinite(values).all() and values.any() for values in attributions.values())
    filled = run_fit(mask_modalities(SERIES, 0.3), fit)
    np.testing.assert_allclose(filled.test, result.test, atol=1e-6)


def test_gate_is_masked_and_entirely_missing_modality_has_no_effect():
    fit = create_fit("plus", branches="linear")
    gates = run_fit(mask_modalities(SERIES), fit).gates
    missing_modality = fit.split.test % 5
    assert [gates["eeg"][i] for i in np.flatnonzero(missing_modality < 2)] == [0, 1]
    np.testing.assert_allclose(np.add(gates["eeg"], gates["fmri"]), 1)

    data = SERIES | {"eeg": dataclasses.replace(SERIES["eeg"], present=ROWS < 0)}
    result = run_fit(data, fit)
    alone = run_fit(SERIES, dataclasses.replace(fit, modalities=("fmri",)))
    np.testing.assert_allclose(result.test, alone.test)
    assert_checkpoint_reproduces(data, fit, result)


def test_graph_experts_score_only_held_out_participants():
    fit = create_fit("plus", branches="graph", modalities=("fmri",))
    fit = dataclasses.replace(fit, split=dataclasses.replace(fit.split, groups=ROWS // 2))
    subfits = run_fit(SERIES, fit, "waiting", defer_subfits=True).subfits
    assert [subfit.id for subfit in subfits] == [
        subfit.id for subfit in run_fit(SERIES, fit, "waiting", defer_subfits=True).subfits
    ]
    assert (
        len({subfit.id for subfit in subfits}) == 5
        and len({subfit.vectorisation_key for subfit in subfits}) == 1
    )
    for split in (subfit.split for subfit in subfits):
        participant_ids = [{*rows // 2} for rows in (np.r_[split.train, split.valid], split.test)]
        assert sum(map(len, participant_ids)) == len(set.union(*participant_ids)) == 15
    scored = np.concatenate([np.setdiff1d(subfit.split.test, fit.split.test) for subfit in subfits])
    assert sorted(scored) == sorted(fit.split.outer_train)


def test_plus_trains_graph_experts_only_for_nonlinear_effect():
    """Patients lie on both sides of the controls, so they are not linearly separable."""
    rng, rows = np.random.default_rng(0), np.arange(80)
    labels = rows % 2
    level = labels * rng.choice([-0.2, 0.2], 80)
    noise = rng.normal(scale=0.1, size=(2, 80, 10, 10))
    matrices = (noise + noise.mT).astype("f4")
    matrices[0] += level[:, None, None]
    data = {m: Graphs(values, values) for m, values in zip(("eeg", "fmri"), matrices, strict=True)}
    split = Split(rows[:40], rows[40:50], rows[50:], labels, rows)
    fit = dataclasses.replace(create_small_fit("plus"), split=split)
    result = run_fit(data, fit)
    assert split.target.compute_score(labels[50:], result.test) > 0.95
    assert result.gates["eeg"][0] > 0.8
    assert {name.split("_")[0] for name in result.curves} == {"eeg"}
    assert len(result.curves["eeg_expert_5.train_loss"]) == 3
    assert_checkpoint_reproduces(data, fit, result)
    assert not run_fit(SERIES, create_fit("plus")).curves


def test_graph_expert_divergence_propagates_to_parent_fit():
    result = run_fit(SERIES, create_fit("plus", branches="graph", lr=1e30), "diverged")
    assert "graph expert" in result.error


@pytest.mark.parametrize("model", ["ridge", "plus"])
def test_checkpoint_size_is_independent_of_recording_count(model):
    small_cohort, large_cohort = (
        run_fit(create_small_data(count), create_small_fit(model, recordings=count)).weights
        for count in (30, 50)
    )
    assert {k: v.shape for k, v in small_cohort.items()} == {
        k: v.shape for k, v in large_cohort.items()
    }


def test_v1_checkpoint_warns_or_raises_on_truncated_scale_error():
    from trainables.models.plus_v1 import BrainMGFPlus

    data = scale_to_matrices(SERIES, (1, 300))
    fit = create_fit("plus", modalities=("fmri",))
    fit = dataclasses.replace(fit, model=BUILT_IN["plus"]["earlier_code"][1])
    torch.manual_seed(0)
    state = BrainMGFPlus({"fmri": 12}, fit.network_settings).state_dict()
    weights = {k: np.array(0) if k.endswith("scale") else v.numpy() for k, v in state.items()}
    weights["centred.fmri"] = data["fmri"].pearson.mean(0)
    assert (
        predict_rows(data, fit, weights, ROWS)["probability"] == 0.5
    ).all()  # the experts' weights are 0
    weights["branches.0.shares"] += 0.05
    with pytest.warns(UserWarning, match="off by up to 0.05"):
        predict_rows(data, fit, weights, ROWS)
    weights["branches.0.shares"] += 1
    with pytest.raises(UnusableCheckpointError, match="sweep again"):
        predict_rows(data, fit, weights, ROWS)


USER_MODEL = """
import random
import numpy as np
import torch
from torch import nn
{top}

class Net(nn.Module):
    def __init__(self, nodes, outputs):
        super().__init__()
        self.out = nn.Linear(sum(nodes.values()), outputs)
        self.fixed = torch.tensor(np.random.rand(sum(nodes.values()))).float() + random.random()

    def forward(self, graphs, present):
        z = torch.cat([x.mean(1) * present[m][:, None] for m, (x, _) in graphs.items()], 1)
        z = z * self.fixed + ({noise}) * self.training
        return {returned}
"""


def create_user_fit(directory, target=None, top="", noise="0", returned="self.out(z)"):
    (directory / "net.py").write_text(USER_MODEL.format(top=top, noise=noise, returned=returned))
    return create_fit(f"{directory}/net.py:Net", target)


@every_target
def test_user_model_supports_every_target_and_missing_modalities(tmp_path, target):
    data, fit = mask_modalities(SERIES), create_user_fit(tmp_path, target)
    result = run_fit(data, fit)
    assert np.shape(result.test) == target.encode_values(TARGET_VALUES[target][-6:]).shape
    assert_checkpoint_reproduces(data, fit, result)


def test_user_model_random_generators_are_deterministic(tmp_path):
    fit = create_user_fit(
        tmp_path,
        top="rng, shift = np.random.default_rng(1), torch.rand(()) + np.random.rand()",
        noise="np.random.rand() + random.random() + rng.random() + shift",
    )
    before = random.getstate()
    first = run_fit(SERIES, fit)
    assert random.getstate() == before
    random.random(), np.random.rand(), torch.rand(())
    assert run_fit(SERIES, fit).test == first.test


def test_user_model_default_dtype_is_isolated(tmp_path):
    before = run_fit(SERIES, create_fit("mgf")).test
    fit = create_user_fit(tmp_path, top="torch.set_default_dtype(torch.float64)")
    result = run_fit(SERIES, fit)
    assert result.weights["module.out.weight"].dtype == np.float64
    assert_checkpoint_reproduces(SERIES, fit, result)
    assert torch.get_default_dtype() == torch.float32
    assert run_fit(SERIES, create_fit("mgf")).test == before


def test_extra_user_outputs_are_embedding_or_penalty_by_shape(tmp_path):
    plain = run_fit(SERIES, create_user_fit(tmp_path))
    fit = create_user_fit(tmp_path, returned="self.out(z), z + self.out(z)")
    embedded = run_fit(SERIES, fit)
    assert embedded.test == plain.test and embedded.curves == plain.curves
    assert compute_attributions(SERIES, fit, embedded.weights, CPU)["embedding"].shape == (30, 20)
    penalised = create_user_fit(
        tmp_path, returned="self.out(z), z, 9 * self.out.weight.square().sum()"
    )
    assert run_fit(SERIES, penalised).test != plain.test
    ambiguous = create_user_fit(tmp_path, returned="self.out(z), z.sum(1)")
    assert "after its logits" in run_fit(SERIES, ambiguous, "failed").error
