"""Checks the perplexity of 8-bit weights or an FP8 cache against float32, and exits 1 on a miss.

    python3 bench/perplexity.py openai-community/gpt2 lambada_test.jsonl --device cuda

Every token of each passage goes through a decode step, and then through `tinyfuse score`, whose
many rows take other kernels. Both perplexities must be within 1%, or with fp8 weights 2%.
"""

import contextlib
import json
import math
import subprocess
import sys

import torch
import transformers

from accuracy import Tinyfuse, divergence, log_probabilities
from checks import REFERENCE_DEVICE, load_pytorch, make_parser, parse, target_options
from common import BUILD, read_passages
from tables import print_table

BOUNDS = {"int8": 0.01, "fp8": 0.02}
CACHE_BOUND = 0.01
LONGEST = 1024


def mean_scored(options: list[str], texts: list[str]) -> float:
    """The mean log-probability of a token."""
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    command = [str(BUILD / "tinyfuse"), "score", options[0], "-", "--json", *options[1:]]
    output = subprocess.check_output(command, input=lines, text=True)
    results = [json.loads(line) for line in output.splitlines()]
    return float(sum(each["logprob"] for each in results) / sum(each["count"] for each in results))


def main() -> int:
    parser = make_parser(__doc__, "tinyfuse_logits", passages=200, dtype="f16")
    parser.add_argument("--quantize", choices=BOUNDS, help="default: int8, unless --cache-dtype")
    parser.add_argument("--cache-dtype", choices=["fp8"])
    args = parse(parser)
    if args.device != "cuda" or len(args.dtype) != 1:
        parser.error("this needs --device cuda, and takes one --dtype")
    quantize = args.quantize or (None if args.cache_dtype else "int8")
    lossy = ["--quantize", quantize] if quantize else []
    lossy += ["--cache-dtype", args.cache_dtype] if args.cache_dtype else []
    bound = (BOUNDS[quantize] if quantize else 0) + (CACHE_BOUND if args.cache_dtype else 0)
    vocabulary = transformers.AutoConfig.from_pretrained(args.model).vocab_size
    command = [args.binary, args.model, *target_options(args), "--max-context", str(LONGEST)]
    command += ["--dtype", args.dtype[0], *lossy]
    texts = read_passages(args.passages)[: args.count]
    totals = torch.zeros(3, dtype=torch.float64, device=REFERENCE_DEVICE)
    count = 0
    with contextlib.ExitStack() as stack, torch.inference_mode():
        ours = Tinyfuse(command, vocabulary, stack)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = load_pytorch(transformers.AutoModelForCausalLM, args.model, "f32")
        for text in texts:
            ids = tokenizer.encode(text)[:LONGEST]
            if len(ids) < 2:
                continue
            steps = [ours.ask("append" if i else "start", [ids[i]]) for i in range(len(ids) - 1)]
            result = log_probabilities(torch.cat(steps).to(REFERENCE_DEVICE))
            given = torch.tensor([ids], device=REFERENCE_DEVICE)
            reference = log_probabilities(model(given, use_cache=False).logits[0, :-1])
            chosen = [each.gather(1, given[0, 1:, None]).sum() for each in (result, reference)]
            totals += torch.stack([*chosen, divergence(reference, result)])
            count += len(steps)
    if count == 0:
        sys.exit(f"error: {args.passages}: no passage has two tokens")
    mean_ours, mean_reference, kl = (totals / count).tolist()
    print(f"{count:,} tokens. The mean KL of those decoded is {kl:.1e}.")
    changes = [
        math.exp(mean_reference - x) - 1 for x in (mean_ours, mean_scored(command[1:], texts))
    ]
    row = [args.model, f"`{' '.join(lossy)}`", f"{math.exp(-mean_reference):.2f}"]
    head = ["Model", "Option", "Perplexity in float32", "Decoded", "Scored"]
    print_table("perplexity", head, [[*row, *(f"{change:+.2%}" for change in changes)]])
    return 0 if all(abs(change) <= bound for change in changes) else 1


if __name__ == "__main__":
    sys.exit(main())
