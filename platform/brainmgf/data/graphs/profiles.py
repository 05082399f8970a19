"""Summaries of a study's graphs that detect out-of-distribution and duplicate recordings."""

from collections.abc import Sequence
from functools import cache
from typing import Self

import numpy as np
from pydantic import BaseModel

_SAMPLED_EDGE_COUNT, _FINGERPRINT_SIZE = 2048, 24
_MIN_MEDIAN_COUNT = 5
# Limits on the ratio of the edges' standard deviation to the study's, for a single recording and
# for the median. docs/new-recordings.md has the ratios of other sites and other modalities.
_MAX_SINGLE_SD_RATIO, _MAX_MEDIAN_SD_RATIO = 4.5, 2.5
# The study's template correlation from which a single recording, or the median, is tested.
_SINGLE_TEMPLATE_THRESHOLD, _MEDIAN_TEMPLATE_THRESHOLD, _MIN_CORRELATION_FRACTION = 0.45, 0.25, 0.25
_NEGATIVE_FRACTION, _NEGATIVE_COUNT = 0.02, 20  # of its edges, where the study had none
_MATCH_DISTANCE_RATIO = 0.2  # of the distance from a recording to the next one in the study
# A copy lies within this fraction of the distance to the nearest recordings that are no copies. That
# covers a matrix saved with two decimals, and is far below two sessions of one participant.
_COPY_DISTANCE_RATIO = 0.05
_MAX_INEXACT_COPIES = 3  # of one recording
# Root mean square difference from the original, over the standard deviation of its edges.
_MAX_COPY_ERROR, _MAX_FLOAT_ERROR = 0.1, 1e-5


class Profile(BaseModel):
    """Means and percentiles of one modality's edges. It holds no value of a single recording."""

    spread: tuple[float, float]  # the 5th and 95th percentile of the edges' standard deviation
    pattern: list[float] = []  # the template: the mean of the sampled edges
    likeness: float = 0  # the 5th percentile of a recording's correlation with the others' mean
    signed: bool = True  # whether any edge was negative

    @classmethod
    def from_edges(cls, edges: np.ndarray) -> Self:
        """Build the profile from the output of `sample_edges`."""
        low, high = np.quantile(edges.std(1), [0.05, 0.95])
        template_correlation = np.quantile(_correlate_rows(edges, edges.sum(0) - edges), 0.05)
        return cls(
            spread=_round_significant([low, high], 3),
            pattern=_round_significant(edges.mean(0), 3),
            likeness=round(template_correlation, 3),
            signed=bool((edges < 0).any()),
        )

    def describe_outliers(self, edges: np.ndarray) -> dict[int, str]:
        """Return, by row of `edges`, the reason why a recording is out of distribution."""
        (low, high), deviations = self.spread, edges.std(1)
        correlations = _correlate_rows(edges, np.array([self.pattern or np.zeros(edges.shape[1])]))
        min_correlation = _MIN_CORRELATION_FRACTION * self.likeness

        def is_out_of_range(deviations: np.ndarray, factor: float) -> np.ndarray:
            return (deviations < low / factor) | (deviations > high * factor)

        has_other_scale = is_out_of_range(deviations, _MAX_SINGLE_SD_RATIO)
        has_other_pattern = (correlations < min_correlation) & (
            self.likeness >= _SINGLE_TEMPLATE_THRESHOLD
        )
        if len(edges) >= _MIN_MEDIAN_COUNT:
            if is_out_of_range(np.median(deviations), _MAX_MEDIAN_SD_RATIO):
                has_other_scale = is_out_of_range(deviations, _MAX_MEDIAN_SD_RATIO)
            if (
                np.median(correlations) < min_correlation
                and self.likeness >= _MEDIAN_TEMPLATE_THRESHOLD
            ):
                has_other_pattern = correlations < min_correlation
        has_negative_edges = (edges < 0).sum(1) >= max(
            _NEGATIVE_COUNT, _NEGATIVE_FRACTION * edges.shape[1]
        )
        causes = {
            i: f"its edges correlate at most {max(0, correlations[i]):.2f} with the study's mean, and the study's own "
            f"{self.likeness:.2f} or more, so it seems to have other nodes, or another order of them"
            for i in np.flatnonzero(has_other_pattern).tolist()
        }
        causes |= dict.fromkeys(
            np.flatnonzero(has_negative_edges & (not self.signed)).tolist(),
            "it has negative edges, and the study had none, so it seems to be another measure",
        )
        return causes | {
            i: f"its edges have a standard deviation of {deviations[i]:.3f}, and the study's had "
            f"{low:.3f} to {high:.3f}, so it seems to be another modality or measure"
            for i in np.flatnonzero(has_other_scale).tolist()
        }


