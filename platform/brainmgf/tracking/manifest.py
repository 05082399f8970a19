"""The manifest, which lists a study's current runs. The summariser finds runs only through it.

These models read the manifests of every release, so a new field needs a default, or a step in
`migrate_manifest`.
"""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, model_validator

from brainmgf.config.local_modules import StoredUserCode
from brainmgf.config.models import Model, get_recorded_model
from brainmgf.config.schema import Cell, DataSection, Search, Validation
from brainmgf.data.graphs.features import FeatureProfile
from brainmgf.data.graphs.node_labels import parse_network_names
from brainmgf.data.graphs.profiles import Profile
from brainmgf.data.table.clusters import Cluster
from brainmgf.data.table.covariates import CovariateMetadata
from brainmgf.data.table.labels import encode_labels
from brainmgf.data.table.participants import encode_participants
from brainmgf.data.table.schema import ColumnSpec
from brainmgf.stats.columns import Column
from brainmgf.stats.jackknife import GroundTruth
from brainmgf.tracking.migrations import migrate_manifest
from trainables.targets import create_target
from trainables.types import ADJUSTMENTS


class Record(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ExcludedRecording(Record):
    row: int
    recording: str
    reason: str


class Note(Record):
    row: int
    recording: str
    modality: str
    note: str


class ModalityMetadata(Record):
    kind: str
    matrix: bool
    nodes: int
    names: list[str] | None  # from the data files; see `node_names`
    given_names: list[str] | None = None  # this and `networks` come from the option `names`
    networks: list[str] | None = None
    positions: list[list[float]] | None
    lengths: list[float] | None  # the minimum and maximum recording length
    steps: list[str]
    dropped: dict[str, int]
    options: dict[str, Any]
    digest: str
    scale: str | None = None  # the scaling of non-correlation matrices; None in 0.1.0
    confounds: bool  # whether fMRIPrep's confounds were removed
    lacking: list[int] = []  # indices of the recordings that are used without this modality
    profile: Profile | None = None  # None in 0.1.0
    fingerprints: list[list[float]] = []  # of the recordings that are not `lacking`
    references: dict[str, str] = {}  # EEG references
    bands: list[list[float | None]] = []  # of the EEG filter bank; empty up to release 42ecd93
    feature_profile: FeatureProfile | None = None

    @property
    def node_names(self) -> list[str]:
        return self.given_names or self.names or [str(n + 1) for n in range(self.nodes)]

    @property
    def node_networks(self) -> list[str] | None:
        return self.networks or parse_network_names(self.node_names)


class ColumnMetadata(Record):
    """A confound column. It stores stratum codes, never a participant's age or score."""

    strata: list[int]
    ordered: bool
    centres: list[float] = []


class ColumnScore(Record):
    task: str
    column: str
    score: float = Field(alias="auc")  # the primary metric


class InnerSplit(Record):
    train: list[int]
    valid: list[int]


class OuterFold(Record):
    """An outer fold. Its indices refer to `Manifest.recordings`."""

    task: str
    repeat: int
    fold: int
    held_out: str
    test: list[int]
    inner: list[InnerSplit]
    only: list[str] = []  # if set, only recordings with any of these modalities are included


class VariantMetadata(Record):
    name: str
    model: str
    version: int | str
    source: StoredUserCode | None
    modalities: list[str]
    tasks: list[str]
    compare_to: str | None
    fixed: dict[str, Any]
    space: dict[str, dict[str, Any]]
    # Whether it trained on the validation recordings too, so that its logits include their prior.
    carries_prior: bool = Field(alias="whole_side")
    cell: Cell | None = None  # its cell in a factorial design
    ablation_group: str | None = None

    @cached_property
    def model_spec(self) -> Model:
        """The model's entry in models.yaml. A user's class may share a built-in model's name."""
        return get_recorded_model(f"file:{self.model}" if self.source else self.model)

    @property
    def adjustments(self) -> list[str]:
        """The edge adjustment methods: none, the fixed one, or the searched choices."""
        return [method for method in self._adjust_choices if method in ADJUSTMENTS]

    @property
    def always_adjusted(self) -> bool:
        return self.adjustments == self._adjust_choices

    @property
    def uses_covariates(self) -> bool:
        return bool(self.adjustments) or not self.model_spec.sees_edges

    @property
    def _adjust_choices(self) -> list[Any]:
        return self.space.get("adjust", {}).get("choices") or [self.fixed.get("adjust")]


class Candidate(Record):
    settings: dict[str, Any]  # only the searched settings
    fits: list[str]  # a fit id per inner split


class SearchRecord(Record):
    key: str
    variant: str
    fold: int  # an index into `Manifest.folds`
    open: bool  # whether the search has further rounds
    candidates: list[Candidate]
    untuned: int | None = None  # index of the default configuration; None in release 0.1.0


class PermutationKeys(Record):
    task: str
    variant: str
    keys: list[str]


class Provenance(Record):
    python: str
    packages: dict[str, str]
    commit: str | None
    study_commit: str | None
    hardware: str
    date: str | None = None  # when the sweep began; None in release 0.1.0


class Manifest(Record):
    format: int
    study: dict[str, Any]  # the study file; `data`, `validation` and `search` are its typed parts
    simulated: bool
    smoke: bool
    recordings: list[dict[str, Any]]  # row, participant, label, task, and categories such as site
    left_out: list[ExcludedRecording]
    notes: list[Note]
    modalities: dict[str, ModalityMetadata]
    columns: dict[str, ColumnMetadata]
    column_specs: list[ColumnSpec] = []  # empty up to release 42ecd93
    families: list[int] | None = None  # a code per recording; None if no participants are related
    clusters: list[Cluster] = []
    column_scores: list[ColumnScore]
    covariates: list[CovariateMetadata] = []
    folds: list[OuterFold]
    variants: list[VariantMetadata]
    # By task and modality: see data/graphs/label_differences.py.
    directions: dict[str, dict[str, str]] = {}
    permutations: list[PermutationKeys] = []
    pooling_version: int = 1  # of the permutations' scores: 0 unpooled, 1 pooled, 2 rescaled too
    searches: list[SearchRecord] = []
    provenance: Provenance | None = None
    attribution_method: Literal["integrated_gradients", "gradient_times_input"] = (
        "integrated_gradients"
    )

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, stored: Any) -> Any:
        return migrate_manifest(stored)

    @property
    def name(self) -> str:
        return self.study["name"]

    @property
    def report_enabled(self) -> bool:
        return self.study["report"]

    @property
    def reference(self) -> str | None:
        name = self.study["reference"] or "brain_mgf"
        return name if any(variant.name == name for variant in self.variants) else None

    @cached_property
    def data(self) -> DataSection:
        return DataSection.model_validate(self.study["data"])

    @cached_property
    def validation(self) -> Validation:
        return Validation.model_validate(self.study["validation"])

    @cached_property
    def search(self) -> Search:
        return Search.model_validate(self.study["search"])

    @property
    def labels(self) -> list[str]:
        """The class labels; empty for a regression target."""
        return self.data.labels or []

    @property
    def tasks(self) -> list[str]:
        return self.data.tasks or []

    @cached_property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.recordings)

    @cached_property
    def ground_truth(self) -> GroundTruth:
        y_true = encode_labels(self.table["label"], self.labels)
        participant_ids, target = encode_participants(self.table), create_target(len(self.labels))
        families = None if self.families is None else np.array(self.families)
        return GroundTruth(target, y_true, participant_ids, self.validation.threshold, families)

    def get_task_rows(self, task: str) -> np.ndarray:
        return np.flatnonzero(self.table["task"] == task)

    @cached_property
    def confound_columns(self) -> list[Column]:
        """Every candidate confound, whether or not it predicts the label."""
        return [
            Column(k, np.array(c.strata), c.ordered, c.centres) for k, c in self.columns.items()
        ]
