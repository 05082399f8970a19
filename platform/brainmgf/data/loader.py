"""Read the files of a cohort index into one set of graphs per modality, and validate them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainmgf.config.schema import Modality
from brainmgf.data.cohort_index import CohortIndex, describe_missing_files, find_missing_files
from brainmgf.data.consistency import find_inconsistencies
from brainmgf.data.discovery.companion_files import is_eeg, is_image
from brainmgf.data.discovery.datasets import apply_dataset_defaults
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.cache import load_graphs
from brainmgf.data.graphs.connectome import SUFFIX, Connectome
from brainmgf.data.graphs.features import align_filter_banks
from brainmgf.data.graphs.montages import align_montages
from brainmgf.data.graphs.profiles import find_copies
from brainmgf.data.readers.signal import Slice
from brainmgf.data.table.exclusions import list_exclusions
from brainmgf.data.table.families import encode_families
from brainmgf.data.table.labels import encode_labels
from brainmgf.errors import InputError, format_truncated_list
from brainmgf.utils.files import compute_digest
from trainables.types import Covariates, Graphs

_STACKED_EXTENSIONS = (".npy", ".npz", ".mat")  # such a file may hold several participants
_MIN_DISTINCT_VALUES = 8  # of a feature vector that two participants cannot share by chance


@dataclass
class Cohort:
    index: CohortIndex
    rows: list[int]  # the used rows of `index`; stacked graphs and splits index into this list
    graphs: dict[str, dict[int, Connectome]] = field(default_factory=dict)  # by modality and row
    exclusion_reasons: dict[int, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    keeps_incomplete: bool = False  # whether recordings with missing modalities are used
    missing_modalities: dict[tuple[str, int], str] = field(default_factory=dict)  # values: reasons
    covariates: Covariates | None = None

    @property
    def table(self) -> pd.DataFrame:
        return self.index.table.loc[self.rows]

    @property
    def labels(self) -> np.ndarray:
        return encode_labels(self.table["label"], self.index.labels)

    @property
    def families(self) -> np.ndarray | None:
        return encode_families(self.table, self.index.schema)

    def get_presence_mask(self, *modalities: str) -> np.ndarray:
        """Return whether each used recording has any of `modalities`."""
        return np.array(
            [any((m, row) not in self.missing_modalities for m in modalities) for row in self.rows]
        )

    def list_incomplete_exclusions(self) -> list[int]:
        """Return the excluded rows that have some, but not all, of the modalities."""
        missing_counts = Counter(
            row for _, row in self.missing_modalities if row in self.exclusion_reasons
        )
        return [row for row, count in missing_counts.items() if count < len(self.graphs)]

    def list_exclusions(self) -> pd.DataFrame:
        """Return every row and participant of the cohort that is not used, with the reason."""
        tasks = list(self.index.table["task"].unique())
        return list_exclusions(self.index.all_rows, self.rows, self.exclusion_reasons, tasks)

    def exclude_incomplete(self) -> None:
        """Exclude the rows that lack all modalities, or any unless `keeps_incomplete` is set."""
        for row in sorted(
            {row for _, row in self.missing_modalities} - self.exclusion_reasons.keys()
        ):
            causes = [
                self.missing_modalities[m, row]
                for m in self.graphs
                if (m, row) in self.missing_modalities
            ]
            if len(causes) == len(self.graphs) or not self.keeps_incomplete:
                self.exclusion_reasons[row] = " and ".join(causes).replace(" and has no ", ", ")
        self.rows = [row for row in self.rows if row not in self.exclusion_reasons]

    def get_first_graph(self, modality: str) -> Connectome:
        return next(iter(self.graphs[modality].values()))

    def list_graph_ids(self, modality: str) -> list[str]:
        """Return an id per used recording, which is empty if it lacks `modality`."""
        graphs = self.graphs[modality]
        return [graphs[row].id if row in graphs else "" for row in self.rows]

    def stack_graphs(self) -> dict[str, Graphs]:
        data = {}
        for modality, graphs_by_row in self.graphs.items():
            first, present = self.get_first_graph(modality), self.get_presence_mask(modality)
            zeros = np.zeros_like(first.pearson)
            zero_graph = replace(
                first, pearson=zeros, partial=None if first.partial is None else zeros
            )
            graphs = [graphs_by_row.get(row, zero_graph) for row in self.rows]
            pearson = np.stack([graph.pearson for graph in graphs])
            partials = [graph.partial for graph in graphs if graph.partial is not None]
            shrinkage = np.array([graph.shrinkage for graph in graphs]) if partials else None
            data[modality] = Graphs(
                pearson,
                np.stack(partials) if partials else pearson,
                shrinkage,
                None if present.all() else present,
                self.covariates,
                self._stack_optional(modality, "band_covariances"),
                self._stack_optional(modality, "vector"),
            )
        return data

    def _stack_optional(self, modality: str, name: str) -> np.ndarray | None:
        """Return the graphs' attribute `name`, with zeros for the recordings that lack `modality`."""
        if (first := getattr(self.get_first_graph(modality), name)) is None:
            return None
        graphs, zeros = self.graphs[modality], np.zeros_like(first)
        return np.stack([getattr(graphs[r], name) if r in graphs else zeros for r in self.rows])


