"""Runs one region of a torch.compile graph, and keeps its copy of the weights current."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

from .._core import Error
from .._graph import shapes
from .._graph.folder import write_folder
from .._graph.graph import Extent, Graph, Value
from .partition import Region
from .program import RESET, Layout, Program, Source
from .symbols import Symbols, hint_of
from .tensors import name_of, to_array
from .translate import Translator
from .watch import Watch, is_plain_parameter, mark

# Copying weights takes as long as hundreds of calls. After this many copies in a row that each
# served only a few, they are read in place for good.
_MOST_WASTED_COPIES = 3
_CALLS_WORTH_A_COPY = 100


@dataclass
class _Loaded:
    program: Program
    inputs: list[int]  # positions among the region's arguments, as are the next two
    sizes: list[int]  # of symbols that no input's shape gives
    weights: list[int]
    watch: Watch
    calls: int = 0


def _check_as_traced(tensor: torch.Tensor, traced: torch.Tensor) -> None:
    sizes = zip(traced.shape, tensor.shape, strict=False)
    has_its_shape = all(isinstance(a, torch.SymInt) or a == b for a, b in sizes)
    if not has_its_shape or any(
        getattr(tensor, name) != getattr(traced, name) for name in ("ndim", "dtype", "device")
    ):
        raise Error(f"a tensor is not of the type, shape or device that was traced. {RESET}")


class CompiledRegion:
    """It compiles at its first call, when it sees real tensors."""

    def __init__(
        self,
        region: Region,
        names: Mapping[int, str],
        copies_weights: bool | None,
        folder: Path | None,
    ) -> None:
        """`names` has those of the parameters, by their `id`."""
        self.__name__ = "tinyfuse_region"
        self._region = region
        self._names = names
        self._copies = region.device.type == "cuda" if copies_weights is None else copies_weights
        self._folder = folder
        self._loaded: _Loaded | None = None
        self._wasted_copies = 0
        self._loading = threading.Lock()

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        loaded = self._loaded
        if loaded is None or not loaded.watch.holds([arguments[k] for k in loaded.weights]):
            del loaded  # so that its memory is free for the next
            loaded = self._reload(arguments)
        loaded.calls += 1
        return loaded.program(self._tensors(arguments, loaded.inputs, loaded.sizes))

    def _tensors(
        self, arguments: Sequence[torch.Tensor], inputs: list[int], sizes: list[int]
    ) -> list[torch.Tensor]:
        # A size that no tensor has arrives as the shape of an empty one.
        device = self._region.device
        empty = [torch.empty(0, arguments[k], dtype=torch.bool, device=device) for k in sizes]
        return [arguments[k] for k in inputs] + empty

    def _reload(self, arguments: Sequence[torch.Tensor]) -> _Loaded:
        with self._loading:
            if self._loaded is not None:
                if self._loaded.watch.holds([arguments[k] for k in self._loaded.weights]):
                    return self._loaded  # another thread was first
                was_wasted = self._loaded.calls < _CALLS_WORTH_A_COPY
                self._wasted_copies = self._wasted_copies + 1 if was_wasted else 0
                self._copies &= self._wasted_copies < _MOST_WASTED_COPIES
                self._loaded = None
            self._loaded = self._load(arguments)
            return self._loaded

    def _choose_weights(self, arguments: Sequence[torch.Tensor]) -> list[int]:
        chosen = [
            k
            for k, node in enumerate(self._region.inputs)
            if self._copies
            and is_plain_parameter(arguments[k])
            and not any(isinstance(size, torch.SymInt) for size in node.meta["val"].shape)
        ]
        can = mark([arguments[k] for k in chosen])
        return [k for k, is_watchable in zip(chosen, can, strict=True) if is_watchable]

    def _load(self, arguments: Sequence[torch.Tensor]) -> _Loaded:
        for node, tensor in zip(self._region.inputs, arguments, strict=False):
            _check_as_traced(tensor, node.meta["val"])
        weights = self._choose_weights(arguments)
        source, inputs, sizes = self._write(arguments, set(weights))
        watch = Watch([arguments[k] for k in weights])
        if self._folder is not None:
            write_folder(self._folder, source.text, source.weights)
        first_call = self._tensors(arguments, inputs, sizes)
        program = Program("the compiled graph", source, first_call, self._region.device)
        return _Loaded(program, inputs, sizes, weights, watch)

    def _write(
        self, arguments: Sequence[torch.Tensor], weights: set[int]
    ) -> tuple[Source, list[int], list[int]]:
        region = self._region
        positions = {node: k for k, node in enumerate(region.inputs)}
        names = [f"output_{k}" for k in range(len(region.outputs))]
        graph = Graph([*names, *[f"input_{k}" for k in range(len(arguments))]])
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
        return Source(*graph.finish(outputs), layouts, placed), inputs, sizes
