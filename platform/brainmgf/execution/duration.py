"""Estimates a study's duration by timing a few steps of each variant on this machine."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from brainmgf.config.models import Model
from brainmgf.planning.design import Design, count_resampling_runs
from brainmgf.planning.plan import FoldSearch, Plan
from brainmgf.utils.processes import count_usable_cores, open_process_pool
from trainables.types import Data, Fit, Graphs

# Early stopping cannot be timed. On the example cohorts the best epoch came after about this many
# steps, or this many epochs if that was sooner.
_STEPS_TO_BEST_EPOCH, _EPOCHS_TO_BEST_EPOCH = 150, 16
_MAX_TIMED_ARCHITECTURES = 3  # per variant
_OUTER_TRAIN_SAMPLE_SIZE = 40
_TIMING_SECONDS, _MAX_TIMED_EPOCHS = 0.15, 20
_STARTUP_SECONDS, _OVERHEAD_SECONDS_PER_FIT, _REPORT_SECONDS = 8, 0.02, 10


@dataclass(frozen=True)
class Duration:
    """The estimated duration of a whole study on this machine's CPU.

    Attributes:
        seconds: The estimate. NaN if some variant could not be timed.
        cores: The number of cores that it assumes.
    """

    seconds: float
    cores: int

    def __str__(self) -> str:
        if math.isnan(self.seconds):
            return "The study's duration is unknown, because a variant failed when it was timed."
        cores = f"{self.cores} CPU core{'s' if self.cores > 1 else ''}"
        duration = format_duration(self.seconds)
        return f"The study will take about {duration} on this machine's {cores}."


def format_duration(seconds: float) -> str:
    """Round to a whole number of seconds, minutes, hours or days."""
    for unit, unit_seconds, limit in (("s", 1, 90), ("min", 60, 90), ("hours", 3600, 48)):
        if seconds / unit_seconds < limit:
            return f"{max(1, round(seconds / unit_seconds))} {unit}"
    return f"{seconds / 86400:.0f} days"


def estimate_duration(design: Design, cores: int | None = None) -> Duration:
    cores, data = cores or count_usable_cores(), design.cohort.stack_graphs()
    selections_by_variant: dict[str, list[FoldSearch]] = defaultdict(list)
    for selection in Plan(design).searches:
        list(selection.advance_rounds({}, lambda _: []))
        selections_by_variant[selection.variant.name].append(selection)
    training_seconds, max_fit_seconds, total_fit_count = 0.0, 0.0, 0
    with open_process_pool(1) as pool:  # torch and a user's model stay out of the caller's process
        for selections in selections_by_variant.values():
            variant = selections[0].variant
            fit_count = sum(len(s.fits) + s.count_future_fits() for s in selections)
            fit_count *= 1 + count_resampling_runs(design.study, variant)
            fits = list({fit.vectorisation_key: fit for fit in selections[0].fits}.values())
            samples = [
                (*_subsample_fit(data, fit, variant.model), _estimate_epochs(fit, variant.model))
                for fit in fits[:: math.ceil(len(fits) / _MAX_TIMED_ARCHITECTURES)]
            ]
            try:
                seconds = float(np.mean([pool.submit(_time_fit, *s).result() for s in samples]))
            except Exception:  # a user's model may crash the process; the sweep reports the cause
                return Duration(math.nan, cores)
            training_seconds += fit_count * seconds
            max_fit_seconds = max(max_fit_seconds, seconds)
            total_fit_count += fit_count
    overhead_seconds = _STARTUP_SECONDS + _OVERHEAD_SECONDS_PER_FIT * total_fit_count
    overhead_seconds += _REPORT_SECONDS if design.study.report else 0
    return Duration(max(training_seconds / cores, max_fit_seconds) + overhead_seconds, cores)


def _estimate_epochs(fit: Fit, model: Model) -> float | None:
    """Return None for a model that is not trained in epochs."""
    if not model.trained:
        return None
    steps_per_epoch = math.ceil(len(fit.split.train) / fit.settings["batch_size"])
    best_epoch = min(_EPOCHS_TO_BEST_EPOCH, _STEPS_TO_BEST_EPOCH / steps_per_epoch)
    return min(fit.settings["epochs"], best_epoch + (fit.settings["patience"] or math.inf))


def _subsample_fit(data: Data, fit: Fit, model: Model) -> tuple[Data, Fit, float]:
    """Return the data and the fit for a few recordings, and the ratio of the training set sizes."""
    split = fit.split
    size = _OUTER_TRAIN_SAMPLE_SIZE if model.whole_side else fit.settings.get("batch_size", 16)
    fraction = min(1, size / len(split.train))
    subsets = []
    for rows in (split.train, split.valid, split.test):
        rows = rows[np.argsort(split.labels[rows], kind="stable")]  # so that every label is drawn
        count = min(len(rows), max(2, split.target.class_count, round(fraction * len(rows))))
        subsets.append(rows[np.linspace(0, len(rows) - 1, count).astype(int)])
    rows = np.concatenate(subsets)
    offsets = np.cumsum([len(subset) for subset in subsets[:2]])
    train, valid, test = np.split(np.arange(len(rows)), offsets)
    sample = replace(split, train=train, valid=valid, test=test)
    sample = replace(sample, labels=split.labels[rows], groups=split.groups[rows])
    graphs = {modality: _select_rows(data[modality], rows) for modality in fit.modalities}
    return graphs, replace(fit, split=sample), len(split.train) / len(train)


def _select_rows(graphs: Graphs, rows: np.ndarray) -> Graphs:
    arrays = {
        name: array[rows] for name, array in vars(graphs).items() if isinstance(array, np.ndarray)
    }
    if covariates := graphs.covariates:
        subset = replace(
            covariates,
            values=covariates.values[rows],
            participant_ids=covariates.participant_ids[rows],
        )
        graphs = replace(graphs, covariates=subset)
    return replace(graphs, **arrays)


def _time_fit(data: Data, fit: Fit, scale: float, epochs: float | None) -> float:
    """Extrapolate the CPU seconds of the full-size fit. Runs in a subprocess."""
    import torch

    from trainables.training.batch_runner import run_batch

    def time_epochs(count: int) -> float:
        uncached_data = {modality: replace(graphs) for modality, graphs in data.items()}
        overrides = {} if epochs is None else {"epochs": count, "patience": None}
        start_time = time.process_time()
        short_fit = replace(fit, settings={**fit.settings, **overrides})
        ((_, result),) = run_batch(uncached_data, [short_fit], torch.device("cpu"))
        return math.nan if result.status == "failed" else time.process_time() - start_time

    time_epochs(1)  # triggers the lazy imports
    first_seconds = time_epochs(1)
    if epochs is None or epochs <= 1 or math.isnan(first_seconds):
        return scale * first_seconds
    count = int(np.clip(_TIMING_SECONDS / max(first_seconds, 1e-3), 3, _MAX_TIMED_EPOCHS))
    epoch_seconds = max(0, time_epochs(count) - first_seconds) / (count - 1)
    return scale * (first_seconds + (epochs - 1) * epoch_seconds)
