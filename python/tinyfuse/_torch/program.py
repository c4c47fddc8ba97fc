"""A graph that is compiled for PyTorch's tensors, as they lie in memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch

from .. import _core
from .._arrays import Array, memory_of
from .._core import Error
from .._graph import shapes
from .._graph.graph import Graph, Shape, Value
from .tensors import (
    ALIGNMENT,
    TORCH_TYPES,
    aligned,
    allocator,
    current_stream,
    is_graph_retained,
    likeness_test,
    name_of,
)

if TYPE_CHECKING:
    from .._core import Type

# torch.compile does not notice when only the `.data` of a parameter is replaced.
RESET = "After converting or resizing a model's parameters, call torch.compiler.reset()."

_MOST_SHAPES = 4096  # whose checks are remembered
_MOST_LAYOUTS = 16  # of the inputs of fixed sizes

_Item = TypeVar("_Item")


class Layout(NamedTuple):
    """A graph's tensors are dense, so it transposes and broadcasts where PyTorch has strides."""

    order: tuple[int, ...]  # the axes, from the outermost in memory
    repeated: tuple[int, ...] = ()  # those with a stride of 0

    @staticmethod
    def of(sizes: Sequence[int], strides: Sequence[int]) -> Layout:
        axes = range(len(sizes))
        repeated = tuple(k for k in axes if strides[k] == 0 and sizes[k] > 1 and all(sizes))
        long = [k for k in axes if sizes[k] != 1 and k not in repeated]
        by_stride = iter(sorted(long, key=lambda k: -strides[k]))
        return Layout(tuple(next(by_stride) if k in long else k for k in axes), repeated)

    def stored(self, tensor: torch.Tensor) -> torch.Tensor:
        """The view of it that the graph declares."""
        for axis in self.repeated:
            if tensor.stride(axis) != 0 and tensor.shape[axis] != 1:
                raise Error("a tensor has other strides than were traced.")
            tensor = tensor.narrow(axis, 0, 1)
        return tensor.permute(self.order)

    def declare(self, graph: Graph, name: str, dtype: str, shape: Shape) -> Value:
        """Adds the input, and gives it in PyTorch's shape."""
        stored = graph.input(
            name, dtype, [1 if k in self.repeated else shape[k] for k in self.order]
        )
        return shapes.broadcast(shapes.transpose(stored, self.inverse()), shape)

    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]

    def placed(self, stored: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a tensor whose stored form has this shape."""
        strides, axes = torch.empty(stored, device="meta").stride(), self.inverse()
        return tuple(stored[k] for k in axes), tuple(strides[k] for k in axes)


@dataclass(frozen=True)
class Source:
    """A graph, and how its inputs and outputs lie, both in its own order."""

    text: str
    weights: Mapping[str, Array]
    inputs: Mapping[str, Layout]
    outputs: Sequence[Layout]
    overwrites: Mapping[int, str] = field(default_factory=dict)  # outputs in an input's memory
    donated: Sequence[str] = ()  # inputs that a call may write over


def picker(positions: Sequence[int]) -> Callable[[Sequence[_Item]], Sequence[_Item]]:
    """Takes these items of a sequence, with no loop in Python."""
    first = positions[0] if positions else 0
    if list(positions) == list(range(first, first + len(positions))):
        return operator.itemgetter(slice(first, first + len(positions)))
    return operator.itemgetter(*positions)


def key_of(tensors: Sequence[torch.Tensor]) -> object:
    return tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors])


def remember(known: dict[object, _Item], key: object, item: _Item, most: int) -> _Item:
    if len(known) >= most:
        known.clear()
    return known.setdefault(key, item)


class _Checked(NamedTuple):
    call: _core.Call
    copied: list[int]  # the inputs that are not dense
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # those to allocate


class _Fixed(NamedTuple):
    """What follows from the types and strides of the inputs that have no symbolic size."""

    types: dict[str, Type]
    copied: list[int]
    checked: dict[object, _Checked]  # by the key of the other inputs


class Program:
    """A model has hundreds of weights among its inputs, and the GPU is idle until a call has been
    through them all. So a call runs no Python for any of those, unless one has changed."""

    def __init__(
        self, name: str, source: Source, first_call: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._names = list(source.inputs)
        self._inputs = list(source.inputs.values())
        self._outputs = source.outputs
        self._overwrites = {k: self._names.index(x) for k, x in sorted(source.overwrites.items())}
        self._donated = {self._names.index(name) for name in source.donated}
        self._weights = None if self._is_cuda else source.weights  # which the CPU reads in place
        weights = {name: memory_of(array) for name, array in source.weights.items()}
        flags = ["--device", str(device) if self._is_cuda else "cpu"]
        types, _ = self._describe(first_call, range(len(first_call)))
        self._model = _core.load_text(name, source.text, weights, flags, types, source.donated)
        is_fixed = [all(map(str.isdigit, shape)) for _, _, shape in self._model.inputs]
        self._fixed = [k for k, each in enumerate(is_fixed) if each]
        self._varying = [k for k, each in enumerate(is_fixed) if not each]
        self._pick_fixed, self._pick_varying = picker(self._fixed), picker(self._varying)
        self._known: dict[object, _Fixed] = {}
        self._latest = self._learn(first_call)

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the work on the current stream. It may replace items of the list."""
        are_alike, fixed = self._latest
        if not are_alike(*self._pick_fixed(tensors)):
            self._latest = _, fixed = self._learn(tensors)
        key = key_of(self._pick_varying(tensors))
        call, copied, kinds = fixed.checked.get(key) or self._check(fixed, key, tensors)
        for k in copied:
            tensors[k] = aligned(self._inputs[k].stored(tensors[k].to(self._device)))
        for k in self._donated if self._donated and is_graph_retained() else ():
            tensors[k] = tensors[k].clone()
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        if 0 in addresses:  # PyTorch gives no memory to a gradient that it knows is zero.
            for k in [k for k, each in enumerate(tensors) if each._is_zerotensor()]:
                tensors[k] = torch.zeros(
                    tensors[k].shape, dtype=tensors[k].dtype, device=self._device
                )
                addresses[k] = tensors[k].data_ptr()
        if self._is_cuda and math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            for k in [k for k, address in enumerate(addresses) if address % ALIGNMENT]:
                tensors[k] = aligned(self._inputs[k].stored(tensors[k]))
                addresses[k] = tensors[k].data_ptr()
        outputs = [*itertools.starmap(allocator(self._device), kinds)]
        for k, overwritten in self._overwrites.items():
            outputs.insert(k, tensors[overwritten])
        addresses += map(torch.Tensor.data_ptr, outputs)
        if self._is_cuda:
            self._model.run_on_gpu(call, addresses, current_stream(self._device))
        else:
            self._model.run_on_host(call, addresses)
        return outputs

    def _describe(
        self, tensors: Sequence[torch.Tensor], positions: Sequence[int]
    ) -> tuple[dict[str, Type], list[int]]:
        """The types of these inputs, and those of them that must be copied."""
        stored = {k: self._inputs[k].stored(tensors[k]) for k in positions}
        copied = [
            k
            for k, each in stored.items()
            if not each.is_contiguous() or each.device != self._device or each.is_neg()
        ]
        return {self._names[k]: (name_of(x.dtype), x.shape) for k, x in stored.items()}, copied

    def _learn(self, tensors: Sequence[torch.Tensor]) -> tuple[Callable[..., bool], _Fixed]:
        picked = self._pick_fixed(tensors)
        key = key_of(picked)
        fixed = self._known.get(key) or remember(
            self._known, key, _Fixed(*self._describe(tensors, self._fixed), {}), _MOST_LAYOUTS
        )
        return likeness_test(picked), fixed

    def _check(self, fixed: _Fixed, key: object, tensors: Sequence[torch.Tensor]) -> _Checked:
        types, copied = self._describe(tensors, self._varying)
        try:
            call = self._model.check(fixed.types | types)
        except Error as error:
            raise Error(f"{error} {RESET}") from None
        pairs = zip(self._outputs, call.outputs, strict=True)
        outputs = [
            (*layout.placed(shape), TORCH_TYPES[dtype])
            for k, (layout, (dtype, shape)) in enumerate(pairs)
            if k not in self._overwrites
        ]
        checked = _Checked(call, fixed.copied + copied, outputs)
        return remember(fixed.checked, key, checked, _MOST_SHAPES)
