"""Forward selection of the terms that could account for a score.

A term biases the test by the product of its associations with the target and with the score, so
it is selected on both. Given the target, the score of a true effect is unrelated to every column,
and such a study then loses little power to irrelevant columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from brainmgf.stats.columns import Column
from brainmgf.stats.estimates import ALPHA
from brainmgf.stats.expansion import Candidate, expand_column, expand_interaction, find_step
from brainmgf.stats.jackknife import GroundTruth

MAX_TARGET_P = 0.25
MAX_P_PRODUCT = 0.003
_MAX_PREDICTOR_P = 0.01  # with the target alone
_MAX_CATEGORY_COUNT = 200  # bounds the memory of the indicators
_MAX_INTERACTING_COLUMNS = 10
_FREE_COLUMN_COUNT = 5  # beyond which primary terms get a Bonferroni factor too
_MIN_COMPOSITE_COLUMN_COUNT = 8
_MIN_MULTIPLICITY = 3  # of terms that are not primary
_STEP_MULTIPLICITY = 5  # a step's threshold is itself searched for
_TOLERANCE = 1e-8


@dataclass(frozen=True)
class TermSelection:
    """The terms that `TermSelector` selected.

    Args:
        names: the columns that could account for the score, strongest evidence first.
        basis: orthonormal [rows, terms] that spans the intercept and the selected terms.
        is_supported: False if more terms are needed than the cohort can support.
    """

    names: list[str]
    basis: np.ndarray
    is_supported: bool


class TermSelector:
    """Selects among `columns` on `rows` of the cohort."""

    def __init__(
        self, columns: Sequence[Column], ground_truth: GroundTruth, rows: np.ndarray
    ) -> None:
        y_true, units = ground_truth.values[rows], ground_truth.units[rows]
        self._targets = ground_truth.target.encode_values(y_true).reshape(len(rows), -1)
        self._intercept = np.full((len(rows), 1), len(rows) ** -0.5)
        self._max_term_count = len(np.unique(units)) // 2
        columns = [
            subset for column in columns if np.ptp((subset := column.select_rows(rows)).strata)
        ]
        # Recordings of a unit that agree on the target and on the column count once.
        self._sample_sizes = {
            column.name: len({*zip(units, y_true, column.strata, strict=True)})
            for column in columns
        }
        is_wide = {
            column: not column.ordered and len(np.unique(column.strata)) > _MAX_CATEGORY_COUNT
            for column in columns
        }
        self._columns = [column for column in columns if not is_wide[column]]
        self._wide_names = [
            column.name
            for column in columns
            if is_wide[column] and self._test_wide_column(column) < _MAX_PREDICTOR_P
        ]
        self._candidates = [
            candidate for column in self._columns for candidate in expand_column(column)
        ]
        self._multiplicity = max(_MIN_MULTIPLICITY, len(self._columns))

    def find_predictors(self) -> list[str]:
        """Return the columns that predict the target, before any model is fitted."""
        evidence = self._test_columns(np.zeros((len(self._targets), 0)))
        return self._wide_names + [name for name, p in evidence.items() if p < _MAX_PREDICTOR_P]

    def select_terms(self, scores: np.ndarray) -> TermSelection:
        """Run the forward selection. `scores` is [rows, outputs]."""
        evidence = self._test_columns(scores)
        names = list(self._wide_names)
        by_name = {column.name: column for column in self._columns}
        pairs = list(combinations(list(evidence)[:_MAX_INTERACTING_COLUMNS], 2))
        candidates = self._weigh_candidates() | {
            candidate: _MIN_MULTIPLICITY * len(pairs)
            for first, second in pairs
            for candidate in expand_interaction(by_name[first], by_name[second])
        }
        candidates |= dict.fromkeys(self._build_composite(), 1)
        basis = self._intercept
        while basis.shape[1] - 1 <= self._max_term_count:
            p_products = self._test_candidates(candidates, basis, scores, with_steps=True)
            best = min(p_products, key=p_products.__getitem__, default=None)
            if best is None or p_products[best] >= MAX_P_PRODUCT:
                return TermSelection(list(dict.fromkeys(names)), basis, not self._wide_names)
            names += best.names
            candidates.pop(best, None)
            terms = np.hstack([*best.main_effects, best.terms])
            basis = np.hstack([basis, _orthonormalise(terms, basis)])
        return TermSelection(list(dict.fromkeys(names)), basis, is_supported=False)

    def _weigh_candidates(self) -> dict[Candidate, float]:
        primary = max(1, len(self._columns) / _FREE_COLUMN_COUNT)
        return {
            candidate: primary if candidate.is_primary else self._multiplicity
            for candidate in self._candidates
        }

    def _build_composite(self) -> Iterator[Candidate]:
        """Yield the sum of the columns' fits to the target, if more fit it than chance allows.

        Many weak confounds can supply a score although none is significant alone.
        """
        from scipy.special import bdtrc

        targets = _orthonormalise(self._targets, self._intercept)
        p_values = {
            candidate: _test_association(
                candidate, targets, self._intercept, self._sample_sizes[candidate.names[0]]
            )
            for candidate in self._candidates
            if candidate.is_primary
        }
        associated = [candidate for candidate, p in p_values.items() if p < MAX_TARGET_P]
        if len(p_values) < _MIN_COMPOSITE_COLUMN_COUNT or not associated:
            return
        if bdtrc(len(associated) - 1, len(p_values), MAX_TARGET_P) < ALPHA:
            associated.sort(key=p_values.__getitem__)
            bases = [_orthonormalise(candidate.terms, self._intercept) for candidate in associated]
            fit = np.sum([basis @ (basis.T @ targets) for basis in bases], 0)
            yield Candidate(tuple(candidate.names[0] for candidate in associated), fit)

    def _test_columns(self, scores: np.ndarray) -> dict[str, float]:
        """Return each column's smallest p product, in rising order."""
        evidence = dict.fromkeys((column.name for column in self._columns), 1.0)
        p_products = self._test_candidates(self._weigh_candidates(), self._intercept, scores)
        for candidate, p in p_products.items():
            evidence[candidate.names[0]] = min(evidence[candidate.names[0]], p)
        return dict(sorted(evidence.items(), key=lambda item: item[1]))

    def _test_candidates(
        self,
        multiplicities: dict[Candidate, float],
        basis: np.ndarray,
        scores: np.ndarray,
        with_steps: bool = False,
    ) -> dict[Candidate, float]:
        """Return multiplicity x p(target | basis) x p(scores | basis, target) for each candidate."""
        targets = _orthonormalise(self._targets, basis)
        with_targets = np.hstack([basis, targets])
        residuals = _orthonormalise(scores, with_targets)
        if with_steps:
            multiplicities = multiplicities | {
                step: _STEP_MULTIPLICITY * self._multiplicity
                for column in self._columns
                if column.ordered
                for step in find_step(column, residuals)
            }
        p_products = {}
        for candidate, multiplicity in multiplicities.items():
            sample_size = max(self._sample_sizes[name] for name in candidate.names)
            target_p = _test_association(candidate, targets, basis, sample_size)
            if target_p < MAX_TARGET_P:
                score_p = _test_association(candidate, residuals, with_targets, sample_size)
                # Rounding errors must not choose between two columns that are equivalent.
                p_products[candidate] = float(f"{multiplicity * target_p * score_p:.3g}")
        return p_products

    def _test_wide_column(self, column: Column) -> float:
        """Return `_test_association` with the target, from category sums instead of indicators."""
        codes = np.unique(column.strata, return_inverse=True)[1]
        targets, counts = _orthonormalise(self._targets, self._intercept), np.bincount(codes)
        trace = sum((np.bincount(codes, target) ** 2 / counts).sum() for target in targets.T)
        dimension = self._sample_sizes[column.name] - 1
        return _compute_pillai_p(trace, len(counts) - 1, targets.shape[1], dimension)


