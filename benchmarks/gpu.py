"""Check the GPU path on this machine, and time it against the optimised stock trainer.

    PYTHONPATH=. python benchmarks/gpu.py [PART ...]

It needs only torch, NumPy and scikit-learn, and ends within eight minutes. It exits with 1 if a
check fails, anything falls back, or a speed-up is below its minimum. docs/gpu.md has the method.
"""

import argparse
import gc
import math
import multiprocessing
import os
import pickle
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import stock_trainer
import torch
from gpu_workloads import SHAPES, SearchRounds, load_workloads, simulate_graphs
from stock_trainer import StockFit
from threadpoolctl import threadpool_limits

from trainables.gpu.device_check import get_gpu_error
from trainables.nn.network import SelfFitting
from trainables.preprocessing.preprocessor import fit_preprocessor_state
from trainables.training.batch_runner import get_engine, load_model, run_batch
from trainables.training.inputs import Inputs
from trainables.types import Data, Fit, Result

SPEED_UP_TARGETS = {"grid": (10, 20), "study": (3, 10), "search": (3, 10)}  # minimum, goal
PARTS = ["models", "memory", *SPEED_UP_TARGETS]
# The maximum difference between GPU and CPU probabilities, by precision.
TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "bf16": 2e-2}
MAX_MEMORY_GROWTH = 0.05  # from the first half of the batches to the second

_worker_state: dict[str, Any] = {}  # the initialiser's arguments, in each pool process


def _initialise_worker(path: Path, barrier: Any) -> None:
    torch.set_num_threads(1)
    _worker_state.update(data=pickle.loads(path.read_bytes()), barrier=barrier)


def _train_on_cpu(fit: Fit) -> Result:
    return next(run_batch(_worker_state["data"], [fit], torch.device("cpu"), defer_subfits=True))[1]


def _warm_up_worker(jobs: list[StockFit], device: str) -> None:
    for job in jobs:
        stock_trainer.train_fit(job, device)
    _worker_state["barrier"].wait()  # so that each process takes one of these calls


