"""Stratified group k-fold assignment.

scikit-learn's StratifiedGroupKFold can leave a small cohort's fold without a label, and its
output changes between releases, which would invalidate every stored fit.
"""

import numpy as np


def assign_folds(
    strata: np.ndarray, groups: np.ndarray, fold_count: int, seed: list[int]
) -> np.ndarray:
    """Return each row's fold index.

    Groups are assigned greedily, large ones first, to the fold with the fewest rows of their strata.
    """
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    group_counts = np.zeros((len(group_ids), strata.max() + 1), int)
    np.add.at(group_counts, (group_indices, strata), 1)
    priorities = group_counts.sum(1) * np.random.default_rng(seed).uniform(1, 2, len(group_ids))
    fold_counts = np.zeros((fold_count, group_counts.shape[1]), int)
    group_folds = np.empty(len(group_ids), int)
    for group in np.argsort(-priorities):
        missing_strata = (fold_counts == 0) @ (group_counts[group] > 0).astype(int)
        fold = np.lexsort((fold_counts.sum(1), fold_counts @ group_counts[group], -missing_strata))[
            0
        ]
        group_folds[group] = fold
        fold_counts[fold] += group_counts[group]
    return group_folds[group_indices]
