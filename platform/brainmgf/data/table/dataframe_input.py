"""A cohort given as a data frame, whose cells may hold the recordings themselves."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainmgf.errors import InputError


def save_recordings(frame: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Save each array or MNE object in `directory`, and return `frame` with paths in their cells."""
    frame = frame.reset_index(drop=not any(frame.index.names) or frame.index.name in frame)
    saved_paths: dict[int, str] = {}  # by object id: one stacked array may be in every row
    for column_index, name in enumerate(frame):
        cells = frame.iloc[:, column_index].tolist()
        if not any(map(_is_recording, cells)):
            continue
        column = "".join(filter(str.isalnum, str(name)))[:30]
        for row, cell in enumerate(cells):
            if _is_recording(cell) and id(cell) not in saved_paths:
                try:
                    saved_paths[id(cell)] = str(
                        _save_recording(cell, directory / f"row-{row}_{column_index}-{column}")
                    )
                except ValueError as error:
                    raise InputError(
                        f"the data frame, row {row}, column {name}: it cannot be read ({error}). "
                        "Give an array of numbers, a data frame, MNE's Raw or Epochs, or a path."
                    ) from None
        frame.isetitem(column_index, [saved_paths.get(id(cell), cell) for cell in cells])
    return frame


def _is_recording(cell: Any) -> bool:
    return (
        hasattr(cell, "ch_names") or isinstance(cell, list) or len(getattr(cell, "shape", ())) > 0
    )


def _save_recording(cell: Any, stem: Path) -> Path:
    if hasattr(cell, "ch_names"):
        import mne

        if not isinstance(cell, mne.io.BaseRaw | mne.BaseEpochs):
            raise ValueError(f"it is {type(cell).__name__}")
        path = Path(f"{stem}_{'raw' if isinstance(cell, mne.io.BaseRaw) else 'epo'}.fif")
        cell.save(path, fmt="double", verbose="error")
    elif isinstance(cell, pd.DataFrame):
        cell.to_csv(path := Path(f"{stem}.csv"))
    elif hasattr(cell, "to_filename"):
        cell.to_filename(path := Path(f"{stem}.nii"))
    else:
        values = cell.toarray() if hasattr(cell, "toarray") else np.asarray(cell)
        np.save(path := Path(f"{stem}.npy"), values, allow_pickle=False)
    return path
