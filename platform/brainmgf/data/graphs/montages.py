"""Give a cohort's EEG recordings the same channels, and check that they share a reference."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainmgf.config.schema import Modality
from brainmgf.data.discovery.sidecars import read_metadata
from brainmgf.data.error_grouping import group_errors
from brainmgf.data.graphs.connectivity import expand_to_all_nodes
from brainmgf.data.graphs.connectome import Connectome
from brainmgf.data.readers.signal import UnreadableFileError
from brainmgf.errors import format_truncated_list
from brainmgf.utils.files import compute_digest

MIN_CHANNEL_FRACTION = 0.75
_ASSOCIATION_ALPHA = 0.01  # a p-value
_MAX_CLASSES = 10  # a label with more distinct values is a numeric target

Graphs = dict[int, Connectome]


def align_montages(
    graphs: Graphs,
    paths: dict[int, Path],
    options: Modality,
    labels: pd.Series,
    reload_graphs: Callable[[dict[int, Modality]], None],
) -> list[str]:
    """Align `graphs` in place and return the errors. All mappings are keyed by cohort row."""
    names = {row: graph.names or [] for row, graph in graphs.items()}
    all_channels = _list_all_channels(names, options)
    is_missing = pd.DataFrame(
        [np.isin(all_channels, channels, invert=True) for channels in names.values()],
        list(names),
        all_channels,
    )
    if is_missing.to_numpy().any():
        dropped = _find_systematically_missing(is_missing, labels[is_missing.index])
        nodes = [name for name in all_channels if name not in dropped]
        if errors := _check_missing_channels(is_missing, nodes, paths, options):
            graphs.clear()
            return errors
        # A partial correlation depends on every other channel, so these graphs are rebuilt.
        shared_channels = {
            row: [name for name in nodes if name in channels] for row, channels in names.items()
        }
        reload_graphs(
            {
                row: options.model_copy(update={"channels": channels})
                for row, channels in shared_channels.items()
                if channels != names[row]
            }
        )
        positions = {
            name: position
            for graph in graphs.values()
            for name, position in zip(graph.names or [], graph.positions or [], strict=False)
        }
        graphs |= {row: _pad_graph(graph, nodes, positions) for row, graph in graphs.items()}
    return _check_references(graphs, paths, options)


def get_references(graph: Connectome, path: Path, options: Modality) -> dict[str, str]:
    """Return the reference of each channel, and under the key "" the sidecar's common reference."""
    sidecar_reference = (
        graph.kind == "eeg" and not options.reference and _read_sidecar_reference(path)
    )
    return graph.references | ({"": sidecar_reference} if sidecar_reference else {})


def _list_all_channels(names: dict[int, list[str]], options: Modality) -> list[str]:
    largest_montage = max(names.values(), key=len)
    all_names = {name for channels in names.values() for name in channels}
    if len(largest_montage) == len(options.channels or all_names):
        return largest_montage
    from brainmgf.data.readers.eeg_channels import normalize_channel_names, sort_channel_names

    return (
        normalize_channel_names(options.channels)
        if options.channels
        else sort_channel_names(all_names)
    )


def _find_systematically_missing(is_missing: pd.DataFrame, labels: pd.Series) -> list[str]:
    """Return the channels whose absence indicates a cap or a label, and so must be dropped.

    Other missing channels were removed from single recordings in cleaning, like bad channels.
    """
    if (labels == "").all():  # new recordings for a trained model, whose nodes are fixed
        return []
    incomplete = is_missing.loc[is_missing.any(axis=1), is_missing.any()]
    if len(incomplete.drop_duplicates()) == 1:
        return list(incomplete)
    return [
        name
        for name in incomplete
        if is_missing[name].mean() > 1 - MIN_CHANNEL_FRACTION
        or _is_associated_with_label(is_missing[name], labels)
    ]


def _is_associated_with_label(is_missing: pd.Series, labels: pd.Series) -> bool:
    from scipy.stats import hypergeom

    groups = is_missing.groupby(labels).agg(["sum", "size"])
    p_values = hypergeom.sf(groups["sum"] - 1, len(is_missing), is_missing.sum(), groups["size"])
    return len(groups) <= _MAX_CLASSES and p_values.min() * len(groups) < _ASSOCIATION_ALPHA


