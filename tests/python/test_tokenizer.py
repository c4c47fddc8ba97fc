"""The files beside a tokenizer's vocabulary give the tokens that they give to AutoTokenizer."""

import subprocess
import sys

import pytest
import transformers
from tokenizers import AddedToken
from toy_tokenizer import NEXT_ID, load, write_checkpoint

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXTS = ["ab <x> a<y>b<z> <w>", "<|endoftext|>a <|padding|>", "a<z>", ""]
X, Y = {"content": "<x>", "special": True}, {"content": "<y>"}
DECODER = {"added_tokens_decoder": {NEXT_ID: X, NEXT_ID + 1: Y}}
SIDE_FILES = {
    "none": {},
    "decoder": {CONFIG: DECODER},
    "decoder with gaps": {CONFIG: {"added_tokens_decoder": {1000: X, 300: Y}}},
    "decoder's options": {
        CONFIG: {"added_tokens_decoder": {NEXT_ID: X | {"lstrip": True, "rstrip": True}}}
    },
    "prefix space": {CONFIG: DECODER | {"add_prefix_space": True}},
    "split": {CONFIG: DECODER | {"split_special_tokens": True}},
    "first and last": {
        CONFIG: {"add_bos_token": True, "add_eos_token": True, "eos_token": "<z>"},
    },
    "named": {
        CONFIG: {
            "pad_token": "<w>",
            "eos_token": {"__type": "AddedToken", "content": "<x>", "lstrip": True},
            "bos_token": None,
            "image_token": "<z>",
            "additional_special_tokens": ["<y>"],
        }
    },
    "extra": {CONFIG: {"extra_special_tokens": {"image_token": "<z>"}}},
    "map": {
        CONFIG: {"eos_token": "<w>"},
        MAP: {
            "eos_token": {"content": "<x>", "rstrip": True},
            "additional_special_tokens": ["<y>"],
        },
    },
    "two lists": {
        CONFIG: {"additional_special_tokens": ["<x>"]},
        MAP: {"additional_special_tokens": ["<y>"], "pad_token": "<z>"},
    },
    "added": {
        CONFIG: {"split_special_tokens": True},
        MAP: {"pad_token": "<y>"},
        ADDED: {"<y>": NEXT_ID + 1, "<x>": NEXT_ID, "<z>": NEXT_ID + 2},
    },
    "decoder before the rest": {CONFIG: DECODER, MAP: {"eos_token": "<z>"}, ADDED: {"<w>": 290}},
}


def check_against_transformers(folder):
    model, reference = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [model.tokenize(text) for text in TEXTS] == reference(TEXTS).input_ids
    assert model._loaded.named_tokens == reference.special_tokens_map


@pytest.mark.parametrize("files", SIDE_FILES)
@pytest.mark.parametrize(
    "form",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "added": [AddedToken("<x>", special=True)]},
        {"model_type": "gpt2"},
        {"model_type": "gpt2", "is_older": True},
        {"model_type": "qwen2", "is_older": True},
    ],
    ids=str,
)
def test_side_files(files, form, tmp_path):
    check_against_transformers(write_checkpoint(tmp_path, SIDE_FILES[files], **form))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "qwen3"])
@pytest.mark.parametrize("name", ["GPT2TokenizerFast", "GPTNeoXTokenizer", "TokenizersBackend"])
def test_a_class_brings_its_default_tokens(name, model_type, tmp_path):
    files = {CONFIG: {"tokenizer_class": name}}
    check_against_transformers(write_checkpoint(tmp_path, files, model_type))


def test_a_bundle_has_the_tokens_of_the_folder_that_it_was_given(tmp_path):
    """The tokenizer's class comes from a config.json that is not the model's."""
    model = write_checkpoint(tmp_path / "model", {})
    words = write_checkpoint(tmp_path / "words", SIDE_FILES["map"] | {ADDED: {"<z>": 1}}, "gpt2")
    command = [sys.executable, "-m", "tinyfuse", "compile", model, "--bundle", "-o", tmp_path / "b"]
    options = ["--tokenizer", words, "--weights", "random", "--arch", "sm_75", "--max-context", "8"]
    subprocess.run([*command, *options], check=True)
    bundle, reference = load(tmp_path / "b"), transformers.AutoTokenizer.from_pretrained(words)
    assert [bundle.tokenize(text) for text in TEXTS] == reference(TEXTS).input_ids
