"""Checks a language model against transformers, on real text, and exits 1 on a miss.

    python3 bench/accuracy.py openai-community/gpt2 lambada_test.jsonl --device cuda --dtype f32 f16

The reference is float32 with eager attention. In f32 every log-probability must be within 2e-3 of
it, and greedy tokens equal unless its top two are within 4e-3. In 16 bits the mean KL divergence
from it must be at most 1.5 times PyTorch's own in that type, over the same positions.
"""

import contextlib
import fcntl
import io
import itertools
import math
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

import torch
import transformers
from torch import Tensor

from checks import REFERENCE_DEVICE, load_pytorch, make_parser, parse, target_options
from common import read_passages
from tables import print_table

PROMPT_LENGTHS = [1, 7, 129, 1000]
DECODE_STEPS = 8
LOG_PROBABILITY_BOUND = 2e-3
NEAR_TIE = 4e-3
KL_RATIO_BOUND = 1.5


@dataclass
class Prompt:
    group: str
    ids: list[int]  # The prompt, then DECODE_STEPS tokens that follow it in the text.

    @property
    def length(self) -> int:
        return len(self.ids) - DECODE_STEPS

    def positions(self) -> dict[str, slice]:
        """The positions whose logits each path gives."""
        return {
            "forward": slice(0, self.length),
            "prefill": slice(self.length - 1, self.length),
            "decode": slice(self.length, None),
            "second chunk": slice(-1, None),
        }


def make_prompts(passages: list[list[int]], context: int) -> list[Prompt]:
    """Each passage, then the prompts of set lengths. The text starts again where it runs out."""
    joined = [token for passage in passages for token in passage]

    def take(group: str, start: int, length: int) -> Prompt:
        places = range(start, start + length + DECODE_STEPS)
        return Prompt(group, [joined[place % len(joined)] for place in places])

    longest = context - DECODE_STEPS
    starts = itertools.accumulate(map(len, passages), initial=0)
    prompts = [
        take(f"{len(passages)} passages", start, min(len(passage), longest))
        for start, passage in zip(starts, passages, strict=False)
        if passage
    ]
    for length in PROMPT_LENGTHS:
        if length <= longest:
            prompts.append(take(f"length {length}", 0, length))
        else:
            print(f"note: no prompt of {length} tokens: the context is {context}", file=sys.stderr)
    return prompts


class Tinyfuse:
    """A process of tinyfuse_logits, which holds the model in one type."""

    def __init__(self, command: list[str], vocabulary: int, stack: contextlib.ExitStack) -> None:
        self.vocabulary = vocabulary
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        self.requests = cast(io.FileIO, self.process.stdin)
        self.answers = cast(io.FileIO, self.process.stdout)
        with contextlib.suppress(OSError):  # Gigabytes pass, and a wider pipe is quicker.
            fcntl.fcntl(self.answers, fcntl.F_SETPIPE_SZ, 1 << 20)

    def ask(self, verb: str, ids: list[int]) -> Tensor:
        logits = torch.empty(len(ids) if verb == "forward" else 1, self.vocabulary)
        unfilled = memoryview(logits.numpy()).cast("B")
        with contextlib.suppress(BrokenPipeError):
            self.requests.write(f"{verb} {' '.join(map(str, ids))}\n".encode())
        while unfilled:
            count = self.answers.readinto(unfilled)
            if not count:
                sys.exit(f"error: {self.process.args!r} ended with status {self.process.wait()}")
            unfilled = unfilled[count:]
        return logits

    def logits(self, prompt: Prompt) -> dict[str, Tensor]:
        ids, length = prompt.ids, prompt.length
        forward = self.ask("forward", ids[:length])
        prefill = self.ask("start", ids[:length])
        decode = torch.cat([self.ask("append", [token]) for token in ids[length:]])
        cut = (length + 1) // 2
        self.ask("start", ids[:cut])
        chunk = self.ask("append", ids[cut:])
        return {"forward": forward, "prefill": prefill, "decode": decode, "second chunk": chunk}


