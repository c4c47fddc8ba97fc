"""A graph that is compiled for PyTorch's tensors, as they lie in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import _core
from .._arrays import Array, memory_of
from .._core import Error
from .._graph import shapes
from .._graph.graph import Graph, Shape, Value
from .tensors import ALIGNMENT, TORCH_TYPES, aligned, current_stream, name_of

if TYPE_CHECKING:
    from .._core import Type

# torch.compile does not notice when only the `.data` of a parameter is replaced.
RESET = "After converting or resizing a model's parameters, call torch.compiler.reset()."

_MOST_SHAPES = 4096  # whose checks are remembered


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

    def placed(self, stored: Sequence[int]) -> tuple[list[int], list[int]]:
        """The shape and strides of a tensor whose stored form has this shape."""
        strides = torch.empty(stored, device="meta").stride()
        return [stored[k] for k in self.inverse()], [strides[k] for k in self.inverse()]


@dataclass(frozen=True)
class Source:
    """A graph, and how its inputs and outputs lie, both in its own order."""

    text: str
    weights: Mapping[str, Array]
    inputs: Mapping[str, Layout]
    outputs: Sequence[Layout]
    overwrites: Mapping[int, str] = field(default_factory=dict)  # outputs in an input's memory


class _Checked(NamedTuple):
    call: _core.Call
    copied: list[int]  # the inputs that are not dense
    outputs: list[tuple[list[int], list[int], torch.dtype]]


class Program:
    def __init__(
        self, name: str, source: Source, first_call: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._names = list(source.inputs)
        self._inputs = list(source.inputs.values())
        self._outputs = source.outputs
        self._overwrites = {k: self._names.index(name) for k, name in source.overwrites.items()}
        self._weights = None if self._is_cuda else source.weights  # which the CPU reads in place
        self._checked: dict[object, _Checked] = {}
        weights = {name: memory_of(array) for name, array in source.weights.items()}
        flags = ["--device", str(device) if self._is_cuda else "cpu"]
        self._model = _core.load_text(name, source.text, weights, flags, self._types(first_call))

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Queues the work on the current stream. It may replace items of the list."""
        key = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
        call, copied, kinds = self._checked.get(key) or self._check(key, tensors)
        for k in copied:
            tensors[k] = aligned(self._inputs[k].stored(tensors[k].to(self._device)))
        addresses = [tensor.data_ptr() for tensor in tensors]
        for k, address in enumerate(addresses if self._is_cuda else ()):
            if address % ALIGNMENT:
                tensors[k] = aligned(self._inputs[k].stored(tensors[k]))
                addresses[k] = tensors[k].data_ptr()
        device = self._device
        outputs = [
            tensors[self._overwrites[k]]
            if k in self._overwrites
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for k, (shape, strides, dtype) in enumerate(kinds)
        ]
        addresses += [output.data_ptr() for output in outputs]
        if self._is_cuda:
            self._model.run_on_gpu(call, addresses, current_stream(device))
        else:
            self._model.run_on_host(call, addresses)
        return outputs

    def _stored(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [layout.stored(each) for layout, each in zip(self._inputs, tensors, strict=True)]

    def _types(self, tensors: Sequence[torch.Tensor]) -> dict[str, Type]:
        pairs = zip(self._names, self._stored(tensors), strict=True)
        return {name: (name_of(each.dtype), each.shape) for name, each in pairs}

    def _check(self, key: object, tensors: Sequence[torch.Tensor]) -> _Checked:
        try:
            call = self._model.check(self._types(tensors))
        except Error as error:
            raise Error(f"{error} {RESET}") from None
        copied = [
            k
            for k, each in enumerate(self._stored(tensors))
            if not each.is_contiguous() or each.device != self._device or each.is_neg()
        ]
        outputs = [
            (*layout.placed(shape), TORCH_TYPES[dtype])
            for layout, (dtype, shape) in zip(self._outputs, call.outputs, strict=True)
        ]
        if len(self._checked) >= _MOST_SHAPES:
            self._checked.clear()
        self._checked[key] = checked = _Checked(call, copied, outputs)
        return checked
