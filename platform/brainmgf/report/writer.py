"""Write a results directory's tables, and then its report."""

import errno
import io
import json
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from ruamel.yaml import YAML

from brainmgf.analysis.frames import Frames, build_frames
from brainmgf.analysis.missing_runs import describe_fix, find_missing_runs, format_missing_runs
from brainmgf.analysis.results import Results
from brainmgf.errors import InputError
from brainmgf.planning.outcome import UNUSABLE_STATUSES
from brainmgf.report import prose
from brainmgf.report.answer import build_answer
from brainmgf.report.band_power import build_band_power_table
from brainmgf.report.chosen_study import build_chosen_study, recommend_settings
from brainmgf.report.contributions import build_contribution_frames, build_networks_table
from brainmgf.report.formats import Table, escape_markdown, frame_to_csv
from brainmgf.report.output_files import REPORT, FileGroup, OutputDirectory
from brainmgf.report.tables import build_tables
from brainmgf.report.tables_result import Tables
from brainmgf.tracking.backend import restore_deleted_experiment
from brainmgf.tracking.results_directory import LOG_FILE, is_sweep_running
from brainmgf.tracking.store import CorruptArtifactError, Store

if TYPE_CHECKING:
    from brainmgf.tracking.recorder import LinkFormatter, Recorder

_MAX_LISTED_FAILURES = 10
_MAX_DESCRIPTION_LENGTH = 5000  # MLflow's limit


def write_summary(store: Store, output_directory: Path, recorder: Recorder | None = None) -> Tables:
    """Write the tables and the report. With `recorder`, also log the scores and files to MLflow."""
    results = Results(store)
    missing_run_warnings = (
        _describe_recomputed_runs(results)
        if recorder
        else _check_missing_runs(results, output_directory)
    )
    frames = build_frames(results)
    tables = Tables(frames, _build_all_tables(results, frames))
    tables.folder = output_directory
    tables.failures = _describe_failures(frames, results.manifest.smoke)
    tables.simulated = results.manifest.simulated
    if not results.manifest.smoke:
        tables.answers = {task: build_answer(results, frames, task) for task in results.tasks}
    if recorder:
        recorder.log_tables(frames, recommend_settings(results))
    file_names: list[str] = []
    try:
        file_names = _write_files(
            results, tables, OutputDirectory(output_directory, None if recorder else store.read_at)
        )
    except OSError as error:
        if recorder or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        tables.folder = None
        tables.warnings.append(
            f"{output_directory} is read-only, so its files were not written again."
        )
    if recorder:
        recorder.log_files(
            output_directory,
            file_names,
            partial(_build_experiment_description, results, tables, file_names),
        )
        store.flush_writes()
        # The experiment may have been deleted during the sweep.
        store.warnings += restore_deleted_experiment(store.backend)
    tables.warnings += store.warnings + missing_run_warnings
    return tables


