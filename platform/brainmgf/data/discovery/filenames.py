"""BIDS file names, parsed into entities. bidsschematools supplies the entity definitions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

# The key of the name parts that are not `key-value` pairs, such as `p01` in `p01_eeg.edf`.
UNKEYED = ""
_ENTITY = re.compile(r"([a-z]+)-(.+)")


@dataclass(frozen=True)
class BidsName:
    filename: str
    entities: Mapping[str, str]  # an index has no leading zeros: `run-01` is `run-1`
    suffix: str
    extension: str  # in lower case, from the first dot after the last underscore

    def has_entities_of(self, other: BidsName) -> bool:
        """Return whether this name has every entity of `other`, with the same value."""
        return other.entities.items() <= self.entities.items()


@lru_cache(maxsize=2**14)
def parse_filename(filename: str) -> BidsName:
    """Parse any file name, including one that the specification does not allow."""
    *parts, last_part = filename.split("_")
    suffix, dot, extension = last_part.partition(".")
    if _ENTITY.fullmatch(suffix):
        parts, suffix = [*parts, suffix], ""
    entities: dict[str, str] = {}
    for part in parts:
        if match := _ENTITY.fullmatch(part):
            entities[match[1]] = _normalize_value(*match.groups())
        else:
            entities[UNKEYED] = f"{entities[UNKEYED]}_{part}" if UNKEYED in entities else part
    return BidsName(filename, entities, suffix, dot + extension.lower())


@cache
def get_acquisition_entities() -> tuple[str, ...]:
    """Return the entities that distinguish raw BOLD or EEG recordings, in file name order.

    `echo` and `part` are omitted, because they distinguish the files of one recording.
    """
    from bidsschematools.schema import load_schema

    schema = load_schema()
    rules = schema.rules.files.raw
    allowed = {*rules.func.func.entities, *rules.eeg.eeg.entities} - {"echo", "part"}
    return tuple(schema.objects.entities[e].name for e in schema.rules.entities if e in allowed)


@cache
def _get_index_entities() -> frozenset[str]:
    from bidsschematools.schema import load_schema

    entities = load_schema().objects.entities.values()
    return frozenset(entity.name for entity in entities if entity.format == "index")


def _normalize_value(key: str, value: str) -> str:
    is_padded = value.startswith("0") and value.isdecimal()
    return str(int(value)) if is_padded and key in _get_index_entities() else value
