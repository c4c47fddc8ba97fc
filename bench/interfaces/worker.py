"""Times some features through one interface, as a contender of contender.py."""

import importlib
import itertools
import json
import os
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

from interfaces.work import SIZES, Work

ENOUGH_SECONDS = 0.3
MOST_CALLS = 200


def main(interface: str, folder: str, passages: str, device: str, shrink: str, *own: str) -> None:
    started = time.perf_counter()
    module = importlib.import_module(f"interfaces.through_{interface}")
    imports = time.perf_counter() - started
    seeds = itertools.count()

    def new_work(feature: str, is_large: bool) -> Work:
        size = SIZES[feature][is_large]
        if is_large:
            size = replace(size, count=max(size.count // int(shrink), 2))
        work = Work(feature, size, Path(folder), Path(passages), device, next(seeds))
        rows = getattr(module, "DECODED_ROWS", None)
        return work.limited_to(rows) if rows and feature == "generate" else work

    def seconds_of(feature: str, is_large: bool) -> float:
        call = getattr(module, feature)(new_work(feature, is_large))
        start = time.perf_counter()
        own_time = call()
        return own_time if isinstance(own_time, float) else time.perf_counter() - start

    cold = {}
    for feature in own:
        start = time.perf_counter()
        seconds_of(feature, False)
        cold[feature] = imports + time.perf_counter() - start
        if feature != "compile":  # which keeps nothing for its next call
            seconds_of(feature, True)
        if feature not in ("compile", "load"):  # PyTorch compiles again once sizes have changed
            seconds_of(feature, False)
    print(json.dumps({"cold": cold}), flush=True)
    for line in sys.stdin:
        feature, size = line.split()
        times: list[float] = []
        while sum(times) < ENOUGH_SECONDS and len(times) < MOST_CALLS:
            times.append(seconds_of(feature, size == "large"))
        floor = new_work(feature, size == "large").floor()
        print(json.dumps({"microseconds": 1e6 * statistics.median(times), "floor": floor}))
        sys.stdout.flush()


if __name__ == "__main__":
    scratch = os.environ["TORCHINDUCTOR_CACHE_DIR"]  # which is empty, and is removed afterwards
    os.environ["TINYFUSE_CACHE"] = scratch
    os.chdir(scratch)
    main(*sys.argv[1:])
