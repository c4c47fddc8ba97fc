"""Prints a row for each case as its times come, and at the end the means and the worst cases."""

import statistics
from collections.abc import Callable

from backend.case import OURS, Case
from contender import Record

Records = dict[str, Record]  # of one case, by contender


def fastest_peer(records: Records, timing: str) -> float | None:
    peers = [each[timing] for name, each in records.items() if name not in OURS and timing in each]
    return min(peers, default=None)


def speed_up(records: Records, ours: str, timing: str) -> float | None:
    peer = fastest_peer(records, timing)
    return peer / records[ours][timing] if peer and timing in records[ours] else None


def faults_of(records: Records) -> list[str]:
    """A peer may refuse a case, as some of SDPA's backends do."""
    faults = []
    for name in filter(records.__contains__, OURS):
        faults += [f"{name} FAILED"] if "error" in records[name] else []
        faults += [f"{name} is WRONG"] if records[name].get("is_right") is False else []
        faults += [f"{name} LEFT ops to PyTorch"] if "left" in records[name] else []
    return faults


class Table:
    def __init__(self, contenders: list[str], timings: list[str]) -> None:
        self.contenders = contenders
        self.ours = [name for name in contenders if name in OURS]
        self.timings = timings
        self.rows: dict[Case, Records] = {}

    def add(self, case: Case, records: Records) -> None:
        if not self.rows:
            print(f"Times are in microseconds: {' / '.join(self.timings)}\n")
            notes = "First call, s | Of the bandwidth | L2 error / eager's | Faults"
            print(f"| Case | Type | Sizes | {' | '.join(self.contenders)} | Speed-up | {notes} |")
        self.rows[case] = records

        def times(record: Record) -> str:
            if "error" in record:
                return "failed"
            return " / ".join(f"{record[timing]:,.1f}" for timing in self.timings)

        def listed(key: str, show: Callable[[Record], str]) -> str:
            return ", ".join(
                show(records[name]) for name in self.contenders if key in records[name]
            )

        ratios = [speed_up(records, name, each) for name in self.ours for each in self.timings]
        cells = [
            *(times(records[name]) for name in self.contenders),
            " / ".join(f"{ratio:.2f}x" for ratio in ratios if ratio),
            listed("first_seconds", lambda each: f"{each['first_seconds']:.1f}"),
            listed("bandwidth", lambda each: f"{each['bandwidth']:.0%}"),
            listed("l2", lambda each: f"{each['l2']:.1e} / {each['eager_l2']:.1e}"),
            ", ".join(faults_of(records)),
        ]
        print(f"| {case.name} | {case.dtype} | {case.sizes} | {' | '.join(cells)} |", flush=True)

    def print_means(self, ours: str, timing: str) -> None:
        groups: dict[str, Callable[[Case], bool]] = {
            "all": lambda _: True,
            "16 bits": lambda case: case.dtype != "f32",
            "f32": lambda case: case.dtype == "f32",
            "small": lambda case: not case.is_large,
            "large": lambda case: case.is_large,
        }
        ratios = {
            case: ratio
            for case, records in self.rows.items()
            if case.is_in_mean and (ratio := speed_up(records, ours, timing))
        }
        for group, is_member in groups.items():
            members = {case.name: ratio for case, ratio in ratios.items() if is_member(case)}
            if members and (group == "all" or len(members) < len(ratios)):
                mean = statistics.geometric_mean(members.values())
                worst = sorted(members, key=members.__getitem__)[:3]
                print(
                    f"{ours}, {timing}, {group}: a geometric mean of {mean:.2f}x over "
                    f"{len(members)} cases. The worst: "
                    + ", ".join(f"{name} {members[name]:.2f}x" for name in worst)
                )

    def print_bandwidth(self, ours: str) -> None:
        rows = {case.name: records[ours] for case, records in self.rows.items()}
        shares = {name: row["bandwidth"] for name, row in rows.items() if "bandwidth" in row}
        if shares:
            low = sorted((name for name in shares if shares[name] < 0.8), key=shares.__getitem__)
            print(
                f"{ours}, large and memory-bound: a median of "
                f"{statistics.median(shares.values()):.0%} of the card's bandwidth. {len(low)} of "
                f"{len(shares)} are under 80%: "
                + ", ".join(f"{name} {shares[name]:.0%}" for name in low)
            )

    def finish(self) -> bool:
        """Whether tinyfuse ran all of every case, and was right."""
        print()
        for ours in self.ours:
            for timing in self.timings:
                self.print_means(ours, timing)
            self.print_bandwidth(ours)
        for peer in (name for name in self.contenders if name not in OURS):
            if failed := [case.name for case, row in self.rows.items() if "error" in row[peer]]:
                print(f"The peer {peer} failed, and so is in no speed-up, for {', '.join(failed)}")
        faulty = [case.name for case, records in self.rows.items() if faults_of(records)]
        if faulty:
            print(f"With faults: {', '.join(faulty)}")
        return not faulty
