import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from brainmgf.config.schema import Validation
from brainmgf.errors import InputError
from brainmgf.planning.splits import Splitter
from trainables.targets import BinaryTarget, RegressionTarget

LABEL_LISTS = st.lists(
    st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=10, max_size=30
)


def build_table(label_lists):
    rows = [
        (f"p{i}", str(label), "all", f"s{i % 6}")
        for i, labels in enumerate(label_lists)
        for label in labels
    ]
    table = pd.DataFrame(rows, columns=["participant", "label", "task", "site"])
    return table, table["label"].to_numpy(int)


@given(
    LABEL_LISTS,
    st.sampled_from([2, 3, 5, "leave_one_out"]),
    st.integers(1, 3),
    st.sampled_from(["participant", "site"]),
    st.integers(0, 99),
)
def test_splits_have_disjoint_participants(
    label_lists, fold_count, inner_fold_count, group_by, seed
):
    table, labels = build_table(label_lists)
    validation = Validation(
        folds=fold_count, inner_folds=inner_fold_count, group_by=group_by, seed=seed, repeats=2
    )
    try:
        folds = Splitter(table, validation, BinaryTarget()).make_folds("all", labels)
    except InputError:
        assume(False)
    for repeat in (0, 1):
        test_rows = [row for fold in folds if fold.repeat == repeat for row in fold.inner[0].test]
        assert sorted(test_rows) == list(table.index)
    for fold in folds:
        assert len(fold.inner) == inner_fold_count
        for split in fold.inner:
            participant_sets = [
                {*table["participant"][rows]} for rows in (split.train, split.valid, split.test)
            ]
            assert (
                sum(map(len, participant_sets))
                == len(set.union(*participant_sets))
                == len(label_lists)
            )
            assert not {*table[group_by][list(split.outer_train)]} & {*table[group_by][split.test]}
            assert {*labels[split.train]} == {*labels[split.valid]} == {0, 1}
            if group_by == "participant" and fold_count != "leave_one_out":
                assert {*labels[split.test]} == {0, 1}


def test_folds_are_stratified_and_repeats_differ():
    table, labels = build_table([[0]] * 35 + [[1]] * 15)
    folds = Splitter(table, Validation(repeats=2), BinaryTarget()).make_folds("all", labels)
    assert {tuple(np.bincount(labels[fold.inner[0].test])) for fold in folds} == {(7, 3)}
    assert {len(fold.inner[0].valid) for fold in folds} == {8}
    assert len({frozenset(fold.inner[0].test) for fold in folds}) == 10


def test_too_few_participants_raises_with_a_fix():
    table, labels = build_table([[0]] * 20 + [[1]] * 4)
    with pytest.raises(
        InputError, match=r"4 participants with the rarer label, too few for 5 folds. Lower folds"
    ):
        Splitter(table, Validation(), BinaryTarget()).make_folds("all", labels)


def test_participant_at_two_sites_is_rejected():
    table, _ = build_table([[0, 1]] * 12)
    table.loc[0, "site"] = "elsewhere"
    with pytest.raises(InputError, match="p0 have more than one site"):
        Splitter(table, Validation(group_by="site"), BinaryTarget())


def test_labels_permute_within_paired_participants_and_otherwise_within_blocks():
    table, labels = build_table([[0, 1]] * 12 + [[0, 0]] * 12 + [[1, 1]] * 6)
    splitter = Splitter(table, Validation(permute_within="site"), BinaryTarget())
    draws = [splitter.permute_task_labels("all", labels, [seed]) for seed in range(40)]
    for permuted in draws:
        label_sums = permuted.reshape(-1, 2).sum(1)
        assert (label_sums[:12] == 1).all() and {*label_sums[12:]} == {0, 2}
        assert pd.Series(permuted - labels).groupby(table["site"]).sum().eq(0).all()
    assert np.ptp(draws, axis=0).all()


def test_varying_numeric_target_also_permutes_between_participants():
    table, _ = build_table([[0, 1]] * 20 + [[0, 1, 2]] * 10)
    ages = 20 + 2 * table["participant"].str[1:].to_numpy(float) + table["label"].to_numpy(int) / 2
    splitter = Splitter(table, Validation(), RegressionTarget())
    draws = [splitter.permute_task_labels("all", ages, [seed]) for seed in range(40)]
    for permuted in draws:
        assert sorted(permuted) == sorted(ages)
        assert pd.Series(permuted).groupby(table["participant"]).agg(np.ptp).max() == 1
    assert abs(np.mean([np.corrcoef(ages[:40], draw[:40])[0, 1] for draw in draws])) < 0.15
