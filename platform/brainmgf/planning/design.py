"""A study validated against its data: everything that is fixed before the first fit."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from brainmgf.config.schema import Study
from brainmgf.config.variants import Variant
from brainmgf.data.loader import Cohort
from brainmgf.data.table.covariates import CovariateMetadata
from brainmgf.errors import InputError, format_truncated_list
from brainmgf.planning.splits import Fold, Splitter
from brainmgf.stats.jackknife import GroundTruth


@dataclass(frozen=True)
class Design:
    study: Study
    cohort: Cohort
    variants: list[Variant]
    splitter: Splitter
    folds: list[Fold]
    smoke: bool = False
    covariates: list[CovariateMetadata] = field(default_factory=list)

    @property
    def tasks(self) -> list[str]:
        return [t for t in self.cohort.index.tasks if any(t in v.tasks for v in self.variants)]

    @cached_property
    def ground_truth(self) -> GroundTruth:
        splitter, threshold = self.splitter, self.study.validation.threshold
        labels, families = self.cohort.labels, self.cohort.families
        return GroundTruth(splitter.target, labels, splitter.participant_ids, threshold, families)

    def get_variant_folds(self, variant: Variant, folds: list[Fold] | None = None) -> list[Fold]:
        """Return `folds` (default: the study's), filtered to the modalities of `variant`."""
        modalities, present = variant.modalities, self.cohort.get_presence_mask(*variant.modalities)
        if folds is not None:
            return self.splitter.filter_folds(folds, modalities, present)
        if modalities not in self._folds_by_modalities:
            self._folds_by_modalities[modalities] = self.splitter.filter_folds(
                self.folds, modalities, present
            )
        return [
            fold for fold in self._folds_by_modalities[modalities] if fold.task in variant.tasks
        ]

    def check_folds(self) -> None:
        """Raise `InputError` if a filtered or subsampled fold has too few participants."""
        errors = []
        for variant in {(v.modalities, v.tasks): v for v in self.variants}.values():
            context = f"Among the recordings that have {format_truncated_list(variant.modalities)}"
            try:
                folds = self.get_variant_folds(variant)
                for fraction in self.study.validation.subsample_fractions:
                    context = f"With {fraction:g} of the participants (validation.train_shares)"
                    for fold in folds:
                        self.splitter.subsample_fold(fold, fraction)
            except InputError as error:
                errors.append(f"{context}: {error}")
        if errors:
            raise InputError(*errors)

    @cached_property
    def _folds_by_modalities(self) -> dict[tuple[str, ...], list[Fold]]:
        return {}

    def count_permutations(self, variant: Variant) -> int:
        return _count_permutations(self.study, variant)


def count_fits(study: Study, variant: Variant, group_count: int) -> int:
    """Return an upper bound that includes resampling runs, without building the grid."""
    run_count = 1 + count_resampling_runs(study, variant)
    return min(
        10**300, len(variant.tasks) * run_count * count_fits_per_run(study, variant, group_count)
    )


def count_resampling_runs(study: Study, variant: Variant) -> int:
    """Count the retrainings of all folds, on permuted labels or on subsampled participants."""
    permutations = 0 if has_batched_permutations(variant) else _count_permutations(study, variant)
    return permutations + len(study.validation.subsample_fractions)


def count_fits_per_run(study: Study, variant: Variant, group_count: int) -> int:
    validation = study.validation
    sizes = [d.count_grid_points() for d in variant.space.values()]
    candidate_count = math.prod(size or study.search.trials or 1 for size in sizes)
    candidate_count += (
        variant.default_configuration is not None and not variant.space_contains_default
    )
    candidate_count = min(candidate_count, study.search.trials or 10**300)
    fold_count = group_count if isinstance(validation.folds, str) else validation.folds
    inner_folds = validation.inner_folds if variant.uses_inner_folds else 1
    return fold_count * validation.repeats * inner_folds * candidate_count


def has_batched_permutations(variant: Variant) -> bool:
    """Return whether one job scores all permutations. `adjust_on` needs a refit for each."""
    return (
        bool(variant.model.permutes)
        and not variant.space
        and "adjust_on" not in variant.fixed_settings
    )


def make_smoke_design(design: Design) -> Design:
    """Return `design` reduced to one repeat, inner fold, epoch and candidate per variant."""
    study, variants = design.study.model_copy(deep=True), []
    study.validation.permutations = 0
    study.validation.train_shares = []
    study.validation.repeats = study.validation.inner_folds = 1
    study.report = False
    for variant in design.variants:
        first_candidate = {
            k: d.choices[0] if d.choices else d.bounds[0] for k, d in variant.space.items()
        }
        one_epoch = {"epochs": 1} if variant.model.trained else {}
        variants.append(
            replace(variant, settings=variant.settings | first_candidate | one_epoch, space={})
        )
    folds = [replace(fold, inner=fold.inner[:1]) for fold in design.folds if fold.repeat == 0]
    return replace(design, study=study, variants=variants, folds=folds, smoke=True)


def _count_permutations(study: Study, variant: Variant) -> int:
    variant_names = study.validation.permute_variants
    return (
        study.validation.permutations if not variant_names or variant.name in variant_names else 0
    )
