"""Score all permutations of a closed-form model in one job.

The folds are those of the true labels, so that all permutations share a fold's factorisation.
"""

import pkgutil
from dataclasses import dataclass, replace

import numpy as np

from brainmgf.planning.splits import Fold, Splitter
from brainmgf.stats.jackknife import (
    FoldPredictions,
    GroundTruth,
    Scores,
    average_defined_values,
    sample_rows,
)
from trainables.types import Data

_CHUNK_SIZE = 1000  # permutations per chunk; bounds the memory


@dataclass(frozen=True)
class PermutationScorer:
    """A callable, run by a worker, that returns each permutation's primary metric."""

    predict_function: str  # the model's `permutes`
    modalities: tuple[str, ...]
    folds: list[Fold]
    splitter: Splitter
    ground_truth: GroundTruth
    permutation_count: int
    adjust: str | None = None

    def __call__(self, data: Data) -> list[float]:
        starts = range(1, self.permutation_count + 1, _CHUNK_SIZE)
        chunks = (
            range(start, min(start + _CHUNK_SIZE, self.permutation_count + 1)) for start in starts
        )
        return [score for permutations in chunks for score in self._score_chunk(data, permutations)]

    def _score_chunk(self, data: Data, permutations: range) -> list[float]:
        predict = pkgutil.resolve_name(self.predict_function)
        ground_truth, task = self.ground_truth, self.folds[0].task
        seeds = [[self.splitter.validation.seed, permutation, 0] for permutation in permutations]
        permuted_labels = np.array(
            [self.splitter.permute_task_labels(task, ground_truth.values, seed) for seed in seeds]
        )
        splits = [fold.inner[0] for fold in self.folds]
        metric, test_sets = ground_truth.target.primary_metric, [split.test for split in splits]
        is_pooled, scores = ground_truth.needs_pooling(test_sets), []
        valid_rows = [sample_rows(split.valid) if is_pooled else () for split in splits]
        predictions = [
            predict(data, self.modalities, split, permuted_labels, self.adjust, rows)
            for split, rows in zip(splits, valid_rows, strict=True)
        ]
        outer_train_sets = [np.array(split.outer_train) for split in splits]
        for i, labels in enumerate(permuted_labels):
            if is_pooled:
                permuted_truth, fold_predictions = replace(ground_truth, values=labels), []
                for fold, outer_train, test_rows, rows, values in zip(
                    self.folds, outer_train_sets, test_sets, valid_rows, predictions, strict=True
                ):
                    test = test_rows, values[i, : len(test_rows)]
                    valid = np.asarray(rows), values[i, len(test_rows) :]
                    fold_predictions.append(
                        FoldPredictions.from_predictions(
                            permuted_truth,
                            fold.repeat,
                            outer_train,
                            test,
                            [valid],
                            carries_prior=True,
                        )
                    )
                permuted_scores = Scores(permuted_truth, fold_predictions)
                scores.append(permuted_scores.compute_mean(metric, permuted_scores.by_repeat))
            else:
                pairs = zip(test_sets, predictions, strict=True)
                scores.append(
                    average_defined_values(
                        [metric.compute(labels[t], values[i]) for t, values in pairs]
                    )
                )
        return scores
