"""Loads a label image, and maps its parcels to the voxels of a scan."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from brainmgf.config.schema import MAX_NODES
from brainmgf.data.discovery.companion_files import list_atlas_label_files
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.data.readers.text import detect_delimiter, read_lines, split_cells
from brainmgf.errors import InputError


@dataclass(frozen=True)
class Parcels:
    """All parcels of an atlas, including those that have no voxel on the scan's grid."""

    names: list[str]
    positions: list[list[float]]
    voxel_indices: np.ndarray  # into a volume flattened in file order, sorted by parcel
    parcel_indices: np.ndarray  # the parcel of each of `voxel_indices`
    expected_voxel_counts: np.ndarray  # per parcel, its size in the scan's voxels


def fetch_default_atlas(node_count: int) -> str:
    from nilearn.datasets import fetch_atlas_schaefer_2018

    try:
        return str(fetch_atlas_schaefer_2018(node_count, 7, resolution_mm=2, verbose=0).maps)  # type: ignore[arg-type]
    except Exception as error:
        raise InputError(
            f"the Schaefer-{node_count} atlas could not be fetched ({str(error)[:120]}). Connect "
            "to the internet once, or give a label image in MNI space as `atlas: FILE` for this "
            "modality."
        ) from None


def resample_atlas(atlas: Path, image: Any) -> Parcels:
    change_times = tuple(
        f.stat().st_ctime_ns for f in [atlas, *list_atlas_label_files(atlas)] if f.exists()
    )
    return _load_parcels(atlas, change_times, image.shape[:3], image.affine.tobytes())


@lru_cache(maxsize=2)
def _load_parcels(
    atlas: Path, _change_times: object, shape: tuple[int, ...], affine_bytes: bytes
) -> Parcels:
    from nilearn.image import resample_img

    image: Any = nibabel.squeeze_image(nibabel.load(atlas))
    labels = np.nan_to_num(image.get_fdata())
    affine = np.frombuffer(affine_bytes).reshape(4, 4)
    parcel_labels, voxel_parcels, voxel_counts = np.unique(
        labels[labels != 0], return_inverse=True, return_counts=True
    )
    if labels.ndim != 3 or (parcel_labels % 1).any() or not 2 <= len(parcel_labels) <= MAX_NODES:
        raise UnreadableFileError(
            f"the atlas {atlas} is not a 3D image of 2 to {MAX_NODES} integer-labelled parcels. "
            "Give a label image, not a probabilistic one."
        )
    centres = np.stack(
        [np.bincount(voxel_parcels, axis) / voxel_counts for axis in labels.nonzero()], 1
    )
    label_image = nibabel.Nifti1Image(labels.astype(np.int32), image.affine)
    resampled_labels = np.asarray(
        resample_img(label_image, affine, shape, "nearest").dataobj
    ).ravel("F")
    voxel_indices = np.flatnonzero(resampled_labels)
    voxel_indices = voxel_indices[np.argsort(resampled_labels[voxel_indices], kind="stable")]
    names_by_label = _read_parcel_names(atlas)
    return Parcels(
        names=[
            names_by_label.get(label, str(label)) for label in parcel_labels.astype(int).tolist()
        ],
        positions=nibabel.affines.apply_affine(image.affine, centres).round(1).tolist(),
        voxel_indices=voxel_indices,
        parcel_indices=parcel_labels.searchsorted(resampled_labels[voxel_indices]),
        expected_voxel_counts=voxel_counts
        * abs(np.linalg.det(image.affine) / np.linalg.det(affine)),
    )


def _read_parcel_names(atlas: Path) -> dict[int, str]:
    for file in filter(Path.is_file, list_atlas_label_files(atlas)):
        lines = read_lines(file)
        rows = split_cells(lines, detect_delimiter(lines))
        return {int(row[0]): row[1] for row in rows if len(row) > 1 and row[0].isdigit()}
    return {}
