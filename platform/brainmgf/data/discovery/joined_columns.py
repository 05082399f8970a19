"""Joins the tabular files of a BIDS dataset into the columns of one cohort table."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from brainmgf.data.discovery.recordings import Recording
from brainmgf.data.discovery.tabular_files import (
    AlignedTable,
    Record,
    align_file,
    align_participants,
    align_scans,
    align_sessions,
)
from brainmgf.errors import format_truncated_list


@dataclass
class JoinedColumns:
    columns: dict[str, list[str]] = field(default_factory=dict)
    unusable_columns: dict[str, str] = field(default_factory=dict)  # each with the cause and fix
    notes: list[str] = field(default_factory=list)  # about the files and columns that are not used


def list_dataset_roots(root: Path) -> list[Path]:
    """Return the raw dataset that `root` is a derivative of, if any, and then `root`."""
    ancestors = [root.absolute(), *root.absolute().parents[:2]]
    return [*[path.parent for path in ancestors if path.name == "derivatives"][:1], root]


def join_columns(
    roots: list[Path],
    participants: dict[Path, dict[str, list[Record]]],
    recordings: list[Recording],
    reserved_names: Collection[str],
) -> JoinedColumns:
    """Join all tabular files to `recordings`. `participants` has each participants.tsv's rows.

    A session's value replaces its participant's, and a scan's replaces its session's. A column of
    phenotype/ whose name is taken is qualified with its file's, as in `adhd.total`.
    """
    levels = [align_participants(path, rows, recordings) for path, rows in participants.items()]
    for root in roots:
        if (path := root / "sessions.tsv").exists(follow_symlinks=False):
            levels.append(align_file(path, path.name, recordings))
        levels.append(align_sessions(root, recordings))
    levels += [align_scans(root, recordings) for root in roots]
    phenotype_paths = {
        p.name: p for root in roots for p in sorted(root.glob("phenotype/[!.]*.tsv"))
    }
    phenotypes = [align_file(p, f"phenotype/{n}", recordings) for n, p in phenotype_paths.items()]

    joined = JoinedColumns()
    for table in levels:
        for name, cells in table.columns.items():
            _overlay_column(
                joined, _qualify_name(table, name) if name in reserved_names else name, cells
            )
    _add_phenotypes(joined, phenotypes, reserved_names)
    for table in (*levels, *phenotypes):
        joined.notes += [f"not read: {error}" for error in table.errors]
        for cause in dict.fromkeys(table.unusable_columns.values()):
            names = [
                name
                for name, column_cause in table.unusable_columns.items()
                if column_cause == cause
            ]
            joined.notes.append(f"{format_truncated_list(names)} not read: {cause}")
        joined.unusable_columns |= table.unusable_columns
    return joined


def _add_phenotypes(
    joined: JoinedColumns, phenotypes: list[AlignedTable], reserved_names: Collection[str]
) -> None:
    tables_by_name = defaultdict(list)
    for table in phenotypes:
        for name in table.columns:
            tables_by_name[name].append(table)
    for name, tables in tables_by_name.items():
        versions = [table.columns[name] for table in tables]
        versions += [joined.columns[name]] if name in joined.columns else []
        is_one_column = name not in reserved_names and all(
            _is_same_column(*pair) for pair in combinations(versions, 2)
        )
        for table in tables:
            _overlay_column(
                joined, name if is_one_column else _qualify_name(table, name), table.columns[name]
            )
        if not is_one_column:
            choices = " or ".join(_qualify_name(table, name) for table in tables)
            joined.unusable_columns[name] = f"it is in several tables. Name {choices}."


def _is_same_column(first: list[str], second: list[str]) -> bool:
    """Return whether the columns overlap and agree; two questionnaires' totals may not overlap."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a and b]
    return bool(pairs) and all(a.casefold() == b.casefold() for a, b in pairs)


def _overlay_column(joined: JoinedColumns, name: str, cells: list[str]) -> None:
    previous = joined.columns.get(name, cells)
    joined.columns[name] = [new or old for old, new in zip(previous, cells, strict=True)]


def _qualify_name(table: AlignedTable, name: str) -> str:
    return f"{Path(table.name).stem.casefold()}.{name}"
