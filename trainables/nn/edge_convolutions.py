"""BrainNetCNN's row and column filters, computed without materialising the feature map.

The map is LeakyReLU(row[i, c] + column[k, c]) for nodes i and k and channel c. With the columns
sorted, the k on the activation's negative branch are a prefix, so prefix sums give every i in
O(N log N) instead of O(N²).
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEGATIVE_SLOPE = 0.33


class _Term(NamedTuple):
    """The row term or the column term, sorted in each channel. Fields are [.., nodes, channels]."""

    values: Tensor
    order: Tensor  # node indices by ascending value
    negative_counts: Tensor  # per node: the number of negative sums with the other term


def convolve_edge_to_edge(
    row_filter: nn.Linear, column_filter: nn.Linear, row: Tensor, column: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next map's row and column terms. All four terms are [batch, nodes, channels]."""
    if not row.is_cpu:
        return convolve_dense_map(row_filter, column_filter, row, column)
    row, column = _upcast_bf16(row), _upcast_bf16(column)
    joint_order = _argsort_jointly(row.mT, column.mT)
    column_order, row_counts = _compute_prefixes(joint_order)
    # Reversing the joint order swaps the roles of the two terms.
    row_order, column_counts = _compute_prefixes(
        (joint_order.flip(-1) + row.shape[1]) % joint_order.shape[-1]
    )
    rows = _Term(row, row_order.mT.contiguous(), row_counts.mT.contiguous())
    columns = _Term(column, column_order.mT.contiguous(), column_counts.mT.contiguous())
    with torch.autocast("cpu", enabled=False):
        return _apply_filter(row_filter, rows, columns), _apply_filter(column_filter, columns, rows)


def convolve_dense_map(
    row_filter: nn.Linear, column_filter: nn.Linear, row: Tensor, column: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `convolve_edge_to_edge` on the full map. On a GPU a few large products are faster."""
    feature_map = F.leaky_relu_(row[:, :, None] + column[:, None], NEGATIVE_SLOPE)
    return row_filter(feature_map.flatten(2)), column_filter(feature_map.transpose(1, 2).flatten(2))


def convolve_edge_to_node(row: Tensor, column: Tensor, weights: Tensor) -> Tensor:
    """Return the sum over c and k of weights[c, k] * LeakyReLU(row[c, i] + column[c, k])."""
    row, column = _upcast_bf16(row), _upcast_bf16(column)
    order, negative_counts = _compute_prefixes(
        _argsort_jointly(row, column)
    )  # [batch, channels, nodes]
    sorted_column, weights = column.gather(-1, order), weights.expand_as(column).gather(-1, order)

    def sum_with_slopes(terms: Tensor) -> Tensor:
        prefix_sums = F.pad(terms.cumsum(-1), (1, 0))
        return prefix_sums[..., -1:] - (1 - NEGATIVE_SLOPE) * prefix_sums.gather(
            -1, negative_counts
        )

    return (row * sum_with_slopes(weights) + sum_with_slopes(weights * sorted_column)).sum(1)


def _upcast_bf16(tensor: Tensor) -> Tensor:
    """Convert bf16 to float32, since differences of prefix sums cancel too many digits."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _apply_filter(linear: nn.Linear, term: _Term, other: _Term) -> Tensor:
    weights = linear.weight.T.unflatten(0, other.values.shape[1:]).contiguous()
    linear_output = term.values @ weights.sum(0) + linear(other.values.flatten(1))[:, None]
    return linear_output - (1 - NEGATIVE_SLOPE) * _NegativeBranch.apply(weights, *term, *other)


def _argsort_jointly(term: Tensor, other: Tensor) -> Tensor:
    """Return the argsort of the concatenation of `-term` and `other`, each [..., nodes]."""
    return _Argsort.apply(torch.cat([-term, other], -1).detach())


def _compute_prefixes(joint_order: Tensor) -> tuple[Tensor, Tensor]:
    """Return the argsort of `other`, and the number of its values below each value of `-term`."""
    node_count = joint_order.shape[-1] // 2
    counts = torch.empty_like(joint_order).scatter(
        -1, joint_order, (joint_order >= node_count).cumsum(-1)
    )
    negative_counts, ranks = counts.split(node_count, -1)
    indices = torch.arange(node_count, device=joint_order.device).expand_as(ranks)
    return torch.empty_like(ranks).scatter(-1, ranks - 1, indices), negative_counts


class _Argsort(torch.autograd.Function):
    """Uses NumPy's argsort on a CPU, where it is three times as fast as torch's."""

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: tuple[int], values: Tensor) -> tuple[Tensor, int]:
        return _Argsort.apply(values.movedim(axes[0], 0)), 0


