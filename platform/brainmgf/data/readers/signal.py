"""The result type and the errors of all readers, and their crop and band helpers."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np
from pydantic import Field, SkipValidation

from brainmgf.config.schema import Modality
from brainmgf.utils.files import compute_digest

type Band = tuple[float | None, float | None]  # edges in Hz; None is an open edge


class UnreadableFileError(Exception):
    """Gives the cause and the fix. The caller prepends the file's name."""


class RecordingTooShortError(Exception):
    """The recording is shorter than the crop or the duration, so it is excluded."""


@lru_cache(maxsize=8)
def _digest_ids(participant_ids: tuple[str, ...]) -> str:
    """Return the digest of `participant_ids`, cached because each row of a stack needs it."""
    return compute_digest(participant_ids)


class Slice(Modality):
    """The options for one of several cohort rows that name the same file."""

    place: int  # the index among those rows
    count: int
    # Of all those rows. The graph's id depends on them through `participants_digest`.
    participant_ids: SkipValidation[tuple[str, ...]] = Field(exclude=True)
    participants_digest: str

    @classmethod
    def create(cls, options: Modality, index: int, participant_ids: tuple[str, ...]) -> Self:
        return cls(
            **dict(options),
            place=index,
            count=len(participant_ids),
            participant_ids=participant_ids,
            participants_digest=_digest_ids(participant_ids),
        )


@dataclass
class Signal:
    """A reader's result. Its fields are copied by name to the stored `Connectome`."""

    values: np.ndarray  # [samples, nodes], a connectivity matrix, or a feature vector
    kind: str = "series"  # or eeg, image, features
    is_matrix: bool = False
    length: float | None = None  # of the usable signal, in seconds (samples for a plain series)
    excluded_length: float = 0  # removed by scrubbing and bad spans, in the unit of `length`
    unbroken: float | None = None  # the part of `length` before the first gap
    names: list[str] | None = None
    positions: list[list[float]] | None = None  # mm: right, anterior, superior
    dropped: list[str] = field(default_factory=list)  # channels that are not nodes
    notes: list[str] = field(default_factory=list)  # specific to this recording
    steps: list[str] = field(default_factory=list)  # preprocessing steps, for the methods text
    shape: list[int] = field(default_factory=list)  # as saved, if its orientation is ambiguous
    smoothness: list[float] = field(default_factory=list)  # along axis 0 and axis 1
    transposed: bool = False  # it was saved as node x time
    confounds: bool = False  # whether fMRIPrep's confounds were regressed out
    references: dict[str, str] = field(default_factory=dict)  # EEG: each node's reference
    bands: list[list[float | None]] = field(default_factory=list)  # EEG: of the filter bank, in Hz
    band_covariances: np.ndarray | None = None  # [bands, nodes, nodes]


def get_crop_slice(
    crop: list[float | None] | None, sample_count: int, rate: float, unit: str
) -> slice:
    start, stop = crop or (None, None)
    start_index = round((start or 0) * rate)
    stop_index = sample_count if stop is None else round(stop * rate)
    if crop and (stop_index > sample_count or start_index >= sample_count):
        raise RecordingTooShortError(f"has {sample_count / rate:g} {unit}, too few for the crop")
    return slice(start_index, stop_index)


def get_band_edges(band: list[float | None] | None, rate: float) -> Band:
    low, high = (edge or None for edge in band or (None, None))
    if max(low or 0, high or 0) >= rate / 2:
        raise UnreadableFileError(
            f"the band reaches the Nyquist frequency of {rate / 2:g} Hz. Lower it, or check t_r."
        )
    return low, high


def describe_band(low: float | None, high: float | None) -> str:
    if low and high:
        return f"band-pass filtered at {low:g}-{high:g} Hz"
    return f"high-pass filtered at {low:g} Hz" if low else f"low-pass filtered at {high:g} Hz"


def format_bands(bands: list[list[float | None]]) -> str:
    edges = (f"{low or 0:g}-{high:g}" if high else f"over {low or 0:g}" for low, high in bands)
    return f"{', '.join(edges)} Hz"


def require_finite(values: np.ndarray, names: list[str] | None) -> None:
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise UnreadableFileError(
            f"it has NaN or infinite values, the first in row {row + 1}, node "
            f"{names[column] if names else column + 1}. Fix them, or fill an empty node with zeros."
        )