def pair_files(
    index: CohortIndex, modalities: list[str], keep_incomplete: bool = False
) -> tuple[Cohort, dict[str, dict[int, Path]]]:
    """Return the cohort of rows with enough modalities, and its existing files by modality and row."""
    rows = [row for row in index.table.index if row not in index.unlabelled]
    listed_paths = {(m, row): index.get_path(row, m) for m in modalities for row in rows}
    missing_modalities = {
        (m, row): f"has no {m}" for (m, row), path in listed_paths.items() if not path
    }
    cohort = Cohort(
        index,
        rows,
        {m: {} for m in modalities},
        dict(index.unlabelled),
        [],
        keep_incomplete,
        missing_modalities,
    )
    cohort.exclude_incomplete()
    files = {
        m: {row: path for row in cohort.rows if (path := listed_paths[m, row])} for m in modalities
    }
    missing_paths = find_missing_files(
        [path for paths in files.values() for path in paths.values()]
    )
    errors = describe_missing_files(index, missing_paths)
    for m, paths_by_row in files.items():
        identities = {
            row: f"{p} {index.events.get(row, '').casefold()}"
            for row, p in paths_by_row.items()
            if not _find_slice(index, m, row, p)
        }
        errors += _check_duplicates(index, identities, paths_by_row)
    files = {
        m: {row: path for row, path in files[m].items() if path not in missing_paths} for m in files
    }
    cohort.errors = errors
    return cohort, files


def read_files(cohort: Cohort, files: dict[str, dict[int, Path]]) -> None:
    """Fill `cohort.graphs`, and add to `cohort.exclusion_reasons` and `cohort.errors`."""
    options = {m: _resolve_atlas(cohort, m, paths) for m, paths in files.items()}
    _read_graphs(
        cohort, {(m, row): (files[m][row], o) for m, o in options.items() if o for row in files[m]}
    )
    cohort.exclude_incomplete()
    for modality, graphs in cohort.graphs.items():
        paths = files[modality]
        for row in cohort.exclusion_reasons:
            graphs.pop(row, None)
        if graphs and (modality_options := options[modality]):
            _align_nodes(cohort, modality, paths, modality_options)
            if not graphs:
                continue
            cohort.errors += find_inconsistencies(modality, graphs, paths)
            contents = _identify_contents(graphs)
            cohort.errors += _check_duplicates(cohort.index, contents, paths)
    cohort.exclude_incomplete()


def reorder_nodes(graph: Connectome, names: Sequence[str]) -> Connectome | None:
    """Return `graph` with its nodes in the order of `names`, or None if it has other nodes."""
    actual, expected = (
        [name.casefold() for name in name_list] for name_list in (graph.names or [], names)
    )
    if actual == expected:
        return graph
    if sorted(actual) != sorted(expected) or len({*actual}) < len(actual):
        return None
    order = [actual.index(name) for name in expected]
    if graph.vector is not None:
        return replace(
            graph, id=compute_digest(graph.id, order), vector=graph.vector[order], names=[*names]
        )
    grid, covariances = np.ix_(order, order), graph.band_covariances
    partial = None if graph.partial is None else graph.partial[grid]
    return replace(
        graph,
        id=compute_digest(graph.id, order),
        pearson=graph.pearson[grid],
        partial=partial,
        band_covariances=None if covariances is None else covariances[:, *grid],
        names=list(names),
    )


def _resolve_atlas(cohort: Cohort, modality: str, paths: dict[int, Path]) -> Modality | None:
    options = cohort.index.get_options(modality)
    if not any(map(is_image, paths.values())):
        return options
    try:
        if options.atlas is None:
            from brainmgf.data.readers.atlas import fetch_default_atlas

            return options.model_copy(update={"atlas": fetch_default_atlas(options.nodes or 200)})
        if not Path(options.atlas).is_file():
            raise InputError(f"{options.atlas}: there is no such atlas. Fix its path.")
    except InputError as error:
        cohort.errors += [f"data.modalities.{modality}: {message}" for message in error.errors]
        return None
    return options


