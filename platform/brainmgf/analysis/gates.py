"""The gate weight of each modality, and the decrease in score without that modality."""

import math
from typing import Any

import numpy as np

from brainmgf.analysis.results import Results

_MAX_EXACT_SAMPLE_SIZE = 13


def build_gate_rows(results: Results) -> list[dict[str, Any]]:
    """Return a row per fold and modality. Weights are of recordings that have every modality.

    In other recordings the weights follow from which modalities are missing.
    """
    rows, target = [], results.target
    for fold in (fold for fold in results.folds if fold.selected_fits):
        gates, y_true = results.average_gates(fold), results.ground_truth.values[fold.split.test]
        explanations = results.read_explanations(fold) if gates else []
        incomplete_rows = [row for m in gates for row in results.manifest.modalities[m].lacking]
        has_all_modalities = ~np.isin(fold.split.test, incomplete_rows)
        for modality in gates if has_all_modalities.any() else ():
            alpha, score_decrease = gates[modality][has_all_modalities], math.nan
            if explanations:
                ablated_predictions = np.mean(
                    [explanation[f"without.{modality}"] for explanation in explanations], 0
                )
                full_score = target.compute_score(y_true, results.average_predictions(fold))
                score_decrease = full_score - target.compute_score(y_true, ablated_predictions)
            moments = {
                "mean": alpha.mean(),
                "sd": alpha.std(ddof=1) if len(alpha) > 1 else math.nan,
            }
            tests = {
                "p": compute_wilcoxon_p(alpha, 1 / len(gates)),
                f"{target.primary_metric_name}_lost": score_decrease,
            }
            rows.append(fold.key_columns | {"modality": modality} | moments | tests)
    return rows


def compute_wilcoxon_p(alpha: np.ndarray, uniform_weight: float) -> float:
    """Return the signed-rank p of `alpha` against `uniform_weight`.

    A constant `alpha` is a single observation, and gives NaN.
    """
    if np.ptp(alpha) < 1e-9:
        return math.nan
    from scipy.stats import rankdata, wilcoxon

    differences = alpha - uniform_weight
    if len(differences) > _MAX_EXACT_SAMPLE_SIZE:
        return float(wilcoxon(differences).pvalue)
    # SciPy also enumerates all sign assignments here, but takes a second if two weights tie.
    differences = differences[differences != 0]
    ranks, sums = rankdata(np.abs(differences)), np.zeros(1)
    for rank in ranks:
        sums = np.concatenate([sums + rank, sums - rank])
    return float(np.mean(np.abs(sums) >= abs(np.sign(differences) @ ranks)))
