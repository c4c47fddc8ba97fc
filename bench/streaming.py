"""Times `tinyfuse generate` as a reader of its output sees it, beside the kernel's own rate.

    python3 bench/streaming.py openai-community/gpt2

The time runs from the first new token to the last, as they come through a pipe. The kernel's is
the mean over evenly spaced contexts of the same text.
"""

import json
import os
import statistics
import subprocess
import sys
import time

from common import BUILD, PROMPT, require_program, script_parser

TOKENS = 900
CONTEXTS = range(38, TOKENS, 50)  # A case is the 16 positions before its context.
RUNS = 3


def microseconds_through_a_pipe(command: list[str]) -> float:
    arrivals = []
    received = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.stdout and (part := os.read(process.stdout.fileno(), 1 << 16)):
            received += len(part)
            if received > len(PROMPT):
                arrivals.append((time.monotonic(), part))
    if process.returncode != 0:
        sys.exit(f"error: {command[0]} ended with status {process.returncode}")
    # The command ends its last line only after it has freed the GPU.
    if arrivals[-1][1] == b"\n":
        arrivals.pop()
    return (arrivals[-1][0] - arrivals[0][0]) * 1e6 / (TOKENS - 1)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model", help="a checkpoint folder or a hub name")
    args = parser.parse_args()
    command = [require_program(BUILD / "tinyfuse"), "generate", args.model, PROMPT]
    command += ["-n", str(TOKENS), "--device", "cuda", "--speculate", "off"]

    # This also fills the kernel cache.
    made = len(json.loads(subprocess.check_output([*command, "--json"]))["tokens"])
    if made < TOKENS:
        sys.exit(f"error: the text ends after {made} tokens, and {TOKENS} are needed")
    seen = statistics.median(microseconds_through_a_pipe(command) for _ in range(RUNS))
    cases = [f"decode-1x{context}" for context in CONTEXTS]
    lines = subprocess.check_output([require_program(BUILD / "tinyfuse_time"), args.model, *cases])
    kernel = statistics.mean(json.loads(line)["microseconds"] for line in lines.splitlines())
    print(f"{seen:.1f} us a token through a pipe, {kernel:.1f} us in the kernel")


if __name__ == "__main__":
    main()
