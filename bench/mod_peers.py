"""FlexAttention on the workloads of bench/mods.mjs."""

import itertools
import statistics
import time

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def gallery(w):
    length, heads = w["length"], w["heads"]
    ids, table = torch.arange(length) // 1100, torch.randn(heads, length)
    slopes = 2 ** (-torch.arange(1, heads + 1) / 2)

    def causal(b, h, q, k):
        return q >= k

    def near(b, h, q, k):
        return ((q // 128 - k // 128).abs() <= 6) & ((q % 128 - k % 128).abs() <= 6)

    mask_mod, score_mod = {
        "causal": (causal, None),
        "document": (lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), None),
        "prefix": (lambda b, h, q, k: (q >= k) | (k < 2000), None),
        "sliding": (lambda b, h, q, k: (q >= k) & (q - k <= 1024), None),
        "dilated": (lambda b, h, q, k: ((q - k).abs() <= 1024) & ((q - k) % 2 == 0), None),
        "neighbourhood": (near, None),
        "table": (causal, lambda score, b, h, q, k: score + table[h, (q - k).abs()]),
        "alibi": (causal, lambda score, b, h, q, k: score + slopes[h] * (k - q)),
        "softcap": (causal, lambda score, b, h, q, k: 50 * torch.tanh(score / 50)),
    }[w["mod"]]
    # Past a few functions, torch.compile would give up and run the unfused form.
    torch._dynamo.reset()
    kernel = torch.compile(flex_attention, dynamic=False)
    mask = create_block_mask(mask_mod, None, None, length, w["keys"])
    return lambda *qkv: kernel(*qkv, score_mod=score_mod, block_mask=mask)


def documents(w, qkv):
    """Wall milliseconds for each call, with new ids copied in and the block mask built again."""
    length = w["length"]
    batches = itertools.cycle([torch.randint(0, 8, (length,)).sort().values for _ in range(16)])
    ids, bias = next(batches).clone(), torch.randn(length, dtype=qkv[0].dtype)
    torch._dynamo.reset()
    kernel, build = (torch.compile(fn, dynamic=False) for fn in (flex_attention, create_block_mask))

    def visible(b, h, q, k):
        return (q >= k) & (ids[q] == ids[k])

    def biased(score, b, h, q, k):
        return score + bias[k]

    def wall(runs):
        start = time.perf_counter()
        for _ in range(runs):
            ids.copy_(next(batches))
            kernel(*qkv, score_mod=biased, block_mask=build(visible, None, None, length, length))
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / runs

    wall(w["warmUp"])
    return statistics.median(wall(w["runs"]) for _ in range(w["rounds"]))
