"""The test against chance for a design in which participants have several labels.

A fold's ROC-AUC also compares different participants, whose offsets can hide an effect that is
present in each of them. Here each participant's mean logit is subtracted first. With one recording
per label, the ROC-AUC of the result is Wilcoxon's signed-rank statistic.
"""

from dataclasses import dataclass

import numpy as np

from brainmgf.stats.estimates import Estimate, compare_with_chance
from brainmgf.stats.jackknife import FoldPredictions, Scores

_MIN_UNIT_COUNT = 6  # fewer cannot reach a two-sided p of 0.05


@dataclass(frozen=True)
class PairedTest:
    estimate: Estimate  # of the centred logits
    fraction: float  # of the participants, who have several labels

    def combine_estimates(self, overall: Estimate) -> tuple[Estimate, bool]:
        """Return the deciding estimate, and whether it is the paired one.

        In a mixed design, the two tests share the level in proportion to their participants
        (weighted Bonferroni).
        """
        paired_p = self.estimate.p / self.fraction
        if self.fraction == 1 or not overall.p / (1 - self.fraction) < paired_p:
            return self.estimate._replace(p=min(1, paired_p)), True
        return overall._replace(p=min(1, overall.p / (1 - self.fraction))), False


def run_paired_test(scores: Scores) -> PairedTest | None:
    """Return None where the design is not paired, or its folds already compare within a unit."""
    ground_truth, is_paired = scores.ground_truth, _find_paired_rows(scores)
    rows = scores.rows[is_paired]
    if (
        not len(rows)
        or scores.has_single_unit_folds
        or ground_truth.count_contrasts(rows) < _MIN_UNIT_COUNT
    ):
        return None
    target, logits = ground_truth.target, centre_within_participants(scores)[is_paired]
    logits /= logits.std() or 1
    prior = target.compute_prior(ground_truth.values[rows])
    predictions = target.convert_to_predictions(logits if target.output_count > 1 else logits[:, 0])
    centred = Scores(
        ground_truth, [FoldPredictions(0, rows, predictions, prior, 0 * prior)], scores.external
    )
    fraction = len(np.unique(ground_truth.participant_ids[rows])) / len(
        np.unique(ground_truth.participant_ids[scores.rows])
    )
    return PairedTest(compare_with_chance(centred), fraction)


def centre_within_participants(scores: Scores) -> np.ndarray:
    """Return `scores.mean_logits` minus each participant's mean, and 0 if they are unpaired."""
    participant_ids = scores.ground_truth.participant_ids[scores.rows]
    participants = np.unique(participant_ids, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(participants, logits) for logits in scores.mean_logits.T])
    centred = scores.mean_logits - (sums / np.bincount(participants)[:, None])[participants]
    return centred.round(9) * _find_paired_rows(scores)[:, None]


def _find_paired_rows(scores: Scores) -> np.ndarray:
    """Return a mask over `scores.rows`. It is empty if a split ever divides a participant."""
    ground_truth = scores.ground_truth
    participants, y_true = (
        ground_truth.participant_ids[scores.rows],
        ground_truth.values[scores.rows],
    )
    row_counts = np.bincount(participants)
    is_divided = any(
        row_counts[np.unique(ground_truth.participant_ids[fold.rows])].sum() != len(fold.rows)
        for fold in scores.folds
    )
    if is_divided or not ground_truth.target.class_count:
        return np.zeros(len(scores.rows), bool)
    pairs = np.unique(participants * ground_truth.target.class_count + y_true)
    return np.bincount(pairs // ground_truth.target.class_count)[participants] > 1
