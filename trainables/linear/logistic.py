"""scikit-learn's L2 regression for many more edges than recordings, with cross-validated strength."""

import warnings
from dataclasses import dataclass

import numpy as np

from trainables.folds import assign_folds
from trainables.linear.kernel_ridge import compute_predictions
from trainables.preprocessing.design_matrix import refit_adjustment
from trainables.targets import Target
from trainables.types import Split

STRENGTHS = np.logspace(-1, 3, 9)  # scikit-learn's C, for features whose variances sum to one
CROSS_FIT_FOLD_COUNT = 5
_ABSENT_LABEL_LOGIT = -30.0  # the logit of a label that is absent from the training rows


def assign_cross_fit_folds(split: Split, rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a fold index for each of `rows`, grouped by `split.groups` and stratified by label."""
    groups = split.groups[rows]
    strata = split.target.assign_strata(split.labels[rows])
    return assign_folds(strata, groups, min(CROSS_FIT_FOLD_COUNT, len(np.unique(groups))), [seed])


@dataclass
class LinearCoefficients:
    weights: np.ndarray  # [coordinates, outputs]
    bias: np.ndarray  # [outputs]


class DualRegression:
    """Regression on the outer training set's features, projected onto their span.

    The solution lies in that span, so it is exact and costs n x n instead of n x edges.
    It is logistic for classification, and least squares for regression.
    """

    def __init__(self, kernel: np.ndarray, y_true: np.ndarray, target: Target) -> None:
        self.y_true, self.target = y_true, target
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        mask = eigenvalues >= 1e-10 * eigenvalues[-1]
        roots = np.sqrt(eigenvalues[mask].clip(1e-30))
        self.coordinates = eigenvectors[:, mask] * roots
        self._to_dual = (
            eigenvectors[:, mask] / roots
            if eigenvalues[-1] > 0
            else np.zeros_like(self.coordinates)
        )

    def fit_path(
        self, x: np.ndarray, y_true: np.ndarray, strengths: np.ndarray
    ) -> list[LinearCoefficients]:
        """Return the coefficients for each of `strengths`. `x` holds rows of `coordinates`."""
        # The import takes a second, and prediction does not need it.
        from sklearn.linear_model import LogisticRegression, Ridge

        output_count = self.target.output_count
        if not self.target.class_count:
            ridges = (Ridge(1 / strength).fit(x, y_true) for strength in strengths)
            return [
                LinearCoefficients(ridge.coef_[:, None], np.array([ridge.intercept_]))
                for ridge in ridges
            ]
        model = LogisticRegression(solver="newton-cg", tol=1e-8, warm_start=True)
        path = [
            LinearCoefficients(np.zeros((x.shape[1], output_count)), np.zeros(output_count))
            for _ in strengths
        ]
        with warnings.catch_warnings(action="ignore"):  # line searches warn at the optimum
            for coefficients, strength in zip(path, strengths, strict=True):
                model.set_params(C=strength).fit(x, y_true)
                if output_count > 1:
                    coefficients.bias[np.setdiff1d(range(output_count), y_true)] = (
                        _ABSENT_LABEL_LOGIT
                    )
                # For two labels, scikit-learn returns only the second label's coefficients.
                columns = model.classes_[-len(model.coef_) :] if output_count > 1 else [0]
                coefficients.weights[:, columns], coefficients.bias[columns] = (
                    model.coef_.T,
                    model.intercept_,
                )
        return path

    def select_strength(
        self, fold_indices: np.ndarray, covariate_design: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the best strength, and its out-of-fold logits [outer_train, outputs].

        The adjustment for `covariate_design` [outer_train, terms] is refitted without each fold.
        """
        logits = np.empty((len(STRENGTHS), len(fold_indices), self.target.output_count))
        for fold in np.unique(fold_indices):
            is_held_out = fold_indices == fold
            x = refit_adjustment(self.coordinates, covariate_design, ~is_held_out)
            path = self.fit_path(x[~is_held_out], self.y_true[~is_held_out], STRENGTHS)
            logits[:, is_held_out] = [
                x[is_held_out] @ coefficients.weights + coefficients.bias for coefficients in path
            ]
        losses = [
            self.target.compute_loss(self.y_true, compute_predictions(self.target, strength_logits))
            for strength_logits in logits
        ]
        best_index = int(np.argmin(losses))
        return float(STRENGTHS[best_index]), logits[best_index]

    def fit(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        """Fit on every row, and return `dual` and `bias`. New logits are `kernel @ dual + bias`."""
        (coefficients,) = self.fit_path(self.coordinates.copy(), self.y_true, np.array([strength]))
        return self._to_dual @ coefficients.weights, coefficients.bias
