"""Measure time and memory by study size: growth.py [fits] [recordings] [store] [--abide TABLE]."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from common import EXAMPLES_DIRECTORY, measure_process, print_row

from brainmgf.tracking.backend import RunWrite
from brainmgf.tracking.results_directory import ResultsDirectory

SWEEP_COMMAND = [sys.executable, "-m", "platform.sweep"]


def write_study(
    directory: Path,
    recording_count: int,
    node_count: int,
    modalities: tuple[str, ...] = ("fmri",),
    **sections: object,
) -> Path:
    """Write a study of noise recordings from four sites, and return its path."""
    rng, rows = np.random.default_rng(0), [f"participant,label,site,{','.join(modalities)}"]
    directory.mkdir()
    for row in range(recording_count):
        files = [f"{modality}{row}.npy" for modality in modalities]
        for file in files:
            np.save(directory / file, rng.normal(size=(node_count + 50, node_count)).astype("f4"))
        rows.append(f"{row // 2},{row % 2},{row // 2 % 4},{','.join(files)}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    defaults = {
        "data": {"cohort": "cohort.csv"},
        "variants": ["fmri"],
        "validation": {"inner_folds": 1},
        "report": False,
    }
    (directory / "study.yaml").write_text(json.dumps(defaults | sections))
    return directory / "study.yaml"


def measure_fit_scaling(temporary_directory: Path) -> None:
    """Measure sweeps of single-step fits, so that scheduling and recording dominate."""
    print_row("fits", "folds", "s", "driver, MB", "summarise, s")
    lr_range = {"low": 1e-4, "high": 1e-2}
    variants = [{"base": "brain_mgf", "ablate": {"density": [0.1, 0.2, 0.3, 0.5]}}, "linear"]
    studies: dict[tuple[int, int], dict[str, Any]] = {
        (500, 5): {"search": {"space": {"lr": lr_range | {"points": 100}}}},
        (5000, 5): {"search": {"space": {"lr": lr_range | {"points": 1000}}}},
        # The slowest to summarise: over half of the fits are selected, explained and tested.
        (4950, 2700): {
            "variants": variants,
            "validation": {"repeats": 90, "inner_folds": 1},
            "search": {"space": "paper"},
            "report": True,
        },
    }
    for (fit_count, fold_count), sections in studies.items():
        settings = {"epochs": 1, "hidden": 8, "depth": 1, "batch_size": 64}
        study_path = write_study(
            temporary_directory / f"fits{fit_count}",
            60,
            8,
            ("eeg", "fmri"),
            settings=settings,
            **sections,
        )
        output_directory = study_path.with_name("out")
        cache_directory = temporary_directory / "cache"
        measurement = measure_process(
            [*SWEEP_COMMAND, study_path, "--out", output_directory],
            cache_directory,
            track_memory=True,
        )
        summary_measurement = measure_process(
            [Path(sys.executable).with_name("brainmgf"), "summarise", output_directory],
            cache_directory,
        )
        print_row(
            fit_count,
            fold_count,
            measurement.seconds,
            measurement.driver_mb,
            summary_measurement.seconds,
        )


def measure_cohort_scaling(temporary_directory: Path) -> None:
    print_row("recordings", "nodes", "s", "all processes, GB")
    for recording_count, node_count in [(120, 200), (1200, 200), (120, 400)]:
        study_path = write_study(
            temporary_directory / f"{recording_count}x{node_count}",
            recording_count,
            node_count,
            settings={"epochs": 10, "patience": None},
        )
        measurement = measure_process(
            [*SWEEP_COMMAND, study_path, "--out", study_path.with_name("out")], track_memory=True
        )
        print_row(recording_count, node_count, measurement.seconds, measurement.total_mb / 1000)


def measure_store(temporary_directory: Path) -> None:
    """Measure writes to SQLite of runs the size of a 20-epoch brain_mgf fit, with its checkpoint."""
    run_write = RunWrite(
        status="FINISHED",
        tags={"mlflow.runName": "fit"} | {f"tag{i}": "value" for i in range(12)},
        params={f"setting{i}": "value" for i in range(17)},
        curves={name: list(np.linspace(1, 0, 20)) for name in ("train_loss", "valid_loss")},
        artifacts={"checkpoint.safetensors": bytes(500_000), "result.json": bytes(3000)},
    )
    print_row("writer", "fits per second")
    for name, uri, count in [
        ("brainmgf", None, 2000),
        ("MLflow's client", f"sqlite:///{temporary_directory}/client.db", 200),
    ]:
        with ExitStack() as stack:
            directory = ResultsDirectory(temporary_directory / str(count), stack, uri)
            directory.prepare_store()
            store = directory.open_writable_store("store")
            store.put_run("first", run_write)
            store.flush_writes()
            start = time.perf_counter()
            for index in range(count):
                store.put_run(str(index), run_write)
            store.flush_writes()
            print_row(name, count / (time.perf_counter() - start))


if __name__ == "__main__":
    parts = {
        "fits": measure_fit_scaling,
        "recordings": measure_cohort_scaling,
        "store": measure_store,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--abide", type=Path, help="also run examples/abide.yaml on this table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for part in args.parts:
            parts[part](Path(directory))
        if args.abide:
            command = [*SWEEP_COMMAND, EXAMPLES_DIRECTORY / "abide.yaml", "--cohort", args.abide]
            command += ["--out", f"{directory}/abide", "--set", "validation.inner_folds=1"]
            measurement = measure_process(command, track_memory=True)
            print_row(
                "abide.yaml, with its report: s, total GB",
                measurement.seconds,
                measurement.total_mb / 1000,
            )
