"""The cohort table of a PsiConnect download or a BIDS tree, from its file names."""

import re
from pathlib import Path

import pandas as pd

from brainmgf.config.schema import DataSection, Modality
from brainmgf.data.discovery import file_types
from brainmgf.data.discovery.file_types import BidsFile, has_entities
from brainmgf.data.discovery.filenames import get_acquisition_entities, parse_filename
from brainmgf.data.discovery.joined_columns import join_columns, list_dataset_roots
from brainmgf.data.discovery.recordings import Recording, list_unprocessed_recordings, pair_files
from brainmgf.data.discovery.tabular_files import read_participant_records
from brainmgf.data.table.exclusions import REASON_COLUMN
from brainmgf.errors import InputError, format_truncated_list, suggest_name

PSICONNECT_LABELS = {"01": "baseline", "02": "psilocybin"}
_PSICONNECT_IMAGE_SUFFIX = "_space-MNI152NLin2009cAsym_desc-optcomGLM_bold.nii.gz"
_PSICONNECT_PATTERNS = {
    "eeg": "derivatives/EEG/cleaned_RELAX/FieldTrip_format/sub-*_ses-*_task-*_Clean-ft.mat",
    "fmri": f"derivatives/tedana-*-GLM/sub-*/ses-*/func/task-*/sub-*{_PSICONNECT_IMAGE_SUFFIX}",
}
_FILE_TYPES = {"eeg": file_types.EEG_TYPES, "fmri": file_types.FMRI_TYPES}
_SOURCE_PREDICATES = {"eeg": file_types.is_eeg_file, "fmri": file_types.is_fmri_file}


def derive_table(root: Path, data: DataSection, labelled: bool) -> tuple[pd.DataFrame, list[str]]:
    """Return the cohort table, and notes on the tabular files and columns that it lacks.

    A recording or a participant without the study's files has a row at the end, with its reason.
    """
    psiconnect_files = {
        kind: _glob_files(root, pattern) for kind, pattern in _PSICONNECT_PATTERNS.items()
    }
    is_psiconnect = any(psiconnect_files.values())
    files: list[BidsFile]
    if is_psiconnect:
        files, subjects = [], file_types.list_subjects([path.name for path in root.iterdir()])
    else:
        files, subjects = file_types.list_tree(root)
    recordings = _find_recordings(root, data, labelled, files, psiconnect_files)
    modalities = list(dict.fromkeys(name for recording in recordings for name in recording.files))

    roots, listed_subjects = list_dataset_roots(root), {r.entities["sub"] for r in recordings}
    subjects |= listed_subjects
    paths = [path for path in (r / "participants.tsv" for r in roots) if path.exists()]
    participants = {path: read_participant_records(path, subjects) for path in paths}
    reason = f"has no {' or '.join(modalities)} file"
    for subject in sorted(subjects.union(*participants.values()) - listed_subjects):
        recordings.append(Recording({"sub": subject}, exclusion_reason=reason))

    columns = _describe_recordings(recordings, modalities)
    joined = join_columns(roots, participants, recordings, [*columns, *_FILE_TYPES])
    if participants and (
        unlisted_subjects := sorted(listed_subjects.difference(*participants.values()))
    ):
        joined.notes.append(
            "participants.tsv has no row for "
            f"{format_truncated_list(f'sub-{s}' for s in unlisted_subjects)}"
        )
    table = pd.DataFrame(columns | joined.columns, dtype=object)
    required_columns = [data.label_from, *data.where, *data.covariates, *data.categories]
    if unusable_names := [
        n for n in joined.unusable_columns if n in required_columns and n not in table
    ]:
        raise InputError(
            *(f"{root}, column {n}: {joined.unusable_columns[n]}" for n in unusable_names)
        )
    if is_psiconnect and not data.label_from:
        labels = table.pop("session").map(PSICONNECT_LABELS).fillna("")
    elif labelled:
        try:
            labels = table.pop(
                find_label_column(table[[bool(r.files) for r in recordings]], root, data)
            )
        except InputError as error:
            raise InputError(*error.errors, *(f"{root}: {n}" for n in joined.notes)) from None
    else:
        labels = pd.Series("", table.index)
    reasons = [recording.exclusion_reason for recording in recordings]
    return table.assign(label=labels, **{REASON_COLUMN: reasons}), joined.notes


