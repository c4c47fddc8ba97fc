"""Fails if a kernel of a shipped model uses local memory in a main loop. `make spills` runs it.

ptxas reports only the bytes that a whole kernel spills, so this reads the machine code. A main
loop is an innermost one that holds a product on tensor cores, or in a kernel with no such product,
any loop. A kernel whose code cannot be read fails too.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "bench"))

from cases import GPT2_XL, LLAMA_1B, MINILM, SMOLLM2
from common import BUILD, ROOT, set_options

MODELS: dict[str, tuple[str, Mapping[str, object], list[str]]] = {
    "GPT-2": ("gpt2.json", {}, []),
    "GPT-2, batch 64": ("gpt2.json", {}, ["--max-batch", "64"]),
    "GPT-2, norms fused": ("gpt2.json", {}, ["--max-batch", "8", "--tile", "norm"]),
    "GPT-2, int8": ("gpt2.json", {}, ["--quantize", "int8", "--max-context", "256"]),
    "GPT-2 XL": ("gpt2.json", GPT2_XL, []),
    "SmolLM2-135M": ("llama.json", SMOLLM2, ["--max-batch", "8"]),
    "Llama-3.2-1B": ("llama.json", LLAMA_1B, []),
    "Llama-3.2-1B, int8": ("llama.json", LLAMA_1B, ["--max-batch", "32", "--quantize", "int8"]),
    "Llama-3.2-1B, FP8": ("llama.json", LLAMA_1B, ["--max-batch", "32", "--quantize", "fp8"]),
    "Llama-3.2-1B, FP8 cache": (
        "llama.json",
        LLAMA_1B,
        ["--max-batch", "32", "--cache-dtype", "fp8"],
    ),
    "Llama-2-7B": ("llama.json", {}, []),
    "BERT": ("bert.json", {}, []),
    "MiniLM-L6": ("bert.json", MINILM, []),
}
# They differ from others only in their sizes or encodings, so they are checked only with FULL=1.
LARGER = {
    "GPT-2 XL",
    "Llama-3.2-1B, int8",
    "Llama-3.2-1B, FP8",
    "Llama-3.2-1B, FP8 cache",
    "Llama-2-7B",
    "BERT",
}

LABEL = re.compile(r"(\.L\w+):")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([A-Z0-9_]+)(?:.*`\((\.L\w+)\))?")
PRODUCTS = {"HGMMA", "HMMA", "QGMMA", "QMMA"}
LOCAL_ACCESSES = {"LDL", "STL"}
# A descriptor takes an even pair of registers. ptxas can miscompile a copy with a cache hint so.
ODD_DESCRIPTOR = re.compile(r"\bdesc\[UR\d*[13579]\]")


@dataclass
class Spills:
    """Instructions that read or write local memory."""

    in_main_loops: int
    in_all: int


def find_successors(listing: str) -> tuple[list[str], list[list[int]]]:
    """Each instruction's opcode, and the instructions that may follow it."""
    labels: dict[str, int] = {}
    code: list[tuple[str | None, str, str | None]] = []
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(code)
        elif instruction := INSTRUCTION.match(line):
            guard, opcode, target = instruction.groups()
            # A branch may also take its condition as an operand.
            code.append((guard or ("operand" if "," in line else None), opcode, target))
    successors = []
    for at, (condition, opcode, target) in enumerate(code):
        goes_on = condition is not None or opcode not in {"BRA", "EXIT", "RET"}
        following = [at + 1] if goes_on and at + 1 < len(code) else []
        successors.append(following + ([labels[target]] if opcode == "BRA" and target else []))
    return [opcode for _, opcode, _ in code], successors


def reachable(edges: list[list[int]], start: int, barred: int) -> set[int]:
    """All that `start` leads to without passing `barred`."""
    seen = {start, barred}
    pending = [start] if start != barred else []
    while pending:
        fresh = set(edges[pending.pop()]) - seen
        seen |= fresh
        pending += fresh
    return seen


def find_loops(successors: list[list[int]]) -> list[set[int]]:
    """A backward branch closes a loop if it can only be reached through its target."""
    predecessors: list[list[int]] = [[] for _ in successors]
    for at, following in enumerate(successors):
        for each in following:
            predecessors[each].append(at)
    loops: dict[int, set[int]] = {}
    for at, following in enumerate(successors):
        for head in (each for each in following if each <= at):
            body = reachable(predecessors, at, head)
            if head == 0 or 0 not in body:
                loops.setdefault(head, set()).update(body)
    return list(loops.values())


def find_spills(listing: str) -> Spills:
    opcodes, successors = find_successors(listing)
    if "EXIT" not in opcodes:
        raise ValueError("the listing holds no kernel")
    if ODD_DESCRIPTOR.search(listing):
        raise ValueError("ptxas put a descriptor in an odd register")
    local = {at for at, opcode in enumerate(opcodes) if opcode in LOCAL_ACCESSES}
    if not local:
        return Spills(0, 0)
    loops = find_loops(successors)
    if products := [at for at, opcode in enumerate(opcodes) if opcode in PRODUCTS]:
        around = ([loop for loop in loops if at in loop] for at in products)
        loops = [min(each, key=len) for each in around if each]
    return Spills(len(local & set().union(*loops)), len(local))


def read_spills(cubin: Path) -> Spills:
    command = [str(BUILD / "nvdisasm" / "nvdisasm"), "-c", str(cubin)]
    return find_spills(subprocess.check_output(command, text=True))


def check(title: str, arch: str, plan: Path) -> bool:
    graph, config, options = MODELS[title]
    command = [str(BUILD / "tinyfuse"), "compile", str(ROOT / "models" / graph), "-o", str(plan)]
    command += ["--arch", arch, "--dtype", "f16", *options, *set_options(config)]
    subprocess.run(command, check=True)
    names = [kernel["name"] for kernel in json.loads((plan / "plan.json").read_text())["kernels"]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = list(pool.map(read_spills, (plan / "kernels" / f"{name}.cubin" for name in names)))
    for name, spills in zip(names, found, strict=True):
        if spills.in_all > 0:
            print(
                f"{'error' if spills.in_main_loops else 'note'}: {title}: {name} has "
                f"{spills.in_all} local accesses, {spills.in_main_loops} in main loops",
                flush=True,
            )
    return not any(spills.in_main_loops for spills in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90a")
    arch = parser.parse_args().arch
    titles = [title for title in MODELS if os.environ.get("FULL") or title not in LARGER]
    os.environ.setdefault("TINYFUSE_CACHE", str(BUILD / "tests" / "cache"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = [check(title, arch, Path(folder, "plan")) for title in titles]
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: a kernel could not be checked: {error}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
