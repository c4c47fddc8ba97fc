"""Times tinyfuse beside its peers on this machine's GPU, in one run. cases.py lists the work.

Weights and inputs are random, and nothing is downloaded. Run `make bench` first.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import summary
import waves
from cases import CASES, Case, Work
from common import BUILD, ROOT, require_program, set_options
from contender import Record
from machine import describe_gpu
from summary import OURS
from waves import Entry

PEER = (sys.executable, str(ROOT / "bench" / "peer.py"))
PEER_SERVER = (sys.executable, str(ROOT / "bench" / "peer_server.py"))


def time_ours(work: Work, options: list[str], args: argparse.Namespace) -> Entry:
    case = f"{work.role}-{work.batch}x{work.length}"
    ours = [args.binary, str(ROOT / work.graph), case]
    ours += ["--wait", "--dtype", work.dtype, *set_options(work.config), *options]
    ours += ["--repeats", str(work.repeats)] if work.repeats > 1 else []
    ours += ["--launches"] if args.launches else []
    return Entry(tuple(ours), request=case, tunes="--tune" in options)


def entries_of(case: Case, args: argparse.Namespace) -> dict[str, Entry]:
    """OURS, then each of the peer's set-ups."""
    work = case.work
    entries = {OURS: time_ours(work, case.options, args)}
    if case.rival is not None:
        rival = time_ours(case.peer_work or work, case.rival, args)
        entries[" ".join(case.rival) or "as it is"] = rival
    described = dataclasses.asdict(case.peer_work or work)
    for setup in [] if args.no_peers else case.setups:
        if case.peer_compiles():
            entries[setup] = Entry((*PEER, json.dumps(described), setup), is_compiled_peer=True)
        else:
            entries[setup] = Entry(PEER_SERVER, request=json.dumps([described, setup]))
    return entries


def records_in(results: waves.Results) -> list[Record]:
    return [record for case in results.values() for record in case.values()]


def describe_machine(results: waves.Results) -> str:
    records = records_in(results)
    versions = {record["versions"] for record in records if "versions" in record}
    return ", ".join([describe_gpu(), *sorted(versions)])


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
        help="give up on whatever has not compiled so long after its wave starts; default: 300",
    )
    parser.add_argument(
        "--processes",
        type=int,
        default=40,
        metavar="N",
        help="the most in one wave, each with a CUDA context; default: 40, for a card of 80 GB",
    )
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_time")
    args = parser.parse_args()
    for start in args.only:
        if not any(case.startswith(start) for case in CASES):
            parser.error(f"no case starts with {start!r}; they are {', '.join(CASES)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    if args.processes < 1:
        parser.error("--processes: must be at least 1")
    args.binary = require_program(args.binary)

    chosen = [name for name in CASES if name.startswith(tuple(args.only))]
    cases = {name: entries_of(CASES[name], args) for name in chosen}
    results: waves.Results = {}
    for wave in waves.split(cases, args.processes):
        results |= waves.measure(wave, args.patience)
        results = {name: results[name] for name in chosen if name in results}
        if args.json:  # after each wave, in case the run is cut short
            saved = {"machine": describe_machine(results), "cases": results}
            args.json.write_text(json.dumps(saved, indent=2) + "\n")
    for name, case in results.items():
        summary.print_parts(name, case[OURS])
    machine = describe_machine(results)
    print(f"\nMedians of CUDA-event times, replayed from CUDA graphs. {machine}.\n")
    summary.print_tables(results)
    return int(waves.any_failed(results))


if __name__ == "__main__":
    sys.exit(main())