def _check_missing_channels(
    is_missing: pd.DataFrame, nodes: list[str], paths: dict[int, Path], options: Modality
) -> list[str]:
    dropped = [name for name in is_missing if name not in nodes]
    median_count = statistics.median_high((~is_missing).sum(axis=1))
    worst_row = is_missing[dropped].sum(axis=1).idxmax()
    worst_missing = format_truncated_list(n for n in dropped if is_missing.at[worst_row, n])
    if dropped and options.channels:
        return [
            f"{paths[worst_row]}: it has no channel {worst_missing}, and "
            f"{is_missing[dropped].any(axis=1).sum()} of {len(is_missing)} recordings lack one of "
            f"{format_truncated_list(dropped)}. Take those out of `channels:`."
        ]
    if len(nodes) < MIN_CHANNEL_FRACTION * median_count:
        return [
            f"{paths[worst_row]}: it lacks the channels {worst_missing}, and only "
            f"{len(nodes)} of {median_count} are shared by the recordings. Remove it, or list those to "
            "use as `channels:`."
        ]
    counts = is_missing[nodes].sum(axis=1)
    excessive_counts = counts[counts / len(nodes) > 1 - MIN_CHANNEL_FRACTION]
    cause = (
        "it lacks {} of the {} channels, which is over a quarter. Remove it, or list those to use "
        "as `channels:`."
    )
    return group_errors(
        {paths[row]: cause.format(n, len(nodes)) for row, n in excessive_counts.items()}
    )


def _pad_graph(
    graph: Connectome, nodes: list[str], positions: dict[str, list[float]]
) -> Connectome:
    """Return `graph` with an isolated node for each of `nodes` that it lacks."""
    present = np.isin(nodes, graph.names or [])
    if present.all():
        return graph
    covariances = None
    if graph.band_covariances is not None:
        covariances = np.zeros((len(graph.bands), len(nodes), len(nodes)), np.float32)
        covariances[:, *np.ix_(present, present)] = graph.band_covariances
    return replace(
        graph,
        id=compute_digest(graph.id, nodes),
        pearson=expand_to_all_nodes(graph.pearson, present),
        partial=None if graph.partial is None else expand_to_all_nodes(graph.partial, present),
        band_covariances=covariances,
        names=nodes,
        positions=[positions[name] for name in nodes] if positions.keys() >= {*nodes} else None,
        notes=[
            *graph.notes,
            f"absent, left isolated: {format_truncated_list(np.array(nodes)[~present], 30)}",
        ],
    )


def _check_references(graphs: Graphs, paths: dict[int, Path], options: Modality) -> list[str]:
    """Return an error if references differ: they change every correlation, so a model learns them."""
    channels = dict.fromkeys(name for graph in graphs.values() for name in graph.references)
    references_by_source = [
        {row: graph.references[name] for row, graph in graphs.items() if name in graph.references}
        for name in channels
    ]
    fix = "Give all the files the same reference before reading them."
    if not options.reference:
        fix = "Set `reference: average` for this modality, or give the files the same reference."
        references_by_source.append({})
        for row in graphs:
            try:
                references_by_source[-1] |= (
                    {row: sidecar_reference}
                    if (sidecar_reference := _read_sidecar_reference(paths[row]))
                    else {}
                )
            except UnreadableFileError as error:
                return [f"{paths[row]}: {error}"]
    for references in references_by_source:
        counts = Counter(references.values()).most_common()
        if len(counts) > 1:
            (most_common, _), (least_common, count) = counts[0], counts[-1]
            example = {reference: paths[row] for row, reference in reversed(references.items())}
            return [
                f"{example[least_common]}: its reference is {least_common} ({count} of {len(graphs)} recordings), "
                f"while that of {example[most_common].name} is {most_common}. A model would learn the "
                f"reference. {fix}"
            ]
    return []


def _read_sidecar_reference(path: Path) -> str:
    """Return `EEGReference` from the BIDS sidecar in upper case, or "" if it has none."""
    reference = str(read_metadata(path, "eeg").get("EEGReference", ""))
    return "" if reference.lower() in ("n/a", "none") else reference.strip().upper()
