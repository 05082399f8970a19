"""Target types: binary, multiclass and regression. No other module branches on the type.

`y_true` holds label indices, or numeric values. Logits and predictions are [recordings] for binary
and regression targets, and [recordings, labels] for multiclass targets.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trainables import metrics
from trainables.metrics import Metric

if TYPE_CHECKING:
    from torch import Tensor

_TIE_TOLERANCE = 1e-9


class ReportTerms(NamedTuple):
    """The phrases that describe a target in the report."""

    loss: str
    primary: str
    contrast: str  # the quantity that the edge contributions sum to


class Target:
    report_terms: ClassVar[ReportTerms]
    metrics: ClassVar[dict[str, Metric]]
    primary_metric_name: ClassVar[str]  # the metric used for verdicts and rankings
    chance_level: ClassVar[float]  # the primary metric's value for an uninformative model
    # The unit of `count_contrasts`, for messages.
    contrast_unit: ClassVar[str] = "participants with the rarer label"

    @property
    def class_count(self) -> int:
        """The number of labels, or 0 for regression."""
        return 0

    @property
    def output_count(self) -> int:
        """The number of logits per recording."""
        return 1

    @property
    def primary_metric(self) -> Metric:
        return self.metrics[self.primary_metric_name]

    def get_prediction_columns(self, labels: list[str]) -> list[str]:
        """Return the names of the prediction columns in output tables."""
        return ["probability"]

    def encode_values(self, y_true: ArrayLike) -> np.ndarray:
        """Return `y_true` in the format of predictions: floats, or one-hot rows for multiclass."""
        return np.asarray(y_true, float)

    def compute_prior(self, y_true: ArrayLike) -> np.ndarray:
        """Return the label frequencies of `y_true`, or its mean for regression."""
        return self.encode_values(y_true).mean(0)

    def assign_strata(self, y_true: np.ndarray, fold_count: int = 5) -> np.ndarray:
        """Return a stratum index per recording, for stratified splitting."""
        return y_true

    def compute_scaling(self, y_true: ArrayLike) -> tuple[float, float]:
        """Return `mean` and `std`. A network is trained on `(y_true - mean) / std`."""
        return 0.0, 1.0

    def convert_to_predictions(self, logits: ArrayLike) -> np.ndarray:
        raise NotImplementedError

    def convert_to_logits(self, predictions: ArrayLike) -> np.ndarray:
        raise NotImplementedError

    def compute_loss(self, y_true: ArrayLike, predictions: ArrayLike) -> float:
        """Return the mean loss, which training and model selection minimise."""
        raise NotImplementedError

    def compute_training_losses(self, logits: "Tensor", y_true: "Tensor") -> "Tensor":
        """Return the loss per recording. `y_true` is float32, with any leading axes."""
        raise NotImplementedError

    def compute_validation_losses(self, logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return `compute_training_losses` in NumPy, numerically stable for large logits."""
        raise NotImplementedError

    def predict_labels(
        self, predictions: np.ndarray, threshold: ArrayLike, tie_prior: ArrayLike
    ) -> np.ndarray:
        """Return each recording's predicted label. The highest `tie_prior` breaks ties."""
        raise NotImplementedError

    def compute_score(self, y_true: ArrayLike, predictions: ArrayLike) -> float:
        """Return the primary metric."""
        return float(self.primary_metric.compute(np.asarray(y_true), np.asarray(predictions)))

    def can_score(self, y_true: np.ndarray) -> bool:
        """Return whether the primary metric is meaningful on `y_true` alone."""
        return len({*y_true}) == self.class_count

    def count_contrasts(self, y_true: np.ndarray, participant_ids: np.ndarray) -> int:
        """Count the comparisons that share no participant. The rarest label limits them."""
        return min(len({*participant_ids[y_true == label]}) for label in range(self.class_count))

    def compute_neutral_logit(
        self, y_true: np.ndarray, predictions: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        """Return the logit that favours no label, from `predictions` for held-out recordings."""
        logits = self.convert_to_logits(predictions)
        return np.mean([logits[y_true == label].mean(0) for label in np.unique(y_true)], 0)

    def is_ranked_correctly(self, y_true: np.ndarray, predictions: np.ndarray) -> bool | None:
        """Return whether one participant's recordings are ranked correctly, or None if undefined."""
        return None


@dataclass(frozen=True)
class BinaryTarget(Target):
    """Predictions are the probability of the second label."""

    report_terms = ReportTerms(
        "binary cross-entropy", "the ROC-AUC", "the gap between the two labels' mean test logits"
    )
    metrics = metrics.BINARY_METRICS
    primary_metric_name, chance_level = "auc", 0.5

    @property
    def class_count(self) -> int:
        return 2

    def convert_to_predictions(self, logits: ArrayLike) -> np.ndarray:
        return metrics.compute_sigmoid(logits)

    def convert_to_logits(self, predictions: ArrayLike) -> np.ndarray:
        return metrics.compute_clipped_log(predictions) - metrics.compute_clipped_log(
            1 - np.asarray(predictions)
        )

    def compute_loss(self, y_true: ArrayLike, predictions: ArrayLike) -> float:
        return float(metrics.compute_cross_entropy(y_true, predictions))

    def compute_training_losses(self, logits: "Tensor", y_true: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, y_true, reduction="none")

    def compute_validation_losses(self, logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, -logits * (2 * y_true - 1))

    def predict_labels(
        self, predictions: np.ndarray, threshold: ArrayLike, tie_prior: ArrayLike
    ) -> np.ndarray:
        tie_offset = _TIE_TOLERANCE if np.asarray(tie_prior) >= 0.5 else -_TIE_TOLERANCE
        return (predictions + tie_offset > threshold).astype(int)

    def is_ranked_correctly(self, y_true: np.ndarray, predictions: np.ndarray) -> bool | None:
        if not np.ptp(y_true):
            return None
        return bool(
            predictions[y_true == 1].mean() > predictions[y_true == 0].mean() + _TIE_TOLERANCE
        )


@dataclass(frozen=True)
class MulticlassTarget(Target):
    """Predictions are each label's probability."""

    label_count: int
    report_terms = ReportTerms(
        "cross-entropy",
        "the mean ROC-AUC of each label against the rest",
        "the gap in mean test logit between each label and the rest",
    )
    metrics = metrics.MULTICLASS_METRICS
    primary_metric_name, chance_level = "auc", 0.5

    @property
    def output_count(self) -> int:
        return self.label_count

    @property
    def class_count(self) -> int:
        return self.label_count

    def get_prediction_columns(self, labels: list[str]) -> list[str]:
        return [f"probability_{label}" for label in labels]

    def encode_values(self, y_true: ArrayLike) -> np.ndarray:
        return np.eye(self.label_count)[np.asarray(y_true)]

    def convert_to_predictions(self, logits: ArrayLike) -> np.ndarray:
        logits = np.asarray(logits, float)
        return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))

    def convert_to_logits(self, predictions: ArrayLike) -> np.ndarray:
        return metrics.compute_clipped_log(predictions)

    def compute_loss(self, y_true: ArrayLike, predictions: ArrayLike) -> float:
        return float(metrics.compute_cross_entropy(y_true, predictions))

    def compute_training_losses(self, logits: "Tensor", y_true: "Tensor") -> "Tensor":
        return -logits.log_softmax(-1).gather(-1, y_true.long()[..., None]).squeeze(-1)

    def compute_validation_losses(self, logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        true_logits = np.take_along_axis(logits, y_true.astype(int)[..., None], -1)
        return np.logaddexp.reduce(logits - true_logits, -1)

    def predict_labels(
        self, predictions: np.ndarray, threshold: ArrayLike, tie_prior: ArrayLike
    ) -> np.ndarray:
        """Return the label with the highest ratio of probability to `threshold`."""
        ratios = predictions / np.maximum(threshold, _TIE_TOLERANCE)
        return (ratios + _TIE_TOLERANCE * np.asarray(tie_prior)).argmax(-1)


@dataclass(frozen=True)
class RegressionTarget(Target):
    """Logits and predictions are both in the target's units."""

    report_terms = ReportTerms(
        "squared error of the standardised target",
        "Pearson's r between predicted and true values",
        "the slope of the test predictions on the true values",
    )
    metrics = metrics.REGRESSION_METRICS
    primary_metric_name, chance_level, contrast_unit = "r", 0.0, "pairs of participants"
    _MIN_RECORDINGS = 8  # below this, a single fold's r and R² are biased

    def get_prediction_columns(self, labels: list[str]) -> list[str]:
        return ["prediction"]

    def assign_strata(self, y_true: np.ndarray, fold_count: int = 5) -> np.ndarray:
        """Return bins of `fold_count` consecutive ranks."""
        bins = np.sort(y_true).searchsorted(y_true) // fold_count
        return np.unique(bins, return_inverse=True)[1]

    def compute_scaling(self, y_true: ArrayLike) -> tuple[float, float]:
        y_true = np.asarray(y_true, float)
        return float(y_true.mean()), float(y_true.std()) or 1.0

    def convert_to_predictions(self, logits: ArrayLike) -> np.ndarray:
        return np.asarray(logits, float)

    def convert_to_logits(self, predictions: ArrayLike) -> np.ndarray:
        return np.asarray(predictions, float)

    def compute_loss(self, y_true: ArrayLike, predictions: ArrayLike) -> float:
        return float(metrics.compute_mse(y_true, predictions))

    def compute_training_losses(self, logits: "Tensor", y_true: "Tensor") -> "Tensor":
        return (logits - y_true).square()

    def compute_validation_losses(self, logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        return np.square(logits - y_true)

    def predict_labels(
        self, predictions: np.ndarray, threshold: ArrayLike, tie_prior: ArrayLike
    ) -> np.ndarray:
        return predictions

    def can_score(self, y_true: np.ndarray) -> bool:
        return len(y_true) >= self._MIN_RECORDINGS and bool(np.ptp(y_true))

    def count_contrasts(self, y_true: np.ndarray, participant_ids: np.ndarray) -> int:
        distinct_count = len({*zip(participant_ids, y_true, strict=True)})
        return min(len({*participant_ids}), distinct_count // 2) if np.ptp(y_true) else 0

    def compute_neutral_logit(
        self, y_true: np.ndarray, predictions: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        return prior  # every model adds the outer training set's mean to its output


def create_target(label_count: int) -> Target:
    """Return the target for `label_count` labels. 0 means regression."""
    return (
        RegressionTarget()
        if label_count == 0
        else BinaryTarget()
        if label_count == 2
        else MulticlassTarget(label_count)
    )
