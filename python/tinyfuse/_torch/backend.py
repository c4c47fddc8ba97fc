"""The backend of torch.compile(model, backend="tinyfuse")."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from .._core import Error
from .._graph.graph import LARGEST_SIZE
from .._graph.refusals import summary_of
from . import training
from .mutations import mark_donations, mark_mutations
from .partition import Partition, Region
from .region import CompiledRegion
from .registry import one_hot
from .sdpa import own_attention_in
from .strides import decompositions_with_eager_strides
from .symbols import hint_of
from .translate import op_of, tensors_of

_OPTIONS = ("strict", "copy_weights", "save")

_saved: defaultdict[Path, Iterator[int]] = defaultdict(itertools.count)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., object]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    settings = dict(options or {})
    for name in settings.keys() - _OPTIONS:
        raise Error(f'tinyfuse has no option "{name}". It has: {", ".join(_OPTIONS)}')

    def leave_to_pytorch(why: str) -> None:
        if settings.get("strict"):
            raise Error(f"tinyfuse cannot compile {why}")
        warnings.warn(f"tinyfuse leaves to PyTorch {why}", stacklevel=1)

    names = _parameter_names(module, example_inputs)
    is_deterministic = torch.are_deterministic_algorithms_enabled()  # PyTorch guards on it.

    def compile_region(region: Region, copies_weights: bool) -> CompiledRegion:
        folder = Path(settings["save"]).absolute() if settings.get("save") else None
        folder = folder and folder / str(next(_saved[folder]))
        return CompiledRegion(
            region, names, copies_weights, is_deterministic, folder, leave_to_pytorch
        )

    def name_refusals(partition: Partition) -> Partition:
        if partition.refusals:
            leave_to_pytorch(f"these ops:\n{partition.refusals}")
        return partition

    def compile_parts(partition: Partition, copies_weights: bool = False) -> object:
        compiled = partition.rewrite(partial(compile_region, copies_weights=copies_weights))
        return make_boxed_func(compiled.forward)

    def compile_inference(aten: GraphModule, examples: Sequence[object]) -> object:
        _guard_sizes(aten, examples)
        mark_mutations(aten)
        return compile_parts(name_refusals(Partition(aten)), bool(settings.get("copy_weights")))

    def split(joint: GraphModule, inputs: object, num_fwd_outputs: int, **given: object) -> object:
        # One warning covers both halves. A partition edits its graph, and so is given a copy.
        copied = torch.fx.Graph()
        copied.output(copied.graph_copy(joint.graph, {}))
        name_refusals(Partition(GraphModule(joint, copied)))
        halves = training.split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **given)
        mark_donations(*halves, num_fwd_outputs)
        return halves

    def compile_forward(aten: GraphModule, examples: Sequence[object]) -> object:
        _guard_sizes(aten, examples)
        return compile_parts(Partition(aten))

    _fix_floats(module)
    _check_classes(module)
    decompositions = decompositions_with_eager_strides()
    if _may_need_gradients(module):
        decompositions = decompositions | training.decompositions_for_training()
    backend = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=compile_forward,
        bw_compiler=lambda aten, _: compile_parts(Partition(aten)),
        partition_fn=split,
        decompositions=decompositions,
    )
    try:
        with _floats_as_numbers(), own_attention_in(module):
            compiled: Callable[..., object] = backend(module, example_inputs)
    except Exception as error:
        if settings.get("strict") or isinstance(error, RestartAnalysis):
            raise
        why = f"a graph whose tracing failed with {summary_of(error)}"
    else:
        return compiled
    leave_to_pytorch(why)
    uncompiled: Callable[..., object] = module.forward
    return uncompiled


def _may_need_gradients(module: GraphModule) -> bool:
    results = [
        each.meta.get("example_value") for each in module.graph.nodes if each.op != "placeholder"
    ]
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in results)


@contextlib.contextmanager
def _floats_as_numbers() -> Iterator[None]:
    """Otherwise PyTorch turns arithmetic on floats into ops on f64 tensors of the CPU."""
    switch = "TENSORIFY_PYTHON_SCALARS"
    before, os.environ[switch] = os.environ.get(switch), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


def _fix_floats(module: GraphModule) -> None:
    """A float such as a scale belongs in the kernel. Reading one makes its value a guard."""
    for node in module.graph.find_nodes(op="call_method", target="item"):
        number = node.meta.get("example_value")
        if isinstance(number, torch.SymFloat) and number.node.has_hint():
            float(number)


def _check_classes(module: GraphModule) -> None:
    """PyTorch takes one_hot apart before it looks at a backend's decompositions."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
        with module.graph.inserting_before(node):
            checked = module.graph.call_function(one_hot, node.args, node.kwargs)
        checked.meta = node.meta
        node.replace_all_uses_with(checked)
        module.graph.erase_node(node)
    module.recompile()


def _guard_sizes(aten: GraphModule, examples: Sequence[object]) -> None:
    _guard_ranges(examples)
    _guard_equal_sizes(aten)


def _guard_ranges(examples: Sequence[object]) -> None:
    """An int argument is a symbol only within the range of sizes, and otherwise a fixed number.
    Asking makes PyTorch trace anew when the answer changes."""
    for example in examples:
        if not isinstance(example, torch.SymInt):
            continue
        is_size = example.node.shape_env.bound_sympy(example.node.expr).lower >= 0
        if not is_size and (example < 0 or example > LARGEST_SIZE):
            int(example)


def _guard_equal_sizes(aten: GraphModule) -> None:
    """Each tensor of a growing KV cache has a symbol of its own for its length, and so has the
    mask. Asking whether two are equal makes them one, for as long as they are. Then the layers
    share their kernels, and an index into the mask needs no check."""
    for node in aten.graph.nodes:
        pairs = []
        if op_of(node).startswith(("aten._scaled_dot_product", "aten.scaled_dot_product")):
            pairs = [[tensors_of(each)[0].shape[-2] for each in node.args[1:3]]]
        elif op_of(node) == "tinyfuse.attention_forward.default":
            pairs = [[tensors_of(each)[0].shape[-2] for each in node.args[2:4]]]
        elif op_of(node) == "aten.index.Tensor":
            indexed = zip(tensors_of(node.args[0])[0].shape, node.args[1], strict=False)
            pairs = [[size, tensors_of(index)[0].numel()] for size, index in indexed if index]
        for a, b in pairs:
            are_symbols = all(isinstance(x, torch.SymInt) and x.node.has_hint() for x in (a, b))
            if are_symbols and hint_of(a) == hint_of(b):
                bool(a == b)


def _parameter_names(module: GraphModule, example_inputs: Sequence[object]) -> dict[int, str]:
    """From names such as l_self_modules_wte_parameters_weight_."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return {
        id(tensor): re.sub("_(modules|parameters)_", ".", node.name).partition(".")[2].strip("_")
        or node.name
        for node, tensor in zip(placeholders, example_inputs, strict=False)
        if isinstance(tensor, torch.nn.Parameter)
    }