class Benchmark:
    def __init__(self, data: Data, device: torch.device, pool: Any, directory: Path) -> None:
        self.data, self.device, self.pool, self.directory = data, device, pool, directory
        self.errors: list[str] = []
        self._files: dict[tuple, Path] = {}

    def list_network_fits(self, fits: list[Fit]) -> list[Fit]:
        """Return the fits that run on a GPU: for brain_mgf_plus, its graph experts."""
        self_fitting = [fit for fit in fits if issubclass(load_model(fit), SelfFitting)]
        subfits = {
            subfit.id: subfit
            for result in self.pool.map(_train_on_cpu, self_fitting, 1)
            for subfit in result.subfits
        }
        return [fit for fit in fits if fit not in self_fitting] + list(subfits.values())

    def train_fits(self, fits: list[Fit]) -> dict[Fit, Result]:
        results = dict(run_batch(self.data, fits, self.device, vectorised=True))
        for fit, result in results.items():
            self.errors += result.log_messages
            if result.status == "failed":
                self.errors.append(f"{_describe_fit(fit)} failed: {result.error}")
        return results

    def check_models(self, fits: list[Fit], tolerance: float) -> None:
        """Compare two vectorised fits per architecture on the device with the same fits on a CPU."""
        start, results = time.perf_counter(), self.train_fits(fits)
        print(f"A new process took {time.perf_counter() - start:.1f} s for its first batch.")
        max_differences: dict[str, float] = {}
        for fit, cpu_result in zip(fits, self.pool.map(_train_on_cpu, fits, 1), strict=True):
            device_result, name = results[fit], _describe_fit(fit)
            difference = math.inf
            if cpu_result.test and device_result.test and device_result.vectorised_count > 1:
                difference = np.abs(
                    np.subtract(
                        device_result.valid + device_result.test, cpu_result.valid + cpu_result.test
                    )
                ).max()
            max_differences[name] = max(difference, max_differences.get(name, 0))
        for name, difference in max_differences.items():
            print(f"{name}: probabilities within {difference:.1e} of the CPU's")
            if difference > tolerance:
                self.errors.append(
                    f"vectorised fits of {name} differ from the same fits on the CPU"
                )

    def check_memory(self, rounds: SearchRounds, batch_count: int) -> None:
        """Check for leaks over batches of changing architectures and sizes, as in a search."""
        get_engine(self.device).release_memory()  # what earlier parts reserved could hide a leak
        memory_usage = []
        for index in range(batch_count):
            round_fits = rounds[index % len(rounds)]
            self.train_fits([_override_settings(fit, epochs=1) for fit in round_fits[index % 3 :]])
            memory_usage.append(self._measure_memory())
        early_peak = np.max(memory_usage[: batch_count // 2], 0)
        late_peak = np.max(memory_usage[batch_count // 2 :], 0)
        print(
            f"Memory after {batch_count // 2} and {batch_count} batches: "
            f"{early_peak[0]:.0f} and {late_peak[0]:.0f} MB in use, "
            f"{early_peak[1]:.0f} and {late_peak[1]:.0f} MB reserved"
        )
        if (late_peak > early_peak * (1 + MAX_MEMORY_GROWTH)).any():
            self.errors.append("memory grows from batch to batch")

    def _measure_memory(self) -> tuple[float, float]:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated() / 1e6, torch.cuda.memory_reserved() / 1e6
        tensor_mb = (
            sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor) / 1e6
        )
        return tensor_mb, tensor_mb

    def time_brainmgf(self, name: str, rounds: SearchRounds) -> tuple[float, dict[Fit, int]]:
        """Return the elapsed seconds, and each fit's epoch count."""
        start, results = time.perf_counter(), {}
        for round_fits in rounds:
            results |= self.train_fits(round_fits)
        seconds = time.perf_counter() - start
        epochs = {fit: len(result.curves.get("valid_loss", ())) for fit, result in results.items()}
        sizes = [result.vectorised_count for result in results.values()]
        print(
            f"{name}: {len(results)} fits, {sum(epochs.values())} epochs, vectorised in groups of "
            f"{min(sizes)} to {max(sizes)}: {seconds:.2f} s"
        )
        return seconds, epochs

    def tune_stock(
        self, models: list[Fit], grid: list[Fit], counts: list[int]
    ) -> tuple[int, float]:
        """Return the stock trainer's fastest process count, and its epochs per second."""
        max_processes, jobs = max(counts), [self._build_stock_fit(fit, 1) for fit in models[::2]]
        self.pool.starmap(_warm_up_worker, [(jobs, self.device.type)] * max_processes, 1)
        rates = {}
        for count in counts:
            trial_jobs = [
                self._build_stock_fit(fit, fit.settings["epochs"]) for fit in grid[: max(4, count)]
            ]
            rates[count] = sum(job.epochs for job in trial_jobs) / self._time_stock_jobs(
                trial_jobs, count
            )
        print(
            "Stock epochs per second:",
            ", ".join(f"{rate:.0f} in {count}" for count, rate in rates.items()),
        )
        return max(rates.items(), key=lambda item: item[1])

    def time_stock(
        self, epochs: dict[Fit, int], process_count: int, max_epochs: float
    ) -> tuple[float, int]:
        """Return the extrapolated seconds for all fits, and the stride of the timed sample."""
        stride = min(len(epochs), math.ceil(sum(epochs.values()) / max_epochs))
        fits = sorted(epochs, key=lambda fit: (_describe_fit(fit), epochs[fit]))[
            stride // 2 :: stride
        ]
        jobs = [self._build_stock_fit(fit, epochs[fit]) for fit in fits]
        seconds = self._time_stock_jobs(sorted(jobs, key=lambda job: -job.epochs), process_count)
        return seconds * sum(epochs.values()) / sum(job.epochs for job in jobs), stride

    def _time_stock_jobs(self, jobs: list[StockFit], process_count: int) -> float:
        train = partial(stock_trainer.train_fit, device=self.device.type)
        start = time.perf_counter()
        with ThreadPoolExecutor(process_count) as executor:
            list(executor.map(lambda job: self.pool.apply(train, [job]), jobs))
        return time.perf_counter() - start

    def _build_stock_fit(self, fit: Fit, epochs: int) -> StockFit:
        """Save the input tensors of brainmgf's network for `fit`, before timing starts."""
        preprocessor_state = fit_preprocessor_state(self.data, fit)
        settings = fit.settings
        files = {}
        for modality in fit.modalities:
            state_bytes = [
                array.tobytes()
                for name, array in preprocessor_state.items()
                if name.endswith(modality)
            ]
            feature_key = modality, settings.get("features"), *state_bytes
            adjacency_key = modality, settings.get("edges"), settings.get("density")
            if not {feature_key, adjacency_key} <= self._files.keys():
                inputs = Inputs(self.data, [fit], [preprocessor_state], self.device)
                rows = torch.arange(len(fit.split.labels), device=self.device)
                for key, tensor in zip(
                    (feature_key, adjacency_key),
                    inputs.gather_graphs(rows[None])[modality],
                    strict=True,
                ):
                    if key not in self._files:
                        self._files[key] = (
                            tensor if tensor is None else self._save_tensor(tensor[0])
                        )
            files[modality] = self._files[feature_key], self._files[adjacency_key]
        return StockFit(replace(fit, preprocessor_state=None), epochs, files)

    def _save_tensor(self, tensor: torch.Tensor) -> Path:
        path = self.directory / f"{len(self._files)}.npy"
        np.save(path, tensor.cpu().numpy())
        return path


def run_benchmark(benchmark: Benchmark, options: argparse.Namespace) -> None:
    fits_by_workload = {
        name: [
            [_override_settings(fit, precision=options.precision) for fit in round_fits]
            for round_fits in rounds
        ]
        for name, rounds in load_workloads().items()
    }
    if options.small:
        small_settings = {"epochs": 2, "hidden": 4, "batch_size": 64}
        fits_by_workload = {
            name: [
                [_override_settings(fit, **small_settings) for fit in _take_per_key(round_fits, 2)]
                for round_fits in rounds[:2]
            ]
            for name, rounds in fits_by_workload.items()
        }
    # Rounding error grows with every step, so compare after one epoch at a low learning rate.
    models = _take_per_key(
        benchmark.list_network_fits(_take_per_key(fits_by_workload["models"][0], 2)), 2
    )
    models = [_override_settings(fit, epochs=1, lr=1e-4) for fit in models]
    if "models" in options.parts:
        benchmark.check_models(models, TOLERANCES[options.precision])
    else:
        benchmark.train_fits(models)  # warm up, like the stock trainer's processes
    timings = {
        name: benchmark.time_brainmgf(
            name, [benchmark.list_network_fits(round_fits) for round_fits in fits_by_workload[name]]
        )
        for name in SPEED_UP_TARGETS
        if name in options.parts
    }
    if "memory" in options.parts:
        benchmark.check_memory(fits_by_workload["search"], 4 if options.small else 50)
    if not timings or not options.stock_seconds:
        return
    process_count, rate = benchmark.tune_stock(
        models, fits_by_workload["grid"][0], options.processes
    )
    print(
        f"\n| workload | fits | brainmgf | stock, {process_count} processes | speed-up | minimum | goal |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (brainmgf_seconds, epochs) in timings.items():
        stock_seconds, stride = benchmark.time_stock(
            epochs, process_count, rate * options.stock_seconds
        )
        minimum, goal = SPEED_UP_TARGETS[name]
        sampling_note = f", from 1 fit in {stride}" if stride > 1 else ""
        print(
            f"| {name} | {len(epochs)} | {brainmgf_seconds:.2f} s | {stock_seconds:.1f} s{sampling_note} "
            f"| {stock_seconds / brainmgf_seconds:.1f} | {minimum} | {goal} |"
        )
        if stock_seconds / brainmgf_seconds < minimum and not options.small:
            benchmark.errors.append(
                f"{name} is less than {minimum} times as fast as the stock trainer"
            )


def _take_per_key(fits: list[Fit], count: int) -> list[Fit]:
    """Return the first `count` fits of each vectorisation key, grouped by key."""
    fits_by_key: dict[Any, list[Fit]] = {}
    for fit in fits:
        fits_by_key.setdefault(fit.vectorisation_key, []).append(fit)
    return [fit for group in fits_by_key.values() for fit in group[:count]]


def _override_settings(fit: Fit, **settings: Any) -> Fit:
    return replace(fit, settings={**fit.settings, **settings})


def _describe_fit(fit: Fit) -> str:
    details = [fit.settings[key] for key in ("conv", "features") if key in fit.settings]
    return f"{fit.model.rpartition(':')[2]} ({', '.join([*fit.modalities, *details])})"


def main() -> None:
    core_count = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=[*TOLERANCES], default="float32")
    parser.add_argument("--small", action="store_true", help="a few tiny fits; no speed check")
    parser.add_argument(
        "--processes",
        type=int,
        nargs="+",
        default=[count for count in (1, 2, 4, 8, 16) if count <= core_count],
        help="the numbers of processes to try for the stock trainer",
    )
    parser.add_argument(
        "--stock-seconds",
        type=float,
        default=100,
        help="approximate time limit per workload, above which fits are sampled; 0 skips the baseline",
    )
    options = parser.parse_args()
    options.parts = options.parts or PARTS
    if unknown_parts := {*options.parts} - {*PARTS}:
        parser.error(f"there is no part {min(unknown_parts)}; choose from {', '.join(PARTS)}")
    if options.device == "cuda" and (gpu_error := get_gpu_error()):
        raise SystemExit(f"{gpu_error}. To try this without a GPU, add --device cpu --small.")
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{name}, {core_count} cores, torch {torch.__version__}, simulated data")
    start = time.perf_counter()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    torch.set_num_threads(1)  # as in a worker
    with threadpool_limits(1), tempfile.TemporaryDirectory() as temporary_directory:
        data = simulate_graphs({"eeg": (60, 6), "fmri": (60, 8)} if options.small else SHAPES)
        (path := Path(temporary_directory, "graphs.pickle")).write_bytes(pickle.dumps(data))
        spawn, max_processes = multiprocessing.get_context("spawn"), max(options.processes)
        with spawn.Pool(
            max_processes, _initialise_worker, (path, spawn.Barrier(max_processes))
        ) as pool:
            pool.starmap(_warm_up_worker, [([], options.device)] * max_processes, 1)
            benchmark = Benchmark(
                data, torch.device(options.device), pool, Path(temporary_directory)
            )
            run_benchmark(benchmark, options)
    print(f"\nTotal: {time.perf_counter() - start:.0f} s.")
    if benchmark.errors:
        raise SystemExit("\n".join(f"FAILED: {error}" for error in dict.fromkeys(benchmark.errors)))
    print("Every check passed, and nothing fell back.")


if __name__ == "__main__":
    main()
