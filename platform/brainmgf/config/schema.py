"""The schema of a study file."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    field_validator,
    model_validator,
)

from search_spaces.grammar import Dimension
from search_spaces.settings import Settings

MAX_NODES = 2000
MAX_FITS = 200_000
SCHEMA_FILE = "study.schema.json"


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _coerce_text(value: Any) -> Any:
    """Convert YAML scalars such as 1 and true to text, as they are in the cohort table."""
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return value.strip() if isinstance(value, str) else value


def _require_increasing(pair: list[float | None]) -> list[float | None]:
    if pair[0] is not None and pair[1] is not None and pair[0] >= pair[1]:
        raise ValueError("the first number must be below the second")
    return pair


Text = Annotated[
    str,
    Field(min_length=1, max_length=200),
    BeforeValidator(_coerce_text, json_schema_input_type=str | float | bool),
]
Texts = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(_ensure_list, json_schema_input_type=list[Text] | Text),
]
Column = Annotated[Text, AfterValidator(str.casefold)]
Columns = Annotated[
    list[Column], BeforeValidator(_ensure_list, json_schema_input_type=list[Text] | Text)
]
ColumnType = Literal["category", "ordinal", "number", "date", "id", "text"]
Span = Annotated[
    list[Annotated[float, Field(ge=0)] | None],
    Field(min_length=2, max_length=2),
    AfterValidator(_require_increasing),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Modality(Section):
    """How one modality's files become graphs."""

    column: Column | None = Field(None, description="The cohort's column; default: the same name.")
    files: str | None = Field(
        None,
        min_length=1,
        description='In place of a column: a pattern such as "fc/sub-{participant}_*.csv".',
    )
    nodes: int | None = Field(
        None,
        ge=2,
        le=MAX_NODES,
        description="The number of nodes, which distinguishes the node axis from time.",
    )
    names: str | None = Field(
        None,
        min_length=1,
        description="A table with a row for each node: its name, and optionally network, x, y, z.",
    )
    variable: str | None = Field(
        None, description="The array to read, if a .mat, .npz or .netcc file has several."
    )
    layout: (
        Literal[
            "time_by_node", "node_by_time", "matrix", "upper_triangle", "lower_triangle", "features"
        ]
        | None
    ) = Field(
        None,
        description="What an array holds, if that is unclear. A triangle runs row by row. "
        "features: a feature vector instead of a graph.",
    )
    scale: Literal["none", "log", "correlation"] | None = Field(
        None,
        description="Matrices: how to rescale them; default: log for counts, correlation for covariances.",
    )
    crop: Span | None = Field(
        None, description="[from, to] in seconds, or in samples for a plain series."
    )
    duration: float | None = Field(
        None,
        gt=0,
        description="The length to use after the crop, bad spans and scrubbing, in the crop's unit.",
    )
    band: Span | None = Field(
        None,
        description="[low, high] in Hz; null omits that cutoff. "
        "Default: [1, 45] for EEG recordings, [0.01, 0.1] for images.",
    )
    suppress_mains: bool = Field(
        True,
        description="EEG: false filters exactly as MNE does by default, which passes some mains.",
    )
    event: Text | None = Field(
        None,
        description="EEG: read only the annotations or epochs of this name; see data.event_from.",
    )
    t_r: float | None = Field(
        None, gt=0, description="Seconds per sample of an image or series; default: the sidecar's."
    )
    channels: Texts | None = Field(None, description="EEG: the nodes; default: the scalp channels.")
    reference: Texts | None = Field(
        None, description="EEG: average, or channels to subtract; default: as recorded."
    )
    measure: Literal["correlation", "coherence", "imaginary_coherency", "wpli", "plv"] = Field(
        "correlation",
        description="EEG: the measure of connectivity, within `band`.",
    )
    atlas: str | None = Field(None, description="Images: a label image; default: Schaefer-200.")
    confounds: Literal["none", "motion", "simple", "global", "scrubbing", "compcor"] | None = Field(
        None, description="Images: fMRIPrep confounds to remove; default: simple, if there are any."
    )
    dummy_volumes: int | None = Field(
        None,
        ge=0,
        description="Images: volumes to drop first; default: empty and non-steady-state ones.",
    )
    entities: dict[str, Text] = Field(
        {}, description="BIDS directories: entities that the files must have, such as {run: 1}."
    )


