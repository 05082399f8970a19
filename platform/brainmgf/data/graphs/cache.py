"""Build each graph once. The cache is keyed by content and options, and shared between studies."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from brainmgf.config.schema import Modality
from brainmgf.data import simulated
from brainmgf.data.discovery.companion_files import get_name_properties, list_dependency_files
from brainmgf.data.graphs.connectome import (
    SUFFIX,
    VERSION,
    Connectome,
    build_graph,
    get_graph_options,
    pin_released_filter,
)
from brainmgf.data.readers.signal import Slice, UnreadableFileError
from brainmgf.errors import InputError
from brainmgf.utils.cache_entries import read_cache_entry, write_cache_entry
from brainmgf.utils.files import compute_checksum, compute_digest, get_cache_directory
from brainmgf.utils.processes import count_usable_cores, open_process_pool
from brainmgf.utils.progress import get_redraw_interval

ReadJob = tuple[Path, Modality]

_MIN_SECONDS_FOR_POOL = 4
_BYTES_PER_WORKER = 2e9
_MIN_FILE_AGE_SECONDS = 2  # a file changed more recently may change again under the same timestamp


class _NotHashed(Exception):
    pass


@dataclass
class LoadResult:
    """Results by job index. Each job is in either `graphs` or `errors`."""

    graphs: dict[int, Connectome]
    errors: dict[int, str]  # the cause and the fix


def load_graphs(jobs: list[ReadJob]) -> LoadResult:
    cached_graphs = {i: graph for i, job in enumerate(jobs) if (graph := _find_cached_graph(*job))}
    uncached_indices = [i for i in range(len(jobs)) if i not in cached_graphs]
    result_getters = _build_graphs([jobs[i] for i in uncached_indices])
    bar = tqdm(
        result_getters,
        "Reading",
        len(uncached_indices),
        leave=False,
        unit="file",
        delay=2,
        mininterval=get_redraw_interval(),
    )
    loaded = LoadResult(cached_graphs, {})
    for i, get_result in zip(uncached_indices, bar, strict=True):
        try:
            loaded.graphs[i] = get_result()
        except (UnreadableFileError, InputError) as error:
            loaded.errors[i] = str(error)
    return loaded


def _build_graphs(jobs: list[ReadJob]) -> Iterator[Callable[[], Connectome]]:
    """Yield, for each job, a function that returns its graph or raises its error."""
    seconds = sum(map(_estimate_seconds, jobs))
    worker_count = min(
        count_usable_cores(), len(jobs), int(psutil.virtual_memory().available / _BYTES_PER_WORKER)
    )
    if seconds < _MIN_SECONDS_FOR_POOL or worker_count < 2:
        with threadpool_limits(1):
            yield from (partial(_load_or_build_graph, *job) for job in jobs)
        return
    with open_process_pool(worker_count) as pool:
        futures = [pool.submit(_load_or_build_graph, *job) for job in jobs]
        yield from (future.result for future in futures)


def _estimate_seconds(job: ReadJob) -> float:
    if isinstance(job[1], Slice):  # a stacked file is opened once for all its slices
        return 0.002
    files = [file for file in _list_input_files(*job) if file.exists()]
    return 0.005 + sum(f.stat().st_size / (5e8 if f.suffix == ".npy" else 5e7) for f in files)


def _find_cached_graph(path: Path, options: Modality) -> Connectome | None:
    """Return the cached graph if its files are unchanged since they were hashed. Read no signal."""
    try:
        return _load_cached_graph(_compute_graph_id(path, options, may_hash=False))
    except _NotHashed, OSError:
        return None


def _load_or_build_graph(path: Path, options: Modality) -> Connectome:
    try:
        if path.suffix == SUFFIX:
            return _load_prepared_graph(path, options)
        id = _compute_graph_id(path, options, may_hash=True)
        graph = _load_cached_graph(id)
        if graph is None:
            graph = build_graph(id, path, options)
            write_cache_entry(_get_entry_path(id), graph.to_bytes())
        return graph
    except UnreadableFileError, InputError:
        raise
    except Exception as error:  # each reader library raises its own exception types
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UnreadableFileError(
            f"it cannot be read ({cause}). See whether the program that wrote it opens it, and if "
            "so export it again."
        ) from None


def _load_prepared_graph(path: Path, options: Modality) -> Connectome:
    # `prepare` names the file ID.CHECKSUM.graph. The first release wrote no checksum.
    if (expected_checksum := Path(path.stem).suffix[1:]) and expected_checksum != compute_checksum(
        path.read_bytes()
    ):
        raise UnreadableFileError(
            "it has changed since `brainmgf prepare` wrote it. Copy it again."
        )
    graph = Connectome.load(path)
    requested_options = get_graph_options(options)
    stored_options = graph.options | {"nodes": graph.node_count, "scale": graph.scale}
    if graph.kind == "eeg" and not graph.bands:
        stored_options, requested_options = (
            pin_released_filter(stored_options),
            pin_released_filter(requested_options),
        )
    if options.channels == graph.names:
        requested_options.pop("channels", None)
    if any(
        stored_options.get(k) != requested_options.get(k)
        for k in {*requested_options, "crop", "duration", "band", "reference", "measure"}
    ):
        raise UnreadableFileError(
            f"it was prepared with the options {graph.options}. To change them, run "
            "`brainmgf prepare` again on the original study."
        )
    return graph


def _compute_graph_id(path: Path, options: Modality, may_hash: bool) -> str:
    if path.suffix == ".simulated":
        return compute_digest(VERSION, simulated.VERSION, path.name, get_graph_options(options))
    contents = [_hash_file(file, may_hash) for file in _list_input_files(path, options)]
    return compute_digest(VERSION, contents, get_name_properties(path), get_graph_options(options))


def _list_input_files(path: Path, options: Modality) -> list[Path]:
    """Return `path` and its sidecar files. For a directory, the latter include its contents."""
    return [*([] if path.is_dir() else [path]), *list_dependency_files(path, options)]


def _hash_file(path: Path, may_hash: bool) -> str:
    stat = path.stat()
    # No program can set ctime back, so a change that keeps the size and mtime is seen too.
    key = compute_digest(
        os.fspath(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
    )
    entry_path = get_cache_directory() / "hashes" / key
    if cached_hash := read_cache_entry(entry_path):
        return cached_hash.decode()
    if not may_hash:
        raise _NotHashed
    is_old_enough = time.time() - stat.st_ctime > _MIN_FILE_AGE_SECONDS
    with path.open("rb") as file:
        content_hash = hashlib.file_digest(file, "sha256").hexdigest()
    if is_old_enough:
        write_cache_entry(entry_path, content_hash.encode())
    return content_hash


def _get_entry_path(id: str) -> Path:
    return get_cache_directory() / "graphs" / f"{id}{SUFFIX}"


def _load_cached_graph(id: str) -> Connectome | None:
    """Return None if the entry is missing or corrupt, so that the graph is rebuilt."""
    entry = _get_entry_path(id)
    return Connectome.load(entry) if read_cache_entry(entry) else None
