"""peer.py WORK SETUP: PyTorch's side of bench/run.py, as a process that contender.py describes.

WORK is a cases.Work as JSON. The module of peers/ that is named as its graph is spells it.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch

from cases import Work
from peers import timing


def main(work: Work, setup: str, device: str) -> None:
    module = importlib.import_module(f"peers.{Path(work.graph).stem}")
    with torch.no_grad():
        with torch.device(device):
            call = module.prepare(work, setup)
        start = time.monotonic()
        call()
        torch.cuda.synchronize()
        compile_seconds = time.monotonic() - start
        graph = timing.capture(call)
    versions = f"PyTorch {torch.__version__} (CUDA {torch.version.cuda})"
    print(json.dumps({"compile_seconds": compile_seconds, "versions": versions}), flush=True)
    if sys.stdin.readline():
        print(json.dumps({"microseconds": timing.median_microseconds(graph)}), flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Work(**json.loads(sys.argv[1])), sys.argv[2], "cuda")