class Range(Section):
    """The numbers from `low` to `high`, both included."""

    low: float | None = None
    high: float | None = None


class DataSection(Section):
    """The recordings."""

    cohort: str = Field(description="A table, a PsiConnect or BIDS directory, or `simulated`.")
    target: Literal["classes", "number"] = Field(
        "classes", description="What the label is; number: a quantity such as age."
    )
    labels: Annotated[list[Text], Field(min_length=2, max_length=100)] | None = Field(
        None, description="[negative, positive], or more than two; 0 and 1 need not be listed."
    )
    label_from: Column | None = Field(
        None, description="The column that holds the label; in a BIDS directory also `session`."
    )
    event_from: Column | None = Field(
        None,
        description="The column that names the annotation or epoch type to read from each row's EEG file.",
    )
    participant_from: Column | None = Field(
        None, description="The column of participant ids, if it has a non-standard name."
    )
    family_from: Column | None = Field(
        "auto",
        description="The column of family ids; auto: one named like family_id; null: no families.",
    )
    columns: dict[Column, ColumnType] = Field(
        {}, description="The types of columns, where the inferred one is wrong: {room: category}."
    )
    sheets: Texts | None = Field(
        None, description="The sheets to read, if several of a workbook's list recordings."
    )
    where: dict[Column, Range | Texts] = Field(
        {}, description="Keep only rows with these values, such as {sex: M, age: {low: 6}}."
    )
    missing: Literal["drop", "keep"] = Field(
        "drop", description="What to do with recordings that lack some of the modalities."
    )
    outcomes: Columns = Field(
        [], description="Columns that follow from the label, and are not tested as confounds."
    )
    covariates: Columns = Field([], description="Columns to adjust the edges for, such as site.")
    categories: Columns = Field(
        [], description="Columns whose numbers are codes, such as 1 and 2 for two scanners."
    )
    tasks: Texts | None = Field(None, description="Default: every value of the task column.")
    modalities: dict[Column, Modality] | None = Field(
        None, min_length=1, description="Default: the columns eeg and fmri, where present."
    )

    _frame: Any = PrivateAttr(None)  # the cohort, if the caller passed a data frame

    @field_validator(
        "modalities",
        mode="before",
        json_schema_input_type=dict[str, Modality | None] | list[str] | None,
    )
    @classmethod
    def _expand_modality_names(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            value = dict.fromkeys(value)
        if isinstance(value, dict):
            return {name: {} if options is None else options for name, options in value.items()}
        return value

    @model_validator(mode="after")
    def _reject_labels_for_regression(self) -> Self:
        if self.target == "number" and self.labels:
            raise ValueError("a number has no labels; remove either `labels` or `target`")
        return self


class Validation(Section):
    """How recordings are split."""

    folds: Annotated[int, Field(ge=2, le=10_000)] | Literal["leave_one_out"] = Field(
        5, description="Outer folds, or leave_one_out to hold out each group in turn."
    )
    repeats: int = Field(1, ge=1, le=1000, description="How many times the folds are drawn.")
    inner_folds: int = Field(
        1,
        ge=1,
        le=100,
        description="Inner folds, whose networks are averaged; by default fewer in a very small cohort. "
        "1 holds out a fifth of the training participants, as in the paper.",
        json_schema_extra={"default": 5},  # `make_design` applies it, once it knows the cohort
    )
    group_by: Column | None = Field(
        "participant",
        description="The column whose groups are never divided by a split. "
        "null lets one participant be in both training and test sets.",
    )
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seeds the splits, initial weights, batches and search."
    )
    threshold: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The probability from which a recording is predicted positive; "
        "default: the fraction of positives in the training set.",
    )
    train_shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        [],
        max_length=20,
        description="A learning curve: fractions of the training participants, such as [0.25, 0.5, 1].",
    )
    permutations: int = Field(
        0, ge=0, le=100_000, description="The number of runs on permuted labels."
    )
    permute_within: Column | None = Field(
        None, description="Permute labels only within this column's groups, such as site."
    )
    permute_variants: Texts | None = Field(
        None, description="The variants to permute; default: all."
    )

    @property
    def subsample_fractions(self) -> list[float]:
        return sorted({*self.train_shares} - {1})


Levels = Annotated[
    list[Any] | dict[Text, Any],  # a mapping gives each value a name
    BeforeValidator(lambda value: value if isinstance(value, dict) else _ensure_list(value)),
]


