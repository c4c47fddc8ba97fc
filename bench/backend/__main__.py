"""Times tinyfuse inside PyTorch beside the fastest peer, and checks its results against eager mode.

    PYTHONPATH=bench python3 -m backend graphs --seed 1    # small graphs of many kinds
    PYTHONPATH=bench python3 -m backend models             # transformers' models
    PYTHONPATH=bench python3 -m backend attention          # tinyfuse.attention

"tinyfuse" has the default options, and "copied" has "copy_weights": True. "reduce-overhead" is
Inductor with its own CUDA graphs. A "replayed" time is from a CUDA graph of the whole call, for
every contender. It exits with 1 if tinyfuse fails, is wrong or leaves an op to PyTorch.
"""

import argparse
import fnmatch
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

from backend.case import Case, Settings
from backend.pool import Job, Pool
from backend.suites import CONTENDERS, SUITES
from backend.summary import SUMMARIES
from backend.table import Records, Table
from checks import positive
from common import script_parser


def make_parser() -> argparse.ArgumentParser:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("--only", nargs="+", metavar="CASE", help="the cases whose names start so; * is anything")
    add("--list", action="store_true", help="print the cases, and run none")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: tinyfuse and the peers")
    add("--seed", type=int, default=0, help="of sizes, types and values")
    add("--layers", type=positive, help="of each model; default: its own")
    add("--attention", choices=["sdpa", "eager"], default="sdpa", help="of each model")
    add("--json", type=Path, metavar="FILE", help="gets a line for each time as it is taken")
    add("--save", metavar="FOLDER", help="gets each case's graph, for `tinyfuse explain`")
    add("--processes", type=positive, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--patience", type=float, metavar="SECONDS", help="give up on a compile after so long")
    add("--cold", action="store_true", help="for first calls: each alone, with empty caches")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries the script")
    add("--tiny", action="store_true", help="cut the sizes down, for the CPU")
    return parser


def choose(cases: list[Case], starts: list[str], parser: argparse.ArgumentParser) -> list[Case]:
    names = [case.name for case in cases]
    chosen: set[str] = set()
    for start in starts:
        if not (matches := fnmatch.filter(names, f"{start}*")):
            parser.error(f"no case starts with {start!r}; they are {', '.join(names)}")
        chosen.update(matches)
    return [case for case in cases if case.name in chosen]


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    suite = SUITES[args.suite]
    settings = Settings(
        args.suite, args.device, args.seed, args.tiny, args.layers, args.attention, args.save
    )
    cases = choose(suite.cases(settings), args.only or list(suite.default), parser)
    if args.list:
        print("\n".join(f"{case.name}: {case.dtype} {case.sizes}" for case in cases))
        return 0
    contenders = list(dict.fromkeys(args.contenders or suite.contenders))
    jobs = [Job(case, contender) for case in cases for contender in contenders]
    pool = Pool(settings, args.processes, args.patience or suite.patience, args.cold)
    table = Table(contenders, suite.timings)
    results: defaultdict[Case, Records] = defaultdict(dict)
    machines = set()
    with (args.json or Path(os.devnull)).open("w") as lines:
        for together in [[job] for job in jobs] if args.cold else [jobs]:
            for (case, contender), record in pool.run(together):
                about = {"case": case.name, "dtype": case.dtype, "sizes": case.sizes}
                print(json.dumps(about | {"contender": contender} | record), file=lines, flush=True)
                for message in filter(None, [record.get("error"), *record.get("left", [])]):
                    print(f"{case.name} ({contender}): {message}", file=sys.stderr)
                machines |= {record["machine"]} if "machine" in record else set()
                results[case][contender] = record
                if len(results[case]) == len(contenders):
                    table.add(case, results[case])
    is_whole = table.finish()
    print(f"{', '.join(machines)}, seed {args.seed}")
    if "tinyfuse" in contenders:
        SUMMARIES[args.suite]({case: results[case] for case in cases})
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
