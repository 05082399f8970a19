"""Count refused recordings: those of another site, which should pass, and invalid ones.

    python benchmarks/refusals.py PATH/data

Each site of the public cohorts serves as the training cohort in turn.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import brainmgf
from brainmgf.data.graphs.profiles import (
    Profile,
    compute_fingerprints,
    match_fingerprints,
    sample_edges,
)

BANDS = ["eeg_delta", "eeg_theta", "eeg", "eeg_beta", "eeg_gamma"]
COHORTS = {"abide": ("autism", ["fmri"]), "epilepsy": ("epilepsy", ["fmri", *BANDS])}


def count_refusals(profile: Profile, edges: np.ndarray) -> dict[str, int]:
    individual_count = sum(len(profile.describe_outliers(recording[None])) for recording in edges)
    return {
        "recordings": len(edges),
        "together": len(profile.describe_outliers(edges)),
        "alone": individual_count,
    }


def main(data_directory: Path) -> None:
    rows, false_match_count = [], 0
    for name, (label, modalities) in COHORTS.items():
        cohort_path = data_directory / name / "cohort.csv"
        section = {
            "cohort": str(cohort_path),
            "labels": ["control", label],
            "modalities": modalities,
        }
        checked_study = brainmgf.check({"data": section, "variants": ["ridge"]})
        sites = pd.read_csv(cohort_path)["site"].to_numpy()
        edges = {
            modality: sample_edges(checked_study.connectivity(modality)) for modality in modalities
        }
        for modality in modalities:
            matrices = checked_study.connectivity(modality)
            node_order = np.random.default_rng(0).permutation(matrices.shape[1])
            edges_by_kind = {"another site": edges[modality]}
            edges_by_kind["nodes shuffled"] = sample_edges(
                [matrix[node_order][:, node_order] for matrix in matrices]
            )
            if name == "epilepsy":
                edges_by_kind["other modality"] = edges["eeg" if modality == "fmri" else "fmri"]
            for site in np.unique(sites):
                site_edges = edges[modality][sites == site]
                row_key = {"cohort": name, "model": modality[:4].strip("_")}
                profile = Profile.from_edges(site_edges)
                false_match_count += len(
                    match_fingerprints(
                        edges[modality][sites != site], compute_fingerprints(site_edges)
                    )
                )
                rows += [
                    row_key
                    | {"input": kind}
                    | count_refusals(profile, new_edges[sites == other_site])
                    for kind, new_edges in edges_by_kind.items()
                    for other_site in np.unique(sites[sites != site])
                ]
    print(pd.DataFrame(rows).groupby(["input", "cohort", "model"]).sum().to_string())
    print(
        f"Recordings of another site that falsely matched a training recording: {false_match_count}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
