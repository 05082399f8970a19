"""scikit-learn estimators as models: their settings, and validation before training."""

import inspect
import math
import pkgutil
from typing import Any

from brainmgf.errors import InputError, suggest_name
from search_spaces.grammar import Space
from search_spaces.settings import ADJUSTMENT_SETTINGS, DEFAULTS

# Set by the platform, which seeds each fit, gives it one core and reads one score per label.
_RESERVED_PARAMETERS = {
    "random_state",
    "n_jobs",
    "verbose",
    "warm_start",
    "decision_function_shape",
}


def get_estimator_defaults(code: str) -> dict[str, Any]:
    """Return the parameters that a study can set, with their defaults.

    A parameter needs a literal default, and a name that no built-in setting has.
    """
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in _import_estimator_class(code)().get_params(deep=False).items()
        if isinstance(value, str | int | float | tuple | None)
        and value not in ("deprecated", "warn", math.inf)
        and name not in {*_RESERVED_PARAMETERS, *DEFAULTS}
        and not name.startswith("copy")
    }


def validate_estimator(
    code: str, settings: dict[str, Any], space: Space, is_regression: bool
) -> list[str]:
    """Return errors if the estimator does not suit the target or rejects a setting's value."""
    from sklearn.base import is_regressor

    estimator = _import_estimator_class(code)
    if is_regressor(estimator()) != is_regression:
        expected = "a regressor, such as sklearn.svm:SVR"
        expected = expected if is_regression else "a classifier, such as sklearn.svm:SVC"
        return [
            f"{code} cannot predict {'a number' if is_regression else 'labels'}. Use {expected}."
        ]
    errors = []
    searched_values = [
        {name: value}
        for name, dimension in space.items()
        for value in dimension.choices or dimension.bounds
    ]
    for values in [settings, *searched_values]:
        try:
            estimator(
                **{k: v for k, v in values.items() if k not in ADJUSTMENT_SETTINGS}
            )._validate_params()
        except ValueError as error:
            errors.append(str(error))
    return errors


def _import_estimator_class(code: str) -> Any:
    from sklearn.base import is_classifier, is_regressor
    from sklearn.utils.discovery import all_estimators

    try:
        estimator_class = pkgutil.resolve_name(code)
    except ImportError, AttributeError:
        valid_names = [
            f"{estimator.__module__.partition('._')[0]}:{name}"
            for name, estimator in all_estimators(["classifier", "regressor"])
        ]
        raise InputError(f"scikit-learn has no {code}. {suggest_name(code, valid_names)}") from None
    is_estimator_class = isinstance(estimator_class, type) and hasattr(
        estimator_class, "get_params"
    )
    if not is_estimator_class or any(
        p.default is p.empty for p in inspect.signature(estimator_class).parameters.values()
    ):
        raise InputError(f"{code} is not a standalone estimator. Use one like sklearn.svm:SVC.")
    if not (is_classifier(estimator_class()) or is_regressor(estimator_class())):
        raise InputError(f"{code} makes no predictions. Use a classifier or a regressor.")
    return estimator_class
