"""The contributions of edges, regions and networks to a model, and their stability over folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.analysis.frames import Frames, build_frame
from brainmgf.analysis.results import Results
from brainmgf.data.graphs.label_differences import decode_directions, sum_network_pairs
from brainmgf.report import prose
from brainmgf.report.answer import find_best_variants
from brainmgf.report.formats import Table
from brainmgf.tracking.manifest import Manifest, ModalityMetadata

# Stability is the fraction of folds that rank an item within this top fraction.
TOP_EDGE_FRACTION, TOP_REGION_FRACTION = 0.05, 0.1
_MAX_LISTED_EDGES, _MAX_LISTED_PAIRS = 100, 8
_KEY_COLUMNS = ["task", "variant", "modality"]


@dataclass
class Contributions:
    """Of one variant and modality. Frames are complete and descending; `a` and `b` are 0-based."""

    variant: str
    modality: str
    metadata: ModalityMetadata
    edges: pd.DataFrame
    regions: pd.DataFrame
    networks: pd.DataFrame  # pairs of networks; empty if the nodes are not assigned to networks


def compute_contributions(results: Results, task: str, name: str) -> list[Contributions]:
    """Return contributions per modality; none if the variant is incomplete or treats all edges alike."""
    if not results.is_complete((task, name)) or results.variants[name].model_spec.blind_to_edges:
        return []
    explanations = [results.read_explanations(fold) for fold in results.rows[task, name]]
    contributions = []
    for modality in results.variants[name].modalities:
        key = f"edges.{modality}"
        if all(fits and key in fits[0] for fits in explanations):
            by_fold = np.array(
                [np.mean([explanation[key] for explanation in fits], 0) for fits in explanations]
            )
            contributions.append(
                _summarise_modality(results.manifest, task, name, modality, by_fold)
            )
    return contributions


def select_explained_variant(results: Results, frames: Frames, task: str) -> str | None:
    """Return the answer's variant, or else the highest-scoring one that has edge contributions."""
    summary = frames["summary"][frames["summary"]["task"] == task]
    by_score = summary.sort_values(f"{results.target.primary_metric_name}_mean", ascending=False)[
        "variant"
    ]
    explained_names = {*frames["edges"]["variant"][frames["edges"]["task"] == task]}
    return next(
        (
            n
            for n in [*find_best_variants(results, frames, task), *by_score]
            if n in explained_names
        ),
        None,
    )


def build_contribution_frames(results: Results) -> Frames:
    rows: dict[str, list[Any]] = {"edges": [], "regions": [], "networks": []}
    for task, name in results.rows:
        for contributions in compute_contributions(results, task, name):
            key_columns = dict(zip(_KEY_COLUMNS, (task, name, contributions.modality), strict=True))
            tables = (
                contributions.edges.head(_MAX_LISTED_EDGES),
                contributions.regions,
                contributions.networks,
            )
            for records, table in zip(rows.values(), tables, strict=True):
                named_table = table.drop(columns=["a", "b"], errors="ignore")
                records += named_table.assign(**key_columns).to_dict("records")
    return {
        kind: build_frame(records, _KEY_COLUMNS)
        for kind, records in rows.items()
        if records or kind != "networks"
    }


