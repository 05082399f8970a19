"""The MLflow runs of a study: variant > fold > fit, and a run per sweep and permutation."""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import safetensors.numpy

from brainmgf.errors import InputError
from brainmgf.planning.outcome import Outcome, PermutationResult
from brainmgf.tracking import checksums
from brainmgf.tracking.backend import Run, RunWrite
from brainmgf.tracking.checksums import CHECKPOINT, EXPLANATION, MANIFEST, RESULT
from brainmgf.tracking.store import Store, compute_sweep_key
from brainmgf.utils.files import compute_digest
from trainables.types import Fit, Result

EXPLAINED_TAG = "explained"  # on a fit with an explanation; see `compute_explanation_key`
_EXPLANATION_VERSION = 2  # increment when trainables/inference/attribution.py changes its output
_PERMUTATION_COUNT_METRIC = "permutations"
_MAX_SWEEPS = 10_000


def build_tags(kind: str, name: str, **extra_tags: object) -> dict[str, str]:
    tags = {"kind": kind, "mlflow.runName": name[:250], "current": "true"}
    return tags | {key: str(value) for key, value in extra_tags.items()}


def format_variant_name(task: str, variant: str) -> str:
    return variant if task == "all" else f"{task}: {variant}"


def encode_params(settings: dict[str, Any]) -> dict[str, str]:
    return {
        sanitise_name(k): (v if isinstance(v, str) else json.dumps(v))[:6000]
        for k, v in settings.items()
    }


def sanitise_name(name: str) -> str:
    """Replace the punctuation that MLflow rejects in metric and parameter names."""
    sanitised = re.sub(r"[^A-Za-z0-9_ -]", "_", name)
    return sanitised if sanitised == name else f"{sanitised}_{compute_digest(name)[:4]}"


def compute_variant_key(search_keys: list[str], task: str) -> str:
    return compute_digest("variant", task, search_keys)


def build_fit_write(fit: Fit, result: Result, outcome: Outcome, tags: dict[str, str]) -> RunWrite:
    """Return the run of `fit`. It has no test metric, so that the UI cannot rank fits by one."""
    result_fields = {"settings": fit.settings, "modalities": fit.modalities, "seed": fit.seed}
    result_fields |= {k: getattr(result, k) for k in ("valid", "test", "gates", "curves", "error")}
    write = RunWrite(
        status="FINISHED" if outcome.is_usable else "FAILED",
        tags=tags | {"status": outcome.status, "node": outcome.node, "selected": "false"},
        params=encode_params({**fit.settings, "seed": fit.seed}),
        metrics={"epochs_run": outcome.epochs_run}
        | {f"learnt.{sanitise_name(k)}": v for k, v in outcome.learnt.items()},
        curves=result.curves,
        artifacts={RESULT: json.dumps(result_fields).encode()},
        seconds=outcome.seconds,
    )
    if result.best_epoch:
        write.metrics["best_epoch"] = result.best_epoch
    if outcome.valid_loss is not None and outcome.valid_auc is not None:
        write.metrics |= {"best_valid_loss": outcome.valid_loss, "valid_auc": outcome.valid_auc}
        write.artifacts[CHECKPOINT] = serialise_arrays(result.weights)
    else:
        write.tags["error"] = outcome.error
    if outcome.device and outcome.stack is not None and outcome.seconds is not None:
        write.tags |= {"device": outcome.device, "stack": str(outcome.stack)}
        write.tags["seconds"] = f"{outcome.seconds:.4g}"
    return checksums.add_checksum_tags(write)


def build_explanation_write(fit: Fit, arrays: dict[str, np.ndarray]) -> RunWrite:
    artifacts = {EXPLANATION: serialise_arrays(arrays)}
    return checksums.add_checksum_tags(
        RunWrite(tags={EXPLAINED_TAG: compute_explanation_key(fit)}, artifacts=artifacts)
    )


def build_permutations_write(
    result: PermutationResult, metric: str, tags: dict[str, str]
) -> RunWrite:
    """Return one run for all of a variant's permutations, with their scores as a curve."""
    if result.error:
        last_line = result.error.strip().splitlines()[-1]
        return RunWrite(status="FAILED", tags=tags | {"error": last_line})
    write = RunWrite(
        status="FINISHED",
        tags=tags,
        metrics={_PERMUTATION_COUNT_METRIC: len(result.scores)},
        curves={f"null_{metric}": result.scores},
        artifacts={RESULT: json.dumps({"null": result.scores}).encode()},
        seconds=result.seconds,
    )
    return checksums.add_checksum_tags(write)


def read_null_scores(store: Store, key: str, metric: str) -> list[float]:
    """Return the scores of the finished run `key`, which holds one permutation or a batch."""
    if is_permutation_batch(store.runs[key]):
        return read_result(store, key)["null"]
    return [store.runs[key].metrics.get(f"null_{metric}", math.nan)]


