"""The cohort index: the participant, label, task and files of each recording in a study."""

import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from brainmgf.config.schema import DataSection, Modality, Validation
from brainmgf.data.discovery.companion_files import EEG_EXTENSIONS
from brainmgf.data.discovery.datasets import derive_table
from brainmgf.data.discovery.patterns import NoMatchingFileError, is_recording, match_row_files
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.connectome import READERS, SUFFIX
from brainmgf.data.simulated import build_simulated_table
from brainmgf.data.table.dataframe_input import save_recordings
from brainmgf.data.table.exclusions import REASON_COLUMN, WHERE_REASON, describe_row, list_rows
from brainmgf.data.table.labels import read_labels
from brainmgf.data.table.loader import build_typed_table
from brainmgf.data.table.masking import restore_names
from brainmgf.data.table.reader import MISSING_MARKERS, PARTICIPANT_HEADINGS, read_table
from brainmgf.data.table.row_filter import filter_rows
from brainmgf.data.table.schema import Schema
from brainmgf.errors import InputError, suggest_name
from brainmgf.utils.files import compute_digest, get_cache_directory, write_atomically
from brainmgf.utils.spreadsheet import unescape_formula

PREPARED_ROW_COLUMN = "brainmgf_row"
FILE_EXTENSIONS = (
    *(ending for endings in READERS for ending in endings),
    *EEG_EXTENSIONS,
    SUFFIX,
    ".simulated",
)


@dataclass
class CohortIndex:
    origin: str
    directory: Path  # the base of relative paths
    table: pd.DataFrame  # all text, indexed by `row`; only the study's tasks
    schema: Schema
    labels: list[str]  # with two labels, the negative is first; empty for a numeric target
    tasks: list[str]
    modalities: dict[str, Modality]  # the study's, each with its column filled in
    file_columns: list[str]
    errors: list[str]
    unlabelled: dict[int, str]  # by row: the reason why it has no target
    # By column and row, for a file that several participants share: the row's index, and their ids.
    shared_files: dict[tuple[str, int], tuple[int, tuple[str, ...]]] = field(default_factory=dict)
    temporary_directory: object = None  # owns the files of a data frame's recordings
    all_rows: pd.DataFrame = field(
        default_factory=pd.DataFrame
    )  # including rows filtered from `table`
    notes: list[str] = field(default_factory=list)  # about the tables of a BIDS directory
    events: dict[int, str] = field(default_factory=dict)  # by row: the cell of data.event_from

    def get_options(self, modality: str) -> Modality:
        return self.modalities.get(modality) or Modality(column=modality)

    def get_path(self, row: int, modality: str) -> Path | None:
        cell = self.table.at[row, self.get_options(modality).column]
        return self.directory / Path(cell.replace("\\", "/")).expanduser() if cell else None

    def describe_row(self, row: int) -> str:
        return describe_row(self.table.loc[row])


