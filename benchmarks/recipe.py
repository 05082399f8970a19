"""brainnetcnn and bnt on small cohorts, with and without their published settings: recipe.py DATA."""

import argparse
import tempfile
from pathlib import Path

from common import print_row

import brainmgf

MODELS = ["brainnetcnn", "bnt"]
PUBLISHED_SETTINGS = {"mixup": 1, "lr_schedule": "cosine", "stop_on": "auc"}
EPILEPSY_DATA = {"labels": ["control", "epilepsy"], "outcomes": ["side"]}
# Name: (cohort, data section, repeats).
STUDIES = {
    "epilepsy, fMRI": ("epilepsy", EPILEPSY_DATA | {"modalities": ["fmri"]}, 2),
    "epilepsy, EEG": ("epilepsy", EPILEPSY_DATA | {"modalities": ["eeg"]}, 2),
    "psilocybin": ("psilocybin", {"labels": ["placebo", "psilocybin"]}, 3),
    "eeg-arithmetic": (
        "eeg-arithmetic",
        {
            "labels": ["rest", "arithmetic"],
            "modalities": {"eeg": {"crop": [0, 60], "band": [1, 40]}},
        },
        3,
    ),
    "lifespan, fMRI": ("lifespan", {"target": "number", "modalities": ["fmri"]}, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with one subdirectory per cohort")
    data_directory = parser.parse_args().data
    variants = [
        *MODELS,
        *({"name": f"{name} with", "base": name} | PUBLISHED_SETTINGS for name in MODELS),
    ]
    print_row("study", "variant", "AUC or r", "balanced accuracy or R²", "cross-entropy or RMSE")
    for name, (cohort, data, repeats) in STUDIES.items():
        study = {
            "data": data | {"cohort": data_directory / cohort / "cohort.csv"},
            "variants": variants,
            "validation": {"seed": 1, "repeats": repeats, "inner_folds": 1},
            "report": False,
        }
        metrics = ["auc", "balanced_accuracy", "bce"] if "labels" in data else ["r", "r2", "rmse"]
        with tempfile.TemporaryDirectory() as output_directory:
            for row in brainmgf.run(study, output_directory).summary.to_dict("records"):
                print_row(name, row["variant"], *(row[f"{metric}_mean"] for metric in metrics))
