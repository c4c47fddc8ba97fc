"""Times `tinyfuse serve` beside `vllm serve`, on a random checkpoint of Qwen3-0.6B's shape.

    PYTHONPATH=bench python3 -m server.suite [--only tinyfuse]

Both start side by side on loopback, and each is idle while the other is timed.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import string
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from cases import QWEN3_06B
from common import VLLM_SETTINGS, script_parser
from server.load import RATE, add_sizes, measure, sizes_in
from server.process import serve_words, started, until_answered
from tables import figure, print_table, ratio
from turns import await_turn

SERVERS = ["tinyfuse", "vLLM"]
VLLM_CACHE_BYTES = 8 << 30  # over twice what the work fills, and not the whole card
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


def words_of(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    if name == "tinyfuse":  # Random weights repeat themselves, which would flatter guessing.
        return serve_words(folder, args.device, "--speculate", "off")
    words = ["-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--host", "127.0.0.1"]
    words += ["--max-model-len", str(args.long_prompt + args.prompt + args.new)]
    words += ["--kv-cache-memory-bytes", str(VLLM_CACHE_BYTES)]
    return [*words, "--gpu-memory-utilization", "0.05"]  # here only what must be free at the start


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """One server's failure must not cost the other's figures."""
    try:
        yield
    except (OSError, EOFError, ValueError):
        traceback.print_exc()


def compare(folder: Path, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    results, urls = {}, {}
    with contextlib.ExitStack() as stack:
        servers = {x: stack.enter_context(started(words_of(x, folder, args))) for x in args.only}
        for name, (url, process) in servers.items():
            with reporting_failure():
                asyncio.run(until_answered(url, process))
                urls[name] = url
        await_turn()
        for name, url in urls.items():
            with reporting_failure():
                results[name] = dict(measure(url, sizes_in(args)))
                print(name, results[name], file=sys.stderr)
    return results


def print_comparison(results: dict[str, dict[str, float]]) -> None:
    rows = []
    for title in next(iter(results.values()), {}):
        ours, theirs = (results.get(name, {}).get(title) for name in SERVERS)
        speed_up = ratio(ours, theirs) if title.startswith(RATE) else ratio(theirs, ours)
        rows.append([title, figure(ours), figure(theirs) if theirs else "", speed_up])
    print_table("server", ["Measure", *SERVERS, "Speed-up"], rows)


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that changes the shape")
    add_sizes(parser)
    args = parser.parse_args()
    os.environ.update(VLLM_SETTINGS | os.environ)
    shape = {**QWEN3_06B, "max_position_embeddings": 40960, **args.config}
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as apart:  # so that PyTorch leaves the GPU again
            apart.submit(write_checkpoint, Path(folder), shape).result()
        results = compare(Path(folder), args)
    print_comparison(results)
    return int(set(results) != set(args.only))


if __name__ == "__main__":
    sys.exit(main())
