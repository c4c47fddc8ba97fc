"""Times a greedy decode step of tinyfuse and of vLLM, on the same f16 checkpoints.

    python3 bench/versus_vllm.py [--shapes Llama-1B] [--fp8 Llama-1B] [--rows 1 8]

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
from common import VLLM_SETTINGS, script_parser
from sweep import SHAPES
from tables import figure, print_table, ratio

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
    os.environ.update(VLLM_SETTINGS | os.environ)
    from vllm import LLM, SamplingParams

    layers, _, cached = SHAPES[folder.name].sizes()
    longest = CAPACITY + PREFILL * ("prefill" in works_of(folder.name, args))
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


def works_of(name: str, args: argparse.Namespace) -> list[str]:
    return [*map(str, args.rows), *["prefill"] * SHAPES[name].fits(1, PREFILL)]


def contend(args: argparse.Namespace) -> None:
    """The process that contender.py describes. A request is a meter and a work."""
    load = load_vllm if args.contend == "vllm" else load_tinyfuse
    generate = load(args.folder / args.shapes[0], args)
    for work in works_of(args.shapes[0], args):
        step_microseconds(generate, "clock", work, repeats=2)
    print(json.dumps({"ready": True}), flush=True)
    for meter, work in map(str.split, sys.stdin):
        step = step_microseconds(generate, meter, work, repeats=5 if meter == "clock" else 3)
        print(json.dumps({"microseconds": step}), flush=True)


def title_of(name: str, work: str) -> str:
    return f"{name}, {work}" + {"prefill": "", "1": " row"}.get(work, " rows")


def compare(args: argparse.Namespace, folder: Path) -> int:
    for name in dict.fromkeys([*args.shapes, *args.fp8]):
        save_checkpoint(name, folder / name)
    models: dict[str, list[str]] = {name: [name] for name in args.shapes}
    models |= {f"{name} in FP8": [name, "--quantize", "fp8"] for name in args.fp8}
    cases: waves.Cases = {}
    for model, words in models.items():
        command = [sys.executable, __file__, "--folder", str(folder), "--shapes", *words]
        command += ["--rows", *map(str, args.rows), "--contend"]
        for column, (engine, meter) in COLUMNS.items():
            cases[f"{model}, {column}"] = {
                work: waves.Entry((*command, engine), f"{meter} {work}")
                for work in works_of(words[0], args)
            }
    results = waves.measure(cases, args.patience)
    rows = []
    for model, words in models.items():
        for work in works_of(words[0], args):
            times = [results[f"{model}, {column}"][work].get("microseconds") for column in COLUMNS]
            rows.append([title_of(model, work), *map(figure, times), ratio(times[2], times[0])])
    print_table("vllm", ["Work", *COLUMNS, "That sum over tinyfuse"], rows)
    return int(waves.any_failed(results))


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--fp8", nargs="*", choices=NAMES, default=["Llama-1B"], help="in each engine's own FP8 too"
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--folder", type=Path, help="keeps each checkpoint, under its shape's name")
    parser.add_argument("--patience", type=float, default=300, help="seconds for all to start")
    parser.add_argument("--contend", choices=["tinyfuse", "vllm"], help="is one timed process")
    parser.add_argument("--quantize", choices=["fp8"], help="of that process")
    args = parser.parse_args()
    if args.contend:
        contend(args)
        return 0
    with tempfile.TemporaryDirectory() as temporary:
        return compare(args, args.folder or Path(temporary))


if __name__ == "__main__":
    sys.exit(main())
