"""Adapts a user's `nn.Module` to `Network`. Its parameter names select the arguments it receives."""

import inspect
import random
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainables.nn.dropout import Dropout
from trainables.nn.layers import resolve_adjacency
from trainables.nn.network import Batch, Graph, Network, Output
from trainables.types import WIDTH_PARAMETER_NAMES, Settings
from trainables.user_code import UserCode, UserImporter


class _IsolatedGlobalState:
    """A separate copy of the process-wide state, which is active while a user's code runs.

    It covers NumPy's and Python's generators and torch's default dtype. The trainer seeds torch.
    """

    def __init__(self, seed: int, dtype: torch.dtype = torch.float32) -> None:
        self.numpy: Any = np.random.RandomState(seed % 2**32).get_state()
        self.python, self.dtype = random.Random(seed).getstate(), dtype

    def __enter__(self) -> None:
        outer_state = np.random.get_state(), random.getstate(), torch.get_default_dtype()
        np.random.set_state(self.numpy)
        random.setstate(self.python)
        torch.set_default_dtype(self.dtype)
        self.numpy, self.python, self.dtype = outer_state

    def __exit__(self, *_: object) -> None:
        self.__enter__()  # swaps the states back


@cache
def create_user_network_class(code: UserCode, name: str) -> type[Network]:
    class UserNetwork(Network):
        # vmap fails on edge lists, torch's dropout and data-dependent branches.
        is_vectorisable = False

        def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
            super().__init__()
            self.output_count = settings["outputs"]
            # Re-execute the code per network, or its generators would continue from the previous fit.
            self.importer = UserImporter(code)
            # A fixed seed reproduces random values that are not in the checkpoint on reloading.
            with self.importer.activate_modules(), (build_state := _IsolatedGlobalState(0)):
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    model_file = self.importer.import_model_file()
                self.module = self._create_module(getattr(model_file, name), node_counts, settings)
            self.global_state = _IsolatedGlobalState(torch.initial_seed(), build_state.dtype)
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm1d):
                    _allow_single_row_batches(layer)
            if any(isinstance(p, nn.UninitializedParameter) for p in self.parameters()):
                identities = {m: torch.eye(n).repeat(2, 1, 1) for m, n in node_counts.items()}
                self.eval()(Batch({m: Graph(eye, eye) for m, eye in identities.items()}, Dropout()))

        def _create_module(
            self, module_class: Any, node_counts: dict[str, int], settings: Settings
        ) -> nn.Module:
            self.forward_parameters = list(inspect.signature(module_class.forward).parameters)[1:]
            width = max(node_counts.values())
            arguments = {
                **settings,
                "nodes": node_counts if "graphs" in self.forward_parameters else width,
            }
            arguments |= {
                name: width for name in WIDTH_PARAMETER_NAMES if settings.get(name, 0) is None
            }
            parameter_names = inspect.signature(module_class).parameters
            return module_class(**{k: arguments[k] for k in parameter_names if k in arguments})

        def forward(self, batch: Batch) -> Output:
            arguments = _build_forward_arguments(
                batch, self.forward_parameters, self.global_state.dtype
            )
            with self.importer.activate_modules(), self.global_state:
                module_output = self.module(**arguments)
            graph_count = len(next(iter(batch.graphs.values())).x)
            output = _convert_to_output(module_output, graph_count, self.output_count)
            return output if self.training else output._replace(penalty=None)

    return UserNetwork


def _build_forward_arguments(
    batch: Batch, parameter_names: list[str], dtype: torch.dtype
) -> dict[str, Any]:
    graphs = {
        m: Graph(g.x.to(dtype), resolve_adjacency(g.adj, g.x).to(dtype))
        for m, g in batch.graphs.items()
    }
    x, adj = next(iter(graphs.values()))
    assert adj is not None
    arguments: dict[str, Any] = {"graphs": graphs, "x": x, "adj": adj}
    if "present" in parameter_names:
        present = x.new_ones(len(x), len(graphs)) if batch.present is None else batch.present
        arguments["present"] = dict(zip(graphs, present.to(dtype).unbind(1), strict=True))
    if {"edge_index", "data"} & {*parameter_names}:
        arguments |= _build_edge_lists(x, adj)
    if "data" in parameter_names:
        from torch_geometric.data import Data

        arguments["data"] = Data(**_build_edge_lists(x, adj), num_graphs=len(x))
    return {name: arguments[name] for name in parameter_names if name in arguments}


def _allow_single_row_batches(layer: nn.BatchNorm1d) -> None:
    """Normalise a batch of one row, such as an epoch's last, as in evaluation. torch would raise."""
    forward = layer.forward

    def forward_any_size(x: Tensor) -> Tensor:
        training = layer.training
        layer.training = training and x.numel() > x.shape[1]
        normalised, layer.training = forward(x), training
        return normalised

    layer.forward = forward_any_size  # type: ignore[method-assign, assignment]


def _build_edge_lists(x: Tensor, adj: Tensor) -> dict[str, Tensor]:
    """Return the batch in PyG's format: one disconnected graph, and each node's graph index."""
    graph, source, target = adj.nonzero(as_tuple=True)
    node_count, weights = x.shape[1], adj[graph, source, target]
    return {
        "x": x.flatten(0, 1),
        "edge_index": torch.stack([source, target]) + graph * node_count,
        "edge_weight": weights,
        "edge_attr": weights[:, None],
        "batch": torch.arange(len(x), device=x.device).repeat_interleave(node_count),
    }


def _convert_to_output(module_output: Any, graph_count: int, output_count: int) -> Output:
    """Identify the values after the logits by shape: a matrix is an embedding, a scalar a penalty."""
    logits, *extras = module_output if isinstance(module_output, tuple) else (module_output,)
    output = Output(_reshape_logits(logits.float(), graph_count, output_count))
    for tensor in (torch.as_tensor(extra).float() for extra in extras if extra is not None):
        if tensor.dim() == 2 and len(tensor) == graph_count and output.embedding is None:
            output = output._replace(embedding=tensor)
        elif tensor.numel() == 1 and output.penalty is None:
            output = output._replace(penalty=tensor.reshape(()))
        else:
            raise ValueError(
                f"the model returned shape {list(tensor.shape)} after its logits, for {graph_count} "
                "graphs; it may add an embedding [graphs, width] and one number as a penalty"
            )
    return output


def _reshape_logits(logits: Tensor, graph_count: int, output_count: int) -> Tensor:
    if logits.shape == (graph_count, 2) and output_count == 1:
        return logits[:, 1] - logits[:, 0]
    if logits.numel() != graph_count * output_count:
        expected = "one value per graph, or two for two labels"
        if output_count > 1:
            expected = f"{output_count} per graph, one for each label: __init__ may take `outputs`"
        raise ValueError(
            f"the model returned shape {list(logits.shape)} for {graph_count} graphs; return {expected}"
        )
    return logits.reshape(graph_count, output_count).squeeze(1)