def _find_recordings(
    root: Path,
    data: DataSection,
    labelled: bool,
    files: list[BidsFile],
    psiconnect_files: dict[str, list[BidsFile]],
) -> list[Recording]:
    """Return the recordings with a modality's file, then those with only unprocessed sources."""
    selected_files, sources = {}, {}
    for modality, options in (data.modalities or dict.fromkeys(_FILE_TYPES, Modality())).items():
        kind = next((k for k in _FILE_TYPES if (options.column or modality).startswith(k)), None)
        if kind is None:
            raise InputError(
                f"{root}: is {modality} EEG or fMRI? Give it `column: eeg` or `column: fmri`."
            )
        candidates = list(filter(_SOURCE_PREDICATES[kind], files))
        selected_files[modality] = [
            f for f in psiconnect_files[kind] if has_entities(f, options.entities)
        ]
        for file_type in _FILE_TYPES[kind]:
            typed_files = filter(file_type.is_match, candidates)
            if matches := [file for file in typed_files if has_entities(file, options.entities)]:
                run_entities = {
                    k: v for k, v in options.entities.items() if k in get_acquisition_entities()
                }
                reason = f"has no {modality} among the {file_type.description}"
                sources[modality] = [f for f in candidates if has_entities(f, run_entities)], reason
                selected_files[modality] = matches
                break
        if (
            data.modalities
            and not selected_files[modality]
            and (labelled or data.missing == "drop")
        ):
            entities_clause = f" with the entities {options.entities}" if options.entities else ""
            fix = _suggest_fmri_fix(files) if kind == "fmri" and not entities_clause else ""
            raise InputError(
                f"{root}: it has no {kind} files{entities_clause} for {modality}. "
                f"{fix or 'Download them, or remove the modality.'}"
            )
    recordings = pair_files(root, selected_files)
    if not recordings:
        fix = "Give the root of such a tree. For other files, give a cohort table."
        raise InputError(
            f"{root}: it has no PsiConnect, fMRIPrep, XCP-D or BIDS EEG files that can be read. "
            f"{_suggest_fmri_fix(files) or fix}"
        )
    for modality, (source_files, reason) in sources.items():
        recordings += list_unprocessed_recordings(recordings, modality, source_files, reason)
    return recordings


def _suggest_fmri_fix(files: list[BidsFile]) -> str:
    if surface_file := next(filter(file_types.is_surface_data, files), None):
        return (
            f"Its CIFTI or GIFTI files, such as {surface_file.name.filename}, have a series for "
            "each vertex. Parcellate them with XCP-D's --atlases or `wb_command -cifti-parcellate`."
        )
    if image := next(filter(file_types.is_fmri_file, files), None):
        return (
            f"Its images, such as {image.name.filename}, are not named as being in MNI152 space. "
            "Preprocess them with fMRIPrep."
        )
    return ""


def _glob_files(root: Path, pattern: str) -> list[BidsFile]:
    paths = sorted(root.glob(pattern))
    return [BidsFile(p.relative_to(root).as_posix(), parse_filename(p.name)) for p in paths]


def _describe_recordings(
    recordings: list[Recording], modalities: list[str]
) -> dict[str, list[str]]:
    """Return the columns that the file names give."""

    def get_values(key: str, default: str = "") -> list[str]:
        # A participant without files has no session, task or run.
        return [r.entities[key] or default if key in r.entities else "" for r in recordings]

    columns = {
        "participant": [f"sub-{subject}" for subject in get_values("sub")],
        "session": get_values("ses"),
        "task": get_values("task", "all"),
        "run": get_values("run"),
    }
    for key in get_acquisition_entities():
        values = [{m: f.name.entities.get(key, "") for m, f in r.files.items()} for r in recordings]
        varying_modalities = [m for m in modalities if len({v[m] for v in values if m in v}) > 1]
        if varying_modalities and key not in ("sub", "ses", "task", "run"):
            columns[key] = [
                "+".join(sorted({v.get(m, "") for m in varying_modalities} - {""})) for v in values
            ]
    for modality in modalities:
        columns[modality] = [
            r.files[modality].path if modality in r.files else "" for r in recordings
        ]
    return columns


def apply_dataset_defaults(path: Path, options: Modality) -> Modality:
    """Return `options` with the defaults of `t_r` and `dummy_volumes` for a PsiConnect image.

    Those images have no sidecar, an unreliable header, and five empty volumes.
    """
    if not path.name.endswith(_PSICONNECT_IMAGE_SUFFIX):
        return options
    dummy_count = 5 if options.dummy_volumes is None else options.dummy_volumes
    return options.model_copy(update={"t_r": options.t_r or 0.91, "dummy_volumes": dummy_count})


def normalize_label(label: str) -> str:
    """Return one canonical form for `Drug` and `drug`, `1.0` and `1`, `ses-01` and `01`."""
    return re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", label.casefold().removeprefix("ses-"))


def find_label_column(table: pd.DataFrame, root: Path, data: DataSection) -> str:
    values_by_column = {
        name: {*map(normalize_label, table[name])} - {""} for name in table if name != "participant"
    }
    if data.label_from and data.label_from in values_by_column:
        return data.label_from
    if data.label_from:
        raise InputError(
            f"{root}: it has no {data.label_from} to label by. "
            f"{suggest_name(data.label_from, values_by_column)}"
        )
    expected_labels = {*map(normalize_label, data.labels or ["0", "1"])}
    matching_columns = [
        name
        for name in values_by_column
        if values_by_column[name] >= expected_labels and name != "run"
    ]
    if len(matching_columns) == 1 and (data.labels or matching_columns == ["label"]):
        return matching_columns[0]
    choices = [
        f"{name} ({format_truncated_list(sorted(values))})"
        for name, values in values_by_column.items()
        if 2 <= len(values) <= 6
    ]
    raise InputError(
        f"{root}: say where the labels are, with data.label_from and data.labels. It offers: "
        f"{format_truncated_list(choices, 20) or 'nothing; add a column to participants.tsv'}."
    )
