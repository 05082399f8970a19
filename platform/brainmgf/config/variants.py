"""Resolve a study's variant entries into variants with a model, settings and a search space."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from brainmgf.config.ablations import (
    Change,
    apply_modality_option,
    expand_ablate,
    expand_cross,
    parse_modality_option,
)
from brainmgf.config.adjustment import resolve_adjustment_settings
from brainmgf.config.estimators import validate_estimator
from brainmgf.config.models import (
    REQUIRED,
    Model,
    find_model,
    get_built_in_models,
    get_built_in_variants,
)
from brainmgf.config.schema import Cell, Modality, Study, VariantEntry
from brainmgf.config.search_spaces import (
    resolve_search_space,
    validate_settings,
    validate_shared_settings,
)
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from search_spaces import load_catalogue
from search_spaces.grammar import Space
from search_spaces.settings import (
    ADJUSTMENT_SETTINGS,
    DEFAULTS,
    OPTIONAL_TRAINING_SETTINGS,
    find_inactive_settings,
)
from trainables.models import is_estimator


@dataclass(frozen=True)
class AvailableData:
    """The modalities, tasks and labels of the cohort that variants can use."""

    modalities: list[str]  # the study's
    columns: list[str]  # other columns of files, which a variant may name
    tasks: list[str]
    participant_count: int
    matrix_modalities: frozenset[str] = frozenset()  # without time series; set after reading
    options: dict[str, Modality] = field(default_factory=dict)  # of the study's modalities
    labels: list[str] = field(default_factory=list)
    eeg_modalities: frozenset[str] | None = None  # with band covariances; None before reading

    def is_vector(self, modality: str) -> bool:
        return modality in self.options and self.options[modality].layout == "features"

    def describe_mismatch(self, model: Model, modality: str) -> str | None:
        """Return why `model` cannot take `modality`, or None if it can."""
        if self.is_vector(modality) and not model.takes_vectors:
            return (
                f"{modality} has `layout: features`, and this model needs a graph or EEG. Use ridge, "
                "linear, brain_mgf_plus or a scikit-learn class for it."
            )
        if (
            model.needs_eeg
            and self.eeg_modalities is not None
            and modality not in self.eeg_modalities
        ):
            return (
                f"it needs EEG recordings, and {modality} has none. Remove it, or give the recordings. "
                "If an earlier release prepared them, run `brainmgf prepare` again."
            )
        return None

    def list_compatible_modalities(self, model: Model) -> list[str]:
        return [m for m in self.modalities if not self.describe_mismatch(model, m)]


@dataclass(frozen=True)
class Variant:
    name: str
    model: Model
    modalities: tuple[str, ...]
    tasks: tuple[str, ...]
    overrides: dict[str, Any]  # the settings that the variant's entry sets
    compare_to: str | None = None
    single: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # all settings, before the search
    space: Space = field(default_factory=dict)
    from_matrices: bool = False
    cell: Cell | None = None
    ablation_group: str | None = None  # shared by the variants that vary one setting of one base
    derived_modalities: dict[str, Modality] = field(default_factory=dict)  # read with other options

    def normalize_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return `settings` without those that have no effect, so that equal fits have equal ids."""
        inactive = find_inactive_settings(settings, len(self.modalities))
        active = {name: value for name, value in settings.items() if name not in inactive}
        for name in OPTIONAL_TRAINING_SETTINGS:
            if active.get(name) == DEFAULTS[name] and name not in self.space:
                del active[name]
        active = {k: v for k, v in active.items() if not (k in ADJUSTMENT_SETTINGS and v is None)}
        if active.get("training_seed") == 0 and "training_seed" not in self.space:
            del active["training_seed"]
        if self.from_matrices and active.get("edges") == "pearson":
            active["edges"] = "partial"  # one matrix gives both
        return active

    @property
    def uses_inner_folds(self) -> bool:
        """Return False if every inner fold would fit the same model to the outer training set."""
        return bool(self.space) or not self.model.whole_side

    def get_setting_values(self, setting: str) -> list[Any]:
        """Return the searched choices of `setting`, or else its single value."""
        if setting in self.space:
            return self.space[setting].choices or []
        return [self.settings.get(setting)]

    @property
    def fixed_settings(self) -> dict[str, Any]:
        return {
            k: v for k, v in self.normalize_settings(self.settings).items() if k not in self.space
        }

    @property
    def default_configuration(self) -> dict[str, Any] | None:
        """The settings without a search, or None if a required setting has no value."""
        return (
            None if REQUIRED in self.settings.values() else self.normalize_settings(self.settings)
        )

    @property
    def space_contains_default(self) -> bool:
        defaults = self.default_configuration or {}
        return all(
            dimension.has_value(defaults[name])
            for name, dimension in self.space.items()
            if name in defaults and dimension.is_active(defaults)
        )

    @property
    def definition(self) -> list[Any]:
        """Everything that determines the results, given the data. The name is not part of it."""
        space = {name: dimension.model_dump() for name, dimension in self.space.items()}
        # A conditionally searched setting has its configured value where the condition is false.
        fallback_values = {
            name: self.settings[name] for name in self.space if self.space[name].when
        }
        return [self.model.identity, self.modalities, self.fixed_settings | fallback_values, space]


