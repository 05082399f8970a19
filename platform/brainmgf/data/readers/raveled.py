"""Arrays with one axis of edges, as mne-connectivity returns them."""

import math
import re

import numpy as np

from brainmgf.config.schema import MAX_NODES, Modality
from brainmgf.data.readers import matrices
from brainmgf.data.readers.signal import UnreadableFileError

_BAND_NAME = re.compile(r"(?i)(?<![a-z])(delta|theta|alpha|beta|gamma|hz)(?![a-z])")
_MIN_NODE_COUNT = 4
_MAX_BAND_COUNT = 12
_MIN_PEAK_CONNECTIVITY = 0.01  # EEG in volts is within [-1, 1] too, but far smaller


def unravel_matrix(vector: np.ndarray, options: Modality) -> np.ndarray | None:
    """Return the square matrix of which `vector` is the raveled form, or None."""
    node_count = math.isqrt(len(vector))
    if node_count**2 != len(vector) or not 2 < node_count <= MAX_NODES:
        return None
    matrix = vector.reshape(node_count, node_count)
    if options.layout == "matrix" or _is_undirected(matrix):
        return matrix
    # 36 values are also the edges of 9 nodes, where a constant diagonal is a coincidence.
    is_directed = matrices.has_constant_diagonal(matrix) or matrices.is_nearly_symmetric(matrix)
    return matrix if is_directed and not _count_triangle_nodes(len(vector)) else None


def reject_edges_by_band(
    values: np.ndarray, axis_labels: list[list[str] | None], options: Modality
) -> None:
    """Raise if `values`, which would be read as a time series, can be edges x frequency bands."""
    if options.layout:
        return
    by_band = values if len(values) >= values.shape[1] else values.T
    edge_count, band_count = by_band.shape
    node_count = math.isqrt(edge_count)
    fix = "Save one band per file, and give each band a modality of its own."
    if node_count**2 == edge_count and node_count >= _MIN_NODE_COUNT:
        band_matrices = [band.reshape(node_count, node_count) for band in by_band.T if band.any()]
        if band_matrices and all(_is_undirected(m) or _has_zero_diagonal(m) for m in band_matrices):
            raise UnreadableFileError(
                f"its layout is edges x bands: {band_count} raveled {node_count} x {node_count} "
                f"connectivity matrices, as from mne-connectivity's get_data(). {fix}"
            )
    has_edge_count = node_count**2 == edge_count or _count_triangle_nodes(edge_count)
    if any(map(_has_band_names, axis_labels)) or (
        has_edge_count and options.nodes != band_count and _is_connectivity_range(by_band)
    ):
        raise UnreadableFileError(
            f"at {values.shape[0]} x {values.shape[1]}, its layout can be edges x bands as well as "
            f"a time series. If it holds connectivity: {fix[0].lower()}{fix[1:]} If it is a time "
            "series, set `layout: time_by_node` or `layout: node_by_time`."
        )


def _is_undirected(matrix: np.ndarray) -> bool:
    """Return whether `matrix` is symmetric, or has one empty triangle."""
    off_diagonal = np.nan_to_num(matrix - np.diag(matrix.diagonal()))
    has_empty_triangle = not (np.triu(off_diagonal).any() and np.tril(off_diagonal).any())
    return has_empty_triangle or matrices.is_symmetric(matrix)


def _has_zero_diagonal(matrix: np.ndarray) -> bool:
    is_zero = np.nan_to_num(matrix) == 0
    return bool(is_zero.diagonal().all() and is_zero.sum() == len(matrix))


def _count_triangle_nodes(edge_count: int) -> int:
    """Return the node count whose matrix has `edge_count` values above its diagonal, else 0."""
    node_count = (1 + math.isqrt(1 + 8 * edge_count)) // 2
    is_triangle = math.comb(node_count, 2) == edge_count and node_count >= _MIN_NODE_COUNT
    return node_count if is_triangle else 0


def _has_band_names(labels: list[str] | None) -> bool:
    """Return whether `labels` name distinct bands. Band power series (`Fz_alpha`) repeat them."""
    bands = [match[1].casefold() for label in labels or [] if (match := _BAND_NAME.search(label))]
    is_unique = len({*bands}) == len(bands) or {*bands} == {"hz"}
    return len(bands) > 1 and 2 * len(bands) > len(labels or []) and is_unique


def _is_connectivity_range(by_band: np.ndarray) -> bool:
    """Return whether the values are bounded as coherence or correlations are."""
    values = np.nan_to_num(by_band)
    if not _MIN_PEAK_CONNECTIVITY < np.abs(values).max() <= 1 + 1e-6:
        return False
    if (np.abs(values).max(0) == 1).all() and (values == 1).sum(0).max() <= 1:
        return False  # a series that was scaled by its maximum
    # A series of small amplitude is centred.
    is_centred = np.median(np.abs(values.mean(0)) - 0.25 * values.std(0)) <= 0
    is_exactly_centred = (np.abs(values.mean(0)) <= 0.01 * values.std(0)).all()
    return not is_centred or (values.shape[1] <= _MAX_BAND_COUNT and not is_exactly_centred)
