"""Time every reader on one core, on a file of typical length and one ten times as long."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import print_row

from brainmgf.utils.processes import SINGLE_THREAD_ENVIRONMENT

SERIES_FILES = [
    "series.npy",
    "series.mat",
    "series.csv",
    "series.1D",
    "semicolons.csv",
    "dated.tsv",
]
EEG_FILES = ["eeg.edf", "eeg.bdf", "eeg.vhdr", "eeg.set", "eeg_raw.fif", "fieldtrip.mat"]
CASES: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in SERIES_FILES + EEG_FILES),
    ("eeg.edf", {"crop": [60, 120]}),
    ("eeg_raw.fif", {"band": [1, 40], "reference": "average"}),
    ("eeg_raw.fif", {"band": [8, 13], "measure": "wpli"}),
    ("image.nii", {"t_r": 2}),
    ("image.nii.gz", {"t_r": 2}),
]


def write_series(path: Path, length_factor: int) -> None:
    """Write 500 x `length_factor` samples of 200 nodes."""
    import pandas as pd
    from scipy.io import savemat

    values = np.random.default_rng(7).normal(size=(500 * length_factor, 200))
    table = pd.DataFrame(values).add_prefix("node")
    {
        "series.npy": lambda: np.save(path, values),
        "series.mat": lambda: savemat(path, {"series": values}),
        "series.csv": lambda: table.to_csv(path),
        "series.1D": lambda: np.savetxt(path, values, "%.6f"),
        "semicolons.csv": lambda: table.to_csv(path, sep=";", decimal=",", index=False),
        "dated.tsv": lambda: table.rename(index="t{}".format).to_csv(path, sep="\t"),
    }[path.name]()


def write_eeg(path: Path, length_factor: int) -> None:
    """Write 5 x `length_factor` minutes of 64 channels at 250 Hz."""
    import mne
    from scipy.io import savemat

    names = mne.channels.make_standard_montage("biosemi64").ch_names
    values = np.random.default_rng(7).normal(size=(64, 75_000 * length_factor)) * 1e-5
    raw = mne.io.RawArray(values, mne.create_info(names, 250, "eeg"), verbose="error")
    if path.suffix == ".mat":
        savemat(path, {"data": {"label": np.array(names, object), "trial": values, "fsample": 250}})
    else:
        (raw.save if path.suffix == ".fif" else raw.export)(path, verbose="error")


def write_image(path: Path, length_factor: int) -> None:
    """Write 200 x `length_factor` int16 volumes at 3 mm, and an atlas of 216 blocks."""
    import nibabel

    shape, affine = (61, 73, 61), np.diag([3.0, 3, 3, 1])
    labels = np.zeros(shape, "i2")
    labels[9:51, 15:57, 9:51] = np.kron(np.arange(1, 217).reshape(6, 6, 6), np.ones((7, 7, 7)))
    nibabel.save(nibabel.Nifti1Image(labels, affine), path.with_name("atlas.nii"))
    values = np.zeros((*shape, 200 * length_factor), "i2", "F")
    values[labels > 0] = np.random.default_rng(7).integers(
        900, 1100, (42**3, 200 * length_factor), "i2"
    )
    nibabel.save(nibabel.Nifti1Image(values, affine), path)


def measure_read(path: Path, options: dict[str, Any], warm_up_path: Path) -> tuple[float, float]:
    """Return seconds and peak megabytes. `warm_up_path` is read first, to exclude imports."""
    from brainmgf.config.schema import Modality
    from brainmgf.data.graphs.connectome import build_graph

    modality = Modality(**options, atlas=str(path.with_name("atlas.nii")))
    build_graph("", warm_up_path, modality)
    start = time.perf_counter()
    build_graph("", path, modality)
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak_memory / (1e6 if sys.platform == "darwin" else 1e3)


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that its peak memory is measured separately."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    print_row("file", "usual, s", "MB", "ten times as long, s", "MB")
    for name, options in CASES:
        write = (
            write_series
            if name in SERIES_FILES
            else write_eeg
            if name in EEG_FILES
            else write_image
        )
        with (
            tempfile.TemporaryDirectory() as typical_directory,
            tempfile.TemporaryDirectory() as long_directory,
        ):
            measurements = []
            for directory, length_factor in ((typical_directory, 1), (long_directory, 10)):
                call_in_subprocess(write, Path(directory, name), length_factor)
                seconds, megabytes = call_in_subprocess(
                    measure_read, Path(directory, name), options, Path(typical_directory, name)
                )
                measurements += [seconds, round(megabytes)]
        print_row(f"{name} {options or ''}".strip(), *measurements)
