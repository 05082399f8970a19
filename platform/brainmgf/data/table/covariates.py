"""`data.covariates`: columns of the cohort as the numbers and categories that models adjust for."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel

from brainmgf.config.schema import Study
from brainmgf.data.loader import Cohort
from brainmgf.data.table.cells import parse_numbers
from brainmgf.data.table.column_types import infer_column
from brainmgf.data.table.families import encode_families
from brainmgf.data.table.participants import encode_participants
from brainmgf.data.table.reader import MISSING_MARKERS
from brainmgf.data.table.row_filter import normalize_value
from brainmgf.data.table.schema import ColumnSpec, Schema
from brainmgf.errors import InputError, format_truncated_list, suggest_name
from trainables.preprocessing.design_matrix import MIN_PARTICIPANTS_PER_TERM, find_common_categories
from trainables.types import Covariates, Split

_SITE = re.compile(r"(sites?|scanners?|cent(er|re)s?|batch(es)?)([\W_]*(id|no|number|code))?")
_MAX_Z = 10  # standard deviations, beyond which a new value is assumed to have another unit


class CovariateMetadata(BaseModel):
    """The encoding of one covariate column. It holds no value of a single participant."""

    name: str
    categories: list[str] | None = None  # those large enough for an offset; None if numeric
    limits: tuple[float, float] | None = None  # of a number: far beyond any value of the study
    is_date: bool = False  # if so, its numbers are days
    codes: list[float] = []  # numbers that stand for a missing value
    empty: int = 0  # recordings with an empty cell, or such a code
    unseen: int = 0  # test recordings whose category had no fitted offset


@dataclass
class ParsedCovariates:
    covariates: Covariates
    notes: dict[int, str]  # by row: which values were replaced by the average


def infer_covariates(study: Study, cohort: Cohort) -> list[CovariateMetadata]:
    """Return the metadata in a canonical order, with ComBat's site column first."""
    data, columns, errors = study.data, [], []
    for name in dict.fromkeys(data.covariates):
        try:
            _validate_covariate(name, study, cohort)
            columns.append(_infer_metadata(cohort.index.schema[name], cohort.table))
        except InputError as error:
            errors.append(f"{data.cohort}, the covariate {name}: {error}")
    term_count = sum(
        max(0, len(metadata.categories) - 1) if metadata.categories else 1 for metadata in columns
    )
    if 2 * term_count > (participant_count := cohort.table["participant"].nunique()) and not errors:
        errors.append(
            f"data.covariates: they need {term_count} slopes and offsets, too many to fit on {participant_count} "
            "participants. List fewer."
        )
    if errors:
        raise InputError(*errors)
    return sorted(
        columns,
        key=lambda metadata: (
            metadata.categories is None,
            not _SITE.fullmatch(metadata.name),
            -len(metadata.categories or ()),
            metadata.name,
        ),
    )


def read_covariates(
    table: pd.DataFrame,
    columns: Sequence[CovariateMetadata],
    origin: str,
    labels: Sequence[str] = (),
    schema: Schema | None = None,
) -> ParsedCovariates:
    """Parse the covariates of a study's recordings, or of new ones.

    Args:
        table: Text, with a row for each recording, and the column `participant`.
        columns: The output of `infer_covariates`.
        origin: The table's name in error messages.
        labels: The study's labels, if the recordings are for training.
        schema: The study's schema, likewise. New recordings take their types from `columns`.
    """
    values, notes, errors = [], defaultdict(list), []
    for metadata in columns:
        try:
            if metadata.name not in table:
                raise InputError(
                    "there is no such column, and the model needs it. Add it; a cell may be empty."
                )
            cells = table[metadata.name]
            if metadata.categories is not None:
                column = _hash_categories(cells, metadata.codes)
            elif schema:
                column = _parse_numeric_covariate(cells, schema[metadata.name], metadata)
            else:
                spec = infer_column(
                    metadata.name,
                    cells,
                    table["participant"],
                    "date" if metadata.is_date else "number",
                )
                column = _parse_numeric_covariate(cells, spec, metadata)
        except InputError as error:
            errors.append(f"{origin}, the covariate {metadata.name}: {error}")
            continue
        values.append(column)
        for row in table.index[np.isnan(column)]:
            notes[row].append(f"its {metadata.name} is missing")
        if metadata.categories is not None:
            fitted_codes = _hash_categories(pd.Series(metadata.categories, dtype=str), [])
            for row in table.index[~np.isnan(column) & ~np.isin(column, fitted_codes)]:
                notes[row].append(
                    f"the {metadata.name} {cells[row]} has no fitted offset, so it got the average"
                )
    if errors:
        raise InputError(*errors)
    families = encode_families(table, schema or {})
    covariates = Covariates(
        np.column_stack(values),
        tuple(metadata.categories is not None for metadata in columns),
        encode_participants(table) if families is None else families,
        tuple(labels),
    )
    return ParsedCovariates(covariates, {row: "; ".join(causes) for row, causes in notes.items()})


