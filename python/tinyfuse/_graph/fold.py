"""Works out ops on small constants, whose integers may be sizes: the arithmetic of shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import INTEGERS, NUMPY_TYPES, Array
from .._core import Size, larger, provably_le, smaller

MOST_ELEMENTS = 64


class _UnknownError(Exception):
    """The result depends on a symbol, or has an edge case that is left to the compiler."""


def _at_most(a: int | Size, b: int | Size) -> bool:
    if not provably_le(a, b) and not provably_le(b + 1, a):
        raise _UnknownError
    return provably_le(a, b)


def _equal(a: int | Size, b: int | Size) -> bool:
    if a != b and not provably_le(a + 1, b) and not provably_le(b + 1, a):
        raise _UnknownError
    return a == b


def _exact(array: Array) -> Array:
    if array.dtype != object:
        raise _UnknownError
    return array


def _gather(x: Array, indices: Array, axis: int, from_end: bool) -> Array:
    positions = indices.astype(np.int64)
    if not from_end and (positions < 0).any():
        raise IndexError
    return np.take(x, positions, axis)


_COMPARISONS: dict[str, Callable[..., object]] = {
    "eq": _equal,
    "ne": lambda a, b: not _equal(a, b),
    "le": _at_most,
    "lt": lambda a, b: _at_most(a + 1, b),
    "ge": lambda a, b: _at_most(b, a),
    "gt": lambda a, b: _at_most(b + 1, a),
}
_ON_INTEGERS: dict[str, Callable[..., object]] = _COMPARISONS | {
    "neg": operator.neg,
    "abs": lambda a: larger(a, -a),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": smaller,
    "max": larger,
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
}
# Those that round exactly as a kernel does.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "where": lambda condition, a, b: np.where(condition.astype(bool), a, b),
    "reshape": lambda x, shape: x.reshape(shape),
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "transpose": lambda x, perm: x.transpose(perm),
    "slice": lambda x, axis, start=None, stop=None, step=None: x[
        (slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)
    ],
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "reduce_sum": lambda x, axis, keepdims=False: _exact(x).sum(axis, keepdims=keepdims),
    "gather": _gather,
}
ELEMENTWISE = {*_ON_INTEGERS, "pow", "where"}


def fold(
    op: str, operands: Sequence[object], dtype: str, attributes: Mapping[str, Any]
) -> tuple[Array, str] | None:
    """The result and its type, or None if it is left to the graph. So are all errors."""
    arrays = [np.asarray(each) for each in operands]
    if any(array.size > MOST_ELEMENTS for array in arrays):
        return None
    try:
        with np.errstate(all="ignore"):
            result, dtype = _apply(op, arrays, dtype, attributes)
            if result.size > MOST_ELEMENTS:
                return None
            if not any(isinstance(each, Size) for each in result.flat):
                return result.astype(NUMPY_TYPES[dtype]), dtype
            return (result, dtype) if dtype in INTEGERS else None
    except (_UnknownError, ArithmeticError, IndexError, TypeError, ValueError):
        return None


def _apply(
    op: str, arrays: list[Array], dtype: str, attributes: Mapping[str, Any]
) -> tuple[Array, str]:
    is_exact = dtype in INTEGERS or dtype == "bool"
    if is_exact or op == "cast":
        arrays = [array.astype(object) for array in arrays]  # of Python's numbers, which never wrap
    if op == "cast":
        return arrays[0], attributes["dtype"]
    if op in _ON_ARRAYS:
        return np.asarray(
            _ON_ARRAYS[op](*arrays, **attributes), object if is_exact else None
        ), dtype
    if is_exact and op in _ON_INTEGERS:
        result = np.frompyfunc(_ON_INTEGERS[op], len(arrays), 1)(*arrays)
        return np.asarray(result, object), "bool" if op in _COMPARISONS else dtype
    if dtype == "f32" and op in _ON_FLOATS:
        return np.asarray(_ON_FLOATS[op](*[array.astype(np.float32) for array in arrays])), dtype
    raise _UnknownError
