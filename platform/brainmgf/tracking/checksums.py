"""Checksums of stored runs. Release 0.1.0 wrote none, so its artifacts only have to parse."""

import json
from dataclasses import replace

import safetensors
import safetensors.numpy

from brainmgf.tracking.backend import Run, RunWrite
from brainmgf.utils.files import compute_checksum, compute_digest

MANIFEST, RESULT = "manifest.json", "result.json"
CHECKPOINT, EXPLANATION = "checkpoint.safetensors", "explanation.safetensors"

_METRICS_TAG = "checksum.metrics"
_REQUIRED_KEYS = {
    MANIFEST: {"study", "recordings", "folds", "variants", "searches"},
    RESULT: {"valid", "test", "gates", "curves"},
}
_CHECKSUM_PREFIX = b'{"checksum": "'


def get_tag_name(artifact: str) -> str:
    return f"checksum.{artifact}"


def add_checksum_tags(write: RunWrite) -> RunWrite:
    """Add checksums of the artifacts, and of the metrics that select a candidate or give a p-value."""
    tags = {
        get_tag_name(name): compute_checksum(content) for name, content in write.artifacts.items()
    }
    points = RunWrite(metrics=write.metrics).list_metric_points()
    if metrics := {name: value for name, value, _ in points}:
        tags[_METRICS_TAG] = ",".join([_compute_metrics_digest(write.tags, metrics), *metrics])
    return replace(write, tags=write.tags | tags)


def embed_checksum(manifest: bytes) -> bytes:
    """Put the checksum inside `manifest`: it is rewritten during reads, so a tag could be stale."""
    members = manifest.removeprefix(b"{")
    return _CHECKSUM_PREFIX + compute_checksum(members).encode() + b'", ' + members


def strip_checksum(manifest: bytes) -> bytes:
    return (
        b"{" + manifest.partition(b'", ')[2] if manifest.startswith(_CHECKSUM_PREFIX) else manifest
    )


def is_artifact_intact(run: Run, artifact: str, content: bytes) -> bool:
    expected = run.tags.get(get_tag_name(artifact))
    if artifact == MANIFEST and (expected or content.startswith(_CHECKSUM_PREFIX)):
        return content == embed_checksum(strip_checksum(content))
    return compute_checksum(content) == expected if expected else _is_parsable(artifact, content)


def has_intact_metrics(run: Run) -> bool:
    if _METRICS_TAG not in run.tags:
        return True
    expected, *names = run.tags[_METRICS_TAG].split(",")
    metrics = {name: run.metrics[name] for name in names if name in run.metrics}
    return _compute_metrics_digest(run.tags, metrics) == expected


def _compute_metrics_digest(tags: dict[str, str], metrics: dict[str, float]) -> str:
    # Adding zero drops the sign of -0.0, as databases do.
    values = {name: float(value) + 0.0 for name, value in metrics.items()}
    return compute_digest(tags.get("status"), values)[:12]


def _is_parsable(artifact: str, content: bytes) -> bool:
    try:
        if artifact in _REQUIRED_KEYS:
            return _REQUIRED_KEYS[artifact] <= set(json.loads(content))
        safetensors.numpy.load(content)
    except ValueError, TypeError, safetensors.SafetensorError:
        return False
    return True
