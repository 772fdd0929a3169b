"""Times PyTorch's CPU attention for bench/cpu.mjs, on as many threads as its argument says. Each line of
JSON on standard input is a workload to set up and check, or a pass of it to answer with milliseconds."""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def attend(inputs, causal, backend):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, is_causal=causal)


def check(causal, inputs, grad, results):
    """Compares the last head of the last sequence with plain attention."""
    leaves = [x.detach()[-1:, -1:].requires_grad_() for x in inputs]
    out = attend(leaves, causal, SDPBackend.MATH)
    for expected, result in zip([out, *torch.autograd.grad(out, leaves, grad[-1:, -1:])], results):
        error = (expected - result[-1:, -1:]).norm() / expected.norm()
        if not error < 2e-5:
            raise ValueError(f"PyTorch's attention has a relative error of {error}")


def prepare(batch, length, heads, dim, causal):
    *inputs, grad = (torch.randn(batch, length, heads, dim).transpose(1, 2) for _ in range(4))
    inputs = [x.requires_grad_() for x in inputs]

    def forward():
        return attend(inputs, causal, SDPBackend.FLASH_ATTENTION)

    def backward():
        return torch.autograd.grad(out, inputs, grad, retain_graph=True)

    out = forward()
    check(causal, inputs, grad, [out, *backward()])
    return {"forward": forward, "backward": backward}


def milliseconds(fn):
    start = time.perf_counter()
    fn()
    return 1000 * (time.perf_counter() - start)


torch.set_num_threads(int(sys.argv[1]))
print(json.dumps(torch.__version__), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if "workload" in request:
        passes = prepare(**request["workload"])
    print(json.dumps(milliseconds(passes[request["pass"]]) if "pass" in request else None), flush=True)
