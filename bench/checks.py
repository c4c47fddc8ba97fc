"""What the accuracy scripts share: their options, the reference, and the bound on an output."""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from common import BUILD, given_options, require_program, script_parser
from peers import DTYPES
from tables import Table, print_table

REFERENCE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32_BOUND = 5e-5
RATIO_BOUND = 1.5
TYPES = ["f32", "f16", "bf16"]


def make_parser(
    description: str, binary: str, passages: int = 0, dtype: str = "f32"
) -> argparse.ArgumentParser:
    """With a number of passages, the script checks a model on text."""
    parser = script_parser(description)
    if passages:
        parser.add_argument("model", help="a checkpoint folder or a hub name")
        parser.add_argument("passages", type=Path, help="JSON Lines, with a `text` on each line")
        parser.add_argument(
            "--count", type=positive, default=passages, help=f"of passages; default: {passages}"
        )
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True, help="for tinyfuse")
    parser.add_argument(
        "--dtype", choices=DTYPES, nargs="+", action="extend", help=f"default: {dtype}"
    )
    parser.set_defaults(usual_dtype=dtype)
    parser.add_argument("--schedule", choices=["persistent", "launches"], help="of decode steps")
    parser.add_argument("--tier", choices=["plain", "mma", "wgmma"], help="default: the GPU's best")
    parser.add_argument("--binary", type=Path, default=BUILD / binary)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    args.dtype = list(dict.fromkeys(args.dtype or [args.usual_dtype]))
    if args.device == "cpu" and args.dtype != ["f32"]:
        parser.error("on the CPU tinyfuse computes in f32, so 16 bits need --device cuda")
    args.binary = require_program(args.binary)
    return args


def target_options(args: argparse.Namespace) -> list[str]:
    options = {"--device": args.device, "--tier": args.tier, "--schedule": args.schedule}
    return given_options(options)


def load_pytorch(kind: Any, model: str, dtype: str) -> torch.nn.Module:  # noqa: ANN401
    """`kind` is one of the AutoModel classes of transformers."""
    torch.set_float32_matmul_precision("highest")  # No TF32.
    loaded = kind.from_pretrained(model, dtype=DTYPES[dtype], attn_implementation="eager")
    return loaded.to(REFERENCE_DEVICE).eval()


def run_tinyfuse(command: list[str], inputs: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """The outputs of a `tinyfuse run` command, or None if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        safetensors.torch.save_file(inputs, given)
        status = subprocess.run([*command, "--input", given, "--output", made], check=False)
        if status.returncode != 0:
            print(f"error: {command} ended with status {status.returncode}", file=sys.stderr)
            return None
        return dict(safetensors.torch.load_file(made))


def relative_error(result: Tensor, reference: Tensor) -> float:
    difference = result.to(reference.device).double() - reference.double()
    return float(difference.norm() / reference.double().norm())


@dataclass
class Outcome:
    """The relative L2 errors of one output."""

    dtype: str
    case: str
    error: float  # NaN if tinyfuse failed
    pytorch_error: float

    def passes(self) -> bool:
        return self.error <= (
            F32_BOUND if self.dtype == "f32" else RATIO_BOUND * self.pytorch_error
        )


def report(outcomes: list[Outcome]) -> bool:
    rows = []
    cells: dict[str, dict[str, str]] = {}
    for outcome in outcomes:
        ours = f"{outcome.error:.1e}"
        theirs = f"{outcome.pytorch_error:.1e}" if outcome.pytorch_error else ""
        verdict = "ok" if outcome.passes() else "MISS"
        rows.append([outcome.dtype, outcome.case, ours, theirs, verdict])
        cells.setdefault(outcome.case, {})[outcome.dtype] = f"{ours} ({theirs})" if theirs else ours
    print(Table(["Type", "Case", "Relative L2 error", "PyTorch's", "Verdict"], rows))
    rows = [[case, *(found.get(dtype, "") for dtype in TYPES)] for case, found in cells.items()]
    print_table("accuracy-outputs", ["Work", *TYPES], rows)
    return all(outcome.passes() for outcome in outcomes)