def sample_edges(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Return [recordings, edges] for a fixed sample, on which stored profiles and fingerprints rely."""
    sample = _sample_edge_indices(len(matrices[0]))
    return np.array([matrix[sample] for matrix in matrices], float)


def compute_fingerprints(edges: np.ndarray) -> list[list[float]]:
    """Return random projections of `edges`, which, unlike a digest, survive rounding and resaving."""
    return [_round_significant(sums, 4) for sums in _project_edges(edges)]


def find_copies(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Return an integer per matrix, equal for those that differ only by rounding or resaving."""
    codes, sizes = np.empty(len(matrices), int), np.array([*map(len, matrices)])
    for size in np.unique(sizes):
        indices = np.flatnonzero(sizes == size)
        edges = sample_edges([matrices[index] for index in indices.tolist()])
        codes[indices] = indices[_group_copies(edges)]
    return codes


def _group_copies(edges: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    edges, inverse = np.unique(edges, axis=0, return_inverse=True)
    if len(edges) < 2:
        return inverse
    # Standardised, so that one edge of a larger scale does not decide every distance.
    scales = edges.std(0)
    points = _project_edges(edges / np.where(scales > 0, scales, 1))
    distances, neighbours = KDTree(points).query(points, min(len(edges), _MAX_INEXACT_COPIES + 2))
    ratio = min(_COPY_DISTANCE_RATIO, 1e-9 ** (1 / edges.shape[1]))  # few edges agree by chance
    pairs = []
    for index, row in enumerate(edges):
        is_near = distances[index] <= ratio * distances[index, -1]
        errors = np.sqrt(np.square(edges[neighbours[index]] - row).mean(1))
        limits = np.where(is_near, _MAX_COPY_ERROR, _MAX_FLOAT_ERROR) * row.std()
        pairs += [(index, neighbour) for neighbour in neighbours[index, errors <= limits]]
    graph = coo_array((np.ones(len(pairs)), np.transpose(pairs)), shape=(len(edges), len(edges)))
    return connected_components(graph, directed=False)[1][inverse]


def match_fingerprints(edges: np.ndarray, study_fingerprints: list[list[float]]) -> dict[int, int]:
    """Return, by row of `edges`, the index of the matching entry of `study_fingerprints`, if any."""
    from scipy.spatial.distance import cdist

    study_distances, distances = (
        cdist(study_fingerprints, study_fingerprints),
        cdist(compute_fingerprints(edges), study_fingerprints),
    )
    # Two tasks may share a recording. With few edges, unrelated recordings are close by chance.
    nearest_distances = np.where(study_distances > 0, study_distances, study_distances.max()).min(1)
    limits = nearest_distances * min(_MATCH_DISTANCE_RATIO, 1e-9 ** (1 / edges.shape[1]))
    return {i: int(j) for i, j in enumerate(distances.argmin(1)) if distances[i, j] <= limits[j]}


def _project_edges(edges: np.ndarray) -> np.ndarray:
    return edges @ np.random.RandomState(0).normal(size=(edges.shape[1], _FINGERPRINT_SIZE))


@cache
def _sample_edge_indices(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(node_count, 1)
    indices = np.sort(np.random.RandomState(0).permutation(len(rows))[:_SAMPLED_EDGE_COUNT])
    return rows[indices], columns[indices]


def _correlate_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the correlation of each pair of rows, or 0 where one is constant."""
    first, second = (matrix - matrix.mean(1, keepdims=True) for matrix in (first, second))
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(1) / np.where(norms > 0, norms, 1)


def _round_significant(values: np.ndarray | list[float], digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]
