"""PyTorch's symbolic numbers, which are SymPy expressions, as a graph's sizes and scalars."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from .._core import Error, larger, smaller
from .._graph.graph import LARGEST_SIZE, Extent, Graph, Operand, Shape, Value

_WHOLE: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": larger,
    "Min": smaller,
}
_REAL = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "Pow": "pow", "FloatPow": "pow"}
_REAL |= {"IntTrueDiv": "div", "FloatTrueDiv": "div", "ToFloat": "", "OpaqueUnaryFn_sqrt": "sqrt"}

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> sympy.Expr:  # noqa: ANN401
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def hint_of(number: int | torch.SymInt) -> int:
    """Its value in the example, without making that a guard."""
    return number if isinstance(number, int) else int(number.node.hint)


def value_of(number: Any, sizes: Mapping[sympy.Symbol, int]) -> Any:  # noqa: ANN401
    """Its value where the symbols are these sizes."""
    if not isinstance(number, SYMBOLIC):
        return number
    known = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    return number.node.pytype(number.node.expr.subs(known))


def _kind_of(expression: sympy.Expr) -> str:
    return type(expression).__name__


class Symbols:
    """Declares each symbol in the graph when it is first met."""

    def __init__(self, graph: Graph, names: Mapping[sympy.Symbol, str] | None = None) -> None:
        self.declared: dict[sympy.Symbol, Extent] = {}
        self._graph = graph
        self._names = names or {}
        self._shape_env: Any = None

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(size if isinstance(size, int) else self.size(size) for size in tensor.shape)

    def size(self, number: torch.SymInt) -> Extent:
        self._shape_env = number.node.shape_env
        return self.whole(number.node.expr)

    def number(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Operand:
        self._shape_env, expression = number.node.shape_env, number.node.expr
        if isinstance(number, torch.SymInt):
            return self.whole(expression)
        if not expression.free_symbols:
            return float(expression) if isinstance(number, torch.SymFloat) else bool(expression)
        return self._real(expression)

    def hints(self) -> dict[sympy.Symbol, int]:
        """The value of each symbol in the example."""
        return {symbol: int(self._shape_env.size_hint(symbol)) for symbol in self.declared}

    def whole(self, expression: sympy.Expr) -> Extent:
        kind = _kind_of(expression)
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self._symbol(expression)
        if kind == "Pow" and expression.exp.is_Integer and expression.exp > 0:
            parts, kind = [expression.base] * int(expression.exp), "Mul"
        elif kind in ("CeilToInt", "FloorToInt") and _kind_of(expression.args[0]) == "IntTrueDiv":
            a, b = map(self.whole, expression.args[0].args)
            return a // b if kind == "FloorToInt" else (a + b - 1) // b
        elif kind in _WHOLE:
            parts = expression.args
        else:
            raise Error(f"the size {expression} is not one that a graph can hold")
        size: Extent = reduce(_WHOLE[kind], map(self.whole, parts))
        return size

    def _real(self, expression: sympy.Expr) -> Value:
        if expression.is_number:
            return self._graph.scalar(float(expression), "f32")
        if expression.is_integer:
            return self._graph.scalar(self.whole(expression), "f32")
        op = _REAL.get(_kind_of(expression))
        if op is None:
            raise Error(f"the number {expression} is not one that a graph can hold")
        first, *others = map(self._real, expression.args)
        if not others:
            return first.op(op) if op else first
        return reduce(lambda a, b: a.op(op, b), others, first)

    def _symbol(self, symbol: sympy.Symbol) -> Extent:
        if symbol not in self.declared:
            bounds = self._shape_env.var_to_range[symbol]
            if self._shape_env.is_unbacked_symint(symbol) or bounds.lower < 0:
                raise Error("a size depends on the values of a tensor")
            # PyTorch counts from 2 only so that it need not ask whether a size broadcasts.
            low = 1 if bounds.lower == 2 else int(bounds.lower)
            high = int(bounds.upper) if bounds.upper < LARGEST_SIZE else LARGEST_SIZE
            name = self._names.get(symbol, str(symbol))
            # Symbols that were given one name are taken to be equal.
            twin = next((each for each in self.declared if self._names.get(each) == name), None)
            size = self._graph.symbol(name, low, high) if twin is None else self.declared[twin]
            self._graph.require(smaller(size - low, high - size), f"{name} is out of its range")
            self.declared[symbol] = size
        return self.declared[symbol]