def _find_slice(
    index: CohortIndex, modality: str, row: int, path: Path
) -> tuple[int, tuple[str, ...]] | None:
    """Return the row's index in a stacked file and the file's participant ids, or else None."""
    shared = index.shared_files.get((index.get_options(modality).column or modality, row))
    is_features = index.get_options(modality).layout == "features" and path.suffix != SUFFIX
    return shared if is_features or path.suffix.lower() in _STACKED_EXTENSIONS else None


def _read_graphs(cohort: Cohort, jobs: dict[tuple[str, int], tuple[Path, Modality]]) -> None:
    read_jobs = []
    for (modality, row), (path, options) in jobs.items():
        if slice_arguments := _find_slice(cohort.index, modality, row, path):
            options = Slice.create(options, *slice_arguments)
        may_be_eeg = path.suffix.lower() == ".mat" or is_eeg(path)
        if row in cohort.index.events and may_be_eeg and not options.event:
            options = options.model_copy(update={"event": cohort.index.events[row]})
        read_jobs.append((path, apply_dataset_defaults(path, options)))
    loaded = load_graphs(read_jobs)
    cohort.errors += group_errors({read_jobs[i][0]: cause for i, cause in loaded.errors.items()})
    for i, (modality, row) in enumerate(jobs):
        if i in loaded.errors:
            cohort.graphs[modality].pop(row, None)
        elif loaded.graphs[i].too_short:
            cohort.missing_modalities[modality, row] = (
                f"its {modality} {loaded.graphs[i].too_short}"
            )
        else:
            cohort.graphs[modality][row] = loaded.graphs[i]


def _align_nodes(cohort: Cohort, modality: str, paths: dict[int, Path], options: Modality) -> None:
    """Give all recordings of `modality` the same named nodes, in the same order."""
    graphs = cohort.graphs[modality]
    if all(graph.kind == "eeg" for graph in graphs.values()):

        def reload_graphs(options_by_row: dict[int, Modality]) -> None:
            _read_graphs(
                cohort,
                {
                    (modality, row): (paths[row], row_options)
                    for row, row_options in options_by_row.items()
                },
            )

        labels = cohort.index.table["label"]
        errors = align_montages(graphs, paths, options, labels, reload_graphs)
        cohort.errors += errors + align_filter_banks(graphs, paths)
        return
    names_by_row = {row: tuple(graph.names) for row, graph in graphs.items() if graph.names}
    if len({*names_by_row.values()}) < 2:
        return
    majority_names = Counter(names_by_row.values()).most_common(1)[0][0]
    causes = {}
    for row, names in names_by_row.items():
        if names == majority_names or len(names) != len(majority_names):
            continue
        if aligned := reorder_nodes(graphs[row], majority_names):
            graphs[row] = aligned
        else:
            other_names = format_truncated_list(n for n in names if n not in majority_names)
            causes[paths[row]] = (
                f"its nodes are named unlike those of the other {modality} files "
                f"({other_names}). Use one atlas and one set of names."
            )
    cohort.errors += group_errors(causes)


def _identify_contents(graphs: dict[int, Connectome]) -> dict[int, str]:
    """Return a key per row that is equal for copies of one recording."""
    vectors = {row: graph.vector for row, graph in graphs.items() if graph.vector is not None}
    if vectors:
        return {
            row: vector.tobytes().hex()
            for row, vector in vectors.items()
            if len(np.unique(vector)) >= _MIN_DISTINCT_VALUES
        }
    originals = find_copies([graph.pearson for graph in graphs.values()])
    return dict(zip(graphs, map(str, originals), strict=True))


def _check_duplicates(
    index: CohortIndex, identities: dict[int, str], paths: dict[int, Path]
) -> list[str]:
    """Return an error for each recording that is listed more than once.

    Two tasks may share a recording. Two participants, two labels or two rows of one task may not.
    """
    rows_by_identity, causes = defaultdict(list), {}
    for row, identity in identities.items():
        rows_by_identity[identity].append(row)
    for rows in (rows for rows in rows_by_identity.values() if len(rows) > 1):
        entries = index.table.loc[rows]
        if (
            entries["task"].is_unique
            and len(entries[["participant", "label"]].drop_duplicates()) == 1
        ):
            continue
        causes[format_truncated_list(dict.fromkeys(paths[row] for row in rows))] = (
            f"the same recording is listed more than once, as {format_truncated_list(map(index.describe_row, rows))}. "
            "Give each row its own, or remove the duplicate."
        )
    return group_errors(causes)
