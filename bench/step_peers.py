"""Times one case of bench/steps.mjs in PyTorch, by the same method, and prints its figures as JSON."""

import json
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_default_device("cuda")


def wall_milliseconds(call, calls=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def each_call(call, calls):
    return statistics.median([wall_milliseconds(call, calls) for _ in range(6)][1:])


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        projected = self.qkv(self.norms[0](x)).view(*x.shape[:2], 3, self.heads, -1)
        attended = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x)), approximate="tanh"))


class Gpt(nn.Module):
    """With its loss, so that torch.compile can fuse that too."""

    def __init__(self, vocabulary=50304, length=1024, layers=12, heads=12, width=768):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.norm = nn.LayerNorm(width)

    def forward(self, ids, targets):
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        return F.cross_entropy(F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), targets.flatten())


def gpt2(wrap):
    model = Gpt()
    forward, batch = wrap(model), torch.randint(50304, (2, 16, 1024))
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    figures = {"firstSeconds": wall_milliseconds(step) / 1000, "ms": each_call(step, 8)}
    return {**figures, "peakGib": torch.cuda.max_memory_allocated() / 2**30}


def small(lowered):
    layers = nn.ModuleList([nn.Linear(1024, 1024) for _ in range(3)])
    optimizer = torch.optim.Adam(layers.parameters(), 1e-4, fused=True, capturable=True)
    x, target = torch.randn(2, 8, 256, 1024)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=lowered):
            heads = [layer(x).unflatten(2, (8, 128)).transpose(1, 2) for layer in layers]
            attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            loss = F.mse_loss(attended, target)
        loss.backward()
        optimizer.step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wall_milliseconds(step, 3)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return {"ms": each_call(graph.replay, 200)}


def tiny_call():
    qkv = [torch.randn(1, 64, 1, 64, dtype=torch.bfloat16).transpose(1, 2) for _ in range(3)]
    return {"ms": each_call(lambda: F.scaled_dot_product_attention(*qkv), 4000)}


CASES = {
    "gpt2-compiled": lambda: gpt2(lambda model: torch.compile(model, fullgraph=True)),
    "gpt2-eager": lambda: gpt2(lambda model: model),
    "small-bfloat16": lambda: small(True),
    "small-float32": lambda: small(False),
    "tiny-call": tiny_call,
}
print(json.dumps(CASES[sys.argv[1]]()))