def count_unseen_categories(
    columns: Sequence[CovariateMetadata], covariates: Covariates, splits: Sequence[Split]
) -> list[CovariateMetadata]:
    """Return `columns` with `unseen` set to the count of test rows without a fitted offset.

    `splits` has one split of each outer fold.
    """
    updated_columns = []
    for metadata, codes in zip(columns, covariates.values.T, strict=True):
        is_unseen = np.zeros(len(codes), bool)
        for split in splits if metadata.categories is not None else []:
            outer_train = list(split.outer_train)
            fitted_codes = find_common_categories(
                codes[outer_train], covariates.participant_ids[outer_train]
            )
            is_unseen[split.test] |= ~np.isin(codes[split.test], fitted_codes)
        updated_columns.append(
            metadata.model_copy(update={"unseen": int(is_unseen[~np.isnan(codes)].sum())})
        )
    return updated_columns


def _validate_covariate(name: str, study: Study, cohort: Cohort) -> None:
    data, table = study.data, cohort.table
    if name in ("label", data.label_from):
        raise InputError("it is what is predicted. Remove it from data.covariates.")
    if name in data.outcomes:
        raise InputError(
            "data.outcomes says that it follows from the label, so adjusting for it would use the "
            "label. Remove it from one of the two."
        )
    if name in ("participant", data.participant_from, *cohort.index.file_columns):
        raise InputError("it names participants or files. Remove it from data.covariates.")
    if name not in table:
        raise InputError(f"there is no such column. {suggest_name(name, table)}")


def _infer_metadata(spec: ColumnSpec, table: pd.DataFrame) -> CovariateMetadata:
    name, cells, codes = spec.name, table[spec.name], spec.missing_codes
    if not spec.is_numeric:
        return _infer_category_metadata(name, cells, table["participant"], codes)
    if unreadable := sorted({*spec.find_unreadable(cells)}):
        raise InputError(
            f"it has {spec.type if spec.date_order else 'number'}s, but also "
            f"{format_truncated_list(unreadable)}. Correct or empty those cells, or list the column "
            "under data.categories."
        )
    numbers = spec.to_numbers(cells)
    finite = numbers[np.isfinite(numbers)]
    if len(np.unique(finite)) < 2:
        raise InputError("it has the same value everywhere, or none. Remove it.")
    margin = max(_MAX_Z * finite.std(), 3 * np.abs(finite - finite.mean()).max())
    step = 10 ** np.floor(np.log10(margin))  # coarse enough to hide any participant's value
    low, high = np.floor((finite.mean() - margin) / step), np.ceil((finite.mean() + margin) / step)
    empty_count = len(numbers) - len(finite)
    limits, is_date = (low * step, high * step), spec.type == "date"
    return CovariateMetadata(
        name=name, limits=limits, is_date=is_date, codes=codes, empty=empty_count
    )


def _infer_category_metadata(
    name: str, cells: pd.Series, participant_ids: pd.Series, codes: list[float]
) -> CovariateMetadata:
    hashes = pd.Series(_hash_categories(cells, codes), cells.index)
    if hashes.nunique(dropna=False) < 2:
        raise InputError("it has the same value everywhere, or none. Remove it.")
    is_common = hashes.isin(find_common_categories(hashes.to_numpy(), participant_ids.to_numpy()))
    rare_count = int((hashes.notna() & ~is_common).sum())
    if 2 * rare_count > hashes.count():
        examples = format_truncated_list(sorted({*cells[hashes.notna() & ~is_common]}), 3)
        raise InputError(
            f"most of its values, such as {examples}, have "
            f"fewer than {MIN_PARTICIPANTS_PER_TERM} participants. Write plain numbers, or merge categories."
        )
    return CovariateMetadata(
        name=name,
        categories=sorted(cells[is_common].groupby(hashes).first()),
        codes=codes,
        empty=int(hashes.isna().sum()),
    )


def _parse_numeric_covariate(
    cells: pd.Series, spec: ColumnSpec, metadata: CovariateMetadata
) -> np.ndarray:
    if spec.ambiguity:
        raise InputError(spec.ambiguity)
    if unreadable := sorted({*spec.find_unreadable(cells)}):
        raise InputError(
            f"it needs {'dates' if metadata.is_date else 'numbers'}, and has "
            f"{format_truncated_list(unreadable)}. Correct or empty those cells."
        )
    numbers = spec.parse(cells)
    numbers[np.isin(numbers, metadata.codes)] = np.nan
    low, high = metadata.limits or (-np.inf, np.inf)
    if outliers := sorted({*cells[(numbers < low) | (numbers > high)]}):
        raise InputError(
            f"{format_truncated_list(outliers)} lies far outside the study's values. "
            "Use the study's unit, or empty the cell if the value is missing."
        )
    return numbers


def _hash_categories(cells: pd.Series, missing_codes: list[float]) -> np.ndarray:
    """Return a code per cell that depends only on its text, so that all tables agree; NaN if missing."""
    digests = (hashlib.sha256(normalize_value(cell).encode()).digest() for cell in cells)
    codes = np.array([int.from_bytes(digest[:6]) for digest in digests], float)
    is_empty = cells.str.casefold().isin(["", *MISSING_MARKERS])
    return np.where(is_empty | np.isin(parse_numbers(cells, ".", ""), missing_codes), np.nan, codes)
