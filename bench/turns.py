"""Lets scripts compile side by side, and then gives each the GPU alone, in turn.

A script that is ready makes its gate, which is a file, and waits until that is removed. One that
times nothing has no need to, and ends before the first turn.
"""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from common import ROOT

GATE = "TINYFUSE_BENCH_GATE"
SHARE_TO_COMPILE = 0.65  # of the time limit, so that one script that hangs leaves the rest a turn


def await_turn() -> None:
    """Returns at once in a script that runs by itself, or that has had its turn."""
    if name := os.environ.pop(GATE, None):
        Path(name).touch()
        while Path(name).exists():
            time.sleep(0.05)


def end(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, so that the script can end its contenders."""
    if process.poll() is None:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_in_turns(
    commands: Mapping[str, list[str]], environment: Mapping[str, str], folder: Path, limit: float
) -> Iterator[tuple[str, int]]:
    """Gives each name and exit status. The folder gets NAME.out and NAME.err."""
    start = time.monotonic()
    gates = {name: folder / f"{name}.gate" for name in commands}
    running = {}
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            gates[name].unlink(missing_ok=True)
            running[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((folder / f"{name}.out").open("w")),
                stderr=stack.enter_context((folder / f"{name}.err").open("w")),
                cwd=ROOT,
                env={**environment, GATE: str(gates[name])},
                start_new_session=True,
            )
            stack.callback(end, running[name])

        def compiling() -> list[str]:
            return [x for x in running if running[x].poll() is None and not gates[x].exists()]

        patience = limit * (SHARE_TO_COMPILE if len(running) > 1 else 1)
        while compiling() and time.monotonic() < start + patience:
            time.sleep(0.05)
        for name in compiling():
            end(running[name])
        for name, process in running.items():
            gates[name].unlink(missing_ok=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, start + limit - time.monotonic()))
            end(process)
            yield name, process.returncode
