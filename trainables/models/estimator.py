"""A scikit-learn estimator on the Pearson edges, centred and scaled on the outer training set.

Its scores are calibrated on out-of-fold predictions, as in ridge. A linear estimator is stored as
edge weights, and any other with skops, which unlike pickle runs no code on loading.
"""

import pkgutil
import warnings
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trainables.linear.edge_kernel import concatenate_designs
from trainables.linear.kernel_ridge import compute_predictions, encode_targets, fit_calibration
from trainables.linear.logistic import LinearCoefficients, assign_cross_fit_folds
from trainables.models.controls import Linear, select_valid_rows
from trainables.nn.network import Batch, Output, SelfFitting
from trainables.preprocessing.design_matrix import refit_adjustment
from trainables.preprocessing.edges import flatten_features, unflatten_weights
from trainables.types import VECTOR, Data, Fit, Result, Settings, UnusableCheckpointError, Weights


class Estimator(SelfFitting):
    code: ClassVar[str]  # such as sklearn.svm:SVC
    scales: Tensor

    def __init__(self, estimator: Any, modality_count: int, output_count: int) -> None:
        super().__init__()
        self.estimator = estimator
        self.register_buffer("scales", torch.zeros(modality_count))
        self.slope = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.bias = nn.Parameter(torch.zeros(output_count, dtype=torch.float64))

    @classmethod
    def create_for_weights(
        cls, node_counts: dict[str, int], settings: Settings, weights: Weights
    ) -> Any:
        if not has_serialised_estimator(weights):
            return Linear.create_for_weights(node_counts, settings, weights)
        return cls(
            _deserialise_estimator(weights["estimator"].tobytes()),
            len(node_counts),
            settings["outputs"],
        )

    def forward(self, batch: Batch) -> Output:
        matrices = [graph.x.detach().cpu().numpy() for graph in batch.graphs.values()]
        x = _build_feature_matrix(matrices, self.scales.cpu().numpy())
        scores = self.bias.new_tensor(_compute_scores(self.estimator, x, len(self.bias)))
        return Output((self.slope * scores + self.bias).squeeze(1).float())

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        split, target, outer_train = fit.split, fit.split.target, np.array(fit.split.outer_train)
        kernels = [
            Linear.create_kernel(data[modality], split, fit.settings) for modality in fit.modalities
        ]
        node_counts = [kernel.graphs.node_count for kernel in kernels]
        # Each modality gets equal total variance, and the average feature has a variance of 1.
        feature_counts = [
            n if kernel.kind == VECTOR else n * (n - 1) // 2
            for kernel, n in zip(kernels, node_counts, strict=True)
        ]
        scales = np.sqrt(
            [kernel.inverse_variance * np.mean(feature_counts) for kernel in kernels]
        ).astype(np.float32)
        matrices = [kernel.preprocessor.compute_features(kernel.kind) for kernel in kernels]
        x = _build_feature_matrix(matrices, scales)
        target_mean, target_std = target.compute_scaling(split.labels[outer_train])
        y_true = split.labels if target.class_count else (split.labels - target_mean) / target_std

        def fit_estimator(edges: np.ndarray, rows: np.ndarray) -> Any:
            settings = {k: v for k, v in fit.settings.items() if k not in ("adjust", "adjust_on")}
            estimator = pkgutil.resolve_name(cls.code)(**settings)
            if "random_state" in estimator.get_params():
                estimator.set_params(random_state=fit.seed)
            return estimator.fit(edges, y_true[rows])

        fold_indices = assign_cross_fit_folds(split, outer_train, fit.seed)
        out_of_fold = np.empty((len(outer_train), target.output_count))
        with warnings.catch_warnings(record=True, action="default") as caught_warnings:
            for is_held_out in (fold_indices == fold for fold in np.unique(fold_indices)):
                adjusted = refit_adjustment(
                    x[outer_train], concatenate_designs(kernels), ~is_held_out
                )
                fold_estimator = fit_estimator(adjusted[~is_held_out], outer_train[~is_held_out])
                out_of_fold[is_held_out] = _compute_scores(
                    fold_estimator, adjusted[is_held_out], target.output_count
                )
            estimator = fit_estimator(x[outer_train], outer_train)
        slope, bias = np.array(target_std), np.array([target_mean])
        if target.class_count:
            mean, targets = out_of_fold.mean(0), encode_targets(target, split.labels[outer_train])
            slopes, biases = fit_calibration(target, (out_of_fold - mean)[None], targets[None])
            slope, bias = slopes.reshape(()), biases[0, 0] - slopes.item() * mean
        test_scores = _compute_scores(estimator, x[split.test], target.output_count)
        weights = Weights()
        for modality, kernel in zip(fit.modalities, kernels, strict=True):
            weights |= kernel.preprocessor.get_state(modality)
        if (
            coefficients := _extract_coefficients(estimator, x[outer_train], target.output_count)
        ) is None:
            weights.update(
                scales=scales, slope=slope, bias=bias, estimator=_serialise_estimator(estimator)
            )
        else:
            weights["bias"] = (slope * coefficients.bias + bias).astype(np.float32).squeeze()
            blocks = np.split(slope * coefficients.weights.T, np.cumsum(feature_counts)[:-1], 1)
            for i, (block, scale, kernel) in enumerate(zip(blocks, scales, kernels, strict=True)):
                unflattened = unflatten_weights(
                    scale * block, kernel.kind, kernel.graphs.node_count
                )
                weights[f"edges.{i}"] = unflattened if target.output_count > 1 else unflattened[0]
        return Result(
            valid=compute_predictions(
                target, select_valid_rows(split, slope * out_of_fold + bias)
            ).tolist(),
            test=compute_predictions(target, slope * test_scores + bias).tolist(),
            weights=weights,
            log_messages=sorted(
                {
                    f"{cls.code}: {warning.message}".splitlines()[0]
                    for warning in caught_warnings or ()
                }
            ),
        )


