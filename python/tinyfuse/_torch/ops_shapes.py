"""ATen's ops that make, copy, move and index elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._arrays import FLOATS, INTEGERS
from .._core import Error, larger
from .._graph import shapes
from .._graph.graph import Extent, Operand, Value
from .registry import Call, lowers

# Options of layout and memory change no value, so these take any.


@lowers("alias clone detach lift_fresh_copy _to_copy prims.convert_element_type prims.copy_strided")
def same(call: Call, x: Value, *_: object, **__: object) -> Value:
    return call.value(x)


@lowers("copy")
def copy(call: Call, _: Value, source: Operand, non_blocking: bool = False) -> Value:
    return shapes.broadcast(call.value(source), call.shape)


@lowers("scalar_tensor")
def scalar(call: Call, number: Operand, **_: object) -> Value:
    return call.value(number)


@lowers("full full_like fill.Scalar")
def full(call: Call, _: object, number: Operand, **__: object) -> Value:
    return shapes.broadcast(call.value(number), call.shape)


@lowers("empty.memory_format empty_like empty_strided empty_permuted")
def empty(call: Call, *_: object, **__: object) -> Value:
    return full(call, None, 0)


@lowers("arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand = 1, **_: object) -> Value:
    dtype = "f32" if call.dtype in FLOATS else call.dtype
    numbers = call.graph.iota(call.shape[0]).cast(dtype)
    numbers = numbers if step == 1 else numbers * call.value(step, dtype)
    return call.value(numbers if start == 0 and step == 1 else numbers + call.value(start, dtype))


@lowers("prims.iota")
def iota(call: Call, length: Extent, *, start: Extent, step: Extent, **_: object) -> Value:
    return arange(call, start, 0, step)


@lowers("eye eye.m")
def eye(call: Call, *_: object, **__: object) -> Value:
    return call.value(shapes.distances(call.graph, *call.shape).op("eq", 0))


@lowers("view _unsafe_view reshape unsqueeze")
def reshape(call: Call, x: Value, *_: object) -> Value:
    return shapes.reshape(x, call.shape)


def squeezed_sizes(shape: Sequence[Any], dim: int | Sequence[int] | None = None) -> list[Any]:
    """Those that a squeeze drops if they are 1."""
    axes = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    return [shape[axis] for axis in axes if shape]


@lowers("squeeze squeeze.dim squeeze.dims")
def squeeze(call: Call, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    for size in squeezed_sizes(x.shape, dim):
        if not isinstance(size, int):
            reason = f"squeeze was traced where {size} is not 1"
            call.graph.require(larger(size - 2, -size), reason)
    return shapes.reshape(x, call.shape)


@lowers("expand")
def expand(call: Call, x: Value, *_: object, implicit: bool = False) -> Value:
    return shapes.broadcast(x, call.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, shape: object, axes: Sequence[int]) -> Value:
    own = dict(zip(axes, x.shape, strict=True))
    return expand(call, shapes.reshape(x, [own.get(k, 1) for k in range(len(call.shape))]))


@lowers("permute")
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return shapes.transpose(x, dims)


@lowers("slice.Tensor")
def cut(
    call: Call,
    x: Value,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> Value:
    return shapes.cut(x, dim, start, end, step)


@lowers("select.int")
def select(call: Call, x: Value, dim: int, index: Extent) -> Value:
    return shapes.select(x, dim, index)


@lowers("split_with_sizes")
def split(call: Call, x: Value, split_sizes: Sequence[Extent], dim: int = 0) -> list[Value]:
    return shapes.split(x, dim, split_sizes)


@lowers("cat")
def concat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may stand beside tensors of any rank.
    parts = [call.value(each) for each in tensors if each.shape != (0,)]
    return shapes.concat(parts, dim) if parts else full(call, None, 0)


@lowers("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[Extent]) -> Value:
    return shapes.tile(shapes.reshape(x, (*[1] * (len(repeats) - x.rank), *x.shape)), repeats)


@lowers("flip prims.rev")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims if x.rank > 0 else ():
        x = shapes.cut(x, axis, step=-1)
    return x


@lowers("constant_pad_nd")
def pad(call: Call, x: Value, pad: Sequence[Extent], value: Operand = 0) -> Value:
    for k in range(len(pad) // 2):
        x = shapes.pad(x, -1 - k, pad[2 * k], pad[2 * k + 1], call.value(value))
    return x


@lowers("slice_scatter")
def slice_scatter(
    call: Call,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> Value:
    first = shapes.cut(x, dim, None, start or 0).shape[dim]
    count, part = part.shape[dim], call.value(part)
    if step == 1 or count == 0:
        around = shapes.cut(x, dim, None, first), shapes.cut(x, dim, first + count)
        return shapes.concat([around[0], part, around[1]], dim)
    offset = call.graph.iota(x.shape[dim]) - first
    is_hit = (offset >= 0) & (offset < count * step) & offset.op("mod", step).op("eq", 0)
    spread = shapes.take(part, dim, [is_hit.where(offset / step, 0)], from_end=False)
    return shapes.along(is_hit, dim, x.rank).where(spread, x)


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x = x if x.rank > 0 else shapes.reshape(x, [1])
    return shapes.take(x, dim, [index], from_end=False)


@lowers("embedding")
def embedding(call: Call, weight: Value, indices: Value, *_: object) -> Value:
    return index_select(call, weight, 0, indices)


@lowers("gather")
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = (each if each.rank > 0 else shapes.reshape(each, [1]) for each in (x, index))
    return shapes.take_along(x, dim, index, from_end=False)


@lowers("take")
def take(call: Call, x: Value, index: Value) -> Value:
    return shapes.take(shapes.reshape(x, [shapes.count_of(x.shape)]), 0, [index], from_end=True)


def indexed_axes(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], int, list[Value]]:
    """An order of the axes that makes neighbours of those that are indexed, where they then begin,
    and their indices."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype not in INTEGERS for each in given.values()):
        raise Error("indexing by a mask gives a size that depends on its values")
    if max(given) - min(given) < len(given):
        return list(range(x.rank)), min(given), list(given.values())
    others = [axis for axis in range(x.rank) if axis not in given]
    return [*given, *others], 0, list(given.values())


@lowers("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    order, first, tensors = indexed_axes(x, indices)
    return shapes.take(shapes.transpose(x, order), first, tensors, from_end=True)
