"""Times embedding through Python, beside sentence-transformers and torch.compile.

python3 bench/embedding.py sentence-transformers/all-MiniLM-L6-v2 lambada_test.jsonl

Each text is a stretch of the passages, of 3 to 200 words, most of them short. A GPU works in f16.
A contender first runs on a tenth of them, at each of a peer's batch sizes, and the best is
then timed twice on all.
"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import sentence_transformers
import torch
from torch import Tensor

import tinyfuse
from common import read_passages, script_parser
from tables import figure, print_table, ratio
from turns import await_turn

_T = TypeVar("_T")
QUERY = "Where does the cat sleep?"


def make_texts(passages: list[str], count: int) -> list[str]:
    words = " ".join(passages).split()
    draws = random.Random(1)
    starts = [draws.randrange(len(words)) for _ in range(count)]
    return [" ".join(words[at : at + round(3 * (200 / 3) ** draws.random())]) for at in starts]


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def at_best_batch(
    prepare: Callable[[list[_T], int], Callable[[], object]], items: list[_T], sizes: list[int]
) -> float:
    """The seconds of the call that `prepare` gives for all the items."""
    trials = {size: prepare(items[: len(items) // 10 + 1], size) for size in sizes}
    for trial in trials.values():
        trial()
    best = min(trials, key=lambda size: seconds_of(trials[size]))
    whole = prepare(items, best)
    return min(seconds_of(whole) for _ in range(2))


def sorted_batches(ids: list[list[int]], size: int, device: str) -> list[dict[str, Tensor]]:
    """Padded, and already on the device, which is not timed."""
    rows = [torch.tensor(row) for row in sorted(ids, key=len, reverse=True)]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return [
        {
            "input_ids": pad(rows[at : at + size]).to(device),
            "attention_mask": pad([*map(torch.ones_like, rows[at : at + size])]).to(device),
        }
        for at in range(0, len(rows), size)
    ]


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model", help="a checkpoint folder or a hub name")
    parser.add_argument("passages", type=Path, help="JSON Lines, with a `text` on each line")
    parser.add_argument("--count", type=int, default=100_000, help="of texts")
    parser.add_argument("--batches", type=int, nargs="+", default=[128, 512, 2048], help="of peers")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--no-compile", action="store_true", help="leaves torch.compile out")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    texts = make_texts(read_passages(args.passages), args.count)
    on_gpu = args.device == "cuda"
    ours = tinyfuse.load(args.model, device=args.device, dtype="f16" if on_gpu else None)
    peer = sentence_transformers.SentenceTransformer(args.model, device=args.device)
    peer = peer.half() if on_gpu else peer
    ids = peer.tokenizer(texts, truncation=True, max_length=peer.max_seq_length)["input_ids"]
    compiled = torch.compile(lambda batch: peer(dict(batch))["sentence_embedding"], dynamic=True)

    def compiled_on(rows: list[list[int]], size: int) -> Callable[[], Tensor]:
        batches = sorted_batches(rows, size, args.device)
        return lambda: torch.cat([compiled(batch) for batch in batches]).cpu()

    def embedded(items: list[Any]) -> float:
        return at_best_batch(lambda some, _: partial(ours.embed, some), items, [0])

    rows = []

    def report(work: str, name: str, own: float, theirs: float) -> None:
        times = [f"{1e3 * x:.2f}" if x < 0.01 else figure(1e3 * x) for x in (own, theirs)]
        rows.append([work, *times, ratio(theirs, own), name])

    print(f"{len(texts):,} texts of {sum(map(len, ids)):,} tokens")
    ours.embed(texts[: len(texts) // 10 + 1])
    ours.embed(QUERY)
    if not args.no_compile:
        compiled_on(ids[: len(ids) // 10 + 1], args.batches[0])()
    await_turn()
    best = at_best_batch(
        lambda some, size: partial(peer.encode, some, batch_size=size), texts, args.batches
    )
    report("From text", "sentence-transformers", embedded(texts), best)
    one, peers_one = (
        statistics.median(seconds_of(partial(call, QUERY)) for _ in range(200))
        for call in (ours.embed, peer.encode)
    )
    report("One query", "sentence-transformers", one, peers_one)
    if not args.no_compile:
        report(
            "From ids",
            "torch.compile",
            embedded(ids),
            at_best_batch(compiled_on, ids, args.batches),
        )
    print_table("embedding", ["Work", "tinyfuse", "Peer", "Speed-up", "The peer"], rows)


if __name__ == "__main__":
    main()
