"""Each kind of tokenizer equals AutoTokenizer's, by a short run of bench/tokenizer.py."""

import importlib
from pathlib import Path

import pytest
import transformers
from tokenizer_layouts import LAYOUTS, save_layout

ROOT = Path(__file__).parents[2]
PASSAGES = [
    "A compiler is a program that turns one language into another, and it doesn't guess.",
    "The tokenizer cuts the text into words; then, the model cuts each word into tokens!",
    "Caf\xe9s in Z\xfcrich sold 2,024 cakes (at $3.14 each), didn't they? They're all gone.",
]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("tokenizer")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_encodes_and_decodes_as_transformers_does(layout, bench, tmp_path):
    texts = PASSAGES * 3 + bench.FRAGMENTS[::2]
    folder = save_layout(layout, tmp_path, texts, 400)
    suites = bench.make_suites(transformers.AutoTokenizer.from_pretrained(folder), PASSAGES, 300)
    assert all(suites.values())
    command = [bench.require_program(bench.BUILD / "tinyfuse_tokens"), folder]
    assert bench.find_differences(command, suites) == {name: [] for name in suites}
