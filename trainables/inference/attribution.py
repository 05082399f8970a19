"""Embeddings, modality knock-outs and edge attributions of a trained model."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trainables.inference.checkpoint import CHUNK_SIZE, compute_outputs, restore_model
from trainables.nn.dropout import Dropout
from trainables.nn.matmul import use_fastest_matmul
from trainables.nn.network import Batch, Graph
from trainables.targets import Target
from trainables.training.trainer import unscale_logits
from trainables.training.vectorised import VectorisedModel
from trainables.types import BAND_POWER, TARGET_SCALING_KEY, Data, Fit, Weights

GraphsByModality = dict[str, Graph]

# Gauss-Legendre nodes and weights on the path from the mean graph (0) to a recording's graph (1).
_QUADRATURE = [
    ((x + 1) / 2, w / 2) for x, w in zip(*np.polynomial.legendre.leggauss(8), strict=True)
]


@use_fastest_matmul()
def compute_attributions(
    data: Data, fit: Fit, weights: Weights, device: torch.device
) -> dict[str, np.ndarray]:
    """Return `edges.<modality>`, `without.<modality>`, and `embedding` of train, valid and test rows."""
    model, split = restore_model(data, fit, weights, device), fit.split
    outputs = compute_outputs(model, np.concatenate([split.train, split.valid, split.test]))
    attributions = {"embedding": outputs["embedding"]} if "embedding" in outputs else {}
    mean_graphs = _compute_mean_graphs(model, split.train)
    target_std = weights[TARGET_SCALING_KEY][1] if TARGET_SCALING_KEY in weights else 1
    contrast = target_std * _compute_contrast_weights(split.target, split.labels[split.test])
    # Band power comes last among the node features, and belongs to no edge.
    edge_columns = {
        modality: graph.x.shape[1] - weights.get(f"{BAND_POWER}.{modality}", np.empty(0)).shape[-1]
        for modality, graph in mean_graphs.items()
        if data[modality].vectors is None
    }
    if edge_columns := {modality: count for modality, count in edge_columns.items() if count}:
        attributions |= _compute_edge_contributions(
            model, split.test, contrast, mean_graphs, edge_columns
        )
    for modality in mean_graphs if len(mean_graphs) > 1 else ():
        logits = _compute_knockout_logits(model, split.test, modality, mean_graphs[modality])
        attributions[f"without.{modality}"] = split.target.convert_to_predictions(
            unscale_logits(logits, weights)
        )
    return attributions


@torch.no_grad()
def _compute_knockout_logits(
    model: VectorisedModel, rows: np.ndarray, modality: str, mean_graph: Graph
) -> np.ndarray:
    """Return the logits of `rows` with every graph of `modality` replaced by `mean_graph`."""
    logits = []
    for batch in _iterate_batches(model, rows):
        x = mean_graph.x.expand_as(batch.graphs[modality].x).contiguous()
        replacement = Graph(
            x, None if mean_graph.adj is None else mean_graph.adj.expand(len(x), -1, -1)
        )
        logits.append(
            model.network(batch._replace(graphs=batch.graphs | {modality: replacement})).logits
        )
    return torch.cat(logits).cpu().numpy()


def _compute_contrast_weights(target: Target, y_true: np.ndarray) -> np.ndarray:
    """Return weights on the logits whose weighted sum measures their association with `y_true`.

    Binary: the difference between the labels' mean logits. Multiclass: the mean one-vs-rest
    difference. Regression: the slope of the predictions on `y_true`.
    """
    encoded = target.encode_values(y_true)
    if not target.class_count:
        centred = encoded - encoded.mean()
        return centred / (centred @ centred) if np.ptp(encoded) else np.zeros(len(encoded))
    members, non_members = (
        indicator / np.maximum(1, indicator.sum(0)) for indicator in (encoded, 1 - encoded)
    )
    difference = members - non_members
    # Softmax is invariant to a shift of a recording's logits, so each row of weights sums to zero.
    return (
        difference
        if difference.ndim == 1
        else (difference - difference.mean(1, keepdims=True)) / target.class_count
    )


def _compute_edge_contributions(
    model: VectorisedModel,
    rows: np.ndarray,
    contrast: np.ndarray,
    mean_graphs: GraphsByModality,
    edge_columns: dict[str, int],
) -> dict[str, np.ndarray]:
    """Return each edge's contribution to `contrast`, through both features and adjacency.

    These are integrated gradients (Sundararajan et al. 2017) from the mean graph to each recording's
    graph. The gradient at the recording alone can have any sign once a network saturates.
    `edge_columns` is the number of leading feature columns that are edges, per modality with edges.
    """
    totals = {
        modality: mean_graphs[modality].x.new_zeros(
            len(mean_graphs[modality].x), len(mean_graphs[modality].x)
        )
        for modality in edge_columns
    }
    contrast_chunks = model.inputs.convert_to_tensor(contrast).float().split(CHUNK_SIZE)
    for batch, contrast_chunk in zip(_iterate_batches(model, rows), contrast_chunks, strict=True):
        for position, weight in _QUADRATURE:
            graphs = {
                modality: _interpolate_graphs(mean_graphs[modality], graph, position)
                for modality, graph in batch.graphs.items()
            }
            path_inputs = [
                (modality, tensor, end - mean)
                for modality in edge_columns
                for tensor, end, mean in zip(
                    graphs[modality], batch.graphs[modality], mean_graphs[modality], strict=True
                )
                if tensor is not None and end is not None and mean is not None
            ]
            logits = model.network(batch._replace(graphs=graphs)).logits
            gradients = torch.autograd.grad(
                logits.flatten() @ contrast_chunk.flatten(),
                [p[1] for p in path_inputs],
                materialize_grads=True,
            )
            for (modality, _, difference), gradient in zip(path_inputs, gradients, strict=True):
                products = (gradient * difference)[..., : edge_columns[modality]]
                totals[modality] += weight * products.unflatten(2, (-1, len(totals[modality]))).sum(
                    (0, 2)
                )
    return {
        f"edges.{modality}": (t + t.T).fill_diagonal_(0).cpu().numpy()
        for modality, t in totals.items()
    }


def _interpolate_graphs(mean: Graph, recording: Graph, position: float) -> Graph:
    x, adj = (
        None if start is None or end is None else start.lerp(end, position).requires_grad_()
        for start, end in zip(mean, recording, strict=True)
    )
    assert x is not None
    return Graph(x, adj)


def _compute_mean_graphs(model: VectorisedModel, rows: np.ndarray) -> GraphsByModality:
    """Return each modality's mean graph, over the `rows` that have the modality."""
    means, present = {}, model.inputs.present
    for i, modality in enumerate(model.inputs.features):
        present_rows = rows if present is None else rows[present[:, i].cpu().numpy()[rows] > 0]
        present_rows = present_rows if len(present_rows) else rows
        sums: list[Tensor] = []
        for batch in _iterate_batches(model, present_rows):
            partial_sums = [
                tensor.sum(0) / len(present_rows)
                for tensor in batch.graphs[modality]
                if tensor is not None
            ]
            sums = (
                [a + b for a, b in zip(partial_sums, sums, strict=True)] if sums else partial_sums
            )
        means[modality] = Graph(sums[0], sums[1] if len(sums) > 1 else None)
    return means


def _iterate_batches(model: VectorisedModel, rows: np.ndarray) -> Iterator[Batch]:
    present = model.inputs.present
    for chunk in model.inputs.convert_to_tensor(rows.copy()).split(CHUNK_SIZE):
        graphs = {
            modality: Graph(g.x[0].detach(), None if g.adj is None else g.adj[0].detach())
            for modality, g in model.inputs.gather_graphs(chunk[None]).items()
        }
        yield Batch(graphs, Dropout(), present=None if present is None else present[chunk])
