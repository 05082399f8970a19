"""A cohort column in the form that the confound test reads and the manifest stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

EMPTY = -1  # the stratum of a missing value
_MIN_BIN_SIZE = 3


@dataclass(frozen=True, eq=False)
class Column:
    """An encoded column without raw values: a number becomes a rank and a standardised bin mean.

    Args:
        name: as shown to the user.
        strata: for each row, a category code or the rank among the distinct numbers.
        ordered: whether `strata` are ranks.
        centres: for each rank, the standardised mean of its bin. Empty in older manifests.
    """

    name: str
    strata: np.ndarray
    ordered: bool = False
    centres: Sequence[float] = ()

    @classmethod
    def from_categories(cls, name: str, codes: ArrayLike) -> Self:
        """A missing value needs a code too, and is a category like any other."""
        return cls(name, np.unique(codes, return_inverse=True)[1])

    @classmethod
    def from_numbers(cls, name: str, numbers: ArrayLike) -> Self:
        """NaN is a missing value. Each bin holds at least `_MIN_BIN_SIZE` rows."""
        numbers = np.asarray(numbers, float)
        is_present = np.isfinite(numbers)
        values, ranks, counts = np.unique(
            numbers[is_present], return_inverse=True, return_counts=True
        )
        strata = np.full(len(numbers), EMPTY)
        strata[is_present] = ranks
        if len(values) < 2:
            return cls(name, strata, ordered=True)
        bins = _assign_bins(counts)
        standardised = (values - numbers[is_present].mean()) / numbers[is_present].std()
        means = np.bincount(bins, counts * standardised) / np.bincount(bins, counts)
        return cls(name, strata, ordered=True, centres=means[bins].round(3).tolist())

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, strata=self.strata[rows])

    def determines_target(self, y_true: np.ndarray) -> bool:
        """Return whether each category, or each of a few numeric ranges, has one target value."""
        pairs = np.unique(np.column_stack([self.strata, y_true]), axis=0)  # sorted by stratum
        if len(pairs) > len(np.unique(self.strata)):
            return False
        if not self.ordered:
            return True
        values = pairs[pairs[:, 0] != EMPTY, 1]
        change_count = np.count_nonzero(np.diff(values))
        return len(values) == 0 or change_count == len(np.unique(values)) - 1 < len(y_true) // 4

    def group_rows(self, unit_count: int) -> np.ndarray:
        """Return a group for each row: its category, or one of sqrt(`unit_count`) quantile bands."""
        if not self.ordered:
            return self.strata
        ranks = np.sort(self.strata[self.strata != EMPTY])
        bands = ranks.searchsorted(self.strata) * max(2, isqrt(unit_count)) // max(1, len(ranks))
        return np.where(self.strata == EMPTY, EMPTY, bands)


def _assign_bins(counts: np.ndarray) -> np.ndarray:
    """Return a bin index for each rank, given the number of rows at each rank."""
    bins, bin_index, bin_size = np.empty(len(counts), int), 0, 0
    for rank, count in enumerate(counts):
        bins[rank] = bin_index
        bin_size += count
        if bin_size >= _MIN_BIN_SIZE:
            bin_index, bin_size = bin_index + 1, 0
    return bins.clip(max=max(0, bin_index - 1))  # an incomplete last bin joins the previous one
