"""from_torch: a module, through torch.export, to a folder that every command takes."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree

from .._core import Error
from .._graph.folder import write_folder
from .._graph.graph import Graph, Value
from .._graph.refusals import Refusals
from .examples import arguments_of, comparison
from .generation import save_generation_config
from .guards import require_guards
from .size_one import require_sizes_of_one
from .symbols import Symbols, expression_of, hint_of
from .tensors import name_of, to_array
from .trace import trace
from .translate import Translator, checks_only_types, is_arithmetic_of_sizes, op_of, place_of


def from_torch(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[object] | Mapping[str, object],
    out_dir: str | os.PathLike[str],
    *,
    dynamic_shapes: object = None,
    output_names: Sequence[str] | None = None,
) -> Path:
    """Writes graph.json and model.safetensors into `out_dir`, and returns it. A transformers model
    also gets its generation_config.json.

    `example_inputs` is a tensor, a tuple of arguments or a dict of them by name. Each of their
    sizes may vary later if the module allows it, except the last of a float tensor;
    `dynamic_shapes` says otherwise, as it does to torch.export.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    given = arguments_of(example_inputs)
    program = trace(module, given, dynamic_shapes)
    inputs = [node for node in _placeholders(program, InputKind.USER_INPUT) if _is_tensor(node)]
    outputs = _name_outputs(program, inputs, output_names)
    graph = Graph([*[node.name for node in inputs], *outputs])
    symbols = Symbols(graph, _name_symbols(inputs))
    refusals = Refusals()
    leaves = _Leaves(program, graph, symbols)
    translator = Translator(graph, symbols, leaves.read)
    for node in inputs:
        try:
            translator.value(node)
        except Error as error:
            raise Error(f'input "{node.name}": {error}') from None
    for node in program.graph.nodes:
        if node.op != "call_function" or is_arithmetic_of_sizes(node) or _is_check(node):
            continue
        try:
            translator.add(node)
        except Error as error:
            if node.target is not operator.getitem:
                refusals.add(op_of(node), place_of(node), str(error))
    if refusals:
        raise Error(
            f"{type(module).__name__} cannot be imported, because of these ops:\n{refusals}"
        )
    require_guards(graph, symbols, inputs)
    require_sizes_of_one(graph, symbols, inputs, given, comparison(program, module))
    values = {name: translator.value(node) for name, node in outputs.items()}
    folder = write_folder(out_dir, *graph.finish(values))
    save_generation_config(module, folder)
    return folder


def _is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _is_check(node: Node) -> bool:
    """Those of sizes come back as guards."""
    of_sizes = op_of(node).startswith(("aten._assert_scalar", "aten.sym_constrain_range"))
    return of_sizes or checks_only_types(node)


def _placeholders(program: torch.export.ExportedProgram, kind: InputKind) -> list[Node]:
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind == kind]


class _Leaves:
    """Inputs, parameters, and buffers, whose values may be masks."""

    def __init__(
        self, program: torch.export.ExportedProgram, graph: Graph, symbols: Symbols
    ) -> None:
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._tensors = {**program.constants, **program.state_dict}
        self._graph = graph
        self._symbols = symbols
        self._weights: dict[object, Value] = {}

    def read(self, node: Node) -> Value:
        example, spec = node.meta["val"], self._specs.get(node.name)
        dtype = name_of(example.dtype)
        if spec is None or spec.kind == InputKind.USER_INPUT:
            # The result of a refused op stands in as an input, so that later ones are tried too.
            name = node.name if spec else f"<{node.name}>"
            return self._graph.input(name, dtype, self._symbols.shape(example))
        tensor = self._tensors[spec.target]
        if tensor.is_meta:
            raise Error(f"{spec.target} is on the meta device, so it has no values")
        if spec.kind != InputKind.PARAMETER:
            return self._graph.constant(to_array(tensor), spec.target)
        tied = (tensor.data_ptr(), dtype, tensor.shape, tensor.stride())
        if tied not in self._weights:
            self._weights[tied] = self._graph.weight(
                spec.target, dtype, tensor.shape, to_array(tensor)
            )
        return self._weights[tied]


def _name_symbols(inputs: Sequence[Node]) -> dict[sympy.Symbol, str]:
    """First axes that are equal in the example are one batch."""
    names: dict[sympy.Symbol, str] = {}
    batches = [hint_of(size) for node in inputs for size in node.meta["val"].shape[:1]]
    for node in inputs:
        shape = node.meta["val"].shape
        usual = ["batch", "tokens"] if len(shape) in (2, 3) else ["batch"]
        for axis, size in enumerate(shape):
            shares_batch = axis == 0 and hint_of(size) == batches[0]
            is_free = shares_batch or (axis < len(usual) and usual[axis] not in names.values())
            if (symbol := expression_of(size)).is_Symbol:
                names.setdefault(symbol, usual[axis] if is_free else f"{node.name}_{axis}")
    return names


def _gives_logits(
    program: torch.export.ExportedProgram, inputs: Sequence[Node], output: Node
) -> bool:
    """Whether it has a number for each row of the table that the one input looks up."""
    shape = output.meta["val"].shape
    lookups = program.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
    tables = [node.args[0].meta["val"].shape[0] for node in lookups if [node.args[1]] == inputs]
    return len(shape) == 3 and any(expression_of(shape[2]) == rows for rows in tables)


def _name_outputs(
    program: torch.export.ExportedProgram, inputs: Sequence[Node], names: Sequence[str] | None
) -> dict[str, Node]:
    results = _pytree.tree_unflatten(
        program.graph.output_node().args[0], program.call_spec.out_spec
    )
    found = [each for each in _pytree.tree_flatten_with_path(results)[0] if _is_tensor(each[1])]
    if not found:
        raise Error("the module returns no tensor")
    nodes = [node for _, node in found]
    if names is None:
        keys: list[list[Any]] = [[*map(_key_of, path)] for path, _ in found]
        names = [
            "_".join(map(str, key if key and isinstance(key[0], str) else ["output", *key]))
            for key in keys
        ]
        if len(nodes) == 1 and names[0].startswith("output"):
            names = ["logits" if _gives_logits(program, inputs, nodes[0]) else "output"]
    if isinstance(names, str) or len(set(names)) != len(nodes) or len(names) != len(nodes):
        raise Error(f"the module returns {len(nodes)} tensors, so output_names must list as many")
    return dict(zip(names, nodes, strict=True))


def _key_of(entry: object) -> object:
    return next(getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field))
