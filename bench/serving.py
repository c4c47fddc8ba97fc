"""Times whole calls through Python: shared prefixes, mixed lengths and several threads.

python3 bench/serving.py [--only shared mixed threads] [--models GPT-2 Llama-1B Qwen3-0.6B]

Weights and token ids are random, and no token ends a text. Each work runs twice on other ids, and
the second is timed, so kernels are compiled and the cache has grown.
"""

import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tinyfuse
from cases import GPT2, LLAMA_1B, QWEN3_06B
from common import ROOT, script_parser

# The graph, its config, and the most tokens in or out of a mixed prompt.
MODELS: dict[str, tuple[str, Mapping[str, object], int]] = {
    "GPT-2": ("gpt2.json", GPT2, 512),
    "Llama-1B": ("llama.json", LLAMA_1B, 512),
    "Qwen3-0.6B": ("llama.json", QWEN3_06B, 1024),
}


@dataclass
class Setting:
    model: tinyfuse.Model
    longest: int
    shrink: int
    draws: random.Random

    def ids(self, count: int) -> list[int]:
        return self.draws.choices(range(10_000), k=max(count // self.shrink, 1))


# Each prepares its prompts, and gives the call that continues them.
Call = Callable[[], list[tinyfuse.Completion]]


def shared(it: Setting) -> Call:
    """512 prompts of the same 768 tokens and 32 of their own, with 16 new tokens each."""
    prefix = it.ids(768)
    prompts = [prefix + it.ids(32) for _ in range(512 // it.shrink)]
    return lambda: it.model.generate(prompts, max_tokens=16)


def mixed(it: Setting) -> Call:
    """256 prompts at once, whose lengths in and out are each uniform from 100."""
    prompts = [
        {
            "prompt": it.ids(it.draws.randint(100, it.longest)),
            "max_tokens": it.draws.randint(100, it.longest) // it.shrink,
        }
        for _ in range(256 // it.shrink)
    ]
    return lambda: it.model.generate(prompts, temperature=0.6, seed=1, batch=256)


def on_threads(count: int) -> Callable[[Setting], Call]:
    """Each thread continues 128 tokens by 512, four times."""

    def prepare(it: Setting) -> Call:
        prompts = [it.ids(128) for _ in range(4 * count)]

        def call() -> list[tinyfuse.Completion]:
            with ThreadPoolExecutor(count) as pool:
                new = 512 // it.shrink
                return list(pool.map(lambda ids: it.model.generate(ids, max_tokens=new), prompts))

        return call

    return prepare


WORKS: dict[str, dict[str, Callable[[Setting], Call]]] = {
    "shared": {"Shared prefix": shared},
    "mixed": {"Mixed, 256 at a time": mixed},
    "threads": {"1 thread": on_threads(1), "8 threads": on_threads(8)},
}


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cache-memory", help="such as 30GB")
    parser.add_argument("--cache-dtype", choices=["fp8"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size, for a trial")
    args = parser.parse_args()
    print("| Work | Model | New tokens a second |\n| --- | --- | ---: |")
    for name in args.models:
        graph, config, longest = MODELS[name]
        model = tinyfuse.load(
            ROOT / "models" / graph,
            weights="random",
            set=config,
            device=args.device,
            cache_dtype=args.cache_dtype,
            cache_memory=args.cache_memory,
            speculate="off",  # random weights repeat themselves
        )
        setting = Setting(model, longest, args.shrink, random.Random(1))
        for title, prepare in (work for key in args.only for work in WORKS[key].items()):
            prepare(setting)()
            call = prepare(setting)
            start = time.perf_counter()
            tokens = sum(len(completion.tokens) for completion in call())
            print(
                f"| {title} | {name} | {tokens / (time.perf_counter() - start):,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
