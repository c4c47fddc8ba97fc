"""Compiles contenders side by side in several workers, and then times them one at a time."""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from backend.case import Case, Settings
from backend.suites import COMPILED
from contender import Contender, Record
from turns import await_turn
from waves import SECONDS_TO_MEASURE, SECONDS_TO_REST

CACHES = ["TINYFUSE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]
SECONDS_TO_START = 180


class Job(NamedTuple):
    case: Case
    contender: str

    def request(self, action: str) -> str:
        return json.dumps([action, self.case.name, self.contender])


@dataclasses.dataclass
class Pool:
    settings: Settings
    processes: int
    patience: float
    is_cold: bool  # Each worker's caches are empty. Otherwise they last from run to run.

    def run(self, jobs: list[Job]) -> Iterator[tuple[Job, Record]]:
        """A job that crashes or hangs ends its worker, whose other jobs get another round."""
        waiting = list(jobs)
        while waiting:
            with contextlib.ExitStack() as stack:
                for job, record in self.run_round(list(waiting), stack):
                    waiting.remove(job)
                    yield job, record

    def start(self, threads: int, stack: contextlib.ExitStack) -> Contender:
        if self.is_cold:
            empty = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in CACHES]
            caches = [f"{name}={folder}" for name, folder in zip(CACHES, empty, strict=True)]
        else:
            caches = ["-u", "TORCHINDUCTOR_CACHE_DIR"]
        described = json.dumps(dataclasses.asdict(self.settings))
        command = ["env", *caches, sys.executable, "-m", "backend.worker", described]
        worker = Contender(command, threads, False, stack)
        worker.await_ready(time.monotonic() + SECONDS_TO_START)
        if worker.failure:
            sys.exit(f"error: a worker's start {worker.failure['error']}")
        return worker

    def run_round(
        self, jobs: list[Job], stack: contextlib.ExitStack
    ) -> Iterator[tuple[Job, Record]]:
        queue = deque(job for name in COMPILED for job in jobs if job.contender == name)
        count = max(1, min(self.processes, len(queue)))
        threads = max(1, len(os.sched_getaffinity(0)) // count)
        compiled: dict[Job, tuple[Contender, Record]] = {}

        def compile_some(_: int) -> Contender:
            worker = self.start(threads, stack)
            with contextlib.suppress(IndexError):  # The queue is empty.
                while job := queue.popleft():
                    worker = self.start(threads, stack) if worker.failure else worker
                    compiled[job] = worker, worker.measure(job.request("compile"), self.patience)
            return worker

        print(f"Compiling {len(queue)} contenders in {count} processes", file=sys.stderr)
        start = time.monotonic()
        with ThreadPoolExecutor(count) as executor:
            workers = list(executor.map(compile_some, range(count)))
        print(f"That took {time.monotonic() - start:.0f} s", file=sys.stderr)
        await_turn()
        for job in jobs:
            idle = next((each for each in workers if not each.failure), workers[0])
            worker, record = compiled.get(job, (idle, {}))
            if "error" in record:
                yield job, record
            elif not worker.failure:
                is_hot = job.case.is_large and not job.case.is_memory_bound
                time.sleep(SECONDS_TO_REST * (is_hot and self.settings.device == "cuda"))
                yield job, record | worker.measure(job.request("time"), SECONDS_TO_MEASURE)
