"""Converts the storage formats of a connectivity matrix to a full symmetric matrix."""

import math
from itertools import combinations

import numpy as np

from brainmgf.config.schema import MAX_NODES, Modality
from brainmgf.data.readers.signal import UnreadableFileError

_MAX_LONG_TABLE_COLUMNS = 12


def is_symmetric(matrix: np.ndarray) -> bool:
    off_diagonal = _zero_diagonal(matrix)  # Fisher's z is infinite on the diagonal
    scale = np.abs(off_diagonal[np.isfinite(off_diagonal)]).max()
    return np.allclose(off_diagonal, off_diagonal.T, rtol=0, atol=1e-4 * scale, equal_nan=True)


def is_nearly_symmetric(matrix: np.ndarray) -> bool:
    """Return whether asymmetry is small, as in tractography that is seeded from both regions."""
    upper_indices = np.triu_indices(len(matrix), 1)
    forward, backward = matrix[upper_indices], matrix.T[upper_indices]
    sums = forward + backward
    return bool(
        np.nansum(np.abs(forward - backward)) < 0.2 * np.nansum(np.abs(sums - np.nanmean(sums)))
    )


def has_constant_diagonal(matrix: np.ndarray) -> bool:
    return np.allclose(matrix.diagonal(), matrix[0, 0], rtol=1e-6, atol=0, equal_nan=True)


def mirror_triangle(matrix: np.ndarray) -> np.ndarray | None:
    """Return the symmetric matrix if one triangle of `matrix` is zero or NaN, else None."""
    for candidate in (matrix, matrix.T):
        upper_values = candidate[np.triu_indices(len(candidate), 1)]
        if np.nan_to_num(upper_values).any():
            continue
        if (
            np.isnan(upper_values).all()
            and len(np.unique(candidate.diagonal())) > len(candidate) / 2
        ):
            raise UnreadableFileError(
                "it is one triangle of a matrix, and its diagonal may or may not hold edges. "
                "Save the full matrix."
            )
        return np.tril(candidate) + np.tril(candidate, -1).T
    return None


def extract_leading_square(values: np.ndarray) -> np.ndarray | None:
    """Return the symmetric block of CONN's sources x targets, whose first targets are sources."""
    node_count = min(values.shape)
    square = values[:node_count, :node_count]
    if node_count < 4 or (np.abs(square[0] - square[:, 0]) > 1e-3 * np.abs(square[0])).any():
        return None
    if not (np.nan_to_num(_zero_diagonal(square)).any() and is_symmetric(square)):
        return None
    if max(values.shape) % node_count == 0 and is_symmetric(values[-node_count:, -node_count:]):
        raise UnreadableFileError(
            f"it holds {max(values.shape) // node_count} matrices, one after another. Save one to "
            "a file."
        )
    return square.copy()


def parse_edge_vector(vector: np.ndarray, options: Modality) -> np.ndarray:
    """Return the matrix of a vectorised triangle, in the inferred order or `options.layout`."""
    node_count = (1 + math.isqrt(1 + 8 * len(vector))) // 2
    if math.comb(node_count, 2) != len(vector) or not 3 < node_count <= MAX_NODES:
        raise UnreadableFileError(
            f"it is one line of {len(vector)} numbers, which is not a triangle of a matrix. Give a "
            "matrix, or a series of several nodes."
        )
    orders = [options.layout] if options.layout else ["upper_triangle", "lower_triangle"]
    if not orders[0].endswith("triangle"):
        raise UnreadableFileError("it is a vector of edges. Remove `layout:`, or name a triangle.")
    with_diagonal = [_unvectorize_triangle(vector, node_count - 1, order, 0) for order in orders]
    if options.nodes != node_count:
        # A sparse vector can have zeros at the diagonal's positions by chance.
        constant_diagonal = [m for m in with_diagonal if has_constant_diagonal(m)]
        constant_diagonal = [
            m
            for m in constant_diagonal
            if np.isclose(vector, m[0, 0], 1e-6, 0).sum() <= node_count - 1
        ]
        if len(constant_diagonal) == 1:
            return constant_diagonal[0]
    candidates = [_unvectorize_triangle(vector, node_count, order, 1) for order in orders]
    if options.nodes == node_count - 1:
        candidates = with_diagonal
    if len(candidates) == 1:
        return candidates[0]
    # A correlation matrix has no negative eigenvalue, but one with misordered edges does.
    min_eigenvalues = [np.linalg.eigvalsh(np.nan_to_num(matrix))[0] for matrix in candidates]
    if node_count >= 8 and max(min_eigenvalues) > -0.01 and min(min_eigenvalues) < -0.1:
        return candidates[np.argmax(min_eigenvalues)]
    raise UnreadableFileError(
        f"it is a vector of {len(vector)} edges, as {node_count} nodes have, and their order is "
        "ambiguous. For this modality set `layout: upper_triangle` if they run 1-2, 1-3, 1-4 "
        "(NumPy's triu_indices, squareform, MATLAB's tril), or `layout: lower_triangle` if they "
        "run 1-2, 1-3, 2-3 (nilearn, MATLAB's triu, R's upper.tri)."
    )


