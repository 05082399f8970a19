"""One network, evaluated with the weights of one fit or of many."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from trainables.nn.network import Batch, Graph, Network, Output
from trainables.training.backend import FLOAT32, Backend
from trainables.training.inputs import Inputs
from trainables.types import Fit

Tensors = dict[str, Tensor]  # each with a leading axis of fits

# The key of a state's trainable weights, which are one [fits, parameters] tensor, so that an
# optimiser step takes a constant number of operations for any number of layers and fits.
FLAT_KEY = ""


def flatten_state(network: Network, weights: Mapping[str, Tensor]) -> Tensors:
    """Convert one fit's state dict `weights` to a state."""
    trainable = _get_trainable_parameters(network)
    flat = torch.cat([weights[name].flatten() for name in trainable] or [torch.empty(0)])
    buffers = {name: weights[name][None] for name in network.state_dict() if name not in trainable}
    return {FLAT_KEY: flat[None]} | buffers


def unflatten_state(network: Network, state: Tensors) -> Tensors:
    """Return views of `state`, with the keys of the state dict."""
    trainable, flat = _get_trainable_parameters(network), state[FLAT_KEY]
    pieces = flat.split([p.numel() for p in trainable.values()] or [0], 1)
    views = {
        name: piece.view(len(flat), *parameter.shape)
        for (name, parameter), piece in zip(trainable.items(), pieces, strict=False)
    }
    return {name: views[name] if name in views else state[name] for name in network.state_dict()}


def pad_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return [fits, max length]. Shorter arrays of `rows` are padded by repetition."""
    max_length = max(map(len, rows))
    return np.stack(
        [
            fit_rows if len(fit_rows) == max_length else np.resize(fit_rows, max_length)
            for fit_rows in rows
        ]
    )


class VectorisedModel:
    """Runs under `vmap`, or as a plain module for one fit if `vectorised` is false.

    Training modifies `state` in place.
    """

    def __init__(
        self,
        network: Network,
        state: Tensors,
        fits: Sequence[Fit],
        inputs: Inputs,
        vectorised: bool,
        backend: Backend = FLOAT32,
    ) -> None:
        self.network = network
        self.inputs = inputs
        self.vectorised = vectorised
        self.backend = backend
        self.target, self.flat_weights, self._state = fits[0].split.target, state[FLAT_KEY], state
        self.dropout_rates = inputs.convert_to_tensor(
            np.array([f.settings.get("dropout", 0) for f in fits], "f4")
        )
        self._weights = unflatten_state(network, state)
        trainable = _get_trainable_parameters(network)
        self.leaves: list[Tensor]
        if vectorised:
            self._weights |= {n: self._weights[n].detach().requires_grad_() for n in trainable}
            self.leaves = [self._weights[name] for name in trainable]
        else:
            network.load_state_dict(_select_first_fit(self._weights))
            for name, parameter in trainable.items():
                parameter.data = self._weights[name][0]
            self.leaves = list(trainable.values())

    def get_state(self) -> Tensors:
        if self.vectorised:
            return self._state
        current = self.network.state_dict()
        return {
            name: self.flat_weights if name == FLAT_KEY else current[name][None]
            for name in self._state
        }

    def forward(
        self,
        rows: Tensor,
        seeds: Tensor | None = None,
        mixup: tuple[Tensor, Tensor] | None = None,
        **training_fields: Tensor,
    ) -> Tensors:
        """Return the outputs for `rows` [fits, batch].

        Training passes dropout `seeds`, `mixup` as partner rows and weights, and fields of `Batch`.
        """
        if self.network.training != (seeds is not None):
            self.network.train(seeds is not None)
        inputs, backend = self.inputs, self.backend
        graphs = (
            inputs.mix_graphs(rows, *mixup, backend)
            if mixup
            else inputs.gather_graphs(rows, backend)
        )
        x = {m: graph.x for m, graph in graphs.items()}
        adj = {m: graph.adj for m, graph in graphs.items() if graph.adj is not None}
        fields = training_fields
        if self.inputs.present is not None:
            fields = training_fields | {"present": self.inputs.present[rows]}
        if self.vectorised:
            dropout_arguments = () if seeds is None else (self.dropout_rates, seeds)
            return torch.vmap(self._call_network)(self._weights, x, adj, fields, dropout_arguments)
        dropout_scalars = () if seeds is None else (self.dropout_rates.item(), seeds.item())
        outputs = self._call_network(
            None,
            _select_first_fit(x),
            _select_first_fit(adj),
            _select_first_fit(fields),
            dropout_scalars,
        )
        return {name: tensor[None] for name, tensor in outputs.items()}

    @torch.no_grad()
    def evaluate_rows(self, rows: Tensor, chunk_size: int) -> Tensors:
        """Return the outputs for `rows` [fits, any number], `chunk_size` rows at a time."""
        with self.backend.configure_tensor_cores(rows.device):
            outputs = [self.forward(chunk) for chunk in rows.split(chunk_size, 1)]
        return {name: torch.cat([chunk[name] for chunk in outputs], 1) for name in outputs[0]}

    def _call_network(
        self,
        weights: Tensors | None,
        x: Tensors,
        adj: Tensors,
        fields: Tensors,
        dropout_arguments: Any,
    ) -> Tensors:
        graphs = {m: Graph(x[m], adj.get(m)) for m in x}
        batch = Batch(graphs, self.backend.create_dropout(*dropout_arguments), **fields)
        with self.backend.enable_autocast(self.flat_weights.device):
            output: Output = (
                self.network(batch)
                if weights is None
                else functional_call(self.network, weights, (batch,))
            )
        tensors = {name: tensor for name, tensor in output._asdict().items() if tensor is not None}
        if self.backend.precision == "bf16":
            return {name: tensor.float() for name, tensor in tensors.items()}
        return tensors


def _get_trainable_parameters(network: Network) -> dict[str, Tensor]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def _select_first_fit(tensors: Tensors) -> Tensors:
    return {name: tensor[0] for name, tensor in tensors.items()}
