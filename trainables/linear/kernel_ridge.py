"""Closed-form kernel ridge regression, for many label vectors at once.

Arrays of targets and scores are [label vectors, recordings, outputs].
"""

from dataclasses import dataclass

import numpy as np

from trainables.preprocessing.design_matrix import compute_orthonormal_basis
from trainables.targets import Target

PENALTIES = np.logspace(-3, 2, 11)  # for a kernel whose diagonal has a mean of one
# Per standard deviation of the scores. Noise in out-of-fold scores must not invert a model.
_MIN_SLOPE = 0.05
_PRIOR_PSEUDO_COUNT = 2  # pseudo-recordings at the prior, for a finite slope on separable data


@dataclass
class RidgeSolution:
    """A new recording's score, relative to the targets' mean, is `kernel @ dual`."""

    penalty: np.ndarray  # [label vectors]
    dual: np.ndarray
    held_out_scores: np.ndarray  # each recording's score from a fit without its participant


class KernelRidge:
    """Has an unpenalised intercept. One eigendecomposition serves every penalty and label vector.

    Args:
        kernel: [recordings, recordings], of centred features.
        participant_ids: Recordings with equal ids are left out together.
        covariate_design: [recordings, terms] that the features were adjusted for. The terms are
            unpenalised, which refits the adjustment without each participant, and they do not
            contribute to the scores.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        participant_ids: np.ndarray,
        covariate_design: np.ndarray | None = None,
    ) -> None:
        self._unpenalised_basis = basis = (
            compute_orthonormal_basis(covariate_design)
            if covariate_design is not None and covariate_design.size
            else None
        )
        # The shift makes the unpenalised directions the first eigenvectors, which are dropped.
        if basis is None:
            shifted, dropped_count = kernel - 1 / len(kernel), 1
        else:
            shifted, dropped_count = kernel - basis @ (basis.T @ kernel), basis.shape[1]
            shifted -= (shifted @ basis + basis) @ basis.T
        eigenvalues, eigenvectors = np.linalg.eigh(shifted)
        self.eigenvalues = eigenvalues[dropped_count:].clip(0)
        self.eigenvectors = eigenvectors[:, dropped_count:].copy()
        _, participant_indices, counts = np.unique(
            participant_ids, return_inverse=True, return_counts=True
        )
        order = np.argsort(participant_indices, kind="stable")
        # One array [participants, count] of rows for each distinct count of recordings per participant.
        self._participant_rows = [
            order[counts[participant_indices[order]] == count].reshape(-1, count)
            for count in np.unique(counts)
        ]

    def solve_targets(self, targets: np.ndarray) -> RidgeSolution:
        """Solve each label vector with the penalty of least leave-one-participant-out squared error."""
        label_vector_count, row_count, output_count = targets.shape
        centred = (targets - targets.mean(1, keepdims=True)).swapaxes(0, 1).reshape(row_count, -1)
        rotated = self.eigenvectors.T @ centred
        min_error, penalty = np.full(label_vector_count, np.inf), np.zeros(label_vector_count)
        dual, residuals = np.zeros((2, *centred.shape))
        for candidate in PENALTIES:
            candidate_dual, candidate_residuals = self._solve_with_penalty(rotated, candidate)
            error = np.square(candidate_residuals).sum(0).reshape(-1, output_count).sum(1)
            is_better = error < min_error * (1 - 1e-9)  # so that rounding does not break a tie
            min_error[is_better], penalty[is_better] = error[is_better], candidate
            np.copyto(dual, candidate_dual, where=is_better.repeat(output_count))
            np.copyto(residuals, candidate_residuals, where=is_better.repeat(output_count))
        # Leaving out a participant shifts the mean away from their target. Remove that bias.
        if self._unpenalised_basis is None:
            held_out = centred - residuals
            for rows in self._participant_rows:
                held_out[rows] += centred[rows].sum(1, keepdims=True) / (row_count - rows.shape[1])
        else:
            held_out = (
                self._compute_held_out_residuals(self.eigenvectors, self.eigenvectors @ rotated)
                - residuals
            )
        held_out[np.abs(held_out) < 1e-10 * np.abs(centred).max(0)] = 0
        dual, held_out = (
            a.reshape(row_count, -1, output_count).swapaxes(0, 1) for a in (dual, held_out)
        )
        return RidgeSolution(penalty, dual, held_out)

    def _solve_with_penalty(
        self, rotated: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the dual weights and the held-out residuals (Pahikkala et al. 2006)."""
        scaled = self.eigenvectors / (self.eigenvalues + penalty)
        dual = scaled @ rotated
        return dual, self._compute_held_out_residuals(scaled, dual)

    def _compute_held_out_residuals(self, scaled: np.ndarray, dual: np.ndarray) -> np.ndarray:
        residuals = np.empty_like(dual)
        for rows in self._participant_rows:
            block = scaled[rows] @ self.eigenvectors[rows].mT
            if self._unpenalised_basis is not None:  # the terms may fit a recording exactly
                block += 1e-13 * np.eye(rows.shape[1])
            residuals[rows] = np.linalg.inv(block) @ dual[rows]
        return residuals


