"""The trainer of every network, as a single fit or vectorised, on a CPU or a GPU."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainables.nn.network import Network
from trainables.preprocessing.preprocessor import fit_preprocessor_state
from trainables.training.backend import FLOAT32, Backend, resolve_precision
from trainables.training.inputs import Inputs
from trainables.training.state import TrainingState, draw_epoch_batches
from trainables.training.step import Capture, EpochRunner, get_evaluation_chunk_size
from trainables.training.vectorised import (
    FLAT_KEY,
    Tensors,
    VectorisedModel,
    flatten_state,
    pad_rows,
    unflatten_state,
)
from trainables.types import TARGET_SCALING_KEY, Data, Fit, Result, Weights

CompletedFit = tuple[Fit, Result]
NetworkClass = type[Network]
StateCache = dict[Hashable, Tensors]  # initial weights, by architecture and seed


@dataclass(frozen=True)
class ExecutionMode:
    """How fits are executed. It affects their results only through rounding."""

    vectorised: bool = False
    capture: Capture = lambda operation: None
    max_idle_steps: float = 0  # total steps that stopped fits may idle before they are removed
    backend: Backend = FLOAT32  # for training; the stored predictions are computed in float32
    initial_states: StateCache | None = None


def train_fits(
    network_class: NetworkClass,
    data: Data,
    fits: Sequence[Fit],
    device: torch.device,
    vectorised: bool,
) -> Iterator[CompletedFit]:
    """Train fits that share a `vectorisation_key`, and yield each with its best epoch's weights."""
    backend = Backend(resolve_precision(fits[0].settings))
    return filter(
        None,
        iterate_training(
            network_class, data, fits, device, ExecutionMode(vectorised, backend=backend)
        ),
    )


def iterate_training(
    network_class: NetworkClass,
    data: Data,
    fits: Sequence[Fit],
    device: torch.device,
    mode: ExecutionMode,
) -> Iterator[CompletedFit | None]:
    """Run `train_fits`, and also yield None before each operation that would block on the device."""
    preprocessor_states = {fit: fit_preprocessor_state(data, fit) for fit in fits}
    inputs = Inputs(data, fits, [preprocessor_states[fit] for fit in fits], device)
    network, state = initialise_weights(network_class, data, fits, device, mode.initial_states)
    best_state = {name: tensor.clone() for name, tensor in state.items()}
    moments = state[FLAT_KEY].new_zeros(2, *state[FLAT_KEY].shape)
    active = [TrainingState(fit) for fit in fits]
    while active:
        model = VectorisedModel(
            network, state, [p.fit for p in active], inputs, mode.vectorised, mode.backend
        )
        yield from _run_epochs(model, active, moments, best_state, mode)
        is_running = np.array([training_state.status == "running" for training_state in active])
        running_indices, stopped_indices = (
            inputs.convert_to_tensor(np.flatnonzero(flags)) for flags in (is_running, ~is_running)
        )
        state = _select_fits(model.get_state(), running_indices)
        moments = moments[:, running_indices]
        completed = [
            training_state for training_state in active if training_state.status != "running"
        ]
        stopped_fits = [training_state.fit for training_state in completed]
        model = VectorisedModel(
            network,
            _select_fits(best_state, stopped_indices),
            stopped_fits,
            inputs.select_fits(stopped_indices),
            mode.vectorised,
        )
        yield from _iterate_results(model, completed, preprocessor_states, len(fits))
        active = [training_state for training_state in active if training_state.status == "running"]
        best_state = _select_fits(best_state, running_indices)
        inputs = inputs.select_fits(running_indices)


def initialise_weights(
    network_class: NetworkClass,
    data: Data,
    fits: Sequence[Fit],
    device: torch.device,
    cache: StateCache | None = None,
) -> tuple[Network, Tensors]:
    """Return the network and every fit's initial weights, which are always drawn on the CPU."""
    node_counts = {m: data[m].node_count for m in fits[0].modalities}
    cache = {} if cache is None else cache
    architecture = fits[0].vectorisation_key, *node_counts.values()
    keys = [(architecture, fit.seed, fit.settings.get("feature_scale")) for fit in fits]
    network = None
    for key, fit in zip(keys, fits, strict=True):
        if network is None or key not in cache:
            torch.manual_seed(fit.seed)
            network = network_class(node_counts, fit.network_settings)
            state = flatten_state(network, network.state_dict())
            cache.setdefault(key, {name: tensor.to(device) for name, tensor in state.items()})
    assert network is not None
    return network.to(device), {n: torch.cat([cache[key][n] for key in keys]) for n in state}


