"""Simulated cohorts for any target, as files or as a data frame."""

import numpy as np
import pandas as pd

import brainmgf
from support.helpers import NODES, create_study_content, simulate_series

NUMBER = {"target": "number", "labels": None}
STATES = ["rest", "light", "deep"]


def write_labelled_cohort(
    directory, labels, coupling, participants=None, lacks=lambda row, modality: False
):
    rng, rows = np.random.default_rng(0), []
    for row, label in enumerate(labels):
        cells = {
            "participant": f"p{row if participants is None else participants[row]}",
            "label": label,
        }
        for modality, nodes in NODES.items():
            np.save(
                directory / f"{row}{modality}.npy", simulate_series(rng, nodes, coupling[row], 300)
            )
            cells[modality] = "" if lacks(row, modality) else f"{row}{modality}.npy"
        rows.append(cells)
    pd.DataFrame(rows).to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


def create_cohort_frame(count, seed, labels=("rest", "drug"), prefix="p", step=0.5):
    """Return a data frame of arrays, whose coupling rises with the label."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"participant": f"{prefix}{i}", "label": labels[i % len(labels)]}
        | {
            m: simulate_series(rng, n, step * labels.index(labels[i % len(labels)]))
            for m, n in NODES.items()
        }
        for i in range(count)
    )


def run_frame_study(table, directory, variants=("ridge",), **data):
    return brainmgf.run(create_study_content("", variants, data), directory, cohort=table)
