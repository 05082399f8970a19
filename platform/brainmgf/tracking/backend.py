"""The interface to MLflow that a study needs."""

import math
from dataclasses import dataclass, field
from typing import Protocol

MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


@dataclass
class Run:
    id: str
    status: str
    tags: dict[str, str]
    metrics: dict[str, float]  # the last value of each


@dataclass
class RunWrite:
    """A new run, or an update of the run `id`. `status` is set last, so a finished run is complete."""

    id: str | None = None
    status: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    seconds: float | None = None  # the duration; a new run's start time is backdated by it

    @property
    def milliseconds(self) -> int:
        return math.ceil(1000 * (self.seconds or 0))

    def list_metric_points(self) -> list[tuple[str, float, int]]:
        """Return (name, value, step) of each finite value. Curve steps start at 1."""
        points = [(name, value, 0) for name, value in self.metrics.items()]
        points += [
            (n, v, step) for n, curve in self.curves.items() for step, v in enumerate(curve, 1)
        ]
        return [point for point in points if math.isfinite(point[1])]


class ArtifactStore(Protocol):
    def read_artifact(self, run_id: str, artifact: str) -> bytes | None:
        """Return the content, or None if the run has no such artifact."""

    def get_signatures(self, run_ids: list[str]) -> list[dict[str, str]]:
        """Return, per run and artifact, a cheap signature that changes when the file does."""

    def format_location(self, run_id: str, artifact: str) -> str:
        """Return the artifact's location, for messages."""


class Backend(Protocol):
    @property
    def artifacts(self) -> ArtifactStore: ...

    def list_runs(self, deleted: bool = False) -> list[Run]:
        """Return the active runs, or the `deleted` ones, oldest first."""

    def write_runs(self, writes: list[RunWrite]) -> list[str]:
        """Apply `writes`, and return their run ids."""

    def cancel_writes(self) -> None:
        """Stop another thread's `write_runs` call as soon as that is safe."""

    def delete_run(self, run_id: str) -> None:
        """Delete the run and mark it KILLED, to distinguish it from one that a user deleted."""

    def get_experiment_id(self) -> str | None:
        """Return None until the experiment exists."""

    def get_experiment_tags(self) -> dict[str, str]: ...

    def set_experiment_tags(self, tags: dict[str, str]) -> None: ...

    def is_experiment_deleted(self) -> bool: ...

    def restore_experiment(self) -> None:
        """Restore the experiment with all its runs, as MLflow does."""


def restore_deleted_experiment(backend: Backend) -> list[str]:
    """Restore the experiment if deleted, so that `mlflow gc` cannot erase it. Return warnings."""
    if not backend.is_experiment_deleted():
        return []
    backend.restore_experiment()
    return ["the experiment had been deleted in MLflow, and is now restored."]
