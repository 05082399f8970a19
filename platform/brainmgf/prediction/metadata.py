"""A predictor's state except its weights. It is exported, so it has no per-participant data.

Exported models store these classes as JSON, so a new field needs a default.
"""

from typing import Any, Self

from pydantic import BaseModel, model_validator

from brainmgf.config.local_modules import StoredUserCode
from brainmgf.config.schema import DataSection, Modality
from brainmgf.data.graphs.connectome import pin_released_filter
from brainmgf.data.graphs.features import FeatureProfile
from brainmgf.data.graphs.profiles import Profile
from brainmgf.data.table.covariates import CovariateMetadata
from trainables.targets import Target, create_target

FORMAT_VERSION = 1


class InputSpec(BaseModel):
    """A modality's reading options, and the properties that new recordings must match."""

    options: Modality
    kind: str
    matrix: bool
    nodes: int
    names: list[str] | None  # node names in the study's files
    node_names: list[str]  # node names in the study's tables
    scale: str | None  # None in release 0.1.0, which did not rescale matrices
    confounds: bool
    references: dict[str, str] = {}  # of EEG
    profile: Profile | None = None
    bands: list[list[float | None]] = []  # of the EEG filter bank; empty up to release 42ecd93
    feature_profile: FeatureProfile | None = None  # if the model reads power or feature vectors

    @model_validator(mode="after")
    def _pin_filter(self) -> Self:
        if self.kind == "eeg" and not self.bands:
            self.options = Modality(**pin_released_filter(dict(self.options)))
        return self


class PredictorMetadata(BaseModel):
    format: int = FORMAT_VERSION
    study: str
    variant: str
    task: str
    simulated: bool
    labels: list[str]  # empty for a number
    label_from: str | None
    participant_from: str | None
    keeps_gaps: bool
    inputs: dict[str, InputSpec]
    code: str  # as `Fit.model`
    source: StoredUserCode | None
    settings: list[dict[str, Any]]  # of each of the models that are averaged
    covariates: list[CovariateMetadata] = []  # the columns that new recordings need
    event_from: str | None = None

    @property
    def target(self) -> Target:
        return create_target(len(self.labels))

    def build_data_section(
        self, cohort: str, options: dict[str, Modality] | None = None
    ) -> DataSection:
        """Return the `data` section that reads `cohort` with the study's labels and columns."""
        return DataSection(
            cohort=cohort,
            target="classes" if self.labels else "number",
            labels=self.labels or None,
            label_from=self.label_from,
            participant_from=self.participant_from,
            event_from=self.event_from,
            missing="keep" if self.keeps_gaps else "drop",
            modalities=options,
        )