def resolve_variants(study: Study, available: AvailableData) -> tuple[list[Variant], list[str]]:
    """Return the valid variants, and the errors of the invalid entries."""
    variants: dict[str, Variant] = {}
    errors = []
    entries = study.variants or _list_default_entries(study, available)
    for entry_number, entry in enumerate(
        [*entries, *_list_permutation_only_entries(study, entries)], 1
    ):
        try:
            for variant in _expand_entry(entry, variants, study, available):
                _require_unique(variant, variants, available)
                variants[variant.name] = variant
        except InputError as error:
            name = entry.name or entry.base or entry_number
            errors += [f"variant {name}: {message}" for message in error.errors]
    errors += validate_shared_settings(
        study, [*(variant.model for variant in variants.values()), *_iterate_declared_models(study)]
    )
    if not errors:
        references = [("reference", study.reference)]
        references += [
            ("permute_variants", name) for name in study.validation.permute_variants or []
        ]
        errors += [
            f"{key}: {name} is not a variant of this study. {suggest_name(name, variants)}"
            for key, name in references
            if name and name not in variants
        ]
    return list(variants.values()), errors


def _list_permutation_only_entries(study: Study, entries: list[VariantEntry]) -> list[VariantEntry]:
    """Return entries for the unlisted closed-form models in `permute_variants`.

    `init` requests permutations of ridge, which must remain valid after `variants` is edited.
    """
    listed_names = {(entry.name or entry.base or entry.model or "").casefold() for entry in entries}
    batched_models = {name for name, entry in get_built_in_models().items() if "permutes" in entry}
    missing_names = (
        batched_models.intersection(study.validation.permute_variants or []) - listed_names
    )
    return [VariantEntry(name=name) for name in sorted(missing_names)]


def _iterate_declared_models(study: Study) -> Iterator[Model]:
    """Yield the models of invalid entries too, so that their settings are not reported as unknown."""
    for name in dict.fromkeys(entry.model for entry in study.variants or [] if entry.model):
        with suppress(InputError):
            yield find_model(name)


def _list_default_entries(study: Study, available: AvailableData) -> list[VariantEntry]:
    entries, is_multimodal = get_built_in_variants(), len(available.modalities) > 1
    names = []
    for name in load_catalogue("default_variants")["variants"]:
        model = find_model(entries[name]["model"])
        modalities = available.list_compatible_modalities(model)
        if (
            (modalities or not available.modalities)
            and (len(modalities) > 1 or not _is_fusion_variant(name))
            and not (model.needs_series and available.matrix_modalities.issuperset(modalities))
            and (study.data.covariates or model.sees_edges)
        ):
            names.append(name)
    return [
        VariantEntry(name=name) for name in (available.modalities if is_multimodal else []) + names
    ]


def _is_fusion_variant(name: str) -> bool:
    """Return whether `name` is a built-in variant that differs from another only in its fusion."""
    return get_built_in_variants().get(name, {}).get("fusion", "gate") != "gate"


