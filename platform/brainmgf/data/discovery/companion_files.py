"""Lists the other files on which a recording's graph depends, without reading its signal."""

import re
from pathlib import Path

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.derivatives import (
    BRAIN_MASK,
    CONFOUNDS_METADATA,
    CONFOUNDS_TABLE,
    OUTLIERS_TABLE,
)
from brainmgf.data.discovery.filenames import parse_filename
from brainmgf.data.discovery.sidecars import list_sidecar_dependencies

# The formats of MNE's read_raw that can hold EEG. The last three are directories.
EEG_EXTENSIONS = (
    *(".edf", ".bdf", ".gdf", ".vhdr", ".ahdr", ".set", ".fif", ".fif.gz", ".cnt", ".eeg", ".nxe"),
    *(".cdt", ".cdt.dpa", ".cdt.cef", ".cef", ".dap", ".rs3", ".nedf", ".ns3", ".lay", ".sqd"),
    *(".con", ".mff", ".mefd", ".ds"),
)
_CURRY_EXTENSIONS = [
    ".cdt",
    ".cdt.dpa",
    ".cdt.dpo",
    ".cdt.cef",
    ".cdt.ceo",
    ".dat",
    ".dap",
    ".rs3",
    ".cef",
]
# Per extension, the extensions of the files with the same stem that hold the rest of the recording.
_SIBLING_EXTENSIONS = {
    ".vhdr": [".eeg", ".vmrk", ".dat", ".seg"],
    ".ahdr": [".eeg", ".amrk"],
    ".eeg": [".21E", ".PNT", ".LOG", ".21e", ".pnt", ".log"],
    ".cnt": [".evt", ".seg"],
    ".data": [".head"],
    ".lay": [".dat"],
} | dict.fromkeys(_CURRY_EXTENSIONS, _CURRY_EXTENSIONS)


def list_dependency_files(path: Path, options: Modality) -> list[Path]:
    """Return the existing files on which `path` depends, so that adding one changes the digest."""
    if is_image(path):
        atlas = Path(options.atlas or "")
        files = [
            *list_sidecar_dependencies(path, "bold", ".json"),
            atlas,
            *list_atlas_label_files(atlas),
        ]
        files += CONFOUNDS_TABLE.list_dependencies(path)
        files += [*CONFOUNDS_METADATA.list_matches(path), *BRAIN_MASK.list_matches(path)]
    elif is_eeg(path):
        files = _list_eeg_parts(path)
        for suffix, extension in (("channels", ".tsv"), ("events", ".tsv"), ("eeg", ".json")):
            files += list_sidecar_dependencies(path, suffix, extension)
    elif is_bids_series(path):
        files = OUTLIERS_TABLE.list_dependencies(path)
        files += list_sidecar_dependencies(path, "timeseries", ".json")
    else:
        files = []
    return [file for file in dict.fromkeys(files) if file.is_file()]


def get_name_properties(path: Path) -> list[object]:
    """Return what the readers derive from the names of a recording and its sidecar files."""
    properties: list[object] = [path.suffix.lower()]
    if is_image(path):
        entities = parse_filename(path.name).entities
        properties += [entities.get(key) for key in ("space", "desc", "task")]
        properties.append(len(CONFOUNDS_TABLE.list_matches(path)))
    elif is_bids_series(path):
        properties.append(len(OUTLIERS_TABLE.list_matches(path)))
    return properties


def is_bids_series(path: Path) -> bool:
    """Return whether `path` is named like a parcel time series of XCP-D."""
    name = parse_filename(path.name)
    has_series_name = name.suffix == "timeseries" or name.extension == ".ptseries.nii"
    return has_series_name and bool(name.entities)


def is_image(path: Path) -> bool:
    """Return whether `path` is a NIfTI volume, and not CIFTI, which has the same extension."""
    name = path.name.lower()
    is_cifti = re.search(r"\.[pd]+(tseries|conn|scalar|label)\.nii(\.gz)?$", name)
    return name.endswith((".nii", ".nii.gz")) and not is_cifti


def is_eeg(path: Path) -> bool:
    """Return whether MNE should open `path`. Some of its extensions are also used for text."""
    extension = path.suffix.lower()
    if extension == ".data":
        return path.with_suffix(".head").exists()
    if extension not in (".dat", ".con", ".cnt", ".eeg") or not path.is_file():
        return path.name.lower().endswith(EEG_EXTENSIONS)
    with path.open("rb") as file:
        header = file.read(1024)
    if extension == ".dat":
        return header.startswith((b"BCI2000V", b"HeaderLen")) or path.with_suffix(".dap").exists()
    return b"\0" in header or path.with_suffix(".vhdr").exists()


def list_atlas_label_files(atlas: Path) -> list[Path]:
    """Return the paths at which BIDS and the Schaefer atlas store the parcel names."""
    stem = _get_image_stem(atlas)
    names = [f"{stem}.tsv", f"{stem}.Centroid_RAS.csv", f"{stem.split('_FSLMNI152')[0]}.txt"]
    return [atlas.parent / name for name in names]


def list_header_references(header: Path, key: str) -> list[Path]:
    """Return the files that the `key=` lines of a BrainVision or Persyst header refer to."""
    filenames = re.findall(rb"(?im)^%b=(.+?)\s*$" % key.encode(), header.read_bytes())
    return [header.parent / name.decode(errors="replace") for name in filenames]


def _list_eeg_parts(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.rglob("*"))
    extension = path.suffix.lower()
    if extension == ".set":
        data_path = path.with_suffix(".fdt")
        return [data_path] if data_path.exists() else sorted(path.parent.glob("*.fdt"))
    if extension == ".fif":
        stem = re.sub(r"_split-\d+.*", "", path.stem)
        split_pattern = re.compile(re.escape(stem) + r"(-\d+|_split-\d+.*)\.fif")
        parts = [file for file in path.parent.glob("*.fif") if split_pattern.fullmatch(file.name)]
        return sorted(parts)
    referenced_paths = []
    if extension in (".vhdr", ".ahdr", ".lay"):
        referenced_paths = list_header_references(path, "(?:Data|Marker)?File")
    stem = re.sub(r"(?i)\.cdt$", "", path.stem)
    sibling_extensions = _SIBLING_EXTENSIONS.get(".cdt" if stem != path.stem else extension, [])
    return referenced_paths + [path.with_name(stem + sibling) for sibling in sibling_extensions]


def _get_image_stem(image: Path) -> str:
    return re.sub(r"(?i)\.nii(\.gz)?$", "", image.name)
