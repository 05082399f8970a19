"""Matches the slices of an array of many recordings to the rows of the cohort."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from brainmgf.data.readers.matrices import is_symmetric
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.table.ids import normalize_id
from brainmgf.errors import format_truncated_list

_ID_VARIABLE = re.compile(
    r"(?i)(.*\.)?((sub(j|ject)?|participant|patient|person)s?_?(id|name|code|list|num(ber)?|no)?s?"
    r"|(scan|file|study)?_?[a-z]?ids?|None)"  # SciPy calls a MATLAB string array None
)
_MEASURE_VARIABLE = re.compile(
    r"(?i)(.*[._])?(age|[fvp]?iq|score|dof|(n|num)?_?(vol(ume)?|sample|frame|timepoint)|length)s?(_.*)?"
)
_NODE_VARIABLE = re.compile(r"(?i).*(roi|region|parcel|node|chan|label|atlas|names).*")


@dataclass(frozen=True)
class StackOrder:
    indices: list[int]  # for each row of the cohort that names the file, its slice
    id_variables: list[str]
    note: str  # the assumption about the order, if any


def orient_stack(values: Any, count: int) -> Any:
    """Return `values` with its `count` recordings along axis 0, or None if it is not a stack."""
    if isinstance(values, list):
        return values if len(values) == count else None
    values = values.squeeze()
    stacks = [np.moveaxis(values, i, 0) for i, size in enumerate(values.shape) if size == count]
    if values.ndim == 2:  # an edge vector per recording
        stacks = [stack for stack in stacks if math.sqrt(1 + 8 * stack.shape[1]) % 1 == 0]
        return stacks[0] if len(stacks) == 1 else None
    if values.ndim != 3:
        return None
    if len(stacks) > 1:
        stacks = [
            stack for stack in stacks if len({*stack.shape[1:]}) == 1 and is_symmetric(stack[0])
        ]
    if len(stacks) != 1:
        raise UnreadableFileError(
            f"it is {' x '.join(map(str, values.shape))}, and {count} rows of the cohort name it. "
            "Exactly one axis must count those rows: list all participants in the array's order, "
            "or save a file for each."
        )
    return stacks[0]


def resolve_stack_order(
    variables: dict[str, Any], participant_ids: tuple[str, ...], slice_shape: tuple[int, ...]
) -> StackOrder:
    """Match the slices to `participant_ids` by the ids among the file's other `variables`.

    The table's order is used only if no variable can be a list of ids.
    """
    table_keys = [normalize_id(participant_id) for participant_id in participant_ids]
    row_count, participant_count = len(table_keys), len({*table_keys})
    vectors = {name: _convert_to_vector(value) for name, value in variables.items()}
    vectors = {n: v for n, v in vectors.items() if v is None or len(v) == row_count}
    keys = {name: [*map(normalize_id, vector or [])] for name, vector in vectors.items()}
    id_named_variables = list(filter(_ID_VARIABLE.fullmatch, vectors))
    matches = [
        name
        for name in vectors
        if Counter(keys[name]) == Counter(table_keys)
        # 1, 2, 3, ... under another name can also number the slices or the nodes.
        and (name in id_named_variables or not _is_counter(keys[name]))
    ]
    if matches := [name for name in matches if name in id_named_variables] or matches:
        if any(keys[name] != keys[matches[0]] for name in matches):
            raise UnreadableFileError(
                f"its variables {format_truncated_list(matches)} list the participants in "
                "different orders. Keep only the one that gives the order of the recordings."
            )
        note = "a participant's recordings in its file are taken in the table's order"
        indices = _match_keys(table_keys, keys[matches[0]])
        return StackOrder(indices, matches, note if participant_count < row_count else "")
    id_candidates = id_named_variables or [
        name
        for name, vector in vectors.items()
        if vector
        and keys[name] != table_keys
        and _is_id_like(vector, participant_count)
        and not _MEASURE_VARIABLE.fullmatch(name)
        and not (row_count in slice_shape and _NODE_VARIABLE.fullmatch(name))
    ]
    if id_candidates:
        raise UnreadableFileError(
            _describe_mismatch(id_candidates[0], vectors[id_candidates[0]], participant_ids)
        )
    note = f"its file holds {row_count} recordings, taken in the table's order"
    return StackOrder(list(range(row_count)), [], note)


def _convert_to_vector(value: Any) -> list[Any] | None:
    """Return the elements of a list of numbers or strings; None for a type that cannot be read."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiubUO":
        value = value.ravel().tolist() if value.squeeze().ndim <= 1 else []
    elif isinstance(value, str | Real):
        value = [value]
    if not isinstance(value, list):
        return None
    items = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in value]
    return items if all(isinstance(item, str | Real) for item in items) else None


def _is_id_like(vector: list[Any], participant_count: int) -> bool:
    is_discrete = all(isinstance(item, str) or float(item).is_integer() for item in vector)
    return is_discrete and len({*vector}) >= participant_count


def _is_counter(keys: list[str]) -> bool:
    return any(keys == [str(i + start) for i in range(len(keys))] for start in (0, 1))


def _match_keys(table_keys: list[str], file_keys: list[str]) -> list[int]:
    """Return each row's slice index: a participant's n-th row gets the n-th slice with that id."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(file_keys):
        indices_by_key[key].append(index)
    return [indices_by_key[key].pop(0) for key in table_keys]


def _describe_mismatch(
    name: str, vector: list[Any] | None, participant_ids: tuple[str, ...]
) -> str:
    if vector is None:
        return (
            f"its variable {name} may hold participant ids, in a type that cannot be read. Save "
            "them as numbers or plain text (cellstr in MATLAB, astype(str) in NumPy)."
        )
    unmatched_keys = Counter(map(normalize_id, participant_ids)) - Counter(
        map(normalize_id, vector)
    )
    unmatched_ids = dict.fromkeys(i for i in participant_ids if normalize_id(i) in unmatched_keys)
    examples = format_truncated_list(
        (item if isinstance(item, str) else f"{item:.15g}" for item in vector), 3
    )
    if unmatched_ids:
        cause = f"has no id for the table's {format_truncated_list(unmatched_ids, 3)}. Use the same ids in both"
    else:
        cause = "can also be an index of the recordings. If it holds the ids, rename it to `ids`"
    return (
        f"its variable {name} ({examples}) looks like participant ids, but {cause}. To take the "
        "recordings in the table's order, save the file without that variable."
    )
