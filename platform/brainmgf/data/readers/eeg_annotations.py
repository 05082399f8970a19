"""Reads EEG annotations, and classifies them as boundaries, bad segments or events."""

import csv
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from brainmgf.data.readers.signal import UnreadableFileError

# BrainVision stores a marker as TYPE/DESCRIPTION, and each export can add another type.
_PREFIXES = r"((comment|stimulus|response|event|marker|annotation|trigger)\s*[/:]\s*)*"
_BAD = re.compile(_PREFIXES + "bad")
# -99 and -88 are ERPLAB's codes for a boundary and a pause.
_BOUNDARY = re.compile(
    rf"(.*/)?{_PREFIXES}((bad|edge)?[ _-]?boundary|edge$|new segment|dc correction"
    r"|(s ?)?-(99|88)(\.0*)?$)"
)
_DESCRIPTION_COLUMNS = ("trial_type", "value", "type", "event_type")
_BIOSEMI_NEW_EPOCH_BIT = 1 << 16


class Annotation(NamedTuple):
    onset: float  # seconds from the first sample
    duration: float
    description: str

    @property
    def is_bad(self) -> bool:
        return bool(_BAD.match(_normalize_description(self.description)))

    @property
    def is_boundary(self) -> bool:
        return bool(_BOUNDARY.match(_normalize_description(self.description)))


def list_raw_annotations(raw: Any) -> list[Annotation]:
    annotations = raw.annotations
    onsets = annotations.onset - raw.first_time
    return list(map(Annotation, onsets, annotations.duration, annotations.description, strict=True))


def find_biosemi_restarts(raw: Any) -> list[int]:
    """Return the samples at which BioSemi's Status channel marks the end of a pause."""
    types = dict(zip(raw.ch_names, raw.get_channel_types(), strict=True))
    if types.get("Status") != "stim":
        return []
    status = raw.get_data(["Status"], verbose="error")[0].astype(np.int64)
    return (np.flatnonzero(np.diff(status & _BIOSEMI_NEW_EPOCH_BIT) > 0) + 1).tolist()


def read_events_table(path: Path) -> list[Annotation]:
    """Return an annotation for each description in each row of the BIDS events.tsv at `path`."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    annotations = []
    for line_number, cells in enumerate(csv.DictReader(lines, delimiter="\t"), 2):
        row = {
            name.strip().casefold(): (cell or "").strip() for name, cell in cells.items() if name
        }
        try:
            onset, duration = _parse_seconds(row["onset"]), _parse_seconds(row.get("duration", ""))
        except KeyError, ValueError:
            raise UnreadableFileError(
                f"line {line_number} of {path.name} has no numeric onset and duration. Save it "
                "tab-separated, with the columns onset and duration in seconds."
            ) from None
        for description in {row.get(name, "") for name in _DESCRIPTION_COLUMNS} - {"", "n/a"}:
            annotation = Annotation(onset, 0.0 if math.isnan(duration) else duration, description)
            if not math.isnan(onset):
                annotations.append(annotation)
            elif annotation.is_bad or annotation.is_boundary:
                raise UnreadableFileError(
                    f"line {line_number} of {path.name} has {description} without an onset. Give "
                    "its onset, or remove the line."
                )
    return annotations


def matches_event(description: str, event: str) -> bool:
    """Return whether `description` has every /-separated tag of `event`, as MNE selects epochs."""
    return bool(event) and _split_tags(event) <= _split_tags(description)


def _split_tags(description: str) -> set[str]:
    tags = _normalize_description(description).split("/")
    return {re.sub(r"^(-?\d+)\.0*$", r"\1", tag.strip()) for tag in tags}


def _normalize_description(description: str) -> str:
    return " ".join(description.casefold().split())


def _parse_seconds(cell: str) -> float:
    return math.nan if cell.casefold() in ("", "n/a") else float(cell.replace(",", "."))