def build_cohort_index(
    data: DataSection,
    labelled: bool = True,
    frame: pd.DataFrame | None = None,
    validation: Validation | None = None,
) -> CohortIndex:
    """Read and type the cohort table. If `frame` is given, `data.cohort` is only its name."""
    source, errors, notes, temporary_directory = Path(data.cohort), list[str](), list[str](), None
    frame = data._frame if frame is None else frame
    is_derived = data.cohort == "simulated" or source.is_dir()
    if is_derived:
        if labelled and any(options.files for options in (data.modalities or {}).values()):
            raise InputError(f"{source}: `files` needs a cohort table. Remove it, or give a table.")
        if labelled and (data.participant_from or data.sheets):
            raise InputError(f"{source}: participant_from and sheets are for a table. Remove them.")
        if data.cohort == "simulated":
            table = build_simulated_table()
        else:
            table, notes = derive_table(source, data, labelled)
        locations = [f"{data.cohort}, {participant_id}" for participant_id in table["participant"]]
    else:
        if frame is not None:
            temporary_directory = tempfile.TemporaryDirectory(prefix="brainmgf")
            frame = save_recordings(frame, Path(temporary_directory.name))
        table = _read_cohort_table(data, labelled, frame)
        if PREPARED_ROW_COLUMN in table:
            table = table.rename(columns=unescape_formula).map(unescape_formula).astype(object)
        locations = [f"{source}, line {line}" for line in table.index]
    if table.empty:
        raise InputError(f"{source}: it lists no recordings. Add a row for each.")
    table = restore_names(table)
    # A prepared study keeps the row numbers of its source table.
    table.index = (
        table.pop(PREPARED_ROW_COLUMN).astype(int).to_list()
        if PREPARED_ROW_COLUMN in table
        else range(len(table))
    )
    locations_by_row = dict(zip(table.index, locations, strict=True))
    all_rows = list_rows(table)
    table = table[all_rows[REASON_COLUMN] == ""].drop(columns=REASON_COLUMN, errors="ignore")
    file_columns = [
        name for name in table if table[name].str.lower().str.endswith(FILE_EXTENSIONS).any()
    ]
    declared_columns = [options.column or name for name, options in (data.modalities or {}).items()]
    file_columns += [
        c
        for c in dict.fromkeys(declared_columns or ["eeg", "fmri"])
        if c in table and c not in file_columns
    ]
    for name in file_columns:
        table[name] = table[name].mask(table[name].str.casefold().isin(MISSING_MARKERS), "")
    if "task" not in table or not table["task"].any():
        table["task"] = "all"
    typed = build_typed_table(table, data, file_columns, validation)
    if typed.errors and labelled:  # a prediction reads only the covariates, and checks those
        raise InputError(*typed.errors)
    table, schema = typed.table, typed.schema
    shared_files = _find_shared_files(table, file_columns)
    all_rows.update(list_rows(table))
    if data.where:
        selected = filter_rows(table, data, schema)
        all_rows.loc[table.index.difference(selected.index), REASON_COLUMN] = WHERE_REASON
        table = selected
    tasks = _resolve_tasks(table, data, errors)
    for name in ("participant", "task"):
        empty_rows = table.index[table[name] == ""]
        errors += group_errors(
            {locations_by_row[row]: f"its {name} is empty. Fill it in." for row in empty_rows}
        )
    table = table[table["task"].isin(tasks) & (table["participant"] != "")]

    events = _list_events(table, data)
    labels, unlabelled = data.labels or [], dict[int, str]()
    if labelled:
        parsed = read_labels(table["label"], schema["label"], data, locations_by_row, is_derived)
        table, labels, unlabelled = (
            table.assign(label=parsed.cells),
            parsed.labels,
            parsed.unlabelled,
        )
        errors += parsed.errors
    if data.missing == "keep" and not labelled:  # all new recordings may lack a modality
        expected_columns = list(data.modalities or {}) if source.is_dir() else declared_columns
        if any(name in table for name in expected_columns):
            table = table.assign(**{name: "" for name in expected_columns if name not in table})
    modalities = _resolve_modalities(table, data, source.is_dir())
    file_columns += [
        m.column for m in modalities.values() if m.column and m.column not in file_columns
    ]
    if labelled and not is_derived:
        errors += [
            f"data.modalities.{name}: `entities` selects files in a BIDS directory, and the cohort is a "
            "table. Remove it."
            for name, options in modalities.items()
            if options.entities
        ]
    all_rows.update(list_rows(table))
    directory = source if source.is_dir() else source.parent
    return CohortIndex(
        data.cohort,
        directory,
        table,
        schema,
        labels,
        tasks,
        modalities,
        file_columns,
        errors,
        unlabelled,
        shared_files,
        temporary_directory,
        all_rows,
        notes,
        events,
    )


def find_missing_files(paths: list[Path]) -> list[Path]:
    """Return the `paths` that do not exist, or that a DataLad clone has not fetched."""
    file_paths = [path for path in dict.fromkeys(paths) if path.suffix != ".simulated"]
    return [path for path in file_paths if not is_recording(path) or _is_unfetched(path)]


def describe_missing_files(index: CohortIndex, missing_paths: list[Path]) -> list[str]:
    unfetched = [path for path in missing_paths if _is_unfetched(path)]
    cause = f"there is no such file. Fix its path in {index.origin}, or empty that cell."
    errors = group_errors({path: cause for path in missing_paths if not _is_unfetched(path)})
    return errors + ([_format_fetch_instructions(index.directory, unfetched)] if unfetched else [])


def _read_cohort_table(
    data: DataSection, labelled: bool, frame: pd.DataFrame | None
) -> pd.DataFrame:
    column = data.label_from or "label"
    declared_headings = [data.participant_from] if data.participant_from else []
    table = read_table(
        Path(data.cohort),
        ["participant", column][: 1 + labelled],
        frame,
        participant_headings=declared_headings
        if declared_headings and labelled
        else [*declared_headings, *PARTICIPANT_HEADINGS],
        sheets=data.sheets or [],
        label_column=column,
        labels=data.labels or [],
    )
    _add_pattern_columns(table, data, labelled)
    return table.assign(label=table.pop(column) if column in table else "")


