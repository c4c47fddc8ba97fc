"""Compares tinyfuse's tokenizer with Hugging Face's `tokenizers`, and exits 1 if they differ.

python3 bench/tokenizer.py openai-community/gpt2 lambada_test.jsonl
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from common import BUILD, read_passages, require_program

# Random strings are made of these, so that each kind meets every other at a boundary.
FRAGMENTS = [
    *" \t\n\r\v\f\0\x1c\x85\xa0\u180e\u2003\u200b\u2028\u3000\ufeff",
    *["  ", "     ", "\n\n", "\r\n", " \n "],
    *["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "'\u017f", "'", "\u2019s"],
    *["e\u0301", "\u0301", "a\u0323\u0308", "\u212b", "\u1112\u1161\u11ab", "\ufb01", "\xe9"],
    *["🙂", "👩\u200d🚀", "👍🏽", "🇯🇵", "\u2764\ufe0f", "\ufffd"],
    *["日本語", "한국어", "Привет", "λόγος", "नमस्ते", "สวัสดี", "\u0633\u0644\u0627\u0645"],
    *["7", "2024", "3.14159", "½", "²", "Ⅷ", "\u0663"],
    *["the", " the", "The", "a", "aaaa", "snake_case", ".", "...", "!?", "==", "<|", "|>"],
]


def load_reference(source: str) -> Tokenizer:
    path = Path(source)
    if path.exists():
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    else:
        tokenizer = Tokenizer.from_pretrained(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", help="a tokenizer.json, its folder, or a hub name")
    parser.add_argument("passages", type=Path, help="a JSON Lines file with a `text` on each line")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_tokens")
    args = parser.parse_args()

    command = [require_program(args.binary), args.tokenizer]
    reference = load_reference(args.tokenizer)
    rng = random.Random(0)
    fragments = FRAGMENTS + [t.content for t in reference.get_added_tokens_decoder().values()][:8]
    ids = range(reference.get_vocab_size() + 50)
    suites: dict[str, Sequence[str | list[int]]] = {
        "Encoding passages": read_passages(args.passages),
        "Encoding white space, contractions, marks, emoji and scripts": [
            "".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(20_000)
        ],
        # The first ids are single bytes, which make broken characters.
        "Decoding random ids": [
            rng.choices(rng.choice([ids, ids[:300]]), k=8) for _ in range(5000)
        ],
    }

    lines = "".join(json.dumps(case) + "\n" for cases in suites.values() for case in cases)
    ours = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=False)
    if ours.returncode != 0:
        return 1
    answers = map(json.loads, ours.stdout.splitlines())

    print("| Check | Cases | Different |\n| --- | --- | --- |")
    differences: list[str] = []
    for name, cases in suites.items():
        before = len(differences)
        for case in cases:
            if isinstance(case, str):
                expected = reference.encode(case).ids
            else:
                expected = reference.decode(case, skip_special_tokens=False)
            if (answer := next(answers)) != expected:
                differences.append(f"{case!a}: expected {expected!a}, got {answer!a}")
        print(f"| {name} | {len(cases):,} | {len(differences) - before} |")
    for difference in sorted(differences, key=len)[:5]:
        print(difference, file=sys.stderr)
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
