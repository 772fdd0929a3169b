"""Times one case of bench/steps.mjs in PyTorch, by the same method, and prints its figures as JSON."""

import argparse
import json
import statistics
import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from step_models import Dit, Gpt, Llama, Vit
from timing import synchronize

parser = argparse.ArgumentParser()
parser.add_argument("case")
parser.add_argument("--device", type=torch.device, default="cuda")
parser.add_argument("--sizes", type=json.loads, help="those of the case's model, if it has any")
parser.add_argument("--mode", default="default", help="torch.compile's")
flags = parser.parse_args()
torch.set_default_device(flags.device)


def wall_milliseconds(call, calls=1):
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def each_call(call, calls):
    return statistics.median([wall_milliseconds(call, calls) for _ in range(6)][1:])


def compiled(model):
    return torch.compile(model, fullgraph=True, mode=flags.mode)


def compiled_by_layer(llama):
    """The layers share their code, so this takes a fraction of the time that the whole model does."""
    for layer in llama.layers:
        layer.compile(fullgraph=True, mode=flags.mode)
    llama.loss = compiled(llama.loss)
    return llama


def eager(model):
    return model


def peak_gib():
    """PyTorch does not count the CPU's memory."""
    return torch.cuda.max_memory_allocated(flags.device) / 2**30 if flags.device.type == "cuda" else None


def train(model, wrap, batch, lr, calls):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    forward, optimizer = wrap(model), torch.optim.AdamW(parameters, lr, fused=True)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        with torch.autocast(flags.device.type, torch.bfloat16):
            loss = forward(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        losses.append(loss.detach().clone())  # A CUDA graph's next run overwrites its results.

    losses = []
    figures = {"firstSeconds": wall_milliseconds(step) / 1000, "ms": each_call(step, calls)}
    if not losses[-1] < losses[0]:
        raise ValueError(f"The loss did not fall from {losses[0]}")
    return figures | {"peakGib": peak_gib()}


def gpt2(wrap):
    return train(Gpt(), wrap, torch.randint(50304, (2, 16, 1024)), 6e-4, 8)


def llama(wrap, **changes):
    sizes = SimpleNamespace(**flags.sizes | changes)
    sizes.dtype = torch.bfloat16 if sizes.rank else torch.float32
    model = Llama(sizes)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not sizes.rank or "lora_" in name
    return train(model, wrap, torch.randint(sizes.vocab_size, (2, sizes.batch, sizes.length)), 1e-4, 3)


def image_model(kind, wrap):
    sizes = SimpleNamespace(**flags.sizes)
    images = torch.randn(sizes.batch, sizes.channels, sizes.side, sizes.side)
    batch = [images, torch.randint(sizes.classes, (sizes.batch,))]
    if kind is Dit:
        batch += [torch.randn_like(images), torch.rand(sizes.batch)]
    return train(kind(sizes), wrap, batch, 1e-4, 4)


def output_layer():
    sizes = SimpleNamespace(**flags.sizes)
    hidden = torch.randn(sizes.tokens, sizes.width, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(sizes.classes, sizes.width, dtype=torch.bfloat16).mul_(0.02).requires_grad_()
    targets = torch.randint(sizes.classes, (sizes.tokens,))
    loss = compiled(lambda: F.cross_entropy(F.linear(hidden, weight).float(), targets))

    def gradients():
        torch.compiler.cudagraph_mark_step_begin()
        torch.autograd.grad(loss(), [hidden, weight])

    ms, peak = each_call(gradients, 3), peak_gib()
    return {"ms": ms, "extraGib": peak and peak - 2 * (hidden.nbytes + weight.nbytes) / 2**30}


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
    "vit-compiled": lambda: image_model(Vit, compiled),
    "vit-eager": lambda: image_model(Vit, eager),
    "dit-compiled": lambda: image_model(Dit, compiled),
    "dit-eager": lambda: image_model(Dit, eager),
    "loss-in-blocks": output_layer,
    "loss-whole": output_layer,
    "small-bfloat16": lambda: small(True),
    "small-float32": lambda: small(False),
    "tiny-call": tiny_call,
    "tiny-op": tiny_op,
}
print(json.dumps(CASES[flags.case]()))
