"""Reduces 4D images to parcel series, equal to nilearn's masker, in blocks of a few volumes."""

import gzip
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.derivatives import BRAIN_MASK
from brainmgf.data.discovery.filenames import parse_filename
from brainmgf.data.discovery.sidecars import read_metadata
from brainmgf.data.readers.atlas import Parcels, resample_atlas
from brainmgf.data.readers.denoising import clean_series, compute_degrees_of_freedom
from brainmgf.data.readers.duration import describe_duration, get_duration_slice
from brainmgf.data.readers.fmriprep import STRATEGIES, read_confounds
from brainmgf.data.readers.repetition_time import resolve_repetition_time
from brainmgf.data.readers.signal import Signal, UnreadableFileError, get_crop_slice

BOLD_BAND: list[float | None] = [0.01, 0.1]
_MIN_COVERAGE, _MAX_EMPTY_FRACTION = 0.7, 0.1
_MIN_DEGREES_OF_FREEDOM = 10
_BLOCK_BYTES = 16_000_000


def read_image(path: Path, options: Modality) -> Signal:
    image: Any = nibabel.load(path)
    if len(image.shape) != 4:
        raise UnreadableFileError(f"it has {len(image.shape)} dimensions. Give a 4D BOLD series.")
    metadata = read_metadata(path, "bold")
    _require_mni_space(path, image, metadata)
    atlas = Path(options.atlas or "")
    parcels = resample_atlas(atlas, image)
    if options.nodes not in (None, len(parcels.names)):
        raise UnreadableFileError(
            f"the atlas has {len(parcels.names)} parcels, not {options.nodes}. Fix `nodes:`."
        )
    mask_path = BRAIN_MASK.find_file(path)
    try:
        series = _compute_parcel_means(
            path, image, _apply_brain_mask(mask_path, image, parcels) if mask_path else parcels
        )
    except (EOFError, gzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise UnreadableFileError(f"it is truncated or corrupt ({error}). Copy it again.") from None
    band = options.band or BOLD_BAND
    t_r = _get_repetition_time(
        metadata, options, is_required=any([*band, options.crop, options.duration])
    )
    confounds = read_confounds(path, options.confounds, len(series))
    strategy, regressors = confounds.strategy, confounds.regressors
    sample_mask = confounds.sample_mask
    non_steady_count = int(sample_mask[0]) if len(sample_mask) else 0

    empty_count = int(series.any(1).argmax())
    dummy_count = (
        max(empty_count, non_steady_count)
        if options.dummy_volumes is None
        else options.dummy_volumes
    )
    if dummy_count < empty_count:
        raise UnreadableFileError(
            f"its first {empty_count} volumes are empty. Raise or remove dummy_volumes."
        )
    volume_indices = np.arange(dummy_count, len(series))
    volume_indices = volume_indices[get_crop_slice(options.crop, len(volume_indices), 1 / t_r, "s")]
    sample_mask = np.flatnonzero(np.isin(volume_indices, sample_mask))
    scrubbed_count = len(volume_indices) - len(sample_mask)
    sample_mask = sample_mask[get_duration_slice(options.duration, len(sample_mask), 1 / t_r, "s")]
    _require_degrees_of_freedom(len(sample_mask), regressors.shape[1], band, t_r)
    values, filter_steps = clean_series(
        series[volume_indices], band, t_r, regressors[volume_indices], sample_mask
    )
    steps = [
        f"averaged within the {len(parcels.names)} parcels of {atlas.name} (resampled by nearest "
        "neighbour, taking the MNI152NLin6Asym and MNI152NLin2009cAsym templates for each other)",
        *(["limited to the brain mask of fMRIPrep"] if mask_path else []),
        "stripped of dummy volumes",
        *describe_duration(options.duration),
        *filter_steps,
    ]
    if strategy != "none":
        steps.append(f"cleaned of the fMRIPrep confounds {', '.join(STRATEGIES[strategy])}")
    notes = [f"{scrubbed_count} volumes scrubbed"] if scrubbed_count else []
    notes += confounds.notes
    if strategy != "none" and not mask_path:
        notes.append("no desc-brain_mask beside it, so parcels may reach outside the brain")
    return Signal(
        values,
        "image",
        length=len(values) * t_r,
        excluded_length=scrubbed_count * t_r,
        unbroken=np.count_nonzero(sample_mask == np.arange(len(sample_mask))) * t_r,
        names=parcels.names,
        positions=parcels.positions,
        notes=notes,
        steps=steps,
        confounds=strategy != "none",
    )


def _require_degrees_of_freedom(
    volume_count: int, regressor_count: int, band: list[float | None], t_r: float
) -> None:
    degrees_of_freedom = compute_degrees_of_freedom(volume_count, band, t_r)
    if degrees_of_freedom < regressor_count + _MIN_DEGREES_OF_FREEDOM:
        band_clause = (
            f", which the band reduces to {degrees_of_freedom} degrees of freedom"
            if any(band)
            else ""
        )
        fixes = ["Choose fewer `confounds:`"] if regressor_count else []
        fixes += ["widen `band:` (for example to [0.01, null])"] if any(band) else []
        fix = ", or ".join([*fixes, "remove it from the cohort"])
        raise UnreadableFileError(
            f"it has {volume_count} usable volumes{band_clause}, too few for connectivity after "
            f"removing {regressor_count} confounds. {fix[0].upper()}{fix[1:]}."
        )


def _apply_brain_mask(mask_path: Path, image: Any, parcels: Parcels) -> Parcels:
    """Return `parcels` without the voxels outside the mask, such as fMRIPrep's skull and air."""
    if not mask_path.exists():
        raise UnreadableFileError(
            f"its brain mask {mask_path.name} is not downloaded. Fetch that too."
        )
    mask: Any = nibabel.load(mask_path)
    if mask.shape[:3] != image.shape[:3] or not np.allclose(mask.affine, image.affine, atol=1e-3):
        raise UnreadableFileError(
            f"its brain mask {mask_path.name} is on another grid. Use the mask of this image."
        )
    is_inside = np.asarray(mask.dataobj).ravel("F")[parcels.voxel_indices] > 0
    return replace(
        parcels,
        voxel_indices=parcels.voxel_indices[is_inside],
        parcel_indices=parcels.parcel_indices[is_inside],
    )


def _require_mni_space(path: Path, image: Any, metadata: dict[str, Any]) -> None:
    entities = parse_filename(path.name).entities
    fix = "Give the image normalised to MNI152 space."
    space = entities.get("space") or metadata.get("Space") or metadata.get("SpatialReference")
    if space:
        if "mni152" not in str(space).lower() and str(space).lower() != "mni":
            raise UnreadableFileError(
                f"it is in the space {space}, and the atlas is in MNI space. {fix}"
            )
    elif entities.get("desc") == "preproc" or (
        "task" in entities and image.header["sform_code"] == 1
    ):
        raise UnreadableFileError(
            f"a BIDS name without `space-` says that it is not in MNI space. {fix}"
        )
    if nibabel.affines.obliquity(image.affine).max() > 1e-3:
        raise UnreadableFileError(
            f"its grid is oblique, as a raw scan's is, so it is not in MNI space. {fix}"
        )


def _compute_parcel_means(path: Path, image: Any, parcels: Parcels) -> np.ndarray:
    """Return the means [volumes, parcels] over the voxels with signal. Empty parcels are zero."""
    proxy = image.dataobj
    voxel_count = int(np.prod(image.shape[:3]))
    parcel_count = len(parcels.names)
    nonempty_parcels, starts = np.unique(parcels.parcel_indices, return_index=True)
    sums = np.zeros((image.shape[3], parcel_count))
    has_signal, has_nan = np.zeros((2, len(parcels.voxel_indices)), bool)
    volumes_per_block = max(1, _BLOCK_BYTES // (voxel_count * proxy.dtype.itemsize))
    # Decompression dominates the time, and ISA-L is about three times as fast as zlib.
    with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        stream.read(proxy.offset)
        for block_start in range(0, len(sums) if len(nonempty_parcels) else 0, volumes_per_block):
            block = sums[block_start : block_start + volumes_per_block]
            expected_byte_count = len(block) * voxel_count * proxy.dtype.itemsize
            if len(content := stream.read(expected_byte_count)) < expected_byte_count:
                raise EOFError(f"its header declares {len(sums)} volumes")
            raw = np.frombuffer(content, proxy.dtype)
            values = (
                raw.reshape(len(block), voxel_count).take(parcels.voxel_indices, 1).astype(float)
            )
            if (proxy.slope, proxy.inter) != (1, 0):
                values = values * proxy.slope + proxy.inter
            if not (is_finite := np.isfinite(values)).all():  # SPM writes NaN outside its mask
                values[~is_finite] = 0
                has_nan |= ~is_finite[values.any(1)].all(0)
            has_signal |= values.any(0)
            block[:, nonempty_parcels] = np.add.reduceat(values, starts, 1)
        stream.read(1)  # reaching the end checks the CRC
    if (has_nan & has_signal).any():
        raise UnreadableFileError(
            "some voxels inside the brain are NaN at some times. Fix the image."
        )
    covered_counts = np.bincount(parcels.parcel_indices[has_signal], minlength=parcel_count)
    coverage = min(1, covered_counts.sum() / parcels.expected_voxel_counts.sum())
    empty_count = (covered_counts == 0).sum()
    if coverage < _MIN_COVERAGE or empty_count > max(1, _MAX_EMPTY_FRACTION * parcel_count):
        raise UnreadableFileError(
            f"it covers {coverage:.0%} of the atlas, and {np.count_nonzero(covered_counts)} of its "
            f"{parcel_count} parcels. Give a whole-brain image in MNI space, or an atlas of the "
            "part scanned."
        )
    return sums / covered_counts.clip(1)


def _get_repetition_time(metadata: dict[str, Any], options: Modality, is_required: bool) -> float:
    t_r = resolve_repetition_time(metadata.get("RepetitionTime"), options.t_r)
    if is_required and not t_r:  # the NIfTI header's value is often a default of 1
        raise UnreadableFileError(
            "no sidecar gives its RepetitionTime. Set `t_r:` in seconds for this modality."
        )
    return t_r or 1.0
