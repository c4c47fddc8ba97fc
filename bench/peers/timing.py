"""Times a call, replayed from a CUDA graph, in the way that engine/tune/timer.cpp does."""

import statistics
from collections.abc import Callable

import torch

WARM_UPS = 20
SAMPLES = 15
REPLAYS_PER_SAMPLE = 5


def capture(work: Callable[[], object], repeats: int) -> torch.cuda.CUDAGraph:
    # Libraries set themselves up at their first calls, which must not be part of the graph.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    torch.cuda.synchronize()
    return graph


def median_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    for _ in range(WARM_UPS):
        graph.replay()
    samples: list[float] = []
    for _ in range(SAMPLES):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(REPLAYS_PER_SAMPLE):
            graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) * 1000 / REPLAYS_PER_SAMPLE)
    return statistics.median(samples)
