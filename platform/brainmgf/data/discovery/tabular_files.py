"""Reads participants.tsv, sessions.tsv, scans.tsv and phenotype/, with a row for each recording."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from brainmgf.data.discovery.directory_index import list_related_names
from brainmgf.data.discovery.filenames import get_acquisition_entities, parse_filename
from brainmgf.data.discovery.recordings import Recording
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.readers.tsv import read_records
from brainmgf.data.table.ids import normalize_id
from brainmgf.data.table.reader import read_table
from brainmgf.errors import InputError, format_truncated_list

type Record = dict[str, str]

_KEY_COLUMNS = {"session_id": "ses", "session": "ses", "run_id": "run"}
_ID_COLUMNS = ("participant", "participant_id")


@dataclass
class AlignedTable:
    """The columns of one file or one type of file, with a cell for each recording."""

    name: str
    columns: dict[str, list[str]] = field(default_factory=dict)
    unusable_columns: dict[str, str] = field(default_factory=dict)  # each with the cause
    errors: list[str] = field(default_factory=list)  # about files that could not be read


def read_participant_records(path: Path, subjects: Iterable[str]) -> dict[str, list[Record]]:
    """Return the rows of a table by subject label, spelt as in `subjects` if it is among them."""
    records = read_table(path, ["participant"]).to_dict("records")
    labels = _match_ids(path, {record["participant"] for record in records} - {""}, {*subjects})
    records_by_subject = defaultdict(list)
    for record in records:
        if record["participant"]:
            records_by_subject[labels[record["participant"]]].append(record)
    return records_by_subject


def align_participants(
    path: Path, records_by_subject: dict[str, list[Record]], recordings: list[Recording]
) -> AlignedTable:
    """Align participants.tsv, which has one row per participant, or one per session."""
    repeated_subjects = [
        subject for subject, records in records_by_subject.items() if len(records) > 1
    ]
    if (
        repeated_subjects
        and not _KEY_COLUMNS.keys() & records_by_subject[repeated_subjects[0]][0].keys()
    ):
        names = format_truncated_list(f"sub-{subject}" for subject in repeated_subjects)
        raise InputError(f"{path}: it lists {names} twice. Keep one row for each participant.")
    return _align_by_keys(
        path.name, records_by_subject, recordings, use_keys=bool(repeated_subjects)
    )


def align_file(path: Path, name: str, recordings: list[Recording]) -> AlignedTable:
    """Align a table with the column participant_id, and optionally session_id and run_id."""
    try:
        records = read_participant_records(path, (r.entities["sub"] for r in recordings))
    except InputError as error:
        return AlignedTable(name, errors=error.errors)
    return _align_by_keys(name, records, recordings)


def align_sessions(root: Path, recordings: list[Recording]) -> AlignedTable:
    """Align the sub-*/sub-*_sessions.tsv files."""
    errors = list[str]()
    records = {
        subject: _read_subject_tables(root / f"sub-{subject}", subject, "sessions", errors)
        for subject in {recording.entities["sub"]: None for recording in recordings}
    }
    table = _align_by_keys("sessions.tsv", records, recordings)
    table.errors += errors
    return table


def align_scans(root: Path, recordings: list[Recording]) -> AlignedTable:
    """Align the sub-*_scans.tsv files, whose rows name the raw files."""
    errors, matches, records_by_directory = list[str](), [], dict[Path, list[Record]]()
    for recording in recordings:
        subject, session = recording.entities["sub"], recording.entities.get("ses")
        directory = root / f"sub-{subject}"
        records = []
        for level in [directory, directory / f"ses-{session}"] if session else [directory]:
            if level not in records_by_directory:
                records_by_directory[level] = _read_subject_tables(level, subject, "scans", errors)
            records += records_by_directory[level]
        matches.append([r for r in records if _is_source(r.get("filename", ""), recording)])
    # These describe a file, and differ between the modalities of one recording.
    table = _merge_records("scans.tsv", matches, ignored_columns=["filename", "source", "acq_time"])
    table.errors += errors
    return table


def _match_ids(path: Path, ids: set[str], subjects: set[str]) -> dict[str, str]:
    """Map each id to a subject label: one of the same spelling, else of the same canonical form."""
    labels = {id: id[4:] if id.casefold().startswith("sub-") else id for id in ids}
    by_spelling = {subject.casefold(): subject for subject in subjects}
    exact_matches = {
        id: by_spelling[v.casefold()] for id, v in labels.items() if v.casefold() in by_spelling
    }
    ids_by_key, subjects_by_key = defaultdict(list), defaultdict(list)
    for id in sorted(ids - exact_matches.keys()):
        ids_by_key[normalize_id(id)].append(id)
    for subject in sorted(subjects - {*exact_matches.values()}):
        subjects_by_key[normalize_id(subject)].append(subject)
    for key in ids_by_key.keys() & subjects_by_key.keys():
        if len(ids_by_key[key]) > 1 or len(subjects_by_key[key]) > 1:
            directories = format_truncated_list(
                f"sub-{subject}" for subject in subjects_by_key[key]
            )
            raise InputError(
                f"{path}: its {format_truncated_list(ids_by_key[key])} cannot be matched one to "
                f"one with the files' {directories}. Spell each id as in the file names."
            )
        labels[ids_by_key[key][0]] = subjects_by_key[key][0]
    return labels | exact_matches


def _read_subject_tables(
    directory: Path, subject: str, suffix: str, errors: list[str]
) -> list[Record]:
    records = []
    for name in list_related_names(directory, parse_filename(f"sub-{subject}")):
        if (name.suffix, name.extension) == (suffix, ".tsv"):
            try:
                records += read_records(directory / name.filename)
            except UnreadableFileError as error:
                errors.append(str(error))
    return records


def _is_source(filename: str, recording: Recording) -> bool:
    source = parse_filename(filename.rpartition("/")[2])
    return any(
        (source.suffix == "eeg") == (file.name.suffix in ("eeg", "epo", "raw"))
        and all(
            source.entities.get(key) == value
            for key, value in file.name.entities.items()
            if key in get_acquisition_entities()
        )
        for file in recording.files.values()
        if source.suffix in ("eeg", "bold")
    )


def _align_by_keys(
    name: str,
    records_by_subject: dict[str, list[Record]],
    recordings: list[Recording],
    use_keys: bool = True,
) -> AlignedTable:
    """Match records to `recordings`. One with an empty session or run applies to all of them."""
    records = [record for group in records_by_subject.values() for record in group]
    column_names = {column for record in records for column in record}
    key_columns = {c: key for c, key in _KEY_COLUMNS.items() if use_keys and c in column_names}
    # A key that no file name has, such as the session of a questionnaire, selects nothing.
    selectors = {
        column: key
        for column, key in key_columns.items()
        if ({_normalize_key(key, record.get(column, "")) for record in records} - {""})
        & {_normalize_key(key, r.entities.get(key, "")) for r in recordings if r.files}
    }
    matches = [
        [
            record
            for record in records_by_subject.get(recording.entities["sub"], [])
            if all(
                _normalize_key(key, record.get(column, ""))
                in ("", _normalize_key(key, recording.entities.get(key, "")))
                for column, key in selectors.items()
            )
        ]
        for recording in recordings
    ]
    table = _merge_records(name, matches, key_columns)
    if records and not any(m for m, r in zip(matches, recordings, strict=True) if r.files):
        ids = format_truncated_list((f"sub-{subject}" for subject in records_by_subject), 3)
        cause = f"none of the ids in {name} ({ids}) is that of a recording. Spell them as the file names do."
        columns = sorted(column_names - {*_ID_COLUMNS, *key_columns})
        return AlignedTable(name, unusable_columns=dict.fromkeys(columns, cause))
    return table


@cache
def _normalize_key(key: str, value: str) -> str:
    return normalize_id(value.casefold().removeprefix(f"{key}-"))


def _merge_records(
    name: str, matches: list[list[Record]], ignored_columns: Iterable[str]
) -> AlignedTable:
    """Merge each recording's rows. A column in which they disagree is unusable."""
    table, ignored = AlignedTable(name), {*_ID_COLUMNS, *ignored_columns}
    cause = (
        f"{name} has several rows for one recording, with different values. Keep one row for each "
        "participant, or add a column session_id with the sessions of the file names."
    )
    for column in dict.fromkeys(
        column for records in matches for record in records for column in record
    ):
        if column not in ignored:
            values = [{record.get(column, "") for record in records} - {""} for records in matches]
            if max(map(len, values)) > 1:
                table.unusable_columns[column] = cause
            else:
                table.columns[column] = [next(iter(cell), "") for cell in values]
    return table
