"""Write a commented study file for a cohort."""

import glob
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from brainmgf.config.schema import SCHEMA_FILE, DataSection, Modality, render_json_schema
from brainmgf.data.cohort_index import FILE_EXTENSIONS, CohortIndex, build_cohort_index
from brainmgf.data.discovery.companion_files import EEG_EXTENSIONS, is_eeg
from brainmgf.data.discovery.patterns import suggest_patterns
from brainmgf.data.graphs.cache import load_graphs
from brainmgf.data.graphs.connectome import SUFFIX
from brainmgf.data.table.schema import MAX_LEVELS, ColumnSpec
from brainmgf.errors import InputError
from brainmgf.utils.files import require_empty_directory, write_atomically

_MAX_SCANNED_FILES = 100_000
_SMALL_COHORT_SIZE = 100
_LIKELY_LABEL = re.compile(r".*(group|diagnos|condition|class).*|dx|drug")
_LIKELY_NEGATIVE = re.compile(
    r"(?i)0|no|false|hc|healthy|controls?|baseline|placebo|rest|pre|before|sham"
)
_NOT_APPLICABLE = r"(?i)(|none|na|n/a|nan|-|not applicable)"
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Validate it with `brainmgf check {file}`, then run `brainmgf sweep {file}`.
name: {name}
data:
  cohort: {cohort} # a table, a PsiConnect or BIDS directory, or simulated
{labels}
  modalities: # each takes options, such as {{crop: [0, 60], band: [1, 40]}}
{modalities}
validation:
  folds: 5
  repeats: {repeats} # with under {small_cohort_size} participants, one repeat gives a noisy score
  group_by: participant # or a column such as site, to test on sites not trained on
  permutations: 999 # a permutation test, which for ridge takes seconds
  permute_variants: [ridge]
# Without this list you get every model of the paper, which takes longer.
variants:
{variants}
  # - {{base: brain_mgf, ablate: {{density: [0.1, 0.2], edges: [none]}}}}
  # - {{name: mine, model: "my_models.py:MyNet"}}
settings: {{epochs: 100, patience: 8}}
# search: {{method: tpe, trials: 20, space: wide}}
report: true # false: CSV and text tables only
"""


def write_template(path: Path, cohort: str, files: Path | None) -> Path:
    require_empty_directory(path)
    cohort_index = build_cohort_index(DataSection(cohort=cohort), labelled=False)
    modalities = _detect_modalities(cohort_index, files)
    variants = ["brain_mgf", "brain_mgf_plus", "chance", "linear", "ridge"]
    if any(_is_eeg_modality(cohort_index, name, options) for name, options in modalities.items()):
        variants += ["band_power", "filter_bank"]
    if len(modalities) > 1:
        variants = [*modalities, "late_fusion", "no_gate", *variants]
    repeats = 1  # the simulated cohort is for a quick look
    if cohort != "simulated":
        repeats = 5 if cohort_index.table["participant"].nunique() < _SMALL_COHORT_SIZE else 1
        cohort = os.path.relpath(Path(cohort).resolve(), path.resolve().parent)
    text = _TEMPLATE.format(
        schema=SCHEMA_FILE,
        file=" ".join(path.name.split()),
        name=_format_yaml(path.stem),
        cohort=_format_yaml(cohort),
        repeats=repeats,
        small_cohort_size=_SMALL_COHORT_SIZE,
        labels="\n".join(
            f"  {line}"
            for line in _build_label_lines(cohort_index)
            + _build_missing_lines(cohort_index, list(modalities))
        ),
        modalities="\n".join(
            f"    {_format_yaml(name)}: {options}" for name, options in modalities.items()
        ),
        variants="\n".join(f"  - {_format_yaml(name)}" for name in variants),
    )
    write_atomically(path, text)
    write_atomically(path.with_name(SCHEMA_FILE), render_json_schema())
    return path


def _is_eeg_modality(cohort_index: CohortIndex, name: str, options: str) -> bool:
    """Return whether the modality's files are EEG recordings. A .mat file must be read to tell."""
    if options != "{}":  # a pattern of file names
        return options.lower().rstrip('"}').endswith(EEG_EXTENSIONS)
    path = next(
        filter(None, (cohort_index.get_path(row, name) for row in cohort_index.table.index)), None
    )
    if path and path.suffix.lower() in (".mat", SUFFIX):
        return any(graph.bands for graph in load_graphs([(path, Modality())]).graphs.values())
    return bool(path and is_eeg(path))


def _build_label_lines(cohort_index: CohortIndex) -> list[str]:
    table = cohort_index.table.drop(columns=["participant", "task", *cohort_index.file_columns])
    schema = cohort_index.schema
    table = table[[name for name in table if schema[name].type != "id"]]
    targets = {
        name: line for name in table if (line := _build_target_line(table[name], schema[name]))
    }
    label_columns = (
        ["label"] if table["label"].any() else list(filter(_LIKELY_LABEL.fullmatch, targets))
    )
    if len(label_columns) == 1 and label_columns[0] in targets:
        source = (
            [] if label_columns == ["label"] else [f"label_from: {_format_yaml(label_columns[0])}"]
        )
        return [
            *source,
            targets[label_columns[0]],
            *_build_outcome_lines(table, schema[label_columns[0]]),
        ]
    suggestions = [
        f"# label_from: {_format_yaml(column)} # with {line.partition(' # ')[0]}"
        for column, line in targets.items()
    ]
    return [*(suggestions or ["# label_from: COLUMN"]), "# labels: [NEGATIVE, POSITIVE]"]


