"""Times a greedy decode step of tinyfuse and of vLLM, on the same f16 checkpoints.

    python3 bench/versus_vllm.py [--shapes GPT-2 Llama-1B] [--rows 1 8 32] [--folder DIR]

Weights and token ids are random, and no token ends a text. A step is the difference between a long
and a short generation, over the 128 steps around a context of 256. Every prompt is new, so none is
cached. A slow host holds vLLM back, so the sum of its kernels is given too.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import waves
from common import script_parser
from sweep import SHAPES

NAMES = ["GPT-2", "Qwen3-0.6B", "Llama-1B"]
PROMPT, SHORT, LONG = 184, 8, 136  # tokens in, and tokens out
CAPACITY = 512  # tokens a row in vLLM's cache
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


def load_tinyfuse(folder: Path) -> Generate:
    import tinyfuse

    model = tinyfuse.load(folder, device="cuda", dtype="f16", speculate="off")
    return lambda prompts, new: sum(
        len(each.tokens) for each in model.generate(prompts, max_tokens=new, batch=len(prompts))
    )


def load_vllm(folder: Path, rows: int) -> Generate:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # faster, and the profiler sees its kernels
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams

    layers, _, cached = SHAPES[folder.name].sizes()
    llm = LLM(
        str(folder),
        dtype="float16",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,  # which spares it the hashing
        max_model_len=CAPACITY,
        kv_cache_memory_bytes=2 * layers * cached * CAPACITY * (rows + 1),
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


def step_microseconds(generate: Generate, meter: str, rows: int, repeats: int) -> float:
    measure = clock_microseconds if meter == "clock" else kernel_microseconds

    def whole(new: int) -> float:
        prompts = [random.choices(range(10_000), k=PROMPT) for _ in range(rows)]
        microseconds, made = measure(lambda: generate(prompts, new))
        assert made == rows * new, f"{made} tokens were made, not {rows * new}"
        return microseconds

    return statistics.median(whole(LONG) - whole(SHORT) for _ in range(repeats)) / (LONG - SHORT)


def contend(engine: str, folder: Path, all_rows: list[int]) -> None:
    """The process that contender.py describes. A request is a meter and a number of rows."""
    generate = load_vllm(folder, max(all_rows)) if engine == "vllm" else load_tinyfuse(folder)
    for rows in all_rows:
        step_microseconds(generate, "clock", rows, repeats=2)
    print(json.dumps({"ready": True}), flush=True)
    for meter, count in map(str.split, sys.stdin):
        step = step_microseconds(generate, meter, int(count), repeats=5 if meter == "clock" else 3)
        print(json.dumps({"microseconds": step}), flush=True)


def compare(names: list[str], all_rows: list[int], folder: Path, patience: float) -> int:
    cases: waves.Cases = {}
    for name in names:
        save_checkpoint(name, folder / name)
        command = [sys.executable, __file__, "--folder", str(folder), "--shapes", name]
        command += ["--rows", *map(str, all_rows), "--contend"]
        for title, (engine, meter) in COLUMNS.items():
            cases[f"{name}, {title}"] = {
                str(rows): waves.Entry((*command, engine), f"{meter} {rows}") for rows in all_rows
            }
    results = waves.measure(cases, patience)
    print("Microseconds a decode step, at a context of 256.\n")
    print(f"| Shape | Rows | {' | '.join(COLUMNS)} |\n| --- |" + " ---: |" * (1 + len(COLUMNS)))
    for name in names:
        for rows in all_rows:
            records = [results[f"{name}, {title}"][str(rows)] for title in COLUMNS]
            cells = ["failed" if "error" in it else f"{it['microseconds']:,.0f}" for it in records]
            print(f"| {name} | {rows} | {' | '.join(cells)} |")
    return int(any("error" in record for timed in results.values() for record in timed.values()))


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--folder", type=Path, help="keeps each checkpoint, under its shape's name")
    parser.add_argument("--patience", type=float, default=330, help="seconds for all to start")
    parser.add_argument("--contend", choices=["tinyfuse", "vllm"], help="is one timed process")
    args = parser.parse_args()
    if args.contend:
        contend(args.contend, args.folder / args.shapes[0], args.rows)
        return 0
    with tempfile.TemporaryDirectory() as temporary:
        return compare(args.shapes, args.rows, args.folder or Path(temporary), args.patience)


if __name__ == "__main__":
    sys.exit(main())