def parse_edge_list(
    values: np.ndarray, text_columns: list[list[str]]
) -> tuple[np.ndarray, list[str]] | None:
    """Return the matrix and the node names of an edge list, or None if the table is not long.

    A long table has a row for each pair of keys: two nodes, or a node and a time.
    """
    if values.shape[1] > _MAX_LONG_TABLE_COLUMNS or len(values) < 6:
        return None
    numeric_keys = {i: c for i, c in enumerate(values.T) if _is_key_candidate(c)}
    keys = dict(enumerate(map(np.array, text_columns), -len(text_columns))) | numeric_keys
    for (i, first_key), (j, second_key) in combinations(keys.items(), 2):
        if not _is_key_pair(first_key, second_key):
            continue
        value_columns = [c for k, c in enumerate(values.T) if k not in (i, j)]
        weights = [c for c in value_columns if not (np.diff(c) == 1).all()]  # not the row numbers
        if (
            _has_shared_values(first_key, second_key)
            and _is_edge_order(first_key, second_key)
            and len(weights) == 1
        ):
            return _build_adjacency_matrix(first_key, second_key, weights[0])
        raise UnreadableFileError(
            "it is a long table, with a row for each pair of nodes or for each node and time. Save "
            "it with a column for each node, or as an edge list of source, target and weight alone."
        )
    if values.shape[1] <= 2 and any(map(_is_grouping, keys.values())):
        raise UnreadableFileError(
            "it is a long table, with nodes one below another. Give each a column."
        )
    return None


def _is_key_candidate(column: np.ndarray) -> bool:
    """Return whether the values of `column` repeat, which a signal's first rows do not."""
    head = column[:10_000]
    return 1 < len(np.unique(head)) <= max(0.75 * len(head), 3) and not np.isnan(head).any()


def _is_key_pair(first_key: np.ndarray, second_key: np.ndarray) -> bool:
    """Return whether all pairs of keys are unique, although chance would produce duplicates."""
    (first_values, first_codes), (second_values, second_codes) = (
        np.unique(key, return_inverse=True) for key in (first_key, second_key)
    )
    sizes, row_count = (len(first_values), len(second_values)), len(first_key)
    if min(sizes) < 2 or len(np.unique(first_codes * sizes[1] + second_codes)) < row_count:
        return False
    if math.prod(sizes) <= 2 * row_count and max(sizes) < row_count:
        return True
    return _has_shared_values(first_key, second_key) and (
        _is_grouping(first_key) or _is_grouping(second_key)
    )


def _is_grouping(key: np.ndarray) -> bool:
    """Return whether the equal values of `key` are contiguous or repeat cyclically."""
    unique_count = len(np.unique(key))
    if not 2 < unique_count < len(key):
        return False
    return bool(
        np.sum(key[1:] != key[:-1]) == unique_count - 1
        or (key[unique_count:] == key[:-unique_count]).all()
    )


def _has_shared_values(first_key: np.ndarray, second_key: np.ndarray) -> bool:
    first_values, second_values = {*first_key.tolist()}, {*second_key.tolist()}
    return 2 * len(first_values & second_values) > max(len(first_values), len(second_values))


def _is_edge_order(first_key: np.ndarray, second_key: np.ndarray) -> bool:
    """Return False for a full grid of two different sizes, which is nodes x times."""
    sizes = len(np.unique(first_key)), len(np.unique(second_key))
    return sizes[0] == sizes[1] or sizes[0] * sizes[1] != len(first_key)


def _build_adjacency_matrix(
    sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    nodes = list(dict.fromkeys(np.column_stack([sources, targets]).ravel().tolist()))
    if len(nodes) > MAX_NODES:
        raise UnreadableFileError(
            f"it is an edge list of {len(nodes)} nodes, and the maximum is {MAX_NODES}."
        )
    if sources.dtype.kind == "f":
        nodes.sort()
    node_indices = {node: i for i, node in enumerate(nodes)}
    i, j = ([node_indices[node] for node in endpoints.tolist()] for endpoints in (sources, targets))
    matrix = np.zeros((len(nodes), len(nodes)))
    matrix[j, i] = weights
    matrix[i, j] = weights
    if not is_symmetric(matrix):
        raise UnreadableFileError(
            "it is an edge list whose two directions differ, and graphs must be undirected. "
            "List each pair of nodes once."
        )
    return matrix, [node if isinstance(node, str) else f"{node:.15g}" for node in nodes]


def _unvectorize_triangle(
    vector: np.ndarray, node_count: int, order: str, offset: int
) -> np.ndarray:
    is_upper = order == "upper_triangle"
    i, j = np.triu_indices(node_count, offset) if is_upper else np.tril_indices(node_count, -offset)
    matrix = np.eye(node_count)
    matrix[i, j] = matrix[j, i] = vector
    return matrix


def _zero_diagonal(matrix: np.ndarray) -> np.ndarray:
    return np.where(np.eye(len(matrix), dtype=bool), 0, matrix)
