"""Hyperparameter importances, by Optuna's PED-ANOVA."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from brainmgf.planning.search import Candidate, silence_optuna

# With a lower quantile, the best cell of a small grid would credit all its settings equally.
_TARGET_QUANTILE = 0.5


def compute_importances(
    candidates: Sequence[Candidate], objectives: Sequence[float]
) -> dict[str, float]:
    """Return each varied setting's importance. They sum to 1, or are 0 if `objectives` are equal.

    A candidate omits its inactive settings.
    """
    values = {
        name: {
            repr(candidate[name]): candidate[name] for candidate in candidates if name in candidate
        }
        for name in dict.fromkeys(name for candidate in candidates for name in candidate)
    }
    varied = {
        name: distinct_values
        for name, distinct_values in values.items()
        if len(distinct_values) > 1
    }
    if len({*objectives}) < 2 or len(varied) < 2:  # avoids importing Optuna
        return dict.fromkeys(varied, float(len({*objectives}) > 1))

    import optuna

    codes = {name: _encode_values(distinct_values) for name, distinct_values in varied.items()}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(distinct_values) - 1)
        if is_numeric(distinct_values.values())
        else optuna.distributions.CategoricalDistribution(range(len(distinct_values)))
        for name, distinct_values in varied.items()
    }
    with silence_optuna():
        study = optuna.create_study()
        for candidate, value in zip(candidates, objectives, strict=True):
            parameters = {
                name: codes[name][repr(candidate[name])] for name in varied if name in candidate
            }
            trial_distributions = {name: distributions[name] for name in parameters}
            study.add_trial(
                optuna.trial.create_trial(
                    params=parameters, distributions=trial_distributions, value=value
                )
            )
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TARGET_QUANTILE)
        importances = evaluator.evaluate(study)
    return {name: importances[name] / (sum(importances.values()) or 1) for name in varied}


def _encode_values(values: Mapping[str, Any]) -> dict[str, int]:
    """Return a code per value. Numbers are ranked, which suits any scale and any default."""
    texts = sorted(values, key=values.__getitem__ if is_numeric(values.values()) else str)
    return {text: code for code, text in enumerate(texts)}


def is_numeric(values: Iterable[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)
