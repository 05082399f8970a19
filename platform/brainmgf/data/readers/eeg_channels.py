"""Normalises EEG channel names, and selects the scalp channels.

Files often give ECG, EOG and counter channels the type EEG, so a type can only exclude a channel,
and the names decide among the rest.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from brainmgf.config.schema import Modality
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list

_LEGACY_NAMES = {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
_EAR_ELECTRODES = {"A1", "A2", "M1", "M2"}
_CHAIN_END_ELECTRODES = _EAR_ELECTRODES | {"T1", "T2"}  # in clinical bipolar montages
_EEG_PREFIX = re.compile(r"^EEG[\s._-]*(?=\w)")
_REFERENCE_SUFFIX = re.compile(r"\s*-\s*(REF\d?|LE|AVG?|AR|CAR|[AM][12]|[AM]1[AM]2)$")
_REFERENCE_PATTERNS = {
    "as recorded": r"(REF\d?)?",
    "the average": r"AVG?|C?AR",
    "linked ears": r"LE|[AM]1[AM]2",
    "the left ear": r"[AM]1",
    "the right ear": r"[AM]2",
}
_DERIVATION = re.compile(r"([A-Z]+\d*H?)(?:[\s:_/-]+|(?=[(\[]|[AM][12]$))(.+?)(?:-(\d+))?")
_NUMBERED = re.compile(r"(CH|[A-H])?\d+")
_CAP_CODE = re.compile(r"[A-Z]{1,2}\d+|\d+[A-Z]{1,2}|(CH|CHAN|CHANNEL|EL)[\s_-]*\d+")
# Patterns that match no atlas region, such as ACC, LOC or PreCG.
_SENSOR = re.compile(
    r"(?<![A-Z])([HVLR]?E[CKMO]G|AUX|S[AP]O2|[CE]Q)(?![A-Z])|ACCEL|GYRO|MARKER|TRIGGER|BATTERY"
    r"|COUNTER|QUALITY"
)
_NOT_SCALP = re.compile(
    _SENSOR.pattern + r"|E[CKMOX]G|EAR|MAST|TRIG|STAT|MARK|EVENT|RESP|PULS|PHOT|ACC|GSR|AUX|^[LR]OC"
    r"|IMPED|^(MEG|STI|UPPT|UADC|MISC)[\s_]*\d|^M[LRZ][CFOPT]\d\d|^[\W_]*(-\d+)?$"
)
_MIN_AMBIGUOUS_ELECTRODE_COUNT = 4
_MIN_NAMED_CAP_SIZE = 8


@dataclass(frozen=True)
class Channel:
    """A channel of a recording file."""

    label: str  # as saved
    name: str  # the normalised node name
    reference: str
    has_eeg_type: bool

    def has_name(self, name: str) -> bool:
        return name in (self.name, _strip_affixes(self.label))


@cache
def get_standard_positions() -> dict[str, list[float]]:
    """Return the positions in mm of the 10-05 system's scalp channels, from front to back."""
    from mne.channels import make_standard_montage

    positions = make_standard_montage("colin27_1005").get_positions()["ch_pos"]
    return {
        name: (position * 1000).round(1).tolist()
        for name, position in positions.items()
        if name not in _EAR_ELECTRODES and name not in _LEGACY_NAMES
    }


def normalize_channel_names(labels: list[str]) -> list[str]:
    """Strip type prefix, reference and padding, and respell: `EEG FP1-REF.` is Fp1, T3 is T7."""
    return _apply_standard_spelling([_strip_affixes(label) for label in labels])


def sort_channel_names(names: Collection[str]) -> list[str]:
    """Sort `names` from front to back if all are standard, else in natural order."""
    standard_positions = get_standard_positions()
    if standard_positions.keys() >= {*names}:
        return [name for name in standard_positions if name in names]
    return sorted(names, key=_get_natural_sort_key)


