"""Baseline models: the prior, and regressions on the edges.

Each is fitted on the whole outer training set, and its validation predictions are out of fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from trainables.linear.edge_kernel import (
    EdgeKernel,
    MeanEdgeKernel,
    compute_joint_kernel,
    concatenate_designs,
)
from trainables.linear.kernel_ridge import compute_predictions
from trainables.linear.logistic import DualRegression, assign_cross_fit_folds
from trainables.nn.network import Batch, Output, SelfFitting
from trainables.preprocessing.adjustment import AdjustmentSpec
from trainables.types import VECTOR, Data, Fit, Graphs, Result, Settings, Split, Weights


@dataclass
class FittedRegression:
    """A recording's logits are `kernel @ dual + bias`."""

    dual: np.ndarray  # [outer_train, outputs]
    bias: np.ndarray  # [outputs]
    out_of_fold: np.ndarray  # logits, [outer_train, outputs]
    fitted_parameters: dict[str, float]


class Linear(SelfFitting):
    """scikit-learn's regression on the Pearson edges, or feature vectors, of all its modalities."""

    kernel_class = EdgeKernel

    def __init__(self, weight_shapes: Sequence[tuple[int, ...]], output_count: int) -> None:
        super().__init__()
        self.edges = nn.ParameterList(map(torch.zeros, weight_shapes))
        self.bias = nn.Parameter(torch.zeros(_get_logit_shape(output_count)))

    @classmethod
    def create_for_weights(
        cls, node_counts: dict[str, int], settings: Settings, weights: Weights
    ) -> Self:
        return cls(
            [weights[f"edges.{i}"].shape for i in range(len(node_counts))], settings["outputs"]
        )

    def forward(self, batch: Batch) -> Output:
        pairs = zip(batch.graphs.values(), self.edges, strict=True)
        return Output(sum((F.linear(g.x.flatten(1), w.flatten(-2)) for g, w in pairs), self.bias))

    @classmethod
    def get_feature_kind(cls, graphs: Graphs) -> str:
        return "centred" if graphs.vectors is None else VECTOR

    @classmethod
    def create_kernel(cls, graphs: Graphs, split: Split, settings: Settings) -> EdgeKernel:
        return cls.kernel_class(
            graphs,
            cls.get_feature_kind(graphs),
            split.outer_train,
            AdjustmentSpec.create_from_settings(graphs, split, settings),
        )

    @classmethod
    def fit_regression(
        cls, kernel: np.ndarray, fit: Fit, covariate_design: np.ndarray
    ) -> FittedRegression:
        """Fit on the outer training set's `kernel`, which is adjusted for `covariate_design`."""
        split, outer_train = fit.split, np.array(fit.split.outer_train)
        regression = DualRegression(kernel, split.labels[outer_train], split.target)
        strength, out_of_fold = regression.select_strength(
            assign_cross_fit_folds(split, outer_train, fit.seed), covariate_design
        )
        return FittedRegression(*regression.fit(strength), out_of_fold, {"C": strength})

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        split, shape = fit.split, _get_logit_shape(fit.split.target.output_count)
        kernels = [
            cls.create_kernel(data[modality], split, fit.settings) for modality in fit.modalities
        ]
        regression = cls.fit_regression(
            compute_joint_kernel(kernels, split.outer_train), fit, concatenate_designs(kernels)
        )
        weights = Weights(bias=regression.bias.astype(np.float32).reshape(shape))
        for i, (modality, kernel) in enumerate(zip(fit.modalities, kernels, strict=True)):
            matrices = kernel.compute_primal_weights(regression.dual / len(kernels))
            weights[f"edges.{i}"] = matrices.reshape(shape + matrices.shape[1:])
            weights |= kernel.preprocessor.get_state(modality)
        test_logits = compute_joint_kernel(kernels, split.test) @ regression.dual + regression.bias
        return Result(
            valid=compute_predictions(
                split.target, select_valid_rows(split, regression.out_of_fold)
            ).tolist(),
            test=compute_predictions(split.target, test_logits).tolist(),
            fitted_parameters=regression.fitted_parameters,
            weights=weights,
        )


class Tangent(Linear):
    @classmethod
    def get_feature_kind(cls, graphs: Graphs) -> str:
        return "tangent"


class GlobalMean(Linear):
    kernel_class = MeanEdgeKernel


class Chance(SelfFitting):
    """Predicts the outer training set's label frequencies, or its mean, for every recording."""

    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(_get_logit_shape(settings["outputs"])))

    def forward(self, batch: Batch) -> Output:
        return Output(self.bias.expand(len(next(iter(batch.graphs.values())).x), *self.bias.shape))

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        split, target = fit.split, fit.split.target
        prior = target.compute_prior(split.labels[list(split.outer_train)])
        return Result(
            valid=[target.compute_prior(split.labels[split.train]).tolist()] * len(split.valid),
            test=[prior.tolist()] * len(split.test),
            weights={"bias": np.array(target.convert_to_logits(prior), np.float32)},
        )


def select_valid_rows(split: Split, values: np.ndarray) -> np.ndarray:
    """Return the validation rows of `values`, which is in the order of `split.outer_train`."""
    indices = {row: i for i, row in enumerate(split.outer_train)}
    return values[[indices[row] for row in split.valid.tolist()]]


def _get_logit_shape(output_count: int) -> tuple[int, ...]:
    """Return the shape of one recording's logits."""
    return (output_count,) if output_count > 1 else ()
