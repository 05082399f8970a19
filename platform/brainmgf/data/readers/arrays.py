"""Series and matrices in NumPy, MATLAB and GIFTI files, with one recording or a stack of them."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.readers.conn import is_conn_series, read_conn_series
from brainmgf.data.readers.layout import Table, interpret_table
from brainmgf.data.readers.signal import Signal, Slice, UnreadableFileError
from brainmgf.data.readers.stacks import StackOrder, orient_stack, resolve_stack_order
from brainmgf.data.readers.variables import (
    densify_matrix,
    is_fieldtrip,
    is_name_list,
    load_variables,
    select_variable,
)


@dataclass
class ArrayFile:
    values: Any  # an array, a list of arrays, or a FieldTrip struct
    variables: dict[str, Any]  # all variables of the file, by name
    _orders: dict[str, StackOrder] = field(default_factory=dict)

    def list_names(self, excluded_variables: list[str]) -> list[list[str]]:
        """Return the variables that are lists of names, as candidates for the node names."""
        variables = (v for name, v in self.variables.items() if name not in excluded_variables)
        return list(filter(is_name_list, variables))

    def select_slice(self, stack: Any, options: Slice) -> tuple[Any, list[list[str]], list[str]]:
        """Return one row's slice of `stack`, the lists that may name its nodes, and notes."""
        key = options.participants_digest
        if key not in self._orders:
            other_variables = {
                name: v for name, v in self.variables.items() if v is not self.values
            }
            self._orders[key] = resolve_stack_order(
                other_variables, options.participant_ids, stack[0].shape
            )
        order = self._orders[key]
        notes = [order.note] if order.note and options.place == 0 else []
        values = densify_matrix(stack[order.indices[options.place]])
        return values, self.list_names(order.id_variables), notes


def read_array(path: Path, options: Modality) -> Signal:
    file = load_array(path, options)
    if is_fieldtrip(file.values):
        from brainmgf.data.readers.eeg import read_fieldtrip

        return read_fieldtrip(file.values, options)
    if is_conn_series(file.variables) and file.values is file.variables["data"]:
        return read_conn_series(file.variables, options)
    if (
        isinstance(options, Slice)
        and (stack := orient_stack(file.values, options.count)) is not None
    ):
        values, name_lists, notes = file.select_slice(stack, options)
    else:
        values, name_lists, notes = file.values, file.list_names([]), []
    signal = interpret_table(_create_table(values, name_lists), options)
    signal.notes += notes
    return signal


def load_array(path: Path, options: Modality) -> ArrayFile:
    """Return the variable that `options` selects, unsliced and uninterpreted."""
    if not isinstance(options, Slice):
        return _load_file(path, options.variable, None)
    status = path.stat()
    return _load_shared_file(
        path, options.variable, options.count, status.st_ctime_ns, status.st_size
    )


@lru_cache(maxsize=1)
def _load_shared_file(
    path: Path, variable: str | None, stack_count: int, *_stat_signature: int
) -> ArrayFile:
    return _load_file(path, variable, stack_count)


def _load_file(path: Path, variable: str | None, stack_count: int | None) -> ArrayFile:
    if path.suffix.lower() == ".npy":
        return ArrayFile(np.load(path, mmap_mode="r"), {})
    if ".gii" in (suffix.lower() for suffix in path.suffixes[-2:]):
        from brainmgf.data.readers.gifti import load_gifti

        return ArrayFile(load_gifti(path), {})
    variables = load_variables(path)
    if is_conn_series(variables) and variable in (None, "data"):
        return ArrayFile(variables["data"], variables)
    return ArrayFile(densify_matrix(select_variable(variables, variable), stack_count), variables)


def _create_table(values: Any, name_lists: list[list[str]]) -> Table:
    if isinstance(values, list):
        if len({np.shape(cell) for cell in values}) > 1 or np.ndim(values[0]) != 1:
            raise UnreadableFileError(
                f"it is a cell array of {len(values)} arrays. If each is a participant's, name "
                f"this file in {len(values)} rows of the cohort. If they are nodes, each must be "
                "one time series of the same length."
            )
        values = np.column_stack(values)
    row_name_lists, column_name_lists = (
        [names for names in name_lists if len(names) == size]
        for size in (*values.squeeze().shape, 0, 0)[:2]
    )
    if len(row_name_lists) == 1 and not column_name_lists:
        return Table(values.squeeze().T, row_name_lists[0])
    # CONN saves two equal lists, of sources and of targets.
    is_named = len(column_name_lists) == 1 or (
        len(column_name_lists) == 2 and column_name_lists[0] == column_name_lists[1]
    )
    return Table(values, column_name_lists[0] if is_named else None)
