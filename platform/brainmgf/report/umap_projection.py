"""Call umap-learn. For a worker process only, since it sets numba's environment and decorator."""

import os
import pickle
import shutil
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import joblib
import numpy as np

from brainmgf.utils.files import get_cache_directory

NEIGHBOUR_COUNT, MIN_DISTANCE = 15, 0.1


def project_embeddings(embeddings: list[np.ndarray]) -> list[np.ndarray]:
    """Map each [recordings, width] to [recordings, 2]. Results are cached."""
    run_umap: Callable[[np.ndarray], np.ndarray] = _run_umap
    with suppress(OSError):  # a read-only cache only costs time
        run_umap = joblib.Memory(get_cache_directory() / "umap", verbose=0).cache(_run_umap)
    with warnings.catch_warnings(action="ignore"):  # they would reach the terminal
        return [run_umap(points) for points in embeddings]


def _run_umap(points: np.ndarray) -> np.ndarray:
    from sklearn.metrics import pairwise_distances

    # With precomputed distances, numba need not compile the neighbour search.
    model = _import_umap()(
        n_neighbors=min(NEIGHBOUR_COUNT, len(points) - 1),
        min_dist=MIN_DISTANCE,
        metric="precomputed",
        compatibility_layout=True,  # the optimiser of McInnes et al. 2018
        random_state=0,
    )
    distances = pairwise_distances(points)
    try:
        return model.fit_transform(distances)
    except EOFError, pickle.UnpicklingError:  # numba raises on a truncated cache file
        shutil.rmtree(os.environ["NUMBA_CACHE_DIR"], ignore_errors=True)
        return model.fit_transform(distances)


@cache
def _import_umap() -> Any:
    """Return the class `UMAP`, with its functions compiled on first call and cached on disk.

    A plain import compiles every function that has a signature, for over a minute.
    """
    os.environ["NUMBA_CACHE_DIR"] = str(get_cache_directory() / "numba")
    import numba
    from tqdm import tqdm

    tqdm.set_lock(
        threading.RLock()
    )  # the default lock would be reported as leaked when the pool ends
    njit: Callable[..., Any] = numba.njit

    def compile_lazily(*arguments: Any, **options: Any) -> Any:
        return njit(*filter(callable, arguments), **options | {"parallel": False, "cache": True})

    with patch.object(numba, "njit", compile_lazily):
        from umap import UMAP
    return UMAP
