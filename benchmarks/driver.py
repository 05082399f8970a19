"""Scheduling and recording throughput of one driver, with many logical workers and trivial fits.

The variant is `chance`. Every worker shares this machine's cores with the driver, so a dedicated
head node is faster. Fits per second are measured over the middle 80% of the fits.
"""

import argparse
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import measure_process, print_row
from growth import write_study

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--fits", type=int, default=4000, help="at most 5000")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        study_path = write_study(
            Path(temporary_directory, "study"),
            40,
            8,
            variants=["chance"],
            validation={"repeats": args.fits // 5, "inner_folds": 1},
        )
        output_directory = study_path.with_name("out")
        measure_process(
            [
                sys.executable,
                "-m",
                "platform.sweep",
                study_path,
                "--out",
                output_directory,
                "--workers",
                args.workers,
            ]
        )
        query = "SELECT start_time FROM runs JOIN tags USING (run_uuid) WHERE key = 'kind' AND value = 'fit'"
        start_times = [
            start_time
            for (start_time,) in sqlite3.connect(output_directory / "mlflow.db").execute(query)
        ]
        print_row("logical workers", "fits", "fits per second")
        print_row(
            args.workers,
            len(start_times),
            800 * len(start_times) / np.ptp(np.quantile(start_times, [0.1, 0.9])),
        )
