"""Writes a constant in the form that tells the compiler most: a number, positions, or a weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._arrays import INTEGERS, Array

if TYPE_CHECKING:
    from .graph import Number, Value


def number_of(element: Array) -> Number:
    """Of an array of one element."""
    if element.dtype == np.float32:
        return float(str(element.reshape(())[()]))  # the fewest digits that give it back
    number: Number = element.item()
    return number


def write(constant: Value) -> Value:
    array = constant.known
    assert array is not None
    for form in (_as_sizes, _as_number, _as_positions, _as_band):
        if (value := form(constant, array)) is not None:
            is_whole = value.shape == constant.shape
            return value if is_whole else value.graph.add("broadcast", [value], shape=array.shape)
    graph = constant.graph
    label = constant.label or f"{graph.scope}.constant".lstrip(".")
    return graph.weight(label, constant.dtype, array.shape, array)


def _scalar(like: Value, number: Number) -> Value:
    return like.graph.add("cast", [number], dtype=like.dtype)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _as_sizes(constant: Value, array: Array) -> Value | None:
    if array.dtype != object:
        return None
    graph = constant.graph
    if array.size == 1:
        return _scalar(constant, array.item())
    parts = [graph.add("reshape", [_scalar(constant, each)], shape=[1]) for each in array.flat]
    return graph.add("reshape", [graph.add("concat", parts, axis=0)], shape=array.shape)


def _as_number(constant: Value, array: Array) -> Value | None:
    if array.size == 0:
        return _scalar(constant, 0)
    bits = _bits(array.reshape(-1))
    if bits[0] != bits[-1] or (bits != bits[0]).any():
        return None
    return _scalar(constant, number_of(array.reshape(-1)[:1]))


def _as_positions(constant: Value, array: Array) -> Value | None:
    """Whole numbers that count up along the one axis that is not 1."""
    flat = array.reshape(-1)
    if constant.dtype not in INTEGERS or flat.size not in array.shape or (np.diff(flat) != 1).any():
        return None
    positions = constant.graph.iota(flat.size).cast(constant.dtype)
    if flat[0] != 0:
        positions += int(flat[0])
    return positions if array.ndim == 1 else positions.op("reshape", shape=array.shape)


def _as_band(constant: Value, array: Array) -> Value | None:
    """Matrices, all alike, with one value in a range of diagonals and another outside it."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2:
        return None
    rows, columns = array.shape[-2:]
    matrices = array.reshape(-1, rows, columns)
    bits = _bits(matrices)
    diagonals = np.concatenate([matrices[0, :0:-1, 0], matrices[0, 0]])  # from the lowest
    edges = np.flatnonzero(np.diff(_bits(diagonals)))
    is_band = len(edges) == 2 and _bits(diagonals)[0] == _bits(diagonals)[-1]
    if len(edges) != 1 and not is_band:
        return None
    if (bits[0, 1:, 1:] != bits[0, :-1, :-1]).any() or (bits != bits[0]).any():
        return None
    graph = constant.graph
    distance = graph.iota(columns) - graph.iota(rows).op("reshape", shape=[rows, 1])
    inside = distance <= int(edges[-1]) - (rows - 1)
    if is_band:
        inside &= distance > int(edges[0]) - (rows - 1)
    within, beyond = diagonals[edges[-1] :][:2].reshape(2, 1)
    return inside.where(_scalar(constant, number_of(within)), _scalar(constant, number_of(beyond)))
