"""Time brainmgf and stock_sweep.py on the same workloads: compare.py [grid] [small]."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from common import BENCHMARK_DIRECTORY, measure_process, print_row
from make_cohort import write_cohort

STOCK_ARGUMENTS = {
    "grid": [],
    "small": ["--variants", "eeg", "--lr", *(f"{i}e-4" for i in range(1, 21))],
}
PYTHON_API_CODE = "import sys, brainmgf; brainmgf.run(sys.argv[1], sys.argv[5], cohort=sys.argv[3])"


def compare_workload(workload: str, cohort_path: Path) -> None:
    """Time each entry point from an empty cache (no graphs, no MLflow database), then a rerun."""
    stock_seconds = measure_process(
        [
            sys.executable,
            BENCHMARK_DIRECTORY / "stock_sweep.py",
            cohort_path,
            *STOCK_ARGUMENTS[workload],
        ]
    ).seconds
    output_directory = cohort_path.with_name("results")
    cache_directory = cohort_path.with_name("cache")
    arguments = [
        BENCHMARK_DIRECTORY / f"{workload}.yaml",
        "--cohort",
        cohort_path,
        "--out",
        output_directory,
    ]
    entry_points = {
        "Python": ["-c", PYTHON_API_CODE],
        "command line": ["-m", "platform.sweep"],
        "finished, run again": ["-m", "platform.sweep"],
    }
    for name, entry_point in entry_points.items():
        for directory in (output_directory, cache_directory) if "again" not in name else ():
            shutil.rmtree(directory, ignore_errors=True)
        brainmgf_seconds = measure_process(
            [sys.executable, *entry_point, *arguments], cache_directory
        ).seconds
        print_row(
            f"{workload}.yaml, {name}",
            stock_seconds,
            brainmgf_seconds,
            stock_seconds / brainmgf_seconds,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=["grid", "small"])
    print_row("work", "stock, s", "brainmgf, s", "ratio")
    with tempfile.TemporaryDirectory() as temporary_directory:
        cohort_path = write_cohort(Path(temporary_directory))
        for name in parser.parse_args().work:
            compare_workload(name, cohort_path)
