"""Compiles and runs one region of a torch.compile graph."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.fx import Node

from .._core import Error
from .._graph import shapes
from .._graph.folder import write_folder
from .._graph.graph import Extent, Graph, Value
from .._graph.refusals import summary_of
from .mutations import find_overwrites, is_donated_to
from .partition import Region
from .program import RESET, Layout, Program, Source, picker
from .symbols import Symbols, hint_of, value_of
from .tensors import name_of, to_array
from .translate import Translator

_Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_Pick = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def _check_as_traced(tensor: torch.Tensor, traced: torch.Tensor) -> None:
    sizes = zip(traced.shape, tensor.shape, strict=False)
    has_its_shape = all(isinstance(a, torch.SymInt) or a == b for a, b in sizes)
    if not has_its_shape or any(
        getattr(tensor, name) != getattr(traced, name) for name in ("ndim", "dtype", "device")
    ):
        raise Error(f"a tensor is not of the type, shape or device that was traced. {RESET}")


def _run_in_pytorch(region: Region, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values = region.constants | dict(zip(region.inputs, arguments, strict=False))
    sizes = dict(zip(region.symbols, arguments[len(region.inputs) :], strict=True))

    def read(node: Node) -> object:
        return values[node] if node in values else value_of(node.meta["val"], sizes)

    for node in region.nodes:
        given, named = torch.fx.node.map_arg((node.args, node.kwargs), read)
        values[node] = node.target(*given, **named)
    return [values[node] for node in region.outputs]


class CompiledRegion:
    """It compiles at its first call, when it sees real tensors."""

    def __init__(
        self,
        region: Region,
        names: Mapping[int, str],
        copies_weights: bool,
        is_deterministic: bool,
        folder: Path | None,
        leave_to_pytorch: Callable[[str], None],
    ) -> None:
        """`names` has those of the parameters, by their `id`. The last is told why, if the region
        fails to compile."""
        self.__name__ = "tinyfuse_region"
        self._region = region
        self._names = names
        self._is_deterministic = is_deterministic
        self._folder = folder
        self._leave_to_pytorch = leave_to_pytorch
        # The positions of the arguments to copy, which the first call shows.
        self._weights: list[int] | None = None if copies_weights else []
        self._pick_weights: _Pick = picker([])
        # By the ids of those arguments, since PyTorch runs one graph for all modules of a class.
        self._loaded: dict[tuple[int, ...], tuple[_Run, list[weakref.ref[torch.Tensor]]]] = {}
        self._loading = threading.Lock()

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        if self._weights is None:
            weights = self._find_parameters(arguments)
            self._pick_weights, self._weights = picker(weights), weights
        key = tuple(map(id, self._pick_weights(arguments)))
        if key not in self._loaded:
            with self._loading:
                if key not in self._loaded:
                    # A copy goes when one of its parameters does, whose id another may then take.
                    owners = [
                        weakref.ref(arguments[k], lambda _: self._loaded.pop(key, None))
                        for k in self._weights
                    ]
                    self._loaded[key] = self._load(arguments, set(self._weights)), owners
        return self._loaded[key][0](arguments)

    def _tensors(
        self, arguments: Sequence[torch.Tensor], pick: _Pick, sizes: list[int]
    ) -> list[torch.Tensor]:
        # A size that no tensor has arrives as the shape of an empty one.
        device = self._region.device
        empty = [torch.empty(0, arguments[k], dtype=torch.bool, device=device) for k in sizes]
        return [*pick(arguments), *empty]

    def _find_parameters(self, arguments: Sequence[torch.Tensor]) -> list[int]:
        return [
            k
            for k, node in enumerate(self._region.inputs)
            if isinstance(arguments[k], torch.nn.Parameter)
            and not any(isinstance(size, torch.SymInt) for size in node.meta["val"].shape)
        ]

    def _load(self, arguments: Sequence[torch.Tensor], weights: set[int]) -> _Run:
        for node, tensor in zip(self._region.inputs, arguments, strict=False):
            _check_as_traced(tensor, node.meta["val"])
        try:
            source, inputs, sizes = self._write(arguments, weights)
            pick: _Pick = picker(inputs)
            first_call = self._tensors(arguments, pick, sizes)
            program = Program("the compiled graph", source, first_call, self._region.device)
        except Exception as error:
            self._leave_to_pytorch(f"a graph whose compilation failed with {summary_of(error)}")
            return partial(_run_in_pytorch, self._region)
        if self._folder is not None:
            write_folder(self._folder, source.text, source.weights)
        return lambda given: program(self._tensors(given, pick, sizes))

    def _write(
        self, arguments: Sequence[torch.Tensor], weights: set[int]
    ) -> tuple[Source, list[int], list[int]]:
        """The graph, and the positions of the arguments that are its inputs, and of the symbols
        that no input's shape gives."""
        region = self._region
        positions = {node: k for k, node in enumerate(region.inputs)}
        names = [f"output_{k}" for k in range(len(region.outputs))]
        graph = Graph([*names, *[f"input_{k}" for k in range(len(arguments))]])
        graph.adds_in_any_order = not self._is_deterministic
        symbols = Symbols(graph)
        layouts: dict[str, Layout] = {}
        inputs: list[int] = []
        sizes: list[int] = []
        given: set[Extent] = set()

        def leaf(node: Node) -> Value:
            if node in region.constants:
                return graph.constant(to_array(region.constants[node], copy=True))
            k = positions[node]
            tensor = arguments[k]
            dtype = name_of(tensor.dtype)
            if k in weights:
                name = self._names.get(id(tensor), "weight")
                return graph.weight(name, dtype, tensor.shape, to_array(tensor, copy=True))
            name, shape = f"input_{len(inputs)}", symbols.shape(node.meta["val"])
            layout = layouts[name] = Layout.of(tensor.shape, tensor.stride())
            inputs.append(k)
            given.update(size for axis, size in enumerate(shape) if axis not in layout.repeated)
            return layout.declare(graph, name, dtype, shape)

        translator = Translator(graph, symbols, leaf)
        for node in region.nodes:
            translator.add(node)
        examples = [node.meta["val"] for node in region.outputs]
        placed = [
            Layout.of([*map(hint_of, each.shape)], [*map(hint_of, each.stride())])
            for each in examples
        ]
        outputs = {
            name: shapes.transpose(translator.value(node), layout.order)
            for name, node, layout in zip(names, region.outputs, placed, strict=True)
        }
        for symbol, size in symbols.declared.items():
            if size not in given and not isinstance(size, int):
                name = f"input_{len(inputs) + len(sizes)}"
                graph.input(name, "bool", [0, size])
                layouts[name] = Layout((0, 1))
                sizes.append(len(region.inputs) + region.symbols.index(symbol))
        overwrites = find_overwrites(translator, region.outputs, outputs)
        members = set(region.nodes)
        donated = [
            f"input_{n}" for n, k in enumerate(inputs) if is_donated_to(members, region.inputs[k])
        ]
        return Source(*graph.finish(outputs), layouts, placed, overwrites, donated), inputs, sizes
