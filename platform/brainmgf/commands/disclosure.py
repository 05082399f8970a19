"""Check whether a participant's recording can be recovered from a variant's weights."""

import numpy as np

from brainmgf.commands.load_variant import TrainedVariant
from trainables.models.estimator import has_serialised_estimator
from trainables.preprocessing.design_matrix import MIN_PARTICIPANTS_PER_TERM
from trainables.preprocessing.preprocessor import COVARIATES
from trainables.types import FITTED_FEATURE_KINDS


def find_disclosure_risk(trained: TrainedVariant) -> str | None:
    """Return a description of the risk and its fix, or None if no recording is recoverable."""
    metadata, weight_names = trained.predictor.metadata, set[str]()
    for index in range(len(metadata.settings)):  # settings can differ between folds
        if has_serialised_estimator(weights := trained.predictor.load_weights(index)):
            return (
                "an estimator that is not linear keeps parts of the recordings that it was trained "
                "on, such as support vectors. Export a linear one, or another variant."
            )
        weight_names |= weights.keys()
    manifest, folds = trained.results.manifest, trained.results.rows[trained.row_key]
    participant_ids = manifest.ground_truth.participant_ids
    is_adjusted = any(name.startswith("adjust.") for name in weight_names)
    for modality, modality_metadata in trained.modalities.items():
        if not (
            is_adjusted
            or weight_names & {f"{kind}.{modality}" for kind in (*FITTED_FEATURE_KINDS, COVARIATES)}
        ):
            continue
        # The stored profile contains the mean of these rows.
        present_rows = np.setdiff1d(range(len(participant_ids)), modality_metadata.lacking)
        splits = [fold.split.inner[0] for fold in folds]
        training_sets = [
            np.intersect1d(split.train + split.valid, present_rows) for split in splits
        ]
        if recoverable_count := _count_recoverable_participants(
            [participant_ids[rows] for rows in (*training_sets, present_rows)]
        ):
            return (
                f"its {len(training_sets)} folds each keep the mean {modality} of their training "
                f"set, and subtracting those would give the recordings of {recoverable_count} "
                "participants. Run the study with `validation: {folds: 5, repeats: 1}`, and export that."
            )
        if not is_adjusted:
            continue
        if label := metadata.settings[0].get("adjust_on"):
            training_sets = [
                rows[manifest.table["label"].to_numpy()[rows] == label] for rows in training_sets
            ]
        for name in (covariate.name for covariate in metadata.covariates if covariate.categories):
            column = (manifest.columns or {}).get(name)
            strata = np.array(column.strata if column else np.zeros(len(participant_ids)))
            groups = [
                participant_ids[rows[strata[rows] == s]]
                for rows in training_sets
                for s in np.unique(strata)
            ]
            if recoverable_count := _count_recoverable_participants(
                [group for group in groups if len({*group}) >= MIN_PARTICIPANTS_PER_TERM]
            ):
                return (
                    f"its folds each keep an offset for every {name}, and subtracting those would "
                    f"come close to the recordings of {recoverable_count} participants. Export a "
                    "variant with `adjust: none`, or run the study with fewer folds or "
                    f"larger groups of {name}."
                )
    return None


def _count_recoverable_participants(groups: list[np.ndarray]) -> int:
    """Count the participants whose values are a linear combination of the means of `groups`."""
    if not groups:
        return 0
    membership = np.array(
        [np.isin(np.unique(np.concatenate(groups)), group) for group in groups], float
    )
    leverages = (np.linalg.pinv(membership, 1e-9) * membership.T).sum(1)
    return int((leverages > 1 - 1e-6).sum())
