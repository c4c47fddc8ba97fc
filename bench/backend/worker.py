"""A process that compiles and times whichever cases it is asked for, as contender.py describes.

Its argument is the Settings as JSON. A request is a JSON list: "compile" or "time", a case and a
contender. Between the two it keeps what it compiled, but no inputs, so that all fit on the card.
"""

import copy
import json
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import checks
from backend.case import OURS, Case, Settings
from backend.suites import SUITES
from contender import Record
from peer import VERSIONS, send
from peers import DTYPES, timing
from peers.attention import BACKENDS

Function = Callable[..., Any]

SAMPLES = 5  # at least
SMALL_CALLS_A_REPLAY = 50  # so that a replay's own launch hardly counts


def first_of(result: Any) -> Tensor:  # noqa: ANN401
    return result if isinstance(result, Tensor) else result[0]


def bytes_a_second() -> float:
    """What the card's memory is rated at."""
    card = torch.cuda.get_device_properties()
    return float(2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.suite = SUITES[settings.suite]
        self.cases = {case.name: case for case in self.suite.cases(settings)}
        self.is_cuda = settings.device == "cuda"
        self.compiled: dict[tuple[str, str], tuple[Function, Function]] = {}

    def wait(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize()

    def seeded(self, make: Callable[[], Any]) -> Any:  # noqa: ANN401
        torch.manual_seed(self.settings.seed)
        with torch.device(self.settings.device):
            return make()

    def contend(self, case: Case, function: Function, contender: str) -> Function:
        # A process compiles the same code for several shapes, none of which is to become a symbol.
        compiled: Callable[..., Function] = partial(torch.compile, fullgraph=True, dynamic=False)
        if contender in BACKENDS:
            restricted: Function = sdpa_kernel(BACKENDS[contender])(function)
            return restricted
        if contender == "eager":
            return function
        if contender not in OURS:
            return compiled(function, mode=None if contender == "inductor" else contender)
        options: dict[str, object] = {"copy_weights": True} if contender == "copied" else {}
        if self.settings.save and contender == "tinyfuse":
            options["save"] = Path(self.settings.save, case.name)
        if case.op and options:  # The op cannot save its graph, but the backend writes the same.
            compiled(function, backend="tinyfuse", options=options)(**self.seeded(case.inputs))
        return case.op or compiled(function, backend="tinyfuse", options=options)

    def compile(self, case: Case, contender: str) -> Record:
        function, inputs = self.seeded(case.make), self.seeded(case.inputs)
        for name, axis in case.symbolic if contender in OURS else ():
            torch._dynamo.mark_dynamic(inputs[name], axis)
        self.wait()
        start = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call = self.contend(case, function, contender)
            call(**inputs)
            self.wait()
        self.compiled[case.name, contender] = function, call
        said = [str(warning.message) for warning in caught]
        left = [message for message in said if message.startswith("tinyfuse leaves")]
        return {"first_seconds": time.perf_counter() - start} | ({"left": left} if left else {})

    def time(self, case: Case, contender: str) -> Record:
        if (case.name, contender) not in self.compiled:
            self.compile(case, contender)
        function, compiled = self.compiled.pop((case.name, contender))
        inputs = self.seeded(case.inputs)
        call = partial(compiled, **inputs)
        for _ in range(4):  # Both compilers record their CUDA graphs in a call after the first.
            call()
        record: Record = {name: self.microseconds(case, call, name) for name in self.suite.timings}
        if contender not in OURS:
            return record
        result = first_of(call())
        if self.is_cuda and case.is_large and case.is_memory_bound:
            moved = sum(tensor.nbytes for tensor in [result, *inputs.values()])
            record["bandwidth"] = moved / record["replayed"] * 1e6 / bytes_a_second()
        return record | self.check(case, function, inputs, result)

    def microseconds(self, case: Case, call: Callable[[], object], how: str) -> float:
        """The median for one call, by the host's clock."""
        calls = 1
        if how == "replayed" and self.is_cuda:
            calls = 1 if case.is_large else SMALL_CALLS_A_REPLAY
            call = timing.capture(call, calls).replay

        def sample(in_a_row: int) -> float:
            start = time.perf_counter()
            for _ in range(in_a_row):
                call()
            self.wait()
            return (time.perf_counter() - start) / in_a_row

        self.wait()
        seconds = self.suite.sample_seconds
        enough = max(2, round(seconds / min(sample(1), sample(1))))
        in_a_row = 1 if how == "waited for" else enough
        end = time.perf_counter() + SAMPLES * seconds
        samples: list[float] = []
        while len(samples) < (SAMPLES if self.is_cuda else 1) or time.perf_counter() < end:
            samples.append(sample(in_a_row))
        return statistics.median(samples) * 1e6 / calls

    def check(
        self, case: Case, function: Function, inputs: dict[str, Tensor], result: Tensor
    ) -> Record:
        """Right is about as near to the reference as eager mode, or within the type's rounding."""
        wide = getattr(torch, self.suite.reference)
        widened = {name: x.to(wide) if x.is_floating_point() else x for name, x in inputs.items()}
        exact: Any = copy.deepcopy(function)
        exact = exact.to(wide) if isinstance(exact, torch.nn.Module) else exact
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference, eager = first_of(exact(**widened)), first_of(function(**inputs))
        ours, theirs = (checks.relative_error(each, reference) for each in (result, eager))
        rounding = max(checks.F32_BOUND, torch.finfo(DTYPES[case.dtype]).eps / 2)
        is_right = result.shape == eager.shape and result.dtype == eager.dtype
        is_right = is_right and ours <= max(rounding, checks.RATIO_BOUND * theirs)
        return {"l2": ours, "eager_l2": theirs, "is_right": is_right}


@torch.no_grad()
def main(settings: Settings) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch.backends.cudnn.benchmark = True
    worker = Worker(settings)
    worker.wait()  # This makes the context.
    send(machine=f"{torch.cuda.get_device_name() if worker.is_cuda else 'CPU'}, {VERSIONS}")
    for line in sys.stdin:
        action, name, contender = json.loads(line)
        try:
            report = getattr(worker, action)(worker.cases[name], contender)
        except Exception:
            report = {"error": f"failed: {traceback.format_exc(limit=-2)[-1500:]}"}
        worker.wait()  # If a kernel has ruined the context, this ends the process.
        torch.cuda.empty_cache()
        send(**report)


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])))
