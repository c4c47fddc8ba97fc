"""Searches a few passages: embeddings find the nearest, and a cross-encoder puts those in order.

python examples/embed.py "Where does the cat sleep?"
"""

import sys

import numpy as np

import tinyfuse

PASSAGES = [
    "A cat sits on the mat.",
    "The kitten sleeps in a basket by the stove.",
    "Dogs sleep for about twelve hours a day.",
    "Stocks fell sharply on a grey Monday.",
    "A compiler turns a graph into kernels.",
]
NEAREST = 3


def main() -> None:
    query = sys.argv[1] if len(sys.argv) > 1 else "Where does the cat sleep?"
    embedder = tinyfuse.load("sentence-transformers/all-MiniLM-L6-v2")
    similarities = embedder.embed(PASSAGES) @ embedder.embed(query)  # its vectors have length 1
    nearest = [PASSAGES[at] for at in np.argsort(-similarities)[:NEAREST]]
    for ranked in tinyfuse.load("cross-encoder/ms-marco-MiniLM-L6-v2").rerank(query, nearest):
        print(f"{ranked.score:6.2f}  {nearest[ranked.index]}")


if __name__ == "__main__":
    main()
