"""Concurrent vectorised training for every target type, and its failure handling.

It imports only what `trainables` needs, so on a bare GPU machine it runs with `--noconftest`.
"""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from trainables.gpu import engine, streams
from trainables.gpu.device_check import get_gpu_error
from trainables.gpu.self_check import estimate_bytes_per_fit
from trainables.inference.attribution import compute_attributions
from trainables.inference.checkpoint import predict_rows
from trainables.models.mgf import BrainMGF
from trainables.nn.dropout import Dropout
from trainables.nn.network import Network, Output, SelfFitting
from trainables.targets import BinaryTarget, MulticlassTarget, RegressionTarget
from trainables.training import backend, step, trainer
from trainables.training.batch_runner import get_engine, load_model, run_batch
from trainables.training.inputs import Inputs
from trainables.training.vectorised import VectorisedModel
from trainables.types import Fit, Graphs, Result, Split

CPU, ROWS = torch.device("cpu"), np.arange(36)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
NETWORKS = {
    "mgf": "trainables.models.mgf:BrainMGF",
    "braingnn": "trainables.models.braingnn:BrainGNN",
    "brainnetcnn": "trainables.models.brainnetcnn:BrainNetCNN",
    "bnt": "trainables.models.bnt:BrainNetworkTransformer",
}
SETTINGS = {
    **{"epochs": 2, "patience": None, "batch_size": 8, "lr": 1e-3, "weight_decay": 1e-4},
    **{"dropout": 0.2, "edges": "partial", "density": 0.4, "features": "pearson", "hidden": 8},
    **{"identity_projection": True, "conv": "graphconv", "depth": 2, "activation": "leaky_relu"},
    **{"readout": "mean", "fusion": "gate", "pool_ratio": 0.5, "heads": 2, "clusters": 3},
}
TARGET_VALUES = {
    BinaryTarget(): ROWS % 3 // 2,
    MulticlassTarget(3): ROWS % 3,
    RegressionTarget(): 50.0 + 10 * (ROWS % 3),
}


def simulate_graphs(node_count):
    """Return graphs whose first three nodes share a source of strength `row % 3`."""
    rng = np.random.default_rng(node_count)
    series = rng.normal(size=(len(ROWS), node_count, 200))
    series[:, :3] += (ROWS % 3)[:, None, None] * 0.7 * rng.normal(size=(len(ROWS), 1, 200))
    pearson = np.array([np.corrcoef(signals) for signals in series], "f4")
    return Graphs(pearson, pearson, np.full(len(ROWS), 0.1))


DATA = {"eeg": simulate_graphs(8), "fmri": simulate_graphs(12)}


def create_fit(model="mgf", fold=0, target=BinaryTarget(), **settings):  # noqa: B008
    rows = np.roll(ROWS, 6 * fold)
    split = Split(
        rows[: 23 - fold], rows[23 - fold : 30], rows[30:], TARGET_VALUES[target], ROWS, target
    )
    code = NETWORKS.get(model, f"{__name__}:{model}")
    modalities = ("eeg", "fmri") if model == "mgf" else ("fmri",)
    return Fit(f"{model}{fold}{settings}", code, modalities, split, SETTINGS | settings, fold)


def run_fits(fits, device="cpu", vectorised=False, data=DATA, **options):
    results = list(run_batch(data, fits, torch.device(device), vectorised, **options))
    assert len(results) == len(fits)
    return [dict(results)[fit] for fit in fits]


def collect_messages(results):
    return [message for result in results for message in result.log_messages]


def assert_equal_to_single_fits(fits, results, data=DATA):
    for expected, actual in zip(run_fits(fits, data=data), results, strict=True):
        assert actual.status == "finished", actual.error
        np.testing.assert_allclose(actual.test, expected.test, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            actual.curves["valid_loss"], expected.curves["valid_loss"], rtol=1e-3
        )


@pytest.fixture
def fresh_engine():
    get_engine.cache_clear()
    yield
    get_engine.cache_clear()


