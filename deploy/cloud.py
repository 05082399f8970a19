"""Run a study on cloud machines, one subcommand per step, through Ray's launcher and job CLI."""

import argparse
import hashlib
import json
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from brainmgf.utils.files import make_private_directory

CHECKOUT = Path(__file__).resolve().parent.parent
RAY = Path(sys.executable).with_name("ray")
# Fails while any sweep holds its directory's lock.
_IDLE_CHECK_COMMAND = (
    'for lock in ~/results/*/.lock; do [ ! -e "$lock" ] || flock -n "$lock" true || exit 1; done'
)
_BUSY_MESSAGE = "A sweep is still running, or the head does not respond. Nothing was destroyed."
_DATABASE_FILE, _METADATA_FILE = "mlflow.db", "brainmgf.json"
_FETCH_RECORD_FILE = (
    ".fetched.json"  # the last fetch's checksums, to distinguish its files from the user's
)
Checksums = dict[str, str]


class Cluster:
    def __init__(self, config: Path, ray: Path = RAY) -> None:
        self.config, self._ray = config.resolve(), ray

    def start_head(self) -> None:
        """Start the head, unless there is one. Workers start when a sweep needs them."""
        if any("CHANGE-ME" in line.split("#")[0] for line in self.config.read_text().splitlines()):
            sys.exit(
                f"{self.config} still has CHANGE-ME in it. docs/cluster.md says what to put there."
            )
        # On an existing head `ray up` stops Ray, or terminates the machine if its settings differ.
        head_status = self._get_head_status()
        if head_status is None:
            self.run_ray("up", "--yes", "--disable-usage-stats")
        elif head_status == "up-to-date":
            print(
                f"The head is already running, and is left as it is. To apply changes to {self.config} "
                "or to the checkout, run `down`, which fetches the results, and then `up`."
            )
        else:
            sys.exit(
                f"A head exists with the status {head_status}, and is left as it is. If no other `up` "
                f"is in progress, repeat its setup with `ray up {shlex.quote(str(self.config))}` in "
                f"{CHECKOUT}. Decline if Ray offers to relaunch the head: that erases its disk."
            )

    def upload_study(self, directory: Path) -> None:
        """Copy a directory from `brainmgf prepare` to the head."""
        if not ((directory / "study.yaml").exists() and (directory / "graphs").exists()):
            sys.exit(f"{directory} is not a prepared study. Make one with `brainmgf prepare`.")
        self.run_on_head("mkdir -p ~/studies")
        self.run_ray(
            "rsync-up", f"{directory.resolve()}/", f"~/studies/{_get_remote_name(directory)}/"
        )

    def submit_sweep(self, directory: Path) -> None:
        """Start the sweep as a Ray job, which outlives this connection. Submit again to resume."""
        name = _get_remote_name(directory)
        sweep = f"brainmgf sweep ~/studies/{name}/study.yaml --out ~/results/{name} --address auto"
        job = f"job={name}-$(date +%s) && echo $job > ~/studies/{name}.job"
        self.run_on_head(f"{job} && ray job submit --no-wait --submission-id $job -- {sweep}")

    def follow_logs(self, directory: Path) -> None:
        """Follow the sweep's output. Ctrl-C does not stop the sweep."""
        self.run_on_head(
            f"ray job logs --follow $(cat ~/studies/{_get_remote_name(directory)}.job)"
        )

    def open_ui(self, directory: Path) -> None:
        """Serve the MLflow UI through an SSH tunnel. Open the printed link, which has the token."""
        self.run_ray(
            "exec",
            "--port-forward",
            "5077",
            f"brainmgf ui ~/results/{_get_remote_name(directory)} --port 5077",
        )

    def fetch_results(self, output_directory: Path) -> None:
        """Copy every study's results into this directory, even during a sweep, and verify them."""
        self.run_ray("rsync-up", str(CHECKOUT / "deploy/snapshot.py"), "~/snapshot.py")
        self.run_on_head("python3 ~/snapshot.py")
        output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".fetching", dir=output_directory.resolve()
        ) as temporary_directory:
            download_directory = Path(temporary_directory, "results")
            checksums = self._download_snapshot(output_directory, download_directory)
            entries = sorted({name.partition("/")[0] for name in checksums})
            for entry in entries:
                if (download_directory / entry).is_dir():
                    _require_same_study(output_directory / entry, download_directory / entry)
            for entry in entries:
                if (download_directory / entry).is_file():
                    (download_directory / entry).replace(output_directory / entry)
                    continue
                study_checksums = {
                    name.removeprefix(f"{entry}/"): checksum
                    for name, checksum in checksums.items()
                    if name.startswith(f"{entry}/")
                }
                if not (output_directory / entry).exists():
                    make_private_directory(output_directory / entry)
                try:
                    with FileLock(output_directory / entry / ".lock", timeout=0):
                        _merge_results(
                            download_directory / entry, output_directory / entry, study_checksums
                        )
                except Timeout:
                    sys.exit(
                        f"A sweep is running in {output_directory / entry}. Nothing was destroyed."
                    )
        print(f"{len(checksums)} files are in {output_directory}, equal to the head's.")

    def destroy_cluster(self, output_directory: Path) -> None:
        """Fetch the results into this directory, verify them, and only then destroy every machine."""
        self.run_on_head(_IDLE_CHECK_COMMAND, _BUSY_MESSAGE)
        self.fetch_results(output_directory)
        self.run_on_head(_IDLE_CHECK_COMMAND, _BUSY_MESSAGE)
        self.run_ray("down", "--yes")
        print("The cluster was destroyed.")

    def _get_head_status(self) -> str | None:
        """Return the launcher's status tag of the head, or None if there is no head.

        `ray get-head-ip` cannot tell a missing head from a failed query, so ask the provider.
        """
        from ray.autoscaler import tags
        from ray.autoscaler._private.providers import _get_node_provider

        config = YAML(typ="safe").load(self.config)
        provider = _get_node_provider(config["provider"], config["cluster_name"], use_cache=False)
        head_ids = provider.non_terminated_nodes({tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD})
        if not head_ids:
            return None
        return provider.node_tags(head_ids[0]).get(tags.TAG_RAY_NODE_STATUS, "unknown")

    def _download_snapshot(self, output_directory: Path, download_directory: Path) -> Checksums:
        """Download into a new directory, so that no earlier fetch mixes in. Return the checksums."""
        checksum_file = download_directory.with_name("checksums")
        self.run_ray("rsync-down", "~/results.checksums", str(checksum_file))
        checksums: Checksums = json.loads(checksum_file.read_bytes())
        download_directory.mkdir()
        for name, checksum in checksums.items():  # reuse local files that are unchanged
            if _compute_sha256(output_directory / name) == checksum:
                (download_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(output_directory / name, download_directory / name)
        self.run_ray("rsync-down", "~/results.snapshot/", f"{download_directory}/")
        if mismatched_files := [
            name
            for name, expected in checksums.items()
            if _compute_sha256(download_directory / name) != expected
        ]:
            sys.exit(
                f"{len(mismatched_files)} files failed checksum verification, such as "
                f"{mismatched_files[0]}. Nothing was destroyed; try again."
            )
        for database in download_directory.glob(f"*/{_DATABASE_FILE}"):
            try:
                print(f"{database.parent.name}: {len(_read_run_ids(database))} runs.")
            except sqlite3.Error as error:
                sys.exit(
                    f"The head's {database.relative_to(download_directory)} is corrupt: {error}. "
                    "Nothing was destroyed; submit the study again, which retrains it."
                )
        return checksums

    def run_on_head(self, command: str, error_message: str = "") -> None:
        self.run_ray("exec", command, error_message=error_message)

    def run_ray(self, subcommand: str, *arguments: str, error_message: str = "") -> None:
        command = [str(self._ray), subcommand, str(self.config), *arguments]
        if subprocess.run(command, cwd=CHECKOUT).returncode:
            sys.exit(
                error_message
                or f"This command failed, and machines may still be running: {shlex.join(command)}"
            )


def _get_remote_name(directory: Path) -> str:
    """Return the directory's name, sanitised for use in a remote shell."""
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in directory.resolve().name)


