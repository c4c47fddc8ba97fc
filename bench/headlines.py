"""Picks the README's figures, and its chart's bars, from the tables of docs/measurements.md."""

import re
from collections.abc import Mapping

from chart import Bar
from tables import Table

DECODE = "GPT-2 decode, batch 1, context 256"
LLAMA = "Llama-3.2-1B's shape decode, batch 1, context 256"
STREAMS = ["Tokens a second, 1 stream", "Tokens a second, 64 streams"]
LONG_PROMPT = "Reading 16,000 tokens beside 8 streams, ms"
KERNELS = "That sum over tinyfuse"


def speed_up_in(cell: str) -> float | None:
    found = re.search(r"(\d+\.\d+)x", cell)
    return float(found[1]) if found else None


def bars(blocks: Mapping[str, str]) -> list[Bar]:
    """A bar with no figure is left out. The worst rows are found anew, so no loss is hidden."""
    found = []

    def add(title: str, peer: str, name: str, row: str, column: str = "Speed-up") -> None:
        cell = Table.parse(blocks[name]).cell(row, column)
        if speed_up := speed_up_in(cell):
            found.append(Bar(title, speed_up, cell[cell.find("(") + 1 :].rstrip(")"), peer))

    def add_worst(title: str, peer: str, name: str, column: str = "Speed-up") -> None:
        """With no peer, it is the one that the row names."""
        table = Table.parse(blocks[name])
        ratios = {row[0]: speed_up_in(table.cell(row[0], column)) for row in table.rows}
        worst = min(ratios, key=lambda row: ratios[row] or float("inf"))
        peer = peer or table.cell(worst, "The peer")
        add(title.format(worst.removeprefix("Matmul ")), peer, name, worst, column)

    for work in (DECODE, "GPT-2 decode, batch 64, context 256"):
        add(work, "torch.compile", "speed", work)
    for work in ("GPT-2 prefill 1 x 1024", "Llama-3.2-1B's shape prefill 1 x 2048"):
        add(work, "torch.compile", "speed", work)
    add("Causal attention", "SDPA", "speed", "Causal f16 attention 4 x 12 x 4096 x 64")
    add("Qwen3-0.6B decode, 1 row", "vLLM's kernels alone", "vllm", "Qwen3-0.6B, 1 row", KERNELS)
    add_worst("The worst beside vLLM: {}", "vLLM's kernels alone", "vllm", KERNELS)
    add("Serving Qwen3-0.6B to 64 clients", "vLLM, bound by the CPU", "server", STREAMS[1])
    add("Embedding with MiniLM-L6", "torch.compile", "embedding", "From ids")
    add("Backend: six models in 16 bits", "Inductor", "backend-means", "16 bits", "In a row")
    add(
        "Backend: the mean of many graphs",
        "Inductor or eager mode",
        "backend-graphs",
        "All",
        "Replayed",
    )
    step = Table.parse(blocks["training-step"]).rows[0]
    faster = float(step[2]) / float(step[1])
    found.append(Bar("A training step of GPT-2", faster, f"{faster:.2f}x", "Inductor"))
    add_worst("The worst matmul: {}", "cuBLAS", "matmuls")
    add_worst("Attention's backward pass: {}", "", "training-attention")
    add("Serving a prompt of 16,000 tokens", "vLLM", "server", LONG_PROMPT)
    add("Backend: the worst graph", "Inductor or eager mode", "backend-graphs", "Worst", "Replayed")
    add(
        "Backend: a batch of ResNet-50", "Inductor", "backend-models", "ResNet-50", "16 bits, batch"
    )
    return sorted(found, key=lambda bar: bar.speed_up < 1)


def sentences(blocks: Mapping[str, str]) -> str:
    speed, server = (Table.parse(blocks[name]).cell for name in ("speed", "server"))
    ours, theirs = ([server(row, who) for row in STREAMS] for who in ("tinyfuse", "vLLM"))
    return (
        f"- **Decoding.** GPT-2 takes {speed(DECODE, 'tinyfuse')} us a token, against "
        f"torch.compile's {speed(DECODE, 'Peer')}. A model of Llama-3.2-1B's shape takes\n"
        f"  {speed(LLAMA, 'tinyfuse')} us, where merely reading its weights and cache takes "
        f"{speed(LLAMA, 'Peer')}.\n"
        f"- **[Serving](docs/measurements.md#server).** Qwen3-0.6B's shape streams {ours[0]} "
        f"tokens a second to one client and\n  {ours[1]} to 64. vLLM streams {theirs[0]} and "
        f"{theirs[1]}, but the test machine's CPU holds it back. A prompt of 16,000 tokens\n"
        f"  takes tinyfuse {server(LONG_PROMPT, 'tinyfuse')} ms, and vLLM "
        f"{server(LONG_PROMPT, 'vLLM')}.\n"
    )
