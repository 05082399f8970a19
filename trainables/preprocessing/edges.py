"""Recordings as vectors of edges, and their Gram matrix. Neither depends on labels or splits."""

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from trainables.preprocessing import tangent, vectors
from trainables.types import VECTOR_KINDS, Graphs

# The matrix-logarithm feature kinds, each with its shrinkage of the correlations towards zero.
SHRINKAGE = {"log": 0.3, "light_log": 0.03}
_BLOCK_COLUMN_COUNT = 1024  # converted to float64 at a time, to avoid a full copy


class Edges:
    """`values` is [recordings, pairs], with zeros for a recording that lacks the modality."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @cached_property
    def gram(self) -> np.ndarray:
        """The Gram matrix [recordings, recordings], in float64 since centring cancels most digits."""
        gram = np.zeros((len(self.values),) * 2)
        for block in self._iterate_blocks():
            gram += block @ block.T
        return gram

    def compute_weighted_sums(self, row_weights: np.ndarray) -> np.ndarray:
        """Return sums [..., pairs] of the recordings, with `row_weights` [..., recordings]."""
        return np.concatenate([row_weights @ block for block in self._iterate_blocks()], -1)

    def _iterate_blocks(self) -> Iterable[np.ndarray]:
        for start in range(0, self.values.shape[1], _BLOCK_COLUMN_COUNT):
            yield self.values[:, start : start + _BLOCK_COLUMN_COUNT].astype(float)


_edges_cache: WeakKeyDictionary[Graphs, dict[str, Edges]] = WeakKeyDictionary()


def get_cohort_edges(graphs: Graphs, kind: str) -> Edges:
    """Return Pearson edges, log edges or feature vectors, cached for the lifetime of `graphs`."""
    edges_by_kind = _edges_cache.setdefault(graphs, {})
    if kind not in edges_by_kind and kind in VECTOR_KINDS:
        edges_by_kind[kind] = Edges(flatten_features(vectors.compute_features(graphs, kind), kind))
    elif kind not in edges_by_kind:
        edges_by_kind[kind] = Edges(extract_upper_triangles(graphs.pearson, SHRINKAGE.get(kind)))
    return edges_by_kind[kind]


def flatten_features(features: np.ndarray, kind: str) -> np.ndarray:
    """Return [recordings, values] from node features [recordings, nodes, columns] of `kind`."""
    return (
        features.reshape(len(features), -1)
        if kind in VECTOR_KINDS
        else extract_upper_triangles(features)
    )


def unflatten_weights(weights: np.ndarray, kind: str, node_count: int) -> np.ndarray:
    """Return weights on node features, from `weights` [..., values] on the flattened features."""
    if kind in VECTOR_KINDS:
        return np.ascontiguousarray(
            weights.reshape(*weights.shape[:-1], node_count, -1), np.float32
        )
    return build_upper_matrices(weights, node_count)


def extract_upper_triangles(matrices: np.ndarray, shrinkage: float | None = None) -> np.ndarray:
    """Return [recordings, pairs] from `matrices`, or from their logarithms if `shrinkage` is set."""
    upper = np.triu_indices(matrices.shape[-1], 1)
    values = np.empty((len(matrices), len(upper[0])), np.float32)
    for row, matrix in enumerate(matrices):
        values[row] = (
            matrix if shrinkage is None else tangent.compute_shrunk_logarithm(matrix, shrinkage)
        )[upper]
    return values


def build_upper_matrices(values: np.ndarray, node_count: int) -> np.ndarray:
    """Convert [..., pairs] to [..., nodes, nodes], with zeros on and below the diagonal."""
    matrices = np.zeros((*values.shape[:-1], node_count, node_count), np.float32)
    matrices[..., *np.triu_indices(node_count, 1)] = values
    return matrices


def build_symmetric_matrices(values: np.ndarray, node_count: int) -> np.ndarray:
    """Convert [..., pairs] to symmetric [..., nodes, nodes], with a zero diagonal."""
    matrices = build_upper_matrices(values, node_count)
    matrices[..., *np.triu_indices(node_count, 1)[::-1]] = values
    return matrices
