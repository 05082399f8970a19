"""The trainer against torch's optimiser, and vectorised fits against single fits."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from search_spaces import load_catalogue
from support.helpers import ROOT, create_small_data, create_small_fit
from trainables.inference.checkpoint import predict_rows
from trainables.metrics import compute_cross_entropy
from trainables.nn.dropout import Dropout
from trainables.nn.network import Batch, Graph
from trainables.training import trainer
from trainables.training.batch_runner import load_model, run_batch
from trainables.training.inputs import Inputs

DATA, CPU = create_small_data(), torch.device("cpu")
MODELS = [
    name
    for name, entry in load_catalogue("models").items()
    if "code" in entry and entry.get("sees_edges", True) and not entry.get("needs_eeg")
]
NETWORKS = ["mgf", "braingnn", "brainnetcnn", "bnt"]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def create_fit(model, **overrides):
    return create_small_fit(
        model,
        ("fmri",) if load_catalogue("models")[model].get("single") else ("eeg", "fmri"),
        **overrides,
    )


def run_fits(fits, device="cpu", vectorised=False, data=DATA):
    results = dict(run_batch(data, fits, torch.device(device), vectorised))
    assert len(results) == len(fits)
    return [results[fit] for fit in fits]


def test_training_equals_reference_loop_with_torch_adam():
    fit = create_small_fit(
        dropout=0.0, density=1.0, lr=0.01, weight_decay=0.01, batch_size=32, epochs=6, patience=None
    )
    torch.manual_seed(fit.seed)
    network = load_model(fit)({m: DATA[m].node_count for m in DATA}, fit.network_settings)
    optimiser, losses = torch.optim.Adam(network.parameters(), 0.01, weight_decay=0.01), []

    def compute_loss(rows):
        graphs = {
            m: Graph(torch.tensor(g.pearson[rows]), torch.tensor(g.partial[rows]))
            for m, g in DATA.items()
        }
        return F.binary_cross_entropy_with_logits(
            network(Batch(graphs, Dropout())).logits, torch.tensor(rows % 2.0).float()
        )

    for _ in range(6):
        optimiser.zero_grad()
        (train_loss := compute_loss(fit.split.train)).backward()
        optimiser.step()
        losses.append([train_loss.item(), compute_loss(fit.split.valid).item()])
    curves = run_fits([fit])[0].curves
    np.testing.assert_allclose(
        np.transpose([curves["train_loss"], curves["valid_loss"]]), losses, atol=1e-5
    )


def test_early_stopping_restores_best_epoch():
    fit = create_small_fit(lr=0.05, epochs=200, patience=3)
    (result,) = run_fits([fit])
    curve = result.curves["valid_loss"]
    assert len(curve) == np.argmin(curve) + 1 + 3 < 200
    assert compute_cross_entropy(fit.split.labels[fit.split.valid], result.valid) == pytest.approx(
        min(curve), abs=1e-6
    )


def test_density_keeps_the_strongest_pairs_with_their_signs():
    fit = create_small_fit(modalities=("fmri",), density=0.25)
    inputs = Inputs(DATA, [fit], [{}], CPU)
    partial = DATA["fmri"].partial[3]
    upper = np.triu_indices(12, 1)
    adj = inputs.gather_graphs(torch.tensor([[3]]))["fmri"].adj[0, 0].numpy()
    strongest = np.argsort(-np.abs(partial[upper]))[:16]
    assert sorted(np.flatnonzero(adj[upper])) == sorted(strongest)
    assert (adj[upper][strongest] == partial[upper][strongest]).all()
    assert (adj == adj.T).all() and (np.diag(adj) == 1).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", NETWORKS)
def test_vectorised_fit_equals_single_fit(model, device, monkeypatch):
    fits = [
        create_fit(
            model,
            train=train,
            seed=train,
            lr=lr,
            dropout=rate,
            weight_decay=lr,
            patience=patience,
            epochs=epochs,
        )
        for train, lr, rate, patience, epochs in [
            (17, 1e-3, 0.3, 1, 8),  # its last batch has one row
            (7, 3e-3, 0.1, 2, 6),
            (20, 1e-4, 0.5, None, 4),
            (12, 2e-3, 0.0, 1, 7),
        ]
    ]
    if "density" in fits[0].settings:
        fits = [
            dataclasses.replace(f, settings=f.settings | {"density": 0.2 * i})
            for i, f in enumerate(fits, 1)
        ]
    single, sizes, batches = run_fits(fits), [], trainer.draw_epoch_batches
    run_fits(fits[:1], device, vectorised=True)  # runs the self-check
    monkeypatch.setattr(
        trainer,
        "draw_epoch_batches",
        lambda states, size: sizes.append(len(states)) or batches(states, size),
    )
    for expected, vectorised in zip(single, run_fits(fits, device, vectorised=True), strict=True):
        assert (vectorised.status, vectorised.vectorised_count, vectorised.device) == (
            "finished",
            4,
            device,
        )
        np.testing.assert_allclose(
            vectorised.valid + vectorised.test, expected.valid + expected.test, atol=1e-4
        )
        np.testing.assert_allclose(
            vectorised.curves["train_loss"], expected.curves["train_loss"], atol=1e-4
        )
    assert sizes[0] == 4
    if device == "cpu":  # stopped fits are removed at once; a GPU defers that
        assert sum(sizes) == sum(len(expected.curves["valid_loss"]) for expected in single)


@pytest.mark.parametrize(
    "change",
    [{"conv": conv} for conv in ("plain", "gcn", "gat", "gin", "sage")]
    + [{"edges": edges} for edges in ("pearson", "shuffled", "none")]
    + [{"features": kind} for kind in ("centred", "tangent", "identity")]
    + [{"readout": readout} for readout in ("sum", "max", "flatten")]
    + [{"activation": name} for name in ("relu", "gelu", "tanh")]
    + [{"fusion": "mean"}, {"fusion": "concat"}, {"identity_projection": False}, {"depth": 1}],
    ids=str,
)
def test_every_setting_changes_result_and_vectorises(change):
    fit = create_small_fit(**change)
    baseline, single = run_fits([create_small_fit(), fit])
    ((_, vectorised),) = trainer.train_fits(load_model(fit), DATA, [fit], CPU, vectorised=True)
    assert single.status == "finished" and single.test != baseline.test
    np.testing.assert_allclose(vectorised.test, single.test, atol=1e-4)


def test_diverged_fit_does_not_affect_its_vectorised_batch():
    good, bad = run_fits([create_small_fit(), create_small_fit(lr=1e30)], vectorised=True)
    assert bad.status == "diverged" and not bad.test
    np.testing.assert_allclose(good.test, run_fits([create_small_fit()])[0].test, atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_model_is_independent_of_test_rows_and_checkpoint_reloads(model):
    fit, other = create_fit(model), create_small_data(seed=1)
    changed = {
        m: dataclasses.replace(
            g,
            **{
                name: np.concatenate([getattr(g, name)[:-6], getattr(other[m], name)[-6:]])
                for name in ("pearson", "partial", "shrinkage")
            },
        )
        for m, g in DATA.items()
    }
    split = dataclasses.replace(
        fit.split, labels=np.r_[fit.split.labels[:-6], 1 - fit.split.labels[-6:]]
    )
    (first,) = run_fits([fit])
    (second,) = run_fits([dataclasses.replace(fit, split=split)], data=changed)
    assert first.status == "finished", first.error
    np.testing.assert_equal(first.weights, second.weights)
    assert first.valid == second.valid
    np.testing.assert_allclose(
        predict_rows(DATA, fit, first.weights, fit.split.test)["probability"], first.test, atol=1e-5
    )


@pytest.mark.parametrize("model", MODELS)
def test_predictions_match_golden_values_of_model_version(model):
    """Stored fits are found by version. After raising one, add its outputs to golden.json."""
    golden = json.loads((ROOT / "tests/fixtures/golden.json").read_text())
    version = load_catalogue("models")[model]["version"]
    assert run_fits([create_fit(model)])[0].test == pytest.approx(
        golden.get(f"{model} {version}"), abs=2e-4
    )
