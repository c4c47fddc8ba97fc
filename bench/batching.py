"""Checks that batches, replicas and resuming change no result, and how a long run grows."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path
from typing import Any

from common import BUILD, require_program
from prompts import Run, generate, without_end_token, write_prompts

Result = dict[str, Any]
NEAR_TIE = 4e-3


class Trials:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.model = without_end_token(arguments.model, folder)
        self.binary = require_program(arguments.binary)
        self.device = ["--device", arguments.device]
        self.count: int = arguments.count
        self.all = folder / "prompts.jsonl"
        self.names = (folder / f"{number}.jsonl" for number in count())
        write_prompts(self.model, 10 * self.count, self.all, arguments.shrink)

    def command(self, prompts: int, *options: str) -> list[str | Path]:
        """For the first so many. It ends with its output."""
        file = next(self.names)
        with self.all.open() as lines, file.open("w") as first:
            first.writelines(islice(lines, prompts))
        words = ["generate", self.model, "--seed", "1", *options, "--prompts"]
        return [self.binary, *words, file, "-o", next(self.names)]

    def results(self, prompts: int, *options: str) -> list[Result]:
        command = self.command(prompts, *options)
        generate(command)
        return read_results(Path(command[-1]), prompts)

    def alone(self) -> bool:
        """In f32, beside a batch of one, and beside `generate PROMPT` for the first few."""
        f32 = [*self.device, "--dtype", "f32"]
        prompts = max(self.count // 20, 1)
        batched = self.results(prompts, *f32)
        singles = self.results(prompts, *f32, "--batch", "1")
        with self.all.open() as lines:
            for at, line in enumerate(map(json.loads, islice(lines, min(prompts, 5)))):
                words = ["generate", self.model, line["prompt"], "-n", str(line["max_tokens"])]
                singles[at] = json.loads(
                    subprocess.check_output([self.binary, *words, *f32, "--json"])
                )
        gaps = [
            gap
            for pair in zip(batched, singles, strict=True)
            if (gap := parting(*pair)) is not None
        ]
        widest = max(gaps, default=0)
        print(f"alone: {len(gaps)} of {prompts} texts part, at gaps of up to {widest:.1e}")
        return widest <= NEAR_TIE

    def replicas(self) -> bool:
        prompts = max(self.count // 5, 1)
        equal = []
        for options in [], ["--top-k", "50"], ["--batch", "8"]:
            one, two = (self.results(prompts, *options, "--devices", each) for each in ("0", "0,0"))
            equal.append(sum(a == b for a, b in zip(one, two, strict=True)))
            kind = " ".join(options) or "greedy"
            print(f"replicas, {kind}: {equal[-1]} of {prompts} have the same bits")
        return min(equal) == prompts

    def growth(self) -> bool:
        runs: list[Run] = []
        for prompts in self.count, 10 * self.count:
            runs.append(run := generate(self.command(prompts, *self.device)))
            print(f"growth: {prompts} take {run.seconds:.2f} s in {run.host_megabytes:.0f} MB")
        few, many = runs
        return many.seconds < 11 * few.seconds and many.host_megabytes < 1.1 * few.host_megabytes

    def kill(self) -> bool:
        expected = self.results(self.count, *self.device, "--top-k", "50")
        command = self.command(self.count, *self.device, "--top-k", "50", "--resume")
        output = Path(command[-1])
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and count_lines(output) < self.count // 3:
                time.sleep(0.05)
            process.kill()
        kept = count_lines(output)
        generate(command)
        resumed = read_results(output, self.count)
        same = sum(a["tokens"] == b["tokens"] for a, b in zip(resumed, expected, strict=True))
        print(f"kill: after {kept} of {self.count}. Each is there once, {same} as in a whole run.")
        return 0 < kept < self.count == same


def count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def read_results(path: Path, prompts: int) -> list[Result]:
    results = sorted(
        map(json.loads, path.read_bytes().splitlines()), key=lambda each: each["index"]
    )
    if [each["index"] for each in results] != list(range(prompts)):
        sys.exit("error: a prompt is missing from the results, or is there twice")
    return results


def parting(a: Result, b: Result) -> float | None:
    """The gap in log-probability between the first tokens that differ."""
    for at, (one, other) in enumerate(zip(a["tokens"], b["tokens"], strict=True)):
        if one != other:
            return float(abs(a["logprobs"][at] - b["logprobs"][at]))
    return None


def main() -> None:
    checks = ["alone", "replicas", "growth", "kill"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint folder")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a trial")
    parser.add_argument("--binary", type=Path, default=BUILD / "tinyfuse")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(arguments, Path(folder))
        failed = [name for name in arguments.only if not getattr(trials, name)()]
    if failed:
        sys.exit(f"error: these checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
