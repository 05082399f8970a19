"""The design matrix of the covariates, with each column centred on the outer training set."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trainables.types import Covariates

# An offset that is fitted on fewer participants would nearly reproduce their recordings.
MIN_PARTICIPANTS_PER_TERM = 3
_MISSING_CATEGORY = -1.0  # the category of a missing value
_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """Has a term per numeric covariate, per category, and per missing-value indicator.

    A value without a term is imputed with the outer training set's mean: a missing number, or a
    category that has too few participants there, or none.
    """

    table: np.ndarray  # [terms, 4]: covariate index, category (NaN if numeric), mean, scale

    @classmethod
    def fit(cls, covariates: Covariates, outer_train: np.ndarray, fit_rows: np.ndarray) -> Self:
        """Select the terms that `fit_rows`, which are some or all of `outer_train`, can support."""
        rows, participant_ids = [], covariates.participant_ids[fit_rows]
        for column, categories in enumerate(_encode_categories(covariates).T):
            common_categories = find_common_categories(categories[fit_rows], participant_ids)
            common_values = categories[outer_train][
                np.isin(categories[outer_train], common_categories)
            ]
            rows += [
                (column, c, (common_values == c).mean(), 1)
                for c in common_categories
                if len(common_categories) > 1
            ]
            numbers = covariates.values[:, column]
            if not covariates.categorical[column] and _has_enough_variation(
                numbers[fit_rows], participant_ids
            ):
                rows.append(
                    (
                        column,
                        np.nan,
                        np.nanmean(numbers[outer_train]),
                        1 / np.nanstd(numbers[outer_train]),
                    )
                )
        table = np.array(rows, float).reshape(-1, 4)
        design = cls(table).encode_covariates(covariates)[fit_rows]
        # Terms can jointly isolate a participant, as a site of four and a scanner of three do.
        if _has_isolated_participant(design, participant_ids):
            for term in range(len(table)):
                if _has_isolated_participant(
                    (design * table[:, 3].astype(bool))[:, : term + 1], participant_ids
                ):
                    table[term, 3] = 0
        return cls(table)

    def encode_covariates(self, covariates: Covariates) -> np.ndarray:
        """Return the matrix [recordings, terms]."""
        columns, _, means, scales = self.table.T
        values = covariates.values[:, columns.astype(int)]
        members = self.compute_membership(covariates)
        for column in np.unique(columns):
            categories = (columns == column) & ~np.isnan(self.table[:, 1])
            values[:, categories] = np.where(
                members[:, categories].any(1, keepdims=True), members[:, categories], np.nan
            )
        return np.nan_to_num((values - means) * scales)

    def compute_membership(self, covariates: Covariates) -> np.ndarray:
        """Return a mask [recordings, terms] of the recordings in each term's category."""
        return _encode_categories(covariates)[:, self.table[:, 0].astype(int)] == self.table[:, 1]


def find_common_categories(categories: np.ndarray, participant_ids: np.ndarray) -> list[float]:
    """Return the categories with at least `MIN_PARTICIPANTS_PER_TERM` participants."""
    return [
        c
        for c in np.unique(categories)
        if len({*participant_ids[categories == c]}) >= MIN_PARTICIPANTS_PER_TERM
    ]


def compute_least_squares_solver(design: np.ndarray) -> np.ndarray:
    """Return the matrix [terms, rows] that maps values to slopes, in a model with an intercept."""
    return np.linalg.pinv(design - design.sum(0) / max(1, len(design)), _TOLERANCE)


def compute_orthonormal_basis(design: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span `design` and the intercept."""
    vectors, singular_values, _ = np.linalg.svd(
        np.c_[np.ones(len(design)), design], full_matrices=False
    )
    return vectors[:, singular_values > _TOLERANCE * singular_values.max(initial=0)]


def refit_adjustment(values: np.ndarray, design: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values` [outer_train, features], with the adjustment refitted on `rows` only.

    Residuals sum to zero within a site, so without the refit the held-out rows would leak.
    """
    if not design.size:
        return values
    return values - (design - design[rows].mean(0)) @ (
        compute_least_squares_solver(design[rows]) @ values[rows]
    )


def _encode_categories(covariates: Covariates) -> np.ndarray:
    """Return category codes. A numeric covariate has two categories: missing and present."""
    is_missing = np.isnan(covariates.values)
    return np.where(
        is_missing, _MISSING_CATEGORY, np.where(covariates.categorical, covariates.values, 0)
    )


def _has_enough_variation(numbers: np.ndarray, participant_ids: np.ndarray) -> bool:
    is_present = ~np.isnan(numbers)
    differs_from_median = (
        is_present & (numbers != np.median(numbers[is_present])) if is_present.any() else is_present
    )
    return len({*participant_ids[differs_from_median]}) >= MIN_PARTICIPANTS_PER_TERM


def _has_isolated_participant(design: np.ndarray, participant_ids: np.ndarray) -> bool:
    """Return whether a linear combination of the terms is the indicator of one participant."""
    _, participant_indices, counts = np.unique(
        participant_ids, return_inverse=True, return_counts=True
    )
    vectors = compute_orthonormal_basis(design)
    sums = np.zeros((len(counts), vectors.shape[1]))
    np.add.at(sums, participant_indices, vectors)
    return bool((np.square(sums).sum(1) > counts * (1 - _TOLERANCE)).any())
