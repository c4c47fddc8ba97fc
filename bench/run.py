"""Times GPT-2 124M in f16 on this machine's GPU: tinyfuse beside torch.compile, in one run.

Weights and tokens are random, and nothing is downloaded. Run `make bench` first.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import BUILD, require_program

HERE = Path(__file__).resolve().parent
Record = dict[str, Any]

# Each case, with the set-ups of peer.py that contend for it. The fastest one counts.
CASES = {
    "decode-1x256": ["reductions"],
    "decode-1x1024": ["reductions"],
    "decode-8x256": ["sdpa"],
    "prefill-1x128": ["default"],
    "prefill-1x1024": ["default"],
    "prefill-8x1024": ["default", "max-autotune"],
}


class Peer:
    """A process of peer.py, with an empty compiler cache of its own."""

    def __init__(self, case: str, setup: str, threads: int, stack: contextlib.ExitStack) -> None:
        self.record: Record = {"case": case, "setup": setup}
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.log = Path(folder, "stderr")
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, str(HERE / "peer.py"), case, setup],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | settings,
            )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def receive(self) -> bool:
        """Waits for the next report, and says whether one came."""
        for line in self.process.stdout or []:
            if line.startswith('{"'):
                self.record |= json.loads(line)
                return True
        name = f"{self.record['case']} ({self.record['setup']})"
        print(f"error: the peer for {name} failed:", self.log.read_text()[-2000:], file=sys.stderr)
        return False

    def measure(self) -> None:
        print("go", file=self.process.stdin, flush=True)
        self.receive()
        self.process.wait()


def time_peers(cases: list[str]) -> list[Record]:
    jobs = [(case, setup) for case in cases for setup in CASES[case]]
    threads = max(2, len(os.sched_getaffinity(0)) // len(jobs))
    print(f"Compiling {len(jobs)} torch.compile set-ups side by side", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        peers = [Peer(case, setup, threads, stack) for case, setup in jobs]
        # Autotuning uses the GPU, so none is timed until all have compiled.
        compiled = [peer for peer in peers if peer.receive()]
        for peer in compiled:
            peer.measure()
    return [peer.record for peer in peers]


def time_tinyfuse(binary: str, cases: list[str], launches: bool) -> list[Record]:
    command = [binary, str(HERE.parent / "models" / "gpt2.json"), *cases]
    if launches:
        command.append("--launches")
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}error: {binary} ended with status {result.returncode}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return "unknown"


def print_comparison(ours: list[Record], peers: list[Record]) -> None:
    print("| Work | tinyfuse, us | torch.compile, us | Speed-up | The peer's set-up |")
    print("| --- | ---: | ---: | ---: | --- |")
    for record in ours:
        role, shape = record["case"].split("-")
        batch, length = shape.split("x")
        work = f"Prefill {batch} x {length}, last logits"
        if role == "decode":
            work = f"Decode, batch {batch}, context {length}"
        contenders = [peer for peer in peers if peer["case"] == record["case"]]
        if not contenders:
            comparison = " |  | "
        elif any("microseconds" not in peer for peer in contenders):
            comparison = "failed |  | "  # The one that failed might have been the fastest.
        else:
            best = min(contenders, key=lambda peer: peer["microseconds"])
            ratio = best["microseconds"] / record["microseconds"]
            comparison = f"{best['microseconds']:,.0f} | {ratio:.2f}x | {best['setup']}"
        print(f"| {work} | {record['microseconds']:,.0f} | {comparison} |")


def print_kernels(record: Record) -> None:
    print(f"\n{record['case']}, each launch between two events, with no overlap:\n")
    print("| Kernel | Schedule | Launches | Each, us | In all, us |")
    print("| --- | --- | ---: | ---: | ---: |")
    for kernel in record["kernels"]:
        times = kernel["microseconds"]
        figures = f"{len(times)} | {sum(times) / len(times):.1f} | {sum(times):.1f}"
        print(f"| {kernel['name']} | {kernel['schedule']} | {figures} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="CASE",
        help=f"the cases whose names start so, of: {', '.join(CASES)}",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only tinyfuse")
    parser.add_argument("--launches", action="store_true", help="also time each of its launches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_time")
    args = parser.parse_args()
    for start in args.only:
        if not any(case.startswith(start) for case in CASES):
            parser.error(f"no case starts with {start!r}; they are {', '.join(CASES)}")
    cases = [case for case in CASES if case.startswith(tuple(args.only))]

    ours = time_tinyfuse(require_program(args.binary), cases, args.launches)
    peers = [] if args.no_peers else time_peers(cases)

    versions = sorted({record["versions"] for record in ours + peers if "versions" in record})
    machine = ", ".join([ours[0]["gpu"], f"driver {driver_version()}", *versions])
    print(f"GPT-2 124M in f16; medians of CUDA-event times. {machine}.\n")
    print_comparison(ours, peers)
    if args.launches:
        for record in ours:
            print_kernels(record)
    if args.json:
        figures = {"machine": machine, "tinyfuse": ours, "peers": peers}
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    return 0 if all("microseconds" in peer for peer in peers) else 1


if __name__ == "__main__":
    sys.exit(main())
