"""A file of many prompts, and runs of `generate --prompts` on it."""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import transformers


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Run:
    seconds: float  # once loaded
    batch: int
    new_tokens: int
    host_megabytes: float  # at most


def without_end_token(model: str, folder: Path) -> str:
    """A view of a checkpoint whose texts never end early, so that all contenders do equal work."""
    if not Path(model).is_dir():
        sys.exit(f"error: {model} is not a checkpoint folder")
    view = folder / "model"
    view.mkdir()
    for file in Path(model).iterdir():
        if file.name != "generation_config.json":
            (view / file.name).symlink_to(file.resolve())
    (view / "generation_config.json").write_text(json.dumps({"eos_token_id": 2**30}))
    return str(view)


def write_prompts(model: str, count: int, path: Path, shrink: int = 1) -> list[Prompt]:
    """From 8 to 512 tokens, with 16 to 256 new ones, each evenly spread and divided by `shrink`.

    They are random words of one token each, which therefore tokenize back as they were.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [
        token
        for token, text in enumerate(texts)
        if re.fullmatch(" [a-z]+", text)
        and tokenizer.encode(text, add_special_tokens=False) == [token]
    ]
    draw = random.Random(0)
    prompts = []
    with path.open("w") as lines:
        for _ in range(count):
            ids = draw.choices(words, k=max(draw.randint(8, 512) // shrink, 1))
            prompts.append(Prompt(ids, max(draw.randint(16, 256) // shrink, 1)))
            text = "".join(texts[token] for token in ids)
            print(json.dumps({"prompt": text, "max_tokens": prompts[-1].new_tokens}), file=lines)
    return prompts


def generate(command: Sequence[str | Path]) -> Run:
    """Runs a command that starts with the binary, to its end."""
    peak = 0
    with tempfile.TemporaryFile("w+") as notes, subprocess.Popen(command, stderr=notes) as process:
        # The peak that `wait` gives would count this process too, which the child was forked from.
        while process.poll() is None:
            if size := re.search(
                r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peak = int(size[1])
            time.sleep(0.05)
        notes.seek(0)
        said = notes.read()
    found = re.search(r"(\d+) new tokens in ([\d.]+) s once loaded, at batch (\d+)", said)
    if process.returncode != 0 or found is None:
        sys.exit(said)
    return Run(float(found[2]), int(found[3]), int(found[1]), peak / 1000)
