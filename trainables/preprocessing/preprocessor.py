"""A modality's preprocessing state, fitted on the outer training set: references and adjustments.

The logarithm and the tangent embedding come first, since an adjusted matrix need not be positive
definite. The state is stored with a fit's weights, and contains no recording.
"""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np

from trainables.preprocessing import features
from trainables.preprocessing.adjustment import Adjustment, AdjustmentSpec, get_covariates
from trainables.preprocessing.design_matrix import DesignMatrix
from trainables.preprocessing.edges import (
    Edges,
    build_symmetric_matrices,
    extract_upper_triangles,
    flatten_features,
)
from trainables.types import (
    FITTED_FEATURE_KINDS,
    VECTOR_KINDS,
    Data,
    Fit,
    Graphs,
    Settings,
    Split,
    Weights,
)

ADJACENCY = "adjacency"
COVARIATES = "covariates"  # the feature kind of the design matrix, [recordings, 1, terms]


@dataclass(frozen=True)
class Preprocessor:
    """Instances are equal if they have the same `graphs` and the same fitted state."""

    graphs: Graphs
    references: Weights = field(compare=False)  # by feature kind
    adjustments: dict[str, Adjustment] = field(compare=False)  # by feature kind, or ADJACENCY
    _digest: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        digest = hashlib.sha1()
        for name, array in self.get_state("").items():
            digest.update(name.encode() + array.tobytes())
        object.__setattr__(self, "_digest", digest.digest())

    @classmethod
    def fit(cls, graphs: Graphs, split: Split, settings: Settings) -> Self:
        """Fit the preprocessing that a network with `settings` needs."""
        kind, references, adjustments = settings.get("features", "pearson"), {}, {}
        if kind in FITTED_FEATURE_KINDS:
            references[kind] = features.fit_reference(graphs, kind, split.outer_train)
        if spec := AdjustmentSpec.create_from_settings(graphs, split, settings):
            if kind != "identity":
                adjustments[kind] = _fit_feature_adjustment(spec, kind)
            if (edges := get_edge_kind(settings)) != "none":
                adjustments[ADJACENCY] = _fit_adjacency_adjustment(
                    spec, _get_unshuffled_kind(edges)
                )
        return cls(graphs, references, adjustments)

    @classmethod
    def restore_state(cls, graphs: Graphs, modality: str, weights: Weights) -> Self:
        """Restore the output of `get_state`, for the same `graphs` or new ones."""
        names = {
            k: f"{k}.{modality}" for k in (*FITTED_FEATURE_KINDS, COVARIATES, "pearson", ADJACENCY)
        }
        adjustments = {
            kind: Adjustment.restore_state(weights, name) for kind, name in names.items()
        }
        return cls(
            graphs,
            {
                kind: weights[names[kind]]
                for kind in (*FITTED_FEATURE_KINDS, COVARIATES)
                if names[kind] in weights
            },
            {kind: adjustment for kind, adjustment in adjustments.items() if adjustment},
        )

    def get_state(self, modality: str) -> Weights:
        state = {f"{kind}.{modality}": reference for kind, reference in self.references.items()}
        for kind, adjustment in self.adjustments.items():
            state |= adjustment.get_state(f"{kind}.{modality}")
        return state

    def compute_features(self, kind: str) -> np.ndarray:
        """Return [recordings, nodes, columns]."""
        if kind == COVARIATES:
            design = DesignMatrix(self.references[kind]).encode_covariates(
                get_covariates(self.graphs)
            )
            return np.c_[np.ones(len(design)), design][:, None].astype(np.float32)
        if kind in self.adjustments:
            return _apply_adjustment(self, kind, kind)
        return features.compute_node_features(self.graphs, kind, self.references.get(kind))

    def compute_adjacency(self, kind: str) -> np.ndarray:
        """Return [recordings, nodes, nodes], before thresholding."""
        if ADJACENCY in self.adjustments:
            return _apply_adjustment(self, ADJACENCY, kind)
        return features.get_edge_weights(self.graphs, kind)

    def get_cutoffs(self, kind: str, density: float) -> np.ndarray:
        if ADJACENCY in self.adjustments:
            return _get_adjusted_cutoffs(self, kind, density)
        return features.get_cutoffs(self.graphs, kind, density)


def fit_preprocessor_state(data: Data, fit: Fit) -> Weights:
    """Return the merged state of each modality's `Preprocessor`, unless `fit` already has it."""
    if fit.preprocessor_state is not None:
        return fit.preprocessor_state
    preprocessors = {m: Preprocessor.fit(data[m], fit.split, fit.settings) for m in fit.modalities}
    return {
        name: array
        for m, preprocessor in preprocessors.items()
        for name, array in preprocessor.get_state(m).items()
    }


def get_edge_kind(settings: Settings) -> str:
    return settings.get("edges", "partial" if "density" in settings else "none")


def _get_unshuffled_kind(kind: str) -> str:
    return "partial" if kind == "shuffled" else kind


@lru_cache(maxsize=32)
def _fit_feature_adjustment(spec: AdjustmentSpec, kind: str) -> Adjustment:
    reference = (
        features.fit_reference(spec.graphs, kind, spec.outer_train)
        if kind in FITTED_FEATURE_KINDS
        else None
    )
    matrices = features.compute_node_features(spec.graphs, kind, reference)
    return spec.fit(Edges(extract_upper_triangles(matrices)))


@lru_cache(maxsize=32)
def _fit_adjacency_adjustment(spec: AdjustmentSpec, kind: str) -> Adjustment:
    return spec.fit(Edges(extract_upper_triangles(features.get_edge_weights(spec.graphs, kind))))


@lru_cache(maxsize=4)
def _apply_adjustment(preprocessor: Preprocessor, adjustment_key: str, kind: str) -> np.ndarray:
    graphs = preprocessor.graphs
    if adjustment_key == ADJACENCY:
        raw = features.get_edge_weights(graphs, _get_unshuffled_kind(kind))
    else:
        raw = features.compute_node_features(graphs, kind, preprocessor.references.get(kind))
    values = preprocessor.adjustments[adjustment_key].adjust_values(
        flatten_features(raw, kind), graphs
    )
    if kind in VECTOR_KINDS:
        return values.reshape(raw.shape)
    matrices = build_symmetric_matrices(values, graphs.node_count)
    node_indices = np.arange(graphs.node_count)
    matrices[:, node_indices, node_indices] = raw[:, node_indices, node_indices]
    return features.shuffle_edges(matrices, raw) if kind == "shuffled" else matrices


@lru_cache(maxsize=32)
def _get_adjusted_cutoffs(preprocessor: Preprocessor, kind: str, density: float) -> np.ndarray:
    return features.compute_cutoffs(preprocessor.compute_adjacency(kind), density)
