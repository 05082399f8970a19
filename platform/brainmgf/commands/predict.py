"""Score new recordings with a finished study's selected models."""

import warnings
from pathlib import Path

import pandas as pd

from brainmgf.commands.load_variant import TrainedVariant
from brainmgf.data.table.ids import normalize_id
from brainmgf.prediction.recordings import NewCohort
from brainmgf.report.formats import frame_to_csv
from brainmgf.utils.files import write_atomically


def predict_cohort(
    trained: TrainedVariant, cohort: NewCohort, out: Path | None, extrapolate: bool
) -> pd.DataFrame:
    table = trained.predictor.predict(cohort, extrapolate)
    for warning in trained.warnings:
        warnings.warn(warning, stacklevel=4)
    # Most fold models were trained on a study participant, so that score is not out of sample.
    study_ids = trained.results.recordings["participant"].map(normalize_id)
    is_annotation = table.columns.isin(["trained_on", "notes", "left_out"])
    table.insert(
        int((~is_annotation).sum()),
        "in_study",
        table["participant"].map(normalize_id).isin(study_ids),
    )
    if out:
        write_atomically(out, frame_to_csv(table))
    return table
