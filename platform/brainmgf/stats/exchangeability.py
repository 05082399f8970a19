"""Permute labels so that their dependence within participants and families is preserved."""

import numpy as np


def permute_labels(
    labels: np.ndarray,
    participants: np.ndarray,
    families: np.ndarray,
    blocks: np.ndarray,
    is_number: bool,
    seed: list[int],
) -> np.ndarray:
    """Return one permutation. Each array has an entry per recording, sorted by participant.

    Labels swap within a participant who has several, and between the participants who have one. A
    number such as age may differ little between visits and far more between participants, so those
    with equally many recordings also swap all their values. Nothing swaps across `blocks`.
    """
    rng, permuted = np.random.default_rng(seed), labels.copy()
    starts = np.flatnonzero(np.diff(participants, prepend=-1))
    sizes = np.diff(starts, append=len(labels))
    is_varied = np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)
    families, blocks = families[starts], blocks[starts]  # from here on, per participant
    is_related = np.bincount(families)[families] > 1

    for index in np.flatnonzero(is_varied):
        # Relatives may share the effect of a session, so they draw the same permutation.
        generator = (
            np.random.default_rng([*seed, 1 + families[index]]) if is_related[index] else rng
        )
        rows = slice(starts[index], starts[index] + sizes[index])
        permuted[rows] = _permute_within(labels[rows], generator)

    donors = np.arange(len(starts))  # the participant whose labels each one receives
    # Participants of one kind can swap labels.
    kinds = blocks * (sizes.max() + 1) + sizes * is_varied
    is_movable = ~is_varied | is_number
    for is_candidate in (~is_varied, is_varied & is_movable):
        for kind in np.unique(kinds[is_candidate]):
            members = np.flatnonzero((kinds == kind) & ~is_related)
            donors[members] = rng.permutation(members)
    if len(relatives := np.flatnonzero(is_related & is_movable)):
        constant_labels = np.where(is_varied, np.nan, labels[starts])[relatives]
        donors[relatives] = relatives[
            _permute_families(families[relatives], kinds[relatives], constant_labels, rng)
        ]
    offsets = np.arange(len(labels)) - starts.repeat(sizes)
    return permuted[starts[donors].repeat(sizes) + offsets * is_varied.repeat(sizes)]


def _permute_within(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    distinct, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if counts.min() == counts.max() > 1:  # runs of one session are alike, and keep one label
        return rng.permutation(distinct)[indices]
    return rng.permutation(labels)


def _permute_families(
    families: np.ndarray, kinds: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each participant's donor. `labels` is NaN for a participant who has several.

    Whole families swap with those of the same composition, and members swap within a family. So
    concordant and discordant families stay as frequent as they are.
    """
    order = np.lexsort((rng.random(len(families)), kinds, families))
    _, starts, sizes = np.unique(families[order], return_index=True, return_counts=True)
    donors, unmatched = np.arange(len(families)), dict[int, list[np.ndarray]]()
    for size in np.unique(sizes):
        members = order[starts[sizes == size, None] + np.arange(size)]  # [families, size]
        compositions = np.unique(kinds[members], axis=0, return_inverse=True)[1]
        for composition in range(compositions.max() + 1):
            matched = members[compositions == composition]
            receivers = np.take_along_axis(matched, np.lexsort((matched, kinds[matched])), 1)
            donors[receivers] = rng.permutation(matched)
            if len(matched) == 1 and np.ptp(labels[matched]) == np.ptp(kinds[matched]) == 0:
                unmatched.setdefault(kinds[matched[0, 0]], []).append(matched[0])
    # Families of a unique size would never move. Those that have one label swap that label.
    for group in unmatched.values():
        for receivers, donor in zip(group, rng.permutation([m[0] for m in group]), strict=True):
            donors[receivers] = donor
    return donors
