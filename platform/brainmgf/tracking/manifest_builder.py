"""Build the manifest's sections from a study's design, its searches and the machine."""

import contextlib
import os
import platform
import subprocess
from collections import Counter
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from brainmgf.data.graphs.features import FeatureProfile
from brainmgf.data.graphs.label_differences import encode_directions
from brainmgf.data.graphs.montages import get_references
from brainmgf.data.graphs.node_labels import load_node_table
from brainmgf.data.graphs.profiles import Profile, compute_fingerprints, sample_edges
from brainmgf.data.loader import Cohort
from brainmgf.data.table.clusters import find_clusters
from brainmgf.data.table.covariates import count_unseen_categories
from brainmgf.data.table.exclusions import REASON_COLUMN, describe_row
from brainmgf.execution.versions import PACKAGES, get_versions
from brainmgf.planning.confound_columns import (
    build_confound_columns,
    compute_column_score,
    get_category_names,
)
from brainmgf.planning.design import Design
from brainmgf.planning.plan import Plan
from brainmgf.planning.splits import Fold
from brainmgf.tracking.directory_metadata import FORMAT_VERSION
from brainmgf.tracking.manifest import ModalityMetadata
from brainmgf.tracking.study_file import dump_study_with_defaults
from brainmgf.utils.files import compute_digest


def describe_design(design: Design) -> dict[str, Any]:
    """Return the design's manifest fields. Split indices refer to `recordings`."""
    cohort, cohort_index, ground_truth = design.cohort, design.cohort.index, design.ground_truth
    columns = build_confound_columns(cohort, ground_truth)
    modalities = {m: _describe_modality(design, m) for m in cohort.graphs}
    return {
        "format": FORMAT_VERSION,
        "pooling_version": 2,
        "study": dump_study_with_defaults(design),
        "simulated": any(cohort.get_first_graph(m).simulated for m in cohort.graphs),
        "smoke": design.smoke,
        "recordings": cohort.table[list_stored_columns(design)]
        .reset_index(names="row")
        .to_dict("records"),
        "left_out": [
            {"row": int(row), "recording": describe_row(cells), "reason": cells[REASON_COLUMN]}
            for row, cells in cohort.list_exclusions().iterrows()
        ],
        "notes": [
            {"row": -1, "recording": "cohort", "modality": "tables", "note": note}
            for note in cohort_index.notes
        ]
        + [
            {
                "row": int(row),
                "recording": cohort_index.describe_row(row),
                "modality": m,
                "note": note,
            }
            for m, graphs in cohort.graphs.items()
            for row in cohort.rows
            for note in (
                graphs[row].notes if row in graphs else [cohort.missing_modalities[m, row]]
            )
        ],
        "modalities": modalities,
        "directions": {
            task: _describe_directions(design, task, modalities) for task in design.tasks
        },
        "covariates": _describe_covariates(design),
        "columns": {
            c.name: {"strata": c.strata.tolist(), "ordered": c.ordered, "centres": list(c.centres)}
            for c in columns
        },
        "column_specs": [
            spec.model_dump(exclude={"ambiguity"}) for spec in cohort_index.schema.values()
        ],
        "families": None if ground_truth.families is None else ground_truth.families.tolist(),
        "clusters": [
            c.model_dump() for c in find_clusters(cohort.table, cohort_index.schema, ground_truth)
        ],
        "column_scores": [
            {"task": task, "column": c.name, "auc": compute_column_score(c, ground_truth, folds)}
            for task in design.tasks
            for folds in [[fold for fold in design.folds if fold.task == task]]
            for c in columns
        ],
        "folds": [
            {
                "task": fold.task,
                "repeat": fold.repeat,
                "fold": fold.number,
                "held_out": fold.held_out,
                "test": fold.inner[0].test.tolist(),
                "only": fold.only,
                "inner": [
                    {"train": s.train.tolist(), "valid": s.valid.tolist()} for s in fold.inner
                ],
            }
            for fold in _list_all_folds(design)
        ],
        "variants": [
            {
                "name": v.name,
                "model": v.model.identity[0],
                "version": v.model.version,
                "source": v.model.source and asdict(v.model.source),
                "modalities": v.modalities,
                "tasks": v.tasks,
                "compare_to": v.compare_to,
                "whole_side": v.model.whole_side,
                "cell": v.cell and v.cell.model_dump(),
                "ablation_group": v.ablation_group,
                "fixed": v.fixed_settings,
                "space": {k: d.model_dump(exclude_defaults=True) for k, d in v.space.items()},
            }
            for v in design.variants
        ],
    }


def describe_searches(plan: Plan) -> list[dict[str, Any]]:
    """Return the candidates so far and their searched settings, per variant and outer fold."""
    fold_indices = {id(fold): i for i, fold in enumerate(_list_all_folds(plan.design))}
    return [
        {
            "key": search.key,
            "variant": search.variant.name,
            "fold": fold_indices[id(search.fold)],
            "open": search.is_open,
            "untuned": search.default_index,
            "candidates": [
                {
                    "settings": {
                        k: v for k, v in fits[0].settings.items() if k in search.variant.space
                    },
                    "fits": [fit.id for fit in fits],
                }
                for fits in search.candidates
            ],
        }
        for search in plan.searches
    ]


