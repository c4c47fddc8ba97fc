"""Writes the nodes of an ATen graph into a JSON graph."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable
from functools import cache

import torch
from torch.fx import Node

from .._core import Error
from .._graph import shapes
from .._graph.graph import Graph, Value
from .._graph.refusals import summary_of
from . import ops_layers, ops_pointwise, ops_scatters, ops_shapes  # noqa: F401 (for the table)
from .registry import ADVICE, LOWERINGS, Call, Result
from .symbols import SYMBOLIC, Symbols, expression_of
from .tensors import name_of

_signature_of = cache(inspect.signature)


def op_of(node: Node) -> str:
    """Such as aten.add.Tensor."""
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target) if is_op else getattr(node.target, "__name__", str(node.target))


def place_of(node: Node) -> str:
    """The module that ran it, such as h.0.attn."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    words = re.findall(r"\w+", stack[-1][0]) if stack else []
    return ".".join(word for word in words if word not in ("L", "self", "_modules", "getattr"))


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The example of each tensor that it gives."""
    given = node.meta.get("val")
    results = given if isinstance(given, list | tuple) else [given]
    return [each for each in results if isinstance(each, torch.Tensor)]


def is_arithmetic_of_sizes(node: Node) -> bool:
    """A graph gets such numbers from their expressions, and not from their nodes."""
    number = node.meta.get("val")
    if node.op != "call_function" or not isinstance(number, (*SYMBOLIC, int, float)):
        return False
    reads_a_tensor = op_of(node).startswith(("aten._local_scalar_dense", "aten.item"))
    return not reads_a_tensor or not expression_of(number).free_symbols


def checks_only_types(node: Node) -> bool:
    return op_of(node) == "aten._assert_tensor_metadata.default"


class Translator:
    def __init__(self, graph: Graph, symbols: Symbols, leaf: Callable[[Node], Value]) -> None:
        """`leaf` gives the tensor of any node that is read but was not added."""
        self.graph = graph
        self.symbols = symbols
        self._leaf = leaf
        self._results: dict[Node, Result] = {}

    def add(self, node: Node) -> None:
        """Raises an Error with the reason, which is empty for an op that is not in the table."""
        try:
            self._add(node)
        except Error:
            raise
        except Exception as error:
            raise Error(f"its translation failed with {summary_of(error)}") from error

    def _add(self, node: Node) -> None:
        self.graph.scope = place_of(node)
        if node.target is operator.getitem:
            source, position = node.args
            results = self._results.get(source)
            if not isinstance(results, list):
                raise Error("")
            self._results[node] = results[position]
            return
        lowering = LOWERINGS.get(op_of(node))
        if lowering is None:
            raise Error(ADVICE.get(op_of(node), ""))
        first = tensors_of(node)[0]
        call = Call(self.graph, node, name_of(first.dtype), self.symbols.shape(first))
        arguments, named = torch.fx.node.map_arg((node.args, node.kwargs), self._argument)
        try:
            _signature_of(lowering).bind(call, *arguments, **named)
        except TypeError as error:
            raise Error(f"its arguments are not those that are supported: {error}") from None
        self._results[node] = self._conformed(node, lowering(call, *arguments, **named))

    def value(self, node: Node) -> Value:
        if node not in self._results:
            self._results[node] = self._leaf(node)
        value = self._results[node]
        assert isinstance(value, Value)
        return value

    def _argument(self, node: Node) -> object:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            return self.value(node)
        if node.op == "call_function" and not is_arithmetic_of_sizes(node):
            raise Error("it takes a number that depends on the values of a tensor")
        return self.symbols.number(example) if isinstance(example, SYMBOLIC) else example

    def _conformed(self, node: Node, result: Result) -> Result:
        """With the types and shapes that PyTorch gives, which may know more of the sizes."""

        def like(value: Value, example: torch.Tensor) -> Value:
            shape = self.symbols.shape(example)
            value = shapes.assume(value, shape) if value.rank == len(shape) else value
            return shapes.reshape(value.cast(name_of(example.dtype)), shape)

        if isinstance(result, Value):
            return like(result, node.meta["val"])
        if any(result[user.args[1]] is None and user.users for user in node.users):
            raise Error("a backward pass needs more of it than its first result")
        pairs = zip(result, node.meta["val"], strict=True)
        return [None if value is None else like(value, example) for value, example in pairs]
