"""The input and output types of every model. NumPy only, so that planning needs no torch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trainables.targets import BinaryTarget, Target
from trainables.user_code import UserCode

Settings = Mapping[str, Any]
Weights = dict[str, np.ndarray]

# Fits that differ only in these settings can train as one vectorised model.
PER_FIT_SETTINGS = frozenset(
    {"lr", "weight_decay", "dropout", "density", "epochs", "patience", "prune_at", "feature_scale"}
    | {"training_seed"}
    | {"mixup", "lr_schedule", "stop_on"}
)
# PyG's names for the feature width. In a user's model, each one that is unset receives that width.
WIDTH_PARAMETER_NAMES = ("in_channels", "in_features", "num_features", "num_node_features")
# The kinds of features that trainables/preprocessing/vectors.py computes.
FILTER_BANK, BAND_POWER, VECTOR = VECTOR_KINDS = ("filter_bank", "band_power", "vector")
# The feature kinds that are fitted on the outer training set.
FITTED_FEATURE_KINDS = ("tangent", "centred", "log", "light_log", *VECTOR_KINDS)
ADJUSTMENTS = ("regress", "combat")
TARGET_SCALING_KEY = "target.scaling"  # the checkpoint key of a regression target's mean and std


class UnusableCheckpointError(ValueError):
    """A checkpoint cannot reproduce its model's predictions. The message names cause and fix."""


@dataclass(frozen=True, eq=False)
class Covariates:
    """The columns that edges are adjusted for. ComBat uses the first one as the site."""

    values: np.ndarray  # [recordings, covariates]: numbers or category codes; NaN if missing
    categorical: tuple[bool, ...]
    participant_ids: np.ndarray
    labels: tuple[str, ...] = ()  # the study's label names, which `adjust_on` refers to


@dataclass(frozen=True, eq=False)
class Graphs:
    """One modality of a cohort. An input matrix is stored as both `pearson` and `partial`."""

    pearson: np.ndarray  # [recordings, nodes, nodes]
    partial: np.ndarray
    shrinkage: np.ndarray | None = None  # Ledoit-Wolf's, per recording; None for matrices
    present: np.ndarray | None = None  # which recordings have this modality; None: all
    covariates: Covariates | None = None  # the same for every modality
    band_covariances: np.ndarray | None = None  # of EEG: [recordings, bands, nodes, nodes]
    vectors: np.ndarray | None = None  # [recordings, features]; the matrices are then 0 x 0

    @property
    def node_count(self) -> int:
        return (self.pearson if self.vectors is None else self.vectors).shape[-1]

    def has_modality(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `rows` that have this modality."""
        rows = np.asarray(rows, int)
        return np.ones(len(rows), bool) if self.present is None else self.present[rows]


Data = Mapping[str, Graphs]


@dataclass(frozen=True, eq=False)
class Split:
    """Row indices of the cohort by role. `labels` and `groups` have an entry for every row."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    labels: np.ndarray
    groups: np.ndarray  # ids that a split of the outer training set must not divide
    target: Target = field(default_factory=BinaryTarget)

    @cached_property
    def outer_train(self) -> tuple[int, ...]:
        """The rows of the outer training set, which are the only rows that a model may fit on."""
        rows = np.concatenate([self.train, self.valid])
        return tuple(rows[np.lexsort((rows, self.labels[rows], self.groups[rows]))].tolist())


@dataclass(frozen=True, eq=False)
class Fit:
    """The specification of one model to train. With the graphs, it determines the result."""

    id: str
    model: str  # "module:name", or the name of a class in `source`
    modalities: tuple[str, ...]
    split: Split
    settings: Settings
    seed: int
    source: UserCode | None = None  # of a user's model
    subfit_results: "tuple[Result, ...] | None" = None  # set when a "waiting" fit resumes
    preprocessor_state: Weights | None = None  # if already fitted

    @property
    def network_settings(self) -> Settings:
        """The settings passed to the network's constructor."""
        return {"outputs": self.split.target.output_count, **self.settings}

    @property
    def vectorisation_key(self) -> Hashable:
        """A key that is equal for fits of one architecture, whatever their splits and labels."""
        shared = sorted((k, repr(v)) for k, v in self.settings.items() if k not in PER_FIT_SETTINGS)
        return self.model, self.source, self.modalities, self.split.target, *shared


@dataclass
class Result:
    """A fit's outcome. Predictions follow the order of the split's rows."""

    status: str = "finished"  # or pruned, diverged, failed; or waiting, for `subfits`
    valid: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)
    logits: dict[str, np.ndarray] = field(default_factory=dict)  # "valid" and "test"; networks only
    gates: dict[str, list[float]] = field(default_factory=dict)  # alpha per test recording
    curves: dict[str, list[float]] = field(default_factory=dict)  # a value per epoch
    best_epoch: int | None = None  # the epoch of `weights`, counted from 1
    fitted_parameters: dict[str, float] = field(
        default_factory=dict
    )  # such as a regression's penalty
    weights: Weights = field(default_factory=dict)
    error: str = ""
    node: str = ""
    device: str = "cpu"
    vectorised_count: int = 1  # the number of fits that trained as one vectorised model
    seconds: float = 0  # this fit's fraction of their time
    log_messages: list[str] = field(default_factory=list)  # fallbacks, logged once per process
    subfits: list[Fit] = field(default_factory=list)  # to train before this fit resumes
