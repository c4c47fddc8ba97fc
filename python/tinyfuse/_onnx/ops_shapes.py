"""ONNX's ops that make, move and index elements, and those that read shapes."""

from __future__ import annotations

import math

import numpy as np

from .._arrays import FLOATS, INTEGERS
from .._core import Error, larger, provably_le, smaller
from .._graph import shapes
from .._graph.fold import MOST_ELEMENTS
from .._graph.graph import LARGEST_SIZE, Extent, Value
from .registry import Call, Result, array_of, lowers, sizes_of


@lowers("Constant")
def constant(call: Call) -> Value:
    if (tensor := call.get("value")) is not None:
        return call.graph.constant(array_of(tensor), call.outputs[0])
    for kind, dtype in (("float", np.float32), ("int", np.int64)):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if (numbers := call.get(name)) is not None:
                return call.graph.constant(np.array(numbers, dtype), call.outputs[0])
    raise Error("only a dense tensor of numbers is supported")


@lowers("ConstantOfShape")
def constant_of_shape(call: Call, shape: Value) -> Value:
    tensor = call.get("value")
    number = np.zeros((), np.float32) if tensor is None else array_of(tensor).reshape(())
    return shapes.broadcast(call.graph.constant(number), sizes_of("shape", shape))


@lowers("Range")
def arange(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    call.only("stash_type", 1)
    first, end, step = (
        sizes_of(name, each if each.counted is None else each.counted)[0]
        for name, each in (("start", start), ("limit", limit), ("delta", delta))
    )
    if step == 0:
        raise Error("its step is 0")
    is_float = start.dtype in FLOATS
    if is_float and limit.counted is not None and first == int(first) and step == int(step):
        first, step = int(first), int(step)
    count = math.ceil((end - first) / step) if isinstance(step, float) else -((first - end) // step)
    if start.dtype in INTEGERS and isinstance(count, int) and count <= MOST_ELEMENTS:  # as of axes
        return call.graph.sizes([first + k * step for k in range(count)]).cast(start.dtype)
    numbers = call.graph.iota(larger(count, 0)).cast("f32" if is_float else start.dtype)
    numbers = numbers if step == 1 else numbers * step
    return (numbers if first == 0 else numbers + first).cast(start.dtype)


@lowers("Shape")
def shape_of(call: Call, x: Value) -> Value:
    return call.graph.sizes(x.shape[call.get("start") : call.get("end")])


@lowers("Size")
def size_of(call: Call, x: Value) -> Value:
    return call.graph.scalar(shapes.count_of(x.shape), "i64")


@lowers("Reshape")
def reshape(call: Call, x: Value, shape: Value) -> Value:
    sizes = sizes_of("shape", shape)
    if not call.get("allowzero"):
        if 0 in sizes[x.rank :]:
            raise Error("a size of 0 copies an axis that the input lacks")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return shapes.reshape(x, sizes)


@lowers("Flatten")
def flatten(call: Call, x: Value) -> Value:
    axis = call.get("axis", 1)
    return shapes.reshape(x, [shapes.count_of(x.shape[:axis]), shapes.count_of(x.shape[axis:])])


@lowers("Squeeze")
def squeeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    given = call.integers("axes", axes)
    if given is None:
        given = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):
                call.graph.require(size - 2, f"Squeeze names no axes so {size} must be over 1")
    return shapes.squeeze(x, given)


@lowers("Unsqueeze")
def unsqueeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    given = call.integers("axes", axes) or []
    for axis in sorted([shapes.axis_of(axis, x.rank + len(given)) for axis in given]):
        x = shapes.unsqueeze(x, axis)
    return x


@lowers("Expand")
def expand(call: Call, x: Value, shape: Value) -> Value:
    sizes = sizes_of("shape", shape)
    sizes = [1] * (x.rank - len(sizes)) + sizes
    own: list[Extent] = [*[1] * (len(sizes) - x.rank), *x.shape]
    wider = [size if mine == 1 else mine for mine, size in zip(own, sizes, strict=True)]
    for axis, size in enumerate(sizes):
        if size not in (1, wider[axis]):  # then it is the same size by another name, or is 1
            apart = larger(size - wider[axis], wider[axis] - size)
            call.graph.require(
                -smaller(apart, size - 1), f"Expand cannot make {wider[axis]} {size}"
            )
    return shapes.broadcast(x, wider)


@lowers("Transpose")
def transpose(call: Call, x: Value) -> Value:
    return shapes.transpose(x, call.get("perm", range(x.rank)[::-1]))


@lowers("Concat")
def concat(call: Call, *parts: Value) -> Value:
    return shapes.concat(parts, call.need("axis"))


@lowers("Split")
def split(call: Call, x: Value, sizes: Value | None = None) -> Result:
    axis = shapes.axis_of(call.get("axis", 0), x.rank)
    count, whole = call.get("num_outputs", len(call.outputs)), x.shape[axis]
    each = (whole + count - 1) // count
    even = [larger(smaller(each, whole - k * each), 0) for k in range(len(call.outputs))]
    return shapes.split(x, axis, call.sizes("split", sizes) or even)


@lowers("Slice")
def cut(
    call: Call,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = call.sizes("starts", starts) or [], call.sizes("ends", ends) or []
    along = call.integers("axes", axes) or range(len(firsts))
    strides = call.sizes("steps", steps) or [1] * len(firsts)
    for axis, start, stop, step in zip(along, firsts, lasts, strides, strict=True):
        size = x.shape[shapes.axis_of(axis, x.rank)]
        if provably_le(step, 0) and provably_le(start, -2):
            # Backwards from before the first element, ONNX gives that one and Python nothing.
            start = larger(larger(start, -LARGEST_SIZE) + size, 0)
        x = shapes.cut(x, axis, start, stop, step)
    return x


@lowers("Tile")
def tile(call: Call, x: Value, repeats: Value) -> Value:
    return shapes.tile(x, sizes_of("repeats", repeats))


@lowers("Pad")
def pad(
    call: Call,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    call.only("mode", "constant")
    amounts = call.sizes("pads", pads) or []
    fill = call.graph.scalar(call.get("value", 0), x.dtype) if fill is None else fill
    along = call.integers("axes", axes) or range(x.rank)
    for axis, before, after in zip(
        along, amounts[: len(along)], amounts[len(along) :], strict=True
    ):
        x = shapes.pad(x, axis, before, after, shapes.reshape(fill, []))
    return x


@lowers("Trilu")
def triangle(call: Call, x: Value, diagonal: Value | None = None) -> Value:
    ahead = shapes.distances(call.graph, *x.shape[-2:]).cast("i64")
    edge = 0 if diagonal is None else shapes.reshape(diagonal, [])
    is_kept = ahead >= edge if call.get("upper", 1) else ahead <= edge
    return is_kept.where(x, call.graph.scalar(0, x.dtype))


@lowers("Gather")
def gather(call: Call, x: Value, indices: Value) -> Value:
    axis = call.get("axis", 0)
    if indices.known is not None and indices.rank == 0:  # a view, where a gather would copy
        return shapes.select(x, axis, indices.known.item())
    if x.known is not None and indices.known is None and x.rank == 2 and axis in (0, -2):
        return x.op("gather", indices, axis=0)  # which refuses negative ids of an input
    return shapes.take(x, axis, [indices], from_end=True)


@lowers("GatherElements")
def gather_elements(call: Call, x: Value, indices: Value) -> Value:
    return shapes.take_along(x, call.get("axis", 0), indices, from_end=True)


def _accumulates(call: Call) -> bool:
    reduction = call.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise Error(f'it reduces by "{reduction}", and only sums are supported')
    return bool(reduction == "add")


@lowers("Scatter ScatterElements")
def scatter_elements(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    axis, accumulate = call.get("axis", 0), _accumulates(call)
    return shapes.put_along(x, axis, indices, updates, from_end=True, accumulate=accumulate)


def _coordinates(indices: Value) -> list[Value]:
    count = indices.shape[-1]
    if not isinstance(count, int):
        raise Error("the last size of its indices must be fixed")
    return [shapes.select(indices, -1, k) for k in range(count)]


@lowers("ScatterND")
def scatter_points(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    points = _coordinates(indices)
    return shapes.put(x, 0, points, updates, from_end=True, accumulate=_accumulates(call))


@lowers("GatherND")
def gather_points(call: Call, x: Value, indices: Value) -> Value:
    rank = indices.rank - 1
    batch = indices.shape[: call.get("batch_dims", 0)]
    rows = [shapes.along(call.graph.iota(size), axis, rank) for axis, size in enumerate(batch)]
    return shapes.take(x, 0, [*rows, *_coordinates(indices)], from_end=True)
