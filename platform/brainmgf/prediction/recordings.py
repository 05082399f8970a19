"""Read new recordings with a study's preprocessing, and validate them against its training data."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainmgf.config.schema import Modality
from brainmgf.data.cohort_index import CohortIndex, build_cohort_index
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.graphs.features import select_leading_bands
from brainmgf.data.graphs.montages import get_references
from brainmgf.data.graphs.profiles import sample_edges
from brainmgf.data.loader import Cohort, pair_files, read_files, reorder_nodes
from brainmgf.data.readers.signal import format_bands
from brainmgf.data.table.covariates import read_covariates
from brainmgf.errors import InputError, format_truncated_list
from brainmgf.prediction.metadata import InputSpec, PredictorMetadata
from trainables.types import Data, Graphs

type NewCohort = str | os.PathLike[str] | pd.DataFrame
OUT_OF_DISTRIBUTION = "far outside the study's recordings"


@dataclass
class Recordings:
    cohort: Cohort
    covariate_notes: dict[int, str] = field(default_factory=dict)

    def sample_edges(self, modality: str) -> tuple[list[int], np.ndarray]:
        """Return the rows that have `modality`, and a sample of their edges."""
        graphs = self.cohort.graphs[modality]
        return list(graphs), sample_edges([graph.pearson for graph in graphs.values()])

    def build_arrays(self, inputs: dict[str, InputSpec]) -> Data:
        """Return the stacked graphs, with zero arrays for a modality that no recording has."""
        data, row_count = self.cohort.stack_graphs(), len(self.cohort.rows)
        for modality in inputs.keys() - data.keys():
            expected = inputs[modality]
            is_vector = expected.kind == "features"
            size = 0 if is_vector else expected.nodes
            zeros, band_count = np.zeros((row_count, size, size), np.float32), len(expected.bands)
            data[modality] = Graphs(
                zeros,
                zeros,
                None if expected.matrix or is_vector else np.ones(row_count),
                np.zeros(row_count, bool),
                self.cohort.covariates,
                zeros[:, None].repeat(band_count, 1) if band_count else None,
                np.zeros((row_count, expected.nodes)) if is_vector else None,
            )
        return data

    def format_notes(self, row: int) -> str:
        cohort = self.cohort
        notes = [
            f"{modality}: {note}"
            for modality, graphs in cohort.graphs.items()
            if row in graphs
            for note in graphs[row].notes
        ]
        notes += filter(None, [self.covariate_notes.get(row)])
        return "; ".join(
            notes
            + [
                cause
                for (_, missing_row), cause in cohort.missing_modalities.items()
                if missing_row == row
            ]
        )


def list_new_recordings(metadata: PredictorMetadata, cohort: NewCohort) -> CohortIndex:
    """Return the index of `cohort`, filtered to the models' task if it has that task."""
    frame = cohort if isinstance(cohort, pd.DataFrame) else None
    name = os.fspath(cohort) if frame is None else "the data frame"
    options = {
        m: _build_read_options(expected, Path(name).is_dir())
        for m, expected in metadata.inputs.items()
    }
    cohort_index = build_cohort_index(
        metadata.build_data_section(name, options), labelled=False, frame=frame
    )
    is_model_task = cohort_index.table["task"].str.casefold() == metadata.task.casefold()
    return (
        replace(cohort_index, table=cohort_index.table[is_model_task])
        if is_model_task.any()
        else cohort_index
    )


def read_new_recordings(
    metadata: PredictorMetadata, cohort_index: CohortIndex, extrapolate: bool
) -> Recordings:
    """Read the recordings in the study's node order, ignoring labels. Raise all errors at once."""
    cohort_index = replace(cohort_index, table=cohort_index.table.assign(label=""))
    cohort, files = pair_files(cohort_index, list(metadata.inputs), metadata.keeps_gaps)
    read_files(cohort, files)
    cohort.graphs = {m: graphs for m, graphs in cohort.graphs.items() if graphs}
    errors = cohort_index.errors + cohort.errors
    for m, graphs in cohort.graphs.items():
        expected, causes = metadata.inputs[m], {}
        for row, graph in graphs.items():
            aligned = _align_nodes(graph, expected)
            graphs[row] = select_leading_bands(
                aligned or graph, len(expected.bands) or len(graph.bands)
            )
            if cause := _describe_mismatch(m, expected, graph, files[m][row]):
                causes[files[m][row]] = cause
            elif not aligned or graph.node_count != expected.nodes:
                nodes = (
                    format_truncated_list(expected.names)
                    if expected.names
                    else f"the study's {expected.nodes}"
                )
                causes[files[m][row]] = f"its nodes are not {nodes}. Use the study's atlas."
        errors += group_errors(causes)
    if not (errors or cohort.rows):
        reasons = format_truncated_list(dict.fromkeys(cohort.exclusion_reasons.values()))
        errors.append(f"{cohort_index.origin}: no recording can be scored: {reasons}.")
    recordings = Recordings(cohort)
    if metadata.covariates:
        try:
            reading = read_covariates(cohort.table, metadata.covariates, cohort_index.origin)
            cohort.covariates, recordings.covariate_notes = reading.covariates, reading.notes
        except InputError as error:
            errors += error.errors
    if errors := errors or _check_distribution(metadata, recordings, files, extrapolate):
        raise InputError(*errors)
    return recordings


