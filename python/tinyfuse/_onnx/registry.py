"""The table of ONNX ops, and what each lowering is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx

from .._arrays import Array, no_such_type
from .._core import Error
from .._graph.graph import Extent, Graph, Value

_TYPES = {
    onnx.TensorProto.FLOAT: "f32",
    onnx.TensorProto.FLOAT16: "f16",
    onnx.TensorProto.BFLOAT16: "bf16",
    onnx.TensorProto.INT32: "i32",
    onnx.TensorProto.INT64: "i64",
    onnx.TensorProto.BOOL: "bool",
}


def dtype_of(element_type: int) -> str:
    if element_type not in _TYPES:
        is_known = element_type in onnx.TensorProto.DataType.values()
        raise no_such_type(
            onnx.TensorProto.DataType.Name(element_type) if is_known else element_type
        )
    return _TYPES[element_type]


def array_of(tensor: onnx.TensorProto) -> Array:
    dtype_of(tensor.data_type)
    try:
        array: Array = onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise Error(f'the data of "{tensor.name}" does not fill its shape') from error
    return array


@dataclass
class Call:
    """A lowering takes one of these, and then the node's inputs. One that is left out is None."""

    graph: Graph
    opset: int
    attributes: Mapping[str, Any]
    outputs: Sequence[str]  # the name of one that is not wanted is empty
    read: set[str] = field(default_factory=set)  # a node with any other attribute is refused

    def get(self, name: str, default: Any = None) -> Any:  # noqa: ANN401
        self.read.add(name)
        value = self.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def need(self, name: str) -> Any:  # noqa: ANN401
        if name not in self.attributes:
            raise Error(f"its attribute {name} is missing")
        return self.get(name)

    def only(self, name: str, *allowed: object) -> None:
        """Refuses other values of an attribute. The first is its default."""
        if (value := self.get(name, allowed[0])) not in allowed:
            raise Error(f"{name} = {value} is not supported")

    def sizes(self, name: str, given: Value | None) -> list[Extent] | None:
        """A list that is an input, or that was an attribute in earlier opsets."""
        if given is None:
            listed: list[Extent] | None = self.get(name)
            return listed
        return sizes_of(name, given)

    def integers(self, name: str, given: Value | None) -> list[int] | None:
        sizes = self.sizes(name, given)
        if sizes is not None and not all(isinstance(size, int) for size in sizes):
            raise Error(f"its input {name} must be a constant")
        return None if sizes is None else [size for size in sizes if isinstance(size, int)]


def sizes_of(name: str, given: Value) -> list[Any]:
    if given.known is None:
        raise Error(f"its input {name} must be a constant, or be worked out from shapes")
    return list(given.known.reshape(-1).tolist())


# Of several results, one that is not supported is None.
Result = Value | Sequence[Value | None]
Lowering = Callable[..., Result]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register