class Cell(Section):
    """A variant's cell in a factorial ablation."""

    of: Text = Field(description="The name of the factorial.")
    levels: dict[str, Text] = Field(min_length=1, description="Its value of each factor.")


class VariantEntry(Settings):
    """One row of the tables. Any setting may be given beside these keys."""

    name: Text | None = Field(None, description="The row's name; default: that of its base.")
    base: Text | None = Field(
        None, description="A built-in variant or an earlier one to start from."
    )
    model: str | None = Field(
        None,
        description="A built-in model, a scikit-learn class such as sklearn.svm:SVC, or FILE.py:Class.",
    )
    modalities: Texts | None = Field(None, description="Default: all of the study's.")
    tasks: Texts | None = Field(None, description="Default: all of the study's.")
    ablate: dict[str, Levels] = Field(
        {}, description="Per setting or option of a modality, values to try one at a time, as rows."
    )
    cross: dict[str, Levels] = Field(
        {}, description="As `ablate`, with a row for every combination, and each factor's effect."
    )
    cell: Cell | None = Field(
        None, description="Its cell in a factorial, where the rows of `cross` are written out."
    )
    ablation_group: Text | None = Field(
        None,
        description="Rows whose tests against `compare_to` are adjusted together; `ablate` sets it.",
    )
    compare_to: Text | None = Field(
        None,
        description="What it and its `ablate` rows are compared with; default: their base.",
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _restore_ablation_group(self) -> VariantEntry:
        """Study files written by release 42ecd93 or earlier have `ablate` rows without a group."""
        if self.model and self.compare_to and self.name and not (self.ablation_group or self.cell):
            self.ablation_group = parse_ablation_group(self.name)
        return self


def parse_ablation_group(name: str) -> str | None:
    """Return `base[setting]` for the variant name `base[setting=value]`, else None."""
    stem, separator, _ = name.rpartition("=")
    return f"{stem}]" if separator and name.endswith("]") else None


class Search(Section):
    """The hyperparameter search, which is repeated in each outer fold."""

    method: Literal["grid", "random", "tpe"] | None = Field(
        None, description="Default: tpe where `trials` is given, else grid."
    )
    space: dict[str, Dimension] | str = Field(
        {},
        description="A list or a range for each setting, or a named space: paper, or wide, "
        "which random and tpe use by default.",
    )
    trials: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Candidates per outer fold for random and tpe, including the default configuration; default 20.",
    )
    metric: Literal["loss", "auc"] = Field(
        "loss", description="The validation metric for selection."
    )
    prune: bool = Field(False, description="For random and tpe: stop unpromising candidates early.")

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        self.method = self.method or ("tpe" if self.trials else "grid")
        if self.method == "grid" and self.trials:
            raise ValueError("a grid tries every candidate; remove trials, or use method: tpe")
        if self.method != "grid":
            self.trials, self.space = self.trials or 20, self.space or "wide"
        return self


class Tracking(Section):
    """Where MLflow stores the runs."""

    uri: str | None = Field(
        None,
        description="An MLflow server; default: MLFLOW_TRACKING_URI, else the results directory.",
    )


class Study(Section):
    """A brainmgf study."""

    name: Text = Field(
        "study", description="Names the results directory; default: the file's name."
    )
    data: DataSection
    validation: Validation = Validation()
    variants: list[VariantEntry] | None = Field(
        None,
        min_length=1,
        max_length=1000,
        description="The models to compare; default: the paper's, brain_mgf_plus and the controls.",
    )
    settings: Settings = Settings()
    search: Search = Search()
    reference: Text | None = Field(
        None, description="The variant that the others are tested against; default: brain_mgf."
    )
    tracking: Tracking = Tracking()
    report: bool = Field(True, description="false: CSV and text tables only.")


def render_json_schema() -> str:
    """Return the JSON Schema for editors, with the shorthand forms that the validators accept."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Study.model_json_schema()
    shorthand_types = {
        "VariantEntry": ["string"],
        "Dimension": ["array", "number", "string", "boolean"],
    }
    definitions: Any = schema["$defs"]
    for name, types in shorthand_types.items():
        definitions[name] = {"anyOf": [{"type": types}, definitions[name]]}
    return json.dumps(schema, indent=1) + "\n"
