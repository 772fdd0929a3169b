"""Times PyTorch's attention for bench/attention.mjs. It answers each line of JSON on standard input,
a workload and a peer's name, with a line of milliseconds. The method is bench/timing.mjs's."""

import itertools
import json
import sys
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import mod_peers
from timing import median_milliseconds, sustained_milliseconds

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
torch.set_default_device("cuda")


def packed(w):
    offsets = torch.tensor([0, *itertools.accumulate(w["lengths"])], dtype=torch.int32)
    longest = max(w["lengths"])
    kernel = torch.ops.aten._flash_attention_forward
    return lambda *qkv: kernel(*qkv, offsets, offsets, longest, longest, 0.0, w["causal"], False)[0]


def flex(w):
    if "mod" in w:
        return mod_peers.gallery(w)
    segment, window, cap = torch.arange(w["length"]) // w["segmentLength"], w["window"], w["softcap"]

    def visible(batch, head, query, key):
        return (key <= query) & (query - key <= window) & (segment[query] == segment[key])

    def capped(score, batch, head, query, key):
        return cap * torch.tanh(score / cap)

    mask = create_block_mask(visible, None, None, w["length"], w["keys"])
    kernel = torch.compile(flex_attention, dynamic=False)
    return lambda *qkv: kernel(*qkv, score_mod=capped, block_mask=mask, enable_gqa=True)


def bias(w):
    if w["bias"] == "dense":
        return torch.randn(1, w["heads"], w["length"], w["keys"], dtype=getattr(torch, w["dtype"]))
    lengths = w["keys"] - 613 * torch.arange(w["batch"]) % (w["keys"] // 2)
    return torch.arange(w["keys"]) < lengths.view(-1, 1, 1, 1)


def sdpa(w, peer):
    options = dict(is_causal=w["causal"], dropout_p=w["dropout"], enable_gqa=w["kvHeads"] != w["heads"])
    if "bias" in w:
        options["attn_mask"] = bias(w)

    def attend(*qkv):
        with sdpa_kernel(BACKENDS[peer]):
            return F.scaled_dot_product_attention(*qkv, **options)

    return attend


def measure(w, peer):
    sizes = [(w["length"], w["heads"], w["dim"])] + [(w["keys"], w["kvHeads"], w[dim]) for dim in ("dim", "valueDim")]
    inputs = [torch.randn(w["batch"], *size, dtype=getattr(torch, w["dtype"])) for size in sizes]
    inputs = [x[0] if "lengths" in w else x.transpose(1, 2) for x in inputs]
    if w["suite"] == "documents":
        return {"forward": mod_peers.documents(w, inputs)}
    attend = packed(w) if "lengths" in w else flex(w) if peer == "flex" else sdpa(w, peer)
    if w.get("decode"):
        # The better of the two layouts of the cache.
        layouts = inputs, [x.contiguous() for x in inputs]
        return {"forward": min(median_milliseconds(lambda: attend(*layout)) for layout in layouts)}
    time = partial(sustained_milliseconds, load_ms=w["loadMs"]) if "loadMs" in w else median_milliseconds
    if w.get("forwardOnly"):
        return {"forward": time(lambda: attend(*inputs))}
    inputs = [x.requires_grad_() for x in inputs]
    out = attend(*inputs)
    grad = torch.randn_like(out)
    return {
        "forward": time(lambda: attend(*inputs)),
        "backward": time(lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)),
    }


def unless_refused(w, peer):
    try:
        return measure(w, peer)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        return None


# PyTorch warns of each reason for which a backend refuses a call.
warnings.simplefilter("ignore", UserWarning)
print(json.dumps({"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps(unless_refused(request["workload"], request["peer"])), flush=True)
