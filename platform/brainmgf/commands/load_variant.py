"""Load a variant of a results directory as a `Predictor`."""

from dataclasses import dataclass
from pathlib import Path

from brainmgf.analysis.missing_runs import describe_fix, find_missing_runs, format_missing_runs
from brainmgf.analysis.results import Results
from brainmgf.commands.first_release import load_modality_metadata
from brainmgf.config.models import find_model, get_built_in_models
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from brainmgf.prediction.metadata import InputSpec, PredictorMetadata
from brainmgf.prediction.predictor import Predictor
from brainmgf.tracking import records, trust
from brainmgf.tracking.manifest import ModalityMetadata, VariantMetadata
from brainmgf.tracking.results_directory import ResultsDirectory
from trainables.models import is_estimator


@dataclass
class TrainedVariant:
    """A finished variant. It reads the store lazily, so the results directory must stay open."""

    results: Results
    predictor: Predictor
    modalities: dict[str, ModalityMetadata]
    warnings: list[str]

    @property
    def row_key(self) -> tuple[str, str]:
        return self.predictor.metadata.task, self.predictor.metadata.variant


def open_variant(
    directory: ResultsDirectory, name: str, task: str | None, trust_code: bool
) -> TrainedVariant:
    results = Results(directory.open_store())
    manifest = results.manifest
    variant, task = _resolve_variant(results, name, task)
    code = _resolve_model_code(results, variant, directory.path, trust_code)
    selected_fits = [(fold, fit) for fold in results.rows[task, name] for fit in fold.selected_fits]
    modalities = {m: load_modality_metadata(results, m) for m in variant.modalities}
    metadata = PredictorMetadata(
        study=manifest.name,
        variant=name,
        task=task,
        simulated=manifest.simulated,
        labels=manifest.labels,
        label_from=manifest.data.label_from,
        participant_from=manifest.data.participant_from,
        event_from=manifest.data.event_from,
        keeps_gaps=manifest.data.missing == "keep",
        inputs={m: _build_input_spec(modality, variant) for m, modality in modalities.items()},
        code=code,
        source=variant.source,
        settings=[fold.get_settings(fold.best_index or 0) for fold, _ in selected_fits],
        covariates=manifest.covariates if variant.uses_covariates else [],
    )
    predictor = Predictor(
        metadata,
        lambda i: records.read_arrays(results.store, selected_fits[i][1], records.CHECKPOINT),
    )
    warnings = [
        f"{directory.path} has no profile of its {m} recordings, and the study's files are "
        "missing, so recordings of another kind cannot be rejected."
        for m, modality in modalities.items()
        if not (modality.profile or modality.feature_profile)
    ]
    return TrainedVariant(results, predictor, modalities, warnings)


def _build_input_spec(metadata: ModalityMetadata, variant: VariantMetadata) -> InputSpec:
    """Return the `InputSpec` fields of `metadata`, which exclude all per-recording fields."""
    fields = dict(metadata) | {"node_names": metadata.node_names}
    if metadata.kind == "eeg" and not (metadata.bands and variant.model_spec.uses_power):
        fields["feature_profile"] = None
    return InputSpec(**fields)


def _resolve_variant(results: Results, name: str, task: str | None) -> tuple[VariantMetadata, str]:
    if name not in results.variants:
        raise InputError(
            f"--variant {name}: the study has no such variant. "
            f"{suggest_name(name, results.variants)}"
        )
    variant = results.variants[name]
    if task is None and len(variant.tasks) > 1:
        raise InputError(
            f"{name} has models for {format_truncated_list(variant.tasks)}. Choose one with --task."
        )
    task = task or variant.tasks[0]
    if task not in variant.tasks:
        raise InputError(
            f"--task {task}: {name} has no models for it. {suggest_name(task, variant.tasks)}"
        )
    if not results.is_complete((task, name)):
        if missing := [run for run in find_missing_runs(results) if run.row == (task, name)]:
            raise InputError(
                f"{name} has deleted or corrupt runs:{format_missing_runs(missing)}\n"
                f"{describe_fix(missing)}"
            )
        raise InputError(
            f"some folds of {name} are unfinished or failed. Complete the sweep first."
        )
    return variant, task


def _resolve_model_code(
    results: Results, variant: VariantMetadata, directory: Path, trust_code: bool
) -> str:
    """Return the model's code reference. Source stored in `directory` must be trusted."""
    name, model = variant.name, variant.model
    if not variant.source:
        if is_estimator(model):
            return model
        if model not in get_built_in_models():
            raise InputError(f"{name} has the model {model}, which this release lacks. Upgrade.")
        return find_model(model).get_code(variant.version)
    entry = next(entry for entry in results.study["variants"] if entry["name"] == name)
    file = Path(entry["model"].rpartition(":")[0])
    if not (trust_code or trust.is_trusted(variant.source, file, directory)):
        raise InputError(
            f"{name} runs Python code that is stored in {directory}, and that you have not "
            "trained here. It runs with your permissions. If you trust the directory's author, "
            "add --trust-code (in Python, trust_code=True)."
        )
    return model
