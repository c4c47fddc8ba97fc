"""The Python package, with a model that stays loaded."""

from functools import cache, partial
from pathlib import Path

import tinyfuse
from interfaces.work import QUERY, Call, Work


@cache
def loaded(model: Path, device: str) -> tinyfuse.Model:
    return tinyfuse.load(model, device=device, dtype="f16")


def generate(work: Work) -> Call:
    model, texts = loaded(work.model, work.device), work.texts()
    if len(texts) == 1:
        return partial(model.generate, texts[0], max_tokens=work.size.new, temperature=1, seed=1)
    return partial(model.generate, texts, max_tokens=work.size.new, temperature=1, seed=1)


def chat(work: Work) -> Call:
    model, texts = loaded(work.model, work.device), work.texts()

    def converse() -> None:
        messages = []
        for text in texts:
            messages.append({"role": "user", "content": text})
            reply = model.generate(messages=messages, max_tokens=work.size.new, temperature=1)
            messages.append({"role": "assistant", "content": reply.text})

    return converse


def score(work: Work) -> Call:
    return partial(loaded(work.model, work.device).score, work.texts())


def embed(work: Work) -> Call:
    return partial(loaded(work.model, work.device).embed, work.texts())


def classify(work: Work) -> Call:
    return partial(loaded(work.model, work.device).classify, work.texts())


def rerank(work: Work) -> Call:
    return partial(loaded(work.model, work.device).rerank, QUERY, work.texts())


def run(work: Work) -> Call:
    """On NumPy arrays, so with the copies to the GPU and back."""
    return partial(loaded(work.model, work.device), work.batch())


def attention(work: Work) -> Call:
    from interfaces.in_pytorch import attend

    return attend(work, partial(tinyfuse.attention, causal=True))


def load(work: Work) -> Call:
    return lambda: tinyfuse.load(work.model, device=work.device).generate(QUERY, max_tokens=1)
