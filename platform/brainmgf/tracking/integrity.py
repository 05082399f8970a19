"""Detect corrupt runs. They count as missing, so the next sweep recreates them."""

from brainmgf.tracking import checksums, records
from brainmgf.tracking.backend import Run
from brainmgf.tracking.checksums import CHECKPOINT, EXPLANATION, RESULT
from brainmgf.tracking.store import CorruptArtifactError, MissingRun, Store


def verify_runs(store: Store, require_checkpoints: bool) -> None:
    """Add each corrupt run to `store.missing_runs`.

    Without `require_checkpoints`, a fit that lacks only its checkpoint stays in `store.runs`.
    An artifact is read only if its signature has changed since it was last verified.
    """
    for key, run in list(store.runs.items()):
        if cause := _find_database_error(run):
            store.quarantine_run(key, MissingRun(run, cause))
    trained_runs = {
        key: run
        for key, run in store.runs.items()
        if records.is_fit(run) or records.is_permutation_batch(run)
    }
    run_signatures = store.backend.artifacts.get_signatures(
        [run.id for run in trained_runs.values()]
    )
    for (key, run), signatures in zip(trained_runs.items(), run_signatures, strict=True):
        for artifact in _list_expected_artifacts(run):
            try:
                store.verify_artifact(key, artifact, signatures.get(artifact))
            except CorruptArtifactError as error:
                missing = store.missing_runs[key] = MissingRun(run, error.cause, artifact)
                if artifact == EXPLANATION:
                    del run.tags[records.EXPLAINED_TAG]
                elif artifact == RESULT or require_checkpoints:
                    store.quarantine_run(key, missing)
                    break


def _find_database_error(run: Run) -> str:
    if records.is_fit(run) and "status" not in run.tags:
        return "its tag `status` was removed in MLflow"
    if not checksums.has_intact_metrics(run):
        return "its status or metrics were changed in MLflow"
    return ""


def _list_expected_artifacts(run: Run) -> list[str]:
    if checksums.get_tag_name(RESULT) in run.tags:  # checksum tags list the written artifacts
        has_checkpoint = checksums.get_tag_name(CHECKPOINT) in run.tags
    else:
        has_checkpoint = run.status == "FINISHED"
    expected = [RESULT, CHECKPOINT] if has_checkpoint else [RESULT]
    return [*expected, EXPLANATION] if records.EXPLAINED_TAG in run.tags else expected