def build_networks_table(results: Results, frames: Frames) -> Table:
    """Return the top pairs of networks of the variant from `select_explained_variant`."""
    cells = []
    for task in results.tasks if "networks" in frames else ():
        table, name = frames["networks"], select_explained_variant(results, frames, task)
        task_pairs = table[(table["task"] == task) & (table["variant"] == name)]
        top_pairs = task_pairs.groupby("modality", sort=False).head(_MAX_LISTED_PAIRS)
        # Give the largest contribution three significant digits.
        decimals = max(
            0, 2 - int(np.floor(np.log10(max([*top_pairs["contribution"].abs(), 1e-6]))))
        )
        cells += [
            [
                *(
                    task,
                    row["variant"],
                    row["modality"],
                    f"{row['network_a']} – {row['network_b']}",
                ),
                row["stronger_in"],
                f"{row['edges']:.0f}",
                f"{row['contribution']:z.{decimals}f} ± {row['sd']:.{decimals}f}",
                f"{row['stability']:.0%}",
            ]
            for row in top_pairs.to_dict("records")
        ]
    caption = (
        f"{prose.format_banner(results.manifest)}The pairs of networks that add most to "
        f"{results.target.report_terms.contrast}: the sum over their edges, mean ± SD over folds. "
        f"Larger networks have more edges to sum. Stability is the fraction of folds that rank the pair in "
        f"the top {TOP_REGION_FRACTION:.0%}. Stronger in: where the pair's mean connectivity is highest. "
        "networks.csv has every pair and variant."
    )
    header = ["Task", "Variant", "Modality", "Networks", "Stronger in"]
    header += ["Edges", "Contribution", "Stability"]
    return Table("Contributions by pair of networks", caption, header, cells, label_column_count=5)


def list_direction_names(manifest: Manifest) -> list[str]:
    """Return the possible values of `stronger_in`."""
    target_name = prose.get_target_name(manifest).removeprefix("the ")
    return manifest.labels or [f"lower {target_name}", f"higher {target_name}"]


def _summarise_modality(
    manifest: Manifest, task: str, variant: str, modality: str, by_fold: np.ndarray
) -> Contributions:
    metadata = manifest.modalities[modality]
    names, networks = np.array(metadata.node_names, object), metadata.node_networks
    node_networks = np.array(networks or [""] * metadata.nodes, object)
    directions: list[Any] = [""] * 3  # release 0.1.0 did not record it
    if packed := manifest.directions.get(task, {}).get(modality):
        direction_names = np.array([*list_direction_names(manifest), ""], object)
        directions = [
            direction_names.take(direction, mode="clip")
            for direction in decode_directions(packed, metadata.nodes)
        ]
    a, b = np.triu_indices(metadata.nodes, 1)
    edges = _rank_contributions(
        {"a": a, "b": b, "node_a": names[a], "node_b": names[b]},
        by_fold[:, a, b],
        TOP_EDGE_FRACTION,
        {
            "network_a": node_networks[a],
            "network_b": node_networks[b],
            "stronger_in": directions[0],
        },
    )
    regions = _rank_contributions(
        {"a": range(metadata.nodes), "node": names},
        by_fold.sum(2) / 2,
        TOP_REGION_FRACTION,
        {"network": node_networks, "stronger_in": directions[1]},
    )
    pairs = _rank_network_pairs(networks, by_fold, directions[2]) if networks else pd.DataFrame()
    return Contributions(variant, modality, metadata, edges, regions, pairs)


def _rank_network_pairs(networks: list[str], by_fold: np.ndarray, directions: Any) -> pd.DataFrame:
    names = np.array([*dict.fromkeys(networks)], object)
    a, b = np.triu_indices(len(names))
    counts = sum_network_pairs(1 - np.eye(len(networks)), networks).astype(int)
    pairs = _rank_contributions(
        {"a": a, "b": b, "network_a": names[a], "network_b": names[b]},
        sum_network_pairs(by_fold, networks),
        TOP_REGION_FRACTION,
        {"edges": counts, "stronger_in": directions},
    )
    return pairs[pairs["edges"] > 0]  # a network of one node has no edge within it


def _rank_contributions(
    leading_columns: dict[str, Any],
    by_fold: np.ndarray,
    top_fraction: float,
    trailing_columns: dict[str, Any],
) -> pd.DataFrame:
    is_top = (by_fold >= np.quantile(by_fold, 1 - top_fraction, axis=1, keepdims=True)) & (
        by_fold > 0
    )
    moments = {"contribution": by_fold.mean(0), "sd": by_fold.std(0, ddof=1)}
    table = pd.DataFrame(
        leading_columns | moments | {"stability": is_top.mean(0)} | trailing_columns
    )
    return table.sort_values("contribution", ascending=False, kind="stable")
