"""The peers' form of bench/timing.mjs, on PyTorch's default device."""

import math
import statistics
from time import perf_counter

import torch

LEAST_FLUSH_MS = 0.04
HEAD_START = 4


class HostEvent:
    def record(self):
        self.seconds = perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


def event():
    return torch.cuda.Event(enable_timing=True) if torch.get_default_device().type == "cuda" else HostEvent()


def synchronize():
    device = torch.get_default_device()
    torch.get_device_module(device).synchronize(device)


def median_milliseconds(fn, budget=80):
    flush = torch.empty(64 << 20)
    flushes = 1

    def time(runs):
        nonlocal flushes
        marks = [[event() for _ in range(2)] for _ in range(runs)]
        queueing = []
        for _ in range(HEAD_START * runs):
            flush.zero_()
        for start, end in marks:
            for _ in range(flushes):
                flush.zero_()
            began = perf_counter()
            start.record()
            fn()
            end.record()
            queueing.append(1000 * (perf_counter() - began))
        if flush.is_cuda:
            flushes = max(math.ceil(statistics.median_high(queueing) / LEAST_FLUSH_MS) - HEAD_START, 1)
        synchronize()
        return statistics.median_high(start.elapsed_time(end) for start, end in marks)

    return time(min(max(round(budget / time(3)), 5), 100))


def sustained_milliseconds(fn, load_ms):
    runs = math.ceil(load_ms / 3 / median_milliseconds(fn))
    start, end = event(), event()
    for count, mark in [(2 * runs, start), (runs, end)]:
        for _ in range(count):
            fn()
        mark.record()
    synchronize()
    return start.elapsed_time(end) / runs
