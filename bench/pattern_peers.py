"""The patterns of bench/pattern-list.mjs in PyTorch. Each line of JSON asks for one's time, or its values."""

import json
import sys

import torch
import torch.nn.functional as F

from timing import median_milliseconds

torch.set_default_device(sys.argv[1])


def swiglu(gate, up):
    return F.silu(gate) * up


def logprobs(logits, ids):
    return logits.float().log_softmax(-1).gather(-1, ids[:, None])[:, 0]


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def hand_written_norm(x, gain):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * gain


def entropy(logits):
    logs = logits.float().log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def clipped_objective(now, before, advantage):
    ratio = (now - before).exp()
    return torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


PATTERNS = {
    "residualNorm": lambda a, b, weight: F.rms_norm(a + b, weight.shape, weight, 1e-6),
    "handWrittenNorm": hand_written_norm,
    "swiglu": swiglu,
    "packedSwiglu": lambda both: swiglu(*both.chunk(2, -1)),
    "squaredRelu": lambda a: a.relu().square(),
    "biasGelu": lambda a, bias: F.gelu(a + bias, approximate="tanh"),
    "rotary": rotated,
    "headNormalize": lambda q: F.normalize(q, dim=-1),
    "modulatedNorm": lambda a, scale, shift: layer_norm(a) * (scale + 1) + shift,
    "gatedResidual": lambda a, gate, b: a + gate * b,
    "flowLoss": lambda v, data, noise: (v - (data - noise)).float().square().mean(),
    "meanPooling": lambda a: layer_norm(a).mean(1),
    "router": lambda scores: scores.float().softmax(-1).topk(2).values,
    "dispatch": lambda a, order: a.index_select(0, order),
    "combine": lambda y, weights: (y * weights).sum(1),
    "clippedObjective": clipped_objective,
    "crossEntropy": lambda a, targets: F.cross_entropy(a.float(), targets, reduction="none"),
    "logprobs": logprobs,
    "cappedLogprobs": lambda a, targets: logprobs((a / 30).tanh() * 30, targets),
    "entropy": entropy,
}


def differentiated(fn, inputs, d_out):
    out = fn(*inputs)
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out)


def input_of(spec, dtype):
    if isinstance(spec, list):
        return torch.randn(spec, dtype=dtype, requires_grad=True)
    return torch.randint(spec["below"], spec["shape"]) if "below" in spec else torch.randn(spec["shape"], dtype=dtype)


def values_of(name, specs, values, dOut):
    inputs = [input_of(spec, torch.float32) for spec in specs]
    for x, given in zip(inputs, values):
        x.detach().copy_(torch.tensor(given))
    return [x.tolist() for x in differentiated(PATTERNS[name], inputs, torch.tensor(dOut))]


def time_of(name, specs):
    torch.compiler.reset()
    inputs = [input_of(spec, torch.bfloat16) for spec in specs]
    fn = torch.compile(PATTERNS[name], fullgraph=True, dynamic=False)
    d_out = torch.randn_like(fn(*inputs))
    differentiated(fn, inputs, d_out)
    return median_milliseconds(lambda: differentiated(fn, inputs, d_out))


print(json.dumps({"torch": torch.__version__}), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps((values_of if "values" in request else time_of)(**request)), flush=True)
