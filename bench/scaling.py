"""Measures how the compiler's CPU time and peak memory grow with a graph. It needs no GPU.

    python3 bench/scaling.py

`compile` includes NVRTC, with an empty kernel cache. `run` is the CPU evaluator.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import BUILD, ROOT, require_program, script_parser
from tables import print_table

COLUMNS = 1024
# Pairs of ops that take x to the next x.
CHAINS = {
    "Chain": {"op": "tanh", "in": [{"op": "add", "in": ["x", 0.5]}]},
    "Chain that reads each value twice": {"op": "add", "in": [{"op": "sin", "in": ["x"]}, "x"]},
}


def write_chain(path: Path, pair: object, ops: int) -> None:
    chain = {"out": "y", "op": "repeat", "count": ops // 2, "in": ["first"], "as": "x"}
    graph = {
        "format": 1,
        "inputs": {"first": {"dtype": "f32", "shape": ["rows", COLUMNS]}},
        "nodes": [chain | {"nodes": [], "return": pair}],
        "outputs": ["y"],
    }
    path.write_text(json.dumps(graph), encoding="utf-8")


def write_zeros(path: Path, rows: int) -> None:
    size = 4 * rows * COLUMNS
    entry = {"dtype": "F32", "shape": [rows, COLUMNS], "data_offsets": [0, size]}
    header = json.dumps({"first": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(size))


def measure(command: list[str], folder: Path) -> str:
    with tempfile.TemporaryDirectory() as cache:
        empty = os.environ | {"TINYFUSE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
        child = subprocess.Popen(command, cwd=folder, env=empty, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"error: {' '.join(command)} failed")
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def cases(folder: Path) -> Iterator[tuple[str, list[str]]]:
    for name, file, key in [("GPT-2", "gpt2", "n_layer"), ("Llama", "llama", "num_hidden_layers")]:
        for layers in (48, 480):
            model = [str(ROOT / "models" / f"{file}.json"), "--set", f"{key}={layers}"]
            yield f"{name}, {layers} layers", model
    for name, pair in CHAINS.items():
        for ops in (1000, 10_000):
            write_chain(folder / "chain.json", pair, ops)
            yield f"{name}, {ops:,} ops", ["chain.json"]


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse")
    binary = require_program(parser.parse_args().binary)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_zeros(folder / "in.safetensors", rows=8)
        on_cpu = ["--device", "cpu", "--input", "in.safetensors", "--output", "out.safetensors"]
        for name, model in cases(folder):
            dumped = measure([binary, "dump", *model, "--arch", "sm_90a"], folder)
            compiled = measure(
                [binary, "compile", *model, "--arch", "sm_90a", "-o", "plan"], folder
            )
            is_chain = model == ["chain.json"]
            ran = measure([binary, "run", *model, *on_cpu], folder) if is_chain else ""
            rows.append([name, dumped, compiled, ran])
    print_table("scaling", ["Graph", "`dump`", "`compile`", "`run --device cpu`"], rows)


if __name__ == "__main__":
    main()