def _run_epochs(
    model: VectorisedModel,
    active: list[TrainingState],
    moments: Tensor,
    best_state: Tensors,
    mode: ExecutionMode,
) -> Iterator[None]:
    """Train until removing the stopped fits is worth capturing the CUDA graphs again."""
    batch_size = active[0].fit.settings["batch_size"]
    valid_rows = [p.fit.split.valid for p in active]
    y_true = np.stack([training_state.y_true for training_state in active])
    uses_mixup = any(training_state.fit.settings.get("mixup") for training_state in active)
    runner = EpochRunner(model, y_true, valid_rows, batch_size, moments, mode.capture, uses_mixup)
    valid_y_true = np.take_along_axis(y_true, pad_rows(valid_rows), 1)
    running_count, idle_steps = len(active), 0
    while running_count and idle_steps <= mode.max_idle_steps:
        batches = draw_epoch_batches(active, batch_size)
        runner.run_epoch(batches)
        yield None
        with np.errstate(invalid="ignore"):  # `record_epoch` reports divergence
            logits = runner.logits.cpu().numpy().astype(float)
            valid_losses = model.target.compute_validation_losses(logits, valid_y_true)
        is_improved = np.zeros(len(active), bool)
        for i, (training_state, loss_sum) in enumerate(
            zip(active, runner.losses.tolist(), strict=True)
        ):
            if training_state.status == "running":
                target_variance, valid_count = training_state.scaling[1] ** 2, len(valid_rows[i])
                is_improved[i] = training_state.record_epoch(
                    target_variance * loss_sum / len(training_state.fit.split.train),
                    target_variance * float(valid_losses[i, :valid_count].sum() / valid_count),
                    logits[i, :valid_count],
                )
        if is_improved.any():
            indices = model.inputs.convert_to_tensor(np.flatnonzero(is_improved))
            for name, tensor in model.get_state().items():
                best_state[name].index_copy_(0, indices, tensor.index_select(0, indices))
        running_count = sum(training_state.status == "running" for training_state in active)
        idle_steps += (len(active) - running_count) * len(batches.rows)


def _iterate_results(
    model: VectorisedModel,
    completed: list[TrainingState],
    preprocessor_states: dict[Fit, Weights],
    vectorised_count: int,
) -> Iterator[CompletedFit | None]:
    batch_size = completed[0].fit.settings["batch_size"]
    splits = [training_state.fit.split for training_state in completed]
    row_sets = (
        pad_rows([split.valid for split in splits]),
        pad_rows([split.test for split in splits]),
    )
    outputs = [
        model.evaluate_rows(rows, get_evaluation_chunk_size(model, batch_size))
        for rows in [*map(model.inputs.convert_to_tensor, row_sets)]
    ]
    yield None
    valid, test = (
        {name: tensor.cpu().numpy() for name, tensor in output.items()} for output in outputs
    )
    state = {name: tensor.cpu() for name, tensor in model.get_state().items()}
    weights = {
        name: tensor.numpy() for name, tensor in unflatten_state(model.network, state).items()
    }
    for i, (training_state, split) in enumerate(zip(completed, splits, strict=True)):
        result = Result(
            training_state.status, curves=training_state.curves, vectorised_count=vectorised_count
        )
        if training_state.status == "diverged":
            result.error = (
                f"the loss was not finite in epoch {len(training_state.valid_loss)}; lower lr"
            )
            if training_state.fit.source:
                result.error += (
                    ", or give layers such as GCNConv absolute weights: edges are signed"
                )
        else:
            result.best_epoch = training_state.best_epoch
            result.weights = {name: np.array(array[i]) for name, array in weights.items()}
            result.weights |= preprocessor_states[training_state.fit]
            if training_state.scaling != (0, 1):
                result.weights[TARGET_SCALING_KEY] = np.array(training_state.scaling)
            result.logits = {
                "valid": unscale_logits(valid["logits"][i, : len(split.valid)], result.weights),
                "test": unscale_logits(test["logits"][i, : len(split.test)], result.weights),
            }
            result.valid, result.test = (
                split.target.convert_to_predictions(logits).tolist()
                for logits in result.logits.values()
            )
            if "gate" in test:
                alphas = test["gate"][i, : len(split.test)].T.tolist()
                result.gates = dict(zip(training_state.fit.modalities, alphas, strict=True))
        yield training_state.fit, result


def unscale_logits(logits: np.ndarray, weights: Weights) -> np.ndarray:
    """Undo the target standardisation that is stored in `weights`, if any."""
    if TARGET_SCALING_KEY not in weights:
        return logits
    target_mean, target_std = weights[TARGET_SCALING_KEY]
    return target_mean + target_std * logits.astype(float)


def _select_fits(state: Tensors, indices: Tensor) -> Tensors:
    return {name: tensor[indices] for name, tensor in state.items()}