def _build_read_options(expected: InputSpec, is_directory: bool) -> Modality:
    options = expected.options.model_copy(update={"nodes": expected.nodes})
    if expected.kind == "eeg":
        options.channels = expected.names
    if expected.matrix and expected.kind == "series" and not expected.scale:
        options.scale = options.scale or "none"
    if is_directory:
        options.column = "eeg" if expected.kind == "eeg" else "fmri"
    return options


def _align_nodes(graph: Connectome, expected: InputSpec) -> Connectome | None:
    """Return `graph` in the study's node order, or None if both name their nodes differently."""
    aligned = reorder_nodes(graph, expected.names or expected.node_names) if graph.names else graph
    return aligned or (None if expected.names else graph)


def _describe_mismatch(
    modality: str, expected: InputSpec, graph: Connectome, path: Path
) -> str | None:
    depends_on_bands = expected.feature_profile or expected.options.band is None
    if depends_on_bands and graph.bands[: len(expected.bands)] != expected.bands:
        return (
            f"the study's {modality} files were EEG recordings with the bands "
            f"{format_bands(expected.bands)}. Give recordings with a sampling rate that "
            "holds them, and prepare any graphs with this release."
        )
    if graph.is_matrix != expected.matrix:
        expected_kind = "connectivity matrices" if expected.matrix else "time series"
        return f"the study's {modality} files were {expected_kind}. Give the same kind."
    if expected.scale and graph.scale != expected.scale:
        return (
            f"its values need the scale `{graph.scale}`, and the study's needed `{expected.scale}`. "
            "Give the same kind of matrix."
        )
    if graph.confounds != expected.confounds:
        description = "has confounds" if graph.confounds else "has no confounds"
        return f"it {description}, unlike the study's images. Prepare it as they were."
    if (graph.kind == "series") != (expected.kind == "series") and (
        expected.options.crop or expected.options.duration
    ):
        return (
            f"the study's {modality} files were of another kind, and its crop or duration counts "
            "samples in a plain series and seconds otherwise. Give the same kind."
        )
    for source, reference in get_references(graph, path, expected.options).items():
        if (study_reference := expected.references.get(source, reference)) != reference:
            return (
                f"its reference is {reference}, and the study's was {study_reference}. "
                "That changes every edge. Re-reference it alike, or run the study with "
                " `reference: average`."
            )
    return None


def _check_distribution(
    metadata: PredictorMetadata,
    recordings: Recordings,
    files: dict[str, dict[int, Path]],
    extrapolate: bool,
) -> list[str]:
    """Add a note to each out-of-distribution recording. Return errors unless `extrapolate`."""
    causes = {}
    for m, graphs in recordings.cohort.graphs.items():
        expected, outliers = metadata.inputs[m], dict[int, str]()
        if expected.feature_profile:
            describe = expected.feature_profile.describe_outlier
            outliers |= {row: cause for row, graph in graphs.items() if (cause := describe(graph))}
        if expected.profile:
            rows, edges = recordings.sample_edges(m)
            outliers |= {
                rows[i]: cause for i, cause in expected.profile.describe_outliers(edges).items()
            }
        for row, cause in outliers.items():
            graphs[row].notes.append(f"{OUT_OF_DISTRIBUTION}: {cause}")
            causes[files[m][row]] = (
                f"it is far outside the {m} that {metadata.variant} was trained on: {cause}. Give "
                "files prepared as the study's were, or add --extrapolate to score it anyway."
            )
    return [] if extrapolate else group_errors(causes)
