"""The experiment's description and saved views in the MLflow UI."""

import json
import re
import time
from typing import NamedTuple

from brainmgf.planning.design import Design
from brainmgf.tracking import records
from brainmgf.tracking.backend import Backend
from brainmgf.utils.files import compute_digest

NOTE_TAG = "mlflow.note.content"
_NOTE_DIGEST_TAG = "mlflow.note.brainmgf"  # detects a description that a user has edited
_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
_GENERATED_VIEW_PATTERN = re.compile(rf"{_VIEW_TAG_PREFIX}(variants|variants_\d+|folds|fits)")
_MAX_RANKING_VIEWS = 20  # MLflow allows 40 views, and users save their own
# Without it, MLflow shows its pages for language models.
_WORKFLOW_QUERY = "workflowType=machine_learning"
DEFAULT_VIEW_QUERY = f"{_WORKFLOW_QUERY}&viewStateShareKey=variants"


class SavedView(NamedTuple):
    name: str
    query: str
    sort_key: str
    ascending: bool
    columns: list[str]
    name_width: int = 320  # in pixels

    def serialise_state(self) -> str:
        query = f"{self.query} and tags.current = 'true'"
        selected_columns = ["attributes.`Duration`", *self.columns]
        order = {"orderByKey": self.sort_key, "orderByAsc": self.ascending}
        name_column = "attributes.`Run Name`"
        columns = {
            "selectedColumns": selected_columns,
            "columnOrder": [name_column, "runDateAndNestInfo", "duration", *self.columns],
            "columnWidths": {name_column: self.name_width, "tags.`verdict`": 130},
        }
        return json.dumps({"searchFilter": query} | columns | order)


def update_experiment_page(backend: Backend, design: Design, note: str) -> None:
    """Write the saved views, and set the description to `note` unless a user has edited it."""
    stored_tags = backend.get_experiment_tags()
    # The UI hides a view whose tag is blank.
    tags = dict.fromkeys(filter(_GENERATED_VIEW_PATTERN.fullmatch, stored_tags), "")
    now = int(time.time() * 1000)
    for index, (view_id, view) in enumerate(_build_views(design).items()):
        fields = {"name": view.name, "state": view.serialise_state()}
        stored_view = stored_tags.get(_VIEW_TAG_PREFIX + view_id, "")
        new_view = json.dumps(fields | {"createdAt": now - index})  # the menu sorts newest first
        is_unchanged = stored_view.startswith(json.dumps(fields)[:-1])
        tags[_VIEW_TAG_PREFIX + view_id] = stored_view if is_unchanged else new_view
    stored_note = stored_tags.get(NOTE_TAG)
    if not stored_note or stored_tags.get(_NOTE_DIGEST_TAG) == compute_digest(stored_note):
        tags |= {NOTE_TAG: note, _NOTE_DIGEST_TAG: compute_digest(note)}
    backend.set_experiment_tags(
        {name: value for name, value in tags.items() if stored_tags.get(name) != value}
    )


def format_artifact_link(backend: Backend, run_id: str, name: str) -> str:
    """Return a relative link, which works wherever the UI is served."""
    return f"#/experiments/{backend.get_experiment_id()}/runs/{run_id}/artifacts/{name}?{_WORKFLOW_QUERY}"


def _build_views(design: Design) -> dict[str, SavedView]:
    metric = design.ground_truth.target.primary_metric_name
    searched_names = list(
        dict.fromkeys(name for variant in design.variants for name in variant.space)
    )
    searched_names = [records.sanitise_name(name) for name in searched_names]
    chosen_columns = _format_columns("tags", *(f"chosen.{name}" for name in searched_names))
    metric_names = [f"{metric}_{kind}" for kind in ("mean", "low", "high", "untuned")]
    ranking_columns = _format_columns("metrics", *metric_names[: 4 if searched_names else 3])
    ranking_columns += _format_columns("tags", "verdict")
    views = {
        "variants" if number == 1 else f"variants_{number}": SavedView(
            "Ranking" if task == "all" else f"Ranking: {task}",
            f"tags.kind = 'variant' and {_build_task_filter(task)}",
            ranking_columns[0],
            False,
            ranking_columns + _format_columns("params", "modalities") + chosen_columns,
        )
        for number, task in enumerate(design.tasks[:_MAX_RANKING_VIEWS], 1)
    }
    fused_modalities = dict.fromkeys(
        m for v in design.variants if len(v.modalities) > 1 for m in v.modalities
    )
    gates = [f"{records.sanitise_name(f'alpha_{modality}')}_mean" for modality in fused_modalities]
    fold_columns = _format_columns("metrics", metric, *gates) + chosen_columns
    fit_columns = _format_columns(
        "metrics", "criterion", "best_valid_loss", "best_epoch", "epochs_run"
    )
    fit_columns += _format_columns("tags", "selected") + _format_columns("params", *searched_names)
    name_key = "tags.`mlflow.runName`"
    return views | {
        "folds": SavedView("Folds and gates", "tags.kind = 'fold'", name_key, True, fold_columns),
        "fits": SavedView("Fits", "tags.kind = 'fit'", name_key, True, fit_columns, 420),
    }


def _format_columns(kind: str, *names: str) -> list[str]:
    return [f"{kind}.`{name}`" for name in names]


def _build_task_filter(task: str) -> str:
    """Return a filter on `task`. MLflow cannot escape quotes, so a wildcard replaces each one."""
    pattern = re.sub(r"""['"`\\]""", "_", task)
    return f"tags.task = '{task}'" if pattern == task else f"tags.task LIKE '{pattern}'"
