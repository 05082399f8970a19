"""Kernel ridge regression on the logarithm of shrunk correlations, or on other features.

The logarithm does about as well as the tangent space and needs no reference, so one Gram matrix
serves every fold and permutation of a cohort.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trainables.linear.edge_kernel import compute_joint_kernel, concatenate_designs
from trainables.linear.kernel_ridge import (
    KernelRidge,
    RidgeSolution,
    compute_predictions,
    encode_targets,
    fit_calibration,
)
from trainables.models.controls import FittedRegression, Linear
from trainables.types import BAND_POWER, FILTER_BANK, Data, Fit, Graphs, Split

_MAX_TARGETS_PER_CHUNK = 250_000  # bounds the memory for many label vectors


class Ridge(Linear):
    @classmethod
    def get_feature_kind(cls, graphs: Graphs) -> str:
        return super().get_feature_kind(graphs) if graphs.shrinkage is None else "log"

    @classmethod
    def fit_regression(
        cls, kernel: np.ndarray, fit: Fit, covariate_design: np.ndarray
    ) -> FittedRegression:
        ridge = KernelRidge(kernel, fit.split.groups[list(fit.split.outer_train)], covariate_design)
        solution, bias = _solve_and_calibrate(ridge, fit.split, fit.split.labels[None])
        fitted_parameters = {"penalty": float(solution.penalty[0])}
        return FittedRegression(
            solution.dual[0], bias[0, 0], solution.held_out_scores[0] + bias[0], fitted_parameters
        )


class BandPower(Ridge):
    @classmethod
    def get_feature_kind(cls, graphs: Graphs) -> str:
        return BAND_POWER


class FilterBank(Ridge):
    @classmethod
    def get_feature_kind(cls, graphs: Graphs) -> str:
        return FILTER_BANK


def predict_labellings(
    data: Data,
    modalities: Sequence[str],
    split: Split,
    label_vectors: np.ndarray,
    adjust: str | None = None,
    valid_rows: Sequence[int] = (),
    model: type[Ridge] = Ridge,
) -> np.ndarray:
    """Return the predictions for one fold's test rows, with `model` refitted on each label vector.

    Args:
        data: The cohort's graphs.
        modalities: The modalities to use.
        split: The fold, which is the same for every label vector.
        label_vectors: [label vectors, recordings]. Each row replaces `split.labels`.
        adjust: The `adjust` setting. An adjustment with `adjust_on` depends on the labels, so it
            is not supported.
        valid_rows: Rows of the outer training set, whose out-of-fold predictions follow those of
            the test rows.
        model: The class that selects the features.

    Returns:
        [label vectors, rows], with a last axis of labels for a multiclass target.
    """
    kernels = [model.create_kernel(data[m], split, {"adjust": adjust}) for m in modalities]
    participant_ids = split.groups[list(split.outer_train)]
    ridge = KernelRidge(
        compute_joint_kernel(kernels, split.outer_train),
        participant_ids,
        concatenate_designs(kernels),
    )
    test_matrix, logits = compute_joint_kernel(kernels, split.test), []
    valid_indices = [split.outer_train.index(row) for row in valid_rows]
    chunk_size = max(
        1, _MAX_TARGETS_PER_CHUNK // (len(split.outer_train) * split.target.output_count)
    )
    for start in range(0, len(label_vectors), chunk_size):
        solution, bias = _solve_and_calibrate(
            ridge, split, label_vectors[start : start + chunk_size]
        )
        test_scores = np.tensordot(solution.dual, test_matrix, (1, 1)).mT
        logits.append(
            np.concatenate([test_scores, solution.held_out_scores[:, valid_indices]], 1) + bias
        )
    return compute_predictions(split.target, np.concatenate(logits))


predict_band_power = partial(predict_labellings, model=BandPower)
predict_filter_bank = partial(predict_labellings, model=FilterBank)


def _solve_and_calibrate(
    ridge: KernelRidge, split: Split, label_vectors: np.ndarray
) -> tuple[RidgeSolution, np.ndarray]:
    """Return the solution scaled to logits, and the bias to add to its scores."""
    targets = encode_targets(split.target, label_vectors[:, list(split.outer_train)])
    solution = ridge.solve_targets(targets)
    if not split.target.class_count:  # the scores are already in the target's units
        return solution, targets.mean(1, keepdims=True)
    slope, bias = fit_calibration(split.target, solution.held_out_scores, targets)
    return replace(
        solution, dual=solution.dual * slope, held_out_scores=solution.held_out_scores * slope
    ), bias