@cache
def create_estimator_class(code: str) -> type[Estimator]:
    return type("Estimator", (Estimator,), {"code": code})


def has_serialised_estimator(weights: Weights) -> bool:
    """Return whether `weights` holds a full estimator, which may contain training recordings.

    Support vectors and nearest neighbours are such recordings.
    """
    return "estimator" in weights


def _extract_coefficients(
    estimator: Any, x: np.ndarray, output_count: int
) -> LinearCoefficients | None:
    """Return the coefficients of `estimator` if they reproduce its scores on `x`, else None."""
    if not hasattr(estimator, "coef_") or np.size(estimator.coef_) != output_count * x.shape[1]:
        return None
    weights = np.reshape(estimator.coef_, (output_count, -1)).T
    scores = _compute_scores(estimator, x, output_count)
    offsets = scores - x @ weights
    is_linear = np.ptp(offsets, 0).max() <= 1e-6 * scores.std()
    return LinearCoefficients(weights, offsets.mean(0)) if is_linear else None


def _build_feature_matrix(matrices: list[np.ndarray], scales: np.ndarray) -> np.ndarray:
    # A graph has at least two nodes, so one column is a feature vector.
    blocks = [
        flatten_features(matrix, VECTOR if matrix.shape[-1] == 1 else "centred") * scale
        for matrix, scale in zip(matrices, scales, strict=True)
    ]
    return np.hstack(blocks)


def _compute_scores(estimator: Any, x: np.ndarray, output_count: int) -> np.ndarray:
    """Return [recordings, outputs]: decision values if available, else probabilities, else labels."""
    x = x.astype(float)
    if not hasattr(estimator, "classes_"):
        return estimator.predict(x).reshape(-1, 1)
    if hasattr(estimator, "decision_function"):
        raw_scores = estimator.decision_function(x)
        raw_scores = np.c_[-raw_scores, raw_scores] if raw_scores.ndim == 1 else raw_scores
    elif hasattr(estimator, "predict_proba"):
        raw_scores = estimator.predict_proba(x)
    else:
        raw_scores = 1.0 * (estimator.predict(x)[:, None] == estimator.classes_)
    # A label that was absent in training gets the lowest score.
    scores = np.minimum(raw_scores.min(1, keepdims=True), 0).repeat(max(2, output_count), 1)
    scores[:, estimator.classes_] = raw_scores
    return scores[:, -output_count:]


def _serialise_estimator(estimator: Any) -> np.ndarray:
    import skops.io

    return np.frombuffer(skops.io.dumps(estimator), np.uint8)


def _deserialise_estimator(content: bytes) -> Any:
    import skops.io

    types = skops.io.get_untrusted_types(data=content)
    if untrusted_types := [name for name in types if not _is_sklearn_class(name)]:
        raise UnusableCheckpointError(
            f"its checkpoint holds {', '.join(untrusted_types)}, which is not a class of this release of "
            "scikit-learn, so it was not loaded. Run the sweep into a new directory."
        )
    return skops.io.loads(content, trusted=types)


def _is_sklearn_class(name: str) -> bool:
    try:
        resolved = name.startswith("sklearn.") and pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return isinstance(resolved, type) and resolved.__module__.startswith("sklearn.")