def parse_channels(labels: list[str], types: list[str]) -> list[Channel]:
    """Return a `Channel` for each of `labels`. `types` are MNE's or BIDS's, in lower case."""
    names = [_strip_affixes(label) for label in labels]
    suffixes = [
        match[1] if (match := _REFERENCE_SUFFIX.search(_normalize_case(label))) else ""
        for label in labels
    ]
    pairs = {i: pair for i, name in enumerate(names) if (pair := _match_derivation(name))}
    electrodes = _apply_standard_spelling([pair[1] for pair in pairs.values()])
    # Fp1-Cz, F3-Cz, ... are electrodes with a common reference, not a bipolar montage.
    has_common_reference = len({pair[2] for pair in pairs.values()}) == 1 < len(pairs)
    has_common_reference &= not {*electrodes} & {*_apply_standard_spelling(names)}
    for i, pair in pairs.items():
        if has_common_reference:
            names[i], suffixes[i] = pair[1], pair[2]
        elif pair[3] == "0":  # MNE numbers the channels that a montage repeats
            names[i] = names[i].removesuffix("-0")
    return [
        Channel(label, name, _describe_reference(suffix), _is_eeg_type(name, channel_type))
        for label, name, suffix, channel_type in zip(
            labels, _apply_standard_spelling(names), suffixes, types, strict=True
        )
    ]


def list_scalp_channels(channels: list[Channel]) -> list[str]:
    """Return the names of the `channels` in the recording's montage, in standard order."""
    eeg_typed_channels = [channel for channel in channels if channel.has_eeg_type]
    is_numbered_from_a1 = any(channel.name == "A3" for channel in channels)  # as in BioSemi
    ear_names = {"M1", "M2"} if is_numbered_from_a1 else _EAR_ELECTRODES
    candidates = [
        c for c in eeg_typed_channels if c.name not in ear_names and not _NOT_SCALP.search(c.name)
    ]
    names = [channel.name for channel in candidates]
    standard_names = [name for name in names if name in get_standard_positions()]
    bipolar_names = [name for name in names if _is_bipolar_channel(name, standard_names)]
    numbered_names = [
        name for name in names if _NUMBERED.fullmatch(name) and name not in standard_names
    ]
    if sum(not _NUMBERED.fullmatch(name) for name in standard_names) >= _MIN_NAMED_CAP_SIZE:
        numbered_names = [name for name in numbered_names if not name.isdigit()]  # spare inputs
    montage = max(standard_names, bipolar_names, numbered_names, key=len)
    if len(montage) >= 2:
        return sort_channel_names({*montage, *standard_names})
    prefixed_names = [
        channel.name for channel in candidates if _EEG_PREFIX.match(_normalize_case(channel.label))
    ]
    cap_codes = [name for name in names if _CAP_CODE.fullmatch(name)]
    if len(prefixed_names) >= 2 or (len(cap_codes) >= 2 and 2 * len(cap_codes) > len(names)):
        return sort_channel_names(prefixed_names if len(prefixed_names) >= 2 else cap_codes)
    # Custom names are accepted unless a channel of type EEG was recognised as non-scalp.
    if len(names) >= 2 and len(names) == len(eeg_typed_channels):
        return sort_channel_names(names)
    labels = format_truncated_list((channel.label for channel in channels), 20)
    raise UnreadableFileError(
        f"no two of its channels are known as scalp EEG: {labels}. List the nodes as `channels:`."
    )


def find_channels(channels: list[Channel], names: list[str]) -> dict[str, int]:
    """Return the channel index of each of the normalised `names` that `channels` contains."""
    indices_by_name = {
        name: [i for i, channel in enumerate(channels) if channel.name == name]
        or [i for i, channel in enumerate(channels) if channel.has_name(name)]
        for name in names
    }
    if ambiguous_names := [name for name, indices in indices_by_name.items() if len(indices) > 1]:
        raise UnreadableFileError(
            f"several of its channels mean {format_truncated_list(ambiguous_names)}. Rename or "
            "remove all but one."
        )
    return {name: indices[0] for name, indices in indices_by_name.items() if indices}


def create_missing_channel_error(
    channels: list[Channel], missing_names: list[str]
) -> UnreadableFileError:
    available_names = format_truncated_list((channel.name for channel in channels), 20)
    return UnreadableFileError(
        f"it has no channel {format_truncated_list(missing_names)}. It has {available_names}."
    )


