"""Restores a trained model from its checkpoint, and predicts with it."""

import numpy as np
import torch

from trainables.training.batch_runner import load_model
from trainables.training.inputs import Inputs
from trainables.training.trainer import unscale_logits
from trainables.training.vectorised import VectorisedModel, flatten_state
from trainables.types import Data, Fit, Weights

CHUNK_SIZE = 16


def restore_model(data: Data, fit: Fit, weights: Weights, device: torch.device) -> VectorisedModel:
    node_counts = {m: data[m].node_count for m in fit.modalities}
    network = load_model(fit).create_for_weights(node_counts, fit.network_settings, weights)
    state = flatten_state(
        network, {name: torch.tensor(weights[name]) for name in network.state_dict()}
    )
    state = {name: tensor.to(device) for name, tensor in state.items()}
    inputs = Inputs(data, [fit], [weights], device)
    return VectorisedModel(network.to(device).eval(), state, [fit], inputs, vectorised=False)


def compute_outputs(model: VectorisedModel, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the outputs of `model` for `rows`, by field name of `Output`."""
    outputs = model.evaluate_rows(model.inputs.convert_to_tensor(np.array([rows])), CHUNK_SIZE)
    return {name: tensor[0].cpu().numpy() for name, tensor in outputs.items()}


def predict_rows(data: Data, fit: Fit, weights: Weights, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the predictions for `rows`, and `alpha_<modality>` if the model has a gate.

    The key depends on `fit.split.target`: `probability` ([rows], or [rows, labels] for multiclass),
    or `prediction` for regression.
    """
    with torch.random.fork_rng(devices=[]):  # building a network draws from the caller's generator
        outputs = compute_outputs(restore_model(data, fit, weights, torch.device("cpu")), rows)
    target = fit.split.target
    predictions = target.convert_to_predictions(unscale_logits(outputs["logits"], weights))
    gates = zip(fit.modalities, outputs["gate"].T, strict=True) if "gate" in outputs else ()
    return {"probability" if target.class_count else "prediction": predictions} | {
        f"alpha_{m}": alpha for m, alpha in gates
    }