def _expand_entry(
    entry: VariantEntry,
    previous_variants: dict[str, Variant],
    study: Study,
    available: AvailableData,
) -> Iterator[Variant]:
    if entry.model and entry.base:
        raise InputError("it has both a model and a base. Keep one.")
    if shared_keys := entry.ablate.keys() & entry.cross.keys():
        raise InputError(
            f"{format_truncated_list(sorted(shared_keys))} is under both ablate and cross. Keep one."
        )
    if entry.model:
        model = find_model(entry.model)
        base = _create_variant(model.name.rpartition(":")[2], model, available)
    elif base_name := entry.base or entry.name:
        base = previous_variants.get(base_name) or _create_built_in_variant(
            base_name, available, previous_variants
        )
    else:
        raise InputError("it needs a name, a base or a model.")
    overrides = entry.get_explicit_settings()
    is_renamed = bool(entry.base and entry.name and entry.name != base.name)
    variant = replace(
        _apply_overrides(base, overrides, entry.modalities, study, available),
        name=entry.name if entry.name and (entry.base or entry.model) else base.name,
        tasks=_match_names(entry.tasks, available.tasks, "task") if entry.tasks else base.tasks,
        compare_to=entry.compare_to or (base.name if is_renamed else base.compare_to),
        cell=entry.cell,
        ablation_group=entry.ablation_group,
    )
    if not entry.model and _is_fusion_variant(variant.name) and len(variant.modalities) < 2:
        raise InputError("it fuses modalities, and there is only one. Remove it or add a modality.")
    if is_renamed and (overrides or entry.modalities):
        _require_different(
            variant,
            _apply_overrides(base, {}, None, study, available),
            list(overrides) or ["modalities"],
        )
    is_listed = (
        variant.name in previous_variants
        and variant.definition == previous_variants[variant.name].definition
    )
    if not (entry.cross or entry.ablate) or (entry.ablate and not is_listed):
        yield variant
    for changes in [*expand_ablate(entry.ablate), *expand_cross(entry.cross)]:
        changed_variant = replace(
            _apply_changes(variant, changes, study, available),
            name=f"{variant.name}[{','.join(map(str, changes))}]",
            compare_to=entry.compare_to or variant.name,
            cell=None,
            ablation_group=None,
        )
        if changes[0].key in entry.cross:
            levels = {change.key: change.display_value for change in changes}
            yield replace(changed_variant, cell=Cell(of=variant.name, levels=levels))
        else:
            _require_different(
                changed_variant, variant, [f"{changes[0].key}: {changes[0].display_value}"]
            )
            yield replace(changed_variant, ablation_group=f"{variant.name}[{changes[0].key}]")


def _apply_changes(
    variant: Variant, changes: tuple[Change, ...], study: Study, available: AvailableData
) -> Variant:
    overrides, modalities, options_by_name = (
        {},
        variant.modalities,
        available.options | variant.derived_modalities,
    )
    for change in (change for change in changes if change.key == "modalities"):
        names = change.value if isinstance(change.value, list) else [change.value]
        modalities = _match_names(
            list(map(str, names)), [*available.modalities, *available.columns], "modality"
        )
    derived_names = dict(zip(modalities, modalities, strict=True))  # after option changes
    for change in (change for change in changes if change.key != "modalities"):
        if change.key in variant.model.defaults or not (
            modality_option := parse_modality_option(change, modalities)
        ):
            overrides[change.key] = change.value
            continue
        modality, option = modality_option
        old_options = options_by_name.get(derived_names[modality]) or Modality(column=modality)
        if (
            new_options := apply_modality_option(old_options, option, change)
        ) != old_options.model_copy(update={"files": None}):
            derived_names[modality] = (
                f"{derived_names[modality]}-{option}-{change.display_value}".casefold()
            )
            if options_by_name.setdefault(derived_names[modality], new_options) != new_options:
                raise _make_name_conflict_error(derived_names[modality])
    derived_modalities = {
        name: options_by_name[name]
        for name in derived_names.values()
        if name in options_by_name.keys() - available.options
    }
    return _apply_overrides(
        replace(
            variant, modalities=tuple(derived_names.values()), derived_modalities=derived_modalities
        ),
        overrides,
        None,
        study,
        available,
    )


def _make_name_conflict_error(modality: str) -> InputError:
    return InputError(
        f"{modality} would name two different sets of modality options. Give the values distinct names."
    )


def _create_variant(
    name: str, model: Model, available: AvailableData, single: bool = False
) -> Variant:
    modalities = available.list_compatible_modalities(model) or available.modalities
    if model.needs_series:
        modalities = [m for m in modalities if m not in available.matrix_modalities] or modalities
    if single or model.single:
        modalities = ["fmri"] if "fmri" in modalities else modalities[:1]
    return Variant(
        name, model, tuple(modalities), tuple(available.tasks), {}, None, single or model.single
    )


def _create_built_in_variant(
    name: str, available: AvailableData, previous_variants: dict[str, Variant]
) -> Variant:
    entries, key = get_built_in_variants(), name.casefold()
    if key in entries:
        entry = dict(entries[key])
        variant = _create_variant(
            key, find_model(entry.pop("model")), available, entry.pop("single", False)
        )
        return replace(variant, compare_to=entry.pop("compare_to", None), overrides=entry)
    columns = [*available.modalities, *available.columns]
    if key in columns:
        single_modality_data = replace(available, modalities=[key])
        model, base = ("ridge", "ridge") if available.is_vector(key) else ("mgf", "brain_mgf")
        return replace(
            _create_variant(key, find_model(model), single_modality_data), compare_to=base
        )
    if key in ("eeg", "fmri"):
        raise InputError(f"the cohort has no column {key}. Remove the variant or add the column.")
    raise InputError(
        f"{name} is unknown. {suggest_name(name, [*entries, *columns, *previous_variants])}"
    )