def log_probabilities(logits: Tensor) -> Tensor:
    # A divergence can be smaller than the rounding of a float32 sum.
    return logits.double().log_softmax(-1)


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference, other), summed over the positions."""
    return (reference.exp() * (reference - other)).sum()


@dataclass
class Tally:
    positions: int = 0
    largest_error: float = 0
    greedy_misses: int = 0
    kl: float = 0
    pytorch_kl: float = 0

    def add(self, reference: Tensor, ours: Tensor, pytorch: Tensor) -> None:
        best = reference.topk(2)
        decided = best.values[:, 0] - best.values[:, 1] > NEAR_TIE
        figures = [
            (ours - reference).abs().max(),
            (decided & (ours.argmax(-1) != best.indices[:, 0])).sum().double(),
            divergence(reference, ours),
            divergence(reference, pytorch),
        ]
        error, misses, kl, pytorch_kl = torch.stack(figures).tolist()  # One wait for the GPU.
        self.positions += len(reference)
        self.largest_error = max(self.largest_error, math.inf if math.isnan(error) else error)
        self.greedy_misses += int(misses)
        self.kl += kl
        self.pytorch_kl += pytorch_kl

    def passes(self, dtype: str) -> bool:
        if dtype == "f32":
            return self.largest_error <= LOG_PROBABILITY_BOUND and self.greedy_misses == 0
        # A model that overflows in PyTorch gives no bound to hold.
        is_as_exact = math.isnan(self.pytorch_kl) or self.kl <= KL_RATIO_BOUND * self.pytorch_kl
        return math.isfinite(self.largest_error) and is_as_exact


Tallies = dict[str, dict[tuple[str, str], Tally]]  # By type, then by group of prompts and path.


def compare(model: str, prompts: list[Prompt], ours: dict[str, Tinyfuse]) -> Tallies:
    device = REFERENCE_DEVICE
    kind = transformers.AutoModelForCausalLM
    models = {dtype: load_pytorch(kind, model, dtype) for dtype in {"f32", *ours}}
    tallies: Tallies = {dtype: defaultdict(Tally) for dtype in ours}
    with ThreadPoolExecutor(len(ours)) as pool, torch.inference_mode():
        for prompt in prompts:
            answers = {dtype: pool.submit(ours[dtype].logits, prompt) for dtype in ours}
            ids = torch.tensor([prompt.ids], device=device)
            pytorch = {
                dtype: log_probabilities(models[dtype](ids, use_cache=False).logits[0])
                for dtype in models
            }
            for dtype, answer in answers.items():
                for path, rows in prompt.positions().items():
                    result = log_probabilities(answer.result()[path].to(device))
                    tally = tallies[dtype][prompt.group, path]
                    tally.add(pytorch["f32"][rows], result, pytorch[dtype][rows])
    return tallies


def report(tallies: Tallies) -> bool:
    print(
        "| Type | Prompts | Path | Positions | Largest log-probability error | Greedy misses "
        "| Mean KL | PyTorch's mean KL | Verdict |"
    )
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for dtype, rows in tallies.items():
        for (group, path), tally in rows.items():
            theirs = "" if dtype == "f32" else f"{tally.pytorch_kl / tally.positions:.1e}"
            print(
                f"| {dtype} | {group} | {path} | {tally.positions:,} | {tally.largest_error:.1e} "
                f"| {tally.greedy_misses} | {tally.kl / tally.positions:.1e} | {theirs} "
                f"| {'ok' if tally.passes(dtype) else 'MISS'} |"
            )
    return all(tally.passes(dtype) for dtype, rows in tallies.items() for tally in rows.values())


def print_summary(model: str, tallies: Tallies) -> None:
    """The worst of all in f32, and in 16 bits the passages' forward call, which comes first."""
    errors = [tally.largest_error for tally in tallies.get("f32", {}).values()]
    row = [model, f"{max(errors):.1e}" if errors else ""]
    for dtype in ("f16", "bf16"):
        it = next(iter(tallies.get(dtype, {}).values()), None)
        row.append(f"{it.kl / it.positions:.1e} ({it.pytorch_kl / it.positions:.1e})" if it else "")
    head = ["Model", "f32: largest log-probability error", "f16: mean KL", "bf16: mean KL"]
    print_table("accuracy-models", head, [row])


def main() -> int:
    parser = make_parser(__doc__, "tinyfuse_logits", passages=200)
    parser.add_argument("--graph", help="a graph file, for a model that is not built in")
    args = parse(parser)
    texts = read_passages(args.passages)[: args.count]
    config = transformers.AutoConfig.from_pretrained(args.model).get_text_config()
    context = min(config.max_position_embeddings, 1024)
    model = [args.graph, "--weights", args.model] if args.graph else [args.model]
    command = [args.binary, *model, *target_options(args), "--max-context", str(context)]
    with contextlib.ExitStack() as stack:
        ours = {
            dtype: Tinyfuse([*command, "--dtype", dtype], config.vocab_size, stack)
            for dtype in args.dtype
        }
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompts = make_prompts([tokenizer.encode(text) for text in texts], context)
        tallies = compare(args.model, prompts, ours)
    is_right = report(tallies)
    print_summary(args.model, tallies)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
