"""A baseline without imaging data: a regression on the covariates alone."""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from trainables.linear.kernel_ridge import compute_predictions
from trainables.models.controls import Linear, select_valid_rows
from trainables.nn.network import Batch, Output, SelfFitting
from trainables.preprocessing.adjustment import get_covariates
from trainables.preprocessing.design_matrix import DesignMatrix
from trainables.preprocessing.preprocessor import COVARIATES, Preprocessor
from trainables.types import Data, Fit, Result, Settings, Weights


class CovariatesAlone(SelfFitting):
    """Its features are an intercept and the design matrix, which replace every modality's graph."""

    def __init__(self, output_count: int, term_count: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.zeros(output_count, term_count))

    @classmethod
    def create_for_weights(
        cls, node_counts: dict[str, int], settings: Settings, weights: Weights
    ) -> Self:
        return cls(*weights["slopes"].shape)

    def forward(self, batch: Batch) -> Output:
        return Output(F.linear(next(iter(batch.graphs.values())).x[:, 0], self.slopes).squeeze(1))

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        split = fit.split
        outer_train = np.array(fit.split.outer_train)
        graphs = data[fit.modalities[0]]
        design_matrix = DesignMatrix.fit(get_covariates(graphs), outer_train, outer_train)
        design = design_matrix.encode_covariates(get_covariates(graphs))
        scaled = design[outer_train] / (design[outer_train].var(0).sum() or 1)
        regression = Linear.fit_regression(
            design[outer_train] @ scaled.T, fit, np.zeros((len(outer_train), 0))
        )
        slopes = scaled.T @ regression.dual
        weights = {"slopes": np.ascontiguousarray(np.c_[regression.bias, slopes.T], np.float32)}
        for modality in fit.modalities:
            weights |= Preprocessor(
                data[modality], {COVARIATES: design_matrix.table}, {}
            ).get_state(modality)
        return Result(
            valid=compute_predictions(
                split.target, select_valid_rows(split, regression.out_of_fold)
            ).tolist(),
            test=compute_predictions(
                split.target, design[split.test] @ slopes + regression.bias
            ).tolist(),
            fitted_parameters=regression.fitted_parameters,
            weights=weights,
        )