def _list_events(table: pd.DataFrame, data: DataSection) -> dict[int, str]:
    if not data.event_from:
        return {}
    column = "label" if data.event_from == data.label_from else data.event_from
    if column not in table:
        raise InputError(
            f"{data.cohort}: it has no column {column} for data.event_from. {suggest_name(column, table)}"
        )
    return table[column].to_dict()


def _find_shared_files(
    table: pd.DataFrame, file_columns: list[str]
) -> dict[tuple[str, int], tuple[int, tuple[str, ...]]]:
    """Return `CohortIndex.shared_files`. Call it before filtering: stacked arrays have every row."""
    shared_files: dict[tuple[str, int], tuple[int, tuple[str, ...]]] = {}
    for column in file_columns:
        repeated = table[table[column].duplicated(keep=False) & (table[column] != "")]
        for _, rows in repeated.groupby(column):
            if len(rows[["participant", "label"]].drop_duplicates()) > 1:
                ids = tuple(rows["participant"])
                shared_files |= {(column, row): (i, ids) for i, row in enumerate(rows.index)}
    return shared_files


def _add_pattern_columns(table: pd.DataFrame, data: DataSection, labelled: bool) -> None:
    """Add a column for each modality with a `files` pattern, unless unlabelled data has one."""
    is_optional = data.missing == "keep" and not labelled
    for name, options in (data.modalities or {}).items():
        if options.files and (labelled or name not in table):
            try:
                if options.column not in (None, name):
                    raise InputError("it has both files and a column. Keep one.")
                alias = re.escape(f"{{{data.participant_from or 'participant'}}}")
                pattern = re.sub(alias, "{participant}", options.files, flags=re.I)
                table[name] = match_row_files(table, pattern, Path(data.cohort).parent)
            except InputError as error:
                if not (is_optional and isinstance(error, NoMatchingFileError)):
                    raise InputError(f"{data.cohort}, the modality {name}: {error}") from None


def _resolve_tasks(table: pd.DataFrame, data: DataSection, errors: list[str]) -> list[str]:
    available = {
        task.casefold(): task for task in sorted({*table["task"]} - {""}, key=str.casefold)
    }
    requested = list(dict.fromkeys(task.casefold() for task in data.tasks or available))
    for task in requested:
        if task not in available:
            fix = (
                "It has no tasks: remove data.tasks."
                if [*available] == ["all"]
                else suggest_name(task, available.values())
            )
            errors.append(f"{data.cohort}: no recording has the task {task}. {fix}")
    return [available[task] for task in requested if task in available] or list(available.values())


def _resolve_modalities(
    table: pd.DataFrame, data: DataSection, by_name: bool
) -> dict[str, Modality]:
    declared = data.modalities or {name: Modality() for name in ("eeg", "fmri") if name in table}
    modalities = {
        name: options.model_copy(update={"column": name if by_name else options.column or name})
        for name, options in sorted(declared.items())
    }
    if missing_columns := {
        name: m.column for name, m in modalities.items() if m.column not in table
    }:
        raise InputError(
            *(
                f"{data.cohort}: it has no column {column} for the modality {name}. {suggest_name(column, table)}"
                for name, column in missing_columns.items()
            )
        )
    return modalities


def _is_unfetched(path: Path) -> bool:
    """Return whether `path` is a git-annex placeholder: a dangling link or a pointer file."""
    if not path.is_file():
        return path.is_symlink() and "annex" in str(path.readlink())
    return path.stat().st_size < 1000 and path.read_bytes().startswith(b"/annex/objects/")


def _format_fetch_instructions(directory: Path, paths: list[Path]) -> str:
    names = [
        str(path.relative_to(directory) if path.is_relative_to(directory) else path)
        for path in paths
    ]
    command = f"datalad get -- {shlex.join(names)}"
    if len(names) > 40:
        list_path = get_cache_directory() / f"needed-{compute_digest(names)[:8]}.txt"
        write_atomically(list_path, "".join(f"{shlex.quote(name)}\n" for name in names))
        command = f"xargs datalad get -- < {shlex.quote(str(list_path))}"
    return (
        f"{directory}: {len(names)} files that the study needs are not downloaded, such as {names[0]}. "
        f"To download only those, run:\n  cd {shlex.quote(str(directory))} && {command}"
    )
