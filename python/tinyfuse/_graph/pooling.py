"""Pooling over the last axes of a tensor, as one reduction over a view of its windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._arrays import FLOATS
from .._core import Error
from . import arithmetic, shapes
from .graph import Extent, Operand, Value
from .layers import windows


class Window(NamedTuple):
    """Along one axis. The last of the `number` windows may overhang the padding."""

    number: Extent
    width: int
    stride: int
    padding: int  # on each side
    dilation: int = 1

    def overhang(self, size: Extent) -> Extent:
        reach = (self.number - 1) * self.stride + self.dilation * (self.width - 1) + 1
        return reach - size - 2 * self.padding


def _reduce_windows(op: str, x: Value, axes: Sequence[Window], fill: float) -> Value:
    first = x.rank - len(axes)
    for axis, each in reversed(list(enumerate(axes, first))):
        is_inside = isinstance(over := each.overhang(x.shape[axis]), int) and over <= 0
        after = each.padding + (0 if is_inside else each.stride - 1)
        x = shapes.pad(x, axis, each.padding, after, x.graph.scalar(fill, x.dtype))
        x = shapes.cut(
            windows(x, axis, each.width, each.stride, each.dilation), axis, 0, each.number
        )
        x = x.graph.assume(x, axis, each.number)
    return arithmetic.reduce(op, x, range(first + 1, x.rank, 2), False)


def largest(x: Value, axes: Sequence[Window]) -> Value:
    lowest = -math.inf if x.dtype in FLOATS else -(2 ** (31 if x.dtype == "i32" else 63))
    return _reduce_windows("reduce_max", x, axes, lowest)


def average(x: Value, axes: Sequence[Window], counts_padding: bool, divisor: int | None) -> Value:
    """With no `divisor`, each sum is divided by its number of terms."""
    sums = _reduce_windows("reduce_sum", _widened(x), axes, 0)
    terms: Operand = 1
    for axis, each in enumerate(axes, x.rank - len(axes)):
        margin = each.padding if counts_padding else 0
        starts = x.graph.iota(each.number) * each.stride - each.padding
        ends = (starts + each.width).op("min", x.shape[axis] + margin)
        terms = shapes.along(ends - starts.op("max", -margin), axis, x.rank).cast("f32") * terms
    return (sums / (terms if divisor is None else divisor)).cast(x.dtype)


def adaptive_average(x: Value, counts: Sequence[Extent]) -> Value:
    """Window k of n runs from floor(k * size / n) up to ceil((k + 1) * size / n)."""
    first, graph, terms = x.rank - len(counts), x.graph, _widened(x)
    divisor = graph.scalar(1, "f32")
    for axis, count in reversed(list(enumerate(counts, first))):
        size = x.shape[axis]
        if size % count == 0:
            parts = (*terms.shape[:axis], count, size // count, *terms.shape[axis + 1 :])
            terms, divisor = shapes.reshape(terms, parts), divisor * (size // count)
            continue
        starts = graph.iota(count).cast("i64") * size / count
        ends = ((graph.iota(count).cast("i64") + 1) * size + (count - 1)) / count
        places = shapes.unsqueeze(starts, 1) + graph.iota(size // count + 2).cast("i64")
        terms = shapes.take(terms, axis, [places.op("min", size - 1)], from_end=False)
        is_inside = shapes.along(places < shapes.unsqueeze(ends, 1), axis + 1, terms.rank)
        terms = is_inside.where(terms, 0)
        divisor = divisor * shapes.along(ends - starts, axis, x.rank).cast("f32")
    sums = arithmetic.reduce("reduce_sum", terms, range(first + 1, terms.rank, 2), False)
    return (sums / divisor).cast(x.dtype)


def _widened(x: Value) -> Value:
    if x.dtype not in FLOATS:
        raise Error("an average takes only floats")
    return x.cast("f32")