def is_permutation_batch(run: Run) -> bool:
    return _PERMUTATION_COUNT_METRIC in run.metrics


def compute_explanation_key(fit: Fit) -> str:
    """Return a digest of the inputs that the fit's id omits: the method and the test labels."""
    return compute_digest(_EXPLANATION_VERSION, fit.split.labels[fit.split.test].tolist())


def build_sweep_write(manifest: bytes, tags: dict[str, str]) -> RunWrite:
    artifacts = {MANIFEST: checksums.embed_checksum(manifest)}
    return RunWrite(
        None, "FINISHED", tags | {checksums.get_tag_name(MANIFEST): "inside"}, artifacts=artifacts
    )


def is_fit(run: Run) -> bool:
    """Return whether `run` is a fit. A metric is checked too, since the UI can remove any tag."""
    return run.tags.get("kind") == "fit" or "epochs_run" in run.metrics


def get_outcomes(store: Store) -> dict[str, Outcome]:
    """Return the outcome of every stored fit, current or not, by fit id."""
    return {key: _parse_outcome(run) for key, run in list(store.runs.items()) if is_fit(run)}


def read_result(store: Store, key: str) -> dict[str, Any]:
    return json.loads(store.read_artifact(key, RESULT))


def read_arrays(store: Store, key: str, artifact: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(store.read_artifact(key, artifact))


def serialise_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save(
        {name: np.array(array, order="C") for name, array in arrays.items()}
    )


def get_last_sweep_number(store: Store) -> int:
    """Return 0 without a sweep. Deleted sweeps count, so that an older one never becomes current."""
    runs = {key: missing.run for key, missing in store.missing_runs.items()} | store.runs
    return store.last_sweep_number or max(
        (_get_sweep_number(*item) for item in runs.items()), default=0
    )


def read_manifest_bytes(store: Store) -> bytes:
    """Return the current sweep's manifest, without its checksum."""
    if not (number := get_last_sweep_number(store)):
        raise InputError("this results directory has no runs yet. Run the sweep first.")
    key = compute_sweep_key(number)
    if key in store.missing_runs and key not in store.runs:
        run_id = store.missing_runs[key].run.id
        raise InputError(
            f"the run `sweep {number}` ({run_id}), which holds the manifest, was deleted in MLflow. "
            "Restore it in `brainmgf ui` (State: Deleted), or run the sweep again."
        )
    is_retired = key in store.runs and store.runs[key].tags.get("current") == "false"
    if key not in store.runs or (is_retired and not store.last_sweep_number):
        raise InputError(
            "the last sweep's run, which holds the manifest, was deleted and erased from MLflow. "
            "Run the sweep again, which trains only what is missing."
        )
    return checksums.strip_checksum(store.read_artifact(key, MANIFEST))


def read_manifest(store: Store) -> dict[str, Any]:
    return json.loads(read_manifest_bytes(store))


def retire_stale_runs(store: Store, current_keys: Collection[str]) -> None:
    """Tag the runs outside `current_keys` as `current = 'false'`, which the saved views filter out."""
    for key, run in list(store.runs.items()):
        if key not in current_keys and run.tags.get("current") == "true":
            status = "KILLED" if run.status == "SCHEDULED" else None
            store.put_run(key, RunWrite(status=status, tags={"current": "false"}))


def _parse_outcome(run: Run) -> Outcome:
    return Outcome(
        run.tags["status"],
        run.metrics.get("best_valid_loss"),
        run.metrics.get("valid_auc"),
        int(run.metrics.get("epochs_run", 0)),
        run.tags.get("node", ""),
        run.tags.get("error", ""),
        {
            k.removeprefix("learnt."): v
            for k, v in sorted(run.metrics.items())
            if k.startswith("learnt.")
        },
        run.tags.get("device"),
        _parse_numeric_tag(run, "stack", int),
        _parse_numeric_tag(run, "seconds", float),
    )


def _parse_numeric_tag[Number: (int, float)](
    run: Run, tag: str, parse: Callable[[str], Number]
) -> Number | None:
    try:
        return parse(run.tags[tag])
    except KeyError, ValueError:
        return None


def _get_sweep_number(key: str, run: Run) -> int:
    """Return the sweep number of `run`, or 0 if it is not a sweep."""
    number_tag = run.tags.get("number", "")
    if number_tag.isdecimal() and compute_sweep_key(int(number_tag)) == key:
        return int(number_tag)
    if run.tags.get("kind") != "sweep":
        return 0
    return next((number for number in range(_MAX_SWEEPS) if compute_sweep_key(number) == key), 0)
