"""Sums over recordings with each unit left out in turn, without a units x recordings matrix."""

import numpy as np
from numpy.typing import ArrayLike


class LeaveOneOut:
    """Every method returns one value per unit, in the order of `unit_ids`.

    Args:
        units: the participant or family of each recording.
    """

    def __init__(self, units: ArrayLike) -> None:
        self.unit_ids, self._unit_indices = np.unique(units, return_inverse=True)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        unit_sums = self._sum_by_unit(values)
        return unit_sums.sum() - unit_sums

    def count_ordered_pairs(self, is_positive: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Count positive-negative pairs in which the positive ranks higher. A tie counts half."""
        is_negative = ~is_positive
        negatives_below = count_smaller_keys(ranks, is_negative)
        positives_above = count_smaller_keys(-ranks, is_positive)
        removed_counts = self._sum_by_unit(np.where(is_positive, negatives_below, positives_above))
        # Pairs inside a unit were removed twice. These keys sort by unit, then by rank.
        keys = self._unit_indices * (ranks.max(initial=0) + 1) + ranks
        negative_counts = self._sum_by_unit(is_negative)
        earlier_negatives = (negative_counts.cumsum() - negative_counts)[self._unit_indices]
        inside_counts = is_positive * (count_smaller_keys(keys, is_negative) - earlier_negatives)
        total = negatives_below[is_positive].sum()
        return total - removed_counts + self._sum_by_unit(inside_counts)

    def sum_precisions(self, is_positive: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Sum the precision at each positive's threshold. Rank 0 is the highest score.

        A unit's k-th recording starts a range of thresholds in which k recordings are missing
        from the counts, so one pair of prefix sums for each k serves all units.
        """
        positives = np.bincount(ranks, is_positive)
        hits, totals = positives.cumsum(), np.bincount(ranks).cumsum()
        order = np.lexsort((ranks, self._unit_indices))
        units, ranks, is_positive = self._unit_indices[order], ranks[order], is_positive[order]
        first_indices = units.searchsorted(units)
        removed_totals = np.arange(len(units)) - first_indices + 1
        removed_hits = is_positive.cumsum()
        removed_hits = removed_hits - (removed_hits - is_positive)[first_indices]
        is_last = np.diff(units, append=-1) != 0
        range_ends = np.where(is_last, len(totals), np.roll(ranks, -1))

        sums = np.r_[0, (positives * hits / totals).cumsum()][ranks[np.unique(first_indices)]]
        for removed_count in range(1, removed_totals.max(initial=0) + 1):
            selected = np.flatnonzero(removed_totals == removed_count)
            weights = positives / (totals - removed_count).clip(1)
            hit_sums, weight_sums = (
                prefix[range_ends[selected]] - prefix[ranks[selected]]
                for prefix in (np.r_[0, (weights * hits).cumsum()], np.r_[0, weights.cumsum()])
            )
            sums[units[selected]] += hit_sums - removed_hits[selected] * weight_sums

        # The ranges still hold a term for each positive of the removed unit.
        keys = units * len(totals) + ranks
        last_tied = keys.searchsorted(keys, "right") - 1
        removed_precisions = hits[ranks] - removed_hits[last_tied]
        removed_precisions /= (totals[ranks] - removed_totals[last_tied]).clip(1)
        return sums - np.bincount(units, is_positive * removed_precisions)

    def _sum_by_unit(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._unit_indices, values)


def count_smaller_keys(keys: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """For each key, count the smaller keys among `is_counted`. An equal key counts half."""
    counted = np.sort(keys[is_counted])
    return (counted.searchsorted(keys, "left") + counted.searchsorted(keys, "right")) / 2
