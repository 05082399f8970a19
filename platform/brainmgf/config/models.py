"""Metadata of built-in and user models for the planner, without importing torch."""

import ast
import contextlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from brainmgf.config.estimators import get_estimator_defaults
from brainmgf.config.local_modules import ModelFile
from brainmgf.errors import InputError, suggest_name
from brainmgf.utils.files import compute_digest
from search_spaces import load_catalogue
from search_spaces.settings import ADJUSTMENT_SETTINGS, DEFAULTS, OPTIONAL_TRAINING_SETTINGS
from trainables.models import is_estimator
from trainables.types import WIDTH_PARAMETER_NAMES
from trainables.user_code import UserCode

_TRAINER_SETTINGS = [
    "epochs",
    "patience",
    "batch_size",
    "lr",
    "weight_decay",
    *OPTIONAL_TRAINING_SETTINGS,
    "training_seed",
]
_SPARSE_INPUTS = ["edge_index", "edge_weight", "edge_attr", "batch", "data"]
_INPUTS = ["x", "adj", *_SPARSE_INPUTS, "graphs", "present"]
# In participants. A validation set then has about 50, enough for its AUC to rank epochs.
LARGE_COHORT_SIZE = 300
REQUIRED = object()  # sentinel for a setting of a user's model that has no default


@dataclass(frozen=True)
class Model:
    """An entry of models.yaml, a scikit-learn estimator, or a class in a user's file."""

    name: str
    code: str
    version: int | str
    defaults: dict[str, Any]  # of every setting that it has
    role: Literal["chance", "control", "network", "user"]
    methods: str  # a sentence template with the field {variants}
    citation: str = ""
    trained: bool = False  # a network: the trainer fits it by gradient descent, over `epochs`
    single: bool = False  # takes one modality
    fuses: bool = False  # fuses per-modality encodings, so it is comparable with a single modality
    on_gpu: bool = True  # whether a GPU speeds up its fit
    whole_side: bool = False  # trains on the outer training set, whose prior is in its logits
    blind_to_edges: bool = False  # treats all edges identically, so it has no edge attributions
    sees_edges: bool = True  # False: it uses only the covariates
    needs_series: bool = False  # cannot take matrices
    needs_eeg: bool = False  # takes only EEG recordings
    uses_power: bool = False  # reads the band covariances of EEG recordings, and so their amplitude
    takes_vectors: bool = False  # takes modalities with `layout: features`
    uses_tangent: bool = False  # learns a tangent space where it can
    permutes: str = ""  # a function that predicts a fold for a batch of permuted label vectors
    cost: float = 1
    large_cohort_defaults: dict[str, Any] = field(default_factory=dict)
    source: UserCode | None = None
    earlier_code: dict[int | str, str] = field(default_factory=dict)  # `code` of older versions
    earlier_methods: dict[int | str, str] = field(default_factory=dict)  # likewise for `methods`

    def get_defaults(self, participant_count: int) -> dict[str, Any]:
        return self.defaults | (
            self.large_cohort_defaults if participant_count >= LARGE_COHORT_SIZE else {}
        )

    def get_code(self, version: int | str) -> str:
        """Return the import path of the network that loads a checkpoint of `version`."""
        return self.earlier_code.get(version, self.code)

    def format_methods(self, variants: str, version: int | str, **terms: str) -> str:
        """Return the report's methods sentence about `variants`, with the model's citation."""
        sentence = self.earlier_methods.get(version, self.methods).format(
            variants=variants, **terms
        )
        return f"{sentence.removesuffix('.')} ({self.citation})." if self.citation else sentence

    @property
    def uses_brain_data(self) -> bool:
        return self.sees_edges and self.role != "chance"

    @property
    def identity(self) -> list[int | str]:
        """The model's part of a fit id. It is independent of the location of the code."""
        return [self.name.rpartition(":")[2] if self.source else self.name, self.version]


def get_built_in_models() -> dict[str, dict[str, Any]]:
    return {name: entry for name, entry in load_catalogue("models").items() if "code" in entry}


def get_built_in_variants() -> dict[str, dict[str, Any]]:
    """Return the entries of variants.yaml, and one for each built-in model that none uses."""
    variants = load_catalogue("variants")
    used_models = {entry["model"] for entry in variants.values()}
    return variants | {
        name: {"model": name} for name in get_built_in_models() if name not in used_models
    }


