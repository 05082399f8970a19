"""Find and describe a study's current runs that are deleted or corrupt."""

from collections.abc import Iterator
from typing import NamedTuple

from brainmgf.analysis.results import Results, Row
from brainmgf.tracking.checksums import EXPLANATION
from brainmgf.tracking.records import format_variant_name

_MAX_LISTED_RUNS = 10


class MissingResult(NamedTuple):
    row: Row
    message: str
    is_deleted: bool  # a deleted run can be restored
    blocks_tables: bool  # whether the tables require the run


def find_missing_runs(results: Results) -> list[MissingResult]:
    """Return the runs that were missing when the store was opened, even if since recomputed."""
    return list(dict.fromkeys([*_find_missing_fits(results), *_find_missing_permutations(results)]))


def format_missing_runs(missing: list[MissingResult]) -> str:
    lines = [f"\n  {run.message}" for run in missing[:_MAX_LISTED_RUNS]]
    omitted_count = len(missing) - len(lines)
    return "".join(lines) + (f"\n  and {omitted_count} more" if omitted_count else "")


def describe_fix(missing: list[MissingResult]) -> str:
    fixes = []
    if any(run.is_deleted for run in missing):
        fixes.append("restore the runs in `brainmgf ui` (State: Deleted)")
    if not all(run.is_deleted for run in missing):
        fixes.append("copy the files again")
    return f"To fix it, {' and '.join(fixes)}, or run the sweep again, which trains only these."


def _find_missing_fits(results: Results) -> Iterator[MissingResult]:
    store, manifest = results.store, results.manifest
    for fold in results.folds:
        task, variant, repeat, fold_index = fold.key_columns.values()
        name = f"{format_variant_name(task, variant)}, repeat {repeat} fold {fold_index}"
        for fit in (fit for candidate in fold.candidates for fit in candidate.fits):
            run, is_absent = store.missing_runs.get(fit), fit not in store.runs
            if run and run.artifact == EXPLANATION:
                if manifest.report_enabled and fit in fold.selected_fits:
                    yield MissingResult((task, variant), f"{name}: {run.cause}", False, False)
            elif run:
                yield MissingResult((task, variant), f"{name}: {run.cause}", run.deleted, is_absent)
            elif is_absent and store.is_finished(fold.search_key):
                message = f"{name}: a fit was deleted and erased from MLflow"
                yield MissingResult((task, variant), message, False, True)


def _find_missing_permutations(results: Results) -> Iterator[MissingResult]:
    for entry in results.manifest.permutations:
        row = entry.task, entry.variant
        for number, key in enumerate(entry.keys, 1):
            if run := results.store.missing_runs.get(key):
                message = f"{format_variant_name(*row)}, permutation {number}: {run.cause}"
                yield MissingResult(row, message, run.deleted, key not in results.store.runs)
