"""Validate settings against a model, and restrict the search space to the model's settings."""

from graphlib import CycleError
from typing import Any

from brainmgf.config.loader import validate_setting
from brainmgf.config.models import Model
from brainmgf.config.schema import Search, Study, VariantEntry
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from search_spaces import load_catalogue
from search_spaces.grammar import Dimension, Space, sort_by_dependency
from search_spaces.settings import DEFAULTS


def validate_settings(settings: dict[str, Any], model: Model) -> dict[str, Any]:
    """Return a variant's `settings` parsed to their types, or raise InputError."""
    errors, parsed_settings = [], {}
    for name, value in settings.items():
        if name in model.defaults:
            try:
                parsed_settings[name] = validate_setting(name, value)
            except ValueError as error:
                errors.append(f"{name}: {error}.")
        elif name in DEFAULTS:
            errors.append(f"{name} would change nothing: its model has no such setting. Remove it.")
        else:
            valid_keys = [*model.defaults, *(VariantEntry.model_fields.keys() - DEFAULTS.keys())]
            errors.append(f"unknown key {name}. {suggest_name(name, valid_keys)}")
    if errors:
        raise InputError(*errors)
    return parsed_settings


def validate_shared_settings(study: Study, models: list[Model]) -> list[str]:
    """Return the errors in `study.settings` and the search space, which all variants share."""
    valid_names = {*DEFAULTS, *(name for model in models for name in model.defaults)}
    errors = [
        f"unknown key settings.{name}. {suggest_name(name, sorted(valid_names))}"
        for name in study.settings.get_explicit_settings().keys() - valid_names
    ]
    space = study.search.space
    if isinstance(space, str):
        if space not in load_catalogue("spaces"):
            return [
                *errors,
                f"search.space: {space} is unknown. {suggest_name(space, load_catalogue('spaces'))}",
            ]
        if space != "paper" and study.search.method == "grid":
            errors.append(f"search.space: {space} has ranges. Add `method: tpe` to the search.")
        return errors
    for name, dimension in space.items():
        for key in [name, *dimension.when]:
            if key not in valid_names:
                errors.append(
                    f"unknown key {key} in search.space. {suggest_name(key, sorted(valid_names))}"
                )
        try:
            default = next(
                (m.defaults[name] for m in models if name in m.defaults), DEFAULTS.get(name)
            )
            if (
                _coerce_dimension(name, dimension, default).count_grid_points() is None
                and study.search.method == "grid"
            ):
                raise ValueError(
                    "a grid cannot cover a range. Add `points: N`, or use `method: tpe`"
                )
        except ValueError as error:
            errors.append(f"search.space.{name}: {error}.")
    try:
        sort_by_dependency(space)
    except CycleError as error:
        errors.append(
            f"search.space: {format_truncated_list(error.args[1])} depend on each other. Remove a `when`."
        )
    return errors


def resolve_search_space(search: Search, model: Model, overrides: dict[str, Any]) -> Space:
    """Return the dimensions that `model` has and `overrides` does not set.

    An invalid space gives an empty one; `validate_shared_settings` reports the error.
    """
    space = search.space
    if isinstance(space, str):
        spaces_by_model = load_catalogue("spaces").get(space, {"any": {}})
        space = {
            k: Dimension.model_validate(v)
            for k, v in spaces_by_model.get(model.name, spaces_by_model["any"]).items()
        }
    searched = {k: d for k, d in space.items() if k in model.defaults and k not in overrides}
    try:
        return sort_by_dependency(
            {k: _coerce_dimension(k, d, model.defaults[k]) for k, d in searched.items()}
        )
    except ValueError:
        return {}


def _coerce_dimension(name: str, dimension: Dimension, default: Any) -> Dimension:
    if dimension.choices is not None:
        choices = {repr(v): v for v in (validate_setting(name, c) for c in dimension.choices)}
        return dimension.model_copy(update={"choices": list(choices.values())})
    coerced = dimension.model_copy(update={"integer": dimension.integer or type(default) is int})
    low, high = (validate_setting(name, bound) for bound in coerced.bounds)
    if low > high:
        raise ValueError("the range contains no integer")
    return coerced
