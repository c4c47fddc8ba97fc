"""Runs the contenders of bench/run.py in waves: all of a wave compile, and then each is timed."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from contender import Contender, Record
from turns import await_turn

Command = tuple[str, ...]


@dataclass(frozen=True)
class Entry:
    """One time to take. In a wave, entries that have the same command share its process."""

    command: Command
    request: str = "go"
    is_compiled_peer: bool = False
    tunes: bool = False
    rests: bool = True  # before it is timed


Cases = dict[str, dict[str, Entry]]  # by case, and then by set-up
Results = dict[str, dict[str, Record]]  # in the same way

SECONDS_TO_MEASURE = 30
SECONDS_TO_TUNE = 120
# A card that has met its power limit stays slow for a while, which would hold back the next entry.
SECONDS_TO_REST = 0.2


def commands_in(cases: Cases) -> set[Command]:
    return {entry.command for entries in cases.values() for entry in entries.values()}


def any_failed(results: Results) -> bool:
    return any("error" in record for case in results.values() for record in case.values())


def split(cases: Cases, processes: int) -> Iterator[Cases]:
    """A case is never split, even if it alone has more contenders than there may be processes."""
    # A wave waits for its slowest compile, so the slow ones go together.
    waiting = sorted(
        cases, key=lambda name: not any(e.is_compiled_peer for e in cases[name].values())
    )
    while waiting:
        wave: Cases = {}
        for name in waiting:
            if not wave or len(commands_in(wave | {name: cases[name]})) <= processes:
                wave[name] = cases[name]
        waiting = [name for name in waiting if name not in wave]
        yield wave


def measure(wave: Cases, patience: float) -> Results:
    names: dict[Entry, str] = {}
    for case, entries in wave.items():
        for setup, entry in entries.items():
            names.setdefault(entry, f"{case} ({setup})")
    compiling = sum(entry.is_compiled_peer for entry in names)
    threads = max(2, len(os.sched_getaffinity(0)) // max(1, compiling))
    print(f"Compiling {len(commands_in(wave))} contenders side by side", file=sys.stderr)
    deadline = time.monotonic() + patience
    records: dict[Entry, Record] = {}
    with contextlib.ExitStack() as stack:
        running: dict[Command, Contender] = {}
        for entry in names:
            if entry.command not in running:
                running[entry.command] = Contender(list(entry.command), threads, entry.tunes, stack)
        # Autotuning uses the GPU, so none is timed until all have compiled.
        for contender in running.values():
            contender.await_ready(deadline)
        await_turn()
        last_of = {entry.command: entry for entry in names}
        for entry, name in names.items():
            seconds = SECONDS_TO_TUNE if entry.tunes else SECONDS_TO_MEASURE
            time.sleep(SECONDS_TO_REST * entry.rests)
            record = records[entry] = running[entry.command].measure(entry.request, seconds)
            if "error" in record:
                print(f"error: {name} {record['error']}", file=sys.stderr)
            else:
                print(f"{name}: {record['microseconds']:,.1f} us", file=sys.stderr)
            if entry is last_of[entry.command]:
                # The next may need its memory, and freeing that would disturb a time.
                running[entry.command].end()
    return {
        case: {setup: records[entry] for setup, entry in entries.items()}
        for case, entries in wave.items()
    }
