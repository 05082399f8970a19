"""Pairs the files of a study's modalities into recordings, by their entities."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from brainmgf.data.discovery.file_types import BidsFile
from brainmgf.data.discovery.filenames import get_acquisition_entities
from brainmgf.errors import InputError, format_truncated_list

_PAIRING_ENTITIES = ("sub", "ses", "task", "run")
_CONCATENATED_ENTITIES = (
    {"run"},
    {"dir"},
    {"run", "dir"},
    {"run", "acq"},
    {"dir", "acq"},
    {"run", "dir", "acq"},
)


@dataclass
class Recording:
    entities: dict[str, str]  # the identifying entities; a value is empty if its files lack it
    files: dict[str, BidsFile] = field(default_factory=dict)  # by modality
    exclusion_reason: str = ""


def pair_files(root: Path, files_by_modality: Mapping[str, list[BidsFile]]) -> list[Recording]:
    """Return a recording for each subject, session, task and run, in that order.

    An entity such as `dir` or `acq` counts too if it distinguishes two files of one modality.
    """
    files_by_modality = {
        modality: _drop_concatenated_files([file for file in files if not _is_continuation(file)])
        for modality, files in files_by_modality.items()
    }
    extra_keys = _find_distinguishing_entities(root, files_by_modality)
    keys = [key for key in get_acquisition_entities() if key in (*_PAIRING_ENTITIES, *extra_keys)]
    recordings: dict[tuple[str, ...], Recording] = {}
    for modality, files in files_by_modality.items():
        for file in files:
            values = _get_values(file, keys)
            recording = recordings.setdefault(
                values, Recording(dict(zip(keys, values, strict=True)))
            )
            if other := recording.files.get(modality):
                raise InputError(_describe_duplicate(root, modality, other, file))
            recording.files[modality] = file
    return sorted(recordings.values(), key=_get_sort_key)


def list_unprocessed_recordings(
    recordings: list[Recording], modality: str, sources: list[BidsFile], reason: str
) -> list[Recording]:
    """Return the recordings among `sources`, such as raw files, that `recordings` lack."""
    keys = _list_identifying_entities()
    by_subject = defaultdict(list)
    for recording in recordings:
        file = recording.files.get(modality)
        entities = file.name.entities if file else recording.entities
        by_subject[entities["sub"]].append({k: entities[k] for k in keys if entities.get(k)})
    unprocessed = {}
    for source in sources:
        # A file without an entity such as `run` may join the data of all its values.
        is_processed = any(
            all(source.name.entities.get(key, value) == value for key, value in identity.items())
            for identity in by_subject[source.name.entities["sub"]]
        )
        if not is_processed:
            values = _get_values(source, keys)
            unprocessed[values] = Recording(dict(zip(keys, values, strict=True)), {}, reason)
    return sorted(unprocessed.values(), key=_get_sort_key)


def _list_identifying_entities() -> list[str]:
    """Return the acquisition entities except `rec`, which marks versions of one recording."""
    return [key for key in get_acquisition_entities() if key != "rec"]


def _get_values(file: BidsFile, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(file.name.entities.get(key, "1" if key == "run" else "") for key in keys)


def _get_sort_key(recording: Recording) -> list[tuple[int, str]]:
    """Return a key by which run 2 precedes run 10."""
    return [(len(v) if key == "run" else 0, v) for key, v in recording.entities.items()]


def _is_continuation(file: BidsFile) -> bool:
    """Return whether `file` is a later part of a split file, which MNE reads from the first."""
    split = file.name.entities.get("split", "1")
    return split.isdecimal() and int(split) > 1


def _drop_concatenated_files(files: list[BidsFile]) -> list[BidsFile]:
    """Drop XCP-D's concatenations of runs, which lack the entities in which the runs differ."""
    concatenated = {
        frozenset(item for item in file.name.entities.items() if item[0] not in dropped)
        for file in files
        if file.name.suffix in ("timeseries", "relmat", "conmat")
        or file.name.extension in (".ptseries.nii", ".pconn.nii")
        for dropped in _CONCATENATED_ENTITIES
        if dropped <= file.name.entities.keys()
    }
    return [file for file in files if frozenset(file.name.entities.items()) not in concatenated]


def _find_distinguishing_entities(
    root: Path, files_by_modality: Mapping[str, list[BidsFile]]
) -> list[str]:
    candidates = [key for key in _list_identifying_entities() if key not in _PAIRING_ENTITIES]
    modality_by_key = {}
    for modality, files in files_by_modality.items():
        first_files: dict[tuple[str, ...], BidsFile] = {}
        for file in files:
            first = first_files.setdefault(_get_values(file, _PAIRING_ENTITIES), file)
            for key in candidates:
                if file.name.entities.get(key) != first.name.entities.get(key):
                    modality_by_key[key] = modality
    for key, modality in modality_by_key.items():
        values = {
            name: {file.name.entities.get(key, "none") for file in files}
            for name, files in files_by_modality.items()
            if files
        }
        for other in values:
            if values[other].isdisjoint(values[modality]) or values[other] == {"none"}:
                raise InputError(
                    f"{root}: the {modality} files of one run differ in `{key}` "
                    f"({format_truncated_list(sorted(values[modality]))}), so they cannot be "
                    f"paired with the {other} files. Choose with `entities: "
                    f"{{{key}: {min(values[modality])}}}` for {modality}, or give a cohort table."
                )
    return list(modality_by_key)


def _describe_duplicate(root: Path, modality: str, first: BidsFile, second: BidsFile) -> str:
    entities, other_entities = first.name.entities, second.name.entities
    choices = [
        f"{key}: {entities.get(key, 'none')}"
        for key in {**entities, **other_entities}
        if key and entities.get(key) != other_entities.get(key)
    ]
    fix = (
        f"Choose with `entities: {{{format_truncated_list(choices)}}}` for that modality."
        if choices
        else "Give the directory of one pipeline, or a cohort table."
    )
    return f"{root / first.path} and {root / second.path} are both the {modality} of one recording. {fix}"
