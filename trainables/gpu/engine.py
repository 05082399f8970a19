"""Trains vectorised models concurrently, and caches the device's limits between batches of jobs.

One thread serves every CUDA stream: a model enqueues an epoch on its stream, and resumes when the
stream is idle. Each failure is logged once and falls back to a slower method.
"""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from trainables.gpu.self_check import compare_with_unbatched, estimate_bytes_per_fit
from trainables.gpu.streams import CudaStream, Stream
from trainables.training import inputs
from trainables.training.backend import Backend, resolve_precision
from trainables.training.step import Operation
from trainables.training.trainer import (
    CompletedFit,
    ExecutionMode,
    NetworkClass,
    StateCache,
    iterate_training,
)
from trainables.training.vectorised import FLAT_KEY
from trainables.types import ADJUSTMENTS, FITTED_FEATURE_KINDS, Data, Fit

STREAM_COUNT = 8  # CUDA's default number of hardware queues
# A step takes about 1 s per terabyte of `estimate_bytes_per_fit`, and removing stopped fits from a
# vectorised model about 20 ms.
_SHRINK_COST_BYTES = 20e9
_MAX_STATE_CACHE_BYTES = 500e6


@dataclass(eq=False)
class _PendingGroup:
    """Fits with one `vectorisation_key` that have not started."""

    key: Hashable
    network_class: NetworkClass
    fits: list[Fit] = field(default_factory=list)
    bytes_per_fit: float = 0


@dataclass(eq=False)
class _RunningBatch:
    group: _PendingGroup
    stream: Stream
    unfinished_seconds: dict[Fit, float]  # each fit's fraction of the elapsed time
    events: Iterator[CompletedFit | None]


