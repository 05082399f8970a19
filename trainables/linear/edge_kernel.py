"""The linear kernel of one modality. Closed-form models read the graphs only through it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trainables.preprocessing import features
from trainables.preprocessing.adjustment import Adjustment, AdjustmentSpec, Residuals
from trainables.preprocessing.edges import (
    Edges,
    flatten_features,
    get_cohort_edges,
    unflatten_weights,
)
from trainables.preprocessing.preprocessor import Preprocessor
from trainables.types import VECTOR, Graphs

Rows = Sequence[int] | np.ndarray


class EdgeKernel:
    """The kernel of features of one `kind`, centred on `outer_train` and scaled to a total variance of 1.

    A recording without the modality equals the reference. Centring, scaling and covariate regression
    act on the cohort's Gram matrix, so a fold needs no pass over the edges before
    `compute_primal_weights`.
    """

    def __init__(
        self,
        graphs: Graphs,
        kind: str,
        outer_train: tuple[int, ...],
        adjustment_spec: AdjustmentSpec | None = None,
    ) -> None:
        self.graphs, self.kind, self.outer_train = graphs, kind, np.array(outer_train, int)
        self._adjustment_spec = adjustment_spec
        uses_combat = adjustment_spec is not None and adjustment_spec.method == "combat"
        is_centred = uses_combat or kind in ("tangent", VECTOR)
        self._raw_edges = edges = (
            self._compute_relative_edges() if is_centred else get_cohort_edges(graphs, kind)
        )
        if uses_combat:
            edges = Edges(self._adjustments[kind].adjust_values(edges.values, graphs))
        self._edges = self._reduce_edges(edges)
        if adjustment_spec and not uses_combat:
            self._edges = Residuals(self._edges, adjustment_spec)
        present_rows = self.outer_train[graphs.has_modality(outer_train)]
        self._mean_weights = np.zeros(len(graphs.pearson))  # the reference, as row weights
        if not is_centred:
            self._mean_weights[present_rows] = 1 / max(1, len(present_rows))
        self._products_with_mean = self._edges.gram @ self._mean_weights
        self._reference_squared_norm = self._products_with_mean @ self._mean_weights
        mean_squared_norm = self._edges.gram.diagonal()[present_rows].sum() / max(
            1, len(present_rows)
        )
        self.variance = mean_squared_norm - self._reference_squared_norm
        self.inverse_variance = (
            1 / self.variance if self.variance > 1e-12 * mean_squared_norm else 0.0
        )

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """The preprocessor that computes these features, unscaled, for a network."""
        return Preprocessor(self.graphs, {self.kind: self._reference}, self._adjustments)

    @property
    def column_count(self) -> int:
        """The width of the node features."""
        return self._reference.shape[-1]

    @property
    def covariate_design(self) -> np.ndarray:
        """The design matrix [outer_train, terms] of the covariate adjustment, if any."""
        return (
            self._adjustment_spec.design[self.outer_train]
            if self._adjustment_spec
            else np.zeros((len(self.outer_train), 0))
        )

    def compute_matrix(self, rows: Rows) -> np.ndarray:
        """Return the inner products [rows, outer_train]."""
        rows = np.asarray(rows, int)
        matrix = self._edges.gram[np.ix_(rows, self.outer_train)]
        matrix -= self._products_with_mean[rows, None]
        matrix -= self._products_with_mean[self.outer_train] - self._reference_squared_norm
        matrix *= self.inverse_variance * self.graphs.has_modality(rows)[:, None]
        matrix *= self.graphs.has_modality(self.outer_train)
        return matrix

    def compute_primal_weights(self, dual: np.ndarray) -> np.ndarray:
        """Convert `dual` [outer_train, ...] to weights [..., nodes, columns] on unscaled features."""
        row_weights = np.zeros((*dual.shape[1:], len(self._mean_weights)))
        row_weights[..., self.outer_train] = dual.T * self.graphs.has_modality(self.outer_train)
        row_weights -= row_weights.sum(-1, keepdims=True) * self._mean_weights
        return unflatten_weights(
            self._compute_edge_weights(row_weights * self.inverse_variance),
            self.kind,
            self.graphs.node_count,
        )

    @cached_property
    def _reference(self) -> np.ndarray:
        return features.fit_reference(self.graphs, self.kind, tuple(self.outer_train.tolist()))

    @cached_property
    def _adjustments(self) -> dict[str, Adjustment]:
        return (
            {self.kind: self._adjustment_spec.fit(self._raw_edges)} if self._adjustment_spec else {}
        )

    def _compute_relative_edges(self) -> Edges:
        matrices = features.compute_node_features(self.graphs, self.kind, self._reference)
        return Edges(flatten_features(matrices, self.kind))

    def _reduce_edges(self, edges: Edges) -> Edges:
        return edges

    def _compute_edge_weights(self, row_weights: np.ndarray) -> np.ndarray:
        return self._edges.compute_weighted_sums(row_weights)


class MeanEdgeKernel(EdgeKernel):
    """The kernel of one feature per recording: the mean of its edges."""

    def _reduce_edges(self, edges: Edges) -> Edges:
        return Edges(edges.values.mean(1, keepdims=True, dtype=float))

    def _compute_edge_weights(self, row_weights: np.ndarray) -> np.ndarray:
        pair_count = self.graphs.node_count * (self.graphs.node_count - 1) // 2
        return (super()._compute_edge_weights(row_weights) / pair_count).repeat(pair_count, -1)


def concatenate_designs(kernels: Sequence[EdgeKernel]) -> np.ndarray:
    return np.hstack([kernel.covariate_design for kernel in kernels])


def compute_joint_kernel(kernels: Sequence[EdgeKernel], rows: Rows) -> np.ndarray:
    """Return the kernel matrix of the concatenated features, with equal variance per kernel."""
    matrix = kernels[0].compute_matrix(rows)
    for kernel in kernels[1:]:
        matrix += kernel.compute_matrix(rows)
    matrix /= len(kernels)
    return matrix
