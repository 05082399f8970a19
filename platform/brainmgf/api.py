"""The commands, as Python functions."""

import os
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from brainmgf.config.loader import StudySource, load_study
from brainmgf.errors import InputError, suggest_name
from brainmgf.execution.messages import Device
from brainmgf.tracking.backend import MLFLOW_SETTINGS
from brainmgf.tracking.results_directory import LOG_FILE, ResultsDirectory, get_default_directory
from brainmgf.utils.files import require_empty_directory
from brainmgf.utils.processes import override_environment

# Heavier modules are imported lazily, so that configuration errors are reported quickly.
if TYPE_CHECKING:
    import pandas as pd

    from brainmgf.commands.export import ExportedModel
    from brainmgf.report.check_overview import Overview
    from brainmgf.report.external import Evaluation
    from brainmgf.report.tables_result import Tables
    from brainmgf.tracking.ui.launcher import Server

Location = str | os.PathLike[str]


@override_environment()
def run(
    study: StudySource,
    out: Location | None = None,
    *,
    cohort: Location | pd.DataFrame | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    workers: int | None = None,
    device: Device = "auto",
    smoke: bool = False,
    refit: str | Collection[str] = (),
) -> Tables:
    """Train the fits that are missing, then write the tables and the report.

    Args:
        study: A study's YAML file, or a dict like one.
        out: The results directory. Default: `results/NAME`, after the study's name.
        cohort: A table, a directory or a data frame, overriding `data.cohort`.
        overrides: Keys of the study to replace, as in `{"settings.epochs": 20}`.
        address: A running Ray cluster, as HOST:PORT or `auto`. Default: this machine alone.
        workers: How many processes train on this machine. Default: one per core.
        device: Where networks train: `auto`, `cpu` or `cuda`.
        smoke: Train every variant for one epoch, store nothing, and estimate the full duration.
        refit: A variant, or several, to train again although its fits are stored.

    Returns:
        The tables as data frames. Fits that failed are listed in its `failures`.

    Raises:
        InputError: The study or its data are invalid. Nothing has been trained.
        SweepError: The sweep could not continue. Completed fits are stored.

    Example:
        >>> tables = brainmgf.run("study.yaml", overrides={"variants": ["ridge", "chance"]})
        >>> tables.summary[["variant", "auc_mean", "verdict"]]
    """
    config, origin, errors = load_study(study, cohort, overrides)
    if workers is not None and (workers < 1 or address):
        errors.append(
            "--workers is the number of processes on this machine: 1 or more, without --address."
        )
    if device not in get_args(Device):
        errors.append(
            f"--device {device}: unknown device. {suggest_name(device, get_args(Device))}"
        )
    with ExitStack() as stack:
        uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None
        if smoke:
            out = stack.enter_context(tempfile.TemporaryDirectory(prefix="brainmgf"))
            uri = None
        results_directory = ResultsDirectory(
            Path(out) if out else get_default_directory(config.name), stack, uri
        )
        try:
            results_directory.reserve_for_study(config.name)
        except InputError as error:
            raise InputError(*errors, *error.errors) from None
        if not errors:
            results_directory.prepare_store()

        from brainmgf.commands.refit import delete_variant_runs, validate_variant_names
        from brainmgf.commands.sweep import Driver
        from brainmgf.execution.duration import estimate_duration
        from brainmgf.execution.tune_process import TuneProcess
        from brainmgf.planning.design import make_smoke_design
        from brainmgf.planning.stages import make_design
        from brainmgf.report.writer import write_summary

        tune = TuneProcess(address, workers, device)
        stack.callback(tune.close)

        def start_tune_early() -> None:
            if results_directory.is_new:  # a new store always has fits to train
                tune.start()

        full_design = make_design(config, origin, errors, start_tune_early)
        design = make_smoke_design(full_design) if smoke else full_design
        refit_names = [refit] if isinstance(refit, str) else refit
        validate_variant_names(design, refit_names)
        store = results_directory.open_writable_store(config.name)
        delete_variant_runs(design, store, refit_names)
        driver = Driver(design, store, Path(origin).parent)
        try:
            driver.run(tune, results_directory.path / LOG_FILE)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("Completed fits are stored. Repeat the call to resume.")
            raise
        tables = write_summary(store, results_directory.path, driver.recorder)
        tables.trained = driver.progress.completed_count
        tables.folder = None if smoke else results_directory.path
        tables.warnings += dict.fromkeys(driver.warnings)
        if smoke and not tables.failures:
            tables.duration = estimate_duration(full_design, workers)
        return tables


