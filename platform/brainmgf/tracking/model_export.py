"""Save a predictor in MLflow's model format, and log it to the study's experiment."""

import re
import warnings
from importlib.metadata import requires, version
from pathlib import Path

import mlflow.pyfunc
from mlflow.entities import LoggedModelStatus
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

import search_spaces
import trainables
from brainmgf.prediction import served
from brainmgf.prediction.metadata import PredictorMetadata
from brainmgf.tracking.records import sanitise_name
from brainmgf.tracking.remote_backend import RemoteBackend
from brainmgf.utils.processes import override_environment

_SWEEP_ONLY_PACKAGES = ("ray", "optuna", "umap-learn", "numba")


def save_model(metadata: PredictorMetadata, predictor_path: Path, model_directory: Path) -> None:
    """Bundle the package's source, so that the model needs no brainmgf and upgrades cannot change it."""
    packages = [str(Path(__file__).parents[1]), *trainables.__path__, *search_spaces.__path__]
    # MLflow would otherwise copy in the project files of the working directory.
    with override_environment(MLFLOW_UV_AUTO_DETECT="false"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # it would be a participant's data
        mlflow.pyfunc.save_model(
            str(model_directory),
            loader_module=served.__name__,
            data_path=str(predictor_path),
            code_paths=packages,
            pip_requirements=_list_requirements(),
            signature=_build_signature(metadata),
        )


def log_model(
    backend: RemoteBackend,
    model_directory: Path,
    metadata: PredictorMetadata,
    params: dict[str, str],
) -> str:
    """Log the model, and return the URI by which MLflow loads or registers it."""
    client, experiment_id = backend.client, str(backend.get_experiment_id())
    name = metadata.variant if metadata.task == "all" else f"{metadata.variant} {metadata.task}"
    model = client.create_logged_model(experiment_id, sanitise_name(name), params=params)
    status = LoggedModelStatus.FAILED
    try:
        client.log_model_artifacts(model.model_id, str(model_directory))
        status = LoggedModelStatus.READY
    finally:
        client.finalize_logged_model(model.model_id, status)
    return model.model_uri


def _build_signature(metadata: PredictorMetadata) -> ModelSignature:
    """Return the signature. Inputs are `AnyType`, since a cell may be a path or an array."""
    input_columns = {"participant": True, "task": False}
    input_columns |= {
        model_input.options.column or m: not metadata.keeps_gaps
        for m, model_input in metadata.inputs.items()
    }
    input_columns |= {covariate.name: True for covariate in metadata.covariates}
    input_columns |= {metadata.event_from: True} if metadata.event_from else {}
    outputs = [ColSpec("long", "row"), ColSpec("string", "participant")]
    outputs += [
        ColSpec("double", name) for name in metadata.target.get_prediction_columns(metadata.labels)
    ]
    if len(metadata.inputs) > 1:
        outputs += [ColSpec("double", f"alpha_{m}", required=False) for m in metadata.inputs]
    outputs += [
        ColSpec("string", name, required=False) for name in ("trained_on", "notes", "left_out")
    ]
    return ModelSignature(
        Schema([ColSpec(AnyType(), name, required) for name, required in input_columns.items()]),
        Schema([*outputs]),
        ParamSchema([ParamSpec("extrapolate", "boolean", False)]),
    )


def _list_requirements() -> list[str]:
    """Pin the installed versions, without local suffixes such as torch's +cpu, which PyPI lacks."""
    names = [
        re.split(r"[^\w.-]", requirement)[0]
        for requirement in requires("brainmgf") or []
        if "extra" not in requirement
    ]
    return [f"{n}=={version(n).partition('+')[0]}" for n in names if n not in _SWEEP_ONLY_PACKAGES]
