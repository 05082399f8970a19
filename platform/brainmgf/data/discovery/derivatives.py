"""The files that fMRIPrep and XCP-D write for the same run as an image or a time series."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from brainmgf.data.discovery.directory_index import list_related_names
from brainmgf.data.discovery.filenames import BidsName, get_acquisition_entities, parse_filename
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list

# fMRIPrep's releases differ in which of a run's outputs have these entities.
_OPTIONAL_ENTITIES = ("echo", "part")


@dataclass(frozen=True)
class DerivativeType:
    description: str
    is_match: Callable[[BidsName], bool]
    grid_entities: tuple[str, ...] = ()  # they must be equal too, for a file with voxels

    def find_file(self, recording: Path) -> Path | None:
        """Return the file of this type for the run of `recording`. Raises if several match."""
        matches = self.list_matches(recording)
        if len(matches) > 1:
            raise UnreadableFileError(
                f"{format_truncated_list(match.name for match in matches)} all match it as its "
                f"{self.description}. Keep one of them beside it."
            )
        return matches[0] if matches else None

    def list_matches(self, recording: Path) -> list[Path]:
        """Return the files that match `recording` best."""
        name = parse_filename(recording.name)
        mismatch_counts = {
            candidate.filename: sum(
                candidate.entities.get(key) != name.entities.get(key) for key in _OPTIONAL_ENTITIES
            )
            for candidate in self._list_candidates(recording)
            if self._is_same_run(name, candidate)
        }
        min_count = min(mismatch_counts.values(), default=0)
        return [recording.with_name(f) for f, n in mismatch_counts.items() if n == min_count]

    def list_dependencies(self, recording: Path) -> list[Path]:
        """Return the best matches or, if there are none, the subject's other files of this type."""
        return self.list_matches(recording) or [
            recording.with_name(candidate.filename)
            for candidate in self._list_candidates(recording)
            if "sub" in candidate.entities
        ]

    def _list_candidates(self, recording: Path) -> list[BidsName]:
        siblings = list_related_names(recording.absolute().parent, parse_filename(recording.name))
        return list(filter(self.is_match, siblings))

    def _is_same_run(self, name: BidsName, candidate: BidsName) -> bool:
        keys = candidate.entities.keys() - {"desc", *_OPTIONAL_ENTITIES}
        return bool(keys) and all(
            candidate.entities.get(key) == name.entities.get(key)
            for key in (*keys, *get_acquisition_entities(), *self.grid_entities)
        )


def _create_confounds_predicate(extension: str) -> Callable[[BidsName], bool]:
    return lambda name: (
        name.extension == extension
        and name.suffix in ("timeseries", "regressors")  # the suffix before fMRIPrep 20.2
        and name.entities.get("desc") == "confounds"
    )


CONFOUNDS_TABLE = DerivativeType("confounds table", _create_confounds_predicate(".tsv"))
CONFOUNDS_METADATA = DerivativeType("confounds metadata", _create_confounds_predicate(".json"))
BRAIN_MASK = DerivativeType(
    "brain mask",
    lambda name: (
        name.suffix == "mask"
        and name.extension in (".nii", ".nii.gz")
        and name.entities.get("desc") == "brain"
    ),
    grid_entities=("space", "cohort", "res"),
)
OUTLIERS_TABLE = DerivativeType(
    "outliers table", lambda name: (name.suffix, name.extension) == ("outliers", ".tsv")
)
