"""tinyfuse.attention: a PyTorch op whose kernel is compiled from a graph, like any other."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch

from .._arrays import FLOATS
from .._core import Error
from .._graph import layers
from .._graph.graph import Extent, Graph
from .program import Layout, Program, Source, key_of, remember
from .tensors import TORCH_TYPES, name_of

_NAMES = ("q", "k", "v", "mask")


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    window: int | None = None,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """As scaled_dot_product_attention, of q[..., heads, queries, size], for inference.

    Query i sees key j if j <= i when `causal`, if |i - j| < `window`, and where a bool `mask` is
    true. A float mask is added to the scores. K and V may have fewer heads, each shared by a group.
    """
    for name, tensor in zip(_NAMES, (q, k, v, q if mask is None else mask), strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    window = None if window is None else operator.index(window)
    return torch.ops.tinyfuse.attention(q, k, v, causal, window, mask, scale)


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> None:
    def refuse(reason: str) -> Error:
        given = zip(_NAMES, [q, k, v] if mask is None else [q, k, v, mask], strict=False)
        kinds = [f"{name} is {x.dtype}{list(x.shape)} on {x.device}" for name, x in given]
        return Error(f"attention: {reason}, but {', '.join(kinds)}")

    if q.dtype not in map(TORCH_TYPES.get, FLOATS) or not q.dtype == k.dtype == v.dtype:
        raise refuse("q, k and v must share one of the types float32, float16 and bfloat16")
    if any(each is not None and each.device != q.device for each in (k, v, mask)):
        raise refuse("the tensors must be on one device")
    if not 2 <= q.ndim == k.ndim == v.ndim:
        raise refuse("q, k and v must each be [..., tokens, size], with as many axes")
    if q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise refuse("q and k must share their last size, and k and v all the others")
    if any(theirs not in (1, own) for own, theirs in zip(q.shape[:-3], k.shape[:-3], strict=True)):
        raise refuse("each leading size of k must be q's or 1")
    if q.ndim > 2 and (k.shape[-3] == 0 or q.shape[-3] % k.shape[-3] != 0):
        raise refuse("the heads of q must be a multiple of k's")
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise refuse("the mask must be bool, float32 or of q's type")
    pairs = zip(reversed(mask.shape), reversed((*q.shape[:-1], k.shape[-2])), strict=False)
    if mask.ndim > q.ndim or any(own not in (1, wanted) for own, wanted in pairs):
        raise refuse("the mask must broadcast to [..., heads, queries, keys]")


def _check_numbers(window: int | None, scale: float | None) -> None:
    if window is not None and not 0 < window < 2**31:
        raise Error(f"attention: window is {window}, but must be from 1 to 2^31 - 1")
    if scale is not None and not math.isfinite(scale):
        raise Error(f"attention: scale is {scale}, but must be finite")


# A tensor as the graph declares it: its type, its layout, and sizes that are fixed or named.
_Kind = tuple[str, Layout, tuple[int | str, ...]]


def _kinds_of(tensors: Sequence[torch.Tensor]) -> tuple[_Kind, ...]:
    """The batch and the lengths are symbols, so a new one compiles nothing."""
    q, k = tensors[:2]
    batch = [f"batch{axis or ''}" for axis in range(q.ndim - 3)]
    queries, keys = ("tokens", "tokens") if q.shape[-2] == k.shape[-2] else ("queries", "keys")
    heads = [None] * (q.ndim > 2)
    names = {"q": (queries, None), "k": (keys, None), "v": (keys, None), "mask": (queries, keys)}
    kinds = []
    for name, tensor in zip(_NAMES, tensors, strict=False):
        symbols = [*batch, *heads, *names[name]][q.ndim - tensor.ndim :]
        layout = Layout.of(tensor.shape, tensor.stride())
        sizes = [
            symbol if symbol and size > 1 else size
            for symbol, size in zip(symbols, tensor.shape, strict=True)
        ]
        # Q and K say what the symbols are, so neither may hide one in a stride of 0.
        tells = name in ("q", "k") and any(symbols[axis] for axis in layout.repeated)
        kinds.append((name_of(tensor.dtype), Layout(layout.order) if tells else layout, (*sizes,)))
    return tuple(kinds)


def _write(kinds: Sequence[_Kind], causal: bool, window: int | None, scale: float | None) -> Source:
    graph = Graph([*_NAMES, "out"])
    graph.scope = "attention"
    named = dict.fromkeys(size for _, _, sizes in kinds for size in sizes if isinstance(size, str))
    symbols: dict[int | str, Extent] = {name: graph.symbol(name, 1) for name in named}
    q, k, v, *mask = (
        layout.declare(graph, name, dtype, tuple(symbols.get(size, size) for size in sizes))  # type: ignore[arg-type]
        for name, (dtype, layout, sizes) in zip(_NAMES, kinds, strict=False)
    )
    out = layers.attention(q, k, v, causal, window, mask[0] if mask else None, scale)
    layouts = {name: layout for name, (_, layout, _) in zip(_NAMES, kinds, strict=False)}
    return Source(*graph.finish({"out": out}), layouts, [Layout(tuple(range(out.rank)))])


_by_kind: dict[object, Program] = {}
_by_shape: dict[object, Program] = {}  # the same ones, found with no checks
_MOST_REMEMBERED = 256


@torch.library.custom_op("tinyfuse::attention", mutates_args=(), device_types=("cpu", "cuda"))
def _run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    window: int | None,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    options = (causal, window, scale)
    seen = (*options, key_of(tensors))
    if (program := _by_shape.get(seen)) is None:
        out = _empty_result(q, k, v, causal, window, mask, scale)
        if out.numel() == 0 or k.shape[-2] == 0:
            return out.zero_()
        kinds = _kinds_of(tensors)
        kind = (*options, q.device, kinds)
        program = _by_kind.get(kind) or Program(
            "attention", _write(kinds, *options), tensors, q.device
        )
        program = remember(_by_kind, kind, program, _MOST_REMEMBERED)
        remember(_by_shape, seen, program, _MOST_REMEMBERED)
    return program(tensors)[0]


@_run.register_fake
def _empty_result(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    window: int | None,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    _check(q, k, v, mask)
    _check_numbers(window, scale)
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _refuse_gradient(*_: object) -> None:
    raise Error("tinyfuse.attention has no backward pass. Train with scaled_dot_product_attention.")


_run.register_autograd(_refuse_gradient)