def find_model(name: str) -> Model:
    if is_estimator(name):
        return replace(
            get_recorded_model(name),
            defaults=get_estimator_defaults(name) | dict.fromkeys(ADJUSTMENT_SETTINGS),
        )
    if ":" in name:
        return _load_user_model(name)
    entries = get_built_in_models()
    if name not in entries:
        raise InputError(
            f"unknown model {name}. {suggest_name(name, entries)} Others are FILE.py:Class, or as in sklearn.svm:SVC."
        )
    return _build_model(entries[name], name=name, defaults=_get_entry_defaults(entries[name]))


def get_recorded_model(name: str) -> Model:
    """Return the metadata of a model that stored results name, without reading a user's file."""
    if name in get_built_in_models():
        return find_model(name)
    if is_estimator(name):
        entry = load_catalogue("models")["estimator"]
        methods = entry["methods"].replace("{estimator}", name.partition(":")[2])
        return _build_model(entry, name=name, code=name, defaults={}, methods=methods)
    return _build_model(
        load_catalogue("models")["user"], name=name, code=name, version="", defaults={}
    )


def _build_model(entry: dict[str, Any], **overrides: Any) -> Model:
    return Model(**{f.name: entry[f.name] for f in fields(Model) if f.name in entry} | overrides)


def _get_entry_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    names = (_TRAINER_SETTINGS if entry.get("trained") else []) + entry.get("settings", [])
    if entry["role"] != "chance" and entry.get("sees_edges", True):
        names = names + ADJUSTMENT_SETTINGS
    return {name: DEFAULTS[name] for name in names} | entry.get("defaults", {})


def _load_user_model(name: str) -> Model:
    file, _, class_name = name.rpartition(":")
    model_file = ModelFile(Path(file))
    classes = _list_classes(model_file.tree)
    if class_name not in classes:
        raise InputError(
            f"{file} defines no class {class_name}. {suggest_name(class_name, classes)}"
        )
    for tree in model_file.module_trees.values():  # its base class may be in a local module
        classes = _list_classes(tree) | classes
    inputs = _parse_arguments(classes, class_name, "forward")
    unknown_inputs = [
        key for key, default in inputs.items() if default is REQUIRED and key not in _INPUTS
    ]
    if unknown_inputs or not inputs:
        raise InputError(
            f"{file}: {class_name}.forward must name what it takes, not ({', '.join(inputs)}). "
            f"Choose from: {', '.join(_INPUTS)}."
        )
    defaults = _get_entry_defaults(load_catalogue("models")["user"])
    if not inputs.keys() & {"adj", "edge_index", "data", "graphs"}:
        del defaults["edges"], defaults["density"]
    for key, default in _parse_arguments(classes, class_name, "__init__").items():
        if key in WIDTH_PARAMETER_NAMES and default is REQUIRED:
            defaults[key] = None
        elif key != "nodes" and not (key == "outputs" and default is REQUIRED):
            defaults[key] = DEFAULTS.get(key, REQUIRED) if default is REQUIRED else default
    return _build_model(
        load_catalogue("models")["user"],
        name=name,
        code=class_name,
        version=compute_digest(
            load_catalogue("models")["user"]["version"], model_file.compute_fingerprint()
        ),
        defaults=defaults,
        single="graphs" not in inputs,
        fuses="graphs" in inputs,
        source=model_file.code,
    )


def _list_classes(tree: ast.Module) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _parse_arguments(classes: dict[str, ast.ClassDef], name: str, method: str) -> dict[str, Any]:
    """Return the arguments of `method` with their defaults, except those with non-literal ones."""
    node = classes[name]
    definitions = [f for f in node.body if isinstance(f, ast.FunctionDef) and f.name == method]
    if not definitions:
        bases = [b.id for b in node.bases if isinstance(b, ast.Name) and b.id in classes]
        other_classes = {key: value for key, value in classes.items() if key != name}
        return (
            _parse_arguments(other_classes, bases[0], method) if bases and bases[0] != name else {}
        )
    spec, defaults = definitions[-1].args, {}
    default_nodes = (
        [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    )
    for argument, default in list(zip(spec.args + spec.kwonlyargs, default_nodes, strict=True))[1:]:
        with contextlib.suppress(ValueError):
            value = REQUIRED if default is None else ast.literal_eval(default)
            if value is REQUIRED or isinstance(value, str | int | float | list | tuple | None):
                defaults[argument.arg] = list(value) if isinstance(value, tuple) else value
    return defaults
