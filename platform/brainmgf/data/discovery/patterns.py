"""Matches files to table rows by a pattern such as `matrices/sub-{participant}.csv`."""

import glob
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from brainmgf.data.discovery.companion_files import is_eeg
from brainmgf.data.table.ids import normalize_id
from brainmgf.errors import InputError, format_truncated_list, suggest_name

# Where a cell may start or end, so that the id 1 does not match the file of participant 11.
_TOKEN_BOUNDARY = r"(?!(?<=\d)\d)(?!(?<=[^\W\d_])[^\W\d_])"
_MIN_ROW_COVERAGE = 0.8  # of the rows, for a pattern to be proposed


class NoMatchingFileError(InputError):
    pass


def is_recording(path: Path) -> bool:
    """Return whether `path` is a file, or a directory in an EEG format such as MFF."""
    return path.is_file() or (path.is_dir() and is_eeg(path))


def match_row_files(table: pd.DataFrame, pattern: str, directory: Path) -> list[str]:
    """Return each row's file, relative to `directory`, or an empty string if it has none."""
    parts = re.split(r"(\{[^{}]*\}|\*+)", str(Path(pattern.replace("\\", "/")).expanduser()))
    columns = [part[1:-1].strip().casefold() for part in parts[1::2] if part[0] == "{"]
    if not columns:
        raise InputError(f"{pattern} names no column. Put {{participant}} in place of the id.")
    if missing_columns := [column for column in columns if column not in table]:
        raise InputError(
            f"the table has no column {missing_columns[0]}. "
            f"{suggest_name(missing_columns[0], table)}"
        )
    wildcards = "".join("*" if i % 2 else glob.escape(part) for i, part in enumerate(parts))
    names = sorted(glob.glob(re.sub(r"\*+", "*", wildcards), root_dir=directory))  # noqa: PTH207
    greedy, lazy = (_compile_pattern(parts, table, star) for star in ("[^/]*", "[^/]*?"))
    files_by_key = defaultdict(list)
    for name in names:
        keys = {
            _get_key(columns, m.groups())
            for expression in (greedy, lazy)
            if (m := expression.fullmatch(_normalize_unicode(name)))
        }
        if len(keys) > 1:
            raise InputError(f"{name} matches several rows. Make {pattern} more specific.")
        if keys and (is_recording(directory / name) or not (directory / name).is_dir()):
            files_by_key[keys.pop()].append(name)
    files = [files_by_key[_get_key(columns, cells)] for cells in table[columns].to_numpy()]
    if duplicates := next((matches for matches in files if len(matches) > 1), None):
        raise InputError(
            f"{format_truncated_list(duplicates)} all match one row. Make {pattern} more specific."
        )
    if not any(files):
        example = f", though there is {names[0]}" if names else ""
        raise NoMatchingFileError(
            f"no file in {directory} matches {pattern} and a row of the table{example}. Fix the "
            "pattern: it is relative to the table."
        )
    return [matches[0] if matches else "" for matches in files]


def suggest_patterns(table: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Return the patterns that match most rows one to one with the relative paths `names`."""
    rows_by_id = defaultdict(list)
    for row, cells in enumerate(table.to_dict("records")):
        rows_by_id[_normalize_cell(cells["participant"])].append((row, cells))
    id_expression = re.compile(_build_token_expression(table["participant"]), re.I)
    rows_by_pattern: dict[str, dict[str, int]] = defaultdict(dict)  # each file's row index
    for name in names:
        for participant_id in {*map(_normalize_cell, id_expression.findall(name))}:
            for row, cells in rows_by_id[participant_id]:
                pattern = name
                matching_columns = [
                    c for c, cell in cells.items() if cell and _normalize_cell(cell) in name.lower()
                ]
                for column in dict.fromkeys(["participant", *matching_columns]):
                    # The lookahead skips the existing placeholders.
                    expression = _build_token_expression([cells[column]]) + r"(?![^{]*\})"
                    placeholder = f"{{{column}}}".replace("\\", r"\\")
                    pattern = re.sub(expression, placeholder, pattern, flags=re.I)
                    rows_by_pattern[pattern][name] = row
    patterns, matched_files = [], set[str]()
    for pattern in sorted(
        rows_by_pattern, key=lambda pattern: (-len(rows_by_pattern[pattern]), pattern.count("{"))
    ):
        files = rows_by_pattern[pattern]
        has_coverage = len({*files.values()}) == len(files) >= _MIN_ROW_COVERAGE * len(table)
        if has_coverage and matched_files.isdisjoint(files):
            patterns.append(pattern)
            matched_files.update(files)
    return sorted(patterns)


def _get_key(columns: list[str], cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        normalize_id(cell) if column == "participant" else _normalize_cell(cell)
        for column, cell in zip(columns, cells, strict=True)
    )


def _compile_pattern(parts: list[str], table: pd.DataFrame, star: str) -> re.Pattern[str]:
    """Compile `parts`, in which text and wildcards alternate, with `star` for each `*`.

    A cell next to a `*` must match a complete word or number.
    """
    pieces = []
    for i, part in enumerate(parts):
        if i % 2 == 0:
            pieces.append(re.escape(_normalize_unicode(part)) or _TOKEN_BOUNDARY)
        elif part[0] == "*":
            pieces.append(star)
        elif part[1:-1].strip().casefold() == "participant":
            pieces.append(_build_id_expression(table["participant"]))
        else:
            pieces.append(_build_alternation(table[part[1:-1].strip().casefold()]))
    return re.compile("".join(pieces), re.I)


def _build_id_expression(ids: Iterable[str]) -> str:
    """Match each id as the table spells it, or in canonical form with any padding and separators."""
    spellings = {*ids} - {""}
    choices = {re.escape(_normalize_cell(id)): len(id) for id in spellings}
    for key in map(normalize_id, spellings):
        tokens = re.findall(r"\d+|[^\W\d_]+|[^-]", key)
        expression = "[-_ ]?".join(f"0*{t}" if t.isdigit() else re.escape(t) for t in tokens)
        choices[expression] = len(key)
    return f"((?:sub-)?(?:{'|'.join(sorted(choices, key=lambda c: (-choices[c], c)))}))"


def _build_token_expression(cells: Iterable[str]) -> str:
    return _TOKEN_BOUNDARY + _build_alternation(cells) + _TOKEN_BOUNDARY


def _build_alternation(cells: Iterable[str]) -> str:
    normalized_cells = sorted({*map(_normalize_cell, cells)} - {""}, key=len, reverse=True)
    choices = [f"0*{cell}" if cell.isdigit() else re.escape(cell) for cell in normalized_cells]
    return f"({'|'.join(choices)})"


def _normalize_cell(cell: str) -> str:
    """Fold case, and strip leading zeros, which spreadsheets drop and file names keep."""
    return cell.lstrip("0") or "0" if cell.isdigit() else _normalize_unicode(cell).lower()


def _normalize_unicode(text: str) -> str:
    """Return `text` in NFC, because macOS may decompose the accented letters of a file name."""
    return unicodedata.normalize("NFC", text)
