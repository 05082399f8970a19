"""Node features and edge weights by setting, before any adjustment."""

import zlib
from functools import lru_cache

import numpy as np
import torch

from trainables.preprocessing import tangent, vectors
from trainables.preprocessing.edges import SHRINKAGE, build_symmetric_matrices, get_cohort_edges
from trainables.types import VECTOR_KINDS, Graphs


def fit_reference(graphs: Graphs, kind: str, outer_train: tuple[int, ...]) -> np.ndarray:
    """Return the parameters of feature `kind`, fitted on `outer_train`. Checkpoints store them."""
    rows = np.array(outer_train, int)[graphs.has_modality(outer_train)]
    if kind in VECTOR_KINDS:
        scaler = vectors.fit_scaler(get_cohort_edges(graphs, kind).values, kind, rows)
        return scaler.reshape(2, graphs.node_count, -1)
    if not len(rows):
        return np.eye(graphs.node_count, dtype=np.float32)
    if kind == "tangent":
        return _get_whitening(graphs, tuple(rows.tolist()))
    if kind in SHRINKAGE:
        row_weights = np.bincount(rows, minlength=len(graphs.pearson)) / len(rows)
        return build_symmetric_matrices(
            get_cohort_edges(graphs, kind).compute_weighted_sums(row_weights), graphs.node_count
        )
    return graphs.pearson[rows].mean(0)


def compute_node_features(graphs: Graphs, kind: str, reference: np.ndarray | None) -> np.ndarray:
    """Return [recordings, nodes, columns]. A recording that lacks the modality equals `reference`."""
    if reference is not None and kind in VECTOR_KINDS:
        (mean, factor), values = reference, get_cohort_edges(graphs, kind).values
        scaled = (values.reshape(-1, *mean.shape) - mean) * factor
        scaled[~graphs.has_modality(range(len(scaled)))] = 0
        return scaled.astype(np.float32, copy=False)
    if reference is not None:
        return _compute_relative_features(graphs, kind, reference.astype(float).tobytes())
    if kind == "identity":
        return np.broadcast_to(np.eye(graphs.node_count, dtype=np.float32), graphs.pearson.shape)
    return graphs.pearson


def compute_features_on_device(
    graphs: Graphs, kind: str, reference: np.ndarray, device: torch.device
) -> torch.Tensor:
    """Return `compute_node_features` of a fitted `kind` on `device`, which runs the tangent embedding."""
    if kind == "tangent":
        return tangent.embed_on_device(device, graphs, reference)
    return torch.tensor(compute_node_features(graphs, kind, reference), device=device)


def get_edge_weights(graphs: Graphs, kind: str) -> np.ndarray:
    """Return [recordings, nodes, nodes], before thresholding."""
    if kind == "shuffled":
        return _get_shuffled_edges(graphs)
    return graphs.pearson if kind == "pearson" else graphs.partial


@lru_cache(maxsize=256)
def get_cutoffs(graphs: Graphs, kind: str, density: float) -> np.ndarray:
    """Return each recording's smallest absolute weight that `density` retains. Ties are retained."""
    return compute_cutoffs(get_edge_weights(graphs, kind), density)


def compute_cutoffs(weights: np.ndarray, density: float) -> np.ndarray:
    upper = np.triu_indices(weights.shape[-1], 1)
    if not len(upper[0]):  # a modality of feature vectors
        return np.zeros(len(weights), weights.dtype)
    edge_count = max(1, round(density * len(upper[0])))
    return np.array(
        [np.partition(np.abs(matrix[upper]), -edge_count)[-edge_count] for matrix in weights]
    )


def shuffle_edges(weights: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Permute each recording's `weights` across node pairs, seeded by its matrix in `seeds`."""
    rows, columns = np.triu_indices(weights.shape[-1], 1)
    matrices = weights.copy()
    for matrix, seed in zip(matrices, seeds, strict=True):
        rng = np.random.default_rng(zlib.crc32(seed.tobytes()))
        matrix[rows, columns] = matrix[columns, rows] = rng.permutation(matrix[rows, columns])
    return matrices


_get_whitening = lru_cache(maxsize=128)(tangent.compute_whitening)


@lru_cache(maxsize=2)
def _compute_relative_features(graphs: Graphs, kind: str, reference: bytes) -> np.ndarray:
    matrix = np.frombuffer(reference).reshape(graphs.node_count, graphs.node_count)
    if kind == "tangent":
        return tangent.embed_recordings(graphs, matrix)
    if kind in SHRINKAGE:
        relative = build_symmetric_matrices(
            get_cohort_edges(graphs, kind).values, graphs.node_count
        )
        relative -= matrix.astype(np.float32)
    else:
        relative = graphs.pearson - matrix.astype(np.float32)
    relative[~graphs.has_modality(range(len(relative)))] = 0
    return relative


@lru_cache(maxsize=2)
def _get_shuffled_edges(graphs: Graphs) -> np.ndarray:
    return shuffle_edges(graphs.partial, graphs.partial)