def _require_same_study(local_directory: Path, download_directory: Path) -> None:
    if local_directory.exists() and (
        _read_study_id(local_directory) is None
        or _read_study_id(local_directory) != _read_study_id(download_directory)
    ):
        sys.exit(
            f"{local_directory} holds other results, and is never overwritten. Choose another directory."
        )


def _read_study_id(directory: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        return json.loads((directory / _METADATA_FILE).read_bytes())["id"]
    return None


def _read_run_ids(database: Path) -> set[str]:
    """Return the run ids, or raise `sqlite3.Error` if the integrity check fails."""
    with closing(sqlite3.connect(f"{database.resolve().as_uri()}?immutable=1", uri=True)) as db:
        if (check_result := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(check_result)
        return {run_id for (run_id,) in db.execute("SELECT run_uuid FROM runs")}


def _merge_results(download_directory: Path, local_directory: Path, checksums: Checksums) -> None:
    """Move the download in. Keep the user's files, and back up a database with local-only runs."""
    database = local_directory / _DATABASE_FILE
    if database.exists() and _DATABASE_FILE in checksums:
        with suppress(sqlite3.Error):
            if _read_run_ids(database) <= _read_run_ids(download_directory / _DATABASE_FILE):
                database.unlink()
        if database.exists():
            backup = database.rename(f"{database}.backup-{time.strftime('%Y%m%d-%H%M%S')}")
            print(f"{database} had runs that the head lacks, or was corrupt. It is now {backup}.")
    # SQLite would roll a journal of the old database back into the new one.
    Path(f"{database}-journal").unlink(missing_ok=True)
    with suppress(OSError, ValueError):
        previous_checksums = json.loads((local_directory / _FETCH_RECORD_FILE).read_bytes())
        for name, checksum in previous_checksums.items():
            if name not in checksums and _compute_sha256(local_directory / name) == checksum:
                (local_directory / name).unlink()
    for name in sorted(
        checksums, key=lambda name: (name != _METADATA_FILE, name == _DATABASE_FILE)
    ):
        (local_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (download_directory / name).replace(local_directory / name)
    output_checksums = {
        name: digest for name, digest in checksums.items() if not name.startswith("artifacts/")
    }
    (local_directory / _FETCH_RECORD_FILE).write_text(json.dumps(output_checksums))


def _compute_sha256(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None


def main(argv: list[str] | None = None, ray: Path = RAY) -> None:
    methods: dict[str, Callable[..., None]] = {
        "up": Cluster.start_head,
        "send": Cluster.upload_study,
        "submit": Cluster.submit_sweep,
        "watch": Cluster.follow_logs,
        "ui": Cluster.open_ui,
        "fetch": Cluster.fetch_results,
        "down": Cluster.destroy_cluster,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="deploy/aws.yaml or deploy/gcp.yaml")
    subparsers = parser.add_subparsers(dest="step", required=True)
    for step, method in methods.items():
        subparser = subparsers.add_parser(step, help=method.__doc__)
        if step != "up":
            metavar = "RESULTS" if step in ("fetch", "down") else "PREPARED"
            subparser.add_argument("directory", type=Path, metavar=metavar)
    arguments = vars(parser.parse_args(argv))
    cluster = Cluster(arguments.pop("config"), ray)
    methods[arguments.pop("step")](cluster, *arguments.values())


if __name__ == "__main__":
    main()
