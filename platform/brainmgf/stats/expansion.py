"""Expand confound columns into candidate regression terms. Arrays are [rows, terms]."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from brainmgf.stats.columns import EMPTY, Column

_MAX_COSINE_COUNT = 8
_MAX_DISTINCT_NUMBERS = 50  # up to which a number may also be a code, such as a scanner's
_MAX_INTERACTION_TERMS = 64


@dataclass(frozen=True, eq=False)
class Candidate:
    """Terms that enter the confound model together.

    Args:
        names: of the columns that they come from.
        terms: those that are tested.
        is_primary: whether they are a column's simplest form, which needs the least evidence.
        main_effects: of an interaction, which enter with it.
    """

    names: tuple[str, ...]
    terms: np.ndarray
    is_primary: bool = False
    main_effects: tuple[np.ndarray, ...] = ()

    @cached_property
    def gram(self) -> np.ndarray:
        return self.terms.T @ self.terms


def expand_column(column: Column) -> Iterator[Candidate]:
    """Yield indicators for a category; for a number, its value, square and cosines of its rank."""
    names, main_effect = (column.name,), build_main_effect(column)
    yield Candidate(names, main_effect, is_primary=True)
    if not column.ordered:
        return
    is_present, row_count = column.strata != EMPTY, len(column.strata)
    if not is_present.all():
        yield Candidate(names, 1.0 * is_present[:, None], is_primary=True)
    ranks = np.sort(column.strata[is_present])
    distinct_count = len(np.unique(ranks))
    if distinct_count <= 2:
        return
    midranks = (ranks.searchsorted(column.strata) + ranks.searchsorted(column.strata, "right")) / 2
    cosine_count = min(_MAX_COSINE_COUNT, round(row_count ** (1 / 3)))
    angles = np.outer(np.pi * midranks / len(ranks), np.arange(1, cosine_count + 1))
    quadratic = np.hstack([main_effect, main_effect**2])
    yield Candidate(names, quadratic)
    yield Candidate(names, np.hstack([quadratic, np.cos(angles) * is_present[:, None]]))
    if distinct_count <= min(_MAX_DISTINCT_NUMBERS, row_count // 4):
        yield Candidate(names, _build_indicators(column.strata))


def expand_interaction(first: Column, second: Column) -> Iterator[Candidate]:
    """Yield the products of two main effects, unless the rows cannot support so many terms."""
    left, right = build_main_effect(first), build_main_effect(second)
    if 0 < left.shape[1] * right.shape[1] <= min(_MAX_INTERACTION_TERMS, len(left) // 4):
        products = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
        design = np.column_stack([np.ones(len(left)), left, right])
        residuals = products - design @ np.linalg.lstsq(design, products)[0]
        yield Candidate((first.name, second.name), residuals, main_effects=(left, right))


def find_step(column: Column, residuals: np.ndarray) -> Iterator[Candidate]:
    """Yield the threshold on a number that best explains `residuals`, as a scanner upgrade would."""
    order, row_count = np.argsort(column.strata, kind="stable"), len(residuals)
    sizes = np.arange(1, row_count)
    is_allowed = np.diff(column.strata[order]) > 0
    is_allowed &= np.minimum(sizes, row_count - sizes) >= max(3, row_count // 20)
    if is_allowed.any():
        gains = np.square(residuals[order].cumsum(0)[:-1]).sum(1) / (sizes * (row_count - sizes))
        threshold = column.strata[order[np.where(is_allowed, gains, -1).argmax()]]
        yield Candidate((column.name,), 1.0 * (column.strata > threshold)[:, None])


def build_main_effect(column: Column) -> np.ndarray:
    """Return indicators, or mean-imputed standardised values. Without `centres`, use ranks."""
    if not column.ordered:
        return _build_indicators(column.strata)
    is_present = column.strata != EMPTY
    values = np.take(column.centres, column.strata) if len(column.centres) else column.strata
    if not is_present.any() or not np.ptp(values[is_present]):
        return np.zeros((len(values), 0))
    standardised = (values - values[is_present].mean()) / values[is_present].std()
    return (standardised * is_present)[:, None]


def _build_indicators(codes: np.ndarray) -> np.ndarray:
    return 1.0 * (codes[:, None] == np.unique(codes)[1:])
