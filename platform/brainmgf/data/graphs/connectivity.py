"""The two matrices of a recording: Pearson and partial correlations."""

import numpy as np


def find_varying_columns(series: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of [samples, nodes] that vary by more than rounding error."""
    high, low = series.max(0), series.min(0)
    return high - low > 1e-12 * np.maximum(np.abs(high), np.abs(low))


def compute_correlations(series: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return Pearson correlations, partial correlations and the shrinkage of [samples, nodes].

    Constant nodes are isolated. Partial correlations invert the Ledoit-Wolf covariance of the
    z-scored series: filtered BOLD and cleaned EEG are rank-deficient, so the unregularised inverse
    would be noise.
    """
    is_varying = find_varying_columns(series)
    z_scores = series if is_varying.all() else series[:, is_varying]
    z_scores = z_scores - z_scores.mean(0)
    sample_count, node_count = z_scores.shape
    z_scores /= np.sqrt(np.einsum("tn,tn->n", z_scores, z_scores) / sample_count)
    covariance = z_scores.T @ z_scores / sample_count
    # Ledoit and Wolf (2004), in one pass over the series where scikit-learn takes three products.
    energy = np.einsum("tn,tn->t", z_scores, z_scores)
    noise = (energy @ energy / sample_count - np.sum(covariance**2)) / sample_count
    signal = np.sum((covariance - np.eye(node_count)) ** 2)
    shrinkage = float(np.clip(noise / signal, 1e-8, 1)) if signal > 0 else 1.0
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * np.eye(node_count))
    scale = np.sqrt(np.diag(precision))
    partial = -precision / np.outer(scale, scale)
    return (
        expand_to_all_nodes(covariance, is_varying),
        expand_to_all_nodes(partial, is_varying),
        shrinkage,
    )


def expand_to_all_nodes(matrix: np.ndarray, node_mask: np.ndarray) -> np.ndarray:
    """Return a symmetric float32 matrix with a unit diagonal, and zeros outside `node_mask`."""
    expanded = np.zeros((len(node_mask), len(node_mask)), np.float32)
    index = (
        ... if node_mask.all() else np.ix_(node_mask, node_mask)
    )  # the first is five times as fast
    expanded[index] = (matrix + matrix.T) / 2
    np.fill_diagonal(expanded, 1)
    return expanded
