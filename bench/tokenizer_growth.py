"""Measures `tinyfuse tokenize` on 1 MB and 10 MB of texts that do not fall into words.

python3 bench/tokenizer_growth.py openai-community/gpt2
"""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from common import BUILD, require_program
from tables import print_table

# A text is drawn from one of these, whose members are equally long in UTF-8.
ALPHABETS: dict[str, Sequence[str]] = {
    "One letter": "a",
    "Random letters": string.ascii_lowercase,
    "Digits": string.digits,
    "CJK": [chr(code) for code in range(0x4E00, 0x9FA0)],
    "Combining marks": "\u0301\u0323",
    "Spaces": " ",
    "Mixed white space": " \t\r\n",
}
SIZES = [1_000_000, 10_000_000]
PIECE = 100_000


def measure(command: list[str], alphabet: Sequence[str], size: int) -> str:
    """The CPU time and peak memory of one run."""
    rng = random.Random(0)
    with tempfile.TemporaryFile() as text:
        # In pieces, since a child's peak memory starts from its parent's.
        for _ in range(size // PIECE):
            text.write(
                "".join(rng.choices(alphabet, k=PIECE // len(alphabet[0].encode()))).encode()
            )
        text.seek(0)
        child = subprocess.Popen(command, stdin=text, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"error: tinyfuse failed on {size:,} bytes")
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a checkpoint folder or a hub name")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse")
    args = parser.parse_args()

    command = [require_program(args.binary), "tokenize", args.model, "-"]
    print(f"Loading alone: {measure(command, 'a', 0)}")
    rows = [[name, *(measure(command, x, size) for size in SIZES)] for name, x in ALPHABETS.items()]
    print_table("tokenizer", ["Text", "1 MB", "10 MB"], rows)


if __name__ == "__main__":
    main()