def _test_association(
    candidate: Candidate, responses: np.ndarray, basis: np.ndarray, sample_size: int
) -> float:
    """Return the p-value of `responses`, which are orthonormal to `basis`, on the candidate."""
    projections = basis.T @ candidate.terms
    variances, directions = np.linalg.eigh(candidate.gram - projections.T @ projections)
    is_new = variances > _TOLERANCE * len(basis)
    covariances = directions[:, is_new].T @ (candidate.terms.T @ responses)
    trace = (np.square(covariances).sum(1) / variances[is_new]).sum()
    dimension = sample_size - basis.shape[1]
    return _compute_pillai_p(trace, int(is_new.sum()), responses.shape[1], dimension)


def _compute_pillai_p(trace: float, term_count: int, response_count: int, dimension: int) -> float:
    """Return the p of Pillai's trace by the F approximation, which is exact for one response."""
    from scipy.special import betainc

    rank, degrees_of_freedom = min(term_count, response_count), term_count * response_count
    if rank * dimension <= degrees_of_freedom:
        return 1.0
    unexplained = np.clip(1 - trace / rank, 0, 1)
    return float(
        betainc((rank * dimension - degrees_of_freedom) / 2, degrees_of_freedom / 2, unexplained)
    )


def _orthonormalise(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span the residuals of `values` on `basis`."""
    centred = values - values.mean(0)
    centred = centred[:, np.ptp(values, axis=0) > 0]
    centred /= np.linalg.norm(centred, axis=0)
    vectors, sizes, _ = np.linalg.svd(centred - basis @ (basis.T @ centred), full_matrices=False)
    return vectors[:, sizes > 1e-6]
