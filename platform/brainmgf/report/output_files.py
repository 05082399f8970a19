"""Write a results directory's output files. An index distinguishes them from the user's files."""

import re
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from brainmgf.tracking.results_directory import is_sweep_running
from brainmgf.utils.files import compute_checksum, write_atomically

REPORT = "report.html"
FileGroup = Literal["tables", "report"]

_INDEX_FILE, _LOCK_FILE = ".written.json", ".written.lock"
_PREVIOUS_DIRECTORY, _STUDY_FILE = "previous", "study.yaml"
_LEGACY_TABLE_PATTERN = (
    r"tables/(table[12][a-z]?|ablations|gates|permutations|held_out)\.(md|tex|csv)"
)


class _OutputIndex(BaseModel):
    as_of: float = 0  # when the store was read
    stamp: str = ""  # digest of the results that the report shows
    files: dict[FileGroup, dict[str, str]] = {}  # checksums, by file name
    study: str = ""  # the text of study.yaml, which the user may edit to run it again
    is_interim: bool = False  # whether the tables are of a sweep that was still running


class OutputDirectory:
    """`as_of` is when the store was read, or None for a sweep, whose results are always current.

    `previous_directory` is where `replace_files` archived the earlier files, if it did.
    """

    def __init__(self, path: Path, as_of: float | None) -> None:
        self.path, self.as_of = path, as_of
        self.previous_directory: Path | None = None

    def list_current_report_files(self, digest: str) -> list[str]:
        """Return the report's files if they are unmodified and show the results with `digest`."""
        index = self._read_index()
        files = index.files.get("report", {})
        is_current = index.stamp == digest and all(
            self._compute_checksum(n) == c for n, c in files.items()
        )
        return list(files) if is_current else []

    def replace_files(self, groups: dict[FileGroup, dict[str, bytes]], digest: str = "") -> bool:
        """Write `groups`, and delete their earlier files that are obsolete and unmodified.

        Return False and change nothing if newer results have been written since `as_of`.
        """
        with FileLock(self.path / _LOCK_FILE):
            index = self._read_index()
            # A future timestamp comes from clock skew between machines.
            if self.as_of and self.as_of < index.as_of <= time.time():
                return False
            if "tables" in groups:
                self._archive_previous_files(index, groups["tables"])
            for group, files in groups.items():
                for name, recorded_checksum in index.files.get(group, {}).items():
                    if name not in files and self._compute_checksum(name) == recorded_checksum:
                        (self.path / name).unlink()
                index.files[group] = {
                    name: compute_checksum(content) for name, content in files.items()
                }
            index.as_of = self.as_of or time.time()
            index.stamp = digest if "report" in groups else index.stamp
            write_atomically(self.path / _INDEX_FILE, index.model_dump_json())
            for files in groups.values():
                for name, content in files.items():
                    write_atomically(self.path / name, content)
        return True

    def _archive_previous_files(self, index: _OutputIndex, tables: dict[str, bytes]) -> None:
        """Copy the present files to `previous/N` if `tables` would change the study or a table."""
        names = {*tables, *(name for files in index.files.values() for name in files)}
        changed_names = [
            name
            for name, content in tables.items()
            if (name in (_STUDY_FILE, "summary.csv") or name.startswith("tables/"))
            and self._compute_checksum(name) not in (None, compute_checksum(content))
        ]
        if changed_names and not index.is_interim:
            parent = self.path / _PREVIOUS_DIRECTORY
            shutil.rmtree(partial := parent / ".partial", ignore_errors=True)
            for name in filter(self._compute_checksum, names):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.path / name, partial / name)
            if index.study:
                write_atomically(partial / _STUDY_FILE, index.study)
            numbers = [int(path.name) for path in parent.iterdir() if path.name.isdecimal()]
            self.previous_directory = partial.rename(parent / str(max(numbers, default=0) + 1))
        if changed_names or index.is_interim or not index.files.get("tables"):
            index.is_interim = self.as_of is not None and is_sweep_running(self.path)
        index.study = tables[_STUDY_FILE].decode()

    def _read_index(self) -> _OutputIndex:
        with suppress(OSError, ValueError):
            return _OutputIndex.model_validate_json((self.path / _INDEX_FILE).read_bytes())
        return self._infer_legacy_index()

    def _infer_legacy_index(self) -> _OutputIndex:
        """Infer the index that release 0.1.0 lacks: tables in all three formats, and report files."""
        names = [f"tables/{path.name}" for path in self.path.glob("tables/*")]
        names = [name for name in names if re.fullmatch(_LEGACY_TABLE_PATTERN, name)]
        formats = Counter(Path(name).stem for name in names)
        report = []
        with suppress(OSError):
            page = (self.path / REPORT).read_text("utf-8", "replace")
            figures = re.findall(r"\((figures/\w+)\.pdf\)</figcaption>", page)
            report = [f"{name}.{suffix}" for name in figures for suffix in ("pdf", "png")]
            report += [REPORT, "edges.csv", "regions.csv"]
        tables = [name for name in names if formats[Path(name).stem] == 3]
        return _OutputIndex(
            files={
                "tables": self._compute_checksums(tables),
                "report": self._compute_checksums(report),
            }
        )

    def _compute_checksums(self, names: list[str]) -> dict[str, str]:
        return {
            name: file_checksum for name in names if (file_checksum := self._compute_checksum(name))
        }

    def _compute_checksum(self, name: str) -> str | None:
        """Return None if `name` is unreadable or outside the directory: the index is untrusted."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return None
        try:
            return compute_checksum((self.path / name).read_bytes())
        except OSError:
            return None
