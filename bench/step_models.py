"""The models of bench/models.mjs and bench/image-models.mjs in PyTorch. Each gives its loss, so that
torch.compile can fuse that too."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class Sublayers(nn.Module):
    """A transformer's layer without its norms, which differ between models."""

    def __init__(self, width, heads, causal=False):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def attend(self, x):
        projected = self.qkv(x).view(*x.shape[:2], 3, self.heads, -1)
        attended = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=self.causal)
        return self.mix(attended.transpose(1, 2).flatten(2))

    def mlp(self, x):
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class Block(Sublayers):
    def __init__(self, width, heads, causal=False):
        super().__init__(width, heads, causal)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, x):
        x = x + self.attend(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, vocabulary=50304, length=1024, layers=12, heads=12, width=768):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.Sequential(*[Block(width, heads, causal=True) for _ in range(layers)])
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


class Patches(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.project = nn.Conv2d(sizes.channels, sizes.width, sizes.patch, stride=sizes.patch)
        self.positions = nn.Parameter(0.02 * torch.randn((sizes.side // sizes.patch) ** 2, sizes.width))

    def forward(self, images):
        return self.project(images).flatten(2).transpose(1, 2) + self.positions


class Vit(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.patches = Patches(sizes)
        self.first = nn.Parameter(0.02 * torch.randn(1, 1, sizes.width))
        self.blocks = nn.Sequential(*[Block(sizes.width, sizes.heads) for _ in range(sizes.layers)])
        self.norm = nn.LayerNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.classes)

    def forward(self, images, labels):
        x = self.blocks(torch.cat([self.first.expand(len(images), -1, -1), self.patches(images)], 1))
        return F.cross_entropy(self.head(self.norm(x[:, 0])), labels)


def modulated(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:]) * (scale + 1) + shift


class ConditionedBlock(Sublayers):
    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x, condition):
        parts = self.modulation(condition).chunk(6, -1)
        x = x + self.attend(modulated(x, *parts[:2])) * parts[2]
        return x + self.mlp(modulated(x, *parts[3:5])) * parts[5]


class Dit(nn.Module):
    TIME_FEATURES = 256

    def __init__(self, sizes):
        super().__init__()
        width, self.patch = sizes.width, sizes.patch
        self.patches = Patches(sizes)
        self.times = nn.Sequential(nn.Linear(self.TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.labels = nn.Embedding(sizes.classes, width)
        self.blocks = nn.ModuleList([ConditionedBlock(width, sizes.heads) for _ in range(sizes.layers)])
        self.modulation = nn.Linear(width, 2 * width)
        self.head = nn.Linear(width, sizes.channels * sizes.patch**2)

    def condition_of(self, times, labels):
        half = self.TIME_FEATURES // 2
        powers = torch.arange(half, device=times.device) * (-math.log(1e4) / half)
        angles = times[:, None] * 1000 * powers.exp()
        return F.silu(self.times(torch.cat([angles.cos(), angles.sin()], 1)) + self.labels(labels))[:, None]

    def forward(self, images, labels, noise, times):
        batch, channels, side, _ = images.shape
        velocity, condition = noise - images, self.condition_of(times, labels)
        x = self.patches(images + velocity * times.view(batch, 1, 1, 1))
        for block in self.blocks:
            x = block(x, condition)
        predicted = self.head(modulated(x, *self.modulation(condition).chunk(2, -1)))
        predicted = predicted.view(batch, side // self.patch, -1, self.patch, self.patch, channels)
        return F.mse_loss(predicted.permute(0, 5, 1, 3, 2, 4).reshape_as(images), velocity)
