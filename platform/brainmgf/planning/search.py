"""Generate candidates in search rounds, which depend on earlier results but never on timing."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from brainmgf.config.schema import Search
from brainmgf.config.variants import Variant
from brainmgf.utils.files import compute_digest
from search_spaces.grammar import iterate_grid

Candidate = dict[str, Any]
# Yields (candidates, is_last). Receives each candidate's objective, or None for a failure.
SearchRounds = Generator[tuple[list[Candidate], bool], list[float | None]]

ROUND_SIZE = 4
STARTUP_TRIAL_COUNT = 8  # random candidates before TPE starts
RUNGS, PRUNING_QUANTILE = (4, 8, 16, 32, 64), 0.25
_FAILURE_OBJECTIVE = 1e3  # TPE ignores failed trials, and would sample near them again
_MAX_TPE_ATTEMPTS, _MAX_ATTEMPTS = 3, 300


def generate_rounds(variant: Variant, search: Search, seed: int) -> SearchRounds:
    """Yield the rounds. The default configuration comes first, unless the grid contains it."""
    defaults = [] if variant.default_configuration is None else [variant.default_configuration]
    if search.method == "grid" or not variant.space:
        candidates = map(variant.normalize_settings, iterate_grid(variant.space, variant.settings))
        grid_candidates = list(
            {compute_digest(candidate): candidate for candidate in candidates}.values()
        )
        yield (
            [candidate for candidate in defaults if candidate not in grid_candidates]
            + grid_candidates,
            True,
        )
    else:
        yield from _sample_rounds(variant, search, seed, defaults)


def compute_pruning_thresholds(
    curves: Sequence[Sequence[float]], quantile: float = PRUNING_QUANTILE
) -> list[list[float]]:
    """Return [epoch, loss] pairs: the `quantile` of the best losses in `curves` at each rung.

    From that epoch on, a stalled fit with a higher loss is pruned.
    """
    running_minima = [list(accumulate(curve, min)) for curve in curves if curve]
    if len(running_minima) < ROUND_SIZE:
        return []
    rung_losses = [
        [curve[min(epoch, len(curve)) - 1] for curve in running_minima] for epoch in RUNGS
    ]
    return [
        [epoch, round(float(np.quantile(losses, quantile)), 6)]
        for epoch, losses in zip(RUNGS, rung_losses, strict=True)
    ]


def _sample_rounds(
    variant: Variant, search: Search, seed: int, defaults: list[Candidate]
) -> SearchRounds:
    """Yield sampled rounds. `defaults` may lie outside the space, so the sampler omits them."""
    import optuna

    random_sampler = optuna.samplers.RandomSampler(seed)
    tpe_sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed + 1)
    with silence_optuna():
        study = optuna.create_study()
    sampled_digests: set[str] = set()
    trial_count, pending_defaults = (search.trials or 0) - len(defaults), defaults

    def sample_candidate() -> tuple[Any, Candidate] | None:
        """Return a new trial and its candidate, or None if the space is exhausted."""
        for attempt in range(_MAX_ATTEMPTS):
            # Both methods start with the same draws, so they share those fits.
            uses_tpe = (
                search.method == "tpe"
                and len(sampled_digests) >= STARTUP_TRIAL_COUNT
                and attempt < _MAX_TPE_ATTEMPTS
            )
            study.sampler = tpe_sampler if uses_tpe else random_sampler
            trial = study.ask()
            candidate = _suggest_candidate(trial, variant)
            if compute_digest(candidate) not in sampled_digests and candidate not in defaults:
                sampled_digests.add(compute_digest(candidate))
                return trial, candidate
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return None

    while True:
        size = min(ROUND_SIZE, trial_count - len(sampled_digests))
        with silence_optuna():
            sampled = list(filter(None, (sample_candidate() for _ in range(size))))
        scores = yield (
            pending_defaults + [candidate for _, candidate in sampled],
            len(sampled) < size or len(sampled_digests) == trial_count,
        )
        scores, pending_defaults = scores[len(pending_defaults) :], []
        with silence_optuna():
            for (trial, _), score in zip(sampled, scores, strict=True):
                study.tell(trial, _FAILURE_OBJECTIVE if score is None else score)


def _suggest_candidate(trial: Any, variant: Variant) -> Candidate:
    settings = dict(variant.settings)
    for name, dimension in variant.space.items():
        if not dimension.is_active(settings):
            continue
        if dimension.choices is not None or dimension.points:
            points = dimension.list_grid_points()
            settings[name] = points[trial.suggest_categorical(name, range(len(points)))]
        elif dimension.integer:
            settings[name] = trial.suggest_int(name, *dimension.bounds, log=dimension.log)
        else:
            # Rounded, so that floating-point differences between machines keep the fit id.
            value = trial.suggest_float(name, *dimension.bounds, log=dimension.log)
            settings[name] = float(np.clip(float(f"{value:.4g}"), *dimension.bounds))
    return variant.normalize_settings(settings)


@contextmanager
def silence_optuna() -> Iterator[None]:
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
