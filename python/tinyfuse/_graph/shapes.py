"""Ops that move elements, in terms of the graph format's. Axes may be negative."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul

from .._core import Error, larger, provably_le
from .graph import Extent, Graph, Number, Value


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def count_of(shape: Sequence[Extent]) -> Extent:
    return reduce(mul, shape, 1)


def reshape(x: Value, shape: Sequence[Extent]) -> Value:
    source = x if x.reshaped is None else x.reshaped
    for each in (x, source):
        if each.shape == tuple(shape):
            return each
    result = source.op("reshape", shape=shape)
    result.reshaped = source
    return result


def assume(x: Value, shape: Sequence[Extent]) -> Value:
    """Takes each size of `x` that is a symbol to be the one that it meets in `shape`, from the
    last axis, unless that is 1."""
    for axis in range(-min(x.rank, len(shape)), 0):
        x = x if shape[axis] == 1 else x.graph.assume(x, axis, shape[axis])
    return x


def broadcast(x: Value, shape: Sequence[Extent]) -> Value:
    return x if tuple(shape) == x.shape else assume(x, shape).op("broadcast", shape=shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = [axis_of(axis, x.rank) for axis in order]
    return x if order == list(range(x.rank)) else x.op("transpose", perm=order)


def swap(x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    order[axis_of(first, x.rank)], order[axis_of(second, x.rank)] = second, first
    return transpose(x, order)


def unsqueeze(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = {axis_of(axis, x.rank) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(x: Value, axis: int, rank: int) -> Value:
    """Shaped to broadcast with a tensor of this rank, with its own last axis at `axis`."""
    return reshape(x, (*x.shape, *[1] * (rank - 1 - axis_of(axis, rank))))


def cut(
    x: Value,
    axis: int,
    start: Extent | None = None,
    stop: Extent | None = None,
    step: Extent = 1,
) -> Value:
    """A slice, as in Python."""
    axis = axis_of(axis, x.rank)
    if step == 1 and start in (None, 0) and (stop is None or provably_le(x.shape[axis], stop)):
        return x
    ends = {"start": start, "stop": stop, "step": None if step == 1 else step}
    return x.op("slice", axis=axis, **{key: end for key, end in ends.items() if end is not None})


def select(x: Value, axis: int, index: Extent) -> Value:
    """One position of an axis, which the result lacks."""
    if provably_le(index, -1):
        index += x.shape[axis_of(axis, x.rank)]
    elif not provably_le(0, index):
        return x.op("gather", index, axis=axis, from_end=True)
    x.graph.require(index, f"the index of axis {axis} is out of range")
    return squeeze(cut(x, axis, index, index + 1), [axis])


def _shape_of_grid(x: Value, axis: int, indices: Sequence[Value]) -> list[Extent] | None:
    """That of the indices together, if all provably fit and each varies only along later axes than
    those before it, as in `mask[rows[:, None], columns]`. They can then be taken in turn, which
    needs no product of sizes."""
    shape: list[Extent] = [1] * max(index.rank for index in indices)
    last = -len(shape) - 1
    for index, size in zip(indices, x.shape[axis:], strict=False):
        varying = [k for k in range(-index.rank, 0) if index.shape[k] != 1]
        if any(k <= last for k in varying) or not x.graph.is_within(index, 0, size - 1):
            return None
        for last in varying:
            shape[last] = index.shape[last]
    return shape


def _take_line(x: Value, axis: int, line: Value) -> Value:
    """The range of the whole axis takes nothing. The compiler would keep a gather for it if the
    size has no bound."""
    graph, size = x.graph, x.shape[axis]
    if line.shape == (size,) and graph.is_within(line - graph.iota(size).cast(line.dtype), 0, 0):
        return x
    return x.op("gather", line, axis=axis, from_end=False)


def split(x: Value, axis: int, sizes: Sequence[Extent]) -> list[Value]:
    parts = []
    start: Extent = 0
    for size in sizes:
        parts.append(cut(x, axis, start, start + size))
        start += size
    return parts


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].op("concat", *parts[1:], axis=axis)


def full(graph: Graph, shape: Sequence[Extent], number: Number, dtype: str) -> Value:
    return broadcast(graph.scalar(number, dtype), shape)


def pad(x: Value, axis: int, before: Extent, after: Extent, fill: Value) -> Value:
    """`fill` is a scalar. A negative amount takes elements away."""
    axis = axis_of(axis, x.rank)

    def border(size: Extent) -> list[Value]:
        shape = (*x.shape[:axis], larger(size, 0), *x.shape[axis + 1 :])
        return [] if provably_le(size, 0) else [broadcast(fill, shape)]

    padded = concat([*border(before), x, *border(after)], axis)
    return cut(padded, axis, larger(-before, 0), padded.shape[axis] - larger(-after, 0))


def tile(x: Value, repeats: Sequence[Extent]) -> Value:
    """One count for each axis."""
    pairs = list(zip(repeats, x.shape, strict=True))
    apart = reshape(x, [size for _, own in pairs for size in (1, own)])
    tiled = broadcast(apart, [size for pair in pairs for size in pair])
    return reshape(tiled, [times * own for times, own in pairs])


def distances(graph: Graph, rows: Extent, columns: Extent) -> Value:
    """How far each element of a matrix lies to the right of the diagonal."""
    return graph.iota(columns) - unsqueeze(graph.iota(rows), 1)


def _as_one_axis(
    x: Value, axis: int, indices: Sequence[Value], from_end: bool
) -> tuple[Value, Value, bool]:
    """`x` with the indexed axes joined, its index, and whether that counts from the end."""
    if len(indices) == 1:
        return x, indices[0], from_end
    graph, sizes = x.graph, x.shape[axis : axis + len(indices)]
    offset, valid = None, None
    for index, size in zip(indices, sizes, strict=True):
        index = index.cast("i64")
        if not graph.is_within(index, 0, size - 1):
            fits = (index >= (-size if from_end else 0)) & (index < size)
            valid = fits if valid is None else valid & fits
            index = (index < 0).where(index + size, index) if from_end else index
        offset = index if offset is None else offset * size + index
    assert offset is not None
    if valid is not None:
        offset = valid.where(offset, count_of(sizes))  # which is out of range
    flat = reshape(x, (*x.shape[:axis], count_of(sizes), *x.shape[axis + len(indices) :]))
    return flat, offset, False


def take(x: Value, axis: int, indices: Sequence[Value], *, from_end: bool) -> Value:
    """Indexes neighbouring axes, from `axis` on, with tensors that broadcast together. A negative
    index is an error, unless it counts `from_end`."""
    axis = axis_of(axis, x.rank)
    if len(indices) > 1 and (shape := _shape_of_grid(x, axis, indices)) is not None:
        for k, index in enumerate(indices):
            x = _take_line(x, axis + k, reshape(index, [count_of(index.shape)]))
        return reshape(x, (*x.shape[:axis], *shape, *x.shape[axis + len(indices) :]))
    table, index, from_end = _as_one_axis(x, axis, indices, from_end)
    return table.op("gather", index, axis=axis, from_end=from_end)


def put(
    x: Value,
    axis: int,
    indices: Sequence[Value],
    updates: Value,
    *,
    from_end: bool,
    accumulate: bool = False,
) -> Value:
    """`x` with `updates` written over, or added to, the elements that `take` would give."""
    axis = axis_of(axis, x.rank)
    table, index, from_end = _as_one_axis(x, axis, indices, from_end)
    picked = (*table.shape[:axis], *index.shape, *table.shape[axis + 1 :])
    updates = broadcast(squeeze(updates, range(updates.rank - len(picked))), picked)
    dtype = "i32" if accumulate and x.dtype == "bool" else x.dtype
    how = {"from_end": from_end, "accumulate": accumulate}
    how |= {"any_order": True} if accumulate and x.graph.adds_in_any_order else {}
    result = table.cast(dtype).op("scatter", index, updates.cast(dtype), axis=axis, **how)
    return reshape(result.cast(x.dtype), x.shape)


def _along_axis(x: Value, axis: int, indices: Value) -> list[Value]:
    axis = axis_of(axis, x.rank)
    own = [along(x.graph.iota(size), k, x.rank) for k, size in enumerate(indices.shape)]
    return [*own[:axis], indices, *own[axis + 1 :]]


def take_along(x: Value, axis: int, indices: Value, *, from_end: bool) -> Value:
    """As numpy.take_along_axis, except that the other axes of `indices` may be shorter."""
    return take(x, 0, _along_axis(x, axis, indices), from_end=from_end)


def put_along(x: Value, axis: int, indices: Value, updates: Value, **how: bool) -> Value:
    """What `put` is to `take`, for `take_along`."""
    return put(x, 0, _along_axis(x, axis, indices), updates, **how)
