"""Write a study's cohort as a table of its files, or as a prepared study with its graphs."""

import os
from dataclasses import astuple
from pathlib import Path

import pandas as pd

from brainmgf.data.cohort_index import PREPARED_ROW_COLUMN
from brainmgf.data.graphs.connectome import SUFFIX
from brainmgf.data.table.families import get_family_column
from brainmgf.data.table.masking import mask_table
from brainmgf.errors import InputError
from brainmgf.planning.design import Design
from brainmgf.report.formats import frame_to_csv
from brainmgf.report.writer import format_yaml
from brainmgf.tracking import trust
from brainmgf.tracking.manifest_builder import list_stored_columns
from brainmgf.tracking.study_file import dump_study
from brainmgf.utils.files import (
    compute_checksum,
    compute_digest,
    make_private_directory,
    require_empty_directory,
    write_atomically,
)
from trainables.user_code import UserCode


def write_cohort_table(design: Design, path: Path) -> None:
    cohort_index = design.cohort.index
    if design.study.data.cohort == "simulated":
        raise InputError(
            "the simulated cohort has no files to list. Use `brainmgf prepare` for its graphs."
        )
    require_empty_directory(path)
    table = cohort_index.table.drop(list(cohort_index.unlabelled))
    for column in cohort_index.file_columns:
        table[column] = [
            cell and os.path.relpath(cohort_index.directory / cell, path.resolve().parent)
            for cell in table[column]
        ]
    write_atomically(path, frame_to_csv(table))


def write_prepared_study(design: Design, directory: Path) -> Path:
    """Write the study to `directory` and return its YAML file. Graph and fit ids stay equal."""
    cohort, study = design.cohort, dump_study(design)
    schema = cohort.index.schema
    unmasked_columns = [*list_stored_columns(design), *design.study.data.covariates]
    unmasked_columns.append(design.study.data.event_from or "")
    table = mask_table(
        cohort.index.table.drop(list(cohort.index.unlabelled)), schema, unmasked_columns
    )
    make_private_directory(directory)
    for modality, graphs in cohort.graphs.items():
        files = {}
        for row in graphs:
            content = graphs[row].to_bytes()
            files[row] = f"graphs/{graphs[row].id}.{compute_checksum(content)}{SUFFIX}"
            write_atomically(directory / files[row], content)
        table[modality] = [files.get(row, "") for row in table.index]
    if event_column := design.study.data.event_from:  # new recordings for its models need it too
        table[event_column] = table.index.map(cohort.index.events)
    if len(excluded := cohort.list_exclusions().drop(table.index, errors="ignore")):
        table = pd.concat([table, excluded]).sort_index()
    write_atomically(
        directory / "cohort.csv", frame_to_csv(table.reset_index(names=PREPARED_ROW_COLUMN))
    )
    study["data"] |= {"cohort": "cohort.csv", "label_from": None}
    study["data"] |= {"participant_from": None, "sheets": None, "where": {}}  # all applied already
    study["data"]["family_from"] = get_family_column(schema)
    study["data"]["columns"] = {
        name: spec.type for name, spec in schema.items() if spec.type != "file"
    }
    for options in (study["data"]["modalities"] or {}).values():
        options |= {"column": None, "files": None, "entities": {}}
        if options["names"]:
            content = Path(options["names"]).read_bytes()
            options["names"] = (
                f"names/{compute_checksum(content)[:8]}-{Path(options['names']).name}"
            )
            write_atomically(directory / options["names"], content)
    for entry, variant in zip(study["variants"], design.variants, strict=True):
        if variant.model.source:
            file = _write_user_code(variant.model.source, directory)
            entry["model"] = f"{file}:{variant.model.code}"
    write_atomically(directory / "study.yaml", format_yaml(study))
    trust.trust_sources(variant.model.source for variant in design.variants)
    return directory / "study.yaml"


def _write_user_code(code: UserCode, directory: Path) -> Path:
    """Write a model's file with its local modules, and return its path relative to `directory`."""
    name = compute_digest(astuple(code))[:8]
    for path, text in code.modules:
        write_atomically(directory / "models" / name / path, text)
    file = Path("models", name, *code.package.split("."), f"{name}.py")
    write_atomically(directory / file, code.text)
    return file
