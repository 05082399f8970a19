"""The settings `adjust` and `adjust_on`, whose meaning depends on the study's data."""

from typing import Any

from brainmgf.config.models import Model
from brainmgf.config.schema import Study
from brainmgf.errors import InputError, suggest_name
from search_spaces.grammar import Space
from trainables.types import ADJUSTMENTS


def resolve_adjustment_settings(
    study: Study, model: Model, settings: dict[str, Any], space: Space, labels: list[str]
) -> dict[str, Any]:
    """Return `adjust` and `adjust_on` for one variant.

    Without covariates both are None, which keeps them out of fit ids.
    """
    method, label = settings.get("adjust"), settings.get("adjust_on")
    if not study.data.covariates:
        if method in ADJUSTMENTS or label is not None or "adjust" in space or not model.sees_edges:
            raise InputError("it needs covariates. List them: `data: {covariates: [site, age]}`.")
        return {"adjust": None} if method == "none" else {}
    if "adjust" not in settings:
        return {}
    if "adjust_on" in space:
        raise InputError("adjust_on cannot be searched. Make a variant for each value.")
    if label is not None:
        if not labels:
            raise InputError("adjust_on names a label, and the target is a number. Remove it.")
        canonical_labels = {label.casefold(): label for label in labels}
        if str(label).casefold() not in canonical_labels:
            raise InputError(
                f"adjust_on: {label} is not a label. {suggest_name(str(label), labels)}"
            )
        label = canonical_labels[str(label).casefold()]
    return {"adjust": method or "regress", "adjust_on": label}