def select_node_columns(labels: list[str], options: Modality) -> list[int]:
    """Return the indices of the `labels` that are nodes: the scalp channels for EEG, else all."""
    if not (options.channels or _is_eeg_table(labels)):
        return list(range(len(labels)))
    if options.channels and {*options.channels} <= {*labels}:
        return [labels.index(label) for label in options.channels]
    channels = parse_channels(labels, ["eeg"] * len(labels))
    requested_names = (
        normalize_channel_names(options.channels)
        if options.channels
        else list_scalp_channels(channels)
    )
    indices = find_channels(channels, requested_names)
    if missing_names := [name for name in requested_names if name not in indices]:
        raise create_missing_channel_error(channels, missing_names)
    return list(indices.values()) if options.channels else sorted(indices.values())


def _is_eeg_table(labels: list[str]) -> bool:
    """Return whether `labels` name EEG channels.

    A few matches do not suffice, because regions and components can be named C1, P3 or FP1 too.
    """
    upper_labels = [_normalize_case(label) for label in labels]
    if any(_SENSOR.search(label) or _EEG_PREFIX.match(label) for label in upper_labels):
        return True
    # The pattern avoids importing MNE for a table of regions.
    names = [
        _strip_affixes(x) for x in upper_labels if re.match(r"[AFCTPOI]{1,3}(\d\d?|Z)H?($|\W)", x)
    ]
    electrodes = [name for name in names if all(map(_is_electrode, name.split("-")))]
    numbered_stems = {name.rstrip("0123456789") for name in names if name not in electrodes}
    electrodes = [name for name in electrodes if name.rstrip("0123456789") not in numbered_stems]
    if _MIN_AMBIGUOUS_ELECTRODE_COUNT <= len(electrodes) < len(labels) / 2:
        raise UnreadableFileError(
            f"only {len(electrodes)} of its {len(labels)} columns are named as electrodes "
            f"({format_truncated_list(electrodes)}). List those that are nodes as `channels:`."
        )
    return len(electrodes) >= max(2, len(labels) / 2)


def _get_natural_sort_key(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _normalize_case(label: str) -> str:
    return label.strip(" .\0").upper()


def _strip_affixes(label: str) -> str:
    name = _REFERENCE_SUFFIX.sub("", _EEG_PREFIX.sub("", _normalize_case(label)))
    return re.sub(r"^([A-Z]?)0+(?=\d)", r"\1", name)


@cache
def _get_standard_spellings() -> dict[str, str]:
    return {name.upper(): name for name in get_standard_positions()}


def _apply_standard_spelling(names: list[str]) -> list[str]:
    names = [
        name if _LEGACY_NAMES.get(name) in names else _LEGACY_NAMES.get(name, name)
        for name in names
    ]
    return [_get_standard_spellings().get(name, name) for name in names]


def _is_electrode(name: str) -> bool:
    return name.upper() in _get_standard_spellings() or name in _LEGACY_NAMES


def _match_derivation(name: str) -> re.Match[str] | None:
    """Match `name` as the groups electrode, reference and repeat index of that pair."""
    pair = None if _is_electrode(name) else _DERIVATION.fullmatch(name)
    return pair if pair and _is_electrode(pair[1]) and not _NOT_SCALP.search(name) else None


def _is_bipolar_channel(name: str, standard_names: list[str]) -> bool:
    """Return whether `name` is an independent channel; `Fp1_alpha` beside Fp1 is derived."""
    first, _, second = name.partition("-")
    if first in _CHAIN_END_ELECTRODES and _is_electrode(second):
        return True
    pair = _match_derivation(name)
    if not pair or pair[3]:
        return False
    return _is_electrode(pair[2]) or _apply_standard_spelling([pair[1]])[0] not in standard_names


def _describe_reference(suffix: str) -> str:
    descriptions = (
        description
        for description, pattern in _REFERENCE_PATTERNS.items()
        if re.fullmatch(pattern, suffix)
    )
    return next(descriptions, suffix)


def _is_eeg_type(name: str, channel_type: str) -> bool:
    return channel_type in ("eeg", "csd") or (
        channel_type == "misc" and name in get_standard_positions()
    )
