"""Run artifacts in the results directory, in MLflow's layout."""

import errno
import os
from pathlib import Path

from brainmgf.utils.files import write_atomically

_MISSING_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO)


class ArtifactDirectory:
    def __init__(self, results_directory: Path) -> None:
        self.root = results_directory.resolve() / "artifacts"

    def get_run_directory(self, run_id: str) -> Path:
        return self.root / run_id / "artifacts"

    def write_artifacts(self, run_id: str, artifacts: dict[str, bytes]) -> None:
        for name, content in artifacts.items():
            write_atomically(self.get_run_directory(run_id) / name, content, durable=True)

    def read_artifact(self, run_id: str, artifact: str) -> bytes | None:
        try:
            return (self.get_run_directory(run_id) / artifact).read_bytes()
        except OSError as error:
            if error.errno in _MISSING_FILE_ERRNOS:
                return None
            raise  # a permission error does not mean that the file is missing

    def get_signatures(self, run_ids: list[str]) -> list[dict[str, str]]:
        return [self._scan_directory(f"{self.root}/{run_id}/artifacts") for run_id in run_ids]

    def format_location(self, run_id: str, artifact: str) -> str:
        return str(self.get_run_directory(run_id) / artifact)

    def _scan_directory(self, directory: str) -> dict[str, str]:
        try:
            with os.scandir(directory) as entries:
                return {
                    entry.name: format_stat_signature(entry.stat())
                    for entry in entries
                    if entry.is_file()
                }
        except FileNotFoundError, NotADirectoryError:
            return {}


def format_stat_signature(stat: os.stat_result) -> str:
    """Return a signature that changes with every write, since no program can reset ctime."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
