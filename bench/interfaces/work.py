"""The small and the large input of each feature, and the least time that an H100 could take."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers

from common import read_passages

BYTES_A_SECOND = 3.1e12
FLOPS = 8e14  # in 16 bits
UPLOADED_A_SECOND = 64e9  # PCIe 5
QUERY = "Where does the cat sleep?"

# An interface turns some work into a call, and only that call is timed.
Call = Callable[[], object]


@dataclass(frozen=True)
class Size:
    model: str
    count: int = 1  # of texts or of turns
    words: tuple[int, int] = (17, 17)  # the least and the most in each
    new: int = 0  # tokens


SIZES = {
    "generate": (Size("decoder", new=40), Size("decoder", 1500, (20, 300), 90)),
    "chat": (Size("decoder", new=40), Size("decoder", 14, (100, 200), 120)),
    "score": (Size("decoder"), Size("decoder", 3000, (20, 300))),
    "embed": (Size("embedder", 3), Size("embedder", 50_000, (3, 200))),
    "classify": (Size("classifier", 3), Size("classifier", 50_000, (3, 200))),
    "rerank": (Size("reranker", 3), Size("reranker", 50_000, (3, 200))),
    # From here on a word is a token, in a batch with no padding.
    "run": (Size("embedder", 1, (19, 19)), Size("embedder", 48, (400, 400))),
    "attention": (Size("decoder", 3, (77, 77)), Size("decoder", 5, (3000, 3000))),
    "training": (Size("classifier", 2, (50, 50)), Size("classifier", 44, (380, 380))),
    "compile": (Size("embedder"), Size("decoder")),
    "load": (Size("decoder", new=1), Size("large decoder", new=1)),
}


@cache
def words_of(passages: Path) -> list[str]:
    return " ".join(read_passages(passages)).split()


@cache
def tokenizer_of(model: Path) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))


@dataclass(frozen=True)
class Work:
    feature: str
    size: Size
    folder: Path  # of the checkpoints
    passages: Path
    device: str
    seed: int  # so that no call finds its texts in a KV cache
    at_once: int = 512  # the most rows that the interface runs in a step

    @property
    def model(self) -> Path:
        return self.folder / self.size.model

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.model / "config.json").read_text()))

    def limited_to(self, rows: int) -> "Work":
        """An interface that decodes few rows at once gets fewer prompts, to save time."""
        size = replace(self.size, count=min(self.size.count, 8 * rows))
        return replace(self, size=size, at_once=rows)

    def texts(self) -> list[str]:
        words, lengths, starts = words_of(self.passages), random.Random(1), random.Random(self.seed)
        least, most = self.size.words
        return [
            " ".join(words[at : at + round(least * (most / least) ** lengths.random())])
            for at in (starts.randrange(len(words) - most) for _ in range(self.size.count))
        ]

    def ids(self) -> list[list[int]]:
        return [each.ids for each in tokenizer_of(self.model).encode_batch(self.texts())]

    def batch(self) -> dict[str, Any]:
        """The inputs of an encoder, as arrays."""
        import numpy as np

        ids = np.random.default_rng(1).integers(1000, size=(self.size.count, self.size.words[0]))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def floor(self) -> float | None:
        """The seconds of reading weights and the KV cache, or of the matmuls by weights."""
        if self.feature in ("attention", "training", "compile"):
            return None
        config = self.config
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        is_decoder = config["model_type"] == "llama"
        groups = config["num_key_value_heads" if is_decoder else "num_attention_heads"]
        keys = width * groups // config["num_attention_heads"]
        inner = config["intermediate_size"] * (3 if is_decoder else 2)
        body = layers * width * (2 * width + 2 * keys + inner)
        whole = body + is_decoder * width * config["vocab_size"]
        if self.feature == "load":
            return float(2 * whole / UPLOADED_A_SECOND)

        def step(weights: int, rows: int) -> float:
            return 2 * weights * max(1 / BYTES_A_SECOND, rows / FLOPS)

        count, new = self.size.count, self.size.new
        read = count * self.size.words[0] if self.feature == "run" else sum(map(len, self.ids()))
        if new == 0:
            return step(whole, read)
        rows = 1 if self.feature == "chat" else min(count, self.at_once)
        context = (read + count * new) / (2 if self.feature == "chat" and count > 1 else count)
        cached = count * new * context * layers * 4 * keys / BYTES_A_SECOND
        return float(step(body, read) + count / rows * (new - 1) * step(whole, rows) + cached)
