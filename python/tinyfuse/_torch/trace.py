"""Traces a module with torch.export, for inference, with sizes that may vary."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree

from .._core import Error
from .examples import Arguments, comparison, dense_copy, for_inference, tensors_in
from .ops_shapes import squeezed_sizes
from .registry import decompositions
from .symbols import expression_of
from .translate import op_of


def trace(module: torch.nn.Module, given: Arguments, dynamic_shapes: object) -> ExportedProgram:
    def export(prepare: Callable[[torch.Tensor], torch.Tensor]) -> ExportedProgram:
        copies = _pytree.tree_map_only(torch.Tensor, prepare, given)
        varying = _varying_sizes(copies) if dynamic_shapes is None else dynamic_shapes
        program = torch.export.export(module, *copies, dynamic_shapes=varying)
        return program.run_decompositions(decompositions())

    with for_inference(module):
        # PyTorch fixes a size of 1, so a batch of one is traced as two, if that gives the same.
        if dynamic_shapes is None and all(x.shape[:1] in ((), (1,)) for x in tensors_in(given)):
            with contextlib.suppress(Exception):
                program = export(lambda x: torch.cat([x, x]) if x.ndim > 0 else x.clone())
                if not _changed_by(program) and _serves(program, module, given):
                    return program
        try:
            # A tensor that is given twice would be traced as one input.
            program = export(dense_copy)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            advice = ' Give it "use_cache": False.' if "Cache" in cause else ""
            name = type(module).__name__
            raise Error(f"torch.export cannot trace {name}.{advice} It says: {cause}") from error
    for name in _changed_by(program):
        raise Error(f"the module changes {name} as it runs, which a graph cannot do")
    return program


def _varying_sizes(examples: object) -> torch.export.ShapesCollection:
    varying = torch.export.ShapesCollection()
    for tensor in tensors_in(examples):
        axes = range(tensor.ndim - (tensor.is_floating_point() and tensor.ndim > 1))
        varying[tensor] = {axis: torch.export.Dim.AUTO for axis in axes if tensor.shape[axis] > 1}
    return varying


def _changed_by(program: ExportedProgram) -> list[str]:
    outputs = program.graph_signature.output_specs
    return [output.target for output in outputs if output.kind != OutputKind.USER_OUTPUT]


def _serves(program: ExportedProgram, module: torch.nn.Module, given: Arguments) -> bool:
    """Whether the batch may still vary, and the example gets the module's own results."""
    names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    batches = [x.shape[0] for x in tensors_in([node.meta["val"] for node in inputs]) if x.ndim]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in batches):
        return False
    symbols = {size.node.expr for size in batches}
    for node in program.graph.nodes:
        if op_of(node).startswith("aten.squeeze."):  # which the trace has taken to do nothing
            sizes = squeezed_sizes(node.args[0].meta["val"].shape, *node.args[1:])
            if symbols.intersection(map(expression_of, sizes)):
                return False
    return comparison(program, module)(given)
