"""chosen.yaml: a copy of the study with one configuration in place of each search."""

import json
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.results import FoldResult, Results
from brainmgf.planning.importance import is_numeric
from brainmgf.planning.outcome import select_best_candidate
from search_spaces.settings import find_inactive_settings

_HEADING = """\
One configuration for each searched variant, to report and to reuse. It was chosen on validation
scores alone, over all tasks and outer folds.
The unbiased score is the nested one in summary.csv, where each fold chose its own settings. These
were chosen on the whole cohort, so running this file on it again gives optimistic scores."""


def build_chosen_study(results: Results) -> tuple[list[str], dict[str, Any]] | None:
    """Return the file's comments and content, or None if a search is unfinished or there is none."""
    recommendations = recommend_settings(results)
    if not recommendations or any(
        variant.space and name not in recommendations for name, variant in results.variants.items()
    ):
        return None
    comments = _HEADING.splitlines()
    comments += ["Chosen on simulated data."] if results.manifest.simulated else []
    entries: dict[str, dict[str, Any]] = {}
    originals = {}
    for entry in results.study["variants"]:
        variant = results.variants[entry["name"]]
        selected = recommendations.get(variant.name, {})
        inactive = find_inactive_settings(variant.fixed | selected, len(variant.modalities))
        settings = {k: v for k, v in (variant.fixed | selected).items() if k not in inactive}
        identity = [entry["model"], variant.modalities, variant.tasks, sorted(settings.items())]
        unique_name = variant.name if variant.cell or not (selected or variant.compare_to) else ""
        original = entries.setdefault(
            json.dumps([identity, unique_name]),
            {k: v for k, v in (entry | selected).items() if k not in inactive},
        )
        if original["name"] != variant.name:  # a study may not contain duplicate variants
            originals[variant.name] = original["name"]
            comments.append(
                f"{json.dumps(variant.name)} is identical to {json.dumps(original['name'])}."
            )
    reference, validation = results.study["reference"], dict(results.study["validation"])
    validation |= {"permutations": 0, "permute_variants": None}
    overrides = {
        "name": f"{results.manifest.name[:190]}-chosen",  # for a separate results directory
        "variants": list(entries.values()),
        "reference": originals.get(reference, reference),
        "validation": validation,
    }
    return comments, overrides | {
        k: v for k, v in results.study.items() if k not in (*overrides, "search")
    }


def recommend_settings(results: Results) -> dict[str, dict[str, Any]]:
    """Return the selected settings of each variant whose search has ended in all its tasks."""
    recommendations = {}
    for name, variant in results.variants.items():
        rows = [row for row in results.rows if row[1] == name]
        if variant.space and all(map(results.is_complete, rows)):
            recommendations[name] = _select_settings(
                results, [fold for row in rows for fold in results.rows[row]]
            )
    return recommendations


def _select_settings(results: Results, folds: list[FoldResult]) -> dict[str, Any]:
    """Return a grid's best candidate over all folds, or else the medoid of the folds' selections."""
    search = results.manifest.search
    if search.method == "grid":
        by_candidate = zip(*(fold.candidates for fold in folds), strict=True)
        fits = [
            [fit for candidate in candidates for fit in candidate.fits]
            for candidates in by_candidate
        ]
        best_index = select_best_candidate(fits, results.outcomes, search.metric)
        if best_index is not None:
            return folds[0].candidates[best_index].settings
    return find_medoid([fold.candidates[fold.best_index or 0].settings for fold in folds])


def find_medoid(choices: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the choice nearest to the others: by rank for numbers, else by equality."""
    distances = np.zeros(len(choices))
    for name in dict.fromkeys(name for choice in choices for name in choice):
        values = [choice.get(name) for choice in choices]
        if is_numeric(values):
            ranks = pd.Series(values).rank(pct=True).to_numpy()
            distances += np.abs(ranks[:, None] - ranks).sum(1)
        else:
            texts = np.array(list(map(repr, values)))
            distances += (texts[:, None] != texts).sum(1) / 2  # on the scale of rank distances
    return choices[int(distances.argmin())]
