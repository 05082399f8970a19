"""Main effects and interactions of the variants that `cross` generates."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.stats.estimates import Estimate, adjust_holm, estimate_difference
from brainmgf.stats.jackknife import Jackknife
from trainables.metrics import Metric

COLUMNS = ["task", "base", "kind", "factors", "contrast", "metric", "difference", "low", "high"]
COLUMNS += ["p", "p_adjusted"]
Cells = dict[tuple[str, ...], str]  # variant names, by their level of each factor


def build_effects_frame(results: Results) -> pd.DataFrame:
    """Return the effects of each factorial design whose variants are all complete."""
    factorials: dict[tuple[str, str, tuple[str, ...]], Cells] = defaultdict(dict)
    for task, name in results.rows:
        if cell := results.variants[name].cell:
            factorials[task, cell.of, tuple(cell.levels)][tuple(cell.levels.values())] = name
    rows = []
    for (task, base, factors), cells in factorials.items():
        table = pd.DataFrame(_estimate_effects(results, task, factors, cells))
        if len(table):
            table = table.assign(
                task=task, base=base, p_adjusted=adjust_holm(table["p"].to_numpy())
            )
            rows += table.to_dict("records")
    return pd.DataFrame(rows, columns=COLUMNS)


def estimate_contrast(scores: list[Jackknife], signs: np.ndarray, metric: Metric) -> Estimate:
    """Estimate the mean of the `scores` with sign 1 minus the mean of those with sign -1."""

    def average_scores(sign: int) -> Jackknife:
        group = [
            score for score, score_sign in zip(scores, signs, strict=True) if score_sign == sign
        ]
        value = float(np.mean([score.value for score in group]))
        leave_one_out_values = np.mean([score.leave_one_out_values for score in group], 0)
        return Jackknife(value, leave_one_out_values, group[0].contrast_count)

    return estimate_difference(average_scores(1), average_scores(-1), metric)


def _estimate_effects(
    results: Results, task: str, factors: tuple[str, ...], cells: Cells
) -> Iterator[dict[str, Any]]:
    levels = [list(dict.fromkeys(values)) for values in zip(*cells, strict=True)]
    is_complete = all(results.is_complete((task, name)) for name in cells.values())
    if not is_complete or len(cells) < math.prod(map(len, levels)):
        return
    metric = results.target.primary_metric
    cell_scores = [results.get_scores(task, name) for name in cells.values()]
    shared_rows = reduce(np.intersect1d, [scores.rows for scores in cell_scores])
    if not len(shared_rows):
        return
    jackknives = [
        scores.select_rows(shared_rows).compute_jackknife(metric) for scores in cell_scores
    ]
    design = np.array(list(cells))
    for order in range(1, len(factors) + 1):
        for factor_indices in combinations(range(len(factors)), order):
            for new_levels in product(*(levels[i][1:] for i in factor_indices)):
                changes = list(zip(factor_indices, new_levels, strict=True))
                signs = np.prod(
                    [
                        1 * (design[:, i] == level) - (design[:, i] == levels[i][0])
                        for i, level in changes
                    ],
                    0,
                )
                value, low, high, p = estimate_contrast(jackknives, signs, metric)
                scale = 2 ** (order - 1)  # from a difference of means to one of differences
                yield {
                    "kind": "main" if order == 1 else "interaction",
                    "factors": " x ".join(factors[i] for i in factor_indices),
                    "contrast": " × ".join(
                        f"{factors[i]} {levels[i][0]} to {level}" for i, level in changes
                    ),
                    "metric": results.target.primary_metric_name,
                    "difference": scale * value,
                    "low": scale * low,
                    "high": scale * high,
                    "p": p,
                }
