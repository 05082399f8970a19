"""Derive the pending fits from the completed ones, without Ray or the store.

Resuming, extending and searching all use this one step.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from brainmgf.config.variants import Variant
from brainmgf.planning.design import Design
from brainmgf.planning.outcome import Outcome, compute_objective, select_best_candidate
from brainmgf.planning.search import Candidate, compute_pruning_thresholds, generate_rounds
from brainmgf.planning.splits import Fold
from brainmgf.utils.files import compute_digest
from trainables.types import ADJUSTMENTS, Fit, Split

CurveLoader = Callable[[str], Sequence[float]]  # a completed fit's validation losses, by its id


class FoldSearch:
    """One variant's search on one outer fold."""

    def __init__(self, plan: Plan, variant: Variant, fold: Fold) -> None:
        self.plan, self.variant, self.fold = plan, variant, fold
        self.config = plan.design.study.search
        self.candidates: list[list[Fit]] = []  # each with a fit per inner split
        self.is_open = True  # whether further rounds follow
        self._seed_parts = [plan.design.study.validation.seed, fold.repeat, fold.number]
        self._rounds = generate_rounds(variant, self.config, _derive_seed(*self._seed_parts, 0))
        self._current_round: list[list[Fit]] = []
        self.splits = fold.inner if variant.uses_inner_folds else fold.inner[:1]
        self._split_digests = [plan.hash_split(split, variant.modalities) for split in self.splits]
        self._covariate_digests = []
        if not variant.model.sees_edges or {*variant.get_setting_values("adjust")} & {*ADJUSTMENTS}:
            self._covariate_digests = [plan.hash_covariates(split) for split in self.splits]
        search_config = self.config.model_dump(exclude={"space"}) if variant.space else None
        labels = fold.inner[0].labels[fold.inner[0].test].tolist()
        identity = [fold.task, variant.name, variant.definition, search_config]
        if variant.space and (self.config.method != "grid" or not variant.space_contains_default):
            identity.append(
                {name: (variant.default_configuration or {}).get(name) for name in variant.space}
            )
        self.key = compute_digest(
            identity, self._seed_parts, self._split_digests, labels, *self._covariate_digests
        )

    @property
    def fits(self) -> list[Fit]:
        return [fit for fits in self.candidates for fit in fits]

    @property
    def default_index(self) -> int | None:
        """The index of the candidate with the default configuration."""
        default = self.variant.default_configuration
        return next(
            (i for i, fits in enumerate(self.candidates) if fits[0].settings == default), None
        )

    def advance_rounds(
        self, outcomes: Mapping[str, Outcome], load_curve: CurveLoader
    ) -> Iterator[Fit]:
        """Yield the fits of each round whose predecessor is complete, replaying stored rounds."""
        while self.is_open and all(
            fit.id in outcomes for fits in self._current_round for fit in fits
        ):
            objectives = [
                compute_objective([outcomes[fit.id] for fit in fits], self.config.metric)
                for fits in self._current_round
            ]
            candidates, is_last = (
                self._rounds.send([s and s[0] for s in objectives])
                if objectives
                else next(self._rounds)
            )
            thresholds = [
                self._compute_thresholds(split_index, outcomes, load_curve)
                for split_index in range(len(self.splits))
            ]
            self._current_round = [
                [
                    self._build_fit(c, split_index, split_thresholds)
                    for split_index, split_thresholds in enumerate(thresholds)
                ]
                for c in candidates
            ]
            self.candidates += self._current_round
            self.is_open = not is_last
            yield from (fit for fits in self._current_round for fit in fits)

    def is_done(self, outcomes: Mapping[str, Outcome]) -> bool:
        return not self.is_open and all(
            fit.id in outcomes for fits in self._current_round for fit in fits
        )

    def get_selected_fits(self, outcomes: Mapping[str, Outcome]) -> list[Fit]:
        """Return the best candidate's fits, or [] if all failed. The search must be done."""
        best_index = select_best_candidate(
            [[fit.id for fit in fits] for fits in self.candidates], outcomes, self.config.metric
        )
        return [] if best_index is None else self.candidates[best_index]

    def count_future_fits(self) -> int:
        candidates = (self.config.trials or 0) - len(self.candidates) if self.is_open else 0
        return candidates * len(self.splits)

    def _compute_thresholds(
        self, split_index: int, outcomes: Mapping[str, Outcome], load_curve: CurveLoader
    ) -> list[list[float]]:
        if not self.config.prune:
            return []
        default_index = self.default_index
        earlier_ids = [
            fits[split_index].id for i, fits in enumerate(self.candidates) if i != default_index
        ]
        return compute_pruning_thresholds(
            [load_curve(id) for id in earlier_ids if outcomes[id].is_usable]
        )

    def _build_fit(
        self, candidate: Candidate, split_index: int, thresholds: list[list[float]]
    ) -> Fit:
        model, modalities = self.variant.model, self.variant.modalities
        settings = candidate | {"prune_at": thresholds} if thresholds else candidate
        # Variants and candidates share a seed, which reduces the variance of their differences.
        extra_seed = [candidate["training_seed"]] if candidate.get("training_seed") else []
        seed = _derive_seed(*self._seed_parts, split_index + 1, *extra_seed)
        hashed_settings = settings
        covariates = self._covariate_digests[split_index : split_index + 1]
        if settings.get("adjust") == "none":  # the same fit as in a study without covariates
            hashed_settings, covariates = {k: v for k, v in settings.items() if k != "adjust"}, []
        id = compute_digest(
            model.identity,
            modalities,
            self._split_digests[split_index],
            hashed_settings,
            seed,
            *covariates,
        )
        return Fit(
            id, model.code, modalities, self.splits[split_index], settings, seed, model.source
        )


