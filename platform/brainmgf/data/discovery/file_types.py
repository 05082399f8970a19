"""The files of a BIDS tree that can be recordings, and which of them a modality uses."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from brainmgf.data.discovery.companion_files import EEG_EXTENSIONS
from brainmgf.data.discovery.filenames import BidsName, parse_filename
from brainmgf.data.table.ids import normalize_id

_SKIPPED_DIRECTORIES = {"sourcedata", "code", "stimuli", "work", "figures", "anat", "dwi", "fmap"}
_EEG_EXTENSIONS = {".edf", ".bdf", ".gdf", ".vhdr", ".set", ".fif", ".cnt", ".cdt", ".mff", ".mefd"}


@dataclass(frozen=True)
class BidsFile:
    path: str  # relative to the root, with forward slashes
    name: BidsName


@dataclass(frozen=True)
class FileType:
    description: str
    is_match: Callable[[BidsFile], bool]


def list_tree(root: Path) -> tuple[list[BidsFile], set[str]]:
    """Return the files with a subject, fetched or not, and the labels of the subject directories."""
    files, subjects = [], set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        filenames += [name for name in subdirectories if name.endswith(EEG_EXTENSIONS)]
        subdirectories[:] = [
            name for name in subdirectories if name not in _SKIPPED_DIRECTORIES and name[0] != "."
        ]
        subjects |= list_subjects(subdirectories)
        prefix = f"{Path(directory).relative_to(root).as_posix()}/".removeprefix("./")
        names = (parse_filename(name) for name in filenames if name.startswith("sub-"))
        files += [BidsFile(prefix + n.filename, n) for n in names if "sub" in n.entities]
    return sorted(files, key=lambda file: file.path), subjects


def list_subjects(directory_names: list[str]) -> set[str]:
    names = (parse_filename(name) for name in directory_names if name.startswith("sub-"))
    return {
        n.entities["sub"]
        for n in names
        if [*n.entities] == ["sub"] and not (n.suffix or n.extension)
    }


def has_entities(file: BidsFile, requested: Mapping[str, str]) -> bool:
    """Return whether `file` has the `requested` entities, ignoring case and zero padding.

    The value `none` selects files without the entity.
    """
    return all(
        normalize_id(file.name.entities.get(key, "none"))
        == normalize_id(value.casefold().removeprefix(f"{key}-"))
        for key, value in requested.items()
    )


def is_eeg_file(file: BidsFile) -> bool:
    suffix, extension = file.name.suffix, file.name.extension
    is_mne_output = suffix in ("epo", "raw") and extension == ".fif"
    return is_mne_output or (suffix == "eeg" and extension in _EEG_EXTENSIONS)


def is_surface_data(file: BidsFile) -> bool:
    return file.name.extension in (".dtseries.nii", ".func.gii")


def is_fmri_file(file: BidsFile) -> bool:
    return _is_bold(file) or is_surface_data(file) or any(t.is_match(file) for t in FMRI_TYPES)


def _is_cleaned_eeg(file: BidsFile) -> bool:
    steps = (file.name.entities.get(key, "") for key in ("proc", "desc"))
    return is_eeg_file(file) and any(step.startswith(("clean", "preproc")) for step in steps)


def _is_bold(file: BidsFile) -> bool:
    return file.name.suffix == "bold" and file.name.extension in (".nii", ".nii.gz")


def _is_mni_bold(file: BidsFile) -> bool:
    return _is_bold(file) and file.name.entities.get("space", "").startswith("MNI152")


def _is_preprocessed_bold(file: BidsFile) -> bool:
    return _is_mni_bold(file) and file.name.entities.get("desc") == "preproc"


def _is_parcel_table(file: BidsFile, *suffixes: str) -> bool:
    name = file.name
    is_table = name.suffix in suffixes and name.extension == ".tsv"
    return is_table and ("seg" in name.entities or "atlas" in name.entities)


# From the most to the least preferred. A modality uses the first type that the tree has.
EEG_TYPES = [
    FileType("cleaned epochs", lambda file: file.name.suffix == "epo" and _is_cleaned_eeg(file)),
    FileType("cleaned derivatives", _is_cleaned_eeg),
    FileType("derivatives", lambda file: is_eeg_file(file) and "/derivatives/" in f"/{file.path}"),
    FileType("raw files", is_eeg_file),
]
FMRI_TYPES = [
    FileType("parcel time series", lambda file: _is_parcel_table(file, "timeseries")),
    FileType("CIFTI parcel time series", lambda file: file.name.extension == ".ptseries.nii"),
    FileType(
        "preprocessed images in MNI152NLin2009cAsym space",
        lambda f: _is_preprocessed_bold(f) and f.name.entities["space"] == "MNI152NLin2009cAsym",
    ),
    FileType("preprocessed images in MNI152 space", _is_preprocessed_bold),
    FileType("images in MNI152 space", _is_mni_bold),
    FileType("parcel matrices", lambda file: _is_parcel_table(file, "relmat", "conmat")),
    FileType("CIFTI parcel matrices", lambda file: file.name.extension == ".pconn.nii"),
]
