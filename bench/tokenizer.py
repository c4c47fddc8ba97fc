"""Compares tinyfuse's tokenizers with AutoTokenizer's, times both, and exits 1 if they differ.

python3 bench/tokenizer.py openai-community/gpt2 google-t5/t5-small lambada_test.jsonl
"""

import itertools
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers
from transformers import TokenizersBackend

from common import BUILD, read_passages, require_program, script_parser

Request = dict[str, Any]  # as bench/print_tokens.cpp describes it
Case = tuple[Request, Any]  # with the answer, or those of its keys that are compared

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
    *["\u2581", "##", "$", " ,", " n't", " do not", "\u0130", "ΟΔΟΣ", "\uff21\uff9e", "\u2026"],
    *["\x7f", "\xad", "\ue000", "\U00020000", "\uf900", "\ufdfa", "<0x41>", "long" * 26],
]


def ask(command: Sequence[str], requests: Sequence[Request]) -> list[Any]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    ours = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in ours.stdout.splitlines()]


def has_sound_offsets(reference: TokenizersBackend, text: str) -> bool:
    """Hugging Face's offsets shift where the Precompiled normaliser drops a character."""
    normalizer = reference.backend_tokenizer.normalizer
    steps = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return all(
        all(map(step.normalize_str, text))
        for step in steps
        if isinstance(step, normalizers.Precompiled)
    )


def encoding_case(
    reference: TokenizersBackend, text: str, pair: str | None, most: int | None
) -> Case:
    # As lists, since an empty second text would count as none.
    texts = ([text], None if pair is None else [pair])
    found = reference(
        *texts,
        truncation=most is not None,
        max_length=most,
        return_token_type_ids=True,
        return_offsets_mapping=True,
    )
    ids = found.input_ids[0]
    wanted = {"ids": ids, "type_ids": found.token_type_ids[0]}
    wanted["truncated"] = most is not None and len(reference(*texts).input_ids[0]) > len(ids)
    if pair is None and has_sound_offsets(reference, text):
        starts = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        wanted["offsets"] = [[starts[a], starts[b]] for a, b in found.offset_mapping[0]]
    request = {"text": text, "pair": pair, "max_length": most}
    return {key: value for key, value in request.items() if value is not None}, wanted


def random_id_cases(reference: TokenizersBackend, rng: random.Random, count: int) -> Iterator[Case]:
    every = range(len(reference) + 50)
    for _ in range(count):
        # The first ids are single bytes, which make broken characters.
        ids = rng.choices(rng.choice([every, every[:300]]), k=8)
        text = reference.decode(ids)
        spelled = "".join(reference.backend_tokenizer.id_to_token(each) or "" for each in ids)
        # One bad fallback byte makes Hugging Face replace the good characters in its run as well.
        if not ("\ufffd" in text and re.search("<0x[0-7].><0x|<0x..><0x[0-9AB]", spelled)):
            yield {"ids": ids}, text


def make_suites(
    reference: TokenizersBackend, passages: Sequence[str], count: int
) -> dict[str, list[Case]]:
    """`count` is the number of generated strings. The other generated suites have a quarter."""
    rng = random.Random(0)
    added = list(reference.added_tokens_encoder)
    fragments = FRAGMENTS + added[:6] + added[-4:]
    strings = ["".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(count)]
    few = count // 4

    def any_text() -> str:
        return rng.choice(rng.choice([passages, strings]))

    settings = {
        "max_length": reference.model_max_length if reference.model_max_length < 1e9 else 0,
        "gives_type_ids": "token_type_ids" in reference("a"),
        "named_tokens": reference.special_tokens_map,
    }
    suites: dict[str, list[Case]] = {
        "Settings": [({}, settings)],
        "Passages": [encoding_case(reference, text, None, None) for text in passages],
        "Strings": [encoding_case(reference, text, None, None) for text in strings],
        "Cut": [
            encoding_case(reference, any_text(), None, rng.randrange(2, 40)) for _ in range(few)
        ],
        "Pairs": [
            encoding_case(reference, any_text(), any_text(), rng.randrange(4, 200))
            for _ in range(few)
        ],
    }
    runs = [wanted["ids"] for _, wanted in suites["Passages"] + suites["Strings"]]
    suites["Decoding"] = [({"ids": ids}, reference.decode(ids)) for ids in runs]
    suites["Random ids"] = list(random_id_cases(reference, rng, few))
    prompt = reference.encode("the") * 2
    shown = reference.decode(prompt)
    suites["After a prompt"] = [
        ({"ids": ids[1:], "prompt": prompt}, reference.decode(prompt + ids[1:])[len(shown) :])
        for ids in runs[:few]
    ]
    return suites


def find_differences(command: Sequence[str], suites: dict[str, list[Case]]) -> dict[str, list[str]]:
    """For each suite, its cases that differ, shortest first."""
    answers = iter(ask(command, [request for cases in suites.values() for request, _ in cases]))
    differences: dict[str, list[str]] = {name: [] for name in suites}
    for name, cases in suites.items():
        for request, wanted in cases:
            answer = next(answers)
            if isinstance(wanted, dict):
                keys = [key for key in wanted if answer[key] != wanted[key]]
                if keys:
                    key = keys[0]
                    differences[name].append(f"{request!a}: {key} {answer[key]}, not {wanted[key]}")
            elif answer != wanted:
                differences[name].append(f"{request!a}: {answer!a}, not {wanted!a}")
        differences[name].sort(key=len)
    return differences


def measure_speeds(
    command: Sequence[str], reference: TokenizersBackend, passages: list[str]
) -> list[float]:
    """In MB/s: ours on one core and on all, and the reference's on all. Each is the best of 3."""
    runs = ask(command, [{"texts": passages}] * 3)
    for run in runs:
        start = time.perf_counter()
        reference(passages)
        run.append(time.perf_counter() - start)
    size = sum(len(text.encode()) for text in passages)
    return [size / 1e6 / min(seconds) for seconds in zip(*runs, strict=True)]


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("tokenizers", nargs="+", help="folders or hub names")
    parser.add_argument("passages", type=Path, help="a JSON Lines file with a `text` on each line")
    parser.add_argument("--strings", type=int, default=10_000, help="how many to generate")
    parser.add_argument("--no-class", action="store_true", help="keep tokenizer.json's own steps")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse_tokens")
    args = parser.parse_args()

    passages = read_passages(args.passages)
    loader = TokenizersBackend if args.no_class else transformers.AutoTokenizer
    transformers.logging.set_verbosity_error()
    print(
        "| Tokenizer | Cases | Different | MB/s, one core | All cores | transformers, all cores |"
    )
    print("| --- |" + " ---: |" * 5)
    total = 0
    for source in args.tokenizers:
        command = [require_program(args.binary), source]
        reference = loader.from_pretrained(source)
        suites = make_suites(reference, passages, args.strings)
        differences = find_differences(command, suites)
        cases, different = (sum(map(len, each.values())) for each in (suites, differences))
        speeds = " | ".join(f"{each:.1f}" for each in measure_speeds(command, reference, passages))
        print(f"| {source} | {cases:,} | {different} | {speeds} |", flush=True)
        for name, lines in differences.items():
            for line in lines[:3]:
                print(f"{name}, one of {len(lines)}: {line}", file=sys.stderr)
        total += different
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
