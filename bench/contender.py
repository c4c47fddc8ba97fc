"""A process that holds one call ready to be timed: peer.py, or tinyfuse_time --wait.

It loads and compiles, beside all the others, and reports that in a line of JSON. A line on its
stdin then says that the GPU is its alone, and it reports its time. After that it stays idle,
because ending a CUDA context is slow and would disturb the next one's timing.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Contender:
    def __init__(
        self, name: str, command: list[str], threads: int, stack: contextlib.ExitStack
    ) -> None:
        self.name = name
        self.record: Record = {}
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.log = Path(folder, "stderr")
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": folder,  # empty, so that compile times are true
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                env=os.environ | settings,
            )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self.reports: queue.Queue[Record | None] = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for line in self.process.stdout or []:
            if line.startswith('{"'):
                with contextlib.suppress(ValueError):  # A library's chatter is not a report.
                    self.reports.put(json.loads(line))
        self.reports.put(None)

    def receive(self, deadline: float) -> bool:
        """Waits for the next report, and says whether one came."""
        try:
            report = self.reports.get(timeout=max(0, deadline - time.monotonic()))
            failure = "failed"
        except queue.Empty:
            report, failure = None, "ran out of time"
        if report is not None:
            self.record |= report
            return True
        self.process.kill()
        self.process.wait()
        self.record["error"] = f"{failure}: {self.log.read_text(errors='replace')[-1500:]}"
        print(f"error: {self.name} {self.record['error']}", file=sys.stderr)
        return False

    def measure(self, seconds: float) -> None:
        with contextlib.suppress(BrokenPipeError):
            print("go", file=self.process.stdin, flush=True)
        if self.receive(time.monotonic() + seconds):
            print(f"{self.name}: {self.record['microseconds']:,.1f} us", file=sys.stderr)
