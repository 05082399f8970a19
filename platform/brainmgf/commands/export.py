"""Export a variant as a self-contained MLflow model."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from brainmgf.analysis.verdicts import Finding, compute_findings, compute_permutation_tests
from brainmgf.commands.disclosure import find_disclosure_risk
from brainmgf.commands.load_variant import TrainedVariant
from brainmgf.errors import InputError, redact_secrets
from brainmgf.report.model_card import build_model_card
from brainmgf.tracking.model_export import log_model, save_model
from brainmgf.tracking.results_directory import ResultsDirectory
from brainmgf.utils.files import make_private_directory


@dataclass
class ExportedModel:
    """The return value of `export`. It is path-like, and resolves to `folder`.

    Args:
        folder: the model's directory, for `mlflow.pyfunc.load_model`.
        uri: its copy in the study's experiment, for `mlflow.register_model`; None if it could not
            be logged, which `warnings` then explains.
        warnings: non-fatal errors of the export.

    Example:
        >>> mlflow.register_model(brainmgf.export("results/study", "ridge", "model").uri, "ridge")
    """

    folder: Path
    uri: str | None
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        lines = [f"Wrote {self.folder}. Its README.md says what it is and how to use it."]
        lines += [f"It is logged in the study's experiment as {self.uri}."] if self.uri else []
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def export_model(
    trained: TrainedVariant, results_directory: ResultsDirectory, out: Path, allow_recordings: bool
) -> ExportedModel:
    metadata = trained.predictor.metadata
    if (risk := find_disclosure_risk(trained)) and not allow_recordings:
        raise InputError(
            f"--variant {metadata.variant}: {risk} If the model's recipients may also see the "
            "recordings, add --allow-recordings."
        )
    permutation_tests = compute_permutation_tests(trained.results, metadata.task)
    finding = compute_findings(trained.results, metadata.task, permutation_tests)[metadata.variant]
    (parent_directory := out.resolve().parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=parent_directory) as temporary_directory:
        predictor_directory, model_directory = (
            Path(temporary_directory, "predictor"),
            Path(temporary_directory, "model"),
        )
        trained.predictor.save(predictor_directory)
        save_model(metadata, predictor_directory, model_directory)
        card = build_model_card(trained.results, metadata, finding, discloses_data=bool(risk))
        (model_directory / "README.md").write_text(card, "utf-8")
        if risk:
            make_private_directory(model_directory)
        model_directory.replace(out.resolve())
    exported = ExportedModel(out, None, trained.warnings)
    try:
        exported.uri = log_model(
            results_directory.open_client_backend(),
            out,
            metadata,
            _build_model_tags(trained, finding),
        )
    except Exception as error:  # a read-only directory, or any tracking server error
        cause = " ".join(redact_secrets(str(error)).split())[:300]
        exported.warnings.append(f"it could not be logged in the study's experiment: {cause}")
    exported.warnings += results_directory.warnings
    return exported


def _build_model_tags(trained: TrainedVariant, finding: Finding) -> dict[str, str]:
    metadata = trained.predictor.metadata
    return {
        "variant": metadata.variant,
        "task": metadata.task,
        f"cross_validated_{metadata.target.primary_metric_name}": f"{finding.estimate.value:.4f}",
        "verdict": str(finding.verdict),
    } | ({"data": "simulated"} if metadata.simulated else {})
