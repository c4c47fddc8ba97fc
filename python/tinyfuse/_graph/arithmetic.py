"""Functions and reductions that the graph format lacks, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .._arrays import FLOATS, HALVES, INTEGERS
from . import shapes
from .graph import Operand, Value

Function = Callable[..., Value]


def in_f32(function: Function, x: Value, *others: Operand) -> Value:
    """Applies a function of several steps, and rounds 16-bit values only at its end."""
    if x.dtype not in HALVES:
        return function(x, *others)
    wide = [each.cast("f32") if isinstance(each, Value) else each for each in (x, *others)]
    return function(*wide).cast(x.dtype)


def named(op: str) -> Function:
    """An op of the graph format, as a function."""
    return lambda x, *others: x.op(op, *others)


def in_steps(function: Function) -> Function:
    return lambda *values: in_f32(function, *values)


def tan(x: Value) -> Value:
    return in_f32(lambda x: x.op("sin") / x.op("cos"), x)


def reciprocal(x: Value) -> Value:
    return x.graph.op("div", 1, x)


def ceil(x: Value) -> Value:
    return -(-x).op("floor") if x.dtype in FLOATS else x


def truncate(x: Value) -> Value:
    return (x < 0).where(ceil(x), x.op("floor")) if x.dtype in FLOATS else x


def signed_zero(x: Value, like: Value) -> Value:
    """Gives each zero of `x` the sign of `like`, which must be finite there."""
    return x.op("eq", 0).where(like * 0, x) if x.dtype in FLOATS else x


def round_to_even(x: Value) -> Value:
    def rounded(x: Value) -> Value:
        below = x.op("floor")
        rest = x - below
        is_odd = below.op("mod", 2).op("ne", 0)
        rounds_up = (rest > 0.5) | (rest.op("eq", 0.5) & is_odd)
        return signed_zero(rounds_up.where(below + 1, below), x)

    return in_f32(rounded, x) if x.dtype in FLOATS else x


def sign(x: Value) -> Value:
    """NaN stays NaN."""
    return (x > 0).where(1, (x < 0).where(-1, x))


def is_nan(x: Value) -> Value:
    return x.op("ne", x)


def is_infinite(x: Value) -> Value:
    return x.op("abs").op("eq", math.inf) if x.dtype in FLOATS else is_nan(x)


def log1p(x: Value) -> Value:
    # The second factor makes up for what 1 + x rounds away.
    def exact(x: Value) -> Value:
        total = x + 1
        is_plain = total.op("eq", 1) | total.op("eq", math.inf)
        return is_plain.where(x, total.op("log") * (x / (total - 1)))

    return in_f32(exact, x)


def expm1(x: Value) -> Value:
    # Near 0 the difference would cancel, so there it is 2 t / (1 - t), with t = tanh(x / 2).
    def exact(x: Value) -> Value:
        t = (x * 0.5).op("tanh")
        return (x.op("abs") < 1).where(t * 2 / (-t + 1), x.op("exp") - 1)

    return in_f32(exact, x)


def softplus(x: Value) -> Value:
    return in_f32(lambda x: x.op("relu") + log1p((-x.op("abs")).op("exp")), x)


def power(x: Value, exponent: float) -> Value:
    """By a number. The usual ones cost a few instructions."""
    if exponent in (1, 2, 3):
        return x if exponent == 1 else in_f32(lambda x: power(x, exponent - 1) * x, x)
    if x.dtype in FLOATS and exponent in (0.5, -0.5, -1):
        return reciprocal(x) if exponent == -1 else x.op("sqrt" if exponent > 0 else "rsqrt")
    return in_f32(lambda x: x.op("pow", exponent), x)


def checked_divisor(x: Value) -> Value:
    """Makes a call fail if an integer is 0, where the graph format's division would give 0."""
    graph = x.graph
    if x.dtype not in INTEGERS or graph.is_within(x, 1):
        return x
    if x.known is not None and x.known.dtype != object and x.known.all():
        return x
    return graph.checked(x, x.op("eq", 0), "an integer is divided by zero")


def truncated_remainder(a: Value, b: Value) -> Value:
    """It has the sign of `a`, as in C."""
    if a.dtype in FLOATS:
        rest = a.op("abs").op("mod", b.op("abs"))
        return signed_zero((a < 0).where(-rest, rest), a)
    rest = a.op("mod", b)
    return (rest.op("ne", 0) & (a < 0).op("ne", b < 0)).where(rest - b, rest)


def truncated_quotient(a: Value, b: Value) -> Value:
    if a.dtype in FLOATS:
        return in_f32(lambda a, b: truncate(a / b), a, b)
    if a.graph.is_within(a, 0) and a.graph.is_within(b, 0):
        return a / b
    if a.known is not None and a.known.dtype == object and a.graph.is_within(b, 0):
        return a.op("max", 0) / b - (-a).op("max", 0) / b  # which folds to a size
    return (a - truncated_remainder(a, b)) / b


def reduce(op: str, x: Value, axes: Sequence[int], keeps_axes: bool) -> Value:
    """One of the graph format's reductions, over several axes at once or none."""
    reduced = sorted({shapes.axis_of(axis, x.rank) for axis in axes})
    if len(reduced) == 1:
        return x.op(op, axis=reduced[0], **({"keepdims": True} if keeps_axes else {}))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    count = shapes.count_of([x.shape[axis] for axis in reduced])
    rows = shapes.reshape(shapes.transpose(x, kept + reduced), [*[x.shape[k] for k in kept], count])
    result = rows.op(op, axis=-1)
    ones = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return shapes.reshape(result, ones) if keeps_axes else result


def reversed_order(x: Value) -> Value:
    """What makes the smallest element the largest. Negating the least integer would not."""
    return ~x if x.dtype == "bool" else -x if x.dtype in FLOATS else x.graph.op("sub", -1, x)


def running_sum(x: Value, axis: int, exclusive: bool = False, backwards: bool = False) -> Value:
    """Each element sums those up to it."""
    axis = shapes.axis_of(axis, x.rank)
    size = x.shape[axis]
    for each in (0, 1) if x.dtype in INTEGERS and not backwards else ():
        if x.graph.is_within(x, each, each):  # as when positions are counted from a mask of ones
            sums = x.graph.iota(size).cast(x.dtype) + int(not exclusive)
            return shapes.broadcast(shapes.along(sums, axis, x.rank) if each else x, x.shape)
    step = -1 if backwards else 1
    x = shapes.cut(x, axis, step=step)
    if exclusive:
        x = shapes.pad(x, axis, 1, -1, x.graph.scalar(0, x.dtype))
    return shapes.cut(x.op("cumsum", axis=axis), axis, step=step)
