"""Times steps with quantized weights and with an FP8 cache, beside 16 bits, on random weights.

python3 bench/quantized.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import waves
from common import BUILD, ROOT, require_program, script_parser
from sweep import SHAPES, case_of
from tables import figure, print_table

STEPS = {f"{n} row{'s' * (n > 1)}": case_of((n, 256)) for n in (1, 8, 16, 32, 64)}
WEIGHT_CASES = STEPS | {"Prefill 1 x 2048": "prefill-1x2048"}
CACHE_CELLS = [(1, 32768), (32, 2049), (256, 256)]
CACHE_CASES = {"{} x {:,}".format(*cell): case_of(cell) for cell in CACHE_CELLS}

Models = dict[str, list[str]]  # the arguments of tinyfuse_time, by each row's title


def save_in_4_bits(folder: Path) -> Models:
    script = [sys.executable, str(ROOT / "bench" / "save_quantized.py")]
    shapes = ["Llama-1B", "Llama-8B"]
    savers = [subprocess.Popen([*script, shape.lower(), str(folder / shape)]) for shape in shapes]
    if {saver.wait() for saver in savers} != {0}:
        sys.exit(f"error: the checkpoints could not be written into {folder}")
    return {f"{shape}, 4 bits": [str(folder / shape)] for shape in shapes}


def entries_of(binary: str, models: Models, columns: dict[str, str]) -> waves.Cases:
    options = [*columns.values(), "--wait", "--dtype", "f16"]
    return {
        title: {
            column: waves.Entry((binary, *model, *options), case)
            for column, case in columns.items()
        }
        for title, model in models.items()
    }


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_time")
    binary = require_program(parser.parse_args().binary)
    llama, qwen = SHAPES["Llama-1B"].arguments(), SHAPES["Qwen3-0.6B"].arguments()
    weights = {
        "Llama-1B, 16 bits": llama,
        "Llama-1B, int8": [*llama, "--quantize", "int8"],
        "Llama-1B, FP8": [*llama, "--quantize", "fp8"],
    }
    caches = {"16 bits": qwen, "FP8": [*qwen, "--cache-dtype", "fp8"]}
    with tempfile.TemporaryDirectory() as folder:
        weights |= save_in_4_bits(Path(folder))
        cases = entries_of(binary, weights, WEIGHT_CASES) | entries_of(binary, caches, CACHE_CASES)
        results = waves.measure(cases, patience=300)

    def rows(models: Models) -> list[list[str]]:
        return [
            [title, *(figure(record.get("microseconds")) for record in results[title].values())]
            for title in models
        ]

    print_table("quantized-weights", ["Shape and weights", *WEIGHT_CASES], rows(weights))
    print_table("fp8-cache", ["Cache", *CACHE_CASES], rows(caches))
    return int(waves.any_failed(results))


if __name__ == "__main__":
    sys.exit(main())
