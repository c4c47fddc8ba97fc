"""A checkpoint folder with a small tokenizer, and with the files that a test puts beside it."""

import json

import tokenizers
from models import SMALL_GPT2

import tinyfuse

SMALL_LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MERGES = [("a", "b"), ("Ġ", "a"), ("<", "|"), ("Ċ", "Ċ")]
WORDS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
VOCABULARY = {word: at for at, word in enumerate([*WORDS, "<|endoftext|>"])}
NEXT_ID = len(VOCABULARY)


def write_checkpoint(folder, files, model_type="llama", added=(), is_older=False):
    """`files` has each one's text, or its JSON. `added` go into tokenizer.json."""
    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(VOCABULARY, MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(list(added))
    if is_older:
        tokenizer.model.save(str(folder))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
    sizes = SMALL_GPT2 if model_type == "gpt2" else SMALL_LLAMA
    config = {"model_type": model_type, **sizes, "vocab_size": 320}
    for name, content in {"config.json": config, **files}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def load(folder, **options):
    return tinyfuse.load(folder, weights="random", device="cpu", **options)
