"""Checks examples/attention.json against PyTorch in float64, and exits 1 on a miss.

    python3 bench/accuracy_attention.py --device cuda --dtype f32 f16 bf16

The relative L2 error must be at most 5e-5 in f32, and in 16 bits at most 1.5 times SDPA's own. It
checks every row at the benchmark's shape, with and without a window, and sampled rows of one long
sequence. The memory that its launches touch must grow no faster than the length.
"""

import argparse
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import checks
from common import ROOT, set_options
from peers import DTYPES

GRAPH = str(ROOT / "examples" / "attention.json")
HEAD_SIZE = 64
ROWS_AT_ONCE = 256


@dataclass
class Problem:
    dtype: str
    batch: int
    heads: int
    length: int
    window: int | None = None
    sampled: bool = False

    def title(self) -> str:
        shape = f"Causal attention, {self.batch} x {self.heads} x {self.length} x {HEAD_SIZE}"
        window = f", window {self.window}" if self.window else ""
        return f"{shape}{window}{f', {len(self.rows())} rows' if self.sampled else ''}"

    def rows(self) -> Tensor:
        """A sample is spread evenly, and holds the first row and the last."""
        if not self.sampled:
            return torch.arange(self.length)
        return torch.linspace(0, self.length - 1, ROWS_AT_ONCE).long().unique()

    def options(self, args: argparse.Namespace) -> list[str]:
        config = {"dtype": self.dtype, "heads": self.heads, "window": self.window}
        return [
            GRAPH,
            *set_options(config | {"head_size": HEAD_SIZE}),
            *checks.target_options(args),
        ]


def attend(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SDPA for the problem's rows, a few at a time."""
    parts = []
    for rows in problem.rows().to(q.device).split(ROWS_AT_ONCE):
        distance = rows[:, None] - torch.arange(problem.length, device=q.device)
        seen = (distance >= 0) & (distance < (problem.window or problem.length))
        parts.append(functional.scaled_dot_product_attention(q[:, :, rows], k, v, seen))
    return torch.cat(parts, 2)


def check(problem: Problem, args: argparse.Namespace) -> checks.Outcome:
    shape = (3, problem.batch, problem.heads, problem.length, HEAD_SIZE)
    generator = torch.Generator(checks.REFERENCE_DEVICE).manual_seed(0)
    qkv = torch.randn(shape, generator=generator, device=checks.REFERENCE_DEVICE)
    qkv = qkv.to(DTYPES[problem.dtype])
    inputs = {name: part.to("cpu", copy=True) for name, part in zip("qkv", qkv, strict=True)}
    outputs = checks.run_tinyfuse([args.binary, "run", *problem.options(args)], inputs)
    reference = attend(problem, *qkv.double())
    error = math.nan
    if outputs:
        error = checks.relative_error(outputs["out"][:, :, problem.rows()], reference)
    theirs = checks.relative_error(attend(problem, *qkv), reference)
    return checks.Outcome(problem.dtype, problem.title(), error, theirs)


def bytes_touched(problem: Problem, length: int, args: argparse.Namespace) -> int:
    sizes = ["--dim", f"batch={problem.batch}", "--dim", f"tokens={length}"]
    command = [args.binary, "explain", *problem.options(args), *sizes, "--json"]
    return sum(
        kernel["bytes"] for kernel in json.loads(subprocess.check_output(command))["kernels"]
    )


def report_memory(problems: list[Problem], args: argparse.Namespace) -> bool:
    print("\n| Type | Tokens | Bytes that the launches touch, by `explain` | For each token |")
    print("| --- | ---: | ---: | ---: |")
    linear = True
    for problem in problems:
        lengths = [math.ceil(problem.length / part) for part in (4, 2, 1)]
        touched = [bytes_touched(problem, length, args) for length in lengths]
        for length, count in zip(lengths, touched, strict=True):
            print(f"| {problem.dtype} | {length:,} | {count:,} | {count // length:,} |")
        linear &= touched[-1] * lengths[0] <= touched[0] * lengths[-1]
    print("\nMemory is linear in the length." if linear else "\nMISS: memory outgrows the length.")
    return linear


def main() -> int:
    parser = checks.make_parser(__doc__, "tinyfuse")
    for name, default in {"batch": 4, "heads": 12, "tokens": 4096, "window": 256}.items():
        parser.add_argument(
            f"--{name}", type=checks.positive, default=default, help=f"default: {default}"
        )
    parser.add_argument("--long", type=checks.positive, default=65536, help="default: 65536 tokens")
    args = checks.parse(parser)

    problems = [
        problem
        for dtype in args.dtype
        for problem in (
            Problem(dtype, args.batch, args.heads, args.tokens),
            Problem(dtype, args.batch, args.heads, args.tokens, args.window),
            Problem(dtype, 1, args.heads, args.long, sampled=True),
        )
    ]
    with ThreadPoolExecutor(3) as pool:
        accurate = checks.report(list(pool.map(lambda problem: check(problem, args), problems)))
    linear = report_memory([problem for problem in problems if problem.sampled], args)
    return 0 if accurate and linear else 1


if __name__ == "__main__":
    sys.exit(main())
