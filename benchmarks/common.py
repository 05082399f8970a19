"""Process timing and table output for the benchmarks."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
EXAMPLES_DIRECTORY = BENCHMARK_DIRECTORY.parent / "examples"


@dataclass
class Measurement:
    seconds: float
    driver_mb: float  # peak resident memory of the root process
    total_mb: float  # peak memory of the process tree, with shared pages counted once
    output: str


def measure_process(
    command: list[object], cache: Path | None = None, track_memory: bool = False
) -> Measurement:
    """Time `command` as a subprocess. If `cache` is None, it starts with an empty cache."""
    with tempfile.TemporaryDirectory() as empty_cache, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"BRAINMGF_CACHE": str(cache or empty_cache)}
        driver_bytes = total_bytes = 0
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        while track_memory and process.poll() is None:
            with suppress(psutil.Error):
                driver = psutil.Process(process.pid)
                driver_bytes = max(driver_bytes, driver.memory_info().rss)
                total_bytes = max(
                    total_bytes,
                    sum(p.memory_full_info().pss for p in [driver, *driver.children(True)]),
                )
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        return_code, seconds = process.wait(), time.perf_counter() - start
        log.seek(0)
        if return_code:
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
        return Measurement(seconds, driver_bytes / 1e6, total_bytes / 1e6, log.read())


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table."""
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )
