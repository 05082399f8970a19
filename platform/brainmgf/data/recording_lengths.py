"""Reject a cohort in which recording length predicts the target."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.loader import Cohort
from trainables.metrics import compute_auc, compute_chance_auc_error

_MAX_LENGTH_RATIO, _MIN_CONFOUNDING_AUC = 1.25, 0.75


def check_recording_lengths(cohort: Cohort) -> list[str]:
    """Return an error for each modality whose recording lengths are associated with the target.

    A short recording has noisier correlations, and a model can score on that alone.
    """
    errors = []
    for modality, graphs_by_row in cohort.graphs.items():
        is_present = np.isin(cohort.rows, list(graphs_by_row))
        graphs = [graphs_by_row[row] for row in cohort.rows if row in graphs_by_row]
        lengths = np.array([graph.length or 1 for graph in graphs])
        tasks = cohort.table["task"].to_numpy()[is_present]
        differences = (
            (names, mean_lengths, length_auc)
            for task in cohort.index.tasks
            for names, group_codes in _iterate_contrasts(
                cohort, cohort.labels[is_present], tasks == task
            )
            for mean_lengths, length_auc in _find_length_differences(
                lengths[group_codes >= 0], group_codes[group_codes >= 0]
            )
        )
        if difference := next(differences, None):
            names, mean_lengths, length_auc = difference
            unit = "samples" if graphs[0].kind == "series" else "s"
            errors.append(
                f"data.modalities.{modality}: recordings {names[0]} last about {mean_lengths[0]:.0f} "
                f"{unit} and those {names[1]} {mean_lengths[1]:.0f} {unit}, so a model could score on "
                f"length alone (AUC {length_auc:.2f}). "
                + _suggest_fix(graphs, cohort.index.get_options(modality))
            )
    return errors


def _iterate_contrasts(
    cohort: Cohort, y_true: np.ndarray, mask: np.ndarray
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield pairs of groups within `mask`: their names, and a code per row (0, 1, or -1 if neither)."""
    if y_true.dtype.kind == "f":
        low, high = np.quantile(y_true[mask], [1 / 3, 2 / 3]) if mask.any() else (0, 0)
        names = [f"with a label up to {low:g}", f"with one over {high:g}"]
        yield names, np.select([~mask, y_true <= low, y_true > high], [-1, 0, 1], -1)
        return
    for pair in itertools.combinations(np.unique(y_true[mask]), 2):
        names = [f"labelled {cohort.index.labels[label]}" for label in pair]
        yield names, np.select([~mask, y_true == pair[0], y_true == pair[1]], [-1, 0, 1], -1)


def _find_length_differences(
    lengths: np.ndarray, group_codes: np.ndarray
) -> Iterator[tuple[list[float], float]]:
    """Yield both groups' geometric mean lengths and the AUC of length, if they exceed the limits."""
    if len({*group_codes}) < 2:
        return
    length_auc = float(max(compute_auc(group_codes, lengths), compute_auc(group_codes, -lengths)))
    mean_lengths = [np.exp(np.log(lengths[group_codes == value]).mean()) for value in (0, 1)]
    # In a small cohort lengths differ by chance, so the AUC must exceed three standard errors.
    is_significant = length_auc >= min(
        0.95, max(_MIN_CONFOUNDING_AUC, 0.5 + 3 * compute_chance_auc_error(group_codes))
    )
    if is_significant and max(mean_lengths) > _MAX_LENGTH_RATIO * min(mean_lengths):
        yield mean_lengths, length_auc


def _suggest_fix(graphs: list[Connectome], options: Modality) -> str:
    """Suggest `crop`, or `duration` if a crop would include unequal amounts of excluded signal."""
    min_length = min(graph.length or 1 for graph in graphs)
    min_length = math.floor(min_length) or min_length
    if any(graph.unbroken is not None and graph.unbroken < min_length for graph in graphs):
        return (
            f"Set `duration: {min_length:g}` there, to use that much of each after bad spans and "
            "scrubbed volumes are left out."
        )
    start = (options.crop or [0])[0] or 0
    return f"Set `crop: [{start:g}, {start + min_length:g}]` there to make them equal."
