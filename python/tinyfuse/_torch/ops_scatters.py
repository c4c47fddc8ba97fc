"""ATen's ops that write or add elements at indices. Where an index repeats, the last stays."""

from __future__ import annotations

from collections.abc import Sequence

from .._core import Error
from .._graph import shapes
from .._graph.graph import Operand, Value
from .ops_pointwise import compute
from .ops_shapes import indexed_axes
from .registry import Call, lowers


def _with_an_axis(x: Value) -> Value:
    return shapes.reshape(x, x.shape or [1])


@lowers("index_put _unsafe_index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values = call.value(values)
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype == "bool" and shapes.count_of(values.shape) == 1:
        (axis, mask), value = given[0], shapes.reshape(values, [])
        if accumulate:
            value = x | value if x.dtype == "bool" else x + value
        return shapes.along(mask, axis + mask.rank - 1, x.rank).where(value, x)
    order, first, tensors = indexed_axes(x, indices)
    x = shapes.transpose(x, order)
    x = shapes.put(x, first, tensors, values, from_end=True, accumulate=accumulate)
    return shapes.transpose(x, [order.index(axis) for axis in range(x.rank)])


def _put_slices(x: Value, dim: int, index: Value, slices: Value, **how: bool) -> Value:
    return shapes.put(_with_an_axis(x), dim, [_with_an_axis(index)], slices, **how)


@lowers("index_copy")
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_slices(x, dim, index, source, from_end=False)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(call: Call, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return _put_slices(x, dim, index, call.value(value), from_end=True)


@lowers("index_add")
def index_add(
    call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1
) -> Value:
    if x.dtype == "bool":
        source = source & call.value(alpha)
    elif alpha != 1:
        source = compute(call, lambda source, alpha: source * alpha, source, alpha)
    return _put_slices(x, dim, index, source, from_end=False, accumulate=True)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    call: Call, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Value:
    if reduce not in (None, "add"):
        raise Error(f'it reduces by "{reduce}", and only sums are supported')
    if 0 in index.shape:  # which may then have any rank and type
        return x
    x, index, values = _with_an_axis(x), _with_an_axis(index), call.value(source)
    for axis, size in enumerate(index.shape if values.rank > 0 else ()):
        values = shapes.cut(values, axis, 0, size)
    return shapes.put_along(x, dim, index, values, from_end=False, accumulate=reduce is not None)


@lowers("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(call, x, dim, index, source, "add")


@lowers("scatter_reduce.two")
def scatter_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    table = x if include_self else scatter(call, x, dim, index, 0)
    return scatter(call, table, dim, index, source, "add" if reduce == "sum" else reduce)