def encode_targets(target: Target, y_true: np.ndarray) -> np.ndarray:
    """Return `y_true` as [..., recordings, outputs], even for a single output."""
    return target.encode_values(y_true).reshape(*y_true.shape, target.output_count)


def compute_predictions(target: Target, logits: np.ndarray) -> np.ndarray:
    """Convert `logits` [..., outputs] to predictions in the shape that `target` uses."""
    return target.convert_to_predictions(logits if target.output_count > 1 else logits[..., 0])


def fit_calibration(
    target: Target, scores: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the logits `slope * scores + bias` to held-out `scores` by maximum likelihood.

    Return `slope` [label vectors, 1, 1] and `bias` [label vectors, 1, outputs].
    """
    row_count = targets.shape[1]
    prior = targets.mean(1, keepdims=True)
    score_std = np.sqrt(np.square(scores).mean((1, 2), keepdims=True))
    score_std[score_std == 0] = np.inf
    scores = scores / score_std
    if not target.class_count:
        min_slope = _MIN_SLOPE * targets.std(1, keepdims=True)
        slope, bias = (scores * (targets - prior)).mean(1, keepdims=True), prior
    else:
        min_slope = np.full_like(score_std, _MIN_SLOPE)
        smoothed_targets = (row_count * targets + _PRIOR_PSEUDO_COUNT * prior) / (
            row_count + _PRIOR_PSEUDO_COUNT
        )
        slope, bias = _fit_logistic_calibration(
            target, scores, smoothed_targets, target.convert_to_logits(prior)
        )
    return np.maximum(slope, min_slope) / score_std, np.where(
        slope > min_slope, bias, target.convert_to_logits(prior)
    )


def _fit_logistic_calibration(
    target: Target, scores: np.ndarray, targets: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a logistic regression with one slope and a bias per output, by Newton's method."""
    output_count = scores.shape[-1]
    slope = np.zeros((len(scores), 1, 1))
    hessian = np.empty((len(scores), output_count + 1, output_count + 1))
    for _ in range(50):
        probabilities = target.convert_to_predictions(slope * scores + bias)
        # Of `probabilities` with respect to `slope`.
        derivatives = probabilities * (scores - (probabilities * scores).sum(2, keepdims=True))
        hessian[:, 0, 0] = (derivatives * scores).sum((1, 2))
        hessian[:, 0, 1:] = hessian[:, 1:, 0] = derivatives.sum(1)
        hessian[:, 1:, 1:] = (
            probabilities.sum(1, keepdims=True) * np.eye(output_count)
            - probabilities.mT @ probabilities
        )
        errors = probabilities - targets
        gradient = np.c_[(errors * scores).sum((1, 2)), errors.sum(1)]
        step = np.linalg.solve(hessian + 1e-6 * np.eye(output_count + 1), gradient[..., None]).mT
        step /= np.abs(step).max(2, keepdims=True).clip(1)  # steps overshoot on rare labels
        slope, bias = slope - step[..., :1], bias - step[..., 1:]
        if np.abs(step).max() < 1e-6:
            break
    return slope, bias
