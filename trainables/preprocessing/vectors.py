"""Feature vectors of recordings: band power, the filter bank, and vectors read from files.

Each kind is [recordings, nodes, columns], the shape of a network's node features. A recording's
vector is that array flattened, and depends on no other recording.
"""

from collections.abc import Sequence

import numpy as np

from trainables.types import BAND_POWER, FILTER_BANK, VECTOR, Graphs

BAND_SHRINKAGE = 0.03  # towards the mean variance: cleaned EEG is rank-deficient


def compute_features(graphs: Graphs, kind: str) -> np.ndarray:
    """Return [recordings, nodes, columns], with zeros for a recording that lacks the modality."""
    if kind == VECTOR:
        assert graphs.vectors is not None, "the modality has no feature vectors"
        return (
            graphs.vectors[..., None]
            * graphs.has_modality(range(len(graphs.vectors)))[:, None, None]
        )
    covariances = graphs.band_covariances
    assert covariances is not None, "the modality has no EEG recordings"
    recording_count, band_count, node_count, _ = covariances.shape
    compute, column_count = {
        BAND_POWER: (compute_log_power, band_count),
        FILTER_BANK: (compute_log_covariances, band_count * node_count),
    }[kind]
    features = np.zeros((recording_count, node_count, column_count), np.float32)
    for row in np.flatnonzero(graphs.has_modality(range(recording_count))):
        features[row] = compute(covariances[row])
    return features


def compute_log_power(covariances: np.ndarray) -> np.ndarray:
    """Return [nodes, bands] from one recording's `covariances` [bands, nodes, nodes].

    An isolated node has no power, and gets the mean log power of the other nodes.
    """
    power = covariances.diagonal(0, 1, 2).T.astype(float)
    has_power = power > 0
    log_power = np.log(power, out=np.zeros_like(power), where=has_power)
    return np.where(has_power, log_power, log_power.sum(0) / has_power.sum(0).clip(1))


def compute_log_covariances(covariances: np.ndarray) -> np.ndarray:
    """Return [nodes, bands * nodes]: the matrix logarithm of each band's shrunk covariance."""
    shrunk, nodes = (1 - BAND_SHRINKAGE) * covariances.astype(float), range(covariances.shape[1])
    power = np.exp(compute_log_power(covariances)).T
    shrunk[:, nodes, nodes] = (1 - BAND_SHRINKAGE) * power
    shrunk[:, nodes, nodes] += BAND_SHRINKAGE * power.mean(1, keepdims=True)
    eigenvalues, eigenvectors = np.linalg.eigh(shrunk)
    return np.hstack(list((eigenvectors * np.log(eigenvalues)[:, None]) @ eigenvectors.mT))


def fit_scaler(values: np.ndarray, kind: str, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return [2, features]: the mean of `values[rows]`, and the factor for each feature.

    Logarithms share a unit and keep it. A file's features may not, so they are z-scored.
    """
    if not len(rows):
        return np.zeros((2, values.shape[1]))
    mean = values[rows].mean(0, dtype=float)
    if kind != VECTOR:
        return np.stack([mean, np.ones_like(mean)]).astype(np.float32)
    deviation = values[rows].std(0, dtype=float)
    is_varying = deviation > 1e-12 * np.abs(mean)
    return np.stack([mean, np.divide(1, deviation, out=np.zeros_like(mean), where=is_varying)])
