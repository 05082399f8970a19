"""Runs a batch of fits. A failure in one fit does not affect the others."""

import gc
import pkgutil
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from trainables.gpu.engine import Engine
from trainables.models import is_estimator
from trainables.models.estimator import create_estimator_class
from trainables.nn.matmul import use_fastest_matmul
from trainables.nn.network import SelfFitting
from trainables.nn.user_adapter import create_user_network_class
from trainables.training.subfits import SubfitResolver
from trainables.training.trainer import CompletedFit, train_fits
from trainables.types import Data, Fit, Result
from trainables.user_code import locate_error

get_engine = cache(Engine)  # one per device, for the life of the process


def run_batch(
    data: Data,
    fits: Sequence[Fit],
    device: torch.device | None = None,
    vectorised: bool | None = None,
    defer_subfits: bool = False,
) -> Iterator[CompletedFit]:
    """Yield each fit with its result as it completes.

    Args:
        data: The cohort's graphs. A GPU caches them for later batches that pass the same objects.
        fits: The fits, of any models and settings.
        device: The device for networks. Default: the GPU, if there is one.
        vectorised: Whether fits with one `vectorisation_key` train as one model. Default: only on
            a GPU, since it is no faster on a CPU.
        defer_subfits: Yield "waiting" results instead of training their subfits here.
    """
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    vectorised = device.type == "cuda" if vectorised is None else vectorised
    engine = get_engine(device) if vectorised else None
    runner = _BatchRunner(data, device, engine, defer_subfits)
    for group in [fits] if vectorised else [[fit] for fit in fits]:
        for fit, result in runner.run_fits(group):
            if engine:
                result.log_messages = result.log_messages + engine.log_messages
                engine.log_messages = []
            yield fit, result


def load_model(fit: Fit) -> Any:
    """Return the `Network` class of `fit`."""
    if fit.source is not None:
        return create_user_network_class(fit.source, fit.model)
    if is_estimator(fit.model):
        return create_estimator_class(fit.model)
    return pkgutil.resolve_name(fit.model)


@dataclass
class _BatchRunner:
    data: Data
    device: torch.device
    engine: Engine | None
    defer_subfits: bool

    def run_fits(self, fits: Sequence[Fit]) -> Iterator[CompletedFit]:
        resolver = SubfitResolver()
        while fits:
            results, fits = self._train_fits(list(fits)), []
            for fit, result in results:
                next_fits, completed = (
                    ([], fit) if self.defer_subfits else resolver.record_result(fit, result)
                )
                fits += next_fits
                if completed:
                    yield completed, result

    def _train_fits(self, fits: list[Fit]) -> Iterator[CompletedFit]:
        if self.engine:
            network_classes = {fit: load_model(fit) for fit in fits if _is_vectorisable(fit)}
            remaining = dict.fromkeys(fits)
            for fit, result in self.engine.train_fits(self.data, network_classes):
                del remaining[fit]
                result.device = self.device.type
                yield fit, _check_finite(result)
            fits = list(remaining)
        for fit in fits:
            result = self._train_single_fit(fit)
            if self.engine and result.status == "failed":
                self.engine.reset_batch_limit(fit)
            yield fit, result

    def _train_single_fit(self, fit: Fit) -> Result:
        start_time = time.perf_counter()
        try:
            model = load_model(fit)
            if issubclass(model, SelfFitting):
                result = _check_finite(model.fit(self.data, fit, self.device))
                if fit.subfit_results:
                    result.device = fit.subfit_results[0].device
                    result.vectorised_count = max(
                        other.vectorised_count for other in fit.subfit_results
                    )
            else:
                with use_fastest_matmul():
                    ((_, result),) = train_fits(
                        model, self.data, [fit], self.device, vectorised=False
                    )
                result = replace(_check_finite(result), device=self.device.type)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}{locate_error(error)}"
            result = Result("failed", error=f"{cause}\n\n{traceback.format_exc()}")
            result.device = self.device.type
        if result.status == "failed":
            self.engine.release_memory() if self.engine else gc.collect()
        result.seconds = time.perf_counter() - start_time
        return result


def _is_vectorisable(fit: Fit) -> bool:
    try:
        model = load_model(fit)
    except (Exception, SystemExit):  # `_train_single_fit` raises it again and reports it
        return False
    return model.is_vectorisable and not issubclass(model, SelfFitting)


def _check_finite(result: Result) -> Result:
    if np.isfinite(result.valid).all() and np.isfinite(result.test).all():
        return result
    return Result(
        "diverged",
        curves=result.curves,
        error="some predictions were not finite",
        device=result.device,
        vectorised_count=result.vectorised_count,
        seconds=result.seconds,
    )
