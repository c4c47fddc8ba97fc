"""Times a greedy decode step of tinyfuse and of vLLM, on the same f16 checkpoints.

    python3 bench/versus_vllm.py [--shapes Llama-1B] [--rows 1 8] [--quantize fp8] [--prefill]

Weights and token ids are random, and no token ends a text. A step is the difference between a long
and a short generation, over the 128 steps around a context of 256. Every prompt is new, so none is
cached. A slow host holds vLLM back, so the sum of its kernels is given too. A prefill is a whole
call that reads 2,048 tokens and makes one.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import waves
from common import script_parser
from sweep import SHAPES

NAMES = ["GPT-2", "Qwen3-0.6B", "Llama-1B"]
PROMPT, SHORT, LONG = 184, 8, 136  # tokens in, and tokens out
CAPACITY = 512  # tokens a row in vLLM's cache
PREFILL = 2048  # tokens
# The engine and the meter of each column. The profiler slows later launches, so it comes last.
COLUMNS = {
    "tinyfuse": ("tinyfuse", "clock"),
    "vLLM": ("vllm", "clock"),
    "Sum of vLLM's kernels": ("vllm", "kernels"),
}

# Continues each prompt by so many tokens, and gives how many it made in all.
Generate = Callable[[list[list[int]], int], int]


def save_checkpoint(name: str, folder: Path) -> None:
    """Its tokenizer, which only a server needs, reads bytes and has a word for every other id."""
    import tokenizers
    import torch
    import transformers

    shape = SHAPES[name]
    settings = {"model_type": Path(shape.graph).stem, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**settings | shape.config)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġ{index}" for index in range(len(words), config.vocab_size)]
    bpe = tokenizers.ByteLevelBPETokenizer({word: index for index, word in enumerate(words)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def load_tinyfuse(folder: Path, args: argparse.Namespace) -> Generate:
    import tinyfuse

    model = tinyfuse.load(
        folder, device="cuda", dtype="f16", speculate="off", quantize=args.quantize
    )
    return lambda prompts, new: sum(
        len(each.tokens) for each in model.generate(prompts, max_tokens=new, batch=len(prompts))
    )


def load_vllm(folder: Path, args: argparse.Namespace) -> Generate:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # faster, and the profiler sees its kernels
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams

    layers, _, cached = SHAPES[folder.name].sizes()
    longest = CAPACITY + PREFILL * args.prefill
    llm = LLM(
        str(folder),
        dtype="float16",
        quantization=args.quantize,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,  # which spares it the hashing
        max_model_len=longest,
        kv_cache_memory_bytes=2 * layers * cached * (CAPACITY * max(args.rows) + longest),
        gpu_memory_utilization=0.05,  # here only the share that must be free at the start
    )

    def generate(prompts: list[list[int]], new: int) -> int:
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        made = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return sum(len(each.outputs[0].token_ids) for each in made)

    return generate


def clock_microseconds(call: Callable[[], int]) -> tuple[float, int]:
    start = time.perf_counter()
    made = call()
    return (time.perf_counter() - start) * 1e6, made


def kernel_microseconds(call: Callable[[], int]) -> tuple[float, int]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        made = call()
        torch.cuda.synchronize()
    nanoseconds = sum(
        event.duration_ns()
        for event in profile.profiler.kineto_results.events()  # `profile.events()` is far slower.
        if event.device_type() == torch.autograd.DeviceType.CUDA
        and not event.is_user_annotation()
        and not event.name().startswith(("Memcpy", "Memset"))
    )
    assert nanoseconds > 0, "the profiler saw no kernel"
    return nanoseconds / 1e3, made


def step_microseconds(generate: Generate, meter: str, work: str, repeats: int) -> float:
    measure = clock_microseconds if meter == "clock" else kernel_microseconds

    def whole(rows: int, given: int, new: int) -> float:
        prompts = [random.choices(range(10_000), k=given) for _ in range(rows)]
        microseconds, made = measure(lambda: generate(prompts, new))
        assert made == rows * new, f"{made} tokens were made, not {rows * new}"
        return microseconds

    if work == "prefill":
        return statistics.median(whole(1, PREFILL, 1) for _ in range(repeats))
    decode = partial(whole, int(work), PROMPT)
    return statistics.median(decode(LONG) - decode(SHORT) for _ in range(repeats)) / (LONG - SHORT)


def works_of(args: argparse.Namespace) -> list[str]:
    return [*map(str, args.rows), *["prefill"] * args.prefill]


def contend(args: argparse.Namespace) -> None:
    """The process that contender.py describes. A request is a meter and a work."""
    load = load_vllm if args.contend == "vllm" else load_tinyfuse
    generate = load(args.folder / args.shapes[0], args)
    for work in works_of(args):
        step_microseconds(generate, "clock", work, repeats=2)
    print(json.dumps({"ready": True}), flush=True)
    for meter, work in map(str.split, sys.stdin):
        step = step_microseconds(generate, meter, work, repeats=5 if meter == "clock" else 3)
        print(json.dumps({"microseconds": step}), flush=True)


def compare(args: argparse.Namespace, folder: Path) -> int:
    cases: waves.Cases = {}
    for name in args.shapes:
        save_checkpoint(name, folder / name)
        command = [sys.executable, __file__, "--folder", str(folder), "--shapes", name]
        command += ["--quantize", args.quantize] if args.quantize else []
        command += ["--rows", *map(str, args.rows), *["--prefill"] * args.prefill, "--contend"]
        for title, (engine, meter) in COLUMNS.items():
            cases[f"{name}, {title}"] = {
                work: waves.Entry((*command, engine), f"{meter} {work}") for work in works_of(args)
            }
    results = waves.measure(cases, args.patience)
    print("Microseconds a decode step, at a context of 256.\n")
    print(f"| Shape | Rows | {' | '.join(COLUMNS)} |\n| --- |" + " ---: |" * (1 + len(COLUMNS)))
    for name in args.shapes:
        for rows in works_of(args):
            records = [results[f"{name}, {title}"][rows] for title in COLUMNS]
            cells = ["failed" if "error" in it else f"{it['microseconds']:,.0f}" for it in records]
            print(f"| {name} | {rows} | {' | '.join(cells)} |")
    return int(any("error" in record for timed in results.values() for record in timed.values()))


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--quantize", choices=["fp8"], help="each engine's own, as it loads")
    parser.add_argument("--prefill", action="store_true", help="time that too")
    parser.add_argument("--folder", type=Path, help="keeps each checkpoint, under its shape's name")
    parser.add_argument("--patience", type=float, default=330, help="seconds for all to start")
    parser.add_argument("--contend", choices=["tinyfuse", "vllm"], help="is one timed process")
    args = parser.parse_args()
    if args.contend:
        contend(args)
        return 0
    with tempfile.TemporaryDirectory() as temporary:
        return compare(args, args.folder or Path(temporary))


if __name__ == "__main__":
    sys.exit(main())
