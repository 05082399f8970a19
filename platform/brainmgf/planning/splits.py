"""Outer and inner splits. They depend on participants and labels, never on the signals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from brainmgf.config.schema import Validation
from brainmgf.data.table.participants import encode_participants
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from brainmgf.stats.exchangeability import permute_labels
from trainables.folds import assign_folds
from trainables.targets import Target
from trainables.types import Split

_HOLD_OUT_PARTS = 5


@dataclass(frozen=True)
class Fold:
    task: str
    repeat: int
    number: int
    held_out: str  # the test groups' names under leave-one-out or a `group_by` column
    inner: tuple[Split, ...]
    only: tuple[
        str, ...
    ] = ()  # if set, the fold is filtered to the recordings with these modalities


class Splitter:
    """Splits a table's rows by position. `present` has a row mask per modality.

    `families` has a code per row. No split divides a unit, which is the family, or else the
    participant; with `group_by: null` it is the recording.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        validation: Validation,
        target: Target,
        present: Sequence[np.ndarray] = (),
        families: np.ndarray | None = None,
    ) -> None:
        self.validation, self.target, column = validation, target, validation.group_by
        self.tasks = table["task"].to_numpy()
        self.participant_ids = encode_participants(table)
        self.has_families = families is not None
        self.families = self.participant_ids if families is None else families
        # Sorted, so that the order of the table's rows changes nothing.
        self.order = np.lexsort((_encode_column(table["label"]), self.participant_ids))
        self.units = self.families if column else np.argsort(self.order)
        self.groups = self.units
        self.group_names = table["participant"].to_numpy()
        self.blocks = np.zeros(len(table), int)
        if column and column != "participant":
            self.groups = _encode_participant_column(table, column, "group_by")
            self.group_names = table[column].to_numpy()
            _require_undivided_families(table, self.families, column)
        if validation.permute_within:
            self.blocks = _encode_participant_column(
                table, validation.permute_within, "permute_within"
            )
        if not all(mask.all() for mask in present):
            # Permute within availability patterns: a modality's label mix sets its null variance.
            by_participant = pd.DataFrame(np.column_stack(present)).groupby(
                [self.tasks, self.participant_ids]
            )
            kinds = np.c_[self.blocks, by_participant.transform("any")]
            self.blocks = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()

    def make_folds(self, task: str, labels: np.ndarray, permutation: int = 0) -> list[Fold]:
        validation, rows = self.validation, self._get_task_rows(task)
        groups = self.groups[rows]
        is_by_participant = validation.group_by in ("participant", None)
        is_leave_one_out = validation.folds == "leave_one_out"
        fold_count = len({*groups}) if isinstance(validation.folds, str) else validation.folds
        unit_count = (
            self.target.count_contrasts(labels[rows], groups)
            if is_by_participant
            else len({*groups})
        )
        if fold_count < 2 or (unit_count < fold_count and not is_leave_one_out):
            unit_name = (
                self._describe_limiting_units()
                if is_by_participant
                else f"values of {validation.group_by}"
            )
            raise _make_sample_size_error(
                task, f"{unit_count} {unit_name}", f"{max(fold_count, 2)} folds"
            )
        folds = []
        for repeat in range(validation.repeats):
            seed = [validation.seed, permutation, repeat]
            fold_indices = (
                np.unique(groups, return_inverse=True)[1]
                if is_leave_one_out
                else assign_folds(
                    self.target.assign_strata(labels[rows], fold_count), groups, fold_count, seed
                )
            )
            for number in range(fold_count):
                outer_train, test = rows[fold_indices != number], rows[fold_indices == number]
                held_out = (
                    format_truncated_list(dict.fromkeys(self.group_names[test]), 50)
                    if is_leave_one_out or not is_by_participant
                    else ""
                )
                inner = self._make_inner_splits(
                    task, outer_train, test, labels, [*seed, number + 1]
                )
                folds.append(Fold(task, repeat, number, held_out, inner))
        return folds

    def filter_folds(
        self, folds: list[Fold], modalities: tuple[str, ...], present: np.ndarray
    ) -> list[Fold]:
        """Return `folds` restricted to the `present` rows, omitting those with no test row."""
        filtered_folds = []
        for fold in folds:
            split = fold.inner[0]
            rows = self._get_task_rows(fold.task)
            if present[rows].all():
                filtered_folds.append(fold)
            elif len(test := split.test[present[split.test]]):
                outer_train = rows[present[rows] & ~np.isin(rows, test)]
                seed = [self.validation.seed, 0, fold.repeat, fold.number + 1]
                inner = self._make_inner_splits(fold.task, outer_train, test, split.labels, seed)
                filtered_folds.append(replace(fold, inner=inner, only=modalities))
        return filtered_folds

    def subsample_fold(self, fold: Fold, fraction: float) -> Fold:
        """Return `fold` with a stratified `fraction` of its training families.

        The sample of a larger `fraction` contains that of a smaller one.
        """
        split, rows = fold.inner[0], self._get_task_rows(fold.task)
        outer_train = rows[np.isin(rows, split.outer_train)]
        seed = [self.validation.seed, 0, fold.repeat, fold.number + 1]
        rng = np.random.default_rng([*seed, 1])
        families, first_rows = np.unique(self.families[outer_train], return_index=True)
        strata, priorities = (
            self.target.assign_strata(split.labels[outer_train])[first_rows],
            np.empty(len(families)),
        )
        for members in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata)):
            priorities[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
        sampled_families = families[np.argsort(priorities)[: round(fraction * len(families))]]
        outer_train = outer_train[np.isin(self.families[outer_train], sampled_families)]
        return replace(
            fold,
            inner=self._make_inner_splits(fold.task, outer_train, split.test, split.labels, seed),
        )

    def permute_task_labels(self, task: str, labels: np.ndarray, seed: list[int]) -> np.ndarray:
        """Return `labels` with those of the task's rows permuted."""
        rows, permuted = self._get_task_rows(task), labels.copy()
        design = self.participant_ids[rows], self.families[rows], self.blocks[rows]
        permuted[rows] = permute_labels(labels[rows], *design, not self.target.class_count, seed)
        return permuted

    def _describe_limiting_units(self) -> str:
        unit_name = self.target.contrast_unit
        return unit_name.replace("participants", "families") if self.has_families else unit_name

    def _get_task_rows(self, task: str) -> np.ndarray:
        return self.order[self.tasks[self.order] == task]

    def _make_inner_splits(
        self,
        task: str,
        outer_train: np.ndarray,
        test: np.ndarray,
        labels: np.ndarray,
        seed: list[int],
    ) -> tuple[Split, ...]:
        inner_fold_count = self.validation.inner_folds
        strata = self.target.assign_strata(
            labels[outer_train], inner_fold_count if inner_fold_count > 1 else _HOLD_OUT_PARTS
        )
        units = self.units[outer_train]
        if not len(outer_train):
            raise _make_sample_size_error(task, "an empty training set", "training")
        max_stratum_size = max(len({*units[strata == stratum]}) for stratum in np.unique(strata))
        part_count = (
            inner_fold_count
            if inner_fold_count > 1
            else max(2, min(_HOLD_OUT_PARTS, max_stratum_size))
        )
        part_indices, splits = assign_folds(strata, units, part_count, seed), []
        for part in range(part_count):
            train, valid = outer_train[part_indices != part], outer_train[part_indices == part]
            if all(
                self.target.count_contrasts(labels[role], self.units[role])
                for role in (train, valid)
            ):
                splits.append(Split(train, valid, test, labels, self.units, self.target))
        if len(splits) < inner_fold_count:
            requirement = (
                f"{inner_fold_count} inner folds"
                if inner_fold_count > 1
                else "a training and a validation set"
            )
            unit_count = self.target.count_contrasts(labels[outer_train], units)
            raise _make_sample_size_error(
                task,
                f"a training set with {unit_count} {self._describe_limiting_units()}",
                requirement,
            )
        return tuple(splits[:inner_fold_count])


def _encode_column(column: pd.Series) -> np.ndarray:
    return pd.factorize(column.str.casefold(), sort=True)[0]


def _encode_participant_column(table: pd.DataFrame, column: str, key: str) -> np.ndarray:
    """Return the codes of `column`, which must have one value per participant."""
    if column not in table:
        raise InputError(
            f"validation.{key}: the cohort has no column {column}. {suggest_name(column, table)}"
        )
    values = table.groupby("participant")[column]
    errors = []
    if missing_ids := sorted({*table["participant"][table[column] == ""]}):
        errors.append(
            f"validation.{key}: {format_truncated_list(missing_ids)} have no {column}. Fill it in."
        )
    if conflicting_ids := [
        str(participant) for participant, count in values.nunique().items() if count > 1
    ]:
        errors.append(
            f"validation.{key}: {format_truncated_list(conflicting_ids)} have more than one "
            f"{column}, and a participant must stay in one fold. Give each participant one, "
            "or use another column."
        )
    if errors:
        raise InputError(*errors)
    return _encode_column(table[column])


def _require_undivided_families(table: pd.DataFrame, families: np.ndarray, column: str) -> None:
    is_divided = table[column].groupby(families).transform("nunique") > 1
    if is_divided.any():
        members = table["participant"][is_divided].groupby(families[is_divided]).unique()
        raise InputError(
            f"validation.group_by: the relatives "
            f"{format_truncated_list(map(' and '.join, members))} differ in {column}, "
            f"and a family must stay in one fold. Give each family one {column}, or, if "
            f"each {column} numbers its own families, make the family ids unique."
        )


def _make_sample_size_error(task: str, available: str, requirement: str) -> InputError:
    scope = "the cohort" if task == "all" else f"the task {task}"
    return InputError(
        f"validation: {scope} has {available}, too few for {requirement}. "
        "Lower folds or inner_folds, or add participants."
    )
