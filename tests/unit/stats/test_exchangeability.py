import itertools
from collections import Counter

import numpy as np
from scipy.stats import chisquare

from brainmgf.stats.exchangeability import permute_labels


def draw_permutations(labels, families, count, participants=None, blocks=None, is_number=False):
    participants = np.arange(len(labels)) if participants is None else np.array(participants)
    blocks = np.zeros(len(labels), int) if blocks is None else np.array(blocks)
    design = np.array(labels), participants, np.array(families), blocks, is_number
    return np.array([permute_labels(*design, [seed]) for seed in range(count)])


def test_permutations_are_uniform_over_the_family_preserving_group():
    """Two pairs and two singletons, with a distinct value each: 2 * 2 * 2 * 2 permutations."""
    draws = draw_permutations(range(6), [0, 0, 1, 1, 2, 3], 800)
    expected = {
        (*first, *second, *singletons)
        for pairs in itertools.permutations([(0, 1), (2, 3)])
        for first, second in itertools.product(*map(itertools.permutations, pairs))
        for singletons in itertools.permutations((4, 5))
    }
    counts = Counter(map(tuple, draws.tolist()))
    assert counts.keys() == expected
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_concordant_families_of_unique_sizes_swap_their_label():
    families = np.repeat(range(4), [2, 3, 4, 5])
    draws = draw_permutations(families % 2, families, 60)
    assert all(len({*zip(families, draw, strict=True)}) == 4 for draw in draws)
    assert len({*map(tuple, draws)}) == 6


def test_relatives_in_different_blocks_keep_each_blocks_labels():
    blocks = np.array([0, 1, 1, 0, 0, 0, 0, 0, 1, 1])
    draws = draw_permutations(range(10), np.arange(10) // 2, 40, blocks=blocks)
    assert (blocks[draws] == blocks).all()
    assert (draws[:, ::2] // 2 == draws[:, 1::2] // 2).all()
    assert np.ptp(draws, axis=0).all()


def test_relatives_with_both_labels_swap_together():
    rows = np.arange(16)
    draws = draw_permutations(rows % 2, rows // 4, 100, participants=rows // 2).reshape(-1, 4, 2, 2)
    assert (draws.sum(3) == 1).all()
    assert (draws[:, :, 0] == draws[:, :, 1]).all()
    assert len(np.unique(draws, axis=0)) == 16


def test_visits_of_a_number_move_with_participant_and_family():
    rows = np.arange(16)
    draws = draw_permutations(rows, rows // 4, 40, participants=rows // 2, is_number=True)
    assert (np.sort(draws) == rows).all()
    assert not np.ptp(draws.reshape(-1, 2) // 2, axis=1).any()
    assert not np.ptp(draws.reshape(-1, 4) // 4, axis=1).any()
    assert {*draws[:, 0] // 4} == {0, 1, 2, 3}
