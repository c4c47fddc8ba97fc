"""The features that go through PyTorch, for any compiler. Each call waits for the GPU."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from interfaces.work import Call, Work

Compiler = Callable[[Any], Any]
ROWS = 16  # that `generate` takes at once


def waited_for(work: Work, call: Call) -> Call:
    if work.device == "cpu":
        return call
    torch.cuda.synchronize()
    return lambda: (call(), torch.cuda.synchronize())


def batch_of(work: Work) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(each, device=work.device) for name, each in work.batch().items()}


@cache
def compiled(
    kind: str, folder: Path, device: str, dtype: torch.dtype, compiler: Compiler
) -> torch.nn.Module:
    model = getattr(transformers, kind).from_pretrained(folder, dtype=dtype).to(device)
    model.forward = compiler(model.forward)
    return model


def generate(compiler: Compiler, work: Work) -> Call:
    """transformers' own loop, with a static cache. Prompts are padded to one length."""
    model = compiled("AutoModelForCausalLM", work.model, work.device, torch.float16, compiler)
    ids, length = work.ids(), 2 * work.size.words[1]
    padded = torch.tensor([([0] * length + row)[-length:] for row in ids], device=work.device)
    options: dict[str, object] = {"do_sample": True, "top_k": 0, "max_new_tokens": work.size.new}
    options |= {"pad_token_id": 0, "cache_implementation": "static", "disable_compile": True}
    return waited_for(
        work,
        lambda: [
            model.generate(rows, attention_mask=(rows != 0).long(), **options)
            for rows in padded.split(ROWS)
        ],
    )


def run(compiler: Compiler, work: Work) -> Call:
    model = compiled("AutoModel", work.model, work.device, torch.float16, compiler)
    return waited_for(work, partial(torch.no_grad()(model), **batch_of(work)))


def attend(work: Work, function: Callable[..., object]) -> Call:
    shape = (3, work.size.count, 14, work.size.words[0], 96)
    q, k, v = (each.clone() for each in torch.randn(shape, device=work.device).half())
    return waited_for(work, partial(function, q, k, v))


def causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@cache
def optimizer_of(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def training(compiler: Compiler, work: Work) -> Call:
    """A step under bf16 autocast, with no dropout."""
    kind = "AutoModelForSequenceClassification"
    model = compiled(kind, work.model, work.device, torch.float32, compiler)
    batch = batch_of(work)
    labels = batch["input_ids"][:, 0] % 5

    def step() -> None:
        with torch.autocast(work.device, torch.bfloat16):
            loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer_of(model).step()
        optimizer_of(model).zero_grad()

    return waited_for(work, step)
