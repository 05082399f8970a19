"""Removes covariate effects from edges. The effects are fitted on the outer training set."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trainables.preprocessing.combat import estimate_shift_and_scale
from trainables.preprocessing.design_matrix import DesignMatrix, compute_least_squares_solver
from trainables.preprocessing.edges import Edges
from trainables.types import ADJUSTMENTS, Covariates, Graphs, Settings, Split, Weights

_STATE_KEYS = ("terms", "slopes", "centre", "shifts", "scales")


@dataclass(frozen=True)
class AdjustmentSpec:
    """The method and the rows for adjusting one modality. An adjustment has no other input."""

    graphs: Graphs
    method: str
    outer_train: tuple[int, ...]  # only the rows that have the modality
    fit_rows: tuple[int, ...]  # `outer_train`, or its rows with the label `adjust_on`

    @classmethod
    def create_from_settings(cls, graphs: Graphs, split: Split, settings: Settings) -> Self | None:
        """Return None if `settings` requests no adjustment."""
        if settings.get("adjust") not in ADJUSTMENTS:
            return None
        fit_rows = outer_train = np.array(split.outer_train, int)[
            graphs.has_modality(split.outer_train)
        ]
        if (label := settings.get("adjust_on")) is not None:
            fit_rows = outer_train[
                split.labels[outer_train] == get_covariates(graphs).labels.index(label)
            ]
        return cls(
            graphs, settings["adjust"], tuple(outer_train.tolist()), tuple(fit_rows.tolist())
        )

    @cached_property
    def terms(self) -> DesignMatrix:
        rows = (np.array(rows, int) for rows in (self.outer_train, self.fit_rows))
        return DesignMatrix.fit(get_covariates(self.graphs), *rows)

    @cached_property
    def design(self) -> np.ndarray:
        return _compute_design(self.terms, self.graphs)

    @cached_property
    def solver(self) -> np.ndarray:
        """The matrix [terms, recordings] that maps the recordings' values to slopes."""
        solver = np.zeros_like(self.design.T)
        solver[:, list(self.fit_rows)] = compute_least_squares_solver(
            self.design[list(self.fit_rows)]
        )
        return solver

    def fit(self, edges: Edges) -> "Adjustment":
        slopes = edges.compute_weighted_sums(self.solver)
        members = _compute_site_membership(self.terms, self.graphs)[list(self.fit_rows)]
        if self.method != "combat" or not members.size:
            return Adjustment(
                self.terms, *_convert_to_float32(slopes, *np.zeros((3, 0, slopes.shape[1])))
            )
        # The site terms come first. ComBat removes their effect instead of the regression.
        site_count, design = members.shape[1], self.design[list(self.fit_rows)]
        values = edges.values[list(self.fit_rows)] - design[:, site_count:] @ slopes[site_count:]
        residuals = values - design[:, :site_count] @ slopes[:site_count]
        centre, std = residuals.mean(0), residuals.std(0)
        is_varying = std > 1e-6 * std.max()
        shifts, scales = np.zeros_like(slopes[:site_count]), np.ones_like(slopes[:site_count])
        for site, in_site in enumerate(members.T):
            standardised = (values[in_site] - centre)[:, is_varying] / std[is_varying]
            shifts[site, is_varying], scales[site, is_varying] = estimate_shift_and_scale(
                standardised
            )
        shifts = np.where(is_varying, shifts * std, _compute_site_means(members, values) - centre)
        slopes[:site_count] = 0
        return Adjustment(self.terms, *_convert_to_float32(slopes, centre[None], shifts, scales))


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The fitted adjustment of one kind of edges. Only ComBat uses `centre`, `shifts` and `scales`."""

    terms: DesignMatrix
    slopes: np.ndarray  # [terms, pairs]
    centre: np.ndarray  # [1, pairs]
    shifts: np.ndarray  # [sites, pairs]
    scales: np.ndarray

    @classmethod
    def restore_state(cls, weights: Weights, name: str) -> Self | None:
        if f"adjust.terms.{name}" not in weights:
            return None
        table, *arrays = (weights[f"adjust.{key}.{name}"] for key in _STATE_KEYS)
        return cls(DesignMatrix(table), *arrays)

    def get_state(self, name: str) -> Weights:
        arrays = self.terms.table, self.slopes, self.centre, self.shifts, self.scales
        return {
            f"adjust.{key}.{name}": array for key, array in zip(_STATE_KEYS, arrays, strict=True)
        }

    def adjust_values(self, values: np.ndarray, graphs: Graphs) -> np.ndarray:
        """Return adjusted `values` [recordings, pairs] of `graphs`. Each row is adjusted independently."""
        adjusted, slopes = np.empty(values.shape, np.float32), self.slopes.astype(float)
        design = _compute_design(self.terms, graphs)
        for start in range(0, len(values), 64):  # in blocks, to avoid a full float64 copy
            rows = slice(start, start + 64)
            adjusted[rows] = values[rows] - design[rows] @ slopes
        members = _compute_site_membership(self.terms, graphs).T[: len(self.shifts)]
        for in_site, shift, scale in zip(members, self.shifts, self.scales, strict=True):
            adjusted[in_site] = self.centre + (adjusted[in_site] - self.centre - shift) / scale
        return adjusted


class Residuals(Edges):
    """The residuals of `edges` after covariate regression, computed on their Gram matrix."""

    def __init__(self, edges: Edges, spec: AdjustmentSpec) -> None:
        self._edges, self._design, self._solver = edges, spec.design, spec.solver

    @cached_property
    def gram(self) -> np.ndarray:
        rows = self._edges.gram - self._design @ (self._solver @ self._edges.gram)
        rows -= rows @ self._solver.T @ self._design.T
        return rows

    def compute_weighted_sums(self, row_weights: np.ndarray) -> np.ndarray:
        return self._edges.compute_weighted_sums(
            row_weights - row_weights @ self._design @ self._solver
        )


def get_covariates(graphs: Graphs) -> Covariates:
    if graphs.covariates is None:
        raise ValueError("this model needs the recordings' covariates, and was given none")
    return graphs.covariates


def _compute_design(terms: DesignMatrix, graphs: Graphs) -> np.ndarray:
    """Return the design matrix, with zero rows for recordings that lack the modality."""
    return (
        terms.encode_covariates(get_covariates(graphs))
        * graphs.has_modality(range(len(graphs.pearson)))[:, None]
    )


def _compute_site_membership(terms: DesignMatrix, graphs: Graphs) -> np.ndarray:
    """Return a mask [recordings, sites]. ComBat's site is the first covariate."""
    members = terms.compute_membership(get_covariates(graphs))[:, terms.table[:, 0] == 0]
    return members & graphs.has_modality(range(len(members)))[:, None]


def _compute_site_means(members: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (members / members.sum(0)).T @ values


def _convert_to_float32(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.ascontiguousarray(array, np.float32) for array in arrays]