def collect_provenance(study_directory: Path) -> dict[str, Any]:
    libraries = [*PACKAGES, "ray", "mlflow", "optuna", "pandas", "mne", "nilearn"]
    processor = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        "packages": get_versions(libraries),
        "commit": _get_git_commit(Path(__file__).parent),
        "study_commit": _get_git_commit(study_directory),
        "hardware": f"{processor}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}",
    }


def list_stored_columns(design: Design) -> list[str]:
    """Return the columns to store: categories such as site, but no names, dates or free text."""
    return ["participant", "label", "task", *get_category_names(design.cohort)]


def _describe_covariates(design: Design) -> list[dict[str, Any]]:
    values, splits = design.cohort.covariates, [fold.inner[0] for fold in design.folds]
    covariates = count_unseen_categories(design.covariates, values, splits) if values else []
    return [covariate.model_dump() for covariate in covariates]


def _list_all_folds(design: Design) -> list[Fold]:
    """Return the study's folds, followed by the variants' modality-filtered folds."""
    variant_folds = [
        fold for variant in design.variants for fold in design.get_variant_folds(variant)
    ]
    return list({id(fold): fold for fold in design.folds + variant_folds}.values())


def _describe_modality(design: Design, modality: str) -> dict[str, Any]:
    cohort = design.cohort
    graphs = [cohort.graphs[modality][row] for row in cohort.rows if row in cohort.graphs[modality]]
    first_graph = next((graph for graph in graphs if graph.names), graphs[0])
    lengths = [graph.length for graph in graphs if graph.length]
    node_table = load_node_table(cohort, modality)
    return {
        "kind": first_graph.kind,
        "matrix": first_graph.is_matrix,
        "nodes": first_graph.node_count,
        "bands": first_graph.bands,
        "names": first_graph.names,
        "given_names": node_table and node_table.names,
        "networks": node_table and node_table.networks,
        "positions": first_graph.positions or (node_table and node_table.positions),
        "lengths": [min(lengths), max(lengths)] if lengths else None,
        "steps": first_graph.steps,
        "scale": first_graph.scale,
        "confounds": first_graph.confounds,
        "lacking": np.flatnonzero(~cohort.get_presence_mask(modality)).tolist(),
        "dropped": Counter(channel.strip() for graph in graphs for channel in graph.dropped),
        "options": cohort.index.get_options(modality).model_dump(
            exclude_defaults=True, exclude={"names"}
        ),
        "digest": compute_digest(sorted(cohort.list_graph_ids(modality))),
    } | build_modality_profile(cohort, modality)


def build_modality_profile(cohort: Cohort, modality: str) -> dict[str, Any]:
    """Return the profiles, fingerprints and EEG references that new recordings are checked against."""
    cohort_index, graphs = cohort.index, cohort.graphs[modality]
    rows = [row for row in cohort.rows if row in graphs]
    first_graph, features = graphs[rows[0]], {}
    if first_graph.bands or first_graph.vector is not None:
        features["feature_profile"] = FeatureProfile.from_graphs(
            graphs[r] for r in rows
        ).model_dump()
    if first_graph.vector is not None:  # a fingerprint of a short vector would disclose it
        return features
    edges, references = sample_edges([graphs[row].pearson for row in rows]), dict[str, str]()
    for row in rows:
        if graphs[row].kind == "eeg" and (path := cohort_index.get_path(row, modality)):
            references |= get_references(graphs[row], path, cohort_index.get_options(modality))
    return features | {
        "profile": Profile.from_edges(edges).model_dump(),
        "fingerprints": compute_fingerprints(edges),
        "references": references,
    }


def _describe_directions(design: Design, task: str, modalities: dict[str, Any]) -> dict[str, str]:
    cohort, ground_truth, directions = design.cohort, design.ground_truth, {}
    for modality, metadata in modalities.items():
        indices = np.flatnonzero(
            (cohort.table["task"] == task) & cohort.get_presence_mask(modality)
        )
        if design.study.report and len(indices) and metadata["kind"] != "features":
            matrices = (cohort.graphs[modality][cohort.rows[i]].pearson for i in indices)
            networks = ModalityMetadata.model_validate(metadata).node_networks
            directions[modality] = encode_directions(
                matrices, ground_truth.values[indices], ground_truth.target, networks
            )
    return directions


def _get_git_commit(directory: Path) -> str | None:
    """Return HEAD if git tracks files in `directory`, which excludes a virtual environment."""

    def run_git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=directory, capture_output=True, text=True, timeout=5
        ).stdout

    try:
        last_commit = run_git("log", "-1", "--format=%H", "--", ".")
        head = run_git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    except OSError, subprocess.SubprocessError:
        return None
    return head.strip() if last_commit else None
