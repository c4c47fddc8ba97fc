"""Holds what `tinyfuse explain` predicts to Nsight Compute's counters, on this machine's GPU.

It needs `ncu`, and leave to read the counters. Weights and inputs are random.
"""

import argparse
import csv
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import BUILD, ROOT, require_program
from tables import print_table
from turns import await_turn

Json = dict[str, Any]

BYTES = ["dram__bytes_read.sum", "dram__bytes_write.sum"]
REGISTERS = "launch__registers_per_thread"
LEAST_REGISTERS = 16  # that a launch is given
OCCUPANCY = "sm__maximum_warps_per_active_cycle_pct"

KERNELS = {
    "sin²x + cos²x, 262,144 x 1024": "examples/identity.json --dim rows=262144",
    "Layer norm, 262,144 x 1024": "examples/layer_norm.json --dim rows=262144",
    "Attention, 32 x 12 x 4096 x 64": "examples/attention.json --dim batch=32 --dim tokens=4096",
}
OTHER_FUSIONS = "".join(
    f" --disable {name}" for name in ("fold_norms", "merge", "defer_norms", "fuse", "recompute")
)
LEVELS = {
    "unfused": f" --disable attention{OTHER_FUSIONS}",
    "attention_fused": OTHER_FUSIONS,
    "fully_fused": "",
}
GPT2 = "models/gpt2.json --dim batch=8 --dim tokens=1024"


@dataclass
class Launch:
    predicted: Json
    counted: dict[str, float]

    def dram_bytes(self) -> float:
        return sum(self.counted[name] for name in BYTES)


class Profiler:
    def __init__(self, binary: str) -> None:
        self.binary = binary
        self.profiles: dict[str, list[Launch]] = {}

    def explain(self, arguments: str) -> Json:
        command = [self.binary, "explain", *arguments.split(), "--json"]
        report: Json = json.loads(subprocess.check_output(command, cwd=ROOT))
        return report

    def profile(self, arguments: str) -> list[Launch]:
        """The second call that `--measure` makes. L2 keeps what the kernels before it left."""
        if arguments in self.profiles:
            return self.profiles[arguments]
        kernels = self.explain(arguments)["kernels"]
        count = str(len(kernels))
        command = ["ncu", "--csv", "--print-units", "base", "--clock-control", "none"]
        command += [
            "--cache-control",
            "none",
            "--metrics",
            ",".join([*BYTES, REGISTERS, OCCUPANCY]),
        ]
        command += ["--launch-skip", count, "--launch-count", count, "--kill", "yes"]
        command += [self.binary, "explain", *arguments.split(), "--measure"]
        # The status is that of the process that ncu kills.
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        table = "\n".join(line for line in done.stdout.splitlines() if line.startswith('"'))
        launches = [Launch(kernel, {}) for kernel in kernels]
        for row in csv.DictReader(io.StringIO(table)):
            launch = launches[int(row["ID"])]
            if row["Kernel Name"] == launch.predicted["kernel"]:
                launch.counted[row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
        if not all(launch.counted for launch in launches):
            sys.exit(
                f"error: ncu missed a launch of {arguments}:\n{done.stdout[-999:]}{done.stderr}"
            )
        self.profiles[arguments] = launches
        return launches


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f}"


def print_kernels(profiler: Profiler) -> None:
    rows = []
    for title, arguments in KERNELS.items():
        (launch,) = profiler.profile(arguments)
        predicted, counted = launch.predicted["bytes"], launch.dram_bytes()
        difference = f"{predicted / counted - 1:+.1%}"
        rows.append([title, megabytes(predicted), megabytes(counted), difference])
    print_table("traffic-kernels", ["Kernel", "Predicted, MB", "Counted, MB", "Difference"], rows)


def print_levels(profiler: Profiler) -> None:
    totals = profiler.explain(GPT2 + " --measure")["totals"]
    rows = []
    for level, switches in LEVELS.items():
        total = totals[level]
        counted = sum(each.dram_bytes() for each in profiler.profile(GPT2 + switches))
        row = [level.replace("_", " ").capitalize(), str(total["launches"])]
        row += [megabytes(total["bytes"]), megabytes(counted), f"{total['flops'] / counted:,.0f}"]
        rows.append([*row, f"{total['measured']['microseconds']:,.0f}"])
    head = ["Level", "Launches", "Predicted, MB", "Counted, MB", "Flops a counted byte", "us"]
    print_table("traffic", head, rows)


def print_usage(profiler: Profiler) -> None:
    launches = [launch for profile in profiler.profiles.values() for launch in profile]
    wrong = {
        each.predicted["kernel"]
        for each in launches
        if max(each.predicted["registers"], LEAST_REGISTERS) != each.counted[REGISTERS]
        or abs(100 * each.predicted["occupancy"] - each.counted[OCCUPANCY]) > 0.1
    }
    print(f"\nOf {len(launches)} launches, registers or occupancy differ in: {sorted(wrong)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse")
    profiler = Profiler(require_program(parser.parse_args().binary))
    if shutil.which("ncu") is None:
        sys.exit("error: there is no ncu on the PATH. Install Nsight Compute.")
    with ThreadPoolExecutor() as pool:  # This compiles them.
        list(pool.map(profiler.explain, [*KERNELS.values(), *(GPT2 + x for x in LEVELS.values())]))
    await_turn()
    print_kernels(profiler)
    print_levels(profiler)
    print_usage(profiler)


if __name__ == "__main__":
    main()
