"""Rescale a matrix of other values to the range of correlations, using only that recording."""

import numpy as np

from brainmgf.data.readers.signal import UnreadableFileError

STEPS = {
    "log": "brought to scale as log(1 + x), divided by each matrix's largest value",
    "correlation": "scaled from covariances to correlations",
}
_MIN_PEAK_WEIGHT, _MAX_PEAK_WEIGHT = (
    1e-3,
    10,
)  # the strongest edge among correlations or their Fisher z


def infer_scale(edges: np.ndarray, diagonal: np.ndarray) -> str:
    """Return `none`, `log` or `correlation` for a matrix whose diagonal is zeroed in `edges`."""
    peak_weight = np.abs(edges).max()
    if peak_weight > 1 and edges.min() >= 0 and not (edges % 1).any():
        return "log"
    is_in_range = _MIN_PEAK_WEIGHT <= peak_weight <= _MAX_PEAK_WEIGHT
    if not (is_in_range and _is_placeholder(diagonal)) and _is_covariance(edges, diagonal):
        return "correlation"
    return "none" if is_in_range else "log"


def scale_edges(edges: np.ndarray, diagonal: np.ndarray, scale: str) -> np.ndarray:
    if scale == "log":
        logs = np.sign(edges) * np.log1p(np.abs(edges))
        return logs / np.abs(logs).max()
    if scale == "correlation":
        if not (np.isfinite(diagonal) & (diagonal > 0)).all():
            raise UnreadableFileError(
                "its diagonal holds no variances. Remove `scale: correlation`."
            )
        return edges / np.sqrt(np.outer(diagonal, diagonal))
    return edges


def _is_placeholder(diagonal: np.ndarray) -> bool:
    """Return whether `diagonal` is constant, or the Fisher z of correlations that round to 1."""
    low, high = diagonal.min(), diagonal.max()
    return bool(np.isclose(low, high, rtol=1e-3, atol=0) or (7 < low <= high < min(19, 1.2 * low)))


def _is_covariance(edges: np.ndarray, diagonal: np.ndarray) -> bool:
    if not (np.isfinite(diagonal) & (diagonal > 0)).all():
        return False
    correlations = scale_edges(edges, diagonal, "correlation") + np.eye(len(edges))
    # Rounding in a text file leaves small negative eigenvalues.
    return bool(np.abs(correlations).max() < 1.01 and np.linalg.eigvalsh(correlations)[0] > -0.05)
