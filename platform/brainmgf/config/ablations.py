"""Expand `ablate` and `cross` into changes of settings, modalities and modality options."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from brainmgf.config.loader import format_error_cause
from brainmgf.config.schema import Levels, Modality
from brainmgf.errors import InputError, format_truncated_list, suggest_name

# The excluded fields identify the input files, which are the same for every variant.
MODALITY_OPTIONS = [
    name for name in Modality.model_fields if name not in ("column", "files", "entities", "names")
]
_MAX_CELLS = 1000


@dataclass(frozen=True)
class Change:
    key: str  # a setting, `modalities`, or an option such as band or eeg.band
    value: Any
    display_value: str  # `value` as it appears in a variant's name

    def __str__(self) -> str:
        return f"{self.key}={self.display_value}"


def expand_ablate(ablate: dict[str, Levels]) -> list[tuple[Change, ...]]:
    """Return one single-change tuple for each level of each key."""
    return [(change,) for key, levels in ablate.items() for change in _list_changes(key, levels)]


def expand_cross(cross: dict[str, Levels]) -> list[tuple[Change, ...]]:
    """Return the Cartesian product of the levels of all keys."""
    if not cross:
        return []
    factors = [_list_changes(key, levels) for key, levels in cross.items()]
    if single_level_keys := [key for key, levels in cross.items() if len(levels) < 2]:
        raise InputError(
            f"cross: {format_truncated_list(single_level_keys)} needs two values or more. Add one, or remove it."
        )
    if (cell_count := math.prod(map(len, factors))) > _MAX_CELLS:
        raise InputError(
            f"cross: it gives {cell_count:,} rows, and the limit is {_MAX_CELLS:,}. Use fewer values, "
            "or a search."
        )
    return list(product(*factors))


def parse_modality_option(change: Change, modalities: tuple[str, ...]) -> tuple[str, str] | None:
    """Return the modality and option that `change` sets, or None if it sets no modality option."""
    modality, _, option = change.key.rpartition(".")
    if not modality and option not in MODALITY_OPTIONS:
        return None
    if option not in MODALITY_OPTIONS:
        raise InputError(
            f"{change.key}: a modality has no option {option}. {suggest_name(option, MODALITY_OPTIONS)}"
        )
    if not modality and len(modalities) > 1:
        raise InputError(
            f"{option} is an option of one modality, and it has {format_truncated_list(modalities)}. Write "
            f"{' or '.join(f'{name}.{option}' for name in modalities)}."
        )
    modality = modality.casefold() or modalities[0]
    if modality not in modalities:
        raise InputError(
            f"{change.key}: it has no modality {modality}. {suggest_name(modality, modalities)}"
        )
    return modality, option


def apply_modality_option(options: Modality, option: str, change: Change) -> Modality:
    """Return `options` with `option` changed.

    `files` is cleared, since its pattern has already been expanded into a column.
    """
    changes = {option: change.value, "files": None}
    if option == "atlas" and change.value != options.atlas:
        changes |= {"names": None, "nodes": None}  # these describe the previous atlas
    try:
        return Modality.model_validate(options.model_dump() | changes)
    except ValidationError as error:
        hint = (
            " Give a list of pairs, such as [[8, 13], [13, 30]]."
            if option in ("band", "crop")
            else ""
        )
        raise InputError(f"{change.key}: {format_error_cause(error.errors()[0])}.{hint}") from None


def _list_changes(key: str, levels: Levels) -> list[Change]:
    if isinstance(levels, dict):
        return [Change(key, value, name) for name, value in levels.items()]
    changes = [Change(key, value, _format_value(key.rpartition(".")[2], value)) for value in levels]
    by_name = {change.display_value: change.value for change in changes}
    if duplicates := [
        change.display_value for change in changes if by_name[change.display_value] != change.value
    ]:
        raise InputError(
            f"two values of {key} would both be shown as {duplicates[0]}. Name them: "
            f"`{key}: {{first: ..., second: ...}}`."
        )
    return changes


def _format_value(key: str, value: Any) -> str:
    if key == "atlas" and isinstance(value, str):
        return PurePath(value).name.partition(".")[0]
    if key in ("band", "crop") and isinstance(value, list):
        return "-".join("" if end is None else str(end).removesuffix(".0") for end in value)
    if key in ("modalities", "channels", "reference") and value is not None:
        return "+".join(map(str, value if isinstance(value, list) else [value]))
    return "null" if value is None else str(value).lower()
