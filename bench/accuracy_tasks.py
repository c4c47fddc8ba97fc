"""Checks embed, classify or rerank from text, and exits 1 on a miss.

    python3 bench/accuracy_tasks.py sentence-transformers/all-MiniLM-L6-v2 \\
        lambada_test.jsonl --task embed --device cuda --dtype f32 f16

The reference is sentence-transformers, or for classify transformers' pipeline, in float32 with
eager attention. The relative L2 error must be at most 5e-5 in f32, and in 16 bits at most 1.5 times
the reference's own in that type. The texts are passages, their starts, and a few that must be cut.
"""

import json
import subprocess
import sys
from typing import Any

import sentence_transformers
import torch
import transformers
from torch import Tensor

import checks
from common import read_passages
from peers import DTYPES

QUERY = "Who opened the door, and what did she say?"
Spans = dict[tuple[int, str, int, int], float]


def vary(passages: list[str]) -> list[str]:
    texts = [text[: 10 + at * 37 % 400] if at % 2 else text for at, text in enumerate(passages)]
    return [*texts, " ".join(passages[:12]), "Zoë's café in 北京 has a <pad> and a [SEP] 🙂", "a"]


def reference(command: str, model: str, dtype: str, texts: list[str]) -> Tensor | Spans:
    torch.set_float32_matmul_precision("highest")
    loading: dict[str, Any] = {
        "device": checks.REFERENCE_DEVICE,
        "model_kwargs": {"dtype": DTYPES[dtype], "attn_implementation": "eager"},
    }
    if command == "embed":
        return torch.tensor(
            sentence_transformers.SentenceTransformer(model, **loading).encode(texts)
        )
    if command == "rerank":
        ranker = sentence_transformers.CrossEncoder(model, **loading)
        return torch.tensor(ranker.predict([(QUERY, text) for text in texts]))
    config = transformers.AutoConfig.from_pretrained(model)
    if "ForTokenClassification" in config.architectures[0]:
        tagger = transformers.pipeline("ner", model, aggregation_strategy="simple", **loading)
        return {
            (index, span["entity_group"], span["start"], span["end"]): float(span["score"])
            for index, spans in enumerate(tagger(texts))
            for span in spans
        }
    classifier = transformers.pipeline("text-classification", model, top_k=None, **loading)
    answers = [{x["label"]: x["score"] for x in row} for row in classifier(texts, truncation=True)]
    return torch.tensor([[row[label] for label in config.id2label.values()] for row in answers])


def ours(command: list[str], texts: list[str]) -> Tensor | Spans:
    given = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    printed = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True)
    lines = sorted(map(json.loads, printed.stdout.splitlines()), key=lambda line: line["index"])
    if "spans" in lines[0]:
        return {
            (line["index"], span["label"], span["start"], span["end"]): span["score"]
            for line in lines
            for span in line["spans"]
        }
    if "scores" in lines[0]:
        return torch.tensor([list(line["scores"].values()) for line in lines])
    return torch.tensor([line.get("embedding", line.get("score")) for line in lines])


def error_of(found: Tensor | Spans, wanted: Tensor | Spans) -> float:
    """A span that only one side has counts with a score of 0 on the other."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        spans = sorted(found.keys() | wanted.keys())
        found, wanted = (torch.tensor([x.get(span, 0) for span in spans]) for x in (found, wanted))
    return checks.relative_error(torch.as_tensor(found), torch.as_tensor(wanted))


def main() -> int:
    parser = checks.make_parser(__doc__, "tinyfuse", passages=200)
    parser.add_argument("--task", choices=["embed", "classify", "rerank"], default="embed")
    args = checks.parse(parser)
    texts = vary(read_passages(args.passages)[: args.count])
    words = {"embed": ["-"], "classify": ["-", "--json"], "rerank": [QUERY, "-", "--json"]}
    command = [args.binary, args.task, args.model, *words[args.task], *checks.target_options(args)]
    pytorch = {x: reference(args.task, args.model, x, texts) for x in {"f32", *args.dtype}}
    outcomes = [
        checks.Outcome(
            dtype,
            f"`{args.task}` with {args.model}",
            error_of(ours([*command, "--dtype", dtype], texts), pytorch["f32"]),
            error_of(pytorch[dtype], pytorch["f32"]),
        )
        for dtype in args.dtype
    ]
    return 0 if checks.report(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