class _NegativeBranch(torch.autograd.Function):
    """The sum over k and c of min(0, term[i, c] + other[k, c]) * weights[k, c, :], on a CPU.

    It takes the weights and the fields of two `_Term`s, and processes one graph at a time for cache
    locality. The sum is symmetric in i and k, so its gradients are prefix sums too.
    """

    @staticmethod
    def forward(weights: Tensor, *fields: Tensor) -> Tensor:
        sums, outputs = _PrefixSums(weights), []
        for term, other in _split_by_graph(fields):
            unscaled, scaled = sums.compute_unscaled_and_scaled(
                weights, _compute_flat_indices(other.order), other
            )
            ends = _compute_flat_indices(term.negative_counts)
            output = F.embedding_bag(ends, unscaled, mode="sum", per_sample_weights=term.values)
            outputs.append(output + F.embedding_bag(ends, scaled, mode="sum"))
        return torch.stack(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, *fields = ctx.saved_tensors
        sums = _PrefixSums(weights)
        weight_gradient = torch.zeros_like(weights)
        term_gradients = []
        other_gradients = []
        for gradient, (term, other) in zip(
            gradients.contiguous(), _split_by_graph(fields), strict=True
        ):
            selected_sums = sums.look_up_sums(
                sums.compute_unscaled(weights, _compute_flat_indices(other.order)),
                term.negative_counts,
            )
            term_gradients.append((gradient[:, None] @ selected_sums.mT).squeeze(1))
            unscaled, scaled = sums.compute_unscaled_and_scaled(gradient, term.order, term)
            weight_gradient += sums.look_up_sums(scaled, other.negative_counts)
            selected_sums = sums.look_up_sums(unscaled, other.negative_counts)
            weight_gradient.addcmul_(selected_sums, other.values[..., None])
            other_gradients.append(selected_sums.mul_(weights).sum(-1))
        return (
            weight_gradient,
            torch.stack(term_gradients),
            None,
            None,
            torch.stack(other_gradients),
            None,
            None,
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[int, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        fits = zip(*map(Tensor.unbind, inputs, axes), strict=True)
        return torch.stack([_NegativeBranch.apply(*fit) for fit in fits]), 0


def _split_by_graph(fields: Any) -> list[tuple[_Term, _Term]]:
    graph_fields = zip(*(field.detach().contiguous() for field in fields), strict=True)
    return [(_Term(*graph[:3]), _Term(*graph[3:])) for graph in graph_fields]


def _compute_flat_indices(node_indices: Tensor) -> Tensor:
    """Convert `node_indices` [..., channels] to indices into a flattened [nodes, channels] array."""
    channel_count = node_indices.shape[-1]
    return node_indices * channel_count + torch.arange(channel_count)


class _PrefixSums:
    """Prefix-sum tables [(1 + nodes) x channels, outputs] that start at 0. Each call overwrites them."""

    def __init__(self, weights: Tensor) -> None:
        node_count, channel_count, output_count = weights.shape
        self._tables = weights.new_zeros(2, 1 + node_count, channel_count, output_count)
        self._steps = [[*pairwise(table.numpy())] for table in self._tables]
        self._lookup_buffer = torch.empty_like(weights)

    def compute_unscaled(self, vectors: Tensor, order: Tensor) -> Tensor:
        _select_rows(vectors, order, self._tables[0, 1:])
        return self._accumulate_table(0)

    def compute_unscaled_and_scaled(
        self, vectors: Tensor, order: Tensor, scale_term: _Term
    ) -> tuple[Tensor, Tensor]:
        terms = _select_rows(vectors, order, self._tables[0, 1:])
        torch.mul(
            terms, scale_term.values.gather(0, scale_term.order)[..., None], out=self._tables[1, 1:]
        )
        return self._accumulate_table(0), self._accumulate_table(1)

    def look_up_sums(self, table: Tensor, counts: Tensor) -> Tensor:
        """Return [nodes, channels, outputs]: the sums of the first `counts` terms."""
        return _select_rows(table, _compute_flat_indices(counts), self._lookup_buffer)

    def _accumulate_table(self, table: int) -> Tensor:
        with np.errstate(all="ignore"):  # the trainer reports divergence
            for previous_row, next_row in self._steps[
                table
            ]:  # `cumsum` takes 25 times as long on this axis
                next_row += previous_row
        return self._tables[table].flatten(0, 1)


def _select_rows(vectors: Tensor, indices: Tensor, out: Tensor) -> Tensor:
    torch.index_select(vectors.flatten(0, -2), 0, indices.flatten(), out=out.flatten(0, 1))
    return out
