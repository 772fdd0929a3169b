"""Times one case of bench/steps.mjs in PyTorch, by the same method, and prints its figures as JSON."""

import argparse
import json
import math
import statistics
import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("case")
parser.add_argument("--device", type=torch.device, default="cuda")
parser.add_argument("--sizes", type=json.loads, help="LLAMA of bench/models.mjs")
flags = parser.parse_args()
torch.set_default_device(flags.device)
backend = torch.get_device_module(flags.device)


def wall_milliseconds(call, calls=1):
    backend.synchronize(flags.device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    backend.synchronize(flags.device)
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


class Projection(nn.Linear):
    """With a rank, its weight is frozen, and it has the adapter of lib/models/lora.ts."""

    def __init__(self, inputs, outputs, sizes):
        super().__init__(inputs, outputs, bias=False, dtype=sizes.dtype)
        self.rank = sizes.rank
        if self.rank:
            self.lora_down = nn.Linear(inputs, self.rank, bias=False)
            self.lora_up = nn.Linear(self.rank, outputs, bias=False)
            nn.init.zeros_(self.lora_up.weight)

    def forward(self, x):
        y = super().forward(x)
        return y + self.lora_up(self.lora_down(x) * 2) if self.rank else y


class GatedMlp(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.gate, self.up = (Projection(sizes.hidden_size, sizes.intermediate_size, sizes) for _ in range(2))
        self.down = Projection(sizes.intermediate_size, sizes.hidden_size, sizes)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        width, inner, self.count = sizes.hidden_size, sizes.intermediate_size, sizes.num_local_experts
        self.chosen = sizes.num_experts_per_tok
        self.router = nn.Linear(width, self.count, bias=False)
        self.gate_up = nn.Parameter(0.02 * torch.randn(self.count, 2 * inner, width))
        self.down = nn.Parameter(0.02 * torch.randn(self.count, width, inner))

    def forward(self, x):
        tokens = x.flatten(0, 1).bfloat16()
        weights, experts = self.router(tokens).float().softmax(-1).topk(self.chosen)
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True).int()
        gate, up = torch._grouped_mm(tokens[order // self.chosen], self.gate_up.bfloat16().mT, ends).chunk(2, -1)
        results = torch._grouped_mm(F.silu(gate) * up, self.down.bfloat16().mT, ends)
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        shares = weights / weights.sum(-1, keepdim=True)
        return (results[places].view(len(tokens), self.chosen, -1) * shares[..., None]).sum(1).view_as(x)


class LlamaLayer(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        width, self.head_dim = sizes.hidden_size, sizes.head_dim
        queries, keys = sizes.num_attention_heads * self.head_dim, sizes.num_key_value_heads * self.head_dim
        self.norms = nn.ModuleList([nn.RMSNorm(width, sizes.rms_norm_eps, dtype=sizes.dtype) for _ in range(2)])
        self.qkv = nn.ModuleList([Projection(width, size, sizes) for size in (queries, keys, keys)])
        self.mix = Projection(queries, width, sizes)
        self.mlp = Mixture(sizes) if sizes.model_type == "mixtral" else GatedMlp(sizes)

    def forward(self, x, cos, sin):
        def turn(heads):
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(heads.dtype)

        hidden = self.norms[0](x)
        q, k, v = (project(hidden).view(*x.shape[:2], -1, self.head_dim) for project in self.qkv)
        q, k, v = (heads.transpose(1, 2) for heads in (turn(q), turn(k), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Llama(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocab_size, sizes.hidden_size, dtype=sizes.dtype)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.layers = nn.ModuleList([LlamaLayer(sizes) for _ in range(sizes.num_hidden_layers)])
        self.norm = nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps, dtype=sizes.dtype)

        rope = SimpleNamespace(**sizes.rope_scaling)
        frequencies = sizes.rope_theta ** (-torch.arange(0, sizes.head_dim, 2) / sizes.head_dim)
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        angles = torch.arange(sizes.length)[:, None, None] * frequencies * (kept + (1 - kept) / rope.factor)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, ids, targets):
        x = self.tokens(ids)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.loss(x, targets)

    def loss(self, x, targets):
        return F.cross_entropy(F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), targets.flatten())


def compiled(model):
    return torch.compile(model, fullgraph=True)


def compiled_by_layer(llama):
    """The layers share their code, so this takes a fraction of the time that the whole model does."""
    for layer in llama.layers:
        layer.compile(fullgraph=True)
    llama.loss = compiled(llama.loss)
    return llama


def eager(model):
    return model


def language_model(model, wrap, batch, lr, calls):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    forward, optimizer = wrap(model), torch.optim.AdamW(parameters, lr, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast(flags.device.type, torch.bfloat16):
            loss = forward(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        losses.append(loss.detach())

    losses = []
    figures = {"firstSeconds": wall_milliseconds(step) / 1000, "ms": each_call(step, calls)}
    if not losses[-1] < losses[0]:
        raise ValueError(f"The loss did not fall from {losses[0]}")
    if flags.device.type == "cuda":  # PyTorch does not count the CPU's memory.
        figures["peakGib"] = torch.cuda.max_memory_allocated(flags.device) / 2**30
    return figures


def gpt2(wrap):
    return language_model(Gpt(), wrap, torch.randint(50304, (2, 16, 1024)), 6e-4, 8)


def llama(wrap, **changes):
    sizes = SimpleNamespace(**flags.sizes | changes)
    sizes.dtype = torch.bfloat16 if sizes.rank else torch.float32
    model = Llama(sizes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not sizes.rank or "lora_" in name
    return language_model(model, wrap, torch.randint(sizes.vocab_size, (2, sizes.batch, sizes.length)), 1e-4, 3)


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


def tiny_op():
    x, y = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    return {"ms": each_call(lambda: x.mul(y), 20000)}


CASES = {
    "gpt2-compiled": lambda: gpt2(compiled),
    "gpt2-eager": lambda: gpt2(eager),
    "llama-full": lambda: llama(compiled_by_layer, rank=0),
    "llama-float8": lambda: llama(compiled_by_layer, rank=0),
    "llama-lora": lambda: llama(compiled_by_layer),
    "llama-full-eager": lambda: llama(eager, rank=0),
    "llama-lora-eager": lambda: llama(eager),
    "llama-mixture": lambda: llama(compiled_by_layer),
    "small-bfloat16": lambda: small(True),
    "small-float32": lambda: small(False),
    "tiny-call": tiny_call,
    "tiny-op": tiny_op,
}
print(json.dumps(CASES[flags.case]()))
