"""Short trial runs that precede vectorised training: a memory estimate and a correctness check."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from trainables.preprocessing.preprocessor import fit_preprocessor_state
from trainables.training.backend import FLOAT32, Backend
from trainables.training.inputs import Inputs
from trainables.training.state import TrainingState, draw_epoch_batches
from trainables.training.step import EpochBatches, EpochRunner
from trainables.training.trainer import (
    CompletedFit,
    ExecutionMode,
    NetworkClass,
    initialise_weights,
    iterate_training,
)
from trainables.training.vectorised import VectorisedModel, unflatten_state
from trainables.types import Data, Fit, Result

_STEP_COUNT, _LR = 3, 1e-4
# Adam's first steps depend only on the gradient's sign, so rounding reverses a few weight updates.
# A vectorised model that trains on the wrong rows, or not at all, has a relative error of 1 or more.
_WEIGHT_TOLERANCE, _LOSS_TOLERANCE = 0.3, 0.01


def estimate_bytes_per_fit(
    network_class: NetworkClass,
    data: Data,
    fit: Fit,
    device: torch.device,
    backend: Backend = FLOAT32,
) -> int:
    """Return a conservative memory estimate for `fit`, from the tensors that a step saves for backward.

    The step also triggers torch's lazy initialisation, which a CUDA graph capture does not allow.
    """
    network, state = initialise_weights(network_class, data, [fit], device)
    inputs = Inputs(data, [fit], [fit_preprocessor_state(data, fit)], device)
    model, saved_bytes = VectorisedModel(network, state, [fit], inputs, True, backend), {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    batch_size, training_state = fit.settings["batch_size"], TrainingState(fit)
    moments = model.flat_weights.new_zeros(2, *model.flat_weights.shape)
    valid_rows = [fit.split.valid[:1]]
    runner = EpochRunner(
        model, training_state.y_true[None], valid_rows, batch_size, moments, lambda operation: None
    )
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        runner.run_epoch(
            EpochBatches(*(field[:1] for field in draw_epoch_batches([training_state], batch_size)))
        )
    return 3 * sum(saved_bytes.values()) + 10 * model.flat_weights.nbytes


def compare_with_unbatched(
    network_class: NetworkClass,
    data: Data,
    fits: Sequence[Fit],
    device: torch.device,
    mode: ExecutionMode,
) -> str:
    """Train two of `fits` for a few steps, in `mode` and singly. Return the mismatch, or ''."""
    short_fits = [_shorten_fit(data, fit) for fit in (fits[0], fits[-1])]
    vectorised_results = _collect_results(
        iterate_training(network_class, data, short_fits, device, mode)
    )
    reference_mode = ExecutionMode(backend=Backend(mode.backend.precision))
    for fit in short_fits:
        events = iterate_training(network_class, data, [fit], device, reference_mode)
        expected, actual = _collect_results(events)[fit], vectorised_results[fit]
        if expected.status != actual.status:
            return (
                f"a fit {expected.status} when trained singly and {actual.status} when vectorised"
            )
        if not expected.weights:
            continue
        for name in ("train_loss", "valid_loss"):
            (loss,) = expected.curves[name]
            if not np.isclose(actual.curves[name][0], loss, _LOSS_TOLERANCE, 0):
                return f"{name} was {loss:.4g} singly and {actual.curves[name][0]:.4g} vectorised"
        network, state = initialise_weights(network_class, data, [fit], torch.device("cpu"))
        initial_weights = unflatten_state(network, state)
        parameter_names = [name for name, _ in network.named_parameters()]
        squared_update = sum(
            np.square(expected.weights[n] - initial_weights[n][0].numpy()).sum()
            for n in parameter_names
        )
        squared_error = sum(
            np.square(expected.weights[n] - actual.weights[n]).sum() for n in parameter_names
        )
        if not squared_error <= _WEIGHT_TOLERANCE**2 * squared_update:
            return "the weight updates differed between single and vectorised training"
    return ""


def _shorten_fit(data: Data, fit: Fit) -> Fit:
    batch_size, split = fit.settings["batch_size"], fit.split
    return replace(
        fit,
        split=replace(
            split, train=split.train[: _STEP_COUNT * batch_size - 1], test=split.valid[:1]
        ),
        settings={**fit.settings, "epochs": 1, "lr": _LR},
        preprocessor_state=fit_preprocessor_state(data, fit),  # of the full outer training set
    )


def _collect_results(events: Iterator[CompletedFit | None]) -> dict[Fit, Result]:
    return dict(filter(None, events))
