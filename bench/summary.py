"""Prints the results of bench/run.py as Markdown."""

import statistics
from dataclasses import dataclass

from cases import CASES, GROUPS
from contender import Record
from waves import Results

OURS = "tinyfuse"


@dataclass
class SpeedUp:
    ratio: float
    is_bound: bool  # A set-up failed, and it might have been the fastest.

    def __str__(self) -> str:
        return f"{'at most ' if self.is_bound else ''}{self.ratio:.2f}x"


def peers_in(records: dict[str, Record]) -> dict[str, Record]:
    return {setup: record for setup, record in records.items() if setup != OURS}


def best_peer(records: dict[str, Record]) -> Record | None:
    timed = [record for record in peers_in(records).values() if "microseconds" in record]
    return min(timed, key=lambda record: record["microseconds"], default=None)


def speed_up(records: dict[str, Record]) -> SpeedUp | None:
    best = best_peer(records)
    if best is None or "microseconds" not in records[OURS]:
        return None
    is_bound = any("microseconds" not in record for record in records.values())
    return SpeedUp(best["microseconds"] / records[OURS]["microseconds"], is_bound)


def time_of(record: Record) -> str:
    if "microseconds" not in record:
        return "failed"
    time = record["microseconds"]
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def print_comparison(results: Results) -> None:
    print("| Work | tinyfuse, us | Peer, us | Speed-up | The peer and its set-ups |")
    print("| --- | ---: | ---: | ---: | --- |")
    for name, records in results.items():
        case, best = CASES[name], best_peer(records)
        times = f"{time_of(records[OURS])} | {time_of(best) if best else ''}"
        setups = ", ".join(f"{setup} {time_of(each)}" for setup, each in peers_in(records).items())
        peer = f"{case.peer}: {setups}" if setups else ""
        print(f"| {case.title} | {times} | {speed_up(records) or ''} | {peer} |")


def print_groups(results: Results) -> None:
    rows = []
    for title, names in GROUPS.items():
        known = [each for name in names if name in results and (each := speed_up(results[name]))]
        if len(known) == len(names):
            ratios = [each.ratio for each in known]
            is_bound = any(each.is_bound for each in known)
            mean = SpeedUp(statistics.geometric_mean(ratios), is_bound)
            rows.append(f"| {title} | {len(names)} | {mean} | {SpeedUp(min(ratios), is_bound)} |")
    if rows:
        print("\n| Group | Cases | Geometric mean | Least speed-up |")
        print("| --- | ---: | ---: | ---: |", *rows, sep="\n")


def print_tuning(results: Results) -> None:
    rows = [
        f"| {CASES[name].title} | {records[OURS]['tuning_seconds']:.1f} |"
        for name, records in results.items()
        if "tuning_seconds" in records[OURS]
    ]
    if rows:
        print("\n| Work | Tuning, s |", "| --- | ---: |", *rows, sep="\n")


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
