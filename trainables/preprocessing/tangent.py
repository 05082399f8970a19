"""The tangent space of covariance matrices at their Riemannian mean (Varoquaux et al. 2010)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainables.types import Graphs

# On the RMS entry of the mean tangent matrix. One more iteration follows, which gains a digit.
_TOLERANCE, _MAX_ITERATIONS = 1e-3, 30
_MIN_FLOAT32_SHRINKAGE = 0.02  # above this, float32 is accurate enough, and twice as fast


def compute_whitening(graphs: Graphs, rows: tuple[int, ...]) -> np.ndarray:
    """Return the inverse square root of the geometric mean of the covariances of `rows`."""
    covariance_sum = sum(
        (_compute_covariance(graphs, row) for row in rows[1:]), _compute_covariance(graphs, rows[0])
    )
    whitening = _map_eigenvalues(torch.rsqrt, covariance_sum / len(rows))
    step_size = 1.0
    previous_gradient = None
    for _ in range(_MAX_ITERATIONS):
        logs = (_compute_whitened_log(graphs, row, whitening) for row in rows)
        gradient = sum(logs, torch.zeros_like(whitening)) / len(rows)
        if previous_gradient is not None:
            # The Barzilai-Borwein step size needs a third of the iterations of a fixed one.
            ratio = (
                previous_gradient.square().sum()
                / (previous_gradient * (previous_gradient - gradient)).sum()
            )
            step_size = float(np.clip(step_size * float(ratio), 0.05, 1))
        whitening = _map_eigenvalues(torch.exp, -step_size / 2 * gradient) @ whitening
        previous_gradient = gradient
        if gradient.square().mean().sqrt() < _TOLERANCE:
            break
    return _map_eigenvalues(torch.sqrt, whitening.T @ whitening).contiguous().numpy()


def embed_recordings(graphs: Graphs, whitening: np.ndarray) -> np.ndarray:
    """Return every recording's tangent matrix, [recordings, nodes, nodes]."""
    embedded, whitener = np.zeros_like(graphs.pearson), torch.tensor(whitening)
    for row in np.flatnonzero(graphs.has_modality(range(len(embedded)))).tolist():
        embedded[row] = _compute_whitened_log(graphs, row, whitener).numpy()
    return embedded


def embed_on_device(device: torch.device, graphs: Graphs, whitening: np.ndarray) -> Tensor:
    """Return `embed_recordings`, up to rounding, computed in batches on `device`."""
    embedded = torch.zeros(graphs.pearson.shape, device=device)
    whitener = torch.tensor(whitening, dtype=torch.float64, device=device)
    for rows in torch.tensor(np.flatnonzero(graphs.has_modality(range(len(embedded))))).split(256):
        covariances = torch.stack([_compute_covariance(graphs, row) for row in rows.tolist()]).to(
            device
        )
        embedded[rows] = _map_eigenvalues(
            _compute_clamped_log, whitener @ covariances @ whitener.T
        ).float()
    return embedded


def compute_shrunk_logarithm(correlations: np.ndarray, shrinkage: float) -> np.ndarray:
    """Return the matrix logarithm of `correlations`, shrunk towards the identity by `shrinkage`."""
    matrix = torch.tensor(correlations)
    return _map_eigenvalues(
        lambda values: torch.log(values + shrinkage * (1 - values)), matrix
    ).numpy()


def _compute_covariance(graphs: Graphs, row: int) -> Tensor:
    """Return the Ledoit-Wolf covariance of the z-scored time series."""
    assert graphs.shrinkage is not None, "a connectivity matrix has no covariance"
    return torch.from_numpy(
        (1 - graphs.shrinkage[row]) * graphs.pearson[row].astype(float)
    ).fill_diagonal_(1)


def _compute_whitened_log(graphs: Graphs, row: int, whitening: Tensor) -> Tensor:
    covariance = _compute_covariance(graphs, row)
    if graphs.shrinkage is not None and graphs.shrinkage[row] > _MIN_FLOAT32_SHRINKAGE:
        covariance, whitening = covariance.float(), whitening.float()
    return _map_eigenvalues(_compute_clamped_log, whitening @ covariance @ whitening.T)


def _compute_clamped_log(values: Tensor) -> Tensor:
    return values.clamp(min=1e-7).log()


def _map_eigenvalues(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * function(values).unsqueeze(-2)) @ vectors.mT
