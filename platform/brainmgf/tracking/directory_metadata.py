"""brainmgf.json, which identifies a results directory and the store of its runs."""

import json
import secrets
import sqlite3
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from brainmgf.errors import InputError
from brainmgf.tracking.local_backend import LocalBackend
from brainmgf.utils.files import write_atomically

FORMAT_VERSION = 1
METADATA_FILE = "brainmgf.json"


def generate_study_id() -> str:
    return secrets.token_hex(8)


class DirectoryMetadata(BaseModel):
    format: int
    name: str
    id: str = Field(pattern="^[0-9a-f]+$")  # the experiment's `brainmgf` tag on a shared server
    tracking: str | None
    experiment: str | None = None  # a reference to that experiment, in case the tag is removed
    sweep: int | None = None  # the last sweep number on a shared server; a copy ignores later ones
    # Replaces `id` once a copied directory's runs are in its new experiment.
    pending_id: str | None = Field(None, pattern="^[0-9a-f]+$")

    def save_to_directory(self, directory: Path) -> None:
        text = json.dumps(self.model_dump(exclude_defaults=True), indent=1)
        write_atomically(directory / METADATA_FILE, text + "\n", durable=True)


def read_directory_metadata(directory: Path) -> DirectoryMetadata:
    """Read brainmgf.json, or recover it from the database if it is missing or corrupt."""
    metadata, format_version = None, FORMAT_VERSION
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        content = json.loads((directory / METADATA_FILE).read_bytes())
        format_version = int(content["format"])
        metadata = DirectoryMetadata.model_validate(content)
    if format_version > FORMAT_VERSION:
        raise InputError(f"{directory} was written by a newer brainmgf. Upgrade to open it.")
    if metadata := metadata or recover_directory_metadata(directory):
        return metadata
    if (directory / METADATA_FILE).exists():
        raise InputError(
            f"{directory / METADATA_FILE} is corrupt. Copy it again, or sweep into a new --out."
        )
    raise InputError(
        f"{directory} is not a results directory: it has no readable {METADATA_FILE}. "
        "Give a directory that a sweep wrote, such as results/NAME."
    )


def recover_directory_metadata(directory: Path) -> DirectoryMetadata | None:
    with suppress(sqlite3.Error):
        if name := LocalBackend(directory, "").get_experiment_name():
            return DirectoryMetadata(
                format=FORMAT_VERSION, name=name, id=generate_study_id(), tracking=None
            )
    return None