def _apply_overrides(
    base: Variant,
    new_overrides: dict[str, Any],
    modalities: list[str] | None,
    study: Study,
    available: AvailableData,
) -> Variant:
    """Return `base` with `new_overrides`. Precedence: overrides, the search, `study.settings`."""
    model, used_modalities = base.model, base.modalities
    if modalities:
        used_modalities = _match_names(
            modalities, [*available.modalities, *available.columns], "modality"
        )
    if not used_modalities:
        raise InputError(
            "the cohort has no column eeg or fmri. Name yours, or their `files`, under data.modalities."
        )
    if base.single and len(used_modalities) > 1:
        raise InputError(
            f"it takes one modality, not {format_truncated_list(used_modalities)}. Make a variant for each."
        )
    overrides = base.overrides | validate_settings(new_overrides, model)
    study_settings = {
        k: v for k, v in study.settings.get_explicit_settings().items() if k in model.defaults
    }
    settings = model.get_defaults(available.participant_count) | study_settings | overrides
    space = resolve_search_space(study.search, model, overrides)
    settings |= resolve_adjustment_settings(study, model, settings, space, available.labels)
    inactive = find_inactive_settings(
        {k: v for k, v in settings.items() if k not in space}, len(used_modalities)
    )
    space = {name: dimension for name, dimension in space.items() if name not in inactive}
    errors = [
        f"{k} would change nothing, as {inactive[k]}. Remove it."
        for k in new_overrides
        if k in inactive
    ]
    errors += [
        f"the model's setting {name} has no default. Give it a value, or call it `nodes` if it is the features' width."
        for name, value in settings.items()
        if value is REQUIRED and not (name in space and not space[name].when)
    ]
    errors += filter(None, (available.describe_mismatch(model, m) for m in used_modalities))
    if is_estimator(model.name):
        errors += validate_estimator(model.name, settings, space, study.data.target == "number")
    features = (
        space["features"].choices or [] if "features" in space else [settings.get("features")]
    )
    if (model.needs_series or "tangent" in features) and (
        matrix_modalities := available.matrix_modalities & {*used_modalities}
    ):
        errors.append(
            f"tangent space needs time series, and {format_truncated_list(sorted(matrix_modalities))} has connectivity "
            "matrices. Remove it, or give the series."
        )
    if errors:
        raise InputError(*errors)
    return replace(
        base,
        modalities=used_modalities,
        overrides=overrides,
        settings=settings,
        space=space,
        from_matrices=available.matrix_modalities.issuperset(used_modalities),
    )


def _match_names(names: list[str], valid_names: list[str], kind: str) -> tuple[str, ...]:
    """Return `names` in the spelling and order of `valid_names`, so that order changes no fit id."""
    requested = {name.casefold() for name in names}
    for name in requested - {k.casefold() for k in valid_names}:
        raise InputError(f"the study has no {kind} {name}. {suggest_name(name, valid_names)}")
    return tuple(name for name in valid_names if name.casefold() in requested)


def _require_different(variant: Variant, base: Variant, changes: list[str]) -> None:
    if variant.definition == base.definition:
        raise InputError(
            f"{format_truncated_list(changes)} would change nothing for {base.name}. Give another value or remove it."
        )


def _require_unique(
    variant: Variant, previous_variants: dict[str, Variant], available: AvailableData
) -> None:
    if variant.name in previous_variants:
        raise InputError(f"two variants are named {variant.name}. Give each its own name.")
    # With one modality, brain_mgf and that modality's variant are legitimately equal.
    standard_names = {*get_built_in_variants(), *available.modalities, *available.columns}
    definition = variant.definition
    for other in previous_variants.values():
        for modality in variant.derived_modalities.keys() & other.derived_modalities.keys():
            if variant.derived_modalities[modality] != other.derived_modalities[modality]:
                raise _make_name_conflict_error(modality)
        if (variant.cell and variant.cell.of) != (other.cell and other.cell.of):
            continue  # a factorial needs all its cells, and equal fits are trained once
        is_comparable = other.model == variant.model and {*other.tasks} & {*variant.tasks}
        if (
            is_comparable
            and not standard_names >= {variant.name, other.name}
            and other.definition == definition
        ):
            raise InputError(
                f"{variant.name} would be the same as {other.name}. Remove one of them."
            )
