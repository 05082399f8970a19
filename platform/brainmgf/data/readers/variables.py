"""The variables of a .mat or .npz file, and the choice of the one that holds the recording."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from brainmgf.config.schema import MAX_NODES
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list, suggest_name

_MAX_DENSE_SIZE = 50_000_000  # values, which take 400 MB


def load_variables(path: Path) -> dict[str, Any]:
    """Return each variable by its dotted name. One that cannot be loaded safely is None."""
    if path.suffix.lower() == ".mat":
        from pymatreader import read_mat

        return _flatten_struct({k: v for k, v in read_mat(path).items() if not k.startswith("__")})
    with np.load(path) as archive:
        if {"format", "shape", "data"} <= {*archive}:
            from scipy.sparse import load_npz

            return {"data": load_npz(path)}
        return {name: _load_member(archive, name) for name in archive}


def select_variable(variables: dict[str, Any], name: str | None) -> Any:
    """Return the variable `name`, or else the only one that can be a recording."""
    candidates = {k: v for k, v in variables.items() if is_fieldtrip(v) or _count_axes(v)}
    if name:
        if name not in candidates:
            raise UnreadableFileError(f"it has no array {name}. {suggest_name(name, candidates)}")
        return candidates[name]
    recordings = {k: v for k, v in candidates.items() if is_fieldtrip(v)}
    candidates = (
        recordings or {k: v for k, v in candidates.items() if _count_axes(v) > 1} or candidates
    )
    if not candidates:
        raise UnreadableFileError(
            f"none of its variables ({format_truncated_list(variables)}) is an array of numbers or "
            "a FieldTrip recording. Save each recording in a file of its own."
        )
    if len(candidates) > 1:
        raise UnreadableFileError(
            f"it has several arrays ({format_truncated_list(candidates)}). Name one with "
            "`variable:`."
        )
    return next(iter(candidates.values()))


def densify_matrix(value: Any, stack_count: int | None = None) -> Any:
    """Return a sparse matrix as an array, after a check of its size, and anything else as it is."""
    if not _is_sparse(value):
        return value
    description = f"it is a sparse matrix of {' x '.join(map(str, value.shape))}"
    if value.ndim == 2 and min(value.shape) > MAX_NODES and stack_count not in value.shape:
        raise UnreadableFileError(
            f"{description}, and a graph may have {MAX_NODES} nodes. Parcellate it."
        )
    if math.prod(value.shape) > _MAX_DENSE_SIZE:
        raise UnreadableFileError(
            f"{description}, and at most {_MAX_DENSE_SIZE:,} values are made dense. Save a node x "
            "node matrix for each recording."
        )
    return value.toarray()


def is_fieldtrip(value: Any) -> bool:
    return isinstance(value, dict) and {"trial", "label"} <= value.keys()


def is_name_list(value: Any) -> bool:
    is_text = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return is_text and len({*value}) == len(value) > 0


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray")


def _count_axes(value: Any) -> int:
    """Return 0 for all but arrays of several numbers, and cell arrays of such arrays."""
    if isinstance(value, list):
        axis_count = min(map(_count_axes, value), default=0)
        return 3 if axis_count > 1 else axis_count  # vectors are more often coordinates than data
    is_numeric = (isinstance(value, np.ndarray) or _is_sparse(value)) and value.dtype.kind in "fiub"
    return sum(size != 1 for size in value.shape) if is_numeric else 0


def _load_member(archive: Any, name: str) -> Any:
    try:
        array = archive[name]
    except ValueError:  # Python objects, which could run code
        return None
    return array.astype(str).tolist() if array.dtype.kind in "SU" else array


def _flatten_struct(struct: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, value in struct.items():
        if isinstance(value, dict) and not is_fieldtrip(value):
            variables |= _flatten_struct(value, f"{prefix}{name}.")
        else:
            variables[prefix + name] = value
    return variables
