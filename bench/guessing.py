"""Times requests with `speculate="auto"` beside `"off"`, on real weights, one at a time.

    python3 bench/guessing.py HuggingFaceTB/SmolLM2-360M-Instruct [--temperature 0.7]

The requests are in guessing_requests.py. A time runs from an answer's first text to its end, and is
the least of `--runs`, after one that compiles the kernels. The two settings' answers may part at a
near tie, so each is timed for a token, and the widest gap at which any parted is given.
"""

import time
from dataclasses import dataclass

import tinyfuse
from common import script_parser
from guessing_requests import REQUESTS
from tables import print_table
from turns import await_turn


@dataclass
class Timed:
    answer: tinyfuse.Completion
    seconds: float

    @property
    def tokens(self) -> int:
        """Those after the first, with an end token."""
        return len(self.answer.tokens) - (self.answer.stop_reason != "end_token")


def time_answer(model: tinyfuse.Model, request: str, tokens: int, temperature: float) -> Timed:
    began: list[float] = []

    def note_start(_: str) -> None:
        if not began:
            began.append(time.perf_counter())

    answer = model.generate(
        messages=[{"role": "user", "content": request}],
        max_tokens=tokens,
        temperature=temperature,
        seed=1,
        on_text=note_start,
    )
    return Timed(answer, time.perf_counter() - began[0] if began else 0.0)


def rate(answers: list[Timed]) -> float:
    return sum(each.tokens for each in answers) / sum(each.seconds for each in answers)


def parting_gap(a: tinyfuse.Completion, b: tinyfuse.Completion) -> float:
    """Between the log-probabilities of the first tokens that differ."""
    pairs = zip(a.tokens, b.tokens, a.logprobs, b.logprobs, strict=False)
    return next((abs(p - q) for x, y, p, q in pairs if x != y), 0.0)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model", help="a checkpoint folder or a hub name, with a chat template")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=200, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--runs", type=int, default=3, help="0 times the first")
    args = parser.parse_args()
    guessing = tinyfuse.load(args.model, device=args.device, speculate="auto")
    plain = tinyfuse.load(args.model, device=args.device, speculate="off")

    def fastest(model: tinyfuse.Model, request: str) -> Timed:
        runs = [
            time_answer(model, request, args.tokens, args.temperature) for _ in range(args.runs + 1)
        ]
        return min(runs[1:] or runs, key=lambda each: each.seconds)

    for requests in REQUESTS.values():
        for model in (guessing, plain):
            time_answer(model, requests[0], args.tokens, args.temperature)
    await_turn()
    rows = []
    for kind, requests in REQUESTS.items():
        pairs = [(fastest(guessing, each), fastest(plain, each)) for each in requests]
        pairs = [(a, b) for a, b in pairs if a.tokens > 0 and b.tokens > 0]
        auto, off = [a for a, _ in pairs], [b for _, b in pairs]
        tokens = sum(each.tokens for each in auto)
        kept = sum(each.answer.kept_guesses for each in auto)
        guessed = sum(each.answer.guessed_tokens for each in auto)
        worst = min(rate([a]) / rate([b]) for a, b in pairs)
        same = sum(a.answer.tokens == b.answer.tokens for a, b in pairs)
        gap = max(parting_gap(a.answer, b.answer) for a, b in pairs)
        print(f"{kind}: {kept} of {guessed} guesses were kept, and the widest gap is {gap:.4f}")
        rates = [f"{rate(auto):,.0f}", f"{rate(off):,.0f}", f"{rate(auto) / rate(off):.2f}x"]
        steps = f"{tokens / (tokens - kept):.2f}"
        rows.append([kind.capitalize(), steps, *rates, f"{worst:.2f}x", f"{same} of {len(pairs)}"])
    head = ["Requests", "Tokens a step", "Tokens a second", "Without", "Speed-up"]
    print_table("guessing", [*head, "Of the worst request", "Same text"], rows)


if __name__ == "__main__":
    main()
