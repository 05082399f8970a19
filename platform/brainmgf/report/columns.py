"""Sentences about the cohort table's columns and families."""

from collections.abc import Iterator

import numpy as np

from brainmgf.data.table.clusters import Cluster
from brainmgf.data.table.schema import ColumnSpec
from brainmgf.errors import format_truncated_list
from brainmgf.tracking.manifest import Manifest

_ROLE_DESCRIPTIONS = {
    "confound": "tested as a confound",
    "covariate": "covariate, tested as a confound",
    "group": "groups the splits or permutations, tested as a confound",
    "outcome": "outcome, not tested as a confound",
    "ignored": "not tested as a confound",
}


def describe_column(spec: ColumnSpec) -> str:
    """Return the column's line in `check`."""
    parts = [f"{spec.name}: {spec.type}, {_ROLE_DESCRIPTIONS.get(spec.role, spec.role)}"]
    if spec.is_numeric and spec.decimal == ",":
        parts.append("decimal comma")
    if spec.is_numeric and spec.bound_count:
        parts.append(f"cells with a bound (+, < or >), read as that bound: {spec.bound_count}")
    if spec.missing_codes:
        parts.append(
            f"read as missing: {format_truncated_list(f'{code:g}' for code in spec.missing_codes)}"
        )
    if spec.type in ("number", "date") and spec.unreadable_count:
        parts.append(f"cells with other text, read as missing: {spec.unreadable_count}")
    if spec.type == "text" and spec.role == "ignored":
        parts.append("to test it, give it a type under data.columns")
    return "; ".join(parts)


def describe_cluster(cluster: Cluster) -> str:
    return (
        f"{cluster.column} puts {cluster.participant_count} participants into {cluster.group_count} "
        "small groups whose members tend to share a label. If they are relatives or otherwise "
        f"dependent, the score can be inflated: set `data: {{family_from: {cluster.column}}}`."
    )


def describe_column_warnings(manifest: Manifest) -> str:
    """Return the answer's warnings about undeclared families and untested columns."""
    sentences = [*map(describe_cluster, manifest.clusters)]
    specs = manifest.column_specs
    if names := [spec.name for spec in specs if (spec.type, spec.role) == ("text", "ignored")]:
        sentences.append(
            f"Free text, not tested as a confound: {format_truncated_list(names, 20)}."
        )
    return " ".join(sentences)


def describe_families(manifest: Manifest) -> Iterator[str]:
    """Yield the sentences of the methods text."""
    ground_truth = manifest.ground_truth
    if ground_truth.families is None:
        return
    sizes = np.bincount(
        ground_truth.families[np.unique(ground_truth.participant_ids, return_index=True)[1]]
    )
    yield (
        f"By the column {manifest.data.family_from}, {sizes[sizes > 1].sum()} participants belonged "
        f"to {(sizes > 1).sum()} families of up to {sizes.max()}. The independent unit was the "
        "family, or the participant if they had no relative in the cohort."
    )
    if manifest.validation.group_by:
        yield "No outer or inner split divided a family."
    if manifest.permutations:
        yield (
            "Permutations exchanged labels between whole families of the same size, and between "
            "the members of a family."
        )
