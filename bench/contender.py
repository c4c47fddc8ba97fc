"""A process that waits to be timed: peer.py, peer_server.py, or tinyfuse_time --wait.

It loads and compiles, beside the others of its wave, and reports that in a line of JSON. A line on
its stdin then says that the GPU is its alone, and it reports its time. After that it stays idle,
because ending a CUDA context is slow and would disturb the next one's timing.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Contender:
    def __init__(
        self, command: list[str], threads: int, tunes: bool, stack: contextlib.ExitStack
    ) -> None:
        self.readiness: Record = {}
        self.failure: Record = {}
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.log = Path(folder, "stderr")
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": folder,  # empty, so that compile times are true
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
        }
        if tunes:  # Its time to tune is then true too, and no rival can find its choices.
            settings["TINYFUSE_CACHE"] = folder
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                env=os.environ | settings,
                start_new_session=True,
            )
        stack.callback(self.end)
        self.reports: queue.Queue[Record | None] = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def end(self) -> None:
        """With any processes that it has started."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def listen(self) -> None:
        for line in self.process.stdout or []:
            if line.startswith('{"'):
                with contextlib.suppress(ValueError):  # A library's chatter is not a report.
                    self.reports.put(json.loads(line))
        self.reports.put(None)

    def receive(self, deadline: float) -> Record:
        """The next report, or else an error, once the process is ended."""
        try:
            report = self.reports.get(timeout=max(0, deadline - time.monotonic()))
            failure = "failed"
        except queue.Empty:
            report, failure = None, "ran out of time"
        if report is not None:
            return report
        self.end()
        self.failure = {"error": f"{failure}: {self.log.read_text(errors='replace')[-1500:]}"}
        return self.failure

    def await_ready(self, deadline: float) -> None:
        self.readiness = self.receive(deadline)

    def measure(self, request: str, seconds: float) -> Record:
        if self.failure:
            return self.readiness | self.failure
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        return self.readiness | self.receive(time.monotonic() + seconds)
