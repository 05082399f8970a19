"""Which label has the stronger connectivity: in each edge, each region and each pair of networks.

The store holds no recording, so the manifest has only this direction, as one byte per entry.
"""

import base64
import zlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from trainables.targets import Target

NO_DIRECTION = 255


def encode_directions(
    matrices: Iterable[np.ndarray], y_true: np.ndarray, target: Target, networks: list[str] | None
) -> str:
    """Return, compressed, the label with the highest mean for each edge, region and network pair.

    For a numeric target, 1 means that connectivity increases with it, and 0 that it decreases.
    """
    if target.class_count:
        weights = np.eye(target.class_count)[y_true]
        weights /= weights.sum(0).clip(1)
    else:
        weights = np.outer(y_true - y_true.mean(), [-1, 1])
    means = sum(np.multiply.outer(weight, m) for weight, m in zip(weights, matrices, strict=True))
    means = np.asarray(means) * (1 - np.eye(np.shape(means)[-1]))
    rows, columns = np.triu_indices(means.shape[-1], 1)
    parts = [
        means[:, rows, columns],
        means.sum(2),
        *([sum_network_pairs(means, networks)] if networks else []),
    ]
    values = np.hstack(parts)
    directions = np.where(np.ptp(values, axis=0) > 1e-9, values.argmax(0), NO_DIRECTION)
    return base64.b64encode(zlib.compress(directions.astype(np.uint8).tobytes())).decode()


def decode_directions(encoded: str, node_count: int) -> list[np.ndarray]:
    """Return the directions of the edges, of the regions, and of the network pairs."""
    directions = np.frombuffer(zlib.decompress(base64.b64decode(encoded)), np.uint8)
    return np.split(directions, np.cumsum([node_count * (node_count - 1) // 2, node_count]))


def sum_network_pairs(matrices: np.ndarray, networks: list[str]) -> np.ndarray:
    """Sum symmetric, zero-diagonal [..., nodes, nodes] into [..., pairs], counting each edge once.

    Pairs run along the upper triangle, with networks in the order in which they first appear.
    """
    codes, names = pd.factorize(pd.Series(networks))
    members = np.eye(len(names))[codes]
    rows, columns = np.triu_indices(len(names))
    return (members.T @ matrices @ members)[..., rows, columns] / (1 + (rows == columns))
