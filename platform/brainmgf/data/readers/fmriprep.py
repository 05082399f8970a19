"""The regressors and the sample mask of an image, from fMRIPrep's confounds table."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from brainmgf.data.discovery.derivatives import CONFOUNDS_METADATA, CONFOUNDS_TABLE
from brainmgf.data.discovery.filenames import parse_filename
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list

STRATEGIES: dict[str, Any] = {
    "motion": ("motion",),
    "simple": ("motion", "wm_csf"),
    "global": ("motion", "wm_csf", "global_signal"),
    "scrubbing": ("motion", "wm_csf", "scrub"),
    "compcor": ("motion", "high_pass", "compcor"),
}


@dataclass
class Confounds:
    strategy: str
    regressors: np.ndarray  # [volumes, regressors]
    sample_mask: np.ndarray  # the indices of the volumes that are steady and not scrubbed
    notes: list[str] = field(default_factory=list)


def read_confounds(image: Path, strategy: str | None, volume_count: int) -> Confounds:
    """Apply `strategy`, which defaults to `simple` for a desc-preproc image with a table."""
    all_volumes, no_regressors = np.arange(volume_count), np.empty((volume_count, 0))
    is_preprocessed = parse_filename(image.name).entities.get("desc") == "preproc"
    table_path = CONFOUNDS_TABLE.find_file(image) if is_preprocessed else None
    if table_path is None:
        notes = [] if strategy == "none" else _report_no_table(image, strategy, is_preprocessed)
        return Confounds("none", no_regressors, all_volumes, notes)
    strategy = strategy or "simple"
    regressors, sample_mask = _load_table(table_path, CONFOUNDS_METADATA.find_file(image), strategy)
    if len(regressors) != volume_count:
        raise UnreadableFileError(
            f"it has {volume_count} volumes, and its confounds table {table_path.name} has "
            f"{len(regressors)} rows. Use the image and the table of one fMRIPrep run."
        )
    return Confounds(
        strategy,
        no_regressors if strategy == "none" else regressors.to_numpy(),
        all_volumes if sample_mask is None else sample_mask,
    )


def _report_no_table(image: Path, strategy: str | None, is_preprocessed: bool) -> list[str]:
    """Raise if confounds were requested or a table cannot be matched. Otherwise return notes."""
    tables = [path.name for path in CONFOUNDS_TABLE.list_dependencies(image)]
    if is_preprocessed and tables:
        raise UnreadableFileError(
            "no confounds table beside it has its entities; there is only "
            f"{format_truncated_list(tables, 3)}. Copy the table of this run there, or set "
            "`confounds: none`."
        )
    if strategy:
        raise UnreadableFileError(
            "confounds need a desc-preproc image with fMRIPrep's desc-confounds_timeseries.tsv "
            "beside it. Copy that there, or set `confounds: none`."
        )
    if is_preprocessed:
        return ["no confounds removed, because no confounds table is beside it"]
    return ["no confounds removed, because it is not a desc-preproc image"] if tables else []


def _load_table(table_path: Path, metadata_path: Path | None, strategy: str) -> tuple[Any, Any]:
    from nilearn.interfaces.fmriprep import load_confounds

    if not table_path.exists():
        raise UnreadableFileError(
            f"its confounds table {table_path.name} is not downloaded. Fetch it."
        )
    # nilearn derives the table's path from an image's, so it is given renamed copies.
    with tempfile.TemporaryDirectory() as directory:
        table_copy = Path(directory, "sub-1_desc-confounds_timeseries.tsv")
        shutil.copyfile(table_path, table_copy)
        if metadata_path and metadata_path.exists():
            shutil.copyfile(metadata_path, table_copy.with_suffix(".json"))
        image_name = str(table_copy.with_name("sub-1_desc-preproc_bold.nii.gz"))
        try:
            return load_confounds(image_name, STRATEGIES.get(strategy, ("motion",)), n_compcor=5)
        except ValueError as error:
            cause = str(error).replace(str(table_copy.with_suffix("")), table_path.stem)
            raise UnreadableFileError(
                f"its confounds table {table_path.name} is insufficient for `confounds: "
                f"{strategy}` ({' '.join(cause.split())[:300]}). Give fMRIPrep's complete table "
                "and its JSON, or choose other `confounds:`."
            ) from None
