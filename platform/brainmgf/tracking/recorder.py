"""Log one sweep to the store while it runs."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.errors import InputError
from brainmgf.planning.outcome import (
    FOLD_KEY_COLUMNS,
    Outcome,
    PermutationResult,
    compute_objective,
    convert_to_metric,
)
from brainmgf.planning.plan import FoldSearch, Plan
from brainmgf.planning.resampling import BatchedPermutations, ResamplingPlan, ResamplingRun
from brainmgf.tracking import manifest_builder, records, trust
from brainmgf.tracking.backend import RunWrite
from brainmgf.tracking.checksums import add_checksum_tags
from brainmgf.tracking.store import Store, compute_sweep_key
from brainmgf.tracking.ui import views
from brainmgf.utils.files import compute_digest
from trainables.types import Fit, Result

_MANIFEST_INTERVAL_SECONDS = 5
LinkFormatter = Callable[[str], str]  # returns the link to a sweep artifact, given its name


class Recorder:
    def __init__(self, store: Store, plan: Plan, resampling: ResamplingPlan) -> None:
        self.store, self.plan, self.resampling = store, plan, resampling
        self.description = manifest_builder.describe_design(plan.design) | {
            "permutations": [
                {"task": t, "variant": v, "keys": k}
                for (t, v), k in resampling.permutation_keys.items()
            ]
        }
        self.variant_searches: dict[tuple[str, str], list[FoldSearch]] = defaultdict(list)
        for search in plan.searches:
            self.variant_searches[search.fold.task, search.variant.name].append(search)
        self.variant_keys = {
            task_variant: records.compute_variant_key(
                [search.key for search in searches], task_variant[0]
            )
            for task_variant, searches in self.variant_searches.items()
        }
        self.sweep_key, self._sweep_number, self._saved_at = "", 0, 0.0
        self._started_at: float | None = None  # stays None in a sweep that changes nothing

    def begin_sweep(self, has_work: bool, study_directory: Path) -> None:
        """Log the sweep, variant and fold runs. A sweep that changes nothing reuses the last run."""
        number = records.get_last_sweep_number(self.store)
        resampling_keys = [
            *self.resampling.permutation_keys.items(),
            *self.resampling.subsample_keys.items(),
        ]
        current_keys = {
            *self.variant_keys.values(),
            *(key for _, keys in resampling_keys for key in keys),
        }
        current_keys |= {
            key
            for search in self.plan.searches
            for key in (search.key, *(fit.id for fit in search.fits))
        }
        if not has_work and self._is_unchanged(compute_sweep_key(number)):
            self.sweep_key, self._sweep_number = compute_sweep_key(number), number
            self.store.put_run(self.sweep_key, RunWrite(tags=self._build_sweep_tags()))
        else:
            self._started_at = time.monotonic()
            self._provenance = manifest_builder.collect_provenance(study_directory)
            self.sweep_key, self._sweep_number = compute_sweep_key(number + 1), number + 1
            self.save_manifest(force=True)
        trust.trust_sources(variant.model.source for variant in self.plan.design.variants)
        for (task, name), searches in self.variant_searches.items():
            variant, variant_key = searches[0].variant, self.variant_keys[task, name]
            settings = variant.fixed_settings | {
                "model": variant.model.identity[0],
                "modalities": "+".join(variant.modalities),
            }
            tags = self._build_tags(
                "variant", records.format_variant_name(task, name), task=task, variant=name
            )
            tags |= _build_setting_tags(
                "space", {k: d.model_dump(exclude_defaults=True) for k, d in variant.space.items()}
            )
            self.store.put_run(
                variant_key, RunWrite(tags=tags, params=records.encode_params(settings))
            )
        for search in self.plan.searches:
            write = RunWrite(
                tags=self._build_tags(
                    "fold", self._format_fold_name(search), **_get_fold_key(search)
                )
            )
            self.store.put_run(
                search.key, write, self.variant_keys[search.fold.task, search.variant.name]
            )
        for task_variant, keys in resampling_keys:
            for key in filter(self.store.runs.__contains__, keys):
                self.store.put_run(
                    key, RunWrite(tags={"current": "true"}), self.variant_keys[task_variant]
                )
        records.retire_stale_runs(self.store, current_keys | {self.sweep_key})

    def save_manifest(self, force: bool = False) -> None:
        """Save it periodically: adaptive searches add fits, and `summarise` may run at any time."""
        if not force and time.monotonic() - self._saved_at < _MANIFEST_INTERVAL_SECONDS:
            return
        searches = manifest_builder.describe_searches(self.plan)
        manifest = self.description | {"searches": searches, "provenance": self._provenance}
        state = compute_digest(self.description, searches)
        tags = self._build_sweep_tags() | {"state": state}
        self.store.put_run(
            self.sweep_key, records.build_sweep_write(json.dumps(manifest).encode(), tags)
        )
        self._saved_at = time.monotonic()

    def adopt_fit(self, search: FoldSearch, fit: Fit) -> None:
        """Move a fit from an earlier sweep under the fold run of `search`."""
        tags = self._build_fit_tags(search, fit)
        if not self.is_explained(fit):
            tags[records.EXPLAINED_TAG] = ""
        self.store.put_run(fit.id, RunWrite(tags=tags), search.key)

    def is_explained(self, fit: Fit) -> bool:
        """Return whether `fit` has an explanation for its current test labels.

        A held-out site can be relabelled without changing the fit's id.
        """
        stored_key = self.store.runs[fit.id].tags.get(records.EXPLAINED_TAG)
        return bool(stored_key) and stored_key == records.compute_explanation_key(fit)

    def log_fit(self, search: FoldSearch, fit: Fit, result: Result, outcome: Outcome) -> None:
        tags = self._build_fit_tags(search, fit) | {"sweep": str(self._sweep_number)}
        self.store.put_run(
            fit.id,
            records.build_fit_write(fit, result, outcome, tags),
            search.key,
            replace_existing=True,
        )

    def log_explanation(self, fit: Fit, arrays: dict[str, np.ndarray]) -> None:
        self.store.put_run(fit.id, records.build_explanation_write(fit, arrays))

    def log_resampling_run(self, run: ResamplingRun) -> None:
        task, name, scores = run.task, run.variant.name, run.compute_metrics()
        kind = "permutation" if run.permutation else "share"
        tags = self._build_tags(
            kind,
            f"{records.format_variant_name(task, name)}, {run.name}",
            task=task,
            variant=name,
        )
        if not scores:
            tags["error"] = next(o.error for o in run.outcomes.values() if not o.is_usable)
        write = RunWrite(status="FINISHED" if scores else "FAILED", tags=tags, metrics=scores)
        write.seconds = sum(result.seconds for result in run.results.values())
        self.store.put_run(
            run.key,
            add_checksum_tags(write),
            self.variant_keys[task, name],
            replace_existing=True,
        )

    def log_batched_permutations(
        self, permutations: BatchedPermutations, result: PermutationResult
    ) -> None:
        task, name = permutations.task, permutations.variant.name
        count = permutations.scorer.permutation_count
        tags = self._build_tags(
            "permutation",
            f"{records.format_variant_name(task, name)}, {count} permutations",
            task=task,
            variant=name,
        )
        write = records.build_permutations_write(
            result, self.plan.design.ground_truth.target.primary_metric_name, tags
        )
        self.store.put_run(
            permutations.key, write, self.variant_keys[task, name], replace_existing=True
        )

    def log_tables(
        self, tables: dict[str, pd.DataFrame], recommended: dict[str, dict[str, Any]]
    ) -> None:
        """Log the metrics of the variant and fold runs, and tag the selected fits."""
        outcomes, target = records.get_outcomes(self.store), self.plan.design.ground_truth.target
        folds = {
            tuple(row[k] for k in FOLD_KEY_COLUMNS): row
            for row in tables["folds"].to_dict("records")
        }
        gates: dict[tuple[Any, ...], dict[str, float]] = defaultdict(dict)
        for row in tables["gates"].to_dict("records"):
            name = records.sanitise_name(f"alpha_{row['modality']}")
            gates[tuple(row[k] for k in FOLD_KEY_COLUMNS)] |= {
                f"{name}_{k}": row[k] for k in ("mean", "sd", "p")
            }
        for search in self.plan.searches:
            fold_key = tuple(_get_fold_key(search).values())
            row = folds.get(fold_key, {})
            scores = {name: row[name] for name in target.metrics if row} | gates[fold_key]
            settings = next((fit.settings for fit in search.get_selected_fits(outcomes)), {})
            tags = _build_setting_tags(
                "chosen", {k: v for k, v in settings.items() if k in search.variant.space}
            )
            status, seconds = (
                "FINISHED" if row else "FAILED",
                _sum_training_seconds([search], outcomes),
            )
            self.store.put_run(
                search.key, RunWrite(None, status, tags, metrics=scores, seconds=seconds)
            )
            self._log_criteria(search, outcomes)
        default_scores = tables["search"].set_index(["task", "variant"])["untuned"]
        for row in tables["summary"].to_dict("records"):
            task_variant = row["task"], row["variant"]
            metrics = {
                records.sanitise_name(name): value
                for name, value in row.items()
                if name.endswith(("_mean", "_sd", "_low", "_high"))
            }
            if task_variant in default_scores:
                metrics[f"{target.primary_metric_name}_untuned"] = default_scores[task_variant]
            tags = _build_setting_tags("chosen", recommended.get(row["variant"], {}))
            tags["verdict"] = row["verdict"] if pd.notna(row["verdict"]) else ""
            status = "FINISHED" if row["folds"] == row["folds_planned"] else "FAILED"
            seconds = _sum_training_seconds(self.variant_searches[task_variant], outcomes)
            self.store.put_run(
                self.variant_keys[task_variant],
                RunWrite(None, status, tags, metrics=metrics, seconds=seconds),
            )
        selected_fit_ids = {*tables["fits"].query("selected")["fit"]}
        for fit_id in outcomes.keys() & {*tables["fits"]["fit"]}:
            tags = {"selected": str(fit_id in selected_fit_ids).lower()}
            self.store.put_run(fit_id, RunWrite(tags=tags))

    def log_files(
        self, directory: Path, names: list[str], format_note: Callable[[LinkFormatter], str]
    ) -> None:
        """Log the files `names` to the sweep run, and update the experiment's views and note."""
        backend, run_id = self.store.backend, self.store.runs[self.sweep_key].id
        note = format_note(partial(views.format_artifact_link, backend, run_id))
        views.update_experiment_page(backend, self.plan.design, note)
        write = RunWrite(artifacts={name: (directory / name).read_bytes() for name in names})
        if self._started_at is not None:
            write.tags[views.NOTE_TAG], write.seconds = note, time.monotonic() - self._started_at
        self.store.put_run(self.sweep_key, write)

    def _log_criteria(self, search: FoldSearch, outcomes: dict[str, Outcome]) -> None:
        """Log each fit's candidate criterion, which differs from its last epoch's loss."""
        metric = search.config.metric
        for fits in search.candidates if search.variant.space else []:
            if score := compute_objective([outcomes[fit.id] for fit in fits], metric):
                for fit in fits:
                    self.store.put_run(
                        fit.id, RunWrite(metrics={"criterion": convert_to_metric(score[0], metric)})
                    )

    def _is_unchanged(self, sweep_key: str) -> bool:
        try:
            records.read_manifest_bytes(self.store)
        except InputError:  # the manifest is missing, deleted or corrupt
            return False
        state = compute_digest(self.description, manifest_builder.describe_searches(self.plan))
        return self.store.runs[sweep_key].tags.get("state") == state

    def _build_sweep_tags(self) -> dict[str, str]:
        return self._build_tags("sweep", f"sweep {self._sweep_number}", number=self._sweep_number)

    def _build_tags(self, kind: str, name: str, **extra_tags: object) -> dict[str, str]:
        simulated = self.description["simulated"]
        name = f"{name} (simulated)" if simulated and kind in ("variant", "sweep") else name
        return records.build_tags(kind, name, **extra_tags) | (
            {"data": "simulated"} if simulated else {}
        )

    def _build_fit_tags(self, search: FoldSearch, fit: Fit) -> dict[str, str]:
        inner, settings = search.fold.inner.index(fit.split), fit.settings
        parts = [self._format_fold_name(search)]
        parts += [f"{name}={settings[name]}" for name in search.variant.space if name in settings]
        if len(search.splits) > 1:
            parts.append(f"inner {inner}")
        name = ", ".join(parts if len(parts) > 1 else [*parts, "fit"])
        return self._build_tags("fit", name, fit=fit.id, inner=inner, **_get_fold_key(search))

    def _format_fold_name(self, search: FoldSearch) -> str:
        fold, repeats = search.fold, self.plan.design.study.validation.repeats
        repeat = f"repeat {fold.repeat}, " if repeats > 1 else ""
        return f"{records.format_variant_name(fold.task, search.variant.name)}, {repeat}fold {fold.number}"


def _build_setting_tags(prefix: str, settings: dict[str, Any]) -> dict[str, str]:
    return {f"{prefix}.{name}": value for name, value in records.encode_params(settings).items()}


def _sum_training_seconds(searches: list[FoldSearch], outcomes: dict[str, Outcome]) -> float:
    """Return the total training time of the fits, regardless of concurrency."""
    return sum(outcomes[fit.id].seconds or 0 for search in searches for fit in search.fits)


def _get_fold_key(search: FoldSearch) -> dict[str, object]:
    fold = search.fold
    values = fold.task, search.variant.name, fold.repeat, fold.number
    return dict(zip(FOLD_KEY_COLUMNS, values, strict=True))
