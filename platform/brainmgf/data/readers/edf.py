"""Detects truncation and pauses in an EDF or BDF file, which MNE does not report."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from brainmgf.data.readers.eeg_annotations import Annotation
from brainmgf.data.readers.signal import UnreadableFileError


@dataclass(frozen=True)
class EdfLayout:
    path: Path
    record_seconds: float
    signal_byte_counts: list[int]  # per record
    annotation_signal_indices: list[int]
    is_discontinuous: bool

    @classmethod
    def read_header(cls, path: Path) -> EdfLayout:
        """Parse the header of `path`. Raises for a truncated file, for which MNE only warns."""
        with path.open("rb") as file:
            fixed_header = file.read(256).replace(b"\0", b" ")
            try:
                record_count, record_seconds, signal_count = (
                    int(fixed_header[236:244]),
                    float(fixed_header[244:252]),
                    int(fixed_header[252:]),
                )
                labels = [file.read(16) for _ in range(signal_count)]
                file.seek(256 + 216 * signal_count)
                sample_counts = [int(file.read(8).strip(b"\0")) for _ in range(signal_count)]
            except ValueError:
                raise UnreadableFileError(
                    "it does not begin with a complete EDF or BDF header. Export or copy it again."
                ) from None
        byte_counts = [n * (3 if path.suffix.lower() == ".bdf" else 2) for n in sample_counts]
        if path.stat().st_size < 256 * (signal_count + 1) + record_count * sum(byte_counts):
            raise UnreadableFileError(
                f"it is truncated: its header declares {record_count} records. Copy it again."
            )
        annotation_indices = [i for i, label in enumerate(labels) if b"DF Annotations" in label]
        return cls(
            path, record_seconds, byte_counts, annotation_indices, fixed_header[193:197] == b"DF+D"
        )

    @property
    def has_several_rates(self) -> bool:
        byte_counts = enumerate(self.signal_byte_counts)
        return len({n for i, n in byte_counts if i not in self.annotation_signal_indices}) > 1

    def read_gap_corrected_annotations(self, rate: float) -> list[Annotation] | None:
        """Return the annotations in signal time, with a boundary at each pause; None if no pause.

        MNE concatenates the records but keeps clock times, which are late by all earlier pauses.
        """
        if not (self.is_discontinuous and self.annotation_signal_indices):
            return None
        record_annotations = self._read_record_annotations()
        # The first annotation of a record gives the record's clock time.
        record_onsets = np.array([annotations[0][0] for annotations in record_annotations])
        pause_indices = (
            np.flatnonzero(np.abs(np.diff(record_onsets) - self.record_seconds) > 0.5 / rate) + 1
        )
        if not len(pause_indices):
            return None

        def convert_to_signal_time(time: float) -> float:
            record_index = max(0, int(record_onsets.searchsorted(time, "right")) - 1)
            offset = min(time - record_onsets[record_index], self.record_seconds)
            return record_index * self.record_seconds + offset

        boundaries = [Annotation(i * self.record_seconds, 0.0, "boundary") for i in pause_indices]
        return boundaries + [
            Annotation(
                convert_to_signal_time(onset),
                convert_to_signal_time(onset + duration) - convert_to_signal_time(onset),
                text,
            )
            for annotations in record_annotations
            for onset, duration, text in annotations
            if text
        ]

    def _read_record_annotations(self) -> list[list[Annotation]]:
        """Return the annotations of each record, with clock times."""
        body = np.memmap(self.path, np.uint8, "r", 256 * (len(self.signal_byte_counts) + 1))
        offsets = np.cumsum([0, *self.signal_byte_counts])
        records = body[: len(body) // offsets[-1] * offsets[-1]].reshape(-1, offsets[-1])
        annotation_bytes = np.hstack(
            [records[:, offsets[i] : offsets[i + 1]] for i in self.annotation_signal_indices]
        )
        record_annotations = []
        for record in annotation_bytes:
            annotations = list[Annotation]()
            for entry in filter(None, record.tobytes().decode("latin1").split("\0")):
                time, *texts = entry.split("\x14")
                onset, _, duration = time.partition("\x15")
                annotations += [
                    Annotation(float(onset), float(duration or 0), text) for text in texts
                ]
            record_annotations.append(annotations)
        return record_annotations
