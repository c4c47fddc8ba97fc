"""Times transformers' models under torch.compile: tinyfuse beside mode="reduce-overhead".

    python3 bench/backend.py

Each contender has a fresh process and empty caches, and has the machine to itself for its first
call and for its timing. The weights are random, in f16. A text is 1 x 128 tokens. The contender
"tinyfuse" reads the weights in place, as it does by default, and "copied" has "copy_weights": True.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier
from typing import Any, NamedTuple

from cases import SMOLLM2
from common import script_parser

FAMILIES = ["gpt2", "llama", "bert", "vit"]
SETTINGS: dict[str, dict[str, Any]] = {
    "tinyfuse": {"backend": "tinyfuse", "options": {"strict": True}},
    "copied": {"backend": "tinyfuse", "options": {"strict": True, "copy_weights": True}},
    "peer": {"mode": "reduce-overhead"},
}
CACHES = ["TINYFUSE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]


class Job(NamedTuple):
    family: str
    attention: str
    contender: str
    has_mask: bool


class Times(NamedTuple):
    first_s: float
    waited_us: float  # for a call whose result is waited for
    queued_us: float  # for each of many calls in a row


class Turns(NamedTuple):
    ready: Barrier
    compiling: AbstractContextManager[object]
    timing: AbstractContextManager[object]


def make_model(job: Job) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "gpt2": (transformers.GPT2LMHeadModel, {}),
        "llama": (transformers.LlamaForCausalLM, SMOLLM2),
        "bert": (transformers.BertModel, {}),
        "vit": (transformers.ViTForImageClassification, {"num_labels": 1000}),
    }
    kind, config = kinds[job.family]
    with torch.device("cuda"):
        model = kind(kind.config_class(**config, attn_implementation=job.attention)).half().eval()
        if job.family == "vit":
            return model, {"pixel_values": torch.randn(1, 3, 224, 224).half()}
        ids = torch.randint(30000, (1, 128))
        mask = {"attention_mask": torch.ones_like(ids)} if job.has_mask else {}
        return model, {"input_ids": ids, **mask}


def microseconds(call: Callable[[], object], wait: Callable[[], object], in_a_row: int) -> float:
    samples = []
    for _ in range(1000 // in_a_row):
        start = time.perf_counter()
        for _ in range(in_a_row):
            call()
        wait()
        samples.append((time.perf_counter() - start) * 1e6 / in_a_row)
    return statistics.median(samples)


def measure(job: Job, caches: str, turns: Turns) -> Times:
    os.environ.update({name: tempfile.mkdtemp(dir=caches) for name in CACHES})
    import torch

    try:
        model, inputs = make_model(job)
        torch.cuda.synchronize()
        turns.ready.wait()
        with turns.compiling, torch.no_grad():
            start = time.perf_counter()
            compiled = torch.compile(model, fullgraph=True, **SETTINGS[job.contender])
            compiled(**inputs)
            torch.cuda.synchronize()
            first_s = time.perf_counter() - start
        turns.ready.wait()
    except BaseException:
        turns.ready.abort()
        raise
    with turns.timing, torch.no_grad():
        for _ in range(20):
            compiled(**inputs)
        times = [
            microseconds(lambda: compiled(**inputs), torch.cuda.synchronize, n) for n in (1, 50)
        ]
    return Times(first_s, *times)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--attention", nargs="+", default=["eager", "sdpa"])
    parser.add_argument("--contenders", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--mask", action="store_true", help="give texts an attention_mask")
    parser.add_argument("--together", action="store_true", help="compile side by side, for speed")
    args = parser.parse_args()
    jobs = [
        Job(family, attention, contender, args.mask)
        for family in args.models
        for attention in args.attention
        for contender in args.contenders
    ]
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as caches,
        context.Manager() as manager,
        ProcessPoolExecutor(len(jobs), context) as pool,
    ):
        compiling = manager.Semaphore(len(jobs) if args.together else 1)
        turns = Turns(manager.Barrier(len(jobs)), compiling, manager.Lock())
        futures = [pool.submit(measure, job, caches, turns) for job in jobs]
        print("| Model | Attention | Contender | First call, s | Waited for, us | In a row, us |")
        for job, future in zip(jobs, futures, strict=True):
            if (error := future.exception()) is not None:
                print(f"| {' | '.join(job[:3])} | failed: {error!r} |")
                continue
            first, waited, queued = future.result()
            print(f"| {' | '.join(job[:3])} | {first:.1f} | {waited:.0f} | {queued:.0f} |")


if __name__ == "__main__":
    main()
