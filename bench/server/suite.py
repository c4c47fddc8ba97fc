"""Times `tinyfuse serve` beside its own engine, on a random checkpoint of Qwen3-0.6B's shape.

    PYTHONPATH=bench python3 -m server.suite build/qwen3 [--only start load engine soak]

It writes the checkpoint if the folder is missing, and any other server can load that too. The first
start compiles the kernels, unless they are cached, and the second is the one to compare.
"""

import contextlib
import itertools
import json
import string
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cases import QWEN3_06B
from common import script_parser
from server.load import STREAMS, Sizes, add_sizes, measure, show, sizes_in
from server.process import served
from server.soak import soak

PARTS = ["start", "load", "engine", "soak"]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, size: int) -> None:
    """Its tokens are the bytes, and then every short word."""
    import tokenizers

    words = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    merged = [*itertools.islice(words, size - 256 - len(SPECIAL_TOKENS))]
    spellings = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *merged]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [(x[:-1], x[-1]) for x in merged])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL_TOKENS[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def write_checkpoint(folder: Path, shape: Mapping[str, Any]) -> None:
    import torch
    import transformers

    size = shape["vocab_size"]
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=size - 1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_tokenizer(folder, size)


@contextlib.contextmanager
def timed_start(folder: Path, device: str, title: str) -> Iterator[str]:
    start = time.monotonic()
    with served(folder, device, "--speculate", "off") as url:  # random weights repeat themselves
        show(title, 1e3 * (time.monotonic() - start))
        yield url


def time_engine(folder: Path, device: str, sizes: Sizes) -> None:
    """The streams' work with no server: on a thread for each, and as one list."""
    import tinyfuse

    model = tinyfuse.load(folder, device=device, speculate="off")

    def rate(streams: int, as_list: bool) -> float:
        prompts = [sizes.ids(sizes.prompt) for _ in range(streams * sizes.rounds)]
        settings: dict[str, Any] = {"max_tokens": sizes.new, "ignore_eos": True}
        start = time.monotonic()
        if as_list:
            made = model.generate(prompts, batch=streams, **settings)
        else:
            with ThreadPoolExecutor(streams) as pool:
                made = [*pool.map(lambda ids: model.generate(ids, **settings), prompts)]
        return sum(len(each.tokens) for each in made) / (time.monotonic() - start)

    for streams, as_list in itertools.product(STREAMS, (False, True)):
        rate(streams, as_list)
        show(
            f"The engine at {streams}, {'as a list' if as_list else 'on threads'}",
            rate(streams, as_list),
        )


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--requests", type=int, default=100_000, help="in the soak")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that changes the shape")
    add_sizes(parser)
    args = parser.parse_args()
    if not args.folder.exists():
        shape = {**QWEN3_06B, "max_position_embeddings": 40960, **args.config}
        with ProcessPoolExecutor(1) as apart:  # so that PyTorch leaves the GPU again
            apart.submit(write_checkpoint, args.folder, shape).result()
    print("| Measure | Value |\n| --- | ---: |", flush=True)
    if "start" in args.only:
        with timed_start(args.folder, args.device, "From the first start to an answer, ms"):
            pass
    is_sound = True
    if {"start", "load", "soak"} & {*args.only}:
        with timed_start(args.folder, args.device, "From a start to an answer, ms") as url:
            for name, value in measure(url, sizes_in(args)) if "load" in args.only else ():
                show(name, value)
            is_sound = "soak" not in args.only or soak(url, args.requests, 256, 8, 0.05)
    if "engine" in args.only:
        time_engine(args.folder, args.device, sizes_in(args))
    if not is_sound:
        sys.exit("error: the soak failed")


if __name__ == "__main__":
    main()
