"""Build a `Design` in stages. Each returns a new value and leaves its inputs unchanged.

Every check that needs only the cohort table comes before the files are read, which can take hours.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from brainmgf.config.schema import MAX_FITS, Study
from brainmgf.config.variants import AvailableData, Variant, resolve_variants
from brainmgf.data.cohort_index import CohortIndex, build_cohort_index
from brainmgf.data.consistency import check_unused_options
from brainmgf.data.graphs.features import check_amplitude_units
from brainmgf.data.graphs.node_labels import load_node_table
from brainmgf.data.loader import Cohort, pair_files, read_files
from brainmgf.data.recording_lengths import check_recording_lengths
from brainmgf.data.table.covariates import CovariateMetadata, infer_covariates, read_covariates
from brainmgf.data.table.families import get_family_column
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from brainmgf.planning.design import Design, count_fits
from brainmgf.planning.splits import Fold, Splitter
from trainables.targets import create_target
from trainables.types import Covariates

_MAX_BYTES_READ_AFTER_ERROR = 100e6  # a few seconds of reading
_DEFAULT_INNER_FOLDS = 5

type Files = dict[str, dict[int, Path]]  # by modality and row


@dataclass(frozen=True)
class _Request:
    """A study resolved against its cohort table, before any recording is opened."""

    study: Study
    origin: str
    cohort_index: CohortIndex
    available: AvailableData
    variants: list[Variant]  # provisional: some defaults depend on the files' contents
    errors: tuple[str, ...]


@dataclass(frozen=True)
class _Sample:
    """The splits and covariates, which depend on which recordings are used but not on signals."""

    splitter: Splitter
    folds: list[Fold]
    covariate_columns: list[CovariateMetadata]
    covariates: Covariates | None


def make_design(
    study: Study,
    origin: str,
    known_errors: list[str],
    before_reading: Callable[[], None] = lambda: None,
) -> Design:
    """Raise every error at once. `before_reading` is called if the cohort table has none."""
    request = _resolve_request(study, origin, known_errors)
    unread_cohort, files = _select_files(request)
    errors, sample = list(request.errors), None
    if not request.cohort_index.errors:
        with _collect_errors(errors):
            sample = _build_sample(request, unread_cohort)
    if not (errors or unread_cohort.errors):
        before_reading()
    elif _count_bytes(files) >= _MAX_BYTES_READ_AFTER_ERROR:
        raise InputError(*errors, *unread_cohort.errors)

    cohort = _read_cohort(unread_cohort, files)
    errors += _check_graphs(cohort, files, origin) + cohort.errors
    if errors or sample is None:
        raise InputError(*errors)
    # Reading excludes the recordings that are too short.
    if (
        cohort.rows != unread_cohort.rows
        or cohort.missing_modalities != unread_cohort.missing_modalities
    ):
        sample = _build_sample(request, cohort)

    design = Design(
        request.study,
        replace(cohort, covariates=sample.covariates),
        _finalise_variants(request, cohort, files),
        sample.splitter,
        sample.folds,
        covariates=sample.covariate_columns,
    )
    design.check_folds()
    return _choose_inner_folds(design, _list_inner_fold_candidates(request.study, request.variants))


def _resolve_request(study: Study, origin: str, known_errors: list[str]) -> _Request:
    """Raise only if no later stage can run. Other errors are returned in the request."""
    try:
        cohort_index = build_cohort_index(study.data, validation=study.validation)
    except InputError as error:
        raise InputError(*known_errors, *error.errors) from None
    study = _resolve_families(study, get_family_column(cohort_index.schema))
    available = AvailableData(
        list(cohort_index.modalities),
        [column for column in cohort_index.file_columns if column not in cohort_index.modalities],
        cohort_index.tasks,
        cohort_index.table["participant"].nunique(),
        options=dict(cohort_index.modalities),
        labels=cohort_index.labels,
    )
    variants, variant_errors = resolve_variants(study, available)
    errors = [
        *known_errors,
        *(f"{origin}: {error}" for error in variant_errors),
        *cohort_index.errors,
    ]
    errors += [
        f"{origin}: data.outcomes: the cohort has no column {name}. "
        f"{suggest_name(name, cohort_index.table)}"
        for name in study.data.outcomes
        if name not in cohort_index.table
    ]
    if study.validation.threshold and len(cohort_index.labels) != 2:
        errors.append(f"{origin}: validation.threshold is for two labels. Remove it.")
    group_count = cohort_index.table.get(
        study.validation.group_by, cohort_index.table.index
    ).nunique()
    largest_study = [*_list_inner_fold_candidates(study, variants), study][0]
    if (fit_count := sum(count_fits(largest_study, v, group_count) for v in variants)) > MAX_FITS:
        raise InputError(
            *errors,
            f"{origin}: it asks for about {fit_count:.3g} fits, and the limit is {MAX_FITS:,}. "
            "Search with `method: tpe` and `trials`, or lower repeats or permutations.",
        )
    return _Request(study, origin, cohort_index, available, variants, tuple(errors))


def _resolve_families(study: Study, column: str | None) -> Study:
    """Record the family column. Grouping by it is the default, since no split divides a family."""
    if not column:
        return study
    validation = study.validation
    if validation.group_by == column:
        validation = validation.model_copy(update={"group_by": "participant"})
    data = study.data.model_copy(update={"family_from": column})
    return study.model_copy(update={"data": data, "validation": validation})


def _select_files(request: _Request) -> tuple[Cohort, Files]:
    """Return the unread cohort of the tasks and modalities that are used, and its files."""
    cohort_index, variants, data = request.cohort_index, request.variants, request.study.data
    if tasks := [task for task in cohort_index.tasks if any(task in v.tasks for v in variants)]:
        table = cohort_index.table[cohort_index.table["task"].isin(tasks)]
        cohort_index = replace(cohort_index, tasks=tasks, table=table)
    derived_modalities = {
        m: options for v in variants for m, options in v.derived_modalities.items()
    }
    cohort_index = replace(cohort_index, modalities=cohort_index.modalities | derived_modalities)
    modalities = {*(data.modalities or []), *(m for v in variants for m in v.modalities)}
    return pair_files(cohort_index, sorted(modalities), data.missing == "keep")


def _build_sample(request: _Request, cohort: Cohort) -> _Sample:
    errors: list[str] = []
    with _collect_errors(errors):
        splitter, folds = _split_cohort(request.study, cohort)
    with _collect_errors(errors):
        columns, covariates = _read_covariates(request, cohort)
    if errors:
        raise InputError(*errors)
    return _Sample(splitter, folds, columns, covariates)


def _split_cohort(study: Study, cohort: Cohort) -> tuple[Splitter, list[Fold]]:
    target = create_target(len(cohort.index.labels))
    present = [*map(cohort.get_presence_mask, cohort.graphs)]
    splitter = Splitter(cohort.table, study.validation, target, present, cohort.families)
    folds, errors = list[Fold](), list[str]()
    for task in cohort.index.tasks:
        with _collect_errors(errors):
            folds += splitter.make_folds(task, cohort.labels)
    if errors and cohort.exclusion_reasons:
        reasons = format_truncated_list(dict.fromkeys(cohort.exclusion_reasons.values()), 3)
        errors[-1] += f" {len(cohort.exclusion_reasons)} recordings were left out: {reasons}."
        if cohort.list_incomplete_exclusions():
            errors[-1] += " `data: {missing: keep}` uses those that have some of the modalities."
    if errors:
        raise InputError(*errors)
    return splitter, folds


def _read_covariates(
    request: _Request, cohort: Cohort
) -> tuple[list[CovariateMetadata], Covariates | None]:
    if not (cohort.rows and (columns := infer_covariates(request.study, cohort))):
        return [], None
    combat = [v.name for v in request.variants if "combat" in v.get_setting_values("adjust")]
    if combat and columns[0].categories is None:
        raise InputError(
            f"variant {format_truncated_list(combat)}: ComBat needs a covariate with categories, "
            "such as site. Add one, list it under data.categories, or use `adjust: regress`."
        )
    cohort_index = cohort.index
    reading = read_covariates(
        cohort.table, columns, cohort_index.origin, cohort_index.labels, cohort_index.schema
    )
    return columns, reading.covariates


def _read_cohort(unread_cohort: Cohort, files: Files) -> Cohort:
    """Return a copy of `unread_cohort` with its graphs."""
    cohort = replace(
        unread_cohort,
        graphs={modality: {} for modality in unread_cohort.graphs},
        exclusion_reasons=dict(unread_cohort.exclusion_reasons),
        errors=list(unread_cohort.errors),
        missing_modalities=dict(unread_cohort.missing_modalities),
    )
    read_files(cohort, files)
    return cohort


def _check_graphs(cohort: Cohort, files: Files, origin: str) -> list[str]:
    """Return errors for options and node names that mismatch the files, and empty modalities."""
    errors = []
    for modality, graphs in cohort.graphs.items():
        if graphs and len(graphs) == cohort.get_presence_mask(modality).sum():
            options, paths = cohort.index.get_options(modality), list(files[modality].values())
            errors += check_unused_options(modality, options, list(graphs.values()), paths)
            with _collect_errors(errors):
                load_node_table(cohort, modality)
    return errors + [
        f"{origin}: no recording has a usable {modality}. Remove that modality, or add its files."
        for modality in cohort.graphs
        if cohort.rows and not cohort.get_presence_mask(modality).any()
    ]


def _finalise_variants(request: _Request, cohort: Cohort, files: Files) -> list[Variant]:
    """Return the variants for the kind of data that was read and the participants that remain."""
    available = replace(
        request.available,
        participant_count=cohort.table["participant"].nunique(),
        matrix_modalities=frozenset(
            m for m in cohort.graphs if cohort.get_first_graph(m).is_matrix
        ),
        eeg_modalities=frozenset(m for m in cohort.graphs if cohort.get_first_graph(m).bands),
    )
    variants, errors = resolve_variants(request.study, available)
    errors += _check_eeg(request.study, cohort, variants, files) + check_recording_lengths(cohort)
    if errors:
        raise InputError(*(f"{request.origin}: {error}" for error in errors))
    return variants


def _check_eeg(study: Study, cohort: Cohort, variants: list[Variant], files: Files) -> list[str]:
    """Return the errors of events without EEG recordings, and of power in mixed units."""
    eeg = {m for m in cohort.graphs if cohort.get_first_graph(m).kind == "eeg"}
    unused_keys = [
        f"modalities.{m}.event"
        for m in cohort.graphs
        if m not in eeg and cohort.index.get_options(m).event
    ]
    unused_keys += ["event_from"] if study.data.event_from and not eeg else []
    errors = [
        f"data.{key} is for EEG recordings, and these files are none. Remove it."
        for key in unused_keys
    ]
    for m in sorted({m for v in variants if v.model.uses_power for m in v.modalities}):
        if cohort.get_first_graph(m).bands:
            errors += check_amplitude_units(cohort.graphs[m], files[m])
    return errors


def _list_inner_fold_candidates(study: Study, variants: list[Variant]) -> list[Study]:
    """Return the study with each default number of inner folds, the preferred one first.

    One hold-out set would withhold participants from the networks that the controls learn from,
    and would choose among many sampled candidates by chance.
    """
    is_sampled = study.search.method != "grid" and any(variant.space for variant in variants)
    has_networks = not all(variant.model.whole_side for variant in variants)
    if not (is_sampled or has_networks) or "inner_folds" in study.validation.model_fields_set:
        return []
    return [
        study.model_copy(
            update={"validation": study.validation.model_copy(update={"inner_folds": n})}
        )
        for n in range(_DEFAULT_INNER_FOLDS, 1, -1)
    ]


def _choose_inner_folds(design: Design, candidates: list[Study]) -> Design:
    """Return the design of the first of `candidates` that the cohort supports, else `design`."""
    for study in candidates:
        with suppress(InputError):
            splitter, folds = _split_cohort(study, design.cohort)
            candidate = replace(design, study=study, splitter=splitter, folds=folds)
            candidate.check_folds()
            return candidate
    return design


def _count_bytes(files: Files) -> int:
    return sum(p.stat().st_size for paths in files.values() for p in paths.values() if p.exists())


@contextmanager
def _collect_errors(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        errors += error.errors
