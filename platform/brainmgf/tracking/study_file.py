"""Serialise a study so that it gives the same fits, and its `settings` and `search` stay editable."""

from typing import Any

from brainmgf.config.models import find_model, get_built_in_models
from brainmgf.config.variants import Variant
from brainmgf.errors import redact_secrets
from brainmgf.planning.design import Design
from search_spaces.settings import DEFAULTS, find_inactive_settings


def dump_study(design: Design) -> dict[str, Any]:
    """Return the study with data defaults and variants expanded, and only explicit settings.

    A variant lists only its overrides, since they take precedence over `settings` and `search`.
    """
    study, cohort_index = design.study.model_dump(), design.cohort.index
    used_modalities = {m for m in cohort_index.modalities if m in design.cohort.graphs}
    study["data"] |= {"labels": cohort_index.labels or None, "tasks": design.tasks}
    study["data"]["modalities"] = {
        m: (design.study.data.modalities or {}).get(m, cohort_index.get_options(m)).model_dump()
        for m in sorted(used_modalities)
    } or None
    study["variants"] = [_dump_variant(variant, design.tasks) for variant in design.variants]
    study["settings"] = design.study.settings.get_explicit_settings()
    if not isinstance(design.study.search.space, str):
        study["search"]["space"] = {
            name: dimension.model_dump(exclude_defaults=True)
            for name, dimension in design.study.search.space.items()
        }
    uri = design.study.tracking.uri
    return study | {"tracking": {"uri": uri and redact_secrets(uri)}}


def dump_study_with_defaults(design: Design) -> dict[str, Any]:
    """Return `dump_study` plus the default of each setting on which all models agree."""
    models = [*map(find_model, get_built_in_models()), *(v.model for v in design.variants)]
    common_defaults = {
        name: default
        for name, default in DEFAULTS.items()
        if all(model.defaults.get(name, default) == default for model in models)
        and not any(name in model.large_cohort_defaults for model in models)
    }
    study = dump_study(design)
    return study | {"settings": common_defaults | study["settings"]}


def _dump_variant(variant: Variant, tasks: list[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": variant.name, "model": variant.model.name}
    entry["modalities"] = list(variant.modalities)
    if list(variant.tasks) != tasks:
        entry["tasks"] = list(variant.tasks)
    if variant.cell:
        entry["cell"] = variant.cell.model_dump()
    if variant.ablation_group:
        entry["ablation_group"] = variant.ablation_group
    if variant.compare_to:
        entry["compare_to"] = variant.compare_to
    # An inherited inactive setting would be rejected if it were written as an override.
    fixed_settings = {k: v for k, v in variant.settings.items() if k not in variant.space}
    inactive = find_inactive_settings(fixed_settings, len(variant.modalities))
    return entry | {
        name: value for name, value in variant.overrides.items() if name not in inactive
    }
