"""Describe a variant's settings for the methods. An unlisted setting appears as name and value."""

from typing import Any, NamedTuple

from brainmgf.report.prose import format_list
from brainmgf.tracking.manifest import Manifest, VariantMetadata
from search_spaces.settings import ADJUSTMENT_SETTINGS, DEFAULTS, find_inactive_settings


class SettingPhrases(NamedTuple):
    noun: str  # used if the setting is searched
    template: str = ""  # format string for a fixed value
    templates_by_value: dict[Any, str] | None = None  # overrides `template`


_GRAPHS = {
    "edges": SettingPhrases(
        "the edge weights",
        templates_by_value={
            "partial": "{partial} as edge weights",
            "pearson": "{pearson} as edge weights",
            "shuffled": "{partial} moved to random pairs of nodes as edge weights",
            "none": "no edges",
        },
    ),
    "density": SettingPhrases(
        "the fraction of node pairs kept",
        "the {percent} of node pairs with the largest absolute weight kept",
        {1: "all node pairs kept"},
    ),
    "features": SettingPhrases(
        "the node features",
        templates_by_value={
            "pearson": "each node's row of {pearson} as its features",
            "centred": "each node's row of {pearson}, less the training set's mean, as its features",
            "tangent": "each node's row in the tangent space at the training set's mean as its "
            "features (Varoquaux et al. 2010)",
            "identity": "a one-hot code of each node as its features",
        },
    ),
    "adjust": SettingPhrases(
        "the adjustment",
        templates_by_value={
            "regress": "the covariates regressed out",
            "combat": "the covariates removed by ComBat",
            "none": "no adjustment for the covariates",
        },
    ),
    "adjust_on": SettingPhrases(
        "the label adjusted on", "the adjustment fitted on the label {} alone"
    ),
}
_NETWORK = {
    "identity_projection": SettingPhrases(
        "the learned row added to each node",
        templates_by_value={
            True: "a learned row added to each node's features",
            False: "no learned row added to the features",
        },
    ),
    "conv": SettingPhrases(
        "the graph layer",
        templates_by_value={
            "graphconv": "GraphConv layers (Morris et al. 2019)",
            "plain": "graph convolutions without a root term",
            "gcn": "GCN layers (Kipf and Welling 2017)",
            "gat": "graph attention layers",
            "gin": "graph isomorphism layers",
            "sage": "GraphSAGE layers",
        },
    ),
    "depth": SettingPhrases("the number of layers", "a depth of {}"),
    "hidden": SettingPhrases("the width", "a width of {}"),
    "activation": SettingPhrases(
        "the activation",
        "{} activations",
        {
            "leaky_relu": "leaky ReLU activations",
            "relu": "ReLU activations",
            "gelu": "GELU activations",
        },
    ),
    "readout": SettingPhrases(
        "the readout",
        "the {} over nodes as the embedding",
        {
            "max": "the maximum over nodes as the embedding",
            "flatten": "a linear map of all nodes as the embedding",
        },
    ),
    "fusion": SettingPhrases(
        "the fusion",
        templates_by_value={
            "gate": "fusion by a softmax gate that weighted each recording's modalities",
            "mean": "fusion by the plain mean of the embeddings",
            "concat": "fusion by concatenating the embeddings",
        },
    ),
    "pool_ratio": SettingPhrases("the pooling ratio", "{percent} of nodes kept at each pooling"),
    "heads": SettingPhrases(
        "the number of attention heads", "attention heads numbering at most {}"
    ),
    "clusters": SettingPhrases("the number of clusters", "readout clusters numbering at most {}"),
    "branches": SettingPhrases(
        "the kinds of expert",
        templates_by_value={
            "both": "both kinds of expert",
            "linear": "the kernel experts alone",
            "graph": "the graph networks alone as experts",
        },
    ),
}
_TRAINING = {
    "dropout": SettingPhrases("the dropout", "a dropout of {}", {0: "no dropout"}),
    "lr": SettingPhrases("the learning rate", "a learning rate of {}"),
    "lr_schedule": SettingPhrases("the learning rate's schedule", "a {} schedule of that rate"),
    "weight_decay": SettingPhrases(
        "the weight decay", "a weight decay of {}", {0: "no weight decay"}
    ),
    "batch_size": SettingPhrases("the batch size", "batches of {}"),
    "precision": SettingPhrases(
        "the precision of training",
        templates_by_value={
            "float32": "float32 arithmetic",
            "tf32": "TF32 matrix products on a GPU",
            "bf16": "mixed bfloat16 precision",
        },
    ),
    "mixup": SettingPhrases("the strength of mixup", "mixup at a strength of {}", {0: "no mixup"}),
    "epochs": SettingPhrases("the number of epochs", "at most {} epochs", {1: "one epoch"}),
    "patience": SettingPhrases(
        "the patience", "early stopping at a patience of {}", {None: "no early stopping"}
    ),
    "training_seed": SettingPhrases("the training seed", "the training seed {}"),
    "stop_on": SettingPhrases(
        "the criterion for stopping",
        templates_by_value={
            "loss": "the epoch chosen by the loss",
            "auc": "the epoch chosen by the {metric}",
        },
    ),
}
_PHRASES = _GRAPHS | _NETWORK | _TRAINING


