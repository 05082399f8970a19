"""On ABIDE, from an empty cache: ridge's permutations against scikit-learn's, and brain_mgf_plus.

scikit-learn gets precomputed features and all cores. It is timed on 39 permutations, and that time is
scaled to 999.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import measure_process, print_row
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, permutation_test_score

import brainmgf
from trainables.linear.kernel_ridge import PENALTIES

PERMUTATION_COUNT, TIMED_PERMUTATION_COUNT = 999, 39


def build_study(cohort_path: Path, variant: str, permutation_count: int = 0) -> dict[str, object]:
    return {
        "data": {"cohort": str(cohort_path.resolve()), "labels": ["control", "autism"]},
        "variants": [variant],
        "validation": {"permutations": permutation_count, "inner_folds": 1},
        "report": False,
    }


def time_sweep(content: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        (study_path := Path(directory, "study.yaml")).write_text(json.dumps(content))
        output_directory = Path(directory, "results")
        return measure_process(
            [sys.executable, "-m", "platform.sweep", study_path, "--out", output_directory]
        ).seconds


def time_scikit_learn(cohort_path: Path) -> float:
    checked_study = brainmgf.check(build_study(cohort_path, "ridge"))
    matrices = checked_study.connectivity("fmri")
    edges = matrices[:, *np.triu_indices(matrices.shape[1], 1)]
    model = RidgeClassifierCV(PENALTIES * edges.var(0).sum())
    options = {
        "cv": StratifiedKFold(shuffle=True, random_state=0),
        "scoring": "roc_auc",
        "n_jobs": -1,
    }
    seconds = []
    for count in (2, 2, 2 + TIMED_PERMUTATION_COUNT):  # the first call starts the worker processes
        start = time.perf_counter()
        permutation_test_score(
            model, edges, checked_study.recordings["label"], n_permutations=count, **options
        )
        seconds.append(time.perf_counter() - start)
    return (
        seconds[1] + (seconds[2] - seconds[1]) * (PERMUTATION_COUNT - 2) / TIMED_PERMUTATION_COUNT
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="ABIDE's cohort table")
    args = parser.parse_args()
    print_row("work", "scikit-learn, s", "brainmgf, s", "ratio")
    brainmgf_seconds = time_sweep(build_study(args.cohort, "ridge", PERMUTATION_COUNT))
    scikit_learn_seconds = time_scikit_learn(args.cohort)
    print_row(
        f"{PERMUTATION_COUNT} permutations of ridge",
        scikit_learn_seconds,
        brainmgf_seconds,
        scikit_learn_seconds / brainmgf_seconds,
    )
    print_row("brain_mgf_plus", "", time_sweep(build_study(args.cohort, "brain_mgf_plus")), "")
