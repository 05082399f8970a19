"""A cold `check` of a simulated BIDS tree, with this checkout and with a baseline installation."""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure_process, print_row

NODE_COUNT, VOLUME_COUNT = 100, 150
CHANNELS = "Fp1 Fp2 F7 F3 Fz F4 F8 T7 C3 Cz C4 T8 P7 P3 Pz P4 P8 O1 O2".split()  # noqa: SIM905
# Files that discovery must ignore.
XCP_D_EXTRAS = [
    "motion.tsv",
    "outliers.json",
    "design.tsv",
    "space-fsLR_seg-Schaefer_stat-mean_timeseries.json",
    "space-fsLR_seg-Schaefer_stat-coverage_bold.tsv",
    "space-fsLR_seg-Schaefer_stat-pearsoncorrelation_relmat.tsv",
    "space-fsLR_den-91k_desc-denoised_bold.dtseries.nii",
]


def write_tsv(path: Path, columns: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False, float_format="%.4f")


def write_fmri(root: Path, subject: str, rng: np.random.Generator) -> None:
    raw_path = root / subject / "ses-1/func" / f"{subject}_ses-1_task-rest_bold.nii.gz"
    raw_path.parent.mkdir(parents=True)
    raw_path.touch()
    stem = root / "derivatives/xcp_d" / subject / "ses-1/func" / f"{subject}_ses-1_task-rest"
    values = rng.normal(size=(VOLUME_COUNT, NODE_COUNT))
    series_path = Path(f"{stem}_space-fsLR_seg-Schaefer_stat-mean_timeseries.tsv")
    write_tsv(series_path, pd.DataFrame(values).add_prefix("parcel_"))
    outliers = {"framewise_displacement": 1 * (rng.random(VOLUME_COUNT) < 0.05)}
    write_tsv(Path(f"{stem}_outliers.tsv"), outliers)
    for name in XCP_D_EXTRAS:
        Path(f"{stem}_{name}").write_text("{}")


def write_eeg(root: Path, subject: str, rng: np.random.Generator) -> None:
    import edfio

    stem = root / subject / "ses-1/eeg" / f"{subject}_ses-1_task-rest"
    write_tsv(Path(f"{stem}_channels.tsv"), {"name": CHANNELS, "type": "EEG", "status": "good"})
    write_tsv(Path(f"{stem}_events.tsv"), {"onset": [1], "duration": [0], "trial_type": ["start"]})
    Path(f"{stem}_eeg.json").write_text('{"EEGReference": "average"}')
    signals = [edfio.EdfSignal(rng.normal(0, 20, 128 * 20), 128, label=name) for name in CHANNELS]
    edfio.Edf(signals).write(f"{stem}_eeg.edf")


def write_study(root: Path, modality: str, participant_count: int) -> Path:
    rng = np.random.default_rng(0)
    subjects = [f"sub-{number:04}" for number in range(participant_count)]
    for subject in subjects:
        {"fmri": write_fmri, "eeg": write_eeg}[modality](root, subject, rng)
        write_tsv(
            root / subject / f"{subject}_sessions.tsv", {"session_id": ["ses-1"], "room": "A"}
        )
    groups = rng.choice(["control", "patient"], participant_count)
    ages = rng.integers(18, 80, participant_count)
    write_tsv(root / "participants.tsv", {"participant_id": subjects, "group": groups, "age": ages})
    # An explicit band, so that releases with different defaults do the same filtering.
    options = {"band": [1, 45]} if modality == "eeg" else {}
    data = {"cohort": ".", "label_from": "group", "labels": ["control", "patient"]}
    content = {"data": data | {"modalities": {modality: options}}, "variants": ["chance"]}
    (root / "study.yaml").write_text(json.dumps(content))
    return root / "study.yaml"


def time_check(python: str, study: Path) -> tuple[float, float]:
    """Return the wall and the CPU seconds of a process with an empty cache."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    code = "import brainmgf, sys; print(brainmgf.check(sys.argv[1]))"
    wall_seconds = measure_process([python, "-P", "-c", code, study]).seconds
    return wall_seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="the Python interpreter of the other installation")
    parser.add_argument("--participants", type=int, default=1000)
    parser.add_argument("--modalities", nargs="+", choices=["fmri", "eeg"], default=["fmri", "eeg"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    interpreters = {"this checkout": sys.executable}
    if arguments.baseline:
        interpreters["baseline"] = arguments.baseline
    print_row("tree", "code", "median wall seconds", "median CPU seconds")
    for modality in arguments.modalities:
        with tempfile.TemporaryDirectory() as directory:
            study = write_study(Path(directory), modality, arguments.participants)
            time.sleep(3)  # the cache does not record the hashes of files that are newer
            timings = [
                [time_check(python, study) for python in interpreters.values()]
                for _ in range(arguments.repeats)
            ]
            for name, medians in zip(interpreters, np.median(timings, axis=0), strict=True):
                print_row(modality, name, *map(float, medians))


if __name__ == "__main__":
    main()
