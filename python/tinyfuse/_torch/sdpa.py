"""Keeps PyTorch from choosing a kernel for scaled_dot_product_attention, where that would matter.

A kernel's backward pass can be fed only by that kernel's own forward pass. And for cuDNN, PyTorch
turns a bool mask into a finite fill, under which no tile of keys may be skipped.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from .._core import Error
from . import attention
from .strides import order_of


def _has_bool_mask(call: Node) -> bool:
    mask = call.args[3] if len(call.args) > 3 else call.kwargs.get("attn_mask")
    example = mask.meta.get("example_value") if isinstance(mask, Node) else None
    return isinstance(example, torch.Tensor) and example.dtype == torch.bool


def _own_attention(
    order: Sequence[int],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    q, k, v = map(attention.autocast, (query, key, value))
    mask = None if attn_mask is None else attention.autocast(attn_mask)
    try:
        attention.check(q, k, v, mask)
    except Error:
        is_ours = False
    else:
        is_ours = dropout_p == 0
    if is_ours:
        return torch.ops.tinyfuse.attention_forward(order, q, k, v, is_causal, None, mask, scale)[0]
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@contextlib.contextmanager
def own_attention_in(traced: GraphModule) -> Iterator[None]:
    """Meanwhile, our own op stands in for each such call."""
    theirs = torch.nn.functional.scaled_dot_product_attention
    modules = [each for each in traced.modules() if isinstance(each, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    examples = {node: node.meta.get("example_value") for node in nodes if node.target is theirs}
    # Only PyTorch's own op suits a subclass, or torch.func, which wraps an example.
    orders = {
        node: [*order_of(example)]
        for node, example in examples.items()
        if type(example) is FakeTensor
        and (example.requires_grad or _has_bool_mask(node))
        and not torch._C._functorch.is_functorch_wrapped_tensor(example)
    }
    try:
        for node, order in orders.items():
            node.target, node.args = _own_attention, (order, *node.args)
        for module in modules:
            module.recompile()
        yield
    finally:
        for node in orders:
            node.target, node.args = theirs, node.args[1:]
        for module in modules:
            module.recompile()