def format_yaml(value: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.add_representer(
        type(None), lambda r, _: r.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(value, text)
    return text.getvalue()


def _build_experiment_description(
    results: Results, tables: Tables, files: list[str], format_link: LinkFormatter
) -> str:
    """Return the MLflow experiment's description, in Markdown."""
    links = [f"[The report]({format_link(REPORT)})"] if REPORT in files else []
    links.append(f"[All tables]({format_link('summary.csv')})")
    lines = [
        ("" if task == "all" else f"{task}. ") + " ".join(answer[:3])
        for task, answer in tables.answers.items()
    ]
    views = "Views has a ranking for each task, the folds and the fits."
    heading = f"{prose.format_banner(results.manifest)}{' · '.join(links)}. {views}"
    return "\n\n".join([heading, *map(escape_markdown, lines)])[:_MAX_DESCRIPTION_LENGTH]


def _check_missing_runs(results: Results, output_directory: Path) -> list[str]:
    """Return a warning about missing runs.

    Raise `InputError` if incomplete tables would replace complete ones and no sweep is running.
    """
    missing = find_missing_runs(results)
    if not missing:
        return []
    text = f"deleted or corrupt runs:{format_missing_runs(missing)}\n{describe_fix(missing)}"
    if any(run.blocks_tables for run in missing) and not is_sweep_running(output_directory):
        raise InputError(f"the tables in {output_directory} are left unchanged, because of {text}")
    return [f"the study has {text}"]


def _describe_recomputed_runs(results: Results) -> list[str]:
    missing = find_missing_runs(results)
    warning = f"deleted or corrupt runs were recomputed:{format_missing_runs(missing)}"
    return [warning] if missing else []


def _write_files(results: Results, tables: Tables, output: OutputDirectory) -> list[str]:
    """Write the tables first, since the report takes seconds. Return the file names."""
    digest = results.compute_digest() if results.manifest.report_enabled else ""
    # A sweep that changed nothing keeps its report. Otherwise it is removed as the tables change.
    report_files = (
        output.list_current_report_files(digest) if digest and output.as_of is None else []
    )
    groups: dict[FileGroup, dict[str, bytes]] = {"tables": _render_table_files(results, tables)}
    if not report_files:
        groups["report"] = {}
    is_current = output.replace_files(groups)
    tables.previous_directory = output.previous_directory
    if is_current and digest:
        files = _render_report_files(results, tables, output.path, should_draw=not report_files)
        if not report_files:
            is_current = output.replace_files({"report": files}, "" if tables.warnings else digest)
            report_files = list(files)
    if not is_current:
        tables.warnings.append("newer results were written meanwhile, and those files are kept.")
    return [*groups["tables"], *report_files]


def _render_table_files(results: Results, tables: Tables) -> dict[str, bytes]:
    files = {f"{name}.csv": _format_csv(results, table) for name, table in tables.items()}
    for name, table in tables.formatted.items():
        files |= table.render_files(name)
    files["study.yaml"] = format_yaml(results.study) + _format_settings_comment(results)
    if chosen := build_chosen_study(results):
        comments, study = chosen
        files["chosen.yaml"] = "".join(f"# {line}\n" for line in comments) + format_yaml(study)
    return {name: text.encode() for name, text in files.items()}


def _format_csv(results: Results, table: pd.DataFrame) -> str:
    return frame_to_csv(table.assign(data="simulated") if results.manifest.simulated else table)


def _format_settings_comment(results: Results) -> str:
    """Return the fixed settings as a comment: as variant keys they would override `settings` and `search`."""
    lines = [json.dumps({name: variant.fixed})[1:-1] for name, variant in results.variants.items()]
    heading = "What each variant ran with, apart from what was searched:"
    return "".join(f"# {line}\n" for line in [heading, *lines])


def _build_all_tables(results: Results, frames: Frames, **extra_tables: Table) -> dict[str, Table]:
    return build_tables(
        results, frames, band_power=build_band_power_table(results, frames), **extra_tables
    )


def _render_report_files(
    results: Results, tables: Tables, output_directory: Path, should_draw: bool
) -> dict[str, bytes]:
    files = {}
    try:
        for name, table in build_contribution_frames(results).items():
            tables[name] = table
            files[f"{name}.csv"] = _format_csv(results, table).encode()
        if (networks := build_networks_table(results, tables)).rows:
            tables.formatted = _build_all_tables(results, tables, networks=networks)
            files |= {
                name: text.encode() for name, text in networks.render_files("networks").items()
            }
        if should_draw:
            from brainmgf.report.html import draw_report

            files |= draw_report(results, tables)
    except CorruptArtifactError as error:
        tables.warnings.append(f"the report could not be drawn: {error}")
    except Exception as error:  # the tables are already written
        with suppress(OSError), (output_directory / LOG_FILE).open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
        tables.warnings.append(
            f"the report could not be drawn ({error}); {LOG_FILE} has the details."
        )
    return files


def _describe_failures(frames: dict[str, pd.DataFrame], smoke: bool) -> list[str]:
    fits = frames["fits"]
    failed = fits[fits["status"].isin(UNUSABLE_STATUSES)]
    lines = [
        f"  {name}: {len(group)} {status}: {' '.join(str(error).split())}"
        for (name, status, error), group in failed.groupby(
            ["variant", "status", "error"], sort=False
        )
    ]
    lines += [
        f"  {row['variant']}: {row['failed']} permutations failed"
        for row in frames["permutations"].to_dict("records")
        if row["failed"]
    ]
    lines += [
        f"  {row['variant']}: training on {row['share']:.0%} of the participants failed"
        for row in frames["learning_curve"].query("status == 'failed'").to_dict("records")
    ]
    heading = "Some fits failed; fits.csv has each. The next run retries all that did not diverge."
    return (
        ["Some fits failed:" if smoke else heading, *lines[:_MAX_LISTED_FAILURES]] if lines else []
    )
