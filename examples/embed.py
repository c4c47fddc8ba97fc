"""Sentence embeddings with MiniLM: how alike each sentence is to the first.

pip install tokenizers
python examples/embed.py "A cat sits on the mat." "A kitten lies on a rug." "Stocks fell."
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

import tinyfuse

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256  # tokens, as the model was trained
BERT = Path(__file__).resolve().parent.parent / "models" / "bert.json"

# The sum over the tokens that are not padding, at unit length. It points where their mean does.
POOLING = [
    {"out": "counts", "op": "reshape", "in": ["is_token"], "shape": ["batch", "tokens", 1]},
    {"out": "kept", "op": "where", "in": ["counts", "last_hidden_state", 0]},
    {"out": "total", "op": "reduce_sum", "in": ["kept"], "axis": 1},
    {"out": "squares", "op": "mul", "in": ["total", "total"]},
    {"out": "square_length", "op": "reduce_sum", "in": ["squares"], "keepdims": True},
    {"out": "embedding", "op": "mul", "in": ["total", {"op": "rsqrt", "in": ["square_length"]}]},
]


def load_with_pooling() -> tinyfuse.Model:
    graph = json.loads(re.sub(r"(?m)^ *//.*", "", BERT.read_text()))  # without its comments
    graph |= {"nodes": graph["nodes"] + POOLING, "outputs": ["embedding"]}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(graph, file)
        file.flush()
        return tinyfuse.load(file.name, weights=CHECKPOINT)


def embed(sentences: list[str]) -> NDArray[np.float32]:
    tokenizer = tokenizers.Tokenizer.from_pretrained(CHECKPOINT)
    tokenizer.enable_truncation(LONGEST)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    embeddings: NDArray[np.float32] = load_with_pooling()(
        input_ids=[each.ids for each in encoded],
        attention_mask=[each.attention_mask for each in encoded],
        token_type_ids=[each.type_ids for each in encoded],
    )["embedding"]
    return embeddings


def main() -> None:
    sentences = sys.argv[1:] or [
        "A cat sits on the mat.",
        "A kitten lies on a rug.",
        "Stocks fell.",
    ]
    embeddings = embed(sentences)
    for similarity, sentence in zip(embeddings @ embeddings[0], sentences, strict=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