@pytest.fixture
def batch_sizes(monkeypatch, fresh_engine):
    """The fit count of each vectorised batch that starts."""
    sizes = []

    def record_batch_size(network_class, data, fits, *rest):
        sizes.append(len(fits))
        return trainer.iterate_training(network_class, data, fits, *rest)

    monkeypatch.setattr(engine, "iterate_training", record_batch_size)
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("features", ["pearson", "centred", "tangent"])
def test_fits_vectorise_across_training_sets_and_labels(features, device):
    fits = [
        create_fit(fold=fold, features=features, density=0.2 + fold / 5) for fold in (0, 1, 2, 0)
    ]
    fits[3] = replace(fits[3], split=replace(fits[3].split, labels=ROWS % 2))
    results = run_fits(fits, device, vectorised=True)
    assert [(result.vectorised_count, result.device) for result in results] == [(4, device)] * 4
    assert_equal_to_single_fits(fits, results)


@pytest.mark.parametrize("device", DEVICES)
def test_vectorised_batches_run_concurrently_and_split_elapsed_time(
    device, fresh_engine, monkeypatch
):
    clock = iter(range(10**9))
    monkeypatch.setattr(engine.time, "perf_counter", lambda: next(clock))
    get_engine(torch.device(device)).streams += [streams.Stream()] if device == "cpu" else []
    fits = [create_fit(fold=fold, hidden=4, epochs=1) for fold in (0, 1)]
    fits += [create_fit(fold=fold, hidden=16, epochs=12) for fold in (0, 1, 2)]
    completed = list(run_batch(DATA, fits, torch.device(device), vectorised=True))
    # The wide networks start first, and the short fits still complete first.
    assert [fit for fit, _ in completed] == fits
    assert 0 < completed[0][1].seconds == completed[1][1].seconds < completed[2][1].seconds
    assert_equal_to_single_fits(fits, [result for _, result in completed])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", [MulticlassTarget(3), RegressionTarget()], ids=str)
