"""Prints the results of bench/run.py as Markdown."""

from dataclasses import dataclass

from cases import CASES, MATMULS, SQUARES
from contender import Record
from tables import Table, figure, print_table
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


def times_of(name: str, records: dict[str, Record]) -> list[str]:
    best = best_peer(records)
    return [
        CASES[name].title,
        figure(records[OURS].get("microseconds")),
        figure(best["microseconds"]) if best else "",
        str(speed_up(records) or ""),
    ]


def print_tables(results: Results) -> None:
    speeds, matmuls, techniques = [], [], []
    for name, records in results.items():
        case, times = CASES[name], times_of(name, records)
        if technique := name.partition("technique: ")[2]:
            switch = f"`{' '.join(case.rival or case.options)}`"
            switch = switch if case.rival else f"Leaving out {switch}"
            techniques.append([technique, switch, case.title, times[-1]])
        elif name in MATMULS | SQUARES:
            matmuls.append(times)
        else:
            speeds.append([*times, case.peer])
    print_table("speed", ["Work", "tinyfuse", "Peer", "Speed-up", "The peer"], speeds)
    print_table("matmuls", ["Work", "tinyfuse", "cuBLAS", "Speed-up"], matmuls)
    print_table("techniques", ["Technique", "Turned off by", "Work", "Cost"], techniques)


def print_parts(case: str, record: Record) -> None:
    if "stages" in record:
        print(f"\n{case}, from the end of one stage to the end of the next:\n")
    elif "kernels" in record:
        print(f"\n{case}, each launch between two events, with no overlap:\n")
    else:
        return
    rows = []
    for kernel in record.get("stages") or record["kernels"]:
        times = kernel["microseconds"]
        figures = [str(len(times)), f"{sum(times) / len(times):.2f}", f"{sum(times):.1f}"]
        rows.append([kernel["name"], kernel["schedule"], *figures])
    print(Table(["Kernel", "Schedule", "Times", "Each, us", "In all, us"], rows))
