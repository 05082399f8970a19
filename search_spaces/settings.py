"""Every setting of a built-in model: its type, default and meaning."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Settings of the models. A model ignores those that it does not have."""

    # Extra keys are the settings of users' own models, and are checked against those.
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    epochs: int = Field(
        100, ge=1, le=100_000, description="The maximum number of passes over the training set."
    )
    patience: int | None = Field(
        8,
        ge=1,
        description="Epochs without a better validation score before stopping; null: never.",
    )
    batch_size: int = Field(16, ge=1, le=4096, description="Recordings per step.")
    lr: float = Field(5e-4, gt=0, description="Adam's learning rate.")
    weight_decay: float = Field(1e-4, ge=0, description="Adam's L2 penalty.")
    lr_schedule: Literal["constant", "cosine"] = Field(
        "constant", description="cosine: the learning rate falls to a tenth over `epochs`."
    )
    mixup: float = Field(
        0.0,
        ge=0,
        description="Train on interpolations of two recordings, with Beta(mixup, mixup) weights; 0: off.",
    )
    stop_on: Literal["loss", "auc"] = Field(
        "loss", description="The validation score that picks the best epoch; auc: r for a number."
    )
    precision: Literal["auto", "float32", "tf32", "bf16"] = Field(
        "auto",
        description="The arithmetic of training; auto: float32. tf32 and bf16 use a GPU's tensor cores.",
    )
    training_seed: int = Field(
        0,
        ge=0,
        description="Another number gives other initial weights and batches, on the same splits.",
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="The fraction of activations dropped.")
    edges: Literal["partial", "pearson", "shuffled", "none"] = Field(
        "partial", description="Edge weights; shuffled: partial correlations between random pairs."
    )
    density: float = Field(0.4, gt=0, le=1, description="The fraction of node pairs kept as edges.")
    features: Literal["pearson", "centred", "tangent", "identity"] = Field(
        "pearson", description="Node features; centred: Pearson minus the training set's mean."
    )
    identity_projection: bool = Field(
        True, description="Add a learned row to each node's features."
    )
    conv: Literal["graphconv", "plain", "gcn", "gat", "gin", "sage"] = Field(
        "graphconv", description="The graph layer; plain: the paper's equation, with no root term."
    )
    depth: int = Field(3, ge=1, le=32, description="Graph or transformer layers per encoder.")
    hidden: int = Field(64, ge=1, le=4096, description="The width of the layers.")
    activation: Literal["leaky_relu", "relu", "gelu", "tanh"] = Field(
        "leaky_relu", description="The activation after each graph layer."
    )
    readout: Literal["mean", "sum", "max", "flatten"] = Field(
        "mean", description="How nodes become an embedding; flatten keeps each node's identity."
    )
    fusion: Literal["gate", "mean", "concat"] = Field(
        "gate", description="How the modalities' embeddings are joined."
    )
    pool_ratio: float = Field(
        0.5, gt=0, lt=1, description="The fraction of nodes each pooling keeps."
    )
    heads: int = Field(4, ge=1, le=64, description="Attention heads, lowered to divide the nodes.")
    clusters: int = Field(100, ge=1, description="Readout clusters; at most half the nodes.")
    branches: Literal["both", "linear", "graph"] = Field(
        "both",
        description="Experts; linear: no graph networks; graph: only those; both: those too, where they may help.",
    )
    adjust: Literal["regress", "combat", "none"] | None = Field(
        None, description="How edges are adjusted for `data.covariates`; default: regress."
    )
    adjust_on: str | int | None = Field(
        None, description="Fit the adjustment on this label's recordings alone; default: on all."
    )

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the settings that were set explicitly, without the defaults."""
        names = self.model_fields_set & Settings.model_fields.keys()
        return {name: getattr(self, name) for name in sorted(names)} | (self.model_extra or {})


DEFAULTS = Settings().model_dump()
OPTIONAL_TRAINING_SETTINGS = [
    "lr_schedule",
    "mixup",
    "stop_on",
    "precision",
]  # not in a fit's id at their defaults
ADJUSTMENT_SETTINGS = ["adjust", "adjust_on"]  # of every model that reads edges
_GRAPH_SETTINGS = DEFAULTS.keys() - {"branches", *ADJUSTMENT_SETTINGS}


def find_inactive_settings(settings: dict[str, Any], modality_count: int) -> dict[str, str]:
    """Return the settings that have no effect given `settings`, each with the reason."""
    inactive = {}
    if modality_count < 2:
        inactive["fusion"] = "it has one modality"
    if settings.get("edges") == "none":
        inactive["density"] = "it has no edges"
    if settings.get("adjust") == "none":
        inactive["adjust_on"] = "it is not adjusted"
    if settings.get("branches") == "linear":
        inactive |= dict.fromkeys(_GRAPH_SETTINGS, "it has no graph branch")
    return inactive
