"""Checks an encoder against transformers, on padded batches of real text, and exits 1 on a miss.

    python3 bench/accuracy_encoder.py sentence-transformers/all-MiniLM-L6-v2 lambada_test.jsonl \\
        --device cuda --dtype f32 f16

The reference is float32 with eager attention. The relative L2 error of last_hidden_state must be at
most 5e-5 in f32, and in 16 bits at most 1.5 times PyTorch's own in that type.
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from torch import Tensor

import checks
from common import read_passages


def make_batch(
    passages: list[list[int]], context: int
) -> tuple[dict[str, Tensor], dict[str, slice]]:
    """The passages, padded on the right, then a row for each other kind of mask; and their rows."""
    count = len(passages)
    length = min(context, max(map(len, passages)) + 1)
    ids = torch.zeros(count + 4, length, dtype=torch.int64)
    mask = torch.zeros_like(ids)
    for row, passage in enumerate(passages):
        ids[row, : len(passage)] = torch.tensor(passage[:length])
        mask[row, : len(passage)] = 1
    ids[count:] = torch.tensor((passages[0] * length)[:length])
    places = torch.arange(length)
    masks = {
        "no padding": places >= 0,
        "one token at the end": places == length - 1,
        "holes": places % 3 != 0,
        "all padding": places < 0,
    }
    rows = {f"{count} passages, padded to {length}": slice(0, count)}
    for row, (name, kept) in enumerate(masks.items(), count):
        mask[row] = kept
        rows[name] = slice(row, row + 1)
    types = (places >= length // 2).long().expand_as(ids).contiguous()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}, rows


def encode(model: str, dtype: str, inputs: dict[str, Tensor]) -> Tensor:
    loaded = checks.load_pytorch(transformers.AutoModel, model, dtype)
    moved = {name: tensor.to(checks.REFERENCE_DEVICE) for name, tensor in inputs.items()}
    with torch.inference_mode():
        return loaded(**moved).last_hidden_state


def main() -> int:
    args = checks.parse(checks.make_parser(__doc__, "tinyfuse", passages=200))
    texts = read_passages(args.passages)[: args.count]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    context = transformers.AutoConfig.from_pretrained(args.model).max_position_embeddings
    inputs, rows = make_batch([tokenizer.encode(text) for text in texts], context)

    command = [args.binary, "run", args.model, *checks.target_options(args)]
    with ThreadPoolExecutor() as pool:
        runs = {
            dtype: pool.submit(checks.run_tinyfuse, [*command, "--dtype", dtype], inputs)
            for dtype in args.dtype
        }
        pytorch = {dtype: encode(args.model, dtype, inputs) for dtype in {"f32", *args.dtype}}
    outcomes = []
    for dtype, run in runs.items():
        outputs = run.result()
        for name, part in rows.items():
            reference = pytorch["f32"][part]
            error = math.nan
            if outputs:
                error = checks.relative_error(outputs["last_hidden_state"][part], reference)
            theirs = checks.relative_error(pytorch[dtype][part], reference)
            outcomes.append(checks.Outcome(dtype, name, error, theirs))
    return 0 if checks.report(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
