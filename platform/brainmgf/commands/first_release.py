"""Reconstruct the recording profiles that results directories of release 0.1.0 lack."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np

from brainmgf.analysis.results import Results
from brainmgf.config.schema import Modality
from brainmgf.data.cohort_index import build_cohort_index
from brainmgf.data.graphs.connectome import pin_released_filter
from brainmgf.data.graphs.profiles import Profile, sample_edges
from brainmgf.data.loader import pair_files, read_files
from brainmgf.errors import InputError
from brainmgf.tracking import records
from brainmgf.tracking.manifest import ModalityMetadata
from brainmgf.tracking.manifest_builder import build_modality_profile

_MAX_REREAD_BYTES = 2e9  # larger cohorts of images take hours to read


def load_modality_metadata(results: Results, modality: str) -> ModalityMetadata:
    """Return the stored metadata, with a missing profile rebuilt from files or checkpoints."""
    metadata = results.manifest.modalities[modality]
    if metadata.profile or metadata.feature_profile:
        return metadata
    with suppress(InputError, OSError):
        if profiles := _compute_profiles_from_files(results, modality):
            return ModalityMetadata.model_validate(metadata.model_dump() | profiles)
    return metadata.model_copy(update={"profile": _estimate_profile_from_means(results, modality)})


def _compute_profiles_from_files(results: Results, modality: str) -> dict[str, object] | None:
    """Return the profile fields, or None if the study's files are missing, changed or too large."""
    manifest, metadata = results.manifest, results.manifest.modalities[modality]
    if not Path(manifest.data.cohort).exists():
        return None
    cohort_index = build_cohort_index(manifest.data)
    cohort_index.table = cohort_index.table[cohort_index.table.index.isin(manifest.table["row"])]
    if [*cohort_index.table["participant"]] != [*manifest.table["participant"]]:
        return None
    if metadata.matrix and metadata.kind == "series" and not metadata.scale:
        cohort_index.get_options(modality).scale = "none"
    if metadata.kind == "eeg":
        options = pin_released_filter(dict(cohort_index.get_options(modality)))
        cohort_index.modalities[modality] = Modality(**options)
    cohort, files = pair_files(cohort_index, [modality], keep_incomplete=True)
    if sum(path.stat().st_size for path in files[modality].values()) > _MAX_REREAD_BYTES:
        return None
    read_files(cohort, files)
    if cohort.errors or len(cohort.rows) != len(manifest.table) - len(metadata.lacking):
        return None
    first_graph = cohort.get_first_graph(modality)
    has_same_nodes = len(first_graph.pearson) == metadata.nodes and metadata.names in (
        None,
        first_graph.names,
    )
    return build_modality_profile(cohort, modality) if has_same_nodes else None


def _estimate_profile_from_means(results: Results, modality: str) -> Profile | None:
    """Estimate the edges' standard deviation from the training means that brain_mgf_plus stored."""
    name = f"centred.{modality}"
    for row in filter(results.is_complete, results.rows):
        variant, fold_means = results.variants[row[1]], []
        role = variant.model_spec.role
        if modality not in variant.modalities or role not in ("control", "network"):
            continue
        for fold in results.rows[row][:5]:
            weights = records.read_arrays(results.store, fold.selected_fits[0], records.CHECKPOINT)
            if name not in weights:
                break
            outer_train = fold.split.inner[0].train + fold.split.inner[0].valid
            row_weights = np.bincount(outer_train, minlength=len(results.recordings)) / len(
                outer_train
            )
            fold_means.append((sample_edges([weights[name]])[0], row_weights))
        if fold_means:
            pairs = list(combinations(fold_means, 2))
            between_variance = sum((a[0] - b[0]).var() for a, b in pairs)
            recording_variance = between_variance / sum(
                np.square(a[1] - b[1]).sum() for a, b in pairs
            )
            standard_deviation = float(np.sqrt(fold_means[0][0].var() + recording_variance))
            return Profile(spread=(standard_deviation / 1.5, standard_deviation * 1.5))
    return None