class Plan:
    def __init__(self, design: Design) -> None:
        self.design = design
        self._graph_ids = {
            m: np.array(design.cohort.list_graph_ids(m)) for m in design.cohort.graphs
        }
        self.hash_split = lru_cache(maxsize=4096)(self._hash_split)
        self.hash_covariates = lru_cache(maxsize=4096)(self._hash_covariates)
        self.searches = [
            FoldSearch(self, variant, fold)
            for task in design.tasks
            for variant in design.variants
            for fold in design.get_variant_folds(variant)
            if fold.task == task
        ]
        self._open_searches = self.searches

    def plan_next_fits(
        self, outcomes: Mapping[str, Outcome], load_curve: CurveLoader
    ) -> list[tuple[FoldSearch, Fit]]:
        """Return the fits added to the plan since the last call, completed ones included."""
        fits = [
            (s, fit) for s in self._open_searches for fit in s.advance_rounds(outcomes, load_curve)
        ]
        self._open_searches = [search for search in self._open_searches if search.is_open]
        return fits

    def count_future_fits(self) -> Counter[str]:
        return count_future_fits(self._open_searches)

    def _hash_split(self, split: Split, modalities: tuple[str, ...]) -> str:
        """Hash `split` by content, so that the order of the table's rows does not matter."""
        roles = [split.train, split.valid, split.test]
        graphs = [[self._graph_ids[m][rows].tolist() for rows in roles] for m in modalities]
        outer_train = np.concatenate(roles[:2])
        group_codes = np.unique(split.groups[outer_train], return_inverse=True)[1]
        return compute_digest(graphs, split.labels[outer_train].tolist(), group_codes.tolist())

    def _hash_covariates(self, split: Split) -> str:
        covariates = self.design.cohort.covariates
        assert covariates is not None
        rows = np.concatenate([split.train, split.valid, split.test])
        participant_codes = np.unique(covariates.participant_ids[rows], return_inverse=True)[1]
        values = np.nan_to_num(covariates.values[rows], nan=np.inf).tobytes()
        return compute_digest(
            hashlib.sha256(values).hexdigest(), covariates.categorical, participant_codes.tolist()
        )


def count_future_fits(searches: Iterable[FoldSearch]) -> Counter[str]:
    """Count the fits of later search rounds, by variant name."""
    counts = Counter[str]()
    for search in searches:
        counts[search.variant.name] += search.count_future_fits()
    return counts


def _derive_seed(*parts: int) -> int:
    return int(compute_digest(parts)[:7], 16)
