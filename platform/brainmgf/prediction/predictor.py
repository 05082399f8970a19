"""The prediction path shared by `predict`, `evaluate` and exported models."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import safetensors.numpy

from brainmgf.data.discovery.companion_files import list_atlas_label_files
from brainmgf.data.table.exclusions import REASON_COLUMN
from brainmgf.errors import InputError
from brainmgf.prediction.metadata import FORMAT_VERSION, InputSpec, PredictorMetadata
from brainmgf.prediction.recordings import (
    NewCohort,
    Recordings,
    list_new_recordings,
    read_new_recordings,
)
from trainables.types import Fit, Split, UnusableCheckpointError, Weights

_METADATA_FILE = "predictor.json"


@dataclass
class Predictor:
    """A variant's reading options, preprocessing and selected models.

    Args:
        metadata: everything except the weights.
        load_weights: returns one model's weights, by its index in `metadata.settings`.
    """

    metadata: PredictorMetadata
    load_weights: Callable[[int], Weights]

    def predict(self, cohort: NewCohort, extrapolate: bool = False) -> pd.DataFrame:
        """Return the models' mean prediction for each recording of `cohort`.

        With `extrapolate`, out-of-distribution recordings are scored instead of rejected.
        """
        cohort_index = list_new_recordings(self.metadata, cohort)
        return self.predict_recordings(
            read_new_recordings(self.metadata, cohort_index, extrapolate)
        )

    def predict_recordings(self, recordings: Recordings) -> pd.DataFrame:
        """Return the table of `predict` for recordings that are already read."""
        cohort = recordings.cohort
        table = (
            cohort.table[["participant"]]
            .reset_index(names="row")
            .assign(**self._compute_outputs(recordings))
        )
        if self.metadata.simulated:
            table["trained_on"] = "simulated data"
        if any(notes := [recordings.format_notes(row) for row in cohort.rows]):
            table["notes"] = notes
        exclusions = cohort.list_exclusions()
        # Recordings only: a BIDS table may also list participants who are not to be scored.
        exclusions = exclusions[exclusions["task"].isin(cohort.index.table["task"])]
        if len(exclusions):
            left_out = exclusions[["participant"]].assign(left_out=exclusions[REASON_COLUMN])
            table = pd.concat([table, left_out.reset_index(names="row")])
            table = table.sort_values("row", ignore_index=True)
        return table

    def save(self, directory: Path) -> None:
        """Write JSON, safetensors and atlas files to `directory`, without any local path."""
        directory.mkdir(parents=True)
        metadata = self.metadata.model_copy(deep=True)
        for index, spec in enumerate(metadata.inputs.values()):
            spec.options.files = None
            spec.options.atlas = _copy_atlas(spec, directory, f"atlas-{index}")
        (directory / _METADATA_FILE).write_text(metadata.model_dump_json(), "utf-8")
        for index in range(len(metadata.settings)):
            _get_weights_path(directory, index).write_bytes(
                safetensors.numpy.save(self.load_weights(index))
            )

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the output of `save`. Predicting executes the source of a user's model, if any."""
        content = json.loads((directory / _METADATA_FILE).read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise InputError(f"{directory} was written by a later release of brainmgf. Upgrade.")
        metadata = PredictorMetadata.model_validate(content)
        for options in (spec.options for spec in metadata.inputs.values()):
            options.atlas = options.atlas and str(directory.resolve() / options.atlas)
        files = [_get_weights_path(directory, index) for index in range(len(metadata.settings))]
        # Loaded eagerly, since MLflow may delete its download.
        return cls(
            metadata, [safetensors.numpy.load(file.read_bytes()) for file in files].__getitem__
        )

    def _compute_outputs(self, recordings: Recordings) -> dict[str, np.ndarray]:
        from trainables.inference.checkpoint import predict_rows

        metadata, rows = self.metadata, np.arange(len(recordings.cohort.rows))
        data = recordings.build_arrays(metadata.inputs)
        unlabelled = Split(rows[:0], rows[:0], rows, np.zeros_like(rows), rows, metadata.target)
        template_fit = Fit(
            "", metadata.code, tuple(metadata.inputs), unlabelled, {}, 0, metadata.source
        )
        try:
            outputs = [
                predict_rows(
                    data, replace(template_fit, settings=settings), self.load_weights(index), rows
                )
                for index, settings in enumerate(metadata.settings)
            ]
        except UnusableCheckpointError as error:
            raise InputError(f"--variant {metadata.variant}: {error}") from None
        means = {
            name: np.mean([output[name] for output in outputs if name in output], 0, dtype=float)
            for name in outputs[0]
        }
        predictions = means.pop("probability" if metadata.labels else "prediction")
        columns = metadata.target.get_prediction_columns(metadata.labels)
        return dict(zip(columns, predictions.reshape(len(rows), -1).T, strict=True)) | means


def _get_weights_path(directory: Path, index: int) -> Path:
    return directory / f"model-{index}.safetensors"


def _copy_atlas(spec: InputSpec, directory: Path, name: str) -> str | None:
    """Copy the atlas and its label files, and return its path relative to `directory`."""
    if spec.kind != "image":
        return None
    from brainmgf.data.readers.atlas import fetch_default_atlas

    atlas = Path(spec.options.atlas or fetch_default_atlas(spec.nodes))
    if not atlas.is_file():
        raise InputError(f"{atlas}: the study's atlas is missing. Restore it.")
    (directory / name).mkdir()
    for file in filter(Path.is_file, [atlas, *list_atlas_label_files(atlas)]):
        shutil.copyfile(file, directory / name / file.name)
    return f"{name}/{atlas.name}"
