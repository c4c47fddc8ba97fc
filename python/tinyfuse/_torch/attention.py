"""tinyfuse.attention: a PyTorch op whose kernels are compiled from graphs, like any others."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from .._arrays import FLOATS
from .._core import Error
from .._graph import shapes
from .._graph.attention import Attention
from .._graph.graph import Extent, Graph, Value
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
    """As scaled_dot_product_attention, of q[..., heads, queries, size].

    Query i sees key j if j <= i when `causal`, if |i - j| < `window`, and where a bool `mask` is
    true. A float mask is added to the scores. K and V may have fewer heads, each shared by a group.
    """
    for name, tensor in zip(_NAMES, (q, k, v, q if mask is None else mask), strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    window = None if window is None else operator.index(window)
    q, k, v = map(autocast, (q, k, v))
    return torch.ops.tinyfuse.attention(q, k, v, causal, window, mask, scale)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """As autocast gives it to a matmul."""
    kind = x.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    is_cast = is_cast and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> None:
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
    if mask.dtype not in (torch.bool, *map(TORCH_TYPES.get, FLOATS)):
        raise refuse("the mask must be bool, float32, float16 or bfloat16")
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


def _kinds_of(tensors: dict[str, torch.Tensor]) -> tuple[_Kind, ...]:
    """The batch and the lengths are symbols, so a new one compiles nothing."""
    q, k = tensors["q"], tensors["k"]
    batch = [f"batch{axis or ''}" for axis in range(q.ndim - 3)]
    queries, keys = ("tokens", "tokens") if q.shape[-2] == k.shape[-2] else ("queries", "keys")
    heads = [None] * (q.ndim > 2)
    names = {"k": (keys, None), "v": (keys, None), "mask": (queries, keys)}
    kinds = []
    for name, tensor in tensors.items():
        symbols = [*batch, *heads, *names.get(name, (queries, None))][q.ndim - tensor.ndim :]
        layout = Layout.of(tensor.shape, tensor.stride())
        sizes = [
            symbol if symbol and size > 1 else size
            for symbol, size in zip(symbols, tensor.shape, strict=True)
        ]
        # Q and K say what the symbols are, so neither may hide one in a stride of 0.
        tells = name in ("q", "k") and any(symbols[axis] for axis in layout.repeated)
        kinds.append((name_of(tensor.dtype), Layout(layout.order) if tells else layout, (*sizes,)))
    return tuple(kinds)


# Of an op: causal, window and scale.
_Options = tuple[bool, int | None, float | None]
# Gives an op's results, each with the order of its axes in memory. It is handed the attention, the
# op's further tensors, and its further settings.
_Writer = Callable[..., list[tuple[Value, Sequence[int]]]]


def _write(
    writer: _Writer, kinds: dict[str, _Kind], options: _Options, settings: tuple[object, ...]
) -> Source:
    graph = Graph([*kinds, *[f"out_{k}" for k in range(len(_NAMES))]])
    graph.scope = "attention"
    named = [size for _, _, sizes in kinds.values() for size in sizes if isinstance(size, str)]
    symbols: dict[int | str, Extent] = {
        name: graph.symbol(name, 1) for name in dict.fromkeys(named)
    }
    values = {
        name: layout.declare(graph, name, dtype, tuple(symbols.get(size, size) for size in sizes))  # type: ignore[arg-type]
        for name, (dtype, layout, sizes) in kinds.items()
    }
    causal, window, scale = options
    q, k, v = (values.pop(name) for name in "qkv")
    whole = Attention(q, k, v, causal, window, values.pop("mask", None), scale)
    results = writer(whole, *values.values(), *settings)
    outputs = {f"out_{k}": shapes.transpose(*result) for k, result in enumerate(results)}
    layouts = {name: layout for name, (_, layout, _) in kinds.items()}
    return Source(*graph.finish(outputs), layouts, [Layout(tuple(order)) for _, order in results])


_by_kind: dict[object, Program] = {}
_by_shape: dict[object, Program] = {}  # the same ones, found with no checks
_MOST_REMEMBERED = 256


def _run(
    writer: _Writer,
    allocate: Callable[[], Sequence[torch.Tensor]],
    arguments: Sequence[Any],
    settings: tuple[object, ...] = (),
    **further: torch.Tensor,
) -> list[torch.Tensor]:
    """`arguments` are those of `attention`. `allocate` checks them, and gives empty results."""
    q, k, v, causal, window, mask, scale = arguments
    tensors = {"q": q, "k": k, "v": v, **further} | ({} if mask is None else {"mask": mask})
    given, options = [*tensors.values()], (causal, window, scale)
    seen = (writer, options, settings, key_of(given))
    if (program := _by_shape.get(seen)) is None:
        results = allocate()
        if 0 in (*q.shape[:-1], *v.shape[-2:]):
            return [each.zero_() for each in results]
        kinds = dict(zip(tensors, _kinds_of(tensors), strict=True))
        kind = (writer, options, settings, q.device, *kinds.values())
        program = _by_kind.get(kind) or Program(
            "attention", _write(writer, kinds, options, settings), given, q.device
        )
        program = remember(_by_kind, kind, program, _MOST_REMEMBERED)
        remember(_by_shape, seen, program, _MOST_REMEMBERED)
    return program(given)


def _empty(shape: Sequence[int], order: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    return torch.empty_permuted(shape, [*order], dtype=like.dtype, device=like.device)


# Each op has a function that checks its arguments and gives empty results, which is all that
# tracing needs, and one that writes its graph. Results have their axes in memory in `order`.

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, bool causal, SymInt? window, Tensor? mask, float? scale"
_library = torch.library.Library("tinyfuse", "DEF")


def _define(schema: str, allocate: Callable[..., object], run: Callable[..., object]) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"tinyfuse::{name}", allocate, lib=_library)
    for device in ("CPU", "CUDA"):
        _library.impl(name, torch._disable_dynamo(run), device)


def _allocate_result(*arguments: Any) -> torch.Tensor:  # noqa: ANN401
    return _allocate_forward(range(arguments[0].ndim), *arguments)[0]


def _write_result(whole: Attention) -> list[tuple[Value, Sequence[int]]]:
    return [(whole.result(), range(whole.q.rank))]


def _run_result(*arguments: object) -> torch.Tensor:
    return _run(_write_result, lambda: [_allocate_result(*arguments)], arguments)[0]


def _allocate_forward(order: Sequence[int], *arguments: Any) -> tuple[torch.Tensor, ...]:  # noqa: ANN401
    q, k, v, _, window, mask, scale = arguments
    check(q, k, v, mask)
    _check_numbers(window, scale)
    log_sums = q.new_empty((*q.shape[:-1], 1), dtype=torch.float32)
    return _empty((*q.shape[:-1], v.shape[-1]), order, q), log_sums


def _write_forward(whole: Attention, order: Sequence[int]) -> list[tuple[Value, Sequence[int]]]:
    result, log_sums = whole.result_and_log_sums()
    return [(result, order), (log_sums, range(log_sums.rank))]


def _run_forward(order: Sequence[int], *arguments: object) -> tuple[torch.Tensor, ...]:
    allocate = partial(_allocate_forward, order, *arguments)
    return tuple(_run(_write_forward, allocate, arguments, (tuple(order),)))


def _orders(wanted: Sequence[bool], order: Sequence[int], mask_axes: int) -> list[Sequence[int]]:
    return [*itertools.compress([order, order, order, range(mask_axes)], wanted)]


def _allocate_backward(*given: Any) -> list[torch.Tensor]:  # noqa: ANN401
    *_, wanted, order, q, k, v, _, _, mask, _ = given
    orders = _orders(wanted, order, 0 if mask is None else mask.ndim)
    pairs = zip(itertools.compress([q, k, v, mask], wanted), orders, strict=True)
    return [_empty(x.shape, axes, x) for x, axes in pairs]


def _write_backward(whole: Attention, *given: Any) -> list[tuple[Value, Sequence[int]]]:  # noqa: ANN401
    incoming, result, log_sums, wanted, order = given
    orders = _orders(wanted, order, 0 if whole.mask is None else whole.mask.rank)
    return [*zip(whole.gradients(incoming, result, log_sums, wanted), orders, strict=True)]


def _run_backward(*given: Any) -> list[torch.Tensor]:  # noqa: ANN401
    incoming, result, log_sums, wanted, order, *arguments = given
    allocate, settings = partial(_allocate_backward, *given), (tuple(wanted), tuple(order))
    further = {"incoming": incoming, "result": result, "log_sums": log_sums}
    return _run(_write_backward, allocate, arguments, settings, **further)


_define(f"attention({_ARGUMENTS}) -> Tensor", _allocate_result, _run_result)
_define(
    f"attention_forward(int[] order, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _allocate_forward,
    _run_forward,
)
_define(
    "attention_backward(Tensor incoming, Tensor result, Tensor log_sums, bool[] wanted, "
    f"int[] order, {_ARGUMENTS}) -> Tensor[]",
    _allocate_backward,
    _run_backward,
)


_USE_BACKWARD = "Use backward() or torch.autograd.grad, or else scaled_dot_product_attention."


def _has_tangent(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


def _choose_op(keys: torch.DispatchKeySet, *arguments: Any) -> torch.Tensor:  # noqa: ANN401
    """Only a call that needs gradients keeps its rows' log-sum-exp."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
        raise Error(f"attention has no forward-mode derivative. {_USE_BACKWARD}")
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        if torch._C._are_functorch_transforms_active():
            raise Error(f"attention cannot be differentiated under torch.func. {_USE_BACKWARD}")
        return torch.ops.tinyfuse.attention_forward([*range(arguments[0].ndim)], *arguments)[0]
    below = keys & torch._C._after_autograd_keyset
    return torch.ops.tinyfuse.attention.default.redispatch(below, *arguments)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:  # noqa: ANN401
    ctx.order, q, k, v, ctx.causal, ctx.window, mask, ctx.scale = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, q, k, v, mask)


def _differentiate(ctx: Any, incoming: torch.Tensor | None, _: object) -> tuple[object, ...]:  # noqa: ANN401
    if incoming is None:
        return (None,) * len(ctx.needs_input_grad)
    result, log_sums, q, k, v, mask = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[position] for position in (1, 2, 3, 6)]
    arguments = (q, k, v, ctx.causal, ctx.window, mask, ctx.scale)
    found = iter(
        torch.ops.tinyfuse.attention_backward(
            incoming, result, log_sums, wanted, ctx.order, *arguments
        )
    )
    return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)


def _refuse_second_order(*_: object) -> None:
    raise Error("tinyfuse.attention has no second derivative.")


_library.impl("attention", _choose_op, "Autograd", with_keyset=True)
torch.library.register_autograd(
    "tinyfuse::attention_forward", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd("tinyfuse::attention_backward", _refuse_second_order, lib=_library)