class Engine:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.streams = (
            [CudaStream(device) for _ in range(STREAM_COUNT)] if self.is_gpu else [Stream()]
        )
        self.log_messages: list[str] = []  # not yet attached to a result
        self._logged_topics: set[Hashable] = set()
        self._step_bytes: dict[Hashable, int] = {}  # by `vectorisation_key`
        self._batch_limits: dict[Hashable, int] = {}  # fits per batch, by the same key; 0: disabled
        self._self_check_passed: dict[Hashable, bool] = {}  # by `_get_code_path`
        self._uncapturable_models: set[str] = set()
        self._initial_states: StateCache = {}  # a search repeats its architectures and seeds

    def train_fits(
        self, data: Data, network_classes: Mapping[Fit, NetworkClass]
    ) -> Iterator[CompletedFit]:
        """Yield each fit as it completes. Fits that cannot be vectorised are not yielded."""
        groups: dict[Hashable, _PendingGroup] = {}
        for fit, network_class in network_classes.items():
            key = fit.vectorisation_key
            groups.setdefault(key, _PendingGroup(key, network_class)).fits.append(fit)
        try:
            for group in groups.values():
                self._prepare_group(data, group)
            yield from self._train_concurrently(data, list(groups.values()))
        finally:
            self._synchronise_device()  # a cancelled batch may leave operations enqueued
            if (
                sum(s[FLAT_KEY].nbytes for s in self._initial_states.values())
                > _MAX_STATE_CACHE_BYTES
            ):
                self._initial_states.clear()

    def reset_batch_limit(self, fit: Fit) -> None:
        """Re-enable vectorisation for the key of `fit`, which also fails when trained alone."""
        if self._batch_limits.get(fit.vectorisation_key) == 0:
            del self._batch_limits[fit.vectorisation_key]

    def release_memory(self) -> None:
        """Free all device memory. Raises after an unrecoverable CUDA error."""
        self._synchronise_device()
        for stream in self.streams:
            stream.release_memory()
        inputs.device_cache.clear()
        self._initial_states.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def _train_concurrently(
        self, data: Data, groups: list[_PendingGroup]
    ) -> Iterator[CompletedFit]:
        memory_budget = self._get_memory_budget()
        max_fit_bytes = max((group.bytes_per_fit for group in groups), default=0)
        free_streams = self.streams[
            : max(1, int(min(memory_budget / max(max_fit_bytes, 1), len(self.streams))))
        ]
        memory_budget /= len(free_streams)
        groups.sort(key=lambda group: -group.bytes_per_fit)  # the slowest first
        running: list[_RunningBatch] = []
        has_failed, start_time = False, time.perf_counter()
        while True:
            if has_failed and not running:
                self.release_memory()
                has_failed = False
            waiting = [g for g in groups if g.fits and self._batch_limits.get(g.key) != 0]
            if not waiting and not running:
                return
            ready = [batch for batch in running if batch.stream.is_idle()]
            if waiting and free_streams and not has_failed:
                ready.append(
                    self._start_batch(data, waiting[0], free_streams.pop(0), memory_budget)
                )
                running.append(ready[-1])
            elif not ready:
                time.sleep(5e-5)
                continue
            completed: list[CompletedFit] = []
            for batch in ready:
                has_failed |= not self._advance_batch(batch, completed)
            _distribute_seconds(time.perf_counter() - start_time, running, completed)
            free_streams += [batch.stream for batch in running if not batch.unfinished_seconds]
            running = [batch for batch in running if batch.unfinished_seconds]
            yield from completed
            start_time = time.perf_counter()

    def _start_batch(
        self, data: Data, group: _PendingGroup, stream: Stream, memory_budget: float
    ) -> _RunningBatch:
        max_fit_count = max(
            1, min(memory_budget / group.bytes_per_fit, self._batch_limits.get(group.key, math.inf))
        )
        batch_count = math.ceil(len(group.fits) / int(min(max_fit_count, len(group.fits))))
        fit_count = math.ceil(len(group.fits) / batch_count)
        fits, group.fits = group.fits[:fit_count], group.fits[fit_count:]
        events = iterate_training(
            group.network_class, data, fits, self.device, self._create_mode(fits[0], stream)
        )
        return _RunningBatch(group, stream, dict.fromkeys(fits, 0.0), events)

    def _advance_batch(self, batch: _RunningBatch, completed: list[CompletedFit]) -> bool:
        """Run `batch` until it would block on the device. Return False if it failed."""
        completed_fits = set()
        try:
            with batch.stream.make_current():
                while event := next(batch.events, None):
                    completed.append(event)
                    completed_fits.add(event[0])
        except Exception as error:
            retry_fits = [fit for fit in batch.unfinished_seconds if fit not in completed_fits]
            self._lower_batch_limit(batch.group.key, retry_fits, error)
            batch.group.fits += retry_fits
            batch.unfinished_seconds = {
                fit: batch.unfinished_seconds[fit] for fit in completed_fits
            }
            return False
        return True

    def _lower_batch_limit(self, key: Hashable, fits: list[Fit], error: Exception) -> None:
        model_name = _get_model_name(fits[0])
        if isinstance(error, torch.OutOfMemoryError):
            self._batch_limits[key] = min(len(fits) // 2, self._batch_limits.get(key, len(fits)))
            self._log_once(
                ("memory", model_name),
                f"A vectorised batch of {len(fits)} {model_name} fits ran out of memory, "
                "so fewer train together.",
            )
        else:
            self._batch_limits[key] = 0
            self._log_once(
                ("batch", model_name, _format_error(error)),
                f"A vectorised batch of {model_name} fits failed, so they train one at a time, "
                f"which is slower: {_format_error(error)}",
            )

    def _prepare_group(self, data: Data, group: _PendingGroup) -> None:
        """Estimate the memory per fit of `group`, and run the self-check once per code path."""
        first_fit, stream = group.fits[0], self.streams[0]
        if self._batch_limits.get(group.key) == 0:
            return
        code_path = _get_code_path(first_fit)
        try:
            with stream.make_current():
                if group.key not in self._step_bytes:
                    self._step_bytes[group.key] = estimate_bytes_per_fit(
                        group.network_class,
                        data,
                        first_fit,
                        self.device,
                        self._create_backend(first_fit),
                    )
                if code_path not in self._self_check_passed:
                    mode = self._create_mode(first_fit, stream)
                    mismatch = compare_with_unbatched(
                        group.network_class, data, group.fits, self.device, mode
                    )
                    self._self_check_passed[code_path] = not mismatch
                    if mismatch:
                        self._log_once(
                            ("check", first_fit.model),
                            f"Vectorised training of {_get_model_name(first_fit)} failed its "
                            "self-check on this machine, so its fits train one at a time, "
                            f"which is slower: {mismatch}.",
                        )
        except Exception as error:
            self._lower_batch_limit(group.key, [first_fit], error)
        else:
            group.bytes_per_fit = self._step_bytes[group.key] + _estimate_feature_bytes(
                data, group.fits
            )
            if not self._self_check_passed[code_path]:
                self._batch_limits[group.key] = 0
            return
        self.release_memory()

    def _create_mode(self, fit: Fit, stream: Stream) -> ExecutionMode:
        max_idle_steps = (
            _SHRINK_COST_BYTES / self._step_bytes[fit.vectorisation_key] if self.is_gpu else 0
        )
        capture, backend = partial(self._capture_graph, fit, stream), self._create_backend(fit)
        return ExecutionMode(True, capture, max_idle_steps, backend, self._initial_states)

    def _create_backend(self, fit: Fit) -> Backend:
        precision = resolve_precision(fit.settings)
        return Backend() if precision == "float32" else self._backend_class(precision)

    @cached_property
    def _backend_class(self) -> type[Backend]:
        if not self.is_gpu:
            return Backend
        try:
            from trainables.gpu.kernels import TritonBackend

            matrices = torch.ones(1, 4, 4, device=self.device)
            TritonBackend("bf16").gather_graphs(matrices, matrices.new_zeros(1, 1).long(), None)
        except Exception as error:  # Triton is absent, or lacks a C compiler or this architecture
            self._log_once(
                "triton",
                "Triton cannot compile kernels on this machine, so element-wise operations are not "
                f"fused, which is slower: {_format_error(error)}",
            )
            return Backend
        return TritonBackend

    def _capture_graph(self, fit: Fit, stream: Stream, operation: Operation) -> Operation | None:
        if fit.model in self._uncapturable_models:
            return None
        try:
            return stream.capture_graph(operation)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._uncapturable_models.add(fit.model)
            self._log_once(
                ("capture", fit.model),
                f"The step of {_get_model_name(fit)} could not be captured as a CUDA graph, so it runs "
                f"without one, which is slower: {_format_error(error)}",
            )
            return None

    def _get_memory_budget(self) -> float:
        """Return half of the available bytes, since streams cannot share CUDA graph memory pools."""
        if not self.is_gpu:
            return math.inf
        self._synchronise_device()
        available_bytes = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(
            self.device
        )
        return 0.5 * (available_bytes - torch.cuda.memory_allocated(self.device))

    def _synchronise_device(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def _log_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._logged_topics:
            self._logged_topics.add(topic)
            self.log_messages.append(message)


def _distribute_seconds(
    seconds: float, running: list[_RunningBatch], completed: list[CompletedFit]
) -> None:
    """Divide `seconds` evenly among the running fits, and set the total of each completed fit."""
    seconds_per_fit = seconds / max(1, sum(len(batch.unfinished_seconds) for batch in running))
    results = dict(completed)
    for batch in running:
        for fit in list(batch.unfinished_seconds):
            batch.unfinished_seconds[fit] += seconds_per_fit
            if fit in results:
                results[fit].seconds = batch.unfinished_seconds.pop(fit)


def _estimate_feature_bytes(data: Data, fits: list[Fit]) -> float:
    """Return the bytes per fit of fitted features, and group `fits` in place by outer training set."""
    is_adjusted = fits[0].settings.get("adjust") in ADJUSTMENTS  # so the edges are fitted too
    if fits[0].settings.get("features") not in FITTED_FEATURE_KINDS and not is_adjusted:
        return 0
    fits_by_outer_train = defaultdict(list)
    for fit in fits:
        fits_by_outer_train[fit.split.outer_train].append(fit)
    fits[:] = [fit for group in fits_by_outer_train.values() for fit in group]
    copies_per_fit = (1 + is_adjusted) * len(fits_by_outer_train) / len(fits)
    return copies_per_fit * sum(data[m].pearson.nbytes for m in fits[0].modalities)


def _get_code_path(fit: Fit) -> Hashable:
    """Return the vectorisation key without sizes: fits with equal values run the same operations."""
    settings = {k: v for k, v in fit.settings.items() if k not in ("hidden", "depth", "batch_size")}
    return replace(fit, settings=settings).vectorisation_key


def _get_model_name(fit: Fit) -> str:
    return fit.model.rpartition(":")[2]


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
