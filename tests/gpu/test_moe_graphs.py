"""Mixtures of experts on a GPU, at a real layer's size and inside a graph."""

import pytest
import torch
from reference import assert_close, compute_moe_reference, random_stack

import torch_mmaops as mmaops


@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_graph_replays_on_new_routing(gpu, tokens):
    expert_count, top, hidden, inner = (32, 4, 2048, 768) if gpu.is_real else (5, 2, 200, 88)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {name: random_stack(expert_count, *x).to(gpu.device) for name, x in shapes.items()}
    x = torch.randn(tokens, hidden).to(gpu.device, torch.bfloat16)
    ids = torch.zeros(tokens, top, dtype=torch.int64, device=gpu.device)
    routing_weights = torch.rand(tokens, top, device=gpu.device)
    mmaops.moe(x, ids, routing_weights, **layer)
    graph = gpu.cuda.CUDAGraph()
    with gpu.cuda.graph(graph):
        out = mmaops.moe(x, ids, routing_weights, **layer)
    for _ in range(2):
        ids.random_(-1, expert_count + 1)
        graph.replay()
        assert_close(out, compute_moe_reference(x, ids, routing_weights, **layer), quantized=True)
        assert torch.equal(out, mmaops.moe(x, ids, routing_weights, **layer))
