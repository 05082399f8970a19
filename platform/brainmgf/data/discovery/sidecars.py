"""A recording's sidecar files, matched by entities under the BIDS inheritance principle."""

import json
from pathlib import Path
from typing import Any

from brainmgf.data.discovery.directory_index import list_related_names
from brainmgf.data.discovery.filenames import BidsName, parse_filename
from brainmgf.data.readers.signal import UnreadableFileError

_MAX_SUBJECT_DEPTH = 4  # sub-*/ses-*/func/task-*/FILE, as in PsiConnect
_SIDECAR_EXTENSIONS = (".json", ".tsv")


def find_sidecar(recording: Path, suffix: str, extension: str = ".tsv") -> Path | None:
    """Return the most specific sidecar that applies to `recording`, such as its events.tsv.

    Raises `Unreadable` if two apply equally, or if one beside `recording` cannot be matched.
    """
    _reject_orphans(recording, suffix, extension)
    sidecars = _list_applicable_sidecars(recording, suffix, extension)
    for other in sidecars[:-1]:
        if _have_equal_precedence(other, sidecars[-1]):
            raise UnreadableFileError(
                f"both {other} and {sidecars[-1].name} apply to it, and BIDS gives neither "
                "precedence. Remove or rename one."
            )
    return sidecars[-1] if sidecars else None


def read_metadata(recording: Path, suffix: str) -> dict[str, Any]:
    """Return the merged JSON sidecars of `recording`. A key of a more specific file wins."""
    _reject_orphans(recording, suffix, ".json")
    contents = {
        path: _read_json(path) for path in _list_applicable_sidecars(recording, suffix, ".json")
    }
    sources = {key: path for path, values in contents.items() for key in values}
    for path, values in contents.items():
        for key, value in values.items():
            source = sources[key]
            if (
                value != contents[source][key]
                and path != source
                and _have_equal_precedence(path, source)
            ):
                raise UnreadableFileError(
                    f"its sidecars {path} and {source.name} give different values for {key}, and "
                    "BIDS gives neither precedence. Remove the key from one."
                )
    return {key: contents[source][key] for key, source in sources.items()}


def list_sidecar_dependencies(recording: Path, suffix: str, extension: str) -> list[Path]:
    """Return every file on which `find_sidecar` or `read_metadata` depends. Never raises."""
    return [
        *_list_applicable_sidecars(recording, suffix, extension),
        *_list_orphans(recording, suffix, extension),
    ]


def _list_applicable_sidecars(recording: Path, suffix: str, extension: str) -> list[Path]:
    """Return the sidecars that apply, from the least to the most specific."""
    name, sidecars = parse_filename(recording.name), list[Path]()
    for directory in _list_inheritance_levels(recording, name):
        matches = [
            candidate
            for candidate in list_related_names(directory, name)
            if (candidate.suffix, candidate.extension) == (suffix, extension)
            and name.has_entities_of(candidate)
            # Outside a BIDS tree, a bare `events.tsv` is not known to describe this recording.
            and (candidate.entities or "sub" in name.entities)
        ]
        matches.sort(key=lambda match: len(match.entities))
        sidecars += [directory / match.filename for match in matches]
    if extension == ".json":  # dcm2niix writes NAME.json beside NAME.nii, whatever NAME is
        same_stem = recording.absolute().with_name(recording.name.removesuffix(".gz"))
        same_stem = same_stem.with_suffix(".json")
        if same_stem not in sidecars and same_stem.exists(follow_symlinks=False):
            sidecars.append(same_stem)
    return sidecars


def _list_inheritance_levels(recording: Path, name: BidsName) -> list[Path]:
    """Return the directories from the dataset root down to that of `recording`."""
    parents = recording.absolute().parents[: _MAX_SUBJECT_DEPTH + 1]
    subject_directory = f"sub-{name.entities.get('sub')}"
    depth = next((i + 2 for i, p in enumerate(parents[:-1]) if p.name == subject_directory), 1)
    return list(reversed(parents[:depth]))


def _list_orphans(recording: Path, suffix: str, extension: str) -> list[Path]:
    """Return the sidecars beside `recording` that apply to no file, but are named almost like it.

    Such a name has an additional entity, or another letter case.
    """
    name, directory = parse_filename(recording.name), recording.absolute().parent
    if "sub" not in name.entities:
        return []
    siblings = list_related_names(directory, name)
    candidates = [s for s in siblings if (s.suffix, s.extension) == (suffix, extension)]
    if any(map(name.has_entities_of, candidates)):
        return []
    data_files = [s for s in siblings if s.extension not in _SIDECAR_EXTENSIONS]
    return [
        directory / candidate.filename
        for candidate in candidates
        if "sub" in candidate.entities
        and all(
            name.entities.get(key, value).casefold() == value.casefold()
            for key, value in candidate.entities.items()
        )
        and not any(data_file.has_entities_of(candidate) for data_file in data_files)
    ]


def _reject_orphans(recording: Path, suffix: str, extension: str) -> None:
    if orphans := _list_orphans(recording, suffix, extension):
        raise UnreadableFileError(
            f"the sidecar {orphans[0].name} beside it applies to no recording, because its "
            "entities differ. Give it the entities of the recording that it describes, or move it "
            "away."
        )


def _have_equal_precedence(first: Path, second: Path) -> bool:
    """Return whether `second`, which is sorted after `first`, does not override it."""
    general, specific = parse_filename(first.name), parse_filename(second.name)
    if first.parent != second.parent or general.suffix != specific.suffix:
        return False
    return general.has_entities_of(specific) or not specific.has_entities_of(general)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UnreadableFileError(
            f"its sidecar {path} cannot be read ({error}). Fix or fetch it."
        ) from None
    if not isinstance(content, dict):
        raise UnreadableFileError(f"its sidecar {path} is not a JSON object. Fix or remove it.")
    return content