def describe_model(manifest: Manifest, variants: list[VariantMetadata]) -> str:
    """Describe the model that `variants` share, in terms of the study's data and target."""
    first, names = variants[0], format_list(variant.name for variant in variants)
    modalities = list(dict.fromkeys(m for variant in variants for m in variant.modalities))
    vectors = [m for m in modalities if manifest.modalities[m].kind == "features"]
    inputs = [f"the features of {format_list(vectors)}"] if vectors else []
    if graphs := [m for m in modalities if m not in vectors]:
        inputs.insert(
            0, f"the {_get_template_terms(manifest, graphs)['pearson'].removeprefix('the ')}"
        )
    sentence = first.model_spec.format_methods(
        names,
        first.version,
        edges=format_list(inputs),
        regression="logistic regression" if manifest.labels else "linear regression",
        prior="frequency of each label" if manifest.labels else "mean",
    )
    eeg = [m for m in modalities if manifest.modalities[m].bands]
    if eeg and first.model_spec.uses_power and first.model_spec.fuses:
        sentence += (
            f" For {format_list(eeg)}, two more ridge experts read the log band power and the matrix "
            "logarithms of the bands' covariances, with 10 and 20 times the prior weight of the others."
        )
    return sentence


def describe_settings(manifest: Manifest, variant: VariantMetadata) -> list[str]:
    remaining, sentences = build_setting_phrases(manifest, variant), []
    openings = {"Its graphs had": _GRAPHS, "Its network had": _NETWORK, "Training used": _TRAINING}
    for opening, group in openings.items():
        if phrases := [
            remaining.pop(name)
            for name in group
            if name in remaining and _get_phrases(name, variant)
        ]:
            sentences.append(f"{opening} {format_list(phrases)}.")
    return sentences + ([f"It had {format_list(remaining.values())}."] if remaining else [])


def describe_differences(
    manifest: Manifest, variant: VariantMetadata, base: VariantMetadata
) -> list[str]:
    """Return phrases for the settings in which `variant` differs from `base`.

    A disabled setting is not stored, so one that only `base` has is a difference too.
    """
    # Use the same modalities, or selecting a matrix modality would appear to change the edge type.
    base_phrases = build_setting_phrases(
        manifest, base.model_copy(update={"modalities": variant.modalities})
    )
    phrases = build_setting_phrases(manifest, variant)
    inactive = find_inactive_settings(variant.fixed, len(variant.modalities))
    for name in [name for name in base_phrases if name not in phrases and name not in inactive]:
        wording, default = _get_phrases(name, variant), DEFAULTS.get(name)
        phrases[name] = f"{wording.noun if wording else name} left at its default"
        if wording and default is not None:
            phrases |= build_setting_phrases(
                manifest, variant.model_copy(update={"fixed": {name: default}})
            )
    return [phrase for name, phrase in phrases.items() if phrase != base_phrases.get(name)]


def build_setting_phrases(manifest: Manifest, variant: VariantMetadata) -> dict[str, str]:
    """Return a phrase for each fixed or searched setting of `variant`."""
    names = [*variant.fixed, *variant.space]
    terms = _get_template_terms(manifest, variant.modalities)
    return {
        name: (_describe_searched_setting if name in variant.space else _describe_fixed_setting)(
            name, variant, terms
        )
        for name in sorted(names, key=[*_PHRASES, *names].index)
    }


def _get_phrases(name: str, variant: VariantMetadata) -> SettingPhrases | None:
    """Return None for a user's setting, which may share a built-in's name but not its meaning."""
    return (
        _PHRASES.get(name)
        if name in variant.model_spec.defaults or name in (*_TRAINING, *ADJUSTMENT_SETTINGS)
        else None
    )


def _describe_fixed_setting(name: str, variant: VariantMetadata, terms: dict[str, str]) -> str:
    value, wording = variant.fixed[name], _get_phrases(name, variant)
    if wording and (template := (wording.templates_by_value or {}).get(value, wording.template)):
        percent = f"{100 * value:g}%" if isinstance(value, int | float) else ""
        return template.format(_format_value(value), percent=percent, **terms)
    return f"{name} set to {_format_value(value)}"


def _describe_searched_setting(name: str, variant: VariantMetadata, terms: dict[str, str]) -> str:
    dimension, wording = variant.space[name], _get_phrases(name, variant)
    if choices := dimension.get("choices"):
        display_names = {
            value: terms[value] for value in ("pearson", "partial") if name in ("edges", "features")
        }
        values = [display_names.get(str(value)) or _format_value(value) for value in choices]
        span = f"over {format_list(dict.fromkeys(values))}"
    else:
        span = f"from {_format_value(dimension['low'])} to {_format_value(dimension['high'])}"
        span += " on a log scale" if dimension.get("log") else ""
    conditions = [
        f"{other} was {format_list(map(_format_value, required if isinstance(required, list) else [required]), 'or')}"
        for other, required in dimension.get("when", {}).items()
    ]
    condition = f" (where {format_list(conditions)})" if conditions else ""
    return f"{wording.noun if wording else name} searched {span}{condition}"


def _get_template_terms(manifest: Manifest, modalities: list[str]) -> dict[str, str]:
    """Return the template fields. A matrix modality's values replace both kinds of correlation."""
    matrices = [m for m in modalities if manifest.modalities[m].matrix]
    terms = {"pearson": "Pearson correlations", "partial": "partial correlations"}
    if len(matrices) == len(modalities):
        terms = dict.fromkeys(terms, "the connectivity values")
    elif matrices:
        terms = {
            k: f"{v} (for {format_list(matrices)}, the connectivity values)"
            for k, v in terms.items()
        }
    return terms | {"metric": manifest.ground_truth.target.primary_metric.heading}


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return (
        "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
