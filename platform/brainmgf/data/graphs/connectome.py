"""One recording's graph, and the file that holds it."""

import json
import pkgutil
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.companion_files import is_bids_series, is_eeg, is_image
from brainmgf.data.graphs import scaling
from brainmgf.data.graphs.connectivity import (
    compute_correlations,
    expand_to_all_nodes,
    find_varying_columns,
)
from brainmgf.data.readers.signal import (
    RecordingTooShortError,
    Signal,
    UnreadableFileError,
    require_finite,
)
from brainmgf.errors import format_truncated_list

# Raise VERSION when a reader gives other values: all files are read again, and all fits get new ids.
VERSION = 2
SUFFIX = ".graph"
READERS = {
    (".npy", ".mat", ".npz", ".gii", ".gii.gz"): "readers.arrays:read_array",
    (".xlsx",): "readers.delimited:read_text",
    (".nii", ".nii.gz"): "readers.cifti:read_cifti",  # CIFTI, not volumes
    (".1d", ".txt", ".csv", ".tsv", ".tsv.gz", ".dat", ".netcc"): "readers.delimited:read_text",
}
_MIN_SAMPLES = 8
_OPTIONS_BY_KIND = {
    "eeg": ("an EEG recording", ["reference", "measure", "suppress_mains"]),
    "image": ("an image", ["confounds", "dummy_volumes"]),
}


@dataclass
class Connectome:
    id: str  # a digest of the files' content and the options
    options: dict[str, Any]
    pearson: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    partial: np.ndarray | None = None  # None where the input is a matrix
    shrinkage: float | None = None
    too_short: str = ""  # if set, the reason for its exclusion
    simulated: bool = False
    kind: str = "series"
    length: float | None = None
    excluded_length: float = 0
    unbroken: float | None = None
    shape: list[int] = field(default_factory=list)  # as saved, if its axis order is ambiguous
    smoothness: list[float] = field(default_factory=list)
    transposed: bool = False
    scale: str = "none"  # how a matrix was rescaled
    confounds: bool = False
    names: list[str] | None = None
    positions: list[list[float]] | None = None
    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    references: dict[str, str] = field(default_factory=dict)
    bands: list[list[float | None]] = field(default_factory=list)  # of `band_covariances`, in Hz
    band_covariances: np.ndarray | None = None  # of EEG: [bands, nodes, nodes]
    vector: np.ndarray | None = None  # of `layout: features`, whose `pearson` is 0 x 0

    @property
    def node_count(self) -> int:
        return len(self.pearson if self.vector is None else self.vector)

    @property
    def is_matrix(self) -> bool:
        return self.partial is None and self.vector is None

    def to_bytes(self) -> bytes:
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        metadata = {k: v for k, v in vars(self).items() if k not in arrays}
        return safetensors.numpy.save(arrays, {"facts": json.dumps(metadata)})

    @classmethod
    def load(cls, path: Path) -> Connectome:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = json.loads(file.metadata()["facts"])
        is_scrubbed = any("scrubbed" in note for note in metadata["notes"])
        if (
            is_scrubbed and "references" not in metadata
        ):  # which only the first release did not record
            raise UnreadableFileError(
                "it was prepared by version 0.1.0, whose scrubbing left spikes in the signal. Run "
                "`brainmgf prepare` again."
            )
        metadata.setdefault("confounds", has_confound_step(metadata["steps"]))
        return cls(**metadata, **arrays)


def has_confound_step(steps: list[str]) -> bool:
    """Return whether confounds were removed, which the first release recorded only in `steps`."""
    return any("fMRIPrep confounds" in step for step in steps)


def pin_released_filter(options: dict[str, Any]) -> dict[str, Any]:
    """Return the EEG `options` that filter as releases up to 42ecd93 did, which stored no `bands`.

    Those had no default band, and used MNE's default filter unchanged.
    """
    band = options.get("band") or [None, None]
    is_filtered = any(band) and options.get("measure") in (None, "correlation")
    return options | {"band": band} | ({"suppress_mains": False} if is_filtered else {})


def get_graph_options(options: Modality) -> dict[str, Any]:
    """Return the non-default options that affect the graph. The atlas is hashed by content instead."""
    return options.model_dump(
        exclude_defaults=True, exclude={"column", "files", "entities", "atlas", "names"}
    )


def read_signal(path: Path, options: Modality) -> Signal:
    if path.suffix == ".simulated":
        from brainmgf.data.simulated import simulate_signal

        return simulate_signal(path.name, options)
    if options.layout == "features":
        from brainmgf.data.readers.feature_vectors import read_feature_vector

        return read_feature_vector(path, options)
    reader = pkgutil.resolve_name(f"brainmgf.data.{_select_reader(path)}")
    with warnings.catch_warnings(action="ignore"):  # readers raise or note relevant conditions
        if is_bids_series(path):
            from brainmgf.data.readers.xcpd import read_bids_series

            return read_bids_series(reader, path, options)
        return reader(path, options)


def _select_reader(path: Path) -> str:
    if is_eeg(path):
        return "readers.eeg:read_eeg"
    if is_image(path):
        return "readers.images:read_image"
    matching = (
        reader for extensions, reader in READERS.items() if path.name.lower().endswith(extensions)
    )
    return next(matching, "readers.delimited:read_text")


def build_graph(id: str, path: Path, options: Modality) -> Connectome:
    graph = Connectome(id, get_graph_options(options), simulated=path.suffix == ".simulated")
    try:
        signal = read_signal(path, options)
    except RecordingTooShortError as reason:
        graph.too_short = str(reason)
        return graph
    for kind, (description, option_names) in _OPTIONS_BY_KIND.items():
        if signal.kind != kind and (
            set_options := [name for name in option_names if name in graph.options]
        ):
            raise UnreadableFileError(
                f"it is not {description}, so {format_truncated_list(set_options)} cannot apply. Remove that option."
            )
    values = signal.values
    if signal.kind == "features":
        return replace(
            graph, kind=signal.kind, vector=values, names=signal.names, notes=signal.notes
        )
    if signal.is_matrix:
        diagonal = values.diagonal().copy()
        np.fill_diagonal(values, 0)
    require_finite(values, signal.names)
    if not signal.is_matrix and len(values) < _MIN_SAMPLES:
        raise UnreadableFileError(
            f"it has {len(values)} samples of {values.shape[1]} nodes, too few for connectivity. "
            "If it is node x time, set `nodes:` for this modality."
        )
    node_mask = np.asarray(values.any(0)) if signal.is_matrix else find_varying_columns(values)
    if node_mask.sum() < 2:
        raise UnreadableFileError(
            "all its nodes are constant. Fix the file, or remove it from the cohort."
        )
    if signal.is_matrix:
        edges, diagonal = values[np.ix_(node_mask, node_mask)], diagonal[node_mask]
        if signal.kind == "series":
            graph.scale = options.scale or scaling.infer_scale(edges, diagonal)
        if graph.scale != "none":
            signal.steps.append(scaling.STEPS[graph.scale])
        graph.pearson = expand_to_all_nodes(
            scaling.scale_edges(edges, diagonal, graph.scale), node_mask
        )
    else:
        graph.pearson, graph.partial, graph.shrinkage = compute_correlations(values)
    for field_name in vars(signal).keys() & vars(graph).keys():
        setattr(graph, field_name, getattr(signal, field_name))
    if not node_mask.all():
        isolated = [signal.names[i] if signal.names else i + 1 for i in np.flatnonzero(~node_mask)]
        graph.notes.append(f"constant nodes, left isolated: {format_truncated_list(isolated, 30)}")
    return graph
