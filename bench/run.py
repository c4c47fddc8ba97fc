"""Times tinyfuse beside its peers on this machine's GPU, in one run. cases.py lists the work.

Weights and inputs are random, and nothing is downloaded. Run `make bench` first.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from cases import CASES, Case
from common import BUILD, ROOT, require_program, set_options
from contender import Contender, Record

PEER = [sys.executable, str(ROOT / "bench" / "peer.py")]
OURS = "tinyfuse"
SECONDS_TO_MEASURE = 30

Commands = dict[str, tuple[str, ...]]  # OURS, then each of the peer's set-ups
Results = dict[str, dict[str, Record]]  # by case, and then in the same way


def commands_of(case: Case, args: argparse.Namespace) -> Commands:
    work = case.work
    ours = [args.binary, str(ROOT / work.graph), f"{work.role}-{work.batch}x{work.length}"]
    ours += ["--wait", "--dtype", work.dtype, *set_options(work.config)]
    ours += ["--launches"] if args.launches else []
    commands = {OURS: (*ours, *case.options)}
    if case.rival is not None:
        commands[" ".join(case.rival) or "as it is"] = (*ours, *case.rival)
    if not args.no_peers:
        described = json.dumps(dataclasses.asdict(case.peer_work or work))
        commands |= {setup: (*PEER, described, setup) for setup in case.setups}
    return commands


def measure(cases: dict[str, Commands], patience: float) -> Results:
    """Cases that have a command in common share its process and its time."""
    names: dict[tuple[str, ...], str] = {}
    for case, commands in cases.items():
        for setup, command in commands.items():
            names.setdefault(command, f"{case} ({setup})")
    peers = sum(command[0] == PEER[0] for command in names)
    threads = max(2, len(os.sched_getaffinity(0)) // max(1, peers))
    print(f"Compiling {len(names)} contenders side by side", file=sys.stderr)
    deadline = time.monotonic() + patience
    with contextlib.ExitStack() as stack:
        running = {
            command: Contender(name, list(command), threads, stack)
            for command, name in names.items()
        }
        # Autotuning uses the GPU, so none is timed until all have compiled.
        ready = [contender for contender in running.values() if contender.receive(deadline)]
        for contender in ready:
            contender.measure(SECONDS_TO_MEASURE)
        for contender in ready:
            contender.process.kill()  # All at once: the stack would wait for each in turn.
    return {
        case: {setup: running[command].record for setup, command in commands.items()}
        for case, commands in cases.items()
    }


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return "unknown"


def describe_machine(records: list[Record]) -> str:
    gpus = {record["gpu"] for record in records if "gpu" in record}
    versions = {record["versions"] for record in records if "versions" in record}
    return ", ".join([*gpus, f"driver {driver_version()}", *sorted(versions)])


def time_of(record: Record) -> str:
    return f"{record['microseconds']:,.0f}" if "microseconds" in record else "failed"


def print_comparison(results: Results) -> None:
    print("| Work | tinyfuse, us | Peer, us | Speed-up | The peer and its set-ups |")
    print("| --- | ---: | ---: | ---: | --- |")
    for name, records in results.items():
        ours = records[OURS]
        peers = {setup: record for setup, record in records.items() if setup != OURS}
        times = [record["microseconds"] for record in peers.values() if "microseconds" in record]
        best = f"{min(times):,.0f}" if times else ""
        ratio = ""
        if times and "microseconds" in ours:
            # A set-up that failed might have been the fastest.
            bound = "at most " if len(times) < len(peers) else ""
            ratio = f"{bound}{min(times) / ours['microseconds']:.2f}x"
        setups = ", ".join(f"{setup} {time_of(record)}" for setup, record in peers.items())
        peer = f"{CASES[name].peer}: {setups}" if peers else ""
        print(f"| {CASES[name].title} | {time_of(ours)} | {best} | {ratio} | {peer} |")


def print_parts(case: str, record: Record) -> None:
    if "stages" in record:
        print(f"\n{case}, from the end of one stage to the end of the next:\n")
    elif "kernels" in record:
        print(f"\n{case}, each launch between two events, with no overlap:\n")
    else:
        return
    print("| Kernel | Schedule | Times | Each, us | In all, us |")
    print("| --- | --- | ---: | ---: | ---: |")
    for kernel in record.get("stages") or record["kernels"]:
        times = kernel["microseconds"]
        figures = f"{len(times)} | {sum(times) / len(times):.2f} | {sum(times):.1f}"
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
    parser.add_argument("--launches", action="store_true", help="also time each launch or stage")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    parser.add_argument(
        "--patience",
        type=float,
        default=300,
        metavar="SECONDS",
        help="give up on whatever has not compiled by then; default: 300",
    )
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_time")
    args = parser.parse_args()
    for start in args.only:
        if not any(case.startswith(start) for case in CASES):
            parser.error(f"no case starts with {start!r}; they are {', '.join(CASES)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    args.binary = require_program(args.binary)

    chosen = [name for name in CASES if name.startswith(tuple(args.only))]
    results = measure({name: commands_of(CASES[name], args) for name in chosen}, args.patience)
    records = [record for case in results.values() for record in case.values()]
    machine = describe_machine(records)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "cases": results}, indent=2) + "\n")
    for name, case in results.items():
        print_parts(name, case[OURS])
    print(f"\nMedians of CUDA-event times, replayed from CUDA graphs. {machine}.\n")
    print_comparison(results)
    return 0 if all("microseconds" in record for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
