"""benchmarks/gpu.py runs on a bare GPU image, and its workloads match brainmgf's plan."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.helpers import ROOT

# Modules missing from a bare image. They raise on import, in the command and its process pool.
UNAVAILABLE_MODULES = ["brainmgf", "search_spaces", "ray", "mlflow", "optuna", "pydantic", "ruamel"]


@pytest.fixture(autouse=True)
def benchmark_import_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_recorded_workloads_match_the_plan():
    import gpu_workloads

    planned, graphs = gpu_workloads.record_workloads()
    stored = json.loads(gpu_workloads.RECORD_PATH.read_text())
    assert stored == planned, "the plan has changed: run python benchmarks/gpu_workloads.py"
    sizes = {name: [*map(len, rounds)] for name, rounds in gpu_workloads.load_workloads().items()}
    assert sizes["grid"] == [500] and len(sizes["search"]) > 1
    for modality, simulated_graphs in gpu_workloads.simulate_graphs(stride=20).items():
        for name in ("pearson", "partial", "shrinkage"):
            np.testing.assert_allclose(
                getattr(simulated_graphs, name), getattr(graphs[modality], name)[::20], atol=1e-5
            )


def test_small_benchmark_passes_without_the_platform_packages(tmp_path):
    for name in UNAVAILABLE_MODULES:
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on a bare machine')")
    process = subprocess.run(
        [sys.executable, "benchmarks/gpu.py", "--device", "cpu", "--small", "--processes", "1"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for prefix in ("BrainGNN", "BrainNetCNN", "Memory after", "| grid", "| study", "| search"):
        assert f"\n{prefix}" in process.stdout


def test_fallback_and_memory_leak_are_errors(monkeypatch):
    import gpu
    import gpu_workloads

    from trainables.gpu import streams
    from trainables.training.batch_runner import get_engine

    def fail_capture(self, work):
        raise RuntimeError("no capture")

    def run_with_leak(*arguments, run_batch=gpu.run_batch, **options):
        leaked_tensors.append(torch.empty(50_000_000))
        return run_batch(*arguments, **options)

    data = gpu_workloads.simulate_graphs({"eeg": (30, 4), "fmri": (30, 4)})
    fit = gpu_workloads.load_workloads()["grid"][0][0]
    fit = replace(fit, settings=fit.settings | {"hidden": 2, "depth": 1, "batch_size": 128})
    benchmark, leaked_tensors = gpu.Benchmark(data, torch.device("cpu"), None, None), []
    monkeypatch.setattr(gpu, "run_batch", run_with_leak)
    monkeypatch.setattr(streams.Stream, "capture_graph", fail_capture)
    get_engine.cache_clear()
    benchmark.check_memory([[fit, replace(fit)]], 2)
    get_engine.cache_clear()
    assert "could not be captured" in benchmark.errors[0]
    assert benchmark.errors[1:] == ["memory grows from batch to batch"]
