"""The outcome of a completed fit, and candidate selection, shared by the plan and the summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from trainables.types import Fit, Result

FOLD_KEY_COLUMNS = ["task", "variant", "repeat", "fold"]  # the key of a `FoldSearch`
UNUSABLE_STATUSES = ["failed", "diverged"]


@dataclass(frozen=True)
class PermutationResult:
    """The primary metric of a closed-form model under each permutation of the labels."""

    scores: list[float] = field(default_factory=list)
    seconds: float = 0
    error: str = ""


@dataclass(frozen=True)
class Outcome:
    """A fit's status and validation scores. No field depends on the test set."""

    status: str
    valid_loss: float | None = None
    valid_auc: float | None = None
    epochs_run: int = 0
    node: str = ""
    error: str = ""
    learnt: dict[str, float] = field(default_factory=dict)
    device: str | None = None  # these three are unknown for fits of release 0.1.0
    stack: int | None = None
    seconds: float | None = None

    @classmethod
    def from_result(cls, fit: Fit, result: Result) -> Outcome:
        target, y_true = fit.split.target, fit.split.labels[fit.split.valid]
        has_predictions = bool(result.valid)
        return cls(
            result.status,
            target.compute_loss(y_true, result.valid) if has_predictions else None,
            target.compute_score(y_true, result.valid) if has_predictions else None,
            len(result.curves.get("valid_loss", [])),
            result.node,
            result.error.split("\n\n")[0][:500],
            result.fitted_parameters,
            result.device,
            result.vectorised_count,
            result.seconds,
        )

    @property
    def is_usable(self) -> bool:
        return self.status not in UNUSABLE_STATUSES


def compute_objective(outcomes: Sequence[Outcome], metric: str) -> tuple[float, float] | None:
    """Return a candidate's mean (objective, loss) over inner folds, or None if any is unusable.

    Lower is better.
    """
    if not all(outcome.is_usable for outcome in outcomes):
        return None
    loss = fmean(outcome.valid_loss or 0 for outcome in outcomes)
    return (1 - fmean(o.valid_auc or 0 for o in outcomes) if metric == "auc" else loss), loss


def convert_to_metric[Score: (float, np.ndarray)](objective: Score, metric: str) -> Score:
    """Return the validation loss or score that corresponds to `objective`."""
    return 1 - objective if metric == "auc" else objective


def select_best_candidate(
    candidates: Sequence[Sequence[str]], outcomes: Mapping[str, Outcome], metric: str
) -> int | None:
    """Return the best candidate's index, or None if a fit is pending or all candidates failed."""
    if any(fit not in outcomes for fits in candidates for fit in fits):
        return None
    scores = [compute_objective([outcomes[fit] for fit in fits], metric) for fits in candidates]
    ranked = [(score, index) for index, score in enumerate(scores) if score is not None]
    return min(ranked)[1] if ranked else None
