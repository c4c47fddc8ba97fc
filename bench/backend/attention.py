"""tinyfuse.attention beside scaled_dot_product_attention, on shapes that `run.py` does not time."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend.case import Case, Settings


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    groups: int
    queries: int
    keys: int
    size: int
    mask: str = ""  # "causal", "bias" or "padding"


SHAPES = {
    "one-query": Shape(32, 32, 8, 1, 8192, 128),
    "bias": Shape(8, 12, 12, 1024, 1024, 64, "bias"),
    "head-256": Shape(2, 8, 8, 4096, 4096, 256, "causal"),
    "padding": Shape(64, 12, 12, 512, 512, 64, "padding"),
    "short": Shape(512, 12, 12, 48, 48, 64),
}


def make_inputs(shape: Shape) -> dict[str, Tensor]:
    """The batch shares a bias. Each text is padded from half its length or more."""
    normal = partial(torch.randn, dtype=torch.float16)
    inputs = {"q": normal(shape.batch, shape.heads, shape.queries, shape.size)}
    inputs |= {name: normal(shape.batch, shape.groups, shape.keys, shape.size) for name in "kv"}
    if shape.mask == "bias":
        inputs["mask"] = normal(1, shape.heads, shape.queries, shape.keys)
    if shape.mask == "padding":
        lengths = torch.randint(shape.keys // 2, shape.keys + 1, (shape.batch, 1, 1, 1))
        inputs["mask"] = torch.arange(shape.keys) < lengths
    return inputs


def case_of(name: str, shape: Shape) -> Case:
    is_causal, is_grouped = shape.mask == "causal", shape.heads != shape.groups

    def theirs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped
        )

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        import tinyfuse

        return tinyfuse.attention(q, k, v, causal=is_causal, mask=mask)

    sizes = f"{shape.batch}x{shape.heads}x{shape.queries}x{shape.size}, {shape.keys} keys"
    return Case(name, "f16", sizes, lambda: theirs, partial(make_inputs, shape), op=ours)


def cases(settings: Settings) -> list[Case]:
    def tiny(shape: Shape) -> Shape:
        return replace(shape, batch=2, queries=min(shape.queries, 16), keys=16)

    return [case_of(name, tiny(x) if settings.is_tiny else x) for name, x in SHAPES.items()]
