"""A study's current runs, as its manifest lists them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from brainmgf.planning.outcome import FOLD_KEY_COLUMNS, select_best_candidate
from brainmgf.planning.resampling import make_subsample_key
from brainmgf.stats.jackknife import FoldPredictions, Scores
from brainmgf.tracking import records
from brainmgf.tracking.manifest import Candidate, Manifest, OuterFold, VariantMetadata
from brainmgf.tracking.store import Store
from brainmgf.utils.files import compute_digest

Row = tuple[str, str]  # task, variant


@dataclass
class FoldResult:
    """One variant on one outer fold."""

    variant: VariantMetadata
    split: OuterFold
    candidates: list[Candidate]
    has_ended: bool  # whether every fit has an outcome
    best_index: int | None  # None until `has_ended`, and if every candidate failed
    default_index: int | None
    search_key: str

    @property
    def key_columns(self) -> dict[str, Any]:
        values = self.split.task, self.variant.name, self.split.repeat, self.split.fold
        return dict(zip(FOLD_KEY_COLUMNS, values, strict=True))

    @property
    def selected_fits(self) -> list[str]:
        return [] if self.best_index is None else self.candidates[self.best_index].fits

    def get_settings(self, candidate_index: int) -> dict[str, Any]:
        return self.variant.fixed | self.candidates[candidate_index].settings


class Results:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = manifest = Manifest.model_validate(records.read_manifest(store))
        self.study = manifest.study
        self.ground_truth = manifest.ground_truth
        self.target, self.tasks = self.ground_truth.target, manifest.tasks
        self.recordings = manifest.table
        self.outcomes = records.get_outcomes(store)
        self.variants = {variant.name: variant for variant in manifest.variants}
        self.rows: dict[Row, list[FoldResult]] = defaultdict(list)
        for search in manifest.searches:
            fits = [candidate.fits for candidate in search.candidates]
            has_ended = not search.open and all(
                fit in self.outcomes for candidate_fits in fits for fit in candidate_fits
            )
            best_index = (
                select_best_candidate(fits, self.outcomes, manifest.search.metric)
                if has_ended
                else None
            )
            split, variant = manifest.folds[search.fold], self.variants[search.variant]
            self.rows[split.task, variant.name].append(
                FoldResult(
                    variant,
                    split,
                    search.candidates,
                    has_ended,
                    best_index,
                    search.untuned,
                    search.key,
                )
            )
        self.rows = dict(self.rows)
        self.read_result = cache(lambda fit: records.read_result(store, fit))
        self.get_scores = cache(self._compute_scores)

    @property
    def folds(self) -> list[FoldResult]:
        return [fold for folds in self.rows.values() for fold in folds]

    def is_complete(self, row: Row) -> bool:
        return row in self.rows and all(fold.selected_fits for fold in self.rows[row])

    def is_ablation(self, task: str, name: str) -> bool:
        """Return whether the variant's `compare_to` is a variant of `task`."""
        return (task, self.variants[name].compare_to) in self.rows

    def list_complete_variants(self, task: str) -> list[str]:
        return [name for name in self.variants if self.is_complete((task, name))]

    def average_predictions(self, fold: FoldResult) -> np.ndarray:
        return np.mean([self.read_result(fit)["test"] for fit in fold.selected_fits], 0)

    def average_gates(self, fold: FoldResult) -> dict[str, np.ndarray]:
        gates = [self.read_result(fit)["gates"] for fit in fold.selected_fits]
        return {modality: np.mean([gate[modality] for gate in gates], 0) for modality in gates[0]}

    def read_explanations(self, fold: FoldResult) -> list[dict[str, np.ndarray]]:
        """Return an explanation per selected fit, or an empty list if any is missing."""
        if not all("explained" in self.store.runs[fit].tags for fit in fold.selected_fits):
            return []
        return [
            records.read_arrays(self.store, fit, records.EXPLANATION) for fit in fold.selected_fits
        ]

    def get_subsample_keys(self, row: Row) -> dict[float, str]:
        """Return the run key of each fraction below 1 in the learning curve of `row`."""
        keys, validation = [fold.search_key for fold in self.rows[row]], self.manifest.validation
        return {
            fraction: make_subsample_key(keys, fraction, validation.threshold)
            for fraction in validation.subsample_fractions
        }

    def compute_digest(self) -> str:
        """Return a digest of all the inputs of the report."""
        fits = [
            fit for fold in self.folds for candidate in fold.candidates for fit in candidate.fits
        ]
        permutation_keys = [key for entry in self.manifest.permutations for key in entry.keys]
        subsample_keys = [key for row in self.rows for key in self.get_subsample_keys(row).values()]
        runs = filter(None, map(self.store.runs.get, fits + permutation_keys + subsample_keys))
        state = [(run.id, "explained" in run.tags) for run in runs]
        return compute_digest(version("brainmgf"), self.manifest.model_dump(), state)

    def compute_default_scores(self, task: str, name: str) -> Scores | None:
        """Return the scores of the default configuration, or None unless every fold has them."""
        folds = [replace(fold, best_index=fold.default_index) for fold in self.rows[task, name]]
        if all(
            f.selected_fits and all(self.outcomes[fit].is_usable for fit in f.selected_fits)
            for f in folds
        ):
            return Scores(self.ground_truth, [self._build_fold_predictions(fold) for fold in folds])
        return None

    def _compute_scores(self, task: str, name: str) -> Scores:
        """Return the scores of the folds that have a selected candidate."""
        return Scores(
            self.ground_truth,
            [self._build_fold_predictions(f) for f in self.rows[task, name] if f.selected_fits],
        )

    def _build_fold_predictions(self, fold: FoldResult) -> FoldPredictions:
        split, predictions = fold.split, self.average_predictions(fold)
        validation_sets = [
            (np.array(inner.valid), np.array(self.read_result(fit)["valid"]))
            for inner, fit in zip(split.inner, fold.selected_fits, strict=False)
        ]
        outer_train = np.array(split.inner[0].train + split.inner[0].valid)
        test = np.array(split.test), predictions
        fold_predictions = FoldPredictions.from_predictions(
            self.ground_truth,
            split.repeat,
            outer_train,
            test,
            validation_sets,
            fold.variant.carries_prior,
        )
        # Release 0.1.0 estimated the chance model's prior from a subset of the outer training set.
        if fold.variant.model_spec.role == "chance":
            return replace(
                fold_predictions,
                prior=predictions[0],
                baseline_logit=self.target.convert_to_logits(predictions[0]),
            )
        return fold_predictions
