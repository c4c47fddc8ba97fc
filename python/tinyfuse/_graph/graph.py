"""A JSON graph that is being written, and the tensors in it.

The compiler's own reader checks each node as it is added and gives its type, so no rule for types
or shapes is repeated here.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _core
from .._arrays import INTEGERS, NUMPY_TYPES, Array, dense, dtype_of
from .._core import Error, Size
from . import constants, fold

Extent = int | Size
Shape = tuple[Extent, ...]
Number = bool | int | float | Size
Node = dict[str, Any]

LARGEST_SIZE = 2**40
_KEYWORDS = re.compile("if|else|or|and|not|true|false|null|inf|nan|min|max|sqrt|log|exp|floor")


@dataclass(eq=False)
class Value:
    """A tensor. A constant has no name until a node needs it, so shape arithmetic leaves none."""

    graph: Graph
    dtype: str
    shape: Shape
    name: str | None = None
    known: Array | None = None  # its elements; of dtype object if any is a Size
    label: str = ""  # the name that a constant would like
    reshaped: Value | None = None  # what it is a reshape of
    counted: Value | None = None  # the sizes that it is a cast to f32 of

    @property
    def rank(self) -> int:
        return len(self.shape)

    def op(self, op: str, *others: Operand, **attributes: object) -> Value:
        return self.graph.op(op, self, *others, **attributes)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if self.counted is not None and dtype in INTEGERS:
            return self.counted.cast(dtype)
        result = self.op("cast", dtype=dtype)
        if dtype == "f32" and self.known is not None and self.known.dtype == object:
            result.counted = self
        return result

    def where(self, then: Operand, otherwise: Operand) -> Value:
        return self.op("where", then, otherwise)

    def __neg__(self) -> Value:
        return self.op("neg")

    def __invert__(self) -> Value:
        return self.op("not")

    def __add__(self, other: Operand) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.op("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.op("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Of integers, it rounds down."""
        return self.op("div", other)

    def __matmul__(self, other: Value) -> Value:
        return self.op("matmul", other)

    def __and__(self, other: Operand) -> Value:
        return self.op("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.op("or", other)

    def __lt__(self, other: Operand) -> Value:
        return self.op("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.op("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.op("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.op("ge", other)

    def __bool__(self) -> bool:
        raise TypeError("a tensor of a graph has no truth value")


Operand = Value | Number


class Graph:
    """Every method raises an Error for what the graph format cannot hold."""

    def __init__(self, public_names: Iterable[str] = ()) -> None:
        """`public_names` are those of the inputs and outputs, which no other value will take."""
        self.scope = ""  # new nodes are named after it
        self.adds_in_any_order = False  # of new scatters
        self._draft = _core.Draft()
        self._public = set(public_names)
        self._taken = {"inf", "nan", *self._public}
        self._suffixes: dict[str, int] = {}
        self._symbols: dict[str, tuple[Extent, dict[str, int]]] = {}
        self._inputs: dict[str, Value] = {}
        self._weights: dict[str, tuple[Value, Array | None]] = {}
        self._nodes: list[Node] = []
        self._same: dict[str, Value] = {}
        self._required: list[str] = []

    def symbol(self, wanted: str, low: int = 0, high: int = LARGEST_SIZE) -> Extent:
        """A size that varies. It must be the whole size of an axis of some input."""
        name = "_".join(re.findall("[A-Za-z0-9]+", wanted))[:100]
        used = (self._taken - self._public) | self._symbols.keys()
        while not name[:1].isalpha() or name in used or _KEYWORDS.fullmatch(name):
            name = "n_" + name
        self._taken.add(name)
        size = self._draft.symbol(name, low, min(high, LARGEST_SIZE))
        bounds = {"min": low} | ({"max": high} if high < LARGEST_SIZE else {})
        self._symbols[name] = (size, bounds)
        return size

    def input(self, name: str, dtype: str, shape: Sequence[Extent]) -> Value:
        self._check_public(name)
        self._taken.add(name)
        self._draft.leaf(name, dtype, shape)
        self._inputs[name] = Value(self, dtype, tuple(shape), name)
        return self._inputs[name]

    def weight(self, wanted: str, dtype: str, shape: Sequence[int], data: Array | None) -> Value:
        """A tensor from the checkpoint, whatever it holds."""
        name = self._claim(wanted)
        self._draft.leaf(name, dtype, shape)
        value = Value(self, dtype, tuple(shape), name)
        self._weights[name] = (value, data)
        return value

    def constant(self, array: Array, label: str = "") -> Value:
        """A tensor whose elements may decide the graph. A mask becomes a comparison."""
        array = dense(array)
        return Value(self, dtype_of(array), array.shape, known=array, label=label)

    def sizes(self, sizes: Sequence[Extent]) -> Value:
        return self._known(np.array(sizes, dtype=object), "i64")

    def scalar(self, number: Number, dtype: str) -> Value:
        if isinstance(number, Size):
            return self._known(np.array(number, dtype=object), "i64").cast(dtype)
        with np.errstate(all="ignore"):
            return self.constant(np.array(number).astype(NUMPY_TYPES[dtype]))

    def iota(self, size: Extent) -> Value:
        return self.add("iota", [], size=size)

    def op(self, op: str, *operands: Operand, **attributes: object) -> Value:
        """One op of the graph format. Small constants are worked out here."""
        values = [each for each in operands if isinstance(each, Value)]
        typed = [each for each in operands[op == "where" :] if isinstance(each, Value)]
        if typed and all(value.known is not None for value in values):
            arrays = [each.known if isinstance(each, Value) else each for each in operands]
            if folded := fold.fold(op, arrays, typed[0].dtype, attributes):
                return self._known(*folded)
        # A number in place takes its type from a tensor beside it.
        beside = next((each for each in typed if each.known is None or each.rank > 0), None)
        if beside is not None and op in fold.ELEMENTWISE:
            operands = tuple(_in_place(each, beside.dtype) for each in operands)
        if (outcome := self._outcome(op, *operands)) is not None:
            return outcome
        return self.add(op, self._agreed(op, operands, attributes), **attributes)

    def assume(self, x: Value, axis: int, size: Extent) -> Value:
        """Takes a size of `x` that is a symbol to be this one. A call where it is not fails."""
        own = x.shape[axis]
        if own == size or isinstance(own, int):
            return x
        self.require(_core.smaller(own - size, size - own), f"the sizes {own} and {size} differ")
        # Unlike a reshape, these leave each element's position as it is.
        shape = list(x.shape)
        shape[axis] = size
        return self.add("broadcast", [self.add("slice", [x], axis=axis, stop=size)], shape=shape)

    def add(self, op: str, operands: Sequence[Operand], **attributes: object) -> Value:
        """Adds the node as it stands, unless there is an equal one."""
        node: Node = {"op": op}
        if operands:
            node["in"] = [self._spelling(operand) for operand in operands]
        node |= {key: self._attribute(value) for key, value in attributes.items()}
        key = json.dumps(node)
        if key not in self._same:
            self._same[key] = self._append(self._claim(f"{self.scope}.{op}".lstrip(".")), node)
        return self._same[key]

    def require(self, nonnegative: Extent, reason: str) -> None:
        """Makes a call fail, with the reason in its message, if the size is negative."""
        if not _core.provably_le(0, nonnegative):
            name = f"check: {reason}"[:500]  # which no expression can spell
            if name not in self._taken:
                self._taken.add(name)
                size = self._attribute(_core.smaller(nonnegative, 0))
                self._required.append(
                    self._name_of(self._append(name, {"op": "iota", "size": size}))
                )

    def checked(self, x: Value, is_bad: Value, reason: str) -> Value:
        """The integers `x`, but a call fails if any is bad. Only a gather can refuse a value, so
        this adds the zero from a table that has no other row."""
        table = self.weight("zero", x.dtype, [1], np.zeros(1, NUMPY_TYPES[x.dtype]))
        operands = [table.name, self._name_of(is_bad.cast("i32"))]
        name = self._claim(f"{self.scope}.{reason}".lstrip("."))
        return x + self._append(name, {"op": "gather", "in": operands, "from_end": False})

    def is_within(self, indices: Value, low: Extent, high: Extent | None = None) -> bool:
        """Whether every element provably lies from `low` to `high`, or to where it would wrap."""
        if high is None:
            high = 2**31 - 1 if indices.dtype == "i32" else 4 * LARGEST_SIZE
        if indices.known is None:
            return self._draft.is_within(self._name_of(indices), low, high)
        ends = indices.known.flat
        if indices.known.dtype != object and indices.known.size > 0:
            ends = np.array([indices.known.min(), indices.known.max()], dtype=object).flat
        return all(_core.provably_le(low, end) and _core.provably_le(end, high) for end in ends)

    def overwritten_by(self, output: Value) -> str | None:
        """The input whose memory an output may have: the table of a scatter that alone reads it."""
        maker = next((node for node in self._nodes if node["out"] == output.name), None)
        if maker is None or maker["op"] != "scatter" or maker["accumulate"]:
            return None
        table: str = maker["in"][0]
        reads = sum(node.get("in", []).count(table) for node in self._nodes)
        return table if table in self._inputs and reads == 1 else None

    def finish(self, outputs: Mapping[str, Value]) -> tuple[str, dict[str, Array]]:
        """The graph's text, and the weights that it reads."""
        for name, value in outputs.items():
            self._check_public(name)
            if self._name_of(value) == name:
                continue
            if name in self._inputs:
                raise Error(f'an input and an output are both named "{name}". Rename one.')
            self._append(name, {"op": "cast", "in": [value.name], "dtype": value.dtype})
        live = {*outputs, *self._required}
        for node in reversed(self._nodes):
            if node["out"] in live:
                live.update(each for each in node.get("in", ()) if isinstance(each, str))
        weights = {name: each for name, each in self._weights.items() if name in live}
        sections = {
            "inputs": {name: self._declaration(each) for name, each in self._inputs.items()},
            "symbols": {name: bounds for name, (_, bounds) in self._symbols.items()},
            "weights": {name: self._declaration(each) for name, (each, _) in weights.items()},
        }
        nodes = [node for node in self._nodes if node["out"] in live]
        arrays = {name: dense(data) for name, (_, data) in weights.items() if data is not None}
        return _laid_out(sections, nodes, list(outputs)), arrays

    def _outcome(self, op: str, x: Operand, *others: Operand) -> Value | None:
        """Of comparing positions with a number, where all agree. transformers' masks do that."""
        number = others[0] if op in ("ge", "eq", "ne") else None
        if not isinstance(x, Value) or x.dtype not in INTEGERS or not isinstance(number, int):
            return None
        if not self.is_within(x, number, None if op == "ge" else number):
            return None
        return self.scalar(op != "ne", "bool").op("broadcast", shape=x.shape)

    def _agreed(self, op: str, operands: Sequence[Operand], attributes: Node) -> list[Operand]:
        """A model may give one size two names, which the graph format never takes to be equal."""
        agreed = list(operands)
        tensors = {k: each for k, each in enumerate(agreed) if isinstance(each, Value)}
        ranks = [each.rank for each in tensors.values()]
        axes = range(-max(ranks, default=0), 0)
        if op == "matmul" and min(ranks) >= 2:
            meetings = [{0: -1, 1: -2}, *[{0: axis, 1: axis} for axis in axes[:-2]]]
        elif op == "concat":
            meetings = [
                dict.fromkeys(tensors, k) for k in axes if (k - attributes["axis"]) % len(axes)
            ]
        else:
            meetings = [dict.fromkeys(tensors, axis) for axis in axes if op in fold.ELEMENTWISE]
        for meeting in meetings:
            met = {k: axis for k, axis in meeting.items() if -axis <= tensors[k].rank}
            sizes = {tensors[k].shape[axis] for k, axis in met.items()} - {1}
            for k, axis in met.items() if len(sizes) > 1 else ():
                agreed[k] = tensors[k] = self.assume(tensors[k], axis, min(sizes, key=_plainness))
        return agreed

    def _known(self, array: Array, dtype: str) -> Value:
        if not any(isinstance(each, Size) for each in array.flat):
            array = array.astype(NUMPY_TYPES[dtype])
        return Value(self, dtype, array.shape, known=array)

    def _check_public(self, name: str) -> None:
        if not name or name.startswith("$"):
            raise Error(f'an input or an output cannot be named "{name}". Rename it.')

    def _claim(self, wanted: str) -> str:
        # Other characters could spell an expression, which a tensor of that name would hide.
        stem = re.sub(r"[^\w.]+", "_", wanted[-200:], flags=re.ASCII) or "_"
        name = stem
        while name in self._taken:
            self._suffixes[stem] = self._suffixes.get(stem, 1) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def _append(self, name: str, node: Node) -> Value:
        node = {"out": name} | node
        dtype, shape = self._draft.add(json.dumps(node))
        self._nodes.append(node)
        return Value(self, dtype, tuple(shape), name)

    def _name_of(self, value: Value) -> str:
        if value.name is None:
            value.name = self._name_of(constants.write(value))
        return value.name

    def _spelling(self, operand: Operand) -> object:
        if isinstance(operand, Value):
            return self._name_of(operand)
        if not isinstance(operand, Size) and math.isfinite(operand):
            return operand
        text = str(operand)
        while text in self._public or text in self._inputs:
            text = f"({text})"
        return text

    def _attribute(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._attribute(each) for each in value]
        return str(value) if isinstance(value, Size) else value

    def _declaration(self, value: Value) -> Node:
        return {"dtype": value.dtype, "shape": self._attribute(value.shape)}


def _plainness(size: Extent) -> tuple[bool, int, str]:
    return isinstance(size, Size), len(str(size)), str(size)


def _in_place(operand: Operand, dtype: str) -> Operand:
    """A scalar constant as the number that it holds."""
    if not isinstance(operand, Value) or operand.known is None:
        return operand
    is_scalar = operand.rank == 0 and operand.dtype == dtype
    return constants.number_of(operand.known) if is_scalar else operand


def _laid_out(sections: Mapping[str, Node], nodes: list[Node], outputs: list[str]) -> str:
    """One line for each tensor."""
    parts = ['"format": 1']
    for key, entries in sections.items():
        lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in entries.items()]
        if lines:
            parts.append(f'"{key}": {{\n    ' + ",\n    ".join(lines) + "\n  }")
    parts.append('"nodes": [\n    ' + ",\n    ".join(map(json.dumps, nodes)) + "\n  ]")
    parts.append(f'"outputs": {json.dumps(outputs)}')
    return "{\n  " + ",\n  ".join(parts) + "\n}\n"