@override_environment()
def check(
    study: StudySource,
    *,
    cohort: Location | pd.DataFrame | None = None,
    overrides: Mapping[str, Any] | None = None,
    write_cohort: Location | None = None,
) -> Overview:
    """Read all the data and train nothing.

    Args:
        study: A study's YAML file, or a dict like one.
        cohort: A table, a directory or a data frame, overriding `data.cohort`.
        overrides: Keys of the study to replace, as in `{"settings.epochs": 20}`.
        write_cohort: A new CSV file, to list the recordings and their files in.

    Returns:
        An overview. Print it to see the cohort, the splits and the number of fits.

    Raises:
        InputError: With every validation error.

    Example:
        >>> brainmgf.check("study.yaml").left_out
    """
    loaded_study = load_study(study, cohort, overrides)

    from brainmgf.commands.prepare import write_cohort_table
    from brainmgf.planning.stages import make_design
    from brainmgf.report.check_overview import Overview

    design = make_design(*loaded_study)
    if write_cohort and design.cohort.index.temporary_directory:
        raise InputError("a data frame has no files to list. Use `prepare` to save its graphs.")
    if write_cohort:
        write_cohort_table(design, Path(write_cohort))
    return Overview(design)


@override_environment()
def prepare(
    study: StudySource,
    out: Location,
    *,
    cohort: Location | pd.DataFrame | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Write the study with its graphs, but no signals, as a small directory to take to a cluster.

    Args:
        study: A study's YAML file, or a dict like one.
        out: A new or empty directory.
        cohort: A table, a directory or a data frame, overriding `data.cohort`.
        overrides: Keys of the study to replace, as in `{"settings.epochs": 20}`.

    Returns:
        The study file in that directory. It has the same fits as the original.

    Example:
        >>> brainmgf.run(brainmgf.prepare("study.yaml", "prepared"))
    """
    loaded_study = load_study(study, cohort, overrides)

    from brainmgf.commands.prepare import write_prepared_study
    from brainmgf.planning.stages import make_design

    require_empty_directory(Path(out))
    return write_prepared_study(make_design(*loaded_study), Path(out))


@override_environment()
def summarise(folder: Location) -> Tables:
    """Regenerate the tables and the report from the MLflow store, also while a sweep runs.

    Args:
        folder: A results directory.

    Returns:
        The tables, as `run` returns them.

    Example:
        >>> brainmgf.summarise("results/study").comparisons
    """
    from brainmgf.report.writer import write_summary

    with ExitStack() as stack:
        return write_summary(ResultsDirectory(Path(folder), stack).open_store(), Path(folder))


@override_environment()
def predict(
    folder: Location,
    cohort: Location | pd.DataFrame,
    variant: str,
    task: str | None = None,
    out: Location | None = None,
    *,
    trust_code: bool = False,
    extrapolate: bool = False,
) -> pd.DataFrame:
    """Score new recordings by the mean of a variant's selected fold models.

    Args:
        folder: A results directory.
        cohort: A table, a directory or a data frame of the recordings. It needs no labels.
        variant: The name of a finished variant.
        task: The task whose models to use, if the variant has several.
        out: A new CSV file, to write the result to as well.
        trust_code: Run a model's source that is stored in the directory, although you neither
            trained it nor have its file.
        extrapolate: Score recordings that are far outside the training data, which are otherwise
            rejected.

    Returns:
        A row for each recording, with `probability`, `probability_<label>` for more than two
        labels, or `prediction` for a number. `in_study` marks the study's own participants.

    Example:
        >>> brainmgf.predict("results/study", "new.csv", "ridge")["probability"]
    """
    from brainmgf.commands.load_variant import open_variant
    from brainmgf.commands.predict import predict_cohort

    if out:
        require_empty_directory(Path(out))
    with ExitStack() as stack:
        trained = open_variant(ResultsDirectory(Path(folder), stack), variant, task, trust_code)
        return predict_cohort(trained, cohort, Path(out) if out else None, extrapolate)


@override_environment()
def evaluate(
    folder: Location,
    cohort: Location | pd.DataFrame,
    variant: str,
    task: str | None = None,
    out: Location | None = None,
    *,
    trust_code: bool = False,
    extrapolate: bool = False,
) -> Evaluation:
    """Evaluate a variant on a labelled external cohort.

    Args:
        folder: A results directory.
        cohort: A table, a directory or a data frame of recordings with the study's labels.
            The study's participants are rejected.
        variant: The name of a finished variant.
        task: The task whose models to use, if the variant has several.
        out: A new or empty directory, for the tables and a report.
        trust_code: Run a model's source that is stored in the directory, although you neither
            trained it nor have its file.
        extrapolate: Score recordings that are far outside the training data, which are otherwise
            rejected.

    Returns:
        Every metric with its interval, a verdict, and the predictions.

    Example:
        >>> print(brainmgf.evaluate("results/study", "elsewhere.csv", "ridge"))
    """
    from brainmgf.commands.evaluate import evaluate_cohort
    from brainmgf.commands.load_variant import open_variant

    if out:
        require_empty_directory(Path(out))
    with ExitStack() as stack:
        trained = open_variant(ResultsDirectory(Path(folder), stack), variant, task, trust_code)
        return evaluate_cohort(trained, cohort, Path(out) if out else None, extrapolate)


@override_environment(**MLFLOW_SETTINGS)
def export(
    folder: Location,
    variant: str,
    out: Location,
    task: str | None = None,
    *,
    trust_code: bool = False,
    allow_recordings: bool = False,
) -> ExportedModel:
    """Write a variant as an MLflow model, and log it in the study's experiment.

    Args:
        folder: A results directory.
        variant: The name of a finished variant.
        out: A new or empty directory for the model.
        task: The task whose models to use, if the variant has several.
        trust_code: Run a model's source that is stored in the directory, although you neither
            trained it nor have its file.
        allow_recordings: Export a model from which a participant's recording could be recovered,
            which is otherwise rejected.

    Returns:
        The model's location. Loaded by MLflow, it returns the same scores as `predict`.

    Example:
        >>> exported = brainmgf.export("results/study", "ridge", "model")
        >>> mlflow.pyfunc.load_model(str(exported.folder)).predict(pandas.read_csv("new.csv"))
    """
    require_empty_directory(Path(out))

    from brainmgf.commands.export import export_model
    from brainmgf.commands.load_variant import open_variant

    with ExitStack() as stack:
        results_directory = ResultsDirectory(Path(folder), stack)
        trained = open_variant(results_directory, variant, task, trust_code)
        return export_model(trained, results_directory, Path(out), allow_recordings)


@override_environment()
def ui(folder: Location, port: int | None = None, wait: bool | None = None) -> Server:
    """Serve the MLflow UI of a study to anyone who has its URL.

    Args:
        folder: A results directory.
        port: Default: a free port.
        wait: Whether to serve until interrupted, or to return at once and serve in the
            background. Default: to wait, except in a notebook.

    Returns:
        The server, with its `url` and a `close` method.

    Example:
        >>> server = brainmgf.ui("results/study", wait=False)
        >>> server.close()
    """
    from brainmgf.tracking.ui.launcher import launch_ui
    from brainmgf.utils.progress import is_in_notebook

    server = launch_ui(Path(folder), port)
    if wait or (wait is None and not is_in_notebook()):
        server.wait()
    return server


@override_environment()
def init(
    path: Location = "study.yaml", cohort: Location | None = None, files: Location | None = None
) -> Path:
    """Write a commented study file for a cohort.

    Args:
        path: The file to write, which must be new.
        cohort: A table or a directory of recordings. Default: simulated data.
        files: For a table without paths, the directory to search for its files.

    Returns:
        The study file.

    Example:
        >>> brainmgf.check(brainmgf.init("study.yaml", "cohort.csv"))
    """
    from brainmgf.commands.init import write_template

    return write_template(
        Path(path), os.fspath(cohort or "simulated"), Path(files) if files else None
    )
