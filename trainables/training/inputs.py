"""The input graphs of a vectorised model, stored on its device and gathered into batches."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainables.nn.network import Graph
from trainables.preprocessing import features
from trainables.preprocessing.preprocessor import ADJACENCY, COVARIATES, Preprocessor, get_edge_kind
from trainables.training.backend import FLOAT32, Backend
from trainables.types import FITTED_FEATURE_KINDS, Data, Fit, Graphs, Settings, Weights

_DEVICE_CACHE_FRACTION = 0.25  # of a GPU's memory
device_cache: OrderedDict[Hashable, Tensor] = OrderedDict()  # LRU cache across batches of jobs


class Inputs:
    """One copy of the graphs for all vectorised fits. Each fit's density is applied per batch.

    Fitted or adjusted features differ between outer training sets. Their tensor concatenates one
    copy of the cohort per distinct preprocessor, and each fit has a row offset into it.
    """

    def __init__(
        self,
        data: Data,
        fits: Sequence[Fit],
        preprocessor_states: Sequence[Weights],
        device: torch.device,
    ) -> None:
        self.device = device
        settings, modalities = fits[0].settings, fits[0].modalities
        self.features: dict[str, Tensor] = {}
        self.edges: dict[str, Tensor] = {}
        self.offsets: dict[str, Tensor] = {}  # [fits, 1]
        self.cutoffs: dict[str, Tensor] = {}  # [fits, recordings]
        self._modalities_with_edge_offsets: set[str] = set()
        for modality in modalities:
            preprocessors = [
                Preprocessor.restore_state(data[modality], modality, state)
                for state in preprocessor_states
            ]
            unique_preprocessors = list(dict.fromkeys(preprocessors))
            tensors = [
                self._load_features(preprocessor, settings) for preprocessor in unique_preprocessors
            ]
            self.features[modality] = _concatenate_tensors(tensors, 0)
            if len(unique_preprocessors) > 1:
                offsets = [
                    [unique_preprocessors.index(preprocessor) * len(data[modality].pearson)]
                    for preprocessor in preprocessors
                ]
                self.offsets[modality] = self.convert_to_tensor(np.array(offsets))
            if (kind := get_edge_kind(settings)) != "none":
                self._add_edges(
                    modality, kind, preprocessors, [fit.settings["density"] for fit in fits]
                )
        self.present = None  # [recordings, modalities]
        if any(data[modality].present is not None for modality in modalities):
            self.present = self.convert_to_tensor(
                np.stack([_get_presence_mask(data[modality]) for modality in modalities], 1)
            )

    def convert_to_tensor(self, array: np.ndarray) -> Tensor:
        with warnings.catch_warnings():
            # Workers share the graphs read-only, and nothing writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array).to(self.device)

    def select_fits(self, indices: Tensor) -> "Inputs":
        """Return a shallow copy for the fits at `indices`."""
        subset = copy.copy(self)
        subset.offsets = {modality: offsets[indices] for modality, offsets in self.offsets.items()}
        subset.cutoffs = {modality: cutoffs[indices] for modality, cutoffs in self.cutoffs.items()}
        return subset

    def gather_graphs(self, rows: Tensor, backend: Backend = FLOAT32) -> dict[str, Graph]:
        """Return the graphs of `rows` [fits, batch], as [fits, batch, nodes, nodes]."""
        graphs = {}
        for modality, tensor in self.features.items():
            offset_rows = rows + self.offsets[modality] if modality in self.offsets else rows
            adj = None
            if self.edges:
                edge_rows = offset_rows if modality in self._modalities_with_edge_offsets else rows
                cutoffs = self.cutoffs[modality].gather(1, rows)
                adj = backend.gather_graphs(self.edges[modality], edge_rows, cutoffs)
            graphs[modality] = Graph(backend.gather_graphs(tensor, offset_rows, None), adj)
        return graphs

    def mix_graphs(
        self, rows: Tensor, partners: Tensor, mixup_weight: Tensor, backend: Backend
    ) -> dict[str, Graph]:
        """Interpolate each graph by `mixup_weight` [fits, 1] towards its partner, if that is present."""
        graphs = self.gather_graphs(rows, backend)
        partner_graphs = self.gather_graphs(partners, backend)
        for i, modality in enumerate(graphs):
            weight = (
                mixup_weight if self.present is None else mixup_weight * self.present[partners, i]
            )
            for tensor, partner_tensor in zip(
                graphs[modality], partner_graphs[modality], strict=True
            ):
                if tensor is not None and partner_tensor is not None:
                    tensor.lerp_(partner_tensor, weight[..., None, None].to(tensor.dtype))
        return graphs

    def _load_features(self, preprocessor: Preprocessor, settings: Settings) -> Tensor:
        # Several fitted feature kinds are concatenated along the columns.
        kinds = [
            kind for kind in (*FITTED_FEATURE_KINDS, COVARIATES) if kind in preprocessor.references
        ]
        kinds = kinds or [settings.get("features", "pearson")]
        return _concatenate_tensors(
            [self._load_feature_kind(preprocessor, kind) for kind in kinds], 2
        )

    def _load_feature_kind(self, preprocessor: Preprocessor, kind: str) -> Tensor:
        if (
            self.device.type == "cuda"
            and kind in FITTED_FEATURE_KINDS
            and kind not in preprocessor.adjustments
        ):
            reference = preprocessor.references[kind]
            create = partial(
                features.compute_features_on_device,
                preprocessor.graphs,
                kind,
                reference,
                self.device,
            )
            return self._get_cached_tensor((preprocessor, kind), create)
        is_fitted = preprocessor.references or preprocessor.adjustments
        key = preprocessor if is_fitted else preprocessor.graphs, kind
        return self._load_tensor(key, partial(preprocessor.compute_features, kind))

    def _add_edges(
        self,
        modality: str,
        kind: str,
        preprocessors: Sequence[Preprocessor],
        densities: Sequence[float],
    ) -> None:
        preprocessors_by_key: dict[Hashable, Preprocessor] = {
            (preprocessors[0].graphs, kind): preprocessors[0]
        }
        if ADJACENCY in preprocessors[0].adjustments:
            preprocessors_by_key = {
                (preprocessor, ADJACENCY, kind): preprocessor for preprocessor in preprocessors
            }
            self._modalities_with_edge_offsets.add(modality)
        tensors, cutoffs = [], {}
        # One preprocessor at a time, since the host caches only a few adjusted cohorts.
        for key, preprocessor in preprocessors_by_key.items():
            tensors.append(self._load_tensor(key, partial(preprocessor.compute_adjacency, kind)))
            for i, density in enumerate(densities):
                if len(preprocessors_by_key) == 1 or preprocessors[i] == preprocessor:
                    cutoffs[i] = preprocessor.get_cutoffs(kind, density)
        self.edges[modality] = _concatenate_tensors(tensors, 0)
        self.cutoffs[modality] = self.convert_to_tensor(
            np.stack([cutoffs[i] for i in range(len(preprocessors))])
        )

    def _load_tensor(self, key: Hashable, create: Callable[[], np.ndarray]) -> Tensor:
        if self.device.type != "cuda":
            return self.convert_to_tensor(create())
        return self._get_cached_tensor(key, lambda: self.convert_to_tensor(create()))

    def _get_cached_tensor(self, key: Hashable, create: Callable[[], Tensor]) -> Tensor:
        device_key = key, self.device
        if device_key not in device_cache:
            device_cache[device_key] = create().contiguous()
            torch.cuda.current_stream(self.device).synchronize()  # other streams will read it
        device_cache.move_to_end(device_key)
        max_bytes = (
            _DEVICE_CACHE_FRACTION * torch.cuda.get_device_properties(self.device).total_memory
        )
        while (
            len(device_cache) > 1
            and sum(tensor.nbytes for tensor in device_cache.values()) > max_bytes
        ):
            device_cache.popitem(last=False)
        return device_cache[device_key]


def _concatenate_tensors(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def _get_presence_mask(graphs: Graphs) -> np.ndarray:
    return (np.ones(len(graphs.pearson)) if graphs.present is None else graphs.present).astype("f4")
