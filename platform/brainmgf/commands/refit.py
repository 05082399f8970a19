"""`--refit`: delete variants' stored results, so that the sweep finds them missing."""

from collections.abc import Collection

from brainmgf.errors import InputError, suggest_name
from brainmgf.planning.design import Design
from brainmgf.planning.plan import Plan
from brainmgf.planning.resampling import ResamplingPlan
from brainmgf.tracking import records
from brainmgf.tracking.store import Store


def validate_variant_names(design: Design, variant_names: Collection[str]) -> None:
    study_names = [variant.name for variant in design.variants]
    if errors := [
        f"--refit {name}: the study has no such variant. {suggest_name(name, study_names)}"
        for name in variant_names
        if name not in study_names
    ]:
        raise InputError(*errors)


def delete_variant_runs(design: Design, store: Store, variant_names: Collection[str]) -> None:
    """Delete the fits, permutations and learning curves of `variant_names`.

    All are deleted before training, so that an interrupted sweep cannot mix old and new fits.
    """
    if not variant_names:
        return
    plan = Plan(design)
    # Replaying the stored outcomes gives the fits of an adaptive search's later rounds too.
    planned_fits = plan.plan_next_fits(
        records.get_outcomes(store),
        lambda fit_id: records.read_result(store, fit_id)["curves"].get("valid_loss", []),
    )
    keys = [fit.id for search, fit in planned_fits if search.variant.name in variant_names]
    resampling = ResamplingPlan(plan, ())
    for (_, name), run_keys in [
        *resampling.permutation_keys.items(),
        *resampling.subsample_keys.items(),
    ]:
        if name in variant_names:
            keys += run_keys
    store.delete_runs(keys)
