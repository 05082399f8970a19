"""Small simulated cohorts, and ways to run the product on them."""

import contextlib
import importlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from brainmgf.analysis.results import Results
from brainmgf.config.loader import load_study
from brainmgf.config.models import find_model
from brainmgf.data.graphs.connectivity import compute_correlations
from brainmgf.errors import InputError
from brainmgf.execution.runner import run_jobs
from brainmgf.planning.stages import make_design
from brainmgf.report.writer import format_yaml
from brainmgf.tracking.local_backend import LocalBackend
from brainmgf.tracking.results_directory import ResultsDirectory
from trainables.types import Fit, Graphs, Split

ROOT = Path(__file__).parents[2]
NODES = {"eeg": 8, "fmri": 12}


def require_real_data(name):
    directory = Path(os.environ.get("BRAINMGF_DATA", ROOT.parent / "shared" / "data"), name)
    if not directory.exists():
        pytest.skip(f"the real data set {name} is not in {directory.parent}; set BRAINMGF_DATA")
    return directory


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def simulate_series(rng, nodes, coupling=0.0, samples=120):
    """Return noise, with a source that the first three nodes share."""
    values = rng.normal(size=(samples, nodes))
    values[:, :3] += coupling * rng.normal(size=(samples, 1))
    return values


def write_cohort(directory, participant_count=20, effect=None, seed=0):
    """Write each participant under both labels, at one of four sites."""
    effect, rng, rows = effect or {"eeg": 1.0, "fmri": 1.0}, np.random.default_rng(seed), []
    directory.mkdir(exist_ok=True)
    for participant in range(participant_count):
        for dose, label in enumerate(["rest", "drug"]):
            row = {
                "participant": f"{participant:03}",
                "label": label,
                "site": "ABCD"[participant % 4],
            }
            for modality, size in effect.items():
                row[modality] = f"{participant:03}_{label}_{modality}.npy"
                np.save(
                    directory / row[modality], simulate_series(rng, NODES[modality], dose * size)
                )
            rows.append(row)
    pd.DataFrame(rows).to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


def create_study_content(cohort, variants=("brain_mgf",), data=None, **sections):
    base = {
        "name": "test",
        "data": {"cohort": str(cohort), "labels": ["rest", "drug"]} | (data or {}),
        "variants": list(variants),
        "validation": {"folds": 3, "inner_folds": 1},
        "settings": {"epochs": 3, "hidden": 8},
        "report": False,
    }
    return base | {
        k: base.get(k, {}) | v if isinstance(v, dict) else v for k, v in sections.items()
    }


def write_study(directory, content):
    (directory / "study.yaml").write_text(format_yaml(content))
    return directory / "study.yaml"


def build_design(content):
    return make_design(*load_study(content))


def get_input_error(content):
    with pytest.raises(InputError) as error:
        build_design(content)
    return str(error.value)


def edit_table(path, change):
    table = pd.read_csv(path, dtype=str)
    changed = change(table)
    (changed if isinstance(changed, pd.DataFrame) else table).to_csv(path, index=False)


def create_small_data(recordings=30, nodes=NODES, seed=0):
    """Return graphs whose odd rows carry the effect."""
    rng, data = np.random.default_rng(seed), {}
    for modality, count in nodes.items():
        parts = [
            compute_correlations(simulate_series(rng, count, row % 2)) for row in range(recordings)
        ]
        data[modality] = Graphs(*map(np.array, zip(*parts, strict=True)))
    return data


def create_small_fit(
    model="mgf", modalities=("eeg", "fmri"), train=17, recordings=30, seed=0, **settings
):
    model_spec, rows = find_model(model), np.arange(recordings)
    split = Split(rows[:train], rows[train:-6], rows[-6:], rows % 2, rows)
    reduced_settings = {
        k: v
        for k, v in {"epochs": 3, "hidden": 8, "batch_size": 8}.items()
        if k in model_spec.defaults
    }
    return Fit(
        "id",
        model_spec.code,
        modalities,
        split,
        model_spec.defaults | reduced_settings | settings,
        seed,
        model_spec.source,
    )


class InProcessExecutor:
    """The Tune process's interface, with the worker's own code and no Ray."""

    job_ids: list
    backwards = False

    def __init__(self, *_):
        pass

    def start(self):
        pass

    def load(self, data, log):
        self.data, self.waiting = data, []

    def submit(self, jobs):
        self.waiting += jobs

    def receive_message(self, timeout):
        job = self.waiting.pop(-1 if self.backwards else 0)
        self.job_ids.append(job.id)
        return list(run_jobs(self.data, [job]))

    def close(self):
        pass


@contextlib.contextmanager
def replace_ray():
    executor = type("Executor", (InProcessExecutor,), {"job_ids": []})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("brainmgf.execution.tune_process.TuneProcess", executor)
        yield executor.job_ids


def build_command(*arguments):
    return [str(Path(sys.executable).with_name("brainmgf")), *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=600, **options
    )


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition}"
        time.sleep(0.05)
    return value


def list_marked_processes(mark):
    """Return the processes with `mark` as TEST_MARK, including orphans."""
    processes = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("TEST_MARK") == str(mark) and process.status() != "zombie":
                processes.append(process)
        except psutil.Error:
            continue
    return processes


def create_marked_environment(mark, **variables):
    # Ray's workers would otherwise write their titles over the environment that we read.
    return os.environ | {"TEST_MARK": str(mark), "SPT_NOENV": "1"} | variables


def open_results(tables):
    """Return the `Results` that `tables` was computed from."""
    with contextlib.ExitStack() as stack:
        return Results(ResultsDirectory(tables.folder, stack).open_store())


def assert_same_tables(first, second):
    for name in ("summary", "folds", "predictions", "splits", "comparisons"):
        assert (first / f"{name}.csv").read_text() == (second / f"{name}.csv").read_text(), name


def search_mlflow_runs(directory, query="", uri=None):
    """Return MLflow's own client, and the runs that it finds for `query`."""
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{directory}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("test").experiment_id], query)


def assert_loopback_only(processes):
    """Check both ends of every socket of `processes`."""
    addresses = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            addresses += [
                (address.ip, process.name())
                for c in process.net_connections()
                for address in (c.laddr, c.raddr)
                if address
            ]
    assert addresses
    assert not {
        (ip, name)
        for ip, name in addresses
        if ip.removeprefix("::ffff:") not in ("127.0.0.1", "::1")
    }


def list_finished_fits(directory):
    """Return their run ids. A sweep may be writing meanwhile."""
    if not (directory / "mlflow.db").exists():
        return set()
    return {run.id for run in LocalBackend(directory, "").list_runs() if run.tags["kind"] == "fit"}


# PAUSE keeps a sweep running long enough to be interrupted, and does not change the results.
SLOW_MODEL = """
import os, time
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes, crashes=False):
        super().__init__()
        self.out, self.drop = nn.Linear(nodes, 1), nn.Dropout(0.2)
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if crashes:
            os._exit(9)

    def forward(self, x, adj):
        return self.out(self.drop(adj @ x).mean(1))
"""


def import_benchmark(name):
    """Import a script of benchmarks/ as a module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module(name)
