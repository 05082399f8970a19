"""Sentences about the confound test and about differences between sites."""

from collections.abc import Iterator

import pandas as pd

from brainmgf.analysis.results import Results
from brainmgf.data.table.column_types import SITE_NAME
from brainmgf.errors import format_truncated_list
from brainmgf.report import prose
from brainmgf.stats.confounds import JointTest
from brainmgf.stats.estimates import ALPHA
from brainmgf.stats.heterogeneity import compare_groups
from brainmgf.stats.selection import MAX_P_PRODUCT, MAX_TARGET_P
from brainmgf.tracking.manifest import Manifest

_MAX_LISTED = 6


def describe_joint_test(rows: pd.DataFrame, variant: str) -> str:
    """Return the sentence for one variant's `rows` of confounds.csv."""
    if rows.empty:
        return ""
    names = list(rows["column"])
    joint = JointTest(names, *rows[["partial_r", "joint_p"]].iloc[0])
    first, *others = names
    other_names = (
        prose.format_list(others)
        if 0 < len(others) <= _MAX_LISTED
        else format_truncated_list(others, _MAX_LISTED)
    )
    addition = f", as {'do' if others[1:] else 'does'} {other_names}" if others else ""
    predicate, pronoun = f"predicts the label{addition}", "them together" if others else "it"
    if pd.isna(joint.p):
        return f"{first} {predicate}, and the cohort is too small for a test given {pronoun}."
    statistics = f"partial r = {joint.partial_r:z.2f}"
    if joint.partial_r > 0:  # the p of a negative correlation is no evidence of an effect
        statistics += f", p {prose.format_p_value(joint.p, '= ')}"
    if not joint.is_confounded:
        return f"{first} also {predicate}, but the effect holds given {pronoun} ({statistics})."
    return (
        f"{first} {predicate}, and given {pronoun} no effect was detected for {variant} "
        f"({statistics})."
    )


def describe_confound_methods(manifest: Manifest, rows: pd.DataFrame) -> Iterator[str]:
    """Yield the sentences of the methods text, given all `rows` of confounds.csv."""
    if not (names := dict.fromkeys(scored.column for scored in manifest.column_scores)):
        return
    yield (
        f"As possible confounds, we considered {prose.format_list(names)}. A model was reported as "
        "confounded if one of them determined the target. For a model that seemed above chance, their main effects, "
        "nonlinear terms and pairwise interactions were selected stepwise, by their association "
        f"with the target (p < {MAX_TARGET_P}) and with the model's logits given the target "
        f"(product of the two p-values < {MAX_P_PRODUCT})."
    )
    if rows.empty:
        yield "No term was selected."
        return
    yield (
        f"The target was predicted by {prose.format_list(rows['column'].unique())}. Logits and target were "
        "regressed on the selected terms jointly, and the model was reported as confounded unless the "
        f"residuals' covariance exceeded zero (Shah and Peters 2020; two-sided p < {ALPHA}, with a doubled "
        f"variance over {prose.get_unit_name(manifest.ground_truth)})."
    )


def describe_site_differences(results: Results, task: str, variant: str) -> str:
    """Return a sentence if the variant's score differs between sites, or is not shown at each."""
    recordings, group_by = results.recordings, results.manifest.validation.group_by
    metric, scores = results.target.primary_metric, results.get_scores(task, variant)
    comparisons = {
        name: result
        for name in recordings.columns.difference(["participant", "label", "task"], sort=False)
        if (SITE_NAME.fullmatch(name) or name == group_by)
        and name not in results.manifest.data.outcomes
        and (result := compare_groups(scores, recordings[name].to_numpy(str)))
    }
    if not comparisons:
        return ""
    name, result = min(comparisons.items(), key=lambda item: item[1].p)
    p = min(1, result.p * len(comparisons))
    ordered = sorted(result.estimates.items(), key=lambda item: item[1].value)
    unit = "%" if metric.is_percentage else ""
    lowest, highest = (
        f"{metric.format_value(estimate.value)}{unit} at {site or '(empty)'}"
        for site, estimate in (ordered[0], ordered[-1])
    )
    uncertain_sites = [
        site for site, estimate in ordered if not estimate.low > results.target.chance_level
    ]
    if p < ALPHA:
        p_text = prose.format_p_value(p, "= ")
        sentence = f"Its score differs by {name} (p {p_text}), from {lowest} to {highest}."
    elif uncertain_sites and name != group_by:
        sentence = (
            f"By {name}, its score runs from {lowest} to {highest}, and no effect was detected at "
            f"{format_truncated_list(uncertain_sites, 3)} alone."
        )
    else:
        return ""
    advice = f" It may not hold at a new {name}: test that with `group_by: {name}`."
    return sentence if name == group_by else sentence + advice