def _build_target_line(cells: pd.Series, spec: ColumnSpec) -> str:
    """Return the YAML line that makes `cells` the target, or "" if they cannot be one."""
    if spec.is_quantity(cells):
        return "target: number # the label is a quantity"
    values = sorted(
        {*cells} - {""}, key=lambda value: (not _LIKELY_NEGATIVE.fullmatch(value), value)
    )
    if len(values) == 2:
        return f"labels: {_format_yaml(values)} # negative, then positive: check the order"
    is_multiclass = 2 < len(values) <= min(MAX_LEVELS, len(cells) // 2)
    return (
        f"labels: {_format_yaml(values)} # to predict only some, see data.where"
        if is_multiclass
        else ""
    )


def _build_missing_lines(cohort_index: CohortIndex, modalities: list[str]) -> list[str]:
    is_present = (
        cohort_index.table[[name for name in modalities if name in cohort_index.file_columns]] != ""
    )
    incomplete_count = (is_present.any(axis=1) & ~is_present.all(axis=1)).sum()
    line = (
        f"missing: drop # keep: also use the {incomplete_count} recordings "
        "that lack some of the modalities"
    )
    return [line] if incomplete_count else []


def _build_outcome_lines(table: pd.DataFrame, spec: ColumnSpec) -> list[str]:
    """Return YAML lines for the columns that determine the label.

    A confound such as site can determine it too. So a column is declared an outcome only if it is
    missing for exactly the rows of some labels, as the side of a lesion is for controls.
    """
    certain_outcomes, possible_outcomes, label = list[str](), list[str](), spec.name
    numbers = pd.Series(spec.to_numbers(table[label]), table.index)
    is_quantity = spec.is_quantity(table[label])
    for column in table.columns.difference([label, "label"], sort=False):
        if is_quantity:
            possible_outcomes += [column] if _is_binned_label(table[column], numbers) else []
            continue
        is_missing = table[column].str.fullmatch(_NOT_APPLICABLE)
        determines_label = table.groupby(column)[label].nunique().max() == 1
        if is_missing.nunique() == 2 and (is_missing.groupby(table[label]).nunique() == 1).all():
            certain_outcomes.append(column)
        elif determines_label and table[column].nunique() <= len(table) / 2:
            possible_outcomes.append(column)
    lines = []
    if certain_outcomes:
        lines.append(
            f"outcomes: {_format_yaml(certain_outcomes)} "
            "# follow from the label, and so are no confounds"
        )
    if possible_outcomes:
        lines.append(
            f"# outcomes: {_format_yaml(certain_outcomes + possible_outcomes)} # only if they "
            "follow from the label; they determine it, which can make the result confounded"
        )
    return lines


def _is_binned_label(column: pd.Series, label: pd.Series) -> bool:
    """Return whether the values of `column` are ranges of `label`, as age groups are of age."""
    ranges = label.groupby(column).agg(["min", "max"]).dropna()
    bounds = ranges.sort_values("min").to_numpy().ravel()
    return 1 < len(ranges) <= len(column) / 2 and bool((bounds[1:] >= bounds[:-1]).all())


def _detect_modalities(cohort_index: CohortIndex, files: Path | None) -> dict[str, str]:
    """Return each modality's options as YAML. A table without paths gets file name patterns."""
    if cohort_index.file_columns and not files:
        standard_columns = [name for name in cohort_index.file_columns if name in ("eeg", "fmri")]
        return dict.fromkeys(standard_columns or cohort_index.file_columns, "{}")
    names = (
        os.path.relpath(file, cohort_index.directory)
        for file in _iterate_supported_files(files or cohort_index.directory)
    )
    patterns = suggest_patterns(cohort_index.table, names)
    if not patterns:
        raise InputError(
            f"{cohort_index.origin}: it has no column of files, and the names of those in "
            f"{files or cohort_index.directory} follow no one pattern with its participants. "
            "Give their directory with --files, or add a column fmri or eeg with each row's path."
        )
    modality_names = _derive_modality_names(patterns)
    return {
        name: f"{{files: {_format_yaml(pattern)}}}"
        for name, pattern in zip(modality_names, patterns, strict=True)
    }


def _iterate_supported_files(root: Path) -> Iterator[Path]:
    names = islice(glob.iglob("**", root_dir=root, recursive=True), _MAX_SCANNED_FILES)  # noqa: PTH207
    return (root / name for name in names if name.lower().endswith(FILE_EXTENSIONS))


def _derive_modality_names(patterns: list[str]) -> list[str]:
    """Name each pattern by its distinctive words. Names appear in tables, so none is guessed."""
    path_tails = (
        " ".join(Path(re.sub(r"\{.*?\}", " ", pattern)).parts[-2:]) for pattern in patterns
    )
    words = [re.findall(r"[a-z0-9]+", end.lower()) for end in path_tails]
    kinds = ["_".join(sorted({"eeg", "fmri"} & {*pattern_words})) for pattern_words in words]
    names = []
    for kind, pattern_words in zip(kinds, words, strict=True):
        distinctive_words = [
            word
            for word in dict.fromkeys(pattern_words)
            if not all(word in other for other in words)
        ]
        names.append(
            kind
            if kind in ("eeg", "fmri") and kinds.count(kind) == 1
            else "_".join(distinctive_words) or "connectivity"
        )
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]


def _format_yaml(value: str | list[str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_yaml, value))}]"
    is_plain_scalar = re.fullmatch(r"(?i)(?!(true|false|null|\.nan|\.inf)$)[a-z.][\w./-]*", value)
    return value if is_plain_scalar else json.dumps(value, ensure_ascii=False)
