"""Times a decode step over rows and contexts, and prints each time over its floor.

    python3 bench/sweep.py --svg docs/sweep.svg

A floor is the time to read the weights and the KV cache once. A cliff is a step that takes over 5%
longer than one with more rows or more context. It lists those, and with --no-cliffs exits 1.
"""

import itertools
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import waves
from cases import GEMMA3_1B, GPT2, LLAMA_1B, QWEN2_05B, QWEN3_06B, SMOLLM2
from chart import FONT_SIZE, INK, SLOWER
from common import BUILD, ROOT, require_program, script_parser, set_options
from tables import Table, print_table

ROWS = [1, 2, 3, 5, 8, 9, 16, 23, 32, 50, 64, 100, 128, 256]
CONTEXTS = [128, 256, 1000, 2049, 8192, 32768]
BYTES_A_MICROSECOND = 3.1e6  # as fast as an H100 reads
MOST_CACHE_BYTES = 16e9
CLIFF = 1.05
IN_THE_DOCS = [(rows, 256) for rows in (1, 2, 8, 32, 256)] + [(1, 8192), (1, 32768), (32, 2049)]

Cell = tuple[int, int]  # rows and context
Times = dict[Cell, float]


@dataclass
class Shape:
    graph: str
    config: dict[str, Any]

    def arguments(self) -> list[str]:
        return [str(ROOT / "models" / self.graph), *set_options(self.config)]

    def sizes(self) -> tuple[int, int, int]:
        """The layers, the values of all matrices, and those of a token's cache in one layer."""
        it = self.config
        if "n_embd" in it:
            width = it["n_embd"]
            return it["n_layer"], (12 * it["n_layer"] * width + it["vocab_size"]) * width, 2 * width
        layers, width = it["num_hidden_layers"], it["hidden_size"]
        head = it.get("head_dim", width // it["num_attention_heads"])
        cached = 2 * it["num_key_value_heads"] * head
        columns = 2 * it["num_attention_heads"] * head + cached + 3 * it["intermediate_size"]
        return layers, (layers * columns + it["vocab_size"]) * width, cached

    def floor(self, rows: int, context: int) -> float:
        layers, weights, cached = self.sizes()
        whole = layers // self.config.get("sliding_window_pattern", 1)
        window = min(context, self.config.get("sliding_window", context))
        keys = whole * context + (layers - whole) * window
        return float(2 * (weights + rows * keys * cached) / BYTES_A_MICROSECOND)

    def fits(self, rows: int, context: int) -> bool:
        layers, _, cached = self.sizes()
        longest = self.config.get("n_positions", context)
        return context <= longest and 2 * rows * context * layers * cached <= MOST_CACHE_BYTES


LONG = {"max_position_embeddings": max(CONTEXTS)}
# No constant was chosen with this shape in view.
TINYLLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
SHAPES = {
    "GPT-2": Shape("gpt2.json", GPT2),
    "SmolLM2-135M": Shape("llama.json", SMOLLM2 | LONG),
    "Qwen2.5-0.5B": Shape("llama.json", QWEN2_05B | LONG),
    "Qwen3-0.6B": Shape("llama.json", QWEN3_06B | LONG),
    "Llama-1B": Shape("llama.json", LLAMA_1B | LONG),
    "Gemma-3-1B": Shape("gemma3.json", GEMMA3_1B | LONG),
    "TinyLlama": Shape("llama.json", TINYLLAMA | LONG),
}


def case_of(cell: Cell) -> str:
    return "decode-{}x{}".format(*cell)


def entries_of(shape: Shape, cells: list[Cell], command: list[str]) -> dict[str, waves.Entry]:
    """They share one process, and so one copy of the weights."""
    cases = [case_of(cell) for cell in cells if shape.fits(*cell)]
    whole = (*command, *shape.arguments(), *cases)
    return {case: waves.Entry(whole, request=case, rests=False) for case in cases}


def find_cliffs(times: Times) -> list[tuple[Cell, Cell]]:
    """Each cell that is slower than a larger one, and the fastest such."""
    cliffs = []
    for cell, time in times.items():
        larger = [other for other in times if other[0] >= cell[0] and other[1] >= cell[1]]
        fastest = min(larger, key=lambda other: times[other])
        if time > CLIFF * times[fastest]:
            cliffs.append((cell, fastest))
    return cliffs


def axes_of(times: Times) -> tuple[list[int], list[int]]:
    return sorted({rows for rows, _ in times}), sorted({context for _, context in times})


def shown(name: str, times: Times, cell: Cell) -> str:
    if cell not in times:
        return ""
    return f"{times[cell]:,.0f} ({times[cell] / SHAPES[name].floor(*cell):.2f})"


def print_shape(name: str, times: Times) -> None:
    all_rows, contexts = axes_of(times)
    lines = [[str(rows), *(shown(name, times, (rows, x)) for x in contexts)] for rows in all_rows]
    print(Table([f"{name}: rows", *(f"Context {each:,}" for each in contexts)], lines))


def print_summary(results: dict[str, Times]) -> None:
    lines = [
        ["{} x {:,}".format(*cell), *(shown(name, times, cell) for name, times in results.items())]
        for cell in IN_THE_DOCS
    ]
    print_table("sweep", ["Rows x context", *results], [x for x in lines if any(x[1:])])


def draw(results: dict[str, Times]) -> str:
    """A heat map for each shape, in which a cell is the darker the further it is from its floor."""
    left, wide, high = 110, 44, 20
    all_rows, _ = axes_of({cell: 0 for times in results.values() for cell in times})
    parts = []

    def write(x: float, y: int, text: str, anchor: str = "middle") -> None:
        parts.append(f'<text x="{x}" y="{y + high - 5}" text-anchor="{anchor}">{text}</text>')

    y = 0
    for name, times in results.items():
        write(left - 8, y, name, "end")
        for column, rows in enumerate(all_rows):
            write(left + (column + 0.5) * wide, y, str(rows))
        for context in axes_of(times)[1]:
            y += high
            write(left - 8, y, f"{context:,}", "end")
            for column, rows in enumerate(all_rows):
                if (rows, context) not in times:
                    continue
                ratio = times[rows, context] / SHAPES[name].floor(rows, context)
                shade = min(max(math.log(ratio, 4), 0), 1) * 0.6
                parts.append(
                    f'<rect x="{left + column * wide}" y="{y}" width="{wide - 1}" '
                    f'height="{high - 1}" fill="{SLOWER}" opacity="{shade:.2f}"/>'
                )
                write(left + (column + 0.5) * wide, y, f"{ratio:.2f}")
        y += 2 * high
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + len(all_rows) * wide}" '
        f'height="{y - high}" font-family="sans-serif" font-size="{FONT_SIZE}" fill="{INK}">'
        "<title>A decode step's time over its floor, by rows across and context down</title>"
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--contexts", nargs="+", type=int, default=CONTEXTS)
    parser.add_argument("--tier", choices=["mma", "plain"], help="forces a lower one")
    parser.add_argument("--quantize", choices=["int8", "fp8"], help="floors stay those of 16 bits")
    parser.add_argument("--cache-dtype", choices=["fp8"], help="likewise")
    parser.add_argument("--no-cliffs", action="store_true", help="fails if there is one")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draws the ratios")
    parser.add_argument("--json", type=Path, metavar="FILE", help="saves every figure")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_time")
    args = parser.parse_args()
    command = [require_program(args.binary), "--wait", "--brief", "--dtype", "f16"]
    command += ["--tier", args.tier] if args.tier else []
    command += ["--quantize", args.quantize] if args.quantize else []
    command += ["--cache-dtype", args.cache_dtype] if args.cache_dtype else []
    cells = list(itertools.product(args.rows, args.contexts))
    records = waves.measure(
        {name: entries_of(SHAPES[name], cells, command) for name in args.shapes}, patience=300
    )
    if args.json:
        args.json.write_text(json.dumps(records, indent=2) + "\n")
    results = {
        name: {
            cell: timed[case_of(cell)]["microseconds"]
            for cell in cells
            if "microseconds" in timed.get(case_of(cell), {})
        }
        for name, timed in records.items()
    }
    print("Microseconds a step, and in brackets that over the floor.")
    is_right = all(len(results[name]) == len(records[name]) for name in results)
    for name, times in results.items():
        print_shape(name, times)
        for cell, larger in find_cliffs(times):
            print(f"Cliff: {case_of(cell)} is {times[cell] / times[larger]:.2f}x {case_of(larger)}")
            is_right = is_right and not args.no_cliffs
    if args.svg:
        args.svg.write_text(draw(results))
    print_summary(results)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
