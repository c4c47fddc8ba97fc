"""One process for all of PyTorch's set-ups that need no compile, as contender.py describes.

Each line on its stdin is a JSON list of a cases.Work and a set-up. It builds that call only then,
and frees it afterwards, so the card holds one CUDA context and one call's tensors for them all.
"""

import json
import sys
import traceback

import torch

from cases import Work
from peer import VERSIONS, prepare, send
from peers import timing


@torch.no_grad()
def microseconds(work: Work, setup: str, device: str) -> float:
    call = prepare(work, setup, device)
    return timing.median_microseconds(timing.capture(call, work.repeats)) / work.repeats


def main(device: str) -> None:
    torch.cuda.synchronize()  # This makes the context, while the others still compile.
    send(versions=VERSIONS)
    for line in sys.stdin:
        work, setup = json.loads(line)
        try:
            send(microseconds=microseconds(Work(**work), setup, device))
        except Exception:  # A backend that refuses a shape must not end the other set-ups.
            send(error=f"failed: {traceback.format_exc(limit=-2)}")


if __name__ == "__main__":
    main("cuda")
