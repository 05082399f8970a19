"""Evaluate a variant on a labelled external cohort."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainmgf.commands.load_variant import TrainedVariant
from brainmgf.config.schema import DataSection
from brainmgf.data.cohort_index import CohortIndex
from brainmgf.data.discovery.datasets import find_label_column
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.profiles import match_fingerprints
from brainmgf.data.table.clusters import find_clusters
from brainmgf.data.table.ids import normalize_id
from brainmgf.data.table.labels import encode_labels, read_labels
from brainmgf.data.table.loader import build_typed_table
from brainmgf.data.table.participants import encode_participants
from brainmgf.errors import InputError, format_truncated_list
from brainmgf.planning.confound_columns import build_confound_columns, get_category_names
from brainmgf.prediction.metadata import PredictorMetadata
from brainmgf.prediction.recordings import (
    OUT_OF_DISTRIBUTION,
    NewCohort,
    Recordings,
    list_new_recordings,
    read_new_recordings,
)
from brainmgf.report.columns import describe_cluster
from brainmgf.report.external import Evaluation, ExternalCohort, build_evaluation
from brainmgf.report.external_report import write_evaluation
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores
from brainmgf.tracking.manifest import Manifest

_MAX_LISTED_IDS = 40


def evaluate_cohort(
    trained: TrainedVariant, cohort: NewCohort, out: Path | None, extrapolate: bool
) -> Evaluation:
    metadata, study = trained.predictor.metadata, trained.results.manifest.data
    study_filters_labels = bool({"label", study.label_from} & {*study.where})
    cohort_index = _attach_labels(
        metadata,
        trained.results.manifest,
        list_new_recordings(metadata, cohort),
        study_filters_labels,
    )
    _reject_study_participants(trained, cohort_index)
    recordings = read_new_recordings(metadata, cohort_index, extrapolate)
    _reject_study_recordings(trained, recordings)
    table = cohort_index.table.loc[recordings.cohort.rows]
    ground_truth = replace(
        trained.results.ground_truth,
        values=encode_labels(table["label"], metadata.labels),
        participant_ids=encode_participants(table),
        families=recordings.cohort.families,
    )
    _require_defined_metric(metadata, ground_truth, table, cohort_index.origin)

    predictions = trained.predictor.predict_recordings(recordings)
    labels = cohort_index.table["label"].reindex(predictions["row"], fill_value="")
    predictions.insert(2, "label", labels.to_numpy())
    scores = _build_scores(trained, ground_truth, predictions.set_index("row").loc[table.index])
    columns = build_confound_columns(recordings.cohort, ground_truth)
    groups = table.filter(dict.fromkeys([*get_category_names(recordings.cohort), "site"]))
    external = ExternalCohort(metadata, cohort_index.origin, scores, columns, groups, predictions)
    evaluation = build_evaluation(external, trained.results.get_scores(*trained.row_key))
    evaluation.warnings += trained.warnings + _collect_warnings(trained, recordings, cohort_index)
    evaluation.warnings += map(
        describe_cluster, find_clusters(table, cohort_index.schema, ground_truth)
    )
    if out:
        write_evaluation(evaluation, external, out)
    return evaluation


def _attach_labels(
    metadata: PredictorMetadata,
    manifest: Manifest,
    cohort_index: CohortIndex,
    study_filters_labels: bool,
) -> CohortIndex:
    """Return `cohort_index` with validated labels.

    A row with an unknown label is excluded if the cohort is a directory or `study_filters_labels`
    is true. Otherwise it is an error.
    """
    table, data = cohort_index.table.copy(), metadata.build_data_section(cohort_index.origin)
    is_directory = Path(cohort_index.origin).is_dir()
    if is_directory and not table["label"].any():
        table["label"] = table.pop(
            find_label_column(table.drop(columns="label"), cohort_index.directory, data)
        )
    if not table["label"].any():
        raise InputError(
            f"{cohort_index.origin}: it has no labels in a column "
            f"{metadata.label_from or 'label'}. Add them, or use `brainmgf predict`, which needs none."
        )
    data = _inherit_columns(data, manifest, table)
    typed = build_typed_table(table, data, cohort_index.file_columns)
    if typed.errors:
        raise InputError(*cohort_index.errors, *typed.errors)
    table, cohort_index = typed.table, replace(cohort_index, schema=typed.schema)
    locations = {
        row: f"{cohort_index.origin}, {participant}"
        for row, participant in table["participant"].items()
    }
    label_result = read_labels(table["label"], typed.schema["label"], data, locations, is_directory)
    if metadata.labels:
        unknown_labels = table["label"][~label_result.cells.isin(metadata.labels)].replace(
            "", "(empty)"
        )
        study_labels = format_truncated_list(metadata.labels)
        causes = {
            row: f"the label {label} is none of {study_labels}"
            for row, label in unknown_labels.items()
        }
        label_result.unlabelled, label_result.errors = causes, []
        if not (is_directory or study_filters_labels):
            fix = "Write the labels as the study did, or remove the row."
            label_result.errors = group_errors(
                {locations[row]: f"{causes[row]}. {fix}" for row in causes}
            )
    if label_result.errors:
        raise InputError(*cohort_index.errors, *label_result.errors)
    return replace(
        cohort_index,
        table=table.assign(label=label_result.cells),
        unlabelled=label_result.unlabelled,
    )


def _inherit_columns(data: DataSection, manifest: Manifest, table: pd.DataFrame) -> DataSection:
    """Return `data` with the roles and declared types that the study gave to these columns."""
    study = manifest.data
    family_from = study.family_from if study.family_from in (None, *table) else "auto"
    categories = [spec.name for spec in manifest.column_specs if spec.type == "category"]
    return data.model_copy(
        update={
            "family_from": family_from,
            "outcomes": study.outcomes,
            "columns": {k: v for k, v in study.columns.items() if k in (*table, data.label_from)},
            "categories": [name for name in (*categories, *study.categories) if name in table],
        }
    )


def _reject_study_participants(trained: TrainedVariant, cohort_index: CohortIndex) -> None:
    participant_ids = (
        cohort_index.table["participant"].drop(list(cohort_index.unlabelled)).drop_duplicates()
    )
    study_ids = {normalize_id(id): id for id in trained.results.recordings["participant"]}
    overlapping_ids = [
        id if study_id.casefold() == id.casefold() else f"{id} (there {study_id})"
        for id in participant_ids
        if (study_id := study_ids.get(normalize_id(id)))
    ]
    if overlapping_ids:
        raise InputError(
            f"{cohort_index.origin}: {len(overlapping_ids)} of its {len(participant_ids)} "
            "participants were in the study: "
            f"{format_truncated_list(overlapping_ids, _MAX_LISTED_IDS)}. "
            "The models were trained on them, so their scores are not out of sample. Remove them; "
            "or, if they are other participants with the same ids, give them distinct ids."
        )


def _reject_study_recordings(trained: TrainedVariant, recordings: Recordings) -> None:
    cohort_index, errors = recordings.cohort.index, []
    for modality in recordings.cohort.graphs:
        modality_metadata, (rows, edges) = (
            trained.modalities[modality],
            recordings.sample_edges(modality),
        )
        participant_ids = np.delete(
            trained.results.recordings["participant"].to_numpy(), modality_metadata.lacking
        )
        if (
            matches := match_fingerprints(edges, modality_metadata.fingerprints)
            if modality_metadata.fingerprints
            else {}
        ):
            ids = cohort_index.table["participant"][rows].to_numpy()
            pairs = format_truncated_list(
                (f"{ids[i]} as {participant_ids[j]}" for i, j in matches.items()), _MAX_LISTED_IDS
            )
            errors.append(
                f"{cohort_index.origin}: {len(matches)} of its {modality} recordings were in the "
                f"study under another id: {pairs}. The models were trained on them, so their "
                "scores are not out of sample. Remove those participants."
            )
    if errors:
        raise InputError(*errors)


def _require_defined_metric(
    metadata: PredictorMetadata, ground_truth: GroundTruth, table: pd.DataFrame, origin: str
) -> None:
    if not ground_truth.target.can_score(ground_truth.values):
        missing_labels = [label for label in metadata.labels if label not in {*table["label"]}]
        cause = (
            f"no recording with the label {format_truncated_list(missing_labels)}"
            if missing_labels
            else "too few values"
        )
        raise InputError(
            f"{origin}: it has {cause}, so its {ground_truth.target.primary_metric.heading} "
            "is undefined. Add recordings, or use `brainmgf predict`."
        )


def _build_scores(
    trained: TrainedVariant, ground_truth: GroundTruth, predictions: pd.DataFrame
) -> Scores:
    """Return `predictions` as one external fold, with the study's prior and threshold."""
    results, target = trained.results, ground_truth.target
    prior = target.compute_prior(
        results.ground_truth.values[results.get_scores(*trained.row_key).rows]
    )
    values = predictions[target.get_prediction_columns(results.manifest.labels)].to_numpy(float)
    values = values if target.output_count > 1 else values[:, 0]
    fold = FoldPredictions(
        0, np.arange(len(values)), values, prior, target.convert_to_logits(prior)
    )
    return Scores(ground_truth, [fold], external=True)


def _collect_warnings(
    trained: TrainedVariant, recordings: Recordings, cohort_index: CohortIndex
) -> list[str]:
    study, metadata, warnings = trained.results.manifest.data, trained.predictor.metadata, []
    if not all(modality.fingerprints for modality in trained.modalities.values()):
        warnings.append(
            "the study's participants were matched by id alone: the results directory has no "
            "fingerprints, which would detect one of its recordings under another id."
        )
    if subgroup := [name for name in study.where if name not in ("label", study.label_from)]:
        warnings.append(
            f"the study was of a subgroup by {format_truncated_list(subgroup)}, "
            "and here every row was scored."
        )
    if tasks := sorted(
        {*cohort_index.table["task"].str.casefold()} - {"all", metadata.task.casefold()}
    ):
        warnings.append(
            f"the models are of the task {metadata.task}, "
            f"and these are of {format_truncated_list(tasks)}."
        )
    if outlier_count := sum(
        OUT_OF_DISTRIBUTION in recordings.format_notes(row) for row in recordings.cohort.rows
    ):
        warnings.append(f"{outlier_count} recordings are {OUT_OF_DISTRIBUTION}.")
    return warnings
