"""The data arrays of a GIFTI file, such as a connectome of micapipe."""

from pathlib import Path

import nibabel
import numpy as np

from brainmgf.config.schema import MAX_NODES
from brainmgf.data.readers.signal import UnreadableFileError

_NON_SIGNAL_INTENTS = {
    "pointset": "a surface mesh",
    "triangle": "a surface mesh",
    "label": "labels",
}


def load_gifti(path: Path) -> np.ndarray:
    """Return the file's only data array, or its arrays as rows, one for each time point."""
    arrays = nibabel.GiftiImage.from_filename(path).darrays
    intents = [str(nibabel.nifti1.intent_codes.label[array.intent]) for array in arrays]
    if content := next(filter(None, map(_NON_SIGNAL_INTENTS.get, intents)), None):
        raise UnreadableFileError(
            f"it is GIFTI with {content}. Give parcel time series or their matrix."
        )
    data = [np.squeeze(array.data) for array in arrays]
    if len(data) != 1 and (len({d.shape for d in data}) != 1 or data[0].ndim != 1):
        raise UnreadableFileError(
            f"it is GIFTI with {len(data)} data arrays, which are not one vector for each time "
            "point. Save one matrix or time series to a file."
        )
    values = np.squeeze(np.stack(data))
    if data[0].ndim and len(data[0]) > MAX_NODES:
        raise UnreadableFileError(
            f"it is GIFTI of shape {list(values.shape)}, with a value for each vertex, and a graph "
            f"may have {MAX_NODES} nodes. Average the vertices within the parcels of an atlas."
        )
    return values
