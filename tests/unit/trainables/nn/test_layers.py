"""The layers against PyG's, and the published models against direct forms of their equations."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

from support.helpers import create_small_fit
from trainables.models import bnt, braingnn
from trainables.nn import edge_convolutions, layers
from trainables.nn.dropout import Dropout
from trainables.nn.network import Batch, Graph
from trainables.training.batch_runner import load_model

NODE_COUNT = 12


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def simulate_graphs(batch=3, signed=True):
    weights = torch.randn(batch, NODE_COUNT, NODE_COUNT).triu(1) * (
        torch.rand(batch, NODE_COUNT, NODE_COUNT) < 0.4
    )
    weights[:, 0] = 0  # an isolated node
    weights = weights if signed else weights.abs()
    return torch.randn(batch, NODE_COUNT, NODE_COUNT).double(), (
        weights + weights.mT + torch.eye(NODE_COUNT)
    ).double()


def wrap_sparse_conv(conv, weighted=True):
    def call_conv(x, adj):
        edges = [(a.nonzero().T, a[a != 0])[: 1 + weighted] for a in adj]
        return torch.stack([conv(features, *edge) for features, edge in zip(x, edges, strict=True)])

    return call_conv


def create_pyg_layer(kind, module):
    """Return the PyG layer of `kind` that shares the parameters of `module`."""
    if kind == "graphconv":
        conv = pyg.GraphConv(NODE_COUNT, 5)
        conv.lin_rel.weight, conv.lin_rel.bias = module.neighbours.weight, module.root.bias
        conv.lin_root.weight = module.root.weight
        return wrap_sparse_conv(conv)
    if kind in ("plain", "gcn"):
        conv = pyg.GCNConv(NODE_COUNT, 5, normalize=kind == "gcn", bias=False)
        conv.lin.weight, conv.bias = module.neighbours.weight, getattr(module, "bias", None)
        return wrap_sparse_conv(conv)
    if kind == "sage":
        conv = pyg.DenseSAGEConv(NODE_COUNT, 5)
        conv.lin_rel.weight, conv.lin_root = module.neighbours.weight, module.root
        return conv
    if kind == "gin":
        first = nn.Linear(NODE_COUNT, 5)
        first.weight, first.bias = module.sum.neighbours.weight, module.bias
        conv = pyg.DenseGINConv(nn.Identity())
        conv.nn = nn.Sequential(first, nn.ReLU(), module.out)
        return lambda x, adj: conv(x, adj - torch.eye(NODE_COUNT))
    conv = pyg.GATConv(NODE_COUNT, 5)
    conv.lin.weight, conv.bias = module.neighbours.weight, module.bias
    del conv.att_src, conv.att_dst
    conv.att_src, conv.att_dst = module.attention.weight.view(2, 1, 1, 5)
    return wrap_sparse_conv(conv, weighted=False)


@pytest.mark.parametrize("kind", layers.CONVS)
def test_layer_equals_pyg_in_output_and_gradient(kind):
    module = layers.CONVS[kind](NODE_COUNT, 5).double()
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    # PyG's GCN and SAGE have no meaning for negative degrees.
    x, adj = simulate_graphs(signed=kind not in ("gcn", "sage"))
    shift = torch.randn(NODE_COUNT, NODE_COUNT).double()
    leaves = [x.requires_grad_(), shift.requires_grad_(), *module.parameters()]
    outputs = module(x, adj, shift), create_pyg_layer(kind, module)(x + shift, adj)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), leaves) for output in outputs))
    assert_close(module(x, None), module(x, torch.eye(NODE_COUNT).double().expand_as(x)))


def build_network(model, modalities=("fmri",), **settings):
    fit = create_small_fit(model, modalities, **settings)
    return (
        load_model(fit)(dict.fromkeys(modalities, NODE_COUNT), fit.network_settings).double().eval()
    )


def compute_logits(network, x, adj):
    return network(Batch({"fmri": Graph(x, adj)}, Dropout())).logits


def test_brain_mgf_equals_published_equations():
    network = build_network("mgf", ("eeg", "fmri"))
    inputs = {"eeg": simulate_graphs(), "fmri": simulate_graphs()}
    z = []
    for encoder, (x, adj) in zip(network.encoders, inputs.values(), strict=True):
        h = x + encoder.identity(torch.eye(NODE_COUNT).double())
        assert len(encoder.convs) == 3
        for conv in encoder.convs:
            h = F.leaky_relu(adj @ h @ conv.neighbours.weight.T + conv.root(h))
        z.append(h.mean(1))
    alpha = network.gate(torch.cat(z, 1)).softmax(1)
    output = network(Batch({m: Graph(*graph) for m, graph in inputs.items()}, Dropout()))
    assert_close(output.gate, alpha)
    assert_close(output.logits, network.head(alpha[:, :1] * z[0] + alpha[:, 1:] * z[1])[:, 0])


def test_gcn_keeps_signs_and_divides_by_absolute_degree():
    conv, (x, adj) = layers.GCNConv(NODE_COUNT, 5).double(), simulate_graphs(1)
    scale = torch.diag(adj[0].abs().sum(1) ** -0.5)
    assert_close(
        conv(x, adj)[0], scale @ adj[0] @ scale @ x[0] @ conv.neighbours.weight.T + conv.bias
    )


def test_brainnetcnn_equals_conv2d_implementation():
    network, (x, adj) = build_network("brainnetcnn"), simulate_graphs()

    def convolve_maps(maps, rows, columns):
        row, column = (
            f.weight.view(len(f.weight), NODE_COUNT, -1).permute(0, 2, 1).contiguous()
            for f in (rows, columns)
        )
        summed = F.conv2d(maps, row[:, :, None], rows.bias) + F.conv2d(maps, column[..., None])
        return F.leaky_relu(summed, 0.33)

    maps = convolve_maps(x[:, None], network.rows1, network.columns1)
    maps = convolve_maps(maps, network.rows2, network.columns2)
    z = F.conv2d(
        maps, network.to_node.weight.view(1, -1, 1, NODE_COUNT), network.to_node.bias
    ).flatten(1)
    for dense in network.dense:
        z = dense(F.leaky_relu(z, 0.33))
    outputs = compute_logits(network, x, adj), network.out(F.leaky_relu(z, 0.33))[:, 0]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(o.sin().sum(), list(network.parameters())) for o in outputs))


@pytest.mark.parametrize("tied", [False, True])
def test_prefix_sum_convolution_equals_dense_convolution(tied):
    filters = [nn.Linear(NODE_COUNT * 3, 5).double() for _ in range(2)]
    row, column = torch.randn(2, 4, NODE_COUNT, 3).double()
    if tied:  # as with constant regions; no sum is zero, where the slope is undefined
        row, column = row.round() + 0.5, column.round()
    inputs = [row.requires_grad_(), column.requires_grad_(), *(f.weight for f in filters)]
    outputs = [
        torch.stack(layer(*filters, row, column))
        for layer in (edge_convolutions.convolve_edge_to_edge, edge_convolutions.convolve_dense_map)
    ]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(o.sin().sum(), inputs) for o in outputs))


def test_braingnn_equals_a_loop_over_nodes():
    network, (x, adj) = build_network("braingnn"), simulate_graphs(4)
    readouts, all_scores = [], []
    for h, edges in zip(x, adj.abs(), strict=True):
        regions, graph_readouts, graph_scores = list(range(NODE_COUNT)), [], []
        for conv, direction in zip(network.convs, network.directions, strict=True):
            bases = conv.bases.weight.view(9, 8, -1)
            matrices = [
                bases[8] + torch.einsum("c,coi->oi", conv.membership[r].relu(), bases[:8])
                for r in regions
            ]
            rows = []
            for i in range(len(h)):
                neighbours = edges[i].nonzero()[:, 0]
                weights = edges[i, neighbours].softmax(0)
                rows.append(
                    sum(a * matrices[j] @ h[j] for a, j in zip(weights, neighbours, strict=True))
                    + conv.bias
                )
            scores = torch.sigmoid(torch.stack(rows) @ direction / direction.norm())
            node_indices = scores.argsort(descending=True)[: math.ceil(len(h) / 2)]
            h = (torch.stack(rows) * scores[:, None])[node_indices]
            regions = [regions[i] for i in node_indices]
            edges = torch.linalg.matrix_power(
                edges[node_indices][:, node_indices], 2
            ).fill_diagonal_(1)
            graph_readouts += [h.max(0).values, h.mean(0)]
            graph_scores.append(scores)
        readouts.append(torch.cat(graph_readouts))
        all_scores.append(graph_scores)
    z, labels = torch.stack(readouts), torch.tensor([0.0, 1, 1, 1]).double()
    for dense in network.dense:
        z = F.batch_norm(dense(z).relu(), None, None, training=True)
    top_k = sum(
        -s.sort().values[len(s) // 2 :].log().mean()
        - (1 - s.sort().values[: len(s) // 2]).log().mean()
        for graph_scores in all_scores
        for s in graph_scores
    )
    consistency = (
        sum(
            (all_scores[p][0] - all_scores[q][0]).square().sum()
            for p, q in [(1, 2), (1, 3), (2, 3)]
        )
        / 9
    )
    output = network(Batch({"fmri": Graph(x, adj)}, Dropout(), torch.ones(4).double(), labels))
    assert_close(output.logits, network.out(z)[:, 0])
    assert_close(output.penalty, 0.1 * top_k / 4 + 0.1 * consistency)


def test_masked_batch_norm_equals_torch_on_unmasked_rows():
    module, reference, x = braingnn.MaskedBatchNorm(4), nn.BatchNorm1d(4), torch.randn(7, 4)
    assert_close(module(x, (torch.arange(7) < 5).float())[:5], reference(x[:5]))
    assert_close(module(x, None), reference.eval()(x))


def test_bnt_equals_torch_transformer_and_readout_equation():
    network, (x, adj) = build_network("bnt"), simulate_graphs()
    h = x
    for module in network.layers:
        layer = nn.TransformerEncoderLayer(NODE_COUNT, 4, 1024, 0, batch_first=True).double()
        layer.self_attn.in_proj_weight = module.project.weight
        layer.self_attn.in_proj_bias = module.project.bias
        layer.self_attn.out_proj = module.merge
        layer.linear1 = module.widen
        layer.linear2 = module.narrow
        h = layer(h)
    centres, expected = network.centres, []
    assert_close(centres @ centres.T, torch.eye(NODE_COUNT // 2).double(), atol=1e-5, rtol=0)
    for z in network.bottleneck(h.flatten(1)).view(h.shape):
        weights = torch.stack(
            [torch.stack([(node @ centre) ** 2 for centre in centres]).softmax(0) for node in z]
        )
        expected.append(network.head(F.leaky_relu(network.reduce(weights.T @ z)).flatten()))
    assert_close(compute_logits(network, x, adj), torch.cat(expected))
    assert bnt.TransformerLayer(19, 4).heads == 1


def test_dropout_preserves_mean_and_draws_independent_masks():
    ones, drop = torch.ones(300_000), Dropout(0.3, 12345)
    masks = torch.stack([drop(ones), drop(ones), Dropout(0.3, 12346)(ones)])
    assert_close((masks == 0).float().mean(1), torch.full((3,), 0.3), atol=0.005, rtol=0)
    assert_close(masks.mean(1), torch.ones(3), atol=0.005, rtol=0)
    assert_close(torch.corrcoef(masks), torch.eye(3), atol=0.01, rtol=0)
