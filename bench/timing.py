"""The peers' form of bench/timing.mjs, on PyTorch's default device."""

import statistics
from functools import partial
from time import perf_counter

import torch


class HostEvent:
    def record(self):
        self.seconds = perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


def median_milliseconds(fn, budget=80):
    flush = torch.empty(64 << 20)
    event = partial(torch.cuda.Event, enable_timing=True) if flush.is_cuda else HostEvent

    def time(runs):
        marks = [[event() for _ in range(2)] for _ in range(runs)]
        for _ in range(4 * runs):
            flush.zero_()
        for start, end in marks:
            flush.zero_()
            start.record()
            fn()
            end.record()
        torch.get_device_module(flush.device).synchronize()
        return statistics.median_high(start.elapsed_time(end) for start, end in marks)

    return time(min(max(round(budget / time(3)), 5), 100))