@pytest.mark.parametrize("model", NETWORKS)
def test_every_network_supports_every_target(model, target, device):
    fits = [create_fit(model, fold, target) for fold in (0, 1)]
    results = run_fits(fits, device, vectorised=True)
    assert not collect_messages(results)
    assert_equal_to_single_fits(fits, results)
    result, split = results[0], fits[0].split
    assert min(result.curves["valid_loss"]) == pytest.approx(
        target.compute_loss(split.labels[split.valid], result.valid), rel=1e-4
    )
    reloaded = predict_rows(DATA, fits[0], result.weights, split.test)
    name = "probability" if target.class_count else "prediction"
    np.testing.assert_allclose(reloaded[name], result.test, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", TARGET_VALUES, ids=str)
def test_network_learns_target_and_attributes_it_to_informative_edges(target):
    fit = create_fit(target=target, epochs=25, lr=0.01, features="centred", dropout=0.0)
    (result,) = run_fits([fit])
    assert target.compute_score(fit.split.labels[fit.split.test], result.test) > 0.9
    attributions = compute_attributions(DATA, fit, result.weights, CPU)
    assert attributions["without.eeg"].shape == np.shape(result.test)
    edges = [np.triu(attributions[f"edges.{m}"]) for m in DATA]
    contrast = compute_contrast(fit, result)
    assert sum(matrix.sum() for matrix in edges) == pytest.approx(contrast, rel=0.1)
    assert sum(matrix[:3, :3].sum() for matrix in edges) > 0.5 * contrast > 0


def compute_contrast(fit, result):
    """Return the association of the test logits with `y_true`."""
    y_true, logits = fit.split.labels[fit.split.test], result.logits["test"]
    if logits.ndim == 1:
        return np.polyfit(y_true, logits, 1)[0]
    centred = logits - logits.mean(1, keepdims=True)
    return np.mean(
        [centred[y_true == k, k].mean() - centred[y_true != k, k].mean() for k in range(3)]
    )


class LinearNetwork(Network):
    def __init__(self, nodes, settings):
        super().__init__()
        self.out = torch.nn.Linear(nodes["fmri"] ** 2, settings["outputs"])

    def forward(self, batch):
        return Output(self.out(batch.graphs["fmri"].x.flatten(1)).squeeze(1))


@pytest.mark.parametrize("target", TARGET_VALUES, ids=str)
def test_linear_model_edge_contributions_sum_to_contrast(target):
    fit = create_fit("LinearNetwork", target=target, lr=0.01)
    (result,) = run_fits([fit])
    edges = compute_attributions(DATA, fit, result.weights, CPU)["edges.fmri"]
    assert np.triu(edges).sum() == pytest.approx(compute_contrast(fit, result), rel=1e-3)


def test_mixup_and_cosine_schedule_equal_reference_training_loop():
    settings = {"mixup": 0.7, "lr_schedule": "cosine", "lr": 0.01, "epochs": 3, "weight_decay": 0.0}
    fit = create_fit("LinearNetwork", **settings)
    x, y = torch.tensor(DATA["fmri"].pearson).flatten(1), torch.tensor(fit.split.labels).float()
    torch.manual_seed(fit.seed)
    linear, state, losses = torch.nn.Linear(x.shape[1], 1), trainer.TrainingState(fit), []
    optimiser = torch.optim.Adam(linear.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 3 * 3, 0.001)
    loss = torch.nn.BCEWithLogitsLoss()
    for _ in range(3):
        for rows, mask, partners, mixup_weight, *_ in zip(
            *trainer.draw_epoch_batches([state], 8), strict=True
        ):
            batch_rows, partner_rows, weight = rows[mask], partners[mask], mixup_weight.item()
            assert (
                0 < weight < 1
                and (batch_rows != partner_rows).all()
                and {*partner_rows} <= {*fit.split.train}
            )
            optimiser.zero_grad()
            loss(
                linear(x[batch_rows].lerp(x[partner_rows], weight))[:, 0],
                y[batch_rows].lerp(y[partner_rows], weight),
            ).backward()
            optimiser.step()
            schedule.step()
        losses.append(loss(linear(x[fit.split.valid])[:, 0], y[fit.split.valid]).item())
    np.testing.assert_allclose(run_fits([fit])[0].curves["valid_loss"], losses, atol=1e-5)


def test_stop_on_auc_restores_epoch_with_highest_auc():
    fit = create_fit("LinearNetwork", 5, stop_on="auc", lr=0.05, epochs=50, patience=4)
    fit = replace(fit, split=replace(fit.split, labels=ROWS // 2 % 2))  # unrelated to the graphs
    (result,) = run_fits([fit])
    scores, losses = result.curves["valid_score"], result.curves["valid_loss"]
    best = np.lexsort((losses, -np.array(scores)))[0]
    assert best != np.argmin(losses) and len(scores) == best + 1 + 4
    assert roc_auc_score(fit.split.labels[fit.split.valid], result.valid) == pytest.approx(
        max(scores)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_fits_with_different_training_settings_vectorise(device):
    settings_list = [
        {},
        {"mixup": 1.0},
        {"lr_schedule": "cosine"},
        {"stop_on": "auc", "mixup": 0.2},
    ]
    fits = [create_fit(fold=fold, **settings) for fold, settings in enumerate(settings_list)]
    results = run_fits(fits, device, vectorised=True)
    assert results[0].vectorised_count == 4
    assert_equal_to_single_fits(fits, results)


def test_regression_target_is_standardised_on_training_set_and_unscaled():
    fit = create_fit(target=RegressionTarget())
    labels = 1000 * fit.split.labels - 7
    labels[fit.split.test] = np.nan
    original, other = run_fits([fit, replace(fit, split=replace(fit.split, labels=labels))])
    np.testing.assert_allclose(other.test, 1000 * np.array(original.test) - 7, rtol=1e-6)
    for name, curve in original.curves.items():
        np.testing.assert_allclose(other.curves[name], 1e6 * np.array(curve), rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fusion", ["gate", "mean", "concat"])
def test_missing_modality_does_not_affect_outputs(fusion, device):
    def create_incomplete_data(filler):
        def mask_graphs(source, present):
            matrices = np.where(present[:, None, None], source.pearson, filler * source.pearson)
            return Graphs(matrices, matrices, present=present)

        return {m: mask_graphs(DATA[m], ROWS % n > 0) for m, n in [("eeg", 2), ("fmri", 5)]}

    fits = [create_fit(fold=fold, fusion=fusion) for fold in (0, 1)]
    data = create_incomplete_data(0)
    results, test = run_fits(fits, device, vectorised=True, data=data), fits[0].split.test
    assert_equal_to_single_fits(fits, results, data=create_incomplete_data(-1))
    reloaded = predict_rows(data, fits[0], results[0].weights, test)
    np.testing.assert_allclose(reloaded["probability"], results[0].test, atol=1e-5)
    first, second = (
        compute_attributions(source, fits[0], results[0].weights, CPU)
        for source in (data, create_incomplete_data(-1))
    )
    np.testing.assert_equal(first, second)
    assert test.tolist() == [30, 31, 32, 33, 34, 35]
    if fusion == "gate":
        assert [results[0].gates["eeg"][i] for i in (2, 4, 5)] == [0, 0, 1]
    if fusion == "mean":  # the mean over the only present modality
        vectorised_model = VectorisedModel(
            *create_model_arguments(fits[:1], data, CPU), vectorised=False
        )
        rows = torch.tensor([[32]])
        fmri = vectorised_model.inputs.gather_graphs(rows)["fmri"]
        expected = vectorised_model.network.encoders[1](fmri._make(t[0] for t in fmri), Dropout())
        torch.testing.assert_close(vectorised_model.forward(rows)["embedding"][0], expected)


def create_model_arguments(fits, data, device):
    network, state = trainer.initialise_weights(load_model(fits[0]), data, fits, device)
    return network, state, fits, Inputs(data, fits, [{}] * len(fits), device)


@pytest.mark.parametrize("model", NETWORKS)
def test_epoch_uses_no_synchronisation_or_cpu_tensor(model):
    """The meta device raises at both, either of which would break a capture."""
    fits = [create_fit(model, fold) for fold in (0, 1)]
    vectorised_model = VectorisedModel(
        *create_model_arguments(fits, DATA, torch.device("meta")), vectorised=True
    )
    moments = vectorised_model.flat_weights.new_zeros(2, *vectorised_model.flat_weights.shape)
    states = [*map(trainer.TrainingState, fits)]
    y_true, valid = np.stack([p.y_true for p in states]), [fit.split.valid for fit in fits]
    runner = step.EpochRunner(
        vectorised_model, y_true, valid, 32, moments, lambda operation: None, uses_mixup=True
    )
    runner.run_epoch(trainer.draw_epoch_batches(states, 32))
    assert runner.logits.shape == (2, 8)


def test_memory_estimate_grows_with_batch_size():
    small, large = (
        estimate_bytes_per_fit(BrainMGF, DATA, create_fit(batch_size=size), CPU)
        for size in (16, 160)
    )
    assert 2 * 16 * 4 * (8 * 8 + 12 * 12) < small < large / 5


def test_out_of_memory_halves_batch_limit_persistently(batch_sizes, monkeypatch):
    def draw_with_memory_limit(states, size, batches=trainer.draw_epoch_batches):
        if len(states) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return batches(states, size)

    monkeypatch.setattr(trainer, "draw_epoch_batches", draw_with_memory_limit)
    fits = [create_fit(lr=1e-3 * (1 + i), epochs=1) for i in range(8)]
    results = run_fits(fits, vectorised=True) + run_fits(fits[:4], vectorised=True)
    assert batch_sizes == [8, 4, 2, 2, 2, 2, 2, 2]
    assert collect_messages(results) == [
        "A vectorised batch of 8 BrainMGF fits ran out of memory, so fewer train together."
    ]
    assert_equal_to_single_fits(fits, results[:8])


def test_vectorisation_failure_is_logged_once_and_not_retried(batch_sizes, monkeypatch):
    def draw_or_fail(states, size, batches=trainer.draw_epoch_batches):
        if len(states) > 2:
            raise RuntimeError("no such kernel\nand further details")
        return batches(states, size)

    monkeypatch.setattr(trainer, "draw_epoch_batches", draw_or_fail)
    fits = [create_fit(lr=1e-4 * (1 + i), epochs=1) for i in range(16)]
    results = run_fits(fits, vectorised=True) + run_fits(fits[:4], vectorised=True)
    assert batch_sizes == [16]
    (message,) = collect_messages(results)
    assert message.endswith("one at a time, which is slower: RuntimeError: no such kernel")
    assert {(result.status, result.vectorised_count) for result in results} == {("finished", 1)}


def test_invalid_fit_is_isolated_and_batch_limit_is_reset(batch_sizes):
    good = [create_fit(fold=fold) for fold in (0, 1)]
    bad = replace(good[0], split=replace(good[0].split, test=np.array([99])))
    results = run_fits([good[0], bad, good[1]], vectorised=True)
    assert [result.status for result in results] == ["finished", "failed", "finished"]
    assert [result.vectorised_count for result in run_fits(good, vectorised=True)] == [2, 2]


class SynchronisingNetwork(BrainMGF):
    """Reads a value from the device, which is not allowed during CUDA graph capture."""

    def forward(self, batch):
        torch.ones(1, device=batch.graphs["fmri"].x.device).item()
        return super().forward(batch)


@pytest.mark.parametrize("device", DEVICES)
def test_capture_failure_is_logged_once_and_training_continues(device, batch_sizes, monkeypatch):
    def fail_capture(self, operation):
        raise RuntimeError("operation not permitted when stream is capturing")

    if device == "cpu":
        monkeypatch.setattr(streams.Stream, "capture_graph", fail_capture)
    fits = [
        create_fit("SynchronisingNetwork", fold, hidden=hidden)
        for hidden in (4, 8)
        for fold in (0, 1)
    ]
    results = run_fits(fits, device, vectorised=True)
    (message,) = collect_messages(results)
    assert "could not be captured" in message and "capturing" in message
    assert batch_sizes == [2, 2]
    assert_equal_to_single_fits(fits, results)
    if device == "cuda":  # nothing is left in capture
        assert torch.rand(1, device=device).item() < 1
        assert not collect_messages(run_fits([create_fit()], device, vectorised=True))


@pytest.mark.parametrize("defect", ["stale", "reversed"])
def test_self_check_mismatch_disables_vectorisation(defect, batch_sizes, monkeypatch):
    def apply_reversed_adam(flat, *rest, adam=backend.apply_adam):
        before = flat.clone()
        adam(flat, *rest)
        if len(flat) > 1:
            flat.copy_(2 * before - flat)

    if defect == "stale":
        monkeypatch.setattr(
            streams.Stream, "capture_graph", lambda self, operation: operation() or (lambda: None)
        )
    else:
        monkeypatch.setattr(backend, "apply_adam", apply_reversed_adam)
    fits = [create_fit(fold=fold, hidden=hidden) for hidden in (4, 8) for fold in (0, 1)]
    results = run_fits(fits, vectorised=True)
    (message,) = collect_messages(results)
    assert (
        message.startswith("Vectorised training of BrainMGF failed its self-check")
        and not batch_sizes
    )
    assert_equal_to_single_fits(fits, results)


class SubfitAverage(SelfFitting):
    @classmethod
    def fit(cls, data, fit, device):
        if fit.subfit_results is None:
            return Result("waiting", subfits=[create_fit(fold=fit.seed + i) for i in (0, 1)])
        return Result(test=np.mean([result.test for result in fit.subfit_results], 0).tolist())


@pytest.mark.parametrize("vectorised", [False, True])
def test_subfits_of_different_fits_vectorise(vectorised, batch_sizes):
    fits = [create_fit("SubfitAverage", fold) for fold in (0, 1)]
    first, second = run_fits(fits, vectorised=vectorised)
    expected = [result.test for result in run_fits([create_fit(fold=fold) for fold in (0, 1, 2)])]
    np.testing.assert_allclose(first.test, np.mean(expected[:2], 0), atol=1e-4)
    np.testing.assert_allclose(second.test, np.mean(expected[1:], 0), atol=1e-4)
    assert (batch_sizes, first.vectorised_count) == (([4], 4) if vectorised else ([], 1))
    deferred = run_fits(fits, vectorised=vectorised, defer_subfits=True)
    assert [(result.status, len(result.subfits)) for result in deferred] == [("waiting", 2)] * 2


@pytest.mark.parametrize(
    ("warning", "error", "expected_text"),
    [
        ("The NVIDIA driver on your system is too old", None, "Update the driver"),
        ("CUDA unknown error", None, "finds no GPU (CUDA unknown error)"),
        (None, "CUDA error: no kernel image is available", "no code for the Tesla V100"),
        (None, "CUDA error: out of memory\nmore", "(CUDA error: out of memory)"),
    ],
)
def test_gpu_error_names_cause(warning, error, expected_text, monkeypatch):
    def fail_matmul():
        raise RuntimeError(error)

    def is_available():
        return not warning or bool(warnings.warn(warning, stacklevel=1))

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr("trainables.gpu.device_check._run_test_matmul", fail_matmul)
    assert expected_text in get_gpu_error()


def test_gpu_error_is_empty_only_with_gpu():
    assert bool(get_gpu_error()) != torch.cuda.is_available()


class HighMemoryNetwork(BrainMGF):
    """Allocates a fifth of GPU memory per fit, which the estimate from saved tensors misses."""

    def forward(self, batch):
        x = batch.graphs["fmri"].x
        x.new_empty(torch.cuda.get_device_properties(x.device).total_memory // 20)
        return super().forward(batch)


@needs_gpu
def test_engine_recovers_from_real_gpu_out_of_memory(fresh_engine):
    fits = [create_fit("HighMemoryNetwork", lr=1e-3 * (1 + i)) for i in range(6)]
    results = run_fits(fits, "cuda", vectorised=True)
    (message,) = collect_messages(results)
    assert "ran out of memory" in message
    assert {result.status for result in results} == {"finished"}
    get_engine(torch.device("cuda")).release_memory()
    assert torch.cuda.memory_reserved() < 0.1 * torch.cuda.mem_get_info()[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", NETWORKS)
def test_bf16_approximates_float32_and_checkpoint_reproduces_predictions(model, device):
    fits = [create_fit(model, fold, precision="bf16", lr=1e-4) for fold in (0, 1)]
    reduced = run_fits(fits, device, vectorised=True)
    (exact,) = run_fits([create_fit(model, 0, lr=1e-4)])
    assert not collect_messages(reduced) and reduced[0].vectorised_count == 2
    assert reduced[0].curves["train_loss"] != exact.curves["train_loss"]
    np.testing.assert_allclose(reduced[0].test, exact.test, atol=0.02)
    reloaded = predict_rows(DATA, fits[0], reduced[0].weights, fits[0].split.test)
    np.testing.assert_allclose(reloaded["probability"], reduced[0].test, atol=1e-5)


class MismatchedAttentionNetwork(BrainMGF):
    def __init__(self, nodes, settings):
        super().__init__(nodes, settings)
        self.is_wrong = settings["conv"] == "gat"

    def forward(self, batch):
        is_vectorised = isinstance(batch.drop.rate, torch.Tensor)
        output = super().forward(batch)
        return output._replace(logits=output.logits + 5 * (self.is_wrong and is_vectorised))


def test_self_check_runs_per_graph_layer(fresh_engine):
    convs = ["graphconv", "graphconv", "gat", "gat"]
    fits = [
        create_fit("MismatchedAttentionNetwork", fold, conv=conv) for fold, conv in enumerate(convs)
    ]
    trained = run_fits(fits, vectorised=True)
    assert [result.vectorised_count for result in trained] == [2, 2, 1, 1]
    assert_equal_to_single_fits(fits, trained)
