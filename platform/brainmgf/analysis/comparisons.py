"""Paired differences between variants, Holm-adjusted within each `Question`."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.analysis.verdicts import Finding
from brainmgf.stats.estimates import adjust_holm, estimate_difference
from brainmgf.stats.jackknife import Jackknife
from brainmgf.tracking.manifest import VariantMetadata

COLUMNS = ["task", "variant", "reference", "metric", "difference", "low", "high", "p"]
COLUMNS += ["p_adjusted", "question", "people"]


class QuestionKind(StrEnum):
    """Each value is the template of the column `question`."""

    CHANCE = "against chance"
    ABLATION = "ablation {}"
    SINGLE_MODALITY = "ablation {} of {}"
    CONTROLS = "controls against {}"
    ABLATIONS = "ablations against {}"
    MODELS = "models against {}"


@dataclass(frozen=True)
class Question:
    """Identifies a Holm family: the comparisons that are adjusted together, per metric."""

    kind: QuestionKind
    subjects: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.kind.format(*self.subjects)


def build_comparison_rows(
    results: Results, task: str, findings: dict[str, Finding]
) -> list[dict[str, Any]]:
    target, pairs = results.target, _list_pairs(results, task)

    @cache
    def compute_jackknife(name: str, metric_name: str, row_bytes: bytes) -> Jackknife:
        scores, shared_rows = results.get_scores(task, name), np.frombuffer(row_bytes, int)
        subset = scores if len(shared_rows) == len(scores.rows) else scores.select_rows(shared_rows)
        return subset.compute_jackknife(target.metrics[metric_name])

    rows: list[dict[str, Any]] = []
    families: dict[tuple[Question, str], list[dict[str, Any]]] = {}
    for (name, reference), question in pairs.items():
        if name not in findings or reference not in findings:
            continue
        shared_rows = np.intersect1d(
            results.get_scores(task, name).rows, results.get_scores(task, reference).rows
        )
        for metric_name, metric in target.metrics.items() if len(shared_rows) else ():
            row: dict[str, Any] = {"task": task, "variant": name, "reference": reference}
            row["metric"] = metric_name
            if question.kind is QuestionKind.CHANCE and metric_name == target.primary_metric_name:
                # This is the score's own test, which is already adjusted.
                test = findings[name].estimate.subtract_constant(target.chance_level)
                row["p_adjusted"] = findings[name].p_adjusted
            else:
                jackknives = (
                    compute_jackknife(compared, metric_name, shared_rows.tobytes())
                    for compared in (name, reference)
                )
                test = estimate_difference(next(jackknives), next(jackknives), metric)
                families.setdefault((question, metric_name), []).append(row)
            row |= dict(zip(COLUMNS[4:8], test, strict=True))
            row |= {
                "question": str(question),
                "people": len({*results.ground_truth.participant_ids[shared_rows]}),
            }
            rows.append(row)
    for family in families.values():
        for row, p in zip(family, adjust_holm(np.array([row["p"] for row in family])), strict=True):
            row["p_adjusted"] = p
    return rows


def find_comparison(
    comparisons: pd.DataFrame, variant: str, reference: str
) -> dict[str, Any] | None:
    """Return `variant` minus `reference`, in whichever order `comparisons` lists the pair.

    `comparisons` must hold one task and one metric.
    """
    for row in comparisons.to_dict("records"):
        if (row["variant"], row["reference"]) == (variant, reference):
            return row
        if (row["variant"], row["reference"]) == (reference, variant):
            negated = {"difference": -row["difference"], "low": -row["high"], "high": -row["low"]}
            return row | negated
    return None


def find_single_modality_variants(results: Results, task: str, name: str) -> list[str]:
    """Return the variants that equal the variant `name` restricted to one modality."""
    fused = results.variants[name]
    return [
        other.name
        for other in results.variants.values()
        if task in other.tasks
        and len(other.modalities) == 1 < len(fused.modalities)
        and other.modalities[0] in fused.modalities
        and other.model == fused.model
        and other.fixed.items() <= fused.fixed.items()
    ]


def _list_pairs(results: Results, task: str) -> dict[tuple[str, str], Question]:
    """Return each (variant, reference) pair once, with the first `Question` that includes it."""
    variants = [variant for variant in results.variants.values() if task in variant.tasks]
    names, pairs = [variant.name for variant in variants], dict[tuple[str, str], Question]()

    def add_pair(name: str, reference: str | None, kind: QuestionKind, *subjects: str) -> None:
        if reference in names and name != reference and (reference, name) not in pairs:
            pairs.setdefault((name, str(reference)), Question(kind, subjects))

    for chance in (variant.name for variant in variants if variant.model_spec.role == "chance"):
        for name in names:
            add_pair(name, chance, QuestionKind.CHANCE)
    for variant in variants:
        add_pair(variant.name, variant.compare_to, QuestionKind.ABLATION, _get_group(variant))
    for name in names:
        for single in find_single_modality_variants(results, task, name):
            add_pair(single, name, QuestionKind.SINGLE_MODALITY, single, name)
    controls = [variant.name for variant in variants if variant.model_spec.role == "control"]
    for reference in filter(None, [*controls, results.manifest.reference]):
        for name in names:
            if name in controls:
                add_pair(name, reference, QuestionKind.CONTROLS, reference)
            elif results.is_ablation(task, name):
                add_pair(name, reference, QuestionKind.ABLATIONS, reference)
            else:
                add_pair(name, reference, QuestionKind.MODELS, reference)
    return dict(sorted(pairs.items(), key=lambda pair: names.index(pair[0][0])))


def _get_group(variant: VariantMetadata) -> str:
    """Return the variant's factorial design, its ablation group, or else its name."""
    if variant.cell:
        return f"{variant.cell.of}[{','.join(variant.cell.levels)}]"
    return variant.ablation_group or variant.name
